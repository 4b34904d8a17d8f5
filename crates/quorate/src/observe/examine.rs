//! The checks that need a further question to the hosts or the API, once the cluster is resolved.

use std::time::Duration;

use futures::future::join_all;
use quorate_model::base::Finding;
use quorate_model::cluster::Cluster;
use quorate_model::observed::Observation;
use quorate_model::spec::Origins;
use quorate_planner::check::{examined, removed_apis, upgrade};
use tokio::time::timeout;

use crate::remote::api::Api;
use crate::remote::fleet::Fleet;

const ANSWER_WITHIN: Duration = Duration::from_secs(20);

/// A host that fails to answer here fails the look at its files too, and is reported there.
pub async fn run(
    fleet: &Fleet,
    cluster: &Cluster,
    origins: &Origins,
    observed: &Observation,
    all_disks: bool,
) -> Vec<Finding> {
    let asked =
        examined::questions(cluster, origins, observed, all_disks).into_iter().map(|(name, question)| async move {
            let answer = timeout(ANSWER_WITHIN, fleet.get(&name).ok()?.call(question)).await.ok()?.ok()?;
            Some((name, answer))
        });
    let (answers, removed) = tokio::join!(join_all(asked), removed_apis(fleet, cluster, observed));
    let mut findings = examined::findings(cluster, origins, observed, &answers.into_iter().flatten().collect());
    findings.extend(upgrade::findings(cluster, origins, observed));
    findings.extend(removed);
    findings
}

/// Each API server knows only of the requests that it has had itself.
async fn removed_apis(fleet: &Fleet, cluster: &Cluster, observed: &Observation) -> Vec<Finding> {
    let wanted = cluster.settings.versions.kubernetes;
    let moves = observed.running().is_some_and(|claim| claim.settings.versions.kubernetes.minor < wanted.minor);
    let asked = observed.ready_api_servers().filter(|_| moves).map(async |name| {
        let metrics = Api::new(fleet, [name.clone()]).try_get::<String>("/metrics").await.ok()??;
        Some((name.clone(), metrics))
    });
    removed_apis::findings(&join_all(asked).await.into_iter().flatten().collect(), wanted)
}
