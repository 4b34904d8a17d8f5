//! Encryption at rest, kubelets' serving certificates, the audit log and OIDC, as the cluster's settings hold them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::cluster::Overrides;
use crate::layout::{AUDIT_DIR, AUDIT_POLICY, OIDC_CA};
use crate::spec::{AuditSpec, OidcSpec, SecuritySpec};

pub const ENCRYPTION_FLAG: &str = "encryption-provider-config";
pub const KUBELET_CA_FLAG: &str = "kubelet-certificate-authority";

/// The default is what a cluster has whose record says nothing of these.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Security {
    /// With Quorate's own key. It is false where the user's flag names another configuration.
    pub encrypt_secrets: bool,
    pub kubelet_certificates: bool,
}

impl Security {
    pub const AT_CREATION: Self = Self { encrypt_secrets: true, kubelet_certificates: false };

    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }

    pub(crate) fn resolve(written: &SecuritySpec, running: Self, api_server: &Overrides) -> Self {
        let wants_encryption = written.encrypt_secrets.unwrap_or(running.encrypt_secrets);
        Self {
            encrypt_secrets: wants_encryption && !api_server.args.contains_key(ENCRYPTION_FLAG),
            kubelet_certificates: written.kubelet_certificates.unwrap_or(running.kubelet_certificates),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Audit {
    /// Empty for Quorate's own.
    pub policy: String,
    pub max_age: u32,
    pub max_backups: u32,
    pub max_size: u32,
}

impl Default for Audit {
    fn default() -> Self {
        Self { policy: String::new(), max_age: 30, max_backups: 10, max_size: 100 }
    }
}

impl Audit {
    pub(crate) fn resolve(written: Option<&AuditSpec>, running: Option<Self>) -> Option<Self> {
        let Some(written) = written else { return running };
        let base = running.unwrap_or_default();
        (written.enabled != Some(false)).then(|| Self {
            policy: written.policy.clone().unwrap_or(base.policy),
            max_age: written.max_age.unwrap_or(base.max_age),
            max_backups: written.max_backups.unwrap_or(base.max_backups),
            max_size: written.max_size.unwrap_or(base.max_size),
        })
    }

    pub fn flags(&self) -> BTreeMap<&'static str, String> {
        BTreeMap::from([
            ("audit-policy-file", AUDIT_POLICY.to_owned()),
            ("audit-log-path", format!("{AUDIT_DIR}/audit.log")),
            ("audit-log-maxage", self.max_age.to_string()),
            ("audit-log-maxbackup", self.max_backups.to_string()),
            ("audit-log-maxsize", self.max_size.to_string()),
        ])
    }
}

/// An empty text leaves the API server its own default.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Oidc {
    pub issuer_url: String,
    pub client_id: String,
    pub ca: String,
    pub username_claim: String,
    pub username_prefix: String,
    pub groups_claim: String,
    pub groups_prefix: String,
}

impl Oidc {
    pub(crate) fn resolve(written: Option<&OidcSpec>, running: Option<Self>) -> Option<Self> {
        let Some(written) = written else { return running };
        let base = running.unwrap_or_default();
        (written.enabled != Some(false)).then(|| Self {
            issuer_url: written.issuer_url.clone().unwrap_or(base.issuer_url),
            client_id: written.client_id.clone().unwrap_or(base.client_id),
            ca: written.ca.clone().unwrap_or(base.ca),
            username_claim: written.username_claim.clone().unwrap_or(base.username_claim),
            username_prefix: written.username_prefix.clone().unwrap_or(base.username_prefix),
            groups_claim: written.groups_claim.clone().unwrap_or(base.groups_claim),
            groups_prefix: written.groups_prefix.clone().unwrap_or(base.groups_prefix),
        })
    }

    pub fn flags(&self) -> BTreeMap<&'static str, String> {
        let flags = [
            ("oidc-issuer-url", self.issuer_url.as_str()),
            ("oidc-client-id", &self.client_id),
            ("oidc-ca-file", if self.ca.is_empty() { "" } else { OIDC_CA }),
            ("oidc-username-claim", &self.username_claim),
            ("oidc-username-prefix", &self.username_prefix),
            ("oidc-groups-claim", &self.groups_claim),
            ("oidc-groups-prefix", &self.groups_prefix),
        ];
        flags.into_iter().filter(|(_, value)| !value.is_empty()).map(|(flag, value)| (flag, value.to_owned())).collect()
    }
}
