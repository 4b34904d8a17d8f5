//! Putting a backup's data in place, on the cluster's own hosts or on blank ones.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use quorate_model::base::{Arch, DAEMON_CONFIG, NodeName, Role, Service, StaticPod};
use quorate_model::cluster::{Cluster, Host};
use quorate_model::observed::Survey;
use quorate_model::rpc::StageRestore;
use quorate_model::stored::{Backup, Claim, Identity, Restoring, Stage};

use super::{Action, Plan, Step, StepId, UpkeepStep};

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
        UpkeepStep::NoteRestore(Some(self.restoring.at(stage))).into()
    }

    /// From swapped data to a quorum. `others` start with the members.
    fn start(
        &self,
        plan: &mut Plan,
        members: BTreeSet<NodeName>,
        others: &BTreeSet<&NodeName>,
        last: &mut Vec<StepId>,
    ) {
        if self.restoring.stage == Stage::Begun {
            plan.then(None, self.note(Stage::Swapped), last);
        }
        if self.restoring.stage < Stage::Serving {
            plan.then(
                None,
                UpkeepStep::RaiseEpoch { members: members.clone(), fenced: self.fenced.clone() }.into(),
                last,
            );
        }
        let hosts: BTreeSet<&NodeName> = members.iter().chain(others.iter().copied()).collect();
        *last = on_each(plan, hosts.into_iter(), UpkeepStep::Resume, last);
        plan.then(None, Action::AwaitQuorum { members }, last);
    }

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

    let (names, mut last) = (|| members.iter().map(|(host, _)| &host.name), Vec::new());
    if source.restoring.stage == Stage::Begun {
        let stage = |(host, name): &(&Host, String)| {
            let tool = lacking_tool.contains(&host.name).then_some(host.platform.arch);
            plan.add(Some(&host.name), source.stage(&members, name, tool).into(), [])
        };
        last = members.iter().map(stage).collect();
        let begun = plan.then(None, source.note(Stage::Begun), &mut last);
        plan.steps[begun].disruption =
            Some("the API stops, and all that was stored since the backup is undone".to_owned());
        let halted = on_each(&mut plan, running.iter().copied(), UpkeepStep::Halt, &last);
        last = on_each(&mut plan, names(), UpkeepStep::SwapData, &halted);
    }
    source.start(&mut plan, names().cloned().collect(), &running, &mut last);
    plan.then(None, source.note(Stage::Serving), &mut last);
    let servers = nodes.iter().filter(|host| installed(host).is_some_and(|own| own.api_server().is_some()));
    let serving: Vec<StepId> =
        servers.map(|host| plan.add(Some(&host.name), Action::AwaitPod(StaticPod::ApiServer), last.clone())).collect();
    if !serving.is_empty() {
        last = on_each(&mut plan, nodes.iter().map(|host| &host.name), UpkeepStep::AwaitKubelet(None), &serving);
    }
    plan.add(None, UpkeepStep::NoteRestore(None).into(), last);
    plan
}

fn starts_a_node(step: &Step) -> bool {
    matches!(step.action, Action::AwaitPod(_) | Action::Start { service: Service::Kubelet, .. })
}

/// Copies the `wanted` steps and all that they need, as far as `convert` takes them and what they need. Gives the copies.
fn extract(
    whole: &Plan,
    plan: &mut Plan,
    wanted: impl Fn(&Step) -> bool,
    convert: impl Fn(&Action) -> Option<Action>,
) -> Vec<StepId> {
    let mut kept: BTreeSet<StepId> = whole.steps.iter().filter(|step| wanted(step)).map(|step| step.id).collect();
    for step in whole.steps.iter().rev() {
        if kept.contains(&step.id) {
            kept.extend(&step.needs);
        }
    }
    let mut moved = BTreeMap::new();
    for step in whole.steps.iter().filter(|step| kept.contains(&step.id)) {
        let needs: Option<Vec<StepId>> = step.needs.iter().map(|id| moved.get(id).copied()).collect();
        if let Some((action, needs)) = convert(&step.action).zip(needs) {
            moved.insert(step.id, plan.add(step.host.as_ref(), action, needs));
        }
    }
    moved.into_values().collect()
}

/// On blank hosts, up to a quorum: all of a founding's plan that needs no etcd, with the backup's keys, and then its data.
pub fn found_etcd(whole: &Plan, cluster: &Cluster, identity: &Identity, backup: &Backup, source: &Source) -> Plan {
    let restored = |claim: &Claim| {
        Box::new(Claim { cluster: identity.clone(), settings: cluster.settings.clone(), ..claim.clone() })
    };
    let convert = |action: &Action| match action.clone() {
        Action::FoundEtcd => None,
        Action::Found { claim, founders } => {
            let (claim, keys, restoring) = (restored(&claim), backup.keys.clone(), source.restoring.clone());
            Some(UpkeepStep::Refound { claim, founders, keys, restoring }.into())
        }
        Action::Claim { claim, founders, trees } => {
            Some(Action::Claim { claim: Box::new(restored(&claim).to_store()), founders, trees })
        }
        other => Some(other),
    };
    let mut plan = Plan::default();
    let mut last =
        extract(whole, &mut plan, |step| starts_a_node(step) || matches!(step.action, Action::FoundEtcd), convert);
    let first = whole.steps.iter().filter(|step| matches!(step.action, Action::FoundEtcd));
    let members: Vec<(&Host, String)> = first
        .filter_map(|step| cluster.hosts.get(step.host.as_ref()?))
        .map(|host| (host, host.name.to_string()))
        .collect();
    plan.then(None, source.note(Stage::Begun), &mut last);
    let stage = |(host, name): &(&Host, String)| {
        plan.add(Some(&host.name), source.stage(&members, name, None).into(), last.clone())
    };
    let staged: Vec<StepId> = members.iter().map(stage).collect();
    let names = || members.iter().map(|(host, _)| &host.name);
    let mut last = on_each(&mut plan, names(), UpkeepStep::SwapData, &staged);
    source.start(&mut plan, names().cloned().collect(), &BTreeSet::new(), &mut last);
    plan
}

/// The same for hosts that all have the snapshot in place.
pub fn resume_etcd(survey: &Survey, source: &Source) -> Plan {
    let (mut plan, members) = (Plan::default(), survey.facts.keys().filter(|name| survey.has_etcd_data(name)));
    source.start(&mut plan, members.cloned().collect(), &BTreeSet::new(), &mut Vec::new());
    plan
}

/// The part of `whole` that starts the nodes. What is in the API can be planned only once the old hosts' Nodes are gone.
pub fn start_nodes(whole: &Plan, cluster: &Cluster, survey: &Survey, is_copy: bool, source: &Source) -> Plan {
    let mut plan = Plan::default();
    // A worker that has outlived its control planes learns of the new ones from this.
    let points_daemon = |step: &Step| {
        step.action.files().iter().any(|file| file.after.path == DAEMON_CONFIG)
            && matches!(step.action, Action::Configure { .. })
    };
    let mut last =
        extract(whole, &mut plan, |step| starts_a_node(step) || points_daemon(step), |action| Some(action.clone()));
    if is_copy {
        let served = plan
            .steps
            .iter()
            .find(|step| matches!(step.action, Action::AwaitPod(StaticPod::ApiServer)))
            .map(|step| step.id);
        last.push(plan.add(None, UpkeepStep::WithdrawPools.into(), served));
    }
    let nodes = || cluster.nodes().filter(|host| survey.facts.contains_key(&host.name));
    plan.then(None, UpkeepStep::KeepNodes(cluster.nodes().map(|host| host.name.clone()).collect()).into(), &mut last);
    // Its Node may be newer than the backup. Its pods run on.
    let is_old = |host: &&Host| {
        !host.is_trusted() && survey.facts[&host.name].services.get(&Service::Kubelet).is_some_and(|own| own.active)
    };
    let restart = |host: &Host| {
        plan.add(Some(&host.name), Action::Restart { service: Service::Kubelet, files: Vec::new() }, last.clone())
    };
    let restarted: Vec<StepId> = nodes().filter(is_old).map(restart).collect();
    last.extend(restarted);
    plan.then(None, source.note(Stage::Serving), &mut last);
    on_each(&mut plan, nodes().map(|host| &host.name), UpkeepStep::AwaitKubelet(None), &last);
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
