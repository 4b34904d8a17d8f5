//! Looks at the hosts, etcd and the API, all at once and changing nothing.

pub mod adopted;
pub mod backups;
pub mod datagrams;
pub mod discover;
pub mod doctor;
mod drift;
pub mod endpoint;
pub mod examine;
pub mod losses;
pub mod probe;
pub mod recovery;
pub mod registries;
pub mod room;

use quorate_model::spec::Plugin;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::FutureExt;
use futures::future::join_all;
use quorate_model::base::{CLUSTER_CA, Code, Finding, NodeName, StaticPod};
use quorate_model::cluster::addons::Release;
use quorate_model::cluster::{Cluster, Host, addons, majority};
use quorate_model::observed::{ApiContents, Contents, Facts, HostContents, Observation, Observed};
use quorate_model::rpc::{GatherFacts, InspectKeys, InspectPolicy, ObserveEtcd, ProbeControlPlane, Verb};
use quorate_model::spec::Spec;
use quorate_model::stored::Stage;
use quorate_planner::check::identity;
use quorate_planner::plan::DNS_CACHES;
use quorate_planner::render;
use quorate_planner::render::Group;
use quorate_planner::render::desired::DesiredState;
use time::OffsetDateTime;
use tokio::time::{Instant, sleep};

use crate::input::supplied;
use crate::remote::api::Api;
use crate::remote::fleet::Fleet;
use crate::remote::{epoch, etcd};
use crate::ssh::{CallError, Session};

/// An election among members that have just started takes a few seconds at most.
const ELECTION: Duration = Duration::from_secs(6);
const HUNG: Duration = Duration::from_secs(45);

/// A resolved cluster and the first look at it, from which further questions to its hosts start.
#[derive(Clone, Copy)]
pub struct Site<'a> {
    pub fleet: &'a Fleet,
    pub cluster: &'a Cluster,
    pub observed: &'a Observation,
}

async fn cluster_at(pace: ObserveEtcd, fleet: &Fleet, mut unreachable: BTreeMap<NodeName, Finding>) -> Observation {
    let sessions = fleet.live();
    let names = sessions.iter().map(|session| session.name().clone());
    let (looks, etcd, epochs) = tokio::join!(
        join_all(sessions.iter().map(|session| in_time(session.name(), look(session)))),
        etcd::as_told(pace, fleet, names),
        epoch::gather(fleet)
    );
    let mut observed = Observation { etcd, epochs, ..Observation::default() };
    for (name, look) in sessions.iter().map(Session::name).zip(looks) {
        match look {
            Ok((facts, ready)) => {
                observed.facts.insert(name.clone(), facts);
                observed.ready_pods.extend(ready.into_iter().map(|pod| (name.clone(), pod)));
            }
            Err(error) => drop(unreachable.insert(name.clone(), unobserved(name, &error))),
        }
    }
    observed.unreachable = unreachable;
    // Halfway through a restore, the members have data that no epoch names yet.
    let mut believed = observed.clone();
    believed.trust_only(&fleet.trusted());
    if believed.restoring().is_none_or(|restoring| restoring.stage == Stage::Serving) {
        let mut dropped = epoch::dropped(fleet, &observed.epochs, &observed.etcd).await;
        dropped.retain(|name, _| fleet.trusted().contains(name));
        observed.drop_hosts(dropped);
    }
    let trusted = observed.vouched_for(&fleet.trusted());
    let servers = observed.ready_api_servers().filter(|name| trusted.contains(*name)).cloned();
    observed.nodes = Api::new(fleet, servers).try_nodes().await.ok();
    fleet.trust_only(observed.vouched_for(&trusted));
    observed.trust_only(&fleet.trusted());
    observed
}

/// Looks again for a while at members that run and are silent: an election or a busy moment is no failure.
pub async fn cluster(fleet: &Fleet, unreachable: BTreeMap<NodeName, Finding>) -> Observation {
    let mut observed = cluster_at(ObserveEtcd::Quickly, fleet, unreachable.clone()).await;
    let deadline = Instant::now() + ELECTION;
    while may_settle(&observed) && Instant::now() < deadline {
        sleep(Duration::from_millis(300)).await;
        observed = cluster_at(ObserveEtcd::Patiently, fleet, unreachable.clone()).await;
    }
    for (name, error) in adopted::recognise(fleet, &mut observed).await {
        observed.unreachable.insert(name.clone(), unobserved(&name, &error));
    }
    observed
}

/// Connects first, and takes no lock.
pub async fn afresh(fleet: &Fleet) -> Observation {
    cluster(fleet, fleet.connect_all().await).await
}

fn may_settle(observed: &Observation) -> bool {
    let view = &observed.etcd;
    let is_voter =
        |id| view.members().is_empty() || view.members().iter().any(|member| member.id == id && !member.learner);
    let running =
        || view.hosts.values().filter(|local| local.unit_active && local.data.is_some_and(|data| is_voter(data.id)));
    let could_agree = running().count() >= majority(view.quorum().voters);
    view.hosts.len() < observed.facts.len() || (could_agree && running().any(|local| !local.has_quorum))
}

pub fn api(fleet: &Fleet, observed: &Observation) -> Api {
    Api::new(fleet, observed.ready_api_servers().cloned())
}

fn unobserved(name: &NodeName, error: &CallError) -> Finding {
    match error {
        CallError::Lost { .. } => Code::HostUnreachable.error(error.to_string(), "check the host's power and network"),
        CallError::Failed { .. } => error.unreadable(),
    }
    .on(name)
}

/// A helper that is stuck on a dead disk or mount still sends its heartbeats.
async fn in_time<T>(host: &NodeName, look: impl Future<Output = Result<T, CallError>>) -> Result<T, CallError> {
    let why = format!("it gave no answer for {} s, though its connection is up", HUNG.as_secs());
    tokio::time::timeout(HUNG, look).await.unwrap_or(Err(CallError::Lost { host: host.clone(), why }))
}

fn now_ms() -> i64 {
    (OffsetDateTime::now_utc().unix_timestamp_nanos() / 1_000_000) as i64
}

async fn look(session: &Session) -> Result<(Facts, Vec<StaticPod>), CallError> {
    let gathered = async {
        let asked = now_ms();
        let mut facts = session.call(GatherFacts).await?;
        // The host read its clock at some time during the call, so only what lies outside it is skew.
        facts.clock_ms -= facts.clock_ms.clamp(asked, now_ms().max(asked));
        Ok(facts)
    };
    let probe = async |pod| session.call(ProbeControlPlane { pod }).await.ok()?.then_some(pod);
    let (facts, ready) = tokio::try_join!(gathered, join_all(StaticPod::ALL.map(probe)).map(Ok::<_, CallError>))?;
    let is_there =
        |pod: &StaticPod| facts.installation.control_plane.contains_key(pod) || facts.owns_file(&pod.manifest_path());
    let ready = ready.into_iter().flatten().filter(is_there).collect();
    Ok((facts, ready))
}

/// What the hosts and the API hold of what `cluster` would put there.
pub async fn contents(site: Site<'_>, spec: &Spec) -> (Contents, Vec<Finding>) {
    let Site { fleet, cluster, observed } = site;
    let hosts: Vec<&Host> = cluster.hosts.values().filter(|host| observed.facts.contains_key(&host.name)).collect();
    let desired_of = DesiredState::within(cluster, observed.adoption.as_deref());
    let of_host = async |host: &Host| {
        let (desired, session) = (desired_of(host), fleet.get(&host.name)?);
        let (files, keys) =
            (session.call(desired.inspect()), session.call(InspectKeys { credentials: desired.credentials }));
        let (inspection, keys, policy) = tokio::try_join!(files, keys, session.call(InspectPolicy))?;
        Ok(HostContents { inspection, keys: render::believed(keys, cluster, host), policy })
    };
    let looks = join_all(hosts.iter().map(|host| in_time(&host.name, of_host(host))));
    let (servers, wanted) = (api(fleet, observed), addons::releases(cluster));
    let (looks, api, addons, deployed) = tokio::join!(
        looks,
        api_contents(site),
        releases(&servers, &wanted, &DNS_CACHES),
        servers.try_list(Verb::ListNames, Observed::DEPLOYED)
    );
    let addons = Observed { deployed: deployed.unwrap_or_default(), ..addons.unwrap_or_default() };
    let (mut contents, mut findings) =
        (Contents { api, addons, now: now_ms() / 1000, ..Contents::default() }, Vec::new());
    match drift::of(&servers, &wanted, &contents.addons).await {
        Ok(drifted) => contents.addons.drifted = drifted,
        Err(error) => findings.push(
            Code::ApiUnavailable
                .warning("the add-ons' objects cannot be compared with their charts", "run the command again")
                .detail(format!("{error:#}")),
        ),
    }
    let told = observed.as_told();
    if hosts.iter().any(|host| told.lost_role(host).is_some()) {
        contents.shelves = backups::shelves(fleet, fleet.trusted().iter()).await;
    }
    for (host, look) in hosts.into_iter().zip(looks) {
        match look {
            Ok(look) => drop(contents.hosts.insert(host.name.clone(), look)),
            Err(error) => findings.push(identity::weigh(spec, observed, &host.name, unobserved(&host.name, &error))),
        }
    }
    (contents, findings)
}

async fn api_contents(Site { fleet, cluster, observed }: Site<'_>) -> Option<ApiContents> {
    // No object's path depends on the CA.
    let objects = Group::ALL.into_iter().flat_map(|group| render::objects(cluster, group, ""));
    let paths = Vec::from_iter(BTreeSet::from_iter(objects.map(|object| object.path)));
    let servers = api(fleet, observed);
    let (ca_pem, objects) = tokio::join!(cluster_ca(fleet, observed.ready_api_servers()), servers.try_get_all(&paths));
    let (ca_pem, objects) = (ca_pem?, objects.ok()?);
    let role = objects.get(render::DAEMON_ROLE);
    let may_read = role.is_some_and(|role: &serde_json::Value| role["rules"].to_string().contains("networkpolicies"));
    let mut unenforced = Vec::new();
    if cluster.settings.plugin == Plugin::Direct && !may_read {
        let policies = servers.list_metadata("/apis/networking.k8s.io/v1/networkpolicies").await.ok()?;
        unenforced.extend(policies.iter().map(|own| format!("{}/{}", own.metadata.namespace, own.metadata.name)));
    }
    Some(ApiContents { ca_pem, objects, unenforced })
}

/// What shows where these releases stand, and those of the objects at `also` that exist.
pub async fn releases(api: &Api, releases: &[Release], also: &[&'static str]) -> anyhow::Result<Observed> {
    let paths: Vec<&str> = Observed::signs(releases).into_iter().chain(also.iter().copied()).collect();
    let signs = api.try_get_all(&paths).await?;
    let revisions = match releases {
        [] => Vec::new(),
        _ => api.list_metadata(&Observed::query(releases)).await?,
    };
    Ok(Observed { revisions, signs, ..Observed::default() })
}

/// The cluster's CA certificate, from the first of `hosts` that has it.
pub async fn cluster_ca(fleet: &Fleet, hosts: impl Iterator<Item = &NodeName>) -> Option<String> {
    supplied::first_copy(fleet, hosts, CLUSTER_CA).await
}
