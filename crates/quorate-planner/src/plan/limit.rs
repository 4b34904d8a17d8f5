//! `--limit`: a whole plan, cut down to some hosts. Every check has been made for the whole cluster by then.

use std::collections::BTreeSet;

use quorate_model::base::{Code, NodeName, Role, list};
use quorate_model::cluster::Cluster;
use quorate_model::observed::Observation;
use quorate_model::spec::Spec;

use super::{Action, Graph, Plan, Step, StepId};

/// The hosts that names of hosts, groups and roles stand for; or what is wrong with one of the names.
pub fn select(spec: &Spec, names: &[String]) -> Result<BTreeSet<NodeName>, String> {
    let mut selected = BTreeSet::new();
    for name in names.iter().map(|name| name.trim()) {
        let role = match name {
            "kube_control_plane" => "control-plane",
            "kube_node" => "worker",
            other => other,
        };
        let hosts = spec.hosts.iter().filter(|host| {
            host.name.as_str().eq_ignore_ascii_case(name)
                || host.groups.iter().flatten().any(|group| group == name)
                || host.roles.iter().any(|own| own.to_string() == role)
        });
        let hosts: Vec<NodeName> = hosts.map(|host| host.name.clone()).collect();
        if hosts.is_empty() {
            let known = spec.groups.keys().cloned().chain(spec.hosts.iter().map(|host| host.name.to_string()));
            return Err(format!("no host has {name:?} as its name, group or role; there are {}", list(known.take(20))));
        }
        selected.extend(hosts);
    }
    Ok(selected)
}

/// Keeps the steps on `hosts`, in their order. Steps for the whole cluster stay if every control plane is among them.
pub fn narrow(plan: Plan, cluster: &Cluster, observed: &Observation, hosts: &BTreeSet<NodeName>) -> Plan {
    let has_control_plane = cluster.with_role(Role::ControlPlane).all(|host| hosts.contains(&host.name));
    let proves = |step: &Step| matches!(step.action, Action::StartTestPods(_) | Action::ProveNetwork);
    let is_inside =
        |step: &Step| proves(step) || step.host.as_ref().map_or(has_control_plane, |host| hosts.contains(host));
    let records = |step: &Step| matches!(step.action, Action::RecordSettings { .. });
    let left: Vec<&Step> = plan.steps.iter().filter(|step| !is_inside(step) && !records(step)).collect();
    let is_kept = |step: &Step| is_inside(step) && (left.is_empty() || !records(step));

    let mut narrowed = Plan { steps: Vec::new(), ..plan.clone() };
    let mut missed: BTreeSet<StepId> = BTreeSet::new();
    for step in plan.steps.iter().filter(|step| is_kept(step)) {
        let needed = step.needs.iter().map(|&id| &plan.steps[id]);
        missed.extend(needed.filter(|other| !is_kept(other) && !may_skip(step, other)).map(|other| other.id));
    }
    // Versions move in an order that spans hosts, and a partial plan has yet to mend etcd.
    if plan.partial || observed.running().is_some_and(|claim| claim.settings.versions != cluster.settings.versions) {
        let is_worker =
            |name: &NodeName| cluster.hosts.get(name).is_some_and(|host| host.roles == [Role::Worker].into());
        let vital = left.iter().filter(|step| step.host.as_ref().is_some_and(|name| !is_worker(name)));
        missed.extend(vital.map(|step| step.id));
    }
    if !missed.is_empty() {
        let missed: Vec<&Step> = missed.into_iter().map(|id| &plan.steps[id]).collect();
        let message = "the steps on these hosts are not safe without others that --limit leaves out";
        let fix = "add the hosts that are named here, or every control plane for a step on the cluster";
        narrowed.findings.push(Code::LimitTooNarrow.error(message, fix).details(described(&missed)));
        return narrowed;
    }

    narrowed.steps = Graph::part_of(&plan, is_kept).finish().steps;
    if !left.is_empty() {
        let message = format!("--limit leaves out {} of the steps, so no new setting is recorded yet", left.len());
        let fix = "keep the changed fields in the file, and run `quorate apply` without --limit to finish";
        narrowed.findings.push(Code::Limited.warning(message, fix).details(described(&left)));
    }
    narrowed
}

/// Without what comes after the first worker of an upgrade; `None` if the plan drains no worker.
pub fn until_first_worker(plan: &Plan, cluster: &Cluster) -> Option<Plan> {
    let is_worker = |name: &NodeName| cluster.hosts.get(name).is_some_and(|host| !host.has(Role::ControlPlane));
    let on_worker =
        |step: &&Step| matches!(step.action, Action::Drain { .. }) && step.host.as_ref().is_some_and(is_worker);
    let first = &plan.steps.iter().find(on_worker).filter(|_| !plan.partial)?.host;
    let last = plan.steps.iter().rfind(|step| step.host == *first && matches!(step.action, Action::Uncordon(_)))?;
    Some(Plan { steps: plan.steps[..=last.id].to_vec(), findings: Vec::new(), partial: false })
}

/// Whether `step` follows `earlier` only to take its turn. A step of any other kind is taken to need it.
fn may_skip(step: &Step, earlier: &Step) -> bool {
    let takes_turns = |action: &Action| {
        matches!(
            action,
            Action::Restart { .. }
                | Action::RestartPod { .. }
                | Action::Start { .. }
                | Action::Configure { .. }
                | Action::AwaitPod(_)
                | Action::AwaitNode { .. }
                | Action::MarkNode(_)
                | Action::ApplyObjects { .. }
                | Action::RecordSettings { .. }
        )
    };
    matches!(earlier.action, Action::AwaitNode { .. } | Action::MarkNode(_))
        || matches!(step.action, Action::StartTestPods(_) | Action::ProveNetwork)
        || matches!((&step.action, &earlier.action), (Action::AwaitNode { .. }, Action::AwaitAddon { .. }))
        || takes_turns(&step.action) && takes_turns(&earlier.action)
}

fn described(steps: &[&Step]) -> Vec<String> {
    const SHOWN: usize = 8;
    let line = |step: &&Step| {
        format!("{}: {}", step.host.as_ref().map_or("the cluster", NodeName::as_str), step.action.summary())
    };
    let rest = (steps.len() > SHOWN).then(|| format!("and {} more", steps.len() - SHOWN));
    steps.iter().take(SHOWN).map(line).chain(rest).collect()
}
