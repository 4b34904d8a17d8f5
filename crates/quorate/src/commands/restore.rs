//! `restore FILE`: verifies everything, and only then stops anything.

use super::apply::Answers;
use quorate_shared::backup::secrets::Ciphertexts;
use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::Path;
use std::time::Instant;

use futures::future::join_all;
use quorate_model::base::text::span;
use quorate_model::base::{
    Authority, Code, ENCRYPTION_KEY, ETCD_KEPT_DIR, Finding, NodeName, PKI_DIR, Program, Role, Secret, list,
};
use quorate_model::cluster::{Endpoint, Member, security};
use quorate_model::observed::Observation;
use quorate_model::rpc::endpoint::Answer;
use quorate_model::rpc::{Inspect, InspectKeys, ProbeEndpoint, ReadRevision};
use quorate_model::spec::HostSpec;
use quorate_model::stored::{Backup, Identity, Manifest, Restoring, Stage};
use quorate_planner::check;
use quorate_planner::plan::membership::roster;
use quorate_planner::plan::restore::Source;
use quorate_planner::plan::{Plan, restore};
use quorate_shared::backup::file;
use quorate_shared::x509::authority;
use quorate_shared::{clock, digest};
use tempfile::NamedTempFile;

use super::apply;
use crate::commands::cli::Restore;
use crate::input::options::Confirm;
use crate::input::supplied;
use crate::output::outcome::{Outcome, Report, Status, Stop};
use crate::remote::etcd;
use crate::workflow::as_running::Running;
use crate::workflow::assess::{Assessment, Purpose, assess, fresh_id, look};
use crate::workflow::carry_out::Work;
use crate::workflow::{Job, ask, carry_out};

pub async fn run(job: &Job<'_>, mut request: Restore, report: &mut Report) -> Outcome {
    ask::check_name(&request.confirm, &job.loaded.spec.name)?;
    if request.path == Path::new(super::stored::LATEST) && !request.path.exists() {
        request.path = super::stored::fetch(job, super::stored::LATEST, None, report).await?;
    }
    let request = &request;
    let (backup, snapshot) = open(&request.path, request.identity.as_deref(), report).await?;
    let (spec, fleet) = (&job.loaded.spec, &job.fleet);
    let observed = look(job, Purpose::Rescue, report).await?;
    report.add(check::restore::members_answer(spec, &observed));
    let digest = digest::sha256_of(snapshot.path())
        .map_err(|error| Stop::Failed(format!("cannot read the snapshot: {error}")))?;
    let identity = request.identity.as_ref().map(|path| format!(" --identity {}", path.display())).unwrap_or_default();
    let command = format!("quorate restore {}{identity} --confirm {}", request.path.display(), spec.name);
    let (is_founding, stage) = match observed.restoring() {
        Some(begun) if begun.snapshot == digest => (begun.is_founding, begun.stage),
        Some(begun) if begun.is_founding && begun.stage < Stage::Serving => return Err(report.refuse(begun.finding())),
        _ => (restore::is_founding(&observed), Stage::Begun),
    };
    let revisions =
        join_all(fleet.live_trusted().into_iter().map(|session| async move { session.call(ReadRevision).await }));
    let revision = revisions.await.into_iter().flatten().max().unwrap_or(0);
    let since = clock::now().max(observed.epochs.epoch().map_or(0, |epoch| epoch.number + 1));
    let restoring = Restoring { command, snapshot: digest, is_founding, stage, since };
    let source = Source {
        snapshot: snapshot.path().display().to_string(),
        token: fresh_id()?,
        revision,
        restoring,
        fenced: [].into(),
    };
    let run = Run { job, request, source, backup };
    if is_founding {
        run.on_blank_hosts(observed, report).await
    } else {
        run.in_place(Running::of(job, observed, None, report)?, report).await
    }
}

/// The backup, unless the file is a plain snapshot, and the snapshot in a file that only the operator can read.
pub(super) async fn open(
    path: &Path,
    identity: Option<&Path>,
    report: &mut Report,
) -> Result<(Option<Backup>, NamedTempFile), Stop> {
    for named in [path].into_iter().chain(identity).filter(|named| !named.is_file()) {
        std::fs::read(named).map_err(|error| Stop::Input(format!("cannot read {}: {error}", named.display())))?;
    }
    // From now on Ctrl-C lets the snapshot's copy be deleted.
    carry_out::interruption();
    let mut snapshot =
        NamedTempFile::new().map_err(|error| Stop::Input(format!("cannot unpack it: {error}; set TMPDIR")))?;
    let (file, key) = (path.to_owned(), identity.map(Path::to_owned));
    let opened = tokio::task::spawn_blocking(move || Ok((file::open(&file, key.as_deref(), &mut snapshot)?, snapshot)));
    opened.await.map_err(anyhow::Error::from).flatten().map_err(|error| {
        let message = format!("{} cannot be restored: {error:#}", path.display());
        report.refuse(Code::BackupDamaged.error(message, "use a whole backup, or the right --identity"))
    })
}

struct Run<'a> {
    job: &'a Job<'a>,
    request: &'a Restore,
    source: Source,
    backup: Option<Backup>,
}

impl Run<'_> {
    async fn in_place(mut self, running: Running, report: &mut Report) -> Outcome {
        let (Running { cluster, observed }, fleet) = (&running, &self.job.fleet);
        let (mut programs, mut keys) = (restore::Programs::default(), None);
        for session in fleet.live_trusted() {
            let look = Inspect { look_for: vec![Program::Etcdutl.host_path()], daemon: true, ..Inspect::default() };
            let answers = tokio::try_join!(session.call(look), session.call(InspectKeys { credentials: Vec::new() }));
            let (seen, own) = answers.map_err(|error| {
                report.refuse(Code::HostUnreadable.error(error.to_string(), "mend that on the host"))
            })?;
            programs.lacking_etcdutl.extend(seen.present.is_empty().then(|| session.name().clone()));
            programs.has_current_daemon |= seen.daemon_current;
            keys = keys.or(own.shared.contains_key("sa.key").then_some(own.shared));
        }
        match &self.backup {
            Some(backup) => {
                report.add(check::restore::fits_hosts(backup, &cluster.settings, &keys.unwrap_or_default()))
            }
            None => report.add(self.unreadable_secrets(&running).await?),
        }
        let (spec, members) = (&self.job.loaded.spec, etcd::members(fleet, observed).await);
        report.add(check::identity::members_left_out(spec, observed, &members));
        report.add(check::identity::unlisted(spec, observed));
        let is_silent = |member: &&Member| {
            !observed
                .facts
                .keys()
                .any(|name| name.as_str() == member.name || roster::holds(&observed.etcd, name, member.id))
        };
        let urls = members.iter().filter(is_silent).flat_map(|member| &member.peer_urls);
        self.source.fenced = urls.filter_map(|url| Some(url.socket()?.ip())).collect();
        let plan = restore::in_place(cluster, observed, &programs, &self.source);
        let began = self.agree_and_run(&running, plan, report).await?;
        report.say(format!("{} is restored after {:.0} s.", cluster.name, began.elapsed().as_secs_f64()));
        report.say(format!("Each member keeps the data that it had, in {ETCD_KEPT_DIR}."));
        let has_joined = |host: &HostSpec| observed.record(&host.name).is_some();
        if !self.job.loaded.spec.hosts.iter().all(has_joined)
            || cluster.with_role(Role::Etcd).any(|host| !observed.has_etcd_data(&host.name))
        {
            report.say("`quorate apply` brings the other hosts in.");
        }
        Ok(Status::Done)
    }

    /// Compaction leaves old values in the file, so one that opens is enough.
    async fn unreadable_secrets(&self, Running { cluster, observed }: &Running) -> Result<Option<Finding>, Stop> {
        let (holders, path) = (observed.records().map(|(name, _)| name), format!("{PKI_DIR}/{ENCRYPTION_KEY}"));
        let config = supplied::first_copy(&self.job.fleet, holders, &path)
            .await
            .filter(|_| cluster.settings.security.encrypt_secrets);
        let keys = config.map(|text| security::encryption_keys(&Secret::new(text))).unwrap_or_default();
        let found = Ciphertexts::in_snapshot(self.source.snapshot.as_ref(), &keys).map_err(Stop::failed)?;
        let is_locked = found.opened == 0 && found.locked + found.others > 0 && !cluster.settings.has_other_key();
        let message = format!(
            "{} holds Secrets that are encrypted with a key which these API servers lack",
            self.request.path.display()
        );
        let fix = "restore a backup, which has its key, or a snapshot of this cluster";
        Ok(is_locked.then(|| Code::SecretsUnreadable.error(message, fix)))
    }

    /// In three plans: up to etcd's quorum, up to Ready nodes, and the rest of what `apply` would do.
    async fn on_blank_hosts(mut self, observed: Observation, report: &mut Report) -> Outcome {
        let Some(mut backup) = self.backup.clone() else {
            let message = "a plain snapshot of etcd holds no keys, and the hosts have no cluster";
            return Err(report.refuse(Code::BackupMismatch.error(message, "run `quorate apply`, then restore it")));
        };
        keep_only_signers(&mut backup);
        let identity = self.identity(&backup, &observed, report).await?;
        let is_copy = identity != backup.manifest.cluster;
        let job = self.job.with(check::restore::where_it_goes(&self.job.loaded.spec, &backup, is_copy));
        let assess_next = async |report: &mut Report| {
            let assessed = assess(&job, Purpose::Rescue, None, Some(&backup), report).await;
            report.forget(&[Code::SettingKept, Code::HostUnlisted]);
            assessed
        };
        let (stage, again) = (self.source.restoring.stage, self.source.restoring.command.clone());
        let halfway = |_| {
            Stop::Failed(format!(
                "the data is restored, but the findings above stop the rest.\n`{again}` finishes the job."
            ))
        };
        let own: BTreeSet<IpAddr> = (self.job.fleet.trusted().iter().filter_map(|name| observed.facts.get(name)))
            .flat_map(|facts| &facts.addresses)
            .map(|own| own.network.addr())
            .collect();
        self.source.fenced = &backup.manifest.servers - &own;
        let (plan, running) = if stage == Stage::Begun {
            let Assessment { cluster, observed, plan, .. } = assess_next(report).await?;
            (restore::found_etcd(&plan, &cluster, &identity, &backup, &self.source), Running { cluster, observed })
        } else {
            (restore::resume_etcd(&observed, &self.source), Running::of(&job, observed, None, report)?)
        };
        let began = self.agree_and_run(&running, plan, report).await?;
        if stage < Stage::Serving {
            let Assessment { cluster, observed, plan, .. } = &assess_next(report).await.map_err(halfway)?;
            let work = Work { job: &job, cluster, observed, again: &again };
            let plan = restore::start_nodes(plan, cluster, observed, is_copy, &self.source);
            work.run(&work.review(plan, report).await.map_err(halfway)?, report).await?;
        }
        report.say(format!("{} is restored after {:.0} s.", identity.name, began.elapsed().as_secs_f64()));
        if is_copy {
            report.say(format!("Its original still runs, so it has an ID of its own: {}.", identity.id));
        }
        report.say("Settings and add-ons are the backup's. `quorate plan` shows where the file differs.");
        let rest = assess_next(report).await.map_err(halfway)?;
        apply::converge(&job, rest, Answers { yes: true, pauses: false }, &Confirm::default(), report).await
    }

    /// The backup's, unless its cluster still runs: then the hosts become a copy, if the file lets them.
    async fn identity(&self, backup: &Backup, observed: &Observation, report: &mut Report) -> Result<Identity, Stop> {
        let (original, spec) = (&backup.manifest.cluster, &self.job.loaded.spec);
        if let Some(begun) = observed.running().filter(|_| observed.restoring().is_some()) {
            return Ok(begun.cluster.clone());
        }
        let others = observed
            .joined()
            .filter(|name| observed.record(name).is_some_and(|record| record.claim.cluster != *original));
        let others: Vec<&NodeName> = others.collect();
        if !others.is_empty() {
            let message = format!(
                "{} belong to another cluster than the backup, which is of {} ({})",
                list(&others),
                original.name,
                original.id
            );
            let fix = "check the backup, or take those hosts out of the file";
            return Err(report.refuse(Code::BackupMismatch.error(message, fix).on_all(others)));
        } else if spec.id.as_ref().is_some_and(|id| *id != original.id) {
            let message = format!(
                "the backup is of the cluster {}, and {} gives another",
                original.id,
                self.job.loaded.origins.describe("id")
            );
            return Err(report.refuse(Code::BackupMismatch.error(message, "check the backup and the file")));
        }
        let Some((is_proven, at)) = self.original_at(backup).await else { return Ok(original.clone()) };
        let taken = check::restore::beside_original(backup, spec, observed, &at, is_proven);
        // If that is waived, the server is another cluster's, and the original is gone.
        let is_copy = taken.is_none();
        report.add(taken);
        report.gate()?;
        Ok(if is_copy { Identity { id: fresh_id()?, ..original.clone() } } else { original.clone() })
    }

    /// Where a server answers at an old address, to this machine or to a host that is to be trusted, and whether it has the
    /// backup's CA. With another, it may be the original after a rotation.
    async fn original_at(&self, backup: &Backup) -> Option<(bool, String)> {
        let (ca_pem, sessions) = (backup.keys.get("ca.crt")?.expose(), self.job.fleet.live_trusted());
        let probes = check::restore::old_endpoints(backup).into_iter().map(async |(host, port)| {
            let request = ProbeEndpoint { endpoint: Endpoint { host, port }, ca_pem: ca_pem.to_owned() };
            let from_hosts = join_all(sessions.iter().map(|session| session.call(request.clone())));
            let (from_hosts, from_here) = tokio::join!(from_hosts, quorate_shared::endpoint::probe(&request));
            let answers = from_hosts.into_iter().flatten().chain([from_here]);
            let of_servers = answers.filter(|answer| answer.is_ours() || *answer == Answer::Stranger);
            of_servers.map(|answer| (answer.is_ours(), request.endpoint.authority())).max()
        });
        join_all(probes).await.into_iter().flatten().max()
    }

    /// Gives the time at which the operator agreed.
    async fn agree_and_run(&self, running: &Running, plan: Plan, report: &mut Report) -> Result<Instant, Stop> {
        let work = running.work(self.job, &self.source.restoring.command);
        let plan = work.review(plan, report).await?;
        let what = match &self.backup {
            Some(Backup { manifest: Manifest { cluster, taken, host, .. }, .. }) => {
                format!(
                    "is of {} ({}), and was taken {} ago on {host}",
                    cluster.name,
                    cluster.id,
                    span(clock::now() - taken)
                )
            }
            None => "is a plain snapshot, which does not say of what cluster it is".to_owned(),
        };
        let resumed = if self.source.restoring.stage > Stage::Begun {
            " An earlier run has put it in place, and this one finishes that."
        } else {
            ""
        };
        ask::show(&plan, &format!("{} is whole. It {what}.{resumed}\n", self.request.path.display()), report);
        ask::to_lose_data(&self.request.confirm, &self.job.loaded.spec.name, report).await?;
        let began = Instant::now();
        work.run(&plan, report).await.map(|()| began)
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
