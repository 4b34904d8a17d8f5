//! A recovery as a plan, and what the operator must know beside its steps.

use quorate_model::base::{Role, list};
use quorate_model::cluster::{Cluster, Member};
use quorate_model::observed::EtcdView;
use quorate_model::stored::recovery;

use super::{Method, Rebuild, Recovery, Strategy};
use crate::plan::{Action, Graph, Loss, Plan};

/// A member that never started has no name, only an address.
pub fn label(member: &Member) -> String {
    if member.name.is_empty() {
        format!("the unstarted member at {}", list(&member.peer_urls))
    } else {
        member.name.escape_debug().to_string()
    }
}

/// For a cluster that has its quorum, and no API.
pub fn revive_api() -> Plan {
    let mut graph = Graph::default();
    graph.add(None, Action::ReviveApi, []);
    graph.finish()
}

impl Recovery {
    /// `view` is the one that the recovery was chosen from.
    pub fn steps(&self, cluster: &Cluster, view: &EtcdView) -> Plan {
        let (mut graph, mut last) = (Graph::default(), Vec::new());
        let first = graph.then(None, Action::ConfirmRecovery(Box::new(self.clone())), &mut last);
        graph[first].losses = self.losses.iter().cloned().map(Loss::Writes).collect();
        if self.losses.iter().any(|loss| matches!(loss, recovery::Loss::Superseded(_))) {
            let holders =
                view.hosts.iter().filter(|(name, local)| local.data.is_some() && !self.set_aside.contains(name));
            let silent = cluster.with_role(Role::ControlPlane).filter(|host| !view.hosts.contains_key(&host.name));
            let members = holders.map(|(name, _)| name.clone()).collect();
            let fenced = silent.map(|host| host.addresses.advertise).collect();
            graph.then(None, Action::RaiseEpoch { members, fenced }, &mut last);
        }
        let on_others =
            |graph: &mut Graph, action, last: &mut Vec<_>| last.extend(graph.on_each(&self.set_aside, &action, last));
        match &self.strategy {
            Strategy::Tidy { unfinished: Some(host) } => _ = graph.then(Some(host), Action::FinishRecovery, &mut last),
            Strategy::Rebuild(rebuild) => {
                on_others(&mut graph, Action::StopEtcd, &mut last);
                if !rebuild.resumed && !self.set_aside.is_empty() {
                    graph.then(None, Action::ConfirmSurvivor(Box::new(self.clone())), &mut last);
                }
                on_others(&mut graph, Action::YieldTo(rebuild.survivor.clone()), &mut last);
                for action in rebuild.actions(&self.losses) {
                    graph.then(Some(&rebuild.survivor), action, &mut last);
                }
            }
            Strategy::Tidy { unfinished: None } | Strategy::Start { .. } => {}
        }
        on_others(&mut graph, Action::SetAside, &mut last);
        if let Strategy::Start { hosts } = &self.strategy {
            graph.then(None, Action::StartMembers(hosts.clone()), &mut last);
        }
        graph.then(None, Action::ReviveApi, &mut last);
        graph.finish()
    }

    /// What is safe, and what Quorate cannot see.
    pub fn assurance(&self) -> String {
        let mut sentences = Vec::new();
        if self.losses.is_empty() {
            sentences.push(if self.set_aside.is_empty() || matches!(self.strategy, Strategy::Rebuild(_)) {
                "No acknowledged write is lost.".to_owned()
            } else {
                // Old members may have served by themselves for a while, which cannot be seen afterwards.
                let old = list(&self.set_aside);
                format!("The cluster loses nothing. Whatever only {old} held stays in the data that is moved aside.")
            });
        }
        if let Strategy::Rebuild(Rebuild { unseen, survivor, .. }) = &self.strategy
            && !unseen.is_empty()
        {
            let unseen = list(unseen);
            sentences.push(format!(
                "Quorate cannot see the data of {unseen}: be sure that etcd is down there, and was not recovered while \
                 {survivor} was cut off. An old member that comes back stops once it reaches any host that answers now."
            ));
        }
        sentences.join(" ")
    }
}

impl Rebuild {
    /// What is done on the survivor, in order.
    pub fn actions(&self, losses: &[recovery::Loss]) -> Vec<Action> {
        let own = Box::new(self.clone());
        let begin =
            Action::BeginRecovery { leaving: self.leaving.clone(), losses: losses.to_vec(), is_resumed: self.resumed };
        let force = matches!(self.method, Method::Force(_)).then_some(Action::ForceNewCluster);
        let fenced = [begin, Action::Fence(own.clone())];
        fenced.into_iter().chain(force).chain([Action::Shrink(own), Action::FinishRecovery]).collect()
    }
}
