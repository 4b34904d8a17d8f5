//! What becomes of everything but the flags and the kubelet's fields.

use quorate_model::base::{API_PORT, CLUSTER_CA, NodeName, Role, list};
use quorate_model::cluster::{EtcdLayout, Settings};
use quorate_model::observed::KUBEADM_CONFIG;
use quorate_model::observed::{AdoptedHost, Setting, Verdict};

use super::Evidence;

pub fn of(evidence: &Evidence, settings: &Settings) -> Vec<Setting> {
    let mut report = Vec::new();
    let mut add = |verdict, name: &str, note: String| report.push(Setting { verdict, name: name.to_owned(), note });
    let (versions, has_api) = (settings.versions, evidence.object(KUBEADM_CONFIG).is_some());
    let has_pods = !evidence.pod_ranges().is_empty();
    let carried = [
        ("kubernetes.version", Some(versions.kubernetes.to_string())),
        ("etcd.version", evidence.etcd_version().map(|version| version.to_string())),
        ("dns.version", evidence.dns_version().map(|version| version.to_string())),
        ("dns.domain", Some(settings.dns_domain.clone())),
        ("images.repository", settings.images.repository.clone()),
        ("network.pods", has_pods.then(|| list(settings.pod_ranges()))),
        ("network.services", Some(list(settings.service_ranges()))),
        ("network.kubeProxy", has_api.then(|| format!("{:?}", settings.kube_proxy).to_lowercase())),
        ("endpoint", settings.endpoint.as_ref().map(|endpoint| endpoint.authority())),
        ("endpoint.extraNames", (!settings.extra_names.is_empty()).then(|| list(&settings.extra_names))),
    ];
    for (name, value) in carried.into_iter().filter_map(|(name, value)| Some((name, value?))) {
        add(Verdict::Carried, name, value);
    }

    add(Verdict::LeftAlone, "network.plugin", "the pod network stays yours, so the file says none".to_owned());
    add(Verdict::LeftAlone, "add-ons", "CoreDNS's configuration and all else in the cluster".to_owned());
    add(Verdict::LeftAlone, "labels and taints", "those that the file does not name".to_owned());
    add(Verdict::LeftAlone, "hostPolicy", "firewalls, SELinux and swap change only if you write it".to_owned());
    match settings.etcd_layout {
        EtcdLayout::Other => add(Verdict::LeftAlone, "etcd", "Quorate can add no member to it".to_owned()),
        layout => add(Verdict::LeftAlone, "etcd", format!("it runs as {layout}, and so will new members")),
    }
    for (name, found) in evidence.hosts.iter().filter(|(_, found)| !found.roles.is_empty()) {
        let installation = &found.installation;
        for pod in &installation.other_pods {
            add(Verdict::LeftAlone, &format!("static pod {}", pod.name), pod.path.clone());
        }
        if let Some(kubelet) = installation.kubelet.as_ref().filter(|kubelet| !found.owns(&kubelet.program)) {
            add(Verdict::LeftAlone, "kubelet", format!("{}, its unit and its flags", kubelet.program));
        }
        if let Some(runtime) = installation.runtime.as_ref().filter(|runtime| runtime.version.is_some()) {
            add(Verdict::LeftAlone, "container runtime", format!("{} and its configuration", runtime.name));
        }
        for (what, why) in obstacles(name, found) {
            add(Verdict::Blocking, &what, why);
        }
    }
    if evidence.with_role(Role::Etcd).next().is_none() && evidence.observed.unreachable.is_empty() {
        let planes = evidence.with_role(Role::ControlPlane).flat_map(|(_, found)| found.installation.etcd_servers());
        let servers: std::collections::BTreeSet<&str> = planes.collect();
        add(Verdict::Blocking, "etcd's hosts", format!("none of the hosts runs {}", list(servers)));
    }
    report
}

/// What Quorate relies on, and this member lacks.
fn obstacles(name: &NodeName, found: &AdoptedHost) -> Vec<(String, String)> {
    let (installation, mut obstacles) = (&found.installation, Vec::new());
    if found.is_node() && !installation.traces.contains(CLUSTER_CA) {
        let folder = installation.pki_dir.clone().unwrap_or_default();
        obstacles.push((format!("certificates on {name}"), format!("link /etc/kubernetes/pki to {folder}")));
    }
    for (pod, manifest) in installation.control_plane.iter().filter(|(pod, own)| own.path != pod.manifest_path()) {
        obstacles.push((format!("{pod} on {name}"), format!("move {} to {}", manifest.path, pod.manifest_path())));
    }
    let port = installation.api_server().and_then(|manifest| manifest.flags.get("secure-port"));
    if let Some(port) = port.filter(|port| **port != API_PORT.to_string()) {
        obstacles.push((format!("kube-apiserver on {name}"), format!("it listens on {port}, not on {API_PORT}")));
    }
    obstacles
}
