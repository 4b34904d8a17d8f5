//! Putting a backup's data in place, on the cluster's own hosts or on blank ones.

use std::collections::{BTreeMap, BTreeSet};

use super::{Action, Plan, Step, StepId, UpkeepStep};
use crate::backup::Backup;
use crate::cluster::{Cluster, Host};
use crate::file::{Service, StaticPod};
use crate::names::{Arch, NodeName, Role};
use crate::observed::Survey;
use crate::record::Claim;
use crate::rpc::upkeep::StageRestore;

/// Puts the restored revisions well past any that a watcher has seen, so that each one starts afresh.
const REVISION_LEAP: u64 = 1_000_000_000;

pub struct Source {
    /// The verified snapshot, on the operator's machine.
    pub snapshot: String,
    /// New with each restore, so that no member from before it is taken for one of these.
    pub token: String,
    /// The highest that a member reports now, which an earlier restore may have raised.
    pub revision: u64,
}

impl Source {
    fn stage(&self, members: &[(&Host, String)], name: &str, tool: Option<Arch>) -> UpkeepStep {
        let members = members.iter().map(|(host, name)| (name.clone(), host.addresses.peer_url())).collect();
        let (name, token, leap) = (name.to_owned(), self.token.clone(), self.revision + REVISION_LEAP);
        UpkeepStep::StageSnapshot {
            snapshot: self.snapshot.clone(),
            stage: StageRestore { name, members, token, leap },
            tool,
        }
    }
}

/// Whether etcd has yet to start on these hosts, so that the backup founds the cluster.
pub fn is_founding(survey: &Survey) -> bool {
    let is_unstarted = survey.running().is_none() || survey.records().any(|(_, record)| record.founders.is_some());
    is_unstarted && survey.etcd.hosts.values().all(|local| local.data.is_none())
}

/// Replaces the data of the members that are set up. Any other host joins later, like a new one.
pub fn in_place(cluster: &Cluster, survey: &Survey, lacking_tool: &BTreeSet<NodeName>, source: &Source) -> Plan {
    let mut plan = Plan::default();
    let installed = |host: &Host| survey.facts.get(&host.name).map(|facts| &facts.installation);
    let members: Vec<(&Host, String)> = (cluster.with_role(Role::Etcd))
        .filter_map(|host| Some((host, installed(host)?.etcd.as_ref()?.name.clone())))
        .collect();
    let nodes: Vec<&Host> =
        cluster.nodes().filter(|host| installed(host).is_some_and(|own| own.kubelet.is_some())).collect();
    let running: BTreeSet<&NodeName> =
        members.iter().map(|(host, _)| *host).chain(nodes.clone()).map(|host| &host.name).collect();

    let stage = |(host, name): &(&Host, String)| {
        let tool = lacking_tool.contains(&host.name).then_some(host.platform.arch);
        plan.add(Some(&host.name), source.stage(&members, name, tool).into(), [])
    };
    let staged: Vec<StepId> = members.iter().map(stage).collect();
    let halted = on_each(&mut plan, running.iter().copied(), UpkeepStep::Halt, &staged);
    if let Some(first) = halted.first() {
        plan.steps[*first].disruption =
            Some("the API stops, and all that was stored since the backup is undone".to_owned());
    }
    let names = || members.iter().map(|(host, _)| &host.name);
    let swapped = on_each(&mut plan, names(), UpkeepStep::SwapData, &halted);
    let resumed = on_each(&mut plan, running.iter().copied(), UpkeepStep::Resume, &swapped);
    let quorum = plan.add(None, Action::AwaitQuorum { members: names().cloned().collect() }, resumed);
    let servers = nodes.iter().filter(|host| installed(host).is_some_and(|own| own.api_server().is_some()));
    let serving: Vec<StepId> =
        servers.map(|host| plan.add(Some(&host.name), Action::AwaitPod(StaticPod::ApiServer), [quorum])).collect();
    if !serving.is_empty() {
        on_each(&mut plan, nodes.iter().map(|host| &host.name), UpkeepStep::AwaitKubelet(None), &serving);
    }
    plan
}

/// The part of a founding's plan that starts the hosts, with the backup's identity, keys and data. What is in the
/// API can be planned only once that answers.
pub fn founding(whole: &Plan, cluster: &Cluster, backup: &Backup, source: &Source) -> Plan {
    let starts =
        |step: &Step| matches!(step.action, Action::AwaitPod(_) | Action::Start { service: Service::Kubelet, .. });
    let mut kept: BTreeSet<StepId> = whole.steps.iter().filter(|step| starts(step)).map(|step| step.id).collect();
    for step in whole.steps.iter().rev() {
        if kept.contains(&step.id) {
            kept.extend(&step.needs);
        }
    }
    let first = whole.steps.iter().filter(|step| matches!(step.action, Action::FoundEtcd));
    let members: Vec<(&Host, String)> = first
        .filter_map(|step| cluster.hosts.get(step.host.as_ref()?))
        .map(|host| (host, host.name.to_string()))
        .collect();
    let restored = |claim: &Claim| {
        Box::new(Claim {
            cluster: backup.manifest.cluster.clone(),
            settings: cluster.settings.clone(),
            ..claim.clone()
        })
    };

    let (mut plan, mut moved, mut started) = (Plan::default(), BTreeMap::new(), Vec::new());
    for step in whole.steps.iter().filter(|step| kept.contains(&step.id)) {
        let (host, mut needs) = (step.host.as_ref(), Vec::from_iter(step.needs.iter().map(|id| moved[id])));
        let action = match (&step.action, host) {
            (Action::Found { claim, founders }, _) => {
                UpkeepStep::Refound { claim: restored(claim), founders: founders.clone(), keys: backup.keys.clone() }
                    .into()
            }
            (Action::Claim { claim, founders, trees }, _) => {
                Action::Claim { claim: restored(claim), founders: founders.clone(), trees: trees.clone() }
            }
            (Action::FoundEtcd, Some(name)) => {
                let stage = source.stage(&members, name.as_str(), None);
                let staged = plan.add(host, stage.into(), needs);
                needs = vec![plan.add(host, UpkeepStep::SwapData.into(), [staged])];
                UpkeepStep::Resume.into()
            }
            (other, _) => other.clone(),
        };
        let id = plan.add(host, action, needs);
        plan.steps[id].quorum = step.quorum;
        moved.insert(step.id, id);
        started.extend(starts(step).then_some(id));
    }
    let nodes = || cluster.nodes().map(|host| &host.name);
    let deleted = plan.add(None, UpkeepStep::KeepNodes(nodes().cloned().collect()).into(), started);
    on_each(&mut plan, nodes(), UpkeepStep::AwaitKubelet(None), &[deleted]);
    plan
}

fn on_each<'a>(
    plan: &mut Plan,
    hosts: impl Iterator<Item = &'a NodeName>,
    step: UpkeepStep,
    needs: &[StepId],
) -> Vec<StepId> {
    hosts.map(|host| plan.add(Some(host), step.clone().into(), needs.iter().copied())).collect()
}
