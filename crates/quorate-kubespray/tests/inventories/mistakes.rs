//! What people get wrong in these files is named, with its file and line.

use quorate_model::spec::Loaded;
use quorate_planner::resolve::validate;

use crate::{ONE_HOST, codes, import, shown, write};

#[test]
fn findings() {
    let ini = |more: &str| vec![("hosts", format!("{ONE_HOST}{more}"))];
    let and = |name, text: &str| [ini(""), vec![(name, text.to_owned())]].concat();
    let variables = |text: &str| and("group_vars/all.yml", text);
    let cases = [
        (
            ini("n2 ansible_host=a  # ip=10.0.0.2 etcd_member_name=e"),
            "setting-in-comment",
            "hosts:7 hides `ip` of `n2`",
        ),
        (ini("[all:vars]\nmine=a # why"), "comment-in-value", "`mine` at hosts:8"),
        (ini("etcd"), "group-as-host", "`etcd` at hosts:7 is a group"),
        (ini("n1"), "inventory-duplicate", "at hosts:6 and again on line 7"),
        (
            ini("[a]\nn1 ip=10.0.0.1\n[b]\nn1 ip=10.0.0.2"),
            "inventory-duplicate",
            "`ip` at hosts:10 replaces another value at hosts:8",
        ),
        (ini("[kube_nodes]\nn1\nn2\n[etcd]\nn2"), "group-misspelt", "`kube_nodes` at hosts:7"),
        (ini("[all]\nbastion ansible_private_key_file=k"), "bastion-key", "at hosts:8 is not used"),
        (ini("[all]\nn2"), "host-left-out", "`n2` at hosts:8"),
        (variables("a: 1\na: 2"), "inventory-duplicate", "`a` at group_vars/all.yml:2 replaces the one on line 1"),
        (ini("n2 IP=10.0.0.2"), "variable-misspelt", "rename it to ip"),
        (variables("kube_pod_subnet: 10.1.0.0/16"), "variable-misspelt", "rename it to kube_pods_subnet"),
        (
            variables("\nkube_version: 1.30"),
            "invalid-value",
            "`kube_version` at group_vars/all.yml:2 should be a version",
        ),
        (
            variables("kube_pods_subnet: \"{{ lookup('env', 'NO_SUCH_RANGE') }}\""),
            "invalid-value",
            "`kube_pods_subnet`",
        ),
        (variables("ip: 10.0.0.1/24"), "invalid-value", "should be an IP address"),
        (variables("node_taints: [a=b]"), "invalid-value", "key=value:NoSchedule"),
        (variables("ansible_ssh_extra_args: -F my.conf"), "setting-unsupported", "--ssh-config"),
        (variables("metallb_enabled: true"), "kubespray-assertion", "kube_proxy_strict_arp: true"),
        (and("group_vars/k8s-cluster/a.yml", "a: 1"), "inventory-ignored", "k8s-cluster is not read, because no group"),
        (and("host_vars/n9.yml", "a: 1"), "inventory-ignored", "n9.yml is not read, because no host"),
        (and("deploy.sh", "#!/bin/sh\n"), "inventory-ignored", "deploy.sh is not a static inventory"),
        (and("more.yml", "etcd:\n  n2:\n"), "inventory-ignored", "`n2` of the group `etcd` at more.yml:2"),
        (
            [variables("a: 1"), vec![("group_vars/all/b", "b: 1".into())]].concat(),
            "inventory-ignored",
            "all.yml is not read",
        ),
        (
            [variables("kube_proxy_mode: iptables"), vec![("group_vars/k8s_cluster", "kube_proxy_mode: ipvs".into())]]
                .concat(),
            "setting-overridden",
            "change it at group_vars/k8s_cluster:1",
        ),
    ];
    for (files, code, words) in cases {
        let folder = write(&files);
        let imported = import(folder.path()).unwrap();
        let shown = shown(&imported, folder.path());
        assert!(codes(&imported.findings) == [code] && shown.contains(words), "{files:?}:\n{shown}");
    }
}

#[test]
fn errors() {
    let cases = [
        ("[kube_node]\nn1\n[etcd:children]\nn1", Some(4), "`n1` is a host"),
        ("[etcd]\nn1\n[k8s_cluster:children]\nkube_nod", Some(4), "there is no group `kube_nod`"),
        ("[etcd]\nn1\n[etdc:vars]\na=1", Some(3), "there is no group `etdc`"),
        ("[etcd:child]", Some(1), "invalid section"),
        ("[etcd]\nn1 n2", Some(2), "expected NAME=VALUE after the host `n1`"),
        ("[etcd]\nn1\nip=10.0.0.1", Some(3), "a variable stands where"),
        ("[etcd]\nn1 a='b", Some(2), "quote is not closed"),
        ("[etcd]\nn[3:1]", Some(2), "invalid range"),
        ("[etcd]\nn[01:100]", Some(2), "invalid range"),
        ("[etcd]\nn_1", Some(2), "cannot be the name of a Node"),
        ("etcd:\n  hosts:\n    - n1", Some(2), "is not a mapping"),
        ("all:\n  vars:\n    a: {{ b }}", Some(3), "used as a key"),
        ("plugin: aws_ec2", Some(1), "dynamic inventory"),
        ("#!/usr/bin/env python\n", None, "dynamic inventory"),
        ("apiVersion: quorate/v1", None, "is not an Ansible inventory"),
        ("[masters]\nn1", None, "no host is in any of kubespray's groups"),
        ("", None, "lists no hosts"),
    ];
    for (text, line, words) in cases {
        let error = import(&write(&[("hosts", text)]).path().join("hosts")).unwrap_err();
        assert!(
            error.line == line && error.message.contains(words) && error.file.ends_with("hosts"),
            "{text}: {error}"
        );
    }
}

#[test]
fn the_general_checks_point_into_the_inventory() {
    let hosts = "[kube_control_plane]\n[kube_node]\nn1 ip=10.0.0.1\nn2 ip=10.0.0.1\n[all:vars]\nkube_pods_subnet=10.233.0.0/24\n";
    let imported = import(write(&[("hosts", hosts)]).path()).unwrap();
    let loaded = Loaded { spec: imported.spec, origins: imported.origins };
    let findings = validate::findings(&loaded);
    let places = [
        ("no-control-plane", "hosts:1"),
        ("duplicate-address", "hosts:4"),
        ("range-too-small", "hosts:6"),
        ("range-overlap", "kubespray's default"),
    ];
    for (code, place) in places {
        let finding = findings.iter().find(|finding| finding.code.as_str() == code);
        assert!(format!("{finding:?}").contains(place), "{code}: {finding:?}");
    }
}
