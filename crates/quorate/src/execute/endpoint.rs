//! Steps on the virtual IP and the endpoint.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures::future::join_all;
use quorate_model::base::{KUBE_VIP_MANIFEST, NodeName, Role, Service, StaticPod};
use quorate_model::cluster::{Endpoint, NAME};
use quorate_model::rpc::endpoint::Answer;
use quorate_model::rpc::{CheckHealth, Component, EndContainer, HandOver, HeldAddresses, ProbeControlPlane};
use quorate_model::stored::REREAD_EVERY;
use quorate_planner::render;
use quorate_planner::render::change::FileChange;
use tokio::time::{Instant, sleep};

use super::deadline::Watch;
use super::{Task, files};
use crate::observe::endpoint::{CALL_TIMEOUT, dial};
use crate::remote::fleet::Fleet;

/// Longer than either provider takes when the holder does not let go at all.
const MOVES_WITHIN: Duration = Duration::from_secs(8);

pub async fn revoke_kube_vip(task: &Task<'_>) -> Result<()> {
    for object in render::kube_vip_rights(false) {
        task.api.delete(&object.path).await?;
    }
    Ok(())
}

async fn holds(fleet: &Fleet, host: &NodeName, address: IpAddr) -> bool {
    fleet.ask(host, CALL_TIMEOUT, HeldAddresses).await.is_some_and(|held| held.contains(&address))
}

/// Moves the virtual IP off `host`, if it is there and another API server is ready. It goes before any planned stop of
/// the host's API server, etcd or daemon, and needs the host's lock.
///
/// The daemon gives the address up, and another has it within a moment. kube-vip is asked to end, which frees its
/// lease for the others' next look, and the kubelet starts it again. Neither takes the address back from a holder, so
/// nothing has to be undone. It never fails: at worst the address moves as it does after a crash.
pub async fn hand_over(task: &Task<'_>, host: &NodeName) {
    let Task { fleet, cluster, progress, .. } = task;
    let Some(address) = cluster.settings.virtual_ip.as_ref().map(|own| own.address) else { return };
    if !holds(fleet, host, address).await {
        return;
    }
    let others = || cluster.with_role(Role::ControlPlane).map(|other| &other.name).filter(|other| *other != host);
    let probes = others().map(|other| fleet.ask(other, CALL_TIMEOUT, ProbeControlPlane { pod: StaticPod::ApiServer }));
    if !join_all(probes).await.contains(&Some(true)) {
        return;
    }
    progress.wait(format!("handing {address} over"));
    let (deadline, mut held) = (Instant::now() + MOVES_WITHIN, false);
    while !join_all(others().map(|other| holds(fleet, other, address))).await.contains(&true) {
        if Instant::now() > deadline {
            return progress.wait(format!("no other host has taken {address}"));
        }
        // A kube-vip that is started again can win the lease back before the others look.
        let held_before = std::mem::replace(&mut held, holds(fleet, host, address).await);
        if held && !held_before {
            fleet.ask(host, CALL_TIMEOUT, HandOver).await;
        }
        sleep(Duration::from_millis(100)).await;
    }
}

fn kube_vip_container() -> Component {
    Component::Container(NAME.to_owned())
}

pub async fn run_kube_vip(task: &Task<'_>, changes: &[FileChange]) -> Result<()> {
    let session = task.session()?;
    let replaces = |change: &FileChange| change.after.path == KUBE_VIP_MANIFEST && change.before.is_some();
    let old = session.call(CheckHealth { component: kube_vip_container() }).await?.instance;
    let old = old.filter(|_| changes.iter().any(replaces));
    files::write(task, changes, None).await?;
    let (mut container, mut deadline) = (Watch::new(session.clone(), kube_vip_container()), task.deadline());
    let kubelet = Watch::new(session, Service::Kubelet);
    loop {
        let health = container.check().await?;
        if health.running && health.instance != old {
            return Ok(());
        }
        let culprit = if health.instance == old { &kubelet } else { &container };
        deadline.wait_on(culprit, "the kubelet has not started kube-vip yet").await?;
    }
}

pub async fn release(task: &Task<'_>, address: IpAddr, changes: &[FileChange]) -> Result<()> {
    let (session, mut deadline) = (task.session()?, task.deadline());
    files::write(task, changes, None).await?;
    // A daemon that has not read its file yet may still take the address from one that has.
    sleep(REREAD_EVERY * 2).await;
    let daemon = Watch::new(session.clone(), Service::Quorate);
    while session.call(HeldAddresses).await?.contains(&address) {
        deadline.wait_on(&daemon, format!("the daemon still holds {address}")).await?;
    }
    Ok(())
}

pub async fn await_answer(task: &Task<'_>, endpoint: &Endpoint) -> Result<()> {
    let (fleet, cluster, authority) = (task.fleet, task.cluster, endpoint.authority());
    let planes = || cluster.with_role(Role::ControlPlane).map(|host| &host.name);
    let ca_pem = task.cluster_ca().await?;
    let virtual_ip = cluster.settings.virtual_ip.as_ref().filter(|own| endpoint.is(own.address));
    let provider = virtual_ip.zip(planes().find_map(|name| fleet.get(name).ok()));
    let mut provider = provider.map(|(own, session)| match own.kube_vip {
        Some(_) => Watch::new(session, kube_vip_container()),
        None => Watch::new(session, Service::Quorate),
    });
    let mut deadline = task.deadline();
    loop {
        let mut is_unheld = virtual_ip.is_some();
        for (own, name) in virtual_ip.into_iter().cycle().zip(planes()) {
            is_unheld = is_unheld && !holds(fleet, name, own.address).await;
        }
        let state = if is_unheld {
            format!("no control plane holds {} yet", endpoint.host)
        } else {
            let answers = dial(fleet, cluster, endpoint, ca_pem.clone(), true).await;
            let with = |wanted: Answer| answers.all().find(|(_, answer)| **answer == wanted);
            if let Some((from, _)) = with(Answer::Stranger) {
                bail!("from {from}, {authority} answers with a certificate that is not this cluster's");
            }
            match (with(Answer::Outdated), with(Answer::Good)) {
                (None, Some(_)) => return Ok(()),
                (outdated, _) => {
                    let (from, answer) = outdated.or(answers.all().next()).context("no host answers")?;
                    format!("{from} -> {authority}: {answer}")
                }
            }
        };
        match &mut provider {
            Some(provider) => deadline.check_and_wait(provider, state).await?,
            None => deadline.wait(state).await?,
        }
    }
}

pub async fn restart_kube_vip(task: &Task<'_>) -> Result<()> {
    let (session, name) = (task.session()?, NAME.to_owned());
    let mut watch = Watch::new(session.clone(), kube_vip_container());
    let (old, mut deadline) = (watch.check().await?.instance, task.deadline());
    session.call(EndContainer { name }).await?;
    while watch.check().await.map(|now| !now.running || now.instance == old)? {
        deadline.wait("the kubelet has not started kube-vip again yet").await?;
    }
    Ok(())
}
