//! Which API servers there are: those in the configuration, and those that the cluster itself has named.
//!
//! The second kind keeps a host working that was switched off, or left out of `apply`, while control planes changed.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::Result;
use quorate_model::base::{MEMORY, STATE_DIR};
use quorate_model::stored::{Config, REREAD_EVERY};
use quorate_shared::atomic;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::balancer::Balancer;
use crate::etcd::epoch;
use crate::sys::api::{Api, Resource};
use crate::sys::log::Trouble;
use crate::sys::state::HostState;

/// The EndpointSlice also drops a server that is only rebooting, and that one may be the first to come back.
const FORGET_AFTER_SECONDS: u64 = 24 * 60 * 60;

#[derive(PartialEq, Deserialize)]
struct EndpointSlice {
    endpoints: Option<Vec<Endpoint>>,
    ports: Option<Vec<Port>>,
}

#[derive(PartialEq, Deserialize)]
struct Endpoint {
    addresses: Vec<IpAddr>,
}

#[derive(PartialEq, Deserialize)]
struct Port {
    port: Option<u16>,
}

impl Resource for EndpointSlice {
    const KIND: &str = "the API servers' EndpointSlice";
    const PATH: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";
    const FIELD_SELECTOR: &str = "metadata.name=kubernetes";
}

impl EndpointSlice {
    fn servers(&self) -> impl Iterator<Item = SocketAddr> {
        let port = self.ports.iter().flatten().find_map(|port| port.port);
        let addresses = self.endpoints.iter().flatten().flat_map(|endpoint| &endpoint.addresses);
        addresses.filter_map(move |&address| Some(SocketAddr::new(address, port?)))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Memory {
    /// Each with the time, in seconds since 1970, since which the cluster has not named it.
    servers: BTreeMap<SocketAddr, Option<u64>>,
}

impl Memory {
    fn load(host: &HostState) -> Self {
        fs::read(host.path(MEMORY)).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default()
    }

    fn store(&self, host: &HostState) -> Result<()> {
        fs::create_dir_all(host.path(STATE_DIR))?;
        atomic::write(&host.path(MEMORY), &serde_json::to_vec(self)?, 0o600)
    }

    fn after_seeing(&self, named: &BTreeSet<SocketAddr>, now: u64) -> Self {
        if named.is_empty() {
            return self.clone();
        }
        let missing = self.servers.iter().map(|(&server, since)| (server, since.unwrap_or(now)));
        let recent = missing.filter(|&(_, since)| now.abs_diff(since) < FORGET_AFTER_SECONDS);
        let mut servers: BTreeMap<_, _> = recent.map(|(server, since)| (server, Some(since))).collect();
        servers.extend(named.iter().map(|&server| (server, None)));
        Self { servers }
    }
}

pub async fn run(
    host: &HostState,
    api: &Api,
    mut config: watch::Receiver<Option<Config>>,
    balancer: &Balancer,
) -> Infallible {
    let (remember, mut memory) = watch::channel(Memory::load(host));
    let mut trouble = Trouble::about("remembering the API servers");
    let learn = api.follow::<EndpointSlice>(|slices| {
        let named = slices.values().flat_map(EndpointSlice::servers).collect();
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        let after = remember.borrow().after_seeing(&named, now);
        if after != *remember.borrow() {
            trouble.check(after.store(host));
            remember.send_replace(after);
        }
    });
    let publish = async {
        loop {
            let current = config.borrow_and_update().clone();
            let own = current.as_ref().and_then(|config| config.own_server);
            let mut servers = current.map(|config| config.api_servers).unwrap_or_default();
            servers.extend(memory.borrow_and_update().servers.keys());
            if let Some(own) = own {
                servers.remove(&own.advertised);
                servers.insert(own.local);
            }
            let fenced = epoch::read(host).map(|heard| heard.signed.epoch.fenced).unwrap_or_default();
            let is_fenced = |server: &SocketAddr| {
                fenced.contains(&own.filter(|own| own.local == *server).map_or(*server, |own| own.advertised).ip())
            };
            servers.extract_if(.., is_fenced).for_each(|server| balancer.cut_off(server));
            balancer.set_servers(&servers, own.map(|own| own.local));
            tokio::select! {
                Ok(()) = config.changed() => {}
                Ok(()) = memory.changed() => {}
                () = tokio::time::sleep(REREAD_EVERY) => {}
            }
        }
    };
    tokio::select! {
        never = publish => never,
        never = learn => never,
        never = balancer.publish(host) => never,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_is_forgotten_a_day_after_the_cluster_stops_naming_it() {
        let [a, b] = ["192.0.2.1:6443", "192.0.2.2:6443"].map(|text| text.parse::<SocketAddr>().unwrap());
        let known = |memory: &Memory| memory.servers.keys().copied().collect::<Vec<_>>();
        let day = FORGET_AFTER_SECONDS;
        let missing = Memory::default().after_seeing(&[a, b].into(), 0).after_seeing(&[a].into(), 5 * day);
        assert_eq!(known(&missing.after_seeing(&[a].into(), 6 * day - 1)), [a, b]);
        assert_eq!(known(&missing.after_seeing(&[a].into(), 6 * day)), [a]);
        assert_eq!(known(&missing.after_seeing(&[].into(), 9 * day)), [a, b]);
        let back = missing.after_seeing(&[a, b].into(), 5 * day + 1);
        assert_eq!(known(&back.after_seeing(&[a].into(), 9 * day)), [a, b]);
    }
}
