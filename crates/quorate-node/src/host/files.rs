//! Looking at files, and writing those that Quorate owns.

use std::fs;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use quorate_model::base::{CONTAINERD_DROP_INS, CONTAINERD_MERGED, DAEMON, File, Program, Service, UNIT_DIR};
use quorate_model::cluster::is_trusted;
use quorate_model::observed::Inspection;
use quorate_model::rpc::{Inspect, InstallDaemon, PlaceFiles, RemoveFiles, WriteClaim, WriteFiles};
use quorate_model::stored::Record;
use quorate_shared::{atomic, command};

use crate::runtime::config::merge_drop_ins;
use crate::sys::state::{HostState, check_ownable};
use crate::sys::{blocking, disk, installed, kernel, systemd};

/// Still this program after a newer helper has replaced it in the cache.
const RUNNING: &str = "/proc/self/exe";
const MAX_FILE_BYTES: u64 = 4 << 20;

pub fn inspect(state: &HostState, Inspect { read, look_for, list, sysctls, daemon }: Inspect) -> Result<Inspection> {
    let mut files = std::collections::BTreeMap::new();
    for path in read {
        let file = read_file(state, &path).with_context(|| format!("cannot read {path}"))?;
        files.extend(file.map(|file| (path, file)));
    }
    Ok(Inspection {
        listed: list.iter().flat_map(|folder| disk::paths_in(state, folder)).collect(),
        files,
        present: look_for.into_iter().filter(|path| is_present(&state.path(path))).collect(),
        sysctls: sysctls.into_iter().filter_map(|key| kernel::sysctl(state, &key).map(|value| (key, value))).collect(),
        daemon_current: daemon && same_contents(&state.path(DAEMON), Path::new(RUNNING)).unwrap_or(false),
    })
}

fn read_file(state: &HostState, path: &str) -> Result<Option<File>> {
    let file = match fs::File::open(state.path(path)) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        other => other?,
    };
    let mut bytes = Vec::new();
    (&file).take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "it is over {} MiB", MAX_FILE_BYTES >> 20);
    let mode = file.metadata()?.permissions().mode() & 0o7777;
    Ok(Some(File { path: path.to_owned(), mode, text: String::from_utf8_lossy(&bytes).into_owned() }))
}

fn is_present(path: &Path) -> bool {
    match fs::read_dir(path) {
        Ok(mut entries) => entries.any(|entry| !entry.is_ok_and(|entry| entry.file_name() == "lost+found")),
        Err(_) => path.symlink_metadata().is_ok(),
    }
}

fn same_contents(one: &Path, other: &Path) -> io::Result<bool> {
    let (one, mut other) = (fs::File::open(one)?, fs::File::open(other)?);
    if one.metadata()?.len() != other.metadata()?.len() {
        return Ok(false);
    }
    let (mut one, mut buffer) = (BufReader::with_capacity(256 << 10, one), vec![0; 256 << 10]);
    loop {
        let part = one.fill_buf()?;
        let counterpart = &mut buffer[..part.len()];
        other.read_exact(counterpart)?;
        if part.is_empty() || part != counterpart {
            return Ok(part.is_empty());
        }
        one.consume(counterpart.len());
    }
}

pub fn write_claim(state: &HostState, WriteClaim { claim, founders, trees, runs }: WriteClaim) -> Result<()> {
    trees.iter().try_for_each(|tree| check_ownable(tree))?;
    state.replace_record(|record| {
        let mut record = record.unwrap_or_else(|| Record::new(claim.clone(), founders));
        let theirs = &record.claim.cluster;
        ensure!(*theirs == claim.cluster, "the host belongs to another cluster: {} ({})", theirs.name, theirs.id);
        if is_trusted(&claim.roles) && runs.is_newer_than(&record.runs) {
            record.runs = runs;
        }
        record.claim = claim;
        record.owned.trees.extend(trees);
        Ok(record)
    })
}

pub async fn write(state: Arc<HostState>, WriteFiles { files, stale }: WriteFiles) -> Result<()> {
    let units = Vec::from_iter(files.iter().filter_map(|file| file.path.strip_prefix(UNIT_DIR)));
    let must_reload = !units.is_empty() && !are_first_units(&units).await;
    let write_all = move |state: &HostState| {
        state.own(&files.iter().map(|file| file.path.as_str()).collect::<Vec<_>>(), stale)?;
        files.iter().try_for_each(|file| atomic::write(&state.path(&file.path), file.text.as_bytes(), file.mode))
    };
    blocking(&state, write_all).await?;
    if must_reload { systemd::reload().await } else { Ok(()) }
}

/// Whether these are units of Quorate's services that systemd has no file for. It reads those when they are started,
/// which spares it a reload of all others.
async fn are_first_units(paths: &[&str]) -> bool {
    let mut units = Service::ALL.map(Service::units).concat();
    units.retain(|unit| paths.contains(&format!("/{unit}").as_str()));
    units.len() == paths.len()
        && systemd::show(&units).await.is_ok_and(|shown| shown.iter().all(|unit| unit.path.is_empty()))
}

/// Puts containerd's drop-ins back if it cannot read the new ones, since it would not start again.
pub async fn place(state: Arc<HostState>, PlaceFiles { files, stale }: PlaceFiles) -> Result<()> {
    let has_unit = files.keys().any(|path| path.starts_with(UNIT_DIR));
    let drop_ins = files.keys().filter(|path| path.starts_with(CONTAINERD_DROP_INS)).map(|path| state.path(path));
    let before = Vec::from_iter(drop_ins.map(|path| (fs::read(&path).ok().zip(path.metadata().ok()), path)));
    let was_read = !before.is_empty() && containerd_reads_its_files(&state).await.is_ok();
    let write_all = move |state: &HostState| {
        let is_new = |path: &&str| state.path(path).symlink_metadata().is_err();
        let new = Vec::from_iter(files.keys().map(String::as_str).filter(is_new));
        state.update_record(|record| record.owned.placed.extend(new.iter().map(|path| (*path).to_owned())))?;
        state.own(&new, stale)?;
        files.iter().try_for_each(|(path, (mode, text))| write_over(&state.path(path), text.expose().as_bytes(), *mode))
    };
    blocking(&state, write_all).await?;
    if has_unit {
        systemd::reload().await?;
    }
    if was_read && let Err(error) = containerd_reads_its_files(&state).await {
        for (old, path) in before {
            match old {
                Some((text, file)) => write_over(&path, &text, file.permissions().mode() & 0o7777)?,
                None => disk::remove_file(&path)?,
            }
        }
        return Err(error.context("containerd refuses the new drop-ins, so the old ones are back"));
    }
    Ok(())
}

async fn containerd_reads_its_files(state: &HostState) -> Result<()> {
    let runtime = installed::files(state).runtime.context("there is no runtime")?;
    let program = runtime.programs.get(&Program::Containerd).context("there is no containerd")?;
    // As its unit would, where an earlier start has left the drop-ins merged.
    if state.path(CONTAINERD_MERGED).exists() {
        merge_drop_ins(state)?;
    }
    let config = runtime.config_path.as_deref().context("containerd has no configuration")?;
    command::run(&program.path, &["--config", config, "config", "dump"]).await.map(drop)
}

/// The owner stays, who might else be unable to read it.
fn write_over(path: &Path, text: &[u8], mode: u32) -> Result<()> {
    let mut staged = atomic::create_staged(path)?;
    let owned = fs::metadata(path).map_or(Ok(()), |old| fchown(&staged, Some(old.uid()), Some(old.gid())));
    owned.and_then(|()| staged.write_all(text)).with_context(|| format!("cannot write {}", path.display()))?;
    atomic::commit(staged, path, mode)
}

pub fn remove(state: &HostState, RemoveFiles { paths, stale }: RemoveFiles) -> Result<()> {
    state.require_lock()?;
    stale.map(|service| state.own(&[], Some(service))).transpose()?;
    let owned = state.record()?.map(|record| record.owned.files).unwrap_or_default();
    paths.iter().filter(|path| owned.contains(*path)).try_for_each(|path| disk::remove_file(&state.path(path)))?;
    // What someone puts there later is theirs.
    installed::note(state, |record| {
        for path in paths.iter().filter(|path| record.owned.placed.remove(*path)) {
            record.owned.files.remove(path);
        }
    })
}

pub fn install_daemon(state: &HostState, _: InstallDaemon) -> Result<()> {
    state.own(&[DAEMON], Some(Service::Quorate))?;
    let path = state.path(DAEMON);
    let mut staged = atomic::create_staged(&path)?;
    let copied = fs::File::open(RUNNING).and_then(|mut running| io::copy(&mut running, &mut staged));
    copied.with_context(|| format!("cannot write {DAEMON}"))?;
    atomic::commit(staged, &path, 0o755)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::fixture::host_with;

    #[test]
    fn an_empty_disk_is_not_someones_data() {
        let (_root, state) = host_with(&[
            ("/var/lib/etcd/lost+found/1", ""),
            ("/var/lib/kubelet/config.yaml", "kind: x\n"),
            ("/proc/sys/net/ipv4/ip_local_port_range", "1024\t65000\n"),
            (DAEMON, "an older release"),
        ]);
        let list = |items: &[&str]| items.iter().map(|&item| item.to_owned()).collect();
        let request = Inspect {
            daemon: true,
            read: list(&["/var/lib/kubelet/config.yaml", "/etc/absent"]),
            look_for: list(&["/var/lib/etcd", "/var/lib/kubelet", DAEMON, "/etc/absent"]),
            list: list(&["/var/lib/kubelet", "/etc/absent"]),
            sysctls: list(&["net.ipv4.ip_local_port_range", "net.absent"]),
        };
        let seen = inspect(&state, request).unwrap();
        assert_eq!(seen.files.values().map(|file| &*file.text).collect::<Vec<_>>(), ["kind: x\n"]);
        assert_eq!(Vec::from_iter(seen.present), [DAEMON, "/var/lib/kubelet"]);
        assert_eq!(Vec::from_iter(seen.sysctls.into_values()), ["1024 65000"]);
        assert_eq!(Vec::from_iter(seen.listed), ["/var/lib/kubelet/config.yaml"]);
        assert!(!seen.daemon_current);
    }

    #[test]
    fn programs_of_one_size_are_compared_to_their_last_byte() {
        let program = "x".repeat(300_000);
        let (_root, state) = host_with(&[("a", &format!("{program}1")), ("b", &format!("{program}2"))]);
        assert!(same_contents(&state.path("a"), &state.path("a")).unwrap());
        assert!(!same_contents(&state.path("a"), &state.path("b")).unwrap());
    }
}
