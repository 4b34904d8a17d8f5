//! Jobs and faults at random, under a writer, with no remedy but the one that Quorate names.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use fastrand::Rng;

use super::build::has_voters;
use super::disasters::with_virtual_ip;
use super::{N1, N2, N3, N4};
use crate::cluster_file::{ALL_ROLES, PLANE};
use crate::e2e::kubectl::Kubectl;
use crate::e2e::quorate::Outcome;
use crate::e2e::world::World;
use crate::e2e::writer::Writer;
use crate::lab::Host;

const MINUTES: &str = "QUORATE_SOAK_MINUTES";
const FOUNDERS: [Host; 3] = [N1, N2, N3];
const KEPT: &str = "/var/lib/quorate/etcd-kept";
const MOST_RUNS: usize = 8;

#[derive(Clone, Copy, Debug)]
enum Job {
    /// Grows by n4, or removes it.
    Resize,
    Backup,
    Restore,
    Recover,
}

#[derive(Clone, Copy, Debug)]
enum Fault {
    Kill,
    PowerCut,
    Partition,
    FullDisk,
}

struct Soak<'a> {
    world: &'a World,
    kubectl: Kubectl,
    random: Rng,
    members: Vec<Host>,
}

pub fn soak(world: &mut World) -> Result<()> {
    let minutes: u64 = std::env::var(MINUTES).map_or(Ok(60), |text| text.parse()).context(MINUTES)?;
    let kubectl = world.build(&with_virtual_ip(world).with(&FOUNDERS, ALL_ROLES))?;
    let mut soak = Soak { world, kubectl, random: Rng::with_seed(world.seed), members: FOUNDERS.into() };
    let (began, mut rounds, mut jobs) = (Instant::now(), BTreeMap::<String, u32>::new(), Vec::new());
    while began.elapsed() < Duration::from_mins(minutes) {
        // From a shuffled deck, so that a short soak has every job too.
        if jobs.is_empty() {
            jobs = vec![Job::Resize, Job::Resize, Job::Backup, Job::Restore, Job::Recover];
            soak.random.shuffle(&mut jobs);
        }
        let faults = [Fault::Kill, Fault::PowerCut, Fault::Partition, Fault::FullDisk];
        let (job, fault) = jobs.pop().zip(soak.random.choice(faults)).context("no job")?;
        world.say(format!("{job:?} meets {fault:?}"));
        soak.round(job, fault)?;
        *rounds.entry(format!("{job:?}/{fault:?}")).or_default() += 1;
    }
    world.figure(format!("{} minutes with seed {}: {rounds:?}", began.elapsed().as_secs() / 60, world.seed));
    Ok(())
}

impl Soak<'_> {
    /// The writer goes to any host that takes a write, so one that a second history took is missed at the end.
    fn round(&mut self, job: Job, fault: Fault) -> Result<()> {
        let world = self.world;
        let write = |kubectl: &Kubectl| Writer::api(world, kubectl, &[N1, N2, N3, N4]);
        let mut writer = write(&self.kubectl)?;
        match job {
            Job::Resize if self.members.contains(&N4) => {
                self.run("remove n4 --confirm lab", fault, &FOUNDERS)?;
                self.members.pop();
                world.write(&with_virtual_ip(world).with(&FOUNDERS, ALL_ROLES))?;
            }
            Job::Resize => {
                self.members.push(N4);
                world.write(&with_virtual_ip(world).with(&FOUNDERS, ALL_ROLES).with(&[N4], PLANE))?;
                self.run("apply --yes", fault, &self.members.clone())?;
            }
            Job::Backup => {
                let command = format!("backup {}.tar.gz --yes", self.random.u64(..));
                self.run(&command, fault, &self.members.clone())?;
            }
            // What was acknowledged before the backup must be in it. What follows is the announced loss.
            Job::Restore => {
                let (name, mut before) = (format!("{}.tar.gz", self.random.u64(..)), writer);
                before.stop()?;
                world.quorate(&format!("backup {name}")).succeed()?;
                let meanwhile = write(&self.kubectl)?;
                self.run(&format!("restore {name} --confirm lab"), fault, &self.members.clone())?;
                drop(meanwhile);
                writer = before;
            }
            // The plan announces that writes may be lost, so only those after it count.
            Job::Recover => {
                let mut lost = self.members.clone();
                let survivor = lost.remove(self.random.usize(..lost.len()));
                lost.iter().try_for_each(|&host| world.lab.off(host))?;
                self.run("recover --confirm lab", fault, &[survivor])?;
                writer = write(&self.kubectl)?;
                world.lab.on_all(&lost)?;
            }
        }
        self.follow("apply --yes", None)?;
        has_voters(world, &self.members)?;
        writer.verify(world, N1)
    }

    /// The fault strikes one of `hosts` some steps into the run, and is over before the next run.
    fn run(&mut self, command: &str, fault: Fault, hosts: &[Host]) -> Result<()> {
        let (world, lab, host) = (self.world, &self.world.lab, hosts[self.random.usize(..hosts.len())]);
        if matches!(fault, Fault::FullDisk) {
            let fill =
                format!("mkdir -p {KEPT}; mount -t tmpfs -o size=1m full {KEPT}; cat /dev/zero >{KEPT}/x || true");
            lab.sh(host, &fill)?;
            let outcome = world.quorate(command).finish();
            lab.sh(host, &format!("umount {KEPT} || true"))?;
            return self.follow(command, Some(outcome?));
        }
        let mut run = world.quorate(command).start()?;
        // A backup has no steps, and takes about a second.
        if command.starts_with("backup") {
            std::thread::sleep(Duration::from_millis(self.random.u64(..1500)));
        } else {
            for _ in 0..self.random.usize(1..30) {
                run.next_event()?;
            }
        }
        match fault {
            Fault::PowerCut => lab.off(host).and_then(|()| lab.on(host))?,
            Fault::Partition => {
                lab.partition(host)?;
                std::thread::sleep(Duration::from_secs(self.random.u64(3..20)));
                lab.heal(host)?;
            }
            _ => run.kill_now()?,
        }
        self.follow(command, Some(run.finish()?))
    }

    /// Runs `command` until it succeeds, and between the runs whatever Quorate asks for.
    fn follow(&self, command: &str, mut outcome: Option<Outcome>) -> Result<()> {
        let mut command = command.to_owned();
        for _ in 0..MOST_RUNS {
            if let Some(last) = &outcome {
                if last.code == Some(0) {
                    return Ok(());
                }
                self.world.say(format!("`{command}` ended with {:?}", last.code));
                if last.printed().contains("two histories") && command == "apply --yes" {
                    command = "apply --confirm lab".into();
                } else if !command.starts_with("recover") && last.printed().contains("`quorate recover`") {
                    // Without --confirm, so that it may lose nothing.
                    self.world.quorate("recover --yes").finish()?;
                }
                std::thread::sleep(Duration::from_secs(5));
            }
            outcome = Some(self.world.quorate(&command).finish()?);
        }
        match outcome {
            Some(last) if last.code != Some(0) => bail!("{MOST_RUNS} runs have not finished the job: {last}"),
            _ => Ok(()),
        }
    }
}
