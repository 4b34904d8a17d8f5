//! Asks registries for an image's manifest as containerd would, on a host that may not have containerd yet.

#[cfg(test)]
mod tests;
mod trust;

use std::collections::BTreeMap;
use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use quorate_core::registry::probe::repository_and_tag;
use quorate_core::registry::proxy::ProxyVariables;
use quorate_core::registry::{Source, split};
use quorate_core::rpc::registry::{Answer, ProbePull, PullFailure};
use quorate_core::secret::Secret;
use reqwest::header::{ACCEPT, WWW_AUTHENTICATE};
use reqwest::{Client, Method, Proxy, RequestBuilder, Response, StatusCode, Url};

use crate::state::HostState;

const CONNECT_WITHIN: Duration = Duration::from_secs(10);
const ANSWER_WITHIN: Duration = Duration::from_secs(30);
const MANIFESTS: &str = "application/vnd.docker.distribution.manifest.v2+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.oci.image.manifest.v1+json, \
    application/vnd.oci.image.index.v1+json, */*";
const REGISTRY_HEADER: &str = "docker-distribution-api-version";
const MAX_TOKEN_BYTES: usize = 1 << 20;

type Failed = (PullFailure, String);

pub async fn probe(state: Arc<HostState>, request: ProbePull) -> Result<Vec<Answer>> {
    let mut answers = Vec::new();
    for source in &request.sources {
        let variables = request.proxy.clone();
        let proxy = Proxy::custom(move |url| proxy_for(&variables, url));
        let client = Client::builder().proxy(proxy).tls_backend_preconfigured(trust::config(&state, source)?);
        let client = client.connect_timeout(CONNECT_WITHIN).timeout(ANSWER_WITHIN).build()?;
        match (Asking { client, source, request: &request }).ask().await {
            Ok(()) => {
                answers.push(Answer { failure: None, detail: "ok".to_owned() });
                break;
            }
            Err((failure, detail)) => {
                // Some of it is a server's own text, which must not steer the operator's terminal.
                let detail = detail.chars().filter(|letter| !letter.is_control()).take(300).collect();
                answers.push(Answer { failure: Some(failure), detail });
            }
        }
    }
    Ok(answers)
}

fn proxy_for(variables: &ProxyVariables, url: &Url) -> Option<Url> {
    let proxy = variables.proxy_for(url.scheme() == "https", url.host_str()?, url.port_or_known_default()?)?.expose();
    if proxy.contains("://") { Url::parse(proxy) } else { Url::parse(&format!("http://{proxy}")) }.ok()
}

struct Asking<'a> {
    client: Client,
    source: &'a Source,
    request: &'a ProbePull,
}

impl Asking<'_> {
    async fn ask(&self) -> Result<(), Failed> {
        // Not every registry takes HEAD at the API's root.
        let (mut method, mut url, mut scope) = (Method::GET, format!("{}/", self.source.api()), None);
        if let Some(image) = &self.request.image {
            let (repository, tag) = repository_and_tag(image);
            url += &format!("{repository}/manifests/{tag}");
            if self.source.is_mirror {
                url += &format!("?ns={}", split(image).0);
            }
            (method, scope) = (Method::HEAD, Some(format!("repository:{repository}:pull")));
        }
        let ask = |url: &str| self.client.request(method.clone(), url).header(ACCEPT, MANIFESTS);
        let mut response = self.send(ask(&url)).await?;
        if response.status() == StatusCode::UNAUTHORIZED {
            // After a redirect, the login is not for whoever now asks.
            let is_same_server = Url::parse(&url).is_ok_and(|asked| asked.origin() == response.url().origin());
            let login = self.source.login.as_ref().filter(|_| is_same_server);
            let again = ask(response.url().as_str());
            let header = response.headers().get(WWW_AUTHENTICATE).and_then(|header| header.to_str().ok());
            match (challenge(header.unwrap_or_default()), login) {
                ((scheme, fields), _) if scheme == "bearer" => {
                    let token = self.token(&fields, scope.as_ref(), login).await?;
                    response = self.send(again.bearer_auth(token)).await?;
                }
                (_, Some((user, password))) => {
                    response = self.send(again.basic_auth(user, Some(password.expose()))).await?
                }
                (_, None) => {}
            }
        }
        self.judge(&response)
    }

    async fn token(
        &self,
        challenge: &BTreeMap<String, String>,
        scope: Option<&String>,
        login: Option<&(String, Secret)>,
    ) -> Result<String, Failed> {
        let odd = |what: &str| (PullFailure::Unreachable, format!("its token service {what}"));
        let query = [("service", challenge.get("service")), ("scope", challenge.get("scope").or(scope))];
        let query = query.into_iter().filter_map(|(name, value)| Some((name, value?)));
        let realm = challenge.get("realm").and_then(|realm| Url::parse_with_params(realm, query).ok());
        let mut asking = self.client.get(realm.ok_or_else(|| odd("has no URL"))?);
        if let Some((user, password)) = login {
            asking = asking.basic_auth(user, Some(password.expose()));
        }
        let mut response = self.send(asking).await?;
        self.judge(&response).map_err(|(failure, status)| {
            let failure = match failure {
                PullFailure::Missing => PullFailure::Unreachable,
                // The proxy has just taken its own login, on the way to the registry.
                PullFailure::ProxyRefused if response.status() == 401 => PullFailure::Login,
                other => other,
            };
            (failure, format!("its token service answers {status}"))
        })?;
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(|_| odd("broke off"))? {
            body.extend(chunk);
            if body.len() > MAX_TOKEN_BYTES {
                return Err(odd("sends over 1 MiB"));
            }
        }
        let body: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
        body["token"].as_str().or(body["access_token"].as_str()).map(str::to_owned).ok_or_else(|| odd("gives no token"))
    }

    fn is_proxied(&self, url: &Url) -> bool {
        proxy_for(&self.request.proxy, url).is_some()
    }

    fn judge(&self, response: &Response) -> Result<(), Failed> {
        let status = response.status();
        // Without TLS there is no tunnel, and the proxy's own answers look like the registry's.
        let may_be_proxys = response.url().scheme() == "http"
            && self.is_proxied(response.url())
            && !response.headers().contains_key(REGISTRY_HEADER);
        let failure = match status.as_u16() {
            200..300 => return Ok(()),
            404 => PullFailure::Missing,
            _ if may_be_proxys => PullFailure::ProxyRefused,
            401 | 403 => PullFailure::Login,
            _ => PullFailure::Unreachable,
        };
        Err((failure, status.to_string()))
    }

    async fn send(&self, request: RequestBuilder) -> Result<Response, Failed> {
        request.send().await.map_err(|error| {
            let causes = std::iter::successors(error.source(), |&cause| cause.source()).map(ToString::to_string);
            let causes: Vec<String> = causes.collect();
            let says = |words: &str| causes.iter().any(|cause| cause.contains(words));
            let is_proxied = error.url().is_some_and(|url| self.is_proxied(url));
            let failure = if says("invalid peer certificate") {
                PullFailure::Untrusted
            } else if says("corrupt message") {
                PullFailure::NotTls
            } else if is_proxied && (says("tcp connect error") || says("dns error")) {
                PullFailure::ProxyUnreachable
            } else if says("tunnel error") {
                PullFailure::ProxyRefused
            } else {
                PullFailure::Unreachable
            };
            let cause = causes.last().cloned().unwrap_or_else(|| "no answer".to_owned());
            (failure, if is_proxied { format!("{cause}, through the proxy") } else { cause })
        })
    }
}

/// The scheme, in lower case, and the fields of a `WWW-Authenticate` header.
fn challenge(header: &str) -> (String, BTreeMap<String, String>) {
    let (scheme, mut rest) = header.trim().split_once(' ').unwrap_or((header, ""));
    let mut fields = BTreeMap::new();
    while let Some((name, after)) = rest.split_once('=') {
        let (text, end) = after.strip_prefix('"').map_or((after, ','), |quoted| (quoted, '"'));
        let (value, after) = text.split_once(end).unwrap_or((text, ""));
        fields.insert(name.trim_matches([' ', ',']).to_ascii_lowercase(), value.to_owned());
        rest = after;
    }
    (scheme.to_ascii_lowercase(), fields)
}
