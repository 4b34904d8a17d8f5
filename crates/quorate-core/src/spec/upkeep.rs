//! The fields that keep a cluster running: backups, certificates, upgrades and metrics.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::span::Span;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct BackupsSpec {
    /// `false` ends the schedule. The backups stay.
    pub enabled: Option<bool>,
    /// How often each control plane takes one, as in 30m or 1d. Default: 6h.
    #[schemars(with = "Option<String>")]
    pub every: Option<Span>,
    /// How many of its own each control plane keeps. Default: 14.
    pub keep: Option<u16>,
    /// The folder on each control plane. Default: /var/backups/quorate.
    pub directory: Option<String>,
    /// Public keys to which backups are encrypted. The control planes need the `age` program for this.
    pub recipients: Option<Vec<String>>,
    /// A bucket that gets the backups, in place of the folder.
    pub s3: Option<BucketSpec>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct BucketSpec {
    /// The server, as in https://s3.eu-west-1.amazonaws.com.
    pub url: String,
    /// The bucket's name.
    pub bucket: String,
    /// Default: us-east-1.
    #[serde(default)]
    pub region: Option<String>,
    /// What the backups' names start with, such as a folder.
    #[serde(default)]
    pub prefix: Option<String>,
    /// The public half of the credentials.
    pub access_key_id: String,
    /// A file that holds the secret key, relative to this file.
    #[serde(default)]
    pub secret_key_file: Option<String>,
    /// An environment variable that holds the secret key.
    #[serde(default)]
    pub secret_key_env: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct CertificatesSpec {
    /// How long the certificates last that are issued from now on. Default: 365d.
    #[schemars(with = "Option<String>")]
    pub lifetime: Option<Span>,
    /// Whether nodes renew theirs with a third of the lifetime left. Default: true for a new cluster.
    pub auto_renew: Option<bool>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct UpgradeSpec {
    /// How many workers are drained at a time, once a first one has gone well. Default: 1.
    pub max_unavailable: Option<u16>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct MetricsSpec {
    /// The port at each node's address on which the daemon serves Prometheus metrics. Default: 0, for none.
    pub port: Option<u16>,
}
