//! Whether each host's system can run its roles.

use std::collections::BTreeMap;

use crate::cluster::{Cluster, Host};
use crate::facts::Facts;
use crate::finding::Finding;
use crate::names::{NodeName, Role, list};
use crate::observed::Survey;
use crate::spec::{KubeProxy, Origins, Plugin};

const MIB: u64 = 1 << 20;
const CONTROL_PLANE_MEMORY: u64 = 1700 * MIB;
const INSTALL_SPACE: u64 = 2048 * MIB;
/// Certificates are backdated by five minutes.
const FATAL_SKEW_MS: i64 = 240_000;
const NOTABLE_SKEW_MS: i64 = 10_000;

pub fn findings(cluster: &Cluster, origins: &Origins, survey: &Survey) -> Vec<Finding> {
    let hosts: Vec<(&Host, &Facts)> =
        cluster.hosts.values().filter_map(|host| Some((host, survey.facts.get(&host.name)?))).collect();
    let nodes: Vec<(&Host, &Facts)> = hosts.iter().copied().filter(|(host, _)| host.is_node()).collect();
    let mut findings = clocks(survey);
    findings.extend(machine_ids(survey));
    findings.extend(hosts.iter().flat_map(|(host, facts)| capacity(host, facts)));
    for (host, facts) in &nodes {
        findings.extend(node_system(cluster, host, facts));
        findings.extend(overlaps(cluster, origins, host, facts));
    }
    if cluster.settings.plugin == Plugin::Direct {
        findings.extend(one_network(&nodes));
    }
    findings
}

fn capacity(host: &Host, facts: &Facts) -> Vec<Finding> {
    let (name, mut findings) = (&host.name, Vec::new());
    if host.has(Role::ControlPlane) && facts.memory_bytes < CONTROL_PLANE_MEMORY {
        let message =
            format!("{name} has {} MiB of memory, which is little for a control plane", facts.memory_bytes / MIB);
        findings.push(Finding::warning("memory-low", message, "give it at least 2 GiB").on(name));
    }
    if facts.record.is_none() && facts.free_disk_bytes < INSTALL_SPACE {
        let message = format!("{name} has {} MiB free in /var/lib", facts.free_disk_bytes / MIB);
        findings.push(Finding::error("disk-full", message, "free at least 2 GiB there").on(name));
    }
    findings
}

fn node_system(cluster: &Cluster, host: &Host, facts: &Facts) -> Vec<Finding> {
    let (name, settings, mut findings) = (&host.name, &cluster.settings, Vec::new());
    let custom = settings.tuning.kubelet.contains_key("resolvConf");
    let resolv_conf = &facts.platform.resolv_conf;
    match &facts.nameservers {
        _ if custom => {}
        None => {
            let message = format!("{name} has no readable {resolv_conf}, and the kubelet starts no pod without it");
            findings.push(
                Finding::error("resolver-missing", message, "restore the file, with a `nameserver` line").on(name),
            );
        }
        Some(servers) if servers.is_empty() || servers.iter().any(|server| server.is_loopback()) => {
            let message =
                format!("{resolv_conf} on {name} names no server that pods can use, so CoreDNS would not run there");
            let fix =
                "name only servers outside loopback there, or point `kubelet.config.resolvConf` at a file that does";
            findings.push(
                Finding::error("resolver-loop", message, fix).on(name).detail(format!("servers: {}", list(servers))),
            );
        }
        Some(servers) if !servers.iter().any(|server| settings.has_family_of(*server)) => {
            let message = format!("{resolv_conf} on {name} names only servers of a family that pods do not have");
            let fix = "add a server of the pods' family there; until then, pods resolve only the cluster's own names";
            findings.push(Finding::warning("resolver-family", message, fix).on(name));
        }
        Some(_) => {}
    }
    if !facts.has_memory_cgroup {
        let message = format!("{name} has no memory cgroup, and the kubelet does not start without one");
        let fix = "boot it with `cgroup_enable=memory`; on a Raspberry Pi that goes in /boot/firmware/cmdline.txt";
        findings.push(Finding::error("cgroup-missing", message, fix).on(name));
    }
    if settings.plugin == Plugin::Direct && !facts.tools.contains("nft") && !facts.tools.contains("iptables") {
        let message = format!("{name} has neither nft nor iptables, and the direct pod network needs one");
        findings.push(Finding::error("tool-missing", message, "install the nftables or iptables package").on(name));
    }
    if settings.kube_proxy == KubeProxy::Nftables
        && kernel_release(&facts.kernel).is_some_and(|release| release < (5, 13))
    {
        let message = format!("{name} runs Linux {}, and kube-proxy's nftables mode needs 5.13", facts.kernel);
        findings.push(
            Finding::error("kernel-old", message, "set `network.kubeProxy: iptables`, or update the kernel").on(name),
        );
    }
    findings
}

pub fn kernel_release(kernel: &str) -> Option<(u32, u32)> {
    let mut numbers = kernel.split(|c: char| !c.is_ascii_digit()).map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}

/// Only before a node joins: afterwards it has routes into these ranges of its own.
fn overlaps(cluster: &Cluster, origins: &Origins, host: &Host, facts: &Facts) -> Vec<Finding> {
    let pods = ["network.pods", "network.secondary.pods"].into_iter().zip(cluster.settings.pod_ranges());
    let services =
        ["network.services", "network.secondary.services"].into_iter().zip(cluster.settings.service_ranges());
    let ranges = pods.chain(services);
    let overlap = |(path, range): (&str, ipnet::IpNet)| {
        // A wider route through a gateway loses to the cluster's own, and harms nothing.
        let route = facts.routes.iter().find(|route| {
            range.contains(&route.destination)
                || (route.gateway.is_none() && route.destination.prefix_len() > 0 && route.destination.contains(&range))
        })?;
        let message = format!(
            "{range} ({}) overlaps {}, which {} reaches on {}",
            origins.describe(path),
            route.destination,
            host.name,
            route.interface
        );
        Some(
            Finding::error("range-overlap", message, format!("set `{path}` to a range that no host uses"))
                .on(&host.name),
        )
    };
    ranges.filter(|_| facts.record.is_none()).filter_map(overlap).collect()
}

fn one_network(nodes: &[(&Host, &Facts)]) -> Option<Finding> {
    let (first, facts) = nodes.iter().min_by_key(|(_, facts)| facts.record.is_none())?;
    let network = facts.interface_with(first.addresses.node_ip())?.network.trunc();
    let hosts = nodes.iter().map(|(host, _)| *host);
    let outside: Vec<&Host> = hosts.filter(|host| !network.contains(&host.addresses.node_ip())).collect();
    let names = || outside.iter().map(|host| &host.name);
    let message = format!(
        "{} is on {network}, unlike {}; the direct pod network needs one layer-2 network",
        first.name,
        list(names())
    );
    let fix = "pods on different networks will not reach each other: put the nodes on one, or set `network.plugin: none` and install a CNI";
    (!outside.is_empty()).then(|| Finding::warning("not-one-network", message, fix).on_all(names()))
}

fn clocks(survey: &Survey) -> Vec<Finding> {
    // The operator's clock has a vote too, which settles a tie between two hosts.
    let mut offsets: Vec<i64> = survey.facts.values().map(|facts| facts.clock_ms).chain([0]).collect();
    offsets.sort_unstable();
    let median = offsets[offsets.len() / 2];
    let finding = |(name, facts): (&NodeName, &Facts)| {
        let skew = facts.clock_ms - median;
        let direction = if skew > 0 { "ahead of" } else { "behind" };
        let message = format!("the clock of {name} is {} s {direction} the others", skew.abs() / 1000);
        let fix = "set the clock, and keep it right with NTP";
        match skew.abs() {
            FATAL_SKEW_MS.. => Some(Finding::error("clock-skew", message, fix).on(name)),
            NOTABLE_SKEW_MS.. => Some(Finding::warning("clock-skew", message, fix).on(name)),
            _ => None,
        }
    };
    survey.facts.iter().filter_map(finding).collect()
}

fn machine_ids(survey: &Survey) -> Vec<Finding> {
    let mut holders: BTreeMap<&str, Vec<&NodeName>> = BTreeMap::new();
    for (name, facts) in survey.facts.iter().filter(|(_, facts)| !facts.machine_id.is_empty()) {
        holders.entry(&facts.machine_id).or_default().push(name);
    }
    let finding = |hosts: Vec<&NodeName>| {
        let fix = "on each clone, empty /etc/machine-id and reboot; DHCP may otherwise give them one address";
        Finding::warning("machine-id-duplicate", format!("{} have the same machine ID", list(&hosts)), fix)
            .on_all(hosts)
    };
    holders.into_values().filter(|hosts| hosts.len() > 1).map(finding).collect()
}
