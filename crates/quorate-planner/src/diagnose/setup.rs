//! The part of a host's facts that a diagnosis needs. It holds no variable and no flag that could be a secret.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use quorate_model::base::{API_PORT, StaticPod, Version};
use quorate_model::cluster::{Maker, Platform, QUOTA_FLAG, etcd_quota};
use quorate_model::observed::{
    EtcdMember, Facts, Installation, InterfaceAddress, Manifest, NamedFile, STOPPED_ETCD_MANIFEST,
};
use serde::{Deserialize, Serialize};

const FILE_FLAG_ENDS: [&str; 5] = ["file", "config", "-certificate", "-authority", "-client-key"];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Setup {
    pub maker: Option<Maker>,
    /// Quorate looks after the host, whoever made it.
    pub has_record: bool,
    pub system: String,
    pub platform: Option<Platform>,
    pub addresses: Vec<InterfaceAddress>,
    /// How far its clock is ahead of the operator's.
    pub clock_ms: i64,
    pub free_disk_bytes: u64,
    pub etcd_free_bytes: Option<u64>,
    pub daemon_fault: Option<String>,
    pub listening: BTreeMap<u16, Option<String>>,
    /// The endpoint in its record, as `HOST:PORT`.
    pub endpoint: Option<String>,
    /// The virtual IP in its record, or in a kube-vip's manifest.
    pub virtual_ip: Option<IpAddr>,
    pub announces_by_bgp: bool,
    /// The virtual IPs that it has now. They are not among `addresses`.
    pub held: BTreeSet<IpAddr>,
    /// The containers of static pods such as kube-vip and nginx-proxy.
    pub other_pods: BTreeSet<String>,
    pub runtime: Option<String>,
    pub pause_image: Option<String>,
    pub kubelet: Option<KubeletSetup>,
    pub api_server: Option<ApiServerSetup>,
    pub control_plane: BTreeMap<StaticPod, Option<Version>>,
    pub member: Option<MemberSetup>,
    /// By the component whose settings name them.
    pub files: BTreeMap<String, Vec<NamedFile>>,
    /// Why a manifest or another file cannot be understood, by its path.
    pub unreadable: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct KubeletSetup {
    pub version: Option<Version>,
    pub node_ips: Vec<IpAddr>,
    /// The URL at which it calls the API.
    pub server: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ApiServerSetup {
    pub advertise: Option<IpAddr>,
    pub port: u16,
    pub certificate: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct MemberSetup {
    pub name: String,
    pub is_pod: bool,
    /// Its manifest has been moved out of the kubelet's sight.
    pub is_set_aside: bool,
    pub peer_urls: Vec<String>,
    pub client_urls: Vec<String>,
    pub listen_urls: Vec<String>,
    pub peer_certificate: Option<String>,
    pub quota: u64,
    pub forces_new_cluster: bool,
}

impl Setup {
    /// Every file that a static pod or etcd names counts as there, until [`Self::mark_missing`].
    pub fn of(facts: &Facts) -> Self {
        let installation = &facts.installation;
        let settings = facts.record.as_ref().map(|record| &record.claim.settings);
        // Before a join, packages bring a kubelet that has nothing to run with.
        let kubelet = installation.kubelet.as_ref().filter(|_| installation.maker.is_some());
        let kubelet = kubelet.filter(|kubelet| {
            kubelet.server.is_some() || !installation.control_plane.is_empty() || !kubelet.config.is_empty()
        });
        let old_pause = kubelet.and_then(|kubelet| kubelet.flags.get("pod-infra-container-image").cloned());
        let mut files = pod_files(installation);
        files.extend(kubelet.map(|kubelet| ("kubelet".to_owned(), kubelet.files.clone())));
        let kube_vip = installation.other_pods.iter().find(|pod| pod.container == "kube-vip");
        let variable = |name: &str| Some(kube_vip?.env.get(name)?.expose());
        let announced = ["address", "vip_address"].into_iter().find_map(|name| variable(name)?.parse().ok());
        Self {
            maker: installation.maker,
            // On another tool's cluster, the observation makes up the records that the hosts would have.
            has_record: installation.has_record,
            virtual_ip: settings.and_then(|settings| Some(settings.virtual_ip.as_ref()?.address)).or(announced),
            announces_by_bgp: variable("bgp_enable") == Some("true"),
            held: facts.virtual_ips.clone(),
            other_pods: installation.other_pods.iter().map(|pod| pod.container.clone()).collect(),
            system: format!("{}, Linux {}", facts.os, facts.kernel),
            platform: Some(facts.platform.clone()),
            addresses: facts.addresses.clone(),
            clock_ms: facts.clock_ms,
            free_disk_bytes: facts.free_disk_bytes,
            etcd_free_bytes: facts.etcd_free_bytes,
            daemon_fault: facts.daemon_fault.clone(),
            listening: facts.listening.clone(),
            endpoint: settings.and_then(|settings| Some(settings.endpoint.as_ref()?.authority())),
            runtime: installation.runtime.as_ref().map(|runtime| runtime.name.clone()),
            pause_image: installation.runtime.as_ref().and_then(|runtime| runtime.sandbox_image.clone()).or(old_pause),
            kubelet: kubelet.map(|kubelet| KubeletSetup {
                version: kubelet.version,
                node_ips: addresses_in(kubelet.flags.get("node-ip")),
                server: kubelet.server.clone(),
            }),
            api_server: installation.api_server().map(|manifest| ApiServerSetup {
                advertise: addresses_in(manifest.flags.get("advertise-address")).pop(),
                port: manifest.flags.get("secure-port").and_then(|port| port.parse().ok()).unwrap_or(API_PORT),
                certificate: manifest.file("tls-cert-file"),
            }),
            control_plane: installation.control_plane.iter().map(|(pod, manifest)| (*pod, manifest.version)).collect(),
            member: installation.etcd.as_ref().map(member),
            files,
            unreadable: installation.unreadable.clone(),
        }
    }

    pub fn named_paths(&self) -> BTreeSet<String> {
        self.files.values().flatten().map(|file| file.path.clone()).collect()
    }

    pub fn mark_missing(&mut self, present: &BTreeSet<String>) {
        let unseen = self.files.iter_mut().filter(|(component, _)| *component != "kubelet");
        unseen.flat_map(|(_, files)| files).for_each(|file| file.exists = present.contains(&file.path));
    }

    pub fn has_address(&self, address: IpAddr) -> bool {
        self.addresses.iter().any(|own| own.network.addr() == address)
    }

    pub fn belongs_to_a_cluster(&self) -> bool {
        self.kubelet.is_some() || self.member.is_some() || !self.control_plane.is_empty()
    }
}

fn addresses_in(flag: Option<&String>) -> Vec<IpAddr> {
    let all = flag.into_iter().flat_map(|list| list.split(',')).filter_map(|address| address.parse().ok());
    all.filter(|address: &IpAddr| !address.is_unspecified()).collect()
}

fn member(member: &EtcdMember) -> MemberSetup {
    let urls = |flags: &[&str]| flags.iter().flat_map(|flag| member.urls(flag)).map(str::to_owned).collect();
    MemberSetup {
        name: member.name.clone(),
        is_pod: member.manifest().is_some(),
        is_set_aside: member.manifest().is_some_and(|manifest| manifest.path == STOPPED_ETCD_MANIFEST),
        peer_urls: urls(&["initial-advertise-peer-urls"]),
        client_urls: urls(&["advertise-client-urls"]),
        listen_urls: urls(&["listen-peer-urls", "listen-client-urls"]),
        peer_certificate: member.peer.as_ref().map(|pair| pair.certificate.clone()),
        quota: etcd_quota(member.flags.get(QUOTA_FLAG)),
        forces_new_cluster: member.flags.get("force-new-cluster").is_some_and(|value| value == "true"),
    }
}

fn pod_files(installation: &Installation) -> BTreeMap<String, Vec<NamedFile>> {
    let named = |flag: &str, path: String, source: &str| NamedFile {
        path,
        setting: format!("--{flag}"),
        source: source.to_owned(),
        exists: true,
    };
    let of_pod = |manifest: &Manifest| {
        let is_read = |flag: &&String| FILE_FLAG_ENDS.iter().any(|end| flag.ends_with(end)) && *flag != "log-file";
        let flags = manifest.flags.keys().filter(is_read);
        flags.filter_map(|flag| Some(named(flag, manifest.file(flag)?, &manifest.path))).collect()
    };
    let pods = installation.control_plane.iter();
    let mut files: BTreeMap<_, Vec<_>> = pods.map(|(pod, manifest)| (pod.to_string(), of_pod(manifest))).collect();
    if let Some(member) = &installation.etcd {
        let pairs = [("", &member.server), ("peer-", &member.peer)].into_iter().flat_map(|(side, pair)| {
            let both = pair.iter().flat_map(|pair| [("cert-file", &pair.certificate), ("key-file", &pair.key)]);
            both.map(move |(flag, path)| (format!("{side}{flag}"), path.clone()))
        });
        let all = pairs.chain(member.ca.clone().map(|path| ("trusted-ca-file".to_owned(), path)));
        files.insert("etcd".to_owned(), all.map(|(flag, path)| named(&flag, path, "etcd's settings")).collect());
    }
    files
}
