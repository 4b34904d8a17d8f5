//! Kubeconfigs that hold their certificates and key themselves.

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use quorate_model::base::{ADMIN_CONFIG, Authority, CLUSTER_CA, Profile, Secret, yaml};
use quorate_model::rpc::{IssueKubeconfig, ReadAdminConfig, Sign};
use serde_json::{Value, json};

use crate::sys::state::HostState;

/// All but the server are PEM.
pub(super) struct Kubeconfig {
    pub server: String,
    pub authority: String,
    pub certificate: String,
    pub key: Secret,
}

impl Kubeconfig {
    /// Reads the current context. It gives no reason for failing, since the parser's would quote the key.
    pub fn parse(text: &str) -> Option<Self> {
        let config: Value = serde_saphyr::from_str(text).ok()?;
        let entry = |kind: &str, name: &Value| {
            let entries = config.get(format!("{kind}s"))?.as_array()?;
            entries.iter().find(|entry| entry["name"] == *name)?.get(kind)
        };
        let context = entry("context", &config["current-context"])?;
        let (cluster, user) = (entry("cluster", &context["cluster"])?, entry("user", &context["user"])?);
        let decode = |data: &Value| String::from_utf8(BASE64_STANDARD.decode(data.as_str()?).ok()?).ok();
        Some(Self {
            server: cluster["server"].as_str()?.to_owned(),
            authority: decode(&cluster["certificate-authority-data"])?,
            certificate: decode(&user["client-certificate-data"])?,
            key: Secret::new(decode(&user["client-key-data"])?),
        })
    }

    pub fn to_text(&self, cluster: &str, user: &str, context: &str) -> Secret {
        let encode = |text: &str| BASE64_STANDARD.encode(text);
        Secret::new(yaml::to_string(&json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{
                "name": cluster,
                "cluster": {"server": self.server, "certificate-authority-data": encode(&self.authority)},
            }],
            "users": [{
                "name": user,
                "user": {
                    "client-certificate-data": encode(&self.certificate),
                    "client-key-data": encode(self.key.expose()),
                },
            }],
            "contexts": [{"name": context, "context": {"cluster": cluster, "user": user}}],
            "current-context": context,
        })))
    }
}

pub(crate) fn issue_for_user(state: &HostState, call: IssueKubeconfig) -> Result<Secret> {
    let IssueKubeconfig { server, cluster_name, user, group, lifetime } = call;
    let profile = Profile { common_name: user.clone(), organization: group, client: true, ..Profile::default() };
    let key = super::issue::key()?;
    let request = Sign { authority: Authority::Cluster, profile, public_key: key.public_key_pem(), lifetime };
    let (authority, certificate) = (super::read(state, CLUSTER_CA)?, super::sign(state, request)?);
    let config = Kubeconfig { server, authority, certificate, key: Secret::new(key.serialize_pem()) };
    Ok(config.to_text(&cluster_name, &user, &format!("{user}@{cluster_name}")))
}

pub(crate) fn read_admin(state: &HostState, call: ReadAdminConfig) -> Result<Secret> {
    let stored = Kubeconfig::parse(&super::read(state, ADMIN_CONFIG)?)
        .with_context(|| format!("{ADMIN_CONFIG} is damaged: `quorate apply` writes a new one"))?;
    let name = &call.cluster_name;
    Ok(Kubeconfig { server: call.server, ..stored }.to_text(name, &format!("{name}-admin"), name))
}
