//! For commands that work on a cluster as it runs, so that nothing else that the file asks for rides along.

use quorate_model::base::{Finding, NodeName};
use quorate_model::cluster::Cluster;
use quorate_model::observed::Survey;
use quorate_model::spec::{HostSpec, Loaded, Spec};
use quorate_planner::check::adopted;
use quorate_planner::plan::Plan;
use quorate_planner::resolve::resolve;

use super::carry_out::{self, Work};
use super::{Job, ask};
use crate::input::options::Confirm;
use crate::observe::losses;
use crate::output::outcome::{Report, Stop};
use crate::output::text;
use crate::workflow::assess::{Purpose, look};

pub struct Running {
    pub cluster: Cluster,
    pub survey: Survey,
}

impl Running {
    pub async fn find(job: &Job<'_>, purpose: Purpose, report: &mut Report) -> Result<Self, Stop> {
        let survey = look(&job.loaded, &job.fleet, purpose, report).await?;
        Self::of(job, survey, report)
    }

    pub fn of(job: &Job<'_>, survey: Survey, report: &mut Report) -> Result<Self, Stop> {
        report.add(adopted::blockers(&survey));
        report.gate()?;
        Ok(Self { cluster: cluster(&job.loaded, &survey, None, report)?, survey })
    }

    /// Shows the plan, asks, and runs it.
    pub async fn carry_out(
        &self,
        job: &Job<'_>,
        mut plan: Plan,
        confirm: &Confirm,
        again: &str,
        report: &mut Report,
    ) -> Result<(), Stop> {
        report.add(losses::weigh(&job.fleet, &self.cluster, &self.survey, None, &mut plan).await);
        let plan = self.propose(plan, report)?;
        ask::to_run(&plan, confirm, job.options.yes, &job.loaded.spec.name, report).await?;
        let work = Work { plan: &plan, cluster: &self.cluster, survey: &self.survey, programs: [].into(), again };
        carry_out::run(job, work, report).await
    }

    /// Shows the plan, unless a finding stops it.
    pub fn propose(&self, mut plan: Plan, report: &mut Report) -> Result<Plan, Stop> {
        for finding in std::mem::take(&mut plan.findings) {
            // A plan with an error has no steps, so no waiver can apply.
            if finding.is_error() { drop(report.refuse(finding)) } else { report.add([finding]) }
        }
        report.gate()?;
        plan.claim_first(&self.cluster, &self.survey);
        ask::announce(report, &format!("{}\n{}", text::steps(&plan), text::summary(&plan)));
        Ok(plan)
    }
}

pub fn cluster(
    loaded: &Loaded,
    survey: &Survey,
    without: Option<&NodeName>,
    report: &mut Report,
) -> Result<Cluster, Stop> {
    if survey.running().is_none() {
        let message = "no control plane or member of etcd that answers belongs to a cluster";
        return Err(report.refuse(Finding::error("no-cluster", message, "check the file and the hosts")));
    }
    Ok(resolve(&spec(&loaded.spec, survey, without), &loaded.origins, survey).cluster)
}

/// The file without any setting, and with only the hosts and roles that have joined.
pub fn spec(written: &Spec, survey: &Survey, without: Option<&NodeName>) -> Spec {
    let as_recorded = |host: &HostSpec| {
        let roles = match survey.record(&host.name) {
            Some(record) => record.claim.roles.clone(),
            None if survey.unreachable.contains_key(&host.name) => host.roles.clone(),
            None => return None,
        };
        Some(HostSpec { waive: host.waive.clone(), ..HostSpec::new(host.name.clone(), roles, written.ssh_for(host)) })
    };
    let hosts = written.hosts.iter().filter(|host| Some(&host.name) != without).filter_map(as_recorded).collect();
    let Spec { api_version, name, id, artifacts, .. } = written.clone();
    let mut spec = Spec { api_version, name, id, artifacts, hosts, ..Spec::default() };
    // It says how to do the work, and changes nothing that runs.
    spec.upgrade.drain_timeout = written.upgrade.drain_timeout;
    spec
}
