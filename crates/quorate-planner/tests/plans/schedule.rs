//! A seeded sequence of edits and commands, each run again until it is done, as a user would.

use quorate_planner::plan::Action;
use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use fastrand::Rng;
use quorate_model::base::Role::{ControlPlane, Etcd, Worker};
use quorate_model::base::{Code, NodeName, Role, Secret, Service, Version};
use quorate_model::cluster::{Cluster, LogPosition, VirtualIp};
use quorate_model::observed::{Contents, Observation};
use quorate_model::rpc::DataReport;
use quorate_model::stored::restoring::Stage;
use quorate_model::stored::rotation::Phase;
use quorate_model::stored::{Restoring, Rotation, Schedule};
use quorate_planner::plan::renewal::Certified;
use quorate_planner::plan::verify::verify;
use quorate_planner::plan::{self, Inputs, Plan, maintenance, recovery, restore};
use quorate_planner::{check, testing};
use serde_json::json;

use crate::run::{self, Fault, Tally};
use crate::world::{Machine, World};

const PLANE: &[Role] = &[ControlPlane, Etcd];
const SHAPES: [&[&[Role]]; 6] = [
    &[&[ControlPlane, Etcd, Worker]],
    &[PLANE, PLANE],
    &[PLANE, PLANE, PLANE, &[Worker]],
    &[PLANE, &[Etcd], &[Etcd], &[Worker]],
    &[PLANE, PLANE, &[Etcd], &[Worker]],
    &[&[ControlPlane], &[ControlPlane], &[Etcd], &[Etcd], &[Etcd]],
];
const MOST_RUNS: usize = 10;

#[derive(Clone, Debug)]
enum Command {
    Apply,
    Reboot(BTreeSet<NodeName>),
    Defrag,
    Renew,
    Rotate,
    Restore,
    Remove(NodeName),
    Recover,
}

#[derive(Clone)]
pub struct User {
    /// What the file says.
    pub cluster: Cluster,
    pub world: World,
    rng: Rng,
    /// What has been done, for a failure's message.
    story: Vec<String>,
}

/// Each shape, founded.
pub fn starts() -> Vec<User> {
    let found = |shape| {
        let mut user = User::new(shape);
        user.finish(&Command::Apply, 0, &mut Tally::new()).unwrap().unwrap();
        user
    };
    (0..SHAPES.len()).map(found).collect()
}

pub fn run(seed: u64, starts: &[User], tally: &mut Tally) -> Result<(), String> {
    let mut rng = Rng::with_seed(seed);
    let (shape, is_bare) = (rng.usize(..SHAPES.len()), rng.u8(..12) == 0);
    let mut user = User { rng, ..if is_bare { User::new(shape) } else { starts[shape].clone() } };
    user.live(is_bare, tally).map_err(|why| format!("{why}\n    {}", user.story.join("; ")))
}

impl User {
    fn new(shape: usize) -> Self {
        let mut cluster = testing::cluster_of(SHAPES[shape]);
        cluster.settings.versions.kubernetes = Version::new(1, 31, 4);
        if shape == 2 {
            let own = VirtualIp { address: Ipv4Addr::new(198, 18, 1, 100).into(), kube_vip: None };
            (cluster.settings.endpoint, cluster.settings.virtual_ip) = (Some(own.endpoint()), Some(own));
        }
        let machines = cluster.hosts.values().map(|host| (host.name.clone(), Machine::blank(host))).collect();
        let world = World { machines, ..World::default() };
        Self { cluster, world, rng: Rng::with_seed(0), story: vec![format!("shape {shape}")] }
    }

    fn live(&mut self, is_bare: bool, tally: &mut Tally) -> Result<(), String> {
        if is_bare {
            self.must_finish(&Command::Apply, tally)?;
        }
        for _ in 0..self.rng.usize(1..=3) - usize::from(is_bare) {
            self.one_job(tally)?;
        }
        // The next run has nothing to do, at once or after it has brought the hosts back in.
        self.must_finish(&Command::Apply, tally)?;
        let cordoned = self.world.stored.nodes.iter().find(|(_, node)| node.is_cordoned());
        cordoned.map_or(Ok(()), |(name, _)| Err(format!("{name} stays cordoned")))
    }

    fn any_host(&mut self) -> NodeName {
        self.rng.choice(Vec::from_iter(self.cluster.hosts.keys().cloned())).unwrap()
    }

    fn one_job(&mut self, tally: &mut Tally) -> Result<(), String> {
        if self.world.backup.is_none() || self.rng.bool() {
            self.world.backup = Some(self.world.stored.clone());
        }
        let command = match self.rng.u8(..16) {
            0 => Command::Reboot([self.any_host(), self.any_host()].into()),
            1 => Command::Defrag,
            2 => Command::Renew,
            3 => Command::Rotate,
            4 => Command::Restore,
            5 | 6 => Command::Remove(self.any_host()),
            7 | 8 => Command::Recover,
            _ => Command::Apply,
        };
        let mut dead = Vec::new();
        match &command {
            Command::Apply => self.edit(),
            Command::Recover => {
                let mut members = Vec::from_iter(self.cluster.with_role(Etcd).map(|host| host.name.clone()));
                self.rng.shuffle(&mut members);
                let survivors = self.rng.usize(1..=(members.len() / 2).max(1));
                dead = members.split_off(survivors);
            }
            _ => {}
        }
        // The other commands refuse before they plan, unless every control plane and member answers.
        if matches!(command, Command::Apply | Command::Defrag | Command::Renew | Command::Remove(_))
            && self.rng.u8(..4) == 0
        {
            dead.push(self.any_host());
        }
        self.story.push(format!("{command:?} without {dead:?}"));
        dead.iter().for_each(|name| self.world.machine(name).is_on = false);
        self.world.settle();
        let faults = self.rng.usize(..3);
        let refusal = self.finish(&command, faults, tally)?.err();
        self.world.machines.values_mut().for_each(|own| own.is_on = true);
        self.world.settle();
        match (refusal, &command) {
            (None, Command::Remove(name)) => {
                self.cluster.hosts.remove(name);
                self.world.machines.remove(name);
                self.world.backup = None;
            }
            (Some(Code::LastControlPlane | Code::QuorumAtRisk), Command::Remove(_)) if dead.is_empty() => {}
            (Some(code), _) if dead.is_empty() => return Err(format!("refused with {code}")),
            (Some(_), _) => *tally.entry("refusals").or_default() += 1,
            (None, _) => {}
        }
        if !dead.is_empty() || matches!(command, Command::Restore | Command::Remove(_)) {
            self.must_finish(&Command::Apply, tally)?;
        }
        Ok(())
    }

    /// An upgrade goes alone, and other changes come up to three at a time.
    fn edit(&mut self) {
        let settings = &mut self.cluster.settings;
        if self.rng.u8(..4) == 0 {
            settings.versions.kubernetes.minor += 1;
            settings.versions.etcd.patch += self.rng.u32(..2);
            settings.maintenance.max_unavailable = quorate_model::base::Share::Count(self.rng.u16(1..3));
            self.world.backup = None;
            return self.story.push("upgrade".to_owned());
        }
        for _ in 0..self.rng.usize(1..=3) {
            let (number, some, what) = (self.world.next(), self.any_host(), self.rng.u8(..10));
            let Cluster { settings, secrets, hosts, .. } = &mut self.cluster;
            self.story.push(format!("edit {what}"));
            match what {
                0 => _ = settings.tuning.api_server.args.insert("event-ttl".into(), format!("{number}h")),
                1 => _ = settings.tuning.etcd.args.insert("snapshot-count".into(), number.to_string()),
                2 => _ = settings.tuning.kubelet.insert("maxPods".into(), json!(100 + number)),
                3 => settings.security.encrypt_secrets ^= true,
                4 => settings.security.kubelet_certificates = true,
                5 => {
                    secrets.backups =
                        Some(Schedule::file(Some(&Schedule::new(&Default::default(), None, Secret::new("")))))
                }
                6 => _ = hosts.get_mut(&some).unwrap().roles.insert([ControlPlane, Etcd, Worker][self.rng.usize(..3)]),
                _ => {
                    let unused =
                        (10..).find(|place| !hosts.contains_key(&testing::name(&format!("n{place}")))).unwrap();
                    let host =
                        testing::host(unused, [PLANE, PLANE, &[Worker], &[Etcd], &[ControlPlane]][self.rng.usize(..5)]);
                    self.story.push(format!("{} is {:?}", host.name, host.roles));
                    self.world.machines.insert(host.name.clone(), Machine::blank(&host));
                    hosts.insert(host.name.clone(), host);
                }
            }
        }
    }

    fn must_finish(&mut self, command: &Command, tally: &mut Tally) -> Result<(), String> {
        let faults = self.rng.usize(..3);
        self.story.push(format!("{command:?}"));
        self.finish(command, faults, tally)?.map_err(|code| format!("refused with {code}"))
    }

    /// Runs the command until it is done, with a fault in each of the first runs. Gives the code of a refusal.
    fn finish(&mut self, command: &Command, mut faults: usize, tally: &mut Tally) -> Result<Result<(), Code>, String> {
        let mut is_converged = false;
        for _ in 0..MOST_RUNS {
            let (observed, contents) = self.world.observe();
            let (plan, cluster) = self.plan(command, &observed, contents);
            let silent = check::identity::unreachable(&Default::default(), &observed);
            if let Some(error) = silent.iter().chain(&plan.findings).find(|finding| finding.is_error()) {
                return Ok(Err(error.code));
            } else if plan.steps.is_empty() {
                return Ok(Ok(()));
            } else if is_converged {
                return Err(format!(
                    "a second run has {:?}",
                    Vec::from_iter(plan.steps.iter().map(|step| (&step.host, step.action.summary())))
                ));
            }
            *tally.entry("plans").or_default() += 1;
            let plan = verify(plan.clone(), &cluster, &observed, &[]).map_err(|violation| {
                let line = |step: &plan::Step| format!("\n    {} after {:?}", run::name(step), step.needs);
                format!("{violation}{}", String::from_iter(plan.steps.iter().map(line)))
            })?;
            let fault =
                (faults > 0).then(|| [Fault::Kill, Fault::Kill, Fault::Failure, Fault::Death][self.rng.usize(..4)]);
            faults = faults.saturating_sub(1);
            let is_done = run::run(&mut self.world, &plan, &cluster, fault, &mut self.rng, tally)?;
            self.story.push(format!("{} steps{}", plan.steps.len(), if is_done { "" } else { ", cut short" }));
            match command {
                // A host that died may have missed what the others were told.
                Command::Apply => is_converged = is_done && !plan.partial && fault != Some(Fault::Death),
                Command::Rotate if self.world.machines.values().any(|own| own.rotation.is_some()) => {}
                _ if is_done => return Ok(Ok(())),
                _ => {}
            }
        }
        Err(format!("it is not done after {MOST_RUNS} runs"))
    }

    pub fn apply(&self) -> Plan {
        let (observed, contents) = self.world.observe();
        plan::converge(&inputs(&self.cluster, &observed, &contents))
    }

    fn plan(&mut self, command: &Command, observed: &Observation, contents: Contents) -> (Plan, Cluster) {
        let mut cluster = self.cluster.clone();
        let keys = contents.hosts.iter().map(|(name, host)| (name.clone(), host.keys.clone())).collect();
        let certified = Certified { cluster: &self.cluster, observed, keys: &keys };
        let plan = match command {
            Command::Apply => plan::converge(&inputs(&cluster, observed, &contents)),
            Command::Reboot(hosts) => {
                maintenance::reboot(&cluster, observed, hosts, &[].into(), &Action::Reboot { command: None })
            }
            Command::Defrag => maintenance::defragment(&cluster, observed),
            Command::Renew => certified.renew(),
            Command::Rotate => certified.rotate(&self.rotation(), true),
            Command::Restore => {
                let programs = restore::Programs { has_current_daemon: true, ..Default::default() };
                restore::in_place(&cluster, observed, &programs, &self.source(observed))
            }
            Command::Remove(name) => {
                let url = cluster.hosts.remove(name).map(|host| host.addresses.peer_url());
                let shelves = observed.facts.keys().map(|name| (name.clone(), Default::default())).collect();
                plan::remove(&inputs(&cluster, observed, &contents), name, url, &shelves)
            }
            Command::Recover => match recovery::plan(&observed.etcd, &self.reports(observed)) {
                Ok(recovery) => recovery.map(|recovery| recovery.steps(&cluster, &observed.etcd)).unwrap_or_default(),
                Err(finding) => Plan { findings: vec![finding], ..Plan::default() },
            },
        };
        (plan, cluster)
    }

    pub fn rotation(&self) -> Rotation {
        let authority =
            |text| ["ca.crt", "ca.key", "sa.key", "sa.pub"].map(|name| (name.to_owned(), Secret::new(text))).into();
        let first =
            Rotation { version: 1, phase: Phase::Trust, finished: false, old: authority("old"), new: authority("new") };
        Rotation::next(self.world.machines.values().filter_map(|own| own.rotation.clone())).unwrap_or(first)
    }

    pub fn source(&mut self, observed: &Observation) -> restore::Source {
        let (now, stage) = (self.world.next(), observed.restoring().map_or(Stage::Begun, |begun| begun.stage));
        let restoring =
            Restoring { command: String::new(), snapshot: String::new(), is_founding: false, stage, since: now as i64 };
        restore::Source {
            snapshot: String::new(),
            token: now.to_string(),
            revision: 0,
            restoring,
            fenced: BTreeSet::new(),
        }
    }

    fn reports(&self, observed: &Observation) -> recovery::Reports {
        let report = |own: &Machine| DataReport {
            log_end: own.data.map(|_| LogPosition { term: 2, index: 9 }),
            free_bytes: u64::MAX,
            can_sign: own.contents.keys.shared.contains_key("etcd/ca.key"),
            can_redirect: true,
            failed_start: own.runs(Service::Etcd),
            journal: own.journal.clone(),
            ..DataReport::default()
        };
        observed.facts.keys().map(|name| (name.clone(), report(&self.world.machines[name]))).collect()
    }
}

pub fn inputs<'a>(cluster: &'a Cluster, observed: &'a Observation, contents: &'a Contents) -> Inputs<'a> {
    static NONE: quorate_model::base::ImageArchives = quorate_model::base::ImageArchives::new();
    Inputs { cluster, observed, contents, archives: &NONE, fresh_id: "fresh" }
}
