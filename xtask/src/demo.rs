//! `cargo xtask demo`: a cluster to look at.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::cargo::install_quorate;
use crate::cluster_file::{ALL_ROLES, ClusterFile, PLANE, WORKER};
use crate::lab::{Claim, Host, Lab, remove_tree, write_file};
use crate::prepare::{DEFAULT_VERSION, prepare};
use crate::process::Run;

#[derive(clap::Args)]
pub struct Options {
    /// How many hosts: three control planes (one, below three hosts), and workers
    #[arg(long, default_value_t = 6, value_parser = clap::value_parser!(u8).range(1..=20))]
    hosts: u8,
    /// The Kubernetes version
    #[arg(long, default_value = DEFAULT_VERSION)]
    kubernetes: String,
    /// Use this program instead of building one
    #[arg(long, value_name = "PATH")]
    quorate: Option<PathBuf>,
}

pub fn run(lab: &Lab, options: &Options) -> Result<()> {
    let version = options.kubernetes.trim_start_matches('v');
    let claim = Claim::take(lab)?;
    prepare(lab, version)?;
    let dir = lab.path("demo");
    remove_tree(&dir)?;
    let (program, file, kubeconfig) = (dir.join("quorate"), dir.join("cluster.yaml"), dir.join("kubeconfig"));
    let hosts = Host::first(options.hosts);
    let (planes, workers) = hosts.split_at(if hosts.len() < 3 { 1 } else { 3 });
    let plane_roles = if workers.is_empty() { ALL_ROLES } else { PLANE };
    ClusterFile::new(lab, version).with(planes, plane_roles).with(workers, WORKER).write(&file)?;
    install_quorate(options.quorate.as_deref(), &program)?;

    lab.up(&claim, options.hosts)?;
    claim.keep()?;
    let quorate = |command: &str| {
        let mut line = lab.operator();
        line.arg(&program).args([command, "-f"]).arg(&file).arg("--ssh-config").arg(lab.ssh_config());
        line
    };
    quorate("apply").arg("--yes").show().context("the hosts are still up; remove them with `cargo xtask lab down`")?;
    write_file(&kubeconfig, "")?;
    fs::set_permissions(&kubeconfig, fs::Permissions::from_mode(0o600))?;
    quorate("kubeconfig").args(["--yes", "--out"]).arg(&kubeconfig).text()?;

    let [program, file, kubeconfig, kubectl, ssh_config] =
        [program, file, kubeconfig, lab.kubernetes_program(version, "kubectl"), lab.ssh_config()]
            .map(|path| path.display().to_string());
    println!(
        "\nThe cluster is up, on networks that only `cargo xtask lab run` reaches.\n\n\
         Use it:\n  cargo xtask lab run {kubectl} --kubeconfig {kubeconfig} get nodes\n  \
         cargo xtask lab run {program} status -f {file} --ssh-config {ssh_config}\n\
         Pull a plug, and put it back:\n  cargo xtask lab off n1\n  cargo xtask lab on n1\n\
         Take it down:\n  cargo xtask lab down"
    );
    Ok(())
}
