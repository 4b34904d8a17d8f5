//! What follows from the settings.

use crate::cluster::hardening::{ADMISSION_CONFIG, ADMISSION_CONFIG_FLAG};
use crate::spec::PodSecurity;
use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;

use super::Settings;
use crate::base::{CLUSTER_CA, ENCRYPTION_KEY, ETCD_DATA_DIR, PKI_DIR, StaticPod, split};
use crate::cluster::addons::Builtin;
use crate::cluster::{
    Audit, ENCRYPTION_FLAG, Family, Host, KUBELET_CA_FLAG, KubeVip, Oidc, Overrides, ProxyVariables, Secrets,
};

impl Settings {
    pub fn etcd_data_dir(&self) -> &str {
        self.etcd_data_dir.as_deref().unwrap_or(ETCD_DATA_DIR)
    }

    /// Whether the API servers have an encryption configuration that is not Quorate's.
    pub fn has_other_key(&self) -> bool {
        self.theirs.encrypts || self.tuning.api_server.args.contains_key(ENCRYPTION_FLAG)
    }

    /// The API server's flags that the `security` section stands for.
    pub fn security_flags(&self) -> BTreeMap<&'static str, String> {
        let mut flags = BTreeMap::new();
        flags.extend(self.security.encrypt_secrets.then(|| (ENCRYPTION_FLAG, format!("{PKI_DIR}/{ENCRYPTION_KEY}"))));
        flags.extend(self.security.kubelet_certificates.then(|| (KUBELET_CA_FLAG, CLUSTER_CA.to_owned())));
        flags.extend(
            (self.tuning.pod_security != PodSecurity::None)
                .then(|| (ADMISSION_CONFIG_FLAG, ADMISSION_CONFIG.to_owned())),
        );
        flags.extend(self.tuning.audit.iter().flat_map(Audit::flags));
        flags.extend(self.tuning.oidc.iter().flat_map(Oidc::flags));
        flags
    }

    /// The pod network, if it is a chart that Quorate looks after.
    pub fn network_chart(&self) -> Option<Builtin> {
        Builtin::of_plugin(self.plugin).filter(|builtin| self.addons.charts.contains_key(builtin.name()))
    }

    pub fn overrides(&self, pod: StaticPod) -> &Overrides {
        self.tuning.of(pod)
    }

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

    /// The variables for a program on `host` that fetches from outside.
    ///
    /// They name no other host, so a new one restarts nothing here. None is needed: containerd and the CNI plugins
    /// that it starts reach the API on loopback, at a Service's address or at the endpoint.
    pub fn proxy_variables(&self, host: &Host, secrets: &Secrets) -> Option<ProxyVariables> {
        let proxy = self.proxy.as_ref()?;
        let mut direct = vec!["localhost".to_owned(), ".svc".to_owned(), format!(".{}", self.dns_domain)];
        direct.extend(host.addresses.certified().iter().chain(&host.addresses.secondary).map(ToString::to_string));
        direct.extend(self.pod_ranges().iter().chain(&self.service_ranges()).map(ToString::to_string));
        direct.extend(self.endpoint.iter().map(|endpoint| endpoint.host.clone()));
        direct.extend(proxy.no_proxy.iter().cloned());
        let url = Some(proxy.full_url(secrets.proxy.as_ref()));
        Some(ProxyVariables { http: url.clone(), https: url, no_proxy: direct.join(",") })
    }

    pub fn kube_vip(&self) -> Option<&KubeVip> {
        self.virtual_ip.as_ref()?.kube_vip.as_ref()
    }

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
