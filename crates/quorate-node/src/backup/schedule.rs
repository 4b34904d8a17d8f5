//! Backups that stay with the cluster: those on a schedule, and the one before an upgrade.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use quorate_model::base::STATE_DIR;
use quorate_model::rpc::BackUpHere;
use quorate_model::stored::backup::FORMAT;
use quorate_model::stored::{Attempt, DIRECTORY, HISTORY, History, SCHEDULE, Schedule, Series, Subject};
use quorate_shared::backup::file;
use quorate_shared::{atomic, clock};
use time::OffsetDateTime;

use super::bucket::Bucket;
use crate::backup::source::Source;
use crate::sys::blocking;
use crate::sys::disk::names_in;
use crate::sys::state::HostState;

/// Left free on the backups' disk, which may be etcd's too.
const RESERVE_BYTES: u64 = 64 << 20;
const KEPT_BEFORE_UPGRADES: u16 = 3;
/// So that a server which takes a request and never answers cannot end the schedule.
const LONGEST_UPLOAD: Duration = Duration::from_secs(3 * 3600);

pub fn schedule(state: &HostState) -> Result<Option<Schedule>> {
    let Ok(bytes) = fs::read(state.path(SCHEDULE)) else { return Ok(None) };
    let schedule: Option<Schedule> =
        serde_json::from_slice(&bytes).ok().with_context(|| format!("{SCHEDULE} is damaged"))?;
    ensure!(schedule.iter().all(|own| own.version <= FORMAT), "{SCHEDULE} is from a later release of Quorate");
    Ok(schedule)
}

pub fn history(state: &HostState) -> History {
    let mut history: History =
        fs::read(state.path(HISTORY)).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default();
    // The first release noted no folders.
    let last = history
        .last_good
        .as_ref()
        .and_then(|good| good.note.rsplit_once('/'))
        .filter(|(folder, _)| folder.starts_with('/'));
    history.folders.extend(last.map(|(folder, _)| folder.to_owned()));
    history
}

pub(crate) fn note(state: &HostState, outcome: &Result<String>) -> Result<()> {
    let now = |note: String| Some(Attempt { time: clock::now(), note });
    let history = match outcome {
        Ok(place) => History { version: FORMAT, last_good: now(place.clone()), failure: None, ..history(state) },
        Err(error) => History { version: FORMAT, failure: now(format!("{error:#}")), ..history(state) },
    };
    store(state, &history)
}

fn store(state: &HostState, history: &History) -> Result<()> {
    atomic::write(&state.path(HISTORY), &serde_json::to_vec_pretty(history)?, 0o600)
}

/// Takes the next backup of the schedule, and gives its place.
pub async fn run(state: Arc<HostState>) -> Result<String> {
    let _turn = blocking(&state, wait_for_turn).await?;
    let outcome = take_scheduled(&state).await;
    let noted = note(&state, &outcome);
    outcome.and_then(|place| noted.map(|()| place))
}

/// The daemon and an operator's run would take each other's unfinished file for a leftover.
pub(super) fn wait_for_turn(state: &HostState) -> Result<fs::File> {
    let folder = fs::File::open(state.path(STATE_DIR))?;
    Ok(folder.lock().map(|()| folder)?)
}

async fn take_scheduled(state: &Arc<HostState>) -> Result<String> {
    let Schedule { directory, recipients, keep, bucket, spec, .. } =
        schedule(state)?.context("no backups are scheduled")?;
    let claim = state.record()?.context("the host belongs to no cluster")?.claim;
    let series = Series::of_host(&claim.cluster, &claim.settings, &claim.name);
    let subject = Subject { host: claim.name, cluster: claim.cluster, settings: claim.settings, spec };
    let (path, name) = take(state, subject, &directory, &series, recipients).await?;
    prune(&path, &name, &series, keep)?;
    // Until the bucket has it, it stays in the folder, which is better than nothing.
    let Some(bucket) = bucket else { return Ok(path.display().to_string()) };
    let upload = async {
        let bucket = Bucket::new(&bucket)?;
        let place = bucket.put(&name, &path).await?;
        fs::remove_file(&path)?;
        for old in series.surplus(bucket.list(&series.stem).await?, &name, keep) {
            bucket.delete(&old).await?;
        }
        Ok(place)
    };
    tokio::time::timeout(LONGEST_UPLOAD, upload).await.context("the upload to the bucket did not end")?
}

pub(crate) async fn before_upgrade(
    state: Arc<HostState>,
    BackUpHere { subject, recipients: wanted }: BackUpHere,
) -> Result<String> {
    let series = Series::before_upgrades(&subject.cluster, &subject.settings);
    let (directory, recipients) =
        schedule(&state)?.map_or((DIRECTORY.to_owned(), Vec::new()), |own| (own.directory, own.recipients));
    let (path, name) = take(&state, subject, &directory, &series, wanted.unwrap_or(recipients)).await?;
    prune(&path, &name, &series, KEPT_BEFORE_UPGRADES)?;
    Ok(path.display().to_string())
}

async fn take(
    state: &Arc<HostState>,
    subject: Subject,
    directory: &str,
    series: &Series,
    recipients: Vec<String>,
) -> Result<(PathBuf, String)> {
    let folder = make_folder(state, directory)?;
    let mut history = history(state);
    if history.folders.insert(directory.to_owned()) {
        store(state, &History { version: FORMAT, ..history })?;
    }
    let is_leftover = |name: &String| unstaged(name).is_some_and(|name| series.may_hold(name));
    names_in(&folder)
        .iter()
        .filter(|name| is_leftover(name))
        .try_for_each(|name| fs::remove_file(folder.join(name)))?;

    let source = Source::open(state, subject).await?;
    let (free, needed) = (room_in(&folder)?, source.bytes());
    ensure!(
        free >= needed,
        "{directory} has {} MiB to spare, and a backup needs {} MiB",
        free >> 20,
        needed.div_ceil(1 << 20)
    );

    let now = OffsetDateTime::now_utc();
    let ((year, month, day), (hour, minute, second)) = (now.to_calendar_date(), now.to_hms());
    let stamp = format!("{year}{:02}{day:02}T{hour:02}{minute:02}{second:02}Z", u8::from(month));
    let name = series.name(&stamp, !recipients.is_empty());
    let path = folder.join(&name);
    let target = path.clone();
    tokio::task::spawn_blocking(move || file::store(&target, &recipients, |out| source.write(out))).await??;
    Ok((path, name))
}

/// Only ever after a new one is whole.
fn prune(newest: &Path, name: &str, series: &Series, keep: u16) -> Result<()> {
    let folder = newest.parent().context("a backup lies in a folder")?;
    let remove = |old: &String| fs::remove_file(folder.join(old)).with_context(|| format!("cannot remove {old}"));
    series.surplus(names_in(folder), name, keep).iter().try_for_each(remove)
}

pub(super) fn make_folder(state: &HostState, directory: &str) -> Result<PathBuf> {
    let folder = state.path(directory);
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(&folder)
        .with_context(|| format!("cannot create {directory}"))?;
    Ok(folder)
}

pub(super) fn room_in(folder: &Path) -> Result<u64> {
    let space = nix::sys::statvfs::statvfs(folder)?;
    Ok((space.blocks_available() as u64 * space.fragment_size() as u64).saturating_sub(RESERVE_BYTES))
}

/// The name that a file which is still being written is to get.
pub(super) fn unstaged(name: &str) -> Option<&str> {
    name.strip_prefix('.')?.strip_suffix(".quorate-new")
}
