//! From what was written to the cluster's settings: a written field wins, an omitted one keeps what runs, and
//! defaults apply only at creation.

mod derived;

use super::hardening;
use crate::cluster::Versions;
use crate::spec::ContainerdSpec;
use std::collections::BTreeSet;
use std::fmt;
use std::net::Ipv4Addr;

use ipnet::{IpNet, Ipv4Net};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::base::{Secret, Version};
use crate::cluster::addons::AddonSettings;
use crate::cluster::{
    Audit, ENCRYPTION_FLAG, Endpoint, EtcdLayout, Family, Images, KubeVip, Maintenance, Oidc, Overrides, Proxy,
    Registry, Security, Theirs, Tuning, VirtualIp, addons, endpoint, families, releases, tuning,
};
use crate::spec::{HostPolicy, KubeProxy, Plugin, Spec, omitted, *};

/// The first release in which kube-proxy's nftables mode needs no feature gate.
pub const NFTABLES_SINCE: Version = Version::new(1, 31, 0);

/// A DNS name as certificates and resolvers compare it: in lower case, without the root's dot.
pub fn canonical_name(name: &str) -> String {
    let name = name.trim();
    name.strip_suffix('.').unwrap_or(name).to_ascii_lowercase()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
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

/// The cluster-wide settings. They hold no key or password: those are [`Secrets`](super::Secrets).
#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    /// The tool that made the cluster, unless Quorate did.
    pub adopted_from: Option<Maker>,
    pub versions: Versions,
    pub pods: IpNet,
    /// The prefix length of each node's share of `pods`.
    pub node_prefix: u8,
    pub services: IpNet,
    /// The other family of a dual-stack cluster.
    pub secondary: Option<Family>,
    pub images: Images,
    pub proxy: Option<Proxy>,
    pub host_policy: HostPolicy,
    pub plugin: Plugin,
    pub kube_proxy: KubeProxy,
    pub etcd_layout: EtcdLayout,
    pub addons: AddonSettings,
    pub dns_domain: String,
    pub endpoint: Option<Endpoint>,
    pub virtual_ip: Option<VirtualIp>,
    /// Further names and addresses in the API servers' certificates.
    pub extra_names: BTreeSet<String>,
    pub security: Security,
    /// Read it through [`Self::etcd_data_dir()`].
    pub etcd_data_dir: Option<String>,
    pub maintenance: Maintenance,
    /// New with each restore on blank hosts.
    pub restore_id: Option<String>,
    pub given: Given,
    pub theirs: Theirs,
    pub tuning: Tuning,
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
    pub fn has(&self, field: &str) -> bool {
        self.0.as_ref().is_some_and(|fields| fields.contains(field))
    }

    pub fn is_unknown(&self) -> bool {
        self.0.is_none()
    }
}

const PODS: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(10, 244, 0, 0), 16);

const SERVICES: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(10, 96, 0, 0), 12);

/// Beyond [`filled`], `running` gives only what no field can say.
pub fn resolve(written: &Spec, running: Option<&Settings>) -> Settings {
    let spec = &mut running.map_or_else(|| written.clone(), |running| filled(written, running));
    hardening::turn_on(spec, written, running);
    let spec = &*spec;
    let (network, usual) = (&spec.network, releases::default_versions(spec.kubernetes.version));
    let versions = Versions {
        kubernetes: spec.kubernetes.version.unwrap_or(usual.kubernetes),
        etcd: spec.etcd.version.unwrap_or(usual.etcd),
        dns: spec.dns.version.unwrap_or(usual.dns),
        containerd: spec.containerd.version.unwrap_or(usual.containerd),
        runc: spec.runc.version.unwrap_or(usual.runc),
        cni: spec.cni.version.unwrap_or(usual.cni),
    };
    let usual_mode = if versions.kubernetes >= NFTABLES_SINCE { KubeProxy::Nftables } else { KubeProxy::Iptables };
    let (plugin, kube_proxy) = (network.plugin.unwrap_or(Plugin::Direct), network.kube_proxy.unwrap_or(usual_mode));
    let pods = network.pods.unwrap_or(IpNet::V4(PODS));
    let tuning = tuning::resolve(written, spec, running.map(|running| &running.tuning));
    let theirs = running.map(|running| running.theirs.clone()).unwrap_or_default();
    let has_other_key = theirs.encrypts || tuning.api_server.args.contains_key(ENCRYPTION_FLAG);
    let extra_names = spec.endpoint.iter().flat_map(|endpoint| endpoint.extra_names.iter().flatten());
    Settings {
        adopted_from: running.and_then(|running| running.adopted_from),
        versions,
        pods,
        node_prefix: network.node_prefix.unwrap_or(families::default_node_prefix(pods)),
        services: network.services.unwrap_or(IpNet::V4(SERVICES)),
        secondary: families::secondary(network.secondary.as_ref()),
        images: Images::of(&spec.images, running.map(|running| &running.images)),
        proxy: Proxy::of(&spec.proxy),
        host_policy: spec.host_policy,
        plugin,
        kube_proxy,
        addons: AddonSettings::resolve(spec, plugin, kube_proxy, running),
        etcd_layout: running.map(|running| running.etcd_layout).unwrap_or_default(),
        dns_domain: canonical_name(spec.dns.domain.as_deref().unwrap_or("cluster.local")),
        endpoint: endpoint::endpoint(spec.endpoint.as_ref()),
        virtual_ip: endpoint::virtual_ip(spec.endpoint.as_ref()),
        extra_names: extra_names.map(|name| canonical_name(name)).collect(),
        security: Security::of(&spec.security, has_other_key),
        etcd_data_dir: tuning::etcd_data_dir(&spec.etcd),
        maintenance: Maintenance::of(spec),
        restore_id: running.and_then(|running| running.restore_id.clone()),
        given: running.map(|running| running.given.clone()).unwrap_or_default(),
        theirs,
        tuning,
    }
}

/// The file, with each field that it omits as it runs.
fn filled(written: &Spec, running: &Settings) -> Spec {
    let (mut own, mut kept) = (written.only_settings(), running.as_spec());
    // `files` and `filesFrom` are one list.
    for ((_, _, sources), (_, files, _)) in own.component_files().into_iter().zip(kept.component_files()) {
        files.take_if(|_| sources.is_some());
    }
    kept.network.strict_arp.take_if(|is_on| !*is_on && addons::announces(written, Some(running)));
    let mut whole = Spec { addons: written.addons.clone(), ..omitted::filled(&own, &kept) };
    // A copy has lost the password.
    whole.proxy.url = written.proxy.url.clone().or(whole.proxy.url);
    whole
}

impl Settings {
    pub fn unhardened() -> Self {
        let mut spec = Spec::default();
        spec.security.hardened = Some(false);
        resolve(&spec, None)
    }

    /// With nothing turned on that only Quorate would do: how another tool's cluster starts out, and a record of format 1.
    pub fn bare() -> Self {
        let mut settings = Self::unhardened();
        (settings.security.encrypt_secrets, settings.maintenance.auto_renew) = (false, false);
        settings
    }

    /// Files have their paths and no text, and passwords and registries' CAs are left out.
    pub fn as_spec(&self) -> Spec {
        let (Versions { kubernetes, dns, containerd, runc, cni, .. }, tuning, maintenance) =
            (self.versions, &self.tuning, self.maintenance);
        let pinned = |version| Pinned { version: Some(version) };
        let registries = self.images.registries.iter().map(|(name, own)| (name.clone(), registry(own)));
        let mut spec = Spec {
            kubernetes: pinned(kubernetes),
            etcd: self.etcd_section(),
            dns: Dns {
                version: Some(dns),
                domain: Some(self.dns_domain.clone()),
                upstreams: tuning.dns_upstreams.clone(),
                search_domains: Some(tuning.search_domains.clone()),
                local_cache: Some(self.addons.local_dns.is_some()),
            },
            containerd: ContainerdSpec { version: Some(containerd), ..ContainerdSpec::default() },
            runc: pinned(runc),
            cni: pinned(cni),
            images: ImagesSpec { repository: self.images.repository.clone(), registries: Some(registries.collect()) },
            proxy: ProxySpec {
                url: self.proxy.as_ref().map(|proxy| Secret::new(&proxy.url)),
                no_proxy: self.proxy.as_ref().map(|proxy| proxy.no_proxy.clone()),
                ..ProxySpec::default()
            },
            host_policy: self.host_policy,
            endpoint: Some(self.endpoint_section()),
            network: self.network_section(),
            api_server: component(&tuning.api_server),
            controller_manager: component(&tuning.controller_manager),
            scheduler: component(&tuning.scheduler),
            kubelet: Kubelet { config: Some(tuning.kubelet.clone()), args: None },
            kube_proxy: KubeProxySpec { config: Some(tuning.kube_proxy.clone()) },
            security: SecuritySpec {
                hardened: Some(tuning.hardened),
                pod_security: Some(tuning.pod_security),
                encrypt_secrets: Some(self.security.encrypt_secrets),
                kubelet_certificates: Some(self.security.kubelet_certificates),
                audit: tuning.audit.as_ref().map(audit),
                oidc: tuning.oidc.clone().map(oidc),
                ..SecuritySpec::default()
            },
            certificates: CertificatesSpec {
                lifetime: Some(maintenance.certificate_lifetime),
                auto_renew: Some(maintenance.auto_renew),
            },
            upgrade: UpgradeSpec {
                max_unavailable: Some(maintenance.max_unavailable),
                drain_timeout: Some(maintenance.drain_timeout),
            },
            helm: Some(maintenance.helm),
            metrics: MetricsSpec { port: Some(maintenance.metrics_port) },
            ..Spec::default()
        };
        tuning.extras.write_in(&mut spec);
        spec
    }

    fn etcd_section(&self) -> Etcd {
        let Component { args, env, files, files_from, .. } = component(&self.tuning.etcd);
        Etcd {
            version: Some(self.versions.etcd),
            data_dir: Some(self.etcd_data_dir().to_owned()),
            args,
            env,
            files,
            files_from,
            ..serde_json::from_value(self.tuning.etcd_fields()).unwrap_or_default()
        }
    }

    fn network_section(&self) -> Network {
        let secondary = self.secondary.map(|family| SecondarySpec {
            nodes: None,
            pods: Some(family.pods),
            node_prefix: Some(family.node_prefix),
            services: Some(family.services),
        });
        Network {
            nodes: None,
            pods: Some(self.pods),
            node_prefix: Some(self.node_prefix),
            services: Some(self.services),
            secondary,
            plugin: Some(self.plugin),
            kube_proxy: Some(self.kube_proxy),
            strict_arp: Some(self.addons.strict_arp),
        }
    }

    fn endpoint_section(&self) -> EndpointSpec {
        let (endpoint, own) = (self.endpoint.as_ref(), self.virtual_ip.as_ref());
        let named = endpoint.filter(|endpoint| own.is_none_or(|own| !endpoint.is(own.address)));
        EndpointSpec {
            host: named.map(|endpoint| endpoint.host.clone()),
            port: endpoint.map(|endpoint| endpoint.port),
            extra_names: Some(self.extra_names.iter().cloned().collect()),
            virtual_ip: own.map(virtual_ip),
        }
    }
}

fn virtual_ip(own: &VirtualIp) -> VirtualIpSpec {
    let kube_vip = own.kube_vip.clone().map(|KubeVip { version, services, bgp, env }| KubeVipSpec {
        version: Some(version),
        services: Some(services),
        bgp: bgp.map(|bgp| BgpSpec { system: Some(bgp.system), peers: Some(bgp.peers) }),
        env: Some(env),
    });
    let provider = if kube_vip.is_some() { VirtualIpProvider::KubeVip } else { VirtualIpProvider::Builtin };
    VirtualIpSpec { address: Some(own.address), provider: Some(provider), kube_vip }
}

fn component(own: &Overrides) -> Component {
    let files = own.files.iter().map(|path| (path.clone(), String::new())).collect();
    Component {
        args: Some(own.args.clone()),
        env: Some(own.env.clone()),
        files: Some(files),
        files_from: None,
        volumes: Some(own.volumes.clone()),
    }
}

fn registry(own: &Registry) -> RegistrySpec {
    RegistrySpec {
        mirrors: Some(own.mirrors.clone()),
        plain_http: Some(own.plain_http),
        skip_verify: Some(own.skip_verify),
        username: own.username.clone(),
        ..RegistrySpec::default()
    }
}

fn audit(own: &Audit) -> AuditSpec {
    AuditSpec {
        policy: own.their_policy.is_none().then(|| own.policy.clone()),
        max_age: own.max_age,
        max_backups: own.max_backups,
        max_size: own.max_size,
        ..AuditSpec::default()
    }
}

fn oidc(own: Oidc) -> OidcSpec {
    OidcSpec {
        issuer_url: Some(own.issuer_url),
        client_id: Some(own.client_id),
        ca: own.their_ca.is_none().then_some(own.ca),
        username_claim: Some(own.username_claim),
        username_prefix: Some(own.username_prefix),
        groups_claim: Some(own.groups_claim),
        groups_prefix: Some(own.groups_prefix),
        ..OidcSpec::default()
    }
}
