//! Where a run's time went: its phases, and of each plan the chain of steps that set its length.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Instant;

use quorate_model::base::NodeName;
use quorate_planner::plan::{Step, StepId};
use schemars::JsonSchema;
use serde::Serialize;

use crate::output::text::table;

/// When each step that has run began and ended.
pub type StepTimes = BTreeMap<StepId, Range<Instant>>;

#[derive(Clone, Serialize, JsonSchema)]
pub struct Stretch {
    /// In seconds since the command began.
    start: f64,
    seconds: f64,
    host: Option<NodeName>,
    kind: &'static str,
    summary: String,
}

pub struct Timings {
    began: Instant,
    accounted_for: Instant,
    pub stretches: Vec<Stretch>,
}

impl Default for Timings {
    fn default() -> Self {
        let began = Instant::now();
        Self { began, accounted_for: began, stretches: Vec::new() }
    }
}

impl Timings {
    /// Names all that has happened since the last stretch.
    pub fn phase(&mut self, kind: &'static str, summary: &str) {
        self.add(&(self.accounted_for..Instant::now()), None, kind, summary.to_owned());
    }

    pub fn steps(&mut self, steps: &[Step], times: &StepTimes) {
        for step in critical_path(steps, times) {
            self.add(&times[&step.id], step.host.clone(), step.action.kind(), step.action.summary());
        }
    }

    fn add(&mut self, time: &Range<Instant>, host: Option<NodeName>, kind: &'static str, summary: String) {
        let between = |earlier: Instant, later: Instant| later.duration_since(earlier).as_millis() as f64 / 1000.0;
        let (start, seconds) = (between(self.began, time.start), between(time.start, time.end));
        self.stretches.push(Stretch { start, seconds, host, kind, summary });
        self.accounted_for = time.end;
    }

    pub fn text(&self) -> String {
        let row = |Stretch { start, seconds, host, summary, .. }: &Stretch| {
            let host = host.as_ref().map_or("-", NodeName::as_str).to_owned();
            [format!("{start:5.1}"), format!("{seconds:7.1}"), host, summary.clone()]
        };
        table(["START", "SECONDS", "HOST", "CRITICAL PATH"], self.stretches.iter().map(row))
    }
}

/// The step that ended last, after the one that it waited for longest, and so on back to the first.
fn critical_path<'a>(steps: &'a [Step], times: &StepTimes) -> Vec<&'a Step> {
    let last_of = |ids: &mut dyn Iterator<Item = &StepId>| {
        ids.filter_map(|id| Some((times.get(id)?.end, *id))).max().map(|(_, id)| &steps[id])
    };
    let before = |step: &&Step| last_of(&mut step.needs.union(&step.after));
    let mut path: Vec<&Step> = std::iter::successors(last_of(&mut times.keys()), before).collect();
    path.reverse();
    path
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::execute::tests::step;

    #[test]
    fn the_path_follows_what_each_step_waited_for_longest() {
        let steps = [
            step(0, &[], &[]),
            step(1, &[], &[]),
            step(2, &[0], &[1]),
            step(3, &[0], &[]),
            step(4, &[2, 3], &[]),
            step(5, &[4], &[]),
        ];
        let zero = Instant::now();
        let at = |second| zero + Duration::from_secs(second);
        let times = (0..).zip([(0, 1), (0, 5), (5, 6), (1, 4), (6, 9)]).map(|(id, (from, to))| (id, at(from)..at(to)));
        let path = critical_path(&steps, &times.collect());
        assert_eq!(Vec::from_iter(path.iter().map(|step| step.id)), [1, 2, 4]);
        assert!(critical_path(&steps, &StepTimes::new()).is_empty());
    }
}
