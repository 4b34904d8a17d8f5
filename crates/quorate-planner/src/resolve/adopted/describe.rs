//! The cluster file for an adopted cluster.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use quorate_model::base::{NodeName, Role};
use quorate_model::cluster::{Audit, Member, Oidc, Overrides, Settings};
use quorate_model::observed::{Adoption, Node, Observation, Verdict};
use quorate_model::spec::{API_VERSION, AuditSpec, OidcSpec, SecuritySpec, Spec, Ssh};
use serde_json::{Value, json};

use crate::render::adopted::pulling;
use crate::resolve;
use crate::resolve::adopted;

/// It says only what was seen, so the rest keeps what runs. `None` unless the observation is of an adopted cluster.
pub fn describe(observed: &Observation, logins: &BTreeMap<NodeName, Ssh>) -> Option<Spec> {
    let adoption = observed.adoption.as_ref()?;
    let settings = &adoption.running;
    let accounts: Vec<Ssh> = logins.values().map(|login| Ssh { host: None, ..login.clone() }).collect();
    let login =
        accounts.first().filter(|first| accounts.iter().all(|other| other == *first)).cloned().unwrap_or_default();
    let hosts = names(adoption, observed).into_iter().filter_map(|name| {
        let own = logins.get(&name).cloned().unwrap_or_default();
        let ssh = if login == Ssh::default() { own } else { Ssh { host: own.host, ..Ssh::default() } };
        entry(adoption, observed, &name, ssh)
    });
    let if_seen = |name: &str, value: Value| {
        let is_seen = adoption.report.iter().any(|entry| entry.verdict == Verdict::Carried && entry.name == name);
        if is_seen { value } else { Value::Null }
    };
    let section = |own: &Overrides| json!({"args": unless_empty(json!(own.args)), "env": unless_empty(json!(own.env))});
    let mut etcd = settings.tuning.etcd_fields();
    etcd["version"] = if_seen("etcd.version", json!(settings.versions.etcd));
    etcd["args"] = unless_empty(json!(settings.tuning.etcd.args));
    etcd["dataDir"] = if_seen("etcd.dataDir", json!(settings.etcd_data_dir));
    let mut fields = json!({
        "apiVersion": API_VERSION,
        "name": observed.running()?.cluster.name,
        "id": observed.running()?.cluster.id,
        "kubernetes": {"version": settings.versions.kubernetes},
        "etcd": etcd,
        "dns": {
            "version": if_seen("dns.version", json!(settings.versions.dns)),
            "domain": settings.dns_domain,
            "upstreams": settings.tuning.dns_upstreams,
        },
        "kubeProxy": {"config": unless_empty(json!(settings.tuning.kube_proxy))},
        "security": security(settings),
        "images": {
            "repository": settings.images.repository,
            "registries": pulling::registries_field(&settings.images),
        },
        "proxy": settings.proxy.as_ref().map_or(json!({}), |proxy| json!(proxy)),
        "ssh": login,
        "network": {
            "pods": if_seen("network.pods", json!(settings.pods)),
            "nodePrefix": if_seen("network.pods", json!(settings.node_prefix)),
            "services": settings.services,
            "secondary": settings.secondary,
            "plugin": settings.plugin,
            "kubeProxy": if_seen("network.kubeProxy", json!(settings.kube_proxy)),
        },
        "apiServer": section(&settings.tuning.api_server),
        "controllerManager": section(&settings.tuning.controller_manager),
        "scheduler": section(&settings.tuning.scheduler),
        "kubelet": {"config": unless_empty(json!(settings.tuning.kubelet))},
        "hosts": Vec::from_iter(hosts),
    });
    if settings.endpoint.is_some() || !settings.extra_names.is_empty() {
        let (host, port) = settings.endpoint.as_ref().map(|endpoint| (&endpoint.host, endpoint.port)).unzip();
        fields["endpoint"] =
            json!({"host": host, "port": port, "extraNames": unless_empty(json!(settings.extra_names))});
    }
    serde_json::from_value(fields).ok()
}

/// Without the policy and the CA, which stay what they are while their fields are left out.
fn security(settings: &Settings) -> SecuritySpec {
    let text = |text: &String| Some(text.clone()).filter(|text| !text.is_empty());
    let audit = |own: &Audit| AuditSpec {
        enabled: Some(true),
        max_age: own.max_age,
        max_backups: own.max_backups,
        max_size: own.max_size,
        ..AuditSpec::default()
    };
    let oidc = |own: &Oidc| OidcSpec {
        issuer_url: text(&own.issuer_url),
        client_id: text(&own.client_id),
        username_claim: text(&own.username_claim),
        username_prefix: text(&own.username_prefix),
        groups_claim: text(&own.groups_claim),
        groups_prefix: text(&own.groups_prefix),
        ..OidcSpec::default()
    };
    SecuritySpec {
        encrypt_secrets: settings.security.encrypt_secrets.then_some(true),
        kubelet_certificates: settings.security.kubelet_certificates.then_some(true),
        audit: settings.tuning.audit.as_ref().map(audit),
        oidc: settings.tuning.oidc.as_ref().map(oidc),
        ..SecuritySpec::default()
    }
}

fn unless_empty(value: Value) -> Value {
    if value == json!({}) || value == json!([]) { Value::Null } else { value }
}

/// The hosts that were reached, and the Nodes and members that were not.
fn names(adoption: &Adoption, observed: &Observation) -> BTreeSet<NodeName> {
    let nodes = || observed.nodes.iter().flatten();
    let is_elsewhere = |member: &&Member| {
        let address = member.peer_urls.iter().find_map(|url| Some(url.socket()?.ip()));
        observed.etcd.hosts.values().all(|local| local.data.is_none_or(|data| data.id != member.id))
            && nodes().all(|(_, node)| node.address() != address)
    };
    let members = observed.etcd.members().iter().filter(is_elsewhere).filter_map(|member| member.name.parse().ok());
    adoption.hosts.keys().chain(nodes().map(|(name, _)| name)).cloned().chain(members).collect()
}

fn entry(adoption: &Adoption, observed: &Observation, name: &NodeName, mut ssh: Ssh) -> Option<Value> {
    let (roles, address, advertise): (BTreeSet<Role>, Option<IpAddr>, _) = match adoption.hosts.get(name) {
        Some(found) => {
            let (own, mut roles) = (found.addresses?, found.roles.clone());
            // Only the API knows the taints, and a cluster's one node must take its pods.
            if observed.nodes.is_none() && found.is_node() && adoption.hosts.len() == 1 {
                roles.insert(Role::Worker);
            }
            (roles, Some(own.address), Some(own.advertise).filter(|advertise| *advertise != own.address))
        }
        None => (roles_from_afar(observed, name), None, None),
    };
    let default = address.map_or_else(|| name.to_string(), |address| address.to_string());
    let remembered = || Some(resolve::remembered(name, observed)?.0.advertise.to_string());
    ssh.host = ssh.host.or_else(remembered).filter(|target| *target != default);
    let mut entry = json!({"name": name, "roles": roles, "address": address, "advertise": advertise, "ssh": ssh});
    let declared = super::declared::of(adoption, name, observed.node(name));
    entry["labels"] = unless_empty(json!(declared.labels));
    entry["taints"] = unless_empty(json!(declared.taints));
    entry["kubelet"] = json!({"config": unless_empty(json!(declared.kubelet))});
    Some(entry)
}

fn roles_from_afar(observed: &Observation, name: &NodeName) -> BTreeSet<Role> {
    let node = observed.node(name);
    // A worker may report any address.
    let address = node.filter(|node| node.is_control_plane()).and_then(Node::address);
    let is_member = observed.etcd.members().iter().any(|member| {
        let mut peers = member.peer_urls.iter().filter_map(|url| url.socket());
        member.name == name.as_str() || peers.any(|peer| Some(peer.ip()) == address)
    });
    let held = [
        (Role::ControlPlane, node.is_some_and(Node::is_control_plane)),
        (Role::Etcd, is_member || node.is_none()),
        (Role::Worker, node.is_some_and(|node| !adopted::is_dedicated(node))),
    ];
    held.into_iter().filter(|(_, held)| *held).map(|(role, _)| role).collect()
}
