//! Steps on Nodes, and on what runs in `kube-system`.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use quorate_model::base::{NodeName, Service, Version, list, version_in};
use quorate_model::observed::{Lease, Node, Workload};
use quorate_model::spec::Plugin;
use quorate_planner::plan::Workloads;

use crate::execute::Task;
use crate::execute::deadline::Watch;

const APPS: &str = "/apis/apps/v1/namespaces/kube-system";
const KINDS: [&str; 2] = ["daemonsets", "deployments"];

fn runs(node: &Node, version: Version) -> bool {
    node.kubelet_version().and_then(version_in) == Some(version)
}

/// A Node says Ready for most of a minute after its kubelet has gone, so that alone shows nothing.
pub async fn await_kubelet(task: &Task<'_>, version: Option<Version>) -> Result<()> {
    let (api, host) = (task.api, task.host()?);
    let (before, mut deadline) = (api.last_heard(host).await?, task.deadline());
    let mut kubelet = Watch::new(task.session()?, Service::Kubelet);
    let may_lack_network = task.cluster.settings.plugin == Plugin::None && task.cluster.settings.adopted_from.is_none();
    loop {
        let node: Option<Node> = deadline.watch_one(api, &Node::path(host)).await?;
        let is_heard = match version {
            Some(version) => node.as_ref().is_some_and(|node| runs(node, version)),
            None => {
                deadline.watch_one::<Lease>(api, &Lease::path(host)).await?.and_then(|own| own.spec.renew_time)
                    != before
            }
        };
        let state = match node.filter(|_| is_heard) {
            None => "the kubelet has not reported yet".to_owned(),
            Some(node) if node.is_ready() || may_lack_network && node.lacks_pod_network() => {
                return Ok(());
            }
            Some(node) => format!("not Ready: {}", node.why_not_ready()),
        };
        deadline.check_and_wait(&mut kubelet, state).await?;
    }
}

pub async fn confirm(task: &Task<'_>, nodes: &BTreeSet<NodeName>, version: Version) -> Result<()> {
    let all = task.api.list::<Node>("/api/v1/nodes").await?.into_iter();
    let behind =
        all.filter(|node| !runs(node, version)).filter_map(|node| node.name().filter(|name| nodes.contains(name)));
    let behind: Vec<NodeName> = behind.collect();
    ensure!(behind.is_empty(), "the kubelet is not at {version} on {}", list(&behind));
    Ok(())
}

pub async fn keep_nodes(task: &Task<'_>, kept: &BTreeSet<NodeName>) -> Result<()> {
    let all = task.api.list_metadata("/api/v1/nodes").await?.into_iter();
    for name in all.filter_map(|node| node.metadata.name.parse().ok()).filter(|name| !kept.contains(name)) {
        // Kubernetes would delete these a minute later, and until then the cluster would have no DNS.
        let pods =
            format!("/api/v1/namespaces/kube-system/pods?fieldSelector=spec.nodeName%3D{name}&gracePeriodSeconds=0");
        for path in [Node::path(&name), pods] {
            task.api.delete(&path).await?;
        }
    }
    Ok(())
}

/// Each one's path, and the object.
async fn system_workloads(task: &Task<'_>) -> Result<Vec<(String, Workload)>> {
    let mut all = Vec::new();
    for kind in KINDS {
        let path = |one: &Workload| format!("{APPS}/{kind}/{}", one.metadata.name);
        all.extend(task.api.list(&format!("{APPS}/{kind}")).await?.into_iter().map(|one| (path(&one), one)));
    }
    Ok(all)
}

pub async fn await_rolled_out(task: &Task<'_>, which: Workloads) -> Result<()> {
    let mut deadline = task.deadline();
    loop {
        let mut all = system_workloads(task).await?;
        all.retain(|(path, _)| which == Workloads::All || path.ends_with("/daemonsets/kube-proxy"));
        let states: Vec<String> = all.iter().filter_map(|(_, one)| unfinished(one)).collect();
        if states.is_empty() {
            return Ok(());
        }
        deadline.wait(states.join("; ")).await?;
    }
}

/// One that its owner has paused, or updates by hand, is not waited for.
pub fn unfinished(workload @ Workload { spec, status, .. }: &Workload) -> Option<String> {
    let scheduled = status.desired_number_scheduled;
    let (wanted, all, new, available) = match spec.replicas {
        Some(wanted) => (wanted, status.replicas, status.updated_replicas, status.available_replicas),
        None => (scheduled, scheduled, status.updated_number_scheduled, status.number_available),
    };
    let (is_manual, name) = (spec.paused || spec.update_strategy.r#type == "OnDelete", &workload.metadata.name);
    let is_done = workload.is_observed() && new >= wanted && all == new && available >= wanted;
    (!is_manual && !is_done).then(|| format!("{name} has {new} of {wanted} pods new, and {available} available"))
}

pub async fn withdraw_pools(task: &Task<'_>) -> Result<()> {
    for kind in ["l2advertisements", "bgpadvertisements"] {
        for object in task.api.list_metadata(&format!("/apis/metallb.io/v1beta1/{kind}")).await? {
            let (namespace, name) = (object.metadata.namespace, object.metadata.name);
            task.api.delete(&format!("/apis/metallb.io/v1beta1/namespaces/{namespace}/{kind}/{name}")).await?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn a_rollout_ends_only_when_no_old_pod_is_left() {
        let deployment = |generation: u64, all: u64| {
            let status =
                json!({"observedGeneration": 2, "replicas": all, "updatedReplicas": 2, "availableReplicas": 2});
            json!({"metadata": {"name": "a", "generation": generation}, "spec": {"replicas": 2}, "status": status})
        };
        let ended = [(2, 2), (2, 3), (3, 2)].map(|(generation, all)| {
            unfinished(&quorate_model::testing::object(deployment(generation, all))).is_none()
        });
        assert_eq!(ended, [true, false, false]);
    }
}
