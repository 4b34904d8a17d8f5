//! Hosts, and the etcd cluster on them as it really is. The rules for changing its members are in `rules.rs`.

use fastrand::Rng;
use quorate_model::base::NodeName;
use quorate_model::cluster::{DataIdentity, Member, MemberId, PeerUrl, majority};
use quorate_model::observed::{EtcdView, LocalEtcd, MemberStatus};

const CLUSTER_ID: u64 = 0xc1;
const SECONDS_PER_TICK: u64 = 2;

pub struct Host {
    pub name: NodeName,
    pub url: PeerUrl,
    pub powered: bool,
    /// Its peers can reach it.
    pub linked: bool,
    /// Quorate can reach it.
    pub ssh: bool,
    pub etcd: Etcd,
}

/// All that a wipe takes away.
#[derive(Default)]
pub struct Etcd {
    pub unit: bool,
    pub data: Option<MemberId>,
    /// It was started empty, and takes the identity of whichever unstarted member has its URL.
    pub joining: bool,
    /// Ticks until its first snapshot is in. Until then it answers nothing.
    pub receiving: u32,
    pub connected_since: Option<u64>,
    /// What it last heard, which goes stale while it is cut off.
    pub applied: u64,
    pub members: Vec<Member>,
    pub leader: Option<MemberId>,
}

impl Host {
    pub fn answers(&self) -> bool {
        self.powered && self.ssh
    }

    pub fn runs(&self, id: MemberId) -> bool {
        self.powered && self.etcd.unit && self.etcd.data == Some(id)
    }
}

pub struct World {
    pub hosts: Vec<Host>,
    pub members: Vec<Member>,
    pub leader: Option<MemberId>,
    pub committed: u64,
    /// How far the leader believes that the learner has come. The learner's death does not lower it.
    pub learner_match: u64,
    pub now: u64,
    /// From 3.5.30 on, adding needs only a majority to be connected.
    pub lenient: bool,
    /// Clients are writing.
    pub busy: bool,
    pub rng: Rng,
    last_id: u64,
}

impl World {
    pub fn new(mut rng: Rng, hosts: usize, founders: usize) -> Self {
        let host = |number| Host {
            name: format!("n{number}").parse().expect("a valid name"),
            url: PeerUrl::reported_by_etcd(format!("u{number}")),
            powered: true,
            linked: true,
            ssh: true,
            etcd: Etcd::default(),
        };
        let mut world = Self {
            hosts: (1..=hosts).map(host).collect(),
            members: Vec::new(),
            leader: None,
            committed: rng.u64(5..5000),
            learner_match: 0,
            now: 0,
            lenient: rng.bool(),
            busy: rng.bool(),
            rng,
            last_id: 0xa0,
        };
        let mut order: Vec<_> = (0..hosts).collect();
        world.rng.shuffle(&mut order);
        for &index in &order[..founders] {
            let id = world.enrol(world.hosts[index].url.clone(), false);
            world.hosts[index].etcd = Etcd { unit: true, data: Some(id), ..Etcd::default() };
        }
        world.settle();
        world.now = 60;
        world
    }

    pub fn enrol(&mut self, url: PeerUrl, learner: bool) -> MemberId {
        self.last_id += 1;
        let id = MemberId(self.last_id);
        self.members.push(Member { id, name: String::new(), peer_urls: vec![url], learner });
        id
    }

    pub fn index(&self, name: &NodeName) -> usize {
        self.hosts.iter().position(|host| host.name == *name).expect("a host of this world")
    }

    pub fn member(&self, id: MemberId) -> Option<&Member> {
        self.members.iter().find(|member| member.id == id)
    }

    pub fn voters(&self) -> Vec<MemberId> {
        self.members.iter().filter(|member| !member.learner).map(|member| member.id).collect()
    }

    pub fn holder(&self, id: MemberId) -> Option<&Host> {
        self.hosts.iter().find(|host| host.etcd.data == Some(id))
    }

    /// Running, and not cut off.
    pub fn is_present(&self, id: MemberId) -> bool {
        self.holder(id).is_some_and(|host| host.runs(id) && host.linked)
    }

    /// The voters that can acknowledge a write. One that is alone needs no link.
    pub fn acting(&self) -> Vec<MemberId> {
        let mut voters = self.voters();
        let alone = voters.len() == 1;
        voters.retain(|&id| self.holder(id).is_some_and(|host| host.runs(id) && (host.linked || alone)));
        voters
    }

    /// How many more voters may fail. Below zero there is no quorum.
    pub fn margin(&self) -> isize {
        self.acting().len() as isize - majority(self.voters().len()) as isize
    }

    pub fn tick(&mut self) {
        self.now += SECONDS_PER_TICK;
        if self.busy && self.leader.is_some() {
            self.committed += self.rng.u64(1..4);
        }
        for host in self.hosts.iter_mut().filter(|host| host.etcd.connected_since.is_some()) {
            host.etcd.receiving = host.etcd.receiving.saturating_sub(1);
        }
        self.settle();
    }

    /// Elects a leader, and brings every member that can hear it up to date.
    pub fn settle(&mut self) {
        let acting = self.acting();
        if acting.len() < majority(self.voters().len()) {
            self.leader = None;
        } else if self.leader.is_none_or(|leader| !acting.contains(&leader)) {
            self.leader = self.rng.choice(acting);
            self.committed += 1;
        }
        let leader_linked = self.leader.is_some_and(|leader| self.is_present(leader));
        let mut hearing = Vec::new();
        for (index, host) in self.hosts.iter_mut().enumerate() {
            let leads = self.leader.is_some() && host.etcd.data == self.leader;
            let in_touch = leads || (leader_linked && host.powered && host.linked && host.etcd.unit);
            let etcd = &mut host.etcd;
            if in_touch && etcd.joining && etcd.data.is_none() {
                let seat = self.members.iter().find(|member| member.name.is_empty() && member.peer_urls[0] == host.url);
                (etcd.data, etcd.receiving) = (seat.map(|member| member.id), self.rng.u32(..4));
            }
            let member = self.members.iter_mut().find(|member| Some(member.id) == etcd.data);
            let Some(member) = member.filter(|_| in_touch) else {
                etcd.connected_since = None;
                continue;
            };
            etcd.connected_since.get_or_insert(self.now);
            if etcd.receiving == 0 {
                if member.name.is_empty() {
                    member.name = host.name.to_string();
                }
                if member.learner {
                    self.learner_match = self.committed;
                }
                hearing.push(index);
            }
        }
        for index in hearing {
            let etcd = &mut self.hosts[index].etcd;
            (etcd.applied, etcd.leader, etcd.joining) = (self.committed, self.leader, false);
            if etcd.members != self.members {
                etcd.members.clone_from(&self.members);
            }
        }
    }

    pub fn observe(&self) -> EtcdView {
        let hosts = self.hosts.iter().filter(|host| host.answers());
        EtcdView { hosts: hosts.map(|host| (host.name.clone(), self.observe_host(host))).collect() }
    }

    fn observe_host(&self, host: &Host) -> LocalEtcd {
        let etcd = &host.etcd;
        let data = etcd.data.map(|id| DataIdentity { cluster_id: CLUSTER_ID, id });
        let silent = LocalEtcd { unit_active: etcd.unit, data, ..LocalEtcd::default() };
        let Some(id) = etcd.data.filter(|_| etcd.unit && !etcd.members.is_empty()) else { return silent };
        // A removed member exits as soon as a peer tells it so, and not before.
        if self.member(id).is_none() && host.linked && self.leader.is_some() {
            return silent;
        }
        let learner = etcd.members.iter().any(|member| member.id == id && member.learner);
        let in_touch = etcd.connected_since.is_some();
        let status = MemberStatus {
            cluster_id: CLUSTER_ID,
            id,
            version: None,
            // A learner holds no elections, so it never finds out that its leader is gone.
            leader: etcd.leader.filter(|_| in_touch || learner),
            learner,
            term: 1,
            committed_index: etcd.applied,
            applied_index: etcd.applied,
            db_size: 23_000_000,
            db_size_in_use: 23_000_000,
            errors: Vec::new(),
        };
        LocalEtcd {
            status: Some(status),
            members: Some(etcd.members.clone()),
            has_quorum: in_touch && !learner,
            ..silent
        }
    }
}
