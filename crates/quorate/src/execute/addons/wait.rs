//! Waits for an add-on's named conditions, and gives the cause as soon as one shows that will not pass.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::mem::{Discriminant, discriminant};
use std::time::Duration;

use anyhow::{Error, Result, anyhow};
use futures::future::try_join_all;
use quorate_model::base::NodeName;
use quorate_model::base::log::{Line, telling};
use quorate_model::cluster::addons::Release;
use quorate_model::observed::{Event, Metadata, Node, Object, Pod, Workload};
use quorate_model::rpc::Verb;
use quorate_planner::diagnose::stuck::{Cause, Stuck};
use quorate_planner::diagnose::{rollout, stuck};
use quorate_planner::plan::addon_losses::ObjectName;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::OnceCell;
use tokio::time::{Instant, sleep};

use crate::execute::Task;
use crate::execute::deadline::extended;
use crate::observe::losses::stored_objects;
use crate::observe::releases;

/// On top of the pause that every wait has. A look takes several lists.
const PAUSE: Duration = Duration::from_millis(500);
/// The kubelet tells nothing of a pull until it ends.
const WHILE_PULLING: Duration = Duration::from_secs(900);
/// Someone else's program may take its time to start.
const OTHERWISE: Duration = Duration::from_secs(300);
const LOG_LINES: usize = 8;

pub struct Waiter<'a> {
    task: &'a Task<'a>,
    release: Option<&'a Release>,
    /// The objects whose conditions are not met yet.
    paths: Vec<String>,
    /// What the release's manifest names. Read only if an object leaves, since it may have megabytes.
    named: OnceCell<Vec<ObjectName>>,
    /// When each cause was first seen.
    since: HashMap<(String, Discriminant<Cause>), Instant>,
    /// Pods that were stuck before this wait have yet to be replaced.
    is_resuming: bool,
}

/// What is still awaited.
pub struct Lack {
    state: String,
    stuck: Option<Stuck>,
}

fn made_later(release: &Release) -> impl Iterator<Item = &'static str> {
    release.builtin.into_iter().flat_map(|builtin| builtin.about().made_later).copied()
}

impl<'a> Waiter<'a> {
    pub fn new(task: &'a Task<'a>, release: Option<&'a Release>, paths: Vec<String>) -> Self {
        Self { task, release, paths, named: OnceCell::new(), since: HashMap::new(), is_resuming: false }
    }

    pub async fn of_release(task: &'a Task<'a>, release: &'a Release) -> Result<Self> {
        let of_kind = async |(api, resource): (&str, &str)| {
            let query = format!("{api}/{resource}?labelSelector=app.kubernetes.io/managed-by%3DHelm");
            let list = task.api.list_metadata(&query).await?;
            let path = |Object { metadata: own }: &Object| match own.namespace.as_str() {
                "" => format!("{api}/{resource}/{}", own.name),
                within => format!("{api}/namespaces/{within}/{resource}/{}", own.name),
            };
            anyhow::Ok(Vec::from_iter(list.iter().filter(|object| release.owns(&object.metadata)).map(path)))
        };
        let mut paths = try_join_all(rollout::AWAITED.map(of_kind)).await?.concat();
        paths.extend(made_later(release).map(str::to_owned));
        Ok(Self::new(task, Some(release), paths))
    }

    /// With `nodes`, each must also be Ready or have a pod of the add-on: a controller takes a moment to see a node.
    pub async fn until_ready(mut self, nodes: &BTreeSet<NodeName>) -> Result<()> {
        let mut deadline = self.task.deadline();
        self.is_resuming = true;
        while let Some(Lack { state, stuck }) = self.look(nodes).await? {
            let is_pulling = stuck.as_ref().is_some_and(|stuck| stuck.cause == Cause::Pulling);
            deadline.allow(if is_pulling { WHILE_PULLING } else { OTHERWISE });
            if let Err(stall) = deadline.wait(state).await {
                let fix = stuck.map(|stuck| format!("\n  fix: {}", stuck.fix()));
                return Err(extended(stall, fix.unwrap_or_default()));
            }
            sleep(PAUSE).await;
        }
        Ok(())
    }

    /// `None` once every condition is met, and an error if a cause lasts.
    pub async fn look(&mut self, awaited: &BTreeSet<NodeName>) -> Result<Option<Lack>> {
        let is_network = self.release.is_some_and(Release::is_network);
        let nodes = self.task.api.list::<Node>("/api/v1/nodes").await?.into_iter();
        let nodes = BTreeMap::from_iter(nodes.map(|node| (node.metadata.name.clone(), node)));
        let is_lost = |name: &str| nodes.get(name).is_none_or(Node::is_lost);
        let (mut lacks, mut causes, mut served) = (Vec::new(), Vec::new(), BTreeSet::new());
        for path in std::mem::take(&mut self.paths) {
            let object: Workload = self.task.api.get(&path).await?.unwrap_or_default();
            // Helm does not wait for what it deletes, so that may have been listed.
            let is_leaving = object.kind.is_empty() || object.metadata.deletion_timestamp.is_some();
            if is_leaving && !self.is_wanted(&path).await? {
                continue;
            }
            let is_workload = object.spec.template.is_some();
            let lack = if object.kind.is_empty() {
                Some(format!("{path} does not exist yet"))
            } else if is_network && object.kind != "CustomResourceDefinition" && !rollout::is_on_host_network(&object) {
                continue;
            } else if is_workload {
                let mut pods: Vec<Pod> = self.list(&object, "/api/v1", "pods").await?;
                let lost = pods.extract_if(.., |pod| pod.spec.node_name.as_deref().is_some_and(is_lost)).count();
                served.extend(pods.iter().filter_map(|pod| pod.spec.node_name.clone()));
                let lack = rollout::lacks(&object, lost as u64);
                if lack.is_some() {
                    causes.extend(self.causes(&object, &pods).await?);
                }
                lack
            } else if lacks.is_empty() {
                self.silent_webhook(&object).await.or(rollout::lacks(&object, 0))
            } else {
                // A webhook is asked only once its pods run, since a silent one costs a time-out.
                Some(String::new())
            };
            // A new node may yet add to a workload's pods.
            if lack.is_some() || is_workload {
                self.paths.push(path);
            }
            lacks.extend(lack);
        }
        self.is_resuming = false;
        let is_unserved = |name: &&str| !is_lost(name) && !served.contains(*name) && !nodes[*name].is_ready();
        lacks.extend(
            awaited.iter().map(NodeName::as_str).filter(is_unserved).map(|name| format!("{name} has no pod yet")),
        );
        let is_settling = nodes.iter().any(|(name, node)| !is_lost(name) && !node.is_ready());
        let stuck = self.judge(causes, is_settling).await?;
        let Some(lack) = lacks.into_iter().next() else { return Ok(None) };
        let state = match &stuck {
            Some(stuck) => self.with_last_words(stuck).await,
            None => lack,
        };
        Ok(Some(Lack { state, stuck }))
    }

    async fn is_wanted(&self, path: &str) -> Result<bool> {
        let Some(release) = self.release.filter(|release| !made_later(release).any(|own| own == path)) else {
            return Ok(true);
        };
        let read = async || {
            let observed = releases(self.task.api, std::slice::from_ref(release), &[]).await?;
            anyhow::Ok(stored_objects(self.task.api, release, &observed).await?.into_keys().collect())
        };
        Ok(self.named.get_or_try_init(read).await?.iter().any(|name| rollout::is_at(name, path)))
    }

    async fn list<T: DeserializeOwned>(&self, workload: &Workload, api: &str, resource: &str) -> Result<Vec<T>> {
        let (namespace, selector) = (&workload.metadata.namespace, rollout::selector(workload));
        self.task.api.list(&format!("{api}/namespaces/{namespace}/{resource}?labelSelector={selector}")).await
    }

    async fn events(&self, namespace: &str) -> Result<Vec<Event>> {
        let others = "reason!%3DScheduled,reason!%3DCreated,reason!%3DKilling,reason!%3DLeaderElection";
        self.task.api.list(&format!("/api/v1/namespaces/{namespace}/events?fieldSelector={others}")).await
    }

    async fn causes(&self, workload: &Workload, pods: &[Pod]) -> Result<Vec<Stuck>> {
        let sets: Vec<Workload> = match workload.kind == "Deployment" {
            true => self.list(workload, "/apis/apps/v1", "replicasets").await?,
            false => Vec::new(),
        };
        let events = self.events(&workload.metadata.namespace).await?;
        if self.is_resuming {
            // The cause may be mended by now. A StatefulSet never replaces such a pod, not even for a new revision.
            let makers = || sets.iter().filter(|set| set.metadata.is_owned_by(&workload.metadata)).chain([workload]);
            let own = pods.iter().filter(|pod| makers().any(|maker| pod.metadata.is_owned_by(&maker.metadata)));
            for stuck in
                stuck::explain(&Vec::from_iter(own.cloned()), &events).iter().filter(|stuck| stuck.is_backing_off())
            {
                self.task.api.delete(&stuck.pod_path()).await?;
            }
            return Ok(Vec::new());
        }
        let Some((maker, pods)) = rollout::present(workload, &sets, pods) else { return Ok(Vec::new()) };
        Ok(stuck::explain(&pods, &events).into_iter().chain(stuck::refused(&maker.metadata, &events)).collect())
    }

    async fn silent_webhook(&self, configuration: &Workload) -> Option<String> {
        for webhook in rollout::webhooks(configuration) {
            let Some(path) = webhook.proxy_path else {
                return Some(format!("the webhook {} has no CA yet", webhook.name));
            };
            if let Err(error) = self.task.api.try_send(Verb::Get, &path).await
                && rollout::is_silence(&error.to_string())
            {
                return Some(format!("the webhook {} does not answer: {error}", webhook.name));
            }
        }
        None
    }

    /// Fails on a cause that has lasted, else gives the most telling one. While nodes start, no pod fits anywhere.
    async fn judge(&mut self, mut causes: Vec<Stuck>, is_settling: bool) -> Result<Option<Stuck>> {
        causes.retain(|stuck| !(is_settling && stuck.cause == Cause::Unschedulable));
        causes.sort();
        let key = |stuck: &Stuck| (stuck.name.clone(), discriminant(&stuck.cause));
        self.since.retain(|known, _| causes.iter().any(|stuck| key(stuck) == *known));
        for stuck in &causes {
            let seen_for = self.since.entry(key(stuck)).or_insert_with(Instant::now).elapsed();
            if stuck.lasts_after().is_some_and(|seconds| seen_for.as_secs() >= seconds) {
                let log: String = self.log(stuck).await.iter().map(|line| format!("\n  | {line}")).collect();
                let name = self.release.map_or("NodeLocal DNS", |release| &release.name);
                return Err(anyhow!("{name} is stuck: {}{log}\n  fix: {}", stuck.message, stuck.fix()));
            }
        }
        Ok(causes.into_iter().next())
    }

    async fn with_last_words(&self, stuck: &Stuck) -> String {
        self.log(stuck).await.last().map_or_else(|| stuck.message.clone(), |line| format!("{}: {line}", stuck.message))
    }

    /// The telling lines of a crashed container's log; none if the kubelet cannot be asked.
    async fn log(&self, stuck: &Stuck) -> Vec<String> {
        let Some(path) = stuck.log_path() else { return Vec::new() };
        let log = match self.task.api.try_get(&path).await {
            Ok(Some(Value::String(log))) => log,
            Ok(Some(one_line_of_json)) => one_line_of_json.to_string(),
            _ => return Vec::new(),
        };
        let log = self.release.map_or(log.clone(), |release| release.without_secrets(&log));
        let lines: Vec<Line> = log.lines().map(|line| Line { text: line.to_owned(), ..Line::default() }).collect();
        telling(&lines, LOG_LINES)
    }

    /// The Jobs and pods in a namespace that Helm made as hooks.
    pub async fn hooks(&self, namespace: &str) -> Result<Vec<Metadata>> {
        let mut hooks = Vec::new();
        for query in
            [format!("/apis/batch/v1/namespaces/{namespace}/jobs"), format!("/api/v1/namespaces/{namespace}/pods")]
        {
            let all = self.task.api.list_metadata(&query).await?.into_iter().map(|object| object.metadata);
            hooks.extend(all.filter(|own| own.annotation("helm.sh/hook").is_some()));
        }
        Ok(hooks)
    }

    /// Ends only when a hook that is not among `earlier` is stuck for good.
    pub async fn watch_hooks(&mut self, namespace: &str, earlier: &[Metadata]) -> Error {
        loop {
            sleep(PAUSE * 2).await;
            // Whether the API answers is for Helm to judge.
            let Ok((hooks, causes)) = self.hook_causes(namespace, earlier).await else { continue };
            match (self.judge(causes, false).await, hooks.first()) {
                (Err(stuck), _) => return stuck,
                (Ok(Some(stuck)), _) => self.task.progress.wait(self.with_last_words(&stuck).await),
                (Ok(None), Some(hook)) => self.task.progress.wait(format!("the hook {} runs", hook.name)),
                (Ok(None), None) => {}
            }
        }
    }

    async fn hook_causes(&self, namespace: &str, earlier: &[Metadata]) -> Result<(Vec<Metadata>, Vec<Stuck>)> {
        let mut hooks = self.hooks(namespace).await?;
        hooks.retain(|hook| !earlier.iter().any(|old| old.uid == hook.uid));
        if hooks.is_empty() {
            return Ok(Default::default());
        }
        let mut pods: Vec<Pod> = self.task.api.list(&format!("/api/v1/namespaces/{namespace}/pods")).await?;
        pods.retain(|pod| hooks.iter().any(|hook| pod.metadata.uid == hook.uid || pod.metadata.is_owned_by(hook)));
        let events = self.events(namespace).await?;
        let refusals = hooks.iter().filter_map(|hook| stuck::refused(hook, &events));
        let causes = stuck::explain(&pods, &events).into_iter().chain(refusals).collect();
        Ok((hooks, causes))
    }
}
