//! `certs`: lists the certificates, or renews them.

use std::collections::BTreeMap;

use futures::future::try_join_all;
use quorate_model::base::text::span;
use quorate_model::base::{Code, NodeName, names};
use quorate_model::observed::{Certificate, KeyInspection};
use quorate_model::rpc::{InspectKeys, MakeSharedKeys};
use quorate_planner::diagnose::Examination;
use quorate_planner::plan::renewal::Certified;
use quorate_planner::render;
use quorate_shared::clock;

use crate::commands::cli::Certs;
use crate::input::options::Confirm;
use crate::observe::doctor;
use crate::output::document::{self, Answer};
use crate::output::outcome::{Outcome, Report, Status, Stop};
use crate::output::text;
use crate::ssh::CallError;
use crate::workflow::Job;
use crate::workflow::as_running::Running;
use crate::workflow::assess::{Purpose, look};

pub async fn run(job: &Job<'_>, action: Option<Certs>, report: &mut Report) -> Outcome {
    match action {
        None => list(job, report).await,
        Some(Certs::Renew) => renew(job, report).await,
        Some(Certs::RotateCa { all }) => {
            super::rotate::run(job, MakeSharedKeys { authorities: true, keys: false }, all, report).await
        }
        Some(Certs::RotateKeys { with_ca, all }) => {
            super::rotate::run(job, MakeSharedKeys { authorities: with_ca, keys: true }, all, report).await
        }
    }
}

async fn list(job: &Job<'_>, report: &mut Report) -> Outcome {
    let mut examination = Examination::of(&look(job, Purpose::Plan, report).await?, clock::now());
    doctor::list_certificates(&job.fleet, &mut examination).await;
    let hosts = examination.hosts.iter();
    let all: Vec<(&NodeName, &Certificate)> =
        hosts.flat_map(|(name, host)| host.certificates.found.iter().map(move |one| (name, one))).collect();
    let row = |(host, one): &(&NodeName, &Certificate)| {
        let left = one.not_after - examination.now;
        let expiry = if left < 0 { format!("EXPIRED {} ago", span(left)) } else { format!("in {}", span(left)) };
        [host.to_string(), one.path.clone(), expiry, one.subject.clone()]
    };
    report.text += &text::table(["HOST", "FILE", "EXPIRES", "SUBJECT"], all.iter().map(row));
    let entry = |&(host, one): &(&NodeName, &Certificate)| {
        let Certificate { path, subject, issuer, names, is_authority: authority, in_kubeconfig, not_after, .. } =
            one.clone();
        document::Certificate {
            host: host.clone(),
            path,
            subject,
            issuer,
            names: names.into_iter().collect(),
            authority,
            in_kubeconfig,
            not_after,
        }
    };
    report.json.result = Answer::Certs { certificates: all.iter().map(entry).collect() };
    for (name, host) in &examination.hosts {
        let damaged = |path| {
            Code::CertificateDamaged.warning(format!("{path} on {name} cannot be read"), "run `quorate apply`").on(name)
        };
        report.add(host.certificates.damaged.iter().map(damaged));
    }
    Ok(Status::Done)
}

/// The cluster as it runs, but with the file's lifetime.
pub(super) async fn certified(
    job: &Job<'_>,
    report: &mut Report,
) -> Result<(Running, BTreeMap<NodeName, KeyInspection>), Stop> {
    let mut running = Running::find(job, Purpose::Change, report).await?;
    let lifetime = &mut running.cluster.settings.maintenance.certificate_lifetime;
    *lifetime = job.loaded.spec.certificates.lifetime.unwrap_or(*lifetime);
    let hosts = running.cluster.hosts.values().filter(|host| running.observed.facts.contains_key(&host.name));
    let looks = hosts.map(async |host| {
        let credentials = render::credentials(&running.cluster, host);
        let keys = job.fleet.call(&host.name, InspectKeys { credentials }).await?;
        Ok((host.name.clone(), render::believed(keys, &running.cluster, host)))
    });
    let keys = try_join_all(looks).await.map_err(|error: CallError| report.refuse(error.unreadable()))?;
    Ok((running, keys.into_iter().collect()))
}

async fn renew(job: &Job<'_>, report: &mut Report) -> Outcome {
    let (running, keys) = certified(job, report).await?;
    let plan = Certified { cluster: &running.cluster, observed: &running.observed, keys: &keys }.renew();
    running.work(job, "quorate certs renew").carry_out(plan, &Confirm::default(), report).await?;
    let (hosts, lifetime) =
        (names::counted(keys.len(), "host"), running.cluster.settings.maintenance.certificate_lifetime);
    report.say(format!("The certificates of {hosts} are renewed for {lifetime}."));
    report.say("Kubeconfigs that you have handed out are not: `quorate kubeconfig --out FILE` gives a new one.");
    Ok(Status::Done)
}
