//! A route to each other node's pods: plain, or into the tunnel.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use anyhow::{Result, ensure};
use ipnet::IpNet;
use quorate_model::cluster::pod_network;
use quorate_model::stored::daemon::Direct;

use super::kernel::Kernel;
use super::nodes::{Share, is_same_family};
use super::tunnel::Tunnel;
use crate::network::TUNNEL;
use crate::sys::api::Objects;
use crate::sys::log::say;

/// One address family of the pod network, as this node sees it.
#[derive(Clone, PartialEq)]
pub struct Family {
    pub pods: IpNet,
    pub own: Option<Share>,
    pub others: Objects<Share>,
}

impl Family {
    fn tunnel_to(&self, other: &Share) -> Option<IpAddr> {
        self.own?.tunnel_to(other)
    }

    pub fn tunnel_ends(&self) -> BTreeSet<IpAddr> {
        self.others.values().filter_map(|other| self.tunnel_to(other)).collect()
    }
}

#[derive(Default)]
pub struct Routes {
    /// Where the tunnel has been told to send each range's packets.
    ends: BTreeMap<IpNet, IpAddr>,
}

impl Routes {
    /// Does all that it can, then fails with what it could not.
    pub async fn sync(&mut self, direct: &Direct, families: &[Family]) -> Result<()> {
        let (kernel, mut faults) = (Kernel::open()?, Vec::new());
        let mut tunnel = None;
        if families.iter().any(|family| !family.tunnel_ends().is_empty()) {
            let ranges = Vec::from_iter(families.iter().filter_map(|family| Some(family.own?.range)));
            let open = async {
                let own = pod_network::tunnel_mtu(kernel.mtu_of(direct.node_ip).await?, direct.node_ip);
                Tunnel::ensure(&kernel, direct.node_ip, &ranges, direct.tunnel_mtu.map_or(own, |mtu| mtu.min(own)))
                    .await
            };
            tunnel = open.await.map_err(|error| faults.push(format!("cannot make the tunnel: {error:#}"))).ok();
        } else {
            // With no far end it has no guard either.
            faults.extend(kernel.delete_link(TUNNEL).await.err().map(|error| format!("{error:#}")));
        }
        for family in families {
            let mut wanted = BTreeMap::new();
            for (name, share @ Share { range, .. }) in &family.others {
                // The first address of a range is that of its node's end of the tunnel.
                let end = family.tunnel_to(share);
                if !family.pods.contains(range) {
                    faults.push(format!("{name} has the range {range}, which is outside {}", family.pods));
                } else if let Some(gateway) = end.map(|_| range.network()).or(share.node_ip) {
                    wanted.insert((*range, gateway), (name, end));
                }
            }
            let (present, mut is_routed) = (kernel.own_routes().await?, BTreeSet::new());
            for route in present {
                match route.target() {
                    Some((range, _)) if !is_same_family(range, family.pods) => {}
                    Some(target) if wanted.contains_key(&target) => _ = is_routed.insert(target),
                    _ => faults.extend(kernel.delete_route(route).await.err().map(|error| format!("{error:#}"))),
                }
            }
            for (target @ (range, gateway), (name, end)) in wanted {
                let (is_new, way) = (!is_routed.contains(&target), end.zip(tunnel.as_ref()));
                let add = async {
                    if let Some((end, tunnel)) = way.filter(|(end, _)| is_new || self.ends.get(&range) != Some(end)) {
                        tunnel
                            .lead(range, families[0].others.get(name).map_or(range, |primary| primary.range), end)
                            .await?;
                        self.ends.insert(range, end);
                    }
                    if is_new && way.is_some() == end.is_some() {
                        kernel.add_route(range, gateway, way.map(|(_, tunnel)| tunnel.index)).await?;
                        say(format_args!(
                            "pod routes: {range} via {} ({name})",
                            end.map_or(gateway.to_string(), |end| format!("a tunnel to {end}"))
                        ));
                    }
                    anyhow::Ok(())
                };
                faults.extend(
                    add.await.err().map(|error| format!("cannot route {range} via {gateway} ({name}): {error:#}")),
                );
            }
        }
        ensure!(faults.is_empty(), "{}", faults.join("; "));
        Ok(())
    }
}
