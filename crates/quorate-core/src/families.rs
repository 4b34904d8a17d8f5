//! IPv4 and IPv6: the cluster's ranges in each family that it has.

use std::net::{IpAddr, Ipv6Addr};

use ipnet::{IpNet, Ipv6Net};
use serde::{Deserialize, Serialize};

use crate::cluster::{Addresses, Cluster, Host, Settings};
use crate::facts::Facts;
use crate::names::Role;
use crate::observed::Survey;
use crate::spec::SecondarySpec;

/// The ranges of one address family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Family {
    pub pods: IpNet,
    pub node_prefix: u8,
    pub services: IpNet,
}

impl Settings {
    /// The primary family, then the secondary one of a dual-stack cluster.
    pub fn families(&self) -> Vec<Family> {
        let primary = Family { pods: self.pods, node_prefix: self.node_prefix, services: self.services };
        std::iter::once(primary).chain(self.secondary).collect()
    }

    /// One range for each family, the primary first.
    pub fn pod_ranges(&self) -> Vec<IpNet> {
        self.families().iter().map(|family| family.pods).collect()
    }

    pub fn has_family_of(&self, address: IpAddr) -> bool {
        self.pod_ranges().iter().any(|range| range.addr().is_ipv4() == address.is_ipv4())
    }

    /// One range for each family, the primary first.
    pub fn service_ranges(&self) -> Vec<IpNet> {
        self.families().iter().map(|family| family.services).collect()
    }
}

impl Addresses {
    /// The Node's address in each family, the primary first.
    pub fn node_ips(&self) -> Vec<IpAddr> {
        std::iter::once(self.node_ip()).chain(self.secondary).collect()
    }
}

impl Cluster {
    /// The nodes at their secondary addresses, for probing that network.
    pub fn in_secondary_family(&self) -> Option<Self> {
        self.settings.secondary?;
        let moved = |host: &Host| {
            let roles = host.roles.iter().copied().filter(|role| *role != Role::Etcd).collect();
            let addresses = Addresses::plain(host.addresses.secondary?);
            Some((host.name.clone(), Host { roles, addresses, ..host.clone() }))
        };
        let settings = Settings { endpoint: None, ..self.settings.clone() };
        Some(Self { hosts: self.nodes().filter_map(moved).collect(), settings, ..self.clone() })
    }
}

/// Ranges for a new cluster of which some host has only IPv6.
pub fn without_ipv4(survey: &Survey) -> Option<Family> {
    const PODS: Ipv6Net = Ipv6Net::new_assert(Ipv6Addr::new(0xfd00, 0x10, 0x244, 0, 0, 0, 0, 0), 56);
    const SERVICES: Ipv6Net = Ipv6Net::new_assert(Ipv6Addr::new(0xfd00, 0x10, 0x96, 0, 0, 0, 0, 0), 112);
    let lacks_ipv4 = |facts: &Facts| facts.addresses.iter().all(|own| own.network.addr().is_ipv6());
    (survey.running().is_none() && survey.facts.values().any(lacks_ipv4)).then(|| Family {
        pods: PODS.into(),
        node_prefix: default_node_prefix(PODS.into()),
        services: SERVICES.into(),
    })
}

pub fn family_name(address: IpAddr) -> &'static str {
    if address.is_ipv4() { "IPv4" } else { "IPv6" }
}

/// The controller manager's flags for each node's share of the pod ranges, where its defaults will not do.
pub(crate) fn mask_flags(settings: &Settings) -> Vec<(&'static str, String)> {
    let flag = |family: Family| {
        let (default, of_dual_stack) = if family.pods.addr().is_ipv4() {
            (24, "node-cidr-mask-size-ipv4")
        } else {
            (64, "node-cidr-mask-size-ipv6")
        };
        let name = if settings.secondary.is_some() { of_dual_stack } else { "node-cidr-mask-size" };
        (family.node_prefix != default).then(|| (name, family.node_prefix.to_string()))
    };
    settings.families().into_iter().filter_map(flag).collect()
}

/// A node's share of `pods` at creation: a /24, or a /64 where an IPv6 range has room for those.
pub fn default_node_prefix(pods: IpNet) -> u8 {
    match pods {
        IpNet::V4(_) => 24,
        IpNet::V6(_) if pods.prefix_len() < 64 => 64,
        IpNet::V6(_) => (pods.prefix_len() + 8).min(120),
    }
}

/// `None` too while a range is missing, which the offline check reports.
pub(crate) fn secondary(spec: Option<&SecondarySpec>) -> Option<Family> {
    let (pods, services, node_prefix) = (spec?.pods?, spec?.services?, spec?.node_prefix);
    Some(Family { pods, node_prefix: node_prefix.unwrap_or(default_node_prefix(pods)), services })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::needs::Needs;
    use crate::observed::Survey;
    use crate::resolve::{Resolved, resolve};
    use crate::spec::Origins;
    use crate::testing::{self, name};

    fn resolved(network: serde_json::Value, interfaces: &[(&str, &str)]) -> Resolved {
        let hosts = [json!({"name": "n1", "roles": ["control-plane", "etcd"]})];
        let spec = serde_json::from_value(json!({"network": network, "hosts": hosts})).unwrap();
        let mut facts = testing::facts(interfaces);
        facts.platform.advertised_interfaces = vec!["eth0.7".into()];
        resolve(&spec, &Origins::default(), &Survey { facts: [(name("n1"), facts)].into(), ..Survey::default() })
    }

    fn has_all(Resolved { cluster, findings, .. }: Resolved, parts: &[&str]) {
        assert_eq!(findings, []);
        let text: String =
            Needs::of(&cluster, None, &cluster.hosts[&name("n1")]).files().map(|file| &*file.text).collect();
        parts.iter().for_each(|part| assert!(text.contains(part), "no {part} in {text}"));
    }

    const INTERFACES: [(&str, &str); 4] =
        [("eth0", "198.18.1.11/24"), ("eth1", "fd00:2::11/64"), ("eth0", "fd00:1::99/128"), ("eth0", "fd00:1::11/64")];

    #[test]
    fn a_dual_stack_node_takes_the_address_beside_its_own() {
        let network = json!({"secondary": {"pods": "fd01::/112", "services": "fd02::/112"}});
        let parts = [
            "--node-ip=198.18.1.11,fd00:1::11",
            "--cluster-cidr=10.244.0.0/16,fd01::/112",
            "--service-cluster-ip-range=10.96.0.0/12,fd02::/112",
            "--node-cidr-mask-size-ipv6=120",
            "replaces this file.\nnet.ipv6.conf.eth0/7.accept_ra = 2\n",
        ];
        has_all(resolved(network.clone(), &INTERFACES), &parts);
        assert_eq!(resolved(network, &INTERFACES[..2]).findings[0].code, "address-not-local");
    }

    #[test]
    fn with_ipv6_alone_every_url_has_brackets() {
        let network = json!({"nodes": "fd00:2::/64", "pods": "fd01::/56", "services": "fd02::/112"});
        let parts = ["https://[fd00:2::11]:2380", "--advertise-address=fd00:2::11", "fd02::a", "[fd00:2::11]:6443"];
        let resolved = resolved(network, &INTERFACES);
        assert_eq!(resolved.cluster.settings.node_prefix, 64);
        has_all(resolved, &parts);
    }
}
