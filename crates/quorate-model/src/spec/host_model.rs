//! The fields of `cluster.yaml` for images, the proxy, host policy and the second address family.

use std::collections::BTreeMap;

use ipnet::IpNet;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize, Serializer};

use crate::base::{Secret, split_password};
use crate::spec::model::optional;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct ImagesSpec {
    /// Takes the place of the registry in every image that Quorate deploys, as in registry.example.org/k8s.
    /// `""` goes back to the upstream registries.
    pub repository: Option<String>,
    /// Registries and mirrors by name, as in docker.io or registry.example.org:5000. `{}` removes them all.
    pub registries: Option<BTreeMap<String, RegistrySpec>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct RegistrySpec {
    /// URLs that are tried in order before the registry itself. A mirror's CA and login go under its own name.
    pub mirrors: Option<Vec<String>>,
    /// A PEM file with the CA of its certificate, relative to this file. Without one, the CA that runs is kept, and
    /// `""` removes that.
    pub ca_file: Option<String>,
    /// It speaks HTTP, not HTTPS.
    pub plain_http: Option<bool>,
    /// Accept any certificate from it.
    pub skip_verify: Option<bool>,
    /// Whom every host logs in as.
    pub username: Option<String>,
    /// A file with the password or token, relative to this file.
    pub password_file: Option<String>,
    /// The environment variable that holds the password or token.
    pub password_env: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct ProxySpec {
    /// As in http://proxy.example.org:3128, with `USER@` or `USER:PASSWORD@` before the host if it needs a login.
    /// `""` removes the proxy.
    #[schemars(with = "Option<String>")]
    #[serde(serialize_with = "without_password")]
    pub url: Option<Secret>,
    /// Domains, addresses and ranges that are reached directly, besides the cluster's own. `[]` removes them.
    pub no_proxy: Option<Vec<String>>,
    /// A file with the password, relative to this file.
    pub password_file: Option<String>,
    /// The environment variable that holds the password.
    pub password_env: Option<String>,
}

/// A spec is printed by `import` and `adopt`.
fn without_password<S: Serializer>(url: &Option<Secret>, serializer: S) -> Result<S::Ok, S::Error> {
    url.as_ref().map(|url| split_password(url.expose()).0).serialize(serializer)
}

/// What Quorate may change in the hosts' own systems.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct HostPolicy {
    /// With ufw or firewalld: `open` what the cluster needs, or `report` the commands (the default).
    #[serde(skip_serializing_if = "Option::is_none")]
    pub firewall: Option<FirewallPolicy>,
    /// Make an enforcing SELinux `permissive`, or `keep` it (the default).
    #[serde(skip_serializing_if = "Option::is_none")]
    pub selinux: Option<SelinuxPolicy>,
    /// `disable` swap on nodes, now and after a reboot, or `keep` it (the default).
    #[serde(skip_serializing_if = "Option::is_none")]
    pub swap: Option<SwapPolicy>,
    /// `exclude` the pod network's interfaces from NetworkManager, or `keep` its settings. Default: exclude them on
    /// hosts that join.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub network_manager: Option<NetworkManagerPolicy>,
    /// With the `direct` network, a node forwards between its cards only for `pods` (the default), or for `all`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub forwarding: Option<ForwardingPolicy>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ForwardingPolicy {
    Pods,
    All,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum FirewallPolicy {
    Open,
    Report,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum SelinuxPolicy {
    Permissive,
    Keep,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum SwapPolicy {
    Disable,
    Keep,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum NetworkManagerPolicy {
    Exclude,
    Keep,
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
