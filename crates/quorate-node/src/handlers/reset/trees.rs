//! Removes a data folder without reaching into what is mounted below it: volumes hold users' data.

use std::ffi::OsString;
use std::fs;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use nix::mount::{MntFlags, MsFlags, mount, umount2};

use crate::sys::disk::removed;

/// Each round takes off one layer of mounts that cover each other.
const ROUNDS: usize = 64;

/// A tree that is itself a mount point, or a link to a folder elsewhere, is emptied and stays.
pub fn remove(tree: &Path) -> Result<()> {
    let real = match fs::canonicalize(tree) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        other => other.with_context(|| format!("cannot look at {}", tree.display()))?,
    };
    unmount_below(&real)?;
    let stays = tree.is_symlink() || mount_points()?.contains(&real);
    if !stays {
        return removed(tree, fs::remove_dir_all(&real));
    }
    for entry in fs::read_dir(&real).with_context(|| format!("cannot look at {}", tree.display()))? {
        let entry = entry?;
        if entry.file_name() != "lost+found" {
            let path = entry.path();
            removed(
                &path,
                if entry.file_type()?.is_dir() { fs::remove_dir_all(&path) } else { fs::remove_file(&path) },
            )?;
        }
    }
    Ok(())
}

fn unmount_below(tree: &Path) -> Result<()> {
    let mut stuck = None;
    for _ in 0..ROUNDS {
        let mut below: Vec<PathBuf> =
            mount_points()?.into_iter().filter(|at| at.starts_with(tree) && at != tree).collect();
        below.sort();
        // Detaching a mount takes those inside it along.
        below.dedup_by(|inner, outer| inner.starts_with(outer));
        if below.is_empty() {
            return Ok(());
        }
        for point in below {
            stuck = Some((detach(&point).err(), point));
        }
    }
    let (cause, point) = stuck.unwrap_or_default();
    let cause = cause.map_or_else(|| "it keeps coming back".to_owned(), |error| error.to_string());
    bail!("cannot unmount {} ({cause}), so {} was left alone", point.display(), tree.display())
}

/// Lazily, since a volume's server may be gone.
pub fn detach(point: &Path) -> nix::Result<()> {
    // A pod may have bound a folder of the host with the mounts in it. While those are shared with the originals,
    // unmounting them would unmount the originals too.
    mount(None::<&str>, point, None::<&str>, MsFlags::MS_PRIVATE | MsFlags::MS_REC, None::<&str>)?;
    umount2(point, MntFlags::MNT_DETACH | MntFlags::UMOUNT_NOFOLLOW)
}

fn mount_points() -> Result<Vec<PathBuf>> {
    let table = fs::read("/proc/thread-self/mountinfo").context("cannot list the mounts")?;
    Ok(table
        .split(|&byte| byte == b'\n')
        .filter_map(|line| line.split(|&byte| byte == b' ').nth(4))
        .map(unescape)
        .collect())
}

/// The kernel writes blanks and backslashes in octal, as `\040`.
fn unescape(field: &[u8]) -> PathBuf {
    let mut parts = field.split(|&byte| byte == b'\\');
    let mut path = parts.next().unwrap_or_default().to_vec();
    for (digits, rest) in parts.filter_map(|part| part.split_at_checked(3)) {
        path.push(digits.iter().fold(0, |byte, digit| byte << 3 | digit & 7));
        path.extend(rest);
    }
    OsString::from_vec(path).into()
}

#[cfg(test)]
mod tests {
    use nix::sched::{CloneFlags, unshare};

    use super::*;
    use crate::sys::disk;

    #[test]
    fn mount_points_are_unescaped() {
        assert_eq!(unescape(br"/var/a\040b\134c"), Path::new(r"/var/a b\c"));
    }

    #[test]
    #[ignore = "needs root"]
    fn volumes_keep_their_data_and_their_own_mounts() {
        let root = tempfile::tempdir().unwrap();
        let in_own_namespace = || {
            unshare(CloneFlags::CLONE_NEWNS).unwrap();
            mount(None::<&str>, "/", None::<&str>, MsFlags::MS_PRIVATE | MsFlags::MS_REC, None::<&str>).unwrap();
            let script = "mkdir host; mount -t tmpfs host host; mount --make-shared host; cd host
                mkdir -p data/disk kubelet; mount -t tmpfs disk data/disk; touch data/file data/disk/file
                mount -t tmpfs kubelet kubelet; mkdir -p 'kubelet/pods/a volume' kubelet/twice kubelet/lost+found
                mount --rbind data 'kubelet/pods/a volume'
                mount -t tmpfs one kubelet/twice; mount -t tmpfs two kubelet/twice";
            assert!(
                std::process::Command::new("sh").args(["-ec", script]).current_dir(&root).status().unwrap().success()
            );
            let host = root.path().join("host");
            remove(&host.join("kubelet")).unwrap();
            assert!(host.join("data/file").exists() && host.join("data/disk/file").exists());
            let left: Vec<_> = disk::entries(host.join("kubelet")).map(|entry| entry.file_name()).collect();
            assert_eq!(left, ["lost+found"]);
        };
        std::thread::scope(|scope| scope.spawn(in_own_namespace).join()).unwrap();
    }
}
