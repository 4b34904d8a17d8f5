//! Input that would take too long or too much memory is refused, with its line and the limit.

use quorate_kubespray::{Imported, InventoryError};

use crate::{ONE_HOST, import, import_files, with_variables, write};

#[track_caller]
fn assert_refused(result: Result<Imported, InventoryError>, words: &str) -> InventoryError {
    let error = result.unwrap_err();
    assert!(error.message.contains(words), "{error}");
    error
}

fn hosts(text: &str) -> Result<Imported, InventoryError> {
    import_files(&[("hosts.ini", text)])
}

#[test]
fn huge_ranges() {
    for pattern in ["n[1:99999999999999999999]", "n[0:999]-[0:999]-[0:999]", "a[1:15000]\nb[1:15000]"] {
        let error = assert_refused(hosts(&format!("[kube_node]\n{pattern}\n")), "more hosts than the limit of 20000");
        assert_eq!(error.line, Some(1 + pattern.lines().count()));
    }
    let variables: String = (0..100).map(|index| format!(" v{index}=1")).collect();
    assert_refused(hosts(&format!("[kube_node]\nn[1:15000]{variables}\n")), "limit of 1000000");
}

#[test]
fn cyclic_and_deep_groups() {
    let cycle = format!("{ONE_HOST}[a:children]\nb\n[b:children]\nc\n[c:children]\na\n");
    assert_eq!(assert_refused(hosts(&cycle), "groups contain each other: `a` > `b` > `c` > `a`").line, Some(8));
    assert_refused(hosts(&format!("{ONE_HOST}[etcd:children]\netcd\n")), "`etcd` > `etcd`");
    assert_refused(hosts(&format!("{ONE_HOST}[etcd:children]\nall\n")), "contain each other");
    let chain = |depth| (1..depth).map(|index| format!("[g{index}:children]\ng{}\n", index + 1)).collect::<String>();
    assert!(hosts(&format!("{ONE_HOST}{}[g32]\n", chain(32))).is_ok());
    assert_refused(hosts(&format!("{ONE_HOST}{}[g33]\n", chain(33))), "limit of 32");
}

#[test]
fn alias_bombs_and_deep_values() {
    let level = |index: usize| format!("a{}: &a{0} [{}]\n", index + 1, format!("*a{index}, ").repeat(9));
    let bomb = format!("a0: &a0 x\n{}", (0..12).map(level).collect::<String>());
    assert_refused(with_variables(&bomb), "limit of 200000 values");
    assert_refused(with_variables("a: &a [*a]"), "refers to itself");
    assert_refused(with_variables(&format!("a: {}{}", "[".repeat(100), "]".repeat(100))), "limit of 64");
    assert!(with_variables(&format!("a: {}", "[".repeat(100_000))).is_err());
}

#[test]
fn runaway_templates() {
    let doubling =
        |step: &str| format!("{{% set a = 'xx' %}}{}{{{{ a }}}}", format!("{{% set a = {step} %}}").repeat(60));
    let cases = [
        ("{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}".to_owned(), "500000 steps"),
        (doubling("a ~ a"), "500000 steps"),
        (doubling("[a, a]"), "500000 steps"),
        (doubling("a.replace('x', a)"), "500000 steps"),
        (doubling("a | list | join(a)"), "500000 steps"),
        (doubling("a | regex_replace('x', a)"), "500000 steps"),
        (format!("{{% for a in range(9999) %}}{}{{% endfor %}}", "x".repeat(9999)), "1 MiB"),
        (format!("{{{{ {}1{} }}}}", "(".repeat(500), ")".repeat(500)), "400 tokens"),
        ("{{ 1 }}".repeat(9999), "16 KiB"),
    ];
    for (template, limit) in cases {
        let error = assert_refused(with_variables(&format!("\ncluster_name: \"{template}\"")), limit);
        assert_eq!(error.line, Some(2));
    }
    let chain = |link: &str, length| {
        let links =
            (0..length).map(|index| format!("v{index}: \"{}\"\n", link.replace("NEXT", &format!("v{}", index + 1))));
        format!("cluster_name: '{{{{ v0 }}}}'\nv{length}: ''\n{}", links.collect::<String>())
    };
    assert_refused(with_variables(&chain("{{ NEXT }}", 50)), "32 variables");
    assert!(with_variables(&chain("{{ NEXT }}{{ NEXT }}", 30)).is_ok(), "each variable is evaluated once");
}

#[test]
fn huge_files_and_looping_folders() {
    assert_refused(hosts(&"#".repeat((16 << 20) + 1)), "limit of 16 MiB");
    let folder = write(&[("hosts.ini", ONE_HOST), ("group_vars/all/a.yml", "")]);
    std::os::unix::fs::symlink(".", folder.path().join("group_vars/all/again")).unwrap();
    assert_refused(import(folder.path()), "limit of 8");
}

#[test]
fn five_thousand_hosts_are_within_the_limits() {
    let inventory = "[kube_control_plane]\nn[1:3]\n[etcd]\nn[1:3]\n[kube_node]\nn[1:5000]\n";
    let variables = "ip: \"{{ '10.0.0.0/16' | nthhost(inventory_hostname[1:] | int) }}\"";
    let imported = import_files(&[("hosts", inventory), ("group_vars/all", variables)]).unwrap();
    assert_eq!(imported.spec.hosts[4999].address.unwrap().to_string(), "10.0.19.136");
}
