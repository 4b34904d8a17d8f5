//! From what was written to the cluster's settings: a written field wins, an omitted one keeps what runs, and
//! defaults apply only at creation.

mod as_spec;
mod from_spec;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

pub use self::from_spec::resolve;
use crate::base::{CLUSTER_CA, ENCRYPTION_KEY, ETCD_DATA_DIR, PKI_DIR, StaticPod, Version, split};
use crate::cluster::addons::{AddonSettings, Builtin};
use crate::cluster::{
    Audit, ENCRYPTION_FLAG, Endpoint, EtcdLayout, Family, Host, Images, KUBELET_CA_FLAG, KubeVip, Oidc, Overrides,
    Proxy, ProxyVariables, Security, Supplied, Tuning, Upkeep, VirtualIp,
};
use crate::spec::{HostPolicy, KubeProxy, Plugin};

/// The first release in which kube-proxy's nftables mode needs no feature gate.
pub const NFTABLES_SINCE: Version = Version::new(1, 31, 0);

/// A DNS name as certificates and resolvers compare it: in lower case, without the root's dot.
pub fn canonical_name(name: &str) -> String {
    let name = name.trim();
    name.strip_suffix('.').unwrap_or(name).to_ascii_lowercase()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Maker {
    Quorate,
    Kubeadm,
    Kubespray,
}

impl fmt::Display for Maker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Quorate => "Quorate",
            Self::Kubeadm => "kubeadm",
            Self::Kubespray => "kubespray",
        })
    }
}

/// The cluster-wide settings. Host records keep them, so that an omitted field means "keep what runs".
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Settings {
    /// The tool that made the cluster, unless Quorate did.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub adopted_from: Option<Maker>,
    pub versions: Versions,
    pub pods: IpNet,
    /// The prefix length of each node's share of `pods`.
    pub node_prefix: u8,
    pub services: IpNet,
    /// The other family of a dual-stack cluster.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secondary: Option<Family>,
    #[serde(default, skip_serializing_if = "Images::is_default")]
    pub images: Images,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub proxy: Option<Proxy>,
    #[serde(default, skip_serializing_if = "HostPolicy::is_default")]
    pub host_policy: HostPolicy,
    pub plugin: Plugin,
    pub kube_proxy: KubeProxy,
    #[serde(default, skip_serializing_if = "EtcdLayout::is_default")]
    pub etcd_layout: EtcdLayout,
    #[serde(default, skip_serializing_if = "AddonSettings::is_default")]
    pub addons: AddonSettings,
    pub dns_domain: String,
    pub endpoint: Option<Endpoint>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub virtual_ip: Option<VirtualIp>,
    /// Further names and addresses in the API servers' certificates.
    pub extra_names: BTreeSet<String>,
    #[serde(default, skip_serializing_if = "Security::is_default")]
    pub security: Security,
    /// Read it through [`Self::etcd_data_dir()`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub etcd_data_dir: Option<String>,
    #[serde(default, skip_serializing_if = "Upkeep::is_default")]
    pub upkeep: Upkeep,
    /// New with each restore on blank hosts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restore_id: Option<String>,
    #[serde(default, skip_serializing_if = "Given::is_unknown")]
    pub given: Given,
    #[serde(skip)]
    pub supplied: Supplied,
    pub tuning: Tuning,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Versions {
    pub kubernetes: Version,
    pub etcd: Version,
    pub dns: Version,
    pub containerd: Version,
    pub runc: Version,
    pub cni: Version,
}

/// The fields that the file has given. `None` in a record that does not say. It makes no two settings differ.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Given(pub Option<BTreeSet<String>>);

impl PartialEq for Given {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Given {
    pub fn is_unknown(&self) -> bool {
        self.0.is_none()
    }
}

impl Settings {
    pub fn etcd_data_dir(&self) -> &str {
        self.etcd_data_dir.as_deref().unwrap_or(ETCD_DATA_DIR)
    }
}

impl Settings {
    /// Whether the API servers have an encryption configuration that is not Quorate's.
    pub fn has_other_key(&self) -> bool {
        self.supplied.theirs.encrypts || self.tuning.api_server.args.contains_key(ENCRYPTION_FLAG)
    }

    /// The API server's flags that the `security` section stands for.
    pub fn security_flags(&self) -> BTreeMap<&'static str, String> {
        let mut flags = BTreeMap::new();
        flags.extend(self.security.encrypt_secrets.then(|| (ENCRYPTION_FLAG, format!("{PKI_DIR}/{ENCRYPTION_KEY}"))));
        flags.extend(self.security.kubelet_certificates.then(|| (KUBELET_CA_FLAG, CLUSTER_CA.to_owned())));
        flags.extend(self.tuning.audit.iter().flat_map(Audit::flags));
        flags.extend(self.tuning.oidc.iter().flat_map(Oidc::flags));
        flags
    }
}

impl Settings {
    /// The pod network, if it is a chart that Quorate looks after.
    pub fn network_chart(&self) -> Option<Builtin> {
        Builtin::of_plugin(self.plugin).filter(|builtin| self.addons.charts.contains_key(builtin.name()))
    }
}

impl Settings {
    pub fn overrides(&self, pod: StaticPod) -> &Overrides {
        self.tuning.of(pod)
    }
}

impl Settings {
    /// An upstream image, with or without its tag, as this cluster names it: `images.repository` takes the place of
    /// the registry, and the path stays.
    pub fn image(&self, reference: &str) -> String {
        match &self.images.repository {
            Some(repository) if !reference.starts_with(&format!("{repository}/")) => {
                format!("{repository}/{}", split(reference).1)
            }
            _ => reference.to_owned(),
        }
    }
}

impl Settings {
    /// The variables for a program on `host` that fetches from outside.
    ///
    /// They name no other host, so a new one restarts nothing here. None is needed: containerd and the CNI plugins
    /// that it starts reach the API on loopback, at a Service's address or at the endpoint.
    pub fn proxy_variables(&self, host: &Host) -> Option<ProxyVariables> {
        let proxy = self.proxy.as_ref()?;
        let mut direct = vec!["localhost".to_owned(), ".svc".to_owned(), format!(".{}", self.dns_domain)];
        direct.extend(host.addresses.certified().iter().chain(&host.addresses.secondary).map(ToString::to_string));
        direct.extend(self.pod_ranges().iter().chain(&self.service_ranges()).map(ToString::to_string));
        direct.extend(self.endpoint.iter().map(|endpoint| endpoint.host.clone()));
        direct.extend(proxy.no_proxy.iter().cloned());
        let url = Some(proxy.full_url());
        Some(ProxyVariables { http: url.clone(), https: url, no_proxy: direct.join(",") })
    }
}

impl Settings {
    pub fn kube_vip(&self) -> Option<&KubeVip> {
        self.virtual_ip.as_ref()?.kube_vip.as_ref()
    }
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
