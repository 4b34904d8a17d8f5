//! Stores and inspects a host's own certificates. Each one comes into force by a rename.

use quorate_model::rpc::MakeNextKeys;
use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::{Context, Result};
use quorate_model::base::{Credential, Issued, KUBELET_CLIENT, Secret, Service, StaticPod, Storage};
use quorate_model::observed::KeyPair;
use quorate_model::rpc::{InstallCredential, MakeKey};
use quorate_shared::{atomic, x509};
use time::OffsetDateTime;

use super::kubeconfig::Kubeconfig;
use super::{PRIVATE, PUBLIC, issue, paths, read, read_if_present};
use crate::sys::disk::remove_file;
use crate::sys::state::HostState;

/// Where the key waits for its certificate. A pair's key stays there; any other moves in with its certificate.
fn key_path(storage: &Storage) -> String {
    match storage {
        Storage::Pair { stem } => KeyPair::at(stem).key,
        Storage::Kubeconfig { path, .. } => format!("{path}.next-key"),
        Storage::Kubelet => format!("{KUBELET_CLIENT}.next-key"),
    }
}

/// Where a pair's next key waits.
fn next_key_path(storage: &Storage) -> String {
    format!("{}.next-key", key_path(storage))
}

pub(crate) fn make_next_keys(state: &HostState, MakeNextKeys(all): MakeNextKeys) -> Result<()> {
    all.iter().try_for_each(|own| key_at(state, &next_key_path(&own.storage), own).map(drop))
}

pub(crate) fn make_key(state: &HostState, MakeKey { credential }: MakeKey) -> Result<String> {
    let next = Some(next_key_path(&credential.storage)).filter(|path| state.path(path).exists());
    key_at(state, &next.unwrap_or_else(|| key_path(&credential.storage)), &credential)
}

/// Gives its public half.
fn key_at(state: &HostState, path: &str, credential: &Credential) -> Result<String> {
    if let Some(key) = read_if_present(state, path)?.and_then(|text| x509::private_key(&text).ok()) {
        return Ok(key.public_key_pem());
    }
    let key = issue::key_for(&credential.profile)?;
    state.write_owned(path, key.serialize_pem().as_bytes(), PRIVATE, None)?;
    Ok(key.public_key_pem())
}

pub(crate) fn install(state: &HostState, call: InstallCredential) -> Result<()> {
    let InstallCredential { credential, certificate, stale } = call;
    let waiting = key_path(&credential.storage);
    // When this call is repeated, the key has moved in already.
    let key = match read_if_present(state, &waiting)? {
        Some(key) => Secret::new(key),
        None => load(state, &credential.storage)?.with_context(|| format!("{waiting} is missing"))?.key,
    };
    let authority = read(state, &paths::authority(state, credential.authority).certificate)?;
    let next = next_key_path(&credential.storage);
    if let Storage::Pair { stem } = &credential.storage
        && read_if_present(state, &next)?.is_some_and(|key| x509::verify(&certificate, &key, &authority).is_ok())
    {
        // Servers read the two files at any moment, so nothing comes between the two renames.
        let path = KeyPair::at(stem).certificate;
        let staged = format!("{path}.next");
        state.write_owned(&staged, certificate.as_bytes(), PUBLIC, stale)?;
        let [from_key, to_key, from, to] = [&next, &waiting, &staged, &path].map(|path| state.path(path));
        fs::rename(from_key, to_key)
            .and_then(|()| fs::rename(from, to))
            .with_context(|| format!("cannot write {path}"))?;
        return state.update_record(|record| record.owned.files.retain(|path| ![&next, &staged].contains(&path)));
    }
    x509::verify(&certificate, key.expose(), &authority)
        .with_context(|| format!("cannot install the certificate for {}", credential.name))?;

    match credential.storage {
        Storage::Pair { stem } => {
            return state.write_owned(&KeyPair::at(&stem).certificate, certificate.as_bytes(), PUBLIC, stale);
        }
        Storage::Kubeconfig { path, server } => {
            let reads_it = |pod: &StaticPod| {
                pod.kubeconfig() == Some(&credential.name) && state.path(&pod.manifest_path()).exists()
            };
            state.update_record(|record| record.stale_pods.extend(StaticPod::ALL.into_iter().filter(reads_it)))?;
            let user = &credential.profile.common_name;
            let config = Kubeconfig { server, authority, certificate, key };
            let text = config.to_text("kubernetes", user, &format!("{user}@kubernetes"));
            state.write_owned(&path, text.expose().as_bytes(), PRIVATE, stale)?;
        }
        Storage::Kubelet => install_for_kubelet(state, &certificate, &key, stale)?,
    }
    remove_file(&state.path(&waiting))?;
    state.update_record(|record| record.owned.files.retain(|path| *path != waiting))
}

/// As the kubelet's own rotation does it: a dated file, and a link to that.
fn install_for_kubelet(state: &HostState, certificate: &str, key: &Secret, stale: Option<Service>) -> Result<()> {
    let now = OffsetDateTime::now_utc();
    let stamp = format!("{}-{:02}-{:02}-{:02}", now.date(), now.hour(), now.minute(), now.second());
    let dated = KUBELET_CLIENT.replace("current", &stamp);
    state.own(&[&dated, KUBELET_CLIENT], stale)?;
    let both = format!("{}\n{}", certificate.trim_end(), key.expose());
    atomic::write(&state.path(&dated), both.as_bytes(), PRIVATE)?;

    let link = state.path(KUBELET_CLIENT);
    let staged = atomic::staging_path(&link);
    remove_file(&staged)?;
    let point = || {
        symlink(Path::new(&dated).file_name().unwrap_or_default(), &staged)?;
        fs::rename(&staged, &link)?;
        link.parent().map_or(Ok(()), |folder| File::open(folder)?.sync_all())
    };
    point().with_context(|| format!("cannot write {KUBELET_CLIENT}"))
}

/// Gives nothing for a credential that is missing or unusable.
pub(super) fn inspect(state: &HostState, wanted: &Credential) -> Result<Option<Issued>> {
    let authority = read_if_present(state, &paths::authority(state, wanted.authority).certificate)?;
    let (Some(stored), Some(authority)) = (load(state, &wanted.storage)?, authority) else { return Ok(None) };
    if stored.trusted.is_some_and(|trusted| !x509::trusts_the_same(&trusted, &authority)) {
        return Ok(None);
    }
    let issued = x509::verify(&stored.certificate, stored.key.expose(), &authority).ok();
    Ok(issued.map(|issued| Issued { server: stored.server, ..issued }))
}

struct Stored {
    certificate: String,
    key: Secret,
    /// A kubeconfig's server, and the CA that it trusts for it.
    server: Option<String>,
    trusted: Option<String>,
}

fn load(state: &HostState, storage: &Storage) -> Result<Option<Stored>> {
    let bare = |(certificate, key)| Stored { certificate, key: Secret::new(key), server: None, trusted: None };
    Ok(match storage {
        Storage::Pair { stem } => {
            let certificate = read_if_present(state, &KeyPair::at(stem).certificate)?;
            certificate.zip(read_if_present(state, &key_path(storage))?).map(bare)
        }
        Storage::Kubeconfig { path, .. } => {
            let config = read_if_present(state, path)?.and_then(|text| Kubeconfig::parse(&text));
            config.map(|Kubeconfig { server, authority, certificate, key }| Stored {
                certificate,
                key,
                server: Some(server),
                trusted: Some(authority),
            })
        }
        Storage::Kubelet => read_if_present(state, KUBELET_CLIENT)?.map(|both| bare((both.clone(), both))),
    })
}
