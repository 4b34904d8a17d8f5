//! The fields that keep a cluster running: backups, certificates, upgrades and metrics.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::base::Span;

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
    /// Public keys to which backups are encrypted. `[]` ends that.
    pub recipients: Option<Vec<String>>,
    /// A bucket that gets the backups, in place of the folder.
    pub s3: Option<BucketSpec>,
}

impl BackupsSpec {
    /// `s3`, unless it is switched off.
    pub fn bucket(&self) -> Option<&BucketSpec> {
        self.s3.as_ref().filter(|s3| s3.enabled != Some(false))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct BucketSpec {
    /// `false` goes back to the folder. The backups in the bucket stay.
    pub enabled: Option<bool>,
    /// The server, as in https://s3.example.org. Default, if `region` is written: Amazon's there.
    pub url: Option<String>,
    /// The bucket's name.
    pub bucket: Option<String>,
    /// Default: us-east-1.
    pub region: Option<String>,
    /// What the backups' names start with, such as a folder.
    pub prefix: Option<String>,
    /// The public half of the credentials.
    pub access_key_id: Option<String>,
    /// A file that holds the secret key, relative to this file.
    pub secret_key_file: Option<String>,
    /// An environment variable that holds the secret key.
    pub secret_key_env: Option<String>,
    /// A file that holds the token of temporary credentials, relative to this file.
    pub session_token_file: Option<String>,
    /// An environment variable that holds that token.
    pub session_token_env: Option<String>,
    /// A PEM file with the CA of the server's certificate, relative to this file. `""` goes back to the hosts' CAs.
    pub ca_file: Option<String>,
}

impl BucketSpec {
    pub fn server(&self) -> Option<String> {
        self.url.clone().or_else(|| Some(format!("https://s3.{}.amazonaws.com", self.region.as_ref()?)))
    }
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
    /// How many workers of one zone are drained at once, after the first: a number, or a share of the zone such as 20%. Default: 1.
    #[schemars(with = "Option<super::schema::Scalar>")]
    pub max_unavailable: Option<crate::base::Share>,
    /// How long a drain waits while nothing moves, in upgrades, reboots and removals. Default: 2m.
    #[schemars(with = "Option<String>")]
    pub drain_timeout: Option<Span>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct MetricsSpec {
    /// The port at each node's address on which the daemon serves Prometheus metrics. Default: 0, for none.
    pub port: Option<u16>,
}
