//! `doctor HOST` and `logs HOST`, which need no cluster file.

use std::collections::BTreeMap;
use std::time::Duration;

use quorate_model::base::{DAEMON_CONFIG, Finding, NodeName, is_loopback, list};
use quorate_model::cluster::Member;
use quorate_model::observed::installation::host_of;
use quorate_model::observed::{Node, Observation};
use quorate_model::rpc::{Inspect, ReadStoredMembers};
use quorate_model::spec::Spec;
use quorate_model::stored::Config;

use crate::input::options::Options;
use crate::input::source;
use crate::observe;
use crate::observe::discover::{Discovery, Peer};
use crate::output::outcome::{Report, Stop};
use crate::remote::api::Api;
use crate::remote::fleet::Fleet;

/// The observation asks again, and for longer.
const NODES_WITHIN: Duration = Duration::from_secs(3);

/// Whether a file is to say how `target` is reached: one was named, or `cluster.yaml` lists it.
pub fn is_in_a_file(target: &str, options: &Options) -> bool {
    let is_named = options.file.is_some() || options.inventory.is_some();
    is_named || source::load_to_look(options).is_ok_and(|(source, _)| listed(target, &source.loaded.spec).is_ok())
}

pub fn listed(target: &str, spec: &Spec) -> Result<NodeName, Stop> {
    let name = target.parse::<NodeName>().ok().filter(|name| spec.hosts.iter().any(|host| host.name == *name));
    let names = || list(spec.hosts.iter().take(20).map(|host| &host.name));
    name.ok_or_else(|| Stop::Input(format!("the file has no host {target}; it has {}", names())))
}

/// Every host that etcd or the API knows of, beginning with `target`.
pub async fn whole_cluster(target: &str, options: &Options, report: &mut Report) -> Result<(Fleet, Observation), Stop> {
    let mut found = Discovery::start(target, options, report).await?;
    // One is enough, and a dead one is then waited for once, under its name.
    for server in balanced_servers(&found).await {
        if found.facts.len() == 1 {
            found.visit([server]).await;
        }
    }
    // Nodes first, so that a dead worker and a dead member are waited for together.
    let mut nodes = nodes_of(&found).await;
    found.visit_nodes(nodes.clone()).await;
    let reached = found.facts.len();
    if nodes.is_empty() {
        let members = stored_members(&found).await;
        found.visit(members).await;
    }
    found.follow_members().await;
    if nodes.is_empty() && found.facts.len() > reached {
        nodes = nodes_of(&found).await;
        found.visit_nodes(nodes).await;
    }
    let silent = found.unreachable.iter().filter(|(address, _)| found.host_at(address).is_none());
    let silent = silent.filter_map(|(_, finding)| Some((finding.hosts.first()?.clone(), finding.clone())));
    let silent: BTreeMap<NodeName, Finding> = silent.filter(|(name, _)| !found.facts.contains_key(name)).collect();
    let fleet = found.fleet();
    let observed = observe::cluster(&fleet, silent).await;
    Ok((fleet, observed))
}

/// A worker of Quorate's calls the API on loopback, so only its daemon knows the control planes.
pub async fn balanced_servers(found: &Discovery) -> Vec<Peer> {
    let is_worker = found.facts.values().all(|facts| facts.installation.api_server().is_none());
    let Some(session) = found.fleet().get(&found.first).ok().filter(|_| is_worker) else { return Vec::new() };
    let files = session.call(Inspect { read: vec![DAEMON_CONFIG.to_owned()], ..Inspect::default() }).await;
    let config = files.ok().and_then(|seen| Config::parse(seen.files.get(DAEMON_CONFIG)?.text.as_bytes()).ok());
    let servers = config.into_iter().flat_map(|config| config.api_servers);
    servers.map(|server| Peer { name: None, address: server.ip().to_string() }).collect()
}

/// With every member stopped, only the database knows of those that joined after this host.
async fn stored_members(found: &Discovery) -> Vec<Peer> {
    let members = found.fleet().call(&found.first, ReadStoredMembers).await.unwrap_or_default();
    let peer = |member: Member| {
        Some(Peer { name: member.name.parse().ok(), address: host_of(member.peer_urls.first()?.as_str()).to_owned() })
    };
    members.into_iter().filter_map(peer).filter(|peer| !is_loopback(&peer.address)).collect()
}

/// The control planes first, each with whether it is one.
async fn nodes_of(found: &Discovery) -> Vec<(Peer, bool)> {
    let planes = found.trusted_facts().filter(|(_, facts)| facts.installation.api_server().is_some());
    let api = Api::new(&found.fleet(), planes.map(|(name, _)| name.clone()));
    let nodes = tokio::time::timeout(NODES_WITHIN, api.try_nodes()).await.ok().and_then(Result::ok).unwrap_or_default();
    let peer = |(name, node): (NodeName, Node)| {
        Some((Peer { name: Some(name), address: node.address()?.to_string() }, node.is_control_plane()))
    };
    let mut peers: Vec<(Peer, bool)> = nodes.into_iter().filter_map(peer).collect();
    peers.sort_by_key(|(_, is_control_plane)| !is_control_plane);
    peers
}
