//! Builds a control plane's files below a folder, with the calls that `apply` makes.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use quorate_model::base::{CLUSTER_CA, KUBERNETES_DIR, PKI_DIR, Service, StaticPod};
use quorate_model::cluster::{Cluster, Host};
use quorate_model::rpc::{Call, FoundCluster, InstallCredential, MakeKey, Sign};
use quorate_model::stored::{Claim, Identity};
use quorate_model::testing;
use quorate_node::handlers::pki;
use quorate_node::handlers::router::Router;
use quorate_node::sys::state::HostState;
use quorate_planner::render;
use quorate_planner::render::Group;
use serde_json::Value;

use crate::statements::Statements;

pub async fn build(cluster: &Cluster, host: &Host, root: &Path) -> Result<Statements> {
    let state = Arc::new(HostState::at(root));
    state.mark_locked();
    let identity = Identity { name: cluster.name.clone(), id: "1".into() };
    let claim = Claim { cluster: identity, settings: cluster.settings.clone(), ..testing::record(host).claim };
    call(&state, FoundCluster { claim, founders: Default::default() }).await?;
    for credential in render::credentials(cluster, host) {
        let public_key = call(&state, MakeKey { credential: credential.clone() }).await?;
        let (authority, profile) = (credential.authority, credential.profile.clone());
        let lifetime = cluster.settings.maintenance.certificate_lifetime;
        let certificate = call(&state, Sign { authority, profile, public_key, lifetime }).await?;
        call(&state, InstallCredential { credential, certificate, stale: None }).await?;
    }
    for file in render::service_files(cluster, host, Service::Kubelet) {
        state.write_owned(&file.path, file.text.as_bytes(), file.mode, None)?;
    }

    let mut statements = Statements::default();
    statements.add_keys(&state.path(PKI_DIR))?;
    statements.add_kubeconfigs(&state.path(KUBERNETES_DIR), root)?;
    for pod in StaticPod::ALL {
        statements.add_manifest(&render::manifest(cluster, host, pod).text)?;
    }
    for unit in render::service_files(cluster, host, Service::Etcd) {
        statements.add_flags("etcd", unit.text.split_whitespace());
    }
    for body in bodies(cluster, &std::fs::read_to_string(state.path(CLUSTER_CA))?) {
        statements.add_object(&body)?;
    }
    Ok(statements)
}

/// The documents in ConfigMaps that kubeadm knows how to check.
pub fn configurations(cluster: &Cluster) -> Vec<String> {
    let document = |body: Value| {
        let text = ["ClusterConfiguration", "kubelet", "config.conf"].iter().find_map(|key| body["data"][key].as_str());
        text.map(str::to_owned)
    };
    bodies(cluster, "").into_iter().filter_map(document).collect()
}

fn bodies(cluster: &Cluster, ca: &str) -> Vec<Value> {
    Group::ALL.into_iter().flat_map(|group| render::objects(cluster, group, ca)).map(|object| object.body).collect()
}

async fn call<C: Call>(state: &Arc<HostState>, request: C) -> Result<C::Reply> {
    let mut router = Router::default();
    pki::routes(&mut router);
    Ok(serde_json::from_value(router.dispatch(state.clone(), C::METHOD, serde_json::to_value(request)?).await?)?)
}
