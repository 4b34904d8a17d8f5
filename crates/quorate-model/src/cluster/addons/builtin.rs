//! The add-ons whose values Quorate works out. Each is one module that implements [`Addon`], and a line in
//! [`Builtin::ALL`].

use super::workloads;
use std::collections::BTreeMap;
use std::ops::Deref;

use ipnet::IpNet;
use serde_json::{Map, Value, json};

use super::{calico, cilium, flannel, metallb, metrics_server};
use crate::base::json::lay_over;
use crate::cluster::{Addresses, CONTROL_PLANE, Cluster, Settings};
use crate::spec::chart::Published;
use crate::spec::{AddonSpec, Plugin};

/// What is wrong, and its fix.
pub type Fault = (&'static str, &'static str);

#[derive(Default)]
pub struct About {
    /// Its key under `addons`, and its release's name.
    pub name: &'static str,
    pub chart: &'static str,
    pub repository: &'static str,
    /// The version that it starts with, and against which Quorate's values are checked.
    pub version: &'static str,
    /// The minor release from which its CRDs are a chart of their own, and that chart.
    pub definitions_from: Option<((u32, u32), &'static str)>,
    /// Upstream supports no upgrade that skips a minor release.
    pub goes_minor_by_minor: bool,
    /// Its installer has no privilege to write to a `/opt/cni/bin` that is not root's.
    pub needs_roots_cni_folder: bool,
    pub namespace: &'static str,
    /// Set for a pod network.
    pub plugin: Option<Plugin>,
    pub is_privileged: bool,
    /// An entry of its name that says where its chart is gets none of Quorate's values.
    pub gives_way: bool,
    /// Linux 5.10.
    pub needs_recent_kernel: bool,
    /// Where its values name each image, and upstream's name for that.
    pub images: &'static [(&'static str, &'static str)],
    /// The image that every node runs, if it has the chart's version.
    pub main_image: Option<&'static str>,
    /// The API paths of objects that it has however it was installed.
    pub signs: &'static [&'static str],
    /// Those of the workloads that its operator makes.
    pub made_later: &'static [&'static str],
    /// Set to `true` on each Node, together with the annotations.
    pub node_label: Option<&'static str>,
    /// What its pods put on a host, for a reset to remove.
    pub paths: &'static [&'static str],
    pub interfaces: &'static [&'static str],
    /// The TCP ports that its pods open on each host, beside those between nodes.
    pub host_ports: &'static [u16],
}

/// Each `addon` is what the user wrote for it.
pub trait Addon: Sync {
    fn about(&self) -> About;

    /// A changed value upgrades the release, so none may depend on which hosts answer.
    fn values(&self, cluster: &Cluster, addon: &AddonSpec) -> Value;

    fn ports(&self, _: &Settings, _: &AddonSpec) -> Vec<Port> {
        Vec::new()
    }

    /// The images that its chart does not name.
    fn operators_images(&self, _version: &str) -> Vec<String> {
        Vec::new()
    }

    fn node_annotations(&self, _: Addresses) -> BTreeMap<String, String> {
        BTreeMap::new()
    }

    /// What to call it, if it routes to each node as a neighbour, with no tunnel.
    fn needs_one_network(&self, _: &AddonSpec) -> Option<&'static str> {
        None
    }

    /// Why a pod network cannot take kube-proxy's place.
    fn needs_kube_proxy(&self, _: &AddonSpec) -> Option<Fault> {
        None
    }

    /// How the user's values contradict the settings. It goes on after "the values".
    fn conflict(&self, _: &Settings, _: &AddonSpec) -> Option<Fault> {
        None
    }
}

#[derive(Clone, Copy)]
pub struct Builtin(&'static dyn Addon);

impl Builtin {
    pub const METALLB: Self = Self(&metallb::MetalLb);
    pub const ALL: &[Self] = &[
        Self(&cilium::Cilium),
        Self(&calico::Calico),
        Self(&flannel::Flannel),
        Self::METALLB,
        Self(&metrics_server::MetricsServer),
        Self(&workloads::LocalPath),
        Self(&workloads::Traefik),
        Self(&workloads::CertManager),
        Self(&workloads::ArgoCd),
    ];

    pub fn name(self) -> &'static str {
        self.about().name
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|builtin| builtin.name() == name)
    }

    /// The one that an entry of `addons` stands for.
    pub fn of(name: &str, addon: &AddonSpec) -> Option<Self> {
        let has_source = addon.chart.is_some() || addon.repository.is_some() || addon.manifest.is_some();
        Self::named(name).filter(|own| !(own.about().gives_way && has_source))
    }

    pub fn of_plugin(plugin: Plugin) -> Option<Self> {
        Self::ALL.iter().copied().find(|builtin| builtin.about().plugin == Some(plugin))
    }

    pub fn is_network(self) -> bool {
        self.about().plugin.is_some()
    }

    pub fn chart(self) -> Published {
        let About { chart, repository, version, .. } = self.about();
        Published {
            reference: chart.to_owned(),
            repository: (!repository.is_empty()).then(|| repository.to_owned()),
            version: version.to_owned(),
        }
    }

    /// With its images in the cluster's repository.
    pub(super) fn all_values(self, cluster: &Cluster, addon: &AddonSpec) -> Map<String, Value> {
        let mut values = self.values(cluster, addon);
        for (path, image) in self.about().images.iter().filter(|_| cluster.settings.images.repository.is_some()) {
            set(&mut values, &format!("{path}.repository"), cluster.settings.image(image));
        }
        values.as_object().cloned().unwrap_or_default()
    }
}

impl Deref for Builtin {
    type Target = dyn Addon;

    fn deref(&self) -> &Self::Target {
        self.0
    }
}

impl PartialEq for Builtin {
    fn eq(&self, other: &Self) -> bool {
        self.name() == other.name()
    }
}

/// A port on which every node must reach every other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Port {
    pub number: u16,
    pub udp: bool,
    pub used_by: &'static str,
}

impl Port {
    pub(super) fn tcp(number: u16, used_by: &'static str) -> Self {
        Self { number, udp: false, used_by }
    }

    pub(super) fn udp(number: u16, used_by: &'static str) -> Self {
        Self { number, udp: true, used_by }
    }
}

/// The major and minor number of a chart's version.
pub fn line_of(version: &str) -> Option<(u32, u32)> {
    version.split(['-', '+']).next()?.parse::<crate::base::Version>().ok().map(|version| version.line())
}

impl AddonSpec {
    pub(super) fn is_on(&self, pointer: &str) -> bool {
        self.value(pointer).is_some_and(|value| value == true)
    }

    pub(super) fn text(&self, pointer: &str) -> Option<&str> {
        self.value(pointer)?.as_str()
    }

    pub(super) fn port(&self, pointer: &str, usual: u16) -> u16 {
        let written = self.value(pointer).and_then(Value::as_u64).and_then(|port| port.try_into().ok());
        written.filter(|port| *port > 0).unwrap_or(usual)
    }
}

pub(super) fn set(values: &mut Value, path: &str, value: impl Into<Value>) {
    lay_over(values, &path.rsplit('.').fold(value.into(), |value, key| json!({key: value})));
}

/// The pod ranges in IPv4 and in IPv6.
pub(super) fn ranges(settings: &Settings) -> [Option<IpNet>; 2] {
    [false, true].map(|is_ipv6| settings.pod_ranges().into_iter().find(|range| range.addr().is_ipv6() == is_ipv6))
}

/// The second of two replicas that must be apart would never be scheduled on a single node.
pub(super) fn replicas(cluster: &Cluster) -> usize {
    cluster.nodes().count().clamp(1, 2)
}

pub(super) fn on_control_planes() -> Value {
    json!([{"key": CONTROL_PLANE, "operator": "Exists", "effect": "NoSchedule"}])
}
