//! Writes YAML for Kubernetes.
//!
//! No library does this, because a new version's other layout would restart every control plane, and because
//! Kubernetes reads YAML 1.1, in which `on`, `0644` and `1_000` are not text.

use serde_json::Value;

/// Block style, with sorted keys.
pub fn to_string(value: &Value) -> String {
    lines(value).iter().flat_map(|line| [line.as_str(), "\n"]).collect()
}

fn lines(value: &Value) -> Vec<String> {
    let mut out = Vec::new();
    match value {
        Value::Object(map) if !map.is_empty() => {
            let mut entries: Vec<_> = map.iter().collect();
            entries.sort_by_key(|(key, _)| *key);
            for (key, value) in entries {
                let (key, inner) = (text(key), lines(value));
                let indent = match value {
                    Value::Object(map) if !map.is_empty() => "  ",
                    Value::Array(items) if !items.is_empty() => "",
                    _ => {
                        out.push(format!("{key}: {}", inner.concat()));
                        continue;
                    }
                };
                out.push(format!("{key}:"));
                out.extend(inner.iter().map(|line| format!("{indent}{line}")));
            }
        }
        Value::Array(items) if !items.is_empty() => {
            for item in items {
                let marks = std::iter::once("- ").chain(std::iter::repeat("  "));
                out.extend(marks.zip(lines(item)).map(|(mark, line)| format!("{mark}{line}")));
            }
        }
        Value::String(string) => out.push(text(string)),
        other => out.push(other.to_string()),
    }
    out
}

fn text(string: &str) -> String {
    const KEYWORDS: [&str; 12] =
        ["y", "n", "yes", "no", "on", "off", "true", "false", "null", "inf", "infinity", "nan"];
    let plain = string.trim_start_matches("--").starts_with(|first: char| first.is_ascii_alphabetic() || first == '/')
        && string.chars().all(|c| c.is_ascii_alphanumeric() || "-_./=,:*+@".contains(c))
        && !string.ends_with(':')
        && !KEYWORDS.iter().any(|keyword| string.eq_ignore_ascii_case(keyword));
    if plain { string.to_owned() } else { quoted(string) }
}

/// A string in double quotes, which YAML and TOML read alike.
pub(super) fn quoted(string: &str) -> String {
    let escape = |c: char| match c {
        '"' | '\\' => format!("\\{c}"),
        '\n' => "\\n".to_owned(),
        _ if c.is_control() || matches!(c, '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}') => {
            format!("\\u{:04x}", u32::from(c))
        }
        _ => c.to_string(),
    };
    format!("\"{}\"", string.chars().map(escape).collect::<String>())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn text_that_looks_like_something_else_is_quoted() {
        for string in ["on", "No", "y", "0644", "1_000", "1:20", "1e3", "~", "", "<<", "=", "---", "a:", "*a", "a #b"] {
            assert_eq!(to_string(&json!(string)), format!("\"{string}\"\n"));
        }
    }

    #[test]
    fn any_text_reads_back() {
        let alphabet: Vec<char> =
            "aZ09-_./=,:*+@ \t\r\n\"'\\#&!|>%$[]{}?é😀\u{7f}\u{85}\u{2028}\u{feff}".chars().collect();
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..1000 {
            let string: String = (0..rng.usize(..6)).map(|_| alphabet[rng.usize(..alphabet.len())]).collect();
            let value = json!({"list": [string, {&string: [[string], {}]}], "map": {&string: string, "empty": []}});
            assert_eq!(serde_saphyr::from_str::<Value>(&to_string(&value)).unwrap(), value);
        }
    }
}
