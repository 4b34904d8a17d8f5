//! The components' logs, wherever they are, with no secret and nothing that could steer a terminal.

mod journal;
mod pods;
pub(crate) mod secrets;

use std::sync::Arc;
use std::time::SystemTime;

use anyhow::Result;
use futures::future::join_all;
use quorate_model::base::Service;
use quorate_model::base::log::Line;
use quorate_model::observed::redact::Redactor;
use quorate_model::rpc::{Component, ComponentState, FollowLog, ListComponents, LogPart, LogStart};

use crate::sys;
use crate::sys::state::HostState;
use crate::sys::{blocking, systemd};

const MAX_LINES: usize = 100_000;
/// These report faults that do not stop them.
const ALWAYS_READ: [&str; 3] = ["etcd", "kubelet", "kube-vip"];
/// systemd makes a link here as it starts a unit.
const INVOCATIONS: &str = "/run/systemd/units/invocation:";

pub async fn last(state: Arc<HostState>, component: Component, lines: usize) -> Result<Vec<String>> {
    let part = follow(state, FollowLog { component, from: LogStart::Last(lines) }).await?;
    Ok(part.lines.into_iter().map(|line| line.text).collect())
}

pub(crate) async fn follow(state: Arc<HostState>, FollowLog { component, mut from }: FollowLog) -> Result<LogPart> {
    if let LogStart::Last(lines) = &mut from {
        *lines = MAX_LINES.min(*lines);
    }
    let mut part = match locate(&state, component).await {
        Component::Service(service) => journal::read(service, from).await?,
        Component::Container(name) => blocking(&state, move |state| pods::read(state, &name, &from)).await?,
    };
    if part.lines.is_empty() {
        return Ok(part);
    }
    blocking(&state, move |state| {
        clean(&secrets::read(state).0, &mut part.lines);
        Ok(part)
    })
    .await
}

/// etcd is a service on some hosts, and a static pod on others.
async fn locate(state: &HostState, component: Component) -> Component {
    let name = Service::Etcd.name();
    if component != Component::Service(Service::Etcd) || !pods::has_log(state, name) {
        return component;
    }
    let is_service = systemd::is(Service::Etcd, |unit| unit.active).await;
    if is_service { component } else { Component::Container(name.to_owned()) }
}

fn clean(redactor: &Redactor, lines: &mut [Line]) {
    lines.iter_mut().for_each(|line| line.text.retain(|letter| !letter.is_control() || letter == '\t'));
    redactor.hide_in_log(lines.iter_mut().map(|line| &mut line.text));
}

fn seconds_since(moment: SystemTime) -> u64 {
    moment.elapsed().unwrap_or_default().as_secs()
}

fn is_worth_reading(component: &ComponentState) -> bool {
    !component.running || component.restarts > 0 || ALWAYS_READ.contains(&component.name.as_str())
}

pub(crate) async fn components(
    state: Arc<HostState>,
    ListComponents { lines }: ListComponents,
) -> Result<Vec<ComponentState>> {
    // What a component said before a power cut is no fault of today's.
    let uptime = sys::uptime(&state).map_or(u64::MAX, |time| time.as_secs());
    let lines = lines.min(MAX_LINES);
    let containers = blocking(&state, move |state| Ok(pods::components(state, lines)));
    let (mut all, containers) = tokio::try_join!(services(&state, lines), containers)?;
    all.extend(containers);
    blocking(&state, move |state| {
        let (redactor, _) = secrets::read(state);
        for component in &mut all {
            component.log.retain(|line| line.age < uptime);
            clean(&redactor, &mut component.log);
        }
        Ok(all)
    })
    .await
}

async fn services(state: &HostState, lines: usize) -> Result<Vec<ComponentState>> {
    let names: Vec<&str> = Service::ALL.iter().filter_map(|service| service.units().last().copied()).collect();
    let units = Service::ALL.into_iter().zip(systemd::show(&names).await?);
    let looks = units.filter(|(_, unit)| !unit.path.is_empty()).map(|(service, unit)| async move {
        let started = state.path(&format!("{INVOCATIONS}{}", unit.name)).symlink_metadata();
        let mut component = ComponentState {
            name: service.name().to_owned(),
            active: unit.active,
            running: unit.running,
            restarts: unit.restarts,
            age: started.and_then(|link| link.modified()).ok().map(seconds_since),
            ..ComponentState::default()
        };
        if lines > 0 && is_worth_reading(&component) {
            let part = journal::read(service, LogStart::Last(lines)).await;
            component.log = part.map(|part| part.lines).unwrap_or_default();
        }
        component
    });
    Ok(join_all(looks).await)
}
