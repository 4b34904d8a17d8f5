//! Starts and stops the host's member, be it a unit or a static pod.

use anyhow::Result;
use quorate_model::base::Service;
use quorate_model::observed::{EtcdMember, STOPPED_ETCD_MANIFEST};
use quorate_model::rpc::Component;

use super::pod;
use crate::sys::state::HostState;
use crate::sys::systemd::systemctl;
use crate::sys::{installed, systemd};

fn as_pod(state: &HostState) -> Option<EtcdMember> {
    installed::member(state).filter(|member| member.manifest().is_some())
}

pub fn is_pod(state: &HostState) -> bool {
    as_pod(state).is_some()
}

/// What stands for `component` on this host.
pub fn locate(state: &HostState, component: Component) -> Component {
    let container = || Some(Component::Container(as_pod(state)?.manifest()?.container.clone()));
    if component == Component::Service(Service::Etcd) { container().unwrap_or(component) } else { component }
}

/// Started, which includes waiting for a quorum or to be restarted after a crash.
pub async fn is_active(state: &HostState, member: Option<&EtcdMember>) -> bool {
    match member {
        Some(member) if member.manifest().is_some() => pod::is_active(state, member).await,
        Some(_) => unit_is_active().await,
        None => false,
    }
}

/// It runs, or is about to at this boot or the next.
pub async fn would_run(state: &HostState, member: &EtcdMember) -> bool {
    match member.manifest() {
        Some(manifest) => manifest.path != STOPPED_ETCD_MANIFEST || pod::process(state, member).is_some(),
        None => systemd::is(Service::Etcd, |unit| unit.active || unit.enabled).await,
    }
}

/// Started, but not running, and not about to: the kubelet waits up to five minutes after a crash.
pub fn is_backing_off(state: &HostState) -> bool {
    as_pod(state).is_some_and(|member| pod::process(state, &member).is_none())
}

/// Whether the member starts at boot. A static pod does if its kubelet does.
pub async fn set_enabled(state: &HostState, enabled: bool) -> Result<()> {
    let service = if is_pod(state) { Service::Kubelet } else { Service::Etcd };
    systemctl(&[if enabled { "enable" } else { "disable" }], service.units()).await.map(drop)
}

/// Leaves a member that runs alone, unless it is `stale`. It does not wait for a quorum.
pub async fn start(state: &HostState, stale: bool) -> Result<()> {
    match as_pod(state) {
        Some(member) => pod::start(state, &member, stale).await,
        None if stale || !unit_is_active().await => restart_unit().await,
        None => Ok(()),
    }
}

/// It stays stopped over a reboot.
pub async fn stop(state: &HostState) -> Result<()> {
    match as_pod(state) {
        Some(member) => pod::stop(state, &member).await,
        None => systemd::stop_and_disable(Service::Etcd).await,
    }
}

async fn unit_is_active() -> bool {
    systemd::is(Service::Etcd, |unit| unit.active).await
}

/// Waits until systemd has acted, but not until etcd is ready, which needs a quorum.
async fn restart_unit() -> Result<()> {
    // This lifts the limit on starts, and fails for a unit that is not loaded.
    systemctl(&["reset-failed"], Service::Etcd.units()).await.ok();
    systemctl(&["restart", "--no-block"], Service::Etcd.units()).await?;
    systemd::until("systemd did not start etcd", unit_is_active).await
}
