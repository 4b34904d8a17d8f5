//! `audit`: a running cluster by the CIS Kubernetes Benchmark.

use crate::input::options::Options;
use crate::output::outcome::Outcome;
use crate::output::outcome::Report;
use crate::output::outcome::Status;
use crate::remote::fleet::Fleet;
use crate::ssh::CallError;
use crate::workflow::Job;
use futures::future::join_all;
use quorate_model::base::Code;
use quorate_model::base::any_error;
use quorate_model::base::names::some;
use quorate_model::observed::Observation;
use quorate_planner::diagnose::audit::{self, Audited, BENCHMARK, Grade, Verdict};
use serde_json::Value;
use std::collections::BTreeMap;
use std::collections::BTreeSet;

use super::one_host;
use crate::observe;
use crate::output::document::Answer;

pub async fn of_file(job: &Job<'_>, report: &mut Report) -> Outcome {
    run(&job.fleet, &observe::afresh(&job.fleet).await, report).await
}

pub async fn of_host(host: &str, options: &Options, report: &mut Report) -> Outcome {
    let (fleet, observed) = one_host::whole_cluster(host, options, report).await?;
    let outcome = run(&fleet, &observed, report).await;
    fleet.close().await;
    outcome
}

async fn run(fleet: &Fleet, observed: &Observation, report: &mut Report) -> Outcome {
    report.add(observed.unreachable.values().cloned());
    let map = observe::api(fleet, observed)
        .try_get::<Value>("/api/v1/namespaces/kube-system/configmaps/kube-proxy")
        .await
        .ok()
        .flatten();
    let kube_proxy: Option<Value> =
        map.and_then(|map| serde_saphyr::from_str(map["data"]["config.conf"].as_str()?).ok());
    let hosts = observed.facts.iter().map(async |(name, facts)| {
        let (installation, permissions) =
            (&facts.installation, &fleet.call(name, audit::request(&facts.installation)).await?);
        Ok::<_, CallError>(Audited { name, installation, permissions, kube_proxy: kube_proxy.as_ref() }.verdicts())
    });
    let mut items = Vec::new();
    for verdicts in join_all(hosts).await {
        items.extend(verdicts.map_err(|error| report.add([error.unreadable()])).unwrap_or_default());
    }
    if items.is_empty() {
        return Err(
            report.refuse(Code::NoCluster.error("no host that answers runs a part of a cluster", "check the hosts"))
        );
    }
    let is_good =
        items.iter().all(|item| item.result != Grade::Fail || item.left.is_some()) && !any_error(&report.findings);
    report.text = table(&items);
    report.json.result = Answer::Audit { items };
    Ok(if is_good { Status::Done } else { Status::Refused })
}

/// One line for the hosts that agree on an item, and the failures last.
fn table(items: &[Verdict]) -> String {
    let mut rows: BTreeMap<_, Vec<&Verdict>> = BTreeMap::new();
    for own in items {
        let number = Vec::from_iter(own.item.split('.').filter_map(|part| part.parse::<u8>().ok()));
        rows.entry((std::cmp::Reverse(own.result), own.left.is_none(), number, &own.fix)).or_default().push(own);
    }
    let mut lines = String::new();
    for all in rows.values() {
        let (own, hosts) = (all[0], some(all.iter().map(|own| &own.host).collect()));
        let grade = ["FAIL", "pass", "n/a"][own.result as usize];
        lines += &format!("{grade:<4}  {:<6}  {} ({hosts}): {}\n", own.item, own.title, own.evidence);
        lines.extend(own.fix.iter().map(|fix| format!("              fix: {fix}\n")));
        lines.extend(own.left.iter().map(|why| format!("              left by `security.hardened`: {why}\n")));
    }
    let count = |is_meant: &dyn Fn(&Verdict) -> bool| {
        BTreeSet::from_iter(items.iter().filter(|own| is_meant(own)).map(|own| own.item)).len()
    };
    let (failed, left) = (count(&|own| own.result == Grade::Fail), count(&|own| own.left.is_some()));
    lines + &format!("\n{BENCHMARK}: {failed} of {} items fail, {left} of them on purpose.\n", count(&|_| true))
}
