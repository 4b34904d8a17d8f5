//! The operator's side of the virtual IP and the endpoint: probing them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::future::join_all;
use quorate_model::base::{Finding, NodeName, Role};
use quorate_model::cluster::{Cluster, Endpoint};
use quorate_model::rpc::{AskNeighbours, ProbeEndpoint};
use quorate_model::spec::Origins;
use quorate_planner::check::endpoint_probes;
use quorate_planner::check::endpoint_probes::Answers;
use quorate_planner::diagnose::probe::not_probed;

use super::Site;
use crate::remote::fleet::Fleet;

/// The helpers keep their own, shorter limits.
pub const CALL_TIMEOUT: Duration = Duration::from_secs(15);

/// Probes a virtual IP or an endpoint that is new, and otherwise from the hosts in `scope`.
pub async fn findings(site: Site<'_>, origins: &Origins, scope: &BTreeSet<NodeName>) -> Vec<Finding> {
    let Site { fleet, cluster, observed } = site;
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
    let (mut findings, outside) = tokio::join!(address_findings(site, origins, scope), outside);
    findings.extend(outside);
    findings
}

async fn address_findings(site: Site<'_>, origins: &Origins, scope: &BTreeSet<NodeName>) -> Vec<Finding> {
    let Site { fleet, cluster, observed } = site;
    let Some(virtual_ip) = cluster.settings.virtual_ip.as_ref().filter(|own| !own.is_routed()) else {
        return Vec::new();
    };
    let is_new = endpoint_probes::is_new_address(cluster, observed);
    let planes = cluster.with_role(Role::ControlPlane).filter(|host| is_new || scope.contains(&host.name));
    let asking = planes.filter_map(|host| {
        let interface = virtual_ip.interface(observed.facts.get(&host.name)?)?.to_owned();
        let request = AskNeighbours { interface: interface.clone(), address: virtual_ip.address };
        Some(async move { (&host.name, interface, fleet.ask(&host.name, CALL_TIMEOUT, request).await) })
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
        .map(|host| async { Some((host.name.clone(), fleet.ask(&host.name, CALL_TIMEOUT, request.clone()).await?)) });
    let mut answers = Answers { hosts: join_all(calls).await.into_iter().flatten().collect(), operator: None };
    if or_from_here && !answers.any_ours() {
        answers.operator = Some(quorate_shared::endpoint::probe(request).await);
    }
    answers
}
