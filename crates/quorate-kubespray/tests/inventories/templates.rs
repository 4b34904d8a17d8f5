//! Jinja gives what Ansible's gives, or an error: never some other value.

use serde_json::{Value, json};

use crate::{codes, field, import_files, with_variables};

const VARIABLES: &str = "n: 7\nword: node-12\nnames: [b, a, b]\nnested: {a: {x: 1}}\nbroken: '{{ missing }}'\n";

fn evaluate(template: &str) -> Result<Value, String> {
    let imported =
        with_variables(&format!("{VARIABLES}kubelet_config_extra_args:\n  value: |-\n    {template}\n")).unwrap();
    match imported.findings.first() {
        Some(finding) => Err(finding.message.clone()),
        None => Ok(field(&imported, "/kubelet/config/value")),
    }
}

#[test]
fn values() {
    let cases = [
        ("{{ n }}", json!(7)),
        ("{{ n }}{{ n }} {# note #}x", json!("77 x")),
        ("{{ 2 * -n + n ** 2 // 2 % 5 }}", json!(-10)),
        ("{{ '3' | int * '4' | int }}", json!(12)),
        ("{{ missing.a['b'] | default(n) }}", json!(7)),
        ("{{ broken | d('x') }} {{ n | default(missing) }} {{ '' | default('y', true) }}", json!("x 7 y")),
        ("{{ missing is defined or broken is not defined }}", json!(true)),
        ("a{{ 'b' if n < 3 }}", json!("a")),
        ("{% if n not in [1, 2] and word is match('node') -%} yes {%- else %}no{% endif %}", json!("yes")),
        (
            "{% set m = n + 1 %}{% for x in names if x != 'a' %}{{ x }}{{ m }}{{ ',' if not loop.last }}{% endfor %}",
            json!("b8,b8"),
        ),
        (r"{{ word | ansible.builtin.regex_replace('^(\w+)-(\d+)$', '\2.\1') }}", json!("12.node")),
        (r"{{ word | regex_search('\d+') | int }}", json!(12)),
        ("{{ '%s-%02d' | format(word.split('-')[0].upper(), n) }}", json!("NODE-07")),
        ("{{ names | union(['c']) | difference(['a']) | map('upper') | join('+') }}", json!("B+C")),
        ("{{ nested | combine({'a': {'y': 2}}, recursive=true) }}", json!({"a": {"x": 1, "y": 2}})),
        ("{{ nested | dict2items | items2dict | combine({'a': 0}) }}", json!({"a": 0})),
        ("{{ ('yes' | bool) | ternary(1, 2) }}", json!(1)),
        ("{{ 'v1.9.0' is version('1.10', '<') }}", json!(true)),
        ("{{ groups.etcd | map('extract', hostvars, 'n') | list }}", json!([7])),
        ("{{ groups['all'].index(inventory_hostname) }} {{ group_names | first }}", json!("0 etcd")),
        ("{{ hostvars.n1.kube_proxy_mode | default('hidden') }} {{ kube_proxy_mode }}", json!("hidden ipvs")),
        ("{{ helm_enabled | default(true) }}", json!(false)),
        (
            "{{ kube_service_addresses | ansible.utils.ipaddr('net') | ipaddr(3) | ipaddr('address') }}",
            json!("10.233.0.3"),
        ),
        ("{{ '10.0.0.0/8' | ipsubnet(16, n) }} {{ '10.0.0.255' | ipmath(2) }}", json!("10.7.0.0/16 10.0.1.1")),
        ("{{ lookup('vars', 'wo' ~ 'rd') }}{{ lookup('env', 'QUORATE_NEVER_SET') }}", json!("node-12")),
        ("{{ lookup('vars', 'missing', default=n) }}", json!(7)),
        ("{{ lookup('file', inventory_dir + '/hosts.ini').splitlines()[1] }}", json!("n1")),
    ];
    for (template, expected) in cases {
        assert_eq!(evaluate(template), Ok(expected), "{template}");
    }
}

#[test]
fn failures() {
    let cases = [
        ("{{ missing }}", "`missing` is undefined"),
        ("10.{{ broken }}.0.0", "`missing` is undefined"),
        ("{{ 'a' ~ missing }}", "undefined"),
        ("{{ 1 if missing == 2 else 3 }}", "undefined"),
        ("{{ [1, missing, 2] | join }}", "undefined"),
        ("{{ nested.b }}", "undefined"),
        ("{{ ansible_default_ipv4.address | default('10.0.0.1') }}", "is a fact"),
        ("{{ kubelet_max_pods | default(1) }}", "its default lies in kubespray's roles"),
        ("{{ kubelet_config_extra_args }}", "refers to itself"),
        ("{{ n | no_such_filter }}", "no_such_filter"),
        ("{{ 'x' * 99999999 }}", "only numbers"),
        ("{{ '%999999999d' | format(1) }}", "three digits"),
        ("{% macro m() %}{{ m() }}{% endmacro %}", "only `if`, `for` and `set"),
        ("{{ n", "not closed"),
    ];
    for (template, words) in cases {
        assert!(
            evaluate(template).is_err_and(|message| message.contains(words)),
            "{template}: {:?}",
            evaluate(template)
        );
    }
}

#[test]
fn a_lookup_never_runs_a_command_or_writes_a_file() {
    let folder = tempfile::tempdir().unwrap();
    let marker = folder.path().join("marker").display().to_string();
    for call in [
        format!("lookup('pipe', 'touch {marker}')"),
        format!("q('lines', 'touch {marker}')"),
        format!("lookup('password', '{marker}')"),
    ] {
        assert!(evaluate(&format!("{{{{ {call} | default('x') }}}}")).unwrap_err().contains("is never run"), "{call}");
    }
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[test]
fn what_is_not_needed_is_not_evaluated() {
    let imported =
        with_variables("mine: '{{ broken syntax'\nkubeadm_certificate_key: \"{{ lookup('pipe', 'x') }}\"\n").unwrap();
    assert_eq!((codes(&imported.findings), imported.report.len()), (vec![], 2));
}

#[test]
fn a_template_on_a_group_is_evaluated_for_each_host() {
    let hosts = "[kube_control_plane]\na id=1\nb id=2\n[etcd]\na\nb\n";
    let variables = "ip: '10.0.0.{{ id }}'\nkube_pods_subnet: '10.{{ id }}.0.0/16'\n";
    let imported = import_files(&[("hosts", hosts), ("group_vars/all", variables)]).unwrap();
    assert_eq!(field(&imported, "/hosts/1/address"), "10.0.0.2");
    assert_eq!(codes(&imported.findings), ["setting-differs"]);
}
