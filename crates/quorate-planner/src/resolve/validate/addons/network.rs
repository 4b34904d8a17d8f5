//! Combinations of pod network, kube-proxy and values that cannot work.

use quorate_model::base::{Finding, Version};
use quorate_model::cluster::addons::Builtin;
use quorate_model::cluster::{Settings, releases};
use quorate_model::spec::{KubeProxy, Origins, Plugin, Spec};
use serde_json::Value;

use crate::render::local_dns_address;

pub fn findings(spec: &Spec, origins: &Origins, settings: &Settings) -> Vec<Finding> {
    let mut findings = Vec::from_iter(second_network(spec, origins, settings));
    if let Some(network) = settings.network_chart() {
        findings.extend(services(network, spec, origins, settings));
        findings.extend(values(network, spec, origins, settings));
    }
    findings.extend(Builtin::ALL.into_iter().filter_map(|builtin| version(builtin, spec, origins, settings)));
    let asked = settings.tuning.kubelet.get("clusterDNS").map(Value::to_string);
    if let Some(cache) =
        local_dns_address(settings).filter(|cache| asked.is_some_and(|asked| !asked.contains(&cache.to_string())))
    {
        let [switch, servers] = ["dns.localCache", "kubelet.config.clusterDNS"].map(|path| origins.describe(path));
        let message = format!("{switch} starts a DNS cache at {cache}, and {servers} sends pods elsewhere");
        findings.push(Finding::warning("addon-conflict", message, "remove one of the two"));
    }
    findings
}

fn value<'a>(spec: &'a Spec, builtin: Builtin, pointer: &str) -> Option<&'a Value> {
    spec.addons.get(builtin.name())?.value(pointer)
}

/// With `none`, a network's name may stand for a chart that is wholly the user's.
fn second_network(spec: &Spec, origins: &Origins, settings: &Settings) -> Option<Finding> {
    let (name, _) = spec.addons.0.iter().find(|(name, addon)| {
        let network = Builtin::named(name).filter(|builtin| builtin.is_network());
        let is_own = addon.chart_path().is_some() || addon.chart.is_some() && addon.version.is_some();
        network.is_some()
            && network != Builtin::of_plugin(settings.plugin)
            && !(settings.plugin == Plugin::None && is_own)
    })?;
    let (place, plugin) =
        (origins.describe(&format!("addons.{name}")), format!("{:?}", settings.plugin).to_lowercase());
    let message = format!("{place} is a pod network, and {} is {plugin}", origins.describe("network.plugin"));
    Some(Finding::error("addon-conflict", message, format!("set `network.plugin: {name}`, or remove the add-on")))
}

fn services(network: Builtin, spec: &Spec, origins: &Origins, settings: &Settings) -> Option<Finding> {
    if settings.kube_proxy != KubeProxy::None {
        return None;
    }
    let (why, fix) = match network {
        Builtin::Flannel => {
            ("flannel does not route Services", "choose nftables or iptables, or `network.plugin: cilium`")
        }
        Builtin::Calico if value(spec, network, "/kubernetesServiceEndpoint/host").is_none() => (
            "Calico's eBPF mode needs an address of the API that its pods can reach, which loopback is not",
            "keep kube-proxy, or name your balancer in `addons.calico.values.kubernetesServiceEndpoint`",
        ),
        Builtin::Cilium
            if value(spec, network, "/kubeProxyReplacement").is_some_and(|on| on == false || on == "false") =>
        {
            (
                "`addons.cilium.values` turn `kubeProxyReplacement` off",
                "remove that value, or choose a mode for kube-proxy",
            )
        }
        _ => return None,
    };
    Some(Finding::error(
        "no-service-proxy",
        format!("{} is none, and {why}", origins.describe("network.kubeProxy")),
        fix,
    ))
}

fn values(network: Builtin, spec: &Spec, origins: &Origins, settings: &Settings) -> Option<Finding> {
    let text = |pointer| value(spec, network, pointer).and_then(Value::as_str);
    let is_pods = |range: &str| {
        settings.pod_ranges().iter().any(|pods| range.parse().is_ok_and(|range: ipnet::IpNet| pods.contains(&range)))
    };
    let (fault, fix) = match network {
        Builtin::Flannel
            if ["/podCidr", "/podCidrv6"].into_iter().filter_map(text).any(|range| {
                !range.is_empty() && range.parse().map_or(true, |range| !settings.pod_ranges().contains(&range))
            }) =>
        {
            (
                "give flannel another range than `network.pods`, from which the nodes get theirs",
                "remove `podCidr`, and set `network.pods`",
            )
        }
        Builtin::Calico if text("/installation/calicoNetwork/ipPools/0/cidr").is_some_and(|range| !is_pods(range)) => (
            "give Calico a pool outside `network.pods`, which its operator refuses",
            "keep the pool within `network.pods`",
        ),
        Builtin::Cilium if text("/kubeProxyReplacement").is_some_and(|mode| !["true", "false"].contains(&mode)) => (
            "give `kubeProxyReplacement` a mode that Cilium no longer has",
            "remove it, and set `network.kubeProxy: none`",
        ),
        Builtin::Cilium
            if settings.kube_proxy == KubeProxy::None
                && text("/k8sServiceHost").is_some_and(|host| needs_services(host, settings)) =>
        {
            (
                "have Cilium reach the API through a Service, which only Cilium itself would route",
                "remove `k8sServiceHost` and `k8sServicePort`",
            )
        }
        _ => return None,
    };
    let place = origins.describe(&format!("addons.{}.values", network.name()));
    Some(Finding::error("addon-conflict", format!("{place} {fault}"), fix))
}

fn needs_services(host: &str, settings: &Settings) -> bool {
    let is_service = |address: std::net::IpAddr| settings.service_ranges().iter().any(|range| range.contains(&address));
    host.is_empty() || host.starts_with("kubernetes.default") || host.parse().is_ok_and(is_service)
}

fn version(builtin: Builtin, spec: &Spec, origins: &Origins, settings: &Settings) -> Option<Finding> {
    let (name, pinned) = (builtin.name(), releases::chart(builtin).version);
    settings.addons.charts.get(name)?;
    let written = spec.addons.get(name)?.version.as_deref()?;
    let line = |text: &str| {
        text.split(['-', '+']).next()?.parse::<Version>().ok().map(|version| (version.major, version.minor))
    };
    let place = origins.describe(&format!("addons.{name}.version"));
    if builtin == Builtin::Calico && line(written)? >= (3, 32) {
        let message = format!("Calico {written} ({place}) is not supported: its chart no longer holds its CRDs");
        return Some(Finding::error("version-unsupported", message, format!("use {pinned}")));
    }
    (line(written)? != line(&pinned)?).then(|| {
        let message = format!("Quorate's values for {name} are checked against {pinned}, not {written} ({place})");
        Finding::warning("versions-not-run", message, "try it on a spare cluster first")
    })
}
