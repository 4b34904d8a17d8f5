//! A host's part in testing the network: temporary listeners, dialling, and a look at its firewall.

pub(crate) mod datagrams;
pub(crate) mod dial;
pub(crate) mod listen;
pub(crate) mod pod;
mod pod_packets;
pub(crate) mod services;
#[cfg(test)]
mod tests;
pub(super) mod wire;

use std::time::Duration;

use quorate_model::observed::{Filter, filter};
use quorate_shared::command;

/// The chain's name is a help, and not worth delaying a refusal for.
pub(crate) const LIST_WITHIN: Duration = Duration::from_secs(2);

/// A program that is not installed lists nothing.
pub(crate) async fn read_filters() -> Vec<Filter> {
    let list = async |program, args: &[&str]| command::run(program, args).await.unwrap_or_default();
    let (rules, tables) = tokio::join!(list("iptables", &["-w", "1", "-S"]), list("nft", &["list", "tables"]));
    let mut filters = filter::from_iptables("iptables", &rules);
    // iptables may keep its rules in nftables, and the operator knows them by the first name.
    let seen_already = (!filters.is_empty()).then_some("ip filter");
    for table in tables.lines().filter_map(|line| line.strip_prefix("table ")) {
        // Those of kube-proxy can be huge, and stop nothing between hosts.
        if let Some((family, name)) = table.split_once(' ')
            && !matches!(name, "kube-proxy" | "nat")
            && Some(table) != seen_already
        {
            filters.extend(filter::from_nft(table, &list("nft", &["list", "table", family, name]).await));
        }
    }
    filters
}
