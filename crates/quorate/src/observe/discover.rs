//! From one `[USER@]HOST[:PORT]` to sessions with the hosts of its cluster, with no cluster file and no API.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::pin::pin;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::{join_all, maybe_done, pending};
use quorate_model::base::{Code, Finding, InvalidName, NodeName};
use quorate_model::observed::Facts;
use quorate_model::observed::installation::host_of;
use quorate_model::rpc::{Dial, GatherFacts, ObserveEtcd, Target, Verdict};
use quorate_model::spec::{Spec, Ssh};

use crate::input::options::Options;
use crate::input::source;
use crate::output::outcome::{Report, Stop};
use crate::remote::fleet::Fleet;
use crate::ssh::{Connector, Session};

/// Another host of the cluster, as one of its members or files knows it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Peer {
    /// A name that the operator's SSH configuration may know.
    pub name: Option<NodeName>,
    /// An address, or a DNS name.
    pub address: String,
}

pub struct Discovery {
    connector: Arc<Connector>,
    /// The host that was named, under its own name like all others.
    pub first: NodeName,
    /// As they were when each host was reached. The clock is not yet relative to the operator's.
    pub facts: BTreeMap<NodeName, Facts>,
    /// What worked for each host.
    pub logins: BTreeMap<NodeName, Ssh>,
    /// The peers that could not be reached, by address, with the first attempt's failure.
    pub unreachable: BTreeMap<String, Finding>,
    sessions: BTreeMap<NodeName, Session>,
    /// The host that was named, and those that a trusted host gave as a control plane or a member of etcd.
    trusted: BTreeSet<NodeName>,
    /// The addresses that were tried with a name too.
    tried: BTreeSet<String>,
}

impl Discovery {
    /// Reaches the one host. It changes nothing there.
    pub async fn start(target: &str, options: &Options, report: &mut Report) -> Result<Self, Stop> {
        let login = parse_target(target)?;
        let connector = Arc::new(source::connector(options, &Spec::default())?);
        let first = provisional_name(login.host.as_deref().unwrap_or_default()).map_err(Stop::input)?;
        let (session, facts) = reach(&connector, &first, &login).await.map_err(|finding| report.refuse(finding))?;
        let (facts_by_name, logins, unreachable, sessions, trusted, tried) = Default::default();
        let mut found = Self { connector, first, facts: facts_by_name, logins, unreachable, sessions, trusted, tried };
        found.first = found.enter(session, facts, login, true);
        Ok(found)
    }

    /// The hosts reached so far. It shares their sessions, so closing one fleet closes all.
    pub fn fleet(&self) -> Fleet {
        Fleet::new(self.connector.clone(), self.logins.clone(), self.trusted.clone(), &self.sessions)
    }

    /// Reaches the etcd members and API servers that the reached hosts know of, until none is new.
    pub async fn follow_members(&mut self) {
        loop {
            let sessions = self.fleet().live_trusted();
            let lists = join_all(sessions.iter().map(|session| session.call(ObserveEtcd::Quickly))).await;
            let members = lists.into_iter().flatten().flat_map(|local| local.members.unwrap_or_default());
            let mut peers: Vec<Peer> = Vec::new();
            for member in members {
                let peer = |url: &str| Peer { name: member.name.parse().ok(), address: host_of(url).to_owned() };
                peers.extend(member.peer_urls.iter().take(1).map(|url| peer(url.as_str())));
            }
            // A member list is the better witness: the files also name members that have left since.
            let has_list = !peers.is_empty();
            for (_, facts) in self.trusted_facts().filter(|_| !has_list) {
                let installed = &facts.installation;
                let named = installed.etcd.iter().flat_map(|member| member.initial_cluster());
                peers.extend(named.map(|(name, url)| Peer { name: name.parse().ok(), address: host_of(url).into() }));
                peers.extend(installed.known_hosts().into_iter().map(|address| Peer { name: None, address }));
            }
            let before = self.trusted.len();
            self.visit(peers).await;
            if self.trusted.len() == before {
                return;
            }
        }
    }

    pub fn trusted_facts(&self) -> impl Iterator<Item = (&NodeName, &Facts)> {
        self.facts.iter().filter(|(name, _)| self.trusted.contains(*name))
    }

    /// Reaches those of these control planes and members that are new, all at once.
    pub async fn visit(&mut self, peers: impl IntoIterator<Item = Peer>) {
        self.visit_nodes(peers.into_iter().map(|peer| (peer, true))).await;
    }

    /// Likewise, each with whether it is trusted. Those that are come first.
    pub async fn visit_nodes(&mut self, peers: impl IntoIterator<Item = (Peer, bool)>) {
        let mut new: Vec<(Peer, bool)> = Vec::new();
        for (peer, is_trusted) in peers {
            // A worker may say that it has any address.
            let is_reached = self.host_at(&peer.address).is_some_and(|name| !is_trusted || self.trusted.contains(name));
            let has_failed = self.unreachable.contains_key(&peer.address)
                && (peer.name.is_none() || self.tried.contains(&peer.address));
            if !is_reached && !has_failed && new.iter().all(|(one, _)| one.address != peer.address) {
                new.push((peer, is_trusted));
            }
        }
        let outcomes = join_all(new.iter().map(|(peer, _)| self.try_logins(peer))).await;
        for ((peer, is_trusted), outcome) in new.into_iter().zip(outcomes) {
            self.tried.extend(peer.name.map(|_| peer.address.clone()));
            match outcome {
                Ok((session, facts, login)) => {
                    self.unreachable.remove(&peer.address);
                    // A virtual IP or a balancer's name leads to a host that is known already.
                    let known = self.facts.iter().find(|(_, known)| is_same_machine(known, &facts));
                    match known.map(|(name, _)| name.clone()) {
                        Some(name) if self.trusted.contains(&name) || !is_trusted => session.close().await,
                        known => {
                            self.forget(known).await;
                            self.enter(session, facts, login, is_trusted);
                        }
                    }
                }
                Err(finding) => drop(self.unreachable.insert(peer.address, finding)),
            }
        }
    }

    /// The reached host that has this address, or is dialled at it.
    pub fn host_at(&self, address: &str) -> Option<&NodeName> {
        let is_login = |name: &NodeName| self.logins.get(name).is_some_and(|ssh| ssh.host.as_deref() == Some(address));
        let mut hosts = self.trusted_facts().chain(&self.facts);
        hosts.find(|(name, facts)| answers_to(facts, address) || is_login(name)).map(|(name, _)| name)
    }

    /// By its address, by its name, and then through the first host, which shares a network with it.
    async fn try_logins(&self, peer: &Peer) -> Result<(Session, Facts, Ssh), Finding> {
        let unnamed = |error| Code::HostUnreachable.error(format!("{error}"), "name that host instead");
        let name = peer.name.clone().map_or_else(|| provisional_name(&peer.address), Ok).map_err(unnamed)?;
        let typed = &self.logins[&self.first];
        let at = |host: &str| Ssh { host: Some(host.to_owned()), ..typed.clone() };
        let direct = self.connector.borrow_account(&self.first, typed, at(&peer.address)).await;
        let jumping = Ssh { jump: Some(as_jump(typed)), ..direct.clone() };
        // Found out meanwhile, so that a dead host is waited for once.
        let mut others = pin!(maybe_done(self.other_ways(peer, &name, &direct, jumping)));
        let attempt = tokio::select! {
            attempt = reach(&self.connector, &name, &direct) => attempt,
            never = others.as_mut().then(|()| pending()) => never,
        };
        let mut failure = match attempt {
            Ok((session, facts)) => return Ok((session, facts, direct.clone())),
            Err(finding) => finding,
        };
        others.as_mut().await;
        let (is_same_place, jumping) = others.take_output().unwrap_or_default();
        // If the host answered and refused, a jump leads to the same refusal, but its name may bring another key.
        let is_silent = failure.code == Code::HostUnreachable;
        let by_name = peer.name.iter().filter(|_| !(is_silent && is_same_place)).map(|name| at(name.as_str()));
        for login in by_name.chain(jumping.filter(|_| is_silent)) {
            match reach(&self.connector, &name, &login).await {
                Ok((session, facts)) if answers_to(&facts, &peer.address) => return Ok((session, facts, login)),
                Ok((session, _)) => session.close().await,
                Err(finding) if login.jump.is_some() && finding.code != failure.code => {
                    failure = failure.detail(format!("through {}: {}", self.first, finding.message));
                }
                Err(_) => {}
            }
        }
        Err(failure)
    }

    /// Whether the peer's name leads where its address does; and the jump, unless the first host gets no answer either.
    async fn other_ways(&self, peer: &Peer, name: &NodeName, direct: &Ssh, jumping: Ssh) -> (bool, Option<Ssh>) {
        let by_name = Ssh { host: Some(name.to_string()), ..self.logins[&self.first].clone() };
        let Some(place) = self.connector.destination(name, direct).await else { return (false, Some(jumping)) };
        let targets = vec![Target { host: peer.address.clone(), port: place.port(), listeners: None }];
        let (named, dialled) =
            tokio::join!(self.connector.destination(name, &by_name), self.sessions[&self.first].call(Dial { targets }));
        let is_dead = dialled.iter().flatten().any(|one| matches!(one.verdict, Verdict::NotConnected { .. }));
        (named == Some(place), (!is_dead).then_some(jumping))
    }

    async fn forget(&mut self, host: Option<NodeName>) {
        let Some((name, session)) = host.and_then(|name| self.sessions.remove_entry(&name)) else { return };
        session.close().await;
        self.facts.remove(&name);
        self.logins.remove(&name);
    }

    fn enter(&mut self, session: Session, facts: Facts, login: Ssh, is_trusted: bool) -> NodeName {
        let recorded = facts.record.as_ref().map(|record| record.claim.name.clone());
        let own = [recorded, facts.installation.node_name.clone(), facts.hostname.parse().ok()];
        let numbered = (1..).filter_map(|number| format!("host-{number}").parse().ok());
        // A worker keeps the name of its Node, and cannot take a control plane's.
        let mut names =
            own.into_iter().flatten().filter(|_| is_trusted).chain([session.name().clone()]).chain(numbered);
        let name = names.find(|name| !self.facts.contains_key(name)).unwrap_or_else(|| session.name().clone());
        self.sessions.insert(name.clone(), session.renamed(name.clone()));
        self.facts.insert(name.clone(), facts);
        self.logins.insert(name.clone(), login);
        self.trusted.extend(is_trusted.then(|| name.clone()));
        name
    }
}

async fn reach(connector: &Connector, name: &NodeName, login: &Ssh) -> Result<(Session, Facts), Finding> {
    let session = connector.connect(name, login).await?;
    let facts = session.call(GatherFacts).await.map_err(|error| error.unreadable().on(name))?;
    Ok((session, facts))
}

fn answers_to(facts: &Facts, address: &str) -> bool {
    let mut urls = facts.installation.etcd.iter().flat_map(|member| member.peer_urls());
    let recorded = facts.record.as_ref().map(|record| record.claim.addresses.advertise);
    address.parse::<IpAddr>().is_ok_and(|own| facts.interface_with(own).is_some() || recorded == Some(own))
        || urls.any(|url| host_of(url) == address)
}

/// Cloned machines may share their identifier, but not their addresses too.
fn is_same_machine(one: &Facts, other: &Facts) -> bool {
    (&one.machine_id, &one.hostname) == (&other.machine_id, &other.hostname)
        && other.ssh_address.is_none_or(|address| one.interface_with(address).is_some())
}

/// What a host is called until it has told its own name.
fn provisional_name(host: &str) -> Result<NodeName, InvalidName> {
    let plain = host.replace(|letter: char| !letter.is_ascii_alphanumeric(), "-");
    host.parse().or_else(|_| plain.trim_matches('-').parse()).or_else(|_| "host".parse())
}

fn as_jump(login: &Ssh) -> String {
    let host = login.host.as_deref().unwrap_or_default();
    let user = login.user.as_ref().map(|user| format!("{user}@")).unwrap_or_default();
    let port = login.port.map(|port| format!(":{port}")).unwrap_or_default();
    if host.contains(':') { format!("{user}[{host}]{port}") } else { format!("{user}{host}{port}") }
}

/// `[USER@]HOST[:PORT]`, where an IPv6 address takes brackets if it has a port.
pub fn parse_target(target: &str) -> Result<Ssh, Stop> {
    let bad = || Stop::Input(format!("{target:?} is not a host: write [USER@]HOST[:PORT]"));
    let (user, rest) = target.rsplit_once('@').map_or((None, target), |(user, rest)| (Some(user), rest));
    let (host, port) = match rest.strip_prefix('[') {
        Some(inner) => match inner.split_once(']').ok_or_else(bad)? {
            (host, "") => (host, None),
            (host, port) => (host, Some(port.strip_prefix(':').ok_or_else(bad)?)),
        },
        None => match rest.split_once(':') {
            Some((host, port)) if !port.contains(':') => (host, Some(port)),
            _ => (rest, None),
        },
    };
    let port = port.map(str::parse).transpose().map_err(|_| bad())?;
    let is_word = |text: &str| {
        !text.is_empty() && !text.starts_with('-') && !text.contains(|c: char| c.is_whitespace() || c.is_control())
    };
    if !is_word(host) || !user.is_none_or(is_word) {
        return Err(bad());
    }
    Ok(Ssh { host: Some(host.to_owned()), user: user.map(str::to_owned), port, ..Ssh::default() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn targets_are_read_as_ssh_users_write_them() {
        let ssh = parse_target("ops@node1:2222").unwrap();
        assert_eq!((ssh.user.as_deref(), ssh.host.as_deref(), ssh.port), (Some("ops"), Some("node1"), Some(2222)));
        for same in ["ops@node1:2222", "[fd00::1]:22", "node_1"] {
            assert_eq!(as_jump(&parse_target(same).unwrap()), same);
        }
        assert_eq!(parse_target("fd00::1").unwrap().host.as_deref(), Some("fd00::1"));
        for bad in ["", "@a", "a:port", "a:70000", "-oProxyCommand=x", "a b", "[a", "[a]b"] {
            assert!(parse_target(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn any_host_has_a_name_to_begin_with() {
        let names = ["Pi", "fd00::1", "node_1", "::"].map(|host| provisional_name(host).unwrap().to_string());
        assert_eq!(names, ["pi", "fd00--1", "node-1", "host"]);
    }
}
