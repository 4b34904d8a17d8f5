//! Fresh looks at etcd, taken in the order that the guards need.

use std::collections::BTreeSet;
use std::time::Duration;

use quorate_model::base::{NodeName, Role};
use quorate_model::observed::EtcdView;
use quorate_model::rpc::CommitMark;
use quorate_planner::plan::membership::{Change, Join, Verdict, guard};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use crate::execute::Task;
use crate::remote::etcd::observe;

const POLL: Duration = Duration::from_millis(250);
/// How long a learner may take to reach the voters' log before their health is too old to act on.
const CHASE: Duration = Duration::from_secs(1);
const RECONNECT_PAUSE: Duration = Duration::from_secs(2);
/// A loaded operator's machine can spend a whole limit on a look or two, which says little about the cluster.
const FEWEST_LOOKS: u32 = 4;

/// Runs out once both enough time and enough looks have passed.
pub struct Allowance {
    limit: Duration,
    since: Instant,
    looks: u32,
}

impl Allowance {
    pub fn new(limit: Duration) -> Self {
        Self { limit, since: Instant::now(), looks: 0 }
    }

    /// Counts a fruitless look, and gives the time waited if that was the last.
    pub fn spent(&mut self) -> Option<Duration> {
        self.looks += 1;
        Some(self.since.elapsed()).filter(|waited| *waited >= self.limit && self.looks >= FEWEST_LOOKS)
    }
}

pub struct Watch<'a> {
    pub task: &'a Task<'a>,
    hosts: BTreeSet<NodeName>,
    searched: bool,
    /// Runs beside the looks, since an attempt on a dead host takes long. Dropping it ends the attempts.
    reconnects: JoinSet<NodeName>,
    reconnecting: BTreeSet<NodeName>,
}

impl<'a> Watch<'a> {
    pub fn new(task: &'a Task<'a>, subject: Option<&NodeName>) -> Self {
        let hosts = task.cluster.with_role(Role::Etcd).map(|host| &host.name).chain(subject).cloned().collect();
        Self { task, hosts, searched: false, reconnects: JoinSet::new(), reconnecting: BTreeSet::new() }
    }

    pub async fn look(&mut self) -> EtcdView {
        let view = observe(self.task.fleet, self.hosts.clone()).await;
        let quorum = view.quorum();
        if self.searched || (view.has_quorum() && quorum.healthy == quorum.voters) {
            return view;
        }
        // A missing voter may be on a host that has lost the etcd role in the file.
        self.searched = true;
        let others = self.task.fleet.live().into_iter().map(|session| session.name().clone());
        let others: Vec<_> = others.filter(|host| !self.hosts.contains(host)).collect();
        let mut found = observe(self.task.fleet, others).await.hosts;
        found
            .retain(|_, local| local.data.is_some_and(|data| view.members().iter().any(|member| member.id == data.id)));
        if found.is_empty() {
            return view;
        }
        self.hosts.extend(found.into_keys());
        observe(self.task.fleet, self.hosts.clone()).await
    }

    /// Looks, and gives the guard's verdict.
    pub async fn judge(&mut self, change: &Change) -> Verdict {
        let view = self.look().await;
        match change {
            Change::PromoteLearner(join) => self.judge_promotion(change, join, &view).await,
            Change::ConfirmVoter(join) => match guard(change, &view) {
                Verdict::Done => self.commit_mark(&join.host).await.map_or_else(Verdict::Wait, |()| Verdict::Done),
                other => other,
            },
            _ => guard(change, &view),
        }
    }

    /// In an idle cluster, a learner that is cut off looks caught up. So it must apply an entry made just now.
    async fn judge_promotion(&mut self, change: &Change, join: &Join, first: &EtcdView) -> Verdict {
        let Some((voter, _)) = first.witness().filter(|(_, local)| local.has_quorum) else {
            return guard(change, first);
        };
        if let Err(reason) = self.commit_mark(voter).await {
            return Verdict::Wait(reason);
        }
        let mut view = self.look().await;
        self.chase(change, join, &mut view).await
    }

    /// Asks the learner again, after the voters, until the guard is content with it or the view is getting old.
    pub async fn chase(&self, change: &Change, join: &Join, view: &mut EtcdView) -> Verdict {
        let began = Instant::now();
        let answers = |view: &EtcdView| view.hosts.get(&join.host).is_some_and(|local| local.status.is_some());
        while answers(view) {
            view.hosts.remove(&join.host);
            view.hosts.extend(observe(self.task.fleet, [join.host.clone()]).await.hosts);
            if !matches!(guard(change, view), Verdict::Wait(_)) || began.elapsed() >= CHASE {
                break;
            }
            sleep(CHASE / 10).await;
        }
        guard(change, view)
    }

    pub async fn commit_mark(&self, via: &NodeName) -> Result<(), String> {
        let outcome = self.task.fleet.call(via, CommitMark).await.map_err(|error| error.to_string())?;
        outcome.map_err(|error| format!("etcd commits nothing through {via}: {error}"))
    }

    /// The gap between two looks, in which lost hosts are dialled again.
    pub async fn pause(&mut self, cancel: &CancellationToken) {
        while let Some(Ok(host)) = self.reconnects.try_join_next() {
            self.reconnecting.remove(&host);
        }
        for host in &self.hosts {
            if self.task.fleet.get(host).is_err() && self.reconnecting.insert(host.clone()) {
                let (fleet, host) = (self.task.fleet.clone(), host.clone());
                self.reconnects.spawn(async move {
                    if fleet.reconnect(&host).await.is_err() {
                        sleep(RECONNECT_PAUSE).await;
                    }
                    host
                });
            }
        }
        cancel.run_until_cancelled(sleep(POLL)).await;
    }
}
