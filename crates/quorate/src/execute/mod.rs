//! Runs a plan: each step as soon as those before it allow. It decides nothing that the planner could.

mod addons;
mod adopted;
mod backups;
mod balancers;
mod deadline;
mod drain;
mod endpoint;
mod etcd;
mod files;
mod keys;
mod membership;
mod moves;
mod network_proof;
mod nodes;
mod perform;
mod pods;
mod policy;
mod reboot;
mod recovery;
mod rotation;
mod services;
mod settings;
mod trial;
mod upgrade;
mod workloads;

use quorate_model::base::Code;
use quorate_model::base::Finding;
use quorate_model::spec::Origins;
use quorate_model::spec::waiver::Waivers;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context as _, Result};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use quorate_model::base::{Arch, NodeName, Program, Role};
use quorate_model::cluster::Cluster;
use quorate_model::rpc::Call;
use quorate_model::stored::Runs;
use quorate_planner::plan::membership::Change;
use quorate_planner::plan::verify::Verified;
use quorate_planner::plan::{Action, Disruption, Plan, Step};
use tokio::sync::mpsc::UnboundedSender;
use tokio_util::sync::CancellationToken;

use self::deadline::ProgressDeadline;
use crate::output::document::Ending;
use crate::output::progress::{Event, Progress, Verb};
use crate::output::timings::StepTimes;
use crate::remote::api::Api;
use crate::remote::fleet::Fleet;
use crate::ssh::Session;

/// What steps work with.
pub struct Context<'a> {
    pub fleet: &'a Fleet,
    pub cluster: &'a Cluster,
    pub api: Api,
    pub programs: BTreeMap<(Arch, Program), PathBuf>,
    pub artifacts_directory: Option<PathBuf>,
    pub relay: crate::ssh::Relay,
    pub cancel: CancellationToken,
    /// With this one open, for the hosts that get their record only now.
    pub runs: Runs,
    pub origins: &'a Origins,
    pub waivers: &'a Waivers,
    /// What trials and test pods have found. After a rejected setting, only other trials begin.
    pub verdicts: RefCell<Vec<Finding>>,
}

pub fn is_rejection(finding: &Finding) -> bool {
    finding.code == Code::SettingRejected && finding.is_error()
}

/// One step at work.
struct Task<'a> {
    context: &'a Context<'a>,
    fleet: &'a Fleet,
    cluster: &'a Cluster,
    api: &'a Api,
    host: Option<&'a NodeName>,
    /// The one that the operator has accepted for it.
    disruption: Option<&'a Disruption>,
    /// Its losses are those that the operator has confirmed.
    plan: &'a Plan,
    progress: Progress,
}

impl Task<'_> {
    fn host(&self) -> Result<&NodeName> {
        self.host.context("the step names no host")
    }

    fn may_lose(&self, id: &str) -> bool {
        self.plan.losses().any(|loss| loss.id() == id)
    }

    fn may_stop_api(&self) -> bool {
        self.disruption.is_some_and(Disruption::stops_api)
    }

    async fn call<C: Call>(&self, request: C) -> Result<C::Reply> {
        Ok(self.session()?.call(request).await?)
    }

    fn session(&self) -> Result<Session> {
        Ok(self.fleet.get(self.host()?)?)
    }

    fn deadline(&self) -> ProgressDeadline<'_> {
        ProgressDeadline::new(&self.progress)
    }

    async fn cluster_ca(&self) -> Result<String> {
        let planes = self.cluster.with_role(Role::ControlPlane).map(|host| &host.name);
        crate::observe::cluster_ca(self.fleet, planes).await.context("no control plane has the CA")
    }
}

/// Gives each step's ending. A failure stops only the steps that need that one.
pub async fn run(plan: &Verified, context: &Context<'_>, events: &UnboundedSender<Event>) -> (Vec<Ending>, StepTimes) {
    let times = RefCell::new(StepTimes::new());
    let timed = async |step: &Step| {
        let began = Instant::now();
        let ending = attempt(plan, step, context, events).await;
        times.borrow_mut().insert(step.id, began..Instant::now());
        ending
    };
    (schedule(&plan.steps, timed).await, times.take())
}

async fn schedule<'a, F: Future<Output = Ending>>(steps: &'a [Step], attempt: impl Fn(&'a Step) -> F) -> Vec<Ending> {
    let mut endings = vec![Ending::Skipped; steps.len()];
    let mut waiting_for = vec![0; steps.len()];
    let mut followers = vec![Vec::new(); steps.len()];
    for step in steps {
        for &earlier in step.needs.union(&step.after) {
            waiting_for[step.id] += 1;
            followers[earlier].push(step.id);
        }
    }
    let begin = |step: &'a Step, endings: &[Ending]| {
        let work = step.needs.iter().all(|&earlier| endings[earlier] == Ending::Done).then(|| attempt(step));
        async move {
            match work {
                Some(work) => (step.id, work.await),
                None => (step.id, Ending::Skipped),
            }
        }
    };
    let first = steps.iter().filter(|step| waiting_for[step.id] == 0);
    let mut running: FuturesUnordered<_> = first.map(|step| begin(step, &endings)).collect();
    while let Some((id, ending)) = running.next().await {
        endings[id] = ending;
        for &follower in &followers[id] {
            waiting_for[follower] -= 1;
            if waiting_for[follower] == 0 {
                running.push(begin(&steps[follower], &endings));
            }
        }
    }
    endings
}

async fn attempt(plan: &Plan, step: &Step, context: &Context<'_>, events: &UnboundedSender<Event>) -> Ending {
    // A join that has begun must get to roll itself back.
    let continues_join = matches!(&step.action, Action::Membership(change) if change.join().is_some() && !matches!(change, Change::AddLearner(_)));
    let is_refused = context.verdicts.borrow().iter().any(is_rejection) && !matches!(step.action, Action::Try(_));
    if (context.cancel.is_cancelled() || is_refused) && !continues_join {
        return Ending::Skipped;
    }
    let progress =
        Progress { events: events.clone(), step: step.id, host: step.host.clone(), kind: step.action.kind() };
    let (Context { fleet, cluster, api, .. }, host, disruption) =
        (context, step.host.as_ref(), step.disruption.as_ref());
    let task = Task { context, fleet, cluster, api, host, disruption, plan, progress };
    task.progress.report(Verb::Start, step.action.summary());
    let undoes_itself = matches!(step.action, Action::Membership(_) | Action::Drain { .. });
    let result = tokio::select! {
        result = Box::pin(perform::perform(&step.action, &task)) => result,
        () = context.cancel.cancelled(), if !undoes_itself => {
            task.progress.report(Verb::Fail, "interrupted");
            return Ending::Interrupted;
        }
    };
    match result {
        Ok(()) => {
            task.progress.report(Verb::Done, step.action.summary());
            Ending::Done
        }
        Err(error) => {
            let message = format!("{error:#}");
            task.progress.report(Verb::Fail, message.lines().next().unwrap_or_default());
            if error.is::<deadline::Stalled>() { Ending::Stalled(message) } else { Ending::Failed(message) }
        }
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub fn step(id: usize, needs: &[usize], after: &[usize]) -> Step {
        let (needs, after) = (needs.iter().copied().collect(), after.iter().copied().collect());
        let (deletes, losses) = Default::default();
        Step {
            id,
            host: None,
            action: Action::Reset,
            needs,
            after,
            quorum: None,
            disruption: None,
            deletes,
            objects: Vec::new(),
            losses,
        }
    }

    #[tokio::test]
    async fn a_failure_stops_only_the_steps_that_need_it() {
        let steps = [step(0, &[], &[]), step(1, &[0], &[]), step(2, &[1], &[]), step(3, &[], &[2]), step(4, &[], &[])];
        let order = RefCell::new(Vec::new());
        let endings = schedule(&steps, |step| {
            order.borrow_mut().push(step.id);
            std::future::ready(if step.id == 0 { Ending::Failed("no".into()) } else { Ending::Done })
        })
        .await;
        assert_eq!(
            endings,
            [Ending::Failed("no".into()), Ending::Skipped, Ending::Skipped, Ending::Done, Ending::Done]
        );
        assert_eq!(order.into_inner(), [0, 4, 3]);
    }
}
