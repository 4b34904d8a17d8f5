//! etcd's data folder. It may be a mount point, so only its contents are ever moved or removed.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, lchown};
use std::path::Path;

use anyhow::{Context, Result};
use quorate_model::base::ETCD_KEPT_DIR;
use quorate_model::rpc::Transfer;

use super::local;
use crate::sys::disk::{entries, unless_absent};
use crate::sys::installed;
use crate::sys::state::HostState;

/// Makes a folder that only root can enter, and that `reset` removes whole.
pub fn own_private_tree(state: &HostState, folder: &str) -> Result<()> {
    installed::note(state, |record| {
        record.owned.trees.insert(folder.to_owned());
    })?;
    let path = state.path(folder);
    let make = || {
        fs::create_dir_all(&path)?;
        fs::set_permissions(&path, Permissions::from_mode(0o700))
    };
    make().with_context(|| format!("cannot create {folder}"))
}

/// Renames first, so that a kill never leaves half a member for etcd to start from.
pub fn remove(state: &HostState) -> Result<()> {
    let data_dir = local::data_dir(state);
    let folder = state.path(&data_dir);
    let doomed = folder.join("member.removed");
    let remove = || {
        unless_absent(fs::remove_dir_all(&doomed))?;
        unless_absent(fs::rename(folder.join("member"), &doomed))?;
        unless_absent(fs::remove_dir_all(&doomed))
    };
    remove().with_context(|| format!("cannot empty {data_dir}"))
}

pub fn move_aside(state: &HostState) -> Result<()> {
    let data_dir = local::data_dir(state);
    let member = state.path(&data_dir).join("member");
    if member.exists() {
        let kept = new_kept_folder(state)?;
        match fs::rename(&member, state.path(&kept).join("member")) {
            Err(error) if error.kind() == ErrorKind::CrossesDevices => copy_into(state, &kept)?,
            other => other.with_context(|| format!("cannot move {data_dir}/member to {kept}"))?,
        }
    }
    remove(state)
}

/// Gives the folder that holds the copy.
pub fn copy_aside(state: &HostState) -> Result<String> {
    let kept = new_kept_folder(state)?;
    copy_into(state, &kept)?;
    Ok(kept)
}

fn new_kept_folder(state: &HostState) -> Result<String> {
    own_private_tree(state, ETCD_KEPT_DIR)?;
    let now = time::OffsetDateTime::now_utc();
    let (hour, minute, second, milli) = now.to_hms_milli();
    let kept = format!("{ETCD_KEPT_DIR}/{}T{hour:02}{minute:02}{second:02}.{milli:03}Z", now.date());
    DirBuilder::new().mode(0o700).create(state.path(&kept)).with_context(|| format!("cannot create {kept}"))?;
    Ok(kept)
}

/// The copy gets the name `member` only when it is whole.
fn copy_into(state: &HostState, kept: &str) -> Result<()> {
    let (data_dir, folder) = (local::data_dir(state), state.path(kept));
    let partial = folder.join("partial");
    let copied = copy_tree(&state.path(&data_dir).join("member"), &partial)
        .and_then(|()| fs::rename(&partial, folder.join("member")))
        .and_then(|()| File::open(&folder)?.sync_all());
    if copied.is_err() {
        // A full disk must not stay full.
        fs::remove_dir_all(&folder).ok();
    }
    copied.with_context(|| format!("cannot copy {data_dir}/member to {kept}"))
}

fn copy_tree(from: &Path, to: &Path) -> io::Result<()> {
    DirBuilder::new().mode(0o700).create(to)?;
    for entry in fs::read_dir(from)? {
        let source = entry?.path();
        let target = to.join(source.file_name().unwrap_or_default());
        if source.is_dir() {
            copy_tree(&source, &target)?;
        } else if source.extension().is_none_or(|extension| extension != "tmp") {
            // A running member purges old files at any time.
            unless_absent(fs::copy(&source, &target).and_then(|_| File::open(&target)?.sync_all()))?;
        }
    }
    File::open(to)?.sync_all()
}

/// Gives what a process of root's has written back to the user that the member runs as.
pub fn restore_owner(data_dir: &Path) -> io::Result<()> {
    fn give(path: &Path, owner: &fs::Metadata) -> io::Result<()> {
        lchown(path, Some(owner.uid()), Some(owner.gid()))?;
        if path.is_symlink() { Ok(()) } else { entries(path).try_for_each(|entry| give(&entry.path(), owner)) }
    }
    give(&data_dir.join("member"), &fs::metadata(data_dir)?)
}

pub fn transfer(data_dir: &Path) -> Transfer {
    let snapshot = entries(&data_dir.join("member/snap"))
        .filter_map(|entry| Some((entry.file_name().into_string().ok()?, entry.metadata().ok()?)))
        .filter(|(name, _)| name.starts_with("tmp"))
        .max_by_key(|(_, metadata)| metadata.modified().ok())
        .map(|(name, metadata)| (name, metadata.len()));
    let reserved: u64 = entries(&data_dir.join("member/wal")).filter_map(|entry| unwritten(&entry.path())).sum();
    Transfer { snapshot, data_bytes: size(data_dir).saturating_sub(reserved) }
}

/// etcd reserves its log 64 MB at a time, which would hide the progress over a slow link.
fn unwritten(path: &Path) -> Option<u64> {
    let file = fs::File::open(path).ok()?;
    let written = nix::unistd::lseek(&file, 0, nix::unistd::Whence::SeekHole).ok()?;
    file.metadata().ok()?.len().checked_sub(written.try_into().ok()?)
}

/// Files come and go meanwhile, so one that cannot be read counts as nothing.
pub fn size(folder: &Path) -> u64 {
    let of = |entry: fs::DirEntry| {
        entry.metadata().map_or(0, |metadata| if metadata.is_dir() { size(&entry.path()) } else { metadata.len() })
    };
    entries(folder).map(of).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_transfer_is_measured_and_removal_spares_the_mount_point() {
        let (_root, state) = crate::host::fixture::host_with(&[
            ("/etc/systemd/system/etcd.service", "[Service]\nExecStart=/etcd --data-dir=/srv/e"),
            ("/srv/e/member/snap/db", "12345"),
            ("/srv/e/member/snap/tmp42", "1234567"),
        ]);
        let folder = state.path("/srv/e");
        fs::create_dir(folder.join("lost+found")).unwrap();
        assert_eq!(transfer(&folder), Transfer { snapshot: Some(("tmp42".into(), 7)), data_bytes: 12 });

        remove(&state).unwrap();
        remove(&state).unwrap();
        assert_eq!(entries(&folder).map(|entry| entry.file_name()).collect::<Vec<_>>(), ["lost+found"]);
    }
}
