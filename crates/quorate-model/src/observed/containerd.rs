//! Reads registry settings back from a host's files, whether Quorate wrote them or kubespray did.

use std::collections::BTreeMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use toml::Value;

use crate::base::{Secret, split_password};
use crate::cluster::ProxyVariables;

/// A file that containerd could not read counts as empty. Tables keep their order, which it gives a meaning.
pub fn parse(text: &str) -> Value {
    Value::Table(text.parse().unwrap_or_default())
}

/// The entries of the table under `key`.
pub fn entries<'a>(table: &'a Value, key: &str) -> impl Iterator<Item = (&'a String, &'a Value)> + use<'a> {
    table.get(key).and_then(Value::as_table).into_iter().flatten()
}

/// The string under `key`, or those of a list.
pub fn texts<'a>(table: &'a Value, key: &str) -> impl Iterator<Item = &'a str> + use<'a> {
    let items = table.get(key).map(|value| value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice));
    items.into_iter().flatten().filter_map(Value::as_str)
}

pub fn is_on(table: &Value, key: &str) -> bool {
    table.get(key).and_then(Value::as_bool) == Some(true)
}

/// The `registry` table of each plugin that has one: its name differs between containerd's releases.
pub fn registry_tables(config: &Value) -> impl Iterator<Item = &Value> {
    entries(config, "plugins").filter_map(|(_, plugin)| plugin.get("registry"))
}

/// The user and password for each server in containerd's configuration.
pub fn logins(config: &str) -> BTreeMap<String, (String, Secret)> {
    let login = |(server, settings): (&String, &Value)| {
        let text = |key| Some(texts(settings.get("auth")?, key).next()?.to_owned());
        let joined = || {
            let pair = String::from_utf8(BASE64_STANDARD.decode(text("auth")?).ok()?).ok()?;
            pair.split_once(':').map(|(user, password)| (user.to_owned(), password.to_owned()))
        };
        let (user, password) = text("username").zip(text("password")).or_else(joined)?;
        Some((server.clone(), (user, Secret::new(password))))
    };
    registry_tables(&parse(config)).flat_map(|table| entries(table, "configs")).filter_map(login).collect()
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
