//! Lines of a component's log, and how to quote them.

use serde::{Deserialize, Serialize};
use serde_json::Value;

const LONGEST_QUOTE: usize = 300;
const ERROR_MARKS: [&str; 11] = [
    "Error:",
    "error:",
    "\"fatal\"",
    "\"error\"",
    "\"panic\"",
    "panic:",
    "flag provided",
    "level=fatal",
    "level=error",
    "[FATAL]",
    "Failed at step",
];

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Line {
    /// How many seconds ago it was written, by its host's own clock.
    pub age: u64,
    pub text: String,
    /// The component has been started again since the line before.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub first: bool,
}

/// Those that hold parts of the cluster itself, such as its pod network, and not its users' work.
pub const SYSTEM_NAMESPACES: [&str; 5] =
    ["kube-system", "kube-flannel", "calico-system", "tigera-operator", "metallb-system"];

/// The letter that Kubernetes' programs put before a line's date: `I`, `W`, `E` or `F`.
fn level(line: &str) -> Option<char> {
    let (word, _) = line.split_once(' ')?;
    let date = word.strip_prefix(['I', 'W', 'E', 'F'])?;
    (date.len() == 4 && date.parse::<u16>().is_ok()).then(|| word.chars().next())?
}

fn is_error(line: &str) -> bool {
    // Pages of usage are indented, and mention errors too.
    let is_marked = !line.starts_with([' ', '\t']) && ERROR_MARKS.iter().any(|mark| line.contains(mark));
    level(line).map_or(is_marked, |level| matches!(level, 'E' | 'F'))
}

/// A line without its time and source. Of etcd's JSON, the message and the error are the parts to read.
pub fn quote(line: &str) -> String {
    let entry = line.find('{').and_then(|start| serde_json::from_str::<Value>(&line[start..]).ok());
    let parts: Vec<&str> = ["msg", "error"].iter().filter_map(|key| entry.as_ref()?.get(key)?.as_str()).collect();
    let bare = level(line).and(line.split_once("] ")).map_or(line, |(_, message)| message);
    let text = if parts.is_empty() { bare.to_owned() } else { parts.join(": ") };
    text.chars().map(|letter| if letter.is_control() { ' ' } else { letter }).take(LONGEST_QUOTE).collect()
}

/// The last `most` different lines, quoted.
pub fn last_quotes<'a>(lines: impl DoubleEndedIterator<Item = &'a str>, most: usize) -> Vec<String> {
    let mut quotes: Vec<String> = Vec::new();
    for quoted in lines.rev().map(quote).filter(|quoted| !quoted.trim().is_empty()) {
        if quotes.len() == most {
            break;
        } else if !quotes.contains(&quoted) {
            quotes.insert(0, quoted);
        }
    }
    quotes
}

/// The last lines that report an error, else just the last lines. A bad flag's message precedes pages of usage.
pub fn telling(log: &[Line], most: usize) -> Vec<String> {
    let texts = || log.iter().map(|line| line.text.as_str());
    let errors = last_quotes(texts().filter(|line| is_error(line)), most);
    if errors.is_empty() { last_quotes(texts(), most) } else { errors }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_error_is_picked_out_of_a_long_log() {
        let errors = ["Error: unknown flag: --nope", "E0101 10:00:00.0 1 run.go:72] failed"].map(str::to_owned);
        let usage = (0..50).map(|flag| format!("  --flag-{flag} on error: does something"));
        let log: Vec<Line> = errors.into_iter().chain(usage).map(|text| Line { text, ..Line::default() }).collect();
        assert_eq!(telling(&log, 8), ["Error: unknown flag: --nope", "failed"]);
        assert_eq!(telling(&log[2..], 1), ["  --flag-49 on error: does something"]);
    }
}
