//! `status`: the hosts and etcd's members as they are now.

use std::net::IpAddr;

use quorate_core::check;
use quorate_core::etcd::{EtcdView, Member};
use quorate_core::file::StaticPod;
use quorate_core::finding::Finding;
use quorate_core::names::{NodeName, Role};
use quorate_core::observed::Survey;
use quorate_core::resolve::remembered;
use quorate_core::spec::HostSpec;
use serde::Serialize;
use serde_json::json;

use super::Job;
use crate::display::text;
use crate::observe;
use crate::outcome::{Outcome, Report, Status};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct HostStatus {
    name: NodeName,
    roles: Vec<Role>,
    address: Option<IpAddr>,
    reachable: bool,
    /// A node is Ready; a host with only etcd has a healthy member.
    ready: bool,
    state: &'static str,
    api_server_ready: Option<bool>,
    version: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct MemberStatus {
    name: String,
    id: String,
    learner: bool,
    leader: bool,
    healthy: bool,
    database_bytes: Option<u64>,
}

pub async fn run(job: &Job<'_>, report: &mut Report) -> Outcome {
    let (spec, origins) = (&job.loaded.spec, &job.loaded.origins);
    let survey = observe::survey(&job.fleet, job.fleet.connect_all().await).await;
    report.add(check::identity::unreachable(spec, &survey));
    report.add(check::identity::findings(spec, origins, &survey));
    report.add(check::identity::unlisted(spec, &survey));
    report.add(no_quorum(&survey.etcd));
    report.add(check::offline::even_voters(spec, survey.etcd.quorum().voters));

    let (view, quorum) = (&survey.etcd, survey.etcd.quorum());
    let hosts: Vec<HostStatus> = spec.hosts.iter().map(|host| host_status(host, &survey)).collect();
    let mut members: Vec<MemberStatus> = view.members().iter().map(|member| member_status(member, view)).collect();
    members.sort_by(|a, b| a.name.cmp(&b.name));
    report.text = match survey.running() {
        Some(running) => format!("{}: Kubernetes {}\n\n", spec.name, running.settings.versions.kubernetes),
        None => format!("{}: no host that answers belongs to a cluster\n\n", spec.name),
    };
    report.text += &host_table(&hosts);
    if !members.is_empty() {
        report.text += &format!("\n{}\netcd has {quorum}.\n", member_table(&members));
    }
    let mut etcd = json!(quorum);
    (etcd["members"], etcd["writable"]) = (json!(members), json!(view.has_quorum()));
    report.set("name", &spec.name);
    report.set("hosts", hosts);
    report.set("etcd", etcd);
    // Showing a cluster in trouble is success; seeing nothing is not.
    Ok(if survey.facts.is_empty() { Status::Refused } else { Status::Done })
}

fn no_quorum(view: &EtcdView) -> Option<Finding> {
    let is_lost = !view.has_quorum() && view.hosts.values().any(|local| local.data.is_some());
    is_lost.then(|| {
        Finding::error("no-quorum", "etcd has no quorum, so the cluster is not writable", "run `quorate recover`")
    })
}

fn host_status(host: &HostSpec, survey: &Survey) -> HostStatus {
    let (name, node) = (&host.name, survey.node(&host.name));
    let recorded = survey.record(name).map(|record| record.claim.addresses);
    let is_node = host.roles.iter().any(|role| *role != Role::Etcd);
    let in_quorum = survey.etcd.hosts.get(name).is_some_and(|local| local.has_quorum);
    let ready = if is_node { node.is_some_and(|node| node.is_ready()) } else { in_quorum };
    let reachable = survey.facts.contains_key(name);
    let state = match (reachable, ready) {
        (false, _) => "unreachable",
        (true, _) if recorded.is_none() => "not joined",
        (true, true) if node.is_some_and(|node| node.is_cordoned()) => "Ready, cordoned",
        (true, true) => "Ready",
        (true, false) if is_node && survey.nodes.is_none() => "unknown",
        (true, false) => "NotReady",
    };
    HostStatus {
        name: name.clone(),
        roles: host.roles.iter().copied().collect(),
        address: recorded.or_else(|| Some(remembered(name, survey)?.0)).map(|own| own.advertise),
        reachable,
        ready,
        state,
        api_server_ready: host.roles.contains(&Role::ControlPlane).then(|| survey.is_ready(name, StaticPod::ApiServer)),
        version: node.and_then(|node| node.kubelet_version()).map(str::to_owned),
    }
}

fn member_status(member: &Member, view: &EtcdView) -> MemberStatus {
    MemberStatus {
        name: member.name.clone(),
        id: member.id.to_string(),
        learner: member.learner,
        leader: view.leader() == Some(member.id),
        healthy: view.is_healthy(member),
        database_bytes: view.live(member.id).map(|(_, status)| status.db_size),
    }
}

fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or_else(|| "-".to_owned(), |value| value.to_string())
}

fn host_table(hosts: &[HostStatus]) -> String {
    let row = |host: &HostStatus| {
        let api = or_dash(host.api_server_ready.map(|ready| if ready { "ready" } else { "down" }));
        [
            host.name.to_string(),
            text::joined(&host.roles),
            or_dash(host.address),
            host.state.to_owned(),
            api,
            or_dash(host.version.as_ref()),
        ]
    };
    text::table(["HOST", "ROLES", "ADDRESS", "STATE", "API", "VERSION"], hosts.iter().map(row))
}

fn member_table(members: &[MemberStatus]) -> String {
    let row = |member: &MemberStatus| {
        let role = match (member.leader, member.learner) {
            (true, _) => "leader",
            (false, true) => "learner",
            (false, false) => "voter",
        };
        let name = if member.name.is_empty() { "(never started)" } else { &member.name };
        let size = or_dash(member.database_bytes.map(|bytes| format!("{:.1} MB", bytes as f64 / 1e6)));
        [
            name.to_owned(),
            member.id.clone(),
            role.to_owned(),
            if member.healthy { "healthy" } else { "down" }.to_owned(),
            size,
        ]
    };
    text::table(["MEMBER", "ID", "ROLE", "STATE", "DATABASE"], members.iter().map(row))
}
