//! MetalLB's pools, peers and placement.

use quorate_model::base::Code;
use quorate_model::spec::Router;
use serde_json::{Map, Value as Json, json};

use super::addons::carry;
use super::cluster::unsupported;
use super::groups::Scope::ControlPlanes;
use super::kind::{self, Kind};
use super::reader::{Reader, Setting, ask};
use super::report::Outcome;
use crate::value::truth;

const POOLS: &str = "addons.metallb.pools";
const PEERS: &str = "addons.metallb.peers";
const SPEAKER: &str = "addons.metallb.values.speaker.enabled";

pub fn map(reader: &mut Reader) {
    let Some(enabled) = reader.on(ControlPlanes, "metallb_enabled", POOLS) else { return };
    reader.carry(&enabled, "addons.metallb", json!({}));
    match reader.shared(ControlPlanes, ask("metallb_speaker_enabled", Kind::Switch, SPEAKER)) {
        Some(speaker) if speaker.value == false => carry(reader, &speaker, SPEAKER, false.into()),
        Some(speaker) => reader.settle(&speaker, Outcome::NotNeeded, "Quorate's default is the same"),
        None => {}
    }
    // The form before kubespray 2.22.
    if let Some(range) = reader.shared(ControlPlanes, ask("metallb_ip_range", Kind::Texts, POOLS)) {
        reader.carry(&range, POOLS, json!({"loadbalanced": range.value}));
    }
    let Some(config) = reader.shared(ControlPlanes, ask("metallb_config", Kind::Mapping, POOLS)) else { return };
    match pools(&config.value) {
        Some(pools) => reader.carry(&config, POOLS, pools.into()),
        None => return reader.invalid(&config, "a mapping whose pools each have a list `ip_range`", POOLS),
    }
    peers(reader, &config);
    for part in ["speaker", "controller"] {
        for (from, to) in [("nodeselector", "nodeSelector"), ("tolerations", "tolerations")] {
            if !kind::is_empty(&config.value[part][from]) {
                carry(reader, &config, &format!("addons.metallb.values.{part}.{to}"), config.value[part][from].clone());
            }
        }
    }
}

fn entries(mapping: &Json) -> impl Iterator<Item = (&String, &Json)> {
    mapping.as_object().into_iter().flatten()
}

fn pools(config: &Json) -> Option<Map<String, Json>> {
    let pool = |(name, pool): (&String, &Json)| {
        let lists_it = |list: &Json| list.as_array().is_some_and(|names| names.iter().any(|known| known == name));
        let by_bgp = entries(&config["layer3"]["metallb_peers"]).any(|(_, peer)| lists_it(&peer["address_pool"]));
        let announce = match (lists_it(&config["layer2"]), by_bgp) {
            (true, false) => None,
            (true, true) => Some("both"),
            (false, true) => Some("bgp"),
            (false, false) => Some("none"),
        };
        let ranges = Kind::Texts.convert(&pool["ip_range"])?;
        let auto_assign = truth(&pool["auto_assign"]).filter(|on| !on);
        let avoid_buggy = truth(&pool["avoid_buggy_ips"]).filter(|on| *on);
        let detailed =
            json!({"addresses": ranges, "announce": announce, "autoAssign": auto_assign, "avoidBuggyIps": avoid_buggy});
        let is_plain = announce.is_none() && auto_assign.is_none() && avoid_buggy.is_none();
        Some((name.clone(), if is_plain { ranges } else { detailed }))
    };
    entries(&config["address_pools"]).map(pool).collect()
}

fn peers(reader: &mut Reader, config: &Setting) {
    let layer3 = &config.value["layer3"];
    let mut peers = Map::new();
    for (name, peer) in entries(&layer3["metallb_peers"]) {
        let field = |name: &str, kind: Kind| kind.convert(peer.get(name).or(layer3["defaults"].get(name))?);
        let fields = json!({
            "address": field("peer_address", Kind::Address),
            "asn": field("peer_asn", Kind::Number),
            "localAsn": field("my_asn", Kind::Number),
            "port": field("peer_port", Kind::Port),
            "holdTime": field("hold_time", Kind::Text),
            "multiHop": field("multihop", Kind::Switch),
        });
        if serde_json::from_value::<Router>(fields.clone()).is_err() {
            return reader.invalid(
                config,
                "a mapping whose peers each have `peer_address`, `peer_asn` and `my_asn`",
                PEERS,
            );
        }
        let lost = ["communities", "aggregation_length", "localpref", "router_id"];
        if let Some(field) = lost.into_iter().find(|field| !kind::is_empty(&peer[field])) {
            let instead = "remove that, and write MetalLB's own objects in a manifest under `addons`";
            return unsupported(reader, config, &format!("a BGP peer's `{field}`"), instead, PEERS);
        }
        if field("password", Kind::Text).is_some() {
            let path = format!("{PEERS}.{name}.password");
            let message =
                format!("{} holds the password of {name}, which is not written to cluster.yaml", config.source);
            let fix = format!("write it as `{path}`, in the imported file or in one given with -f");
            reader.report(Code::SecretNotCarried.warning(message, fix), &path);
        }
        peers.insert(name.clone(), fields);
    }
    if !peers.is_empty() {
        reader.carry(config, PEERS, peers.into());
    }
}
