//! Narrows what a host would get on a cluster of Quorate's own to what it needs on an adopted one.

pub mod inherit;
pub mod merge;
pub mod objects;
pub mod pulling;

use quorate_model::base::KUBELET_FLAGS;
use quorate_model::observed::Kubelet;
use std::collections::BTreeSet;

use quorate_model::base::json::merge_patch;
use quorate_model::base::{
    API_PORT, Authority, Code, Credential, DAEMON_CONFIG, File, Finding, KUBELET_CLIENT, KUBELET_CONFIG, KUBELET_DIR,
    KUBELET_KUBECONFIG, PKI_DIR, Program, Role, Service, StaticPod, Storage, list, split_image, yaml,
};
use quorate_model::cluster::Maker;
use quorate_model::cluster::{Cluster, ENCRYPTION_FLAG, EtcdLayout, Host, Overrides, Settings, Tuning};
use quorate_model::observed::{AdoptedHost, Adoption, DNS_DEPLOYMENT, KeyPair, Manifest, parse_yaml};
use quorate_model::stored::Config;
use serde_json::Value;

use super::kubelet::refuses_cgroup_driver;
use crate::render;
use crate::render::adopted::inherit::Inheritance;
use crate::render::adopted::merge::{container, flags, merge, merge_pod, moved_image};
use crate::render::adopted::objects::KUBE_PROXY;
use crate::render::desired::DesiredState;

const DAEMON_FOLDER: &str = "/etc/quorate/";

/// What adoption adds to a host's needs. It is empty on a cluster of Quorate's own.
#[derive(Clone, Debug, Default)]
pub struct Fit {
    /// The names of the credentials that the other tool issued, and that nothing asks to change.
    pub kept: BTreeSet<String>,
    /// The images to load, in place of all that the host runs.
    pub images: Option<Vec<String>>,
    /// Those and the ones that it has already, under the cluster's names for them.
    pub all_images: Option<Vec<String>>,
    /// Its runtime does not pull as the settings say, so they cannot tell whether a pull would work.
    pub pulls_otherwise: bool,
    pub inherited: Vec<Inheritance>,
    pub findings: Vec<Finding>,
}

/// One host, with all that fitting compares.
pub(super) struct Fitting<'a> {
    pub adoption: &'a Adoption,
    pub cluster: &'a Cluster,
    pub host: &'a Host,
    pub found: &'a AdoptedHost,
    /// Rendered with the settings that run.
    pub old: DesiredState,
    /// Rendered with none of Quorate's features.
    bare: DesiredState,
    pub before: Cluster,
    pub is_balanced: bool,
}

pub(crate) fn fit(desired: &mut DesiredState, adoption: &Adoption, cluster: &Cluster, host: &Host) {
    let Some(found) = adoption.hosts.get(&host.name) else { return };
    let mut earlier =
        Host { sources: BTreeSet::new(), kubelet: found.kubelet.clone(), extras: Default::default(), ..host.clone() };
    earlier.roles.retain(|role| *role != Role::Etcd || found.has(Role::Etcd));
    let before = adoption.before(cluster, &adoption.running);
    let old = DesiredState::of(&before, None, &earlier);
    let bare = DesiredState::of(&adoption.before(cluster, &adoption.bare), None, &earlier);
    let is_balanced = adoption.is_balanced(cluster);
    let fitting = Fitting { adoption, cluster, host, found, old, bare, before, is_balanced };
    let renews = cluster.settings.maintenance.auto_renew && !fitting.has_outside_etcd();
    if !(is_balanced && (host.is_node() || renews || found.owns(DAEMON_CONFIG))) {
        desired.services.remove(&Service::Quorate);
        desired.daemon_config = None;
    }
    fitting.stand_in_for_nginx(desired);
    fitting.credentials(desired);
    fitting.manifests(desired);
    fitting.runtime(desired);
    fitting.kubelet(desired);
    fitting.system(desired);
    fitting.images(desired);
}

pub(crate) fn rendered_kubelet(cluster: &Cluster, host: &Host) -> Value {
    document(&render::service_files(cluster, host, Service::Kubelet), KUBELET_CONFIG)
}

fn document<'a>(files: impl IntoIterator<Item = &'a File>, path: &str) -> Value {
    files.into_iter().find(|file| file.path == path).map(|file| parse_yaml(&file.text)).unwrap_or_default()
}

/// kubeadm gave every kubelet this flag until 1.34, and takes it away for 1.35, which does not start with it.
pub const PAUSE_FLAG: &str = "pod-infra-container-image";

fn without_pause_flag(kubelet: &Kubelet) -> Option<File> {
    let (before, rest) = kubelet.flags_text.as_ref()?.expose().split_once(&format!("--{PAUSE_FLAG}="))?;
    let after = rest.trim_start_matches(|letter: char| !letter.is_whitespace() && letter != '"');
    Some(File { path: KUBELET_FLAGS.to_owned(), mode: 0o644, text: format!("{}{after}", before.trim_end_matches(' ')) })
}

pub(crate) fn paths_of(credential: &Credential) -> Vec<String> {
    match &credential.storage {
        Storage::Kubeconfig { path, .. } => vec![path.clone()],
        Storage::Kubelet => vec![KUBELET_CLIENT.to_owned()],
        Storage::Pair { stem } => {
            let pair = KeyPair::at(stem);
            vec![pair.certificate, pair.key]
        }
    }
}

impl Fitting<'_> {
    /// kubespray's pods may look for the API on each worker's loopback. A joiner gets no copy of another worker's nginx.
    fn stand_in_for_nginx(&self, desired: &mut DesiredState) {
        let is_ours = !self.found.is_node() || self.found.owns(KUBELET_KUBECONFIG);
        let is_worker = self.host.is_node() && !self.host.has(Role::ControlPlane);
        let is_wanted = self.adoption.maker == Maker::Kubespray
            && is_ours
            && is_worker
            && self.found.installation.nginx_proxy.is_none();
        let config = desired.daemon_config.as_ref().and_then(|file| Config::parse(file.text.as_bytes()).ok());
        if let Some(config) = config.filter(|_| is_wanted) {
            desired.daemon_config = Some(Config { second_port: Some(API_PORT), ..config }.to_file());
        }
    }

    /// The host with only the roles that it has already.
    fn held(&self) -> Host {
        Host { roles: self.found.roles.clone(), sources: BTreeSet::new(), ..self.host.clone() }
    }

    /// No control plane runs a member, so etcd's CA is out of reach, and API servers share one client certificate.
    pub(super) fn has_outside_etcd(&self) -> bool {
        self.cluster.settings.etcd_layout == EtcdLayout::Other
            || (!self.host.has(Role::Etcd) && self.adoption.control_planes().all(|(_, peer)| !peer.has(Role::Etcd)))
    }

    fn credentials(&self, desired: &mut DesiredState) {
        let is_daemons =
            |credential: &Credential| paths_of(credential).iter().any(|path| path.starts_with(DAEMON_FOLDER));
        desired.credentials.retain(|credential| match is_daemons(credential) {
            true => self.is_balanced,
            false => credential.authority != Authority::Etcd || !self.has_outside_etcd(),
        });
        let held = render::credentials(&self.before, &self.held());
        let is_theirs = |credential: &&Credential| {
            // The balancer is on loopback, which the other tool's certificate may not name.
            let gains_names = self.is_balanced && credential.name == "apiserver";
            let is_ours = is_daemons(credential) || paths_of(credential).iter().any(|path| self.found.owns(path));
            held.contains(credential) && !gains_names && !is_ours
        };
        desired.fit.kept =
            desired.credentials.iter().filter(is_theirs).map(|credential| credential.name.clone()).collect();
        // An inherited `--bind-address` may leave loopback out.
        let own = format!("https://{}", std::net::SocketAddr::new(self.host.addresses.node_ip(), API_PORT));
        for credential in &mut desired.credentials {
            if let Storage::Kubeconfig { server, .. } = &mut credential.storage
                && *server == format!("https://127.0.0.1:{API_PORT}")
            {
                server.clone_from(&own);
            }
        }
    }

    fn manifests(&self, desired: &mut DesiredState) {
        let mut is_new = false;
        for (pod, file) in &mut desired.manifests {
            let (old, new) = (document(self.old.manifests.get(pod), &file.path), parse_yaml(&file.text));
            let user = self.cluster.settings.tuning.of(*pod);
            match self.found.installation.control_plane.get(pod).filter(|_| self.found.has(Role::ControlPlane)) {
                Some(theirs) => {
                    desired.fit.findings.extend(self.conflict(theirs, &old, &new, user));
                    let before = theirs.pod();
                    let after = merge_pod(&before, &old, &new, &insisted(&self.cluster.settings, *pod));
                    // The file stays as it is, unless the merge changes its meaning.
                    file.text = if before == after { theirs.text.expose().to_owned() } else { yaml::to_string(&after) };
                }
                None => {
                    is_new = true;
                    match inherit::manifest(self, *pod, &old, &new) {
                        Ok(inherited) => file.text = yaml::to_string(&inherited),
                        Err(finding) => desired.fit.findings.push(*finding),
                    }
                }
            }
            if misses_keys(file, &self.cluster.settings, *pod) {
                *file = render::edit::with_keys(file);
            }
        }
        if is_new {
            inherit::files(self, desired);
        }
    }

    /// A feature of Quorate's must not take the place of the operator's own file: that may hold the only key to Secrets.
    fn conflict(&self, theirs: &Manifest, old: &Value, new: &Value, user: &Overrides) -> Option<Finding> {
        let (old, new) = (flags(&container(old)["command"]), flags(&container(new)["command"]));
        let is_taken = |(flag, path): &(&String, &String)| {
            let is_added = path.starts_with('/') && !old.contains_key(*flag) && !user.args.contains_key(*flag);
            is_added && theirs.flags.get(*flag).is_some_and(|own| own != *path)
        };
        let taken: Vec<String> = new.iter().filter(is_taken).map(|(flag, _)| format!("--{flag}")).collect();
        let (name, pod) = (&self.host.name, &theirs.name);
        let message = format!("the file asks for a feature that would replace {} of {pod} on {name}", list(&taken));
        let fix = "take that feature out of the file: the host's own setting stays, and joiners inherit it";
        (!taken.is_empty()).then(|| Code::SettingTheirs.error(message, fix).on(name))
    }

    /// Of a service that is someone else's, keeps the files that Quorate owns or that one of its features adds.
    fn leave(&self, files: &mut Vec<File>, service: Service, findings: &mut Vec<Finding>) {
        let usual = self.bare.services.get(&service).map(Vec::as_slice).unwrap_or_default();
        files.retain(|file| {
            let Some(usual) = usual.iter().find(|usual| usual.path == file.path && !self.found.owns(&file.path)) else {
                return true;
            };
            if usual.text != file.text {
                let (name, path) = (&self.host.name, &file.path);
                let message = format!("the file asks for a change to {path}, which Quorate does not manage on {name}");
                findings.push(Code::FileTheirs.warning(message, "make that change there yourself").on(name));
            }
            false
        });
    }

    /// A member's service that has nothing to take up is not even started.
    fn drop_if_idle(&self, desired: &mut DesiredState, service: Service) {
        let is_stale = self.found.record.as_ref().is_some_and(|record| record.stale.contains(&service));
        if self.found.is_theirs()
            && self.found.is_node()
            && !is_stale
            && desired.services.get(&service).is_some_and(Vec::is_empty)
        {
            desired.services.remove(&service);
        }
    }

    fn has_containerd(&self) -> bool {
        self.found.installation.runtime.as_ref().is_none_or(|runtime| runtime.name == "containerd")
    }

    fn runtime(&self, desired: &mut DesiredState) {
        if !self.found.has_their_runtime() {
            return;
        }
        desired.programs.retain(|program| !Program::RUNTIME.contains(program));
        desired.trees.retain(|tree| !tree.ends_with("/containerd"));
        if self.host.is_node() {
            pulling::fit(self, desired);
        }
        if let Some(files) = desired.services.get_mut(&Service::Containerd) {
            self.leave(files, Service::Containerd, &mut desired.fit.findings);
        }
        self.drop_if_idle(desired, Service::Containerd);
        if !self.has_containerd() {
            desired.services.remove(&Service::Containerd);
        }
    }

    fn kubelet(&self, desired: &mut DesiredState) {
        if self.found.has_their_kubelet() {
            desired.programs.retain(|program| ![Program::Kubelet, Program::Kubectl].contains(program));
        }
        let Some(mut files) = desired.services.remove(&Service::Kubelet) else { return };
        let old = document(self.old.services.get(&Service::Kubelet).into_iter().flatten(), KUBELET_CONFIG);
        let new = document(&files, KUBELET_CONFIG);
        let merged = |mut config: Value| {
            merge(&mut config, &old, &new);
            // `old` has the new version as soon as the API servers have.
            let recorded = self.adoption.recorded.iter().map(|settings| &settings.versions);
            let settled = recorded.clone().next().unwrap_or(&self.cluster.settings.versions).kubernetes;
            if recorded.map(refuses_cgroup_driver).any(|refused| !refused)
                && refuses_cgroup_driver(&self.cluster.settings.versions)
            {
                config.as_object_mut().map(|fields| fields.remove("cgroupDriver"));
            }
            if new["failCgroupV1"] == false && self.cluster.settings.versions.kubernetes > settled {
                config["failCgroupV1"] = false.into();
            }
            merge_patch(&mut config, &self.cluster.settings.tuning.kubelet);
            merge_patch(&mut config, &self.host.kubelet);
            config
        };
        match self.found.installation.kubelet.as_ref().filter(|_| self.found.is_node()) {
            None => {
                let config = merged(inherit::kubelet_config(self, &new, &mut desired.fit));
                inherit::kubelet_files(self, &mut files, &config);
            }
            Some(kubelet) => {
                // kubeadm rewrites these, also where Quorate wrote them first.
                files.retain(|file| !file.path.starts_with(KUBELET_DIR) && file.path != KUBELET_KUBECONFIG);
                self.leave(&mut files, Service::Kubelet, &mut desired.fit.findings);
                let theirs = Value::Object(kubelet.config.clone());
                let config = merged(theirs.clone());
                let path = kubelet.config_path.clone().filter(|_| config != theirs && !kubelet.config.is_empty());
                let mode = if self.cluster.settings.tuning.hardened { 0o600 } else { 0o644 };
                files.extend(path.map(|path| File { path, mode, text: yaml::to_string(&config) }));
                files.extend(
                    without_pause_flag(kubelet).filter(|_| self.cluster.settings.versions.kubernetes.minor >= 35),
                );
            }
        }
        desired.services.insert(Service::Kubelet, files);
        self.drop_if_idle(desired, Service::Kubelet);
    }

    fn system(&self, desired: &mut DesiredState) {
        let held = render::trees(&self.cluster.settings, &self.held());
        // A member that joins again after a recovery stays the other tool's, and so does its data.
        let theirs = self.found.installation.etcd.as_ref().filter(|_| self.found.is_theirs());
        let theirs = theirs.filter(|member| member.settings_file().is_some_and(|file| !self.found.owns(&file.path)));
        desired.trees.retain(|tree| !held.contains(tree) && theirs.is_none_or(|member| member.data_dir != *tree));
        desired.programs.retain(|program| !self.found.has(Role::Etcd) || !Program::ETCD.contains(program));
        if !self.found.is_node() {
            return;
        }
        desired.programs.retain(|program| !program.is_cni());
        let is_ours = desired.kernel_files.iter().any(|file| self.found.owns(&file.path));
        if !is_ours && desired.kernel_files == self.bare.kernel_files {
            (desired.kernel_files, desired.kernel) = Default::default();
        }
    }

    /// Only those that are new to the host, under the names that the cluster has for them.
    fn images(&self, desired: &mut DesiredState) {
        let held = render::images(&self.before, &self.held());
        let short = |image: &str| split_image(image).0.rsplit('/').next().unwrap_or_default().to_owned();
        let live = |path: &str, wanted: &str| {
            let own = objects::image(self.adoption.objects.as_ref()?.get(path)?)?;
            // Halfway through an upgrade, the API servers are ahead of these two.
            let settled = self.adoption.recorded.as_ref().unwrap_or(&self.adoption.running);
            let old = render::node_images(settled).into_iter().find(|old| short(old) == short(wanted));
            Some(moved_image(own, old.as_deref().unwrap_or(wanted), wanted))
        };
        let pods = || desired.files().filter_map(|file| Manifest::parse(&file.path, &file.text));
        let named = |image: String| match short(&image).as_str() {
            "pause" => (!self.found.has_their_runtime()).then_some(image),
            "kube-proxy" => live(KUBE_PROXY, &image),
            "coredns" => live(DNS_DEPLOYMENT, &image),
            name => Some(pods().find(|pod| pod.name == name).map_or(image, |pod| pod.image)),
        };
        let all = || render::images(self.cluster, self.host).into_iter().filter(|_| self.has_containerd());
        let new = all().filter(|image| !held.contains(image)).filter_map(named).collect();
        (desired.fit.images, desired.fit.all_images) = (Some(new), Some(all().filter_map(named).collect()));
    }
}

/// The user's flags, and those of the `security` section, which a host must get even if it missed the run that
/// recorded them. Encryption has its own stages, and a joiner may have the other tool's files at another path.
pub(super) fn insisted(settings: &Settings, pod: StaticPod) -> Overrides {
    let mut user = settings.overrides(pod).clone();
    let Tuning { audit, oidc, .. } = &settings.tuning;
    let of_audit = audit.iter().flat_map(|audit| [&audit.their_policy, &audit.their_log]);
    let theirs: Vec<&String> = of_audit.chain(oidc.iter().map(|oidc| &oidc.their_ca)).flatten().collect();
    for (flag, value) in settings.security_flags() {
        if pod == StaticPod::ApiServer && flag != ENCRYPTION_FLAG && !theirs.contains(&&value) {
            user.args.entry(flag.to_owned()).or_insert(value);
        }
    }
    user
}

/// Whether a setting names something among the keys that the pod cannot see.
fn misses_keys(manifest: &File, settings: &Settings, pod: StaticPod) -> bool {
    let Some(parsed) = Manifest::parse(&manifest.path, &manifest.text) else { return false };
    let mut paths = insisted(settings, pod).args.into_values().chain(render::pod_paths(settings, pod));
    paths.any(|path| path.starts_with(&format!("{PKI_DIR}/")) && parsed.host_path(&path).is_none())
}
