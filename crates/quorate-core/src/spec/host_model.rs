//! The fields of `cluster.yaml` for images and the second address family.

use ipnet::IpNet;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::model::optional;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct ImagesSpec {
    /// Takes the place of the registry in every image that Quorate deploys, as in registry.example.org/k8s.
    /// `""` goes back to the upstream registries.
    pub repository: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct SecondarySpec {
    /// The network of the hosts' secondary addresses, where they have several.
    #[schemars(with = "Option<String>")]
    #[serde(deserialize_with = "optional")]
    pub nodes: Option<IpNet>,
    /// The range of pods' addresses, as in fd00:10:244::/56.
    #[schemars(with = "Option<String>")]
    #[serde(deserialize_with = "optional")]
    pub pods: Option<IpNet>,
    /// The prefix length of each node's share of `pods`. Default: 64 for IPv6, and 24 for IPv4.
    pub node_prefix: Option<u8>,
    /// The range of Services' addresses, as in fd00:10:96::/112.
    #[schemars(with = "Option<String>")]
    #[serde(deserialize_with = "optional")]
    pub services: Option<IpNet>,
}
