//! The way from a spec to a plan, which `check`, `plan` and `apply` share: observe, resolve, check, probe, plan.

use quorate_model::cluster::Package;
use quorate_planner::plan::Loss;
use quorate_planner::render::desired::DesiredState;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::{Duration, Instant};

use quorate_model::base::{Code, Finding, ImageArchives, NodeName, Role, Service, StaticPod, any_error};
use quorate_model::cluster::{Cluster, Host};
use quorate_model::observed::{Contents, Observation, epochs, trust, unfinished};
use quorate_model::spec::{Loaded, Spec};
use quorate_model::stored::{Backup, Restoring, runs};
use quorate_planner::assess::Evidence;
use quorate_planner::check;
use quorate_planner::check::adopted;
use quorate_planner::plan::Inputs;
use quorate_planner::plan::verify::Verified;
use quorate_planner::resolve::{Resolved, addons, kept, resolve, validate};
use quorate_shared::clock;

use super::Job;
use super::carry_out::Work;
use super::versions;
use crate::artifacts::{self, Store};
use crate::input::supplied;
use crate::observe;
use crate::observe::{Site, backups, datagrams, endpoint, examine, probe, registries};
use crate::output::outcome::{Report, Stop};
use crate::remote::records;
use quorate_planner::resolve::route;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// Probes every path.
    Check,
    /// Probes the paths of hosts that join.
    Plan,
    /// As `Plan`, under the lock.
    Change,
    /// As `Change`, for the commands that can end a restore which was interrupted.
    Rescue,
}

const API_RESTART: Duration = Duration::from_secs(30);
/// With one of these, logging in could reach the wrong machine.
const NO_LOGIN: [Code; 4] = [Code::InvalidSsh, Code::ControlCharacter, Code::DuplicateName, Code::DuplicateSshTarget];

pub struct Assessment {
    pub cluster: Cluster,
    pub reasons: BTreeMap<NodeName, String>,
    pub observed: Observation,
    pub plan: Verified,
    /// With the files that it names read into it.
    pub spec: Spec,
    pub contents: Contents,
    pub archives: ImageArchives,
    pub limit: Option<BTreeSet<NodeName>>,
    /// The operator has seen this very plan, in a file.
    pub reviewed: bool,
}

/// Connects, locks if things are to change, and takes the first look. Ends the command unless the hosts are the
/// file's cluster, or blank.
pub async fn look(job: &Job<'_>, purpose: Purpose, report: &mut Report) -> Result<Observation, Stop> {
    let Job { loaded, fleet, .. } = job;
    let unreachable = fleet.connect_all().await;
    report.timings.phase("connect", "Log in and start the helpers");
    let is_locked = matches!(purpose, Purpose::Change | Purpose::Rescue);
    if is_locked {
        let live = fleet.live().into_iter().map(|session| session.name().clone());
        fleet.lock(live).await.map_err(|busy| report.refuse(busy))?;
    }
    let mut observed = observe::cluster(fleet, unreachable.clone()).await;
    // A new kubelet restarts the static pods, so the only API server may be away just after an upgrade was killed.
    // Without its API, an adopted cluster does not show whether the killed run was one.
    let may_be_upgrading = |observed: &Observation| {
        observed.upgrading().is_some() || (observed.adoption.is_some() && observed.runs().is_open(runs::APPLY))
    };
    let deadline = Instant::now() + API_RESTART;
    while purpose == Purpose::Change
        && may_be_upgrading(&observed)
        && observed.nodes.is_none()
        && Instant::now() < deadline
    {
        tokio::time::sleep(Duration::from_secs(1)).await;
        observed = observe::cluster(fleet, unreachable.clone()).await;
    }
    report.timings.phase("survey", "Look at the hosts, etcd and the Nodes");
    observed.ignore_unrelated_etcd();
    report.add(records::rebuild(fleet, loaded, &mut observed, is_locked).await);
    observed.set_strangers_aside();
    report.cluster = check::identity::introduction(&observed, clock::now());
    if purpose != Purpose::Rescue {
        if let Some(unfinished) = observed.restoring().map(Restoring::finding).filter(Finding::is_error) {
            return Err(report.refuse(unfinished));
        }
        // An `apply` that is unfinished shows in the next one's plan.
        let open = unfinished::by_command(&observed, false, clock::now()).into_iter();
        report.add(open.filter(|(command, _)| !command.starts_with(runs::APPLY)).map(|(_, finding)| finding));
        report.add(epochs::findings(&observed, clock::now()));
    }
    report.add(check::identity::unreachable(&loaded.spec, &observed));
    report.add(trust::findings(&observed));
    let mismatches = check::identity::findings(&loaded.spec, &loaded.origins, &observed);
    let is_foreign = !mismatches.is_empty();
    report.add(mismatches);
    if is_foreign || observed.facts.is_empty() { Err(Stop::Refused) } else { Ok(observed) }
}

/// With a `limit`, every host is still locked, looked at and judged, and only the steps are narrowed. With a `backup`,
/// omitted fields keep what its cluster ran with.
pub async fn assess(
    job: &Job<'_>,
    purpose: Purpose,
    limit: Option<BTreeSet<NodeName>>,
    backup: Option<&Backup>,
    report: &mut Report,
) -> Result<Assessment, Stop> {
    let Job { loaded: loaded @ Loaded { spec, origins }, fleet, .. } = job;
    report.add(validate::spec_findings(loaded));
    let (spec, unreadable) = &supplied::read_into(spec, origins);
    report.add(unreadable.iter().cloned());
    // `check` goes on past errors wherever it can, so that one run shows them all.
    if purpose != Purpose::Check || report.findings.iter().any(|it| it.is_error() && NO_LOGIN.contains(&it.code)) {
        report.gate()?;
    }
    let fresh_id = fresh_id()?;
    let restored = backup.map(|backup| backup.manifest.settings_anew(&fresh_id));
    let mut observed = Observation { restored, ..look(job, purpose, report).await? };
    observed.forget_swaps();
    if let Some(blocker) = adopted::blockers(&observed).pop() {
        return Err(report.refuse(blocker));
    }
    let mut spec = versions::with_those_at_hand(spec, &observed);
    let directory = spec.artifacts.directory.clone();
    let lacks_image = || directory.is_some_and(|directory| artifacts::lacks_only_dns_cache(Path::new(&directory)));
    report.add(addons::drop_default_dns_cache(&mut spec, origins, observed.running().is_some(), lacks_image));
    let spec = &spec;
    let Resolved { mut cluster, reasons, findings } = resolve(spec, origins, &observed);
    let is_resolved = !any_error(&findings);
    report.add(findings);
    report.add(validate::settings_findings(spec, origins, &cluster.settings));
    report.add(registries::complete(&mut cluster, loaded, fleet, &observed).await);
    if let Some(backup) = backup {
        report.add(check::restore::take_up(backup, &spec.name, &mut cluster));
    }
    report.add(backups::complete(&mut cluster, loaded, fleet, &observed, backup).await);
    report.add(supplied::complete(&mut cluster, loaded, fleet, &observed).await);
    let kept = kept::of_settings(spec, origins, &mut cluster);
    let goal = cluster.settings.versions;
    report.add(validate::end_of_life(Package::ALL.map(|package| (package, goal.of(package))), clock::now()));
    if !route::moves(&cluster, &observed).is_empty() {
        route::follow(&mut cluster, &observed, &job.artifacts().map(artifacts::directory::at_hand).unwrap_or_default());
    }

    datagrams::choose_pod_links(fleet, &mut cluster, &observed, &fresh_id).await;

    let is_chosen = |host: &Host| limit.as_ref().is_none_or(|hosts| hosts.contains(&host.name));
    let in_scope = |host: &&Host| {
        purpose == Purpose::Check && is_chosen(host)
            || is_joining(host, &observed)
            || observed.moving_from(host).is_some()
    };
    let scope: BTreeSet<NodeName> = cluster.hosts.values().filter(in_scope).map(|host| host.name.clone()).collect();
    let site = Site { fleet, cluster: &cluster, observed: &observed };
    let closed = probe::closed(site).await;
    let to_probe = without_shared_addresses(&cluster, &check::hosts::findings(&cluster, origins, &observed), report);
    let mut flows = check::datagrams::flows(&to_probe, &observed);
    flows.retain(|flow| !closed.contains(&flow.to));
    let ((contents, unread), probed, mut lost, examined) = tokio::join!(
        observe::contents(site, spec),
        probe::run(fleet, &to_probe, &scope, &closed),
        datagrams::lost(fleet, flows, &fresh_id),
        examine::run(site, origins, purpose == Purpose::Check)
    );
    // After those, since a balancer would pass it on to their temporary listeners.
    report.add(endpoint::findings(site, origins, &scope).await);
    report.timings.phase("probe", "Read files and objects, and probe the paths");
    report.add(examined);
    report.add(unread);
    report.add(kept::finding(kept, spec, &cluster, &contents.addons));
    let blocked = probed.findings.iter().filter(|it| it.is_error()).flat_map(|it| it.hosts.clone()).collect();
    for cut_off in probed.findings.iter().filter(|finding| finding.code == Code::AddressUnreachable) {
        lost.retain(|flow| !cut_off.at_fault().iter().any(|host| [&flow.from, &flow.to].contains(&host)));
    }
    report.add(check::datagrams::findings(&lost));
    report.add(probed.findings.into_iter().map(|finding| with_address_source(finding, loaded, &reasons)));
    report.probed = Some(probed.results);
    for (name, sources) in probed.sources {
        cluster.hosts.entry(name).and_modify(|host| host.sources = sources);
    }

    let store = Store::of(&spec.artifacts, &cluster);
    let has_directory = || job.artifacts().is_some_and(Path::is_dir);
    let archives = match store.image_archives(&cluster.hosts.values().map(|host| host.platform.arch).collect()) {
        // Someone who only looks after a running cluster need not have its artifacts.
        Err(_) if scope.iter().all(|name| !is_joining(&cluster.hosts[name], &observed)) && !has_directory() => {
            ImageArchives::new()
        }
        archives => archives.unwrap_or_else(|finding| {
            report.refuse(finding);
            ImageArchives::new()
        }),
    };

    let inputs = Inputs {
        cluster: &cluster,
        observed: &observed,
        contents: &contents,
        archives: &archives,
        fresh_id: &fresh_id,
    };
    let (loaded, is_check) = (&Loaded { spec: spec.clone(), origins: origins.clone() }, purpose == Purpose::Check);
    let evidence =
        Evidence { loaded, inputs, is_resolved, blocked, findings: &report.findings, limit: limit.as_ref(), is_check };
    let (findings, plan) = quorate_planner::assess::assess(&evidence);
    report.add(findings);
    let plan = plan.ok_or(Stop::Refused)?;

    report.add(registries::prove_pulls(fleet, &inputs, &plan, origins).await);
    report.add(store.check(&plan.programs()));
    // A host that is reset to lose a role must be able to join again.
    for name in plan.losses().filter_map(|loss| if let Loss::Role(name, _) = loss { Some(name) } else { None }) {
        let host = &cluster.hosts[name];
        report.add(store.check(
            &DesiredState::of(&cluster, None, host).programs.into_iter().map(|own| (host.platform.arch, own)).collect(),
        ));
    }
    if !cluster.onward.is_empty() {
        report
            .add(registries::prove_pulls(fleet, &inputs, &quorate_planner::plan::later_pulls(&inputs), origins).await);
        report.add(versions::lacking_later(&store, &cluster, &observed));
    }
    report.add(artifacts::charts::findings(spec, &plan));
    report.add(
        spec.artifacts.directory.iter().flat_map(|root| artifacts::checksums::findings(&store, root.as_ref(), &plan)),
    );
    report.timings.phase("plan", "Plan, and check the artifacts and registries");
    let plan = Work { job, cluster: &cluster, observed: &observed, again: runs::APPLY }.review(plan, report).await?;
    Ok(Assessment { cluster, reasons, observed, plan, spec: spec.clone(), contents, archives, limit, reviewed: false })
}

/// Probes of an address that two hosts have would only blame their ports.
fn without_shared_addresses(cluster: &Cluster, of_hosts: &[Finding], report: &Report) -> Cluster {
    let mut cluster = cluster.clone();
    let findings = report.findings.iter().chain(of_hosts);
    for finding in findings.filter(|finding| finding.is_error() && finding.code == Code::AddressDuplicate) {
        cluster.hosts.retain(|name, _| !finding.hosts.contains(name));
    }
    cluster
}

/// Whether the host has yet to take up one of its roles.
fn is_joining(host: &Host, observed: &Observation) -> bool {
    let name = &host.name;
    let Some(facts) = observed.facts.get(name) else { return false };
    let Some(record) = &facts.record else { return true };
    let is_voter = || {
        let data = observed.etcd.hosts.get(name).and_then(|local| local.data);
        data.is_some_and(|data| observed.etcd.members().iter().any(|member| member.id == data.id && !member.learner))
    };
    let manifest = StaticPod::ApiServer.manifest_path();
    (host.has(Role::Etcd) && !is_voter())
        || (host.has(Role::ControlPlane) && !facts.owns_file(&manifest))
        || (host.is_node() && !record.owned.services.contains(&Service::Kubelet))
}

/// An address that nobody reaches may simply be the wrong one, so the finding says where it came from.
fn with_address_source(mut finding: Finding, loaded: &Loaded, reasons: &BTreeMap<NodeName, String>) -> Finding {
    let Some(name) = finding.hosts.first().filter(|_| finding.code == Code::AddressUnreachable) else { return finding };
    let is_advertised = loaded.spec.hosts.iter().any(|host| host.name == *name && host.advertise.is_some());
    let written = is_advertised.then(|| format!("from {}", loaded.origins.describe_host(name, "advertise")));
    if let Some(source) = written.or_else(|| reasons.get(name).cloned()) {
        finding.message += &format!(" ({source})");
    }
    finding
}

pub fn fresh_id() -> Result<String, Stop> {
    let mut bytes = [0; 8];
    aws_lc_rs::rand::fill(&mut bytes).map_err(|_| Stop::Failed("this machine gives no random numbers".to_owned()))?;
    Ok(hex::encode(bytes))
}
