//! Finds secrets in a line of text, by the name before them or by their own shape.

use std::ops::Range;

const SECRET_WORDS: [&str; 9] =
    ["password", "passwd", "passphrase", "secret", "token", "credential", "apikey", "accesskey", "privatekey"];
/// The last two are how etcd logs its environment.
const SECRET_ENDS: [&str; 8] =
    ["-key", "_key", "-data", "-pass", "_pass", "-header", "variable-value", "environment-variable"];
const HARMLESS_ENDS: [&str; 9] = ["file", "path", "dir", "name", "ref", "ttl", "expiration", "prefix", "mode"];
const FOLDERS: [&str; 6] = ["/etc/", "/var/", "/run/", "/usr/", "/opt/", "/srv/"];
const SHORTEST_RANDOM: usize = 32;

pub(super) fn is_harmless_name(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    HARMLESS_ENDS.iter().any(|end| name.ends_with(end))
}

pub(super) fn is_secret_name(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let is_telling = SECRET_WORDS.iter().any(|word| name.contains(word))
        || SECRET_ENDS.iter().any(|end| name.ends_with(end))
        || matches!(name.as_str(), "auth" | "authorization" | "proxy-authorization" | "pass" | "pwd" | "--key");
    is_telling && !is_harmless_name(&name)
}

/// A switch or a path, which a secret's name often stands before.
pub(super) fn is_plain(value: &str) -> bool {
    // The API server logs its files as `request-header::/etc/...`.
    let is_path = FOLDERS.iter().any(|top| value.trim_start_matches(':').starts_with(top));
    matches!(value, "" | "true" | "false" | "null" | "[]" | "{}") || is_path
}

/// Where the secrets are. The ranges may overlap.
pub(super) fn secrets(line: &str) -> Vec<Range<usize>> {
    let mut found = Vec::new();
    for word in runs(line, |byte| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_' | b'.')) {
        found.extend(value_after(line, &word));
        found.extend(token_in(line, &word));
    }
    let encoded = runs(line, |byte| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_' | b'+' | b'/'));
    found.extend(encoded.into_iter().filter(|run| looks_random(&line[run.clone()])));
    found.extend(line.match_indices("://").filter_map(|(at, _)| login_at(line, at + 3)));
    found.extend(private_key(line));
    found
}

fn runs(line: &str, belongs: impl Fn(u8) -> bool) -> Vec<Range<usize>> {
    let (bytes, mut runs, mut start) = (line.as_bytes(), Vec::new(), 0);
    for at in 0..=bytes.len() {
        if at == bytes.len() || !belongs(bytes[at]) {
            // Nothing shorter is a secret or the name of one.
            if at - start >= 3 {
                runs.push(start..at);
            }
            start = at + 1;
        }
    }
    runs
}

/// The value in `name=value`, `"name": "value"`, `--name value` and `Bearer value`.
fn value_after(line: &str, word: &Range<usize>) -> Option<Range<usize>> {
    let (before, name, after) = (&line[..word.start], &line[word.clone()], &line[word.end..]);
    let is_spaced = (name.starts_with("--") || name == "Bearer") && after.starts_with(' ');
    let rest = after.trim_start_matches(['\\', '"', '\'', ' ']).strip_prefix(['=', ':']).or(is_spaced.then_some(after));
    // The last part of a path is no name.
    let rest = rest.filter(|_| !before.ends_with('/') && (name == "Bearer" || is_secret_name(name)))?;
    let rest = rest.trim_start_matches([' ', '[']);
    let rest = ["Bearer ", "Basic "].iter().find_map(|scheme| rest.strip_prefix(scheme)).unwrap_or(rest);
    let (rest, length) = match ["\\\"", "\"", "'"].iter().find(|quote| rest.starts_with(**quote)) {
        Some(quote) => (&rest[quote.len()..], closing(&rest[quote.len()..], quote)),
        None if before.ends_with('"') && after.starts_with('=') => (rest, closing(rest, "\"")),
        None => {
            let ends = [" ", "\t", "\",", "\"}"].iter().filter_map(|end| rest.find(end));
            (rest, rest[..ends.min().unwrap_or(rest.len())].trim_end_matches('"').len())
        }
    };
    let (start, value) = (line.len() - rest.len(), &rest[..length]);
    (!is_plain(value) && !value.starts_with("--")).then_some(start..start + length)
}

fn closing(text: &str, quote: &str) -> usize {
    text.match_indices(quote).map(|(at, _)| at).find(|&at| !text[..at].ends_with('\\')).unwrap_or(text.len())
}

/// A bootstrap token, or a JSON web token.
fn token_in(line: &str, word: &Range<usize>) -> Option<Range<usize>> {
    let text = line[word.clone()].trim_end_matches('.');
    let is_bootstrap = text.len() == 23
        && text.bytes().enumerate().all(|(at, byte)| match at {
            6 => byte == b'.',
            _ => byte.is_ascii_lowercase() || byte.is_ascii_digit(),
        });
    (is_bootstrap || (text.starts_with("eyJ") && text.len() > 16)).then(|| word.start..word.start + text.len())
}

/// Base64 of random bytes mixes the cases evenly. Names, paths and hexadecimal identifiers do not.
fn looks_random(text: &str) -> bool {
    let is_common = |kind: fn(&u8) -> bool| text.bytes().filter(kind).count() * 6 >= text.len();
    text.len() >= SHORTEST_RANDOM
        && is_common(u8::is_ascii_uppercase)
        && is_common(u8::is_ascii_lowercase)
        && (text.len() >= 2 * SHORTEST_RANDOM || text.bytes().any(|byte| byte.is_ascii_digit()))
}

/// The `user:password` of a URL whose authority begins here. People leave slashes in passwords unescaped.
fn login_at(line: &str, start: usize) -> Option<Range<usize>> {
    let url = line[start..].split([' ', '"']).next()?.split("://").next()?;
    let login = &url[..url.rfind('@')?];
    let is_port = |text: &str| text.parse::<u16>().is_ok();
    let is_login =
        login.split_once('/').is_none_or(|(head, _)| head.rsplit_once(':').is_some_and(|(_, end)| !is_port(end)));
    is_login.then_some(start..start + login.len())
}

fn private_key(line: &str) -> Option<Range<usize>> {
    let start = key_begins(line)?;
    Some(start..line.rfind("-----END").filter(|end| *end >= start).unwrap_or(line.len())).filter(|key| !key.is_empty())
}

/// Where the text of a private key in PEM begins.
pub(super) fn key_begins(line: &str) -> Option<usize> {
    const LABEL: &str = "PRIVATE KEY-----";
    let begin = line.find("-----BEGIN")?;
    Some(begin + line[begin..].find(LABEL)? + LABEL.len())
}
