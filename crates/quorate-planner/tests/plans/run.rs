//! Runs one plan in a random order with one random fault, and holds the world's true state to the verifier's rules.

use std::collections::BTreeMap;

use fastrand::Rng;
use quorate_model::base::{ENCRYPTION_KEY, Role, Service, StaticPod};
use quorate_model::cluster::Cluster;
use quorate_planner::plan::{Action, Disruption, Plan, Step};

use crate::world::World;

/// How often each kind of step or fault has come.
pub type Tally = BTreeMap<&'static str, u64>;

#[derive(Clone, Copy, PartialEq)]
enum State {
    Waiting,
    Running,
    Done,
    Failed,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    Kill,
    Failure,
    Death,
}

/// Whether every step is done.
pub fn run(
    world: &mut World,
    plan: &Plan,
    cluster: &Cluster,
    fault: Option<Fault>,
    rng: &mut Rng,
    tally: &mut Tally,
) -> Result<bool, String> {
    let mut states = vec![State::Waiting; plan.steps.len()];
    let (mut keeps_quorum, mut keeps_api) = (world.has_quorum(), world.has_api());
    let (strikes_at, mut has_struck, mut dead) = (rng.usize(..2 * plan.steps.len().max(1)), false, None);
    for event in 0.. {
        for step in &plan.steps {
            if step.needs.iter().any(|id| states[*id] == State::Failed) {
                states[step.id] = State::Failed;
            }
        }
        let is_over = |id: &usize| matches!(states[*id], State::Done | State::Failed);
        let can_go = |step: &&Step| match states[step.id] {
            State::Waiting => step.needs.iter().chain(&step.after).all(is_over),
            State::Running => world.can_finish(step),
            _ => false,
        };
        let (ready, mut running) = (
            Vec::from_iter(plan.steps.iter().filter(can_go)),
            plan.steps.iter().filter(|step| states[step.id] == State::Running),
        );
        let Some(step) = rng.choice(ready) else {
            match running.next() {
                Some(stalled) if has_struck => states[stalled.id] = State::Failed,
                Some(stalled) => return Err(format!("{} waits for ever", name(stalled))),
                None => break,
            }
            continue;
        };
        let (strikes, is_running) =
            (fault.filter(|_| !has_struck && event >= strikes_at), states[step.id] == State::Running);
        let outcome = match strikes {
            Some(Fault::Kill) => {
                *tally.entry("kills").or_default() += 1;
                running.try_for_each(|step| write_some(world, step, rng))?;
                break;
            }
            Some(Fault::Failure) if is_running => {
                *tally.entry("failures").or_default() += 1;
                (states[step.id], has_struck) = (State::Failed, true);
                write_some(world, step, rng)
            }
            Some(Fault::Death) => {
                *tally.entry("deaths").or_default() += 1;
                // No plan can answer for what a host's death takes with it.
                (has_struck, keeps_quorum, keeps_api) = (true, false, false);
                dead = rng.choice(Vec::from_iter(
                    world.machines.iter().filter(|(_, own)| own.is_on).map(|(name, _)| name.clone()),
                ));
                dead.iter().for_each(|name| world.machine(name).is_on = false);
                Ok(())
            }
            _ if is_running => {
                *tally.entry(step.action.kind()).or_default() += 1;
                let outcome = destroys_nothing(world, step).and_then(|()| world.finish(step, cluster));
                let is_in_vain = matches!(step.action, Action::StartMembers(_)) && !world.has_quorum();
                states[step.id] = if is_in_vain { State::Failed } else { State::Done };
                outcome
            }
            _ => {
                states[step.id] = State::Running;
                let machine = step.host.as_ref().and_then(|name| world.machines.get_mut(name));
                machine.filter(|own| own.is_on).map_or(Ok(()), |own| own.begin(&step.action))
            }
        };
        world.settle();
        let declares = |test: fn(&Disruption) -> bool| {
            let is_in_force = |step: &&Step| states[step.id] != State::Waiting;
            plan.steps.iter().filter(is_in_force).filter_map(|step| step.disruption.as_ref()).any(test)
        };
        let judged = outcome.and_then(|()| match () {
            () if keeps_quorum && !world.has_quorum() && !declares(Disruption::stops_etcd) => {
                Err("etcd lost its quorum".to_owned())
            }
            () if keeps_api && !world.has_api() && !declares(Disruption::stops_api) => {
                Err("no API server is ready".to_owned())
            }
            () => is_within_skew(world).and(keeps_secrets(world, cluster)),
        });
        judged.map_err(|why| format!("at {}: {why}", name(step)))?;
    }
    dead.iter().for_each(|name| world.machine(name).is_on = true);
    world.mend();
    Ok(states.iter().all(|state| *state == State::Done))
}

pub fn name(step: &Step) -> String {
    format!("step {} \"{}\" on {:?}", step.id, step.action.summary(), step.host)
}

/// A step that is cut short has written its first files.
fn write_some(world: &mut World, step: &Step, rng: &mut Rng) -> Result<(), String> {
    let (files, machine) = (step.action.files(), step.host.as_ref().and_then(|name| world.machines.get_mut(name)));
    machine.filter(|own| own.is_on).map_or(Ok(()), |own| own.write(&files[..rng.usize(..=files.len())]))
}

fn destroys_nothing(world: &World, step: &Step) -> Result<(), String> {
    let machine = step.host.as_ref().and_then(|name| world.machines.get(name));
    let is_voter = machine.and_then(|own| world.member_on(own)).is_some_and(|member| !member.learner);
    let wipes = ["reset", "clear-member", "set-aside"].contains(&step.action.kind());
    if wipes && is_voter && step.losses.is_empty() { Err("a voter's data is taken away".to_owned()) } else { Ok(()) }
}

fn is_within_skew(world: &World) -> Result<(), String> {
    let machines = || world.machines.values().filter(|own| own.is_on);
    let servers = || machines().filter_map(|own| Some(own.pods.get(&StaticPod::ApiServer)?.minor));
    let Some((oldest, newest)) = servers().min().zip(servers().max()) else { return Ok(()) };
    let pods = machines()
        .flat_map(|own| &own.pods)
        .filter(|(pod, _)| **pod != StaticPod::ApiServer)
        .map(|(_, version)| version);
    let mut clients = machines().filter_map(|own| own.started.get(&Service::Kubelet)).chain(pods);
    let fits = newest - oldest <= 1 && clients.all(|client| client.minor <= oldest && client.minor + 3 >= newest);
    if fits { Ok(()) } else { Err("the version skew policy is broken".to_owned()) }
}

fn keeps_secrets(world: &World, cluster: &Cluster) -> Result<(), String> {
    for host in cluster.hosts.values().filter(|host| !host.has(Role::ControlPlane)) {
        let machine = &world.machines[&host.name];
        let has_key = machine.contents.keys.shared.keys().any(|name| name.ends_with(".key") || name == ENCRYPTION_KEY);
        if has_key || machine.rotation.is_some() || machine.contents.keys.issued.contains_key("admin.conf") {
            return Err(format!("{} has a control plane's key", host.name));
        }
    }
    Ok(())
}
