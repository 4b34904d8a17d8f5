//! Looks at the hosts, etcd and the API, all at once and changing nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::future::join_all;
use quorate_core::cluster::{Cluster, Host};
use quorate_core::etcd::{EtcdView, majority};
use quorate_core::facts::Facts;
use quorate_core::file::StaticPod;
use quorate_core::finding::Finding;
use quorate_core::layout::CLUSTER_CA;
use quorate_core::names::NodeName;
use quorate_core::needs::Needs;
use quorate_core::observed::{ApiContents, Contents, HostContents, Survey};
use quorate_core::render::{self, Group};
use quorate_core::rpc::host::{GatherFacts, Inspect};
use quorate_core::rpc::kube::ProbeControlPlane;
use quorate_core::rpc::pki::InspectKeys;
use time::OffsetDateTime;
use tokio::time::{Instant, sleep};

use crate::api::Api;
use crate::fleet::Fleet;
use crate::ssh::{CallError, Session};

/// An election among members that have just started takes a few seconds at most.
const ELECTION: Duration = Duration::from_secs(8);

pub async fn survey(fleet: &Fleet, mut unreachable: BTreeMap<NodeName, Finding>) -> Survey {
    let sessions = fleet.live();
    let names = sessions.iter().map(|session| session.name().clone());
    let (looks, etcd) = tokio::join!(join_all(sessions.iter().map(look)), crate::etcd::observe(fleet, names));
    let mut survey = Survey { etcd, ..Survey::default() };
    for (name, look) in sessions.iter().map(Session::name).zip(looks) {
        match look {
            Ok((facts, ready)) => {
                survey.facts.insert(name.clone(), facts);
                survey.ready_pods.extend(ready.into_iter().map(|pod| (name.clone(), pod)));
            }
            Err(error) => drop(unreachable.insert(name.clone(), unobserved(name, &error))),
        }
    }
    survey.unreachable = unreachable;
    survey.nodes = api(fleet, &survey).try_nodes().await.ok();
    survey
}

/// As [`survey`], but lets an election end first: a plan must not take one for a lost quorum.
pub async fn settled_survey(fleet: &Fleet, unreachable: BTreeMap<NodeName, Finding>) -> Survey {
    let deadline = Instant::now() + ELECTION;
    loop {
        let survey = survey(fleet, unreachable.clone()).await;
        if !may_be_electing(&survey.etcd) || Instant::now() > deadline {
            return survey;
        }
        sleep(Duration::from_millis(300)).await;
    }
}

fn may_be_electing(view: &EtcdView) -> bool {
    let running = || view.hosts.values().filter(|local| local.unit_active && local.data.is_some());
    let enough = running().count() >= majority(view.quorum().voters);
    enough
        && (!view.has_quorum()
            || running().any(|local| local.status.as_ref().is_some_and(|status| !status.learner) && !local.has_quorum))
}

pub fn api(fleet: &Fleet, survey: &Survey) -> Api {
    Api::new(fleet, survey.ready_api_servers().cloned())
}

fn unobserved(name: &NodeName, error: &CallError) -> Finding {
    match error {
        CallError::Lost { .. } => {
            Finding::error("host-unreachable", error.to_string(), "check the host's power and network")
        }
        CallError::Failed { .. } => {
            Finding::error("host-unreadable", error.to_string(), "mend that on the host, and run this again")
        }
    }
    .on(name)
}

fn now_ms() -> i64 {
    (OffsetDateTime::now_utc().unix_timestamp_nanos() / 1_000_000) as i64
}

async fn look(session: &Session) -> Result<(Facts, Vec<StaticPod>), CallError> {
    let asked = now_ms();
    let mut facts = session.call(GatherFacts).await?;
    // The host read its clock at some time during the call, so only what lies outside it is skew.
    facts.clock_ms -= facts.clock_ms.clamp(asked, now_ms().max(asked));
    let pods = StaticPod::ALL.into_iter().filter(|pod| facts.owns_file(&pod.manifest_path()));
    let probes = pods.map(|pod| async move { session.call(ProbeControlPlane { pod }).await.ok()?.then_some(pod) });
    let ready = join_all(probes).await.into_iter().flatten().collect();
    Ok((facts, ready))
}

/// What the hosts and the API hold of what `cluster` would put there.
pub async fn contents(fleet: &Fleet, cluster: &Cluster, survey: &Survey) -> (Contents, Vec<Finding>) {
    let hosts: Vec<&Host> = cluster.hosts.values().filter(|host| survey.facts.contains_key(&host.name)).collect();
    let looks = join_all(hosts.iter().map(|host| host_contents(fleet, cluster, host)));
    let (looks, api) = tokio::join!(looks, api_contents(fleet, cluster, survey));
    let (mut contents, mut findings) = (Contents { api, now: now_ms() / 1000, ..Contents::default() }, Vec::new());
    for (host, look) in hosts.into_iter().zip(looks) {
        match look {
            Ok(look) => drop(contents.hosts.insert(host.name.clone(), look)),
            Err(error) => findings.push(unobserved(&host.name, &error)),
        }
    }
    (contents, findings)
}

async fn host_contents(fleet: &Fleet, cluster: &Cluster, host: &Host) -> Result<HostContents, CallError> {
    let (session, needs) = (fleet.get(&host.name)?, Needs::of(cluster, host));
    let (inspect, credentials) = (needs.inspect(), needs.credentials);
    let (inspection, keys) = tokio::try_join!(session.call(inspect), session.call(InspectKeys { credentials }))?;
    Ok(HostContents { inspection, keys })
}

async fn api_contents(fleet: &Fleet, cluster: &Cluster, survey: &Survey) -> Option<ApiContents> {
    let ca_pem = cluster_ca(fleet, survey.ready_api_servers()).await?;
    let groups = [Group::Access, Group::KubeProxy, Group::Dns];
    let objects = groups.into_iter().flat_map(|group| render::objects(cluster, group, &ca_pem));
    let paths: BTreeSet<String> = objects.map(|object| object.path).collect();
    let api = api(fleet, survey);
    let live = futures::future::try_join_all(paths.iter().map(|path| api.try_get(path))).await.ok()?;
    let objects = paths.into_iter().zip(live).filter_map(|(path, live)| Some((path, live?))).collect();
    Some(ApiContents { ca_pem, objects })
}

/// The cluster's CA certificate, from the first of `hosts` that has it.
pub async fn cluster_ca(fleet: &Fleet, hosts: impl Iterator<Item = &NodeName>) -> Option<String> {
    let sessions: Vec<Session> = hosts.filter_map(|host| fleet.get(host).ok()).collect();
    for session in sessions {
        let inspection = session.call(Inspect { read: vec![CLUSTER_CA.to_owned()], ..Inspect::default() }).await;
        if let Some(file) = inspection.ok().and_then(|mut inspection| inspection.files.remove(CLUSTER_CA)) {
            return Some(file.text);
        }
    }
    None
}
