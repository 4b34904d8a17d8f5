//! From a host's files to its [`Installation`].

use sha2::{Digest, Sha256};

use super::unit::{Unit, find_program};
use super::{
    Disk, EtcdMember, Installation, Kubelet, Manifest, NginxProxy, Runtime, STOPPED_ETCD_MANIFEST, TRACES, parse_yaml,
};
use crate::base::{CLUSTER_CA, MANIFEST_DIR, RECORD, StaticPod};
use crate::cluster::{EtcdLayout, Maker};

impl Installation {
    pub fn read(disk: &dyn Disk) -> Self {
        let traces = TRACES.into_iter().filter(|path| disk.exists(path)).map(str::to_owned).collect();
        let mut found = Self { traces, kubeadm: find_program(disk, "kubeadm"), ..Self::default() };
        found.has_record = disk.exists(RECORD);
        let unit = Unit::read(disk, "kubelet.service");
        if let Some(unit) = &unit {
            let (kubelet, name) = Kubelet::read(disk, unit);
            for path in kubelet.config_path.iter().chain(&kubelet.kubeconfig_path) {
                if disk.read(path).is_some_and(|text| parse_yaml(&text).is_none()) {
                    found.unreadable.insert(path.clone(), "it is not a YAML mapping".to_owned());
                }
            }
            (found.kubelet, found.node_name) = (Some(kubelet), name.and_then(|name| name.parse().ok()));
        }
        found.runtime = Runtime::read(disk, found.kubelet.as_ref());
        let etcd_pod = found.read_manifests(disk);
        found.etcd = member(disk, etcd_pod);
        found.nginx_proxy = found.other_pods.iter().find_map(|pod| nginx_proxy(disk, pod));
        found.read_authority(disk);
        found.maker = found.maker(unit.is_some_and(|unit| unit.by_quorate));
        found
    }

    /// Where the kubelet looks for static pods.
    pub fn manifest_dir(&self) -> &str {
        let named = self.kubelet.as_ref().and_then(|kubelet| kubelet.setting("pod-manifest-path", "/staticPodPath"));
        named.unwrap_or(MANIFEST_DIR).trim_end_matches('/')
    }

    /// Gives etcd's, which belongs to neither list.
    fn read_manifests(&mut self, disk: &dyn Disk) -> Option<Manifest> {
        let folder = self.manifest_dir().to_owned();
        let mut etcd = None;
        // Like the kubelet, this takes any file that is not hidden. A copy such as `etcd.yaml.bak` sorts later.
        for file in disk.list(&folder).into_iter().filter(|file| !file.starts_with('.')) {
            let path = format!("{folder}/{file}");
            let Some(text) = disk.read(&path) else { continue };
            let Some(manifest) = Manifest::parse(&path, &text) else {
                self.unreadable.insert(path, "it is not the manifest of a pod".to_owned());
                continue;
            };
            match StaticPod::ALL.into_iter().find(|pod| pod.name() == manifest.name) {
                Some(pod) if !self.control_plane.contains_key(&pod) => drop(self.control_plane.insert(pod, manifest)),
                None if manifest.name == "etcd" && etcd.is_none() => etcd = Some(manifest),
                _ => self.other_pods.push(manifest),
            }
        }
        etcd
    }

    fn read_authority(&mut self, disk: &dyn Disk) {
        let of_kubelet =
            self.kubelet.as_ref().and_then(|k| k.setting("client-ca-file", "/authentication/x509/clientCAFile"));
        let named = [self.api_server().and_then(|pod| pod.file("client-ca-file")), of_kubelet.map(str::to_owned)];
        let folders =
            named.iter().flatten().map(String::as_str).chain([CLUSTER_CA]).filter_map(|path| path.rsplit_once('/'));
        let mut found = folders.filter_map(|(folder, _)| Some((folder, disk.read(&format!("{folder}/ca.crt"))?)));
        if let Some((folder, text)) = found.next() {
            self.cluster_ca = Some(hex::encode(Sha256::digest(text)));
            self.pki_dir = Some(disk.resolve(folder));
        }
    }

    fn maker(&self, has_own_kubelet: bool) -> Option<Maker> {
        let layout = self.etcd.as_ref().map(|member| member.layout);
        let of_kubespray = ["/etc/etcd.env", "/etc/kubernetes/kubelet.env", "/etc/ssl/etcd/ssl/ca.pem"];
        let has_pods = !self.control_plane.is_empty() || layout == Some(EtcdLayout::Kubeadm);
        if has_own_kubelet || layout == Some(EtcdLayout::Quorate) {
            Some(Maker::Quorate)
        } else if of_kubespray.iter().any(|path| self.traces.contains(*path)) {
            Some(Maker::Kubespray)
        } else {
            (has_pods || self.traces.iter().any(|path| !path.starts_with("/var/lib/etcd"))).then_some(Maker::Kubeadm)
        }
    }
}

impl EtcdMember {
    /// The same as [`Installation::etcd`].
    pub fn read(disk: &dyn Disk) -> Option<Self> {
        // This is asked several times a second, and Quorate's own unit leaves no manifest to look for.
        if let Some(own) = Unit::read(disk, "etcd.service").filter(|unit| unit.by_quorate) {
            return Some(Self::of_unit(disk, own));
        }
        let kubelet = Unit::read(disk, "kubelet.service").map(|unit| Kubelet::read(disk, &unit).0);
        member(disk, Installation { kubelet, ..Installation::default() }.read_manifests(disk))
    }
}

/// A pod comes before a unit, since a distribution's etcd package may be installed beside it.
fn member(disk: &dyn Disk, running: Option<Manifest>) -> Option<EtcdMember> {
    match running.or_else(|| Manifest::parse(STOPPED_ETCD_MANIFEST, &disk.read(STOPPED_ETCD_MANIFEST)?)) {
        Some(manifest) => Some(EtcdMember::of_pod(disk, manifest)),
        None => Unit::read(disk, "etcd.service").map(|unit| EtcdMember::of_unit(disk, unit)),
    }
}

fn nginx_proxy(disk: &dyn Disk, pod: &Manifest) -> Option<NginxProxy> {
    let config_path = pod.host_path("/etc/nginx/nginx.conf").filter(|_| pod.container == "nginx-proxy")?;
    let text = disk.read(&config_path).unwrap_or_default();
    let values = |directive: &str| -> Vec<String> {
        let value = |line: &str| {
            let mut words = line.split([' ', '\t', ';']).filter(|word| !word.is_empty());
            words.next().filter(|word| *word == directive).and(words.next()).map(str::to_owned)
        };
        text.lines().filter_map(value).filter(|value| value.contains(':')).collect()
    };
    Some(NginxProxy { servers: values("server"), config_path })
}
