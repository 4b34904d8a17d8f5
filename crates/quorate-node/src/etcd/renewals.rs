//! A host with only etcd has neither a CA's key nor a way to the API, so it asks the control planes through etcd.
//!
//! Whoever can write there rules the cluster anyway, and gains only time for a certificate that is still valid.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use aws_lc_rs::digest::{SHA256, digest};
use quorate_model::stored::EtcdAccess;

use super::client::{Client, channel_to};
use super::kv::{Entry, Found, Grant, LeaseState, Put, Range};
use crate::sys::installed;
use crate::sys::state::HostState;

const ASKED: &str = "/quorate/renewals/";
const ANSWERED: &str = "/quorate/renewed/";
/// A request and its answer share a lease, which ends both.
const KEPT_SECONDS: i64 = 3600;
const ANSWER_WITHIN: Duration = Duration::from_secs(10);

/// Gives the successor of `old` once a control plane has answered; until then, sees that the request is there.
pub async fn ask(state: &HostState, old: &str) -> Result<Option<String>> {
    let (client, id) = (Client::local(state)?, hex::encode(digest(&SHA256, old.as_bytes())));
    if let Some(answer) = client.below(&format!("{ANSWERED}{id}")).await?.pop() {
        return Ok(Some(String::from_utf8(answer.value)?));
    }
    let key = format!("{ASKED}{id}");
    if client.below(&key).await?.is_empty() {
        let lease: LeaseState =
            client.call("/etcdserverpb.Lease/LeaseGrant", Grant { seconds: KEPT_SECONDS }, ANSWER_WITHIN).await?;
        client.put(Put { key: key.into(), value: old.into(), lease: lease.id }).await?;
    }
    Ok(None)
}

/// On a control plane. A request that `extend` refuses is left to expire, and is the error.
pub async fn answer_all(state: &HostState, extend: impl Fn(&str) -> Result<String>) -> Result<()> {
    let Some(access) = installed::files(state).api_server().and_then(EtcdAccess::of) else { return Ok(()) };
    let mut outcome = Err(anyhow!("the API server names no member"));
    for url in &access.servers {
        let client = Client { channel: channel_to(state, &access, url)? };
        match client.below(ASKED).await {
            Ok(requests) => return answer(&client, requests, extend).await,
            Err(error) => outcome = Err(error),
        }
    }
    outcome
}

async fn answer(client: &Client, requests: Vec<Entry>, extend: impl Fn(&str) -> Result<String>) -> Result<()> {
    let mut outcome = Ok(());
    for Entry { key, value, lease, .. } in requests {
        let key = String::from_utf8_lossy(&key).replacen(ASKED, ANSWERED, 1);
        if client.below(&key).await?.is_empty() {
            match extend(&String::from_utf8_lossy(&value)) {
                Ok(certificate) => client.put(Put { key: key.into(), value: certificate.into(), lease }).await?,
                Err(error) => outcome = Err(error),
            }
        }
    }
    outcome
}

impl Client {
    pub(super) async fn below(&self, prefix: &str) -> Result<Vec<Entry>> {
        let range = Range { key: prefix.into(), end: [prefix.as_bytes(), &[u8::MAX]].concat(), ..Range::default() };
        let found: Found = self.call("/etcdserverpb.KV/Range", range, ANSWER_WITHIN).await.context("etcd")?;
        Ok(found.entries)
    }

    pub(super) async fn put(&self, put: Put) -> Result<()> {
        self.call("/etcdserverpb.KV/Put", put, ANSWER_WITHIN).await.context("etcd")
    }
}
