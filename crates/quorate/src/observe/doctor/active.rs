//! Starts a pod on each node, tests the network between them, and removes them again.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::future::join_all;
use quorate_model::base::{Code, Finding, NodeName, counted};
use quorate_model::cluster::{family_name, releases};
use quorate_model::observed::objects::{Event, Object, Pod, Service};
use quorate_model::observed::{LABEL, Observation};
use quorate_model::rpc::{DialFromPod, ListenInPod, Listeners, OpenListeners, ResolveInPod, Target, Verb, Verdict};
use quorate_planner::diagnose::active::{LIFETIME, NAMESPACE, PORT, Trial};
use quorate_planner::diagnose::{Examination, ExaminedHost, active};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::{age, call};
use crate::output::progress::Progress;
use crate::remote::api::{Api, found};
use crate::remote::fleet::Fleet;

const POLICIES: &str = "networkpolicies";
const POLL: Duration = Duration::from_millis(200);
const START_WITHIN: Duration = Duration::from_secs(45);
/// kube-proxy needs a moment for a new Service, and a pod network for a new pod's routes.
pub const SETTLE_WITHIN: Duration = Duration::from_secs(8);
/// No back-off holds up the paths between pods, which a new node has soon after it is Ready.
const PATHS_WITHIN: Duration = Duration::from_secs(30);

pub struct Run<'a> {
    pub fleet: &'a Fleet,
    pub api: &'a Api,
    /// Tells this run's objects from those of another.
    pub id: String,
    pub progress: Progress,
}

struct TestPod {
    node: NodeName,
    uid: String,
    address: IpAddr,
    listeners: Listeners,
    is_backend: bool,
}

fn address(pod: &Pod, family: usize) -> Option<IpAddr> {
    pod.status.pod_ips.get(family)?.ip.parse().ok()
}

fn path(kind: &str) -> String {
    let group = if kind == POLICIES { "/apis/networking.k8s.io" } else { "/api" };
    format!("{group}/v1/namespaces/{NAMESPACE}/{kind}")
}

/// The Ready nodes whose hosts answer, each with a pause image that it has.
pub fn nodes(examination: &Examination, observed: &Observation) -> Vec<(NodeName, String)> {
    let with_image = |(name, host): (&NodeName, &ExaminedHost)| {
        let node = observed.node(name).filter(|node| node.is_ready())?;
        let held =
            node.status.images.iter().flat_map(|image| &image.names).find(|name| name.contains("pause:")).cloned();
        let usual = || releases::pause_image(&releases::default_versions(None));
        Some((name.clone(), host.setup.pause_image.clone().or(held).unwrap_or_else(usual)))
    };
    examination.hosts.iter().filter_map(with_image).collect()
}

impl Run<'_> {
    /// Whatever comes of it, let it finish and call [`Self::remove`] afterwards.
    pub async fn start(&self, nodes: &[(NodeName, String)]) -> Result<()> {
        // A policy that is there must not fail the test. Where there is none, one would only be in the way.
        if !self.list::<Object>(POLICIES, "limit=1").await?.is_empty() {
            self.create(POLICIES, active::policy(&self.id)).await?;
        }
        // One more pod stands behind the Service, so that none has to reach itself through it.
        let placed: Vec<_> = nodes.iter().chain(nodes.first()).collect();
        self.create("services", active::service(&self.id)).await?;
        let pods = placed.iter().enumerate().map(|(index, (node, image))| {
            self.create("pods", active::pod(&self.id, index, node, image, index == nodes.len()))
        });
        join_all(pods).await.into_iter().collect::<Result<Vec<_>>>().map(drop)
    }

    /// A failure counts once it has lasted for `settle`.
    pub async fn test(&self, settle: Duration) -> Result<Trial> {
        let placed = self.await_pods().await?;
        let service =
            self.list("services", &format!("labelSelector={LABEL}%3D{}", self.id)).await?.pop().unwrap_or_default();
        let first = self.in_family(&placed, &service, 0, settle).await?;
        let second = placed.iter().find_map(|pod| address(pod, 1)).filter(|_| first.findings().is_empty());
        let Some(second) = second else { return Ok(first) };
        Ok(Trial {
            family: Some(family_name(second).to_owned()),
            ..self.in_family(&placed, &service, 1, settle).await?
        })
    }

    /// `family` is 0 for the primary one and 1 for the secondary.
    async fn in_family(&self, placed: &[Pod], service: &Service, family: usize, settle: Duration) -> Result<Trial> {
        let (mut pods, mut not_started) = (Vec::new(), BTreeMap::new());
        for (node, started) in join_all(placed.iter().map(|pod| self.enter(pod, family))).await.into_iter().flatten() {
            match started {
                Ok(pod) => pods.push(pod),
                Err(why) => drop(not_started.insert(node, why)),
            }
        }
        let api = self.api.try_get("/api/v1/namespaces/default/services/kubernetes").await?.unwrap_or_default();
        let service = Some(service).filter(|_| pods.iter().any(|pod| pod.is_backend));
        let began = Instant::now();
        loop {
            self.progress.wait(format!("dialling from {}", counted(pods.len(), "pod")));
            let mut tried = Trial::default();
            for part in join_all((0..pods.len()).map(|index| self.dial(&pods, index, service, &api))).await {
                let part = part.map_err(anyhow::Error::msg)?;
                tried.pods.extend(part.pods);
                tried.service.extend(part.service);
                tried.api.extend(part.api);
                tried.dns.extend(part.dns);
            }
            let findings = tried.findings();
            let is_path =
                |finding: &Finding| matches!(finding.code, Code::PodNetworkBroken | Code::PodLargePacketsLost);
            let settle = if findings.iter().any(is_path) { settle.min(PATHS_WITHIN) } else { settle };
            if findings.is_empty() || began.elapsed() >= settle {
                return Ok(Trial { not_started, ..tried });
            }
            sleep(POLL).await;
        }
    }

    async fn create(&self, kind: &str, object: Value) -> Result<Value> {
        found(self.api.try_send(Verb::Create(object), &path(kind)).await?, kind)?.context("the API has no kube-system")
    }

    async fn list<T: DeserializeOwned>(&self, kind: &str, query: &str) -> Result<Vec<T>> {
        self.api.try_list(Verb::Get, &format!("{}?{query}", path(kind))).await
    }

    async fn await_pods(&self) -> Result<Vec<Pod>> {
        let deadline = Instant::now() + START_WITHIN;
        loop {
            let query = format!("{}?labelSelector={LABEL}%3D{}", path("pods"), self.id);
            let (pods, bookmark) = self.api.list_to_watch::<Pod>(&query).await?;
            let pending = pods.iter().filter(|pod| pod.status.phase == "Pending").count();
            if pending == 0 || Instant::now() >= deadline {
                return Ok(pods);
            }
            self.progress.wait(format!("{} of {} test pods have started", pods.len() - pending, pods.len()));
            self.api.await_change(bookmark).await;
        }
    }

    /// Opens listeners in a pod, or says why it is of no use.
    async fn enter(&self, pod: &Pod, family: usize) -> Option<(NodeName, Result<TestPod, String>)> {
        let (node, uid) = (pod.node()?, pod.uid().to_owned());
        let Some(address) = address(pod, family).filter(|_| pod.status.phase == "Running") else {
            let events = self.list("events", &format!("fieldSelector=type%3DWarning,involvedObject.uid%3D{uid}")).await;
            let why = events.unwrap_or_default().pop().map(|event: Event| event.message).or(pod.status.message.clone());
            return Some((node, Err(why.unwrap_or("the kubelet gives no reason".to_owned()))));
        };
        let listeners = OpenListeners { name: node.clone(), address, ports: [PORT].into() };
        let listeners = call(self.fleet, &node, ListenInPod { uid: uid.clone(), listeners }).await;
        let is_backend = pod.metadata.label("quorate/backend") == Some("true");
        Some((node.clone(), listeners.map(|listeners| TestPod { node, uid, address, listeners, is_backend })))
    }

    async fn dial(
        &self,
        pods: &[TestPod],
        index: usize,
        service: Option<&Service>,
        api: &Service,
    ) -> Result<Trial, String> {
        let TestPod { node, uid, address, is_backend, .. } = &pods[index];
        let others: Vec<&TestPod> = active::neighbours(index, pods.len()).map(|other| &pods[other]).collect();
        let to_pod = |pod: &&TestPod| Target {
            host: pod.address.to_string(),
            port: PORT,
            listeners: Some(pod.listeners.clone()),
        };
        let from_pod = async |targets: Vec<Target>| {
            let dialled = call(self.fleet, node, DialFromPod { uid: uid.clone(), targets }).await?;
            Ok::<Vec<Verdict>, String>(dialled.into_iter().map(|dialled| dialled.verdict).collect())
        };
        let to_service = async |service: Option<&Service>| {
            let target = service.filter(|_| !is_backend).and_then(|service| {
                let port = service.spec.ports.first()?.port;
                let host =
                    service.spec.cluster_ips.iter().find(|own| own.contains(':') == address.is_ipv6())?.to_owned();
                Some(Target { host, port, listeners: None })
            });
            let verdicts = from_pod(Vec::from_iter(target)).await?;
            Ok(verdicts.into_iter().map(|verdict| (node.clone(), verdict)).collect::<BTreeMap<_, _>>())
        };
        let (between, service, api, dns) = tokio::try_join!(
            from_pod(others.iter().map(to_pod).collect()),
            to_service(service),
            to_service(Some(api)),
            call(self.fleet, node, ResolveInPod { uid: uid.clone() }),
        )?;
        let pods =
            others.iter().zip(between).map(|(other, verdict)| (node.clone(), other.node.clone(), verdict)).collect();
        Ok(Trial { pods, service, api, dns: [(node.clone(), dns)].into(), ..Trial::default() })
    }

    /// Removes this run's objects, and those that a killed run has left.
    pub async fn remove(&self) -> Option<Finding> {
        self.progress.wait("removing the test pods");
        let of_kind = async |kind: &str| {
            let objects: Vec<Object> = self.list(kind, &format!("labelSelector={LABEL}")).await?;
            let ours = objects
                .iter()
                .filter(|one| one.metadata.label(LABEL) == Some(&self.id) || age(&one.metadata) > LIFETIME);
            let paths: Vec<String> = ours.map(|one| format!("{}/{}", path(kind), one.metadata.name)).collect();
            let deleted = paths.iter().map(async |path| found(self.api.try_send(Verb::Delete, path).await?, path));
            join_all(deleted).await.into_iter().collect::<Result<Vec<_>>>()
        };
        let (pods, services, policies) = tokio::join!(of_kind("pods"), of_kind("services"), of_kind(POLICIES));
        let error = pods.and(services).and(policies).err()?;
        let fix = format!(
            "run `kubectl -n {NAMESPACE} delete pods,services,{POLICIES} -l {LABEL}`; the next `doctor --active` does so too"
        );
        Some(Code::TestPodsLeft.warning("the test's pods could not all be removed", fix).detail(format!("{error:#}")))
    }
}
