//! Commands that print one thing: `schema` and `kubeconfig`.

use quorate_core::cluster::Settings;
use quorate_core::file::StaticPod;
use quorate_core::finding::Finding;
use quorate_core::layout::ADMIN_CONFIG;
use quorate_core::rpc::pki::ReadAdminConfig;
use quorate_core::spec;

use super::Job;
use crate::assess::{Purpose, look};
use crate::outcome::{Outcome, Report, Status, Stop};

pub fn schema(report: &mut Report) -> Outcome {
    let schema = spec::schema();
    report.say(format!("{schema:#}"));
    report.document = Some(schema);
    Ok(Status::Done)
}

pub async fn kubeconfig(job: &Job<'_>, report: &mut Report) -> Outcome {
    let survey = look(&job.loaded, &job.fleet, Purpose::Plan, report).await?;
    let holders = survey.records().filter(|(_, record)| record.owned.files.contains(ADMIN_CONFIG));
    let holder = holders.min_by_key(|(name, _)| !survey.is_ready(name, StaticPod::ApiServer));
    let (Some((name, record)), Some(running)) = (holder, survey.running()) else {
        let fix = "run `quorate apply` first, or bring a control plane back";
        return Err(report.refuse(Finding::error("no-cluster", "no host that answers is a control plane", fix)));
    };
    let Settings { endpoint, .. } = &running.settings;
    let authority = endpoint
        .as_ref()
        .map_or_else(|| record.claim.addresses.api_server().to_string(), |endpoint| endpoint.authority());
    let request =
        ReadAdminConfig { server: format!("https://{authority}"), cluster_name: running.cluster.name.clone() };
    let config =
        async { job.fleet.get(name)?.call(request).await }.await.map_err(|error| Stop::Failed(error.to_string()))?;
    report.document = Some(
        serde_saphyr::from_str(config.expose())
            .map_err(|_| Stop::Failed(format!("admin.conf on {name} is damaged")))?,
    );
    report.text = config.expose().to_owned();
    Ok(Status::Done)
}
