//! Tests the ports of the pod network and add-ons, and whether packets with pod addresses pass.

use futures::future::{Either, select};
use ipnet::IpNet;
use quorate_model::cluster::Cluster;
use quorate_model::observed::Observation;
use quorate_model::rpc::{CloseListeners, Dial, OpenListeners, Target, Verdict};
use quorate_planner::check::datagrams::with_pod_addresses;
use quorate_planner::resolve::pod_links;
use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::net::SocketAddr;
use std::pin::pin;

use futures::future::join_all;
use quorate_model::base::NodeName;
use quorate_model::rpc::{CatchDatagrams, SendDatagrams};
use quorate_planner::check::datagrams::Flow;

use crate::observe::in_time;
use crate::remote::fleet::Fleet;

/// `token` tells this run's datagrams from others.
pub async fn lost(fleet: &Fleet, mut flows: Vec<Flow>, token: &str) -> Vec<Flow> {
    let streams = flows.extract_if(.., |flow| !flow.port.udp).collect();
    let (datagrams, streams) = tokio::join!(lost_twice(fleet, flows, token, None), unconnected(fleet, streams));
    [datagrams, streams].concat()
}

/// Gives a tunnel to each new node whose network drops packets with pod addresses, in either family.
pub async fn choose_pod_links(fleet: &Fleet, cluster: &mut Cluster, observed: &Observation, token: &str) {
    let (trips, secondary) = (pod_links::trips(cluster, observed), cluster.in_secondary_family());
    let families = [&*cluster].into_iter().chain(&secondary).zip(cluster.settings.pod_ranges());
    let lost = families.map(|(nodes, pods)| lost_twice(fleet, with_pod_addresses(nodes, &trips), token, Some(pods)));
    let lost = join_all(lost).await.into_iter().flatten().map(|flow| (flow.from, flow.to)).collect();
    pod_links::settle(cluster, observed, &lost);
}

/// Once may be a helper that started late.
async fn lost_twice(fleet: &Fleet, flows: Vec<Flow>, token: &str, as_pods: Option<IpNet>) -> Vec<Flow> {
    round(fleet, round(fleet, flows, token, as_pods).await, token, as_pods).await
}

/// A flow with an end that does not answer is not lost: whoever needs that host next reports it.
async fn round(fleet: &Fleet, mut flows: Vec<Flow>, token: &str, as_pods: Option<IpNet>) -> Vec<Flow> {
    flows.retain(|flow| fleet.get(&flow.from).is_ok() && fleet.get(&flow.to).is_ok());
    let text = |Flow { from, .. }: &Flow| format!("quorate {token} {from}");
    let mut receivers: BTreeMap<(&NodeName, SocketAddr), BTreeSet<String>> = BTreeMap::new();
    let mut senders: BTreeMap<(&NodeName, String), Vec<SocketAddr>> = BTreeMap::new();
    for flow in &flows {
        receivers.entry((&flow.to, flow.bound)).or_default().insert(text(flow));
        senders.entry((&flow.from, text(flow))).or_default().push(flow.target);
    }
    let catching = join_all(receivers.into_iter().map(|((host, address), awaited)| async move {
        let request = CatchDatagrams { address, awaited, as_pods: as_pods.is_some() };
        Some(((host.clone(), address), in_time(host, fleet.call(host, request)).await.ok()??))
    }));
    let failed = RefCell::new(BTreeSet::new());
    let sending = join_all(senders.into_iter().map(async |((host, text), targets)| {
        if fleet.call(host, SendDatagrams { text, targets, as_pods }).await.is_err() {
            failed.borrow_mut().insert(host.clone());
        }
    }));
    // The senders stop by themselves, and are not waited for.
    let missed = match select(pin!(catching), pin!(sending)).await {
        Either::Left((missed, _)) => missed,
        Either::Right((_, catching)) => catching.await,
    };
    let missed: BTreeMap<_, BTreeSet<String>> = missed.into_iter().flatten().collect();
    let is_missed =
        |flow: &Flow| missed.get(&(flow.to.clone(), flow.bound)).is_some_and(|texts| texts.contains(&text(flow)));
    flows.retain(|flow| is_missed(flow) && !failed.borrow().contains(&flow.from));
    flows
}

async fn unconnected(fleet: &Fleet, flows: Vec<Flow>) -> Vec<Flow> {
    let mut by_receiver: BTreeMap<(NodeName, IpAddr), Vec<Flow>> = BTreeMap::new();
    flows.into_iter().for_each(|flow| by_receiver.entry((flow.to.clone(), flow.bound.ip())).or_default().push(flow));
    let towards = async |((name, address), flows): ((NodeName, IpAddr), Vec<Flow>)| {
        let request =
            OpenListeners { name: name.clone(), address, ports: flows.iter().map(|flow| flow.port.number).collect() };
        let listeners = in_time(&name, fleet.call(&name, request)).await.ok()?;
        let dialled = join_all(flows.into_iter().map(async |flow| {
            let target = Target {
                host: flow.target.ip().to_string(),
                port: flow.port.number,
                listeners: Some(listeners.clone()),
            };
            let verdict =
                in_time(&flow.from, fleet.call(&flow.from, Dial { targets: vec![target] })).await.ok()?.pop()?.verdict;
            matches!(verdict, Verdict::NotConnected { .. }).then_some(flow)
        }));
        let lost = Vec::from_iter(dialled.await.into_iter().flatten());
        in_time(&name, fleet.call(&name, CloseListeners { token: listeners.token })).await.ok();
        Some(lost)
    };
    join_all(by_receiver.into_iter().map(towards)).await.into_iter().flatten().flatten().collect()
}
