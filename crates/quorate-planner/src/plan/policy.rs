//! Steps for a host's own system, and for containerd's files that need no restart.

use std::collections::BTreeMap;

use quorate_model::base::{File, NodeName, Service};
use quorate_model::cluster::{NETWORK_MANAGER_FILE, host_policy};
use quorate_model::rpc::SetPolicy;
use quorate_model::spec::{NetworkManagerPolicy, SelinuxPolicy, SwapPolicy};

use super::{Action, Graph, Inputs, Milestone, StepId, Target};
use crate::render::change::FileChange;
use crate::render::host_policy::firewall::Pending;
use crate::render::host_policy::{network_manager_file, swap_files};

pub fn converge(graph: &mut Graph, inputs: &Inputs, targets: &[Target]) {
    let mut opened: BTreeMap<NodeName, Vec<StepId>> = BTreeMap::new();
    for target in targets {
        let (name, enrolled) = (target.name(), graph.enrolled(target.name()));
        let mut add = |action| graph.add(Some(name), action, enrolled.clone());
        let pending = Pending::of(inputs.cluster, target.host, inputs.observed, &target.contents.policy);
        let opens = pending.opens();
        let steps: Vec<StepId> = firewall(target, pending).map(&mut add).collect();
        if opens {
            opened.insert(name.clone(), steps);
        }
        let set: Vec<StepId> = system(inputs, target).into_iter().map(&mut add).collect();
        graph.reach(Some(name), Milestone::SystemSet, set);
        if let Some(action) = unwanted_files(inputs, target) {
            let needs = [Milestone::NodeInstalled, Milestone::ImagesLoaded, Milestone::SystemSet]
                .map(|own| graph.on(name, own));
            graph.add(Some(name), action, needs.concat());
        }
    }
    if !opened.is_empty() {
        let action = Action::ProvePaths { hosts: opened.keys().cloned().collect() };
        // It is one of theirs, so that `--limit` keeps it with them.
        let proof = graph.add(opened.keys().next(), action, opened.values().flatten().copied());
        // Every host waits: its paths to those were not probed either, and the probes listen on its servers' ports.
        graph.reach(None, Milestone::PathsOpen, [proof]);
    }
}

fn differing(target: &Target, files: &[File]) -> Vec<FileChange> {
    let change =
        |file: &File| FileChange { before: target.contents.policy.files.get(&file.path).cloned(), after: file.clone() };
    let differs = |change: &FileChange| change.before.as_ref().is_none_or(|before| before.text != change.after.text);
    files.iter().map(change).filter(differs).collect()
}

fn firewall(target: &Target, Pending { ufw_add, ufw_remove, firewalld }: Pending) -> impl Iterator<Item = Action> {
    let ufw = (!ufw_add.is_empty() || !ufw_remove.is_empty())
        .then(|| Action::SetPolicy { change: SetPolicy::Ufw { add: ufw_add, remove: ufw_remove }, files: Vec::new() });
    let files = differing(target, &firewalld);
    let firewalld =
        (!firewalld.is_empty()).then_some(Action::SetPolicy { change: SetPolicy::Firewalld(firewalld), files });
    ufw.into_iter().chain(firewalld)
}

fn system(inputs: &Inputs, target: &Target) -> Vec<Action> {
    let (wanted, seen, mut actions) = (inputs.cluster.settings.host_policy, &target.contents.policy, Vec::new());
    if !target.host.is_node() {
        return actions;
    }
    let writing = |files: Vec<FileChange>, change: fn(Vec<File>) -> SetPolicy| Action::SetPolicy {
        change: change(files.iter().map(|file| file.after.clone()).collect()),
        files,
    };
    let is_joining =
        !target.facts.record.as_ref().is_some_and(|record| record.owned.services.contains(&Service::Kubelet));
    let excludes = match wanted.network_manager {
        Some(policy) => policy == NetworkManagerPolicy::Exclude,
        None => is_joining,
    };
    let files = differing(target, &[network_manager_file()]);
    if seen.has_network_manager && excludes && !files.is_empty() {
        actions.push(writing(files, SetPolicy::NetworkManager));
    }
    // A system container's swap and SELinux are those of the machine that holds it.
    if target.host.platform.owns_kernel {
        let files = differing(target, &swap_files(seen));
        if wanted.swap == Some(SwapPolicy::Disable) && (seen.swap_is_on || !files.is_empty()) {
            actions.push(writing(files, SetPolicy::DisableSwap));
        }
        if wanted.selinux == Some(SelinuxPolicy::Permissive) && seen.selinux_enforces {
            actions.push(Action::SetPolicy { change: SetPolicy::PermissiveSelinux, files: Vec::new() });
        }
    }
    actions
}

/// Quorate's own files for a registry, a proxy or a policy that the settings no longer have.
fn unwanted_files(inputs: &Inputs, target: &Target) -> Option<Action> {
    let (wanted, seen) = (inputs.cluster.settings.host_policy, &target.contents.policy);
    let is_needed = |path: &&String| target.desired.files().any(|file| file.path == **path);
    let mut paths: Vec<String> = seen.registry_files.iter().filter(|path| !is_needed(path)).cloned().collect();
    if wanted.swap == Some(SwapPolicy::Keep) {
        paths.extend(host_policy::swap_paths().into_iter().filter(|path| seen.files.contains_key(path)));
    }
    if wanted.network_manager == Some(NetworkManagerPolicy::Keep) && seen.files.contains_key(NETWORK_MANAGER_FILE) {
        paths.push(NETWORK_MANAGER_FILE.to_owned());
    }
    paths.retain(|path| target.facts.owns_file(path));
    (!paths.is_empty()).then_some(Action::RemoveFiles { paths, stale: None })
}
