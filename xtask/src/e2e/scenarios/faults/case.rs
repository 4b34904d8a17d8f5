//! A fault, and what `check` must say of it. The cases of one round are there together.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::cluster_file::ClusterFile;
use crate::e2e::etcd::{CA, CERTIFICATE, KEY};
use crate::e2e::quorate::Outcome;
use crate::lab::{Host, Lab};

pub struct Case {
    pub kind: &'static str,
    pub fault: &'static str,
    /// The host to be blamed, on which `inject`, `undo` and kubeadm run.
    pub host: Host,
    pub inject: &'static str,
    pub undo: &'static str,
    /// For a fault outside the host. Healing the host ends it.
    pub on_lab: fn(&Lab) -> Result<()>,
    pub in_file: fn(ClusterFile) -> ClusterFile,
    pub severity: &'static str,
    pub code: &'static str,
    /// Words of the fix.
    pub fix: &'static str,
    /// Words of the details.
    pub detail: &'static str,
    /// All the finding's hosts, where it is not simply `host` that comes first.
    pub blamed: Option<&'static [Host]>,
    /// The codes that rightly come with it.
    pub with: &'static [&'static str],
    /// The checks of kubeadm's preflight that fail with the fault and not without it.
    pub kubeadm: &'static [&'static str],
}

pub const fn error(kind: &'static str, fault: &'static str, host: Host, code: &'static str, fix: &'static str) -> Case {
    Case {
        kind,
        fault,
        host,
        inject: "",
        undo: "",
        on_lab: |_| Ok(()),
        in_file: |file| file,
        severity: "error",
        code,
        fix,
        detail: "",
        blamed: None,
        with: &[],
        kubeadm: &[],
    }
}

pub const fn warning(
    kind: &'static str,
    fault: &'static str,
    host: Host,
    code: &'static str,
    fix: &'static str,
) -> Case {
    Case { severity: "warning", ..error(kind, fault, host, code, fix) }
}

impl Case {
    /// Runs `inject` or `undo`, with `etcdctl` and `kubectl` set up, and `retry COMMAND`.
    pub fn run(&self, lab: &Lab, script: &str) -> Result<()> {
        let prelude = format!(
            "export ETCDCTL_ENDPOINTS=https://127.0.0.1:2379 ETCDCTL_CACERT={CA} ETCDCTL_CERT={CERTIFICATE}
             export ETCDCTL_KEY={KEY} KUBECONFIG=/etc/kubernetes/admin.conf
             retry() {{ for try in $(seq 150); do \"$@\" && return; sleep 0.2; done; false; }}"
        );
        lab.sh(self.host, &format!("{prelude}\n{script}")).map(drop).context(self.fault)
    }

    pub fn is_named(&self, outcome: &Outcome) -> Result<()> {
        let blames = |finding: &Value| match self.blamed {
            Some(hosts) => finding["hosts"] == json!(Vec::from_iter(hosts.iter().map(|host| host.name()))),
            None => finding["hosts"][0] == self.host.name(),
        };
        let is_it = |finding: &Value| {
            finding["code"] == self.code
                && finding["severity"] == self.severity
                && finding["fix"].as_str().is_some_and(|fix| fix.contains(self.fix))
                && finding["details"].to_string().contains(self.detail)
                && blames(finding)
        };
        let (severity, fix) = (self.severity, self.fix);
        ensure!(findings(outcome)?.iter().any(is_it), "no such {severity} with `{fix}` in its fix, in {outcome}");
        Ok(())
    }
}

/// Without what is true of the lab: its programs are older than upstream advises, and its one disk may be busy.
pub fn findings(outcome: &Outcome) -> Result<Vec<Value>> {
    let all = outcome.json()?["findings"].as_array().cloned().with_context(|| format!("no findings in {outcome}"))?;
    Ok(all
        .into_iter()
        .filter(|finding| {
            ["etcd-version-unsafe", "end-of-life", "disk-slow"].iter().all(|code| finding["code"] != *code)
        })
        .collect())
}
