//! The hosts themselves: whether they answer, their clocks, disks and addresses, and the files that settings name.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use quorate_model::base::finding::error_if;
use quorate_model::base::text::span;
use quorate_model::base::{Code, DAEMON_CONFIG, Finding, NodeName, Severity, StaticPod, list, megabytes};
use quorate_model::observed::facts::{FATAL_SKEW_MS, NOTABLE_SKEW_MS};
use quorate_model::observed::installation::host_of;

use super::{Chart, Examination, ExaminedHost, Part};
use crate::resolve::group::grouped;

/// Below this, etcd cannot begin its next log file.
const LEAST_DISK: u64 = 128_000_000;

pub fn silent(examination: &Examination, unreachable: &BTreeMap<NodeName, Finding>, chart: &mut Chart) {
    for (name, finding) in unreachable {
        let is_down = examination.silent.get(name).is_some_and(|host| host.is_down);
        // A refused login is no fault of a cluster whose API vouches for the node.
        let is_ready = examination.node(name).is_some_and(|node| node.not_ready.is_none());
        let mut finding = error_if(is_down || !is_ready, finding.clone());
        if is_down && finding.code == Code::HostUnreachable && examination.node(name).is_some() {
            finding.fix =
                format!("start {name} or mend its network; if it is gone for good, run `quorate remove {name}`");
        }
        chart.add(finding).breaking(is_down.then(|| Part::Host(name.clone())));
    }
}

pub fn examined(examination: &Examination, chart: &mut Chart) {
    let members = || examination.hosts.iter().filter(|(_, host)| host.setup.belongs_to_a_cluster());
    if members().next().is_none() && !examination.hosts.is_empty() {
        let fix = "name a host of the cluster; for hosts that have yet to become one, run `quorate check`";
        chart.add(
            Code::NoCluster
                .error("no host that answers has a kubelet or etcd set up", fix)
                .on_all(examination.hosts.keys()),
        );
        return;
    }
    let mut clocks: Vec<i64> = members().map(|(_, host)| host.setup.clock_ms).collect();
    clocks.sort_by_key(|offset| *offset);
    // Of two middle clocks, the one nearer the operator's is likelier right.
    let middles =
        [clocks.len().saturating_sub(1) / 2, clocks.len() / 2].map(|index| clocks.get(index).copied().unwrap_or(0));
    let usual = middles.into_iter().min_by_key(|offset| offset.abs()).unwrap_or(0);
    for (name, host) in &examination.hosts {
        if !host.setup.belongs_to_a_cluster() {
            let message = format!("{name} has neither a kubelet nor etcd set up");
            chart.add(Code::HostNotJoined.warning(message, "run `quorate apply` to join it").on(name));
            continue;
        }
        clock(name, host.setup.clock_ms - usual, chart);
        disk(name, host, chart);
        drift(name, host, chart);
        files(name, host, chart);
        if let Some(fault) = &host.setup.daemon_fault {
            let finding = Code::DaemonConfigDamaged
                .error(format!("{DAEMON_CONFIG} on {name} cannot be used"), "run `quorate apply`");
            chart.add(finding.on(name).detail(fault)).breaking([Part::of(name, "quorate")]);
        }
        if let Some(finding) = examination.dropped.iter().find(|finding| finding.hosts.contains(name)) {
            let finding = Finding { severity: Severity::Error, ..finding.clone() };
            chart.add(finding).breaking(["etcd", "kube-apiserver"].map(|component| Part::of(name, component)));
        }
    }
}

fn clock(name: &NodeName, skew: i64, chart: &mut Chart) {
    if skew.abs() >= NOTABLE_SKEW_MS {
        let direction = if skew > 0 { "ahead of" } else { "behind" };
        let message = format!("the clock of {name} is {} {direction} the others", span(skew / 1000));
        let finding = Code::ClockSkew.error(message, "set the clock, and keep it right with NTP").on(name);
        chart.add(error_if(skew.abs() >= FATAL_SKEW_MS, finding)).breaking([Part::Clock(name.clone())]);
    }
}

fn disk(name: &NodeName, host: &ExaminedHost, chart: &mut Chart) {
    if host.setup.free_disk_bytes < LEAST_DISK {
        let message = format!("{name} has {} free in /var/lib", megabytes(host.setup.free_disk_bytes));
        let finding = Code::DiskFull.error(message, "free at least 2 GiB there").on(name);
        chart.add(finding).breaking(["etcd", "kubelet", "containerd"].map(|component| Part::of(name, component)));
    } else if let Some(free) = host.setup.etcd_free_bytes.filter(|free| *free < LEAST_DISK) {
        let message = format!("{name} has {} free where etcd has its data", megabytes(free));
        chart
            .add(Code::DiskFull.error(message, "free at least 512 MiB there").on(name))
            .breaking([Part::of(name, "etcd")]);
    }
}

fn drift(name: &NodeName, host: &ExaminedHost, chart: &mut Chart) {
    let setup = &host.setup;
    let listened =
        setup.member.iter().flat_map(|member| &member.listen_urls).filter_map(|url| host_of(url).parse().ok());
    let node_ips = setup.kubelet.iter().flat_map(|kubelet| &kubelet.node_ips);
    let mut uses: BTreeSet<(IpAddr, &str)> = listened.map(|address| (address, "etcd")).collect();
    uses.extend(node_ips.map(|address| (*address, "kubelet")));
    uses.retain(|(address, _)| !address.is_loopback() && !address.is_unspecified() && !setup.has_address(*address));
    // An API server may advertise an address that is translated to it. Only kubeadm's probes need it to be its own.
    let advertised =
        setup.api_server.as_ref().and_then(|server| server.advertise).filter(|address| !setup.has_address(*address));
    let is_own = |address: &IpAddr| {
        let is_stuck = !setup.has_record && !host.ready_pods.contains(&StaticPod::ApiServer);
        uses.iter().any(|(lost, _)| lost == address) || (is_stuck && setup.member.is_none())
    };
    let advertised = advertised.filter(is_own);
    uses.extend(advertised.map(|address| (address, "kube-apiserver")));
    if uses.is_empty() {
        return;
    }
    let lost = list(uses.iter().map(|(address, _)| address).collect::<BTreeSet<_>>());
    let fix = format!("give {name} {lost} again, and keep DHCP from moving it; or remove {name} and join it anew");
    let finding = Code::AddressDrift
        .error(format!("{name} no longer has the address {lost}"), fix)
        .on(name)
        .detail(format!(
            "it is in the settings of {}",
            list(uses.iter().map(|(_, component)| component).collect::<BTreeSet<_>>())
        ))
        .detail(format!("{name} now has {}", list(setup.addresses.iter().take(4).map(|own| own.network.addr()))));
    let ports = [2379, 2380, 6443, 10250].map(|port| Part::Port(name.clone(), port));
    chart.add(finding).breaking(uses.iter().map(|(_, component)| Part::of(name, component)).chain(ports));
}

fn files(name: &NodeName, host: &ExaminedHost, chart: &mut Chart) {
    let named = host.setup.files.iter().flat_map(|(component, files)| files.iter().map(move |file| (component, file)));
    let missing = named.filter(|(_, file)| !file.exists).map(|(component, file)| (&file.path, (component, file)));
    for (path, users) in grouped(missing) {
        let components = list(users.iter().map(|(component, _)| component).collect::<BTreeSet<_>>());
        let message = format!("{path} is missing on {name}, and {components} cannot do without it");
        let fix = "put the file back, or change the setting that names it";
        let finding = match users.iter().any(|(component, _)| *component == "kubelet") {
            true => Code::KubeletFileMissing.error(message, fix),
            false => Code::FileMissing.error(message, fix),
        };
        let finding = finding
            .on(name)
            .details(users.iter().map(|(_, file)| format!("{} in {} names it", file.setting, file.source)));
        chart.add(finding).breaking(users.iter().map(|(component, _)| Part::of(name, component)));
    }
    for (path, why) in &host.setup.unreadable {
        let finding = Code::ManifestUnreadable
            .warning(format!("{path} on {name} cannot be understood"), "mend the file, or move it away");
        let component = path.rsplit('/').next().and_then(|file| file.split('.').next()).unwrap_or_default();
        chart.add(finding.on(name).detail(why)).breaking([Part::of(name, component)]);
    }
}
