//! The `direct` pod network: a bridge on each node, and a route to each other node's range.

mod firewall;
mod kernel;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::net::IpAddr;
use std::time::Duration;
use std::{fs, future};

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;
use quorate_model::base::{CNI_CONFIG_DIR, MEMORY, NodeName, list};
use quorate_model::stored::{Config, Direct};
use quorate_shared::atomic;
use serde::Deserialize;
use serde_json::json;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use self::firewall::Firewall;
use self::kernel::Kernel;
use crate::sys::api::{Api, Objects, Resource};
use crate::sys::disk::unless_absent;
use crate::sys::log::{Trouble, say};
use crate::sys::state::HostState;

pub const BRIDGE: &str = "quorate0";
pub const CONFLIST: &str = "/etc/cni/net.d/10-quorate.conflist";
/// Below `/run`, because a reboot ends every pod without releasing its address.
const LEASES: &str = "/run/quorate-ipam";

const REPAIR_ROUTES_EVERY: Duration = Duration::from_secs(3);
const REPAIR_RULES_EVERY: Duration = Duration::from_secs(10);

#[derive(Default, Deserialize)]
#[serde(default)]
struct Node {
    metadata: NodeMetadata,
    spec: NodeSpec,
    status: NodeStatus,
}

#[derive(Default, Deserialize)]
struct NodeMetadata {
    /// The API server writes it, in a form that sorts by age.
    #[serde(rename = "creationTimestamp")]
    created: Option<String>,
}

#[derive(Default, Deserialize)]
struct NodeSpec {
    #[serde(rename = "podCIDR")]
    pod_cidr: Option<String>,
    #[serde(rename = "podCIDRs")]
    pod_cidrs: Option<Vec<String>>,
}

#[derive(Default, Deserialize)]
struct NodeStatus {
    addresses: Option<Vec<NodeAddress>>,
}

#[derive(Deserialize)]
struct NodeAddress {
    r#type: String,
    address: String,
}

impl Resource for Node {
    const KIND: &str = "Nodes";
    const PATH: &str = "/api/v1/nodes";
}

/// A node's part of the pod range, and the next hop to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Share {
    range: IpNet,
    node_ip: Option<IpAddr>,
}

impl Node {
    /// Its share in the family of `pods`.
    fn share(&self, pods: IpNet) -> Option<Share> {
        let written = self.spec.pod_cidr.iter().chain(self.spec.pod_cidrs.iter().flatten());
        let range = written.filter_map(|range| range.parse().ok()).find(|range| is_same_family(*range, pods))?.trunc();
        let internal = self.status.addresses.iter().flatten().filter(|address| address.r#type == "InternalIP");
        let mut addresses = internal.filter_map(|address| address.address.parse::<IpAddr>().ok());
        Some(Share { range, node_ip: addresses.find(|address| address.is_ipv4() == range.addr().is_ipv4()) })
    }
}

/// A kubelet may register its Node with any range, so of two that overlap, the older Node's counts.
fn shares_of(nodes: &Objects<Node>, pods: IpNet) -> Objects<Share> {
    let mut by_age = Vec::from_iter(nodes);
    by_age.sort_by_key(|(_, node)| &node.metadata.created);
    let (mut shares, mut taken) = (Objects::new(), BTreeMap::<IpAddr, IpNet>::new());
    for (name, share) in by_age.into_iter().filter_map(|(name, node)| Some((name, node.share(pods)?))) {
        let before = taken.range(..=share.range.broadcast()).next_back();
        if before.is_none_or(|(_, other)| other.broadcast() < share.range.network()) {
            taken.extend(pods.contains(&share.range).then_some((share.range.network(), share.range)));
            shares.insert(name.clone(), share);
        }
    }
    shares
}

fn is_same_family(one: IpNet, other: IpNet) -> bool {
    one.addr().is_ipv4() == other.addr().is_ipv4()
}

/// Keeps the network while the configuration asks for it. When that ends, what is there stays for the running pods.
pub(crate) async fn run(host: &HostState, api: &Api, mut config: watch::Receiver<Option<Config>>) -> Infallible {
    let wanted = |config: &Option<Config>| config.as_ref().and_then(|c| Some((c.node.clone(), c.direct?)));
    loop {
        let current = wanted(&config.borrow());
        let work = async {
            match &current {
                Some((node, direct)) => keep(host, api, node, *direct).await,
                None => future::pending().await,
            }
        };
        tokio::select! {
            never = work => return never,
            Ok(_) = config.wait_for(|config| wanted(config) != current) => {}
        }
    }
}

async fn keep(host: &HostState, api: &Api, node: &NodeName, direct: Direct) -> Infallible {
    let (publish, mut shares) = watch::channel(None);
    let learn = api.follow::<Node>(|nodes| {
        let all: Vec<_> = direct.ranges().into_iter().map(|pods| (pods, shares_of(nodes, pods))).collect();
        if publish.borrow().as_ref() != Some(&all) {
            publish.send_replace(Some(all));
        }
    });
    let routes = async {
        let (mut route_trouble, mut cni_trouble) = (Trouble::about("pod routes"), Trouble::about(CONFLIST));
        loop {
            // Until the Nodes have been listed, the routes from before a restart are the best that is known.
            let known = shares.borrow_and_update().clone();
            if let Some(mut families) = known {
                let own = families.iter_mut().map(|(_, shares)| shares.remove(node.as_str())).collect();
                let mut synced = Ok(());
                for (pods, others) in &families {
                    synced = synced.and(sync_routes(*pods, others).await);
                }
                route_trouble.check(synced);
                cni_trouble.check(write_conflist(host, direct, own).await);
            }
            timeout(REPAIR_ROUTES_EVERY, shares.changed()).await.ok();
        }
    };
    let rules = async {
        let mut firewalls: Vec<Firewall> = direct.ranges().into_iter().map(Firewall::new).collect();
        let mut trouble = Trouble::about("pod firewall rules");
        loop {
            let mut ensured = Ok(());
            for firewall in &mut firewalls {
                ensured = ensured.and(firewall.ensure().await);
            }
            trouble.check(ensured);
            sleep(REPAIR_RULES_EVERY).await;
        }
    };
    tokio::select! {
        never = learn => never,
        never = routes => never,
        never = rules => never,
    }
}

/// Does all that it can, then fails with what it could not.
async fn sync_routes(pods: IpNet, others: &Objects<Share>) -> Result<()> {
    let mut faults = Vec::new();
    let mut missing = BTreeMap::new();
    for (name, &Share { range, node_ip }) in others {
        if !pods.contains(&range) {
            faults.push(format!("{name} has the range {range}, which is outside {pods}"));
        } else if let Some(gateway) = node_ip {
            missing.insert((range, gateway), name);
        }
    }
    let kernel = Kernel::open()?;
    for route in kernel.own_routes().await? {
        let is_wanted = route.target().is_some_and(|it| !is_same_family(it.0, pods) || missing.remove(&it).is_some());
        if !is_wanted {
            faults.extend(kernel.delete_route(route).await.err().map(|error| format!("{error:#}")));
        }
    }
    for ((range, gateway), name) in missing {
        match kernel.add_route(range, gateway).await {
            Ok(()) => say(format_args!("pod routes: {range} via {gateway} ({name})")),
            Err(error) => faults.push(format!("cannot route {range} via {gateway} ({name}): {error:#}")),
        }
    }
    ensure!(faults.is_empty(), "{}", faults.join("; "));
    Ok(())
}

/// The kubelet reports the node Ready once this file is there.
async fn write_conflist(host: &HostState, direct: Direct, own: Option<Vec<Share>>) -> Result<()> {
    let own = own.context("waiting for this host's Node to get a pod range")?;
    let ranges: Vec<IpNet> = own.iter().map(|share| share.range).collect();
    let text = conflist(&ranges, Kernel::open()?.mtu_of(direct.node_ip).await?);
    let path = host.path(CONFLIST);
    if fs::read_to_string(&path).ok().as_ref() != Some(&text) {
        fs::create_dir_all(host.path(CNI_CONFIG_DIR))?;
        atomic::write(&path, text.as_bytes(), 0o644)?;
        say(format_args!("{CONFLIST}: written for {}", list(&ranges)));
    }
    Ok(())
}

fn conflist(ranges: &[IpNet], mtu: u32) -> String {
    let ranges: Vec<_> = ranges.iter().map(|range| json!([{"subnet": range}])).collect();
    let bridge = json!({
        "type": "bridge",
        "bridge": BRIDGE,
        "mtu": mtu,
        "isDefaultGateway": true,
        // A Node that is registered again gets another range.
        "forceAddress": true,
        // Lets a pod reach itself through a Service.
        "hairpinMode": true,
        // The plugin's own masquerading would hide pods' addresses from other nodes' pods.
        "ipMasq": false,
        "ipam": {"type": "host-local", "dataDir": LEASES, "ranges": ranges},
    });
    let portmap = json!({"type": "portmap", "capabilities": {"portMappings": true}});
    format!("{:#}\n", json!({"cniVersion": "1.0.0", "name": "quorate", "plugins": [bridge, portmap]}))
}

/// Removes all that the daemon made: bridge, routes, rules, conflist, address leases and remembered API servers.
/// Stop the pods first, since their teardown reads the conflist, and the daemon, which would put things back.
pub async fn remove_all(host: &HostState) -> Result<()> {
    let kernel = Kernel::open()?;
    for route in kernel.own_routes().await? {
        kernel.delete_route(route).await?;
    }
    kernel.delete_link(BRIDGE).await?;
    firewall::remove().await?;
    for path in [CONFLIST, MEMORY].map(|file| host.path(file)) {
        for path in [atomic::staging_path(&path), path] {
            unless_absent(fs::remove_file(&path)).with_context(|| format!("cannot remove {}", path.display()))?;
        }
    }
    unless_absent(fs::remove_dir_all(host.path(LEASES))).with_context(|| format!("cannot remove {LEASES}"))
}
