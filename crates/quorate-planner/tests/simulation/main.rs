//! Drives the real membership planner, guards and rollback against a model of etcd, through seeded faults.
//!
//! `QUORATE_SIM_SCHEDULES` sets the number of schedules. `docs/guarantees.md` says what is checked.

#![allow(clippy::disallowed_macros, clippy::disallowed_methods)]

mod driver;
mod faults;
mod referee;
mod rules;
mod schedule;
mod world;

use driver::{Mutation, Tally};
use schedule::Schedule;

const SCHEDULES: u64 = 2000;

/// Plays the seed again, to tell what happened.
fn story(seed: u64) -> String {
    let mut schedule = Schedule::new(seed, None, true);
    let promise = schedule.play().err().unwrap_or_default();
    format!("seed {seed}: {promise}\n{}\n", schedule.driver.trace.unwrap_or_default().join("\n"))
}

#[test]
fn no_step_costs_a_quorum_and_every_schedule_converges() {
    let asked = std::env::var("QUORATE_SIM_SCHEDULES").ok();
    let schedules = asked.map_or(SCHEDULES, |count| count.parse().expect("QUORATE_SIM_SCHEDULES must be a number"));
    let mut tally = Tally::new();
    let mut broken = Vec::new();
    for seed in 0..schedules {
        let mut schedule = Schedule::new(seed, None, false);
        broken.extend(schedule.play().err().map(|promise| (seed, promise)));
        for (what, count) in schedule.driver.tally {
            *tally.entry(what).or_default() += count;
        }
    }
    println!("{schedules} schedules: {tally:#?}");
    let stories: String = broken.iter().take(5).map(|(seed, _)| story(*seed)).collect();
    assert!(broken.is_empty(), "{stories}all broken promises: {broken:?}");
    // A simulation that never reaches the hard cases passes for nothing.
    for case in [
        "promote-learner",
        "move-leader",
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
    let play = |seed| Some((seed, Schedule::new(seed, Some(mutation), false).play().err()?));
    let (seed, promise) = (0..SCHEDULES).find_map(play).expect("the mutation went unnoticed");
    println!("{mutation:?}, seed {seed}: {promise}");
    let harmed = promise.contains("cost the quorum") || promise.contains("survive fewer failures");
    assert!(harmed && promise.starts_with(step), "seed {seed}: {promise}");
}

#[test]
fn joining_without_a_learner_is_caught() {
    assert_caught(Mutation::SkipLearner, "add-learner");
}

#[test]
fn promoting_without_the_liveness_check_is_caught() {
    assert_caught(Mutation::TrustEtcd, "promote-learner");
}

#[test]
fn trusting_an_idle_learner_is_caught() {
    assert_caught(Mutation::OmitMark, "promote-learner");
}
