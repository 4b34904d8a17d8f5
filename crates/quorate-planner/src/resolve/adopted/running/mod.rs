//! The settings with which an adopted cluster runs, and what becomes of each.

mod features;
mod report;
mod tuning;

use quorate_model::cluster::Package;
use quorate_model::observed::KUBEADM_CONFIG;
use std::collections::{BTreeMap, BTreeSet};

use ipnet::IpNet;
use quorate_model::base::json::items;
use quorate_model::base::{
    API_PORT, ETCD_DATA_DIR, NodeName, Role, StaticPod, Version, is_loopback, split_image, version_in,
};
use quorate_model::cluster::settings::canonical_name;
use quorate_model::cluster::{Endpoint, EtcdLayout, Family, Maker, Settings, Versions, releases, settings};
use quorate_model::observed::installation::{host_of, port_of};
use quorate_model::observed::{AdoptedHost, DNS_DEPLOYMENT, Facts, Manifest, Observation, Setting};
use quorate_model::spec::{KubeProxy, Plugin, Spec};
use serde_json::Value;

pub(super) use self::tuning::is_unset;
use crate::render;
use crate::render::adopted::objects::{KUBE_PROXY, KUBE_PROXY_CONFIG};
use crate::render::adopted::{objects, pulling};

pub struct Read {
    /// The name that the other tool gave the cluster.
    pub name: String,
    pub running: Settings,
    pub bare: Settings,
    pub report: Vec<Setting>,
}

/// What the settings are read from.
struct Evidence<'a> {
    observed: &'a Observation,
    hosts: &'a BTreeMap<NodeName, AdoptedHost>,
    objects: Option<&'a BTreeMap<String, Value>>,
    /// kubeadm's `ClusterConfiguration`.
    config: Value,
}

/// `None` when neither a control plane nor a record tells.
pub fn read(
    observed: &Observation,
    hosts: &BTreeMap<NodeName, AdoptedHost>,
    objects: Option<&BTreeMap<String, Value>>,
    maker: Maker,
    recorded: Option<&Settings>,
) -> Option<Read> {
    let config = objects::document(objects, KUBEADM_CONFIG, "ClusterConfiguration");
    let evidence = Evidence { observed, hosts, objects, config };
    let mut report = Vec::new();
    let mut bare = evidence.settings(maker).or_else(|| recorded.cloned())?;
    bare.tuning = tuning::carried(&evidence, &bare, &mut report);
    report.extend(pulling::carry(hosts, &mut bare));
    report.extend(report::of(&evidence, &bare));
    report.sort_by(|one, other| (one.verdict, &one.name).cmp(&(other.verdict, &other.name)));
    report.dedup();
    let mut running = recorded.map_or_else(|| bare.clone(), |recorded| evidence.over(recorded, &bare));
    running.theirs = features::theirs(&evidence, &running);
    let name = evidence.config["clusterName"].as_str().unwrap_or("kubernetes").to_owned();
    Some(Read { name, running, bare, report })
}

impl<'a> Evidence<'a> {
    fn with_role(&self, role: Role) -> impl Iterator<Item = (&'a NodeName, &'a AdoptedHost)> {
        self.hosts.iter().filter(move |(_, found)| found.has(role))
    }

    fn nodes(&self) -> impl Iterator<Item = (&'a NodeName, &'a AdoptedHost)> {
        self.hosts.iter().filter(|(_, found)| found.is_node())
    }

    fn manifests(&self, pod: StaticPod) -> impl Iterator<Item = &'a Manifest> {
        self.with_role(Role::ControlPlane).filter_map(move |(_, found)| found.installation.control_plane.get(&pod))
    }

    fn flag(&self, pod: StaticPod, flag: &str) -> Option<&'a str> {
        self.manifests(pod).find_map(|manifest| manifest.flags.get(flag)).map(String::as_str)
    }

    fn object(&self, path: &str) -> Option<&'a Value> {
        self.objects?.get(path)
    }

    fn settings(&self, maker: Maker) -> Option<Settings> {
        let (primary, secondary) = self.families();
        let domain = self
            .with_role(Role::ControlPlane)
            .find_map(|(_, found)| found.installation.kubelet.as_ref()?.setting("cluster-domain", "/clusterDomain"));
        let domain = domain.or(self.config["networking"]["dnsDomain"].as_str()).unwrap_or("cluster.local");
        let mut settings = Settings {
            adopted_from: Some(maker),
            versions: self.versions()?,
            pods: primary.pods,
            node_prefix: primary.node_prefix,
            services: primary.services,
            secondary,
            plugin: Plugin::None,
            kube_proxy: self.kube_proxy(),
            dns_domain: canonical_name(domain),
            endpoint: self.endpoint(),
            ..Settings::bare()
        };
        settings.extra_names = self.extra_names(&settings);
        let member = self.with_role(Role::Etcd).find_map(|(_, found)| found.installation.etcd.as_ref());
        settings.etcd_data_dir = member.map(|member| member.data_dir.clone()).filter(|folder| folder != ETCD_DATA_DIR);
        settings.etcd_layout = member.map_or(EtcdLayout::Other, |member| member.layout);
        let image = self.manifests(StaticPod::ApiServer).next().map(|manifest| split_image(&manifest.image).0);
        let repository = image.and_then(|name| name.strip_suffix("/kube-apiserver"));
        settings.images.repository = repository.filter(|name| *name != "registry.k8s.io").map(str::to_owned);
        Some(settings)
    }

    /// What runs wins over the record, since kubeadm may have changed it. Only the record knows of Quorate's features.
    fn over(&self, recorded: &Settings, bare: &Settings) -> Settings {
        let mut running = recorded.clone();
        running.versions.kubernetes = bare.versions.kubernetes;
        if self.etcd_version().is_some() {
            running.versions.etcd = bare.versions.etcd;
        }
        if self.config.is_object() {
            (running.versions.dns, running.kube_proxy) = (bare.versions.dns, bare.kube_proxy);
            running.endpoint.clone_from(&bare.endpoint);
            running
                .extra_names
                .retain(|name| items(&self.config["apiServer"]["certSANs"]).iter().any(|other| other == name));
        }
        running.tuning = tuning::surviving(self, &recorded.tuning);
        features::follow(self, &mut running.tuning);
        running
    }

    fn etcd_version(&self) -> Option<Version> {
        let of_host = |(name, found): (&NodeName, &AdoptedHost)| {
            let answered = self.observed.etcd.hosts.get(name).and_then(|local| local.status.as_ref()?.version);
            answered.or(found.installation.etcd.as_ref()?.version)
        };
        self.with_role(Role::Etcd).filter_map(of_host).min()
    }

    fn versions(&self) -> Option<Versions> {
        self.manifests(StaticPod::ApiServer).next()?;
        let kubernetes = self.manifests(StaticPod::ApiServer).filter_map(|manifest| manifest.version).min();
        let kubernetes = kubernetes.or_else(|| version_in(self.config["kubernetesVersion"].as_str()?))?;
        let mut versions = releases::default_versions(Some(kubernetes));
        let runtimes = self.with_role(Role::ControlPlane).filter_map(|(_, found)| found.installation.runtime.as_ref());
        let containerd = runtimes.filter(|runtime| runtime.name == "containerd").filter_map(|runtime| runtime.version);
        let is_supported = |containerd: &Version| *containerd >= releases::oldest(Package::Containerd, kubernetes);
        versions.containerd = containerd.filter(is_supported).max().unwrap_or(versions.containerd);
        versions.etcd = self.etcd_version().unwrap_or(versions.etcd);
        versions.dns = self.dns_version().unwrap_or(versions.dns);
        Some(versions)
    }

    fn dns_version(&self) -> Option<Version> {
        version_in(split_image(objects::image(self.object(DNS_DEPLOYMENT)?)?).1)
    }

    /// Empty where only the CNI knows them.
    fn pod_ranges(&self) -> Vec<IpNet> {
        ranges(
            self.flag(StaticPod::ControllerManager, "cluster-cidr").or(self.config["networking"]["podSubnet"].as_str()),
        )
    }

    fn families(&self) -> (Family, Option<Family>) {
        let usual = settings::resolve(&Spec::default(), None);
        let (pods, services) = (self.pod_ranges(), ranges(self.flag(StaticPod::ApiServer, "service-cluster-ip-range")));
        let family = |services: IpNet| {
            let is_ipv4 = services.addr().is_ipv4();
            let pods = pods.iter().copied().find(|pods| pods.addr().is_ipv4() == is_ipv4)?;
            let own = if is_ipv4 { "node-cidr-mask-size-ipv4" } else { "node-cidr-mask-size-ipv6" };
            let size =
                [own, "node-cidr-mask-size"].into_iter().find_map(|flag| self.flag(StaticPod::ControllerManager, flag));
            let node_prefix = size.and_then(|size| size.parse().ok()).unwrap_or(if is_ipv4 { 24 } else { 64 });
            Some(Family { pods, node_prefix, services })
        };
        let first = services.first().copied().unwrap_or(usual.services);
        let primary =
            family(first).unwrap_or(Family { pods: usual.pods, node_prefix: usual.node_prefix, services: first });
        (primary, services.get(1).copied().and_then(family))
    }

    fn kube_proxy(&self) -> KubeProxy {
        if self.objects.is_some() && self.object(KUBE_PROXY).is_none() {
            return KubeProxy::None;
        }
        let mode = objects::document(self.objects, KUBE_PROXY_CONFIG, "config.conf").get("mode").cloned();
        mode.and_then(|mode| serde_json::from_value(mode).ok()).unwrap_or(KubeProxy::Iptables)
    }

    /// With the API down, the server of a kubelet tells, unless it is a control plane's own.
    fn endpoint(&self) -> Option<Endpoint> {
        let mut servers = self.with_role(Role::ControlPlane).filter_map(|(_, found)| found.kubelet_server());
        let authority = match self.config.is_object() {
            true => self.config["controlPlaneEndpoint"].as_str().filter(|text| !text.is_empty())?,
            false => servers.find(|server| !is_loopback(host_of(server)) && !self.is_a_host(host_of(server)))?,
        };
        Some(Endpoint { host: canonical_name(host_of(authority)), port: port_of(authority).unwrap_or(API_PORT) })
    }

    fn is_a_host(&self, text: &str) -> bool {
        let is_it = |(name, facts): (&NodeName, &Facts)| {
            let addresses = self.hosts.get(name).and_then(|found| found.addresses);
            name.as_str() == text
                || facts.hostname == text
                || addresses.is_some_and(|own| text.parse().is_ok_and(|ip| own.certified().contains(&ip)))
        };
        let is_workers_name = self.observed.workers.keys().any(|name| name.as_str() == text);
        is_workers_name
            || self.observed.facts.iter().filter(|(name, _)| !self.observed.workers.contains_key(*name)).any(is_it)
    }

    /// Without those that every certificate gets anyway.
    fn extra_names(&self, settings: &Settings) -> BTreeSet<String> {
        let service = format!("kubernetes.default.svc.{}", settings.dns_domain);
        let is_usual = |name: &String| {
            name == "kubernetes"
                || (name.starts_with("kubernetes.default") && service.starts_with(name))
                || is_loopback(name)
                || self.is_a_host(name)
                || *name == render::api_service_address(settings).to_string()
                || settings.endpoint.as_ref().is_some_and(|endpoint| endpoint.host == *name)
        };
        let names = items(&self.config["apiServer"]["certSANs"]).iter().filter_map(Value::as_str).map(canonical_name);
        names.filter(|name| !is_usual(name)).collect()
    }
}

fn ranges(list: Option<&str>) -> Vec<IpNet> {
    let ranges = list.into_iter().flat_map(|list| list.split(','));
    ranges.filter_map(|range| range.trim().parse::<IpNet>().ok()).map(|range| range.trunc()).collect()
}
