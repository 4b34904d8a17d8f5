//! Steps that bring pods up to date with new CAs and keys.

use quorate_model::observed::RESTARTED_AT;
use quorate_model::stored::rotation::LASTING_TOKENS;
use std::time::Duration;

use anyhow::Result;
use quorate_model::base::names::some;
use quorate_model::observed::objects::Workload;
use serde_json::{Value, json};

use super::Task;
use super::workloads::unfinished;

const PUBLISHED_AUTHORITIES: &str = "/api/v1/namespaces/kube-system/configmaps/extension-apiserver-authentication";
/// Kubernetes' clients read their token's file once a minute, and a restarted kubelet takes a moment to rewrite it.
const TOKENS_READ_WITHIN: Duration = Duration::from_secs(75);

/// A pod reads its CAs as it starts, from a ConfigMap that the controller manager keeps.
pub async fn restart_workloads(task: &Task<'_>, is_for_all: bool) -> Result<()> {
    let (api, mut deadline) = (task.api, task.deadline());
    let authorities = crate::observe::cluster_ca(task.fleet, task.cluster.nodes().map(|host| &host.name)).await;
    let builtins = task.cluster.settings.addons.builtins().map(|(builtin, _)| builtin.about());
    let operated = |path: &&'static str| path.split_once("/namespaces/")?.1.split('/').next();
    let own = builtins.flat_map(|about| about.made_later.iter().filter_map(operated).chain([about.namespace]));
    let own = Vec::from_iter(own.chain(["kube-system"]));
    let mark = json!({RESTARTED_AT: quorate_shared::clock::now().to_string()});
    let mut awaited = Vec::new();
    for kind in ["daemonsets", "deployments", "statefulsets"] {
        for workload in api.list::<Workload>(&format!("/apis/apps/v1/{kind}")).await? {
            let (namespace, name) = (workload.metadata.namespace.as_str(), &workload.metadata.name);
            let has_token = workload.spec.template.as_ref().is_none_or(|pod| pod.spec.mounts_ca());
            if !(own.contains(&namespace) || is_for_all && has_token) {
                continue;
            }
            let published = format!("/api/v1/namespaces/{namespace}/configmaps/kube-root-ca.crt");
            while api
                .get::<Value>(&published)
                .await?
                .is_some_and(|map| map["data"]["ca.crt"].as_str() != authorities.as_deref())
            {
                deadline.wait(format!("the controller manager has not published the CAs in {namespace} yet")).await?;
            }
            let path = format!("/apis/apps/v1/namespaces/{namespace}/{kind}/{name}");
            api.patch(&path, json!({"spec": {"template": {"metadata": {"annotations": mark}}}})).await?;
            // A user's workload that was failing before holds nothing up.
            awaited.extend((namespace == "kube-system" || unfinished(&workload).is_none()).then_some(path));
        }
    }
    loop {
        let states = match api.try_get_all::<Workload>(&awaited).await {
            Ok(all) => Vec::from_iter(all.values().filter_map(unfinished)),
            Err(error) => vec![format!("{error:#}")],
        };
        if states.is_empty() {
            return Ok(());
        }
        deadline.wait(some(states.into_iter().collect())).await?;
    }
}

pub async fn renew_tokens(task: &Task<'_>) -> Result<()> {
    for secret in task.api.list_metadata(LASTING_TOKENS).await? {
        // The controller manager fills in what such a Secret lacks.
        let path = format!("/api/v1/namespaces/{}/secrets/{}", secret.metadata.namespace, secret.metadata.name);
        task.api.patch(&path, json!({"data": {"token": null}})).await?;
    }
    task.progress.wait("pods read their tokens once a minute");
    tokio::time::sleep(TOKENS_READ_WITHIN).await;
    Ok(())
}

pub async fn republish_authorities(task: &Task<'_>) -> Result<()> {
    let (api, mut deadline) = (task.api, task.deadline());
    api.delete(PUBLISHED_AUTHORITIES).await?;
    while api.get::<Value>(PUBLISHED_AUTHORITIES).await?.is_none() {
        deadline.wait("the API servers have not published their CAs yet").await?;
    }
    Ok(())
}
