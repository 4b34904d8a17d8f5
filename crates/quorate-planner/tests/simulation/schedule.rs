//! One seed's story: a cluster, an operator's wishes, runs in a storm, and then runs in calm until all is done.

use std::collections::BTreeSet;

use fastrand::Rng;
use quorate_model::base::{Finding, NodeName};
use quorate_planner::plan::membership::{Wanted, plan};

use crate::driver::{Driver, Mutation, Stop};
use crate::world::World;

/// More commands than any story needs once the faults have stopped.
const CALM_RUNS: usize = 10;

pub struct Schedule {
    pub driver: Driver,
    /// The hosts in the file.
    listed: BTreeSet<NodeName>,
    /// Those that the operator wants out. Each stays in the file until its removal has succeeded.
    leaving: BTreeSet<NodeName>,
}

impl Schedule {
    pub fn new(seed: u64, mutation: Option<Mutation>, traced: bool) -> Self {
        let mut rng = Rng::with_seed(seed);
        let hosts = rng.usize(2..=6);
        let founders = if rng.u8(..3) == 0 { 1 } else { rng.usize(1..=hosts) };
        let world = World::new(rng.fork(), hosts, founders);
        let listed: BTreeSet<_> = world.hosts.iter().map(|host| host.name.clone()).collect();
        // Two always stay, since one of them may die for good.
        let leaving = rng.usize(..=hosts - 2).min(rng.usize(..3));
        let leaving = rng.choose_multiple(listed.iter().cloned(), leaving).into_iter().collect();
        Self { driver: Driver::new(world, mutation, traced), listed, leaving }
    }

    /// Gives the promise that was broken.
    pub fn play(&mut self) -> Result<(), String> {
        self.driver.storm = self.driver.world.rng.u8(2..30);
        for _ in 0..self.driver.world.rng.u8(1..5) {
            self.driver.disturb();
            let remove = self.leaving.first().filter(|_| self.driver.world.rng.bool()).cloned();
            self.command(remove)?;
        }
        if let Err(Stop::Broken(promise)) = self.driver.land_late_calls() {
            return Err(promise);
        }
        self.driver.storm = 0;
        if let Some(dead) = self.driver.world.calm() {
            let dead = self.driver.world.hosts[dead].name.clone();
            self.driver.count("host dead for good", |_| dead.to_string());
            self.leaving.insert(dead);
        }
        for _ in 0..CALM_RUNS {
            if self.command(None)? {
                let Some(host) = self.leaving.first().cloned() else { return self.check_converged() };
                self.command(Some(host))?;
            }
        }
        Err("did not converge".to_owned())
    }

    fn wanted(&self, remove: Option<NodeName>) -> Wanted {
        let listed = self.driver.world.hosts.iter().filter(|host| self.listed.contains(&host.name));
        Wanted { members: listed.map(|host| (host.name.clone(), host.url.clone())).collect(), remove }
    }

    /// Whether it succeeded. In calm, a refusal is answered with the command that it names.
    fn command(&mut self, remove: Option<NodeName>) -> Result<bool, String> {
        let calm = self.driver.storm == 0;
        match self.driver.run(&self.wanted(remove.clone())) {
            Ok(()) => {
                // In a storm, a late call may put the host back, and the operator sees that.
                if let Some(host) = remove.filter(|host| calm && self.leaving.remove(host)) {
                    self.listed.remove(&host);
                }
                Ok(true)
            }
            Err(Stop::Broken(promise)) => Err(promise),
            Err(Stop::Refused(finding)) if calm => self.follow(&finding).map(|()| false),
            Err(Stop::Failed) if calm => Err("a change failed with no fault".to_owned()),
            Err(_) => Ok(false),
        }
    }

    fn follow(&mut self, finding: &Finding) -> Result<(), String> {
        let world = &self.driver.world;
        let command: Vec<_> = finding.fix.split('`').nth(1).unwrap_or_default().split(' ').collect();
        match command[..] {
            ["quorate", "recover"] if world.margin() < 0 => {
                let living = world.voters().into_iter().filter(|&id| world.is_present(id));
                let survivor = living.max_by_key(|&id| world.holder(id).map(|host| host.etcd.applied));
                self.driver.recover(survivor.ok_or("no voter's data is left")?);
                self.driver.count("recoveries", |_| String::new());
                Ok(())
            }
            ["quorate", "remove", host] => {
                let host: NodeName = host.parse().map_err(|_| format!("named no host: {}", finding.fix))?;
                if world.hosts.iter().any(|known| known.name == host && known.powered) {
                    return Err(format!("asked for the living {host} to be removed: {}", finding.message));
                }
                self.command(Some(host)).map(drop)
            }
            _ => Err(format!("left the operator with no way on: {}; {}", finding.message, finding.fix)),
        }
    }

    fn check_converged(&self) -> Result<(), String> {
        let world = &self.driver.world;
        let acting = world.acting().into_iter().filter_map(|id| world.holder(id));
        let acting: BTreeSet<_> = acting.map(|host| host.name.clone()).collect();
        if acting != self.listed || world.members.len() != acting.len() {
            return Err(format!("ended with {:?} instead of {:?}", world.members, self.listed));
        }
        let again = plan(&self.wanted(None), &world.observe());
        if again == Default::default() { Ok(()) } else { Err(format!("is not at rest: {again:?}")) }
    }
}
