//! `backup list` and `backup fetch`: the backups that the control planes keep, on their disks or in a bucket.

use crate::output::outcome::Outcome;
use crate::output::outcome::Report;
use crate::output::outcome::Status;
use crate::output::outcome::Stop;
use crate::workflow::Job;
use quorate_model::base::megabytes;
use quorate_model::spec::Loaded;
use quorate_planner::resolve::resolve;
use std::collections::BTreeSet;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use quorate_model::base::{Code, NodeName};
use quorate_model::rpc::{ListBucket, ReadFromBucket, ReadStoredBackup};
use quorate_model::stored::backup::{Bucket, taken_and_id};
use tempfile::NamedTempFile;

use crate::observe::backups;
use crate::output::document::{Answer, StoredBackup};
use crate::output::{note, text};
use crate::workflow::assess::{Purpose, look};

pub const LATEST: &str = "latest";
const PART_BYTES: u64 = 4 << 20;

struct Found {
    backup: StoredBackup,
    cluster_id: String,
    /// The host that reads it, from this bucket or else from its disk.
    via: NodeName,
    bucket: Option<Bucket>,
}

/// The oldest first. Blank hosts can read a bucket too.
async fn find(job: &Job<'_>, report: &mut Report) -> Result<Vec<Found>, Stop> {
    let (Loaded { spec, origins }, fleet) = (&job.loaded, &job.fleet);
    let observed = look(job, Purpose::Plan, report).await?;
    let mut cluster = resolve(spec, origins, &observed).cluster;
    report.add(backups::complete(&mut cluster, &job.loaded, fleet, &observed, None).await);
    report.gate()?;
    let mut found = Vec::new();
    let mut add = |place: String, name: &str, bytes, via: &NodeName, bucket: Option<&Bucket>| {
        let Some((taken, id)) =
            taken_and_id(name).filter(|_| name.starts_with(&format!("{}-", spec.name)) && !name.contains('/'))
        else {
            return;
        };
        let backup = StoredBackup { name: name.to_owned(), taken: taken.to_owned(), bytes, place };
        found.push(Found { backup, cluster_id: id.to_owned(), via: via.clone(), bucket: bucket.cloned() });
    };
    for (host, shelf) in backups::shelves(fleet, fleet.trusted().iter()).await {
        for (path, bytes) in &shelf.backups {
            path.rsplit_once('/')
                .into_iter()
                .for_each(|(folder, name)| add(format!("{host}:{folder}"), name, *bytes, &host, None));
        }
    }
    if let Some((bucket, session)) =
        cluster.secrets.schedule().and_then(|own| own.bucket).zip(fleet.live_trusted().first())
    {
        let listed = session.call(ListBucket(bucket.clone())).await;
        let listed = listed
            .map_err(|error| report.refuse(Code::BackupFailing.error(error.to_string(), "check `backups.s3`")))?;
        listed.iter().for_each(|(name, bytes)| {
            add(format!("s3://{}/{}", bucket.name, bucket.prefix), name, *bytes, session.name(), Some(&bucket))
        });
    }
    let id = observed.running().map(|claim| &claim.cluster.id).or(spec.id.as_ref());
    found.retain(|own| id.is_none_or(|id| id.starts_with(&own.cluster_id)));
    found.sort_by(|one, other| one.backup.taken.cmp(&other.backup.taken));
    Ok(found)
}

pub async fn list(job: &Job<'_>, report: &mut Report) -> Outcome {
    let backups = Vec::from_iter(find(job, report).await?.into_iter().map(|own| own.backup));
    let rows = backups.iter().map(|own| [own.name.clone(), megabytes(own.bytes), own.place.clone()]);
    report.text = if backups.is_empty() {
        "There are no backups.\n".to_owned()
    } else {
        text::table(["NAME", "SIZE", "PLACE"], rows)
    };
    report.json.result = Answer::Backups { backups };
    Ok(Status::Done)
}

/// Gives the path of the copy.
pub async fn fetch(job: &Job<'_>, name: &str, out: Option<PathBuf>, report: &mut Report) -> Result<PathBuf, Stop> {
    let mut found = find(job, report).await?;
    found.retain(|own| name == LATEST || own.backup.name == name);
    let ids = BTreeSet::from_iter(found.iter().map(|own| &own.cluster_id).filter(|id| !id.is_empty()));
    if ids.len() > 1 {
        let message = format!("there are backups of several clusters of this name: {}", quorate_model::base::list(ids));
        return Err(report.refuse(
            Code::BackupMismatch
                .error(message, "write the right one's `id` in the file, or fetch a backup by its name"),
        ));
    }
    let found = found.pop().ok_or_else(|| Stop::input("there is no such backup; see `quorate backup list`"))?;
    let path = out.clone().unwrap_or_else(|| found.backup.name.clone().into());
    if out.is_some() && path.exists() && !job.options.yes {
        return Err(Stop::Input(format!("{} exists; name another file, or pass --yes to replace it", path.display())));
    }
    copy(job, &found, &path)
        .await
        .with_context(|| format!("cannot fetch {}", found.backup.name))
        .map_err(Stop::failed)?;
    note(&format!("Fetched {} from {}.\n", path.display(), found.backup.place));
    report.json.result = Answer::Backups { backups: vec![found.backup] };
    Ok(path)
}

async fn copy(job: &Job<'_>, Found { backup, via, bucket, .. }: &Found, path: &Path) -> anyhow::Result<()> {
    let (mut file, mut offset) =
        (NamedTempFile::new_in(std::path::absolute(path)?.parent().context("it is no file")?)?, 0);
    while offset < backup.bytes {
        let part = match bucket.clone() {
            Some(bucket) => {
                job.fleet
                    .call(
                        via,
                        ReadFromBucket {
                            bucket,
                            name: backup.name.clone(),
                            range: offset..backup.bytes.min(offset + PART_BYTES),
                        },
                    )
                    .await?
            }
            None => {
                job.fleet
                    .call(
                        via,
                        ReadStoredBackup {
                            path: format!("{}/{}", &backup.place[via.as_str().len() + 1..], backup.name),
                            offset,
                        },
                    )
                    .await?
            }
        };
        let part = BASE64_STANDARD.decode(part.expose())?;
        ensure!(!part.is_empty(), "it changed as it was read");
        file.write_all(&part)?;
        offset += part.len() as u64;
    }
    file.as_file().sync_all()?;
    Ok(file.persist(path).map(drop)?)
}
