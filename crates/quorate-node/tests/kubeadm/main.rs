//! Compares a control plane that Quorate has issued and rendered with the real kubeadm's.
//!
//! `QUORATE_TEST_KUBEADM` names the kubeadm programs, separated by colons. The differences that are allowed are the
//! table in `docs/layout.md`.

mod kubeadm;
mod ours;
mod statements;
mod table;

use std::env;
use std::fmt::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use quorate_model::cluster::releases::default_versions;
use quorate_model::cluster::{Cluster, Host};
use quorate_model::testing;
use tempfile::TempDir;

use crate::kubeadm::Kubeadm;

#[tokio::test]
#[ignore = "needs QUORATE_TEST_KUBEADM"]
async fn agrees_with_kubeadm() -> Result<()> {
    let programs =
        env::var_os("QUORATE_TEST_KUBEADM").filter(|list| !list.is_empty()).expect("a list of kubeadm programs");
    let mut report = String::new();
    for program in env::split_paths(&programs) {
        report += &compare(&program).await.with_context(|| format!("with {}", program.display()))?;
    }
    ensure!(report.is_empty(), "the table in docs/layout.md does not match:\n{report}");
    Ok(())
}

#[test]
fn every_documented_difference_has_a_reason() -> Result<()> {
    ensure!(!table::differences(34)?.is_empty());
    Ok(())
}

/// Gives a line for each difference that the table lacks, and for each entry that is no difference.
async fn compare(program: &Path) -> Result<String> {
    let kubeadm = Kubeadm::at(program)?;
    let mut cluster = testing::cluster();
    cluster.settings.versions = default_versions(Some(kubeadm.version));
    cluster.settings.versions.etcd = kubeadm.etcd_version()?;
    let host = &cluster.hosts[&testing::name("n1")];

    let root = TempDir::new()?;
    let ours = ours::build(&cluster, host, root.path()).await?;
    let theirs = kubeadm.dry_run(&cluster, host)?;
    kubeadm_reads_ours(&kubeadm, &cluster, host, root.path())?;

    let (seen, listed) = (statements::differences(&theirs, &ours), table::differences(kubeadm.version.minor)?);
    println!("kubeadm {}: {} statements, {} differences", kubeadm.version, theirs.len(), seen.len());
    let mut report = String::new();
    for (verdict, from, other) in [("not listed", &seen, &listed), ("stale", &listed, &seen)] {
        for (side, place, item) in from.difference(other) {
            writeln!(report, "{} {verdict}: only {side:?} has `{place}`: `{item}`", kubeadm.version)?;
        }
    }
    Ok(report)
}

fn kubeadm_reads_ours(kubeadm: &Kubeadm, cluster: &Cluster, host: &Host, root: &Path) -> Result<()> {
    kubeadm.validate(cluster, host, &ours::configurations(cluster))?;

    let listing = kubeadm.check_expiration(cluster, host, root)?;
    let lifetime = |name: &str| {
        let row = listing.lines().find(|line| line.split_whitespace().next() == Some(name));
        row.and_then(|row| row.split_whitespace().nth(6))
    };
    for credential in quorate_planner::render::credentials(cluster, host) {
        let is_listed = !["kubelet.conf", "quorate-daemon"].contains(&credential.name.as_str());
        ensure!(!is_listed || lifetime(&credential.name) == Some("364d"), "{} in:\n{listing}", credential.name);
    }
    for authority in ["ca", "etcd-ca", "front-proxy-ca"] {
        ensure!(lifetime(authority) == Some("9y"), "{authority} in:\n{listing}");
    }
    Ok(())
}
