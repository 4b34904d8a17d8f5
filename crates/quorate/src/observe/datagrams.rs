//! Tests the UDP ports of the pod network and add-ons, towards the hosts that join.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use futures::future::join_all;
use quorate_model::base::NodeName;
use quorate_model::rpc::{CatchDatagrams, SendDatagrams};
use quorate_planner::check::datagrams::Flow;

use crate::observe::in_time;
use crate::remote::fleet::Fleet;

/// The flows that are lost twice: once may be a helper that started late. `token` tells this run's datagrams from others.
pub async fn lost(fleet: &Fleet, flows: Vec<Flow>, token: &str) -> Vec<Flow> {
    round(fleet, round(fleet, flows, token).await, token).await
}

/// A flow with an end that does not answer is not lost: whoever needs that host next reports it.
async fn round(fleet: &Fleet, mut flows: Vec<Flow>, token: &str) -> Vec<Flow> {
    flows.retain(|flow| fleet.get(&flow.from).is_ok() && fleet.get(&flow.to).is_ok());
    let text = |sender: &NodeName| format!("quorate {token} {sender}");
    let mut receivers: BTreeMap<(NodeName, SocketAddr), BTreeSet<String>> = BTreeMap::new();
    let mut senders: BTreeMap<NodeName, Vec<SocketAddr>> = BTreeMap::new();
    for Flow { from, to, target, .. } in &flows {
        receivers.entry((to.clone(), *target)).or_default().insert(text(from));
        senders.entry(from.clone()).or_default().push(*target);
    }
    let catching = receivers.into_iter().map(|((host, address), awaited)| async move {
        let missed = in_time(&host, fleet.call(&host, CatchDatagrams { address, awaited })).await.ok()??;
        Some((address, missed))
    });
    let sending = senders.into_iter().map(|(host, targets)| async move {
        let request = SendDatagrams { text: text(&host), targets };
        in_time(&host, fleet.call(&host, request)).await.ok()?;
        Some(host)
    });
    let (missed, sent) = tokio::join!(join_all(catching), join_all(sending));
    let missed: BTreeMap<SocketAddr, BTreeSet<String>> = missed.into_iter().flatten().collect();
    let sent: BTreeSet<NodeName> = sent.into_iter().flatten().collect();
    flows.retain(|flow| {
        sent.contains(&flow.from) && missed.get(&flow.target).is_some_and(|texts| texts.contains(&text(&flow.from)))
    });
    flows
}
