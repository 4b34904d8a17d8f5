//! The checks that need a further question to the hosts or the API, once the cluster is resolved.

use std::time::Duration;

use futures::future::join_all;
use quorate_model::base::Finding;
use quorate_model::spec::Origins;
use quorate_planner::check::{examined, removed_apis, upgrade};

use super::Site;
use crate::remote::api::Api;

const ANSWER_WITHIN: Duration = Duration::from_secs(20);

/// A host that fails to answer here fails the look at its files too, and is reported there.
pub async fn run(site: Site<'_>, origins: &Origins, all_disks: bool) -> Vec<Finding> {
    let Site { fleet, cluster, observed } = site;
    let questions = examined::questions(cluster, origins, observed, all_disks).into_iter();
    let asked =
        questions.map(async |(name, question)| Some((name.clone(), fleet.ask(&name, ANSWER_WITHIN, question).await?)));
    let (answers, removed) = tokio::join!(join_all(asked), removed_apis(site));
    let mut findings = examined::findings(cluster, origins, observed, &answers.into_iter().flatten().collect());
    findings.extend(upgrade::findings(cluster, origins, observed));
    findings.extend(removed);
    findings
}

/// Each API server knows only of the requests that it has had itself.
async fn removed_apis(Site { fleet, cluster, observed }: Site<'_>) -> Vec<Finding> {
    let wanted = cluster.goal().kubernetes;
    let moves = observed.running().is_some_and(|claim| claim.settings.versions.kubernetes.minor < wanted.minor);
    let asked = observed.ready_api_servers().filter(|_| moves).map(async |name| {
        let metrics = Api::new(fleet, [name.clone()]).try_get::<String>("/metrics").await.ok()??;
        Some((name.clone(), metrics))
    });
    removed_apis::findings(&join_all(asked).await.into_iter().flatten().collect(), wanted)
}
