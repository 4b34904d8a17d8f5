//! Does for adopted nodes without the daemon what it does for kube-proxy, while a run lasts.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::time::Duration;

use futures::future::join_all;
use quorate_model::base::log::quote;
use quorate_model::cluster::Cluster;
use quorate_model::rpc::MendKubeProxy;
use tokio::time::sleep;

use crate::output::note;
use crate::remote::fleet::Fleet;
use crate::ssh::CallError;

/// From one host, whose words end in the output.
const MOST_LINES: usize = 10;
const RETRY: Duration = Duration::from_secs(2);

pub async fn mended_during<T>(fleet: &Fleet, cluster: &Cluster, work: impl Future<Output = T>) -> T {
    let lines = RefCell::new(BTreeSet::new());
    let adopted = cluster.nodes().filter(|_| cluster.settings.adopted_from.is_some());
    let watches = adopted.map(async |host| {
        let mut told = 0;
        while told < MOST_LINES {
            let words = match fleet.call(&host.name, MendKubeProxy).await {
                Ok(None) => break,
                Ok(Some(mend)) => mend,
                Err(CallError::Failed { message, .. }) => format!("kube-proxy's rules could not be mended: {message}"),
                // It may be rebooting.
                Err(CallError::Lost { .. }) => {
                    sleep(RETRY).await;
                    continue;
                }
            };
            lines.borrow_mut().insert(format!("On {}, {}.\n", host.name, quote(&words)));
            told += 1;
        }
    });
    let watch = async {
        join_all(watches).await;
        std::future::pending().await
    };
    let outcome = tokio::select! {
        outcome = work => outcome,
        never = watch => never,
    };
    lines.take().iter().for_each(|line| note(line));
    outcome
}
