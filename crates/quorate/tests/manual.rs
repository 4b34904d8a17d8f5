//! The README and `docs/` against the program: their example files, commands, findings and links.

#![allow(clippy::unwrap_used)]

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
const OTHERS: [&str; 3] = ["kubectl", "umask", "$EDITOR"];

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
fn every_command_and_flag_is_in_the_reference() {
    let (page, whole) = (read(&root().join("docs/commands.md")), Cli::command());
    let commands = || whole.get_subcommands().filter(|command| !command.is_hide_set());
    let flags = commands().chain([&whole]).flat_map(clap::Command::get_arguments);
    let spellings = flags
        .filter_map(|flag| Some([format!("--{}", flag.get_long()?), format!("-{} ", flag.get_short().unwrap_or('?'))]));
    let all = commands()
        .map(|command| [format!("`{}", command.get_name()), format!(", `{}", command.get_name())])
        .chain(spellings);
    let missing: Vec<_> = all.filter(|forms| !forms.iter().any(|form| page.prose.contains(form))).collect();
    assert!(missing.is_empty(), "docs/commands.md lacks {missing:?}");
}

#[test]
fn every_finding_that_is_shown_exists() {
    let codes = |page: &Page| {
        let shown = page.blocks.iter().flat_map(|(_, body)| body.split("error[").skip(1));
        shown.filter_map(|rest| Some(rest.split_once(']')?.0.to_owned())).collect()
    };
    assert_each(4, codes, |_, code: String| catalogue::look_up(&code).map(drop));
}

#[test]
fn every_link_and_source_path_leads_somewhere() {
    let links = |page: &Page| {
        page.prose.split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0.to_owned())).collect()
    };
    assert_each(150, links, |page, link: String| {
        let (file, anchor) = link.split_once('#').unwrap_or((&link, ""));
        let path = if file.is_empty() { page.path.clone() } else { page.path.with_file_name(file) };
        let is_there =
            link.starts_with("https://") || path.exists() && (anchor.is_empty() || read(&path).has_heading(anchor));
        is_there.then_some(()).ok_or(link)
    });
    let is_source = |code: &String| ["crates/", "xtask/", "scripts/"].iter().any(|start| code.starts_with(start));
    let paths = |page: &Page| page.inline_code().filter(is_source).collect();
    assert_each(8, paths, |_, path: String| root().join(&path).exists().then_some(()).ok_or(path));

    let readme = read(&root().join("README.md")).prose;
    let pages = pages().into_iter().map(|page| page.path.file_name().unwrap().to_string_lossy().into_owned());
    let unlisted: Vec<String> =
        pages.filter(|name| name != "README.md" && !readme.contains(&format!("(docs/{name})"))).collect();
    assert!(unlisted.is_empty(), "the README does not lead to {unlisted:?}");
}
