//! The Kubernetes API, through the helper of whichever control plane answers.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use quorate_core::names::NodeName;
use quorate_core::node::Node;
use quorate_core::rpc::kube::{KubeRequest, KubeResponse, Verb};
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout};

use crate::fleet::Fleet;

const ANSWER_WITHIN: Duration = Duration::from_secs(15);
/// Outlasts an election in etcd, and the restart of a server.
const RETRY_FOR: Duration = Duration::from_secs(90);
const RETRY_EVERY: Duration = Duration::from_millis(300);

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

    /// Asks each server once, until one gives an answer that is not about itself.
    pub async fn try_send(&self, verb: Verb, path: &str) -> Result<KubeResponse> {
        let first = self.current.load(Ordering::Relaxed);
        let mut failure = anyhow!("no control plane answers");
        for index in (0..self.servers.len()).map(|offset| (first + offset) % self.servers.len()) {
            let (server, request) = (&self.servers[index], KubeRequest { verb: verb.clone(), path: path.to_owned() });
            failure = match timeout(ANSWER_WITHIN, async { self.fleet.get(server)?.call(request).await }).await {
                Ok(Ok(response)) if response.status < 500 => {
                    self.current.store(index, Ordering::Relaxed);
                    return Ok(response);
                }
                Ok(Ok(response)) => anyhow!("the API server on {server} says: {}", explain(&response)),
                Ok(Err(error)) => error.into(),
                Err(_) => anyhow!("the API server on {server} does not answer"),
            };
        }
        Err(failure)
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

    pub async fn get(&self, path: &str) -> Result<Option<Value>> {
        found(self.send(Verb::Get, path).await?, path)
    }

    pub async fn try_get(&self, path: &str) -> Result<Option<Value>> {
        found(self.try_send(Verb::Get, path).await?, path)
    }

    pub async fn list(&self, path: &str) -> Result<Vec<Value>> {
        Ok(items(self.get(path).await?))
    }

    /// Only each item's metadata.
    pub async fn list_metadata(&self, path: &str) -> Result<Vec<Value>> {
        Ok(items(found(self.send(Verb::ListNames, path).await?, path)?))
    }

    pub async fn node(&self, name: &NodeName) -> Result<Option<Node>> {
        Ok(self.get(&Node::path(name)).await?.map(Node))
    }

    pub async fn try_nodes(&self) -> Result<BTreeMap<NodeName, Node>> {
        let nodes = items(self.try_get("/api/v1/nodes").await?).into_iter().map(Node);
        Ok(nodes.filter_map(|node| Some((node.name()?, node))).collect())
    }
}

fn items(list: Option<Value>) -> Vec<Value> {
    match list.map(|mut list| list["items"].take()) {
        Some(Value::Array(items)) => items,
        _ => Vec::new(),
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
