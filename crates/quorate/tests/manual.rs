//! The README and `docs/` against the program: their example files, commands, findings and links.
//!
//! The reference pages are generated here. `INSTA_UPDATE=always` rewrites them.

#![allow(clippy::unwrap_used)]

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use clap::error::ErrorKind;
use clap::{CommandFactory, Parser};
use quorate::commands::cli::Cli;
use quorate_model::base::catalogue;
use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair};
use serde_json::{Value, json};

/// Other programs that the examples run. `xtask` checks its own command lines.
const OTHERS: [&str; 4] = ["mkdir", "kubectl", "umask", "$EDITOR"];

struct Page {
    path: PathBuf,
    /// The text outside code blocks.
    prose: String,
    /// Each with its language.
    blocks: Vec<(String, String)>,
}

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

fn read(path: &Path) -> Page {
    let text = fs::read_to_string(path).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
    let parts: Vec<&str> = text.split("\n```").collect();
    let block = |part: &&str| part.split_once('\n').map(|(language, body)| (language.to_owned(), body.to_owned()));
    let blocks = parts.iter().skip(1).step_by(2).filter_map(block).collect();
    Page { path: path.to_owned(), prose: parts.into_iter().step_by(2).collect(), blocks }
}

fn pages() -> Vec<Page> {
    let paths = fs::read_dir(root().join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let paths = paths.filter(|path| path.extension() == Some("md".as_ref())).chain([root().join("README.md")]);
    paths.map(|path| read(&path)).collect()
}

impl Page {
    fn blocks_of(&self, language: &str) -> impl Iterator<Item = &String> {
        self.blocks.iter().filter(move |(own, _)| own == language).map(|(_, body)| body)
    }

    fn inline_code(&self) -> impl Iterator<Item = String> {
        self.prose.split('`').skip(1).step_by(2).map(|code| code.replace('\n', " "))
    }

    fn has_heading(&self, anchor: &str) -> bool {
        let kept = |letter: &char| letter.is_alphanumeric() || " -_".contains(*letter);
        let slug =
            |heading: &str| heading.trim().to_lowercase().chars().filter(kept).collect::<String>().replace(' ', "-");
        self.prose.lines().filter(|line| line.starts_with('#')).any(|line| slug(line.trim_start_matches('#')) == anchor)
    }
}

/// Fails with all the faults that `check` finds, having been shown at least `fewest` things.
fn assert_each<T>(fewest: usize, things: impl Fn(&Page) -> Vec<T>, check: impl Fn(&Page, T) -> Result<(), String>) {
    let (mut count, mut faults) = (0, Vec::new());
    for page in pages() {
        for thing in things(&page) {
            count += 1;
            faults.extend(
                check(&page, thing).err().map(|fault| format!("{:?}: {fault}", page.path.file_name().unwrap())),
            );
        }
    }
    assert!(faults.is_empty() && count >= fewest, "of {count}:\n{}", faults.join("\n"));
}

/// An example that is only a part of a file gets the rest of a plain one.
fn completed(example: &str) -> Result<String, String> {
    let mut file: Value = serde_saphyr::from_str(example).map_err(|error| error.to_string())?;
    if file.get("apiVersion").is_some() {
        return Ok(example.to_owned());
    }
    let mut hosts = file["hosts"].as_array().cloned().unwrap_or_default();
    hosts.iter_mut().filter(|host| host["roles"].is_null()).for_each(|host| host["roles"] = json!(["worker"]));
    if !example.contains("control-plane") {
        hosts.push(json!({"name": "plane", "roles": ["control-plane", "etcd", "worker"]}));
    }
    (file["apiVersion"], file["name"], file["hosts"]) = (json!("quorate/v1"), json!("prod"), json!(hosts));
    Ok(file.to_string())
}

/// A folder with the files that the examples name.
fn furnished() -> tempfile::TempDir {
    let (folder, key, mut authority) =
        (tempfile::tempdir().unwrap(), KeyPair::generate().unwrap(), CertificateParams::default());
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let certificate = authority.self_signed(&key).unwrap().pem();
    fs::create_dir(folder.path().join("ca")).unwrap();
    for (name, text) in [
        ("ca/cluster.crt", &*certificate),
        ("ca/cluster.key", &key.serialize_pem()),
        ("registry-ca.pem", &certificate),
        ("proxy-password", "secret"),
        ("admission.yaml", "{}"),
        ("issuers.yaml", "{apiVersion: v1, kind: ConfigMap, metadata: {name: a}}"),
    ] {
        fs::write(folder.path().join(name), text).unwrap();
    }
    folder
}

#[test]
fn every_example_file_passes_the_offline_check() {
    let folder = furnished();
    let check = |_: &Page, example: String| {
        fs::write(folder.path().join("cluster.yaml"), completed(&example)?).unwrap();
        let mut quorate = Command::new(env!("CARGO_BIN_EXE_quorate"));
        let ran = quorate.args(["check", "--offline"]).current_dir(&folder).env_clear().output().unwrap();
        let said = String::from_utf8_lossy(&[ran.stdout, ran.stderr].concat()).into_owned();
        if ran.status.success() { Ok(()) } else { Err(format!("{example}\n{said}")) }
    };
    assert_each(15, |page| page.blocks_of("yaml").cloned().collect(), check);
}

/// In a sentence, a command may be named without its arguments.
fn check_command(line: &str, is_whole: bool) -> Result<(), String> {
    let words =
        shlex::split(line.trim().trim_matches(['(', ')'])).ok_or_else(|| format!("a shell cannot read {line}"))?;
    let words = words.iter().map(String::as_str).take_while(|word| *word != ">");
    let words: Vec<&str> = words.skip_while(|word| word.contains('=')).collect();
    let value_of = |flag: &str| words.iter().skip_while(|word| **word != flag).nth(1);
    let exists = |path: &str| root().join(path).exists().then_some(()).ok_or(format!("{line} needs {path}"));
    match words[..] {
        ["quorate", ..] => match Cli::try_parse_from(&words) {
            Err(error) if is_whole || error.kind() != ErrorKind::MissingRequiredArgument => {
                Err(format!("{line}: {error}"))
            }
            _ => Ok(()),
        },
        ["cargo", "xtask", ..] => Ok(()),
        ["cargo", "install", ..] => value_of("--path").map_or(Ok(()), |path| exists(&format!("{path}/src/main.rs"))),
        ["cargo", "run", "-p", package, "--example", name, ..] => {
            exists(&format!("crates/{package}/examples/{name}.rs"))
        }
        ["cargo", "test", ..] => match (value_of("-p"), value_of("--test")) {
            (Some(package), Some(test)) => exists(&format!("crates/{package}/tests/{test}/main.rs")),
            _ => Ok(()),
        },
        [program, ..] if OTHERS.contains(&program) => Ok(()),
        [script, ..] => exists(script),
        [] => Ok(()),
    }
}

#[test]
fn every_command_is_one_that_can_be_run() {
    let lines = |page: &Page| {
        page.blocks_of("sh")
            .flat_map(|block| block.lines())
            .flat_map(|line| line.split(" && "))
            .map(str::to_owned)
            .collect()
    };
    assert_each(40, lines, |_, line: String| check_command(&line, true));
    let mentions = |page: &Page| {
        page.inline_code().filter(|code| code.starts_with("quorate ") || code.starts_with("cargo ")).collect()
    };
    assert_each(100, mentions, |_, code: String| check_command(&code, false));
}

#[test]
fn every_finding_that_is_shown_exists() {
    let codes = |page: &Page| {
        let shown = page.blocks.iter().flat_map(|(_, body)| body.split("error[").skip(1));
        let shown = shown.filter_map(|rest| Some(rest.split_once(']')?.0));
        let tables = page
            .prose
            .split("\n\n")
            .filter_map(|table| Some((table, table.lines().next()?.split('|').position(|head| head == " Finding ")?)));
        let cells = tables.flat_map(|(table, column)| table.lines().filter_map(move |row| row.split('|').nth(column)));
        let listed = cells.flat_map(|cell| cell.split('`').skip(1).step_by(2));
        shown.chain(listed).map(str::to_owned).collect()
    };
    assert_each(40, codes, |_, code: String| catalogue::look_up(&code).map(drop));
}

#[test]
fn every_link_and_source_path_leads_somewhere() {
    let links = |page: &Page| {
        page.prose.split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0.to_owned())).collect()
    };
    assert_each(100, links, |page, link: String| {
        let (file, anchor) = link.split_once('#').unwrap_or((&link, ""));
        let path = if file.is_empty() { page.path.clone() } else { page.path.with_file_name(file) };
        let is_there =
            link.starts_with("https://") || path.exists() && (anchor.is_empty() || read(&path).has_heading(anchor));
        is_there.then_some(()).ok_or(link)
    });
    let is_source = |code: &String| ["crates/", "xtask/", "scripts/"].iter().any(|start| code.starts_with(start));
    let paths = |page: &Page| page.inline_code().filter(is_source).collect();
    assert_each(8, paths, |_, path: String| root().join(&path).exists().then_some(()).ok_or(path));

    let summary = read(&root().join("docs/SUMMARY.md")).prose;
    let pages = pages().into_iter().map(|page| page.path.file_name().unwrap().to_string_lossy().into_owned());
    let is_listed = |name: &str| ["README.md", "SUMMARY.md"].contains(&name) || summary.contains(&format!("({name})"));
    let unlisted: Vec<String> = pages.filter(|name| !is_listed(name)).collect();
    assert!(unlisted.is_empty(), "docs/SUMMARY.md does not lead to {unlisted:?}");
}

fn assert_generated(name: &str, source: &str, body: &str) {
    let page = format!("<!-- Generated from {source}. Do not edit: run `INSTA_UPDATE=always cargo test`. -->\n{body}");
    let path = root().join("docs").join(name);
    if fs::read_to_string(&path).ok().as_ref() != Some(&page) {
        let may_write = std::env::var_os("INSTA_UPDATE").is_some_and(|mode| mode == "always");
        assert!(may_write, "docs/{name} is stale: run this test with INSTA_UPDATE=always");
        fs::write(path, page).unwrap();
    }
}

/// Nothing, if there are no rows.
fn table<const N: usize>(head: [&str; N], rows: Vec<[String; N]>) -> String {
    if rows.is_empty() {
        return String::new();
    }
    let line = |row: [String; N]| format!("| {} |", row.map(|cell| cell.replace('|', "\\|")).join(" | "));
    let lines: Vec<String> = rows.into_iter().map(|row| line(row).replace('\n', " ")).collect();
    format!("\n| {} |\n|{}\n{}\n", head.join(" | "), "---|".repeat(N), lines.join("\n"))
}

fn arguments(command: &clap::Command, global: bool) -> String {
    let is_shown = |arg: &&clap::Arg| arg.is_global_set() == global && !arg.is_hide_set() && arg.get_id() != "help";
    let row = |arg: &clap::Arg| {
        let short = arg.get_short().map(|letter| format!("`-{letter}`, ")).unwrap_or_default();
        let mut help = vec![arg.get_help().map(ToString::to_string).unwrap_or_default()];
        if arg.get_action().takes_values() {
            let values = arg.get_possible_values();
            let values: Vec<&str> = values.iter().map(|value| value.get_name()).collect();
            help.extend((!values.is_empty()).then(|| format!("[one of: {}]", values.join(", "))));
            help.extend(arg.get_default_values().iter().map(|value| format!("[default: {}]", value.to_string_lossy())));
        }
        [format!("{short}`{arg}`"), help.join(" ").trim().to_owned()]
    };
    table(["Argument", "Meaning"], command.get_arguments().filter(is_shown).map(row).collect())
}

fn subcommands(parent: &mut clap::Command, prefix: &str) -> String {
    let mut page = String::new();
    for command in parent.get_subcommands_mut().filter(|command| !command.is_hide_set()) {
        let name = format!("{prefix} {}", command.get_name());
        let about = command.get_about().map(ToString::to_string).unwrap_or_default();
        page += &format!("\n## {name}\n\n{about}.\n\n```text\n{}\n```\n", command.render_usage());
        page += &arguments(command, false);
        page += &subcommands(command, &name);
    }
    page
}

#[test]
fn the_command_reference_is_current() {
    let mut whole = Cli::command().disable_help_subcommand(true);
    whole.build();
    let head = format!(
        "# Commands\n\n\
        Commands, flags and exit statuses keep working in later releases. Results go to standard output, and progress and\n\
        questions to standard error.\n\n```text\n{}\n```\n\n## Common options\n{}",
        whole.get_after_help().unwrap(),
        arguments(&whole, true)
    );
    assert_generated("commands.md", "the command line's help", &(head + &subcommands(&mut whole, "quorate")));
}

/// The schemas that `node` stands for, with references followed and alternatives taken apart.
fn forms<'a>(schema: &'a Value, node: &'a Value) -> Vec<&'a Value> {
    if let Some(reference) = node["$ref"].as_str() {
        return forms(schema, schema.pointer(&reference[1..]).unwrap());
    }
    let parts = ["allOf", "anyOf", "oneOf"].into_iter().filter_map(|key| node[key].as_array()).flatten();
    [node].into_iter().chain(parts.flat_map(|part| forms(schema, part))).collect()
}

fn type_name(schema: &Value, node: &Value) -> String {
    let mut names = Vec::new();
    for form in forms(schema, node) {
        let values = form.get("enum").or(form.get("const"));
        let listed = values.unwrap_or(&form["type"]);
        for word in listed.as_array().into_iter().flatten().chain([listed]).filter_map(Value::as_str) {
            let name = match word {
                _ if values.is_some() => format!("`{word}`"),
                "array" => format!("list of {}", type_name(schema, &form["items"])),
                _ => word.to_owned(),
            };
            if name != "null" && !names.contains(&name) {
                names.push(name);
            }
        }
    }
    if names.is_empty() { "any".to_owned() } else { names.join(", ") }
}

/// A row for each field of `node`, at any depth. Its alternatives share the row of a field that several have.
fn fields(schema: &Value, node: &Value, path: &str) -> Vec<[String; 3]> {
    let (forms, mut rows) = (forms(schema, node), Vec::new());
    let mut by_name = BTreeMap::<&String, Vec<&Value>>::new();
    for (name, field) in forms.iter().filter_map(|form| form["properties"].as_object()).flatten() {
        by_name.entry(name).or_default().push(field);
    }
    let required = forms.iter().find_map(|form| form["required"].as_array());
    for (name, alternatives) in by_name {
        let (path, field) =
            (format!("{path}.{name}").trim_start_matches('.').to_owned(), json!({"anyOf": alternatives}));
        let mark = if required.is_some_and(|names| names.contains(&json!(name))) { " \\*" } else { "" };
        let meaning = alternatives[0]["description"].as_str().unwrap_or_default();
        rows.push([format!("`{path}`{mark}"), type_name(schema, &field), meaning.to_owned()]);
        rows.extend(fields(schema, &field, &path));
    }
    for (key, suffix) in [("items", "[]"), ("additionalProperties", ".NAME")] {
        for inner in forms.iter().filter_map(|form| form.get(key)) {
            rows.extend(fields(schema, inner, &format!("{path}{suffix}")));
        }
    }
    rows
}

const FIELD_COLUMNS: [&str; 3] = ["Field", "Type", "Meaning"];

#[test]
fn the_cluster_file_reference_is_current() {
    let schema = quorate_model::spec::schema();
    let mut page = "# cluster.yaml\n\n\
        Every field of the cluster file. A star marks those that are required. A default applies when the cluster is built;\n\
        afterwards [an omitted field keeps what runs](configure.md#omitted-fields). `quorate schema` prints the JSON schema\n\
        for your editor.\n"
        .to_owned();
    for (name, field) in schema["properties"].as_object().unwrap() {
        let section = json!({"properties": {name: field}, "required": schema["required"]});
        page += &format!("\n## {name}\n{}", table(FIELD_COLUMNS, fields(&schema, &section, "")));
    }
    assert_generated("cluster-file.md", "the cluster file's JSON schema", &page);
}

#[test]
fn the_json_reference_is_current() {
    // The schema does not name its alternatives. These are in its order, each with a field that tells it apart.
    let commands = [
        ("plan", "verified"),
        ("check", "hosts"),
        ("apply, remove, recover and restore", "etcd"),
        ("status", "kubernetes"),
        ("doctor", "active"),
        ("certs", "certificates"),
        ("certs rotate-ca and rotate-keys", "phase"),
        ("backup list", "backups"),
        ("backup", "backup"),
        ("backup verify", "proof"),
        ("audit", "items"),
        ("defrag", "members"),
        ("bundle", "files"),
        ("kubeconfig with --out", "context"),
        ("init", "cluster"),
        ("logs", "lines"),
        ("completions", "script"),
    ];
    let schema = quorate::output::document::schema();
    let mut page = "# JSON output\n\n\
        With `--output json`, standard output is one document. Its fields keep working in later releases. A star marks those\n\
        that are always there, though some may be null. `quorate schema --report` prints [the schema](report.schema.json).\n\
        `schema`, `explain`, `import`, `adopt` and a plain `kubeconfig` print their own document.\n\n## Every command\n"
        .to_owned();
    let common = json!({"properties": schema["properties"], "required": schema["required"]});
    page += &table(FIELD_COLUMNS, fields(&schema, &common, ""));
    let answers = schema["anyOf"].as_array().unwrap().iter().map(|answer| forms(&schema, answer)[0]);
    let answers: Vec<&Value> = answers.filter(|answer| answer["properties"].is_object()).collect();
    assert_eq!(answers.len(), commands.len(), "name the command of each `Answer` here");
    for ((command, field), answer) in commands.into_iter().zip(answers) {
        assert!(answer["properties"].get(field).is_some(), "the answer of {command} has moved");
        page += &format!("\n## {command}\n{}", table(FIELD_COLUMNS, fields(&schema, answer, "")));
    }
    assert_generated("json.md", "the JSON schema of the output", &page);
}

#[test]
fn the_table_of_kubespray_variables_is_current() {
    let head = "# kubespray variables\n\n\
        What becomes of each variable when you [import an inventory](kubespray.md). The groups `kube_control_plane`, `etcd` and\n\
        `kube_node` give the roles. A variable of kubespray's that is in none of these tables is unsupported.\n\n";
    let tables = quorate_kubespray::variables_table().replace("### ", "## ");
    assert_generated("kubespray-variables.md", "the importer's mapping", &format!("{head}{tables}"));
}
