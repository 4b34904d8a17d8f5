//! What `--output json` prints. Scripts depend on these names, and docs/report.schema.json is made from them.

use std::collections::BTreeSet;
use std::net::IpAddr;

use quorate_kubespray::VariableReport;
use quorate_model::base::{Finding, NodeName, Role};
use quorate_model::cluster::Maker;
use quorate_model::observed::Quorum;
use quorate_model::stored::rotation::Phase;
use quorate_planner::diagnose::overview::Overview;
use quorate_planner::plan::StepView;
use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde::Serialize;
use serde_json::Value;

use super::timings::Stretch;

pub fn schema() -> Value {
    SchemaSettings::draft07().for_serialize().into_generator().into_root_schema_for::<Document>().to_value()
}

/// What a command prints with `--output json`.
#[derive(Default, Serialize, JsonSchema)]
#[schemars(title = "Quorate report")]
pub struct Document {
    pub findings: Vec<Finding>,
    /// With exit statuses 1 and 2.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// From `plan`, and every command that changes hosts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub steps: Option<Vec<RunStep>>,
    /// With an inventory.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub variables: Option<Vec<VariableReport>>,
    /// The paths between hosts that fail.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub paths: Option<Vec<FailedPath>>,
    /// With `--timings`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timings: Option<Vec<Stretch>>,
    #[serde(flatten)]
    pub result: Answer,
}

/// The fields that only some commands have.
#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
pub enum Answer {
    Plan {
        hosts: Vec<ResolvedHost>,
        partial: bool,
        etcd: Quorum,
        verified: String,
        /// What an upgrade moves. `steps` are those of its first stage.
        versions: Vec<quorate_planner::resolve::route::Move>,
    },
    Check {
        hosts: Vec<ResolvedHost>,
    },
    /// `apply`, `remove`, `recover` and `restore`.
    Changed {
        etcd: Quorum,
    },
    Status(Box<Overview>),
    Doctor {
        hosts: Vec<ExaminedHost>,
        etcd: Quorum,
        #[serde(skip_serializing_if = "Option::is_none")]
        active: Option<Tested>,
        #[serde(skip_serializing_if = "Option::is_none")]
        bundle: Option<String>,
    },
    Certs {
        certificates: Vec<Certificate>,
    },
    RotateCa {
        phase: Phase,
    },
    Backups {
        backups: Vec<StoredBackup>,
    },
    Backup {
        backup: Backup,
    },
    Verified {
        proof: quorate_model::stored::backup::Proof,
    },
    Audit {
        items: Vec<quorate_planner::diagnose::audit::Verdict>,
    },
    Defrag {
        members: Vec<Defragmented>,
    },
    Bundle {
        files: Vec<BundledFile>,
    },
    Kubeconfig {
        file: String,
        context: String,
    },
    Init {
        file: String,
        cluster: Value,
    },
    Logs {
        lines: Vec<String>,
    },
    Completions {
        script: String,
    },
    Nothing {},
}

impl Default for Answer {
    fn default() -> Self {
        Self::Nothing {}
    }
}

#[derive(Serialize, JsonSchema)]
pub struct RunStep {
    #[serde(flatten)]
    pub step: StepView,
    #[serde(flatten)]
    pub ending: Option<Ending>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase", tag = "status", content = "error")]
pub enum Ending {
    Done,
    Failed(String),
    /// It failed since a wait saw no progress.
    #[serde(rename = "failed")]
    Stalled(String),
    /// A step that it needs did not succeed, or the run was interrupted first.
    Skipped,
    Interrupted,
}

#[derive(Serialize, JsonSchema)]
pub struct FailedPath {
    pub from: NodeName,
    pub to: NodeName,
    pub port: u16,
    /// `blocked` or `large-packets-lost`.
    pub result: &'static str,
}

#[derive(Serialize, JsonSchema)]
pub struct ResolvedHost {
    pub name: NodeName,
    pub roles: BTreeSet<Role>,
    pub address: IpAddr,
    pub advertise: IpAddr,
    pub nat: bool,
    pub why: Option<String>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ExaminedHost {
    pub name: NodeName,
    pub reachable: bool,
    pub made_by: Option<Maker>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Tested {
    pub nodes: Vec<NodeName>,
    pub pod_paths: usize,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Certificate {
    pub host: NodeName,
    pub path: String,
    pub subject: String,
    pub issuer: String,
    pub names: Vec<String>,
    pub authority: bool,
    pub in_kubeconfig: bool,
    pub not_after: i64,
}

#[derive(Serialize, JsonSchema)]
pub struct Backup {
    pub path: String,
    pub bytes: u64,
    pub taken: i64,
    pub host: NodeName,
    pub encrypted: bool,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Defragmented {
    pub name: NodeName,
    pub bytes_before: u64,
    pub bytes_after: u64,
}

#[derive(Serialize, JsonSchema)]
pub struct BundledFile {
    pub path: String,
    pub bytes: u64,
    pub sha256: String,
}

impl Ending {
    pub fn error(&self) -> Option<&str> {
        match self {
            Self::Failed(why) | Self::Stalled(why) => Some(why),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    #[test]
    fn the_published_schema_is_the_documents() {
        let (path, schema) =
            (concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/report.schema.json"), format!("{:#}\n", super::schema()));
        if std::env::var_os("INSTA_UPDATE").is_some_and(|mode| mode == "always") {
            fs::write(path, &schema).unwrap();
        }
        assert!(fs::read_to_string(path).unwrap() == schema, "run this test with INSTA_UPDATE=always");
    }
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct StoredBackup {
    pub name: String,
    /// In UTC, as in 20260131T235959Z.
    pub taken: String,
    pub bytes: u64,
    /// A host and a folder, or a bucket and a prefix.
    pub place: String,
}
