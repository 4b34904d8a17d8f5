//! Ends the pods of a stopped kubelet. It goes through runc, so containerd need not run.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use futures::{StreamExt, stream};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use quorate_model::base::CONTAINERD_SOCKET;
use quorate_shared::command;

use super::trees;
use crate::runtime::containers::BUNDLES;
use crate::runtime::images;
use crate::sys::disk::{entries, names_in, remove_file};
use crate::sys::state::HostState;
use crate::sys::{blocking, processes, systemd};

const RUNC_STATE: &str = "/run/containerd/runc/k8s.io";
const SANDBOX_STATE: &str = "/run/containerd/io.containerd.grpc.v1.cri";
const NETWORK_NAMESPACES: &str = "/run/netns";
const AT_ONCE: usize = 8;

pub async fn remove(state: &Arc<HostState>, owns_containerd: bool) -> Result<()> {
    let ids = names_in(&state.path(RUNC_STATE));
    let delete = |id: String| async move {
        // Stopping the slice below ends whatever runc could not.
        command::run("runc", &["--root", RUNC_STATE, "delete", "--force", &id]).await.ok();
    };
    stream::iter(ids).for_each_concurrent(AT_ONCE, delete).await;
    if systemd::show(&["kubepods.slice"]).await?.iter().any(|slice| slice.active) {
        systemd::systemctl(&["stop"], &["kubepods.slice"]).await?;
    }
    if !owns_containerd {
        // Its data stays, so it has to be told. If it is stopped, it finds the containers dead at its next start.
        for id in images::ctr(&["containers", "list", "--quiet"]).await.unwrap_or_default().lines() {
            images::ctr(&["tasks", "delete", "--force", id]).await.ok();
            images::ctr(&["containers", "delete", id]).await.ok();
        }
    }
    let clean_up = move |state: &HostState| {
        kill_shims(state);
        if owns_containerd {
            [BUNDLES, RUNC_STATE, SANDBOX_STATE].iter().try_for_each(|tree| trees::remove(&state.path(tree)))?;
        }
        remove_network_namespaces(state)
    };
    blocking(state, clean_up).await
}

fn kill_shims(state: &HostState) {
    let pid_namespace = |process: &Path| fs::read_link(process.join("ns/pid")).ok();
    let own = pid_namespace(&state.path("/proc/self"));
    for (pid, process) in processes(state) {
        // Another cluster may run in containers on this host.
        if is_pod_shim(&fs::read(process.join("cmdline")).unwrap_or_default()) && pid_namespace(&process) == own {
            kill(Pid::from_raw(pid), Signal::SIGKILL).ok();
        }
    }
}

fn is_pod_shim(command_line: &[u8]) -> bool {
    let line = String::from_utf8_lossy(command_line);
    let words: Vec<&str> = line.split('\0').collect();
    let has = |flag: [&str; 2]| words.windows(2).any(|pair| pair == flag);
    words[0].rsplit('/').next().is_some_and(|program| program.starts_with("containerd-shim"))
        && has(["-namespace", "k8s.io"])
        && has(["-address", CONTAINERD_SOCKET])
}

/// Podman names its namespaces alike, but those still have processes.
fn remove_network_namespaces(state: &HostState) -> Result<()> {
    let identity = |path: &Path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    let in_use: HashSet<_> = processes(state).filter_map(|(_, process)| identity(&process.join("ns/net"))).collect();
    let named = entries(state.path(NETWORK_NAMESPACES))
        .filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"cni-"));
    for path in named.map(|entry| entry.path()).filter(|path| identity(path).is_none_or(|id| !in_use.contains(&id))) {
        // An earlier try may have come this far. If it is still mounted, removing it fails.
        trees::detach(&path).ok();
        remove_file(&path)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dockers_and_other_distributions_shims_are_spared() {
        let is = |line: &str| is_pod_shim(line.replace(' ', "\0").as_bytes());
        let shim =
            "/usr/local/bin/containerd-shim-runc-v2 -namespace k8s.io -id 1 -address /run/containerd/containerd.sock ";
        assert!(is(shim));
        assert!(!is(&shim.replace("k8s.io", "moby")));
        assert!(!is(&shim.replace("/run/", "/run/k3s/")));
        assert!(!is(&format!("grep {shim}")) && !is(""));
    }
}
