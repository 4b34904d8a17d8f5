//! What a joiner takes from the hosts that are there: manifests, the files that they name, and the kubelet's
//! configuration.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use quorate_model::base::json::{items, merge_patch};
use quorate_model::base::{
    Code, File, Finding, KUBELET_CONFIG, KUBELET_FLAGS, KUBELET_KUBECONFIG, NOTICE, NodeName, PKI_DIR, SHARED_KEYS,
    StaticPod, is_loopback, list, yaml,
};
use quorate_model::cluster::{Host, Maker};
use quorate_model::observed::installation::host_of;
use quorate_model::observed::{AdoptedHost, Installation, Volume, balancer_url, parse_yaml};
use quorate_model::rpc::SOCKET;
use serde_json::{Value, json};

use super::merge::{container, container_mut, flags, merge_pod, set_flag, with_one_command};
use super::objects::{self, KUBELET_CONFIG_MAP};
use crate::render::adopted::{Fit, Fitting, insisted, paths_of};
use crate::render::desired::DesiredState;

/// The API server's flags that describe its own host.
pub const OWN_FLAGS: [&str; 5] = ["advertise-address", "etcd-servers", "etcd-cafile", "etcd-certfile", "etcd-keyfile"];
const ETCD_CLIENT_FLAGS: [&str; 3] = ["etcd-cafile", "etcd-certfile", "etcd-keyfile"];
/// The kubelet's fields that describe one host.
const OWN_FIELDS: [&str; 6] =
    ["containerRuntimeEndpoint", "podCIDR", "providerID", "registerWithTaints", "tlsCertFile", "tlsPrivateKeyFile"];
const USUAL_RESOLVERS: [&str; 2] = ["/etc/resolv.conf", "/run/systemd/resolve/resolv.conf"];
const DROP_IN: &str = "/etc/systemd/system/kubelet.service.d/20-quorate.conf";

/// Files to copy from a peer. They may be secret, so they are never part of a plan.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Inheritance {
    pub from: NodeName,
    /// From the path on the peer to the path on the joiner.
    pub files: BTreeMap<String, String>,
}

/// The host's files that its control plane reads, and the mounts through which those may name further ones.
pub fn named_files(installation: &Installation) -> (BTreeSet<String>, Vec<Volume>) {
    let (mut paths, mut mounts) = (BTreeSet::new(), Vec::new());
    for manifest in installation.control_plane.values() {
        let is_output = |word: &&String| {
            let flag = word.split('=').next().unwrap_or_default();
            ["-dir", "log-path", "log-file"].iter().any(|end| flag.ends_with(end))
        };
        let words = manifest.command.iter().filter(|word| !is_output(word)).map(String::as_str);
        let values = words.chain(manifest.env.values().map(|value| value.expose()));
        let parts = values.flat_map(|value| value.split(['=', ',', ':'])).filter(|part| part.starts_with('/'));
        paths.extend(parts.filter_map(|path| manifest.host_path(path)));
        let single = manifest.volumes.iter().filter(|volume| volume.kind == "File" && volume.read_only);
        paths.extend(single.map(|volume| volume.host_path.clone()));
        mounts.extend(manifest.volumes.iter().cloned());
    }
    (paths, mounts)
}

/// A joiner keeps its certificates in kubeadm's folder, wherever the peer has them.
pub fn on_joiner(peer: &Installation, text: &str) -> String {
    match peer.pki_dir.as_deref().filter(|folder| *folder != PKI_DIR) {
        Some(folder) if text == folder => PKI_DIR.to_owned(),
        Some(folder) => text.replace(&format!("{folder}/"), &format!("{PKI_DIR}/")),
        None => text.to_owned(),
    }
}

fn peers<'a>(fitting: &Fitting<'a>) -> impl Iterator<Item = (&'a NodeName, &'a AdoptedHost)> {
    let own = &fitting.host.name;
    fitting.adoption.control_planes().filter(move |(name, _)| *name != own)
}

fn disagreement(what: &str, host: &Host, details: impl IntoIterator<Item = String>) -> Finding {
    let message = format!("the control planes disagree on {what}, so it is unclear what {} should get", host.name);
    let fix = "make them the same, or settle a flag in the cluster file";
    Code::PeersDisagree.error(message, fix).on(&host.name).details(details)
}

/// The manifest that every peer's amounts to on this host, with the change from `old` to `new`.
pub(super) fn manifest(fitting: &Fitting, pod: StaticPod, old: &Value, new: &Value) -> Result<Value, Box<Finding>> {
    let user = &insisted(&fitting.cluster.settings, pod);
    let inherited = |(name, peer): (&NodeName, &AdoptedHost)| {
        let merged = merge_pod(&peer.installation.control_plane.get(&pod)?.pod(), old, new, user);
        Some((name.clone(), relocated(with_one_command(&merged), fitting, peer, new)))
    };
    let all: Vec<(NodeName, Value)> = peers(fitting).filter_map(inherited).collect();
    let Some(((first, chosen), others)) = all.split_first() else {
        let message = format!("no control plane that answers has a manifest of {pod} to inherit");
        return Err(Code::PeersDisagree.error(message, "bring one back").on(&fitting.host.name).into());
    };
    let settings = |pod: &Value| {
        let (own, flags) = (container(pod), flags(&container(pod)["command"]));
        let mut all: BTreeMap<String, Value> =
            flags.into_iter().map(|(flag, value)| (format!("--{flag}"), value.into())).collect();
        // Any one peer's client of etcd will do.
        all.retain(|flag, _| ETCD_CLIENT_FLAGS[1..].iter().all(|own| *flag != format!("--{own}")));
        all.extend(
            items(&own["env"]).iter().map(|variable| (format!("the variable {}", variable["name"]), variable.clone())),
        );
        all.insert("the image".to_owned(), own["image"].clone());
        all
    };
    let ours = settings(chosen);
    let difference = |(other, theirs): &(NodeName, Value)| {
        let theirs = settings(theirs);
        let names: BTreeSet<&String> =
            ours.keys().chain(theirs.keys()).filter(|name| ours.get(*name) != theirs.get(*name)).collect();
        (!names.is_empty()).then(|| format!("{first} and {other} differ in {}", list(names)))
    };
    let differences: Vec<String> = others.iter().filter_map(difference).collect();
    if differences.is_empty() {
        Ok(chosen.clone())
    } else {
        Err(disagreement(pod.name(), fitting.host, differences).into())
    }
}

/// Only where an address stands for the host itself: elsewhere it may name a service that runs on the peer.
fn relocated(mut pod: Value, fitting: &Fitting, peer: &AdoptedHost, rendered: &Value) -> Value {
    move_paths(&mut pod, &peer.installation);
    let (own, wanted) = (fitting.host.addresses.node_ip().to_string(), flags(&container(rendered)["command"]));
    if let Some(container) = container_mut(&mut pod) {
        let command = container.entry("command").or_insert(Value::Null);
        let is_remote = peer.installation.etcd_servers().into_iter().all(|url| !is_loopback(host_of(url)));
        let is_shared = |flag: &&str| {
            fitting.has_outside_etcd() && (ETCD_CLIENT_FLAGS.contains(flag) || (*flag == "etcd-servers" && is_remote))
        };
        for (flag, value) in
            OWN_FLAGS.into_iter().filter(|flag| !is_shared(flag)).filter_map(|flag| wanted.get_key_value(flag))
        {
            set_flag(command, flag, Some(value));
        }
        if flags(command).get("bind-address").is_some_and(|bound| is_a_hosts_own(bound)) {
            set_flag(command, "bind-address", Some(&own));
        }
        let probes = container.iter_mut().filter(|(field, _)| field.ends_with("Probe"));
        let targets = probes.filter_map(|(_, probe)| probe.as_object_mut()).flat_map(|probe| probe.values_mut());
        for host in targets.filter_map(|target| target.get_mut("host")) {
            if host.as_str().is_some_and(is_a_hosts_own) {
                *host = json!(own);
            }
        }
    }
    // The kubelet would wait for ever for a folder, or a log, that only the peer has.
    let mounts = container(&pod)["volumeMounts"].clone();
    for volume in pod.pointer_mut("/spec/volumes").and_then(Value::as_array_mut).into_iter().flatten() {
        let is_written =
            items(&mounts).iter().any(|mount| mount["name"] == volume["name"] && mount["readOnly"] != true);
        match volume.pointer_mut("/hostPath/type") {
            Some(kind) if *kind == "Directory" => *kind = json!("DirectoryOrCreate"),
            Some(kind) if *kind == "File" && is_written => *kind = json!("FileOrCreate"),
            _ => {}
        }
    }
    if let Some(annotations) = rendered["metadata"].get("annotations") {
        merge_patch(&mut pod, &[("metadata".to_owned(), json!({"annotations": annotations}))].into_iter().collect());
    }
    pod
}

fn is_a_hosts_own(text: &str) -> bool {
    text.parse::<IpAddr>().is_ok_and(|address| !address.is_loopback() && !address.is_unspecified())
}

fn move_paths(value: &mut Value, peer: &Installation) {
    match value {
        Value::String(text) => *text = on_joiner(peer, text),
        Value::Array(items) => items.iter_mut().for_each(|item| move_paths(item, peer)),
        Value::Object(fields) => fields.values_mut().for_each(|field| move_paths(field, peer)),
        _ => {}
    }
}

/// The files that the manifests name, and that the joiner gets in no other way.
pub(super) fn files(fitting: &Fitting, desired: &mut DesiredState) {
    let host = fitting.host;
    let mut provided: BTreeSet<String> = desired.credentials.iter().flat_map(paths_of).collect();
    provided.extend(SHARED_KEYS.map(|name| format!("{PKI_DIR}/{name}")));
    provided.extend(desired.files().map(|file| file.path.clone()));
    // By the joiner's path: each peer that has it, with its own path and digest.
    let mut holders: BTreeMap<String, Vec<(&NodeName, &String, &String)>> = BTreeMap::new();
    for (name, peer) in peers(fitting) {
        let manifest = peer.installation.api_server().filter(|_| !fitting.has_outside_etcd());
        let own: Vec<String> = ETCD_CLIENT_FLAGS.iter().filter_map(|flag| manifest?.file(flag)).collect();
        for (path, digest) in peer.named.iter().filter(|(path, _)| !own.contains(path)) {
            holders.entry(on_joiner(&peer.installation, path)).or_default().push((name, path, digest));
        }
    }
    let mut copies: BTreeMap<&NodeName, BTreeMap<String, String>> = BTreeMap::new();
    for (path, holders) in holders.into_iter().filter(|(path, _)| !provided.contains(path)) {
        let (from, source, digest) = holders[0];
        // Each system keeps its own list of authorities, and each API server may have its own client of etcd.
        let is_each_hosts = host.platform.ca_dirs.iter().any(|folder| path.starts_with(folder))
            || peers(fitting)
                .filter_map(|(_, peer)| peer.installation.api_server())
                .any(|manifest| ETCD_CLIENT_FLAGS[1..].iter().any(|flag| manifest.file(flag).as_ref() == Some(source)));
        let others = holders.iter().filter(|(.., other)| *other != digest && !is_each_hosts);
        let others: Vec<String> =
            others.map(|(other, ..)| format!("{from} and {other} have different copies")).collect();
        match fitting.found.named.get(&path) {
            _ if !others.is_empty() => desired.fit.findings.push(disagreement(&path, host, others)),
            Some(own) if own == digest || is_each_hosts => {}
            Some(_) => {
                let message = format!("{path} on {} is not the one that the control plane on {from} uses", host.name);
                let finding = Code::InheritedFileDiffers.error(message, "move it away; it is then copied");
                desired.fit.findings.push(finding.on(&host.name));
            }
            None if digest == SOCKET => {
                let message = format!("the control plane on {from} uses the socket {path}, which {} lacks", host.name);
                let fix =
                    "run the program behind it there too, such as a KMS plugin, or the API server will not be ready";
                desired.fit.findings.push(Code::InheritedSocket.warning(message, fix).on(&host.name));
            }
            None => drop(copies.entry(from).or_default().insert(source.clone(), path)),
        }
    }
    desired.fit.inherited.extend(copies.into_iter().map(|(from, files)| Inheritance { from: from.clone(), files }));
}

/// A control plane, also for a worker: what one worker has must not reach the next.
fn model<'a>(fitting: &Fitting<'a>) -> Option<(&'a NodeName, &'a AdoptedHost)> {
    fitting.adoption.control_planes().next()
}

/// kubeadm's nodes start from the ConfigMap, and kubespray's from a file of their own. `rendered` fills the gaps.
pub(super) fn kubelet_config(fitting: &Fitting, rendered: &Value, fit: &mut Fit) -> Value {
    let (adoption, mut config) = (fitting.adoption, rendered.clone());
    let Some((peer_name, peer)) = model(fitting) else { return config };
    let mut theirs = objects::document(adoption.objects.as_ref(), KUBELET_CONFIG_MAP, "kubelet");
    if adoption.maker == Maker::Kubespray || !theirs.is_object() {
        theirs = json!(peer.installation.kubelet.as_ref().map(|kubelet| &kubelet.config));
    }
    move_paths(&mut theirs, &peer.installation);
    let mut theirs = theirs.as_object().cloned().unwrap_or_default();
    theirs.retain(|field, value| !OWN_FIELDS.contains(&field.as_str()) && value != "");
    for address in theirs.values_mut().filter(|value| value.as_str().is_some_and(is_a_hosts_own)) {
        *address = json!(fitting.host.addresses.node_ip());
    }
    match theirs.get("resolvConf").and_then(Value::as_str).map(str::to_owned) {
        Some(path) if USUAL_RESOLVERS.contains(&path.as_str()) => drop(theirs.remove("resolvConf")),
        Some(path) => fit.inherited.push(Inheritance { from: peer_name.clone(), files: [(path.clone(), path)].into() }),
        None => {}
    }
    match fitting.found.installation.runtime.as_ref().filter(|_| fitting.found.has_their_runtime()) {
        Some(runtime) => {
            drop(theirs.insert("containerRuntimeEndpoint".into(), json!(format!("unix://{}", runtime.socket))))
        }
        None => drop(theirs.remove("cgroupDriver")),
    }
    merge_patch(&mut config, &theirs);
    config
}

/// Turns Quorate's files for the kubelet into a joiner's.
pub(super) fn kubelet_files(fitting: &Fitting, files: &mut Vec<File>, config: &Value) {
    let first = fitting.adoption.control_planes().find_map(|(_, peer)| peer.addresses);
    let direct = Host { addresses: first.unwrap_or(fitting.host.addresses), ..fitting.host.clone() };
    for file in files.iter_mut() {
        if file.path == KUBELET_CONFIG {
            file.text = yaml::to_string(config);
        } else if file.path == KUBELET_KUBECONFIG && !fitting.is_balanced {
            let server = yaml::to_string(&json!(fitting.cluster.outside_url(&direct)));
            file.text = file.text.replace(&balancer_url(), server.trim_end());
        } else if file.path == KUBELET_FLAGS {
            // `kubeadm upgrade` takes no comment here, and learns the runtime from this flag until it has its own file.
            let has_instance = fitting.cluster.settings.versions.kubernetes.minor >= 34;
            let runtime = config["containerRuntimeEndpoint"].as_str().filter(|_| !has_instance);
            let flag = runtime.map(|socket| format!("--container-runtime-endpoint={socket} ")).unwrap_or_default();
            file.text = file.text.trim_start_matches(NOTICE).replacen('"', &format!("\"{flag}"), 1);
        } else if parse_yaml(&file.text).get("containerRuntimeEndpoint").is_some() {
            file.text = yaml::to_string(&json!({"containerRuntimeEndpoint": config["containerRuntimeEndpoint"]}));
        }
    }
    if let Some(kubelet) = fitting.found.installation.kubelet.as_ref().filter(|_| fitting.found.has_their_kubelet()) {
        files.retain(|file| !file.path.ends_with("/kubelet.service"));
        // The kubelet's package may own a file of that name.
        files.iter_mut().for_each(|file| file.path = file.path.replace("/.kubelet-keep", "/.quorate-keep"));
        // The kubelet's own package starts it with no flags; kubeadm's package adds them.
        if kubelet.flags.is_empty() {
            let text = format!(
                "[Service]\nEnvironmentFile={KUBELET_FLAGS}\nExecStart=\n\
                 ExecStart={} --config={KUBELET_CONFIG} --kubeconfig={KUBELET_KUBECONFIG} $KUBELET_KUBEADM_ARGS\n",
                kubelet.program
            );
            files.push(File { path: DROP_IN.to_owned(), mode: 0o644, text });
        }
    }
}
