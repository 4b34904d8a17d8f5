//! What each finding's code means. `explain`, waivers and docs/findings.md all read the files in `findings/`.
//!
//! A file starts with `# Its title`. Each code has `## the-code`, its meaning, a paragraph that starts with `Fix:` and,
//! if no waiver may lift it, one that starts with `Cannot be waived:` and gives the reason.

use std::sync::LazyLock;

use serde::Serialize;

const FAULTS: &str = include_str!("../../findings/diagnosis.md");
const FILES: &[&str] = &[
    include_str!("../../findings/cluster-file.md"),
    include_str!("../../findings/settings.md"),
    include_str!("../../findings/addons.md"),
    include_str!("../../findings/inventory.md"),
    include_str!("../../findings/versions.md"),
    include_str!("../../findings/login.md"),
    include_str!("../../findings/systems.md"),
    include_str!("../../findings/hosts.md"),
    include_str!("../../findings/addresses.md"),
    include_str!("../../findings/endpoint.md"),
    include_str!("../../findings/adopting.md"),
    include_str!("../../findings/membership.md"),
    include_str!("../../findings/other-tools.md"),
    FAULTS,
    include_str!("../../findings/upkeep.md"),
];

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    pub code: &'static str,
    pub topic: &'static str,
    /// Paragraphs, each on one line, with an empty line between them.
    pub meaning: String,
    pub fix: String,
    pub waivable: bool,
    /// Set unless `waivable`.
    pub why_not_waivable: Option<String>,
    /// Something is broken already, so a waiver is no way out.
    #[serde(skip)]
    pub is_fault: bool,
}

/// By topic, in the order of the reference page.
pub fn entries() -> &'static [Entry] {
    static ENTRIES: LazyLock<Vec<Entry>> = LazyLock::new(|| FILES.iter().copied().flat_map(read).collect());
    &ENTRIES
}

fn read(file: &'static str) -> impl Iterator<Item = Entry> {
    let mut sections = file.split("\n## ");
    let topic = sections.next().and_then(|head| head.lines().next()).unwrap_or_default().trim_start_matches("# ");
    sections.map(move |section| {
        let (code, body) = section.split_once('\n').unwrap_or((section, ""));
        let on_one_line = |paragraph: &str| paragraph.split_whitespace().collect::<Vec<_>>().join(" ");
        let (mut meaning, mut fix, mut why_not_waivable) = (Vec::new(), String::new(), None);
        for paragraph in body.split("\n\n").map(on_one_line).filter(|paragraph| !paragraph.is_empty()) {
            if let Some(rest) = paragraph.strip_prefix("Fix: ") {
                fix = rest.to_owned();
            } else if let Some(rest) = paragraph.strip_prefix("Cannot be waived: ") {
                why_not_waivable = Some(rest.trim_end_matches('.').to_owned());
            } else {
                meaning.push(paragraph);
            }
        }
        let (meaning, waivable) = (meaning.join("\n\n"), why_not_waivable.is_none());
        Entry { code: code.trim(), topic, meaning, fix, waivable, why_not_waivable, is_fault: file == FAULTS }
    })
}

/// Takes a code in any case, with `_` for `-`, and as it is printed: `error[port-blocked]`.
/// The error says "what is wrong: what to do".
pub fn look_up(typed: &str) -> Result<&'static Entry, String> {
    let bare = typed.split_once('[').and_then(|(_, rest)| rest.split(']').next()).unwrap_or(typed);
    let code: String = bare.trim().to_ascii_lowercase().replace('_', "-").chars().take(64).collect();
    entries().iter().find(|entry| entry.code == code).ok_or_else(|| {
        let near: Vec<String> = near(&code).into_iter().map(|code| format!("`{code}`")).collect();
        let fix = match near.is_empty() {
            true => "`quorate explain` lists the codes".to_owned(),
            false => format!("did you mean {}?", near.join(" or ")),
        };
        format!("{code:?} is not the code of a finding: {fix}")
    })
}

/// The code that `typed` misspells, else those that have all its words.
fn near(typed: &str) -> Vec<&'static str> {
    let codes = || entries().iter().map(|entry| entry.code);
    let distances = codes().map(|code| (strsim::damerau_levenshtein(typed, code), code));
    if let Some((_, code)) = distances.filter(|(distance, code)| *distance <= code.len().div_ceil(5)).min() {
        return vec![code];
    }
    codes().filter(|code| typed.len() > 2 && typed.split(['-', ' ']).all(|word| code.contains(word))).take(4).collect()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::fs;
    use std::path::{Path, PathBuf};

    use super::*;

    const PAGE_HEAD: &str = "\
        <!-- Generated from crates/quorate-model/findings/. Do not edit: run `INSTA_UPDATE=always cargo test`. -->\n\
        # Findings\n\n\
        Every finding has a code that keeps its meaning in later releases. `quorate explain CODE` prints the same text as\n\
        this page. A code can be [waived](checks.md#waivers) unless its entry says otherwise.\n";

    fn root() -> PathBuf {
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
    }

    /// The text of each source file under `path`, without its tests.
    fn sources(path: &Path) -> Vec<String> {
        let name = path.file_name().unwrap().to_string_lossy();
        if name.starts_with("test") {
            Vec::new()
        } else if path.is_dir() {
            fs::read_dir(path).unwrap().flat_map(|entry| sources(&entry.unwrap().path())).collect()
        } else if name.ends_with(".rs") {
            let text = fs::read_to_string(path).unwrap();
            text.split("#[cfg(test)]\nmod tests {").take(1).map(str::to_owned).collect()
        } else {
            Vec::new()
        }
    }

    #[test]
    fn every_code_of_the_catalogue_is_raised() {
        let source = sources(&root().join("crates")).concat().to_lowercase();
        let is_unused = |code: &&str| !source.contains(&format!("code::{}", code.replace('-', "")));
        assert_eq!(Vec::from_iter(entries().iter().map(|entry| entry.code).filter(is_unused)), [""; 0]);
    }

    #[test]
    fn every_file_is_read_and_every_entry_is_whole() {
        for file in fs::read_dir(root().join("crates/quorate-model/findings")).unwrap() {
            let path = file.unwrap().path();
            assert!(FILES.contains(&fs::read_to_string(&path).unwrap().as_str()), "{path:?} is not in FILES");
        }
        let mut seen = BTreeSet::new();
        for Entry { code, topic, meaning, fix, .. } in entries() {
            assert!(seen.insert(code), "{code} has two entries");
            assert!(!topic.is_empty() && !meaning.is_empty() && !fix.is_empty(), "{code} lacks a part");
        }
    }

    #[test]
    fn the_reference_page_is_the_catalogue() {
        let one_level_down = |file: &&str| format!("\n{file}").replace("\n#", "\n##");
        let page = PAGE_HEAD.to_owned() + &FILES.iter().map(one_level_down).collect::<String>();
        let path = root().join("docs/findings.md");
        if std::env::var_os("INSTA_UPDATE").is_some_and(|mode| mode == "always") {
            fs::write(path, page).unwrap();
        } else {
            assert!(fs::read_to_string(path).unwrap() == page, "run this test with INSTA_UPDATE=always");
        }
    }

    #[test]
    fn a_near_miss_gets_a_suggestion() {
        for typed in ["port-blocked", " Port_Blocked", "error[port-blocked]:"] {
            assert_eq!(look_up(typed).map(|entry| entry.code), Ok("port-blocked"));
        }
        for (typed, words) in [
            ("port-bloked", "did you mean `port-blocked`?"),
            ("blocked-port", "`port-blocked`"),
            ("sudo", "`sudo-missing` or `sudo-password`"),
            ("", "lists the codes"),
            ("\x1b[2J", "lists the codes"),
        ] {
            let error = look_up(typed).unwrap_err();
            assert!(error.contains(words) && !error.contains('\x1b'), "{typed}: {error}");
        }
    }
}
