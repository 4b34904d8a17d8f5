//! How each program is asked, and when: if it is to start for the first time in the cluster, or to change.

use quorate_model::base::Role;
use quorate_model::cluster::CONTAINERD_CONFIG;
use std::collections::BTreeMap;

use quorate_model::base::{File, KUBELET_CONFIG, KUBELET_FLAGS, Program, Secret, Service, StaticPod, Version, yaml};
use quorate_model::cluster::{EtcdLayout, Flags, variable_for};
use quorate_model::observed::Manifest;
use quorate_model::rpc::{Executable, TRIAL_KEY, TRIAL_ROOT, TryProgram};
use serde_json::Value;

use super::Trial;
use crate::plan::{Inputs, Target, images, inherited_etcd};
use crate::render::adopted::PAUSE_FLAG;
use crate::render::adopted::objects::{self, KUBE_PROXY, KUBE_PROXY_CONFIG};
use crate::render::{self, Group};

/// Nobody can read or make it.
const NOWHERE: &str = "/proc/quorate-trial";

/// A program's settings, before they are fitted to the sandbox.
#[derive(Default)]
struct Settings {
    flags: Flags,
    env: Flags,
    files: Vec<File>,
}

struct Asking<'a> {
    inputs: &'a Inputs<'a>,
    target: &'a Target<'a>,
}

pub fn of_host(inputs: &Inputs, target: &Target) -> Vec<Trial> {
    let asking = Asking { inputs, target };
    let pods = target.desired.manifests.iter().map(|(pod, manifest)| asking.pod(*pod, manifest));
    [asking.containerd(), asking.etcd(), asking.kubelet()].into_iter().chain(pods).flatten().collect()
}

/// `None` also where this host cannot ask it.
pub fn kube_proxy(inputs: &Inputs, target: &Target) -> Option<Trial> {
    let asking =
        Some(Asking { inputs, target }).filter(|own| target.host.has(Role::ControlPlane) && own.has_images())?;
    let config = |map: &Value| map["data"]["config.conf"].as_str().map(str::to_owned);
    let (live, wanted): (_, BTreeMap<String, Value>) = match &inputs.observed.adoption {
        Some(adoption) => {
            let patches = objects::patches(adoption, inputs.cluster);
            let patches = patches.proxy.into_iter().chain(patches.others);
            let useful = patches.filter(|patch| config(&patch.body).is_some() || objects::image(&patch.body).is_some());
            (adoption.objects.as_ref(), useful.map(|patch| (patch.path.to_owned(), patch.body)).collect())
        }
        None => {
            let rendered = render::objects(inputs.cluster, Group::KubeProxy, "").into_iter();
            (inputs.contents.api.as_ref().map(|api| &api.objects), rendered.map(|own| (own.path, own.body)).collect())
        }
    };
    let read = |all: &BTreeMap<String, Value>| {
        (all.get(KUBE_PROXY).and_then(objects::image).map(str::to_owned), all.get(KUBE_PROXY_CONFIG).and_then(config))
    };
    let (old, new) = (live.map(read).unwrap_or_default(), read(&wanted));
    let (image, text) = (new.0.or(old.0.clone())?, new.1.or(old.1.clone())?);
    if old == (Some(image.clone()), Some(text.clone())) || live.is_none() && !inputs.is_founding() {
        return None;
    }
    let settings =
        Settings { files: vec![File { path: "/config.conf".to_owned(), mode: 0, text }], ..Settings::default() };
    let settings = settings.with("config", "/config.conf").with("write-config-to", "/dev/null");
    let (executable, version) = (Executable::InImage { image, command: "kube-proxy".to_owned() }, asking.kubernetes());
    Some(asking.trial(("kube-proxy", "kubeProxy"), executable, Some(version), settings))
}

impl Settings {
    fn with(mut self, flag: &str, value: &str) -> Self {
        self.flags.insert(flag.to_owned(), value.to_owned());
        self
    }
}

impl Asking<'_> {
    fn kubernetes(&self) -> Version {
        self.inputs.cluster.settings.versions.kubernetes
    }

    /// Only containerd lets its images be read.
    fn has_images(&self) -> bool {
        let runtime = self.target.facts.installation.runtime.as_ref();
        self.inputs.is_founding() || runtime.is_some_and(|runtime| runtime.name == "containerd")
    }

    fn files(&self, service: Service) -> impl Iterator<Item = &File> {
        self.target.desired.services.get(&service).into_iter().flatten()
    }

    /// The service's program and any new version, if it is due. A joiner gets what the others run with.
    fn due(&self, service: Service, program: Program, path: Option<&String>) -> Option<(Executable, Option<Version>)> {
        let version = self.inputs.cluster.settings.versions.of_program(program);
        if self.inputs.is_founding() {
            self.files(service).next().map(|_| (Executable::Installed(program.host_path()), version))
        } else if self.target.replaces(service) {
            Some((Executable::Sent(program), version))
        } else {
            let changes = self.target.changes(self.files(service)).iter().any(|change| change.before.is_some());
            path.filter(|_| changes).map(|path| (Executable::Installed(path.clone()), None))
        }
    }

    fn containerd(&self) -> Option<Trial> {
        let runtime = self.target.facts.installation.runtime.as_ref();
        let installed = runtime.and_then(|runtime| Some(&runtime.programs.get(&Program::Containerd)?.path));
        let (executable, version) = self.due(Service::Containerd, Program::Containerd, installed)?;
        let files =
            Vec::from_iter(self.files(Service::Containerd).find(|file| file.path == CONTAINERD_CONFIG).cloned());
        let path = runtime.and_then(|runtime| runtime.config_path.as_deref()).unwrap_or(CONTAINERD_CONFIG);
        let settings = Settings { files, ..Settings::default() }.with("config", path);
        let mut trial = self.trial(("containerd", "containerd"), executable, version, settings);
        trial.request.args.extend(["config", "dump"].map(str::to_owned));
        Some(trial)
    }

    fn kubelet(&self) -> Option<Trial> {
        let Self { inputs, target } = self;
        let installed = target.facts.installation.kubelet.as_ref();
        let has_own = !(target.host.kubelet.is_empty() && target.host.extras.kubelet_args.is_empty())
            && inputs.observed.node(target.name()).is_none();
        let for_joiner = has_own.then(|| (Executable::Sent(Program::Kubelet), Some(self.kubernetes())));
        let (executable, version) =
            self.due(Service::Kubelet, Program::Kubelet, installed.map(|own| &own.program)).or(for_joiner)?;
        let path = installed.and_then(|own| own.config_path.as_deref()).unwrap_or(KUBELET_CONFIG);
        let theirs = || {
            Some(File {
                path: path.to_owned(),
                mode: 0,
                text: yaml::to_string(&Value::Object(installed?.config.clone())),
            })
        };
        let config = self.files(Service::Kubelet).find(|file| file.path == path).cloned().or_else(theirs)?;
        let mut flags = installed.map(|own| own.flags.clone()).unwrap_or_default();
        let old = inputs.observed.extras_of(target.name()).kubelet_args;
        flags.retain(|flag, _| !old.contains_key(flag));
        flags.extend(inputs.cluster.settings.extras_for(target.host).kubelet_args);
        let drops_pause =
            self.files(Service::Kubelet).any(|file| file.path == KUBELET_FLAGS && !file.text.contains(PAUSE_FLAG));
        flags.retain(|flag, _| flag != "bootstrap-kubeconfig" && !(drops_pause && flag == PAUSE_FLAG));
        let settings = Settings { flags, files: vec![config], ..Settings::default() }.with("config", path);
        let settings = settings.with("kubeconfig", NOWHERE).with("cert-dir", TRIAL_ROOT);
        Some(self.trial(("kubelet", "kubelet"), executable, version, settings))
    }

    fn etcd(&self) -> Option<Trial> {
        let Self { inputs, target } = self;
        let (cluster, member) = (inputs.cluster, target.facts.installation.etcd.as_ref());
        let installed = member.and_then(|member| member.program());
        let (due, (flags, env)) = match cluster.settings.etcd_layout {
            _ if !target.host.has(Role::Etcd) => return None,
            EtcdLayout::Other => return None,
            EtcdLayout::Quorate => (
                self.due(Service::Etcd, Program::Etcd, installed)?,
                render::etcd::settings(&cluster.settings, target.host),
            ),
            _ => {
                let (member, version) = (member?, cluster.settings.versions.etcd);
                let changes = !inherited_etcd::staying(inputs, target).is_empty();
                let due = match member.manifest() {
                    Some(pod) if changes && self.has_images() => {
                        let image = inherited_etcd::new_image(inputs, member).unwrap_or_else(|| pod.image.clone());
                        (Executable::InImage { image, command: pod.command.first()?.clone() }, Some(version))
                    }
                    _ if target.replaces(Service::Etcd) => (Executable::Sent(Program::Etcd), Some(version)),
                    _ => (Executable::Installed(installed.filter(|_| changes)?.clone()), None),
                };
                (due, member.settings_after(&inherited_etcd::tuning(inputs, member)))
            }
        };
        let mut settings = Settings { flags, env, files: Vec::new() };
        // Its answer must come where it is read, and in the form that is understood.
        for (flag, value) in [("data-dir", NOWHERE), ("log-outputs", "stderr")] {
            settings.env.remove(&variable_for(flag));
            settings = settings.with(flag, value);
        }
        settings.env.remove(&variable_for("log-format"));
        settings.flags.retain(|flag, value| flag != "log-format" || value != "console");
        Some(self.trial(("etcd", "etcd"), due.0, due.1, settings))
    }

    fn pod(&self, pod: StaticPod, file: &File) -> Option<Trial> {
        let files = self.target.desired.pod_files.get(&pod).cloned().unwrap_or_default();
        let runs = self.target.facts.installation.control_plane.contains_key(&pod);
        let changes = runs && !self.target.changes(files.iter().chain([file])).is_empty();
        if !self.has_images() || !changes && !self.inputs.is_founding() {
            return None;
        }
        let manifest = Manifest::parse(&file.path, &file.text)?;
        // The kubelet makes `$` of `$$`, and fills in `$(NAME)`, which nothing here can.
        let plain = |(name, value): (&String, &str)| {
            (!value.replace("$$", "").contains("$(")).then(|| (name.clone(), value.replace("$$", "$")))
        };
        let flags = manifest.flags.iter().filter_map(|(flag, value)| plain((flag, value))).collect();
        let env = manifest.env.iter().filter_map(|(name, value)| plain((name, value.expose()))).collect();
        let settings = Settings { flags, env, files };
        let (section, settings) = match pod {
            StaticPod::ApiServer => {
                let mut settings = settings.with("tls-cert-file", NOWHERE);
                // It reads this key before it judges its flags.
                settings
                    .flags
                    .entry("service-account-signing-key-file".into())
                    .and_modify(|path| *path = TRIAL_KEY.into());
                ("apiServer", settings)
            }
            StaticPod::ControllerManager => ("controllerManager", settings.with("kubeconfig", NOWHERE)),
            StaticPod::Scheduler => ("scheduler", settings.with("kubeconfig", NOWHERE)),
        };
        let executable = Executable::InImage { image: manifest.image, command: manifest.command.first()?.clone() };
        Some(self.trial((pod.name(), section), executable, manifest.version, settings))
    }

    fn trial(
        &self,
        (name, section): (&'static str, &'static str),
        executable: Executable,
        version: Option<Version>,
        settings: Settings,
    ) -> Trial {
        let Settings { flags, env, files } = settings;
        let word = |(flag, value): (&String, &String)| {
            let root = if files.iter().any(|file| file.path == *value) { TRIAL_ROOT } else { "" };
            format!("--{flag}={root}{value}")
        };
        let (arch, mut archives, mut pulls) = (self.target.host.platform.arch, Vec::new(), Vec::new());
        if let Executable::InImage { image, .. } = &executable {
            (archives, pulls) = images::lacking(self.inputs, self.target, image);
        }
        let (args, env) = (
            flags.iter().map(word).collect(),
            env.into_iter().map(|(name, value)| (name, Secret::new(value))).collect(),
        );
        let (request, is_ours) = (TryProgram { executable, args, env, files }, self.inputs.observed.adoption.is_none());
        Trial { name, version, section, is_ours, request, arch, archives, pulls }
    }
}
