//! Steps that give a host its keys and certificates.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use futures::future::try_join_all;
use quorate_model::base::{Credential, NodeName, Service};
use quorate_model::rpc::{InstallCredential, MakeKey, ReadSharedKeys, Sign, WriteSharedKeys};

use super::Task;

/// The keys pass through this process's memory only.
pub async fn share(task: &Task<'_>, from: &NodeName, names: &BTreeSet<String>) -> Result<()> {
    let keys = task.fleet.call(from, ReadSharedKeys { names: names.clone() }).await?;
    task.call(WriteSharedKeys { keys }).await
}

pub async fn issue(task: &Task<'_>, signer: &NodeName, credentials: &[Credential]) -> Result<()> {
    let (host, signer) = (&task.session()?, &task.fleet.get(signer)?);
    let issue_one = |credential: &Credential| {
        let credential = credential.clone();
        async move {
            let public_key = host.call(MakeKey { credential: credential.clone() }).await?;
            let lifetime = task.cluster.settings.maintenance.certificate_lifetime;
            let request =
                Sign { authority: credential.authority, profile: credential.profile.clone(), public_key, lifetime };
            let certificate = signer.call(request).await?;
            let stale = credential.is_kubelets().then_some(Service::Kubelet);
            host.call(InstallCredential { credential, certificate, stale }).await
        }
    };
    try_join_all(credentials.iter().map(issue_one)).await.context("cannot issue a certificate")?;
    Ok(())
}
