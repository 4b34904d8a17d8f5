use quorate_model::base::Finding;
use quorate_model::spec::{parse, to_yaml};

use crate::resolve::validate::findings;

const HEAD: &str = "apiVersion: quorate/v1\nname: a\n\
    hosts: [{name: n1, roles: [control-plane, etcd, worker], address: 198.18.1.11}]\n";

const KUBE_VIP: &str = "endpoint: {virtualIp: {address: 198.18.1.100, provider: kube-vip, kubeVip: {services: true}}}";

fn of(rest: &str) -> Vec<Finding> {
    let mut found = findings(&parse("c.yaml", format!("{HEAD}{rest}").as_bytes()).unwrap());
    // The default version has deprecated ipvs.
    found.retain(|finding| finding.code.as_str() != "end-of-life");
    found
}

#[test]
fn sound_combinations_have_no_findings() {
    for rest in [
        "network: {plugin: cilium, kubeProxy: none}\ndns: {localCache: true}",
        &format!("{KUBE_VIP}\naddons: {{metallb: {{values: {{loadBalancerClass: a.test/b}}}}}}"),
        "network: {plugin: calico, kubeProxy: ipvs}\naddons: {metallb: {pools: {a: 198.18.1.200-198.18.1.209}}, metrics-server: }",
        "network: {plugin: calico, kubeProxy: none}\naddons: {calico: {values: {kubernetesServiceEndpoint: {host: lb}}}}",
        "network: {plugin: flannel}\naddons: {flannel: {version: v0.28.1, values: {podCidr: 10.244.0.0/16}}}",
        "network: {plugin: none}\naddons: {cilium: {chart: cilium, repository: 'https://a.test', version: 1.15.0}}",
        "addons: {a: {chart: 'oci://a.test/b/c', version: 1.0.0-rc.1}, b: {chart: ./b}, c: {manifest: c}, d: {enabled: false}}",
        "addons: {metallb: {pools: {a: {addresses: [10.9.0.0/28], announce: bgp}},\n  \
         peers: {r: {address: 198.18.1.1, asn: 1, localAsn: 2, holdTime: 90s, password: 1234}}}}",
    ] {
        assert_eq!(of(rest), [], "{rest}");
    }
}

#[test]
fn each_mistake_gives_one_error_with_its_line() {
    let cilium = |values: &str| {
        format!("network: {{plugin: cilium, kubeProxy: none}}\naddons: {{cilium: {{values: {values}}}}}")
    };
    let pools = |pools: &str| format!("addons: {{metallb: {{pools: {pools}}}}}");
    let cases: &[(&str, &str)] = &[
        ("invalid-addon", "addons: {Big: {chart: ./a}}"),
        ("invalid-addon", "addons: {metalb: {}}"),
        ("invalid-addon", "addons: {a: {chart: a, repository: 'https://a.test'}}"),
        ("invalid-addon", "addons: {a: {chart: a, version: '^1.2.3'}}"),
        ("invalid-addon", "addons: {a: {chart: --help, version: 1.2.3}}"),
        ("invalid-addon", "addons: {a: {chart: a, repository: 'https://me:hunter2@a.test', version: 1.2.3}}"),
        ("invalid-addon", "addons: {a: {chart: ./a, version: 1.2.3}}"),
        ("invalid-addon", "addons: {a: {manifest: a, values: {}}}"),
        ("invalid-addon", "addons: {a: {manifest: a}, a-crds: {manifest: b}}"),
        ("invalid-addon", "addons: {a: {chart: ./a, pools: {}}}"),
        ("invalid-addon", "network: {plugin: cilium}\naddons: {cilium: {enabled: false}}"),
        ("addon-conflict", "network: {plugin: cilium}\naddons: {flannel: {}}"),
        ("addon-conflict", "network: {plugin: flannel}\naddons: {flannel: {values: {podCidr: 10.1.0.0/16}}}"),
        ("addon-conflict", &cilium("{k8sServiceHost: 10.96.0.1}")),
        ("addon-conflict", &cilium("{kubeProxyReplacement: strict}")),
        ("addon-conflict", &format!("network: {{kubeProxy: ipvs, strictArp: false}}\n{}", pools("{a: [10.9.0.0/28]}"))),
        ("addon-conflict", &format!("{KUBE_VIP}\naddons: {{metallb: }}")),
        ("no-service-proxy", &cilium("{kubeProxyReplacement: false}")),
        ("no-service-proxy", "network: {plugin: flannel, kubeProxy: none}"),
        ("no-service-proxy", "network: {plugin: calico, kubeProxy: none}"),
        ("invalid-pool", &pools("{a: [10.9.0.9-10.9.0.1]}")),
        ("invalid-pool", &pools("{a: ['fd00::/120']}")),
        ("invalid-pool", &pools("{a: {addresses: [10.9.0.0/28], announce: bgp}}")),
        ("invalid-pool", "addons: {metallb: {peers: {r: {address: 198.18.1.1, asn: 1, localAsn: 2}}}}"),
        ("range-overlap", &pools("{a: [10.9.0.0/28], b: [10.9.0.15-10.9.0.20]}")),
        ("range-overlap", &pools("{a: [198.18.1.0/24]}")),
        ("range-overlap", &pools("{a: [10.96.1.0/24]}")),
        ("range-overlap", &format!("endpoint: {{host: 198.18.1.100}}\n{}", pools("{a: [198.18.1.100-198.18.1.110]}"))),
    ];
    for &(code, rest) in cases {
        let found = of(rest);
        let [finding] = &found[..] else { panic!("{rest}: {found:#?}") };
        assert!(finding.code.as_str() == code && finding.is_error(), "{rest}: {finding:?}");
        assert!(finding.message.contains("at c.yaml:") && !format!("{finding:?}").contains("hunter2"), "{finding:?}");
    }
    assert_eq!(of("addons: {metalb: {}}")[0].fix, "did you mean `metallb`?");
}

#[test]
fn a_misspelt_field_has_its_line() {
    for (rest, words) in
        [("addons:\n  a:\n    valeus: {}", "`values`"), ("addons:\n\n  metallb: {pools: {a: {ranges: []}}}", "ranges")]
    {
        let error = parse("c.yaml", format!("{HEAD}{rest}").as_bytes()).unwrap_err();
        assert!(error.line == Some(6) && format!("{} {}", error.message, error.fix).contains(words), "{error}");
    }
}

#[test]
fn the_declared_order_survives_printing() {
    let spec =
        parse("c.yaml", format!("{HEAD}addons: {{z: {{chart: ./z}}, a: {{chart: ./a}}}}").as_bytes()).unwrap().spec;
    let again = parse("printed", to_yaml(&spec, false).as_bytes()).unwrap().spec;
    assert_eq!(Vec::from_iter(again.addons.0.iter().map(|(name, _)| name)), ["z", "a"]);
}
