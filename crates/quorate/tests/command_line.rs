//! The built program's exit statuses and streams, in the cases that need no host.

#![allow(clippy::unwrap_used)]

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

const GOOD: &str = "apiVersion: quorate/v1\nname: prod\nhosts:\n  - {name: n1, roles: [control-plane, etcd, worker]}\n";
const INVENTORY: &str = "[kube_control_plane]\nn1 ip=198.18.1.11\n[etcd]\nn1\n[kube_node]\nn1\n";

struct Ran {
    status: i32,
    out: String,
    err: String,
}

impl Ran {
    fn json(&self) -> Value {
        serde_json::from_str(&self.out).unwrap()
    }
}

fn run_in(folder: &Path, arguments: &str) -> Ran {
    // With nothing on the PATH there is no ssh, so no test can reach a host.
    let mut command = Command::new(env!("CARGO_BIN_EXE_quorate"));
    let output =
        command.args(arguments.split(' ')).current_dir(folder).env_clear().env("PATH", folder).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Ran { status: output.status.code().unwrap(), out: text(output.stdout), err: text(output.stderr) }
}

fn run(files: &[(&str, &str)], arguments: &str) -> Ran {
    let folder = tempfile::tempdir().unwrap();
    files.iter().for_each(|(name, text)| fs::write(folder.path().join(name), text).unwrap());
    run_in(folder.path(), arguments)
}

#[test]
fn a_good_file_passes_offline() {
    let ran = run(&[("cluster.yaml", GOOD)], "check --offline --output json");
    assert_eq!((ran.status, ran.json()), (0, serde_json::json!({"findings": []})));
}

#[test]
fn a_misspelt_field_is_bad_input_with_its_line() {
    let file = format!("{GOOD}netwrok: {{}}\n");
    let ran = run(&[("cluster.yaml", &file)], "apply --yes");
    assert_eq!((ran.status, ran.out.as_str()), (2, ""));
    assert!(ran.err.contains("cluster.yaml:5") && ran.err.contains("`network`"), "{}", ran.err);
    let ran = run(&[("cluster.yaml", &file)], "apply --yes --output json");
    assert!(ran.json()["error"].as_str().unwrap().contains("cluster.yaml:5"));
}

#[test]
fn a_finding_refuses_every_command_that_plans() {
    let file = format!("{GOOD}etcd: {{args: {{force-new-cluster: true}}}}\n");
    for command in ["check", "check --offline", "plan", "apply --yes"] {
        let ran = run(&[("cluster.yaml", &file)], &format!("{command} --output json"));
        let finding = &ran.json()["findings"][0];
        assert_eq!((ran.status, &finding["code"], &finding["severity"]), (3, &"reserved-flag".into(), &"error".into()));
        assert!(finding["hosts"].is_array() && finding["message"].is_string() && finding["fix"].is_string());
    }
}

#[test]
fn a_wrong_name_confirms_nothing() {
    for command in ["reset", "recover"] {
        let ran = run(&[("cluster.yaml", GOOD)], &format!("{command} --confirm staging"));
        assert_eq!(ran.status, 2);
        assert!(ran.err.contains("this cluster is prod"), "{}", ran.err);
    }
}

#[test]
fn init_never_overwrites() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("cluster.yaml"), "mine").unwrap();
    assert_eq!(run_in(folder.path(), "init n1").status, 2);
    assert_eq!(fs::read_to_string(folder.path().join("cluster.yaml")).unwrap(), "mine");
}

#[test]
fn the_schema_needs_no_file() {
    assert!(run(&[], "schema").json()["properties"]["hosts"].is_object());
}

#[test]
fn an_import_with_an_overlay_is_a_file_that_passes() {
    let files = [("hosts.ini", INVENTORY), ("overlay.yaml", "network: {plugin: direct}\n")];
    assert_eq!(run(&files, "check --offline -i hosts.ini").status, 0, "kubespray's defaults need no overlay");
    assert_eq!(run(&files, "check --offline -i hosts.ini -f overlay.yaml").status, 0);
    let imported = run(&files, "import kubespray hosts.ini -f overlay.yaml");
    assert!(imported.out.contains("198.18.1.11"), "{}", imported.err);
    assert_eq!(run(&[("cluster.yaml", &imported.out)], "check --offline").status, 0);
}

#[test]
fn what_only_apply_cannot_do_is_imported_with_a_warning() {
    for variable in ["kube_version=v1.27.7", "container_manager=docker", "kube_network_plugin=weave"] {
        let files = [("hosts.ini", &*format!("{INVENTORY}[all:vars]\n{variable}\n"))];
        let ran = run(&files, "import kubespray hosts.ini");
        assert!(ran.status == 0 && ran.err.contains("warning["), "{}", ran.err);
        assert_eq!(ran.out.contains("plugin: none"), variable.ends_with("weave"), "{}", ran.out);
        assert_eq!(run(&files, "check --offline -i hosts.ini").status, 3, "{variable}");
    }
}

#[test]
fn an_import_prints_no_file_that_cannot_be_read() {
    let inventory = format!("{INVENTORY}[all:vars]\nkube_feature_gates=['{}=true']\n", "A".repeat(400));
    let ran = run(&[("hosts.ini", &inventory)], "import kubespray hosts.ini");
    assert_eq!((ran.status, ran.out.as_str()), (2, ""), "{}", ran.err);
    assert!(ran.err.contains("at most 320 bytes"), "{}", ran.err);
}

#[test]
fn an_import_that_would_lose_something_prints_no_file() {
    let inventory = format!("{INVENTORY}[all:vars]\nkube_webhook_token_auth=true\n");
    let ran = run(&[("hosts.ini", &inventory)], "import kubespray hosts.ini");
    assert_eq!((ran.status, ran.out.as_str()), (3, ""));
    assert!(ran.err.contains("hosts.ini:8"), "{}", ran.err);
}
