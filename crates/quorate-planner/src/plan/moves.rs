//! Hosts that get a new address: their members of etcd first, in a plan of their own, and then all else.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use quorate_model::base::{Code, ETCD_PEER_PORT, Role, Service, list};
use quorate_model::cluster::majority;
use quorate_model::rpc::RedirectPeers;

use super::{Action, Disruption, Graph, Inputs, Milestone, StepId, Target, inherited_etcd, outage};

/// Makes the plan partial if a member has to move.
pub(super) fn members(graph: &mut Graph, inputs: &Inputs, targets: &[Target]) {
    let Inputs { cluster, observed, .. } = inputs;
    let view = &observed.etcd;
    let is_member = |target: &&Target| target.host.has(Role::Etcd) && observed.has_etcd_data(target.name());
    let members = Vec::from_iter(targets.iter().filter(is_member));
    let mut movers =
        Vec::from_iter(members.iter().copied().filter(|target| observed.moving_from(target.host).is_some()));
    if movers.is_empty() {
        return;
    } else if !view.has_quorum() {
        return all_at_once(graph, inputs, &members);
    }
    let id_of = |target: &Target| Some(view.hosts.get(target.name())?.data?.id);
    let member_of = |target: &Target| view.members().iter().find(|member| Some(member.id) == id_of(target));
    let is_healthy = |target: &Target| member_of(target).is_some_and(|member| view.is_healthy(member));
    movers.retain(|target| {
        member_of(target).is_some_and(|member| {
            !member.peer_urls.contains(&target.host.addresses.peer_url())
                || target.is_stale(Service::Etcd)
                || !inherited_etcd::staying(inputs, target).is_empty()
        })
    });
    // One that is cut off costs nothing, and is a spare for the others afterwards.
    movers.sort_by_key(|target| (is_healthy(target), outage::leads(observed, target.name())));
    let (mut last, mut quorum) =
        (Vec::from_iter(members.iter().flat_map(|target| graph.ready_for_etcd(target.name()))), view.quorum());
    for target in &movers {
        let Some(member) = member_of(target).cloned() else { continue };
        let (name, files) = (target.name(), inherited_etcd::staying(inputs, target));
        graph.partial = true;
        // A run that was killed has restarted it already.
        if files.is_empty() && !target.is_stale(Service::Etcd) && is_healthy(target) {
            graph.then(
                Some(name),
                Action::SetPeerUrl { id: member.id, url: target.host.addresses.peer_url() },
                &mut last,
            );
            continue;
        }
        let id = graph.then(
            Some(name),
            Action::MoveMember { member, url: target.host.addresses.peer_url(), files },
            &mut last,
        );
        if is_healthy(target) {
            graph.findings.extend(outage::cannot_spare(observed, quorum, [name].into_iter(), "a move"));
            graph[id].disruption = outage::of_member(cluster, observed, quorum, name, "moves its member");
        } else {
            quorum = quorate_model::observed::Quorum::new(quorum.voters, quorum.healthy + 1, quorum.learners);
        }
        graph[id].quorum = Some(quorum);
    }
}

/// Without a quorum no URL can be changed. So each member is led to its peers' new addresses, until they have agreed.
fn all_at_once(graph: &mut Graph, inputs: &Inputs, members: &[&Target]) {
    let Inputs { cluster, observed, .. } = inputs;
    graph.partial = true;
    let listed = Vec::from_iter(cluster.with_role(Role::Etcd));
    if members.len() < majority(listed.len().max(observed.etcd.quorum().voters)) {
        let message =
            format!("etcd has no quorum, and its data is only on {}", list(members.iter().map(|target| target.name())));
        let fix = "let most members answer, each with its new `address` and `ssh.host`";
        return graph.findings.push(Code::NoQuorum.error(message, fix));
    }
    let peer = |address| SocketAddr::new(address, ETCD_PEER_PORT);
    let redirects = listed
        .iter()
        .filter_map(|host| Some((peer(observed.moving_from(host)?.advertise), peer(host.addresses.advertise))));
    let redirect = Action::RedirectPeers(RedirectPeers(redirects.filter(|(old, new)| old != new).collect()));
    let ready = Vec::from_iter(members.iter().flat_map(|target| graph.ready_for_etcd(target.name())));
    let names = BTreeSet::from_iter(members.iter().map(|target| target.name().clone()));
    let redirected = graph.on_each(&names, &redirect, &ready);
    let start = |target: &&Target| {
        let start = Action::Start { service: Service::Etcd, files: inherited_etcd::staying(inputs, target) };
        graph.add(Some(target.name()), start, redirected.clone())
    };
    let mut last = Vec::from_iter(members.iter().map(start));
    graph.then(None, Action::AwaitQuorum { members: names.clone() }, &mut last);
    for target in members.iter().filter(|target| observed.moving_from(target.host).is_some()) {
        let Some(data) = observed.etcd.hosts.get(target.name()).and_then(|local| local.data) else { continue };
        graph.then(
            Some(target.name()),
            Action::SetPeerUrl { id: data.id, url: target.host.addresses.peer_url() },
            &mut last,
        );
    }
}

/// Once the Nodes have their new addresses. A run that was killed may have left a redirect on any member.
pub(super) fn conclude(graph: &mut Graph, inputs: &Inputs, targets: &[Target]) {
    let movers = Vec::from_iter(targets.iter().filter(|target| inputs.observed.moving_from(target.host).is_some()));
    let members = targets
        .iter()
        .filter(|target| target.host.has(Role::Etcd) && movers.iter().any(|mover| mover.host.has(Role::Etcd)));
    for name in members.map(Target::name) {
        graph.add(Some(name), Action::RedirectPeers(RedirectPeers(Vec::new())), graph.at(Milestone::EtcdReady));
    }
    for name in movers.iter().filter(|target| target.host.is_node()).map(|target| target.name()) {
        let needs: Vec<StepId> = [graph.steps_on(Some(name)), graph.at(Milestone::ApiReady)].concat();
        let id = graph.add(Some(name), Action::RestartHostPods, needs);
        graph[id].disruption = Some(Disruption::Move(name.clone()));
    }
}
