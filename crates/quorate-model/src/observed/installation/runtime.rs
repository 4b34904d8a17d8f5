//! The container runtime that the kubelet uses, or would use.

use crate::base::Program;
use crate::observed::installation::unit::find_program;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use toml::Value;

use super::unit::Unit;
use super::{Disk, Kubelet, parse_flags, parse_yaml};
use crate::base::{CONTAINERD_SOCKET, Version, version_in};
use crate::observed::containerd::{parse, texts};

/// Each one's unit, a word of its socket's path, and its usual socket. containerd comes last, since Docker brings it.
const KNOWN: [(&str, &str, &str); 3] = [
    ("crio", "crio", "/var/run/crio/crio.sock"),
    ("cri-docker", "docker", "/var/run/cri-dockerd.sock"),
    ("containerd", "containerd", CONTAINERD_SOCKET),
];

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Runtime {
    /// Its unit without `.service`: `containerd`, `crio` or `cri-docker`. Empty for another.
    pub name: String,
    /// A path, without `unix://`.
    pub socket: String,
    /// containerd and the programs that go with it, as far as they are there. Empty for another runtime.
    pub programs: BTreeMap<Program, Installed>,
    /// `None` also for one that Quorate installed.
    pub version: Option<Version>,
    /// containerd's, if the file exists.
    pub config_path: Option<String>,
    /// `systemd` or `cgroupfs`; `None` if the files do not tell.
    pub cgroup_driver: Option<String>,
    pub sandbox_image: Option<String>,
    /// containerd's configuration turns off the plugin that a kubelet talks to, as Docker's package does.
    pub cri_disabled: bool,
    pub pulling: super::Pulling,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Installed {
    pub path: String,
    /// Only the first program of each package is asked.
    pub version: Option<Version>,
}

impl Runtime {
    pub(super) fn read(disk: &dyn Disk, kubelet: Option<&Kubelet>) -> Option<Self> {
        let instance = || parse_yaml(&disk.read("/var/lib/kubelet/instance-config.yaml")?);
        let named =
            kubelet.and_then(|kubelet| kubelet.setting("container-runtime-endpoint", "/containerRuntimeEndpoint"));
        let named = (named.filter(|endpoint| !endpoint.is_empty()).map(str::to_owned))
            .or_else(|| Some(instance()?["containerRuntimeEndpoint"].as_str()?.to_owned()))
            .map(|endpoint| endpoint.trim_start_matches("unix://").to_owned());
        let mut candidates = KNOWN.iter().filter(|(_, word, _)| named.as_ref().is_none_or(|path| path.contains(word)));
        let installed = candidates
            .find_map(|&(name, _, socket)| Some((name, socket, Unit::read(disk, &format!("{name}.service"))?)));
        let Some((name, usual, unit)) = installed else {
            return named.filter(|socket| disk.exists(socket)).map(|socket| Self { socket, ..Self::default() });
        };
        let program = unit.program(disk);
        let mut runtime = Self {
            name: name.to_owned(),
            socket: named.unwrap_or_else(|| usual.to_owned()),
            version: disk.version_text(&program).and_then(|text| version_in(&text)),
            ..Self::default()
        };
        match name {
            "containerd" => {
                runtime.read_containerd(disk, &unit);
                runtime.find_programs(disk, program);
            }
            "crio" => {
                let parts = disk.list("/etc/crio/crio.conf.d").into_iter().map(|file| format!("crio.conf.d/{file}"));
                let files = ["crio.conf".to_owned()].into_iter().chain(parts);
                let files: Vec<Value> =
                    files.filter_map(|file| disk.read(&format!("/etc/crio/{file}"))).map(|text| parse(&text)).collect();
                let last =
                    files.iter().flat_map(|file| values(file, "cgroup_manager")).filter_map(Value::as_str).next_back();
                runtime.cgroup_driver = Some(last.unwrap_or("systemd").to_owned());
            }
            _ => {}
        }
        Some(runtime)
    }

    /// containerd finds its shim and runc on the path.
    fn find_programs(&mut self, disk: &dyn Disk, containerd: String) {
        self.programs.insert(Program::Containerd, Installed { path: containerd, version: self.version });
        for program in [Program::ContainerdShim, Program::Ctr, Program::Runc].into_iter().chain(Program::CNI) {
            let path = match program.is_cni() {
                true => Some(program.host_path()).filter(|path| disk.exists(path)),
                false => find_program(disk, program.file_name()),
            };
            let Some(path) = path else { continue };
            let text = [Program::Runc, Program::Bridge].contains(&program).then(|| disk.version_text(&path)).flatten();
            // The next lines have the versions of specifications.
            let version = text.and_then(|text| version_in(text.lines().next()?));
            self.programs.insert(program, Installed { path, version });
        }
    }

    fn read_containerd(&mut self, disk: &dyn Disk, unit: &Unit) {
        let flags = parse_flags(&unit.command);
        let path = flags.get("config").or(flags.get("c")).map_or("/etc/containerd/config.toml", String::as_str);
        let text = disk.read(path);
        self.config_path = text.is_some().then(|| path.to_owned());
        let text = text.unwrap_or_default();
        let config = parse(&text);
        let systemd = values(&config, "SystemdCgroup");
        // An imported file may set it.
        if !systemd.is_empty() || texts(&config, "imports").next().is_none() {
            let driver = if systemd.iter().any(|value| value.as_bool() == Some(true)) { "systemd" } else { "cgroupfs" };
            self.cgroup_driver = Some(driver.to_owned());
        }
        self.pulling = super::Pulling::read(disk, &text, &unit.env);
        let named = ["sandbox_image", "sandbox"].into_iter().flat_map(|key| values(&config, key));
        self.sandbox_image = named.into_iter().find_map(Value::as_str).map(str::to_owned);
        self.cri_disabled = texts(&config, "disabled_plugins").any(|plugin| plugin.ends_with("cri"));
    }
}

/// The values of a key, in whichever table.
fn values<'a>(table: &'a Value, key: &str) -> Vec<&'a Value> {
    let entries = table.as_table().into_iter().flatten();
    entries.flat_map(|(name, value)| if name == key { vec![value] } else { values(value, key) }).collect()
}
