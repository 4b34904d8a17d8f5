//! The versions that run, and those with which a run last finished.

use std::collections::BTreeSet;

use crate::base::{NodeName, Version, version_in};
use crate::cluster::{Package, Versions};
use crate::observed::Observation;

pub const KUBEADM_CONFIG: &str = "/api/v1/namespaces/kube-system/configmaps/kubeadm-config";

impl Observation {
    /// The versions with which a run last finished. Another tool may have moved an adopted cluster on since; what
    /// runs then counts.
    pub fn settled(&self) -> Option<Versions> {
        let running = self.running()?.settings.versions;
        let Some(adoption) = &self.adoption else { return Some(running) };
        // kubeadm stores a new version before the kubelets move, and Quorate only after.
        let stored = adoption.objects.as_ref().and_then(|objects| objects.get(KUBEADM_CONFIG));
        let text = stored.and_then(|map| map["data"]["ClusterConfiguration"].as_str()).unwrap_or_default();
        let stored = text.lines().find_map(|line| version_in(line.strip_prefix("kubernetesVersion:")?));
        let is_unfinished = stored.is_some_and(|stored| stored != running.kubernetes);
        let recorded = adoption.recorded.as_ref().map(|settings| settings.versions.kubernetes);
        let is_before = |old: &Version| is_unfinished && running.kubernetes.minor.abs_diff(old.minor) <= 1;
        Some(Versions { kubernetes: recorded.filter(is_before).unwrap_or(running.kubernetes), ..running })
    }

    /// The old and the new version of Kubernetes, while an upgrade is halfway.
    pub fn upgrading(&self) -> Option<(Version, Version)> {
        let is_quorates = self.adoption.as_ref().is_none_or(|adoption| adoption.recorded.is_some());
        let old = self.settled().filter(|_| is_quorates)?.kubernetes;
        let mut servers = self.facts.values().filter_map(|facts| facts.installation.api_server()?.version);
        Some((old, servers.find(|version| *version != old)?))
    }

    pub fn kubelet_version(&self, host: &NodeName) -> Option<Version> {
        version_in(self.node(host)?.kubelet_version()?)
    }

    /// Of containerd, runc or the CNI plugins, as the host's own files say.
    pub fn runtime_version(&self, host: &NodeName, package: Package) -> Option<Version> {
        let runtime = self.facts.get(host)?.installation.runtime.as_ref()?;
        runtime.programs.get(package.programs().first()?)?.version
    }

    /// The same, where Quorate did not install the runtime.
    pub fn their_version(&self, host: &NodeName, package: Package) -> Option<Version> {
        self.adoption.as_ref()?.hosts.get(host).filter(|found| found.has_their_runtime())?;
        self.runtime_version(host, package)
    }

    /// As far as the hosts and Nodes tell, which of CoreDNS they do not.
    pub fn versions_that_run(&self) -> BTreeSet<(Package, Version)> {
        let mut all = BTreeSet::new();
        let mut add = |package, version: Option<Version>| all.extend(version.map(|version| (package, version)));
        for (name, facts) in &self.facts {
            facts.installation.control_plane.values().for_each(|pod| add(Package::Kubernetes, pod.version));
            [Package::Runc, Package::Cni].into_iter().for_each(|own| add(own, self.runtime_version(name, own)));
        }
        for (name, node) in self.nodes.iter().flatten() {
            let runtime = node.status.node_info.container_runtime_version.as_deref();
            add(Package::Containerd, runtime.and_then(|text| version_in(text.strip_prefix("containerd://")?)));
            add(Package::Kubernetes, self.kubelet_version(name));
        }
        self.etcd
            .hosts
            .values()
            .for_each(|local| add(Package::Etcd, local.status.as_ref().and_then(|own| own.version)));
        all
    }
}
