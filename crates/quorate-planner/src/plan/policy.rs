//! Steps for a host's own system, and for containerd's files that need no restart.

use std::collections::{BTreeMap, BTreeSet};

use quorate_model::base::{File, NodeName, Service, list};
use quorate_model::cluster::{NETWORK_MANAGER_FILE, host_policy};
use quorate_model::rpc::SetPolicy;
use quorate_model::spec::{NetworkManagerPolicy, SelinuxPolicy, SwapPolicy};

use super::founding::Start;
use super::host::Prepared;
use super::{Action, Inputs, Plan, Site, StepId};
use crate::render::change::FileChange;
use crate::render::host_policy::firewall::Pending;
use crate::render::host_policy::{network_manager_file, swap_files};

#[derive(Clone, Debug)]
pub enum PolicyAction {
    /// `files` are those of the change that differ, to be shown.
    Set {
        change: SetPolicy,
        files: Vec<FileChange>,
    },
    /// Probes the paths of hosts whose firewalls have just been opened.
    ProvePaths {
        hosts: BTreeSet<NodeName>,
    },
    RemoveFiles {
        paths: Vec<String>,
    },
}

impl PolicyAction {
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Set { change: SetPolicy::Ufw { .. } | SetPolicy::Firewalld(_), .. } => "set-firewall",
            Self::Set { change: SetPolicy::NetworkManager(_), .. } => "configure-network-manager",
            Self::Set { change: SetPolicy::DisableSwap(_), .. } => "disable-swap",
            Self::Set { change: SetPolicy::PermissiveSelinux, .. } => "set-selinux",
            Self::ProvePaths { .. } => "prove-paths",
            Self::RemoveFiles { .. } => "remove-files",
        }
    }

    pub fn summary(&self) -> String {
        match self {
            Self::Set { change: SetPolicy::Ufw { add, remove }, .. } => {
                let rules = add.iter().cloned().chain(remove.iter().map(|rule| format!("delete {rule}")));
                format!("Set ufw's rules: {}", rules.collect::<Vec<_>>().join("; "))
            }
            Self::Set { change: SetPolicy::Firewalld(_), .. } => "Set firewalld's policies, and reload it".to_owned(),
            Self::Set { change: SetPolicy::NetworkManager(_), .. } => {
                "Have NetworkManager leave the pod network's interfaces alone".to_owned()
            }
            Self::Set { change: SetPolicy::DisableSwap(_), .. } => "Turn swap off, now and at boot".to_owned(),
            Self::Set { change: SetPolicy::PermissiveSelinux, .. } => {
                "Make SELinux permissive, now and at boot".to_owned()
            }
            Self::ProvePaths { hosts } => format!("Probe the ports that were opened on {}", list(hosts)),
            Self::RemoveFiles { paths } => format!("Remove {}", list(paths)),
        }
    }

    pub fn files(&self) -> &[FileChange] {
        match self {
            Self::Set { files, .. } => files,
            _ => &[],
        }
    }
}

/// Adds the steps, and makes etcd and the kubelets wait for them.
pub fn converge(
    plan: &mut Plan,
    inputs: &Inputs,
    start: &Start,
    sites: &[Site],
    prepared: &mut BTreeMap<NodeName, Prepared>,
) {
    let mut opened: BTreeMap<NodeName, Vec<StepId>> = BTreeMap::new();
    for site in sites {
        let Some(prepared) = prepared.get_mut(site.name()) else { continue };
        let claimed: Vec<StepId> = start.found.into_iter().chain(start.claims.get(site.name()).copied()).collect();
        let mut add = |action| plan.add(Some(site.name()), Action::Policy(action), claimed.clone());
        let pending = Pending::of(inputs.cluster, site.host, inputs.survey, &site.contents.policy);
        let opens = pending.opens();
        let steps: Vec<StepId> = firewall(site, pending).map(&mut add).collect();
        if opens {
            opened.insert(site.name().clone(), steps);
        }
        prepared.for_kubelet.extend(system(inputs, site).into_iter().map(&mut add));
        if let Some(action) = unwanted_files(inputs, site) {
            plan.add(Some(site.name()), Action::Policy(action), prepared.for_kubelet.clone());
        }
    }
    if !opened.is_empty() {
        let action = Action::Policy(PolicyAction::ProvePaths { hosts: opened.keys().cloned().collect() });
        // It is one of theirs, so that `--limit` keeps it with them.
        let proof = plan.add(opened.keys().next(), action, opened.values().flatten().copied());
        // Every host waits: its paths to those were not probed either, and the probes listen on its servers' ports.
        for prepared in prepared.values_mut() {
            prepared.for_etcd.push(proof);
            prepared.for_kubelet.push(proof);
        }
    }
}

fn differing(site: &Site, files: &[File]) -> Vec<FileChange> {
    let change =
        |file: &File| FileChange { before: site.contents.policy.files.get(&file.path).cloned(), after: file.clone() };
    let differs = |change: &FileChange| change.before.as_ref().is_none_or(|before| before.text != change.after.text);
    files.iter().map(change).filter(differs).collect()
}

fn firewall(site: &Site, Pending { ufw_add, ufw_remove, firewalld }: Pending) -> impl Iterator<Item = PolicyAction> {
    let ufw = (!ufw_add.is_empty() || !ufw_remove.is_empty())
        .then(|| PolicyAction::Set { change: SetPolicy::Ufw { add: ufw_add, remove: ufw_remove }, files: Vec::new() });
    let files = differing(site, &firewalld);
    let firewalld =
        (!firewalld.is_empty()).then_some(PolicyAction::Set { change: SetPolicy::Firewalld(firewalld), files });
    ufw.into_iter().chain(firewalld)
}

fn system(inputs: &Inputs, site: &Site) -> Vec<PolicyAction> {
    let (wanted, seen, mut actions) = (inputs.cluster.settings.host_policy, &site.contents.policy, Vec::new());
    if !site.host.is_node() {
        return actions;
    }
    let writing = |files: Vec<FileChange>, change: fn(Vec<File>) -> SetPolicy| PolicyAction::Set {
        change: change(files.iter().map(|file| file.after.clone()).collect()),
        files,
    };
    let is_joining =
        !site.facts.record.as_ref().is_some_and(|record| record.owned.services.contains(&Service::Kubelet));
    let excludes = match wanted.network_manager {
        Some(policy) => policy == NetworkManagerPolicy::Exclude,
        None => is_joining,
    };
    let files = differing(site, &[network_manager_file()]);
    if seen.has_network_manager && excludes && !files.is_empty() {
        actions.push(writing(files, SetPolicy::NetworkManager));
    }
    // A system container's swap and SELinux are those of the machine that holds it.
    if site.host.platform.owns_kernel {
        let files = differing(site, &swap_files(seen));
        if wanted.swap == Some(SwapPolicy::Disable) && (seen.swap_is_on || !files.is_empty()) {
            actions.push(writing(files, SetPolicy::DisableSwap));
        }
        if wanted.selinux == Some(SelinuxPolicy::Permissive) && seen.selinux_enforces {
            actions.push(PolicyAction::Set { change: SetPolicy::PermissiveSelinux, files: Vec::new() });
        }
    }
    actions
}

/// Quorate's own files for a registry, a proxy or a policy that the settings no longer have.
fn unwanted_files(inputs: &Inputs, site: &Site) -> Option<PolicyAction> {
    let (wanted, seen) = (inputs.cluster.settings.host_policy, &site.contents.policy);
    let is_needed = |path: &&String| site.needs.files().any(|file| file.path == **path);
    let mut paths: Vec<String> = seen.registry_files.iter().filter(|path| !is_needed(path)).cloned().collect();
    if wanted.swap == Some(SwapPolicy::Keep) {
        paths.extend(host_policy::swap_paths().into_iter().filter(|path| seen.files.contains_key(path)));
    }
    if wanted.network_manager == Some(NetworkManagerPolicy::Keep) && seen.files.contains_key(NETWORK_MANAGER_FILE) {
        paths.push(NETWORK_MANAGER_FILE.to_owned());
    }
    paths.retain(|path| site.facts.owns_file(path));
    (!paths.is_empty()).then_some(PolicyAction::RemoveFiles { paths })
}
