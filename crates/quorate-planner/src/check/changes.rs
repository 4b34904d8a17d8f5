//! Changes that a running cluster cannot take.

use std::fmt::Display;

use quorate_model::base::{Code, Finding, Role, Service, StaticPod};
use quorate_model::cluster::tuning::size;
use quorate_model::cluster::{Cluster, Host, QUOTA_FLAG, Settings};
use quorate_model::observed::Observation;
use quorate_model::spec::Origins;

pub fn findings(cluster: &Cluster, origins: &Origins, observed: &Observation) -> Vec<Finding> {
    let told = observed.as_told();
    let lost_roles = cluster.hosts.values().filter_map(|host| lost_role(host, origins, &told));
    let Some(running) = observed.running() else { return lost_roles.collect() };
    let adopted = observed.adoption.as_ref().map(|adoption| adoption.fixed(&cluster.settings));
    let mut findings = fixed_settings(adopted.as_ref().unwrap_or(&running.settings), &cluster.settings, origins);
    findings.extend(outgrown_quota(&running.settings, &cluster.settings, origins, observed));
    findings.extend(lost_roles.chain(cluster.hosts.values().filter_map(|host| taken_name(host, observed))));
    findings
}

fn fixed_settings(running: &Settings, wanted: &Settings, origins: &Origins) -> Vec<Finding> {
    const ALLOCATED: &str = "pods and Services have addresses from it";
    let lower = |value: &dyn std::fmt::Debug| format!("{value:?}").to_lowercase();
    let mut findings = Vec::new();
    let mut keep = |path: &str, old: &dyn Display, new: &dyn Display, why: &str| {
        if old.to_string() != new.to_string() {
            let message = format!("{} says {new}, but the cluster runs with {old}, and {why}", origins.describe(path));
            findings.push(Code::SettingFixed.error(message, format!("write {old}, or leave the field out")));
        }
    };
    keep("network.pods", &running.pods, &wanted.pods, ALLOCATED);
    keep("network.nodePrefix", &running.node_prefix, &wanted.node_prefix, "nodes have their ranges");
    keep("network.services", &running.services, &wanted.services, ALLOCATED);
    let secondary = |settings: &Settings| match settings.secondary {
        Some(it) => format!("{{pods: {}, nodePrefix: {}, services: {}}}", it.pods, it.node_prefix, it.services),
        None => "nothing".to_owned(),
    };
    keep("network.secondary", &secondary(running), &secondary(wanted), "a Node's ranges never change");
    keep("network.plugin", &lower(&running.plugin), &lower(&wanted.plugin), "running pods are attached by it");
    keep("network.kubeProxy", &lower(&running.kube_proxy), &lower(&wanted.kube_proxy), "its rules would stay behind");
    keep("etcd.dataDir", &running.etcd_data_dir(), &wanted.etcd_data_dir(), "the members have their data there");
    keep("dns.domain", &running.dns_domain, &wanted.dns_domain, "pods and service account tokens name it");
    findings
}

/// etcd would start, pass for healthy, and then refuse every write.
fn outgrown_quota(running: &Settings, wanted: &Settings, origins: &Origins, observed: &Observation) -> Option<Finding> {
    const ETCDS_DEFAULT: u64 = 2 << 30;
    let quota = |settings: &Settings| {
        let written = settings.tuning.etcd_flag(QUOTA_FLAG).and_then(|bytes| bytes.parse().ok());
        written.filter(|bytes| *bytes > 0).unwrap_or(ETCDS_DEFAULT)
    };
    let largest = observed.etcd.hosts.values().filter_map(|local| Some(local.status.as_ref()?.db_size)).max()?;
    let (place, new) = (origins.describe("etcd.quota"), quota(wanted));
    let message = format!("{place} would be {}, and etcd's database has {} MiB already", size(new), largest >> 20);
    let fix = "choose a quota well above the database's size, or defragment it first";
    (new < quota(running) && new <= largest + largest / 10).then(|| Code::QuotaTooSmall.error(message, fix))
}

/// Judged by what the host runs, not by its record: a join that was rolled back leaves it free to drop the role.
fn lost_role(host: &Host, origins: &Origins, observed: &Observation) -> Option<Finding> {
    let (name, owned) = (&host.name, &observed.record(&host.name)?.owned);
    let held = [
        (Role::Etcd, observed.has_etcd_data(name)),
        (Role::ControlPlane, owned.files.contains(&StaticPod::ApiServer.manifest_path())),
        (Role::Worker, owned.services.contains(&Service::Kubelet) && !host.is_node()),
    ];
    let (role, _) = held.into_iter().find(|(role, held)| *held && !host.has(*role))?;
    let message = format!("{name} has the role {role}, which {} leaves out", origins.describe_host(name, "roles"));
    let fix = format!(
        "put the role back; or run `quorate remove {name}`, then `quorate apply` to join it with its new roles"
    );
    Some(Code::RoleRemoved.error(message, fix).on(name))
}

fn taken_name(host: &Host, observed: &Observation) -> Option<Finding> {
    let name = &host.name;
    let is_new = observed.facts.get(name)?.record.is_none();
    let other = observed.node(name)?.address().filter(|address| is_new && *address != host.addresses.node_ip())?;
    let message =
        format!("the cluster has a node named {name} at {other}, and this {name} is at {}", host.addresses.node_ip());
    let fix = format!("give the new host another name, or take the old one out with `quorate remove {name}`");
    Some(Code::NameTaken.error(message, fix).on(name))
}
