//! What add-ons need of the hosts.

use quorate_model::base::{Code, Finding, Role, list};
use quorate_model::cluster::addons::hosts::pools;
use quorate_model::cluster::addons::line_of;
use quorate_model::cluster::addons::{Builtin, metallb};
use quorate_model::cluster::{Cluster, Host, Settings};
use quorate_model::observed::facts::is_on;
use quorate_model::observed::{Facts, Observation};
use quorate_model::spec::KubeProxy;
use quorate_model::spec::Origins;
use serde_json::Value;

use crate::check::system;

pub fn findings(cluster: &Cluster, origins: &Origins, observed: &Observation) -> Vec<Finding> {
    let nodes: Vec<(&Host, &Facts)> =
        cluster.nodes().filter_map(|host| Some((host, observed.facts.get(&host.name)?))).collect();
    let mut findings = Vec::from_iter(old_kernels(&cluster.settings, &nodes));
    findings.extend(
        cluster
            .settings
            .addons
            .builtins()
            .filter_map(|(builtin, version)| skipped_minor(builtin, version, origins, observed)),
    );
    findings.extend(cni_folder(&cluster.settings, &nodes));
    findings.extend(nodes.iter().flat_map(|(host, facts)| taken_ports(cluster, observed, host, facts)));
    let asked = cluster.addons.get(Builtin::METALLB.name()).and_then(|addon| addon.value("/speaker/ignoreExcludeLB"));
    let all_announce = asked.and_then(Value::as_bool).unwrap_or(metallb::lacks_workers(cluster));
    for (name, pool) in pools(cluster) {
        let place = format!("the pool {name} ({})", origins.describe("addons.metallb.pools"));
        for span in metallb::spans(&pool) {
            let has =
                |(host, _): &&(&Host, &Facts)| host.addresses.local().into_iter().any(|own| span.overlaps(own.into()));
            findings.extend(nodes.iter().find(has).map(|(host, _)| {
                let message = format!("{span} of {place} holds the address of {}", host.name);
                Code::RangeOverlap.error(message, "give the pool addresses that nothing else uses").on(&host.name)
            }));
            let near = || nodes.iter().filter(|(_, facts)| is_on(facts, span));
            let (fault, fix) = match near().next() {
                _ if !pool.on_layer2() => continue,
                None => (
                    "is on no node's network, so no neighbour will ask for its addresses",
                    "take addresses from the nodes' network, route the range to it, or set `announce: bgp`",
                ),
                Some(_) if all_announce || near().any(|(host, _)| host.has(Role::Worker)) => continue,
                Some(_) => (
                    "is on no worker's network, and control planes do not announce where there are workers",
                    "set `addons.metallb.values.speaker.ignoreExcludeLB: true`, or put a worker on that network",
                ),
            };
            findings.push(Code::PoolOffNetwork.warning(format!("{span} of {place} {fault}"), fix));
        }
    }
    findings
}

fn skipped_minor(builtin: Builtin, wanted: &str, origins: &Origins, observed: &Observation) -> Option<Finding> {
    let name = Some(builtin.name()).filter(|_| builtin.about().goes_minor_by_minor)?;
    let running = observed.running()?.settings.addons.charts.get(name)?;
    let ((major, from), (_, to)) = (line_of(running)?, line_of(wanted)?);
    let place = origins.describe(&format!("addons.{name}.version"));
    let message =
        format!("{place} takes {name} from {running} to {wanted}, and it moves only one minor release at a time");
    let next = if to > from { from + 1 } else { from.saturating_sub(1) };
    (from.abs_diff(to) > 1)
        .then(|| Code::UpgradeSkipsMinor.error(message, format!("apply the last patch of {major}.{next} first")))
}

/// Only for pods that have yet to start on the host. The user's values may move a port.
fn taken_ports(cluster: &Cluster, observed: &Observation, host: &Host, facts: &Facts) -> Vec<Finding> {
    let (settings, is_new) = (&cluster.settings, super::subject::becomes_node(host, observed));
    let running = observed.running().map(|claim| &claim.settings.addons).filter(|_| !is_new);
    let mut wanted = Vec::new();
    for (builtin, _) in settings
        .addons
        .builtins()
        .filter(|(own, _)| running.is_none_or(|running| !running.charts.contains_key(own.name())))
    {
        let between_nodes = builtin
            .ports(settings, &cluster.addons.written(builtin))
            .into_iter()
            .filter(|port| !port.udp)
            .map(|port| port.number);
        wanted
            .extend(between_nodes.chain(builtin.about().host_ports.iter().copied()).map(|port| (port, builtin.name())));
    }
    if is_new && settings.kube_proxy != KubeProxy::None {
        let ports = [(10249, "metricsBindAddress"), (10256, "healthzBindAddress")].into_iter();
        wanted.extend(
            ports
                .filter(|(_, field)| !settings.tuning.kube_proxy.contains_key(*field))
                .map(|(port, _)| (port, "kube-proxy")),
        );
    }
    let taken = |(port, user): (u16, &str)| {
        let holder = facts.listening.get(&port)?.as_deref().unwrap_or("another program");
        // An earlier run, or another tool, may have started it.
        let is_itself = holder.starts_with(user) || ["speaker", "bird"].contains(&holder);
        let message = format!("{holder} listens on {port}/tcp of {}, which {user} needs", host.name);
        (!is_itself).then(|| {
            Code::PortInUse.error(message, format!("stop that program, or move it off port {port}")).on(&host.name)
        })
    };
    wanted.into_iter().filter_map(taken).collect()
}

fn cni_folder(settings: &Settings, nodes: &[(&Host, &Facts)]) -> Option<Finding> {
    let network = settings.network_chart().filter(|network| network.about().needs_roots_cni_folder)?;
    let hosts = Vec::from_iter(
        nodes.iter().filter(|(_, facts)| facts.system.cni_folder_is_foreign).map(|(host, _)| &host.name),
    );
    let message = format!(
        "root does not own /opt/cni/bin on {}, so {} cannot put its plugin there",
        list(&hosts),
        network.name()
    );
    (!hosts.is_empty()).then(|| Code::CniFolderOwner.error(message, "run `chown root: /opt/cni/bin`").on_all(hosts))
}

/// Red Hat's 4.18 has what they need.
fn old_kernels(settings: &Settings, nodes: &[(&Host, &Facts)]) -> Option<Finding> {
    let network = settings.network_chart().filter(|network| network.about().needs_recent_kernel)?;
    let is_old = |facts: &Facts| {
        let release = system::kernel_release(&facts.kernel);
        release.is_some_and(|release| release < (5, 10)) && !facts.kernel.contains(".el8")
    };
    let old = || nodes.iter().filter(|(_, facts)| is_old(facts)).map(|(host, _)| &host.name);
    old().next()?;
    let message = format!("{} needs Linux 5.10, and the kernel of {} is older", network.name(), list(old()));
    Some(Code::KernelOld.error(message, "update the kernel, or choose flannel or direct").on_all(old()))
}
