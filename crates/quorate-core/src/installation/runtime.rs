//! The container runtime that the kubelet uses, or would use.

use serde::{Deserialize, Serialize};

use super::unit::Unit;
use super::{Disk, Kubelet, parse_flags, parse_yaml, version_in};
use crate::layout::CONTAINERD_SOCKET;
use crate::version::Version;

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
    pub program: Option<String>,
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
            program: Some(program),
            ..Self::default()
        };
        match name {
            "containerd" => runtime.read_containerd(disk, &unit),
            "crio" => {
                let parts = disk.list("/etc/crio/crio.conf.d").into_iter().map(|file| format!("crio.conf.d/{file}"));
                let files = ["crio.conf".to_owned()].into_iter().chain(parts);
                let text: Vec<_> = files.filter_map(|file| disk.read(&format!("/etc/crio/{file}"))).collect();
                runtime.cgroup_driver = values(&text.join("\n"), "cgroup_manager").last().or(Some("systemd".into()));
            }
            _ => {}
        }
        Some(runtime)
    }

    fn read_containerd(&mut self, disk: &dyn Disk, unit: &Unit) {
        let flags = parse_flags(&unit.command);
        let path = flags.get("config").or(flags.get("c")).map_or("/etc/containerd/config.toml", String::as_str);
        let text = disk.read(path);
        self.config_path = text.is_some().then(|| path.to_owned());
        let text = text.unwrap_or_default();
        let systemd: Vec<String> = values(&text, "SystemdCgroup").collect();
        // An imported file may set it.
        if !systemd.is_empty() || values(&text, "imports").all(|list| list == "[]") {
            let driver = if systemd.iter().any(|value| value == "true") { "systemd" } else { "cgroupfs" };
            self.cgroup_driver = Some(driver.to_owned());
        }
        self.pulling = super::Pulling::read(disk, &text, &unit.env);
        self.sandbox_image = values(&text, "sandbox_image").chain(values(&text, "sandbox")).next();
        self.cri_disabled =
            values(&text, "disabled_plugins").any(|list| list.contains("cri\"") || list.contains("cri'"));
    }
}

/// The values of a TOML key, in whichever table, as far as they are on one line.
fn values<'a>(text: &'a str, key: &'a str) -> impl Iterator<Item = String> + 'a {
    text.lines().filter_map(move |line| {
        let (before, after) = line.split('#').next()?.split_once(key)?;
        let value = after.trim_start().strip_prefix('=')?.trim();
        let value = if value.starts_with('[') { value } else { value.split([',', '}']).next()?.trim() };
        let is_whole = !before.ends_with(|letter: char| letter.is_alphanumeric() || letter == '_');
        is_whole.then(|| value.trim_matches(['"', '\'']).to_owned())
    })
}
