//! Encryption at rest, kubelets' serving certificates, the audit log and OIDC, as the cluster's settings hold them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::base::{AUDIT_DIR, AUDIT_POLICY, OIDC_CA, Secret, yaml};
use crate::cluster::Flags;
use crate::spec::{AuditSpec, OidcSpec, SecuritySpec};

pub const ENCRYPTION_FLAG: &str = "encryption-provider-config";
pub const KUBELET_CA_FLAG: &str = "kubelet-certificate-authority";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Security {
    /// With Quorate's own key. It is false where the user's flag names another configuration.
    pub encrypt_secrets: bool,
    pub kubelet_certificates: bool,
}

impl Security {
    /// `has_other_key` where the API servers get another encryption configuration than Quorate's.
    pub fn of(spec: &SecuritySpec, has_other_key: bool) -> Self {
        Self {
            encrypt_secrets: spec.encrypt_secrets.unwrap_or(true) && !has_other_key,
            kubelet_certificates: spec.kubelet_certificates.unwrap_or_default(),
        }
    }
}

/// A limit that is `None` leaves the API server its own default.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Audit {
    /// Empty for Quorate's own.
    pub policy: String,
    pub max_age: Option<u32>,
    pub max_backups: Option<u32>,
    pub max_size: Option<u32>,
    /// Where an adopted cluster's API servers read their policy, until one is written.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub their_policy: Option<String>,
    /// Where they write the log.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub their_log: Option<String>,
}

impl Default for Audit {
    fn default() -> Self {
        let (max_age, max_backups, max_size) = (Some(30), Some(10), Some(100));
        Self { policy: String::new(), max_age, max_backups, max_size, their_policy: None, their_log: None }
    }
}

impl Audit {
    /// An adopted cluster's limits may be unset, and its files stay where they are until a policy is written.
    pub fn of(spec: &AuditSpec, running: Option<&Self>) -> Option<Self> {
        let base = running.cloned().unwrap_or_default();
        (spec.enabled != Some(false)).then(|| Self {
            policy: spec.policy.clone().unwrap_or_default(),
            max_age: spec.max_age.or(base.max_age),
            max_backups: spec.max_backups.or(base.max_backups),
            max_size: spec.max_size.or(base.max_size),
            their_policy: base.their_policy.filter(|_| spec.policy.is_none()),
            their_log: base.their_log,
        })
    }

    /// From the flags of an API server that someone else has set up.
    pub fn read(flags: &Flags) -> Option<Self> {
        let limit = |flag: &str| flags.get(flag).and_then(|value| value.parse().ok());
        Some(Self {
            policy: String::new(),
            max_age: limit("audit-log-maxage"),
            max_backups: limit("audit-log-maxbackup"),
            max_size: limit("audit-log-maxsize"),
            their_policy: Some(flags.get("audit-policy-file")?.clone()),
            their_log: Some(flags.get("audit-log-path")?.clone()),
        })
    }

    pub fn policy_path(&self) -> &str {
        self.their_policy.as_deref().unwrap_or(AUDIT_POLICY)
    }

    pub fn log_path(&self) -> String {
        self.their_log.clone().unwrap_or_else(|| format!("{AUDIT_DIR}/audit.log"))
    }

    pub fn flags(&self) -> BTreeMap<&'static str, String> {
        let limits = [
            ("audit-log-maxage", self.max_age),
            ("audit-log-maxbackup", self.max_backups),
            ("audit-log-maxsize", self.max_size),
        ];
        let limits = limits.into_iter().filter_map(|(flag, limit)| Some((flag, limit?.to_string())));
        limits
            .chain([("audit-policy-file", self.policy_path().to_owned()), ("audit-log-path", self.log_path())])
            .collect()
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
    /// Where an adopted cluster's API servers read the CA, until one is written.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub their_ca: Option<String>,
}

impl Oidc {
    pub fn of(spec: &OidcSpec, running: Option<&Self>) -> Option<Self> {
        let text = |field: &Option<String>| field.clone().unwrap_or_default();
        (spec.enabled != Some(false)).then(|| Self {
            issuer_url: text(&spec.issuer_url),
            client_id: text(&spec.client_id),
            ca: text(&spec.ca),
            username_claim: text(&spec.username_claim),
            username_prefix: text(&spec.username_prefix),
            groups_claim: text(&spec.groups_claim),
            groups_prefix: text(&spec.groups_prefix),
            their_ca: running.and_then(|running| running.their_ca.clone()).filter(|_| spec.ca.is_none()),
        })
    }

    /// From the flags of an API server that someone else has set up.
    pub fn read(flags: &Flags) -> Option<Self> {
        let text = |flag: &str| flags.get(flag).filter(|value| !value.is_empty()).cloned();
        Some(Self {
            issuer_url: text("oidc-issuer-url")?,
            client_id: text("oidc-client-id")?,
            ca: String::new(),
            username_claim: text("oidc-username-claim").unwrap_or_default(),
            username_prefix: text("oidc-username-prefix").unwrap_or_default(),
            groups_claim: text("oidc-groups-claim").unwrap_or_default(),
            groups_prefix: text("oidc-groups-prefix").unwrap_or_default(),
            their_ca: text("oidc-ca-file"),
        })
    }

    pub fn flags(&self) -> BTreeMap<&'static str, String> {
        let flags = [
            ("oidc-issuer-url", self.issuer_url.as_str()),
            ("oidc-client-id", &self.client_id),
            ("oidc-ca-file", if self.ca.is_empty() { self.their_ca.as_deref().unwrap_or_default() } else { OIDC_CA }),
            ("oidc-username-claim", &self.username_claim),
            ("oidc-username-prefix", &self.username_prefix),
            ("oidc-groups-claim", &self.groups_claim),
            ("oidc-groups-prefix", &self.groups_prefix),
        ];
        flags.into_iter().filter(|(_, value)| !value.is_empty()).map(|(flag, value)| (flag, value.to_owned())).collect()
    }
}

/// One of the keys with which Secrets are encrypted. Each Secret names its own.
#[derive(Debug, Clone, PartialEq, Deserialize)]
pub struct EncryptionKey {
    pub name: String,
    /// In base64.
    pub secret: Secret,
}

impl EncryptionKey {
    /// The successor of `earlier`.
    pub fn after(earlier: &[Self], secret: Secret) -> Self {
        let last = earlier.iter().filter_map(|key| key.name.strip_prefix("quorate-")?.parse::<u32>().ok()).max();
        Self { name: format!("quorate-{}", last.unwrap_or(0) + 1), secret }
    }
}

/// An API server's configuration, which writes with the first key. Either form reads both plain and encrypted Secrets.
pub fn encryption_config(keys: &[EncryptionKey], encrypts: bool) -> Secret {
    let keys = Value::from_iter(keys.iter().map(|key| json!({"name": key.name, "secret": key.secret.expose()})));
    let mut providers = [json!({"identity": {}}), json!({"secretbox": {"keys": keys}})];
    // The first provider writes.
    if encrypts {
        providers.reverse();
    }
    Secret::new(yaml::to_string(&json!({
        "apiVersion": "apiserver.config.k8s.io/v1",
        "kind": "EncryptionConfiguration",
        "resources": [{"resources": ["secrets"], "providers": providers}],
    })))
}

/// The keys in what [`encryption_config`] gave.
pub fn encryption_keys(config: &Secret) -> Vec<EncryptionKey> {
    let config: Value = serde_saphyr::from_str(config.expose()).unwrap_or_default();
    serde_json::from_value(config["resources"][0]["providers"][0]["secretbox"]["keys"].clone()).unwrap_or_default()
}
