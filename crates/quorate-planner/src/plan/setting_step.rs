//! The steps that only a change of settings needs.

use std::collections::BTreeSet;

use quorate_model::base::{NodeName, list};
use quorate_model::rpc::KubeRequest;

use crate::render::encryption::Phase;

#[derive(Clone, Debug)]
pub enum SettingStep {
    MakeEncryptionKey,
    BeginEncryptionChange,
    /// Looks afresh: each of these servers runs in one of the phases.
    ConfirmEncryption {
        servers: BTreeSet<NodeName>,
        phases: Vec<Phase>,
    },
    RewriteSecrets {
        encrypted: bool,
    },
    /// Looks afresh: each of these kubelets runs, and owes no restart.
    ConfirmKubelets {
        nodes: BTreeSet<NodeName>,
    },
    /// Sends the requests of `undo` if the first new pod keeps exiting.
    ProveKubeProxy {
        undo: Vec<KubeRequest>,
    },
    RemoveFiles {
        paths: Vec<String>,
    },
}

impl SettingStep {
    pub fn kind(&self) -> &'static str {
        match self {
            Self::MakeEncryptionKey => "make-encryption-key",
            Self::BeginEncryptionChange => "begin-encryption-change",
            Self::ConfirmEncryption { .. } => "confirm-encryption",
            Self::RewriteSecrets { .. } => "rewrite-secrets",
            Self::ConfirmKubelets { .. } => "confirm-kubelets",
            Self::ProveKubeProxy { .. } => "prove-kube-proxy",
            Self::RemoveFiles { .. } => "remove-files",
        }
    }

    pub fn summary(&self) -> String {
        match self {
            Self::MakeEncryptionKey => "Make the key that encrypts Secrets".to_owned(),
            Self::BeginEncryptionChange => "Prepare to read both plain and encrypted Secrets".to_owned(),
            Self::ConfirmEncryption { phases, .. } => match phases[..] {
                [Phase::Encrypting] => "See that every API server encrypts Secrets".to_owned(),
                _ if phases.contains(&Phase::Off) => "See that no API server encrypts Secrets".to_owned(),
                _ => "See that every API server reads encrypted Secrets".to_owned(),
            },
            Self::RewriteSecrets { encrypted: true } => "Rewrite every Secret, encrypted".to_owned(),
            Self::RewriteSecrets { encrypted: false } => "Rewrite every Secret, unencrypted".to_owned(),
            Self::ConfirmKubelets { .. } => "See that every kubelet has its serving certificate".to_owned(),
            Self::ProveKubeProxy { .. } => "See that kube-proxy runs with its new configuration".to_owned(),
            Self::RemoveFiles { paths } => format!("Remove {}", list(paths)),
        }
    }
}
