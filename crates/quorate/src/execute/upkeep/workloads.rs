//! Steps on Nodes, and on what runs in `kube-system`.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use quorate_model::base::{NodeName, Service, Version, list, version_in};
use quorate_model::observed::Node;
use quorate_model::rpc::Verb;
use quorate_model::spec::Plugin;
use quorate_planner::plan::Workloads;
use serde_json::{Value, json};
use time::OffsetDateTime;

use crate::execute::Task;
use crate::execute::patience::{Patience, Watch};
use crate::remote::api::found;

const APPS: &str = "/apis/apps/v1/namespaces/kube-system";
const KINDS: [&str; 2] = ["daemonsets", "deployments"];
const PUBLISHED_AUTHORITIES: &str = "/api/v1/namespaces/kube-system/configmaps/extension-apiserver-authentication";

fn runs(node: &Node, version: Version) -> bool {
    node.kubelet_version().and_then(version_in) == Some(version)
}

/// A Node says Ready for most of a minute after its kubelet has gone, so that alone shows nothing.
pub async fn await_kubelet(task: &Task<'_>, version: Option<Version>) -> Result<()> {
    let (api, host) = (&task.context.api, task.host()?);
    let lease = format!("/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/{host}");
    let renewed = async || anyhow::Ok(api.get(&lease).await?.map(|mut lease| lease["spec"]["renewTime"].take()));
    let (before, mut patience) = (renewed().await?, Patience::new(&task.progress));
    let mut kubelet = Watch::new(task.session()?, Service::Kubelet);
    let may_lack_network =
        task.context.cluster.settings.plugin == Plugin::None && task.context.cluster.settings.adopted_from.is_none();
    loop {
        let node = api.node(host).await?;
        let is_heard = match version {
            Some(version) => node.as_ref().is_some_and(|node| runs(node, version)),
            None => renewed().await? != before,
        };
        let state = match node.filter(|_| is_heard) {
            None => "the kubelet has not reported yet".to_owned(),
            Some(node) if node.is_ready() || may_lack_network && node.why_not_ready().contains("cni plugin") => {
                return Ok(());
            }
            Some(node) => format!("not Ready: {}", node.why_not_ready()),
        };
        kubelet.check().await?;
        if let Err(stall) = patience.wait(state).await {
            return Err(kubelet.with_log(stall).await);
        }
    }
}

pub async fn confirm(task: &Task<'_>, nodes: &BTreeSet<NodeName>, version: Version) -> Result<()> {
    let all = task.context.api.list("/api/v1/nodes").await?.into_iter().map(Node);
    let behind =
        all.filter(|node| !runs(node, version)).filter_map(|node| node.name().filter(|name| nodes.contains(name)));
    let behind: Vec<NodeName> = behind.collect();
    ensure!(behind.is_empty(), "the kubelet is not at {version} on {}", list(&behind));
    Ok(())
}

pub async fn keep_nodes(task: &Task<'_>, kept: &BTreeSet<NodeName>) -> Result<()> {
    let all = task.context.api.list_metadata("/api/v1/nodes").await?.into_iter().filter_map(|node| Node(node).name());
    for name in all.filter(|name| !kept.contains(name)) {
        // Kubernetes would delete these a minute later, and until then the cluster would have no DNS.
        let pods =
            format!("/api/v1/namespaces/kube-system/pods?fieldSelector=spec.nodeName%3D{name}&gracePeriodSeconds=0");
        for path in [Node::path(&name), pods] {
            found(task.context.api.send(Verb::Delete, &path).await?, &path)?;
        }
    }
    Ok(())
}

/// Each one's path, and the object.
async fn system_workloads(task: &Task<'_>) -> Result<Vec<(String, Value)>> {
    let mut all = Vec::new();
    for kind in KINDS {
        let path = |one: &Value| format!("{APPS}/{kind}/{}", one["metadata"]["name"].as_str().unwrap_or_default());
        all.extend(task.context.api.list(&format!("{APPS}/{kind}")).await?.into_iter().map(|one| (path(&one), one)));
    }
    Ok(all)
}

pub async fn await_rolled_out(task: &Task<'_>, which: Workloads) -> Result<()> {
    let mut patience = Patience::new(&task.progress);
    loop {
        let mut all = system_workloads(task).await?;
        all.retain(|(path, _)| which == Workloads::All || path.ends_with("/daemonsets/kube-proxy"));
        let states: Vec<String> = all.iter().filter_map(|(_, one)| unfinished(one)).collect();
        if states.is_empty() {
            return Ok(());
        }
        patience.wait(states.join("; ")).await?;
    }
}

/// One that its owner has paused, or updates by hand, is not waited for.
pub fn unfinished(workload: &Value) -> Option<String> {
    let (spec, status) = (&workload["spec"], &workload["status"]);
    let count = |field: &str| status[field].as_u64().unwrap_or(0);
    let (wanted, all, new, available) = match spec["replicas"].as_u64() {
        Some(wanted) => (wanted, count("replicas"), count("updatedReplicas"), count("availableReplicas")),
        None => {
            let wanted = count("desiredNumberScheduled");
            (wanted, wanted, count("updatedNumberScheduled"), count("numberAvailable"))
        }
    };
    let is_seen = status["observedGeneration"] == workload["metadata"]["generation"];
    let is_manual = spec["paused"] == true || spec["updateStrategy"]["type"] == "OnDelete";
    let name = workload["metadata"]["name"].as_str().unwrap_or_default();
    let is_done = is_seen && new >= wanted && all == new && available >= wanted;
    (!is_manual && !is_done).then(|| format!("{name} has {new} of {wanted} pods new, and {available} available"))
}

/// A pod reads its CAs as it starts, from a ConfigMap that the controller manager keeps.
pub async fn restart_all(task: &Task<'_>) -> Result<()> {
    let (api, mut patience) = (&task.context.api, Patience::new(&task.progress));
    let authorities =
        crate::observe::cluster_ca(task.context.fleet, task.context.cluster.nodes().map(|host| &host.name)).await;
    let published = async || api.get("/api/v1/namespaces/kube-system/configmaps/kube-root-ca.crt").await;
    while published().await?.and_then(|map| Some(map["data"]["ca.crt"].as_str()?.to_owned())) != authorities {
        patience.wait("the controller manager has not published the CAs yet").await?;
    }
    let mark = json!({"quorate/restartedAt": OffsetDateTime::now_utc().unix_timestamp().to_string()});
    for (path, _) in system_workloads(task).await? {
        let patch = json!({"spec": {"template": {"metadata": {"annotations": mark}}}});
        found(api.send(Verb::MergePatch(patch), &path).await?, &path)?;
    }
    Ok(())
}

pub async fn republish_authorities(task: &Task<'_>) -> Result<()> {
    let (api, mut patience) = (&task.context.api, Patience::new(&task.progress));
    found(api.send(Verb::Delete, PUBLISHED_AUTHORITIES).await?, PUBLISHED_AUTHORITIES)?;
    while api.get(PUBLISHED_AUTHORITIES).await?.is_none() {
        patience.wait("the API servers have not published their CAs yet").await?;
    }
    Ok(())
}

pub async fn withdraw_pools(task: &Task<'_>) -> Result<()> {
    for kind in ["l2advertisements", "bgpadvertisements"] {
        for object in task.context.api.list_metadata(&format!("/apis/metallb.io/v1beta1/{kind}")).await? {
            let field = |name: &str| quorate_model::base::json::text(&object["metadata"][name]);
            let path = format!("/apis/metallb.io/v1beta1/namespaces/{}/{kind}/{}", field("namespace"), field("name"));
            found(task.context.api.send(Verb::Delete, &path).await?, &path)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rollout_ends_only_when_no_old_pod_is_left() {
        let deployment = |generation: u64, all: u64| {
            let status =
                json!({"observedGeneration": 2, "replicas": all, "updatedReplicas": 2, "availableReplicas": 2});
            json!({"metadata": {"name": "a", "generation": generation}, "spec": {"replicas": 2}, "status": status})
        };
        let ended =
            [(2, 2), (2, 3), (3, 2)].map(|(generation, all)| unfinished(&deployment(generation, all)).is_none());
        assert_eq!(ended, [true, false, false]);
    }
}
