//! What others have put where Quorate's own things would go. It is reported, and never reused or deleted.

use quorate_model::base::layout::*;
use quorate_model::base::{CLUSTER_FOLDERS, Code, EPOCH_PORT, Finding, Program, Service};
use quorate_model::cluster::{Cluster, Host};
use quorate_model::observed::{Facts, Inspection};
use quorate_model::spec::Plugin;

use crate::render::desired::DesiredState;

pub fn findings(
    cluster: &Cluster,
    host: &Host,
    desired: &DesiredState,
    facts: &Facts,
    seen: &Inspection,
) -> Vec<Finding> {
    let name = &host.name;
    let things = things(cluster, host, desired, facts, seen);
    let mut findings = Vec::new();
    let is_foreign = !things.is_empty();
    if is_foreign {
        let message = format!("{name} holds parts of another installation");
        let fix =
            "remove them with the tool that made them, or move them away; Quorate neither reuses nor deletes them";
        findings.push(Code::ForeignState.error(message, fix).on(name).details(things));
    }
    let taken = |(port, user): (u16, &str)| {
        let holder = facts.listening.get(&port)?.as_deref().unwrap_or("another program");
        let message = format!("{holder} listens on {port}/tcp of {name}, which {user} needs");
        let fix = format!("stop that program, or move it off port {port}");
        // The other installation's own servers are not a second fault.
        let is_part_of_it = is_foreign && (holder.starts_with("kube") || holder == "etcd");
        (!is_part_of_it).then(|| Code::PortInUse.error(message, fix).on(name))
    };
    findings.extend(ports_to_open(desired, facts).into_iter().filter_map(taken));
    findings
}

/// Programs of which any version serves, so that the host's own copy is left in place.
fn may_be_theirs(program: Program) -> bool {
    program.is_cni() || matches!(program, Program::Kubectl | Program::Etcdctl | Program::Etcdutl)
}

fn things(cluster: &Cluster, host: &Host, desired: &DesiredState, facts: &Facts, seen: &Inspection) -> Vec<String> {
    let owned = facts.record.as_ref().map(|record| &record.owned);
    let owns_tree = |path: &str| owned.is_some_and(|owned| owned.trees.contains(path));
    let extras = cluster.settings.extras_for(host);
    // Left-over data in these would override the new cluster's.
    let mut folders: Vec<&str> = [cluster.settings.etcd_data_dir(), KUBELET_DIR, extras.containerd_root()]
        .into_iter()
        .filter(|path| desired.trees.contains(*path) && !owns_tree(path))
        .collect();
    if owned.is_none() {
        folders.extend(CLUSTER_FOLDERS);
    }
    let is_kubeconfig = |path: &str| owned.is_none() && path.starts_with(KUBERNETES_DIR) && path.ends_with(".conf");
    let has_own_network = cluster.settings.plugin == Plugin::Direct || cluster.settings.network_chart().is_some();
    let gets_network = host.is_node() && has_own_network && !owns_tree(KUBELET_DIR);
    let is_other_network = |path: &str| {
        gets_network
            && path.starts_with(CNI_CONFIG_DIR)
            && [".conf", ".conflist", ".json"].iter().any(|end| path.ends_with(end))
    };
    let configs = seen.listed.iter().filter(|path| is_kubeconfig(path) || is_other_network(path));
    let folders =
        folders.into_iter().filter(|path| seen.present.contains(*path)).map(|path| format!("{path} is not empty"));

    let programs =
        desired.programs.iter().filter(|program| !may_be_theirs(**program)).map(|program| program.host_path());
    let units = desired.services.keys().filter_map(|service| Some(facts.services.get(service)?.unit_path.clone()));
    let files = programs.filter(|path| seen.present.contains(path)).chain(units).chain(
        seen.files
            .keys()
            .filter(|path| !desired.host_files.iter().any(|file| file.path == **path))
            .chain(configs)
            .cloned(),
    );
    let files: std::collections::BTreeSet<String> = files.filter(|path| !facts.owns_file(path)).collect();
    folders.chain(files.into_iter().map(|path| format!("{path} exists"))).collect()
}

/// The ports of those parts that Quorate has not yet started on the host.
fn ports_to_open(desired: &DesiredState, facts: &Facts) -> Vec<(u16, &'static str)> {
    let started = |service| facts.record.as_ref().is_some_and(|record| record.owned.services.contains(service));
    let of_service = |service: &Service| -> &[u16] {
        match service {
            Service::Etcd => &[ETCD_CLIENT_PORT, ETCD_PEER_PORT, ETCD_METRICS_PORT],
            Service::Kubelet => &[KUBELET_PORT, 10248],
            Service::Quorate => &[BALANCER_PORT, EPOCH_PORT],
            Service::Containerd => &[],
        }
    };
    let services = desired.services.keys().filter(|service| !started(service));
    let pods = desired.manifests.keys().filter(|pod| !facts.owns_file(&pod.manifest_path()));
    let services = services.flat_map(|service| of_service(service).iter().map(|port| (*port, service.name())));
    services.chain(pods.map(|pod| (pod.port(), pod.name()))).collect()
}
