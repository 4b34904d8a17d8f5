//! Rules in ufw, through its own command, which makes them last. Quorate's carry a comment.

use std::collections::BTreeMap;

use anyhow::Result;
use quorate_model::cluster::UFW_COMMENT;
use quorate_model::observed::Ufw;
use quorate_shared::command;

use crate::sys::disk::text;
use crate::sys::state::HostState;

fn says_yes(state: &HostState, path: &str, name: &str) -> bool {
    let is_yes = |value: &str| value.trim().trim_matches(['"', '\'']).eq_ignore_ascii_case("yes");
    text(state, path).lines().filter_map(|line| line.split_once('=')).any(|(key, value)| key == name && is_yes(value))
}

pub async fn inspect(state: &HostState) -> Result<Option<Ufw>> {
    if !says_yes(state, "/etc/ufw/ufw.conf", "ENABLED") || !command::is_installed("ufw") {
        return Ok(None);
    }
    Ok(Some(Ufw { rules: rules().await?, has_ipv6: says_yes(state, "/etc/default/ufw", "IPV6") }))
}

async fn rules() -> Result<BTreeMap<String, bool>> {
    Ok(parse(&command::run("ufw", &["show", "added"]).await?))
}

fn parse(added: &str) -> BTreeMap<String, bool> {
    let rule = |line: &str| {
        let (rule, comment) = line.split_once(" comment ").unwrap_or((line, ""));
        (rule.to_owned(), comment.trim_matches('\'') == UFW_COMMENT)
    };
    added.lines().filter_map(|line| line.strip_prefix("ufw ")).map(rule).collect()
}

pub async fn set(add: &[String], remove: &[String]) -> Result<()> {
    for rule in add {
        command::run("ufw", &rule.split(' ').chain(["comment", UFW_COMMENT]).collect::<Vec<_>>()).await?;
    }
    for rule in remove {
        let mut words: Vec<&str> = rule.split(' ').collect();
        words.insert(usize::from(rule.starts_with("route ")), "delete");
        command::run("ufw", &words).await?;
    }
    Ok(())
}

/// Also while ufw is off, since it keeps its rules for the next time.
pub async fn remove_own(state: &HostState) -> Result<()> {
    let mark = format!("comment={}", hex::encode(UFW_COMMENT));
    let has_own = ["/etc/ufw/user.rules", "/etc/ufw/user6.rules"].iter().any(|path| text(state, path).contains(&mark));
    if !has_own || !command::is_installed("ufw") {
        return Ok(());
    }
    let own: Vec<String> = rules().await?.into_iter().filter_map(|(rule, is_own)| is_own.then_some(rule)).collect();
    set(&[], &own).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_rules_with_the_comment_are_quorates() {
        let added = "Added user rules (see 'ufw status' for running firewall):\nufw allow 22/tcp\n\
                     ufw allow 6443/tcp comment 'not quorate'\nufw route allow to 10.244.0.0/16 comment 'quorate'\n";
        let expected = [("allow 22/tcp", false), ("allow 6443/tcp", false), ("route allow to 10.244.0.0/16", true)];
        assert_eq!(parse(added), expected.map(|(rule, is_own)| (rule.to_owned(), is_own)).into());
    }
}
