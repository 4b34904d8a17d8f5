//! Drives the real membership planner, guards and rollback against a model of etcd, through seeded faults.
//!
//! `QUORATE_SIM_SCHEDULES` sets the number of schedules. `docs/guarantees.md` says what is checked.

mod driver;
mod faults;
mod referee;
mod rules;
mod schedule;
mod world;

use driver::{Mutation, Tally};
use schedule::Schedule;

const SCHEDULES: u64 = 2000;

/// The first seed that breaks a promise, with the promise.
fn simulate(schedules: u64, mutation: Option<Mutation>) -> Result<Tally, (u64, String)> {
    let mut tally = Tally::new();
    for seed in 0..schedules {
        let mut schedule = Schedule::new(seed, mutation, false);
        schedule.play().map_err(|promise| (seed, promise))?;
        for (what, count) in schedule.driver.tally {
            *tally.entry(what).or_default() += count;
        }
    }
    Ok(tally)
}

#[test]
fn no_step_costs_a_quorum_and_every_schedule_converges() {
    let asked = std::env::var("QUORATE_SIM_SCHEDULES").ok();
    let schedules = asked.map_or(SCHEDULES, |count| count.parse().expect("QUORATE_SIM_SCHEDULES must be a number"));
    let tally = simulate(schedules, None).unwrap_or_else(|(seed, promise)| {
        let mut again = Schedule::new(seed, None, true);
        again.play().ok();
        panic!("seed {seed}: {promise}\n{}", again.driver.trace.unwrap_or_default().join("\n"));
    });
    println!("{schedules} schedules: {tally:#?}");
    // A simulation that never reaches the hard cases passes for nothing.
    for case in [
        "promote-learner",
        "move-leader",
        "defragment",
        "disk wiped",
        "leftover learner",
        "leftover voter",
        "quorate killed",
        "call landed late",
        "joins rolled back",
        "second voters dropped",
        "quorum lost in the two-voter window",
        "quorum-at-risk",
        "voter-blocks-join",
        "recoveries",
    ] {
        assert!(schedules < SCHEDULES || tally.contains_key(case), "no schedule had the case {case:?}");
    }
}

fn assert_caught(mutation: Mutation, step: &str) {
    let (seed, promise) = simulate(SCHEDULES, Some(mutation)).expect_err("the mutation went unnoticed");
    println!("{mutation:?}, seed {seed}: {promise}");
    let harmed = promise.contains("cost the quorum") || promise.contains("survive fewer failures");
    assert!(harmed && promise.starts_with(step), "seed {seed}: {promise}");
}

#[test]
fn joining_without_a_learner_is_caught() {
    assert_caught(Mutation::NoLearner, "add-learner");
}

#[test]
fn promoting_without_the_liveness_check_is_caught() {
    assert_caught(Mutation::NoLivenessCheck, "promote-learner");
}

#[test]
fn trusting_an_idle_learner_is_caught() {
    assert_caught(Mutation::NoMark, "promote-learner");
}
