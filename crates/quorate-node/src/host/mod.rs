//! The helper's calls about the host itself: facts, files, services, logs, its API server, and the reset.

pub(crate) mod examine;
pub(crate) mod facts;
pub(crate) mod files;
pub(crate) mod kube;
pub(crate) mod logs;
pub(crate) mod metrics;
pub mod permissions;
pub(crate) mod policy;
pub mod power;
pub(crate) mod programs;
pub(crate) mod room;
pub(crate) mod services;

#[cfg(test)]
pub mod fixture {
    use crate::sys::state::HostState;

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
pub(crate) mod trial;
