//! The user's files and hooks.

use quorate_model::base::{CONTAINERD_DROP_INS, Code, File, NodeName, Secret, Service, joined};
use quorate_model::base::{HELM, Role};
use quorate_model::cluster::Cluster;
use quorate_model::observed::Observation;
use quorate_model::rpc::{PlaceFiles, RunCommand};
use quorate_model::spec::Hook;
use sha2::{Digest, Sha256};

use super::{Action, Graph, Inputs, StepId, Target};
use crate::render::KERNEL_FILES;
use crate::render::desired::{HELM_ON_PATH, hook_mark};

/// Runs the hook, if the host has one. One that is being removed has the hooks that were recorded.
pub fn hook(cluster: &Cluster, observed: &Observation, name: &NodeName, hook: Hook) -> Option<Action> {
    let (record, listed) = (observed.facts.get(name)?.record.as_ref(), cluster.hosts.get(name));
    let (extras, roles, addresses) = match listed {
        Some(host) => (cluster.settings.extras_for(host), &host.roles, host.addresses),
        None => (observed.extras_of(name), &record?.claim.roles, record?.claim.addresses),
    };
    let text = extras.hook(hook)?;
    let variables = [
        ("HOOK", hook.to_string()),
        ("CLUSTER", cluster.name.clone()),
        ("HOST", name.to_string()),
        ("ROLES", joined(roles)),
        ("ADDRESS", addresses.address.to_string()),
        ("KUBERNETES_VERSION", cluster.settings.versions.kubernetes.to_string()),
    ];
    let env = variables.into_iter().map(|(name, value)| (format!("QUORATE_{name}"), value)).collect();
    let runs_once = [Hook::BeforeInstall, Hook::AfterInstall].contains(&hook);
    let mark = runs_once.then(|| File { path: hook_mark(hook), mode: 0o600, text: hex::encode(Sha256::digest(text)) });
    // A hook that fails halfway must not be noted as done.
    let command = RunCommand { command: Secret::new(text), env, stops_at_failure: true };
    Some(Action::RunHook { hook, command, mark })
}

fn unless_run(inputs: &Inputs, target: &Target, when: Hook) -> Option<Action> {
    hook(inputs.cluster, inputs.observed, target.name(), when)
        .filter(|action| !matches!(action, Action::RunHook { mark, .. } if target.changes(mark).is_empty()))
}

/// Adds to `last` what comes before all else on the host. Says whether containerd must restart for it.
pub(super) fn before_install(graph: &mut Graph, inputs: &Inputs, target: &Target, last: &mut Vec<StepId>) -> bool {
    let (name, seen) = (target.name(), &target.contents.inspection);
    let extras = inputs.cluster.settings.extras_for(target.host);
    let is_drop_in = |path: &String| path.starts_with(CONTAINERD_DROP_INS) && target.host.is_node();
    let has_helm = inputs.cluster.settings.maintenance.helm && target.host.has(Role::ControlPlane);
    // One that has become a component's file stays.
    let is_listed = |path: &String| {
        extras.files.contains_key(path)
            || has_helm && path == HELM_ON_PATH
            || target.desired.files().any(|file| file.path == *path)
    };
    let placed = target.facts.record.iter().flat_map(|record| &record.owned.placed);
    let mut unlisted = Vec::from_iter(placed.filter(|path| !is_listed(path)).cloned());
    let is_unwanted = |path: &String| {
        target.facts.owns_file(path)
            && seen.present.contains(path)
            && !target.desired.kernel_files.iter().any(|file| file.path == *path)
    };
    unlisted.extend(KERNEL_FILES.map(str::to_owned).into_iter().filter(is_unwanted));
    // A helm that is there already stays.
    let helm = File { path: HELM_ON_PATH.to_owned(), mode: 0o755, text: format!("#!/bin/sh\nexec {HELM} \"$@\"\n") };
    let helm = Some(helm).filter(|_| has_helm && !seen.present.contains(HELM_ON_PATH));
    let if_changed = |file: &File| {
        let (written, present) = (extras.files.get(&file.path).copied().flatten(), seen.files.get(&file.path));
        let file = File { mode: written.or(present.map(|own| own.mode)).unwrap_or(file.mode), ..file.clone() };
        (present != Some(&file)).then_some(file)
    };
    let changed = Vec::from_iter(helm.into_iter().chain(target.desired.host_files.iter().filter_map(if_changed)));
    let stale =
        unlisted.iter().chain(changed.iter().map(|file| &file.path)).any(is_drop_in).then_some(Service::Containerd);
    if !unlisted.is_empty() {
        graph.then(Some(name), Action::RemoveFiles { paths: unlisted, stale }, last);
    }
    if !changed.is_empty() {
        let files = changed.iter().map(|file| (file.path.clone(), (file.mode, Secret::new(&file.text)))).collect();
        let id = graph.then(Some(name), Action::PlaceFiles(PlaceFiles { files, stale }), last);
        let theirs =
            changed.iter().filter(|file| seen.files.contains_key(&file.path) && !target.facts.owns_file(&file.path));
        graph[id].deletes.extend(theirs.map(|file| format!("the present text of {} on {name}", file.path)));
    }
    let hook = unless_run(inputs, target, Hook::BeforeInstall);
    // A module, or a package that the hook installs, may bring a sysctl with it.
    let may_come = |key: &str| {
        hook.is_some()
            || !extras.kernel_modules.is_empty()
            || ["net.bridge.", "net.netfilter.", "net.ipv4.vs."].iter().any(|start| key.starts_with(start))
    };
    for key in extras.sysctls.keys().filter(|key| !seen.sysctls.contains_key(*key) && !may_come(key)) {
        let finding = Code::InvalidSetting.error(
            format!("the kernel of {name} has no sysctl {key}"),
            "check its name, or list its module in `kernelModules`",
        );
        graph.findings.push(finding.on(name));
    }
    hook.map(|hook| graph.then(Some(name), hook, last));
    stale.is_some()
}

pub(super) fn after_install(graph: &mut Graph, inputs: &Inputs, targets: &[Target]) {
    for target in targets {
        if let Some(hook) = unless_run(inputs, target, Hook::AfterInstall) {
            let needs = [graph.steps_on(Some(target.name())), graph.enrolled(target.name())].concat();
            graph.add(Some(target.name()), hook, needs);
        }
    }
}
