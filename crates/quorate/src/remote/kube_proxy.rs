//! Does for adopted nodes without the daemon what it does for kube-proxy, while a run lasts.

use std::cell::RefCell;

use futures::future::join_all;
use quorate_model::cluster::Cluster;
use quorate_model::rpc::MendKubeProxy;

use super::fleet::Fleet;
use crate::output::note;

const MOST_MENDS: usize = 10;

pub async fn mended_during<T>(fleet: &Fleet, cluster: &Cluster, work: impl Future<Output = T>) -> T {
    let mends = RefCell::new(Vec::new());
    let adopted = cluster.nodes().filter(|_| cluster.settings.adopted_from.is_some());
    let watches = adopted.map(async |host| {
        // A host's words end in the output, so it does not get to go on for ever.
        for _ in 0..MOST_MENDS {
            let Ok(Some(mend)) = fleet.call(&host.name, MendKubeProxy).await else { break };
            mends.borrow_mut().push(format!("On {}, {}.\n", host.name, mend.escape_debug()));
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
    mends.take().iter().for_each(|mend| note(mend));
    outcome
}
