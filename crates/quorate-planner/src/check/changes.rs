//! Changes that a running cluster cannot take.

use quorate_model::spec::KubeProxy;
use std::fmt::Display;

use quorate_model::base::{Code, Finding, Service};
use quorate_model::cluster::tuning::size;
use quorate_model::cluster::{Cluster, Host, QUOTA_FLAG, Settings, etcd_quota};
use quorate_model::observed::Observation;
use quorate_model::spec::Origins;

pub fn findings(cluster: &Cluster, origins: &Origins, observed: &Observation) -> Vec<Finding> {
    let told = observed.as_told();
    let lost_roles = cluster.hosts.values().filter_map(|host| lost_role(host, cluster, origins, &told));
    let Some(running) = observed.running() else { return lost_roles.collect() };
    let adopted = observed.adoption.as_ref().map(|adoption| adoption.fixed(&cluster.settings));
    let mut findings = fixed_settings(adopted.as_ref().unwrap_or(&running.settings), &cluster.settings, origins);
    findings.extend(cluster.hosts.values().filter_map(|host| moved_images(cluster, host, observed)));
    findings.extend(crossed_moves(cluster, observed));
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
    // kube-proxy clears the other modes' rules away as it starts, except that iptables and ipvs share theirs.
    let modes = [running.kube_proxy, wanted.kube_proxy];
    if !modes.contains(&KubeProxy::Nftables) || modes.contains(&KubeProxy::None) || running.adopted_from.is_some() {
        keep(
            "network.kubeProxy",
            &lower(&modes[0]),
            &lower(&modes[1]),
            "its rules would stay behind, unless a cluster that Quorate built changes to or from nftables",
        );
    }
    keep("etcd.dataDir", &running.etcd_data_dir(), &wanted.etcd_data_dir(), "the members have their data there");
    keep("dns.domain", &running.dns_domain, &wanted.dns_domain, "pods and service account tokens name it");
    findings
}

/// etcd would start, pass for healthy, and then refuse every write.
fn outgrown_quota(running: &Settings, wanted: &Settings, origins: &Origins, observed: &Observation) -> Option<Finding> {
    let quota = |settings: &Settings| etcd_quota(settings.tuning.etcd_flag(QUOTA_FLAG));
    let largest = observed.etcd.hosts.values().filter_map(|local| Some(local.status.as_ref()?.db_size)).max()?;
    let (place, new) = (origins.describe("etcd.quota"), quota(wanted));
    let message = format!("{place} would be {}, and etcd's database has {} MiB already", size(new), largest >> 20);
    let fix = "choose a quota well above the database's size, or defragment it first";
    (new < quota(running) && new <= largest + largest / 10).then(|| Code::QuotaTooSmall.error(message, fix))
}

fn moved_images(cluster: &Cluster, host: &Host, observed: &Observation) -> Option<Finding> {
    let (name, extras) = (&host.name, cluster.settings.extras_for(host));
    let (owned, new) = (&observed.record(name)?.owned, extras.containerd_root());
    let old = observed.extras_of(name);
    let is_moved =
        owned.services.contains(&Service::Containerd) && !owned.trees.contains(new) && old.containerd_root() != new;
    let message = format!(
        "`containerd.root` would be {new} on {name}, whose images and containers are in {}",
        old.containerd_root()
    );
    is_moved.then(|| {
        Code::SettingFixed
            .error(message, format!("give {name} that folder again; or `quorate remove {name}`, then `quorate apply`"))
            .on(name)
    })
}

/// Certificates keep their old addresses, and etcd takes no URL that another member has.
fn crossed_moves(cluster: &Cluster, observed: &Observation) -> Vec<Finding> {
    let trusted = cluster.hosts.values().filter(|host| host.is_trusted());
    let crossed = |host: &Host| {
        let old = observed.moving_from(host)?.advertise;
        let heir = cluster.hosts.values().find(|other| other.name != host.name && other.addresses.advertise == old)?;
        let message = format!("{} would get {old}, which {} has yet to give up", heir.name, host.name);
        Some(
            Code::AddressChanged
                .error(message, "move in two runs, by way of a free address")
                .on_all([&host.name, &heir.name]),
        )
    };
    trusted.filter_map(crossed).collect()
}

/// A host loses a role by a reset and a new join. This is why that cannot be done.
fn lost_role(host: &Host, cluster: &Cluster, origins: &Origins, told: &Observation) -> Option<Finding> {
    let (name, role) = (&host.name, told.lost_role(host)?);
    let is_own_word = told.workers.contains_key(name) && !told.node(name).is_some_and(|node| node.is_control_plane());
    let others = || cluster.hosts.values().filter(|other| other.name != *name);
    let is_joining = |other: &Host| {
        other.is_trusted()
            && told.facts.contains_key(&other.name)
            && told.record(&other.name).is_none_or(|record| !other.roles.is_subset(&record.claim.roles))
    };
    let fix = if is_own_word || told.running().is_none_or(|claim| claim.settings.adopted_from.is_some()) {
        format!("put the role back; or run `quorate remove {name}`, then `quorate apply` to join it with its new roles")
    } else if others().any(|other| told.lost_role(other).is_some() || is_joining(other)) {
        "add control planes and members in one run, and then take roles from one host at a time".to_owned()
    } else if host.omitted.extras {
        format!(
            "write in the file all that {name} keeps from an earlier one, since it joins anew; `quorate plan` names that"
        )
    } else {
        return None;
    };
    let message = format!("{name} has the role {role}, which {} leaves out", origins.describe_host(name, "roles"));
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
