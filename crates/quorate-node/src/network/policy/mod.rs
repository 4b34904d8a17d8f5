//! NetworkPolicy for the `direct` network. Each node judges the connections from and to its own pods.

mod compile;
mod leases;
pub(super) mod nft;
mod objects;
mod table;
#[cfg(test)]
mod tests;

use std::convert::Infallible;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use ipnet::IpNet;
use quorate_shared::command::{run, run_with_input};
use tokio::sync::{Notify, watch};
use tokio::time::sleep;

use self::compile::Rules;
use self::table::Table;
use crate::sys::api::Api;
use crate::sys::log::{Trouble, say};
use crate::sys::state::HostState;

/// There while policies hold, so that a daemon which has lost their table and cannot list them fails closed.
const ENFORCING: &str = "/run/quorate-policies";
const RETRY: Duration = Duration::from_secs(1);

/// Each change of `suspect` makes it look whether its table is still there. `holds` is told when it first does.
pub async fn enforce(
    host: &HostState,
    api: &Api,
    ipvs_services: &[IpNet],
    mut suspect: watch::Receiver<()>,
    holds: impl Fn(),
) -> Infallible {
    let mut trouble = Trouble::about("network policies");
    // After a boot, pods may start before the policies are known. Pods that run already are not cut off meanwhile.
    let closed = nft::fresh_table(ipvs_services) + &nft::chains(&Rules::default(), &Default::default());
    if leases::given_out(host).next().is_none() {
        trouble.check(run_with_input("nft", &["-f", "-"], &closed).await);
    }
    let (shared, changed) = (Mutex::new(Table::default()), Notify::new());
    let look = || shared.lock().unwrap_or_else(PoisonError::into_inner);
    let table = || {
        changed.notify_one();
        look()
    };
    let local = async {
        let mut trouble = Trouble::about("watching the pods' addresses");
        loop {
            trouble.check(leases::watch(host, || table().leases(leases::read(host))).await);
            sleep(RETRY).await;
        }
    };
    let repair = async {
        loop {
            suspect.changed().await.ok();
            let hook = run("nft", &["-t", &format!("list chain {} forward", nft::TABLE)]).await;
            if !hook.is_ok_and(|rules| rules.contains("jump ingress")) {
                say("network policies: the table is gone, and is written again");
                if !look().is_listed() && host.path(ENFORCING).exists() {
                    run_with_input("nft", &["-f", "-"], &closed).await.ok();
                }
                table().forget_kernel();
            }
        }
    };
    let write = async {
        loop {
            let script = look().transaction(ipvs_services);
            match script {
                Some(script) if !script.is_empty() => {
                    match trouble.check(run_with_input("nft", &["-f", "-"], &script).await) {
                        Some(_) => {
                            let mark = host.path(ENFORCING);
                            if look().has_policies() { std::fs::write(mark, "") } else { std::fs::remove_file(mark) }
                                .ok();
                            holds();
                        }
                        None => {
                            table().forget_kernel();
                            sleep(RETRY).await;
                        }
                    }
                }
                _ => {}
            }
            changed.notified().await;
        }
    };
    tokio::select! {
        biased;
        never = local => never,
        never = api.follow_changes(|change| table().policies(change)) => never,
        never = api.follow_changes(|change| table().namespaces(change)) => never,
        never = api.follow_changes(|change| table().pods(change)) => never,
        never = repair => never,
        never = write => never,
    }
}
