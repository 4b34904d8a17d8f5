//! Whole plans, run on a simulated cluster: seeded edits and commands, with kills, failures and dead hosts.
//!
//! `QUORATE_SIM_SCHEDULES` sets how many schedules run, and `QUORATE_SIM_SEED` the first one's seed.

#![allow(clippy::disallowed_macros, clippy::disallowed_methods, clippy::disallowed_types, clippy::unwrap_used)]

mod actions;
mod bugs;
mod run;
mod schedule;
mod world;

use std::collections::BTreeMap;

fn number(variable: &str, usual: u64) -> u64 {
    std::env::var(variable).map_or(usual, |text| text.parse().unwrap())
}

#[test]
fn every_schedule_is_safe_and_converges() {
    let (first, count) = (number("QUORATE_SIM_SEED", 0), number("QUORATE_SIM_SCHEDULES", 2000));
    let (starts, threads) = (schedule::starts(), std::thread::available_parallelism().unwrap().get());
    let share = |thread: u64| {
        let (mut tally, mut faults) = (run::Tally::new(), Vec::new());
        for seed in (first + thread..first + count).step_by(threads) {
            faults.extend(schedule::run(seed, &starts, &mut tally).err().map(|why| format!("seed {seed}: {why}")));
        }
        (tally, faults)
    };
    let (mut tally, mut faults) = (BTreeMap::<&str, u64>::new(), Vec::new());
    std::thread::scope(|scope| {
        for thread in Vec::from_iter((0..threads as u64).map(|thread| scope.spawn(move || share(thread)))) {
            let (own, more) = thread.join().unwrap();
            own.into_iter().for_each(|(what, times)| *tally.entry(what).or_default() += times);
            faults.extend(more);
        }
    });
    println!("{count} schedules: {tally:?}");
    assert!(faults.is_empty(), "{} failed:\n{}", faults.len(), faults[..faults.len().min(12)].join("\n"));
    let wanted = "kills failures deaths refusals found promote-learner remove-member replace-programs rewrite-secrets reboot \
                  defragment write-authorities swap-data shrink-etcd set-aside admit reset";
    for what in wanted.split(' ').filter(|_| count >= 2000) {
        assert!(tally.contains_key(what), "no schedule came to {what}");
    }
}

#[test]
fn a_control_plane_gains_a_member_while_the_other_members_restart() {
    let starts = schedule::starts();
    for seed in [10408, 34480, 91855] {
        schedule::run(seed, &starts, &mut run::Tally::new()).unwrap();
    }
}
