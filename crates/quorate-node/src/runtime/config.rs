//! containerd's configuration, as the host has it.

use quorate_model::cluster::CONTAINERD_CONFIG;
use std::fs;

use anyhow::{Context, Result};
use quorate_model::base::{CONTAINERD_DIR, CONTAINERD_DROP_INS, CONTAINERD_MERGED};
use quorate_shared::atomic;
use toml::{Table, Value};

use crate::sys::disk;
use crate::sys::state::HostState;

fn read(state: &HostState, path: &str) -> Result<Table> {
    // The parser's message would quote a line, which may hold a password.
    fs::read_to_string(state.path(path))?.parse().ok().with_context(|| format!("{path} is not TOML"))
}

pub fn needs_no_imports(state: &HostState) -> bool {
    read(state, CONTAINERD_CONFIG).is_ok_and(|config| !config.contains_key("imports"))
        && disk::entries(state.path(CONTAINERD_DROP_INS)).next().is_none()
}

/// The folder with the images.
pub fn root(state: &HostState) -> String {
    let config = read(state, CONTAINERD_CONFIG).unwrap_or_default();
    config.get("root").and_then(Value::as_str).unwrap_or(CONTAINERD_DIR).to_owned()
}

/// Before 2.1, an import replaces all of each plugin's settings. So the last one has them merged key by key, as later
/// releases do it.
pub fn merge_drop_ins(state: &HostState) -> Result<()> {
    let target = state.path(&format!("{CONTAINERD_MERGED}/merged.toml"));
    disk::remove_file(&target)?;
    let mut drop_ins =
        Vec::from_iter(disk::paths_in(state, CONTAINERD_DROP_INS).into_iter().filter(|path| path.ends_with(".toml")));
    if drop_ins.is_empty() {
        return Ok(());
    }
    drop_ins.sort();
    let mut merged = read(state, CONTAINERD_CONFIG)?;
    merged.retain(|key, _| ["version", "plugins"].contains(&key));
    for path in drop_ins {
        let mut drop_in = read(state, &path)?;
        drop_in.retain(|key, _| key == "plugins");
        lay_over(&mut merged, drop_in);
    }
    fs::create_dir_all(state.path(CONTAINERD_MERGED))?;
    atomic::write(&target, merged.to_string().as_bytes(), 0o600)
}

fn lay_over(base: &mut Table, top: Table) {
    for (key, value) in top {
        match (base.get_mut(&key), value) {
            (Some(Value::Table(below)), Value::Table(above)) => lay_over(below, above),
            (_, value) => drop(base.insert(key, value)),
        }
    }
}
