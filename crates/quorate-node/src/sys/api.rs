//! A small Kubernetes client that keeps only the fields that the daemon reads, since Nodes are large.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::fs;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use quorate_model::base::{CLUSTER_CA, DAEMON_CLIENT};
use reqwest::{Certificate, Client, Identity, Response, Url};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::log::Trouble;
use crate::sys::state::HostState;

const PAGE_SIZE: &str = "100";
const PAGE_TIMEOUT: Duration = Duration::from_secs(30);
/// Short, so that a watch on a server that has lost etcd soon moves to another.
const WATCH_SECONDS: u64 = 60;
/// Well above the largest object that etcd stores.
const MAX_EVENT_BYTES: usize = 4 << 20;
/// A new cluster waits for the daemon, so retries are quick at first, and never slow.
const QUICK_RETRY: Duration = Duration::from_millis(500);
const QUICK_FOR: Duration = Duration::from_secs(180);
const LATER_RETRY: Duration = Duration::from_secs(2);

#[derive(PartialEq)]
pub struct KeyFiles {
    pub ca: Option<Vec<u8>>,
    /// The client's certificate and key.
    pair: Option<Vec<u8>>,
}

impl KeyFiles {
    pub fn read(host: &HostState) -> Self {
        let client = |suffix| fs::read(host.path(&format!("{DAEMON_CLIENT}.{suffix}"))).ok();
        let pair = client("crt").zip(client("key")).map(|(certificate, key)| [certificate, key].join(&b'\n'));
        Self { ca: fs::read(host.path(CLUSTER_CA)).ok(), pair }
    }
}

/// HTTPS clients that trust only the cluster's CA. Each is absent until its files are there.
#[derive(Clone, Default)]
pub struct Clients {
    pub anonymous: Option<Client>,
    pub identified: Option<Client>,
}

impl Clients {
    /// Replaces each client that can be built from `files`, and keeps the other.
    pub fn reload(&mut self, files: &KeyFiles) -> Result<()> {
        let ca = files.ca.as_ref().with_context(|| format!("waiting for {CLUSTER_CA}"))?;
        let roots = Certificate::from_pem_bundle(ca).unwrap_or_default();
        ensure!(!roots.is_empty(), "{CLUSTER_CA} holds no certificate");
        let builder = || {
            let builder =
                Client::builder().http1_only().no_proxy().user_agent("quorate-daemon").pool_max_idle_per_host(1);
            builder.redirect(reqwest::redirect::Policy::none()).tls_certs_only(roots.clone())
        };
        self.anonymous = Some(builder().build().with_context(|| format!("cannot use {CLUSTER_CA}"))?);
        let pair = files.pair.as_ref().with_context(|| format!("waiting for {DAEMON_CLIENT}.crt and .key"))?;
        let identified = Identity::from_pem(pair).and_then(|identity| builder().identity(identity).build());
        self.identified = Some(identified.with_context(|| format!("cannot use {DAEMON_CLIENT}.crt and .key"))?);
        Ok(())
    }
}

/// The fields of one kind of object that the daemon reads.
pub trait Resource: DeserializeOwned {
    const KIND: &str;
    const PATH: &str;
    const FIELD_SELECTOR: &str = "";
}

/// By name, or by `NAMESPACE/NAME`.
pub type Objects<T> = BTreeMap<String, T>;

pub enum Change<T> {
    /// All that there are, in place of what was known.
    Listed(Objects<T>),
    /// `None` for one that is gone.
    Set(String, Option<T>),
    /// A watch has run its time, which is about a minute.
    Quiet,
}

#[derive(Deserialize)]
struct Head {
    metadata: Metadata,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Metadata {
    name: String,
    namespace: Option<String>,
    resource_version: String,
    r#continue: String,
}

impl Metadata {
    fn key(&self) -> String {
        self.namespace.as_ref().map_or_else(|| self.name.clone(), |namespace| format!("{namespace}/{}", self.name))
    }
}

#[derive(Deserialize)]
struct Page<T> {
    metadata: Metadata,
    items: Option<Vec<T>>,
}

#[derive(Deserialize)]
struct Event<T> {
    r#type: String,
    object: T,
}

pub struct Api {
    pub(crate) server: SocketAddr,
    clients: watch::Receiver<Clients>,
    /// Whether the balancer at `server` has a ready API server.
    is_ready: watch::Receiver<bool>,
}

impl Api {
    pub fn new(server: SocketAddr, clients: watch::Receiver<Clients>, is_ready: watch::Receiver<bool>) -> Self {
        Self { server, clients, is_ready }
    }

    /// Each try costs a server that is starting a handshake. One that is not ready may still answer, so tries go on.
    async fn pause_after_failure(&self, failing_for: Duration) {
        let mut is_ready = self.is_ready.clone();
        if *is_ready.borrow() {
            sleep(if failing_for < QUICK_FOR { QUICK_RETRY } else { LATER_RETRY }).await;
        } else {
            timeout(LATER_RETRY, is_ready.wait_for(|is_ready| *is_ready)).await.ok();
        }
    }

    /// Gives `report` all objects of a kind after each change, and about once a minute. It never gives a part.
    pub async fn follow<T: Resource + PartialEq>(&self, mut report: impl FnMut(&Objects<T>)) -> Infallible {
        let mut objects = Objects::new();
        let mirror = |change| {
            match change {
                Change::Listed(all) => objects = all,
                Change::Set(key, object) if objects.get(&key) == object.as_ref() => return,
                Change::Set(key, Some(object)) => _ = objects.insert(key, object),
                Change::Set(key, None) => _ = objects.remove(&key),
                Change::Quiet => {}
            }
            report(&objects);
        };
        self.follow_changes(mirror).await
    }

    /// The first change is always a list.
    pub async fn follow_changes<T: Resource>(&self, mut report: impl FnMut(Change<T>)) -> Infallible {
        let mut trouble = Trouble::about(format!("watching {}", T::KIND));
        let (mut version, mut last_success) = (None, Instant::now());
        loop {
            let started = Instant::now();
            // After a restore, versions may have gone backwards, and a resumed watch would stay silent. So any
            // failure leads to a new list.
            let result = match version.take() {
                None => self.list(&mut report).await.map(Some),
                Some(known) => {
                    let next = self.watch(known, &mut report).await;
                    sleep_until(started + QUICK_RETRY).await;
                    next
                }
            };
            match trouble.check(result) {
                Some(next) => (version, last_success) = (next, Instant::now()),
                None => self.pause_after_failure(last_success.elapsed()).await,
            }
        }
    }

    /// Gives the version from which a watch carries on.
    async fn list<T: Resource>(&self, report: &mut impl FnMut(Change<T>)) -> Result<String> {
        let (mut objects, mut token) = (Objects::new(), String::new());
        loop {
            let response = self.get::<T>(&[("limit", PAGE_SIZE), ("continue", &token)], PAGE_TIMEOUT).await?;
            let body = response.bytes().await.map_err(without_url)?;
            let (heads, page): (Page<Head>, Page<T>) = (serde_json::from_slice(&body)?, serde_json::from_slice(&body)?);
            let keys = heads.items.iter().flatten().map(|head| head.metadata.key());
            objects.extend(keys.zip(page.items.into_iter().flatten()));
            token = page.metadata.r#continue;
            if token.is_empty() {
                report(Change::Listed(objects));
                return Ok(page.metadata.resource_version);
            }
        }
    }

    /// `None` when the server has ended the watch with an error, mostly because the version is too old.
    async fn watch<T: Resource>(
        &self,
        mut version: String,
        report: &mut impl FnMut(Change<T>),
    ) -> Result<Option<String>> {
        let query = [
            ("watch", "true"),
            ("allowWatchBookmarks", "true"),
            ("resourceVersion", &version),
            ("timeoutSeconds", &WATCH_SECONDS.to_string()),
        ];
        let mut response = self.get::<T>(&query, Duration::from_secs(WATCH_SECONDS + 15)).await?;
        let mut buffer = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(without_url)? {
            for piece in chunk.split_inclusive(|&byte| byte == b'\n') {
                buffer.extend_from_slice(piece);
                ensure!(buffer.len() <= MAX_EVENT_BYTES, "an event is larger than {MAX_EVENT_BYTES} bytes");
                let Some(line) = piece.ends_with(b"\n").then(|| std::mem::take(&mut buffer)) else { continue };
                let Event { r#type, object: Head { metadata } } = serde_json::from_slice(&line)?;
                match r#type.as_str() {
                    "ADDED" | "MODIFIED" => {
                        report(Change::Set(metadata.key(), Some(serde_json::from_slice::<Event<T>>(&line)?.object)));
                    }
                    "DELETED" => report(Change::Set(metadata.key(), None)),
                    "BOOKMARK" => {}
                    _ => return Ok(None),
                }
                version = metadata.resource_version;
            }
        }
        report(Change::Quiet);
        Ok(Some(version))
    }

    async fn get<T: Resource>(&self, query: &[(&str, &str)], timeout: Duration) -> Result<Response> {
        let client = self.clients.borrow().identified.clone().context("waiting for the client certificate")?;
        let selector = [("fieldSelector", T::FIELD_SELECTOR)];
        let query = query.iter().chain(&selector).filter(|(_, value)| !value.is_empty());
        let url = Url::parse_with_params(&format!("https://{}{}", self.server, T::PATH), query)?;
        // A new connection each time lets the balancer choose again.
        let request = client.get(url).header("Connection", "close").timeout(timeout);
        let response = request.send().await.map_err(without_url)?;
        if !response.status().is_success() {
            bail!("the API server answers {}", response.status());
        }
        Ok(response)
    }
}

/// The innermost cause. The outer ones hold the URL, which would make each repeat of a failure look new.
pub fn without_url(error: reqwest::Error) -> anyhow::Error {
    anyhow!("{}", anyhow::Error::new(error.without_url()).root_cause())
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_failed_watch_waits_for_a_ready_server_but_not_for_good() {
        let (ready, is_ready) = watch::channel(false);
        let api = Api::new(([127, 0, 0, 1], 1).into(), watch::channel(Clients::default()).1, is_ready);
        let pause = || Box::pin(api.pause_after_failure(Duration::ZERO));
        assert!(timeout(LATER_RETRY * 10, pause()).await.is_ok());

        let mut waiting = pause();
        assert!((&mut waiting).now_or_never().is_none());
        ready.send_replace(true);
        assert!(waiting.now_or_never().is_some());
        assert!(pause().now_or_never().is_none(), "a ready server that fails is not asked again at once");
    }
}
