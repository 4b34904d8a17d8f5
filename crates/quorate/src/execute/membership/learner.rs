//! Waits for a learner for as long as data moves, and says why when it does not.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use quorate_model::base::{NodeName, Service};
use quorate_model::observed::EtcdView;
use quorate_model::rpc::{CheckHealth, Component, JoinProgress, ReadLogs, SealEtcd};
use quorate_planner::plan::membership::{Change, Join, Verdict};
use tokio::time::Instant;

use super::INTERRUPTED;
use super::diagnosis::{Diagnosis, Evidence, diagnose};
use super::transfer::{Sample, Tracker, span};
use super::watch::Watch;
use crate::remote::fleet::Fleet;

const ETCD: Component = Component::Service(Service::Etcd);
const LOG_LINES: usize = 200;
/// A healthy join is silent for a moment too, and its logs are full of harmless failures.
const QUIET: Duration = Duration::from_secs(5);
/// A learner of etcd 3.6 that was fed a snapshot may stay silent until it applies an entry. An idle cluster makes none.
const MARK_EVERY: Duration = Duration::from_secs(2);

pub async fn wait(change: &Change, join: &Join, watch: &mut Watch<'_>) -> Result<()> {
    let (fleet, progress, cancel) = (watch.task.fleet, &watch.task.progress, &watch.task.context.cancel);
    let began = Instant::now();
    let mut tracker = Tracker::default();
    let mut logs = Logs::default();
    let (mut sealed, mut marked) = (false, began);
    loop {
        ensure!(!cancel.is_cancelled(), INTERRUPTED);
        let mut view = watch.look().await;
        let verdict = watch.chase(change, join, &mut view).await;
        let mut unsealed = None;
        if !sealed && view.hosts.get(&join.host).is_some_and(|local| local.data.is_some()) {
            let answer = fleet.call(&join.host, SealEtcd).await;
            sealed = answer == Ok(true);
            unsealed = answer.err();
        }
        let reason = match verdict {
            Verdict::Refuse(reason) => bail!(reason),
            Verdict::Wait(reason) => reason,
            Verdict::Done | Verdict::Go(_) if sealed => return Ok(()),
            Verdict::Done | Verdict::Go(_) => match unsealed {
                Some(error) => format!("its start settings cannot be made final: {error}"),
                None => format!("etcd on {} answers, but its data is not where it should be", join.host),
            },
        };
        let is_silent = view.hosts.get(&join.host).is_some_and(|local| local.data.is_some() && local.status.is_none());
        if let Some((voter, _)) = view.witness().filter(|_| is_silent && marked.elapsed() >= MARK_EVERY) {
            // Without a quorum it fails, which the next look shows.
            watch.commit_mark(voter).await.ok();
            marked = Instant::now();
        }
        let sample = sample(fleet, join, &view).await;
        tracker.record(began.elapsed(), sample);
        let hopeless = tracker.is_hopeless();
        if !hopeless && tracker.idle() < QUIET {
            progress.wait(tracker.describe().unwrap_or(reason));
        } else {
            let Diagnosis { summary, quotes } = logs.diagnose(fleet, join, &view, &tracker, &reason).await;
            let idle = span(tracker.idle());
            if hopeless {
                let quotes: String = quotes.iter().map(|quote| format!("\n  {quote}")).collect();
                bail!("{summary} (gave up after {}){quotes}", span(began.elapsed()));
            }
            progress.wait(format!("no progress for {idle}: {summary}"));
        }
        watch.pause(cancel).await;
    }
}

async fn sample(fleet: &Fleet, join: &Join, view: &EtcdView) -> Sample {
    let leader = view.leader().and_then(|leader| view.live(leader)).map(|(_, status)| status);
    let voter = leader.or_else(|| view.witness()?.1.status.as_ref());
    let local = view.hosts.get(&join.host);
    let learner = local.and_then(|local| local.status.as_ref());
    let (transfer, health) = match fleet.get(&join.host).ok().filter(|_| local.is_some()) {
        Some(session) => {
            let answers = tokio::join!(session.call(JoinProgress), session.call(CheckHealth { component: ETCD }));
            (answers.0.ok(), answers.1.ok())
        }
        None => (None, None),
    };
    Sample {
        transfer,
        health,
        total: voter.map(|voter| voter.db_size),
        behind: voter.zip(learner).map(|(voter, learner)| voter.committed_index.saturating_sub(learner.applied_index)),
    }
}

/// Tells what the logs say now from what they said of earlier attempts. A fault that lasts is logged again.
#[derive(Default)]
struct Logs {
    old: Option<BTreeSet<String>>,
}

impl Logs {
    async fn diagnose(
        &mut self,
        fleet: &Fleet,
        join: &Join,
        view: &EtcdView,
        tracker: &Tracker,
        reason: &str,
    ) -> Diagnosis {
        let leader = view.leader().and_then(|leader| view.live(leader)).map(|(host, _)| host);
        let joiner = Some(&join.host).filter(|host| view.hosts.contains_key(host));
        let (mut joiner_log, mut leader_log) = tokio::join!(read(fleet, joiner), read(fleet, leader));
        let last_words = joiner_log.clone();
        // If the end has come before any earlier reading, all that there is must do.
        if self.old.is_none() && !tracker.is_hopeless() {
            self.old = Some(joiner_log.iter().chain(&leader_log).cloned().collect());
        }
        for log in [&mut joiner_log, &mut leader_log] {
            log.retain(|line| self.old.as_ref().is_none_or(|old| !old.contains(line)));
        }
        diagnose(&Evidence {
            join,
            id: join.newcomer(view).map(|member| member.id),
            leader,
            reachable: joiner.is_some(),
            exiting: tracker.is_exiting(),
            fresh_starts: tracker.fresh_starts,
            position: tracker.describe().as_deref().unwrap_or(reason),
            joiner_log: &joiner_log,
            leader_log: &leader_log,
            last_words: &last_words,
        })
    }
}

/// Empty where the log cannot be read: the diagnosis then rests on the rest.
async fn read(fleet: &Fleet, host: Option<&NodeName>) -> Vec<String> {
    let Some(host) = host else { return Vec::new() };
    fleet.call(host, ReadLogs { component: ETCD, lines: LOG_LINES }).await.unwrap_or_default()
}
