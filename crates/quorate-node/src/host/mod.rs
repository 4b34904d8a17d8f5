//! The helper's calls about the host itself: facts, files, services, logs, its API server, and the reset.

pub(crate) mod containers;
mod cri_images;
mod examine;
mod facts;
mod files;
mod images;
mod kernel;
pub(crate) mod kube;
pub(crate) mod lock;
mod logs;
mod metrics;
pub mod pods;
mod policy;
pub mod power;
mod programs;
pub(crate) mod reset;
pub(crate) mod revive;
mod room;
pub(crate) mod services;
mod shell;
pub(crate) mod systemd;
pub(crate) mod upload;

use std::sync::Arc;

use anyhow::Result;
use quorate_core::rpc::host::{CheckHealth, Component};
use quorate_core::rpc::upkeep::{MendRecord, NoteRestore};

use crate::router::Router;
use crate::state::HostState;

pub fn routes(router: &mut Router) {
    router.add_blocking(room::measure);
    router.add_blocking(|state, NoteRestore(restoring)| {
        crate::etcd::local::note(state, |record| record.restoring = restoring)
    });
    router.add_blocking(|state, MendRecord(record)| state.mend_record(record));
    router.add(facts::gather);
    router.add(examine::examine);
    router.add(lock::take);
    router.add_blocking(files::inspect);
    router.add_blocking(files::write_claim);
    router.add_to_finish(files::write);
    router.add_blocking(files::remove);
    router.add_blocking(files::forget_founders);
    router.add_blocking(files::note_runs);
    router.add_blocking(pods::signal);
    router.add_blocking(files::install_daemon);
    router.add_blocking(containers::stop);
    router.add_blocking(containers::mark);
    router.add(kernel::prepare);
    router.add(policy::inspect);
    router.add_to_finish(policy::set);
    router.add_to_finish(services::run);
    router.add_to_finish(services::stop);
    router.add_to_finish(revive::api);
    router.add(images::pull);
    router.add_to_finish(reset::reset);
    router.add(|state, CheckHealth { component }| async move {
        match crate::etcd::control::locate(&state, component) {
            Component::Service(service) => services::health(service).await,
            Component::Container(name) => blocking(&state, move |state| Ok(containers::health(state, &name))).await,
        }
    });
    router.add_blocking(programs::switch);
    power::routes(router);
    logs::routes(router);
    router.add(metrics::read);
    kube::routes(router);
}

pub(crate) async fn blocking<T: Send + 'static>(
    state: &Arc<HostState>,
    work: impl FnOnce(&HostState) -> Result<T> + Send + 'static,
) -> Result<T> {
    let state = state.clone();
    tokio::task::spawn_blocking(move || work(&state)).await?
}

/// The folders of all processes.
pub(crate) fn processes(state: &HostState) -> impl Iterator<Item = (i32, std::path::PathBuf)> {
    crate::disk::entries(state.path("/proc"))
        .filter_map(|entry| Some((entry.file_name().to_str()?.parse().ok()?, entry.path())))
}

#[cfg(test)]
mod fixture {
    use super::HostState;

    /// A host whose file system holds these files.
    pub fn host_with(files: &[(&str, &str)]) -> (tempfile::TempDir, HostState) {
        let root = tempfile::tempdir().unwrap();
        let state = HostState::at(root.path());
        for (path, text) in files {
            std::fs::create_dir_all(state.path(path).parent().unwrap()).unwrap();
            std::fs::write(state.path(path), text).unwrap();
        }
        (root, state)
    }
}
