//! Reads registry settings back from a host's files, whether Quorate wrote them or kubespray did.

use std::collections::BTreeMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::proxy::{ProxyVariables, split_password};
use crate::secret::Secret;

/// One table of a TOML file, with those of its values that are on one line.
pub struct Table<'a> {
    pub header: &'a str,
    values: BTreeMap<&'a str, &'a str>,
}

impl Table<'_> {
    /// The first string of a value, which may be a list.
    pub fn text(&self, key: &str) -> Option<String> {
        let value = self.values.get(key)?.trim_start_matches(['[', ' ']);
        match value.strip_prefix('\'') {
            Some(literal) => Some(literal.split_once('\'')?.0.to_owned()),
            None => serde_json::Deserializer::from_str(value).into_iter().next()?.ok(),
        }
    }

    /// The strings of a list in which none has a comma.
    pub fn texts(&self, key: &str) -> Vec<String> {
        let items = self.values.get(key).into_iter().flat_map(|list| list.split(','));
        items.filter_map(|item| Some(item.split(['"', '\'']).nth(1)?.to_owned())).collect()
    }

    pub fn has(&self, key: &str) -> bool {
        self.values.contains_key(key)
    }

    pub fn is_on(&self, key: &str) -> bool {
        self.values.get(key).is_some_and(|value| value.starts_with("true"))
    }

    /// The quoted key between these parts of the header.
    pub fn key_between(&self, before: &str, after: &str) -> Option<&str> {
        let key = self.header.split_once(before)?.1.strip_suffix(after)?;
        key.strip_prefix(['"', '\''])?.strip_suffix(['"', '\''])
    }
}

/// In the file's order, which containerd gives a meaning. The first one is the top level.
pub fn tables(text: &str) -> Vec<Table<'_>> {
    let mut all = vec![Table { header: "", values: BTreeMap::new() }];
    for line in text.lines().map(str::trim).filter(|line| !line.starts_with('#')) {
        if let Some(header) = line.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
            all.push(Table { header, values: BTreeMap::new() });
        } else if let (Some((key, value)), Some(table)) = (line.split_once('='), all.last_mut()) {
            table.values.insert(key.trim(), value.trim());
        }
    }
    all
}

/// The user and password for each server in containerd's configuration.
pub fn logins(config: &str) -> BTreeMap<String, (String, Secret)> {
    let joined = |table: &Table| {
        let pair = String::from_utf8(BASE64_STANDARD.decode(table.text("auth")?).ok()?).ok()?;
        pair.split_once(':').map(|(user, password)| (user.to_owned(), password.to_owned()))
    };
    let login = |table: &Table| {
        let server = table.key_between(".registry.configs.", ".auth")?.to_owned();
        let (user, password) = table.text("username").zip(table.text("password")).or_else(|| joined(table))?;
        Some((server, (user, Secret::new(password))))
    };
    tables(config).iter().filter_map(login).collect()
}

/// The password that these variables hold for the proxy at `url`.
pub fn proxy_password(variables: &ProxyVariables, url: &str) -> Option<Secret> {
    let (running, password) = split_password(variables.https.as_ref().or(variables.http.as_ref())?.expose());
    password.filter(|_| running == url)
}

/// The assignments in a unit's `Environment=` lines.
pub fn unit_environment(unit: &str) -> Vec<String> {
    let lines = unit.lines().filter_map(|line| line.trim().strip_prefix("Environment="));
    lines.flat_map(str::split_whitespace).map(|word| word.replace(['"', '\''], "").replace("%%", "%")).collect()
}
