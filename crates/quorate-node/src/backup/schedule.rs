//! Backups that stay with the cluster: those on a schedule, and the one before an upgrade.

use super::room;
use crate::etcd::throwaway::{self, Workshop};
use crate::sys::log::say;
use quorate_model::base::Span;
use quorate_shared::backup::secrets;
use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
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

/// Where a disk has no room for `keep`, the oldest make way down to this many.
const FEWEST: u16 = 2;
const KEPT_BEFORE_UPGRADES: u16 = 3;
/// Each stage of an upgrade takes a backup, and the later ones must not push out the first.
const ALL_KEPT_FOR: Duration = Duration::from_secs(7 * 24 * 3600);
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

pub(crate) fn note(state: &HostState, outcome: &Result<String>, has_left: bool) -> Result<()> {
    let now = |note: String| Some(Attempt { time: clock::now(), note });
    let history = match outcome {
        Ok(place) => History { version: FORMAT, last_good: now(place.clone()), failure: None, ..history(state) },
        Err(error) => History { version: FORMAT, failure: now(format!("{error:#}")), ..history(state) },
    };
    store(state, &History { left_host: has_left.then(clock::now).or(history.left_host), ..history })
}

fn store(state: &HostState, history: &History) -> Result<()> {
    atomic::write(&state.path(HISTORY), &serde_json::to_vec_pretty(history)?, 0o600)
}

/// Takes the next backup of the schedule, and gives its place.
pub async fn run(state: Arc<HostState>) -> Result<String> {
    let _turn = blocking(&state, wait_for_turn).await?;
    let outcome = take_scheduled(&state).await;
    let noted = note(
        &state,
        &outcome,
        outcome.as_ref().is_ok_and(|place| place.starts_with("s3:") || room::is_remote(Path::new(place))),
    );
    outcome.and_then(|place| noted.map(|()| place))
}

/// The daemon and an operator's run would take each other's unfinished file for a leftover.
pub(super) fn wait_for_turn(state: &HostState) -> Result<fs::File> {
    let folder = fs::File::open(state.path(STATE_DIR))?;
    Ok(folder.lock().map(|()| folder)?)
}

async fn take_scheduled(state: &Arc<HostState>) -> Result<String> {
    let Schedule { directory, recipients, every, keep, bucket, spec, .. } =
        schedule(state)?.context("no backups are scheduled")?;
    let claim = state.record()?.context("the host belongs to no cluster")?.claim;
    let series = Series::of_host(&claim.cluster, &claim.settings, &claim.name);
    let subject = Subject { host: claim.name, cluster: claim.cluster, settings: claim.settings, spec };
    let (path, name) = take(state, subject, &directory, &series, recipients, true).await?;
    if history(state).failure.is_some() {
        drop_last_retry(state, &path, &name, &series, every)?;
    }
    prune(state, &path, &name, &series, keep)?;
    // Until the bucket has it, it stays in the folder, which is better than nothing.
    let Some(bucket) = bucket else { return Ok(path.display().to_string()) };
    let upload = async {
        let bucket = Bucket::new(&bucket)?;
        let place = bucket.put(&name, &path).await?;
        fs::remove_file(&path)?;
        let prune = async {
            for old in surplus(state, &series, bucket.list().await?.into_keys().collect(), &name, keep) {
                bucket.delete(&old).await?;
            }
            anyhow::Ok(())
        };
        // A key that may only write is no reason to take the backup again.
        if let Err(error) = prune.await {
            say(format_args!("backups: the old ones stay in the bucket: {error:#}"));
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
    let (path, name) = take(&state, subject, &directory, &series, wanted.unwrap_or(recipients), false).await?;
    prune_before_upgrades(&path, &name, &series)?;
    Ok(path.display().to_string())
}

fn prune_before_upgrades(newest: &Path, name: &str, series: &Series) -> Result<()> {
    let folder = newest.parent().context("a backup lies in a folder")?;
    for path in series.surplus(names_in(folder), name, KEPT_BEFORE_UPGRADES).iter().map(|name| folder.join(name)) {
        if path.metadata()?.modified()?.elapsed().is_ok_and(|age| age > ALL_KEPT_FOR) {
            fs::remove_file(path)?;
        }
    }
    Ok(())
}

async fn take(
    state: &Arc<HostState>,
    subject: Subject,
    directory: &str,
    series: &Series,
    recipients: Vec<String>,
    is_proved: bool,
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
    let needed = source.bytes();
    make_room(state, &folder, series, needed)?;
    let free = room::in_folder(state, &folder)?;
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
    let workshop = if is_proved { Workshop::with_own_programs(state)? } else { None };
    let has_room = room::in_folder(state, &state.path(STATE_DIR))? > 3 * needed + throwaway::LOG_BYTES;
    let (target, copy) =
        (path.clone(), workshop.as_ref().filter(|_| has_room).map(|own| fs::File::create(own.snapshot())).transpose()?);
    let write = move || {
        let mut copy = copy.map_or(Box::new(io::sink()) as Box<dyn io::Write>, |file| Box::new(file));
        file::store(&target, &recipients, &mut copy, |out| source.write(out))
    };
    let backup = tokio::task::spawn_blocking(write).await??;
    if let Some(workshop) = workshop {
        let proof = async {
            ensure!(has_room, "{STATE_DIR} has no room for a throwaway etcd");
            secrets::judge(workshop.read().await?, &backup)
        };
        let now = |note: String| Some(Attempt { time: clock::now(), note });
        let history = match proof.await {
            Ok(_) => History { proved: now(name.clone()), unproved: None, ..self::history(state) },
            Err(error) => History { unproved: now(format!("{error:#}")), ..self::history(state) },
        };
        store(state, &history)?;
    }
    Ok((path, name))
}

/// The last one that was proved always stays.
fn surplus(state: &HostState, series: &Series, names: Vec<String>, newest: &str, keep: u16) -> Vec<String> {
    let (mut old, proved) = (series.surplus(names, newest, keep), history(state).proved);
    old.retain(|name| proved.as_ref().is_none_or(|proved| proved.note != *name));
    old
}

/// While an upload keeps failing, its retries would push the whole history out of the folder.
fn drop_last_retry(state: &HostState, newest: &Path, name: &str, series: &Series, every: Span) -> Result<()> {
    let folder = newest.parent().context("a backup lies in a folder")?;
    let [.., before, last] = &series.surplus(names_in(folder), name, 1)[..] else { return Ok(()) };
    let written = |name: &str| folder.join(name).metadata().map(|file| file.mtime());
    let is_proved = history(state).proved.is_some_and(|proved| proved.note == *last);
    if !is_proved && written(last)?.abs_diff(written(before)?) < every.seconds {
        fs::remove_file(folder.join(last))?;
    }
    Ok(())
}

/// Without this, a disk that is too small for `keep` would end the backups. Nothing goes unless that helps.
fn make_room(state: &HostState, folder: &Path, series: &Series, needed: u64) -> Result<()> {
    let old =
        Vec::from_iter(surplus(state, series, names_in(folder), "", FEWEST + 1).iter().map(|name| folder.join(name)));
    let gain: u64 = old.iter().filter_map(|path| Some(path.metadata().ok()?.len())).sum();
    let helps = room::with(state, folder, gain)? >= needed;
    for path in old.iter().filter(|_| helps) {
        if room::in_folder(state, folder)? < needed {
            fs::remove_file(path)?;
        }
    }
    Ok(())
}

/// Only ever after a new one is whole.
fn prune(state: &HostState, newest: &Path, name: &str, series: &Series, keep: u16) -> Result<()> {
    let folder = newest.parent().context("a backup lies in a folder")?;
    let remove = |old: &String| fs::remove_file(folder.join(old)).with_context(|| format!("cannot remove {old}"));
    surplus(state, series, names_in(folder), name, keep).iter().try_for_each(remove)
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

/// The name that a file which is still being written is to get.
pub(super) fn unstaged(name: &str) -> Option<&str> {
    name.strip_prefix('.')?.strip_suffix(".quorate-new")
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use quorate_model::stored::Identity;

    use super::*;

    #[test]
    fn an_upgrade_of_many_stages_keeps_its_first_backup() {
        let folder = tempfile::tempdir().unwrap();
        let identity = Identity { name: "prod".into(), id: "0123456789abcdef".into() };
        let series = Series::before_upgrades(&identity, &quorate_model::testing::cluster().settings);
        let take = |number: u8, age: Duration| {
            let name = series.name(&format!("20270101T00000{number}Z"), false);
            let path = folder.path().join(&name);
            fs::File::create(&path).unwrap().set_modified(SystemTime::now() - age).unwrap();
            prune_before_upgrades(&path, &name, &series).unwrap();
            name
        };
        let kept = || Vec::from_iter(std::collections::BTreeSet::from_iter(names_in(folder.path())));
        let earlier = [0, 1, 2, 3].map(|number| take(number, ALL_KEPT_FOR * 2));
        assert_eq!(kept(), earlier[1..]);
        let stages = [4, 5, 6, 7, 8].map(|number| take(number, Duration::ZERO));
        assert_eq!(kept(), stages);
    }

    #[test]
    fn a_day_of_retries_keeps_one_backup_for_each_period() {
        let (root, state) = crate::host::fixture::host_with(&[]);
        let identity = Identity { name: "prod".into(), id: "0123456789abcdef".into() };
        let series = Series::before_upgrades(&identity, &quorate_model::testing::cluster().settings);
        for minute in (0..24 * 60).step_by(5) {
            let name = series.name(&format!("19700101T{:02}{:02}00Z", minute / 60, minute % 60), false);
            let path = root.path().join(&name);
            let taken = SystemTime::UNIX_EPOCH + Duration::from_secs(minute * 60);
            fs::File::create(&path).unwrap().set_modified(taken).unwrap();
            drop_last_retry(&state, &path, &name, &series, Span { seconds: 6 * 3600 }).unwrap();
        }
        let mut kept = names_in(root.path());
        kept.sort();
        let times = Vec::from_iter(kept.iter().filter_map(|name| name.split_once("19700101T")?.1.get(..4)));
        assert_eq!(times, ["0000", "0600", "1200", "1800", "2355"]);
    }
}
