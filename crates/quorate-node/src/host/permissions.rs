//! Modes and owners, for an audit.

use std::os::unix::fs::MetadataExt;

use anyhow::Result;
use quorate_model::rpc::{Permissions, ReadPermissions};
use serde_json::Value;

use crate::sys::disk::{paths_in, text};
use crate::sys::state::HostState;

/// Links may lead in a circle.
const MOST_FILES: usize = 2000;

pub fn read(
    state: &HostState,
    ReadPermissions { mut paths, trees, encryption_config }: ReadPermissions,
) -> Result<Permissions> {
    let mut waiting = Vec::from_iter(trees);
    while let Some(path) = waiting.pop().filter(|_| paths.len() < MOST_FILES) {
        waiting.extend(paths_in(state, &path));
        paths.insert(path);
    }
    let (users, groups) = (text(state, "/etc/passwd"), text(state, "/etc/group"));
    let name = |list: &str, id: u32| {
        let line = list.lines().find(|line| line.split(':').nth(2) == Some(&id.to_string()));
        line.and_then(|line| line.split(':').next()).map_or(id.to_string(), str::to_owned)
    };
    let entry = |path: String| {
        let file = state.path(&path).metadata().ok()?;
        Some((path, (file.mode() & 0o777, format!("{}:{}", name(&users, file.uid()), name(&groups, file.gid())))))
    };
    let provider = |path: String| {
        let config: Value = serde_saphyr::from_str(&text(state, &path)).ok()?;
        let covers = |name: &Value| ["secrets", "*.", "*.*"].iter().any(|own| name == own);
        let entry = config["resources"]
            .as_array()?
            .iter()
            .find(|entry| entry["resources"].as_array().is_some_and(|all| all.iter().any(covers)))?;
        entry["providers"][0].as_object()?.keys().next().cloned()
    };
    Ok(Permissions {
        files: paths.into_iter().filter_map(entry).collect(),
        encryption_provider: encryption_config.and_then(provider),
    })
}
