//! What each variable becomes.

use quorate_kubespray::Outcome;
use quorate_kubespray::Outcome::{Carried, NotNeeded, Unsupported};
use quorate_model::base::{Finding, finding};
use quorate_model::spec;
use quorate_model::spec::Loaded;
use serde_json::json;

use crate::{FIXTURES, ONE_HOST, codes, field, fixture, import, import_files, shown, with_variables};

#[test]
fn the_fixtures_give_these_specs_and_reports() {
    for name in FIXTURES {
        let path = fixture(name);
        let (imported, folder) = (import(&path).unwrap(), if path.is_dir() { &path } else { path.parent().unwrap() });
        insta::assert_snapshot!(folder.file_name().unwrap().to_str().unwrap(), shown(&imported, folder));
        let printed = spec::to_yaml(&imported.spec, false);
        assert_eq!(spec::parse("printed", printed.as_bytes()).unwrap().spec, imported.spec, "{name}");
    }
}

#[test]
fn origins_name_the_variable_and_its_line() {
    let imported =
        import_files(&[("hosts", "[etcd]\n\nN1.example ip=10.0.0.1 access_ip=10.1.0.1 ansible_user=a\n")]).unwrap();
    for (path, key) in
        [("hosts.n1.example.advertise", "access_ip"), ("hosts.n1.example.address", "ip"), ("ssh.user", "ansible_user")]
    {
        let origin = &imported.origins.0[path];
        assert_eq!((origin.key.as_str(), origin.line), (key, 3));
    }
}

#[test]
fn ansible_host_is_never_the_address() {
    let imported = import_files(&[("hosts", "[etcd]\na ansible_host=10.0.0.1\nb ip=10.0.0.2\n")]).unwrap();
    let [a, b] = &imported.spec.hosts[..] else { panic!() };
    assert_eq!((a.address, imported.spec.ssh_for(a).host.unwrap().as_str()), (None, "10.0.0.1"));
    assert_eq!(imported.spec.ssh_for(b).host.unwrap(), "b");
}

#[test]
fn settings() {
    let vip = "kube_vip_enabled: true\nkube_vip_controlplane_enabled: true\nkube_vip_address: 10.0.0.9\n";
    let name = "apiserver_loadbalancer_domain_name: api.example\n";
    let cases = [
        (format!("{vip}kube_vip_services_enabled: true"), "/endpoint/virtualIp/provider", json!("kube-vip")),
        (format!("{vip}kube_vip_bgp_enabled: true"), "/endpoint/virtualIp/provider", json!("kube-vip")),
        (format!("{name}loadbalancer_apiserver: {{port: 443}}"), "/endpoint/host", json!("api.example")),
        (
            format!("{name}loadbalancer_apiserver: {{address: 10.0.0.9}}"),
            "/endpoint/extraNames",
            json!(["api.example"]),
        ),
        ("kube_proxy_remove: true".into(), "/network/kubeProxy", json!("none")),
        ("cilium_kube_proxy_replacement: true".into(), "/network/kubeProxy", json!("ipvs")),
        ("kube_pods_subnet:".into(), "/network/pods", json!("10.233.64.0/18")),
        ("kube_oidc_url: https://id.example".into(), "/security/oidc", json!(null)),
        ("kube_oidc_auth: true\nkube_oidc_client_id: k".into(), "/security/oidc/clientId", json!("k")),
        ("kube_oidc_auth: true\nkube_oidc_ca_cert: UEVN".into(), "/security/oidc/ca", json!("PEM")),
        ("kube_encrypt_secret_data: yes".into(), "/security/encryptSecrets", json!(true)),
        ("kube_encrypt_secret_data: false".into(), "/security/encryptSecrets", json!(null)),
        ("kubernetes_audit: true\naudit_log_maxage: '7'".into(), "/security/audit/maxAge", json!(7)),
        (
            "kubernetes_audit: true\naudit_policy_custom_rules: |\n  - level: None\n    verbs: [get]".into(),
            "/security/audit/policy",
            json!("apiVersion: audit.k8s.io/v1\nkind: Policy\nrules:\n  - level: None\n    verbs: [get]\n"),
        ),
        ("kube_proxy_sync_period: 9s".into(), "/kubeProxy/config", json!({"ipvs": {"syncPeriod": "9s"}})),
        ("kubelet_node_config_extra_args: {maxPods: 9}".into(), "/hosts/0/kubelet/config/maxPods", json!(9)),
        ("etcd_data_dir: /data/etcd".into(), "/etcd/dataDir", json!("/data/etcd")),
        (
            "kube_feature_gates: [A=true]\nkubelet_feature_gates: [B=False]".into(),
            "/kubelet/config/featureGates",
            json!({"B": false}),
        ),
        (
            "metallb_enabled: true\nmetallb_ip_range: [10.0.0.0/28]".into(),
            "/addons/metallb/pools/loadbalanced/0",
            json!("10.0.0.0/28"),
        ),
    ];
    for (variables, pointer, expected) in cases {
        assert_eq!(field(&with_variables(&variables).unwrap(), pointer), expected, "{variables}");
    }
}

#[test]
fn a_kubelet_setting_that_differs_goes_on_each_host() {
    let hosts = "[kube_control_plane]\na\n[etcd]\na\n[kube_node]\nb kubelet_max_pods=30\nc kubelet_max_pods=40\n";
    let imported = import_files(&[("hosts", hosts)]).unwrap();
    let limits = [0, 1, 2].map(|host| field(&imported, &format!("/hosts/{host}/kubelet/config/maxPods")));
    assert_eq!((limits, imported.spec.kubelet.config), ([json!(null), json!(30), json!(40)], None));
    assert_eq!(imported.findings, []);
}

#[test]
fn each_changed_variable_is_accounted_for() {
    let cases: [(&str, Outcome, &[&str]); 17] = [
        ("kubelet_max_pods: 50", Carried, &[]),
        ("kubeconfig_localhost: true", NotNeeded, &[]),
        ("cilium_debug: true", NotNeeded, &[]),
        ("ingress_nginx_namespace: edge", NotNeeded, &[]),
        ("our_own: 1", NotNeeded, &[]),
        ("kube_image_repo: k8s.gcr.io", NotNeeded, &[]),
        ("kube_image_repo: r.example/k8s", Carried, &["setting-unsupported"]),
        ("kube_image_repo: '{{ gcr_image_repo }}/google-containers'", NotNeeded, &[]),
        ("dns_mode: coredns_dual", Unsupported, &["setting-unsupported"]),
        ("ipip: true", Unsupported, &["setting-unsupported"]),
        ("dashboard_enabled: true", Unsupported, &["setting-unsupported"]),
        ("calico_ip_auto_method: interface=eth1", Unsupported, &["setting-unsupported"]),
        ("kubelet_of_a_later_release: 1", Unsupported, &["setting-unsupported"]),
        // kubespray itself has long ignored this one.
        ("kube_basic_auth: yes", Unsupported, &["setting-unsupported"]),
        ("kube_token_auth: yes", Unsupported, &["setting-unsupported"]),
        ("kube_encrypt_secret_data: '{{ missing }}'", Unsupported, &["cannot-evaluate"]),
        ("kube_network_plugin: weave", Unsupported, &["setting-unsupported"]),
    ];
    for (index, (variables, outcome, expected)) in cases.into_iter().enumerate() {
        let imported = with_variables(variables).unwrap();
        let outcomes: Vec<_> = imported.report.iter().map(|row| (row.outcome, row.line)).collect();
        assert_eq!((&outcomes[..], &codes(&imported.findings)[..]), (&[(outcome, 1)][..], expected), "{variables}");
        assert_eq!(finding::any_error(&imported.findings), index >= 14, "{variables}");
    }
}

#[test]
fn defaults_make_no_noise_however_they_are_quoted() {
    let variables = "helm_enabled: 'false'\nndots: '2'\nkube_proxy_mode: ipvs\netcd_data_dir: /var/lib/etcd\n\
        event_ttl_duration: 1h0m0s\nmetallb_speaker_enabled: '{{metallb_enabled}}'\nkubeadm_patches: []\n";
    let imported = with_variables(variables).unwrap();
    assert_eq!((imported.findings, imported.report), (vec![], vec![]));
    assert_eq!(imported.spec, with_variables("").unwrap().spec);
}

#[test]
#[ignore = "needs checkouts of kubespray in QUORATE_TEST_KUBESPRAY"]
fn kubesprays_own_samples_make_no_noise() {
    let checkouts = std::env::var_os("QUORATE_TEST_KUBESPRAY").unwrap();
    for checkout in std::env::split_paths(&checkouts) {
        let folder = crate::write(&[("hosts.ini", ONE_HOST)]);
        std::os::unix::fs::symlink(checkout.join("inventory/sample/group_vars"), folder.path().join("group_vars"))
            .unwrap();
        let imported = import(folder.path()).unwrap();
        assert!(
            imported.findings.is_empty() && imported.report.is_empty(),
            "{checkout:?}:\n{}",
            shown(&imported, folder.path())
        );
        assert_eq!(imported.origins.0["network.pods"].file.rsplit('/').next(), Some("k8s-cluster.yml"));
    }
}

#[test]
fn an_overlay_settles_the_findings_about_what_it_replaces() {
    let variables = "kube_network_plugin: weave\nip: '{{ ansible_eth1.ipv4.address }}'\nkube_external_ca_mode: true\n";
    let imported = with_variables(variables).unwrap();
    let left = |overlay: &str| {
        let base = Loaded { spec: imported.spec.clone(), origins: imported.origins.clone() };
        let merged = spec::parse_over(base, "overlay", overlay.as_bytes()).unwrap().spec;
        let variable = |finding: Finding| finding.message.split('`').nth(1).unwrap().to_owned();
        imported.findings_after_overlay(&merged).into_iter().map(variable).collect::<Vec<_>>()
    };
    assert_eq!(left("name: other"), ["kube_network_plugin", "ip", "kube_external_ca_mode"]);
    assert_eq!(left("network: {plugin: direct, nodes: 10.0.0.0/24}"), ["kube_external_ca_mode"]);
    assert_eq!(left("hosts: [{name: n1, address: 10.0.0.1}]"), ["kube_network_plugin", "kube_external_ca_mode"]);
}

/// A new field of `cluster.yaml` fails this until it is mapped, or listed here as having no variable.
#[test]
fn every_field_of_the_spec_has_a_variable_or_is_known_to_have_none() {
    let without = [
        "apiVersion",
        "artifacts.",
        "backups",
        "certificates.lifetime",
        "metrics.port",
        "security.hardened",
        "security.podSecurity",
        "upgrade.",
        "id",
        "network.nodes",
        ".groups",
        ".authorities",
        ".files",
        "Server.env",
        "Manager.env",
        "scheduler.env",
    ];
    let (tables, endpoint) = (quorate_kubespray::variables_table(), Some(spec::model::EndpointSpec::default()));
    let mut fields = json!(spec::model::Spec { endpoint, ..with_variables("").unwrap().spec });
    fields["hosts[]"] = fields.as_object_mut().unwrap().remove("hosts").unwrap()[0].take();
    for (section, value) in fields.as_object().unwrap() {
        let inner = value.as_object().map(|map| map.keys().map(|key| format!("{section}.{key}")).collect());
        for path in inner.unwrap_or(vec![section.clone()]) {
            assert!(tables.contains(&path) || without.iter().any(|part| path.contains(part)), "{path} is not mapped");
        }
    }
}
