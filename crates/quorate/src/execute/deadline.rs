//! Waiting on progress, never on a fixed time, and giving the cause when progress stops.

use std::collections::HashSet;
use std::fmt::Display;
use std::time::Duration;

use anyhow::{Error, Result, anyhow};
use quorate_model::base::log::Line;
use quorate_model::base::{NodeName, log};
use quorate_model::rpc::{CheckHealth, Component, FollowLog, Health, LogStart};
use quorate_planner::diagnose::signature;
use quorate_planner::diagnose::signature::{Effect, Recognised};
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep};

use crate::output::progress::Progress;
use crate::remote::api::{Api, Bookmark};
use crate::ssh::Session;

/// Between looks at what cannot be watched. Most waits are short, so the pause grows with the wait.
const SHORTEST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_millis(400);
const STALL: Duration = Duration::from_secs(120);
/// Asking costs the host a process or two.
const HEALTH_EVERY: Duration = Duration::from_secs(2);
/// One exit can be a race at start-up that the next try wins.
const CRASHES: u32 = 2;
/// Outlasts the pages of usage that follow a bad flag.
const READ_LINES: usize = 1000;
const QUOTED_LINES: usize = 8;

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Stalled(String);

/// The same error with more words at its end.
pub fn extended(error: Error, more: impl Display) -> Error {
    let words = format!("{error:#}{more}");
    if error.is::<Stalled>() { Stalled(words).into() } else { anyhow!(words) }
}

pub struct ProgressDeadline<'a> {
    progress: &'a Progress,
    /// Only a state that was not seen before is progress: going round in circles is not.
    seen: HashSet<String>,
    began: Instant,
    since: Instant,
    limit: Duration,
    watched: Option<(&'a Api, Bookmark)>,
}

impl<'a> ProgressDeadline<'a> {
    pub fn new(progress: &'a Progress) -> Self {
        let now = Instant::now();
        Self { progress, seen: HashSet::new(), began: now, since: now, limit: STALL, watched: None }
    }

    /// Reads a list. The next pause then ends when that changes.
    pub async fn watch<T: DeserializeOwned>(&mut self, api: &'a Api, path: &str) -> Result<Vec<T>> {
        let (items, bookmark) = api.list_to_watch(path).await?;
        self.watched = Some((api, bookmark));
        Ok(items)
    }

    /// Likewise for the object at `path`.
    pub async fn watch_one<T: DeserializeOwned>(&mut self, api: &'a Api, path: &str) -> Result<Option<T>> {
        let (list, name) = path.rsplit_once('/').unwrap_or_default();
        Ok(self.watch(api, &format!("{list}?fieldSelector=metadata.name%3D{name}")).await?.pop())
    }

    pub fn allow(&mut self, limit: Duration) {
        self.limit = limit;
    }

    /// For progress that no state shows.
    pub fn note_progress(&mut self) {
        self.since = Instant::now();
    }

    /// Shows `state` and pauses before the next look; fails once nothing new has happened for too long.
    pub async fn wait(&mut self, state: impl Into<String>) -> Result<()> {
        let state = state.into();
        self.progress.wait(&state);
        if self.seen.insert(state.clone()) {
            self.since = Instant::now();
        } else if self.since.elapsed() > self.limit {
            return Err(Stalled(format!("no progress for {} s: {state}", self.limit.as_secs())).into());
        }
        match self.watched.take() {
            Some((api, bookmark)) => drop(tokio::join!(api.await_change(bookmark), sleep(SHORTEST_PAUSE))),
            None => sleep((self.began.elapsed() / 4).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)).await,
        }
        Ok(())
    }

    /// As [`Self::wait`], with the culprit's log in the error.
    pub async fn wait_on(&mut self, culprit: &Watch, state: impl Into<String>) -> Result<()> {
        let Err(stall) = self.wait(state).await else { return Ok(()) };
        Err(culprit.with_log(stall).await)
    }

    /// Also fails as soon as the component keeps exiting.
    pub async fn check_and_wait(&mut self, component: &mut Watch, state: impl Into<String>) -> Result<()> {
        component.check().await?;
        self.wait_on(component, state).await
    }
}

/// Notices a component that keeps exiting.
pub struct Watch {
    session: Session,
    component: Component,
    restarts_at_first: Option<u32>,
    /// What ran, or had run, when the wait began.
    first_instance: Option<String>,
    last: Option<(Instant, Health)>,
}

impl Watch {
    pub fn new(session: Session, component: impl Into<Component>) -> Self {
        Self { session, component: component.into(), restarts_at_first: None, first_instance: None, last: None }
    }

    /// Its health, at most a moment old; an error with its log if it is in a crash loop.
    pub async fn check(&mut self) -> Result<Health> {
        if let Some((_, health)) = self.last.as_ref().filter(|(at, _)| at.elapsed() < HEALTH_EVERY) {
            return Ok(health.clone());
        }
        let health = self.session.call(CheckHealth { component: self.component.clone() }).await?;
        if self.last.is_none() {
            self.first_instance.clone_from(&health.instance);
        }
        // The count starts again with a new pod.
        let first = self.restarts_at_first.map_or(health.restarts, |first| first.min(health.restarts));
        self.restarts_at_first = Some(first);
        self.last = Some((Instant::now(), health.clone()));
        if health.restarts >= first + CRASHES || self.cannot_start(&health).await {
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

    /// Whether it has exited for a reason that no further try will change. The log of a pod that was there before the
    /// wait may be of settings that have been replaced since.
    async fn cannot_start(&self, health: &Health) -> bool {
        let pod = |instance: &Option<String>| Some(instance.as_ref()?.split('/').next()?.to_owned());
        let has_exited =
            !health.running && health.instance.is_some() && pod(&health.instance) != pod(&self.first_instance);
        let is_certain = |log: Vec<Line>| {
            let known = signature::recognise(self.name(), signature::last_words(&log, false));
            known.is_some_and(|known| known.signature.effect == Effect::AlwaysExits)
        };
        has_exited && is_certain(self.log().await)
    }

    async fn log(&self) -> Vec<Line> {
        let request = FollowLog { component: self.component.clone(), from: LogStart::Last(READ_LINES) };
        self.session.call(request).await.map(|part| part.lines).unwrap_or_default()
    }

    /// Adds the cause if the component's log shows a known one, else the lines that are likeliest to show it.
    pub async fn with_log(&self, error: Error) -> Error {
        let (host, name, log) = (self.session.name(), self.name(), self.log().await);
        let health = self.last.as_ref().map(|(_, health)| health);
        let has_restarted = health.is_some_and(|health| Some(health.restarts) > self.restarts_at_first);
        let words = signature::last_words(&log, has_restarted && health.is_some_and(|health| health.running));
        let cause = match signature::recognise(name, words) {
            Some(known) => explained(&known, host),
            None => log::telling(&log, QUOTED_LINES).iter().map(|line| format!("\n  | {line}")).collect(),
        };
        extended(error, format!("{cause}\n  more: quorate logs {host} {name}"))
    }
}

fn explained(known: &Recognised, host: &NodeName) -> String {
    let (code, cause, fix) = (known.signature.code, known.cause(host), known.fix(host));
    format!(": {cause} [{code}]\n  | {}\n  fix: {fix}", known.quote)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_a_new_state_is_progress() {
        let progress = Progress { events: tokio::sync::mpsc::unbounded_channel().0, step: 0, host: None, kind: "test" };
        let mut deadline = ProgressDeadline::new(&progress);
        deadline.allow(Duration::ZERO);
        deadline.wait("a").await.unwrap();
        deadline.wait("b").await.unwrap();
        assert_eq!(deadline.wait("a").await.unwrap_err().to_string(), "no progress for 0 s: a");
    }
}
