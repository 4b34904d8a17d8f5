//! Restarts kube-proxy where its nftables mode does not recover by itself.
//!
//! It does not miss a table that a firewall's reload has swept away. And since Kubernetes 1.33, it empties the chain of
//! an endpoint that has gone, and deletes it only at a later change. If the endpoint is back before that, as when an API
//! server and kube-proxy restart one after the other, it takes the empty chain for a whole one, also after a restart.

use std::collections::HashSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use quorate_model::base::{DAEMON_CONFIG, list};
use quorate_model::rpc::MendKubeProxy;
use quorate_shared::command::run;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::runtime::containers;
use crate::sys::log::{Trouble, say};
use crate::sys::nftables::{self, Chain, Family};
use crate::sys::state::HostState;

/// Its container and its tables.
const NAME: &str = "kube-proxy";
const LOOK_EVERY: Duration = Duration::from_secs(4);
/// Its time to write its rules after it has started.
const WRITES_WITHIN: Duration = Duration::from_secs(15);

pub async fn watch(host: &HostState) -> Infallible {
    let (mut trouble, mut last) = (Trouble::about(NAME), Look::default());
    loop {
        if let Some(mended) = trouble.check(mend_next(host, &mut last).await) {
            say(mended);
        }
        sleep(LOOK_EVERY).await;
    }
}

/// For a run on an adopted node that has no daemon.
pub async fn stand_in(host: Arc<HostState>, _: MendKubeProxy) -> Result<Option<String>> {
    host.require_lock()?;
    let has_daemon = async {
        while !host.path(DAEMON_CONFIG).exists() {
            sleep(LOOK_EVERY).await;
        }
    };
    let mut last = Look::default();
    tokio::select! {
        biased;
        () = has_daemon => Ok(None),
        mended = mend_next(&host, &mut last) => mended.map(Some),
    }
}

/// When kube-proxy had started, and what its tables held.
type Look = (Option<SystemTime>, Tables);

/// Waits for a fault, mends it, and says what it was. The earlier look outlasts an error, since only it shows that a table is gone.
async fn mend_next(host: &HostState, (earlier_start, earlier): &mut Look) -> Result<String> {
    let fault = loop {
        let start = containers::running_since(host, NAME);
        if std::mem::replace(earlier_start, start) != start {
            *earlier = Tables::default();
        }
        if let Some(start) = start {
            let now = match Tables::read(std::mem::take(&mut earlier.whole)).await {
                // A host without nftables has none of these faults.
                Err(_) if !earlier.exist => Tables::default(),
                now => now?,
            };
            if earlier.exist && !now.exist {
                break "its table was gone".to_owned();
            }
            // One look may have crossed a change.
            earlier.empty.retain(|chain| now.empty.contains(chain));
            if !earlier.empty.is_empty() && start.elapsed().is_ok_and(|age| age > WRITES_WITHIN) {
                set_aside(&earlier.empty).await?;
                break format!("no rule was in {}", list(earlier.empty.iter().map(|chain| &chain.name)));
            }
            *earlier = now;
        }
        nftables::await_deletion(LOOK_EVERY).await.ok();
    };
    containers::terminate(host, NAME)?;
    *earlier = Tables::default();
    Ok(format!("{NAME} was restarted, since {fault}"))
}

/// Changes when a chain gains or loses a rule or a jump.
type Stamp = (Family, u64, u32);

#[derive(Default)]
struct Tables {
    exist: bool,
    /// The endpoints' chains to which a Service leads, and which have no rule.
    empty: Vec<Chain>,
    whole: HashSet<Stamp>,
}

impl Tables {
    /// Asks for the rules of only those chains that are not `known` to be whole.
    async fn read(known: HashSet<Stamp>) -> Result<Self> {
        let look = move || {
            let mut tables = Self::default();
            nftables::for_each_chain(NAME, |chain| {
                tables.exist = true;
                let stamp = (chain.family, chain.handle, chain.uses);
                if !chain.name.starts_with("endpoint-") || chain.uses == 0 {
                    return Ok(());
                }
                if known.contains(&stamp) || nftables::has_rules(NAME, &chain)? {
                    tables.whole.insert(stamp);
                } else {
                    tables.empty.push(chain);
                }
                Ok(())
            })?;
            Ok(tables)
        };
        spawn_blocking(look).await?
    }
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
            let read = async || Tables::read(HashSet::new()).await.unwrap();
            let names = async || Vec::from_iter(read().await.empty.into_iter().map(|chain| chain.name));
            assert!(!read().await.exist);
            let chains = "chain endpoint-A-default/web/tcp/http__10.0.0.1/80 { }; chain endpoint-gone { }
                chain endpoint-whole { counter; counter; }; chain endpoint-short { counter; }
                chain service { jump endpoint-whole; jump endpoint-short; numgen random mod 1 vmap { 0 : goto endpoint-A-default/web/tcp/http__10.0.0.1/80 }; }";
            for table in ["ip kube-proxy", "ip6 kube-proxy", "ip other"] {
                sh(&format!("nft 'table {table} {{ {chains}; }}'")).await;
            }
            assert_eq!(names().await, ["endpoint-A-default/web/tcp/http__10.0.0.1/80"; 2]);
            // Also a second time, as after a daemon that was stopped before it restarted kube-proxy.
            for _ in 0..2 {
                set_aside(&read().await.empty).await.unwrap();
                assert_eq!(names().await, ["endpoint-empty-1"; 2]);
            }
        });
    }

    #[test]
    #[ignore = "needs root, ip and nft"]
    fn a_chain_that_was_whole_is_found_empty_however_many_jumps_lead_to_it() {
        isolated(async {
            let jumps = "jump endpoint-A; ".repeat(4);
            sh(&format!(
                "nft 'table ip kube-proxy {{ chain endpoint-A {{ counter; }}; chain service {{ {jumps} }}; }}'"
            ))
            .await;
            let before = Tables::read(HashSet::new()).await.unwrap();
            assert!(before.exist && before.empty.is_empty());
            sh("nft flush chain ip kube-proxy endpoint-A").await;
            assert_eq!(Tables::read(before.whole).await.unwrap().empty.len(), 1);
        });
    }
}
