//! Files, kernel settings, hooks and runtimes of the cluster, its groups and its hosts; volumes; search domains.

use std::collections::{BTreeMap, BTreeSet};

use quorate_model::base::*;
use quorate_model::cluster::host_policy::NETWORK_MANAGER_FILE;
use quorate_model::cluster::{CONTAINERD_CONFIG, Extras, REGISTRIES_DIR, Settings};
use quorate_model::spec::{FileSpec, Hook, Layer, Origins, Spec};

use super::is_plain;
use super::settings_fields::{MAX_FILE_BYTES, data_dir_fault, is_credential, is_within, plain_path_fault};
use crate::render::KERNEL_FILES;

/// It reaches the shell as a variable, of which Linux takes 128 KiB.
const MAX_HOOK_BYTES: usize = 64 << 10;

/// A field, what is wrong with it, and the fix.
type Fault = (String, &'static str, &'static str);

pub fn findings(spec: &Spec, origins: &Origins) -> Vec<Finding> {
    let of_layer = |(start, layer): (String, Layer)| {
        let faults = [runtime(layer, start.is_empty()), kernel(layer), files_and_hooks(layer)].concat();
        faults.into_iter().map(move |(field, fault, fix)| (format!("{start}{field}"), fault, fix))
    };
    let finding =
        |(field, fault, fix): Fault| Code::InvalidSetting.error(format!("{} {fault}", origins.describe(&field)), fix);
    spec.layers().flat_map(of_layer).chain(volumes(spec)).chain(search_domains(spec)).map(finding).collect()
}

fn runtime(layer: Layer, is_clusters: bool) -> Vec<Fault> {
    let (own, mut faults) = (layer.containerd, Vec::new());
    let mut refuse = |field: &str, fault, fix| faults.push((format!("containerd.{field}"), fault, fix));
    if own.version.is_some() && !is_clusters {
        refuse("version", "is the same on every host", "move it to the top of the file");
    }
    if let Some(fault) =
        own.root.as_deref().filter(|root| root.trim_end_matches('/') != CONTAINERD_DIR).and_then(data_dir_fault)
    {
        refuse("root", fault, "name a folder that holds nothing else, such as /data/containerd");
    }
    let extras = Extras::of(layer, Extras::default());
    if ["version", "imports", "root", "state"].iter().any(|key| extras.containerd.contains_key(*key))
        || extras.containerd.get("grpc").is_some_and(|grpc| grpc.get("address").is_some())
    {
        refuse(
            "config",
            "sets `version`, `imports`, `root`, `state` or `grpc.address`, on which Quorate relies",
            "remove that; the folder for images is `containerd.root`",
        );
    }
    if !extras.fits_toml() {
        refuse(
            "config",
            "or a runtime's options cannot be written as TOML",
            "take out any empty item, and any number above 2^63",
        );
    }
    for name in extras.runtimes.keys().filter(|name| !super::addons::is_label(name, 63)) {
        refuse(
            &format!("runtimes.{name}"),
            "cannot be the name of a RuntimeClass",
            "use lower-case letters, digits and '-'",
        );
    }
    if extras.runtimes.values().filter(|runtime| runtime.default == Some(true)).count() > 1 {
        refuse("runtimes", "has more than one default", "keep only one");
    }
    faults
}

fn kernel(layer: Layer) -> Vec<Fault> {
    const NEEDED: [&str; 3] =
        ["net.ipv4.ip_forward", "net.ipv4.conf.all.forwarding", "net.bridge.bridge-nf-call-iptables"];
    const KUBELETS: [(&str, &str); 4] = [
        ("vm.overcommit_memory", "1"),
        ("vm.panic_on_oom", "0"),
        ("kernel.panic", "10"),
        ("kernel.panic_on_oops", "1"),
    ];
    let sysctl = |(key, value): (&String, &String)| {
        let is_part =
            |part: &str| part.starts_with(|first: char| first.is_ascii_alphanumeric()) && is_plain(part, "-_/");
        let (fault, fix) = if !key.contains('.') || !key.split('.').all(is_part) {
            ("is not the name of a sysctl", "write it with dots, as in vm.max_map_count")
        } else if value.trim().is_empty() || value.trim().contains(|letter: char| letter.is_control() && letter != '\t')
        {
            ("is empty, or has several lines", "write the value as `sysctl` prints it")
        } else if NEEDED.contains(&key.as_str()) && value.trim() != "1" {
            ("would cut pods off", "remove it")
        } else if KUBELETS.iter().any(|(own, wanted)| key == own && value.trim() != *wanted) {
            ("is set back by the kubelet whenever it starts", "remove it")
        } else {
            return None;
        };
        Some((format!("sysctls.{key}"), fault, fix))
    };
    let is_module =
        |name: &String| name.starts_with(|first: char| first.is_ascii_alphanumeric()) && is_plain(name, "-_");
    let module = (!layer.kernel_modules.iter().flatten().all(is_module)).then(|| {
        (
            "kernelModules".to_owned(),
            "has something that is not a module's name",
            "list names as `modprobe` takes them; options go in a file in /etc/modprobe.d",
        )
    });
    layer.sysctls.iter().flatten().filter_map(sysctl).chain(module).collect()
}

/// Whether Quorate writes there itself, or a file would not last.
fn is_taken(path: &str) -> bool {
    let folders = [
        "/dev",
        "/proc",
        "/run",
        "/sys",
        "/var/run",
        NETWORK_MANAGER_FILE,
        "/etc/quorate",
        REGISTRIES_DIR,
        STATE_DIR,
        CONTAINERD_DIR,
        ETCD_DATA_DIR,
        "/var/lib/kubelet/pki",
        DAEMON,
        HELM,
        CONTAINERD_CONFIG,
        KUBELET_CONFIG,
        KUBELET_FLAGS,
        KUBE_VIP_MANIFEST,
    ];
    let programs = Program::RUNTIME
        .into_iter()
        .chain(Program::CNI)
        .chain(Program::ETCD)
        .chain([Program::Kubelet, Program::Kubectl])
        .map(Program::host_path);
    let units = Service::ALL.into_iter().flat_map(Service::units).map(|unit| format!("{UNIT_DIR}/{unit}"));
    let mut all = folders
        .into_iter()
        .chain(KERNEL_FILES)
        .map(str::to_owned)
        .chain(programs)
        .chain(units)
        .chain(StaticPod::ALL.map(StaticPod::manifest_path));
    is_credential(path)
        || is_within(CONTAINERD_DROP_INS, path)
        || all.any(|own| is_within(path, &own) || is_within(&own, path))
}

fn files_and_hooks(layer: Layer) -> Vec<Fault> {
    let file = |(path, file): (&String, &FileSpec)| {
        let (fault, fix) = match plain_path_fault(path) {
            Some(fault) => (fault, "write the whole path, as in /etc/motd"),
            None if is_taken(path) => {
                ("belongs to the system or to Quorate", "choose another path; a unit or containerd takes a drop-in")
            }
            None if file.text.is_some() == file.from.is_some() => {
                ("needs either `text` or `from`", "write one of them")
            }
            None if file.mode.is_some() && file.mode().is_none() => {
                ("has a `mode` that is not from 0000 to 0777", "write it in octal, as in 0644")
            }
            None if file.text.as_ref().is_some_and(|text| text.len() > MAX_FILE_BYTES) => {
                ("is over the limit of 512 KiB", "make it smaller")
            }
            None => return None,
        };
        Some((format!("files.{path}"), fault, fix))
    };
    let hook = |(hook, text): (&Hook, &String)| {
        let fault = if text.len() > MAX_HOOK_BYTES || text.contains('\0') {
            "is over the limit of 64 KiB, or is not text"
        } else if text.starts_with("#!") && text.lines().next().is_some_and(|line| !line.trim_end().ends_with("/sh")) {
            "names another program than `sh`, which runs every hook"
        } else {
            return None;
        };
        Some((format!("hooks.{hook}"), fault, "put the script in `files`, and call it"))
    };
    layer.files.iter().flatten().filter_map(file).chain(layer.hooks.iter().flatten().filter_map(hook)).collect()
}

/// What shows only beside the other settings, or once the files that `from` names are read.
pub fn resolved_findings(spec: &Spec, origins: &Origins, settings: &Settings) -> Vec<Finding> {
    let overlaps = |one: &str, other: &str| is_within(one, other) || is_within(other, one);
    let roots = BTreeSet::from_iter(spec.layers().filter_map(|(_, layer)| layer.containerd.root.as_deref()));
    let paths = BTreeSet::from_iter(spec.layers().flat_map(|(_, layer)| layer.files.iter().flat_map(BTreeMap::keys)));
    let readers = StaticPod::ALL.map(|pod| settings.overrides(pod)).into_iter().chain([&settings.tuning.etcd]);
    let theirs = Vec::from_iter(readers.flat_map(|own| &own.files).map(String::as_str));
    let backups = spec.backups.as_ref().and_then(|backups| backups.directory.as_deref());
    let has_ipv6 = settings.pod_ranges().iter().any(|range| range.addr().is_ipv6());
    let mut findings = Vec::new();
    for (start, layer) in spec.layers() {
        let mut refuse = |field: String, fault: &str, fix: &str| {
            let message = format!("{} {fault}", origins.describe(&format!("{start}{field}")));
            findings.push(Code::InvalidSetting.error(message, fix));
        };
        for (path, file) in layer.files.iter().flatten().filter(|(path, _)| !is_taken(path)) {
            let (field, folder) = (format!("files.{path}"), format!("{path}/"));
            let mut taken = theirs.iter().chain(&roots).copied().chain([settings.etcd_data_dir()]);
            let is_toml = |text: &String| text.parse::<toml::Table>().is_ok();
            if taken.any(|other| overlaps(path, other.trim_end_matches('/'))) {
                refuse(field, "is a component's file, or in a data folder", "give it a path of its own");
            } else if paths.range::<&String, _>(&folder..).next().is_some_and(|other| other.starts_with(&folder)) {
                refuse(field, "is both a file and the folder of another", "give it a path of its own");
            } else if is_within(path, CONTAINERD_DROP_INS) && path.ends_with(".toml") && !file.text.iter().all(is_toml)
            {
                refuse(field, "is not TOML, so containerd would not start", "mend its text");
            }
        }
        if let Some(root) = layer.containerd.root.as_deref().map(|root| root.trim_end_matches('/'))
            && data_dir_fault(root).is_none()
            && backups.into_iter().chain([settings.etcd_data_dir()]).any(|other| overlaps(root, other))
        {
            refuse("containerd.root".into(), "shares its folder with etcd or the backups", "give it one of its own");
        }
        for (key, wanted) in [("net.ipv6.conf.all.forwarding", "1"), ("net.ipv6.conf.all.disable_ipv6", "0")] {
            if has_ipv6 && layer.sysctls.as_ref().and_then(|own| own.get(key)).is_some_and(|own| own.trim() != wanted) {
                refuse(format!("sysctls.{key}"), "would cut pods off", "remove it");
            }
        }
    }
    findings
}

fn volumes(spec: &Spec) -> Vec<Fault> {
    let mut faults = Vec::new();
    for (section, own) in [
        ("apiServer", &spec.api_server),
        ("controllerManager", &spec.controller_manager),
        ("scheduler", &spec.scheduler),
    ] {
        let mut seen = BTreeSet::from([PKI_DIR, AUDIT_DIR, "/etc/ssl/certs"]);
        for volume in own.volumes.iter().flatten() {
            let at = volume.mount_path.as_ref().unwrap_or(&volume.path).trim_end_matches('/');
            if [&volume.path, at]
                .iter()
                .any(|path| !path.starts_with('/') || path.contains([':', '\n']) || path.contains(".."))
            {
                faults.push((
                    format!("{section}.volumes"),
                    "has a path that is not plain and absolute",
                    "write it as in /var/run/kms",
                ));
            } else if !seen.insert(at) {
                faults.push((
                    format!("{section}.volumes"),
                    "has a path at which the pod has a volume already",
                    "remove it, or give it another `mountPath`",
                ));
            }
        }
    }
    faults
}

/// The kubelet takes 32, with three of the cluster's own.
fn search_domains(spec: &Spec) -> Option<Fault> {
    let domains = spec.dns.search_domains.as_ref()?;
    let is_domain = |text: &String| {
        text.len() <= 253
            && text.trim_end_matches('.').split('.').all(|label| !label.is_empty() && is_plain(label, "-_"))
    };
    (domains.len() > 29 || !domains.iter().all(is_domain)).then(|| {
        ("dns.searchDomains".to_owned(), "is not a list of at most 29 domains", "write them as in [corp.example.org]")
    })
}
