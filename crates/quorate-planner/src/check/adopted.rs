//! What stands in the way on an adopted cluster, found before anything is changed.

use quorate_model::base::finding::error_if;
use quorate_model::base::{Code, Finding, KUBELET_CONFIG, KUBELET_FLAGS, KUBELET_KUBECONFIG, NodeName, list};
use quorate_model::cluster::Package;
use quorate_model::cluster::{Cluster, Host, Maker};
use quorate_model::observed::{AdoptedHost, Adoption, Kubelet, NamedFile, Observation, Verdict};

use crate::render::adopted::objects;
use crate::render::adopted::objects::KUBELET_CONFIG_MAP;
use crate::resolve::adopted::callers;

use quorate_model::cluster::releases::{self, KUBELET_SKEW};
const API_FIX: &str = "`quorate doctor HOST` names the cause, and `quorate recover HOST` regains a lost quorum";

/// For an observation, begun at `target`, that shows no cluster of another tool's.
pub fn nothing_to_adopt(observed: &Observation, target: &str) -> Finding {
    let (message, fix) = match observed.running() {
        Some(claim) => (
            format!("Quorate made the cluster {} itself", claim.cluster.name),
            "use its cluster file; if that is lost, `quorate init` with all its hosts writes one",
        ),
        None => (
            format!("no control plane that kubeadm or kubespray has finished was found from {target}"),
            "name a control plane; for a new cluster, run `quorate init`",
        ),
    };
    Code::NothingToAdopt.error(message, fix).on_all(observed.facts.keys())
}

/// What a description lacks when it comes from the disks alone.
pub fn without_api(adoption: &Adoption) -> Option<Finding> {
    let message = "the API does not answer, so the file lacks the workers and the settings that only it knows";
    adoption.objects.is_none().then(|| Code::ApiUnavailable.warning(message, API_FIX))
}

/// Why Quorate changes nothing on this cluster, whatever the file says.
pub fn blockers(observed: &Observation) -> Vec<Finding> {
    let Some(adoption) = &observed.adoption else { return Vec::new() };
    let (version, maker) = (adoption.running.versions.kubernetes, adoption.maker);
    if version < releases::oldest(Package::Kubernetes, version) {
        let message = format!("this cluster runs Kubernetes {version}, and Quorate manages only 1.29 and later");
        let fix =
            format!("upgrade it with {maker} first; `quorate doctor HOST` and `quorate recover HOST` work on it now");
        return vec![Code::ClusterTooOld.error(message, fix).on_all(adoption.control_planes().map(|(name, _)| name))];
    }
    let blocking = adoption.report.iter().filter(|setting| setting.verdict == Verdict::Blocking);
    let lines: Vec<String> = blocking.map(|setting| format!("{}: {}", setting.name, setting.note)).collect();
    let message = format!("Quorate cannot manage this cluster as {maker} left it");
    let finding = Code::CannotAdopt.error(message, "change what is listed; etcd's hosts must be reachable over SSH");
    Vec::from_iter((!lines.is_empty()).then(|| finding.details(lines)))
}

pub fn findings(cluster: &Cluster, observed: &Observation) -> Vec<Finding> {
    let Some(adoption) = &observed.adoption else { return Vec::new() };
    let mut findings = callers::findings(adoption, cluster);
    for (host, found) in cluster.hosts.values().filter_map(|host| Some((host, adoption.hosts.get(&host.name)?))) {
        let Some(kubelet) = found.installation.kubelet.as_ref().filter(|_| host.is_node()) else { continue };
        findings.extend(missing_files(host, found, kubelet));
        if !found.is_node() && found.has_their_kubelet() {
            findings.extend(skew(cluster, host, kubelet));
            findings.extend(unusable_flags(host, kubelet));
        }
    }
    for (host, found) in adoption.joiners(cluster) {
        let name = &host.name;
        if host.is_node() && !found.is_node() {
            findings.extend(unusable_runtime(adoption, host, found));
        }
        if adoption.objects.is_none() && adoption.recorded.is_none() {
            let message = format!("the API does not answer, so {name} cannot learn the cluster's configuration");
            findings.push(Code::ApiUnavailable.error(message, API_FIX).on(name));
        }
    }
    findings
}

/// A member runs on, though it starts no new pod. A joiner would fail halfway.
fn missing_files(host: &Host, found: &AdoptedHost, kubelet: &Kubelet) -> Vec<Finding> {
    let name = &host.name;
    let is_written =
        |file: &&NamedFile| !found.is_node() && [KUBELET_CONFIG, KUBELET_FLAGS].contains(&file.path.as_str());
    let finding = |NamedFile { path, setting, source, .. }: &NamedFile| {
        let message = format!("the kubelet on {name} needs {path}, which does not exist");
        let fix = format!("put the file back, or take {setting} out of {source}");
        let finding = error_if(found.is_joining(host), Code::KubeletFileMissing.error(message, fix));
        finding.on(name).detail(format!("{setting} in {source} names it"))
    };
    kubelet.missing_files().filter(|file| !is_written(file)).map(finding).collect()
}

fn skew(cluster: &Cluster, host: &Host, kubelet: &Kubelet) -> Option<Finding> {
    let (own, wanted, name) = (kubelet.version?, cluster.settings.versions.kubernetes, &host.name);
    let message = format!("{} on {name} is {own}, which cannot join a cluster of {wanted}", kubelet.program);
    let fix = format!("install the kubelet of {wanted} there, or remove it and its unit so that Quorate installs one");
    (own.minor > wanted.minor || own.minor + KUBELET_SKEW < wanted.minor)
        .then(|| Code::KubeletSkew.error(message, fix).on(name))
}

/// The operator's flags come after Quorate's, and win.
fn unusable_flags(host: &Host, kubelet: &Kubelet) -> Option<Finding> {
    let (name, flag) = (&host.name, |flag: &str| kubelet.flags.get(flag).map(String::as_str));
    let address = host.addresses.node_ip().to_string();
    let is_plain = kubelet.flags.is_empty();
    let rules = [
        (is_plain || flag("config") == Some(KUBELET_CONFIG), format!("--config={KUBELET_CONFIG}")),
        (is_plain || flag("kubeconfig") == Some(KUBELET_KUBECONFIG), format!("--kubeconfig={KUBELET_KUBECONFIG}")),
        (
            is_plain || kubelet.env_files.iter().any(|path| path == KUBELET_FLAGS),
            format!("the flags in {KUBELET_FLAGS}"),
        ),
        (flag("node-ip").is_none_or(|own| own.split(',').next() == Some(&address)), format!("--node-ip={address}")),
        (
            flag("hostname-override").is_none_or(|own| own.eq_ignore_ascii_case(name.as_str())),
            format!("--hostname-override={name}"),
        ),
    ];
    let lacking: Vec<String> = rules.into_iter().filter(|(holds, _)| !holds).map(|(_, wanted)| wanted).collect();
    let message = format!("the kubelet that is installed on {name} would not start with {}", list(&lacking));
    let fix =
        format!("change {} or its drop-ins, or remove the kubelet so that Quorate installs one", kubelet.unit_path);
    (!lacking.is_empty()).then(|| Code::KubeletUnusable.error(message, fix).on(name))
}

fn unusable_runtime(adoption: &Adoption, host: &Host, found: &AdoptedHost) -> Option<Finding> {
    let (runtime, name) = (found.installation.runtime.as_ref().filter(|_| found.has_their_runtime())?, &host.name);
    let config = objects::document(adoption.objects.as_ref(), KUBELET_CONFIG_MAP, "kubelet");
    let wanted = config["cgroupDriver"].as_str().unwrap_or("systemd");
    let place = runtime.config_path.as_deref().unwrap_or("its configuration");
    let (fault, fix) = match runtime.cgroup_driver.as_deref() {
        _ if runtime.cri_disabled => {
            ("has its CRI plugin turned off".to_owned(), "take `cri` out of `disabled_plugins`".to_owned())
        }
        Some(own) if own != wanted => (
            format!("uses the cgroup driver {own}, and the cluster's kubelets use {wanted}"),
            format!("set the driver (for containerd, `SystemdCgroup = {}`)", wanted == "systemd"),
        ),
        _ => return None,
    };
    let message = format!("{} on {name} {fault}", runtime.name);
    Some(Code::RuntimeUnusable.error(message, format!("{fix} in {place}, and restart it")).on(name))
}

/// What stays on hosts that the other tool joined, once Quorate has removed its own.
pub fn leftovers<'a>(observed: &Observation, hosts: impl IntoIterator<Item = &'a NodeName>) -> Option<String> {
    let adoption = observed.adoption.as_ref()?;
    let is_theirs = |name: &&NodeName| adoption.hosts.get(*name).is_some_and(AdoptedHost::is_theirs);
    let hosts: Vec<&NodeName> = hosts.into_iter().filter(is_theirs).collect();
    let tool = if adoption.maker == Maker::Kubespray { "kubespray's reset.yml" } else { "`kubeadm reset`" };
    let what = "its programs, keys, manifests, containers and any etcd data";
    (!hosts.is_empty())
        .then(|| format!("What {} put on {} is left: {what}. {tool} removes that.", adoption.maker, list(hosts)))
}
