//! Making a member's data from a snapshot, and putting it in place of the old.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use quorate_model::base::{ETCD_MEMBERSHIP_ENV, Program, STATE_DIR};
use quorate_model::cluster::EtcdLayout;
use quorate_model::rpc::{RestorePart, StageRestore, SwapInRestore};
use quorate_shared::command;

use super::{control, data, lifecycle, local, membership, recovery, wal};
use crate::sys::disk::unless_absent;
use crate::sys::state::HostState;
use crate::sys::{blocking, installed};

/// In the data folder, which may be a disk of its own, so that one rename puts the result in place.
fn workshop(state: &HostState) -> Result<PathBuf> {
    Ok(state.path(&local::require(state)?.data_dir).join("restoring"))
}

fn tool(state: &HostState) -> PathBuf {
    state.path(STATE_DIR).join("etcdutl")
}

/// Where an upload goes. The snapshot's starts a restore afresh.
pub fn prepare_for(state: &HostState, part: RestorePart) -> Result<PathBuf> {
    let RestorePart::Snapshot = part else { return Ok(tool(state)) };
    let folder = workshop(state)?;
    unless_absent(fs::remove_dir_all(&folder))?;
    DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
    Ok(folder.join("snapshot.db"))
}

pub async fn stage(state: Arc<HostState>, StageRestore { name, members, token, leap }: StageRestore) -> Result<()> {
    state.require_lock()?;
    let (folder, uploaded) = (workshop(&state)?, tool(&state));
    let program = if uploaded.exists() { uploaded.clone() } else { state.path(&Program::Etcdutl.host_path()) };
    let list: Vec<String> = members.iter().map(|(name, url)| format!("{name}={url}")).collect();
    let arguments = [
        folder.join("snapshot.db").display().to_string(),
        format!("--data-dir={}", folder.join("data").display()),
        format!("--initial-advertise-peer-urls={}", members.get(&name).context("the host is not among the members")?),
        format!("--name={name}"),
        format!("--initial-cluster={}", list.join(",")),
        format!("--initial-cluster-token={token}"),
        format!("--bump-revision={leap}"),
        "--mark-compacted".to_owned(),
    ];
    let mut restore = command::new(&program.display().to_string());
    let output = restore.args(["snapshot", "restore"]).args(arguments).output().await.context("cannot run etcdutl")?;
    unless_absent(fs::remove_file(uploaded))?;
    // A full disk must not stay full.
    match output.status.success() {
        true => fs::remove_file(folder.join("snapshot.db"))?,
        false => fs::remove_dir_all(&folder)?,
    }
    let said = String::from_utf8_lossy(&output.stderr);
    let last = said.lines().rfind(|line| line.starts_with("Error")).or(said.lines().next_back());
    ensure!(output.status.success(), "etcdutl cannot unpack the snapshot: {}", last.unwrap_or_default());
    Ok(())
}

pub async fn swap_in(state: Arc<HostState>, _: SwapInRestore) -> Result<()> {
    state.require_lock()?;
    let (member, folder) = (local::require(&state)?, workshop(&state)?);
    let (staged, data_dir) = (folder.join("data"), state.path(&member.data_dir));
    ensure!(wal::identity(&staged)?.is_some(), "no snapshot is unpacked in {}", folder.display());
    control::stop(&state).await?;
    // Sealed first, so that at no moment could the member found a cluster.
    if let Some(record) = installed::record(&state).filter(|_| member.layout == EtcdLayout::Quorate) {
        state.write_owned(ETCD_MEMBERSHIP_ENV, membership::sealed(&record.claim)?.as_bytes(), 0o644, None)?;
        state.update_record(|record| record.founders = None)?;
        data::own_private_tree(&state, &member.data_dir)?;
    }
    blocking(&state, move |state| {
        data::move_aside(state)?;
        nix::unistd::syncfs(File::open(&staged)?)?;
        fs::rename(staged.join("member"), data_dir.join("member"))?;
        fs::remove_dir_all(folder)?;
        data::restore_owner(&data_dir)?;
        Ok(File::open(data_dir)?.sync_all()?)
    })
    .await?;
    recovery::forget(&state).await
}

/// Starts the member, if the host has one with data.
pub async fn resume(state: &HostState) -> Result<()> {
    let Some(member) = installed::member(state) else { return Ok(()) };
    if wal::identity(&state.path(&member.data_dir))?.is_some() {
        lifecycle::enable_and_start(state, false).await?;
    }
    Ok(())
}
