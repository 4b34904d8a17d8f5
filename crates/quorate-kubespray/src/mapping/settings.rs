//! Encryption, the audit log, OIDC's CA, kube-proxy's configuration, and kubelet settings that differ between hosts.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use quorate_model::base::Code;
use quorate_model::spec::Kubelet;
use serde_json::{Value as Json, json};

use super::groups::Scope::ControlPlanes;
use super::kind::Kind::{self, Number, Switch, Text, Texts};
use super::reader::{Reader, ask, field_in, fix};
use super::report::Outcome;
use super::table::Row;
use crate::inventory::HostId;

/// Each with its field of the KubeProxyConfiguration.
const KUBE_PROXY: [(&str, Kind, &str); 20] = [
    ("kube_proxy_client_burst", Number, "clientConnection.burst"),
    ("kube_proxy_client_qps", Number, "clientConnection.qps"),
    ("kube_proxy_config_sync_period", Text, "configSyncPeriod"),
    ("kube_proxy_conntrack_max_per_core", Number, "conntrack.maxPerCore"),
    ("kube_proxy_conntrack_min", Number, "conntrack.min"),
    ("kube_proxy_conntrack_tcp_close_wait_timeout", Text, "conntrack.tcpCloseWaitTimeout"),
    ("kube_proxy_conntrack_tcp_established_timeout", Text, "conntrack.tcpEstablishedTimeout"),
    ("kube_proxy_healthz_bind_address", Text, "healthzBindAddress"),
    ("kube_proxy_metrics_bind_address", Text, "metricsBindAddress"),
    ("kube_proxy_nodeport_addresses", Texts, "nodePortAddresses"),
    ("kube_proxy_masquerade_all", Switch, "MASQUERADE.masqueradeAll"),
    ("kube_proxy_masquerade_bit", Number, "MASQUERADE.masqueradeBit"),
    ("kube_proxy_min_sync_period", Text, "MODE.minSyncPeriod"),
    ("kube_proxy_sync_period", Text, "MODE.syncPeriod"),
    ("kube_proxy_exclude_cidrs", Texts, "ipvs.excludeCIDRs"),
    ("kube_proxy_scheduler", Text, "ipvs.scheduler"),
    ("kube_proxy_strict_arp", Switch, "ipvs.strictARP"),
    ("kube_proxy_tcp_timeout", Text, "ipvs.tcpTimeout"),
    ("kube_proxy_tcp_fin_timeout", Text, "ipvs.tcpFinTimeout"),
    ("kube_proxy_udp_timeout", Text, "ipvs.udpTimeout"),
];

pub const KUBE_PROXY_VARIABLES: [&str; KUBE_PROXY.len()] = {
    let (mut names, mut index) = ([""; KUBE_PROXY.len()], 0);
    while index < names.len() {
        names[index] = KUBE_PROXY[index].0;
        index += 1;
    }
    names
};

/// Once kube-proxy's mode is known.
pub fn map(reader: &mut Reader) {
    for (switch, path) in [
        ("auto_renew_certificates", "certificates.autoRenew"),
        ("kube_encrypt_secret_data", "security.encryptSecrets"),
        ("kubelet_rotate_server_certificates", "security.kubeletCertificates"),
    ] {
        if let Some(setting) = reader.on(ControlPlanes, switch, path) {
            reader.carry(&setting, path, true.into());
        }
    }
    audit(reader);
    oidc_ca(reader);
    kube_proxy(reader);
}

fn audit(reader: &mut Reader) {
    const POLICY: &str = "security.audit.policy";
    let Some(enabled) = reader.on(ControlPlanes, "kubernetes_audit", "security.audit") else { return };
    reader.carry(&enabled, "security.audit", json!({"enabled": true}));
    let Some(rules) = reader.shared(ControlPlanes, ask("audit_policy_custom_rules", Kind::Any, POLICY)) else { return };
    match rules.value.as_str() {
        Some(text) => {
            let indented: String = text.lines().flat_map(|line| ["  ", line, "\n"]).collect();
            reader.carry(
                &rules,
                POLICY,
                format!("apiVersion: audit.k8s.io/v1\nkind: Policy\nrules:\n{indented}").into(),
            );
        }
        None => reader.invalid(&rules, "the text of a list of rules, after `|`", POLICY),
    }
}

fn oidc_ca(reader: &mut Reader) {
    const PATH: &str = "security.oidc.caFrom";
    if reader.on(ControlPlanes, "kube_oidc_auth", "security.oidc").is_none() {
        return;
    }
    let [file, encoded] =
        ["kube_oidc_ca_file", "kube_oidc_ca_cert"].map(|name| reader.shared(ControlPlanes, ask(name, Text, PATH)));
    match (file, encoded) {
        (file, Some(encoded)) => {
            file.iter()
                .for_each(|file| reader.settle(file, Outcome::NotNeeded, "Quorate has its own place for the CA"));
            let decoded = STANDARD.decode(encoded.text().split_whitespace().collect::<String>()).ok();
            match decoded.and_then(|bytes| String::from_utf8(bytes).ok()) {
                Some(text) => reader.carry(&encoded, "security.oidc.ca", text.into()),
                None => reader.invalid(&encoded, "a PEM certificate in base64", PATH),
            }
        }
        (Some(file), None) => {
            let message = format!("{} names a file on the hosts, which the inventory does not hold", file.source);
            reader.refuse(&file, Code::SettingUnsupported.error(message, fix("set `kube_oidc_ca_cert`", PATH)), PATH);
        }
        (None, None) => {}
    }
}

fn kube_proxy(reader: &mut Reader) {
    let Some(mode) = reader.field("network.kubeProxy").as_str().filter(|mode| *mode != "none").map(str::to_owned)
    else {
        return;
    };
    for (variable, kind, field) in KUBE_PROXY {
        if field.starts_with("ipvs.") && mode != "ipvs" {
            continue;
        }
        // The ipvs mode masquerades by the iptables mode's settings.
        let field = field.replace("MODE", &mode).replace("MASQUERADE", &mode.replace("ipvs", "iptables"));
        let path = format!("kubeProxy.config.{field}");
        match reader.shared(ControlPlanes, ask(variable, kind, &path)) {
            Some(setting) if setting.value == false => reader.settle(&setting, Outcome::NotNeeded, "it is off"),
            Some(setting) => reader.carry(&setting, &path, setting.value.clone()),
            None => {}
        }
    }
}

/// Whether a row is a kubelet's setting that nodes have different values of.
pub fn is_per_host(reader: &mut Reader, row: &Row) -> bool {
    if !row.path.starts_with("kubelet.") {
        return false;
    }
    let found = reader.each(row.scope(), ask(row.variable, row.kind, row.path));
    let values: Vec<Option<&Json>> = found.iter().map(|(_, setting)| setting.as_ref().map(|it| &it.value)).collect();
    values.windows(2).any(|pair| pair[0] != pair[1])
}

/// The current host's own kubelet settings.
pub fn kubelet_of(reader: &mut Reader, id: HostId, rows: &[&Row], is_worker: bool) -> Kubelet {
    let for_workers = ("kubelet_node_config_extra_args", Kind::Mapping, "kubelet.config");
    let for_workers = (is_worker && reader.is_written(for_workers.0)).then_some(for_workers);
    let mut fields = json!({});
    for (variable, kind, field) in rows.iter().map(|row| (row.variable, row.kind, row.path)).chain(for_workers) {
        let path = reader.host_path(field);
        let Some(setting) = reader.on_host(id, ask(variable, kind, &path)) else { continue };
        match (field_in(&mut fields, field), setting.value.clone()) {
            (Json::Object(old), Json::Object(new)) if kind != Kind::Gates => old.extend(new),
            (place, value) => *place = value,
        }
        reader.carry_on_host(&setting, field);
    }
    Kubelet { args: Default::default(), config: fields["kubelet"]["config"].as_object().cloned() }
}
