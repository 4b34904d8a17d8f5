//! kube-vip's own settings, where BGP or Services keep it as the virtual IP's provider.

use std::net::IpAddr;

use quorate_model::base::Code;
use serde_json::{Value as Json, json};

use super::groups::Scope::ControlPlanes;
use super::kind::Kind;
use super::reader::{Reader, Setting, ask, fix};
use super::report::Outcome;

const PATH: &str = "endpoint.virtualIp.kubeVip";
const BGP: &str = "endpoint.virtualIp.kubeVip.bgp";
const ENV: &str = "endpoint.virtualIp.kubeVip.env";
/// kubespray's default, for the hosts and their peer alike.
const USUAL_SYSTEM: u32 = 65000;

/// kubespray's variables, and kube-vip's.
const VARIABLES: [(&str, &str); 5] = [
    ("kube_vip_leaseduration", "vip_leaseduration"),
    ("kube_vip_renewdeadline", "vip_renewdeadline"),
    ("kube_vip_retryperiod", "vip_retryperiod"),
    ("kube_vip_services_interface", "vip_servicesinterface"),
    ("kube_vip_bgp_sourceif", "bgp_sourceif"),
];

pub fn map(reader: &mut Reader, bgp: Option<&Setting>, services: Option<&Setting>) {
    if let Some(services) = services {
        reader.carry(services, PATH, json!({"services": true}));
    }
    if let Some(version) = reader.shared(ControlPlanes, ask("kube_vip_version", Kind::Version, PATH)) {
        reader.carry(&version, PATH, json!({"version": version.value}));
    }
    for (theirs, own) in VARIABLES {
        if let Some(setting) = reader.shared(ControlPlanes, ask(theirs, Kind::Text, ENV)) {
            reader.carry(&setting, ENV, json!({own: setting.value}));
        }
    }
    if let Some(bgp) = bgp {
        peering(reader, bgp);
    }
}

fn peering(reader: &mut Reader, enabled: &Setting) {
    let mut peers = Vec::new();
    if let Some(address) = reader.shared(ControlPlanes, ask("kube_vip_bgp_peeraddress", Kind::Address, BGP)) {
        peers.push(json!({"address": address.value, "as": system(reader, "kube_vip_bgp_peeras")}));
        reader.settle(&address, Outcome::Carried, BGP);
    }
    if let Some(listed) = reader.shared(ControlPlanes, ask("kube_vip_bgppeers", Kind::Texts, BGP)) {
        for text in listed.value.as_array().into_iter().flatten().filter_map(Json::as_str) {
            match peer(text) {
                Some((_, true)) => return refuse_password(reader, &listed),
                Some((peer, false)) => peers.push(peer),
                None => return reader.invalid(&listed, "a list of ADDRESS:AS::MULTIHOP", BGP),
            }
        }
        reader.settle(&listed, Outcome::Carried, BGP);
    }
    if let Some(password) = reader.shared(ControlPlanes, ask("kube_vip_bgp_peerpass", Kind::Text, ENV)) {
        refuse_password(reader, &password);
    }
    if peers.is_empty() {
        let message = format!("{} has no peer to go with it", enabled.source);
        let finding = Code::InvalidValue.error(message, fix("set `kube_vip_bgppeers`", BGP));
        return reader.refuse(enabled, finding, BGP);
    }
    let own = system(reader, "kube_vip_local_as");
    reader.carry(enabled, BGP, json!({"as": own, "peers": peers}));
}

fn system(reader: &mut Reader, variable: &str) -> u32 {
    let Some(setting) = reader.shared(ControlPlanes, ask(variable, Kind::Number, BGP)) else { return USUAL_SYSTEM };
    let number = setting.value.as_u64().and_then(|number| number.try_into().ok());
    match number {
        Some(_) => reader.settle(&setting, Outcome::Carried, BGP),
        None => reader.invalid(&setting, "the number of an autonomous system", BGP),
    }
    number.unwrap_or(USUAL_SYSTEM)
}

/// From `ADDRESS:AS[:PASSWORD[:MULTIHOP]]`, with whether it has a password.
fn peer(text: &str) -> Option<(Json, bool)> {
    let (address, rest) = text.strip_prefix('[').map_or_else(|| text.split_once(':'), |rest| rest.split_once("]:"))?;
    let mut parts = rest.splitn(3, ':');
    let (address, system): (IpAddr, u32) = (address.parse().ok()?, parts.next()?.parse().ok()?);
    let has_password = parts.next().is_some_and(|password| !password.is_empty());
    let multihop: bool = parts.next().filter(|text| !text.is_empty()).map_or(Some(false), |text| text.parse().ok())?;
    Some((json!({"address": address, "as": system, "multihop": multihop}), has_password))
}

fn refuse_password(reader: &mut Reader, setting: &Setting) {
    let message = format!("{} holds a password, which would end up in cluster.yaml", setting.source);
    let fix = format!("remove the password from it, and give the peers with theirs in `{ENV}.bgp_peers` with -f");
    reader.refuse(setting, Code::SecretNotCarried.error(message, fix), "");
}
