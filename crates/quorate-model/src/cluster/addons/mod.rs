//! Add-ons: the Helm releases that a cluster should have, what the API shows of them, and why one is stuck.

mod builtin;
pub mod calico;
mod cilium;
mod flannel;
pub mod hosts;
pub mod metallb;
mod metrics_server;
pub(crate) mod release;
mod workloads;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub use self::builtin::{Builtin, Port, line_of};
pub use self::release::{Release, releases};
use crate::base::Version;
pub use crate::cluster::addons::release::READY_LABEL;
use crate::cluster::{Settings, releases};
use crate::spec::{AddonSpec, Addons, KubeProxy, Plugin, Spec};

impl Addons {
    pub fn written(&self, builtin: Builtin) -> AddonSpec {
        self.get(builtin.name()).cloned().unwrap_or_default()
    }
}

/// What hosts record of add-ons. Values may hold secrets, and are never among it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct AddonSettings {
    /// The chart version of each built-in add-on. A pod network is here only if Quorate installed it.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub charts: BTreeMap<String, String>,
    /// The lowest that any node's interface has had, so that a host that is off changes nothing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mtu: Option<u32>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub strict_arp: bool,
    /// The version of NodeLocal DNS, if it is on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub local_dns: Option<Version>,
}

impl AddonSettings {
    /// Those that Quorate looks after, each with its chart's version.
    pub fn builtins(&self) -> impl Iterator<Item = (Builtin, &String)> {
        self.charts.iter().filter_map(|(name, version)| Some((Builtin::named(name)?, version)))
    }

    pub fn resolve(spec: &Spec, plugin: Plugin, kube_proxy: KubeProxy, running: Option<&Settings>) -> Self {
        let mut settings = running.map(|running| running.addons.clone()).unwrap_or_default();
        for &builtin in Builtin::ALL {
            let (addon, recorded) = (spec.addons.get(builtin.name()), settings.charts.get(builtin.name()));
            let is_used = match builtin.is_network() {
                // Another tool's pod network is never taken over.
                true => Builtin::of_plugin(plugin) == Some(builtin) && (running.is_none() || recorded.is_some()),
                false => addon.is_some_and(|addon| addon.is_enabled() && Builtin::of(builtin.name(), addon).is_some()),
            };
            if is_used {
                let written = addon.and_then(|addon| addon.version.as_deref()).map(|text| text.trim_start_matches('v'));
                let version = written.map(str::to_owned).or(recorded.cloned());
                let version = version.unwrap_or_else(|| builtin.chart().version);
                settings.charts.insert(builtin.name().to_owned(), version);
            } else if !builtin.is_network() && addon.is_some() {
                settings.charts.remove(builtin.name());
            }
        }
        settings.strict_arp =
            kube_proxy == KubeProxy::Ipvs && spec.network.strict_arp.unwrap_or(announces(spec, running));
        let local_dns = settings.local_dns.unwrap_or(releases::LOCAL_DNS);
        settings.local_dns = (spec.dns.local_cache == Some(true)).then_some(local_dns);
        settings
    }
}

/// Whether the file brings in something that announces addresses. In ipvs mode every node has every Service's address,
/// and would answer ARP for it too.
pub fn announces(spec: &Spec, running: Option<&Settings>) -> bool {
    let (metallb, virtual_ip) =
        (Builtin::METALLB.name(), spec.endpoint.as_ref().and_then(|own| own.virtual_ip.as_ref()));
    let has_metallb = running.is_some_and(|running| running.addons.charts.contains_key(metallb));
    let holds_services = running.and_then(Settings::kube_vip).is_some_and(|kube_vip| kube_vip.services);
    spec.addons.get(metallb).is_some_and(AddonSpec::is_enabled) && !has_metallb
        || virtual_ip.and_then(|own| own.kube_vip.as_ref()?.services) == Some(true) && !holds_services
        || virtual_ip.is_some() && running.is_none()
}
