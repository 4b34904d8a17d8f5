//! Steps on the virtual IP and the endpoint.

use std::net::IpAddr;

use anyhow::{Context, Result, bail};
use quorate_model::base::{KUBE_VIP_MANIFEST, Role, Service};
use quorate_model::cluster::{Endpoint, NAME};
use quorate_model::rpc::endpoint::Answer;
use quorate_model::rpc::{CheckHealth, Component, EndContainer, HeldAddresses};
use quorate_model::stored::REREAD_EVERY;
use quorate_planner::render;
use quorate_planner::render::change::FileChange;

use super::deadline::{ProgressDeadline, Watch};
use super::{Task, files};
use crate::observe::endpoint;
use crate::observe::endpoint::{dial, holds};

pub async fn revoke_kube_vip(task: &Task<'_>) -> Result<()> {
    for object in render::kube_vip_rights(false) {
        task.context.api.delete(&object.path).await?;
    }
    Ok(())
}

pub async fn hand_over(task: &Task<'_>) -> Result<()> {
    endpoint::hand_over(task.context.fleet, task.context.cluster, task.host()?, &task.progress).await;
    Ok(())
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
    let (mut container, mut deadline) =
        (Watch::new(session.clone(), kube_vip_container()), ProgressDeadline::new(&task.progress));
    loop {
        let health = container.check().await?;
        if health.running && health.instance != old {
            return Ok(());
        }
        if let Err(stall) = deadline.wait("the kubelet has not started kube-vip yet").await {
            let culprit = if health.instance == old { Watch::new(session, Service::Kubelet) } else { container };
            return Err(culprit.with_log(stall).await);
        }
    }
}

pub async fn release(task: &Task<'_>, address: IpAddr, changes: &[FileChange]) -> Result<()> {
    let (session, mut deadline) = (task.session()?, ProgressDeadline::new(&task.progress));
    files::write(task, changes, None).await?;
    // A daemon that has not read its file yet may still take the address from one that has.
    tokio::time::sleep(REREAD_EVERY * 2).await;
    while session.call(HeldAddresses).await?.contains(&address) {
        if let Err(stall) = deadline.wait(format!("the daemon still holds {address}")).await {
            return Err(Watch::new(session, Service::Quorate).with_log(stall).await);
        }
    }
    Ok(())
}

pub async fn await_answer(task: &Task<'_>, endpoint: &Endpoint) -> Result<()> {
    let (fleet, cluster, authority) = (task.context.fleet, task.context.cluster, endpoint.authority());
    let planes = || cluster.with_role(Role::ControlPlane).map(|host| &host.name);
    let ca_pem = crate::observe::cluster_ca(fleet, planes()).await.context("no control plane has the CA")?;
    let virtual_ip = cluster.settings.virtual_ip.as_ref().filter(|own| endpoint.is(own.address));
    let provider = virtual_ip.zip(planes().find_map(|name| fleet.get(name).ok()));
    let mut provider = provider.map(|(own, session)| match own.kube_vip {
        Some(_) => Watch::new(session, kube_vip_container()),
        None => Watch::new(session, Service::Quorate),
    });
    let mut deadline = ProgressDeadline::new(&task.progress);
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
        if let Some(provider) = &mut provider {
            provider.check().await?;
        }
        if let Err(stall) = deadline.wait(state).await {
            return Err(match provider {
                Some(provider) => provider.with_log(stall).await,
                None => stall,
            });
        }
    }
}

pub async fn restart_kube_vip(task: &Task<'_>) -> Result<()> {
    let (session, name) = (task.session()?, NAME.to_owned());
    let mut watch = Watch::new(session.clone(), kube_vip_container());
    let (old, mut deadline) = (watch.check().await?.instance, ProgressDeadline::new(&task.progress));
    session.call(EndContainer { name }).await?;
    while watch.check().await.map(|now| !now.running || now.instance == old)? {
        deadline.wait("the kubelet has not started kube-vip again yet").await?;
    }
    Ok(())
}
