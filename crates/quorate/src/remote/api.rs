//! The Kubernetes API, through the helper of whichever control plane answers.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use futures::future::try_join_all;
use quorate_model::base::NodeName;
use quorate_model::observed::{Lease, Node, Object, objects};
use quorate_model::rpc::{KubeRequest, KubeResponse, Verb};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout};

use crate::remote::fleet::Fleet;

const ANSWER_WITHIN: Duration = Duration::from_secs(15);
/// Outlasts an election in etcd, and the restart of a server.
const RETRY_FOR: Duration = Duration::from_secs(90);
const RETRY_EVERY: Duration = Duration::from_millis(300);
/// client-go's number.
const RETRIES: u32 = 10;
/// In seconds.
const LONGEST_PAUSE: u64 = 10;
/// A server whose etcd is down fails slowly and for good, and a look must not wait for that again and again.
const FAILING_FOR: Duration = Duration::from_secs(3);
const PAGE: usize = 500;
/// A wait also looks at what no watch shows, such as a crashing service.
const WATCH_SECONDS: u32 = 2;

/// The request that ends when a list is no longer as it was read.
pub struct Bookmark(String);

pub struct Api {
    fleet: Fleet,
    servers: Vec<NodeName>,
    /// The one that answered last.
    current: AtomicUsize,
}

impl Api {
    pub fn new(fleet: &Fleet, servers: impl IntoIterator<Item = NodeName>) -> Self {
        Self { fleet: fleet.clone(), servers: servers.into_iter().collect(), current: AtomicUsize::new(0) }
    }

    /// Asks each server, until one gives an answer that is not about itself. As client-go does, it asks again after the
    /// time that a busy server names; and it gives a read that a server fails a few more tries.
    pub async fn try_send(&self, verb: Verb, path: &str) -> Result<KubeResponse> {
        let (began, mut tries) = (Instant::now(), 0);
        let is_read = matches!(verb, Verb::Get | Verb::ListNames);
        loop {
            let (response, server) = self.ask_each(&verb, path).await?;
            // To an eviction, 429 is the answer of a disruption budget.
            if response.status < 500 && (response.status != 429 || path.ends_with("/eviction")) {
                return Ok(response);
            }
            tries += 1;
            let pause = match response.retry_after {
                Some(seconds) if response.status == 429 => Some(Duration::from_secs(seconds.min(LONGEST_PAUSE))),
                _ if response.status == 429 || is_read && began.elapsed() < FAILING_FOR => Some(RETRY_EVERY),
                _ => None,
            };
            match pause.filter(|_| tries <= RETRIES) {
                Some(pause) => sleep(pause).await,
                None => bail!("the API server on {server} says: {}", explain(&response)),
            }
        }
    }

    /// The first answer below 500, else the last of any kind.
    async fn ask_each(&self, verb: &Verb, path: &str) -> Result<(KubeResponse, &NodeName)> {
        let first = self.current.load(Ordering::Relaxed);
        let mut last = Err(anyhow!("no control plane answers"));
        for index in (0..self.servers.len()).map(|offset| (first + offset) % self.servers.len()) {
            let (server, request) = (&self.servers[index], KubeRequest { verb: verb.clone(), path: path.to_owned() });
            last = match timeout(ANSWER_WITHIN, self.fleet.call(server, request)).await {
                Ok(Ok(response)) if response.status < 500 => {
                    self.current.store(index, Ordering::Relaxed);
                    return Ok((response, server));
                }
                Ok(Ok(response)) => Ok((response, server)),
                Ok(Err(error)) => last.or(Err(error.into())),
                Err(_) => last.or(Err(anyhow!("the API server on {server} does not answer"))),
            };
        }
        last
    }

    /// Keeps asking while no server answers.
    pub async fn send(&self, verb: Verb, path: &str) -> Result<KubeResponse> {
        let deadline = Instant::now() + RETRY_FOR;
        loop {
            match self.try_send(verb.clone(), path).await {
                Err(_) if Instant::now() < deadline && self.servers.iter().any(|name| self.fleet.get(name).is_ok()) => {
                    sleep(RETRY_EVERY).await;
                }
                answer => return answer,
            }
        }
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>> {
        found(self.send(Verb::Get, path).await?, path)?.map(|object| parse(object, path)).transpose()
    }

    /// An object that is gone needs no patch.
    pub async fn patch(&self, path: &str, patch: Value) -> Result<()> {
        found(self.send(Verb::MergePatch(patch), path).await?, path).map(drop)
    }

    pub async fn delete(&self, path: &str) -> Result<()> {
        found(self.send(Verb::Delete, path).await?, path).map(drop)
    }

    pub async fn try_get<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>> {
        found(self.try_send(Verb::Get, path).await?, path)?.map(|object| parse(object, path)).transpose()
    }

    /// Those of these objects that exist, by their paths.
    pub async fn try_get_all<T: DeserializeOwned>(&self, paths: &[impl AsRef<str>]) -> Result<BTreeMap<String, T>> {
        let live = try_join_all(paths.iter().map(|path| self.try_get(path.as_ref()))).await?;
        Ok(paths.iter().zip(live).filter_map(|(path, live)| Some((path.as_ref().to_owned(), live?))).collect())
    }

    pub async fn list<T: DeserializeOwned>(&self, path: &str) -> Result<Vec<T>> {
        Ok(self.list_to_watch(path).await?.0)
    }

    pub async fn list_to_watch<T: DeserializeOwned>(&self, path: &str) -> Result<(Vec<T>, Bookmark)> {
        pages(path, async |page| self.send(Verb::Get, page).await).await
    }

    /// Until the list changes, but only for a moment. Whoever reads it again meets any fault.
    pub async fn await_change(&self, Bookmark(path): Bookmark) {
        if !self.ask_each(&Verb::AwaitEvent, &path).await.is_ok_and(|(response, _)| response.status == 200) {
            sleep(RETRY_EVERY).await;
        }
    }

    /// Only each item's metadata.
    pub async fn list_metadata(&self, path: &str) -> Result<Vec<Object>> {
        Ok(pages(path, async |page| self.send(Verb::ListNames, page).await).await?.0)
    }

    /// With [`Verb::Get`] or [`Verb::ListNames`].
    pub async fn try_list<T: DeserializeOwned>(&self, verb: Verb, path: &str) -> Result<Vec<T>> {
        Ok(pages(path, async |page| self.try_send(verb.clone(), page).await).await?.0)
    }

    pub async fn node(&self, name: &NodeName) -> Result<Option<Node>> {
        self.get(&Node::path(name)).await
    }

    /// When its kubelet last renewed its lease.
    pub async fn last_heard(&self, node: &NodeName) -> Result<Option<String>> {
        Ok(self.get::<Lease>(&Lease::path(node)).await?.and_then(|lease| lease.spec.renew_time))
    }

    pub async fn try_nodes(&self) -> Result<BTreeMap<NodeName, Node>> {
        let nodes = self.try_list::<Node>(Verb::Get, "/api/v1/nodes").await?.into_iter();
        Ok(nodes.filter_map(|node| Some((node.name()?, node))).collect())
    }
}

pub fn parse<T: DeserializeOwned>(object: Value, path: &str) -> Result<T> {
    objects::parse(object).with_context(|| format!("the API's answer for {path} cannot be read"))
}

async fn pages<T: DeserializeOwned>(
    path: &str,
    get: impl AsyncFn(&str) -> Result<KubeResponse>,
) -> Result<(Vec<T>, Bookmark)> {
    let query = format!("{path}{}", if path.contains('?') { '&' } else { '?' });
    let first = format!("{query}limit={PAGE}");
    let (mut items, mut page) = (Vec::new(), first.clone());
    loop {
        let response = get(&page).await?;
        // etcd has compacted the revision that the earlier pages were of.
        if response.status == 410 && page != first {
            (items, page) = (Vec::new(), first.clone());
            continue;
        }
        let mut list = found(response, path)?.unwrap_or_default();
        for item in list.get_mut("items").and_then(Value::as_array_mut).into_iter().flatten() {
            items.push(parse(item.take(), path)?);
        }
        match list["metadata"]["continue"].as_str().filter(|token| !token.is_empty()) {
            // The token is base64 of the kind that is made for URLs.
            Some(token) => page = format!("{first}&continue={token}"),
            None => {
                let version = list["metadata"]["resourceVersion"].as_str().unwrap_or_default();
                let watch = format!("{query}watch=true&resourceVersion={version}&timeoutSeconds={WATCH_SECONDS}");
                return Ok((items, Bookmark(watch)));
            }
        }
    }
}

/// The body of a good answer; `None` if there is no such object.
pub fn found(response: KubeResponse, path: &str) -> Result<Option<Value>> {
    match response.status {
        200..300 => Ok(Some(response.body)),
        404 => Ok(None),
        _ => bail!("the API refused {path}: {}", explain(&response)),
    }
}

pub fn explain(response: &KubeResponse) -> String {
    let message = response.body["message"].as_str().or(response.body.as_str()).unwrap_or_default();
    let cause = response.body["details"]["causes"][0]["message"].as_str().filter(|cause| !message.contains(cause));
    format!("{} ({})", [message.trim()].into_iter().chain(cause).collect::<Vec<_>>().join(" "), response.status)
}
