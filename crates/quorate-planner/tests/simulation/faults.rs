//! What goes wrong, and how it ends.

use quorate_model::cluster::PeerUrl;

use crate::world::{Etcd, World};

impl World {
    /// One fault or one repair. Gives its name and the host, unless it could not happen.
    pub fn disturb(&mut self) -> Option<(&'static str, usize)> {
        // A join is where the danger is, so its host gets more than its share.
        let newest =
            self.members.last().and_then(|member| self.hosts.iter().position(|host| host.url == member.peer_urls[0]));
        let index = newest.filter(|_| self.rng.u8(..3) == 0).unwrap_or_else(|| self.rng.usize(..self.hosts.len()));
        let what = match self.rng.u8(..16) {
            0..2 => self.set(index, "power lost", |host| host.powered = false),
            2..4 => self.set(index, "link cut", |host| host.linked = false),
            4 => self.set(index, "ssh lost", |host| host.ssh = false),
            5 => self.set(index, "etcd stopped", |host| host.etcd.unit = false),
            6 if self.has_voter_beside(index) => self.set(index, "disk wiped", |host| host.etcd = Etcd::default()),
            6 | 7 => self.leave_over(index)?,
            _ => {
                let broken =
                    (0..self.hosts.len()).filter(|&index| !self.hosts[index].answers() || !self.hosts[index].linked);
                let index = self.rng.choice(broken.collect::<Vec<_>>())?;
                self.repair(index);
                self.settle();
                return Some(("host repaired", index));
            }
        };
        self.settle();
        Some((what, index))
    }

    fn set(&mut self, index: usize, what: &'static str, change: fn(&mut crate::world::Host)) -> &'static str {
        change(&mut self.hosts[index]);
        what
    }

    fn repair(&mut self, index: usize) {
        let host = &mut self.hosts[index];
        (host.powered, host.linked, host.ssh) = (true, true, true);
    }

    /// Losing the last copy of the data calls for a backup, which is not what is simulated here.
    fn has_voter_beside(&self, index: usize) -> bool {
        self.voters().into_iter().filter_map(|id| self.holder(id)).any(|host| host.name != self.hosts[index].name)
    }

    /// Another tool begins a join and abandons it, perhaps with an address that nobody has.
    fn leave_over(&mut self, index: usize) -> Option<&'static str> {
        let wrong = self.rng.u8(..3) == 0;
        let url = if wrong { PeerUrl::reported_by_etcd("elsewhere".into()) } else { self.hosts[index].url.clone() };
        let learner = self.rng.u8(..3) > 0;
        self.add(self.leader?, &url, learner).ok()?;
        if learner && !wrong && self.rng.bool() && self.hosts[index].etcd.data.is_none() {
            self.hosts[index].etcd = Etcd { unit: true, joining: true, ..Etcd::default() };
        }
        Some(if learner { "leftover learner" } else { "leftover voter" })
    }

    /// Ends the faults. Every host comes back, except perhaps the one that is returned.
    pub fn calm(&mut self) -> Option<usize> {
        let index = self.rng.usize(..self.hosts.len());
        let dead = Some(index).filter(|_| self.rng.u8(..3) == 0 && self.has_voter_beside(index));
        (0..self.hosts.len()).for_each(|index| self.repair(index));
        if let Some(dead) = dead {
            self.hosts[dead].powered = false;
        }
        self.settle();
        dead
    }
}
