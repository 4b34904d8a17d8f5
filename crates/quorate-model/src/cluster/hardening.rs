//! What `security.hardened` stands for.

use super::Role;
use serde_json::json;

use super::settings::Settings;
use super::{Host, KUBELET_CA_FLAG};
use crate::base::StaticPod;
use crate::spec::{AuditSpec, PodSecurity, Spec};

pub const ADMISSION_CONFIG_FLAG: &str = "admission-control-config-file";
pub const ADMISSION_CONFIG: &str = "/etc/quorate/admission.yaml";
/// Of TLS 1.2, those with forward secrecy and authenticated encryption. Go lets nobody choose among those of 1.3.
pub const CIPHERS: [&str; 6] = [
    "TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256",
    "TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384",
    "TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305",
    "TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256",
    "TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384",
    "TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305",
];
/// Threads count too, and a JVM or a database may have thousands.
pub const PROCESSES_PER_POD: u32 = 16_384;

/// At a founding, and when a cluster is first told to be hardened, turns on each part that no file has spoken of.
pub(super) fn turn_on(whole: &mut Spec, written: &Spec, running: Option<&Settings>) {
    if !*whole.security.hardened.get_or_insert(true) || running.is_some_and(|running| running.tuning.hardened) {
        return;
    }
    let is_open =
        |field: &str, is_written: bool| !is_written && running.is_none_or(|running| !running.given.has(field));
    let has_flag = |flag: &str| whole.api_server.args.as_ref().is_some_and(|args| args.contains_key(flag));
    let has_own_certificates =
        has_flag(KUBELET_CA_FLAG)
            || whole.kubelet.config.as_ref().is_some_and(|own| {
                own.contains_key("tlsCertFile") || own.get("serverTLSBootstrap") == Some(&json!(true))
            });
    let (own, security) = (&written.security, &mut whole.security);
    if is_open("security.encryptSecrets", own.encrypt_secrets.is_some()) {
        security.encrypt_secrets = Some(true);
    }
    if is_open("security.kubeletCertificates", own.kubelet_certificates.is_some()) && !has_own_certificates {
        security.kubelet_certificates = Some(true);
    }
    if is_open("security.podSecurity", own.pod_security.is_some()) && !has_flag(ADMISSION_CONFIG_FLAG) {
        security.pod_security = Some(PodSecurity::Warn);
    }
    if is_open("security.audit", security.audit.is_some()) && !has_flag("audit-policy-file") {
        security.audit = Some(AuditSpec::default());
    }
    if is_open("certificates.autoRenew", written.certificates.auto_renew.is_some()) {
        whole.certificates.auto_renew = Some(true);
    }
}

impl Settings {
    /// What `security.hardened: true` would add. Nothing, if a file has said no.
    pub fn lacking_hardening(&self, has_backups: bool) -> Vec<&'static str> {
        let parts = [
            (self.security.encrypt_secrets || self.has_other_key(), "encrypted Secrets"),
            (self.tuning.audit.is_some(), "an audit log"),
            (self.security.kubelet_certificates, "signed kubelet certificates"),
            (has_backups, "backups"),
            (false, "CIS settings"),
            (false, "reserves"),
            (false, "automatic defragmenting"),
        ];
        let is_wanted = !self.tuning.hardened && !self.given.has("security.hardened");
        parts.into_iter().filter(|(has, _)| is_wanted && !has).map(|(_, name)| name).collect()
    }
}

impl Host {
    /// The millicores and the MiB that pods do not get: for the system, the kubelet, containerd and etcd.
    pub fn reserved(&self) -> (u32, u32) {
        let (cpus, memory) = (self.platform.cpus, self.platform.memory_gib * 1024);
        let system = ((50 + 10 * cpus).min(500), (256 + memory / 32).min(4096));
        let etcd = if self.has(Role::Etcd) { ((100 * cpus).min(1000), (memory / 16).min(4096)) } else { (0, 0) };
        (system.0 + etcd.0, system.1 + etcd.1)
    }

    /// The MiB that the scheduler leaves to a pod of the control plane.
    pub fn memory_for(&self, pod: StaticPod) -> u32 {
        let share = match pod {
            StaticPod::ApiServer => 8,
            StaticPod::ControllerManager => 32,
            StaticPod::Scheduler => 64,
        };
        self.platform.memory_gib.min(32) * 1024 / share
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::settings::resolve;

    fn spec(security: serde_json::Value) -> Spec {
        serde_json::from_value(json!({"security": security})).unwrap()
    }

    fn parts(settings: &Settings) -> [bool; 4] {
        let (security, tuning) = (settings.security, &settings.tuning);
        [
            tuning.hardened,
            tuning.audit.is_some(),
            security.kubelet_certificates,
            tuning.pod_security == PodSecurity::Warn,
        ]
    }

    #[test]
    fn a_new_cluster_is_hardened_and_an_older_one_only_on_request() {
        assert_eq!(parts(&resolve(&Spec::default(), None)), [true; 4]);
        assert_eq!(parts(&resolve(&spec(json!({"hardened": false})), None)), [false; 4]);
        let older = Settings::bare();
        assert_eq!(resolve(&Spec::default(), Some(&older)), older);
        assert_eq!(resolve(&spec(json!({"hardened": true})), Some(&older)), resolve(&Spec::default(), None));
    }

    #[test]
    fn a_part_that_was_turned_off_stays_off() {
        let off = resolve(&spec(json!({"audit": {"enabled": false}, "kubeletCertificates": false})), None);
        assert_eq!(parts(&off), [true, false, false, true]);
        assert_eq!(resolve(&spec(json!({"hardened": true})), Some(&off)), off);
    }
}
