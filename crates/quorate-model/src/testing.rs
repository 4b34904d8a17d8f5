//! Sample clusters and damaged input for tests, here and in the other crates.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use crate::base::{Arch, NodeName, Role, Service, Version};
use crate::cluster::{Addresses, Cluster, Endpoint, Host, Platform, Settings, Versions};
use crate::observed::{Disk, Facts, Installation, InterfaceAddress, Route};
use crate::stored::{Claim, Identity, Owned, Record};

/// `n1` to `n3` are control planes with etcd, and `n4` is a worker.
pub fn cluster() -> Cluster {
    let plane = &[Role::ControlPlane, Role::Etcd][..];
    cluster_of(&[plane, plane, plane, &[Role::Worker]])
}

/// One host for each list of roles, numbered from 1.
pub fn cluster_of(roles: &[&[Role]]) -> Cluster {
    let hosts = (1..).zip(roles).map(|(number, roles)| host(number, roles));
    Cluster::plain("prod".into(), settings(), hosts.map(|host| (host.name.clone(), host)).collect())
}

pub fn name(text: &str) -> NodeName {
    text.parse().expect("a valid sample name")
}

/// Host 1 is `n1` at 198.18.1.11.
pub fn host(number: u8, roles: &[Role]) -> Host {
    Host {
        extras: Default::default(),
        name: name(&format!("n{number}")),
        roles: roles.iter().copied().collect(),
        addresses: Addresses::plain(Ipv4Addr::new(198, 18, 1, 10 + number).into()),
        sources: BTreeSet::new(),
        platform: machine(),
        labels: BTreeMap::new(),
        taints: Vec::new(),
        kubelet: Default::default(),
        omitted: Default::default(),
        pod_link: None,
    }
}

pub fn settings() -> Settings {
    Settings {
        versions: Versions {
            kubernetes: Version::new(1, 34, 3),
            etcd: Version::new(3, 5, 16),
            dns: Version::new(1, 12, 1),
            containerd: Version::new(1, 7, 24),
            runc: Version::new(1, 4, 3),
            cni: Version::new(1, 9, 1),
        },
        endpoint: Some(Endpoint { host: "api.example.org".into(), port: 6443 }),
        ..Settings::bare()
    }
}

/// A host with a kernel of its own.
pub fn machine() -> Platform {
    Platform {
        needs_no_imports: Default::default(),
        resolver: Default::default(),
        arch: Arch::Amd64,
        cpus: 4,
        memory_gib: 8,
        cgroup_v2: true,
        can_raise_limits: true,
        open_files_limit: 524_288,
        owns_kernel: true,
        resolv_conf: "/etc/resolv.conf".into(),
        advertised_interfaces: Vec::new(),
        ca_dirs: vec!["/etc/ssl/certs".into(), "/usr/share/ca-certificates".into()],
    }
}

pub fn system_container() -> Platform {
    Platform { cgroup_v2: false, can_raise_limits: false, open_files_limit: 16_384, owns_kernel: false, ..machine() }
}

/// A blank host with these `(interface, address/prefix)` pairs, reached over SSH on the first.
pub fn facts(interfaces: &[(&str, &str)]) -> Facts {
    let address = |(interface, network): &(&str, &str)| InterfaceAddress {
        interface: (*interface).to_owned(),
        network: network.parse().expect("a valid sample address"),
        mtu: 1500,
    };
    let addresses: Vec<InterfaceAddress> = interfaces.iter().map(address).collect();
    let on_link = |own: &InterfaceAddress| Route {
        destination: own.network.trunc(),
        gateway: None,
        interface: own.interface.clone(),
    };
    Facts {
        hostname: String::new(),
        machine_id: String::new(),
        os: "Debian".into(),
        kernel: "6.1.0-1-amd64".into(),
        cpus: 2,
        memory_bytes: 4 << 30,
        free_disk_bytes: 40 << 30,
        clock_ms: 0,
        system: Default::default(),
        platform: machine(),
        routes: addresses.iter().map(on_link).collect(),
        ssh_address: addresses.first().map(|own| own.network.addr()),
        addresses,
        virtual_ips: BTreeSet::new(),
        listening: BTreeMap::new(),
        tools: ["nft", "mount"].map(str::to_owned).into(),
        nameservers: Some(vec![Ipv4Addr::new(198, 18, 1, 1).into()]),
        services: BTreeMap::new(),
        installation: Default::default(),
        record: None,
        record_fault: None,
        daemon_fault: None,
        etcd_free_bytes: None,
        keyed_at: None,
    }
}

/// The record of a host that has joined the sample cluster and runs a kubelet.
pub fn record(host: &Host) -> Record {
    let claim = Claim {
        extras: Default::default(),
        cluster: Identity { name: "prod".into(), id: "0123".into() },
        name: host.name.clone(),
        roles: host.roles.clone(),
        addresses: host.addresses,
        settings: settings(),
        revision: 1,
        declared: Default::default(),
    };
    let owned = Owned { services: [Service::Kubelet].into(), ..Owned::default() };
    Record { owned, ..Record::new(claim.to_store(), None) }
}

#[derive(Clone, Default)]
pub struct Files(pub BTreeMap<String, String>);

impl Disk for Files {
    fn read(&self, path: &str) -> Option<String> {
        self.0.get(path).cloned()
    }

    fn exists(&self, path: &str) -> bool {
        self.0.contains_key(path) || !self.list(path).is_empty()
    }

    fn list(&self, folder: &str) -> Vec<String> {
        self.0.keys().filter_map(|path| Some(path.strip_prefix(folder)?.strip_prefix('/')?.to_owned())).collect()
    }

    fn resolve(&self, path: &str) -> String {
        path.to_owned()
    }

    fn version_text(&self, program: &str) -> Option<String> {
        self.read(program)
    }
}

pub fn read(files: &[(&str, &str)]) -> Installation {
    Installation::read(&Files(files.iter().map(|&(path, text)| (path.to_owned(), text.to_owned())).collect()))
}

impl Files {
    pub fn with(mut self, files: &[(&str, &str)]) -> Self {
        self.0.extend(files.iter().map(|&(path, text)| (path.to_owned(), text.to_owned())));
        self
    }

    pub fn replacing(self, old: &str, new: &str) -> Self {
        Self(self.0.into_iter().map(|(path, text)| (path, text.replace(old, new))).collect())
    }
}

pub fn object<T: serde::de::DeserializeOwned>(json: serde_json::Value) -> T {
    crate::observed::objects::parse(json).expect("a valid sample object")
}

/// Seeded copies of `whole` with a few changes each: 400, or as many as `QUORATE_FUZZ_RUNS` asks for.
#[expect(clippy::disallowed_methods, reason = "only tests call it")]
pub fn mutants(whole: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    let runs = std::env::var("QUORATE_FUZZ_RUNS").map_or(400, |count| count.parse().expect("a number"));
    (0..runs).map(|seed| {
        let (mut rng, mut bytes) = (fastrand::Rng::with_seed(seed), whole.to_vec());
        for _ in 0..rng.usize(1..4) {
            let at = rng.usize(..=bytes.len());
            let end = bytes.len().min(at + rng.usize(1..9));
            match rng.u8(..8) {
                0 => drop(bytes.drain(at..end)),
                1 => bytes.truncate(at),
                2 => drop(bytes.splice(at..end, whole.iter().copied().skip(rng.usize(..whole.len())).take(64))),
                3 | 4 => bytes[at..end].fill([0, 0x7f, 0x80, 0xff][rng.usize(..4)]),
                _ => bytes[at..end].iter_mut().take(1).for_each(|byte| *byte = rng.u8(..)),
            }
        }
        bytes
    })
}
