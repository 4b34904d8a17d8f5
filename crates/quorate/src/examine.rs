//! The checks that need a further question to the hosts or the API, once the cluster is resolved.

use std::time::Duration;

use futures::future::join_all;
use quorate_core::check::{examined, upgrade};
use quorate_core::cluster::Cluster;
use quorate_core::finding::Finding;
use quorate_core::observed::Survey;
use quorate_core::spec::Origins;
use serde_json::Value;
use tokio::time::timeout;

use crate::fleet::Fleet;
use crate::observe;

const ANSWER_WITHIN: Duration = Duration::from_secs(20);

/// A host that fails to answer here fails the look at its files too, and is reported there.
pub async fn run(
    fleet: &Fleet,
    cluster: &Cluster,
    origins: &Origins,
    survey: &Survey,
    all_disks: bool,
) -> Vec<Finding> {
    let asked =
        examined::questions(cluster, origins, survey, all_disks).into_iter().map(|(name, question)| async move {
            let answer = timeout(ANSWER_WITHIN, fleet.get(&name).ok()?.call(question)).await.ok()?.ok()?;
            Some((name, answer))
        });
    let (answers, budgets) = tokio::join!(join_all(asked), budgets(fleet, cluster, survey));
    let mut findings = examined::findings(cluster, origins, survey, &answers.into_iter().flatten().collect());
    findings.extend(upgrade::findings(cluster, origins, survey, &budgets.unwrap_or_default()));
    findings
}

async fn budgets(fleet: &Fleet, cluster: &Cluster, survey: &Survey) -> Option<Vec<Value>> {
    if !upgrade::drains(cluster, survey) {
        return None;
    }
    observe::api(fleet, survey).try_get(upgrade::BUDGETS).await.ok()??["items"].as_array().cloned()
}
