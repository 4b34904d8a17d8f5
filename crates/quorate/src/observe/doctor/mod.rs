//! Gathers what a diagnosis needs, from all hosts at once. It takes no lock, and only [`active`] changes anything.

pub mod active;
pub mod bundle;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::Duration;

use futures::future::join_all;
use quorate_model::base::log::SYSTEM_NAMESPACES;
use quorate_model::base::{Code, Finding, NodeName};
use quorate_model::observed::installation::{host_of, port_of};
use quorate_model::observed::redact::Redactor;
use quorate_model::observed::{Metadata, Node, Observation, Pod, Standing, objects, unfinished};
use quorate_model::rpc::{
    Call, CloseListeners, Dial, DialServices, Dialled, Failure, HeldAddresses, Inspect, ListCertificates,
    ListComponents, OpenListeners, ReadEtcdMetrics, ReadFilters, ReadStoredMembers, ServiceFaults, Target, Verb,
    Verdict,
};
use quorate_model::stored::rotation;
use quorate_planner::diagnose::probe::Path;
use quorate_planner::diagnose::{Examination, ExaminedHost, PodState, diagnose, probe};
use quorate_planner::render::adopted::objects::CLUSTER_INFO;
use quorate_shared::clock::now;
use serde_json::Value;
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;
use tokio::time::timeout;

use crate::observe;
use crate::remote::api::Api;
use crate::remote::fleet::Fleet;

/// Outlasts the pages of usage that follow a bad flag.
const LOG_LINES: usize = 500;
/// For a helper that is stuck on a dead disk.
const ANSWER_WITHIN: Duration = Duration::from_secs(20);

/// Seconds since an object of the API was made.
pub fn age(object: &Metadata) -> i64 {
    let made = object.creation_timestamp.as_ref().and_then(|time| OffsetDateTime::parse(time, &Rfc3339).ok());
    made.map_or(0, |made| now() - made.unix_timestamp())
}

async fn call<C: Call>(fleet: &Fleet, host: &NodeName, request: C) -> Result<C::Reply, String> {
    let answer = timeout(ANSWER_WITHIN, fleet.call(host, request)).await;
    let late = |_| format!("{host} gave no answer for {} s", ANSWER_WITHIN.as_secs());
    answer.map_err(late)?.map_err(|error| error.to_string())
}

/// Also gives a warning for each host that could be examined only in part.
pub async fn examine(fleet: &Fleet, observed: &Observation) -> (Examination, Vec<Finding>) {
    let mut examination = Examination::of(observed, now());
    let (mut network, api) = (examination.clone(), observe::api(fleet, observed));
    let mut reach = examination.clone();
    let hosts = join_all(examination.hosts.iter_mut().map(|(name, host)| look_into(fleet, observed, name, host)));
    let through_api = async {
        ask_api(&api, &mut reach).await;
        dial_endpoints(fleet, &reach).await
    };
    let (gaps, (), endpoints, services) = tokio::join!(
        hosts,
        probe_paths(fleet, &mut network),
        through_api,
        dial_services(fleet, &api, observed.nodes.as_ref())
    );
    for (name, verdicts) in endpoints {
        examination.hosts.entry(name).and_modify(|host| host.endpoints = verdicts);
    }
    let services = services.unwrap_or_default();
    let mut examination =
        Examination { hosts: examination.hosts, paths: network.paths, filters: network.filters, services, ..reach };
    confirm_holders(fleet, &mut examination).await;
    (examination, gaps.into_iter().flatten().collect())
}

/// The errors that follow from no other, for a run whose wait has stalled.
pub async fn root_causes(fleet: &Fleet) -> Vec<Finding> {
    let observed = observe::afresh(fleet).await;
    let mut findings = diagnose(&examine(fleet, &observed).await.0, &observed.unreachable);
    findings.retain(|finding| finding.is_error() && finding.follows_from.is_none() && finding.code != Code::NoCluster);
    findings
}

/// The hosts are not looked at in one instant, so a handover can show two holders.
async fn confirm_holders(fleet: &Fleet, examination: &mut Examination) {
    let looks =
        examination.hosts.iter_mut().filter(|(_, host)| !host.setup.held.is_empty()).map(async |(name, host)| {
            if let Ok(now) = call(fleet, name, HeldAddresses).await {
                host.setup.held.retain(|address| now.contains(address));
            }
        });
    join_all(looks).await;
}

async fn look_into(fleet: &Fleet, observed: &Observation, name: &NodeName, host: &mut ExaminedHost) -> Option<Finding> {
    let metrics = async {
        let request = ReadEtcdMetrics::of(observed.facts.get(name)?.installation.etcd.as_ref()?)?;
        call(fleet, name, request).await.ok()
    };
    let look_for = host.setup.named_paths().into_iter().collect();
    let (components, certificates, files, metrics) = tokio::join!(
        call(fleet, name, ListComponents { lines: LOG_LINES }),
        call(fleet, name, certificates_of(host)),
        call(fleet, name, Inspect { look_for, ..Inspect::default() }),
        metrics,
    );
    host.metrics = metrics;
    if let Some(local) = host.etcd.as_mut().filter(|local| local.data.is_some() && observed.etcd.members().is_empty()) {
        local.members = call(fleet, name, ReadStoredMembers).await.ok();
    }
    let outcomes = [
        components.map(|components| host.components = Some(components)),
        certificates.map(|certificates| host.certificates = certificates),
        files.map(|files| host.setup.mark_missing(&files.present)),
    ];
    let gaps: Vec<String> = outcomes.into_iter().filter_map(Result::err).collect();
    let message = format!("{name} could be examined only in part");
    let finding = Code::ExaminationIncomplete.warning(message, "mend that on the host, and run this again");
    (!gaps.is_empty()).then(|| finding.on(name).details(gaps))
}

fn certificates_of(host: &ExaminedHost) -> ListCertificates {
    let is_certificate = |setting: &str| {
        ["cert-file", "certfile", "certificate", "ca-file", "cafile"].iter().any(|end| setting.ends_with(end))
    };
    let named = host.setup.files.values().flatten().filter(|file| is_certificate(&file.setting));
    ListCertificates { also: named.map(|file| file.path.clone()).collect() }
}

pub async fn list_certificates(fleet: &Fleet, examination: &mut Examination) {
    let lists = examination.hosts.iter_mut().map(|(name, host)| async move {
        host.certificates = call(fleet, name, certificates_of(host)).await.unwrap_or_default();
    });
    join_all(lists).await;
}

/// Empty when no API server answers.
pub async fn addons(api: &Api) -> Vec<Standing> {
    Standing::of(&api.try_list(Verb::ListNames, &Standing::query()).await.unwrap_or_default())
}

async fn ask_api(api: &Api, examination: &mut Examination) {
    if examination.nodes.is_none() {
        return;
    }
    examination.addons = addons(api).await;
    // An add-on in `default` shares it with the users' own pods.
    let of_addons = examination.addons.iter().map(|addon| addon.namespace.as_str()).filter(|name| *name != "default");
    let lists: BTreeSet<String> =
        of_addons.chain(SYSTEM_NAMESPACES).map(|namespace| format!("/api/v1/namespaces/{namespace}/pods")).collect();
    let get = async |path: &str| api.try_get::<Value>(path).await.ok().flatten().unwrap_or_default();
    let (lists, info, config) = tokio::join!(
        join_all(lists.iter().map(|path| api.try_list::<Pod>(Verb::Get, path))),
        get(CLUSTER_INFO),
        get("/api/v1/namespaces/kube-system/configmaps/kubeadm-config"),
    );
    let field = |text: &Value, pointer: &str| {
        let document: Value = serde_saphyr::from_str(text.as_str()?).ok()?;
        Some(document.pointer(pointer)?.as_str()?.to_owned())
    };
    examination.published_server = field(&info["data"]["kubeconfig"], "/clusters/0/cluster/server");
    examination.configured_endpoint = field(&config["data"]["ClusterConfiguration"], "/controlPlaneEndpoint");
    let pods = lists.iter().flatten().flatten();
    let pods = pods.filter_map(|pod| PodState::of(pod, age(&pod.metadata)));
    // A container's last message is its own text.
    let clean = |pod: PodState| PodState { trouble: pod.trouble.map(|why| Redactor::default().line(&why)), ..pod };
    examination.pods = pods.map(clean).collect();
}

/// From each of `nodes` that is Ready and answers. Gives those that failed, or why nothing is known.
pub async fn dial_services(
    fleet: &Fleet,
    api: &Api,
    nodes: Option<&BTreeMap<NodeName, Node>>,
) -> Result<BTreeMap<NodeName, ServiceFaults>, String> {
    let nodes = nodes.ok_or("the API does not list the nodes")?;
    let address = async {
        let objects::Service { spec } = api.try_get("/api/v1/namespaces/default/services/kubernetes").await.ok()??;
        Some(SocketAddr::new(spec.cluster_ips.first()?.parse().ok()?, spec.ports.first()?.port))
    };
    let api = address.await.ok_or("the API does not give the `kubernetes` Service")?;
    let dials =
        nodes.iter().filter(|(name, node)| node.is_ready() && fleet.get(name).is_ok()).map(async |(name, _)| {
            let unasked = |why| ServiceFaults { api: Some(format!("it could not be dialled: {why}")), dns: None };
            let faults = call(fleet, name, DialServices { api }).await.unwrap_or_else(unasked);
            (faults != ServiceFaults::default()).then(|| (name.clone(), faults))
        });
    Ok(join_all(dials).await.into_iter().flatten().collect())
}

/// The runs that have begun and not ended, a rotation of the CAs among them.
pub async fn unfinished(fleet: &Fleet, observed: &Observation) -> Vec<Finding> {
    let journals = observed.records().map(async |(name, _)| {
        let look = Inspect { look_for: vec![rotation::JOURNAL.to_owned()], ..Inspect::default() };
        call(fleet, name, look).await.is_ok_and(|seen| !seen.present.is_empty())
    });
    unfinished::findings(observed, join_all(journals).await.contains(&true), now())
}

async fn dial_endpoints(fleet: &Fleet, examination: &Examination) -> Vec<(NodeName, BTreeMap<String, Verdict>)> {
    let from = async |name: &NodeName| {
        let (dead, open): (Vec<String>, Vec<String>) = examination
            .endpoints_of(name)
            .into_iter()
            .partition(|endpoint| examination.dead_host_at(endpoint).is_some());
        let target = |endpoint: &String| Target {
            host: host_of(endpoint).to_owned(),
            port: port_of(endpoint).unwrap_or_default(),
            listeners: None,
        };
        let dialled = call(fleet, name, Dial { targets: open.iter().map(target).collect() }).await.unwrap_or_default();
        let lost = Verdict::NotConnected { how: Failure::HostUnreachable, spare_connected: false };
        let verdicts = open.into_iter().zip(dialled.into_iter().map(|dialled| dialled.verdict));
        (name.clone(), verdicts.chain(dead.into_iter().map(|endpoint| (endpoint, lost.clone()))).collect())
    };
    join_all(examination.hosts.keys().map(from)).await
}

/// Listens only on a spare port. On a free port of the cluster's, a listener could keep a server from starting again.
pub async fn probe_paths(fleet: &Fleet, examination: &mut Examination) {
    let cluster = examination.probed_cluster();
    let paths = examination.paths_to_probe(&cluster);
    let opened = probe::listeners(&cluster, &paths).into_iter().map(|request| async move {
        let name = request.name.clone();
        Some((name.clone(), call(fleet, &name, OpenListeners { ports: [].into(), ..request }).await.ok()?))
    });
    let listening: BTreeMap<_, _> = join_all(opened).await.into_iter().flatten().collect();
    let from = async |name: &NodeName| {
        let own = paths.iter().filter(|path| path.from == *name);
        let (own, targets): (Vec<Path>, Vec<Target>) =
            own.filter_map(|path| Some((path.clone(), path.target(listening.get(&path.to)?)))).unzip();
        own.into_iter().zip(call(fleet, name, Dial { targets }).await.unwrap_or_default())
    };
    let results: Vec<(Path, Dialled)> = join_all(cluster.hosts.keys().map(from)).await.into_iter().flatten().collect();
    examination.paths = results.into_iter().filter(|(path, _)| fleet.get(&path.to).is_ok()).collect();

    let closed = listening.iter().map(|(name, open)| call(fleet, name, CloseListeners { token: open.token.clone() }));
    let suspects = probe::suspects(&examination.path_results()).into_iter();
    let filters = suspects.map(|name| async move { Some((name.clone(), call(fleet, &name, ReadFilters).await.ok()?)) });
    examination.filters = tokio::join!(join_all(closed), join_all(filters)).1.into_iter().flatten().collect();
}
