use quorate_model::base::Severity::{Error, Warning};
use quorate_model::spec::{parse, parse_over};

use super::*;

const FILE: &str = "\
apiVersion: quorate/v1
name: prod
hosts:
  - {name: n1, roles: [control-plane, etcd], address: 198.18.1.11}
  - {name: n2, roles: [control-plane, etcd]}
  - {name: n3, roles: [control-plane, etcd]}
  - {name: n4, roles: [worker]}
";

fn changed(change: &str) -> Loaded {
    parse_over(parse("c.yaml", FILE.as_bytes()).unwrap(), "change.yaml", change.as_bytes()).unwrap()
}

fn of_file(text: &str) -> Vec<Finding> {
    findings(&parse("c.yaml", text.as_bytes()).unwrap())
}

#[test]
fn sound_files_have_no_findings() {
    for change in [
        "",
        "network: {secondary: {pods: 'fd85:ee78:d8a6:8607::1:0/112', services: 'fd85:ee78:d8a6:8607::1000/116'}}",
        "{network: {pods: 'fd00::/56', services: 'fd01::/112'}, hosts: [{name: n1, address: 'fd02::1'}]}",
        "{images: {repository: 'r.test:5000/k8s/', registries: {docker.io: {mirrors: ['http://[fd00::1]:5000/v2/hub']}}}}",
        "{proxy: {url: 'http://me:p%40ss@proxy.test:3128/', noProxy: [.test, 10.0.0.0/8]}, hostPolicy: {swap: disable}}",
        "kubelet: {config: {maxPods: 200, kubeReserved: {cpu: '1'}, streamingConnectionIdleTimeout: '0'}}",
        "{name: cluster.local, dns: {domain: Cluster.Local., localCache: false}}",
        "endpoint: {host: API.example.org, port: 443, extraNames: ['*.example.org', 127.0.0.1, '::1']}",
        "network: {nodes: 198.18.1.0/24, pods: 10.0.0.0/22, services: 10.1.0.0/28, plugin: none, kubeProxy: none}",
        "{apiServer: {args: {bind-address: 0.0.0.0}, files: {}}, etcd: {env: {ETCD_QUOTA_BACKEND_BYTES: 1}}}",
        "hosts: [{name: n1, advertise: 198.18.1.11, labels: {node-role.kubernetes.io/edge: , a_b: C.d}}]",
        "hosts: [{name: n2, ssh: {host: 127.0.0.1, port: 2202}}, {name: n3, ssh: {host: 127.0.0.1, port: 2203}}]",
        r#"{files: {/etc/motd: {text: "a\nb\n"}}, hooks: {afterInstall: "a\n\tb\n"}, sysctls: {net.ipv4.tcp_mem: "1\t2\t3"}}"#,
        r#"containerd: {config: {a: "b\n"}, runtimes: {own: {options: {a: "b\n"}}}}"#,
        "hosts: [{name: n2, ssh: {host: vm, jump: a}}, {name: n3, ssh: {host: vm, jump: b}}]",
    ] {
        assert_eq!(findings(&changed(change)), [], "{change}");
    }
}

#[test]
fn each_mistake_gives_one_error_that_points_at_it() {
    let cases = [
        ("invalid-flag", "etcd: {args: {heartbeat-interval: 250}}"),
        ("invalid-kubelet-config", "kubelet: {config: {cpuManagerPolicy: static}}"),
        ("invalid-kubelet-config", "kubelet: {config: {shutdownGracePeriodCriticalPods: 30s}}"),
        ("invalid-flag", "etcd: {heartbeatInterval: 250}"),
        ("invalid-file", "scheduler: {files: {/etc/kubernetes/manifests/a.yaml: hunter2}}"),
        ("invalid-file", "apiServer: {filesFrom: {/etc/kubernetes/pki/ca.key: mine}}"),
        ("invalid-file", "etcd: {files: {/etc/a/../shadow: hunter2}}"),
        ("invalid-file", "{etcd: {files: {/etc/a/b: c}}, scheduler: {files: {/etc/a/b: c}}}"),
        ("invalid-group", "hosts: [{name: n4, groups: [gpu]}]"),
        ("invalid-group", "groups: {n4: {}}"),
        ("invalid-label", "groups: {gpu: {labels: {a b: c}}}"),
        ("invalid-kubelet-config", "groups: {gpu: {kubelet: {config: {maxPods: '9'}}}}"),
        ("reserved-flag", "hosts: [{name: n4, kubelet: {config: {staticPodPath: /srv}}}]"),
        ("invalid-setting", "files: {/etc/containerd/conf.d/a.toml: {text: 'hunter2 = = b'}}"),
        ("invalid-setting", "files: {/etc/containerd/conf.d: {text: a}}"),
        ("invalid-setting", "files: {/var/run/kms/a: {text: a}}"),
        ("invalid-setting", "files: {/etc/a: {text: a}, /etc/a.d: {text: a}, /etc/a/b: {text: b}}"),
        ("invalid-setting", "{files: {/etc/a/b: {text: a}}, scheduler: {files: {/etc/a/b: c}}}"),
        ("invalid-setting", "{files: {/data/etcd/member/db: {text: a}}, etcd: {dataDir: /data/etcd}}"),
        ("invalid-setting", "{containerd: {root: /data/all}, etcd: {dataDir: /data/all/etcd}}"),
        ("invalid-setting", "hooks: {afterInstall: \"#!/bin/bash\\na\"}"),
        ("invalid-setting", "sysctls: {net.ipv4.conf.all.forwarding: 0}"),
        ("invalid-setting", "sysctls: {vm.overcommit_memory: 0}"),
        (
            "invalid-setting",
            "{sysctls: {net.ipv6.conf.all.forwarding: 0}, network: {secondary: {pods: 'fd00::/56', services: 'fd01::/112'}}}",
        ),
        ("invalid-setting", "etcd: {quota: 8}"),
        ("invalid-setting", "etcd: {dataDir: /var/lib}"),
        ("invalid-setting", "dns: {upstreams: [dns.example.org]}"),
        ("invalid-setting", "kubeProxy: {config: {mode: ipvs}}"),
        ("invalid-setting", "security: {audit: {policy: ./policy.yaml}}"),
        ("invalid-setting", "security: {oidc: {issuerUrl: 'http://id.example.org', clientId: k}}"),
        ("path-not-mounted", "apiServer: {args: {audit-log-path: /var/log/audit.log}}"),
        ("duplicate-address", "hosts: [{name: n2, advertise: 198.18.1.11}]"),
        ("duplicate-address", "hosts: [{name: n2, address: 198.18.1.11}]"),
        ("duplicate-ssh-target", "hosts: [{name: n2, ssh: {host: N3, port: 22}}]"),
        ("no-roles", "hosts: [{name: n5, roles: []}]"),
        ("unusable-address", "hosts: [{name: n2, address: 127.0.1.1}]"),
        ("unusable-address", "hosts: [{name: n2, advertise: 169.254.0.9}]"),
        ("unusable-address", "endpoint: {host: 224.0.0.1}"),
        ("unusable-address", "endpoint: {host: 0.0.0.5}"),
        ("range-overlap", "network: {pods: 10.100.0.0/16}"),
        ("range-overlap", "network: {nodes: 10.244.1.0/24}"),
        ("range-overlap", "network: {services: 198.18.0.0/16}"),
        ("range-overlap", "hosts: [{name: n2, ssh: {host: 10.96.0.7}}]"),
        ("range-overlap", "endpoint: {host: 10.244.0.1}"),
        ("invalid-range", "network: {pods: 10.244.0.1/16}"),
        ("invalid-range", "network: {pods: 0.0.0.0/0}"),
        ("invalid-range", "{network: {services: 11.0.0.0/8}, kubernetes: {version: 1.32.3}}"),
        ("range-too-small", "network: {pods: 10.244.0.0/23}"),
        ("range-too-small", "network: {nodePrefix: 8}"),
        ("range-too-small", "network: {nodePrefix: 255}"),
        ("range-too-small", "network: {services: 10.96.0.0/29}"),
        ("invalid-name", "name: my cluster"),
        ("invalid-name", "dns: {domain: a_b}"),
        ("invalid-endpoint", "endpoint: {host: 'api.example.org:6443'}"),
        ("invalid-endpoint", "endpoint: {host: 198.18.1.300}"),
        ("invalid-endpoint", "endpoint: {port: 443}"),
        ("invalid-endpoint", "endpoint: {virtualIp: {provider: builtin}}"),
        ("invalid-endpoint", "endpoint: {extraNames: [a b]}"),
        ("invalid-artifacts", "artifacts: {mirror: example.org}"),
        ("invalid-label", "hosts: [{name: n4, labels: {a/b/c: d}}]"),
        ("invalid-label", "hosts: [{name: n4, labels: {zone: eu west}}]"),
        ("invalid-taint", "hosts: [{name: n4, taints: [{key: a, effect: NoExecute}, {key: a, effect: NoExecute}]}]"),
        ("invalid-ssh", "ssh: {user: -v}"),
        ("invalid-ssh", "ssh: {host: a}"),
        ("invalid-ssh", "ssh: {options: {-o: x}}"),
        ("invalid-ssh", "hosts: [{name: n4, ssh: {host: 'n4:22'}}]"),
        ("invalid-flag", "scheduler: {args: {--v=2: }}"),
        (
            "invalid-setting",
            "apiServer: {args: {encryption-provider-config: /etc/kubernetes/pki/quorate-encryption.yaml}}",
        ),
        ("invalid-env", "scheduler: {env: {\"A\\e[2J\": x}}"),
        ("invalid-env", "etcd: {args: {log-level: info}, env: {ETCD_LOG_LEVEL: warn}}"),
        ("control-character", "etcd: {env: {A: \"hunter2\\rB=c\"}}"),
        ("control-character", "hosts: [{name: n4, ssh: {options: {User: \"a\\nb\"}}}]"),
        ("reserved-flag", "etcd: {args: {--force-new-cluster: true}}"),
        ("reserved-flag", "etcd: {env: {ETCD_INITIAL_CLUSTER_TOKEN: hunter2}}"),
        ("reserved-flag", "apiServer: {args: {advertise_address: 198.18.1.11}}"),
        ("reserved-flag", "kubelet: {config: {staticPodPath: /srv}}"),
        ("invalid-kubelet-config", "kubelet: {config: {maxPods: '200'}}"),
        ("invalid-kubelet-config", "kubelet: {config: {featureGates: {A: 'true'}}}"),
        ("invalid-kubelet-config", "kubelet: {config: {kubeReserved: {cpu: 1}}}"),
        ("version-unsupported", "kubernetes: {version: 1.28.0}"),
        ("no-service-proxy", "network: {kubeProxy: none}"),
        ("kube-proxy-mode", "{network: {kubeProxy: nftables}, kubernetes: {version: 1.30.3}}"),
        ("family-mismatch", "hosts: [{name: n2, address: 'fd00::2'}]"),
        ("family-mismatch", "hosts: [{name: n2, secondaryAddress: 'fd00::2'}]"),
        ("family-mismatch", "network: {services: 'fd00::/112'}"),
        ("family-mismatch", "network: {secondary: {pods: 10.8.0.0/16, services: 'fd00::/112'}}"),
        ("invalid-range", "network: {secondary: {pods: 'fd00::/56'}}"),
        ("invalid-range", "network: {secondary: {pods: 'fd00::/32', services: 'fd01::/112'}}"),
        ("invalid-range", "network: {secondary: {pods: 'fe80::/56', services: 'fd01::/112'}}"),
        ("range-overlap", "network: {secondary: {pods: 'fd00::/56', services: 'fd00::/112'}}"),
        ("range-too-small", "network: {secondary: {pods: 'fd00::/63', services: 'fd01::/112'}}"),
        ("unusable-address", "endpoint: {host: 'fe80::1'}"),
        ("invalid-registry", "images: {repository: 'https://r.test'}"),
        ("invalid-registry", "images: {registries: {../etc: {}}}"),
        ("invalid-registry", "images: {registries: {r.test: {mirrors: ['https://me:hunter2@m.test']}}}"),
        ("invalid-registry", "images: {registries: {r.test: {username: me, passwordEnv: hunter2!}}}"),
        ("invalid-proxy", "proxy: {url: 'me:hunter2@proxy.test:3128'}"),
        ("invalid-proxy", "proxy: {url: 'http://me:hunter2@proxy.test', passwordEnv: A}"),
        ("invalid-proxy", "proxy: {url: 'http://proxy.test', noProxy: ['a.test,b.test']}"),
        ("invalid-file", "apiServer: {files: {/a: \"b\\n\"}}"),
    ];
    for (code, change) in cases {
        let findings = findings(&changed(change));
        let [finding] = &findings[..] else { panic!("{change}: {findings:#?}") };
        assert_eq!((finding.code.as_str(), finding.severity), (code, Error), "{change}");
        let shown = format!("{} {}", finding.message, finding.details.join(" "));
        assert!(shown.contains("change.yaml:1") && !shown.contains("hunter2"), "{shown}");
        assert!(!shown.contains(char::is_control), "{shown:?}");
    }
}

#[test]
fn doubtful_choices_are_warnings() {
    for (code, change) in [
        ("no-worker", "hosts: [{name: n4, roles: [control-plane]}]"),
        ("even-voters", "hosts: [{name: n4, roles: [worker, etcd]}]"),
        ("not-a-node", "hosts: [{name: n3, roles: [etcd], labels: {a: b}}]"),
        ("range-too-small", "kubelet: {config: {maxPods: 254}}"),
    ] {
        let found: Vec<_> =
            findings(&changed(change)).iter().map(|finding| (finding.code.as_str(), finding.severity)).collect();
        assert_eq!(found, [(code, Warning)], "{change}");
    }
}

#[test]
fn both_vital_roles_must_be_filled() {
    let codes: Vec<_> =
        of_file(&FILE.replace("control-plane, etcd", "worker")).iter().map(|f| f.code.as_str()).collect();
    assert_eq!(codes, ["no-control-plane", "no-etcd"]);
}

#[test]
fn a_repeated_name_points_at_both_entries() {
    let findings = of_file(&FILE.replace("n3", "N2"));
    assert_eq!(findings.len(), 1);
    assert_eq!(findings[0].message, "2 hosts are named n2 (`name` at c.yaml:5 and `name` at c.yaml:6)");
}

#[test]
fn two_voters_are_offered_a_worker_as_the_third() {
    let findings = findings(&changed("hosts: [{name: n3, roles: [control-plane]}]"));
    assert_eq!(findings[0].fix, "add etcd to the `roles` of n4, which makes 3");
}

#[test]
fn defaults_raise_no_error_on_a_cluster_that_runs_with_other_values() {
    let loaded = changed("hosts: [{name: n2, address: 10.244.0.12}]");
    assert_eq!(findings(&loaded)[0].code.as_str(), "range-overlap");
    let running = settings::resolve(&changed("network: {pods: 10.8.0.0/16}").spec, None);
    let settings = settings::resolve(&loaded.spec, Some(&running));
    assert_eq!([spec_findings(&loaded), settings_findings(&loaded.spec, &loaded.origins, &settings)].concat(), []);
}
