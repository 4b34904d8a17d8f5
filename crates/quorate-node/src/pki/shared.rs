//! The keys that all control planes share, and the founding that makes them.

use std::collections::BTreeMap;
use std::thread;

use anyhow::{Context, Result, anyhow, ensure};
use quorate_model::base::{Authority, PKI_DIR, Secret, shared_key_names};
use quorate_model::rpc::{FoundCluster, FoundWithAuthorities, ReadSharedKeys, WriteSharedKeys};
use quorate_model::stored::Record;
use quorate_shared::{atomic, digest};
use rcgen::KeyPair;

use super::{PRIVATE, PUBLIC, issue, paths, read, read_if_present};
use crate::sys::state::HostState;

type Keys = BTreeMap<String, Secret>;

pub(crate) fn found(state: &HostState, found: FoundCluster) -> Result<()> {
    found_with(state, FoundWithAuthorities { found, keys: Keys::new(), restoring: None })
}

pub(crate) fn found_with(state: &HostState, request: FoundWithAuthorities) -> Result<()> {
    let FoundWithAuthorities { found: call, keys: supplied, restoring } = request;
    state.replace_record(|record| match record {
        Some(record) => {
            let (own, wanted) = (&record.claim.cluster, &call.claim.cluster);
            ensure!(own == wanted, "the host already belongs to another cluster: {} ({})", own.name, own.id);
            Ok(record)
        }
        None => {
            if let Some(name) = hashes(state)?.keys().next() {
                anyhow::bail!("{PKI_DIR}/{name} is left from another cluster: move it away, or adopt that cluster");
            }
            let keys = generate()?.into_iter().chain(supplied).collect();
            Ok(Record { pending_keys: Some(keys), restoring, ..Record::new(call.claim, Some(call.founders)) })
        }
    })?;
    if let Some(keys) = state.record()?.and_then(|record| record.pending_keys) {
        write_keys(state, WriteSharedKeys { keys })?;
        state.update_record(|record| record.pending_keys = None)?;
    }
    Ok(())
}

pub(super) fn generate() -> Result<Keys> {
    let authorities =
        [(Authority::Cluster, "kubernetes"), (Authority::FrontProxy, "front-proxy-ca"), (Authority::Etcd, "etcd-ca")];
    // On a small board each key takes a second or more.
    let making = authorities.map(|authority| (authority, thread::spawn(issue::key)));
    let accounts = issue::key()?;
    let mut keys = vec![("sa.key".into(), accounts.serialize_pem()), ("sa.pub".into(), accounts.public_key_pem())];
    for ((authority, name), thread) in making {
        let key: KeyPair = thread.join().map_err(|_| anyhow!("making the key of {name} crashed"))??;
        keys.push((format!("{}.crt", authority.stem()), issue::authority(name, &key)?));
        keys.push((format!("{}.key", authority.stem()), key.serialize_pem()));
    }
    Ok(keys.into_iter().map(|(name, text)| (name, Secret::new(text))).collect())
}

pub(crate) fn read_keys(state: &HostState, call: ReadSharedKeys) -> Result<Keys> {
    call.names.into_iter().map(|name| Ok((name.clone(), Secret::new(read(state, &path_of(state, &name)?)?)))).collect()
}

pub(crate) fn write_keys(state: &HostState, call: WriteSharedKeys) -> Result<()> {
    // Everything is compared first, so that a refusal leaves no mixture of two clusters' keys.
    let mut missing = Vec::new();
    for (name, key) in &call.keys {
        let path = path_of(state, name)?;
        match read_if_present(state, &path)? {
            None => missing.push((path, key, if name.ends_with(".crt") { PUBLIC } else { PRIVATE })),
            Some(present) => ensure!(
                present == key.expose(),
                "{path} differs from the cluster's and is not replaced: if another cluster left it, move it away"
            ),
        }
    }
    state.own(&missing.iter().map(|(path, ..)| path.as_str()).collect::<Vec<_>>(), None)?;
    for (path, key, mode) in missing {
        atomic::write(&state.path(&path), key.expose().as_bytes(), mode)?;
    }
    Ok(())
}

pub(super) fn hashes(state: &HostState) -> Result<BTreeMap<String, String>> {
    let mut hashes = BTreeMap::new();
    for name in shared_key_names() {
        let path = path_of(state, name)?;
        if state.path(&path).exists() {
            let hash = digest::sha256_of(&state.path(&path)).with_context(|| format!("cannot read {path}"))?;
            hashes.insert(name.to_owned(), hash);
        }
    }
    Ok(hashes)
}

pub(super) fn path_of(state: &HostState, name: &str) -> Result<String> {
    ensure!(shared_key_names().any(|known| known == name), "{name:?} is not one of the shared keys");
    Ok(paths::shared(state, name))
}
