//! Keeps secrets that users put in `args` and `env` out of diffs, and every secret out of logs and bundles.

mod redactor;
mod scan;

pub use self::redactor::Redactor;
use crate::base::{ETCD_ENV, File};
use crate::observed::KUBESPRAY_ETCD_ENV;

pub const HIDDEN: &str = "<hidden>";
const TELLING: [&str; 7] = ["password", "passwd", "secret", "token", "credential", "key", "header"];
/// Flags that end so hold a path, a switch or a name.
const HARMLESS_ENDS: [&str; 9] =
    ["file", "-auth", "credentials", "expiration", "-client-key", "-headers", "-names", "-prefix", "-dir"];

/// Hides the value of every variable, and of each flag whose name suggests a secret, and the password in any URL.
pub fn hide_secrets(file: &File) -> String {
    if file.is_private() {
        return format!("{HIDDEN}\n");
    }
    let holds_variables = [ETCD_ENV, KUBESPRAY_ETCD_ENV].contains(&file.path.as_str());
    let mut in_quotes = false;
    let mut follows_name = false;
    let hide_line = |line: &str| {
        // A variable's value may go on over several lines.
        let continues = in_quotes;
        in_quotes ^= holds_variables && line.replace("\\\\", "").replace("\\\"", "").matches('"').count() % 2 == 1;
        if continues {
            return String::new();
        }
        let entry = line.trim_start_matches([' ', '-']);
        // A pod's variable has its name on one line and its value on the next.
        if std::mem::replace(&mut follows_name, entry.starts_with("name:")) && entry.starts_with("value:") {
            return format!("{}value: {HIDDEN}\n", &line[..line.len() - entry.len()]);
        }
        match line.split_once('=') {
            Some((name, _)) if holds_variables || is_telling(name) => format!("{name}={HIDDEN}\n"),
            _ => without_userinfo(line) + "\n",
        }
    };
    file.text.lines().map(hide_line).collect()
}

/// Whether a diff would hide any of this flag's value.
pub fn is_secret_flag(flag: &str, value: &str) -> bool {
    is_telling(&format!("--{flag}")) || without_userinfo(value) != value
}

fn is_telling(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    ["auth", "authorization"].contains(&name.trim())
        || TELLING.iter().any(|word| name.contains(word)) && !HARMLESS_ENDS.iter().any(|end| name.ends_with(end))
}

fn without_userinfo(line: &str) -> String {
    let hide = |rest: &str| match rest.split(['/', ' ']).next().and_then(|authority| authority.rfind('@')) {
        Some(at) => format!("{HIDDEN}{}", &rest[at..]),
        None => rest.to_owned(),
    };
    let mut parts = line.split("://");
    let head = parts.next().map(str::to_owned);
    head.into_iter().chain(parts.map(hide)).collect::<Vec<_>>().join("://")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(path: &str, text: &str) -> String {
        hide_secrets(&File { path: path.into(), mode: 0o600, text: text.into() })
    }

    #[test]
    fn secret_values_are_hidden() {
        for (path, text) in [
            ("pod.yaml", "    - --oidc-client-secret=hunter2"),
            ("pod.yaml", "    - \"--api-key=hunter2\""),
            ("pod.yaml", "    - name: HTTPS_PROXY\n      value: me:hunter2@proxy:3128"),
            ("etcd.service", "  --discovery-proxy=http://me:hunter2@proxy:3128/ \\"),
            (ETCD_ENV, "ANYTHING=\"hunter2\""),
            (ETCD_ENV, "A=\"say \\\"\nhunter2=\\\\\"\nB=\"\nhunter2\""),
        ] {
            let shown = shown(path, text);
            assert!(!shown.contains("hunter2") && shown.contains(HIDDEN), "{shown}");
        }
    }

    #[test]
    fn ordinary_lines_are_kept() {
        let text = "- --token-auth-file=/etc/tokens\n- --use-service-account-credentials=true\nurl: https://a/b@c\n";
        assert_eq!(shown("pod.yaml", text), text);
    }
}
