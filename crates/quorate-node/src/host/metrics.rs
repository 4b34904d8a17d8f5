//! What the host's etcd member measures of its disk and its peers.

use std::fs;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use quorate_model::observed::EtcdMetrics;
use quorate_model::rpc::ReadEtcdMetrics;
use reqwest::{Certificate, Client, Identity};

use crate::sys::state::HostState;

const ANSWER_WITHIN: Duration = Duration::from_secs(2);

pub async fn read(state: Arc<HostState>, ReadEtcdMetrics { url, ca, client }: ReadEtcdMetrics) -> Result<EtcdMetrics> {
    let file = |path: &String| fs::read(state.path(path));
    let roots = Certificate::from_pem_bundle(&ca.as_ref().map(file).transpose()?.unwrap_or_default())?;
    let mut builder = Client::builder().http1_only().no_proxy().timeout(ANSWER_WITHIN).tls_certs_only(roots);
    if let Some(pair) = client.filter(|_| url.starts_with("https:")) {
        builder = builder.identity(Identity::from_pem(&[file(&pair.certificate)?, file(&pair.key)?].join(&b'\n'))?);
    }
    let answer = builder.build()?.get(format!("{url}/metrics")).send().await?.error_for_status()?;
    Ok(EtcdMetrics::parse(&answer.text().await?))
}
