//! Putting a backup's data in place, on the cluster's own hosts or on blank ones.

use std::collections::BTreeSet;
use std::net::IpAddr;

use quorate_model::base::{Arch, DAEMON_CONFIG, NodeName, Role, Service, StaticPod};
use quorate_model::cluster::{Cluster, Host};
use quorate_model::observed::Observation;
use quorate_model::rpc::StageRestore;
use quorate_model::stored::{Backup, Claim, Identity, Restoring, Stage};

use super::{Action, Disruption, Graph, Plan, Step, StepId};
use crate::render::{DAEMON_BINDING, DAEMON_ROLE, Group};

/// Puts the restored revisions well past any that a watcher has seen, so that each one starts afresh.
const REVISION_LEAP: u64 = 1_000_000_000;

pub struct Source {
    /// The verified snapshot, on the operator's machine.
    pub snapshot: String,
    /// New with each restore, so that no member from before it is taken for one of these.
    pub token: String,
    /// The highest that a member reports now, which an earlier restore may have raised.
    pub revision: u64,
    /// At the stage that an earlier run of it has reached.
    pub restoring: Restoring,
    /// The addresses of control planes that are left out, and may still have the old data.
    pub fenced: BTreeSet<IpAddr>,
}

impl Source {
    fn note(&self, stage: Stage) -> Action {
        Action::NoteRestore(Some(self.restoring.at(stage)))
    }

    /// From swapped data to a quorum. `others` start with the members.
    fn start(
        &self,
        graph: &mut Graph,
        members: BTreeSet<NodeName>,
        others: &BTreeSet<&NodeName>,
        last: &mut Vec<StepId>,
    ) {
        if self.restoring.stage == Stage::Begun {
            graph.then(None, self.note(Stage::Swapped), last);
        }
        if self.restoring.stage < Stage::Serving {
            graph.then(None, Action::RaiseEpoch { members: members.clone(), fenced: self.fenced.clone() }, last);
        }
        let hosts: BTreeSet<&NodeName> = members.iter().chain(others.iter().copied()).collect();
        *last = graph.on_each(hosts, &Action::Resume, last);
        graph.then(None, Action::AwaitQuorum { members }, last);
    }

    fn stage(&self, members: &[(&Host, String)], name: &str, tool: Option<Arch>) -> Action {
        let members = members.iter().map(|(host, name)| (name.clone(), host.addresses.peer_url())).collect();
        let (name, token, leap) = (name.to_owned(), self.token.clone(), self.revision + REVISION_LEAP);
        let stage = StageRestore { name, members, token, leap };
        Action::StageSnapshot { snapshot: self.snapshot.clone(), stage, tool }
    }
}

/// Whether etcd has yet to start on these hosts, so that the backup founds the cluster.
pub fn is_founding(observed: &Observation) -> bool {
    let is_unstarted = observed.running().is_none() || observed.records().any(|(_, record)| record.founders.is_some());
    is_unstarted && observed.etcd.hosts.values().all(|local| local.data.is_none())
}

/// What the hosts have of the programs that bear on a restore in place.
#[derive(Default)]
pub struct Programs {
    pub lacking_etcdutl: BTreeSet<NodeName>,
    /// A daemon is this very program, and needs its rights, which an earlier release's backup lacks.
    pub has_current_daemon: bool,
}

/// Replaces the data of the members that are set up. Any other host joins later, like a new one.
pub fn in_place(cluster: &Cluster, observed: &Observation, programs: &Programs, source: &Source) -> Plan {
    let mut graph = Graph::default();
    let installed = |host: &Host| observed.facts.get(&host.name).map(|facts| &facts.installation);
    let members: Vec<(&Host, String)> = (cluster.with_role(Role::Etcd))
        .filter_map(|host| Some((host, installed(host)?.etcd.as_ref()?.name.clone())))
        .collect();
    let nodes: Vec<&Host> =
        cluster.nodes().filter(|host| installed(host).is_some_and(|own| own.kubelet.is_some())).collect();
    let running: BTreeSet<&NodeName> =
        members.iter().map(|(host, _)| *host).chain(nodes.clone()).map(|host| &host.name).collect();

    let (names, mut last) = (|| members.iter().map(|(host, _)| &host.name), Vec::new());
    if source.restoring.stage == Stage::Begun {
        let stage = |(host, name): &(&Host, String)| {
            let tool = programs.lacking_etcdutl.contains(&host.name).then_some(host.platform.arch);
            graph.add(Some(&host.name), source.stage(&members, name, tool), [])
        };
        last = members.iter().map(stage).collect();
        let begun = graph.then(None, source.note(Stage::Begun), &mut last);
        graph[begun].disruption = Some(Disruption::Restore);
        let halted = graph.on_each(running.iter().copied(), &Action::Halt, &last);
        last = graph.on_each(names(), &Action::SwapData, &halted);
    }
    source.start(&mut graph, names().cloned().collect(), &running, &mut last);
    graph.then(None, source.note(Stage::Serving), &mut last);
    let servers = nodes.iter().filter(|host| installed(host).is_some_and(|own| own.api_server().is_some()));
    let serving = graph.on_each(servers.map(|host| &host.name), &Action::AwaitPod(StaticPod::ApiServer), &last);
    if !serving.is_empty() {
        last = graph.on_each(nodes.iter().map(|host| &host.name), &Action::AwaitKubelet(None), &serving);
        let paths = [DAEMON_ROLE, DAEMON_BINDING].map(str::to_owned).into();
        let rights = Action::ApplyObjects { group: Group::Access, paths };
        last.extend(programs.has_current_daemon.then(|| graph.add(None, rights, serving)));
    }
    graph.add(None, Action::NoteRestore(None), last);
    graph.finish()
}

fn starts_a_node(step: &Step) -> bool {
    matches!(step.action, Action::AwaitPod(_) | Action::Start { service: Service::Kubelet, .. })
}

/// The `wanted` steps of a plan and all that they need, without the steps that need a `barred` one.
fn extract(whole: &Plan, wanted: impl Fn(&Step) -> bool, is_barred: impl Fn(&Step) -> bool) -> Graph {
    let mut kept: BTreeSet<StepId> = whole.steps.iter().filter(|step| wanted(step)).map(|step| step.id).collect();
    for step in whole.steps.iter().rev() {
        if kept.contains(&step.id) {
            kept.extend(&step.needs);
        }
    }
    for step in &whole.steps {
        if is_barred(step) || !step.needs.is_subset(&kept) {
            kept.remove(&step.id);
        }
    }
    Graph::part_of(whole, |step| kept.contains(&step.id))
}

/// On blank hosts, up to a quorum: all of a founding's plan that needs no etcd, with the backup's keys, and then its data.
pub fn found_etcd(whole: &Plan, cluster: &Cluster, identity: &Identity, backup: &Backup, source: &Source) -> Plan {
    let restored = |claim: &Claim| {
        Box::new(Claim { cluster: identity.clone(), settings: cluster.settings.clone(), ..claim.clone() })
    };
    let founds = |step: &Step| matches!(step.action, Action::FoundEtcd);
    let mut graph = extract(whole, |step| starts_a_node(step) || founds(step), founds);
    let mut last = Vec::from_iter(0..graph.steps().len());
    for &id in &last {
        match &mut graph[id].action {
            Action::Claim { claim, .. } => **claim = restored(claim).to_store(),
            Action::Found { claim, founders } => {
                let (keys, restoring) = (backup.keys.clone(), source.restoring.clone());
                graph[id].action =
                    Action::Refound { claim: restored(claim), founders: founders.clone(), keys, restoring };
            }
            _ => {}
        }
    }
    let first = whole.steps.iter().filter(|it| founds(it)).filter_map(|it| cluster.hosts.get(it.host.as_ref()?));
    let members: Vec<(&Host, String)> = first.map(|host| (host, host.name.to_string())).collect();
    graph.then(None, source.note(Stage::Begun), &mut last);
    let stage =
        |(host, name): &(&Host, String)| graph.add(Some(&host.name), source.stage(&members, name, None), last.clone());
    let staged: Vec<StepId> = members.iter().map(stage).collect();
    let names = || members.iter().map(|(host, _)| &host.name);
    let mut last = graph.on_each(names(), &Action::SwapData, &staged);
    source.start(&mut graph, names().cloned().collect(), &BTreeSet::new(), &mut last);
    graph.finish()
}

/// The same for hosts that all have the snapshot in place.
pub fn resume_etcd(observed: &Observation, source: &Source) -> Plan {
    let (mut graph, members) = (Graph::default(), observed.facts.keys().filter(|name| observed.has_etcd_data(name)));
    source.start(&mut graph, members.cloned().collect(), &BTreeSet::new(), &mut Vec::new());
    graph.finish()
}

/// The part of `whole` that starts the nodes. What is in the API can be planned only once the old hosts' Nodes are gone.
pub fn start_nodes(whole: &Plan, cluster: &Cluster, observed: &Observation, is_copy: bool, source: &Source) -> Plan {
    // A worker that has outlived its control planes learns of the new ones from this.
    let points_daemon = |step: &Step| {
        step.action.files().iter().any(|file| file.after.path == DAEMON_CONFIG)
            && matches!(step.action, Action::Configure { .. })
    };
    let mut graph = extract(whole, |step| starts_a_node(step) || points_daemon(step), |_| false);
    let mut last = Vec::from_iter(0..graph.steps().len());
    if is_copy {
        let served = graph.all_that(|action| matches!(action, Action::AwaitPod(StaticPod::ApiServer))).next();
        last.push(graph.add(None, Action::WithdrawPools, served));
    }
    let nodes = || cluster.nodes().filter(|host| observed.facts.contains_key(&host.name));
    graph.then(None, Action::KeepNodes(cluster.nodes().map(|host| host.name.clone()).collect()), &mut last);
    // Its Node may be newer than the backup. Its pods run on.
    let is_old = |host: &&Host| {
        !host.is_trusted() && observed.facts[&host.name].services.get(&Service::Kubelet).is_some_and(|own| own.active)
    };
    let restart = Action::Restart { service: Service::Kubelet, files: Vec::new() };
    last.extend(graph.on_each(nodes().filter(is_old).map(|host| &host.name), &restart, &last));
    graph.then(None, source.note(Stage::Serving), &mut last);
    graph.on_each(nodes().map(|host| &host.name), &Action::AwaitKubelet(None), &last);
    graph.finish()
}
