//! The user's flags and files, from the cluster file to the manifests.

use quorate_model::base::StaticPod;
use quorate_model::cluster::{Declared, Maker, Secrets, Settings, settings};
use quorate_model::observed::redact;
use quorate_model::spec;
use quorate_model::spec::Spec;
use quorate_model::stored::Claim;
use serde_json::json;

use crate::plan::limit;
use crate::{render, testing};

fn parsed(fields: &str) -> Spec {
    let hosts = if fields.contains("hosts:") { "" } else { "hosts: [{name: n1, roles: [worker]}]" };
    spec::parse("file", format!("apiVersion: quorate/v1\nname: a\n{fields}\n{hosts}").as_bytes()).unwrap().spec
}

const EVERYTHING: &str = "security:
  kubeletCertificates: true
  audit: {maxAge: 7}
  oidc: {issuerUrl: 'https://id.example.org', clientId: k, ca: PEM}
apiServer: {args: {shutdown-delay-duration: 1m10s}, files: {/etc/extra/a: hunter2, /etc/kubernetes/pki/b: hunter2}}
etcd: {dataDir: /data/etcd/, quota: 8Gi, electionTimeout: 5000}
kubeProxy: {config: {ipvs: {strictARP: true}}}
dns: {upstreams: [192.0.2.1]}";

#[test]
fn an_api_server_with_every_setting() {
    let mut cluster = testing::cluster();
    (cluster.settings, cluster.secrets) =
        (settings::resolve(&parsed(EVERYTHING), None), Secrets::written(&parsed(EVERYTHING)));
    let manifest = render::manifest(&cluster, &cluster.hosts[&testing::name("n1")], StaticPod::ApiServer);
    let files = render::pod_files(&cluster, StaticPod::ApiServer).into_iter().chain([manifest]);
    let shown: String = files.map(|file| format!("== {}\n{}", file.path, redact::hide_secrets(&file))).collect();
    insta::assert_snapshot!(shown);
}

#[test]
fn the_record_keeps_every_setting_and_no_files_text() {
    let written = settings::resolve(&parsed(EVERYTHING), None);
    let record =
        json!(Claim { settings: written.clone(), ..testing::record(&testing::host(1, &[])).claim }).to_string();
    let kept = settings::resolve(&parsed(""), Some(&serde_json::from_str::<Claim>(&record).unwrap().settings));
    assert!(kept == written && !record.contains("hunter2"));
    assert_eq!((kept.etcd_data_dir(), &*kept.tuning.etcd_limits["quota-backend-bytes"]), ("/data/etcd", "8589934592"));
}

#[test]
fn only_a_new_cluster_encrypts_unasked_and_the_users_flag_wins() {
    let encrypts =
        |fields: &str, running: Option<&Settings>| settings::resolve(&parsed(fields), running).security.encrypt_secrets;
    assert!(encrypts("", None) && !encrypts("", Some(&testing::settings())));
    assert!(!encrypts("security: {encryptSecrets: true}\napiServer: {args: {encryption-provider-config: /a}}", None));
}

#[test]
fn a_kept_flag_gives_way_to_a_written_field() {
    let running = settings::resolve(&parsed("etcd: {args: {quota-backend-bytes: 1, log-level: warn}}"), None);
    let tuning = settings::resolve(&parsed("etcd: {quota: 1G}"), Some(&running)).tuning;
    assert_eq!(Vec::from_iter(tuning.etcd.args.keys()), ["log-level"]);
}

#[test]
fn later_groups_win_and_the_host_over_all() {
    let spec = parsed(
            "groups:
  a: {labels: {x: a, y: a}, taints: [{key: t, value: a, effect: NoSchedule}], kubelet: {config: {kubeReserved: {cpu: 1m}}}}
  b: {labels: {y: b, z: b}, taints: [{key: t, value: b, effect: NoSchedule}]}
hosts: [{name: n1, roles: [worker], groups: [a, b], labels: {z: own}, kubelet: {config: {kubeReserved: {memory: 1Gi}}}}]",
        );
    let wanted = json!({
        "labels": {"x": "a", "y": "b", "z": "own"},
        "taints": [{"key": "t", "value": "b", "effect": "NoSchedule"}],
        "kubelet": {"kubeReserved": {"cpu": "1m", "memory": "1Gi"}},
    });
    assert_eq!(json!(quorate_model::cluster::tuning::declared(&spec, &spec.hosts[0], Declared::default())), wanted);
    let select = |name: &str| limit::select(&spec, &[name.to_owned()]).map(|hosts| hosts.len());
    assert_eq!([select("b"), select("worker"), select("N1")], [Ok(1), Ok(1), Ok(1)]);
    assert!(select("etcd").is_err() && select("").is_err());
}

#[test]
fn only_a_hardened_cluster_of_our_own_gets_a_larger_burst() {
    let burst = |fields: &str, adopted_from| {
        let mut cluster = testing::cluster();
        cluster.settings = Settings { adopted_from, ..settings::resolve(&parsed(fields), None) };
        let text = render::manifest(&cluster, &cluster.hosts[&testing::name("n1")], StaticPod::ControllerManager).text;
        text.split_once("--kube-api-burst=").map(|(_, rest)| rest.lines().next().unwrap().to_owned())
    };
    assert_eq!(burst("", None).as_deref(), Some("150"));
    assert_eq!(burst("controllerManager: {args: {kube-api-burst: '400'}}", None).as_deref(), Some("400"));
    // It would restart an older cluster's controllers, and could lower what an adopted one has.
    assert_eq!(burst("security: {hardened: false}", None), None);
    assert_eq!(burst("", Some(Maker::Kubeadm)), None);
}
