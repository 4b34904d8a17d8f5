//! The settings as the fields of a cluster file, from which [`super::resolve`] makes the same settings again.

use crate::base::Secret;
use crate::cluster::tuning::size;
use crate::cluster::{Audit, ETCD_LIMITS, KubeVip, Oidc, Overrides, Registry, Settings, Versions, VirtualIp};
use crate::spec::*;

impl Settings {
    /// Files have their paths and no text, and passwords and registries' CAs are left out.
    pub fn as_spec(&self) -> Spec {
        let (Versions { kubernetes, dns, containerd, runc, cni, .. }, tuning, upkeep) =
            (self.versions, &self.tuning, self.upkeep);
        let pinned = |version| Pinned { version: Some(version) };
        let registries = self.images.registries.iter().map(|(name, own)| (name.clone(), registry(own)));
        Spec {
            kubernetes: pinned(kubernetes),
            etcd: self.etcd_section(),
            dns: Dns {
                version: Some(dns),
                domain: Some(self.dns_domain.clone()),
                upstreams: tuning.dns_upstreams.clone(),
                local_cache: Some(self.addons.local_dns.is_some()),
            },
            containerd: pinned(containerd),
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
            kubelet: Kubelet { config: Some(tuning.kubelet.clone()) },
            kube_proxy: KubeProxySpec { config: Some(tuning.kube_proxy.clone()) },
            security: SecuritySpec {
                encrypt_secrets: Some(self.security.encrypt_secrets),
                kubelet_certificates: Some(self.security.kubelet_certificates),
                audit: tuning.audit.as_ref().map(audit),
                oidc: tuning.oidc.clone().map(oidc),
                ..SecuritySpec::default()
            },
            certificates: CertificatesSpec {
                lifetime: Some(upkeep.certificate_lifetime),
                auto_renew: Some(upkeep.auto_renew),
            },
            upgrade: UpgradeSpec {
                max_unavailable: Some(upkeep.max_unavailable),
                drain_timeout: Some(upkeep.drain_timeout),
            },
            metrics: MetricsSpec { port: Some(upkeep.metrics_port) },
            ..Spec::default()
        }
    }

    fn etcd_section(&self) -> Etcd {
        let [quota, heartbeat, election] =
            ETCD_LIMITS.map(|(_, flag)| self.tuning.etcd_limits.get(flag)?.parse::<u64>().ok());
        let Component { args, env, files, files_from } = component(&self.tuning.etcd);
        Etcd {
            version: Some(self.versions.etcd),
            data_dir: Some(self.etcd_data_dir().to_owned()),
            quota: quota.map(size),
            heartbeat_interval: heartbeat.and_then(|time| time.try_into().ok()),
            election_timeout: election.and_then(|time| time.try_into().ok()),
            args,
            env,
            files,
            files_from,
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
    Component { args: Some(own.args.clone()), env: Some(own.env.clone()), files: Some(files), files_from: None }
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
