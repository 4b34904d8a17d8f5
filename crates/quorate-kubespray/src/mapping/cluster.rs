//! The settings of the whole cluster.

use quorate_model::base::Code;
use serde_json::{Value as Json, json};

use super::groups::Scope::{ControlPlanes, Nodes};
use super::kind::{self, Kind};
use super::reader::{Reader, Setting, ask, fix};
use super::report::Outcome;
use super::table::{ROWS, Row};
use crate::value::truth;

pub fn map(reader: &mut Reader) {
    ROWS.iter().for_each(|row| carry_row(reader, row));
    plugin(reader);
    kube_proxy(reader);
    endpoint(reader);
    virtual_ip(reader);
    if let Some(mode) = reader.shared(Nodes, ask("dns_mode", Kind::Text, "")).filter(|it| it.text() == "coredns_dual") {
        let message = format!("{} asks for a second CoreDNS at another address, which is not set up", mode.source);
        reader.refuse(&mode, Code::SettingUnsupported.warning(message, "raise `dns.replicas` instead"), "");
    }
}

fn carry_row(reader: &mut Reader, row: &Row) {
    if let Some(switch) = row.only_if {
        let Some(switch) = reader.on(row.scope(), switch, row.path) else { return };
        reader.settle(&switch, Outcome::Carried, row.path.rsplit_once('.').map_or(row.path, |(section, _)| section));
    }
    if super::settings::is_per_host(reader, row) {
        return;
    }
    let Some(setting) = reader.shared(row.scope(), ask(row.variable, row.kind, row.path)) else { return };
    if row.neutral == Some(setting.text()) {
        return reader.settle(&setting, Outcome::NotNeeded, "Quorate's default is the same");
    }
    if row.kind == Kind::Gates {
        // A component's own gates replace the common ones.
        reader.write(row.path, Json::Null);
    }
    reader.carry(&setting, row.path, setting.value.clone());
}

pub(super) fn unsupported(reader: &mut Reader, setting: &Setting, what: &str, instead: &str, path: &str) {
    let message = format!("{} asks for {what}, which Quorate does not have", setting.source);
    reader.refuse(setting, Code::SettingUnsupported.error(message, fix(instead, path)), path);
}

fn plugin(reader: &mut Reader) {
    const PATH: &str = "network.plugin";
    let Some(plugin) = reader.shared(Nodes, ask("kube_network_plugin", Kind::Text, PATH)) else { return };
    match plugin.text() {
        "calico" | "cilium" | "flannel" | "none" => reader.carry(&plugin, PATH, plugin.value.clone()),
        "cni" | "custom_cni" => reader.carry(&plugin, PATH, "none".into()),
        _ => {
            let what = format!("the pod network {}", plugin.shown());
            unsupported(
                reader,
                &plugin,
                &what,
                "set it to `cni`, which is `plugin: none`, and install the network yourself",
                PATH,
            );
        }
    }
}

fn kube_proxy(reader: &mut Reader) {
    const PATH: &str = "network.kubeProxy";
    let replaced = match reader.field("network.plugin").as_str() {
        Some("calico") => reader.on(ControlPlanes, "calico_bpf_enabled", PATH),
        Some("cilium") => {
            let setting = reader.shared(ControlPlanes, ask("cilium_kube_proxy_replacement", Kind::Text, PATH));
            setting
                .inspect(|setting| reader.settle(setting, Outcome::NotNeeded, "kube-proxy stays"))
                .filter(|setting| setting.text() == "strict" || truth(&setting.value) == Some(true))
        }
        _ => None,
    };
    let removers: Vec<Setting> =
        replaced.into_iter().chain(reader.on(ControlPlanes, "kube_proxy_remove", PATH)).collect();
    removers.iter().for_each(|setting| reader.carry(setting, PATH, "none".into()));
    let Some(mode) = reader.shared(ControlPlanes, ask("kube_proxy_mode", Kind::Text, PATH)) else { return };
    match mode.text() {
        _ if !removers.is_empty() => reader.settle(&mode, Outcome::NotNeeded, "there is no kube-proxy"),
        "ipvs" | "iptables" | "nftables" => reader.carry(&mode, PATH, mode.value.clone()),
        _ => reader.invalid(&mode, "ipvs, iptables or nftables", PATH),
    }
}

fn endpoint(reader: &mut Reader) {
    const NAMES: &str = "endpoint.extraNames";
    let mut name = reader.shared(ControlPlanes, ask("apiserver_loadbalancer_domain_name", Kind::Text, NAMES));
    if let Some(balancer) = reader.shared(ControlPlanes, ask("loadbalancer_apiserver", Kind::Mapping, "endpoint.host"))
    {
        // The address goes first: the name may be known only to the /etc/hosts that kubespray writes.
        let address = Kind::Text.convert(&balancer.value["address"]).filter(|address| !kind::is_empty(address));
        match address
            .map(|address| (balancer.clone(), address))
            .or_else(|| name.take().map(|name| (name.clone(), name.value)))
        {
            Some((setting, host)) => reader.carry(&setting, "endpoint.host", host),
            None => reader.invalid(&balancer, "a mapping with an `address` that is not empty", "endpoint.host"),
        }
        match balancer.value.get("port").map(|port| Kind::Port.convert(port)) {
            None => reader.settle(&balancer, Outcome::Carried, "endpoint.host"),
            Some(Some(port)) => reader.carry(&balancer, "endpoint.port", port),
            Some(None) => reader.invalid(&balancer, "a mapping whose `port` is from 1 to 65535", "endpoint.port"),
        }
    }
    let more = reader.shared(ControlPlanes, ask("supplementary_addresses_in_ssl_keys", Kind::Texts, NAMES));
    let mut names: Vec<Json> = Vec::new();
    for setting in name.iter().chain(&more) {
        for name in setting.value.as_array().map_or(std::slice::from_ref(&setting.value), Vec::as_slice) {
            if !names.iter().take(1000).any(|known| known == name) {
                names.push(name.clone());
            }
        }
        reader.carry(setting, NAMES, names.clone().into());
    }
}

fn virtual_ip(reader: &mut Reader) {
    const PATH: &str = "endpoint.virtualIp";
    let Some(enabled) = reader.on(ControlPlanes, "kube_vip_enabled", PATH) else { return };
    let [for_api, arp, bgp, services] = ["controlplane", "arp", "bgp", "services"]
        .map(|part| reader.on(ControlPlanes, &format!("kube_vip_{part}_enabled"), PATH));
    let Some(for_api) = for_api else {
        if let Some(services) = services {
            unsupported(
                reader,
                &services,
                "kube-vip for Services alone",
                "turn it off, and install kube-vip yourself",
                "",
            );
        }
        return reader.settle(&enabled, Outcome::NotNeeded, "kube_vip_controlplane_enabled is off");
    };
    let Some(address) = reader.shared(ControlPlanes, ask("kube_vip_address", Kind::Address, PATH)) else {
        let message = format!("{} has no usable `kube_vip_address` to go with it", enabled.source);
        return reader.refuse(&enabled, Code::InvalidValue.error(message, fix("set the address", PATH)), PATH);
    };
    let provider = if bgp.is_some() || services.is_some() { "kube-vip" } else { "builtin" };
    reader.carry(&enabled, PATH, json!({"provider": provider}));
    reader.carry(&address, "endpoint.virtualIp.address", address.value.clone());
    reader.settle(&for_api, Outcome::Carried, PATH);
    for setting in [&arp, &bgp, &services].into_iter().flatten() {
        reader.carry(setting, "endpoint.virtualIp.provider", provider.into());
    }
    if provider == "kube-vip" {
        super::kube_vip::map(reader, bgp.as_ref(), services.as_ref());
    }
}
