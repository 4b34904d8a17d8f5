//! Rebooting hosts and defragmenting etcd, one host at a time and the leader last.

use std::collections::BTreeSet;

use quorate_model::base::{Finding, NodeName, Role, Secret, StaticPod, list};
use quorate_model::cluster::{Cluster, Host};
use quorate_model::observed::{Cordon, LocalEtcd, Survey};
use quorate_model::rpc::ReclaimSpace;

use super::{Action, Plan, StepId, UpkeepStep};

pub fn reboot(cluster: &Cluster, survey: &Survey, hosts: &BTreeSet<NodeName>, command: Option<&Secret>) -> Plan {
    let mut plan = Plan::default();
    let mut hosts: Vec<&Host> = cluster.hosts.values().filter(|host| hosts.contains(&host.name)).collect();
    // A worker tries the command first.
    hosts.sort_by_key(|host| (host.is_trusted(), leads(survey, &host.name)));
    let members = hosts.iter().map(|host| &host.name).filter(|name| survey.has_etcd_data(name));
    plan.findings.extend(cannot_spare(survey, members, "a reboot"));
    let mut last: Vec<StepId> = Vec::new();
    for host in hosts {
        let name = &host.name;
        let mut then = |plan: &mut Plan, action: Action| plan.then(Some(name), action, &mut last);
        let is_node = survey.node(name).is_some();
        if is_node {
            let drain = then(&mut plan, Action::Drain { cordon: Cordon::Reboot, is_abandoned: false });
            plan.steps[drain].disruption = Some(evicts(name));
        }
        let reboot = then(&mut plan, UpkeepStep::Reboot { command: command.cloned() }.into());
        let is_last_server = survey.ready_api_servers().all(|server| server == name) && host.has(Role::ControlPlane);
        plan.steps[reboot].disruption = outage(survey, name, "reboots")
            .or(is_last_server
                .then(|| format!("{name} has the only ready API server, so the API stops while it reboots")));
        if survey.has_etcd_data(name) {
            plan.steps[reboot].quorum = Some(survey.etcd.quorum());
            then(&mut plan, Action::AwaitQuorum { members: [name.clone()].into() });
        }
        for pod in StaticPod::ALL.into_iter().filter(|_| host.has(Role::ControlPlane)) {
            then(&mut plan, Action::AwaitPod(pod));
        }
        if is_node {
            then(&mut plan, UpkeepStep::AwaitKubelet(None).into());
            then(&mut plan, UpkeepStep::Uncordon(Cordon::Reboot).into());
        }
    }
    plan.checked()
}

pub fn defragment(survey: &Survey) -> Plan {
    let mut plan = Plan::default();
    let live = |(name, local): (&'_ NodeName, &LocalEtcd)| local.has_quorum.then(|| name.clone());
    let mut members: Vec<NodeName> = survey.etcd.hosts.iter().filter_map(live).collect();
    members.sort_by_key(|name| leads(survey, name));
    let is_full = survey.etcd.has_alarm("NOSPACE");
    // Under the alarm no write succeeds anyway, and a missing member must not keep it so.
    if !is_full || members.is_empty() {
        plan.findings.extend(cannot_spare(
            survey,
            survey.etcd.hosts.keys().filter(|name| survey.has_etcd_data(name)),
            "defragmenting",
        ));
    }
    let reclaim =
        |plan: &mut Plan, how, after| is_full.then(|| plan.add(members.last(), UpkeepStep::Reclaim(how).into(), after));
    let mut last = reclaim(&mut plan, ReclaimSpace::Compact, None);
    for name in &members {
        let id = plan.add(Some(name), UpkeepStep::Defragment { is_full }.into(), last);
        plan.steps[id].quorum = Some(survey.etcd.quorum());
        plan.steps[id].disruption = outage(survey, name, "rewrites its database");
        last = Some(id);
    }
    reclaim(&mut plan, ReclaimSpace::Disarm, last);
    plan.checked()
}

pub(super) fn evicts(host: &NodeName) -> String {
    format!("the pods on {host} are evicted")
}

pub(super) fn leads(survey: &Survey, host: &NodeName) -> bool {
    survey.etcd.leader().and_then(|id| survey.etcd.live(id)).is_some_and(|(leader, _)| leader == host)
}

pub(super) fn outage(survey: &Survey, host: &NodeName, doing: &str) -> Option<String> {
    let (quorum, counts) = (survey.etcd.quorum(), survey.etcd.hosts.get(host).is_some_and(|local| local.has_quorum));
    (counts && quorum.survives == 0)
        .then(|| format!("etcd cannot spare a member, so the API stops while {host} {doing}"))
}

/// With one or two healthy voters, an outage is declared. With a sick one, it would be a bet.
pub fn cannot_spare<'a>(survey: &Survey, members: impl Iterator<Item = &'a NodeName>, work: &str) -> Option<Finding> {
    let (view, quorum) = (&survey.etcd, survey.etcd.quorum());
    if !view.has_quorum() {
        return Some(Finding::error(
            "no-quorum",
            format!("etcd has no quorum, which {work} needs"),
            "run `quorate recover`",
        ));
    }
    let needed: Vec<&NodeName> =
        members.filter(|name| view.hosts.get(*name).is_some_and(|local| local.has_quorum)).collect();
    (quorum.survives == 0 && quorum.healthy < quorum.voters && !needed.is_empty()).then(|| {
        let message = format!("{work} on {} would cost the quorum: etcd has {quorum}", list(&needed));
        Finding::error(
            "quorum-at-risk",
            message,
            "bring the other members back first; `quorate doctor` says what ails them",
        )
        .on_all(needed)
    })
}
