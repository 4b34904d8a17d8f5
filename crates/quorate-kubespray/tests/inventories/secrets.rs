//! Vault: the password is asked for only when it is needed, and decrypted text stays out of sight.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use quorate_model::base::Secret;

use crate::{ONE_HOST, codes, field, fixture, import, password, shown, write};

/// `ansible-vault` made these. The file sets `vault_user`, `vault_note` and `vault_registry_password`.
const FILE: &str = include_str!("../fixtures/vault/group_vars/all/vault.yml");
const INLINE: &str = include_str!("../fixtures/vault/group_vars/all/main.yml");

#[test]
fn inline_values_and_whole_files_are_decrypted_with_one_question() {
    let asked = Arc::new(AtomicUsize::new(0));
    let count = asked.clone();
    let ask = move || {
        count.fetch_add(1, Ordering::Relaxed);
        password()()
    };
    let imported = quorate_kubespray::import(&fixture("vault"), Box::new(ask)).unwrap();
    assert_eq!(
        (field(&imported, "/network/pods"), field(&imported, "/ssh/user")),
        ("10.60.0.0/16".into(), "deploy".into())
    );
    assert_eq!(asked.load(Ordering::Relaxed), 1);
    assert!(!format!("{imported:?}").contains("swordfish"));
}

#[test]
fn nothing_is_asked_for_values_and_files_that_are_not_needed() {
    let sudo = &INLINE[INLINE.find("ansible_become_password").unwrap()..];
    let hosts = format!("{ONE_HOST}[databases]\ndb1\n");
    let folder = write(&[("hosts", hosts.as_str()), ("group_vars/all", sudo), ("group_vars/databases", FILE)]);
    let imported = quorate_kubespray::import(folder.path(), Box::new(|| panic!("asked for the password"))).unwrap();
    let finding = imported.findings.iter().find(|finding| finding.code.as_str() == "password-not-carried").unwrap();
    assert!(finding.fix.contains("QUORATE_SUDO_PASSWORD"));
}

#[test]
fn a_missing_or_wrong_password_and_damage_are_told_apart() {
    let folder = write(&[("hosts", ONE_HOST), ("group_vars/all", INLINE)]);
    let attempt = |text: Option<&'static str>| {
        quorate_kubespray::import(folder.path(), Box::new(move || Ok(text.map(Secret::new)))).unwrap_err()
    };
    assert!(attempt(None).fix.contains("--vault-password-file"));
    assert_eq!(attempt(None).line, Some(2));
    assert!(attempt(Some("wrong")).message.contains("does not open"));
    fs::write(folder.path().join("group_vars/all"), FILE.replace("AES256", "AES")).unwrap();
    assert!(attempt(None).message.contains("damaged"));
}

#[test]
fn decrypted_text_reaches_no_message_and_a_password_no_field() {
    let sudo = &INLINE[INLINE.find("!vault |\n  $ANSIBLE_VAULT;1.2").unwrap()..];
    let cases = [
        ("kube_version: '{{ vault_note }}'".to_owned(), "invalid-value"),
        ("kube_network_plugin: '{{ vault_note }}'".to_owned(), "setting-unsupported"),
        ("kube_version: '{{ vault_note | int }}'".to_owned(), "cannot-evaluate"),
        ("kube_version: \"{{ lookup('vars', vault_note) }}\"".to_owned(), "cannot-evaluate"),
        ("node_labels: {a: '{{ vault_registry_password }}'}".to_owned(), "secret-not-carried"),
        ("kube_kubeadm_apiserver_extra_args: {client-secret: '{{ vault_note }}'}".to_owned(), "secret-not-carried"),
        (
            "ansible_ssh_common_args: -o ProxyCommand='sshpass -p {{ vault_note }} ssh gate'".to_owned(),
            "secret-not-carried",
        ),
        ("ansible_ssh_common_args: -o ProxyCommand='sshpass -p swordfish ssh gate'".to_owned(), "secret-not-carried"),
        (format!("ansible_user: '{{{{ my_password }}}}'\nmy_password: {sudo}"), "secret-not-carried"),
    ];
    for (variables, code) in cases {
        let folder = write(&[("hosts", ONE_HOST), ("group_vars/all/a", &variables), ("group_vars/all/b", FILE)]);
        let imported = import(folder.path()).unwrap();
        assert_eq!(codes(&imported.findings), [code], "{variables}");
        assert!(!shown(&imported, folder.path()).contains("swordfish"), "{variables}");
    }
}
