//! What an operator installs before running kubeadm.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::json;

use super::{Kubeadm, Transport};
use crate::lab::{Host, remove_tree};
use crate::prepare::ARCH;
use crate::process::{Run, cmd, in_parallel};

const NODE_IMAGES: [&str; 4] = ["pause", "kube-proxy", "coredns", "busybox"];
const PLANE_IMAGES: [&str; 4] = ["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler"];
const INSTALL: &str = "[Install]\nWantedBy=multi-user.target\n";

impl Kubeadm {
    /// The runtime, the kubelet, kubeadm and the images, on all hosts at once.
    pub fn install(&self, planes: &[Host], workers: &[Host]) -> Result<()> {
        self.artifacts()?;
        in_parallel(&[planes, workers].concat(), |&host| {
            let is_plane = planes.contains(&host);
            if self.transport == Transport::Ssh {
                self.install_programs(host)?;
                return self.import_images(host, is_plane);
            }
            // Importing takes longer than all else, so containerd's folder is kept from the first time.
            let kept =
                self.lab.path(format!("containerd-{}-{}", self.version, if is_plane { "plane" } else { "worker" }));
            let own = self.lab.var_lib(host).join("containerd");
            if kept.exists() {
                share_store(&kept, &own)?;
                return self.install_programs(host);
            }
            self.install_programs(host)?;
            self.import_images(host, is_plane)?;
            self.lab.sh(host, "systemctl stop containerd")?;
            let partial = kept.with_file_name(format!("containerd-partial-{host}"));
            share_store(&own, &partial)?;
            // Another host may have been first.
            fs::rename(&partial, &kept).or_else(|_| remove_tree(&partial))?;
            self.lab.sh(host, "systemctl start containerd").map(drop)
        })
        .map(drop)
    }

    /// A running containerd, a kubelet that has no cluster, kubeadm and the pod network; but no image.
    pub fn install_programs(&self, host: Host) -> Result<()> {
        let (bin, units) =
            if self.packaged { ("/usr/bin", "/lib/systemd/system") } else { ("/usr/local/bin", "/etc/systemd/system") };
        let runtime = ["containerd", "containerd-shim-runc-v2", "ctr", "runc", "etcdctl"];
        self.put_programs(host, bin, &self.artifact_files("bin", &runtime)?)?;
        let programs = ["kubeadm", "kubelet", "kubectl"].map(|name| self.lab.kubernetes_program(self.version, name));
        self.put_programs(host, bin, &programs)?;
        self.stand_in_for_crictl(host)?;
        self.pod_network(host)?;

        let archive = &self.artifact_files("images", &["pause.tar"])?[0];
        let manifest: serde_json::Value = serde_json::from_str(&cmd!("tar", "-xOf", archive, "manifest.json").text()?)?;
        let cri = r#"plugins."io.containerd.grpc.v1.cri""#;
        let config = format!(
            "version = 2\n[{cri}]\nsandbox_image = {}\nrestrict_oom_score_adj = true\n[{cri}.cni]\nbin_dir = \"/opt/cni/bin\"\n\
             [{cri}.containerd.runtimes.runc]\nruntime_type = \"io.containerd.runc.v2\"\noptions = {{ SystemdCgroup = true }}\n",
            manifest[0]["RepoTags"][0]
        );
        self.put(host, "/etc/containerd/config.toml", &config)?;
        let service =
            format!("Type=notify\nExecStart={bin}/containerd\nDelegate=yes\nKillMode=process\nRestart=always\n");
        self.put(host, &format!("{units}/containerd.service"), &format!("[Service]\n{service}{INSTALL}"))?;

        let files = "--bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf --kubeconfig=/etc/kubernetes/kubelet.conf \
                     --config=/var/lib/kubelet/config.yaml";
        let flags = "EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env\n";
        let mut start = format!("{flags}ExecStart={bin}/kubelet {files} $KUBELET_KUBEADM_ARGS\n");
        if self.packaged {
            let drop_in = format!(
                "[Service]\nEnvironment=\"KUBELET_FILE_ARGS={files}\"\n{flags}EnvironmentFile=-/etc/default/kubelet\n\
                 ExecStart=\nExecStart={bin}/kubelet $KUBELET_FILE_ARGS $KUBELET_KUBEADM_ARGS $KUBELET_EXTRA_ARGS\n"
            );
            self.put(host, &format!("{units}/kubelet.service.d/10-kubeadm.conf"), &drop_in)?;
            self.put(host, "/etc/default/kubelet", "KUBELET_EXTRA_ARGS=\n")?;
            start = format!("ExecStart={bin}/kubelet\n");
        }
        let unit =
            format!("[Unit]\nStartLimitIntervalSec=0\n[Service]\n{start}Restart=always\nRestartSec=10\n{INSTALL}");
        self.put(host, &format!("{units}/kubelet.service"), &unit)?;
        self.lab.sh(host, "systemctl -q enable kubelet; systemctl -q enable --now containerd").map(drop)
    }

    /// What a network plugin's DaemonSet would put on a node: a bridge, and routes to the other hosts' pods.
    pub fn pod_network(&self, host: Host) -> Result<()> {
        self.put_programs(host, "/opt/cni/bin", &self.artifact_files("cni", &["bridge", "host-local", "loopback"])?)?;
        let subnet = |host: Host| format!("{}.{}.0/24", self.pod_prefix, 100 + host.0);
        let ipam = json!({"type": "host-local", "subnet": subnet(host), "routes": [{"dst": "0.0.0.0/0"}]});
        let bridge = json!({"type": "bridge", "bridge": "cni0", "isGateway": true, "ipam": ipam});
        let list = json!({"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]});
        self.put(host, "/etc/cni/net.d/10-bridge.conflist", &list.to_string())?;
        let route =
            |other: Host| format!("ExecStart=-ip route replace {} via {}\n", subnet(other), (self.address)(other));
        let routes: String = self.lab.hosts().into_iter().filter(|&other| other != host).map(route).collect();
        let unit = format!("[Service]\nType=oneshot\nExecStart=sysctl -qw net.ipv4.ip_forward=1\n{routes}{INSTALL}");
        self.put(host, "/etc/systemd/system/pod-routes.service", &unit)?;
        self.lab.sh(host, "systemctl -q enable --now pod-routes").map(drop)
    }

    /// This version's kubeadm and images.
    pub(super) fn bring_version(&self, host: Host, is_plane: bool) -> Result<()> {
        self.put_programs(host, "/usr/local/bin", &[self.lab.kubernetes_program(self.version, "kubeadm")])?;
        self.stand_in_for_crictl(host)?;
        self.import_images(host, is_plane)
    }

    pub(super) fn replace_kubelet(&self, host: Host) -> Result<()> {
        let folder = self.lab.sh(host, "dirname $(command -v kubelet)")?;
        self.put_programs(host, folder.trim(), &[self.lab.kubernetes_program(self.version, "kubelet")])?;
        self.lab.sh(host, "systemctl restart kubelet").map(drop)
    }

    /// Before 1.32 kubeadm runs crictl, which no package here has, to look for the images.
    fn stand_in_for_crictl(&self, host: Host) -> Result<()> {
        if self.minor() > 31 { Ok(()) } else { self.lab.sh(host, "ln -sf /bin/true /usr/local/bin/crictl").map(drop) }
    }

    fn import_images(&self, host: Host, is_plane: bool) -> Result<()> {
        for name in NODE_IMAGES.iter().chain(PLANE_IMAGES.iter().filter(|_| is_plane)) {
            self.import_image(host, &self.artifact_files("images", &[&format!("{name}.tar")])?[0])?;
        }
        Ok(())
    }

    pub fn import_image(&self, host: Host, archive: &Path) -> Result<()> {
        if self.transport == Transport::Ssh {
            return self.pipe(host, r#"<"$1""#, "ctr -n k8s.io images import -", &[archive.to_owned()]);
        }
        let path = self.link(host, archive)?;
        self.lab.sh(host, &format!("ctr -n k8s.io images import {path}")).map(drop)
    }

    pub fn artifact_files(&self, folder: &str, names: &[&str]) -> Result<Vec<PathBuf>> {
        let folder = self.artifacts()?.join(ARCH).join(folder);
        Ok(names.iter().map(|name| folder.join(name)).collect())
    }

    /// Linked programs are the lab's own files, so they may be replaced but never written to.
    pub fn put_programs(&self, host: Host, folder: &str, programs: &[PathBuf]) -> Result<()> {
        if self.transport == Transport::Ssh {
            let pack = "tar --create --dereference --absolute-names --transform='s,.*/,,' \"$@\" |";
            return self.pipe(host, pack, &format!("mkdir -p {folder} && tar -xC {folder}"), programs);
        }
        let paths = programs.iter().map(|program| self.link(host, program)).collect::<Result<Vec<_>>>()?;
        self.lab.sh(host, &format!("mkdir -p {folder}; ln -sf {} {folder}", paths.join(" "))).map(drop)
    }

    /// Runs `remote` over SSH. `input` is the shell's words that feed it `files`.
    fn pipe(&self, host: Host, input: &str, remote: &str, files: &[PathBuf]) -> Result<()> {
        let script = format!("{input} ssh -F {} {host} '{remote}'", self.lab.ssh_config().display());
        self.lab.operator().args(["bash", "-o", "pipefail", "-c", &script, "send"]).args(files).run()
    }

    /// Gives the file's path on the host.
    fn link(&self, host: Host, file: &Path) -> Result<String> {
        let name = format!("lab-{}/{}", self.version, file.file_name().context("no file name")?.display());
        let link = self.lab.var_lib(host).join(&name);
        fs::create_dir_all(link.parent().context("no folder")?)?;
        if !link.exists() {
            fs::hard_link(fs::canonicalize(file)?, &link).with_context(|| format!("linking {}", file.display()))?;
        }
        Ok(format!("/var/lib/{name}"))
    }
}

/// Layers never change, so they are linked. The databases are copied.
fn share_store(from: &Path, to: &Path) -> Result<()> {
    remove_tree(to)?;
    let script =
        r#"cp --archive --link "$0" "$1"; cd "$0"; for db in */*.db; do cp --remove-destination "$db" "$1/$db"; done"#;
    cmd!("sh", "-ec", script, from, to).run()
}
