//! Takes a host back to what it was. Each part can be repeated, and the record goes last, so a killed reset resumes.

mod firewall;
mod pods;
mod trees;

use std::fs;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use quorate_model::base::{NODE_TREES, RECORD, STATE_DIR, Service, UNIT_DIR};
use quorate_model::cluster::addons::hosts::{Leftovers, leftovers};
use quorate_model::rpc::Reset;
use quorate_model::stored::Owned;
use quorate_shared::atomic;

use crate::handlers::adopted;
use crate::host::policy;
use crate::sys::disk::{entries, remove_file};
use crate::sys::state::{HostState, check_ownable};
use crate::sys::{blocking, systemd};

pub async fn reset(state: Arc<HostState>, _: Reset) -> Result<()> {
    state.require_lock()?;
    if let Some(record) = state.record()? {
        adopted::restore_kubelet(&state, record.former_server.as_ref()).await?;
        let owned = record.owned;
        stop_everything(&state, &owned).await?;
        if owned.services.contains(&Service::Kubelet) {
            // What the pods of a pod network put on the host would otherwise pass for another installation's.
            let Leftovers { paths, interfaces } = leftovers(&record.claim.settings);
            paths.iter().try_for_each(|path| remove_file(&state.path(path)))?;
            for interface in interfaces {
                firewall::delete_interface(interface).await?;
            }
        }
        policy::undo(&state, &owned).await?;
        blocking(&state, move |state| remove_owned(state, &owned)).await?;
        systemd::reload().await?;
    }
    blocking(&state, forget).await
}

async fn stop_everything(state: &Arc<HostState>, owned: &Owned) -> Result<()> {
    let owns = |service| owned.services.contains(&service);
    let stop = async |service: Service| {
        // Someone may have started a unit that Quorate had only written.
        let wrote_unit = service.units().iter().any(|unit| owned.files.contains(&format!("{}/{unit}", UNIT_DIR)));
        if owns(service) || wrote_unit {
            systemd::stop_and_disable(service).await?;
            systemd::systemctl(&["reset-failed"], service.units()).await.ok();
        }
        anyhow::Ok(())
    };
    stop(Service::Kubelet).await?;
    crate::virtual_ip::kube_vip::remove(state).await?;
    stop(Service::Containerd).await?;
    if owns(Service::Kubelet) {
        pods::remove(state, owns(Service::Containerd)).await?;
    }
    // After the pods, since etcd waits for an API server's open watches before it exits.
    stop(Service::Etcd).await?;
    crate::etcd::recovery::forget(state).await?;
    stop(Service::Quorate).await?;
    if owns(Service::Quorate) {
        crate::network::pods::remove_all(state).await?;
    }
    if owns(Service::Kubelet) {
        firewall::remove().await?;
    }
    Ok(())
}

fn remove_owned(state: &HostState, owned: &Owned) -> Result<()> {
    owned.trees.iter().chain(&owned.files).try_for_each(|path| check_ownable(path))?;
    for tree in &owned.trees {
        if NODE_TREES.contains(&tree.as_str()) || Path::new(tree).starts_with(STATE_DIR) {
            trees::remove(&state.path(tree))?;
        } else {
            // The user chose this folder for etcd or containerd, and may keep more in it.
            let folder = state.path(tree);
            crate::etcd::DATA_ENTRIES.iter().try_for_each(|entry| trees::remove(&folder.join(entry)))?;
            let is_containerds = |name: &str| name.starts_with("io.containerd.") || name == "tmpmounts";
            let mut of_containerd =
                crate::sys::disk::entries(&folder).filter(|entry| is_containerds(&entry.file_name().to_string_lossy()));
            of_containerd.try_for_each(|entry| trees::remove(&entry.path()))?;
            fs::remove_dir(&folder).ok();
        }
    }
    for file in owned.files.iter().map(|file| state.path(file)) {
        remove_file(&atomic::staging_path(&file))?;
        remove_file(&file)?;
    }
    // Children sort after their parents. A folder that is not empty holds someone else's files.
    for folder in owned.folders.iter().rev() {
        fs::remove_dir(state.path(folder)).ok();
    }
    Ok(())
}

fn forget(state: &HostState) -> Result<()> {
    let (folder, record) = (state.path(STATE_DIR), state.path(RECORD));
    for entry in entries(&folder).filter(|entry| entry.path() != record) {
        let is_folder = entry.file_type().is_ok_and(|kind| kind.is_dir());
        if is_folder { trees::remove(&entry.path()) } else { remove_file(&entry.path()) }?;
    }
    // Otherwise a power cut could bring back files that no record owns.
    if record.exists() {
        nix::unistd::syncfs(fs::File::open(&folder)?)?;
    }
    remove_file(&record)?;
    fs::remove_dir(folder).ok();
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_owned_goes_however_often_it_is_run() {
        let kept = ["/etc/kubernetes/notes.txt", "/srv/etcd/notes.txt", "/var/lib/etcd-backup/db", "/data/volume/file"];
        let gone = [
            "/etc/kubernetes/pki/ca.key",
            "/etc/kubernetes/pki/.sa.key.quorate-new",
            "/var/lib/etcd/member/wal",
            "/srv/etcd/member/wal",
            RECORD,
        ];
        let files: Vec<_> = kept.iter().chain(&gone).map(|&path| (path, "")).collect();
        let (_root, state) = crate::host::fixture::host_with(&files);
        std::os::unix::fs::symlink(state.path("/data/volume"), state.path("/var/lib/etcd/member/link")).unwrap();
        let set = |paths: &[&str]| paths.iter().map(|&path| path.to_owned()).collect();
        let owned = Owned {
            files: set(&["/etc/kubernetes/pki/ca.key", "/etc/kubernetes/pki/sa.key"]),
            folders: set(&["/etc/kubernetes", "/etc/kubernetes/pki"]),
            trees: set(&["/var/lib/etcd", "/srv/etcd", "/var/lib/kubelet"]),
            ..Owned::default()
        };
        for _ in 0..2 {
            remove_owned(&state, &owned).unwrap();
            forget(&state).unwrap();
            assert!(kept.iter().all(|path| state.path(path).exists()));
            assert!(
                !["/etc/kubernetes/pki", "/var/lib/etcd", "/srv/etcd/member", STATE_DIR]
                    .iter()
                    .any(|path| state.path(path).exists())
            );
        }
        for tree in ["/", "/data", "/var/lib/../../data", "data/volume"] {
            assert!(remove_owned(&state, &Owned { trees: set(&[tree]), ..Owned::default() }).is_err(), "{tree}");
        }
    }
}
