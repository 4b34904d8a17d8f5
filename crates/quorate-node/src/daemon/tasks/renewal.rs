//! Renews the host's certificates that are due, and restarts what reads them only as it starts.

use std::sync::Arc;

use anyhow::{Context, Result};
use quorate_model::base::{Authority, DAEMON_CONFIG, Service, StaticPod, list};
use quorate_model::rpc::{LockOutcome, RunService, StopContainer, TakeLock};
use quorate_model::stored::Config;

use super::requests;
use crate::etcd::renewals;
use crate::host::services;
use crate::pki::renewal;
use crate::runtime::containers;
use crate::sys::lock;
use crate::sys::state::HostState;

pub async fn run(state: Arc<HostState>) -> Result<Option<String>> {
    let config = Config::parse(&std::fs::read(state.path(DAEMON_CONFIG))?)?;
    let Some(settings) = &config.duties.renewal else { return Ok(None) };
    let (mut ready, mut outcome) = (Vec::new(), Ok(()));
    for credential in renewal::due(&state, settings) {
        if renewal::can_sign(&state, credential.authority) {
            ready.push((credential, None));
            continue;
        }
        match requests::ask(&state, &config.node, &credential).await {
            Ok(answer) => ready.extend(answer.map(|certificate| (credential, Some(certificate)))),
            Err(error) => outcome = Err(error.context(format!("cannot renew {}", credential.name))),
        }
    }
    let names = list(ready.iter().map(|(credential, _)| &credential.name));
    let mut said = None;
    // An operator's run comes first, and renews what is urgent itself.
    let holder = TakeLock { holder: "the daemon, which is renewing certificates".into(), name: config.node.clone() };
    if !ready.is_empty() && lock::take(state.clone(), holder).await? == LockOutcome::Taken {
        let is_kubelets = ready.iter().any(|(credential, _)| credential.is_kubelets());
        let is_read = |pod: &StaticPod| ready.iter().any(|(own, _)| pod.kubeconfig() == Some(&own.name));
        let readers: Vec<StaticPod> = StaticPod::ALL.into_iter().filter(is_read).collect();
        for (credential, signed) in ready {
            let certificate = signed.map_or_else(|| renewal::sign_own(&state, &credential, settings.lifetime), Ok)?;
            renewal::install(&state, credential, certificate)?;
        }
        readers.into_iter().try_for_each(|pod| containers::stop(&state, StopContainer { pod }))?;
        if is_kubelets {
            services::run(state.clone(), RunService { service: Service::Kubelet }).await?;
        }
        lock::remove_file(&state);
        said = Some(format!("renewed {names}"));
    }
    if renewal::can_sign(&state, Authority::Etcd) {
        let answered =
            renewals::answer_all(&state, |old| renewal::extend_for_etcd(&state, old, settings.lifetime)).await;
        outcome = outcome.and(answered.context("cannot answer etcd's hosts"));
    }
    if renewal::can_sign(&state, Authority::Cluster) {
        requests::answer_all(&state, settings.lifetime).await.context("cannot answer the workers")?;
    }
    outcome.map(|()| said)
}
