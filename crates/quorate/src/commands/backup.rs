//! `backup FILE`: etcd's snapshot, the keys and the settings, in one verified file on this machine.

use std::io::Write;
use std::path::Path;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use quorate_model::base::{Code, Role, StaticPod, megabytes};
use quorate_model::rpc::{NoteBackup, OpenBackup, ReadBackup};
use quorate_model::stored::Subject;
use quorate_model::stored::backup::is_recipient;
use quorate_shared::backup::file;
use tokio::runtime::Handle;

use crate::input::spec_file;
use crate::output::document::{self, Answer};
use crate::output::outcome::{Outcome, Report, Status, Stop};
use crate::ssh::Session;
use crate::workflow::Job;
use crate::workflow::as_running::Running;
use crate::workflow::assess::Purpose;

pub async fn run(job: &Job<'_>, path: &Path, recipient: &[String], report: &mut Report) -> Outcome {
    if !recipient.iter().all(|key| is_recipient(key)) {
        return Err(Stop::input("--recipient takes a public key, which starts with age1 or ssh-"));
    }
    match path.symlink_metadata() {
        Ok(there) if !there.is_file() => return Err(Stop::Input(format!("{} is not a plain file", path.display()))),
        Ok(_) if !job.options.yes => {
            return Err(Stop::Input(format!(
                "{} exists; name another file, or pass --yes to replace it",
                path.display()
            )));
        }
        _ => {}
    }
    let Running { cluster, observed } = Running::find(job, Purpose::Plan, report).await?;
    let mut servers: Vec<_> =
        cluster.with_role(Role::ControlPlane).filter_map(|host| observed.record(&host.name)).collect();
    servers.sort_by_key(|record| !observed.is_ready(&record.claim.name, StaticPod::ApiServer));
    let (mut causes, spec) = (Vec::new(), spec_file::as_written(&job.loaded));
    for claim in servers.into_iter().map(|record| &record.claim) {
        let (host, settings) = (claim.name.clone(), cluster.settings.clone());
        let subject = Subject { host, cluster: claim.cluster.clone(), settings, spec: spec.clone() };
        let opened = job.fleet.call(&claim.name, OpenBackup(subject)).await;
        let session = match opened.and_then(|()| job.fleet.get(&claim.name)) {
            Ok(session) => session,
            Err(error) => {
                causes.push(error.to_string());
                continue;
            }
        };
        let (source, target, recipients) = (session.clone(), path.to_owned(), recipient.to_vec());
        let stored = tokio::task::spawn_blocking(move || {
            file::store(&target, &recipients, &mut std::io::sink(), |out| receive(&source, out))
        });
        let stored = stored.await.map_err(anyhow::Error::from).flatten();
        let taken = stored.map_err(Stop::failed)?.manifest.taken;
        // The backup is good, whether or not the host can note it.
        session.call(NoteBackup { place: "the operator's machine".to_owned() }).await.ok();
        let bytes = path.metadata().map_or(0, |file| file.len());
        let encrypted = !recipient.is_empty();
        let (path, host) = (path.display().to_string(), claim.name.clone());
        report.say(format!("Wrote and verified {path} ({}), from {host}.", megabytes(bytes)));
        report.json.result = Answer::Backup { backup: document::Backup { path, bytes, taken, host, encrypted } };
        if !encrypted {
            report.say("It holds the cluster's keys and Secrets, and is not encrypted. --recipient would encrypt it.");
        }
        return Ok(Status::Done);
    }
    let fix = "see `quorate doctor`; `quorate recover` regains a lost quorum";
    Err(report.refuse(Code::NoQuorum.error("no control plane can take a snapshot of etcd", fix).details(causes)))
}

/// Blocks.
fn receive(session: &Session, out: &mut dyn Write) -> Result<()> {
    while let Some(part) = Handle::current().block_on(session.call(ReadBackup))? {
        out.write_all(&BASE64_STANDARD.decode(part.expose())?)?;
    }
    Ok(())
}
