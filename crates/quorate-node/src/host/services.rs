//! Starting, restarting and stopping Quorate's services.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use quorate_model::base::{CNI_CONFIG_DIR, CONTAINERD_SOCKET, KUBERNETES_DIR, MANIFEST_DIR, Service, UNIT_DIR};
use quorate_model::rpc::{Health, RunService, StopService};
use tokio::net::UnixStream;
use tokio::time::timeout;

use crate::etcd::control;
use crate::sys::state::HostState;
use crate::sys::systemd::{Unit, systemctl, until};
use crate::sys::{blocking, systemd};

const SHOWN_LINES: usize = 10;
/// A member whose peers have gone silent never ends by itself. What it has acknowledged is on its disk.
const ETCD_STOPPING: Duration = Duration::from_secs(15);

pub async fn run(state: Arc<HostState>, RunService { service }: RunService) -> Result<()> {
    let stale = blocking(&state, move |state| own(state, service)).await?;
    if let Err(error) = start(&state, service, stale).await {
        let log = super::logs::last(state, service.into(), SHOWN_LINES).await.unwrap_or_default();
        return Err(anyhow!("{service} did not start: {error:#}\n{}", log.join("\n")));
    }
    blocking(&state, move |state| state.update_record(|record| record.stale.retain(|other| *other != service))).await
}

/// Enters the service in the record, with the folders that it or systemd will make. Says whether it is stale.
fn own(state: &HostState, service: Service) -> Result<bool> {
    if service == Service::Etcd {
        // Its log may have parted from the other members'.
        crate::etcd::recovery::refuse_while_unfinished(state)?;
    }
    let folder = match service {
        Service::Containerd => Some(CNI_CONFIG_DIR),
        Service::Kubelet => Some(MANIFEST_DIR),
        Service::Quorate => Some("/etc/systemd/system/sockets.target.wants"),
        Service::Etcd => None,
    };
    let mut stale = false;
    state.update_record(|record| {
        // Whoever joined the host owns its kubelet, wherever the unit came from.
        let proof = match service {
            Service::Kubelet => format!("{KUBERNETES_DIR}/kubelet.conf"),
            _ => format!("{}/{service}.service", UNIT_DIR),
        };
        if !record.is_adopted() || record.owned.files.contains(&proof) {
            record.owned.services.insert(service);
        }
        record.owned.folders.extend(folder.into_iter().flat_map(|folder| state.missing_folders(folder)));
        stale = record.stale.contains(&service);
    })?;
    if service == Service::Kubelet {
        // A kubelet that finds no folder sees its first pod only after 20 s.
        std::fs::create_dir_all(state.path(MANIFEST_DIR)).with_context(|| format!("cannot create {MANIFEST_DIR}"))?;
    }
    Ok(stale)
}

async fn start(state: &HostState, service: Service, stale: bool) -> Result<()> {
    if service == Service::Etcd && control::is_pod(state) {
        return control::start(state, stale).await;
    }
    let mut units = systemd::show(service.units()).await?;
    // Enabling through systemd reloads all its units. On a new node, the kubelet's turn does that for these two.
    if matches!(service, Service::Containerd | Service::Quorate) && !units.iter().any(|unit| unit.enabled) {
        systemctl(&["enable", "--root=/"], service.units()).await?;
        units = systemd::show(service.units()).await?;
    }
    let (main, sockets) = units.split_last().context("it has no unit")?;
    if !units.iter().all(|unit| unit.enabled) {
        systemctl(&["enable"], service.units()).await?;
    } else if units.iter().any(|unit| unit.needs_reload) {
        systemd::reload().await?;
    }
    // A socket that listens is left alone, so that it holds connections across the restart.
    for socket in sockets.iter().filter(|socket| !socket.active) {
        // Systemd starts no socket for a service that runs.
        if main.active {
            systemctl(&["stop"], &[main.name]).await?;
        }
        systemctl(&["start"], &[socket.name]).await?;
    }

    let verb = if stale { "restart" } else { "start" };
    if service == Service::Etcd {
        // It is ready only once it has a quorum, which may need other hosts to start too.
        systemctl(&[verb, "--no-block"], &[main.name]).await?;
        let is_new = |unit: Unit| !unit.invocation.is_empty() && unit.invocation != main.invocation;
        if stale || !main.active {
            let started = || until("systemd did not start it", || async { main_unit(service).await.is_ok_and(is_new) });
            if timeout(ETCD_STOPPING, started()).await.is_err()
                && main_unit(service).await?.invocation == main.invocation
            {
                systemctl(&["kill", "--signal=KILL"], &[main.name]).await.ok();
            }
            started().await?;
        }
    } else {
        systemctl(&[verb], &[main.name]).await?;
    }
    if service == Service::Containerd {
        let socket = state.path(CONTAINERD_SOCKET);
        until("its socket did not answer", || async { UnixStream::connect(&socket).await.is_ok() }).await?;
    }
    Ok(())
}

async fn main_unit(service: Service) -> Result<Unit> {
    systemd::show(service.units()).await?.pop().context("it has no unit")
}

pub async fn stop(state: Arc<HostState>, StopService { service }: StopService) -> Result<()> {
    state.require_lock()?;
    if service == Service::Etcd { control::stop(&state).await } else { systemd::stop_and_disable(service).await }
}

pub async fn health(service: Service) -> Result<Health> {
    let Unit { running, invocation, restarts, .. } = main_unit(service).await?;
    Ok(Health { running, instance: Some(invocation).filter(|id| !id.is_empty()), restarts })
}
