//! Steps that give a host its new address.

use anyhow::{Context, Result};
use quorate_model::base::Service;
use quorate_model::cluster::{Member, MemberId, PeerUrl};
use quorate_model::observed::Pod;
use quorate_model::observed::pod::pods_on;
use quorate_model::rpc::ChangeMembers;
use quorate_planner::render::change::FileChange;

use super::{Task, etcd, files, pods, services};

/// Through any member that has the quorum.
pub async fn set_peer_url(task: &Task<'_>, id: MemberId, url: &PeerUrl) -> Result<()> {
    let mut deadline = task.deadline();
    loop {
        let view = etcd::view(task).await;
        let state = match view.hosts.iter().find(|(_, local)| local.has_quorum) {
            None => "etcd has no quorum".to_owned(),
            Some((via, _)) => match task.fleet.call(via, ChangeMembers::Move(id, url.clone())).await? {
                Ok(_) => return Ok(()),
                Err(error) => error.to_string(),
            },
        };
        deadline.wait(state).await?;
    }
}

/// A member that worked at its old address goes back there if it does not at the new one.
pub async fn member(task: &Task<'_>, member: &Member, url: &PeerUrl, changes: &[FileChange]) -> Result<()> {
    let did_work = etcd::view(task).await.is_healthy(member);
    if !did_work {
        set_peer_url(task, member.id, url).await?;
        files::write(task, changes, Some(Service::Etcd)).await?;
        services::start(task, Service::Etcd, &[]).await?;
        return etcd::await_healthy(task, &[task.host()?.clone()].into()).await;
    }
    etcd::make_way(task).await?;
    etcd::hand_over_leadership(task).await?;
    let moved = async {
        set_peer_url(task, member.id, url).await?;
        services::restart_now(task, Service::Etcd, changes, &[].into()).await
    };
    let Err(error) = pods::without_api_server(task, moved).await else { return Ok(()) };
    set_peer_url(task, member.id, member.peer_urls.first().context("the member has no URL")?).await.ok();
    Err(error)
}

pub async fn restart_host_pods(task: &Task<'_>) -> Result<()> {
    let (host, mut deadline) =
        (task.cluster.hosts.get(task.host()?).context("the host is not listed")?, task.deadline());
    while task.api.node(&host.name).await?.is_some_and(|node| node.address() != Some(host.addresses.node_ip())) {
        deadline.wait("the Node still has its old address").await?;
    }
    let is_due = |pod: &Pod| {
        pod.spec.host_network && pod.metadata.owner_references.iter().any(|owner| owner.kind == "DaemonSet")
    };
    let old = Vec::from_iter(task.api.list::<Pod>(&pods_on(&host.name)).await?.into_iter().filter(is_due));
    for pod in &old {
        task.api.delete(&format!("/api/v1/namespaces/{}/pods/{}", pod.metadata.namespace, pod.metadata.name)).await?;
    }
    let is_back = |pod: &&Pod| is_due(pod) && pod.is_ready() && old.iter().all(|old| old.uid() != pod.uid());
    let wanted = old.iter().filter(|pod| pod.is_ready() && !pod.is_ending()).count();
    while task.api.list::<Pod>(&pods_on(&host.name)).await?.iter().filter(is_back).count() < wanted {
        deadline.wait("their successors are not ready yet").await?;
    }
    Ok(())
}
