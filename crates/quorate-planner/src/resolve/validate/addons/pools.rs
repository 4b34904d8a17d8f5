//! MetalLB's pools and peers: well formed, and apart from every other address.

use std::net::IpAddr;

use quorate_model::base::{Code, Finding};
use quorate_model::cluster::Settings;
use quorate_model::cluster::addons::metallb::Span;
use quorate_model::cluster::addons::{Builtin, metallb};
use quorate_model::spec::{AddonSpec, KubeProxy, Origins, Spec};

use super::is_label;

pub fn findings(spec: &Spec, origins: &Origins, settings: &Settings) -> Vec<Finding> {
    let Some(addon) = spec.addons.get(Builtin::METALLB.name()).filter(|addon| addon.is_enabled()) else {
        return Vec::new();
    };
    let place = origins.describe("addons.metallb.pools");
    let (mut findings, mut taken) = (Vec::from_iter(peers(addon, origins)), taken(spec, origins, settings));
    for (name, pool) in metallb::pools(addon) {
        let subject = format!("the pool {name} ({place})");
        let mut invalid =
            |fault: &str, fix: &str| findings.push(Code::InvalidPool.error(format!("{subject} {fault}"), fix));
        let has_family =
            |span: &Span| settings.service_ranges().iter().any(|range| range.addr().is_ipv4() == span.first.is_ipv4());
        let ranges = "write each as 10.0.0.200-10.0.0.220, lower end first, or as 10.0.1.0/28";
        if !is_label(&name.replace('.', "-"), 63) {
            invalid("has a name that Kubernetes refuses", "use at most 63 lower-case letters, digits, '-' and '.'");
        } else if pool.addresses.is_empty() {
            invalid("has no ranges", ranges);
        } else if let Some(text) = pool.addresses.iter().find(|text| text.parse::<Span>().is_err()) {
            invalid(&format!("has {text:?}, which is not a range"), ranges);
        } else if let Some(span) = metallb::spans(&pool).find(|span| !has_family(span)) {
            invalid(&format!("has {span}, of a family in which the cluster has no Services"), "remove that range");
        } else if pool.by_bgp() && addon.peers.iter().flatten().next().is_none() {
            invalid("is announced by BGP, to no router", "add the router under `addons.metallb.peers`");
        }
        for span in metallb::spans(&pool) {
            findings.extend(taken.iter().find(|(other, _)| span.overlaps(*other)).map(|(_, what)| {
                let message = format!("{span} of {subject} overlaps {what}");
                Code::RangeOverlap.error(message, "give the pool addresses that nothing else uses")
            }));
            taken.push((span, format!("{span} of the pool {name}")));
        }
    }
    let on_layer2 = metallb::pools(addon).any(|(_, pool)| pool.on_layer2());
    if on_layer2 && settings.kube_proxy == KubeProxy::Ipvs && !settings.addons.strict_arp {
        let switch = origins.describe("network.strictArp");
        let message = format!("{switch} is false, so in ipvs mode every node would answer ARP for {place}");
        findings.push(Code::AddonConflict.error(message, "remove `network.strictArp`"));
    }
    findings.extend(second_announcer(addon, origins, settings));
    findings
}

/// Each takes every LoadBalancer Service, unless it is given a class.
fn second_announcer(addon: &AddonSpec, origins: &Origins, settings: &Settings) -> Option<Finding> {
    let kube_vip = settings.virtual_ip.as_ref()?.kube_vip.as_ref().filter(|kube_vip| kube_vip.services)?;
    let is_shared = addon.value("/loadBalancerClass").is_none_or(|class| class == "")
        && addon.value("/speaker/enabled").is_none_or(|is_on| is_on != false)
        && kube_vip.env.get("lb_class_only").is_none_or(|is_on| is_on != "true");
    let [services, metallb] =
        ["endpoint.virtualIp.kubeVip.services", "addons.metallb"].map(|path| origins.describe(path));
    let message = format!("{services} and {metallb} would both announce each LoadBalancer Service");
    let fix = "turn one off, or give MetalLB a class in `addons.metallb.values.loadBalancerClass`";
    is_shared.then(|| Code::AddonConflict.error(message, fix))
}

fn taken(spec: &Spec, origins: &Origins, settings: &Settings) -> Vec<(Span, String)> {
    let pods = settings.pod_ranges().into_iter().map(|range| (range.into(), format!("the pods' range {range}")));
    let services =
        settings.service_ranges().into_iter().map(|range| (range.into(), format!("the Services' range {range}")));
    let hosts = spec.hosts.iter().flat_map(|host| {
        let addresses = super::super::hosts::addresses(host);
        addresses.map(|(field, address)| (address, origins.describe_host(&host.name, field)))
    });
    let endpoint = settings.endpoint.as_ref().and_then(|endpoint| endpoint.host.parse::<IpAddr>().ok());
    let virtual_ip = spec.endpoint.as_ref().and_then(|endpoint| endpoint.virtual_ip.as_ref()?.address);
    let of_api = virtual_ip.into_iter().chain(endpoint).map(|address| (address, "the API's endpoint".to_owned()));
    let addresses = hosts.chain(of_api).map(|(address, what)| (address.into(), format!("{address} ({what})")));
    pods.chain(services).chain(addresses).collect()
}

fn peers(addon: &AddonSpec, origins: &Origins) -> Option<Finding> {
    let is_duration = |text: &String| text.strip_suffix(['s', 'm']).is_some_and(|number| number.parse::<u16>().is_ok());
    addon.peers.iter().flatten().find_map(|(name, peer)| {
        let (fault, fix) = if !is_label(&name.replace('.', "-"), 63) {
            ("has a name that Kubernetes refuses", "use at most 63 lower-case letters, digits, '-' and '.'")
        } else if peer.asn == 0 || peer.local_asn == 0 || peer.port == Some(0) {
            ("has an AS number or a port of 0", "write the router's own numbers")
        } else if !peer.hold_time.iter().all(is_duration) {
            ("has a `holdTime` that is not a time", "write seconds, as in 90s")
        } else if peer.multi_hop == Some(true) && peer.asn == peer.local_asn {
            ("has `multiHop`, which is only for a router in another AS", "remove it")
        } else if !metallb::pools(addon).any(|(_, pool)| pool.by_bgp()) {
            ("would be told of no pool", "write a pool as `{addresses: [...], announce: bgp}`")
        } else {
            return None;
        };
        let message = format!("the peer {name} ({}) {fault}", origins.describe("addons.metallb.peers"));
        Some(Code::InvalidPool.error(message, fix))
    })
}
