//! Runs the real kubeadm where it can reach no network and change nothing.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use quorate_model::base::{Version, yaml};
use quorate_model::cluster::{Cluster, Endpoint, Host};
use serde_json::json;
use tempfile::TempDir;

use crate::statements::{Statements, files_below};

/// Hides the machine's own `/etc` and `/var/lib`, and shows the first argument as `/etc/kubernetes`.
const ISOLATE: &str = r#"
mount -t tmpfs none /etc
mount -t tmpfs none /var/lib
mkdir /etc/kubernetes
mount --bind "$1" /etc/kubernetes
shift
exec "$@"
"#;

pub struct Kubeadm {
    program: PathBuf,
    pub version: Version,
    scratch: TempDir,
}

impl Kubeadm {
    pub fn at(program: &Path) -> Result<Self> {
        let mut kubeadm = Self { program: program.into(), version: Version::new(0, 0, 0), scratch: TempDir::new()? };
        kubeadm.version = kubeadm.run(kubeadm.scratch.path(), &["version", "--output=short"])?.parse()?;
        Ok(kubeadm)
    }

    /// The release of etcd for which it writes flags.
    pub fn etcd_version(&self) -> Result<Version> {
        let version = format!("--kubernetes-version=v{}", self.version);
        let images = self.run(self.scratch.path(), &["config", "images", "list", &version])?;
        let tag = images.lines().find_map(|image| image.split_once("/etcd:")?.1.split('-').next());
        Ok(tag.context("kubeadm lists no image of etcd")?.parse()?)
    }

    /// What `kubeadm init` would make for the same cluster and host.
    pub fn dry_run(&self, cluster: &Cluster, host: &Host) -> Result<Statements> {
        self.configure(cluster, host, &[])?;
        let arguments = ["init", "--dry-run", "--skip-phases=preflight", "--config=kubeadm.yaml"];
        let log = self.run(self.scratch.path(), &arguments)?;

        // All files land in one folder, whose depth depends on the release.
        let admin = files_below(self.scratch.path())?.into_iter().find(|path| path.ends_with("admin.conf"));
        let folder = admin.as_deref().and_then(Path::parent).context("the dry run wrote no admin.conf")?;
        let mut statements = Statements::default();
        statements.add_keys(folder)?;
        statements.add_kubeconfigs(folder, folder)?;
        for pod in ["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler"] {
            statements.add_manifest(&fs::read_to_string(folder.join(format!("{pod}.yaml")))?)?;
        }
        for action in log.split("[dryrun] Would perform action CREATE").skip(1) {
            let body = action.lines().skip(2).take_while(|line| !line.starts_with('['));
            let text: Vec<&str> = body.map(|line| line.trim_start_matches('\t')).collect();
            statements.add_object(&serde_saphyr::from_str(&text.join("\n"))?)?;
        }
        Ok(statements)
    }

    /// Fails on an unknown field or a bad value in the documents.
    pub fn validate(&self, cluster: &Cluster, host: &Host, documents: &[String]) -> Result<()> {
        self.configure(cluster, host, documents)?;
        self.run(self.scratch.path(), &["config", "validate", "--config=kubeadm.yaml"]).map(drop)
    }

    /// What `kubeadm certs check-expiration` prints on the host whose files are below `root`.
    pub fn check_expiration(&self, cluster: &Cluster, host: &Host, root: &Path) -> Result<String> {
        self.configure(cluster, host, &[])?;
        self.run(&root.join("etc/kubernetes"), &["certs", "check-expiration", "--config=kubeadm.yaml"])
    }

    /// Writes the host's configuration, followed by `documents`, or without any by a plain one for the cluster.
    fn configure(&self, cluster: &Cluster, host: &Host, documents: &[String]) -> Result<()> {
        let api_version = if self.version.minor < 31 { "kubeadm.k8s.io/v1beta3" } else { "kubeadm.k8s.io/v1beta4" };
        let settings = &cluster.settings;
        let init = json!({
            "apiVersion": api_version,
            "kind": "InitConfiguration",
            "localAPIEndpoint": {"advertiseAddress": host.addresses.advertise},
            "nodeRegistration": {"name": host.name, "criSocket": "unix:///run/containerd/containerd.sock"},
        });
        let plain = json!({
            "apiVersion": api_version,
            "kind": "ClusterConfiguration",
            "kubernetesVersion": format!("v{}", self.version),
            "controlPlaneEndpoint": settings.endpoint.as_ref().map(Endpoint::authority),
            "networking": {"podSubnet": settings.pods, "serviceSubnet": settings.services},
        });
        let to_yaml = yaml::to_string;
        let rest = if documents.is_empty() { to_yaml(&plain) } else { documents.join("---\n") };
        Ok(fs::write(self.scratch.path().join("kubeadm.yaml"), format!("{}---\n{rest}", to_yaml(&init)))?)
    }

    fn run(&self, kubernetes_dir: &Path, arguments: &[&str]) -> Result<String> {
        let output = Command::new("unshare")
            .args(["--map-root-user", "--mount", "--net", "sh", "-ec", ISOLATE, "sh"])
            .args([kubernetes_dir, &self.program.canonicalize()?])
            .args(arguments)
            .current_dir(self.scratch.path())
            .env("KUBEADM_INIT_DRYRUN_DIR", self.scratch.path())
            .output()
            .context("cannot run unshare")?;
        let errors = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "`kubeadm {}` failed: {errors}", arguments.join(" "));
        // kubeadm only warns of an unknown field in a component's configuration.
        ensure!(!errors.contains("unknown field"), "`kubeadm {}` warned: {errors}", arguments.join(" "));
        Ok(String::from_utf8(output.stdout)?)
    }
}
