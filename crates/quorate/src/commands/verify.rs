//! `backup verify FILE`: restores a backup into a throwaway etcd on one of the file's hosts, which may be blank.

use crate::output::outcome::Outcome;
use crate::output::outcome::Report;
use crate::output::outcome::Status;
use crate::output::outcome::Stop;
use crate::workflow::Job;
use std::path::Path;

use quorate_model::base::layout::STATE_DIR;
use quorate_model::base::{Code, Program};
use quorate_model::rpc::{Destination, GatherFacts, MeasureRoom, ReadThrowaway, Write};
use quorate_shared::backup::secrets;

use crate::artifacts::Store;
use crate::output::document::Answer;
use crate::workflow::carry_out::downloading;

/// For the two programs and etcd's log.
const SPARE_BYTES: u64 = 512 << 20;

pub async fn run(job: &Job<'_>, path: &Path, identity: Option<&Path>, report: &mut Report) -> Outcome {
    let (backup, snapshot) = super::restore::open(path, identity, report).await?;
    let backup =
        backup.ok_or_else(|| Stop::Input(format!("{} is a plain snapshot of etcd, and no backup", path.display())))?;
    let unreachable = job.fleet.connect_all().await;
    let needed = || {
        MeasureRoom(vec![Write::At(
            STATE_DIR.to_owned(),
            2 * snapshot.path().metadata().map_or(0, |file| file.len()) + SPARE_BYTES,
        )])
    };
    let mut chosen = None;
    // A worker is not to see the data.
    for session in job.fleet.live_trusted() {
        if chosen.is_none() && session.call(needed()).await.is_ok_and(|short| short.is_empty()) {
            chosen = Some(session);
        }
    }
    let Some(session) = chosen else {
        report.add(unreachable.into_values());
        return Err(report.refuse(Code::HostUnreachable.error(
            "no control plane or etcd host answers and has room",
            format!("free space in {STATE_DIR} on one"),
        )));
    };
    job.fleet.lock([session.name().clone()]).await.map_err(|busy| report.refuse(busy))?;
    let arch = session.call(GatherFacts).await.map_err(|error| report.refuse(error.unreadable()))?.platform.arch;
    let (store, needs) = (
        Store::new(&job.loaded.spec.artifacts, backup.manifest.settings.versions),
        [(arch, Program::Etcd), (arch, Program::Etcdutl)].into(),
    );
    let programs = downloading(async |progress| store.fetch(&needs, progress).await).await;
    let programs = programs.ok_or_else(|| Stop::failed("interrupted"))?.map_err(|finding| report.refuse(finding))?;
    let parts = programs.iter().map(|((_, program), path)| (Some(*program), path.as_path()));
    for (part, local) in [(None, snapshot.path())].into_iter().chain(parts) {
        session.upload(local, Destination::Throwaway(part), |_, _| {}).await.map_err(Stop::failed)?;
    }
    let census = session.call(ReadThrowaway).await;
    session.check().map_err(Stop::failed)?;
    let proof =
        census.map_err(anyhow::Error::from).and_then(|census| secrets::judge(census, &backup)).map_err(|error| {
            report.refuse(
                Code::BackupDamaged
                    .error(format!("{} cannot be restored: {error:#}", path.display()), "take another backup"),
            )
        })?;
    report.say(format!("{} was restored into a throwaway etcd on {}. {proof}", path.display(), session.name()));
    report.json.result = Answer::Verified { proof };
    Ok(Status::Done)
}
