//! `restore FILE`: verifies everything, and only then stops anything.

use std::collections::BTreeSet;
use std::time::Instant;

use futures::future::join_all;
use quorate_core::backup::Backup;
use quorate_core::check;
use quorate_core::credential::Authority;
use quorate_core::diagnosis::span;
use quorate_core::finding::Finding;
use quorate_core::layout::ETCD_KEPT_DIR;
use quorate_core::names::{NodeName, Role};
use quorate_core::plan::Plan;
use quorate_core::plan::restore::{self, Source};
use quorate_core::program::Program;
use quorate_core::rpc::host::Inspect;
use quorate_core::rpc::pki::InspectKeys;
use quorate_core::rpc::upkeep::ReadRevision;
use quorate_core::secret::Secret;
use quorate_shared::authority;
use quorate_shared::backup::file;
use tempfile::NamedTempFile;

use super::as_running::Running;
use super::carry_out::{self, Work};
use super::{Job, apply, ask};
use crate::artifacts::Store;
use crate::assess::{Assessment, Purpose, assess, assess_for_restore, fresh_id, look};
use crate::cli::{Confirm, Restore};
use crate::doctor;
use crate::outcome::{Outcome, Report, Status, Stop};

pub async fn run(job: &Job<'_>, request: &Restore, report: &mut Report) -> Outcome {
    ask::check_name(&request.confirm, &job.loaded.spec.name)?;
    let (backup, snapshot) = open(request, report).await?;
    let survey = look(&job.loaded, &job.fleet, Purpose::Change, report).await?;
    report.add(check::restore::members_answer(&job.loaded.spec, &survey));
    let revisions =
        join_all(job.fleet.live_trusted().into_iter().map(|session| async move { session.call(ReadRevision).await }));
    let revision = revisions.await.into_iter().flatten().max().unwrap_or(0);
    let source = Source { snapshot: snapshot.path().display().to_string(), token: fresh_id()?, revision };
    let restoring = Restoring { job, request, source, backup };
    if restore::is_founding(&survey) {
        restoring.on_blank_hosts(report).await
    } else {
        restoring.in_place(Running::of(job, survey, report)?, report).await
    }
}

/// The backup, unless the file is a plain snapshot, and the snapshot in a file that only the operator can read.
async fn open(
    Restore { path, identity, .. }: &Restore,
    report: &mut Report,
) -> Result<(Option<Backup>, NamedTempFile), Stop> {
    for named in [path].into_iter().chain(identity).filter(|named| !named.is_file()) {
        std::fs::read(named).map_err(|error| Stop::Input(format!("cannot read {}: {error}", named.display())))?;
    }
    // From now on Ctrl-C lets the snapshot's copy be deleted.
    carry_out::interruption();
    let mut snapshot =
        NamedTempFile::new().map_err(|error| Stop::Input(format!("cannot unpack it: {error}; set TMPDIR")))?;
    let (file, key) = (path.clone(), identity.clone());
    let opened = tokio::task::spawn_blocking(move || Ok((file::open(&file, key.as_deref(), &mut snapshot)?, snapshot)));
    opened.await.map_err(anyhow::Error::from).flatten().map_err(|error| {
        let message = format!("{} cannot be restored: {error:#}", path.display());
        report.refuse(Finding::error("backup-damaged", message, "use a whole backup, or the right --identity"))
    })
}

struct Restoring<'a> {
    job: &'a Job<'a>,
    request: &'a Restore,
    source: Source,
    backup: Option<Backup>,
}

impl Restoring<'_> {
    async fn in_place(&self, running: Running, report: &mut Report) -> Outcome {
        let (Running { cluster, survey }, fleet) = (&running, &self.job.fleet);
        let (mut lacking_tool, mut keys) = (BTreeSet::<NodeName>::new(), None);
        for session in fleet.live_trusted() {
            let look = Inspect { look_for: vec![Program::Etcdutl.host_path()], ..Inspect::default() };
            let (seen, own) =
                tokio::try_join!(session.call(look), session.call(InspectKeys { credentials: Vec::new() })).map_err(
                    |error| {
                        report.refuse(Finding::error("host-unreadable", error.to_string(), "mend that on the host"))
                    },
                )?;
            lacking_tool.extend(seen.present.is_empty().then(|| session.name().clone()));
            keys = keys.or(own.shared.contains_key("sa.key").then_some(own.shared));
        }
        if let Some(backup) = &self.backup {
            report.add(check::restore::fits_hosts(backup, &cluster.settings, &keys.unwrap_or_default()));
        }
        report.add(check::identity::unlisted(&self.job.loaded.spec, survey));
        let plan = running.propose(restore::in_place(cluster, survey, &lacking_tool, &self.source), report)?;
        let began = self
            .carry_out(&plan, &running, &Store::new(&self.job.loaded.spec.artifacts, cluster.settings.versions), report)
            .await?;
        report.say(format!("{} is restored after {:.0} s.", cluster.name, began.elapsed().as_secs_f64()));
        report.say(format!("Each member keeps the data that it had, in {ETCD_KEPT_DIR}."));
        let has_joined = |host: &quorate_core::spec::HostSpec| survey.record(&host.name).is_some();
        if !self.job.loaded.spec.hosts.iter().all(has_joined)
            || cluster.with_role(Role::Etcd).any(|host| !survey.has_etcd_data(&host.name))
        {
            report.say("`quorate apply` brings the other hosts in.");
        }
        Ok(Status::Done)
    }

    async fn on_blank_hosts(mut self, report: &mut Report) -> Outcome {
        let Some(mut backup) = self.backup.take() else {
            let message = "a plain snapshot of etcd holds no keys, and the hosts have no cluster";
            return Err(report.refuse(Finding::error(
                "backup-mismatch",
                message,
                "run `quorate apply`, then restore it",
            )));
        };
        keep_only_signers(&mut backup);
        let Job { loaded, fleet, .. } = self.job;
        let Assessment { cluster, survey, store, plan, .. } =
            assess_for_restore(loaded, fleet, &backup, report).await?;
        if survey.running().is_some_and(|claim| claim.cluster != backup.manifest.cluster) {
            let message = "the hosts belong to another cluster, whose founding was interrupted";
            return Err(report.refuse(Finding::error("backup-mismatch", message, "run `quorate reset` first")));
        }
        let running = Running { cluster, survey };
        let plan = running.propose(restore::founding(&plan, &running.cluster, &backup, &self.source), report)?;
        self.backup = Some(backup);
        let began = self.carry_out(&plan, &running, &store, report).await?;
        report.say(format!("{} is restored after {:.0} s.", running.cluster.name, began.elapsed().as_secs_f64()));
        let rest = assess(loaded, fleet, Purpose::Change, report).await.map_err(|_| {
            Stop::Failed(
                "the data is restored, but the findings above stop the rest.\n`quorate apply` finishes the job.".into(),
            )
        })?;
        if rest.plan.steps.is_empty() {
            Ok(Status::Done)
        } else {
            apply::converge(self.job, rest, true, &Confirm::default(), report).await
        }
    }

    /// Gives the time at which the operator agreed.
    async fn carry_out(
        &self,
        plan: &Plan,
        running: &Running,
        store: &Store,
        report: &mut Report,
    ) -> Result<Instant, Stop> {
        let (name, path) = (&self.job.loaded.spec.name, self.request.path.display());
        let what = match &self.backup {
            Some(Backup { manifest, .. }) => {
                format!("was taken {} ago on {}", span(doctor::now() - manifest.taken), manifest.host)
            }
            None => "is a plain snapshot, which does not say of what cluster it is".to_owned(),
        };
        ask::announce(report, &format!("{path} is whole. It {what}.\n"));
        ask::to_lose_data(&self.request.confirm, name).await?;
        let (began, programs) = (Instant::now(), apply::fetch(store, plan, report).await?);
        let again = format!("quorate restore {path} --confirm {name}");
        let work = Work { plan, cluster: &running.cluster, survey: &running.survey, programs, again: &again };
        carry_out::run(self.job, work, report).await.map(|()| began)
    }
}

/// A backup from the middle of a rotation, or of a cluster with an intermediate CA, has several certificates in a file.
fn keep_only_signers(backup: &mut Backup) {
    for stem in [Authority::Cluster, Authority::FrontProxy, Authority::Etcd].map(Authority::stem) {
        let (name, keys) = (format!("{stem}.crt"), &mut backup.keys);
        let pair = keys.get(&name).zip(keys.get(&format!("{stem}.key")));
        let signer = pair.and_then(|(certificates, key)| authority::prepare(certificates.expose(), key).ok());
        keys.extend(signer.map(|(certificate, _)| (name, Secret::new(certificate))));
    }
}
