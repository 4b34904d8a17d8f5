//! Follows a learner's progress from samples. It reads no clock.

use std::collections::VecDeque;
use std::time::Duration;

use quorate_model::base::megabytes;
use quorate_model::rpc::{Health, Transfer};

/// Without any movement. It outlasts a lost connection and the 30 s for which the old one keeps the lock.
const STALL: Duration = Duration::from_secs(45);
const FEWEST_IDLE_SAMPLES: u32 = 5;
/// A received snapshot is synced and opened in silence. This is a slow disk's speed, in bytes a second.
const SLOW_DISK: u64 = 10_000_000;
/// Growth of the data folder that counts as progress. Less is just a cluster's everyday writes.
const LOG_STEP: u64 = 1_000_000;
const MOST_FRESH_STARTS: u32 = 3;
const MOST_EXITS: u32 = 8;
/// The speed is taken over this much of the recent past.
const SPEED_WINDOW: Duration = Duration::from_secs(20);

/// One look at the learner. What could not be seen is `None`.
#[derive(Clone, Debug, Default)]
pub struct Sample {
    pub transfer: Option<Transfer>,
    pub health: Option<Health>,
    /// The size of the leader's database, which is that of its snapshot.
    pub total: Option<u64>,
    /// How many committed entries the learner has not applied.
    pub behind: Option<u64>,
}

#[derive(Default)]
pub struct Tracker {
    now: Duration,
    last: Sample,
    total: u64,
    moved_at: Duration,
    idle_samples: u32,
    /// The file that is or was last being received, and its recent sizes.
    snapshot: Option<String>,
    sizes: VecDeque<(Duration, u64)>,
    /// How often the snapshot began again from zero.
    pub fresh_starts: u32,
    most_data: u64,
    least_behind: Option<u64>,
    /// The unit's count of restarts when data last moved.
    restarts_before: Option<u32>,
    exits: u32,
}

impl Tracker {
    pub fn record(&mut self, now: Duration, sample: Sample) {
        self.now = now;
        self.total = sample.total.unwrap_or(self.total);
        let mut moved = sample.behind.is_some_and(|behind| self.least_behind.is_none_or(|least| behind < least));
        self.least_behind = self.least_behind.into_iter().chain(sample.behind).min();
        if let Some(transfer) = &sample.transfer {
            // Once the learner answers, its lag is the measure: its log grows even while it falls behind.
            if sample.behind.is_none() && transfer.data_bytes >= self.most_data + LOG_STEP {
                (moved, self.most_data) = (true, transfer.data_bytes);
            }
            if let Some((name, size)) = &transfer.snapshot {
                moved |= self.record_snapshot(name, *size);
            }
        }
        if moved {
            (self.moved_at, self.idle_samples, self.restarts_before) = (now, 0, None);
        } else {
            self.idle_samples += 1;
        }
        if let Some(health) = &sample.health {
            self.exits = health.restarts.saturating_sub(*self.restarts_before.get_or_insert(health.restarts));
        }
        self.last = sample;
    }

    /// Whether it grew.
    fn record_snapshot(&mut self, name: &str, size: u64) -> bool {
        if self.snapshot.replace(name.to_owned()).is_some_and(|before| before != name) {
            self.fresh_starts += 1;
            self.sizes.clear();
        }
        let grew = self.sizes.back().is_none_or(|(_, before)| size > *before);
        while self.sizes.len() > 1 && self.sizes.front().is_some_and(|(at, _)| *at + SPEED_WINDOW < self.now) {
            self.sizes.pop_front();
        }
        self.sizes.push_back((self.now, size));
        grew
    }

    pub fn idle(&self) -> Duration {
        self.now.saturating_sub(self.moved_at)
    }

    pub fn is_exiting(&self) -> bool {
        self.exits > 0 || self.last.health.as_ref().is_some_and(|health| !health.running)
    }

    pub fn is_hopeless(&self) -> bool {
        let loading = Duration::from_secs(self.sizes.back().map_or(0, |(_, size)| size / SLOW_DISK));
        let stalled = self.idle() >= STALL + loading && self.idle_samples >= FEWEST_IDLE_SAMPLES;
        stalled || self.fresh_starts >= MOST_FRESH_STARTS || self.exits >= MOST_EXITS
    }

    /// How far the learner has come, if it has begun.
    pub fn describe(&self) -> Option<String> {
        let transfer = self.last.transfer.as_ref()?;
        match (self.last.behind, &transfer.snapshot) {
            (_, Some((_, size))) => Some(self.describe_snapshot(*size)),
            (Some(0), None) => None,
            (Some(behind), None) => Some(format!("{behind} log entries behind the leader")),
            (None, None) if self.snapshot.is_some() => Some("the snapshot has ended; waiting for etcd".to_owned()),
            (None, None) if transfer.data_bytes == 0 => None,
            (None, None) => Some(format!("reading the leader's log, {} on disk", megabytes(transfer.data_bytes))),
        }
    }

    fn describe_snapshot(&self, size: u64) -> String {
        // The total is a forecast, good to about half a percent.
        let total = self.total.max(size).max(1);
        let mut text = format!("{} of {} ({}%)", megabytes(size), megabytes(total), (size * 100 / total).min(99));
        if let Some((at, earlier)) = self.sizes.front().filter(|(_, earlier)| *earlier < size) {
            let seconds = (self.now - *at).as_secs_f64() * (total - size) as f64 / (size - earlier) as f64;
            text += &format!(", about {} left", span(Duration::from_secs(seconds.ceil() as u64)));
        }
        if self.fresh_starts > 0 {
            text += &format!(", attempt {}: it began again from zero", self.fresh_starts + 1);
        }
        text
    }
}

/// "45s", "2m03s", "1h05m".
pub fn span(duration: Duration) -> String {
    match duration.as_secs() {
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        seconds => format!("{}h{:02}m", seconds / 3600, seconds / 60 % 60),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(tracker: &mut Tracker, second: u64, sample: Sample) {
        tracker.record(Duration::from_secs(second), sample);
    }

    fn receiving(name: &str, size: u64) -> Sample {
        let transfer = Transfer { snapshot: Some((name.into(), size)), data_bytes: size };
        Sample { transfer: Some(transfer), total: Some(163_900_000), ..Sample::default() }
    }

    #[test]
    fn shows_bytes_percentage_and_time_left() {
        let mut tracker = Tracker::default();
        at(&mut tracker, 31, receiving("tmp1", 31_200_000));
        assert_eq!(tracker.describe().unwrap(), "31.2 MB of 163.9 MB (19%)");
        at(&mut tracker, 41, receiving("tmp1", 41_200_000));
        assert_eq!(tracker.describe().unwrap(), "41.2 MB of 163.9 MB (25%), about 2m03s left");
        at(&mut tracker, 170, receiving("tmp1", 164_000_000));
        assert_eq!(tracker.describe().unwrap(), "164.0 MB of 164.0 MB (99%), about 0s left");
    }

    #[test]
    fn waits_for_hours_while_data_moves_and_gives_up_when_it_stops() {
        let mut tracker = Tracker::default();
        for step in 1..1000 {
            at(&mut tracker, step * 30, receiving("tmp1", step * 1000));
            assert!(!tracker.is_hopeless());
        }
        let gave_up = (1..100).find(|second| {
            at(&mut tracker, 999 * 30 + second, receiving("tmp1", 999_000));
            tracker.is_hopeless()
        });
        assert_eq!(gave_up, Some(STALL.as_secs()));
    }

    #[test]
    fn one_long_gap_between_samples_is_no_stall() {
        let mut tracker = Tracker::default();
        at(&mut tracker, 1, receiving("tmp1", 5));
        at(&mut tracker, 600, Sample::default());
        assert!(!tracker.is_hopeless());
    }

    #[test]
    fn a_new_file_is_a_start_from_zero() {
        let mut tracker = Tracker::default();
        at(&mut tracker, 1, receiving("tmp1", 90_000_000));
        at(&mut tracker, 20, receiving("tmp2", 1_000_000));
        at(&mut tracker, 30, receiving("tmp2", 2_000_000));
        assert_eq!((tracker.idle(), tracker.is_hopeless()), (Duration::ZERO, false));
        assert!(tracker.describe().unwrap().ends_with("attempt 2: it began again from zero"));
        at(&mut tracker, 40, receiving("tmp3", 1));
        at(&mut tracker, 50, receiving("tmp4", 1));
        assert!(tracker.is_hopeless());
    }

    #[test]
    fn a_member_that_keeps_exiting_is_given_up_early() {
        let mut tracker = Tracker::default();
        let gave_up = (0..40).find(|exits| {
            let health = Health { running: true, restarts: 100 + exits, ..Health::default() };
            at(&mut tracker, (*exits).into(), Sample { health: Some(health), ..Sample::default() });
            tracker.is_hopeless()
        });
        assert_eq!((gave_up, tracker.is_exiting()), (Some(MOST_EXITS), true));
    }

    #[test]
    fn a_lag_counts_as_progress_only_while_it_shrinks() {
        let mut tracker = Tracker::default();
        for (second, behind) in [(1, 900), (2, 400), (3, 500), (4, 450)] {
            at(&mut tracker, second, Sample { behind: Some(behind), ..Sample::default() });
        }
        assert_eq!(tracker.idle(), Duration::from_secs(2));
    }
}
