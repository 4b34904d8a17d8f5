//! The `direct` pod network: a bridge on each node, and a route to each other node's range, plain or through a tunnel.

mod firewall;
mod kernel;
mod nodes;
mod routes;
#[cfg(test)]
mod tests;
mod tunnel;

use std::convert::Infallible;
use std::time::Duration;
use std::{fs, future};

use anyhow::{Context, Result};
use ipnet::IpNet;
use quorate_model::base::{CNI_CONFIG_DIR, MEMORY, NodeName, list};
use quorate_model::stored::{Config, Direct};
use quorate_shared::atomic;
use rtnetlink::packet_route::link::LinkFlags;
use serde_json::json;
use tokio::sync::watch;
use tokio::time::sleep;

use self::firewall::Firewall;
use self::kernel::Kernel;
use crate::sys::api::Api;
use crate::sys::disk::unless_absent;
use crate::sys::log::{Trouble, say};
use crate::sys::nftables;
use crate::sys::state::HostState;

use self::firewall::Surroundings;
use self::nodes::{Node, shares_of};
use self::routes::{Family, Routes};
use super::{BRIDGE, LEASES, TUNNEL, policy};

pub const CONFLIST: &str = "/etc/cni/net.d/10-quorate.conflist";
const REPAIR_ROUTES_EVERY: Duration = Duration::from_secs(3);
/// For what deletes no table: a flushed chain, or a changed policy.
const REPAIR_RULES_EVERY: Duration = Duration::from_secs(10);

/// Keeps the network while the configuration asks for it. When that ends, what is there stays for the running pods.
pub(crate) async fn run(host: &HostState, api: &Api, mut config: watch::Receiver<Option<Config>>) -> Infallible {
    let wanted = |config: &Option<Config>| config.as_ref().and_then(|c| Some((c.node.clone(), c.direct.clone()?)));
    loop {
        let current = wanted(&config.borrow());
        let work = async {
            match &current {
                Some((node, direct)) => keep(host, api, node, direct).await,
                None => future::pending().await,
            }
        };
        tokio::select! {
            never = work => return never,
            Ok(_) = config.wait_for(|config| wanted(config) != current) => {}
        }
    }
}

async fn keep(host: &HostState, api: &Api, node: &NodeName, direct: &Direct) -> Infallible {
    // Until the Nodes have been listed, the routes from before a restart are the best that is known.
    let (known, suspect, enforces) = (watch::Sender::new(None), watch::Sender::new(()), watch::Sender::new(false));
    let learn = api.follow::<Node>(|nodes| {
        let family = |pods| {
            let mut others = shares_of(nodes, pods);
            Family { pods, own: others.remove(node.as_str()), others }
        };
        let families = Some(Vec::from_iter(direct.ranges().into_iter().map(family)));
        known.send_if_modified(|known| std::mem::replace(known, families) != *known);
    });
    let routes = async {
        let (mut route_trouble, mut cni_trouble) = (Trouble::about("pod routes"), Trouble::about(CONFLIST));
        let (mut routes, mut known, mut enforces) = (Routes::default(), known.subscribe(), enforces.subscribe());
        loop {
            let (families, may_start_pods) = (known.borrow_and_update().clone(), *enforces.borrow_and_update());
            if let Some(families) = families {
                route_trouble.check(routes.sync(direct, &families).await);
                if may_start_pods {
                    cni_trouble.check(
                        write_conflist(host, direct, families.iter().map(|family| Some(family.own?.range)).collect())
                            .await,
                    );
                }
            }
            tokio::select! {
                _ = known.changed() => {}
                _ = enforces.changed() => {}
                () = sleep(REPAIR_ROUTES_EVERY) => {}
            }
        }
    };
    let rules = async {
        let mut firewalls: Vec<Firewall> = direct.ranges().into_iter().map(Firewall::new).collect();
        let (mut trouble, mut known, mut suspect) =
            (Trouble::about("pod firewall rules"), known.subscribe(), suspect.subscribe());
        loop {
            let ends = known
                .borrow_and_update()
                .as_ref()
                .map(|families| families.iter().flat_map(Family::tunnel_ends).collect());
            let ensure = async {
                let kernel = Kernel::open()?;
                // A tunnel keeps the guard that it has until its ends are known again.
                if ends.is_none() && kernel.link(TUNNEL).await?.is_some() {
                    return Ok(());
                }
                let cards = if direct.forwards_all { [].into() } else { kernel.cards().await? };
                let (surroundings, mut ensured) =
                    (Surroundings { cards, tunnel_ends: ends.unwrap_or_default() }, Ok(()));
                for firewall in &mut firewalls {
                    ensured = ensured.and(firewall.ensure(&surroundings).await);
                }
                ensured
            };
            trouble.check(ensure.await);
            tokio::select! {
                _ = known.changed() => {}
                _ = suspect.changed() => {}
            }
        }
    };
    let holds = || _ = enforces.send_if_modified(|enforces| !std::mem::replace(enforces, true));
    tokio::select! {
        never = learn => never,
        never = routes => never,
        never = rules => never,
        never = policy::enforce(host, api, &direct.ipvs_services, suspect.subscribe(), holds) => never,
        never = watch_reloads(&suspect) => never,
    }
}

/// Tells `suspect` at once when a table is deleted, and now and then in any case.
async fn watch_reloads(suspect: &watch::Sender<()>) -> Infallible {
    let mut trouble = Trouble::about("watching nftables");
    loop {
        trouble.check(nftables::await_deletion(REPAIR_RULES_EVERY).await);
        suspect.send_replace(());
    }
}

/// The kubelet reports the node Ready once this file is there.
async fn write_conflist(host: &HostState, direct: &Direct, ranges: Option<Vec<IpNet>>) -> Result<()> {
    let ranges = ranges.context("waiting for this host's Node to get a pod range")?;
    let kernel = Kernel::open()?;
    // A bridge loses what is too large for a port, so its pods keep one MTU while it has any.
    let bridge = kernel.link(BRIDGE).await?.filter(|link| link.header.flags.contains(LinkFlags::LowerUp));
    let of_bridge = bridge.as_ref().and_then(kernel::mtu);
    let most = direct.tunnel_mtu.map_or(u32::MAX, |tunnel| of_bridge.unwrap_or(tunnel));
    let text = conflist(&ranges, kernel.mtu_of(direct.node_ip).await?.min(most));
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

/// Removes all that the daemon made: bridge, tunnel, routes, rules, conflist, address leases and remembered API servers.
/// Stop the pods first, since their teardown reads the conflist, and the daemon, which would put things back.
pub async fn remove_all(host: &HostState) -> Result<()> {
    let kernel = Kernel::open()?;
    for route in kernel.own_routes().await? {
        kernel.delete_route(route).await?;
    }
    kernel.delete_link(BRIDGE).await?;
    kernel.delete_link(TUNNEL).await?;
    firewall::remove().await?;
    for path in [CONFLIST, MEMORY].map(|file| host.path(file)) {
        for path in [atomic::staging_path(&path), path] {
            unless_absent(fs::remove_file(&path)).with_context(|| format!("cannot remove {}", path.display()))?;
        }
    }
    unless_absent(fs::remove_dir_all(host.path(LEASES))).with_context(|| format!("cannot remove {LEASES}"))
}
