//! Takes secrets out of logs, configuration files and documents.
//!
//! A program may log a secret with no name before it. So the values that a host's files hold are learnt first, and
//! then hidden wherever they appear.

use std::collections::BTreeSet;
use std::net::IpAddr;

use serde_json::Value;

use super::HIDDEN;
use super::scan::{is_harmless_name, is_plain, is_secret_name, key_begins, secrets};
use crate::base::yaml;

/// A shorter value would be found in ordinary words.
const SHORTEST_KNOWN: usize = 6;
/// A key whose end never comes must not hide the rest of the log.
const MOST_KEY_LINES: usize = 100;
/// Fields whose whole contents are the user's own: files, charts' values, SSH options and HTTP headers.
const PRIVATE_FIELDS: [&str; 4] = ["files", "values", "options", "headers"];
/// Variables through which kubeadm and kubespray configure etcd and the kubelet.
const SETTING_ENDS: [&str; 9] =
    ["_URLS", "_FILE", "_DIR", "_ARGS", "ETCD_NAME", "_CLUSTER", "_CLUSTER_STATE", "_ADDRESS", "_HOSTNAME"];

/// What becomes of the values in a part of a document.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Care {
    Scan,
    /// Most are ordinary words, which must stay in the logs.
    Hide,
    HideEverywhere,
}

#[derive(Clone, Default)]
pub struct Redactor {
    known: BTreeSet<String>,
}

impl Redactor {
    pub fn learn(&mut self, secret: &str) {
        let parts = secret.lines().flat_map(|line| {
            // A URL's password is also met alone, and a value is also met escaped.
            let password = line.rsplit_once('@').map_or(line, |(login, _)| login).rsplit(':').next().unwrap_or(line);
            let escaped = Value::from(line).to_string();
            [line.trim().to_owned(), password.to_owned(), escaped[1..escaped.len() - 1].to_owned()]
        });
        let is_distinct = |part: &String| {
            part.len() >= SHORTEST_KNOWN && !is_plain(part) && part.parse::<IpAddr>().is_err() && !HIDDEN.contains(part)
        };
        self.known.extend(parts.filter(is_distinct));
    }

    /// Learns the secrets that a file holds, and gives it without them.
    pub fn file(&mut self, path: &str, text: &str) -> String {
        if [".yaml", ".yml", ".json"].iter().any(|extension| path.ends_with(extension)) {
            return match serde_saphyr::from_str::<Value>(text) {
                Ok(document) if path.ends_with(".json") => format!("{:#}\n", self.document(&document)),
                Ok(document) => yaml::to_string(&self.document(&document)),
                // Without its structure, nothing tells a variable's value from the rest.
                Err(_) => {
                    text.lines().for_each(|line| self.learn_line(line));
                    format!("# {HIDDEN}: this file does not parse\n")
                }
            };
        }
        let holds_variables = path.ends_with(".env") || path.ends_with("/kubelet");
        let mut lines = Vec::new();
        for line in text.lines() {
            self.learn_line(line);
            lines.push(match line.trim_start().strip_prefix("Environment=") {
                Some(assignments) => format!("Environment={}", self.assignments(assignments)),
                None if holds_variables && !line.trim().is_empty() && !line.starts_with('#') => self.assignment(line),
                None => line.to_owned(),
            });
        }
        self.hide_in_log(lines.iter_mut());
        lines.iter().map(|line| format!("{line}\n")).collect()
    }

    /// Learns the secrets that a document holds, and gives it without them.
    pub fn document(&mut self, document: &Value) -> Value {
        let mut document = document.clone();
        // A value may stand bare before the place that shows it to be a secret.
        self.walk(&mut document, Care::Scan);
        self.hide_known_in(&mut document);
        document
    }

    pub fn line(&self, line: &str) -> String {
        let mut found = secrets(line);
        for secret in self.known.iter().filter(|secret| line.contains(secret.as_str())) {
            found.extend(line.match_indices(secret.as_str()).map(|(at, _)| at..at + secret.len()));
        }
        found.sort_by_key(|range| range.start);
        let (mut shown, mut done) = (String::with_capacity(line.len()), 0);
        for range in found {
            if range.start > done || shown.is_empty() {
                shown += &line[done..range.start.max(done)];
                shown += HIDDEN;
            }
            done = done.max(range.end);
        }
        shown + &line[done..]
    }

    /// As [`Self::line`] for each, and a private key that spans lines too.
    pub fn hide_in_log<'a>(&self, lines: impl IntoIterator<Item = &'a mut String>) {
        let mut key_lines = 0;
        for line in lines {
            let is_key = key_lines > 0 && !line.contains("-----END");
            key_lines = if is_key { key_lines - 1 } else { 0 };
            if key_begins(line).is_some_and(|start| !line[start..].contains("-----END")) {
                key_lines = MOST_KEY_LINES;
            }
            *line = if is_key { HIDDEN.to_owned() } else { self.line(line) };
        }
    }

    /// Hides only what has been learnt.
    pub fn hide_known(&self, text: &str) -> String {
        let mut known: Vec<&String> = self.known.iter().filter(|secret| text.contains(secret.as_str())).collect();
        known.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        known.into_iter().fold(text.to_owned(), |text, secret| text.replace(secret.as_str(), HIDDEN))
    }

    /// Likewise, in each string of a document.
    pub fn hide_known_in(&self, value: &mut Value) {
        match value {
            Value::String(text) => *text = self.hide_known(text),
            Value::Array(items) => items.iter_mut().for_each(|item| self.hide_known_in(item)),
            Value::Object(fields) => fields.values_mut().for_each(|field| self.hide_known_in(field)),
            _ => {}
        }
    }

    pub fn learn_line(&mut self, line: &str) {
        secrets(line).into_iter().for_each(|range| self.learn(&line[range]));
    }

    /// A value that only its place makes private. An address, a URL or a number would be missed in the logs.
    fn learn_private(&mut self, value: &str) {
        self.learn_line(value);
        let is_amount = value.starts_with(|first: char| first.is_ascii_digit())
            && value.bytes().filter(u8::is_ascii_alphabetic).count() <= 3;
        if !is_amount && !value.contains("://") && !matches!(value, "localhost" | "kube-system" | "kubernetes") {
            self.learn(value);
        }
    }

    fn assignments(&mut self, text: &str) -> String {
        let quoted = text.split("\" \"").map(|one| one.trim_matches('"'));
        let all: Vec<&str> = if text.starts_with('"') { quoted.collect() } else { text.split(' ').collect() };
        all.into_iter().map(|one| format!("\"{}\"", self.assignment(one))).collect::<Vec<_>>().join(" ")
    }

    fn assignment(&mut self, text: &str) -> String {
        let Some((name, value)) = text.split_once('=') else { return HIDDEN.to_owned() };
        let is_setting = (name.starts_with("ETCD") || name.starts_with("KUBE"))
            && SETTING_ENDS.iter().any(|end| name.ends_with(end));
        if is_setting {
            return text.to_owned();
        }
        // etcd's own settings, such as its compaction mode, are ordinary words.
        if !(name.starts_with("ETCD_") && is_harmless_name(name)) {
            self.learn_private(value.trim_matches(['"', '\'']));
        }
        format!("{name}={HIDDEN}")
    }

    fn walk(&mut self, value: &mut Value, care: Care) {
        match value {
            Value::Object(fields) => {
                // In a list of variables, `name` only says which one this is.
                let variable = fields
                    .get("name")
                    .and_then(Value::as_str)
                    .filter(|_| ["value", "valueFrom"].iter().any(|key| fields.contains_key(*key)));
                let (is_variable, is_setting) = (variable.is_some(), variable.is_some_and(is_harmless_name));
                for (name, field) in fields.iter_mut().filter(|(name, _)| !(is_variable && *name == "name")) {
                    let is_secret = is_secret_name(name) && !field.as_str().is_some_and(is_plain);
                    field.as_str().filter(|_| is_secret).into_iter().for_each(|secret| self.learn(secret));
                    let own = match name.as_str() {
                        "env" => Care::HideEverywhere,
                        name if is_secret || PRIVATE_FIELDS.contains(&name) => Care::Hide,
                        _ => Care::Scan,
                    };
                    // That only names the Secret or the field from which a variable comes.
                    if name != "valueFrom" {
                        self.walk(field, if is_setting { care.min(Care::Hide) } else { care.max(own) });
                    }
                }
            }
            Value::Array(items) => {
                let mut follows_flag = false;
                for item in items {
                    let flag = item.as_str().filter(|text| text.starts_with("--"));
                    let is_value = follows_flag && flag.is_none();
                    follows_flag = flag.is_some_and(|flag| !flag.contains('=') && is_secret_name(flag));
                    self.walk(item, if is_value { Care::HideEverywhere } else { care });
                }
            }
            Value::String(text) => {
                let scanned = self.text(text);
                if care == Care::HideEverywhere {
                    self.learn_private(text);
                }
                *text = if care == Care::Scan { scanned } else { HIDDEN.to_owned() };
            }
            Value::Number(_) if care != Care::Scan => *value = HIDDEN.into(),
            _ => {}
        }
    }

    fn text(&mut self, text: &str) -> String {
        // A flag that is an item of its own runs to the end, whatever it holds.
        let flag = text.split_once('=').filter(|(name, _)| name.starts_with("--") && !name.contains(' '));
        if let Some((name, value)) = flag.filter(|(name, value)| is_secret_name(name) && !is_plain(value)) {
            self.learn(value);
            return format!("{name}={HIDDEN}");
        }
        let mut lines: Vec<String> = text.split('\n').map(str::to_owned).collect();
        lines.iter().for_each(|line| self.learn_line(line));
        self.hide_in_log(lines.iter_mut());
        lines.join("\n")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_are_found_by_their_name_or_shape() {
        for (line, shown) in [
            ("FLAG: --oidc-client-secret=\"hunter 2\" next", "FLAG: --oidc-client-secret=\"<hidden>\" next"),
            (r#"{"password":"a\"b","user":"me"}"#, r#"{"password":"<hidden>","user":"me"}"#),
            (r#"body="{\"api_key\": \"hunter2\"}""#, r#"body="{\"api_key\": \"<hidden>\"}""#),
            ("kubeadm join --certificate-key 0a1b2c --v=2", "kubeadm join --certificate-key <hidden> --v=2"),
            ("Authorization: Bearer hunter2 sent", "Authorization: Bearer <hidden> sent"),
            ("joined with abcdef.0123456789abcdef.", "joined with <hidden>."),
            ("got eyJhbGciOiJSUzI1NiJ9.e30.c2ln back", "got <hidden> back"),
            ("via http://me:hun/ter@2@proxy:3128/x", "via http://<hidden>@proxy:3128/x"),
            ("ü MIIEvQIBADANBgkqhkiG9w0BAQEFAASCBKcwggSjAgEAAoIBAQ ü", "ü <hidden> ü"),
            ("  \"--db-password=a b\" \\", "  \"--db-password=<hidden>\" \\"),
        ] {
            assert_eq!(Redactor::default().line(line), shown);
        }
    }

    #[test]
    fn what_a_diagnosis_needs_is_kept() {
        for line in [
            "open /etc/kubernetes/token: no such file or directory",
            "--enable-bootstrap-token-auth=true --etcd-keyfile=/etc/kubernetes/pki/a.key --peer-key=/etc/k",
            "tls: private key does not match public key",
            "name=\"request-header::/etc/kubernetes/pki/front-proxy-ca.crt\"",
            "\"Error syncing\" key=\"kube-system/coredns\" https://registry:5000/pause@sha256:0a1b",
            "containerID=\"9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08\"",
            "ETCD_INITIAL_ADVERTISE_PEER_URLS=https://198.18.1.11:2380",
        ] {
            assert_eq!(Redactor::default().line(line), line);
        }
    }

    #[test]
    fn a_key_is_hidden_across_lines() {
        let mut log =
            ["a -----BEGIN EC PRIVATE KEY-----", "short", "-----END EC PRIVATE KEY-----", "b"].map(String::from);
        Redactor::default().hide_in_log(log.iter_mut());
        assert_eq!(log[1..], [HIDDEN, "-----END EC PRIVATE KEY-----", "b"]);
    }

    #[test]
    fn a_value_from_a_file_is_hidden_with_no_name_before_it() {
        let mut redactor = Redactor::default();
        let manifest = "command: [x, '--a-secret=first one', --a-token, second-one, --v=2]\n\
                        env: [{name: NOTE, value: third-one}, {name: address, value: 198.18.1.100}]\n";
        let shown = redactor.file("pod.yaml", manifest)
            + &redactor.file("etcd.env", "ETCD_NAME=member1\nANY=\"fourth-one\"\n")
            + &redactor.file("proxy.conf", "Environment=\"HTTP_PROXY=http://me:fifth-one@proxy\" \"B=sixth-one\"\n");
        assert!(
            !shown.contains("one") && ["NOTE", "--v=2", "member1"].iter().all(|kept| shown.contains(kept)),
            "{shown}"
        );
        let line = "first one, second-one, third-one, fourth-one, fifth-one, sixth-one, member1, 198.18.1.100";
        assert_eq!(redactor.line(line), format!("{}member1, 198.18.1.100", "<hidden>, ".repeat(6)));
    }
}
