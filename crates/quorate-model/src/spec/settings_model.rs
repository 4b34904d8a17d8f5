//! The fields of `cluster.yaml` for security, kube-proxy and groups of hosts.

use super::{ContainerdSpec, FileSpecs, Hook};
use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::model::{Kubelet, Spec, Taint};
use super::schema::Scalar;
use crate::base::Authority;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct SecuritySpec {
    /// The CIS Benchmark's settings that break no workload, reserves for the system, scheduled backups and
    /// defragmenting. Default: true for a new cluster.
    pub hardened: Option<bool>,
    /// What Pod Security does about a pod that falls short of `baseline`, outside `kube-system`. Default, if hardened: warn.
    pub pod_security: Option<PodSecurity>,
    /// Whether Secrets are encrypted in etcd. Default: true. A change rewrites every Secret.
    pub encrypt_secrets: Option<bool>,
    /// Whether the cluster's CA signs the kubelets' serving certificates, and the API servers check them. Default: as `hardened`.
    pub kubelet_certificates: Option<bool>,
    /// A log of API requests, in /var/log/kubernetes/audit on each control plane. Default: on, if hardened.
    pub audit: Option<AuditSpec>,
    /// Logins with the tokens of an OpenID Connect provider.
    pub oidc: Option<OidcSpec>,
    /// Your own CAs, for a new cluster. Quorate makes those that are left out.
    pub authorities: AuthoritiesSpec,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct AuditSpec {
    /// Default: true, once this section is written.
    pub enabled: Option<bool>,
    /// The text of an audit Policy. `""` goes back to Quorate's, which logs no Secret's contents.
    pub policy: Option<String>,
    /// A file that holds `policy`, relative to this file.
    pub policy_from: Option<String>,
    /// For how many days rotated logs are kept. Default: 30.
    pub max_age: Option<u32>,
    /// How many rotated logs are kept. Default: 10.
    pub max_backups: Option<u32>,
    /// The size in megabytes at which the log is rotated. Default: 100.
    pub max_size: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct OidcSpec {
    /// Default: true, once this section is written.
    pub enabled: Option<bool>,
    /// The provider's https URL, as its tokens name it.
    pub issuer_url: Option<String>,
    /// The audience that tokens must be issued for.
    pub client_id: Option<String>,
    /// The CA of the provider's certificate, as PEM. Default, or with `""`: the hosts' own CAs.
    pub ca: Option<String>,
    /// A file that holds `ca`, relative to this file.
    pub ca_from: Option<String>,
    /// The claim that names the user. Default: `sub`.
    pub username_claim: Option<String>,
    /// Put before each user's name; `-` for nothing. Default: the issuer's URL, unless the claim is `email`.
    pub username_prefix: Option<String>,
    /// The claim that lists the user's groups.
    pub groups_claim: Option<String>,
    /// Put before each group's name.
    pub groups_prefix: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct AuthoritiesSpec {
    /// Signs for the API servers, the kubelets and the cluster's users.
    pub cluster: Option<AuthoritySpec>,
    /// Signs for etcd and its clients.
    pub etcd: Option<AuthoritySpec>,
    /// Signs for the API servers as the clients of extension servers.
    pub front_proxy: Option<AuthoritySpec>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AuthoritySpec {
    /// A PEM file with the CA's certificate, relative to this file. It may be an intermediate.
    pub certificate: String,
    /// A PEM file with its key, unencrypted. It is needed only until the cluster is created.
    pub key: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct KubeProxySpec {
    /// Fields of the KubeProxyConfiguration. `{}` removes them all.
    pub config: Option<Map<String, Value>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct GroupSpec {
    /// Labels for the Node of each host in the group.
    #[schemars(with = "Option<BTreeMap<String, Scalar>>")]
    pub labels: Option<BTreeMap<String, String>>,
    /// Taints for the Node of each host in the group.
    pub taints: Option<Vec<Taint>>,
    /// Laid over the cluster's `kubelet`.
    pub kubelet: Kubelet,
    /// Laid over the cluster's `containerd`.
    #[serde(default, skip_serializing_if = "crate::base::is_default")]
    pub containerd: ContainerdSpec,
    /// Files for each host of the group, by their paths. One that is no longer listed is deleted, if Quorate made it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub files: FileSpecs,
    /// Kernel settings for each host of the group, now and at each boot. `{}` removes them all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<BTreeMap<String, Scalar>>")]
    pub sysctls: Option<BTreeMap<String, String>>,
    /// Kernel modules for each host of the group, now and at each boot.
    #[serde(default, rename = "kernelModules", skip_serializing_if = "Option::is_none")]
    pub kernel_modules: Option<Vec<String>>,
    /// Shell scripts that run as root on each host of the group, before and after it is installed, drained or upgraded.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hooks: Option<BTreeMap<Hook, String>>,
}

impl AuthoritiesSpec {
    /// Those that are written, each with the path of its field.
    pub fn written(&self) -> impl Iterator<Item = (Authority, &'static str, &AuthoritySpec)> {
        let all = [
            (Authority::Cluster, "security.authorities.cluster", &self.cluster),
            (Authority::Etcd, "security.authorities.etcd", &self.etcd),
            (Authority::FrontProxy, "security.authorities.frontProxy", &self.front_proxy),
        ];
        all.into_iter().filter_map(|(authority, field, files)| Some((authority, field, files.as_ref()?)))
    }
}

type Texts = Option<BTreeMap<String, String>>;

impl Spec {
    /// Each component's name in the file, its `files` and its `filesFrom`.
    pub fn component_files(&mut self) -> [(&'static str, &mut Texts, &mut Texts); 4] {
        [
            ("apiServer", &mut self.api_server.files, &mut self.api_server.files_from),
            ("controllerManager", &mut self.controller_manager.files, &mut self.controller_manager.files_from),
            ("scheduler", &mut self.scheduler.files, &mut self.scheduler.files_from),
            ("etcd", &mut self.etcd.files, &mut self.etcd.files_from),
        ]
    }

    /// Visits each path of a file that settings are read from, with the field whose origin says where it was written.
    pub fn visit_settings_paths(&mut self, mut visit: impl FnMut(&str, &mut String)) {
        for (section, _, sources) in self.component_files() {
            for (path, source) in sources.iter_mut().flatten() {
                visit(&format!("{section}.filesFrom.{path}"), source);
            }
        }
        for (field, file) in self.host_files() {
            file.from.iter_mut().for_each(|source| visit(&field, source));
        }
        if let Some(s3) = self.backups.as_mut().and_then(|own| own.s3.as_mut()) {
            let all = [
                ("secretKeyFile", &mut s3.secret_key_file),
                ("sessionTokenFile", &mut s3.session_token_file),
                ("caFile", &mut s3.ca_file),
            ];
            for (field, source) in all {
                source
                    .iter_mut()
                    .filter(|path| !path.is_empty())
                    .for_each(|path| visit(&format!("backups.s3.{field}"), path));
            }
        }
        let SecuritySpec { audit, oidc, authorities, .. } = &mut self.security;
        if let Some(source) = audit.as_mut().and_then(|audit| audit.policy_from.as_mut()) {
            visit("security.audit.policyFrom", source);
        }
        if let Some(source) = oidc.as_mut().and_then(|oidc| oidc.ca_from.as_mut()) {
            visit("security.oidc.caFrom", source);
        }
        let AuthoritiesSpec { cluster, etcd, front_proxy } = authorities;
        for (name, files) in [("cluster", cluster), ("etcd", etcd), ("frontProxy", front_proxy)] {
            for source in files.iter_mut().flat_map(|files| [&mut files.certificate, &mut files.key]) {
                visit(&format!("security.authorities.{name}"), source);
            }
        }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum PodSecurity {
    #[default]
    None,
    Warn,
    Enforce,
}
