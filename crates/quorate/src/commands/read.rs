//! Commands that print one thing: `schema` and `kubeconfig`.

use quorate_model::base::{ADMIN_CONFIG, Code, StaticPod};
use quorate_model::cluster::Settings;
use quorate_model::rpc::{IssueKubeconfig, ReadAdminConfig};
use quorate_model::spec;

use crate::commands::cli::Kubeconfig;
use crate::commands::kubeconfig_file;
use crate::output::document::{self, Answer};
use crate::output::outcome::{Outcome, Report, Status, Stop};
use crate::workflow::Job;
use crate::workflow::assess::{Purpose, look};

pub fn schema(of_report: bool, report: &mut Report) -> Outcome {
    let schema = if of_report { document::schema() } else { spec::schema() };
    report.say(format!("{schema:#}"));
    report.document = Some(schema);
    Ok(Status::Done)
}

pub async fn kubeconfig(job: &Job<'_>, request: Kubeconfig, report: &mut Report) -> Outcome {
    let Kubeconfig { out, user, group, ttl } = request;
    let is_name = |name: &String| !name.trim().is_empty() && name.len() <= 256 && !name.contains(char::is_control);
    if !user.iter().chain(&group).all(is_name) {
        return Err(Stop::input("--user and --group each take a name of at most 256 bytes, on one line"));
    }
    let observed = look(job, Purpose::Plan, report).await?;
    let holders = observed.records().filter(|(_, record)| record.owned.files.contains(ADMIN_CONFIG));
    let holder = holders.min_by_key(|(name, _)| !observed.is_ready(name, StaticPod::ApiServer));
    let (Some((name, record)), Some(running)) = (holder, observed.running()) else {
        let fix = "run `quorate apply` first, or bring a control plane back";
        return Err(report.refuse(Code::NoCluster.error("no host that answers is a control plane", fix)));
    };
    let Settings { endpoint, .. } = &running.settings;
    let authority = endpoint
        .as_ref()
        .map_or_else(|| record.claim.addresses.api_server().to_string(), |endpoint| endpoint.authority());
    let (server, cluster_name) = (format!("https://{authority}"), running.cluster.name.clone());
    let config = match user {
        None => job.fleet.call(name, ReadAdminConfig { server, cluster_name }).await,
        Some(user) => job.fleet.call(name, IssueKubeconfig { server, cluster_name, user, group, lifetime: ttl }).await,
    };
    let config = config.map_err(Stop::failed)?;
    let document = serde_saphyr::from_str(config.expose())
        .map_err(|_| Stop::Failed(format!("admin.conf on {name} is damaged")))?;
    if let Some(path) = out {
        let context = kubeconfig_file::merge_into(&path, document, job.options.yes)?;
        report.say(format!("{} has the context {context}, and uses it.", path.display()));
        report.json.result = Answer::Kubeconfig { file: path.display().to_string(), context };
        return Ok(Status::Done);
    }
    report.document = Some(document);
    report.text = config.expose().to_owned();
    Ok(Status::Done)
}
