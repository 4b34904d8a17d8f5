//! Three daemons, their kernels and one etcd, under seeded faults. Times are in milliseconds.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;

use super::election::{Act, Election, FENCE, KERNEL_LATENESS, LEASE_SECONDS, Lease, Outcome, Revision};

const TICK: u64 = 10;
const TIMEOUT: u64 = 1000;
const LEASE: u64 = LEASE_SECONDS as u64 * 1000;
const LATENESS: u64 = KERNEL_LATENESS.as_millis() as u64;

#[derive(Default)]
struct Etcd {
    revision: Revision,
    /// Its revision, lease and host.
    key: Option<(Revision, Lease, usize)>,
    /// When each runs out.
    leases: BTreeMap<Lease, u64>,
    no_leader_until: u64,
}

impl Etcd {
    fn answer(&mut self, host: usize, act: Act, now: u64) -> Outcome {
        self.leases.retain(|_, end| *end > now);
        self.key = self.key.filter(|(_, lease, _)| self.leases.contains_key(lease));
        self.revision += 1;
        let (revision, owner) = self.key.map_or((0, None), |(revision, lease, host)| (revision, Some((lease, host))));
        let lease = match act {
            Act::Look => {
                return Outcome::Seen { revision, own: owner.is_some_and(|(_, owner)| owner == host), fence: FENCE };
            }
            Act::Grant => {
                self.leases.insert(self.revision, now + LEASE);
                return Outcome::Granted(self.revision);
            }
            Act::Revoke(lease) => return self.leases.remove(&lease).map_or(Outcome::Failed, |_| Outcome::Done),
            Act::Claim(lease, wanted) if wanted == revision && self.leases.contains_key(&lease) => lease,
            Act::Renew(lease) if owner == Some((lease, host)) => {
                self.leases.insert(lease, now + LEASE);
                lease
            }
            _ => return Outcome::Refused,
        };
        self.key = Some((self.revision, lease, host));
        Outcome::Done
    }

    /// A new leader starts every lease afresh, and adds an election timeout.
    fn elect(&mut self, until: u64) {
        self.no_leader_until = until;
        self.leases.values_mut().for_each(|end| *end = until + LEASE + 1000);
    }
}

#[derive(Default)]
struct Host {
    election: Election,
    /// The call that it waits for, and when it gives up.
    call: Option<(u64, u64)>,
    address_until: u64,
    frozen_until: u64,
    cut_until: u64,
    unfit_until: u64,
}

/// A call on its way to etcd, and then its answer on the way back.
struct Message {
    call: u64,
    host: usize,
    act: Act,
    due: u64,
    answer: Option<Outcome>,
}

struct World {
    rng: Rng,
    now: u64,
    hosts: [Host; 3],
    etcd: Etcd,
    messages: Vec<Message>,
    stormy: bool,
    kernel_lateness: u64,
}

impl World {
    fn new(seed: u64) -> Self {
        let (rng, hosts, etcd, messages) = (Rng::with_seed(seed), Default::default(), Etcd::default(), Vec::new());
        Self { rng, now: 0, hosts, etcd, messages, stormy: false, kernel_lateness: LATENESS }
    }

    fn holders(&self) -> Vec<usize> {
        (0..3).filter(|&index| self.hosts[index].address_until > self.now).collect()
    }

    /// Each host's clock has its own start, and a rate that is up to 1% off.
    fn clock(&self, index: usize) -> Duration {
        Duration::from_millis(self.now * (99 + index as u64) / 100 + 7000 * index as u64)
    }

    fn delay(&mut self) -> u64 {
        if self.stormy && self.rng.u8(..15) == 0 { self.rng.u64(..6000) } else { 0 }
    }

    fn tick(&mut self) {
        self.now += TICK;
        for mut message in std::mem::take(&mut self.messages) {
            let (index, now, clock) = (message.host, self.now, self.clock(message.host));
            let host = &mut self.hosts[index];
            match message.answer {
                _ if now < message.due => {}
                _ if now < host.cut_until => continue,
                None if now < self.etcd.no_leader_until => continue,
                None => {
                    message.answer = Some(self.etcd.answer(index, message.act, now));
                    message.due = now + self.delay();
                }
                // An answer waits in the socket of a daemon that is stopped.
                Some(_) if now < host.frozen_until => {}
                Some(outcome) => {
                    if host.call.take_if(|(call, _)| *call == message.call).is_some() {
                        host.election.ended(clock, outcome);
                    }
                    continue;
                }
            }
            self.messages.push(message);
        }
        (0..3).for_each(|index| self.run_daemon(index));
    }

    fn run_daemon(&mut self, index: usize) {
        let (now, clock, delay) = (self.now, self.clock(index), self.delay());
        let host = &mut self.hosts[index];
        if now < host.frozen_until {
            return;
        }
        if host.call.take_if(|(_, limit)| now >= *limit).is_some() {
            host.election.ended(clock, Outcome::Failed);
        }
        if host.call.is_some() {
            return;
        }
        match host.election.next(clock, now >= host.unfit_until) {
            Act::Wait(_) => {}
            Act::Raise(_) | Act::Withdraw if delay > 0 => host.election.ended(clock, Outcome::Failed),
            Act::Raise(seconds) => {
                host.address_until = now + u64::from(seconds) * 1000 + self.rng.u64(..=self.kernel_lateness);
                host.election.ended(clock, Outcome::Done);
            }
            Act::Withdraw => {
                host.address_until = 0;
                host.election.ended(clock, Outcome::Done);
            }
            act => {
                host.call = Some((now, now + TIMEOUT));
                self.messages.push(Message { call: now, host: index, act, due: now + delay, answer: None });
            }
        }
    }

    fn fault(&mut self) {
        let (index, until) = (self.rng.usize(..3), self.now + self.rng.u64(..8000));
        let clock = self.clock(index);
        let host = &mut self.hosts[index];
        match self.rng.u8(..6) {
            0 => host.frozen_until = until,
            1 => host.cut_until = until,
            2 => host.unfit_until = until,
            3 => (host.election, host.call, host.frozen_until) = (Election::default(), None, self.now + 1000),
            4 => host.election.stand_aside(clock),
            _ => self.etcd.elect(self.now + self.rng.u64(1000..2000)),
        }
    }

    /// Whether two hosts ever held the address at once, in a minute of faults.
    fn storm(&mut self) -> bool {
        self.stormy = true;
        let has_two = (0..60_000 / TICK).any(|_| {
            if self.rng.u8(..150) == 0 {
                self.fault();
            }
            self.tick();
            self.holders().len() > 1
        });
        self.stormy = false;
        has_two
    }

    fn run_for(&mut self, time: u64) {
        (0..time / TICK).for_each(|_| self.tick());
    }

    /// How long another host takes to hold the address, after `fault` has hit the holder.
    fn outage(seed: u64, fault: impl Fn(&mut Self, usize)) -> u64 {
        let mut world = Self::new(seed);
        world.run_for(2000 + seed * 70);
        let (holder, start) = (world.holders()[0], world.now);
        fault(&mut world, holder);
        while world.holders().iter().all(|&other| other == holder) && world.now < start + 60_000 {
            world.tick();
        }
        world.now - start
    }
}

#[test]
fn two_hosts_never_hold_the_address_and_one_does_once_the_faults_end() {
    for seed in 0..100 {
        let mut world = World::new(seed);
        assert!(!world.storm(), "two holders at {} ms with seed {seed}", world.now);
        world.run_for(20_000);
        let holders = world.holders();
        assert_eq!(holders.len(), 1, "seed {seed}");
        for _ in 0..500 {
            world.tick();
            assert_eq!(world.holders(), holders, "seed {seed}");
        }
    }
}

#[test]
fn a_kernel_that_is_later_than_allowed_for_would_be_noticed() {
    assert!((0..100).any(|seed| World { kernel_lateness: 3 * LATENESS, ..World::new(seed) }.storm()));
}

#[test]
fn the_address_moves_in_time() {
    for seed in 0..8 {
        let power_loss = |world: &mut World, holder: usize| world.hosts[holder].frozen_until = u64::MAX;
        assert!((2200..3600).contains(&World::outage(seed, power_loss)), "seed {seed}");
        let leaders_power_loss = |world: &mut World, holder| {
            power_loss(world, holder);
            world.run_for(150);
            world.etcd.elect(world.now + 2000);
        };
        assert!(World::outage(seed, leaders_power_loss) < 5000, "seed {seed}");
        assert!(World::outage(seed, |world, holder| world.hosts[holder].unfit_until = u64::MAX) < 300, "seed {seed}");
        let handover = |world: &mut World, holder| {
            let clock = world.clock(holder);
            world.hosts[holder].election.stand_aside(clock);
        };
        assert!(World::outage(seed, handover) < 300, "seed {seed}");
    }
}

#[test]
fn an_address_that_reached_the_kernel_late_is_shortened_or_withdrawn_at_once() {
    let (mut election, at) = (Election::default(), Duration::from_millis);
    for outcome in [Outcome::Seen { revision: 0, own: false, fence: FENCE }, Outcome::Granted(7), Outcome::Done] {
        election.next(at(0), true);
        election.ended(at(0), outcome);
    }
    assert_eq!(election.next(at(10), true), Act::Raise(2));
    election.ended(at(300), Outcome::Done);
    assert_eq!(election.next(at(300), true), Act::Raise(1));
    election.ended(at(1300), Outcome::Done);
    assert_eq!(election.next(at(1300), true), Act::Withdraw);
    election.ended(at(1300), Outcome::Done);
    assert!(!election.has_address(at(1300)));
}

#[test]
fn the_address_stays_while_etcd_takes_almost_a_second_over_each_renewal() {
    let (mut election, mut now) = (Election::default(), Duration::ZERO);
    let mut has_held = false;
    while now < Duration::from_secs(60) {
        let act = election.next(now, true);
        let (takes, outcome) = match act {
            Act::Wait(time) => (time, None),
            Act::Look => (Duration::ZERO, Some(Outcome::Seen { revision: 0, own: false, fence: FENCE })),
            Act::Grant => (Duration::ZERO, Some(Outcome::Granted(7))),
            Act::Renew(_) => (Duration::from_millis(950), Some(Outcome::Done)),
            _ => (Duration::ZERO, Some(Outcome::Done)),
        };
        now += takes;
        assert!(election.has_address(now) || !has_held, "lost at {now:?}, in {act:?}");
        outcome.into_iter().for_each(|outcome| election.ended(now, outcome));
        has_held |= election.has_address(now);
    }
    assert!(has_held);
}

#[test]
fn the_address_stays_when_one_request_is_lost() {
    for seed in 0..8 {
        let mut world = World::new(seed);
        world.run_for(2000 + seed * 70);
        let holder = world.holders()[0];
        while world.hosts[holder].call.is_none() {
            world.tick();
        }
        world.messages.clear();
        for _ in 0..300 {
            world.tick();
            assert!(world.hosts[holder].election.has_address(world.clock(holder)), "seed {seed}");
        }
    }
}
