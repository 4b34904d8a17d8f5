//! The operator's side of the virtual IP and the endpoint: probing them, and handing the address over.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use futures::future::join_all;
use quorate_model::base::{Finding, NodeName, Role, StaticPod};
use quorate_model::cluster::{Cluster, Endpoint};
use quorate_model::observed::Observation;
use quorate_model::rpc::{AskNeighbours, Call, HandOver, HeldAddresses, ProbeControlPlane, ProbeEndpoint};
use quorate_model::spec::Origins;
use quorate_planner::check::endpoint_probes;
use quorate_planner::check::endpoint_probes::Answers;
use quorate_planner::diagnose::probe::not_probed;
use tokio::time::{Instant, sleep, timeout};

use crate::output::progress::Progress;
use crate::remote::fleet::Fleet;

/// The helpers keep their own, shorter limits.
const CALL_TIMEOUT: Duration = Duration::from_secs(15);
/// Longer than either provider takes when the holder does not let go at all.
const MOVES_WITHIN: Duration = Duration::from_secs(8);

async fn call<C: Call>(fleet: &Fleet, host: &NodeName, request: C) -> Option<C::Reply> {
    timeout(CALL_TIMEOUT, fleet.get(host).ok()?.call(request)).await.ok()?.ok()
}

pub async fn holds(fleet: &Fleet, host: &NodeName, address: IpAddr) -> bool {
    call(fleet, host, HeldAddresses).await.is_some_and(|held| held.contains(&address))
}

/// Moves the virtual IP off `host`, if it is there and another API server is ready. It goes before any planned stop of
/// the host's API server, etcd or daemon, and needs the host's lock.
///
/// The daemon gives the address up, and another has it within a moment. kube-vip is asked to end, which frees its
/// lease for the others' next look, and the kubelet starts it again. Neither takes the address back from a holder, so
/// nothing has to be undone. It never fails: at worst the address moves as it does after a crash.
pub async fn hand_over(fleet: &Fleet, cluster: &Cluster, host: &NodeName, progress: &Progress) {
    let Some(address) = cluster.settings.virtual_ip.as_ref().map(|own| own.address) else { return };
    if !holds(fleet, host, address).await {
        return;
    }
    let others = || cluster.with_role(Role::ControlPlane).map(|other| &other.name).filter(|other| *other != host);
    let probes = others().map(|other| call(fleet, other, ProbeControlPlane { pod: StaticPod::ApiServer }));
    if !join_all(probes).await.contains(&Some(true)) {
        return;
    }
    progress.wait(format!("handing {address} over"));
    let (deadline, mut held) = (Instant::now() + MOVES_WITHIN, false);
    while !join_all(others().map(|other| holds(fleet, other, address))).await.contains(&true) {
        if Instant::now() > deadline {
            return progress.wait(format!("no other host has taken {address}"));
        }
        // A kube-vip that is started again can win the lease back before the others look.
        let held_before = std::mem::replace(&mut held, holds(fleet, host, address).await);
        if held && !held_before {
            call(fleet, host, HandOver).await;
        }
        sleep(Duration::from_millis(100)).await;
    }
}

/// Probes a virtual IP or an endpoint that is new, and otherwise from the hosts in `scope`.
pub async fn findings(
    fleet: &Fleet,
    cluster: &Cluster,
    origins: &Origins,
    observed: &Observation,
    scope: &BTreeSet<NodeName>,
) -> Vec<Finding> {
    let outside = async {
        let endpoint = endpoint_probes::endpoint_to_probe(cluster, observed)?;
        if scope.is_empty() && !endpoint_probes::is_new_endpoint(cluster, observed) {
            return None;
        }
        let planes = cluster.with_role(Role::ControlPlane).map(|host| &host.name);
        let ca_pem = crate::observe::cluster_ca(fleet, planes).await;
        // Without the CA of a cluster that has one, its own servers would pass for strangers.
        let ca_pem = ca_pem.or_else(|| observed.running().is_none().then(String::new))?;
        let is_serving = observed.ready_api_servers().next().is_some();
        let answers = dial(fleet, cluster, endpoint, ca_pem, is_serving).await;
        endpoint_probes::endpoint_findings(cluster, origins, observed, &answers)
    };
    let (mut findings, outside) = tokio::join!(address_findings(fleet, cluster, origins, observed, scope), outside);
    findings.extend(outside);
    findings
}

async fn address_findings(
    fleet: &Fleet,
    cluster: &Cluster,
    origins: &Origins,
    observed: &Observation,
    scope: &BTreeSet<NodeName>,
) -> Vec<Finding> {
    let Some(virtual_ip) = cluster.settings.virtual_ip.as_ref().filter(|own| !own.is_routed()) else {
        return Vec::new();
    };
    let is_new = endpoint_probes::is_new_address(cluster, observed);
    let planes = cluster.with_role(Role::ControlPlane).filter(|host| is_new || scope.contains(&host.name));
    let asking = planes.filter_map(|host| {
        let interface = virtual_ip.interface(observed.facts.get(&host.name)?)?.to_owned();
        let request = AskNeighbours { interface: interface.clone(), address: virtual_ip.address };
        Some(async move { (&host.name, interface, call(fleet, &host.name, request).await) })
    });
    let (mut answers, mut findings) = (BTreeMap::new(), Vec::new());
    for (name, interface, answer) in join_all(asking).await {
        match answer {
            Some(answer) => _ = answers.insert(name.clone(), (interface, answer)),
            None => findings.push(not_probed(name).detail(format!("it could not ask who has {}", virtual_ip.address))),
        }
    }
    findings.extend(endpoint_probes::address_findings(cluster, origins, observed, &answers));
    findings
}

/// Dials from every node. With `or_from_here`, this machine dials too if no node gets through: a balancer's servers
/// often cannot reach it, and its name may be known only outside.
pub async fn dial(
    fleet: &Fleet,
    cluster: &Cluster,
    endpoint: &Endpoint,
    ca_pem: String,
    or_from_here: bool,
) -> Answers {
    let request = &ProbeEndpoint { endpoint: endpoint.clone(), ca_pem };
    let calls = cluster
        .nodes()
        .map(|host| async { Some((host.name.clone(), call(fleet, &host.name, request.clone()).await?)) });
    let mut answers = Answers { hosts: join_all(calls).await.into_iter().flatten().collect(), operator: None };
    if or_from_here && !answers.any_ours() {
        answers.operator = Some(quorate_shared::endpoint::probe(request).await);
    }
    answers
}
