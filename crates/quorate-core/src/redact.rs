//! Keeps secrets that users put in `args` and `env` out of diffs.

const HIDDEN: &str = "<hidden>";
const TELLING: [&str; 7] = ["password", "passwd", "secret", "token", "credential", "access_key", "api_key"];

/// Hides the value of each flag or variable whose name suggests a secret, and the user and password in any URL.
pub fn hide_secrets(text: &str) -> String {
    let mut value_follows = false;
    let hide_line = |line: &str| {
        let entry = line.trim_start_matches([' ', '-']);
        let indent = &line[..line.len() - entry.len()];
        // A pod's variable has its name on one line and its value on the next.
        if std::mem::replace(&mut value_follows, entry.strip_prefix("name:").is_some_and(is_telling))
            && entry.starts_with("value:")
        {
            return format!("{indent}value: {HIDDEN}\n");
        }
        let assignment = line
            .match_indices('=')
            .find(|(at, _)| is_telling(line[..*at].rsplit([' ', '=']).next().unwrap_or_default()));
        match assignment {
            Some((at, _)) => format!("{}={HIDDEN}\n", &line[..at]),
            None => without_userinfo(line) + "\n",
        }
    };
    text.lines().map(hide_line).collect()
}

fn is_telling(name: &str) -> bool {
    let name = name.trim_matches([' ', '"', '\'']).to_ascii_lowercase();
    let names_no_value =
        ["file", "-auth", "credentials", "expiration"].iter().any(|end| name.starts_with("--") && name.ends_with(end));
    !names_no_value && TELLING.iter().any(|word| name.contains(word))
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

    #[test]
    fn secret_values_are_hidden() {
        for text in [
            "    - --oidc-client-secret=hunter2",
            "Environment=\"ETCD_AUTH_TOKEN=hunter2\"",
            "    - name: AWS_SECRET_ACCESS_KEY\n      value: hunter2",
            "    - name: HTTPS_PROXY\n      value: http://me:hunter2@proxy:3128/",
        ] {
            let shown = hide_secrets(text);
            assert!(!shown.contains("hunter2") && shown.contains(HIDDEN), "{shown}");
        }
    }

    #[test]
    fn ordinary_lines_are_kept() {
        let text = "- --token-auth-file=/etc/tokens\n- --use-service-account-credentials=true\n- name: TZ\n  value: UTC\nurl: https://a/b@c\n";
        assert_eq!(hide_secrets(text), text);
    }
}
