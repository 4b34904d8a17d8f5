//! Files as Windows, editors and hurried hands leave them give what clean ones give.

use crate::{FIXTURES, ONE_HOST, field, files_of, import, import_files, shown, with_variables, write};

fn each_line(text: &str, change: impl Fn(&str) -> String) -> Vec<u8> {
    text.lines().map(|line| change(line) + "\n").collect::<String>().into_bytes()
}

fn indent_with_tabs(line: &str) -> String {
    let rest = line.trim_start_matches("  ");
    "\t".repeat((line.len() - rest.len()) / 2) + rest
}

#[test]
fn every_fixture_reads_the_same_in_every_form() {
    type Change = fn(&str) -> Vec<u8>;
    let changes: [(&str, Change); 9] = [
        ("no-break spaces", |text| text.replace(": ", ":\u{a0}").into()),
        ("CRLF", |text| text.replace('\n', "\r\n").into()),
        ("CR", |text| text.replace('\n', "\r").into()),
        ("a BOM", |text| format!("\u{feff}{text}").into()),
        ("UTF-16", |text| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect()),
        ("tabs for indentation", |text| each_line(text, indent_with_tabs)),
        ("tabs between words", |text| {
            text.replace(" ansible_host", "\tansible_host").replace("\" ip=", "\"\t\tip=").into()
        }),
        ("spaces before each line", |text| {
            each_line(text, |line| if line == "---" { line.into() } else { format!("  {line}") })
        }),
        ("spaces after a line", |text| {
            each_line(text, |line| if line.ends_with("%}]") { line.into() } else { format!("{line} \t") })
        }),
    ];
    for name in FIXTURES {
        let (files, entry) = files_of(name);
        let result = |files: &crate::Files| {
            let folder = write(files);
            import(&folder.path().join(&entry)).map(|imported| shown(&imported, folder.path()))
        };
        let clean = result(&files);
        assert!(clean.is_ok());
        for (form, change) in changes {
            let changed = files.iter().map(|(path, bytes)| (path.clone(), change(str::from_utf8(bytes).unwrap())));
            assert_eq!(result(&changed.collect()), clean, "{name} with {form}");
        }
    }
}

#[test]
fn stray_spaces_in_ini() {
    let spec = |text: &str| import_files(&[("hosts", text)]).unwrap().spec;
    let clean = spec(
        "[kube_control_plane]\nn1 ip=10.0.0.1 x= ansible_port=2 ansible_user=u\n[etcd:children]\nkube_control_plane\n",
    );
    let untidy = " [ kube_control_plane ] \nn1\u{a0}ip = 10.0.0.1 x= ansible_port =2 ansible_user= u\n[etcd : children]\n kube_control_plane \n";
    assert_eq!(spec(untidy), clean);
    assert_eq!(clean.ssh.port, Some(2));
}

#[test]
fn a_files_content_decides_its_form() {
    let yaml = "kube_control_plane: {hosts: {n1: }}\netcd: {hosts: n1}\nkube_node: {children: etcd}\n";
    assert_eq!(
        import_files(&[("hosts.ini", yaml)]).unwrap().spec,
        import_files(&[("hosts.yml", ONE_HOST)]).unwrap().spec
    );
}

#[test]
fn values_are_trimmed_and_versions_may_have_a_v() {
    let imported = with_variables("kube_version: ' v1.34.3 '\nkube_pods_subnet: |\n  10.8.0.0/16\n").unwrap();
    assert_eq!(field(&imported, "/kubernetes/version"), "1.34.3");
    assert_eq!(field(&imported, "/network/pods"), "10.8.0.0/16");
}

#[test]
fn tabs_whose_width_matters_are_refused() {
    let error = with_variables("a:\n    b:\n\tc: 1\n").unwrap_err();
    assert_eq!((error.line, error.fix.as_str()), (Some(3), "indent with spaces only"));
}

#[test]
fn a_byte_of_another_encoding_is_refused_with_its_line() {
    let variables = b"# fine\nkube_oidc_username_prefix: caf\xe9\n".to_vec();
    let folder = write(&[("hosts.yml", ONE_HOST.into()), ("group_vars/all.yml", variables)]);
    let error = import(&folder.path().join("hosts.yml")).unwrap_err();
    assert_eq!((error.line, error.fix.as_str()), (Some(2), "save the file as UTF-8"));
}

#[test]
fn a_no_break_space_in_a_value_stays() {
    let imported = with_variables("kube_kubeadm_apiserver_extra_args:\u{a0}{a: \"x:\u{a0}y\"}\n").unwrap();
    assert_eq!(field(&imported, "/apiServer/args/a"), "x:\u{a0}y");
}
