//! A failed path has two ends. This decides which is at fault, from the hosts' firewalls and from which paths work.

use std::collections::{BTreeMap, BTreeSet};

use quorate_model::base::NodeName;
use quorate_model::observed::{Direction, Drops, Filter};
use quorate_model::rpc::{Failure, Verdict};

use super::Path;
use crate::resolve::group::grouped;

pub type Probe<'a> = (&'a Path, &'a Verdict);

pub struct Judge<'a> {
    pub scope: &'a BTreeSet<NodeName>,
    pub filters: &'a BTreeMap<NodeName, Vec<Filter>>,
}

impl Judge<'_> {
    pub fn filters_of(&self, host: &NodeName) -> impl Iterator<Item = &Filter> {
        self.filters.get(host).into_iter().flatten()
    }

    /// The chains that could stop `port`: those that name it, else those that may drop anything.
    pub fn stopping(&self, host: &NodeName, direction: Direction, port: u16) -> Vec<&Filter> {
        let all = || self.filters_of(host).filter(move |filter| filter.direction == direction);
        let naming: Vec<_> = all().filter(|filter| filter.names(port)).collect();
        if naming.is_empty() { all().filter(|filter| filter.drops == Drops::Anything).collect() } else { naming }
    }

    /// How strongly a host's firewall suggests that it stops `port`.
    fn suspicion(&self, host: &NodeName, direction: Direction, port: u16) -> u8 {
        match self.stopping(host, direction, port).first() {
            Some(filter) if filter.names(port) => 3,
            Some(_) => 2,
            // A rule in the other direction can drop the replies.
            None => self.filters_of(host).any(|filter| filter.names(port)).into(),
        }
    }

    fn firewall_explains(&self, &(path, verdict): &Probe) -> bool {
        let stops = |host, direction| !self.stopping(host, direction, path.port()).is_empty();
        !matches!(verdict, Verdict::NotConnected { how: Failure::NoRoute, .. })
            && (stops(&path.to, Direction::Incoming) || stops(&path.from, Direction::Outgoing))
    }

    /// The host whose address, rather than some port, explains the most failures. Take its probes away and ask again.
    pub fn cut_off<'a>(&self, probes: &[Probe<'a>]) -> Option<&'a NodeName> {
        let mut ends: BTreeMap<&NodeName, (Vec<Probe>, Vec<Probe>)> = BTreeMap::new();
        for &probe in probes.iter().filter(|(path, _)| path.from != path.to) {
            ends.entry(&probe.0.to).or_default().0.push(probe);
            ends.entry(&probe.0.from).or_default().1.push(probe);
        }
        let candidates = ends.iter().filter(|(host, (incoming, outgoing))| self.is_cut_off(host, incoming, outgoing));
        let weight = |&(host, (incoming, outgoing)): &(&&NodeName, &(Vec<Probe>, Vec<Probe>))| {
            let failures = incoming.iter().chain(outgoing).filter(|probe| nothing_got_through(probe)).count();
            (incoming.iter().any(wrong_host), failures, self.filters_of(host).count() > 0, self.scope.contains(*host))
        };
        candidates.max_by_key(weight).map(|(&host, _)| host)
    }

    fn is_cut_off(&self, host: &NodeName, incoming: &[Probe], outgoing: &[Probe]) -> bool {
        let all_fail = |probes: &[Probe]| !probes.is_empty() && probes.iter().all(nothing_got_through);
        let unexplained = |probes: &[Probe]| all_fail(probes) && !probes.iter().any(|p| self.firewall_explains(p));
        // Its own firewall may be what cuts it off, but then no one port is the matter.
        let isolated = all_fail(incoming)
            && all_fail(outgoing)
            && !incoming.iter().any(|(path, _)| self.filters_of(host).any(|filter| filter.names(path.port())))
            && outgoing.iter().all(|(path, _)| self.stopping(&path.to, Direction::Incoming, path.port()).is_empty());
        // Members that work with each other are not each at fault for a newcomer that reaches none of them.
        let reaches_no_member =
            unexplained(outgoing) && outgoing.iter().all(|(path, _)| !self.scope.contains(&path.to));
        incoming.iter().any(wrong_host) || unexplained(incoming) || isolated || reaches_no_member
    }

    /// Sorts blocked paths, all to one port, by the host at fault.
    pub fn blame_port<'a>(&self, blocked: &[Probe<'a>]) -> BTreeMap<&'a NodeName, Vec<Probe<'a>>> {
        self.blame(blocked, |host, direction, port| self.suspicion(host, direction, port))
    }

    pub fn blame_size<'a>(&self, lost: &[Probe<'a>]) -> BTreeMap<&'a NodeName, Vec<Probe<'a>>> {
        self.blame(lost, |host, _, _| self.filters_of(host).any(|filter| filter.drops == Drops::BySize).into())
    }

    /// The more suspect firewall decides; then the host with more failures; then the newer one; then the receiver.
    fn blame<'a>(
        &self,
        failed: &[Probe<'a>],
        suspicion: impl Fn(&NodeName, Direction, u16) -> u8,
    ) -> BTreeMap<&'a NodeName, Vec<Probe<'a>>> {
        let mut failures: BTreeMap<&NodeName, usize> = BTreeMap::new();
        for host in failed.iter().flat_map(|(path, _)| [&path.from, &path.to]) {
            *failures.entry(host).or_default() += 1;
        }
        grouped(failed.iter().map(|&(path, verdict)| {
            let guilt = |host: &NodeName, direction| {
                (suspicion(host, direction, path.port()), failures.get(host), self.scope.contains(host))
            };
            let dialler = guilt(&path.from, Direction::Outgoing) > guilt(&path.to, Direction::Incoming);
            (if dialler { &path.from } else { &path.to }, (path, verdict))
        }))
    }
}

pub fn wrong_host((_, verdict): &Probe) -> bool {
    matches!(verdict, Verdict::WrongHost(_))
}

pub fn nothing_got_through((_, verdict): &Probe) -> bool {
    matches!(verdict, Verdict::NotConnected { spare_connected: false, .. } | Verdict::WrongHost(_))
}
