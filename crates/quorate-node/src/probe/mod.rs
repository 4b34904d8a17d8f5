//! A host's part in testing the network: temporary listeners, dialling, and a look at its firewall.

mod datagrams;
mod dial;
mod listen;
mod pod;
mod services;
#[cfg(test)]
mod tests;
mod wire;

use std::sync::Arc;
use std::time::Duration;

use quorate_core::probe::filter::{self, Filter};
use quorate_core::rpc::probe::{CloseListeners, Dial, OpenListeners, ReadFilters};
use tokio::time::timeout;

use self::listen::Registry;
use crate::command;
use crate::router::Router;

/// The chain's name is a help, and not worth delaying a refusal for.
const LIST_WITHIN: Duration = Duration::from_secs(2);

pub fn routes(router: &mut Router) {
    pod::routes(router);
    router.add(services::dial);
    let opening = Arc::new(Registry::default());
    let closing = Arc::clone(&opening);
    router.add(move |_, request: OpenListeners| {
        let registry = Arc::clone(&opening);
        async move { registry.open(&request) }
    });
    router.add(move |_, request: CloseListeners| {
        let registry = Arc::clone(&closing);
        async move {
            registry.close(&request.token).await;
            Ok(())
        }
    });
    router.add(|_, request: Dial| async move { Ok(dial::all(request.targets).await) });
    router.add(|_, request| datagrams::catch(request));
    router.add(|_, request| datagrams::send(request));
    router.add(|_, _: ReadFilters| async { Ok(timeout(LIST_WITHIN, read_filters()).await.unwrap_or_default()) });
}

/// A program that is not installed lists nothing.
async fn read_filters() -> Vec<Filter> {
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
