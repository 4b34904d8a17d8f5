use std::collections::BTreeMap;

use fastrand::Rng;
use serde_json::{Value, json};

use super::*;

const FILE: &str = "\
apiVersion: quorate/v1
name: prod # Zürich
kubernetes:
  version: 1.34.3
ssh: {user: ops}
apiServer:
  args:
    event-ttl: 2h
hosts:
  - name: n1
    roles: [control-plane, etcd]
    ssh:
      port: 2222
  - name: n2
    roles: [worker]
    address: 198.18.1.12
    labels:
      zone: b
";

fn spec(text: &str) -> Spec {
    parse("c.yaml", text.as_bytes()).unwrap_or_else(|error| panic!("{error}\n{text}")).spec
}

fn error(text: &str) -> SpecError {
    parse("c.yaml", text.as_bytes()).unwrap_err()
}

#[test]
fn any_editor_and_spelling_gives_the_same_spec() {
    let utf16 = |text: &str, bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect::<Vec<u8>>();
    let marked = format!("\u{feff}{FILE}");
    let mut files = vec![utf16(&marked, u16::to_le_bytes), utf16(&marked, u16::to_be_bytes), marked.into_bytes()];
    files.push(FILE.chars().map(|latin1| latin1 as u8).collect());
    let changes = [
        ("\n", "\r\n"),
        ("\n", "\r"),
        ("\n", " \t\n"),
        ("  ", "\t"),
        ("    ", "\t"),
        (": ", ":\t"),
        (" ", "\u{a0}"),
        ("1.34.3", "v1.34.3"),
        ("2222", "'2222'"),
        ("event-ttl", "--event-ttl"),
        ("[worker]", "Worker"),
        ("[control-plane, etcd]", "etcd, control_plane"),
        ("198.18.1.12", "' 198.18.1.12 '"),
        ("name: n1", "name: N1"),
        ("hosts:", "network:\nendpoint: ~\netcd: {args: null}\nhosts:"),
        ("apiVersion", "---\napiVersion"),
        ("zone: b\n", "zone: b\n---\n"),
        ("ssh: {user: ops}", "x-login: &login {user: ops}\nssh: {<<: *login}"),
        ("ssh: {user: ops}", "x-login: &login {user: root}\nssh: {user: ops, <<: [*login]}"),
    ];
    files.extend(changes.map(|(from, to)| FILE.replace(from, to).into_bytes()));
    for file in files {
        let read = parse("c.yaml", &file).map(|loaded| loaded.spec);
        assert_eq!(read, Ok(spec(FILE)), "{:?}", String::from_utf8_lossy(&file));
    }
}

#[test]
fn values_keep_their_spelling_unless_the_section_is_free_form() {
    let values = "{a: 1.30, b: 0644, c: no, d: 1e3, e: , f: ' x '}";
    let spec = spec(&format!("{FILE}scheduler: {{env: {values}}}\nkubelet: {{config: {values}}}"));
    assert_eq!(
        json!(spec.scheduler.env),
        json!({"a": "1.30", "b": "0644", "c": "no", "d": "1e3", "e": "", "f": " x "})
    );
    assert_eq!(json!(spec.kubelet.config), json!({"a": 1.3, "b": 644, "c": false, "d": 1e3, "e": null, "f": " x "}));
}

#[test]
fn errors_give_the_line_and_a_fix() {
    assert_eq!(
        error(&FILE.replace("address", "adress")).to_string(),
        "c.yaml:16: unknown field `adress` in `hosts`\n  16 |     adress: 198.18.1.12\n  fix: did you mean `address`?"
    );
    let cases = [
        ("address", "ip", Some(16), "did you mean `address`?"),
        ("[worker]", "[wroker]", Some(15), "did you mean `worker`?"),
        ("control-plane", "master", Some(11), "did you mean `control-plane`?"),
        ("1.34.3", "1.30", Some(4), "\"1.30\" is not a full version"),
        ("\n  version: 1.34.3", " 1.34.3", Some(3), "as in `version: ...`"),
        ("1.12", "1.12/24", Some(16), "without leading zeros or a prefix length"),
        ("2222", "70000", Some(13), "from 1 to 65535"),
        ("name: n2", "name: n_2", Some(14), "not a valid host name"),
        ("    roles: [worker]\n", "", Some(14), "`roles` is missing"),
        ("  - name: n2", "    name: n2", Some(14), "first on line 10"),
        ("2h", "2h\n    --event-ttl: 3h", Some(9), "written twice"),
        ("2h", "[a, b]", Some(8), "a single value"),
        ("2h", "“2h”", Some(8), "curly quotes"),
        ("2h", "!vault x", Some(8), "tags"),
        ("2h", "&a [*a]", Some(8), "inside the value"),
        ("user: ops", "user:ops", Some(5), "a space after the colon"),
        ("    address", "     address", Some(16), "not valid YAML"),
        ("quorate/v1", "kubeadm.k8s.io/v1beta4", Some(1), "reads quorate/v1"),
        ("zone: b", "zone: b\n---\nname: other", Some(20), "second YAML document"),
        ("name: prod", "", None, "`name` is missing"),
        (":\n  version", ".version", Some(3), "`kubernetes: {version: ...}`"),
        ("apiVersion", "```yaml\napiVersion", Some(1), "Markdown"),
        (FILE, "# nothing", None, "quorate init"),
        (FILE, "all: {hosts: {n1: {}}}", None, "with -i"),
        (FILE, "\x7fELF\x02\x01\0\0", None, "not UTF-8 text"),
    ];
    for (from, to, line, words) in cases {
        let error = error(&FILE.replace(from, to));
        assert!(error.line == line && error.to_string().contains(words), "{to}: {error}");
    }
}

#[test]
fn text_that_could_be_misread_is_refused() {
    let latin1: Vec<u8> = FILE.replace("2h", "é").chars().map(|latin1| latin1 as u8).collect();
    assert_eq!(parse("c.yaml", &latin1).unwrap_err().line, Some(8));
    let tabs = error(&format!("{FILE}kubelet:\n config:\n  a:\n\tb: 1\n"));
    assert!(tabs.message.contains("how wide a tab is"), "{tabs}");
}

#[test]
fn errors_show_no_credentials_or_control_characters() {
    for line in ["API_TOKEN: hunter2: x", "HTTPS_PROXY: [http://me:hunter2@proxy]", "a: [\x1b[2J"] {
        let shown = error(&format!("{FILE}etcd:\n  env:\n    {line}\n")).to_string();
        assert!(!shown.contains('\x1b') && !shown.contains("hunter2"), "{shown}");
    }
}

#[test]
fn size_depth_and_aliases_are_limited() {
    let chain = |body: &dyn Fn(usize) -> String| -> String {
        (1..40).fold("x-0: &a0 x\n".to_owned(), |text, n| format!("{text}x-{n}: &a{n} [{}]\n", body(n - 1)))
    };
    for (text, limit) in [
        ("#".repeat(MAX_BYTES + 1), "8 MiB"),
        ("[".repeat(100_000), "32 levels"),
        ("- ".repeat(100_000), "32 levels"),
        (chain(&|n| format!("*a{n}")), "32 levels"),
        (chain(&|n| format!("*a{n}, *a{n}, *a{n}")), "32 MiB"),
    ] {
        let error = error(&text);
        assert!(error.message.contains(limit) && error.to_string().len() < 600, "{error}");
    }
}

#[test]
fn origins_name_the_field_and_line() {
    let origins = parse("c.yaml", FILE.replace("n2", "N2").replace("event", "--event").as_bytes()).unwrap().origins;
    assert_eq!(origins.describe("apiServer.args.event-ttl"), "`apiServer.args.event-ttl` at c.yaml:8");
    assert_eq!(origins.describe_host(&"n2".parse().unwrap(), "address"), "`address` at c.yaml:16");
    assert_eq!(origins.describe("network.pods"), "`network.pods`");
}

#[test]
fn a_partial_file_merges_maps_by_key_and_hosts_by_name() {
    let over = |text: &str| parse_over(parse("base", FILE.as_bytes()).unwrap(), "top", text.as_bytes());
    let top = "ssh: {port: 22}\nkubernetes:\napiServer: {args: {--event-ttl: 3h, v: 2}}\nhosts:\n\
               - {name: N2, labels: {rack: 1}}\n- {name: n3, roles: [etcd]}";
    let expected = FILE.replace("ops", "ops, port: 22").replace("2h", "3h\n    v: 2")
        + "      rack: 1\n  - {name: n3, roles: [etcd]}";
    let Loaded { spec: merged, origins } = over(top).unwrap();
    assert_eq!(merged, spec(&expected));
    assert_eq!(origins.describe("kubernetes.version"), "`kubernetes.version` at base:4");
    assert_eq!(origins.describe("hosts.n2.labels.rack"), "`labels.rack` at top:5");

    assert_eq!(over("# nothing\n").unwrap().spec, spec(FILE));
    assert_eq!(over("ssh: {}\nhosts: []").unwrap().spec, spec(FILE));
    assert_eq!(over("apiServer: {args: {}}").unwrap().spec.api_server.args, Some(BTreeMap::new()));
    assert!(over("hosts: [{name: n22}]").unwrap_err().fix.contains("did you mean `n2`?"));
    assert_eq!(over("\nssh: {usr: a}").unwrap_err().line, Some(2));
}

#[test]
fn yaml_is_written_in_the_usual_order_with_nothing_empty() {
    let expected =
        FILE.replace(" # Zürich", "").replace("2h", "\"2h\"").replace("ssh: {user: ops}", "ssh:\n  user: ops");
    assert_eq!(to_yaml(&spec(FILE), false), expected);
}

#[test]
fn the_examples_in_comments_are_valid() {
    let bare = spec("{apiVersion: quorate/v1, name: a, hosts: [{name: a, roles: [etcd]}]}");
    let uncomment = |line: &str| line.strip_prefix("# ").filter(|rest| rest.ends_with('}')).unwrap_or(line).to_owned();
    let filled = spec(&to_yaml(&bare, true).lines().map(uncomment).collect::<Vec<_>>().join("\n"));
    assert!(filled.endpoint.unwrap().virtual_ip.is_some());
}

#[test]
fn json_has_ssh_settings_on_each_host() {
    let value = to_json(&spec(FILE));
    assert_eq!(value.get("ssh"), None);
    assert_eq!(value["hosts"][0]["ssh"], json!({"host": "n1", "user": "ops", "port": 2222}));
    assert_eq!(value["hosts"][1]["ssh"], json!({"host": "198.18.1.12", "user": "ops"}));
    assert_eq!(to_json(&spec(&value.to_string())), value);
}

#[test]
fn the_schema_describes_every_field() {
    let schema = schema();
    assert_eq!(schema["required"], json!(["apiVersion", "name", "hosts"]));
    let types = schema["definitions"].as_object().unwrap().values().chain([&schema]);
    let fields: Vec<_> = types.filter_map(|section| section["properties"].as_object()).flatten().collect();
    assert!(fields.len() > 50);
    for (name, field) in fields {
        assert!(field["description"].is_string() && field.get("default").is_none(), "{name}: {field}");
    }
}

fn any_text(rng: &mut Rng) -> String {
    const PIECES: &str = "a|B|0|1.30|1.2.3|.|e|-|: |:| #| |\t|\n|\r|\0|\"|'|\\|~|null|yes|No|<<|*|&|!|[|{|}|,|%|@|/|\
                          \u{a0}|\u{85}|\u{feff}|\u{2028}|\u{fffd}|“|é|🙂|---|args|name|inf|$(x)";
    let pieces: Vec<&str> = PIECES.split('|').collect();
    (0..rng.usize(..4)).map(|_| pieces[rng.usize(..pieces.len())]).collect()
}

fn any_map(rng: &mut Rng, mut value: impl FnMut(&mut Rng) -> Value) -> Value {
    (0..rng.usize(..3)).map(|_| (any_text(rng), value(rng))).collect()
}

fn any_value(rng: &mut Rng, depth: usize) -> Value {
    match rng.usize(..if depth == 0 { 5 } else { 9 }) {
        0 => Value::Null,
        1 => json!(rng.bool()),
        2 => json!(rng.i64(..)),
        3 => json!(rng.f64() * 10f64.powi(rng.i32(-30..30))),
        4 => json!(any_text(rng)),
        5 | 6 => (0..rng.usize(..3)).map(|_| any_value(rng, depth - 1)).collect(),
        _ => any_map(rng, |rng| any_value(rng, depth - 1)),
    }
}

#[test]
fn any_spec_is_read_back_as_it_was_written() {
    for seed in 0..500 {
        let rng = &mut Rng::with_seed(seed);
        let texts = |rng: &mut Rng| any_map(rng, |rng| json!(any_text(rng)));
        let maybe = |rng: &mut Rng, value: Value| if rng.bool() { value } else { Value::Null };
        let (labels, names, flag) = (texts(rng), json!([any_text(rng)]), json!({"v": any_text(rng)}));
        let endpoint = json!({"extraNames": maybe(rng, names)});
        let fields = json!({
            "apiVersion": API_VERSION,
            "name": any_text(rng) + "x",
            "artifacts": {"directory": any_text(rng)},
            "ssh": {"user": any_text(rng), "options": texts(rng)},
            "endpoint": maybe(rng, endpoint),
            "network": {"pods": "fd00::/48", "kubeProxy": "none"},
            "etcd": {"env": texts(rng), "args": maybe(rng, flag), "version": "3.5.16"},
            "kubelet": {"config": any_map(rng, |rng| any_value(rng, 3))},
            "addons": any_map(rng, |rng| json!({"values": any_map(rng, |rng| any_value(rng, 2))})),
            "hosts": [{
                "name": rng.choice(["no", "null", "1e3", "007", "n1"]),
                "roles": ["etcd"],
                "labels": maybe(rng, labels),
                "taints": [{"key": any_text(rng), "value": any_text(rng), "effect": "NoExecute"}],
            }],
        });
        let written: Spec = serde_json::from_value(fields).unwrap();
        assert_eq!(spec(&to_yaml(&written, rng.bool())), written, "seed {seed}");
    }
}

#[test]
fn a_damaged_file_is_read_or_refused_with_a_line_that_exists() {
    for seed in 0..2000 {
        let rng = &mut Rng::with_seed(seed);
        let mut bytes = FILE.as_bytes().to_vec();
        let start = rng.usize(..bytes.len() - 8);
        bytes.splice(start..start + rng.usize(..8), any_text(rng).into_bytes());
        if let Err(error) = parse("c.yaml", &bytes) {
            assert!(error.line.is_some() == error.source_line.is_some(), "seed {seed}: {error}");
        }
    }
}
