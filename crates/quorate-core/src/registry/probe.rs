//! Which pulls each host must prove before anything changes, and what their failures mean.

use std::collections::{BTreeMap, BTreeSet};

use super::proxy::split_password;
use super::{CONTAINERD_CONFIG, PROXY_ENV, REGISTRIES_DIR, Source, split};
use crate::cluster::Host;
use crate::finding::Finding;
use crate::names::{NodeName, list};
use crate::plan::{Action, Inputs, Plan};
use crate::render;
use crate::rpc::registry::{Answer, ProbePull, PullFailure};
use crate::spec::Origins;

const MOST_SHOWN: usize = 8;

/// The images that the plan has a host pull. If it changes how the host pulls, then all that no archive holds.
pub fn requests(inputs: &Inputs, plan: &Plan) -> Vec<(NodeName, ProbePull)> {
    let mut actions: BTreeMap<&NodeName, Vec<&Action>> = BTreeMap::new();
    for step in &plan.steps {
        if let Some(host) = &step.host {
            actions.entry(host).or_default().push(&step.action);
        }
    }
    let of_host = |(name, actions): (&NodeName, Vec<&Action>)| {
        let requests = host_requests(inputs, inputs.cluster.hosts.get(name)?, &actions)?;
        Some(requests.into_iter().map(|request| (name.clone(), request)).collect::<Vec<_>>())
    };
    actions.into_iter().filter_map(of_host).flatten().collect()
}

fn host_requests(inputs: &Inputs, host: &Host, actions: &[&Action]) -> Option<Vec<ProbePull>> {
    let (settings, seen) = (&inputs.cluster.settings, &inputs.contents.hosts.get(&host.name)?.policy);
    let facts = inputs.survey.facts.get(&host.name)?;
    let mut images = BTreeSet::new();
    for action in actions {
        if let Action::LoadImages { pulls, .. } = action {
            images.extend(pulls.iter().cloned());
        }
    }
    let mut paths = actions.iter().flat_map(|action| action.files()).map(|change| change.after.path.as_str());
    let is_configured = !settings.images.is_default() || settings.proxy.is_some();
    if is_configured
        && paths.any(|path| path.starts_with(REGISTRIES_DIR) || [CONTAINERD_CONFIG, PROXY_ENV].contains(&path))
    {
        let archives = || inputs.archives.get(&host.platform.arch).into_iter().flatten();
        let is_archived = |image: &String| archives().any(|archive| archive.references.contains(image));
        images.extend(render::images(inputs.cluster, host).into_iter().filter(|image| !is_archived(image)));
    }
    // Someone else's settings for a registry may lead anywhere.
    let is_theirs = |registry: &str| {
        let folders = [registry, "_default"].map(|folder| format!("{REGISTRIES_DIR}/{folder}/"));
        let applies = |path: &&String| folders.iter().any(|folder| path.starts_with(folder));
        !settings.images.registries.contains_key(registry)
            && seen.registry_files.iter().filter(applies).any(|path| !facts.owns_file(path))
    };
    let proxy = settings.proxy_variables(host).unwrap_or_else(|| seen.containerd_proxy.clone());
    let request = |reference: String| {
        let registry = split(&reference).0;
        let sources = (!is_theirs(registry)).then(|| settings.images.sources(registry))?;
        Some(ProbePull { reference, sources, proxy: proxy.clone() })
    };
    Some(images.into_iter().filter_map(request).collect())
}

/// An image's repository within its registry, and its digest or tag.
pub fn repository_and_tag(reference: &str) -> (String, String) {
    let rest = split(reference).1;
    let (named, digest) = rest.split_once('@').map_or((rest.as_str(), None), |(named, digest)| (named, Some(digest)));
    let (repository, tag) = named.split_once(':').unwrap_or((named, "latest"));
    (repository.to_owned(), digest.unwrap_or(tag).to_owned())
}

/// One host's question, and each source's answer up to the first that has the image.
pub struct Attempt {
    pub host: NodeName,
    pub request: ProbePull,
    pub answers: Vec<Answer>,
}

/// One finding for each cause, however many hosts and images it stops.
pub fn findings(attempts: &[Attempt], origins: &Origins) -> Vec<Finding> {
    let mut causes: BTreeMap<(bool, PullFailure, &str), (&Source, Vec<&Attempt>)> = BTreeMap::new();
    for attempt in attempts {
        let is_found = attempt.answers.iter().any(|answer| answer.failure.is_none());
        let failures = attempt.request.sources.iter().zip(&attempt.answers);
        let mut failures = failures.filter_map(|(source, answer)| Some((source, answer.failure?)));
        // That a mirror lacks an image is no fault, and explains less than any other failure.
        let telling = failures.clone().find(|(_, failure)| *failure != PullFailure::Missing);
        if let Some((source, failure)) = telling.or(failures.next().filter(|_| !is_found)) {
            causes.entry((is_found, failure, &source.url)).or_insert((source, Vec::new())).1.push(attempt);
        }
    }
    let finding =
        |((is_found, failure, _), (source, attempts)): ((bool, PullFailure, &str), (&Source, Vec<&Attempt>))| {
            let hosts: BTreeSet<&NodeName> = attempts.iter().map(|attempt| &attempt.host).collect();
            let mut finding = explain(failure, source, &attempts, origins);
            if is_found {
                let message = format!("a mirror is passed over: {}", finding.message);
                finding = Finding::warning("mirror-unusable", message, finding.fix);
            }
            finding.on_all(hosts).details(attempts.iter().flat_map(|attempt| lines(attempt)).take(MOST_SHOWN))
        };
    causes.into_iter().map(finding).collect()
}

fn lines(attempt: &Attempt) -> Vec<String> {
    let Attempt { host, request, answers } = attempt;
    let line = |(source, answer): (&Source, &Answer)| {
        format!("{host} -> {} for {}: {}", source.url, request.reference, answer.detail)
    };
    request.sources.iter().zip(answers).map(line).collect()
}

fn explain(failure: PullFailure, source: &Source, attempts: &[&Attempt], origins: &Origins) -> Finding {
    let (name, url) = (&source.name, &source.url);
    let entry = origins.describe(&format!("images.registries.{name}"));
    let hosts: BTreeSet<&NodeName> = attempts.iter().map(|attempt| &attempt.host).collect();
    let hosts = if hosts.len() > MOST_SHOWN { format!("{} hosts", hosts.len()) } else { list(hosts) };
    let proxy = attempts.iter().find_map(|attempt| {
        let variables = &attempt.request.proxy;
        Some(split_password(variables.https.as_ref().or(variables.http.as_ref())?.expose()).0)
    });
    let proxy = proxy.unwrap_or_default();
    match (failure, &source.login) {
        (PullFailure::Login, Some((user, _))) => Finding::error(
            "registry-login-refused",
            format!("{name} refuses the password of {user} ({entry})"),
            format!("correct the password, or let {user} pull these images"),
        ),
        (PullFailure::Login, None) => Finding::error(
            "registry-login-refused",
            format!("{name} wants a login, or does not have the repository"),
            format!("set `username`, with `passwordFile` or `passwordEnv`, in {entry}"),
        ),
        (PullFailure::Untrusted, _) => Finding::error(
            "registry-untrusted",
            format!("the certificate of {name} is not trusted on {hosts}"),
            format!("name its CA with `caFile` in {entry}; the certificate must be valid now, and for that name"),
        ),
        (PullFailure::Missing, _) => {
            let images: BTreeSet<&String> = attempts.iter().map(|attempt| &attempt.request.reference).collect();
            Finding::error(
                "image-not-found",
                format!("{name} does not have {}", list(images)),
                "push it there, correct the version or `images.repository`, or put it in the artifacts directory",
            )
        }
        (PullFailure::ProxyRefused, _) => Finding::error(
            "proxy-refused",
            format!("the proxy {proxy} does not let {hosts} through to {name}"),
            "check the proxy's password, and that it allows and can reach that name and port; or list the registry in `proxy.noProxy`",
        ),
        (PullFailure::ProxyUnreachable, _) => Finding::error(
            "proxy-unreachable",
            format!("the proxy {proxy} cannot be reached from {hosts}"),
            format!("correct {}, or open the way to the proxy", origins.describe("proxy.url")),
        ),
        (PullFailure::NotTls, _) => Finding::error(
            "registry-unreachable",
            format!("{url} does not speak TLS"),
            format!("set `plainHttp: true` in {entry}, or write a mirror's URL with http://"),
        ),
        (PullFailure::Unreachable, _) => Finding::error(
            "registry-unreachable",
            format!("{hosts} cannot pull from {url}"),
            "let the hosts reach it, set `proxy.url` or a mirror, or put the images in the artifacts directory",
        ),
    }
}
