//! Commands that print one thing: `schema`, `kubeconfig` and `logs`.

use quorate_core::cluster::Settings;
use quorate_core::file::{Service, StaticPod};
use quorate_core::finding::Finding;
use quorate_core::layout::ADMIN_CONFIG;
use quorate_core::names::{NodeName, is_dns_name, list};
use quorate_core::rpc::host::{Component, ReadLogs};
use quorate_core::rpc::pki::ReadAdminConfig;
use quorate_core::spec;

use super::Job;
use crate::assess::{Purpose, look};
use crate::outcome::{Outcome, Report, Status, Stop};
use crate::source;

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

pub async fn logs(job: &Job<'_>, name: &NodeName, component: &str, lines: usize, report: &mut Report) -> Outcome {
    let spec = &job.loaded.spec;
    let host = spec.hosts.iter().find(|host| host.name == *name).ok_or_else(|| {
        Stop::Input(format!(
            "the file has no host {name}; it has {}",
            list(spec.hosts.iter().take(20).map(|host| &host.name))
        ))
    })?;
    let component = parse_component(component)?;
    let connected = source::connector(job.options, spec)?.connect(name, &spec.ssh_for(host)).await;
    let session = connected.map_err(|finding| report.refuse(finding))?;
    let log = session
        .call(ReadLogs { component: component.clone(), lines })
        .await
        .map_err(|error| Stop::Failed(error.to_string()))?;
    if let (Component::Container(container), true) = (&component, log.is_empty() && lines > 0) {
        let known = list(
            Service::ALL
                .map(Service::name)
                .into_iter()
                .chain(StaticPod::ALL.map(StaticPod::name))
                .chain(["kube-proxy", "coredns"]),
        );
        return Err(Stop::Input(format!("{name} has no log of {container}; the usual components are {known}")));
    }
    log.iter().for_each(|line| report.say(line));
    report.set("lines", log);
    Ok(Status::Done)
}

fn parse_component(text: &str) -> Result<Component, Stop> {
    let text = if text == "daemon" { "quorate" } else { text };
    let service = Service::ALL.into_iter().find(|service| service.name() == text);
    let pod = StaticPod::ALL.into_iter().find(|pod| pod.name().strip_prefix("kube-") == Some(text));
    let container = is_dns_name(text).then(|| Component::Container(text.to_owned()));
    let component = service.map(Component::Service).or(pod.map(Component::from)).or(container);
    component
        .ok_or_else(|| Stop::Input(format!("{text:?} is not the name of a component, such as etcd or kube-apiserver")))
}
