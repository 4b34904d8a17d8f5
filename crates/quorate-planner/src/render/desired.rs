//! All that one host should have, and so all that must be looked at on it.

use quorate_model::base::HOOK_DIR;
use quorate_model::spec::Hook;
use std::collections::{BTreeMap, BTreeSet};

use quorate_model::base::{
    CLUSTER_FOLDERS, CNI_CONFIG_DIR, Credential, ENCRYPTION_CHANGE, File, KUBE_VIP_CONFIG, KUBE_VIP_MANIFEST,
    KUBERNETES_DIR, Program, Role, Service, StaticPod,
};
use quorate_model::cluster::{Cluster, EtcdLayout, Host};
use quorate_model::observed::Adoption;
use quorate_model::rpc::{Inspect, PrepareKernel};
use quorate_model::stored::JOURNAL;

use crate::render;
use crate::render::adopted;
use crate::render::adopted::Fit;

#[derive(Clone, Debug)]
pub struct DesiredState {
    pub fit: Fit,
    pub programs: BTreeSet<Program>,
    pub kernel_files: Vec<File>,
    pub kernel: PrepareKernel,
    /// The user's, where their text is known. They may take the place of a file that is not Quorate's.
    pub host_files: Vec<File>,
    /// Apart from containerd's other files, since it reads these at each pull.
    pub registry_files: Vec<File>,
    pub services: BTreeMap<Service, Vec<File>>,
    /// Apart from the daemon's units, since the daemon takes it up without a restart.
    pub daemon_config: Option<File>,
    pub backup_schedule: Option<File>,
    pub manifests: BTreeMap<StaticPod, File>,
    /// What those pods read beside their certificates.
    pub pod_files: BTreeMap<StaticPod, Vec<File>>,
    pub credentials: Vec<Credential>,
    pub trees: BTreeSet<String>,
}

impl DesiredState {
    pub fn of(cluster: &Cluster, adoption: Option<&Adoption>, host: &Host) -> Self {
        Self::within(cluster, adoption)(host)
    }

    /// For many hosts: the cluster is searched only once.
    pub fn within(cluster: &Cluster, adoption: Option<&Adoption>) -> impl Fn(&Host) -> Self {
        let control_planes: Vec<&Host> = cluster.with_role(Role::ControlPlane).collect();
        move |host| {
            let mut desired = Self::rendered(cluster, host, &control_planes);
            if let Some(adoption) = adoption {
                adopted::fit(&mut desired, adoption, cluster, host);
            }
            desired
        }
    }

    fn rendered(cluster: &Cluster, host: &Host, control_planes: &[&Host]) -> Self {
        // On a host with only etcd, the daemon renews the certificates.
        let (mut programs, mut services) = (BTreeSet::new(), vec![Service::Quorate]);
        let (kernel_files, kernel) = render::kernel(cluster, host);
        if host.is_node() {
            programs.extend(Program::RUNTIME.into_iter().chain(Program::CNI).chain([Program::Kubelet]));
            services.extend([Service::Containerd, Service::Kubelet]);
        }
        if host.has(Role::Etcd) {
            // A static pod brings the server in its image.
            let is_pod = cluster.settings.etcd_layout == EtcdLayout::Kubeadm;
            programs.extend(Program::ETCD.into_iter().filter(|program| !is_pod || *program != Program::Etcd));
            services.push(Service::Etcd);
        }
        let mut manifests = BTreeMap::new();
        if host.has(Role::ControlPlane) {
            programs.insert(Program::Kubectl);
            programs.extend(cluster.settings.maintenance.helm.then_some(Program::Helm));
            // With these it proves its backups.
            if cluster.settings.tuning.hardened && cluster.settings.adopted_from.is_none() {
                programs.extend([Program::Etcd, Program::Etcdutl]);
            }
            manifests.extend(StaticPod::ALL.map(|pod| (pod, render::manifest(cluster, host, pod))));
        }
        Self {
            fit: Default::default(),
            programs,
            kernel_files,
            kernel,
            host_files: host_files(cluster, host),
            registry_files: if host.is_node() { render::registry_files(&cluster.settings.images) } else { Vec::new() },
            services: services.into_iter().map(|unit| (unit, render::service_files(cluster, host, unit))).collect(),
            daemon_config: Some(crate::render::daemon::config(cluster, host, control_planes).to_file()),
            pod_files: manifests.keys().map(|&pod| (pod, render::pod_files(cluster, pod))).collect(),
            backup_schedule: cluster.secrets.backups.clone().filter(|_| host.has(Role::ControlPlane)),
            manifests,
            credentials: render::credentials(cluster, host),
            trees: render::trees(&cluster.settings, host),
        }
    }

    pub fn files(&self) -> impl Iterator<Item = &File> {
        let services = self.services.values().chain(self.pod_files.values()).flatten().chain(&self.registry_files);
        let daemon = self.daemon_config.iter().chain(&self.backup_schedule);
        self.kernel_files.iter().chain(services).chain(daemon).chain(self.manifests.values())
    }

    pub fn inspect(&self) -> Inspect {
        let programs = self.programs.iter().chain(&[Program::Helm]).map(|program| program.host_path());
        let folders = self.trees.iter().cloned().chain(CLUSTER_FOLDERS.map(str::to_owned));
        let kube_vip = [KUBE_VIP_CONFIG, KUBE_VIP_MANIFEST].map(str::to_owned);
        Inspect {
            daemon: self.daemon_config.is_some(),
            read: self
                .files()
                .map(|file| file.path.clone())
                .chain(kube_vip)
                .chain(self.host_files.iter().map(|file| file.path.clone()))
                .chain([Hook::BeforeInstall, Hook::AfterInstall].map(hook_mark))
                .collect(),
            look_for: programs
                .chain(folders)
                .chain(
                    [ENCRYPTION_CHANGE, JOURNAL]
                        .into_iter()
                        .chain(render::KERNEL_FILES)
                        .chain([HELM_ON_PATH])
                        .map(str::to_owned),
                )
                .collect(),
            list: [KUBERNETES_DIR, CNI_CONFIG_DIR].map(str::to_owned).into(),
            sysctls: self.kernel.sysctls.keys().cloned().collect(),
        }
    }
}

pub const HELM_ON_PATH: &str = "/usr/local/bin/helm";

/// Holds the digest of the hook's text, once that has run.
pub fn hook_mark(hook: Hook) -> String {
    format!("{HOOK_DIR}/{hook}")
}

fn host_files(cluster: &Cluster, host: &Host) -> Vec<File> {
    let with_text = |(path, mode): (String, Option<u32>)| {
        let owner = host.extras.files.contains_key(&path).then(|| host.name.clone());
        let text = cluster.secrets.host_files.get(&(owner, path.clone()))?.expose().to_owned();
        Some(File { path, mode: mode.unwrap_or(0o600), text })
    };
    cluster.settings.extras_for(host).files.into_iter().filter_map(with_text).collect()
}
