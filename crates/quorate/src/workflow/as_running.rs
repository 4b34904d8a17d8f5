//! For commands that work on a cluster as it runs, so that nothing else that the file asks for rides along.

use quorate_model::base::{Code, NodeName};
use quorate_model::cluster::Cluster;
use quorate_model::observed::Observation;
use quorate_model::spec::{HostSpec, Spec};
use quorate_planner::check::adopted;
use quorate_planner::resolve::resolve;

use super::Job;
use super::carry_out::Work;
use crate::output::outcome::{Report, Stop};
use crate::workflow::assess::{Purpose, look};

pub struct Running {
    pub cluster: Cluster,
    pub observed: Observation,
}

impl Running {
    pub async fn find(job: &Job<'_>, purpose: Purpose, report: &mut Report) -> Result<Self, Stop> {
        let observed = look(job, purpose, report).await?;
        Self::of(job, observed, None, report)
    }

    pub fn of(
        job: &Job<'_>,
        observed: Observation,
        without: Option<&NodeName>,
        report: &mut Report,
    ) -> Result<Self, Stop> {
        report.add(adopted::blockers(&observed));
        report.gate()?;
        if observed.running().is_none() {
            let message = "no control plane or member of etcd that answers belongs to a cluster";
            return Err(report.refuse(Code::NoCluster.error(message, "check the file and the hosts")));
        }
        let cluster = resolve(&spec(&job.loaded.spec, &observed, without), &job.loaded.origins, &observed).cluster;
        Ok(Self { cluster, observed })
    }

    pub fn work<'a>(&'a self, job: &'a Job, again: &'a str) -> Work<'a> {
        Work { job, cluster: &self.cluster, observed: &self.observed, again }
    }
}

/// The file without any setting, and with only the hosts and roles that have joined.
pub fn spec(written: &Spec, observed: &Observation, without: Option<&NodeName>) -> Spec {
    let as_recorded = |host: &HostSpec| {
        let roles = match observed.record(&host.name) {
            Some(record) => record.claim.roles.clone(),
            None if observed.unreachable.contains_key(&host.name) => host.roles.clone(),
            None => return None,
        };
        Some(HostSpec { waive: host.waive.clone(), ..HostSpec::new(host.name.clone(), roles, written.ssh_for(host)) })
    };
    let hosts = written.hosts.iter().filter(|host| Some(&host.name) != without).filter_map(as_recorded).collect();
    let Spec { api_version, name, id, artifacts, .. } = written.clone();
    let mut spec = Spec { api_version, name, id, artifacts, hosts, ..Spec::default() };
    // These say how to do the work, and change nothing that runs.
    spec.upgrade.drain_timeout = written.upgrade.drain_timeout;
    spec.upgrade.max_unavailable = written.upgrade.max_unavailable;
    spec
}
