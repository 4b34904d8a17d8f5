//! Steps on the virtual IP and the endpoint.

use std::net::IpAddr;

use anyhow::{Context, Result, bail};
use quorate_model::base::{KUBE_VIP_MANIFEST, Role, Service};
use quorate_model::cluster::{Endpoint, NAME, VirtualIp};
use quorate_model::rpc::endpoint::Answer;
use quorate_model::rpc::{CheckHealth, Component, HeldAddresses, RemoveKubeVip, Verb};
use quorate_model::stored::REREAD_EVERY;
use quorate_planner::plan::EndpointStep;
use quorate_planner::render;
use quorate_planner::render::change::FileChange;

use super::patience::{Patience, Watch};
use super::{Task, files};
use crate::observe::endpoint;
use crate::observe::endpoint::{dial, holds};
use crate::remote::api::found;

pub async fn run(task: &Task<'_>, step: &EndpointStep) -> Result<()> {
    match step {
        EndpointStep::Stand { virtual_ip: VirtualIp { kube_vip: None, .. }, files } => {
            files::write(task, files, None).await
        }
        EndpointStep::Stand { files, .. } => run_kube_vip(task, files).await,
        EndpointStep::Release { address, files } => release(task, *address, files).await,
        EndpointStep::RemoveKubeVip => Ok(task.session()?.call(RemoveKubeVip).await?),
        EndpointStep::RevokeKubeVip => {
            for object in render::kube_vip_rights(false) {
                found(task.context.api.send(Verb::Delete, &object.path).await?, &object.path)?;
            }
            Ok(())
        }
        EndpointStep::Await(endpoint) => await_answer(task, endpoint).await,
        EndpointStep::Trust(_) => Ok(()),
    }
}

pub async fn hand_over(task: &Task<'_>) -> Result<()> {
    endpoint::hand_over(task.context.fleet, task.context.cluster, task.host()?, &task.progress).await;
    Ok(())
}

fn kube_vip_container() -> Component {
    Component::Container(NAME.to_owned())
}

async fn run_kube_vip(task: &Task<'_>, changes: &[FileChange]) -> Result<()> {
    let session = task.session()?;
    let replaces = |change: &FileChange| change.after.path == KUBE_VIP_MANIFEST && change.before.is_some();
    let old = session.call(CheckHealth { component: kube_vip_container() }).await?.instance;
    let old = old.filter(|_| changes.iter().any(replaces));
    files::write(task, changes, None).await?;
    let (mut container, mut patience) =
        (Watch::new(session.clone(), kube_vip_container()), Patience::new(&task.progress));
    loop {
        let health = container.check().await?;
        if health.running && health.instance != old {
            return Ok(());
        }
        if let Err(stall) = patience.wait("the kubelet has not started kube-vip yet").await {
            let culprit = if health.instance == old { Watch::new(session, Service::Kubelet) } else { container };
            return Err(culprit.with_log(stall).await);
        }
    }
}

async fn release(task: &Task<'_>, address: IpAddr, changes: &[FileChange]) -> Result<()> {
    let (session, mut patience) = (task.session()?, Patience::new(&task.progress));
    files::write(task, changes, None).await?;
    // A daemon that has not read its file yet may still take the address from one that has.
    tokio::time::sleep(REREAD_EVERY * 2).await;
    while session.call(HeldAddresses).await?.contains(&address) {
        if let Err(stall) = patience.wait(format!("the daemon still holds {address}")).await {
            return Err(Watch::new(session, Service::Quorate).with_log(stall).await);
        }
    }
    Ok(())
}

async fn await_answer(task: &Task<'_>, endpoint: &Endpoint) -> Result<()> {
    let (fleet, cluster, authority) = (task.context.fleet, task.context.cluster, endpoint.authority());
    let planes = || cluster.with_role(Role::ControlPlane).map(|host| &host.name);
    let ca_pem = crate::observe::cluster_ca(fleet, planes()).await.context("no control plane has the CA")?;
    let virtual_ip = cluster.settings.virtual_ip.as_ref().filter(|own| endpoint.is(own.address));
    let provider = virtual_ip.zip(planes().find_map(|name| fleet.get(name).ok()));
    let mut provider = provider.map(|(own, session)| match own.kube_vip {
        Some(_) => Watch::new(session, kube_vip_container()),
        None => Watch::new(session, Service::Quorate),
    });
    let mut patience = Patience::new(&task.progress);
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
        if let Err(stall) = patience.wait(state).await {
            return Err(match provider {
                Some(provider) => provider.with_log(stall).await,
                None => stall,
            });
        }
    }
}
