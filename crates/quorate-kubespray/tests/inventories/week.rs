//! What a kubespray operator's inventories ask for beyond the sample.

use serde_json::json;

use crate::{ONE_HOST, codes, field, import_files, with_variables};

#[test]
fn an_undefined_value_never_becomes_an_empty_one() {
    let nic = "nic: {dns: [198.18.0.53, 198.18.0.54, 198.18.0.55], domain: '{{ not_here }}'}\n";
    let servers =
        |template: &str| with_variables(&format!("{nic}upstream_dns_servers: \"{{{{ {template} }}}}\"")).unwrap();
    for template in
        ["nic.dns[:2]", "nic.domain | default(nic.dns[:2])", "(nic.dns[:2] + [nic.domain | d(none)]) | select | list"]
    {
        assert_eq!(field(&servers(template), "/dns/upstreams"), json!(["198.18.0.53", "198.18.0.54"]), "{template}");
    }
    for template in [
        "gone[:2]",
        "nic.domain[1:]",
        "[] | union(gone)",
        "nic.values() | select | list",
        "[] if gone is match('x') else []",
        "gone | list",
        "gone | length",
    ] {
        assert!(codes(&servers(template).findings).contains(&"cannot-evaluate"), "{template}");
    }
}

#[test]
fn these_are_carried() {
    let calico = "calico_network_backend: bird\npeer_with_router: true\nnat_outgoing: false\npeers: [{as: 64513, router_id: 198.18.0.1}]";
    let runtime = "containerd_default_runtime: gpu\ncontainerd_additional_runtimes: [{name: gpu, type: t, options: {BinaryName: '\"/bin/x\"'}}]";
    for (variables, pointer, value) in [
        (calico, "/addons/calico/peers/router-1", json!({"address": "198.18.0.1", "asn": 64513, "localAsn": 64512})),
        (calico, "/addons/calico/values/installation/calicoNetwork/ipPools/0/natOutgoing", json!("Disabled")),
        (
            runtime,
            "/containerd/runtimes/gpu",
            json!({"type": "t", "options": {"BinaryName": "/bin/x"}, "default": true}),
        ),
        ("kube_network_plugin: custom_cni\nkube_proxy_remove: true", "/network/plugin", json!("none")),
        ("kubelet_custom_flags: [--v=3]", "/kubelet/args", json!({"v": "3"})),
        ("additional_sysctl: [{name: vm.swappiness, value: 1}]", "/sysctls", json!({"vm.swappiness": "1"})),
        (
            "apiserver_extra_volumes: [{name: k, hostPath: /a/b, mountPath: /c, readOnly: false}]",
            "/apiServer/volumes/0/writable",
            json!(true),
        ),
        ("drain_timeout: 600s", "/upgrade/drainTimeout", json!("10m")),
        ("helm_enabled: true\nkube_apiserver_insecure_port: 0", "/helm", json!(true)),
        ("argocd_enabled: true", "/addons/argo-cd", json!({})),
    ] {
        let imported = with_variables(variables).unwrap();
        assert_eq!((field(&imported, pointer), codes(&imported.findings)), (value, vec![]), "{variables}");
    }
}

#[test]
fn a_setting_of_one_host_stays_on_it() {
    let imported =
        import_files(&[("hosts.ini", &format!("{ONE_HOST}n2 containerd_storage_dir=/data/images\n"))]).unwrap();
    assert_eq!(
        [field(&imported, "/containerd/root"), field(&imported, "/hosts/1/containerd/root")],
        [json!(null), json!("/data/images")]
    );
}

#[test]
fn an_overlay_settles_ipsec() {
    let imported =
        with_variables("kube_network_plugin: cilium\nkube_owner: root\ncilium_encryption_enabled: true").unwrap();
    assert_eq!(codes(&imported.findings), ["setting-unsupported"]);
    let base = quorate_model::spec::Loaded { spec: imported.spec.clone(), origins: imported.origins.clone() };
    let merged = quorate_model::spec::parse_over(
        base,
        "over.yaml",
        b"addons: {cilium: {values: {encryption: {enabled: true}}}}",
    )
    .unwrap();
    assert_eq!(imported.findings_after_overlay(&merged.spec), []);
}

#[test]
fn other_files_are_skipped_and_pasted_text_is_named() {
    let files = [
        ("hosts.ini", ONE_HOST),
        ("LICENSE", "Some License\nAll rights."),
        ("app.yaml", "apiVersion: v1\n---\napiVersion: v1\n"),
    ];
    assert_eq!(import_files(&files).unwrap().spec.hosts.len(), 1);
    assert!(with_variables("ansible_user: “ops”").unwrap().findings[0].message.contains("typographic"));
    assert!(import_files(&[("hosts.yaml", "```yaml\nall: {}\n```")]).unwrap_err().message.contains("Markdown"));
}

#[test]
fn five_thousand_hosts_may_each_look_at_all_but_not_share_a_megabyte() {
    let import =
        |variables: &str| import_files(&[("hosts", &format!("{ONE_HOST}n[2:5000]\n")), ("group_vars/all", variables)]);
    let labels = "place: '{{ groups.all.index(inventory_hostname) }}'
total: \"{{ groups.all | map('extract', hostvars, 'place') | map('int') | sum }}\"
node_labels: {a: '{{ groups.all | length }}', b: '{{ inventory_hostname in groups.kube_node }}', c: '{{ total }}'}";
    let imported = import(labels).unwrap();
    assert_eq!(field(&imported, "/hosts/7/labels"), json!({"a": "5000", "b": "True", "c": "12497500"}));
    let written = quorate_model::spec::to_yaml(&imported.spec, false);
    assert_eq!(quorate_model::spec::parse("cluster.yaml", written.as_bytes()).unwrap().spec.hosts.len(), 5000);
    assert!(import(&format!("node_labels: {{a: {}}}", "x".repeat(1 << 20))).unwrap_err().message.contains("64 MiB"));
}

#[test]
fn too_many_values_are_refused() {
    assert!(
        with_variables(&format!("a: [{}]", "{},".repeat(510_000))).unwrap_err().message.contains("limit of 500000")
    );
    let variables: String = (0..20_100).map(|index| format!("v{index}: 1\n")).collect();
    assert!(with_variables(&variables).unwrap_err().message.contains("limit of 20000"));
}

#[test]
fn kubeadms_etcd_is_on_the_control_planes() {
    let hosts = "[kube_control_plane]\na\n[etcd]\na\nb\n[kube_node]\nb\n[all:vars]\netcd_deployment_type=kubeadm\n";
    let imported = import_files(&[("hosts.ini", hosts)]).unwrap();
    let roles = ["/hosts/0/roles", "/hosts/1/roles"].map(|path| field(&imported, path));
    assert_eq!(roles, [json!(["control-plane", "etcd"]), json!(["worker"])]);
}

#[test]
fn dockers_mirrors_are_not_lost_in_silence() {
    let imported = with_variables("container_manager: docker\ndocker_registry_mirrors: [https://m.example]").unwrap();
    assert!(
        imported.findings.iter().any(|finding| finding.fix.contains("images.registries")),
        "{:?}",
        imported.findings
    );
}
