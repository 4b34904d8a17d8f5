//! Writes YAML for Kubernetes.
//!
//! No library does this, because a new version's other layout would restart every control plane, and because
//! Kubernetes reads YAML 1.1, in which `on`, `0644` and `1_000` are not text.

use ipnet::IpNet;
use serde_json::Value;
use std::net::{Ipv4Addr, SocketAddrV4};

/// Block style, with sorted keys.
pub fn to_string(value: &Value) -> String {
    let mut out = String::new();
    write(&mut out, value, 0, text);
    out
}

/// The same with no quotes around addresses and ranges, for tools that search kubeadm's ConfigMaps as text.
pub fn as_kubeadm(value: &Value) -> String {
    let mut out = String::new();
    write(&mut out, value, 0, |string| {
        let is_address = |part: &str| {
            part.parse::<Ipv4Addr>().is_ok() || part.parse::<SocketAddrV4>().is_ok() || part.parse::<IpNet>().is_ok()
        };
        if string.split(',').all(is_address) && !string.starts_with(':') { string.to_owned() } else { text(string) }
    });
    out
}

/// Goes on with the current line, and indents every later one.
fn write(out: &mut String, value: &Value, indent: usize, text: fn(&str) -> String) {
    let pad = |out: &mut String, width| out.extend(std::iter::repeat_n(' ', width));
    match value {
        Value::Object(map) if !map.is_empty() => {
            let mut entries: Vec<_> = map.iter().collect();
            entries.sort_by_key(|(key, _)| *key);
            for (place, (key, value)) in entries.into_iter().enumerate() {
                let below = match value {
                    Value::Object(map) if !map.is_empty() => Some(indent + 2),
                    Value::Array(items) if !items.is_empty() => Some(indent),
                    _ => None,
                };
                pad(out, if place == 0 { 0 } else { indent });
                out.extend([text(key).as_str(), if below.is_some() { ":\n" } else { ": " }]);
                pad(out, below.unwrap_or(0));
                write(out, value, below.unwrap_or(0), text);
            }
        }
        Value::Array(items) if !items.is_empty() => {
            for (place, item) in items.iter().enumerate() {
                pad(out, if place == 0 { 0 } else { indent });
                out.push_str("- ");
                write(out, item, indent + 2, text);
            }
        }
        Value::String(string) => out.extend([text(string).as_str(), "\n"]),
        other => out.extend([other.to_string().as_str(), "\n"]),
    }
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

    #[test]
    fn ranges_stand_as_kubeadm_writes_them() {
        let config = serde_json::json!({"a": "1.10", "podSubnet": "10.244.0.0/16,2001:db8::/56"});
        assert_eq!(
            as_kubeadm(&config),
            "a: \"1.10\"
podSubnet: 10.244.0.0/16,2001:db8::/56
"
        );
    }
}
