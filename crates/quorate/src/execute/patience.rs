//! Waiting on progress, never on a fixed time, and giving the cause when progress stops.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::{Error, Result, anyhow};
use quorate_core::rpc::host::{CheckHealth, Component, Health, ReadLogs};
use tokio::time::{Instant, sleep};

use crate::progress::Progress;
use crate::ssh::Session;

const POLL: Duration = Duration::from_millis(400);
const STALL: Duration = Duration::from_secs(120);
/// Asking costs the host a process or two.
const HEALTH_EVERY: Duration = Duration::from_secs(2);
/// One exit can be a race at start-up that the next try wins.
const CRASHES: u32 = 2;
const LOG_LINES: usize = 8;

pub struct Patience<'a> {
    progress: &'a Progress,
    /// Only a state that was not seen before is progress: going round in circles is not.
    seen: HashSet<String>,
    since: Instant,
    limit: Duration,
}

impl<'a> Patience<'a> {
    pub fn new(progress: &'a Progress) -> Self {
        Self { progress, seen: HashSet::new(), since: Instant::now(), limit: STALL }
    }

    pub fn allow(&mut self, limit: Duration) {
        self.limit = limit;
    }

    /// Shows `state` and pauses before the next look; fails once nothing new has happened for too long.
    pub async fn wait(&mut self, state: impl Into<String>) -> Result<()> {
        let state = state.into();
        self.progress.wait(&state);
        if self.seen.insert(state.clone()) {
            self.since = Instant::now();
        } else if self.since.elapsed() > self.limit {
            return Err(anyhow!("no progress for {} s: {state}", self.limit.as_secs()));
        }
        sleep(POLL).await;
        Ok(())
    }
}

/// Notices a component that keeps exiting.
pub struct Watch {
    session: Session,
    component: Component,
    restarts_at_first: Option<u32>,
    last: Option<(Instant, Health)>,
}

impl Watch {
    pub fn new(session: Session, component: impl Into<Component>) -> Self {
        Self { session, component: component.into(), restarts_at_first: None, last: None }
    }

    /// Its health, at most a moment old; an error with its log if it is in a crash loop.
    pub async fn check(&mut self) -> Result<Health> {
        if let Some((_, health)) = self.last.as_ref().filter(|(at, _)| at.elapsed() < HEALTH_EVERY) {
            return Ok(health.clone());
        }
        let health = self.session.call(CheckHealth { component: self.component.clone() }).await?;
        // The count starts again with a new pod.
        let first = self.restarts_at_first.map_or(health.restarts, |first| first.min(health.restarts));
        self.restarts_at_first = Some(first);
        self.last = Some((Instant::now(), health.clone()));
        if health.restarts >= first + CRASHES {
            return Err(self.with_log(anyhow!("{} keeps exiting on {}", self.name(), self.session.name())).await);
        }
        Ok(health)
    }

    fn name(&self) -> &str {
        match &self.component {
            Component::Service(service) => service.name(),
            Component::Container(name) => name,
        }
    }

    /// Adds the lines of the component's log that are likeliest to show the cause.
    pub async fn with_log(&self, error: Error) -> Error {
        let log =
            self.session.call(ReadLogs { component: self.component.clone(), lines: 200 }).await.unwrap_or_default();
        let quoted: String = telling_lines(&log).iter().map(|line| format!("\n  | {line}")).collect();
        anyhow!("{error:#}{quoted}\n  more: quorate logs {} {}", self.session.name(), self.name())
    }
}

/// The last lines that report an error, else just the last lines. A bad flag's message precedes pages of usage.
fn telling_lines(log: &[String]) -> Vec<String> {
    let is_error = |line: &&String| {
        let is_klog_error =
            |word: &str| word.len() == 5 && word.starts_with(['E', 'F']) && word[1..].parse::<u16>().is_ok();
        [
            "Error:",
            "error:",
            "\"fatal\"",
            "\"error\"",
            "\"panic\"",
            "panic:",
            "flag provided",
            "level=fatal",
            "level=error",
        ]
        .iter()
        .any(|mark| line.contains(mark))
            || line.split_whitespace().take(8).any(is_klog_error)
    };
    let errors: Vec<&String> = log.iter().filter(is_error).collect();
    let lines = if errors.is_empty() { log.iter().collect() } else { errors };
    lines[lines.len().saturating_sub(LOG_LINES)..].iter().map(|line| line.chars().take(400).collect()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_error_is_picked_out_of_a_long_log() {
        let mut log = vec!["Error: unknown flag: --nope".to_owned(), "E0101 10:00:00.0 1 run.go:72] failed".to_owned()];
        log.extend((0..50).map(|flag| format!("  --flag-{flag} does something")));
        assert_eq!(telling_lines(&log), log[..2]);
        assert_eq!(telling_lines(&log[2..]), log[log.len() - LOG_LINES..]);
    }

    #[tokio::test]
    async fn only_a_new_state_is_progress() {
        let progress = Progress { events: tokio::sync::mpsc::unbounded_channel().0, step: 0, host: None, kind: "test" };
        let mut patience = Patience::new(&progress);
        patience.allow(Duration::ZERO);
        patience.wait("a").await.unwrap();
        patience.wait("b").await.unwrap();
        assert_eq!(patience.wait("a").await.unwrap_err().to_string(), "no progress for 0 s: a");
    }
}
