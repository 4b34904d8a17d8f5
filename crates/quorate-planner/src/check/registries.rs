//! What the failures of the pull probe mean.

use std::collections::{BTreeMap, BTreeSet};

use quorate_model::base::{Code, Finding, MOST_SHOWN, NodeName, list, split_password};
use quorate_model::cluster::Source;
use quorate_model::rpc::registry::Answer;
use quorate_model::rpc::{ProbePull, PullFailure};
use quorate_model::spec::Origins;

/// One host's question, and each source's answer up to the first that has the image.
pub struct Attempt {
    pub host: NodeName,
    pub request: ProbePull,
    pub answers: Vec<Answer>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Harm {
    Stops,
    MirrorPassedOver,
    /// The cluster needs nothing from that registry, which may even be meant to run on it.
    LoginUntested,
}

/// One finding for each cause, however many hosts and images it stops.
pub fn findings(attempts: &[Attempt], origins: &Origins) -> Vec<Finding> {
    let mut causes: BTreeMap<(Harm, PullFailure, &str), (&Source, Vec<&Attempt>)> = BTreeMap::new();
    for attempt in attempts {
        let is_found = attempt.answers.iter().any(|answer| answer.failure.is_none());
        let failures = attempt.request.sources.iter().zip(&attempt.answers);
        let mut failures = failures.filter_map(|(source, answer)| Some((source, answer.failure?)));
        // That a mirror lacks an image is no fault, and explains less than any other failure.
        let telling = failures.clone().find(|(_, failure)| *failure != PullFailure::Missing);
        if let Some((source, failure)) = telling.or(failures.next().filter(|_| !is_found)) {
            let harm = match &attempt.request.image {
                _ if is_found => Harm::MirrorPassedOver,
                None if failure != PullFailure::Login => Harm::LoginUntested,
                _ => Harm::Stops,
            };
            causes.entry((harm, failure, &source.url)).or_insert((source, Vec::new())).1.push(attempt);
        }
    }
    let finding = |((harm, failure, _), (source, attempts)): ((Harm, PullFailure, &str), (&Source, Vec<&Attempt>))| {
        let hosts: BTreeSet<&NodeName> = attempts.iter().map(|attempt| &attempt.host).collect();
        let cause = explain(failure, source, &attempts, origins);
        let finding = match harm {
            Harm::Stops => cause,
            Harm::MirrorPassedOver => {
                Code::MirrorUnusable.warning(format!("a mirror is passed over: {}", cause.message), cause.fix)
            }
            Harm::LoginUntested => Code::RegistryLoginUntested.warning(
                format!("the password for {} could not be tried", source.name),
                "nothing, if that registry is yet to start; else mend what the lines below name",
            ),
        };
        finding.on_all(hosts).details(attempts.iter().flat_map(|attempt| lines(attempt)).take(MOST_SHOWN))
    };
    causes.into_iter().map(finding).collect()
}

fn lines(attempt: &Attempt) -> Vec<String> {
    let Attempt { host, request, answers } = attempt;
    let line = |(source, answer): (&Source, &Answer)| {
        format!("{host} -> {} for {}: {}", source.url, request.image.as_deref().unwrap_or("a login"), answer.detail)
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
        (PullFailure::Login, Some((user, _))) => Code::RegistryLoginRefused.error(format!("{name} refuses the password of {user} ({entry})"),
            format!("correct the password, or let {user} pull these images"),
        ),
        (PullFailure::Login, None) => Code::RegistryLoginRefused.error(format!("{name} wants a login, or does not have the repository"),
            format!("set `username`, with `passwordFile` or `passwordEnv`, in {entry}"),
        ),
        (PullFailure::Untrusted, _) => Code::RegistryUntrusted.error(format!("the certificate of {name} is not trusted on {hosts}"),
            format!("name its CA with `caFile` in {entry}; the certificate must be valid now, and for that name"),
        ),
        (PullFailure::Missing, _) => {
            let images: BTreeSet<&String> = attempts.iter().flat_map(|attempt| &attempt.request.image).collect();
            Code::ImageNotFound.error(format!("{name} does not have {}", list(images)),
                "push it there, correct the version or `images.repository`, or put it in the artifacts directory",
            )
        }
        (PullFailure::ProxyRefused, _) => Code::ProxyRefused.error(format!("the proxy {proxy} does not let {hosts} through to {name}"),
            "check the proxy's password, and that it allows and can reach that name and port; or list the registry in `proxy.noProxy`",
        ),
        (PullFailure::ProxyUnreachable, _) => Code::ProxyUnreachable.error(format!("the proxy {proxy} cannot be reached from {hosts}"),
            format!("correct {}, or open the way to the proxy", origins.describe("proxy.url")),
        ),
        (PullFailure::NotTls, _) => Code::RegistryUnreachable.error(format!("{url} does not speak TLS"),
            format!("set `plainHttp: true` in {entry}, or write a mirror's URL with http://"),
        ),
        (PullFailure::Unreachable, _) => Code::RegistryUnreachable.error(format!("{hosts} cannot pull from {url}"),
            "let the hosts reach it, set `proxy.url` or a mirror, or put the images in the artifacts directory",
        ),
    }
}
