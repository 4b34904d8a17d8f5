//! `init HOST...`: a first cluster file, from a look at the hosts.

use quorate_model::base::Code;
use quorate_model::base::list;
use quorate_model::spec::{EndpointSpec, VirtualIpSpec};
use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;

use quorate_model::base::{Finding, NodeName, Role, Severity};
use quorate_model::cluster::Cluster;
use quorate_model::observed::{Observation, trust};
use quorate_model::spec;
use quorate_model::spec::{API_VERSION, HostSpec, KubeProxy, Loaded, Origins, Spec};
use quorate_planner::check;
use quorate_planner::check::system::kernel_release;
use quorate_planner::resolve::{network, resolve, validate};

use crate::commands::cli::Init;
use crate::input::options::Options;
use crate::input::source;
use crate::observe;
use crate::observe::discover::parse_target;
use crate::output::document::Answer;
use crate::output::outcome::{Outcome, Report, Status, Stop};
use crate::output::style::Style;
use crate::output::text;

pub async fn run(init: &Init, options: &Options, report: &mut Report) -> Outcome {
    let path = source::file_path(options);
    if path.exists() {
        return Err(Stop::Input(format!(
            "{} exists already; move it away, or name another file with -f",
            path.display()
        )));
    }
    let mut spec = first_spec(init)?;
    let all = spec.hosts.iter().map(|host| host.name.clone()).collect();
    let mut observed = look(&spec, all, options, report).await?;
    take_own_names(&mut spec, &mut observed);
    // Of a cluster that exists, the first control plane that is named says which the others are.
    if let Some(first) = spec.hosts.iter().find(|host| observed.records().any(|(name, _)| *name == host.name)) {
        observed = look(&spec, [first.name.clone()].into(), options, report).await?;
        report.add(
            trust::findings(&observed).into_iter().map(|finding| Finding { severity: Severity::Error, ..finding }),
        );
    }
    for host in &mut spec.hosts {
        observed.record(&host.name).into_iter().for_each(|record| host.roles.clone_from(&record.claim.roles));
    }
    if let Some(running) = observed.running() {
        spec.name.clone_from(&running.cluster.name);
    } else if observed
        .facts
        .values()
        .any(|facts| kernel_release(&facts.kernel).is_some_and(|release| release < (5, 13)))
    {
        spec.network.kube_proxy = Some(KubeProxy::Iptables);
    }
    if let Some(family) = network::without_ipv4(&observed) {
        (spec.network.pods, spec.network.services) = (Some(family.pods), Some(family.services));
    }

    let mut spec = crate::workflow::versions::with_those_at_hand(&spec, &observed);
    let old =
        Vec::from_iter(observed.facts.iter().filter(|(_, facts)| !facts.platform.cgroup_v2).map(|(name, _)| name));
    if observed.running().is_none() && spec.kubernetes.version.is_none() && !old.is_empty() {
        let newest = *spec.kubernetes.version.insert(quorate_model::cluster::releases::newest_for_cgroup_v1());
        let message =
            format!("the file names Kubernetes {newest}, the newest that supports cgroup v1, for {}", list(&old));
        report.add([Code::CgroupV1.warning(message, "boot with `systemd.unified_cgroup_hierarchy=1`").on_all(old)]);
    }
    let origins = Origins::default();
    report.add(check::identity::findings(&spec, &origins, &observed));
    let resolved = resolve(&spec, &origins, &observed);
    report.add(resolved.findings);
    pin(&mut spec, &resolved.cluster);
    let loaded = Loaded { spec, origins };
    report.add(validate::findings(&loaded));
    report.gate()?;

    let written = std::fs::File::create_new(path)
        .and_then(|mut file| file.write_all(spec::to_yaml(&loaded.spec, true).as_bytes()));
    written.map_err(|error| Stop::Input(format!("cannot write {}: {error}", path.display())))?;
    report.text = text::addresses(&resolved.cluster, &resolved.reasons, Style::stdout());
    report.say(format!("\nWrote {}. Look it over, then run `quorate apply`.", path.display()));
    if loaded.spec.endpoint.is_none() && resolved.cluster.with_role(Role::ControlPlane).count() > 1 {
        report.say(
            "For one address that outlives a control plane, set `endpoint.virtualIp` there, or pass --virtual-ip.",
        );
    }
    report.json.result = Answer::Init { file: path.display().to_string(), cluster: spec::to_json(&loaded.spec) };
    Ok(Status::Done)
}

async fn look(
    spec: &Spec,
    trusted: BTreeSet<NodeName>,
    options: &Options,
    report: &mut Report,
) -> Result<Observation, Stop> {
    let fleet = source::fleet(options, spec)?;
    fleet.trust_only(trusted);
    let observed = observe::afresh(&fleet).await;
    fleet.close().await;
    report.add(observed.unreachable.values().cloned());
    report.gate().map(|()| observed)
}

fn first_spec(init: &Init) -> Result<Spec, Stop> {
    let mut spec = Spec { api_version: API_VERSION.to_owned(), name: init.name.clone(), ..Spec::default() };
    spec.network.nodes = init.nodes.map(|nodes| nodes.trunc());
    spec.endpoint = init.virtual_ip.map(|address| EndpointSpec {
        virtual_ip: Some(VirtualIpSpec { address: Some(address), ..VirtualIpSpec::default() }),
        ..EndpointSpec::default()
    });
    if let Some(directory) = &init.artifacts {
        let directory = directory
            .canonicalize()
            .map_err(|error| Stop::Input(format!("cannot read {}: {error}", directory.display())))?;
        spec.artifacts.directory = Some(directory.display().to_string());
    }
    for (index, target) in init.hosts.iter().enumerate() {
        let ssh = parse_target(target)?;
        let spelled = ssh.host.as_deref().and_then(|host| host.parse::<NodeName>().ok());
        let name = spelled.filter(|name| spec.hosts.iter().all(|other| other.name != *name));
        let name = name.map_or_else(|| format!("host-{}", index + 1).parse().map_err(Stop::input), Ok)?;
        let roles = roles(index, init.hosts.len());
        spec.hosts.push(HostSpec::new(name, roles, ssh));
    }
    Ok(spec)
}

/// Three control planes where there are hosts for them, never two; they run workloads while workers are few.
fn roles(index: usize, hosts: usize) -> BTreeSet<Role> {
    let control_planes = if hosts >= 3 { 3 } else { 1 };
    match (index < control_planes, hosts >= 5) {
        (false, _) => [Role::Worker].into(),
        (true, true) => [Role::ControlPlane, Role::Etcd].into(),
        (true, false) => [Role::ControlPlane, Role::Etcd, Role::Worker].into(),
    }
}

/// Names each host as its record does, else as it names itself, unless another does so too.
fn take_own_names(spec: &mut Spec, observed: &mut Observation) {
    let own_name = |name: &NodeName| {
        let facts = observed.facts.get(name)?;
        let short = || facts.hostname.split('.').next().filter(|short| *short != "localhost")?.parse().ok();
        facts.record.as_ref().map(|record| record.claim.name.clone()).or_else(short)
    };
    let own: Vec<Option<NodeName>> = spec.hosts.iter().map(|host| own_name(&host.name)).collect();
    let listed: Vec<NodeName> = spec.hosts.iter().map(|host| host.name.clone()).collect();
    let mut renamed = BTreeMap::new();
    for (index, host) in spec.hosts.iter_mut().enumerate() {
        let is_unique = |name: &&NodeName| {
            (0..listed.len())
                .all(|other| other == index || (own[other].as_ref() != Some(name) && listed[other] != **name))
        };
        let facts = observed.facts.remove(&host.name);
        host.name = own[index].as_ref().filter(is_unique).unwrap_or(&listed[index]).clone();
        renamed.extend(facts.map(|facts| (host.name.clone(), facts)));
    }
    observed.facts = renamed;
}

/// Writes out what was resolved, so that the file says what will be built.
fn pin(spec: &mut Spec, cluster: &Cluster) {
    let (settings, versions) = (&cluster.settings, cluster.settings.versions);
    (spec.kubernetes.version, spec.etcd.version, spec.dns.version) =
        (Some(versions.kubernetes), Some(versions.etcd), Some(versions.dns));
    (spec.containerd.version, spec.runc.version, spec.cni.version) =
        (Some(versions.containerd), Some(versions.runc), Some(versions.cni));
    (spec.network.pods, spec.network.services) = (Some(settings.pods), Some(settings.services));
    (spec.network.plugin, spec.network.kube_proxy) = (Some(settings.plugin), Some(settings.kube_proxy));
    for host in &mut spec.hosts {
        let Some(own) = cluster.hosts.get(&host.name).map(|resolved| resolved.addresses) else { continue };
        (host.address, host.advertise) =
            (Some(own.address), Some(own.advertise).filter(|advertise| *advertise != own.address));
        host.ssh.host.take_if(|target| *target == own.address.to_string());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_number_of_hosts_gets_an_even_number_of_voters_or_no_worker() {
        for hosts in 1..10 {
            let count = |role| (0..hosts).filter(|&index| roles(index, hosts).contains(&role)).count();
            assert_eq!(count(Role::Etcd), if hosts < 3 { 1 } else { 3 });
            assert!(count(Role::Worker) > 0);
        }
    }
}
