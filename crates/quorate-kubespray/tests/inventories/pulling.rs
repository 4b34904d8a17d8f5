//! Registries, the proxy, IPv6 and host policy.

use std::path::Path;

use quorate_model::spec;
use quorate_model::spec::Loaded;
use quorate_planner::resolve::validate;
use serde_json::json;

use crate::{codes, field, shown, with_variables};

#[test]
fn each_variable_reaches_its_field_and_no_password_does() {
    let variables = r#"
kube_image_repo: r.test:5000
quay_image_repo: "{{ kube_image_repo }}"
containerd_registries_mirrors:
  - {prefix: docker.io, mirrors: [{host: "https://m.test", skip_verify: true}, {host: "https://registry-1.docker.io"}]}
  - {prefix: "r.test:5000", mirrors: [{host: "http://r.test:5000"}]}
containerd_registry_auth: [{registry: "r.test:5000", username: me, password: hunter2}]
https_proxy: http://squid:hunter2@proxy.test:3128/
additional_no_proxy: "a.test, 10.0.0.0/8"
preinstall_selinux_state: disabled
kubelet_fail_swap_on: true
"#;
    let imported = with_variables(variables).unwrap();
    let registries = json!({
        "docker.io": {"mirrors": ["https://m.test"]},
        "m.test": {"skipVerify": true},
        "r.test:5000": {"plainHttp": true, "username": "me", "passwordEnv": "QUORATE_PASSWORD_R_TEST_5000"},
    });
    let written = spec::to_json(&imported.spec);
    assert_eq!(written["images"], json!({"repository": "r.test:5000", "registries": registries}));
    let url = "http://squid@proxy.test:3128";
    let proxy = json!({"url": url, "noProxy": ["a.test", "10.0.0.0/8"], "passwordEnv": "QUORATE_PROXY_PASSWORD"});
    assert_eq!(written["proxy"], proxy);
    assert_eq!(written["hostPolicy"], json!({"selinux": "permissive", "swap": "disable"}));
    assert_eq!(codes(&imported.findings), ["secret-not-carried"; 2]);
    assert!(!shown(&imported, Path::new("/nowhere")).contains("hunter2"));
}

#[test]
fn ipv6_goes_beside_ipv4_or_in_its_place() {
    let pods = "fd85:ee78:d8a6:8607::1:0/112";
    for (variables, range, address) in [
        ("enable_dual_stack_networks: true", "/network/secondary/pods", "/hosts/0/secondaryAddress"),
        ("ipv6_stack: true\nipv4_stack: false", "/network/pods", "/hosts/0/address"),
    ] {
        let imported = with_variables(&format!("{variables}\nip: 10.0.0.1\nip6: 'fd00::1'")).unwrap();
        assert_eq!((field(&imported, range), field(&imported, address)), (json!(pods), json!("fd00::1")));
        let found = validate::findings(&Loaded { spec: imported.spec, origins: imported.origins });
        assert!(!found.iter().any(|it| it.is_error()), "{found:#?}");
    }
    assert!(field(&with_variables("ip6: 'fd00::1'").unwrap(), "/hosts/0/secondaryAddress").is_null());
}
