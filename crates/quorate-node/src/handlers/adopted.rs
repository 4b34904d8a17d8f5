//! The helper's calls about files that another tool put on the host.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use quorate_model::base::{CLUSTER_CA, Secret, Service, yaml};
use quorate_model::observed::Volume;
use quorate_model::rpc::{Fingerprint, Inherited, PointKubelet, ReadInherited, SOCKET, TryServer, WriteInherited};
use quorate_model::stored::FormerServer;
use quorate_shared::{atomic, digest};
use reqwest::{Certificate, Client, StatusCode};
use serde_json::Value;

use crate::handlers::router::Router;
use crate::sys::state::HostState;
use crate::sys::{disk, systemd};

const MAX_FILE_BYTES: u64 = 1 << 20;
const MAX_FILES: usize = 500;

pub fn routes(router: &mut Router) {
    router.add_blocking(fingerprint);
    router.add_blocking(read);
    router.add_blocking(write);
    router.add_blocking(point_kubelet);
    router.add(try_server);
}

fn fingerprint(state: &HostState, Fingerprint { paths, mounts }: Fingerprint) -> Result<BTreeMap<String, String>> {
    let (mut digests, mut open) = (BTreeMap::new(), Vec::from_iter(paths));
    while let Some(path) = open.pop() {
        let Some(file) = fs::metadata(state.path(&path)).ok().filter(|_| !digests.contains_key(&path)) else {
            continue;
        };
        ensure!(digests.len() < MAX_FILES, "the control plane names over {MAX_FILES} files");
        if file.file_type().is_socket() {
            digests.insert(path, SOCKET.to_owned());
        } else if file.is_file() {
            let hash = digest::sha256_of(&state.path(&path)).with_context(|| format!("cannot read {path}"))?;
            if file.len() <= MAX_FILE_BYTES && !mounts.is_empty() {
                open.extend(named_in(&fs::read_to_string(state.path(&path)).unwrap_or_default(), &path, &mounts));
            }
            digests.insert(path, hash);
        }
    }
    Ok(digests)
}

/// The host's paths for those values of a configuration file that may be paths: absolute, or beside the file.
fn named_in(text: &str, file: &str, mounts: &[Volume]) -> Vec<String> {
    fn strings<'a>(value: &'a Value, found: &mut Vec<&'a str>) {
        match value {
            Value::String(text) => found.push(text),
            Value::Array(items) => items.iter().for_each(|item| strings(item, found)),
            Value::Object(fields) => fields.values().for_each(|field| strings(field, found)),
            _ => {}
        }
    }
    let document = serde_saphyr::from_str::<Value>(text).ok().filter(Value::is_object).unwrap_or_default();
    let mut values = Vec::new();
    strings(&document, &mut values);
    let on_host = |value: &str| {
        let path = Path::new(value.trim_start_matches("unix://"));
        let through =
            |mount: &Volume| Some(Path::new(&mount.host_path).join(path.strip_prefix(&mount.mount_path).ok()?));
        let path = match path.is_absolute() {
            true => mounts
                .iter()
                .filter(|mount| through(mount).is_some())
                .max_by_key(|mount| mount.mount_path.len())
                .and_then(through)?,
            false => Path::new(file).with_file_name(path),
        };
        Some(path.components().collect::<std::path::PathBuf>().to_str()?.to_owned())
    };
    values
        .into_iter()
        .filter(|value| value.len() < 256 && value.contains(['.', '/']) && !value.contains(".."))
        .filter_map(on_host)
        .collect()
}

fn read(state: &HostState, ReadInherited { paths }: ReadInherited) -> Result<BTreeMap<String, Inherited>> {
    let one = |path: &String| {
        let file = fs::metadata(state.path(path))?;
        ensure!(file.len() <= MAX_FILE_BYTES, "it is over {} MiB: copy it yourself", MAX_FILE_BYTES >> 20);
        let base64 = Secret::new(BASE64_STANDARD.encode(fs::read(state.path(path))?));
        // A file may be private only through a folder above it, which the joiner gets with the usual mode.
        let is_closed = |folder: &Path| {
            fs::metadata(state.path(&folder.to_string_lossy())).is_ok_and(|own| own.permissions().mode() & 0o001 == 0)
        };
        let mask = if Path::new(path).ancestors().skip(1).any(is_closed) { 0o700 } else { 0o777 };
        Ok(Inherited { mode: file.permissions().mode() & mask, base64 })
    };
    paths
        .into_iter()
        .map(|path| Ok((path.clone(), one(&path).with_context(|| format!("cannot read {path}"))?)))
        .collect()
}

fn write(state: &HostState, WriteInherited { files }: WriteInherited) -> Result<()> {
    for (path, file) in files.iter().filter(|(path, _)| !state.path(path).exists()) {
        let bytes = BASE64_STANDARD.decode(file.base64.expose()).ok().with_context(|| format!("{path} was garbled"))?;
        state.write_owned(path, &bytes, file.mode, None)?;
    }
    Ok(())
}

fn point_kubelet(state: &HostState, PointKubelet { path, server }: PointKubelet) -> Result<String> {
    let (text, former) = pointed(state, &path, &server)?;
    state.update_record(|record| {
        record.stale.insert(Service::Kubelet);
        if !record.owned.files.contains(&path) {
            record.former_server.get_or_insert(FormerServer { kubeconfig: path.clone(), server: former.clone() });
        }
    })?;
    atomic::write(&state.path(&path), text.as_bytes(), 0o600)?;
    Ok(former)
}

/// The kubeconfig with this server, and the one that it has now. No cause is given, since a parser would quote the key.
fn pointed(state: &HostState, path: &str, server: &str) -> Result<(String, String)> {
    let text = fs::read_to_string(state.path(path)).with_context(|| format!("cannot read {path}"))?;
    let edit = || {
        let mut config: Value = serde_saphyr::from_str(&text).ok()?;
        let former = std::mem::replace(config.pointer_mut("/clusters/0/cluster/server")?, server.into());
        Some((yaml::to_string(&config), former.as_str()?.to_owned()))
    };
    edit().with_context(|| format!("{path} is not a usable kubeconfig"))
}

/// Before the daemon goes, a kubelet that is not Quorate's gets its own server back.
pub(crate) async fn restore_kubelet(state: &HostState, former: Option<&FormerServer>) -> Result<()> {
    let Some(FormerServer { kubeconfig, server }) = former.filter(|former| state.path(&former.kubeconfig).exists())
    else {
        return Ok(());
    };
    atomic::write(&state.path(kubeconfig), pointed(state, kubeconfig, server)?.0.as_bytes(), 0o600)?;
    systemd::systemctl(&["try-restart"], Service::Kubelet.units()).await.map(drop)
}

async fn try_server(state: Arc<HostState>, TryServer { server }: TryServer) -> Result<Option<String>> {
    let authority = disk::read(&state, CLUSTER_CA)?;
    let client =
        Client::builder().http1_only().no_proxy().tls_certs_only(Certificate::from_pem_bundle(&authority)?).build()?;
    Ok(match client.get(format!("{server}/readyz")).timeout(Duration::from_secs(5)).send().await {
        // A cluster may refuse anonymous requests.
        Ok(answer) if [StatusCode::OK, StatusCode::UNAUTHORIZED, StatusCode::FORBIDDEN].contains(&answer.status()) => {
            None
        }
        Ok(answer) => Some(answer.status().to_string()),
        Err(error) => Some(anyhow::Error::from(error).root_cause().to_string()),
    })
}

#[cfg(test)]
mod tests {
    use quorate_model::base::Role;
    use quorate_model::cluster::Maker;
    use quorate_model::stored::Record;
    use quorate_model::testing;

    use super::*;

    fn adopted_host(files: &[(&str, &str)]) -> (tempfile::TempDir, HostState) {
        let (root, state) = crate::host::fixture::host_with(files);
        let mut claim = testing::record(&testing::host(1, &[Role::Worker])).claim;
        claim.settings.adopted_from = Some(Maker::Kubeadm);
        state.mark_locked();
        state.replace_record(|_| Ok(Record::new(claim, None))).unwrap();
        (root, state)
    }

    #[test]
    fn files_that_a_named_file_names_are_found_through_the_mounts() {
        let admission =
            "plugins: [{name: a.b, path: limits.yaml}, {kubeConfigFile: /in/hook.conf}, {path: /etc/shadow}]";
        let (_root, state) = adopted_host(&[
            ("/srv/k/admission.yaml", admission),
            ("/srv/k/limits.yaml", "self: limits.yaml"),
            ("/srv/k/hook.conf", "users: [{user: {client-key: /in/keys/hook.key}}]"),
            ("/srv/k/keys/hook.key", "secret"),
            ("/srv/k/unnamed.key", "secret"),
            ("/etc/shadow", "not mounted"),
        ]);
        let mounts = vec![Volume { host_path: "/srv/k".into(), mount_path: "/in".into(), ..Volume::default() }];
        let paths = ["/srv/k/admission.yaml".to_owned(), "/srv/k/absent".to_owned(), "/srv/k".to_owned()].into();
        let found = fingerprint(&state, Fingerprint { paths, mounts }).unwrap();
        let names: Vec<_> = found.keys().map(|path| path.trim_start_matches("/srv/k/")).collect();
        assert_eq!(names, ["admission.yaml", "hook.conf", "keys/hook.key", "limits.yaml"]);
    }

    #[test]
    fn a_file_in_a_closed_folder_stays_private() {
        let (_root, state) = adopted_host(&[("/closed/keys/a", ""), ("/open/keys/a", "")]);
        let modes = [("/", 0o755), ("/closed", 0o750), ("/open", 0o755), ("/open/keys", 0o755)];
        for (path, mode) in modes.into_iter().chain([("/closed/keys/a", 0o644), ("/open/keys/a", 0o644)]) {
            fs::set_permissions(state.path(path), fs::Permissions::from_mode(mode)).unwrap();
        }
        let paths = ["/closed/keys/a", "/open/keys/a"].map(str::to_owned).into();
        let copies = read(&state, ReadInherited { paths }).unwrap();
        assert_eq!(Vec::from_iter(copies.values().map(|file| file.mode)), [0o600, 0o644]);
    }

    #[test]
    fn a_file_of_theirs_is_changed_without_becoming_quorates() {
        let kubeconfig = "clusters: [{cluster: {server: 'https://a:6443'}}]\nusers: [{user: {client-key-data: k}}]";
        let (_root, state) = adopted_host(&[("/etc/k/kubelet.conf", kubeconfig), ("/etc/k/pod.yaml", "a")]);
        for server in ["https://b:1", "https://c:1"] {
            point_kubelet(&state, PointKubelet { path: "/etc/k/kubelet.conf".into(), server: server.into() }).unwrap();
        }
        let text = fs::read_to_string(state.path("/etc/k/kubelet.conf")).unwrap();
        assert!(text.contains("server: https://c:1") && text.contains("client-key-data: k"), "{text}");
        let copy = read(&state, ReadInherited { paths: ["/etc/k/pod.yaml".to_owned()].into() }).unwrap();
        let files = copy.into_values().map(|file| ("/etc/k/copy.yaml".to_owned(), file)).collect();
        write(&state, WriteInherited { files }).unwrap();
        state.write_owned("/etc/k/pod.yaml", b"b", 0o600, None).unwrap();
        let record = state.record().unwrap().unwrap();
        assert_eq!(Vec::from_iter(record.owned.files), ["/etc/k/copy.yaml"]);
        assert_eq!(record.former_server.unwrap().server, "https://a:6443");
        assert_eq!(fs::read_to_string(state.path("/etc/k/copy.yaml")).unwrap(), "a");
    }
}
