//! `certs`: lists the certificates, renews them, or replaces their CAs.

use std::collections::BTreeMap;

use futures::future::try_join_all;
use quorate_model::base::text::span;
use quorate_model::base::{Code, NodeName, Role, Severity, names};
use quorate_model::observed::{Certificate, KeyInspection};
use quorate_model::rpc::{InspectKeys, MakeAuthorities, ReadRotation, ReadSharedKeys};
use quorate_model::stored::rotation::FORMAT;
use quorate_model::stored::{Phase, Rotation};
use quorate_planner::diagnose::Examination;
use quorate_planner::plan::renewal::Certified;
use quorate_planner::{check, render};
use quorate_shared::clock;
use quorate_shared::x509::authority;

use crate::commands::cli::Certs;
use crate::input::options::Confirm;
use crate::input::supplied;
use crate::observe::doctor;
use crate::output;
use crate::output::document::{self, Answer};
use crate::output::outcome::{Outcome, Report, Status, Stop};
use crate::output::text;
use crate::ssh::{CallError, Session};
use crate::workflow::Job;
use crate::workflow::as_running::Running;
use crate::workflow::assess::{Purpose, look};

pub async fn run(job: &Job<'_>, action: Option<Certs>, report: &mut Report) -> Outcome {
    match action {
        None => list(job, report).await,
        Some(Certs::Renew) => renew(job, report).await,
        Some(Certs::RotateCa { all }) => {
            while rotate(job, report).await? != Phase::Retire && all {}
            Ok(Status::Done)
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
async fn certified(job: &Job<'_>, report: &mut Report) -> Result<(Running, BTreeMap<NodeName, KeyInspection>), Stop> {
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

/// Runs the next phase, and says which that was.
async fn rotate(job: &Job<'_>, report: &mut Report) -> Result<Phase, Stop> {
    let (running, keys) = certified(job, report).await?;
    let Running { cluster, observed } = &running;
    report.add(check::rotation::obstacles(observed));
    report.gate()?;
    let servers: Vec<Session> =
        cluster.with_role(Role::ControlPlane).filter_map(|host| job.fleet.get(&host.name).ok()).collect();
    let journals = try_join_all(servers.iter().map(|server| server.call(ReadRotation))).await;
    let journals = journals.map_err(|error| report.refuse(error.unreadable()))?;
    let rotation = match (Rotation::next(journals.into_iter().flatten()), &servers[..]) {
        (Some(rotation), _) => rotation,
        (None, [first, ..]) => begin(job, first, report).await?,
        (None, []) => {
            return Err(report.refuse(Code::KeysMissing.error("no control plane answers", "bring one back")));
        }
    };
    output::note(&format!("Phase {}.\n", rotation.phase));
    let plan = Certified { cluster, observed, keys: &keys }.rotate(&rotation);
    running.work(job, "quorate certs rotate-ca").carry_out(plan, &Confirm::default(), report).await?;
    report.json.result = Answer::RotateCa { phase: rotation.phase };
    report.text = match rotation.phase {
        Phase::Trust => {
            "The new CAs are trusted beside the old. Restart your pods that call the API, and hand out new kubeconfigs.\n\
             Then run `quorate certs rotate-ca` again.\n"
        }
        Phase::Sign => {
            "The new CAs sign everything. Hand out new kubeconfigs once more, since the old client certificates end next.\n\
             Then run `quorate certs rotate-ca` again.\n"
        }
        Phase::Retire => "The old CAs are gone. `quorate kubeconfig --out FILE` gives a kubeconfig for the new ones. Take a new backup.\n",
    }
    .to_owned();
    Ok(rotation.phase)
}

/// The new CAs are those that the file names, and fresh ones for the rest.
async fn begin(job: &Job<'_>, server: &Session, report: &mut Report) -> Result<Rotation, Stop> {
    let (named, findings) = supplied::authorities(&job.loaded.spec, &job.loaded.origins, Severity::Error);
    report.add(findings);
    report.gate()?;
    let mut new = server.call(MakeAuthorities).await.map_err(|error| report.refuse(error.unreadable()))?;
    let old = server.call(ReadSharedKeys { names: new.keys().cloned().collect() }).await;
    let old = old.map_err(|error| report.refuse(error.unreadable()))?;
    let is_in_use =
        |name: &&String| old.get(*name).is_some_and(|old| authority::overlap(old.expose(), named[*name].expose()));
    if let Some(name) = named.keys().find(is_in_use) {
        let message = format!("`security.authorities` names the {name} that is in use");
        let fix = "name the CA that is to replace it, or leave the field out to have one made";
        return Err(report.refuse(Code::RotationNotPossible.error(message, fix)));
    }
    new.extend(named);
    Ok(Rotation { version: FORMAT, phase: Phase::Trust, finished: false, old, new })
}
