//! Reads the host's configuration to learn its secrets, so that they are hidden before anything leaves the host.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;

use quorate_model::base::{DAEMON_CONFIG, KUBERNETES_DIR, MANIFEST_DIR};
use quorate_model::observed::redact::Redactor;

use crate::sys::disk::paths_in;
use crate::sys::state::HostState;

const MAX_FILE_BYTES: u64 = 1 << 20;
const FILES: [&str; 12] = [
    DAEMON_CONFIG,
    "/etc/containerd/config.toml",
    "/etc/default/kubelet",
    "/etc/etcd.env",
    "/etc/kubernetes/kubelet-config.yaml",
    "/etc/kubernetes/kubelet.env",
    "/etc/sysconfig/kubelet",
    "/etc/systemd/system/containerd.service",
    "/etc/systemd/system/etcd.service",
    "/etc/systemd/system/kubelet.service",
    "/var/lib/kubelet/config.yaml",
    "/var/lib/kubelet/kubeadm-flags.env",
];
const FOLDERS: [&str; 5] = [
    MANIFEST_DIR,
    "/etc/systemd/system/containerd.service.d",
    "/etc/systemd/system/etcd.service.d",
    "/etc/systemd/system/kubelet.service.d",
    "/usr/lib/systemd/system/kubelet.service.d",
];
/// The API server's flags that name a file of secrets.
const SECRET_FILES: [&str; 7] = [
    "--encryption-provider-config=",
    "--token-auth-file=",
    "--basic-auth-file=",
    "--audit-webhook-config-file=",
    "--authentication-token-webhook-config-file=",
    "--authorization-webhook-config-file=",
    "--admission-control-config-file=",
];

/// What hides the host's secrets, and its configuration files without them.
pub fn read(state: &HostState) -> (Redactor, BTreeMap<String, String>) {
    let in_folders = FOLDERS.iter().flat_map(|folder| paths_in(state, folder));
    let (variables, own): (Vec<_>, Vec<_>) =
        paths_in(state, "/etc/quorate").into_iter().partition(|path| path.ends_with(".env"));
    let shown = FILES.map(str::to_owned).into_iter().chain(in_folders).chain(variables);
    let shown =
        shown.filter(|path| !path.starts_with(MANIFEST_DIR) || path.ends_with(".yaml") || path.ends_with(".yml"));
    let shown: BTreeMap<String, String> = shown.filter_map(|path| Some((path.clone(), text(state, &path)?))).collect();

    let mut redactor = Redactor::default();
    let words = shown.values().flat_map(|text| text.split([' ', '\n', '"', '\'', ',', ']']));
    let named = words.filter_map(|word| SECRET_FILES.iter().find_map(|flag| word.strip_prefix(flag)));
    let kubeconfigs = paths_in(state, KUBERNETES_DIR).into_iter().filter(|path| path.ends_with(".conf"));
    let registries = paths_in(state, "/etc/containerd/certs.d").into_iter().map(|folder| folder + "/hosts.toml");
    let logins = own.into_iter().filter(|path| !path.ends_with(".crt") && !path.ends_with(".key"));
    let logins = logins.chain(["/var/lib/kubelet/config.json".to_owned()]);
    for path in named.map(str::to_owned).chain(kubeconfigs).chain(registries).chain(logins) {
        for line in text(state, &path).unwrap_or_default().lines() {
            match line.split_once(',') {
                // A file of tokens or passwords has one at the start of each line.
                Some((first, _)) if !first.contains([':', '=', ' ']) => redactor.learn(first),
                // A kubeconfig's certificates and keys are told by their shape.
                _ if line.contains("-data: ") => {}
                _ => redactor.learn_line(line),
            }
        }
    }
    // A later file may name a secret that an earlier one holds bare.
    let mut once: BTreeMap<String, String> =
        shown.into_iter().map(|(path, text)| (path.clone(), redactor.file(&path, &text))).collect();
    once.values_mut().for_each(|text| *text = redactor.hide_known(text));
    (redactor, once)
}

fn text(state: &HostState, path: &str) -> Option<String> {
    let mut bytes = Vec::new();
    File::open(state.path(path)).ok()?.take(MAX_FILE_BYTES).read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use quorate_model::base::ETCD_ENV;
    use quorate_model::rpc::Component;

    use super::*;

    #[tokio::test]
    async fn nothing_that_is_planted_on_a_host_leaves_it() {
        let manifest = "spec:\n  containers:\n  - command:\n    - kube-apiserver\n    - --oidc-client-secret=planted-flag\n    \
                        - --encryption-provider-config=/etc/a.yaml\n    - --token-auth-file=/etc/b.csv\n    \
                        env:\n    - name: NOTE\n      value: |\n        planted-first\n        planted-second\n";
        let known = "planted-flag planted-first planted-second planted-aes planted-static planted-user planted-etcd \
                     planted-proxy planted-registry";
        let log = format!(
            "t stderr F started with {known}\nt stderr F password=planted-named https://me:planted-url@host\n\
             t stderr F -----BEGIN PRIVATE KEY-----\nt stderr F planted-key\nt stderr F -----END PRIVATE KEY-----\n"
        );
        let (_root, state) = crate::host::fixture::host_with(&[
            ("/etc/kubernetes/manifests/kube-apiserver.yaml", manifest),
            ("/etc/kubernetes/manifests/broken.yaml", "env: [{name: A, value: planted-broken"),
            ("/etc/a.yaml", "keys:\n- name: first\n  secret: planted-aes\n"),
            ("/etc/b.csv", "planted-static,admin,1\n"),
            ("/etc/kubernetes/admin.conf", "users:\n- user:\n    token: planted-user\n"),
            (ETCD_ENV, "ANY=\"planted-etcd\"\n"),
            ("/etc/systemd/system/containerd.service.d/a.conf", "Environment=HTTP_PROXY=http://me:planted-proxy@p\n"),
            ("/etc/containerd/config.toml", "  password = \"planted-registry\"\n"),
            ("/var/log/pods/kube-system_kube-apiserver-n1_1/kube-apiserver/0.log", &log),
        ]);
        let files = read(&state).1;
        let log = super::super::last(Arc::new(state), Component::Container("kube-apiserver".into()), 9).await.unwrap();
        let all = format!("{files:?} {log:?}");
        assert!(!all.contains("planted"), "{all}");
        assert!(
            ["started with", "--token-auth-file=/etc/b.csv", "NOTE"].iter().all(|kept| all.contains(kept)),
            "{all}"
        );
    }
}
