//! Looks at and sets the parts of a host's own system that bear on the cluster, and undoes that at a reset.

mod selinux;
mod ufw;

use std::fs;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use quorate_model::base::File;
use quorate_model::cluster::{
    FIREWALLD_FILES, NETWORK_MANAGER_FILE, PROXY_ENV, ProxyVariables, REGISTRIES_DIR, SWAP_SERVICES, host_policy,
};
use quorate_model::observed::containerd::unit_environment;
use quorate_model::observed::{Firewalld, PolicyState};
use quorate_model::rpc::{InspectPolicy, SetPolicy, WriteFiles};
use quorate_model::stored::Owned;
use quorate_shared::command;
use tokio::time::timeout;

use super::files;
use crate::runtime::cri_images;
use crate::sys::disk::{entries, paths_in, remove_file, text};
use crate::sys::state::HostState;
use crate::sys::systemd;

const FIREWALLD: &str = "firewalld.service";
const NETWORK_MANAGER: &str = "NetworkManager.service";
/// There from before the policies are written until firewalld has read them. A reboot has it read them too.
const FIREWALLD_STALE: &str = "/run/quorate-firewalld-stale";
const LIST_IMAGES_WITHIN: Duration = Duration::from_secs(10);

pub async fn inspect(state: Arc<HostState>, _: InspectPolicy) -> Result<PolicyState> {
    let names = [&[FIREWALLD, NETWORK_MANAGER], &SWAP_SERVICES[..]].concat();
    let images =
        async { anyhow::Ok(timeout(LIST_IMAGES_WITHIN, cri_images::list(&state)).await.ok().and_then(Result::ok)) };
    let defaults = systemd::systemctl(&["show-environment"], &[]);
    let (units, defaults, ufw, images) =
        tokio::try_join!(systemd::show_existing(&state, &names), defaults, ufw::inspect(&state), images)?;
    let is_active = |name: &str| units.iter().any(|unit| unit.name == name && unit.active);
    let swap_services = units.iter().filter(|unit| unit.enabled && SWAP_SERVICES.contains(&unit.name));
    let file = |path: String| {
        let text = fs::read_to_string(state.path(&path)).ok()?;
        Some((path.clone(), File { path, mode: 0o644, text }))
    };
    let drop_ins = containerd_drop_ins(&state);
    let logins = text(&state, "/etc/environment");
    Ok(PolicyState {
        ufw,
        firewalld: is_active(FIREWALLD).then(|| Firewalld {
            has_policies: state.path("/usr/lib/firewalld/policies").is_dir(),
            is_stale: state.path(FIREWALLD_STALE).exists(),
        }),
        has_network_manager: is_active(NETWORK_MANAGER),
        selinux_enforces: selinux::enforces(&state),
        swap_is_on: text(&state, "/proc/swaps").lines().count() > 1,
        swap_services: swap_services.map(|unit| unit.name.to_owned()).collect(),
        files: host_policy::paths().into_iter().filter_map(file).collect(),
        systemd_proxy: ProxyVariables::parse(defaults.lines()),
        login_proxy: ProxyVariables::parse(logins.lines().map(|line| line.trim_start_matches("export "))),
        containerd_proxy: ProxyVariables::parse(defaults.lines().chain(drop_ins.iter().map(String::as_str))),
        registry_files: registry_files(&state).into_iter().collect(),
        unpinned: images.iter().flatten().filter(|(_, is_pinned)| !**is_pinned).map(|(name, _)| name.clone()).collect(),
        images: images.map(|images| images.into_keys().collect()),
    })
}

/// Read from their files, since systemd knows no drop-in of a unit that is not installed yet.
fn containerd_drop_ins(state: &HostState) -> Vec<String> {
    let folder = state.path("/etc/systemd/system/containerd.service.d");
    let paths = entries(folder).map(|entry| entry.path());
    let mut paths: Vec<_> = paths.filter(|path| path.extension().is_some_and(|end| end == "conf")).collect();
    paths.sort();
    paths.iter().flat_map(|path| unit_environment(&fs::read_to_string(path).unwrap_or_default())).collect()
}

fn registry_files(state: &HostState) -> Vec<String> {
    let proxy = state.path(PROXY_ENV).exists().then(|| PROXY_ENV.to_owned());
    paths_in(state, REGISTRIES_DIR).iter().flat_map(|folder| paths_in(state, folder)).chain(proxy).collect()
}

pub async fn set(state: Arc<HostState>, change: SetPolicy) -> Result<()> {
    state.require_lock()?;
    let write = |files| files::write(state.clone(), WriteFiles { files, stale: None });
    match change {
        SetPolicy::Ufw { add, remove } => ufw::set(&add, &remove).await,
        SetPolicy::Firewalld(files) => {
            fs::write(state.path(FIREWALLD_STALE), "")?;
            write(files).await?;
            reload_firewalld(&state).await
        }
        SetPolicy::NetworkManager(files) => {
            write(files).await?;
            systemd::systemctl(&["reload"], &[NETWORK_MANAGER]).await.map(drop)
        }
        SetPolicy::DisableSwap(files) => {
            write(files).await?;
            command::run("swapoff", &["--all"]).await.context("what is in swap may not fit in memory").map(drop)
        }
        SetPolicy::PermissiveSelinux => selinux::make_permissive(&state),
    }
}

async fn reload_firewalld(state: &HostState) -> Result<()> {
    command::run("firewall-cmd", &["--reload"]).await?;
    remove_file(&state.path(FIREWALLD_STALE))
}

/// For a reset. Swap and SELinux are as they were from the next boot on.
pub async fn undo(state: &HostState, owned: &Owned) -> Result<()> {
    ufw::remove_own(state).await?;
    selinux::restore(state)?;
    for (unit, paths) in [(FIREWALLD, &FIREWALLD_FILES[..]), (NETWORK_MANAGER, &[NETWORK_MANAGER_FILE])] {
        let own: Vec<_> = paths.iter().filter(|path| owned.files.contains(**path)).collect();
        own.iter().try_for_each(|path| remove_file(&state.path(path)))?;
        if own.is_empty() || !systemd::show(&[unit]).await?.iter().any(|unit| unit.active) {
            continue;
        }
        match unit {
            FIREWALLD => reload_firewalld(state).await?,
            _ => drop(systemd::systemctl(&["reload"], &[unit]).await?),
        }
    }
    Ok(())
}
