//! Mends a fault of kube-proxy in nftables mode, since Kubernetes 1.33.
//!
//! It empties the chain of an endpoint that has gone, and deletes it only at a later change. If the endpoint is back
//! before that, as when an API server and kube-proxy restart one after the other, it takes the empty chain for a whole
//! one. Connections to that endpoint then fail for good, also after a restart.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Result, ensure};
use quorate_shared::command::run;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::runtime::containers;
use crate::sys::log::{Trouble, say};
use crate::sys::nftables::{self, Chain};
use crate::sys::state::HostState;

/// Its container and its tables.
const NAME: &str = "kube-proxy";
const LOOK_EVERY: Duration = Duration::from_secs(4);
/// Leaves it time to start and write its rules.
const AFTER_RESTART: Duration = Duration::from_secs(15);

pub async fn watch(host: &HostState) -> Infallible {
    let (mut trouble, mut earlier) = (Trouble::about("kube-proxy's chains"), Vec::new());
    loop {
        sleep(LOOK_EVERY).await;
        if !containers::health(host, NAME).running {
            continue;
        }
        let empty = trouble.check(empty_chains().await).unwrap_or_default();
        // One look may have crossed a change.
        earlier.retain(|chain| empty.contains(chain));
        let lasting = std::mem::replace(&mut earlier, empty);
        if !lasting.is_empty() {
            lasting.iter().for_each(|chain| say(format_args!("{NAME}: {} is empty, so it is restarted", chain.name)));
            trouble.check(set_aside(&lasting).await.and_then(|()| containers::terminate(host, NAME)));
            sleep(AFTER_RESTART).await;
        }
    }
}

/// The endpoints' chains to which a Service leads, and which have no rule.
async fn empty_chains() -> Result<Vec<Chain>> {
    // A whole one has two rules, and a Service that leads to it.
    let is_suspect = |chain: &Chain| chain.name.starts_with("endpoint-") && (1..=2).contains(&chain.uses);
    let look = move || {
        let mut empty = Vec::new();
        for chain in nftables::chains(NAME, is_suspect)? {
            empty.extend((!nftables::has_rules(NAME, &chain)?).then_some(chain));
        }
        Ok(empty)
    };
    spawn_blocking(look).await?
}

/// A chain in use cannot be deleted. Under another name, the next kube-proxy misses it and clears the other away.
async fn set_aside(chains: &[Chain]) -> Result<()> {
    for Chain { family, name, handle, .. } in chains {
        let is_plain = name.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_./".contains(letter));
        ensure!(is_plain, "{name:?} is no name of kube-proxy's");
        let other = format!("endpoint-empty-{handle}");
        if *name != other {
            run("nft", &["rename", "chain", family.name(), NAME, name, &other]).await?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::netns::{isolated, sh};

    #[test]
    #[ignore = "needs root, ip and nft"]
    fn only_an_empty_endpoint_that_a_service_leads_to_is_set_aside() {
        isolated(async {
            let names = async || Vec::from_iter(empty_chains().await.unwrap().into_iter().map(|chain| chain.name));
            assert!(names().await.is_empty());
            let chains = "chain endpoint-A-default/web/tcp/http__10.0.0.1/80 { }; chain endpoint-gone { }
                chain endpoint-whole { counter; counter; }; chain endpoint-short { counter; }
                chain service { jump endpoint-whole; jump endpoint-short; numgen random mod 1 vmap { 0 : goto endpoint-A-default/web/tcp/http__10.0.0.1/80 }; }";
            for table in ["ip kube-proxy", "ip6 kube-proxy", "ip other"] {
                sh(&format!("nft 'table {table} {{ {chains}; }}'")).await;
            }
            assert_eq!(names().await, ["endpoint-A-default/web/tcp/http__10.0.0.1/80"; 2]);
            // Also a second time, as after a daemon that was stopped before it restarted kube-proxy.
            for _ in 0..2 {
                set_aside(&empty_chains().await.unwrap()).await.unwrap();
                assert_eq!(names().await, ["endpoint-empty-1"; 2]);
            }
        });
    }
}
