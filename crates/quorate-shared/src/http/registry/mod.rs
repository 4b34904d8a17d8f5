//! Asks a registry for manifests and layers as containerd would.

mod trust;

use crate::http;

use std::collections::BTreeMap;
use std::error::Error;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use quorate_model::base::{Secret, repository_and_tag, split};
use quorate_model::cluster::{ProxyVariables, Source};
use quorate_model::rpc::PullFailure;
use reqwest::header::{ACCEPT, RANGE, WWW_AUTHENTICATE};
use reqwest::{Client, Method, Proxy, RequestBuilder, Response, StatusCode, Url};

const CONNECT_WITHIN: Duration = Duration::from_secs(10);
const ANSWER_WITHIN: Duration = Duration::from_secs(30);
const MANIFESTS: &str = "application/vnd.docker.distribution.manifest.v2+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.oci.image.manifest.v1+json, \
    application/vnd.oci.image.index.v1+json, */*";
const REGISTRY_HEADER: &str = "docker-distribution-api-version";
const MAX_TOKEN_BYTES: usize = 1 << 20;

pub type Failed = (PullFailure, String);

fn proxy_for(variables: &ProxyVariables, url: &Url) -> Option<Url> {
    let proxy = variables.proxy_for(url.scheme() == "https", url.host_str()?, url.port_or_known_default()?)?.expose();
    if proxy.contains("://") { Url::parse(proxy) } else { Url::parse(&format!("http://{proxy}")) }.ok()
}

pub struct Registry {
    client: Client,
    source: Source,
    proxy: ProxyVariables,
}

impl Registry {
    /// The system's CAs are looked for below `root`.
    pub fn new(root: &Path, source: Source, proxy: ProxyVariables) -> Result<Self> {
        let variables = proxy.clone();
        let client = http::client().proxy(Proxy::custom(move |url| proxy_for(&variables, url)));
        let client = client.tls_backend_preconfigured(trust::config(root, &source)?);
        Ok(Self { client: client.connect_timeout(CONNECT_WITHIN).read_timeout(ANSWER_WITHIN).build()?, source, proxy })
    }

    /// Whether it has the image. Without one, only the login is tried.
    pub async fn probe(&self, image: Option<&str>) -> Result<(), Failed> {
        let response = match image {
            Some(image) => {
                self.about(image, Method::HEAD, &format!("manifests/{}", repository_and_tag(image).1), 0).await
            }
            // Not every registry takes HEAD at the API's root.
            None => self.ask(Method::GET, format!("{}/", self.source.api()), None, 0).await,
        };
        response.map(drop)
    }

    /// `path` is below the image's repository. From an `offset`, the answer may also be the whole, or nothing.
    pub async fn get(&self, image: &str, path: &str, offset: u64) -> Result<Response, Failed> {
        self.about(image, Method::GET, path, offset).await
    }

    async fn about(&self, image: &str, method: Method, path: &str, offset: u64) -> Result<Response, Failed> {
        let repository = repository_and_tag(image).0;
        let origin = if self.source.is_mirror { format!("?ns={}", split(image).0) } else { String::new() };
        let url = format!("{}/{repository}/{path}{origin}", self.source.api());
        self.ask(method, url, Some(format!("repository:{repository}:pull")), offset).await
    }

    async fn ask(&self, method: Method, url: String, scope: Option<String>, offset: u64) -> Result<Response, Failed> {
        let mut response = self.ask_as_required(&method, &url, scope.as_ref(), offset).await?;
        // As containerd does.
        if method == Method::HEAD && response.status() == StatusCode::METHOD_NOT_ALLOWED {
            response = self.ask_as_required(&Method::GET, &url, scope.as_ref(), offset).await?;
        }
        if offset == 0 || response.status() != StatusCode::RANGE_NOT_SATISFIABLE {
            self.judge(&response)?;
        }
        Ok(response)
    }

    /// With a login or a token, if the server wants one.
    async fn ask_as_required(
        &self,
        method: &Method,
        url: &str,
        scope: Option<&String>,
        offset: u64,
    ) -> Result<Response, Failed> {
        let ask = |url: &str| {
            let request = self.client.request(method.clone(), url).header(ACCEPT, MANIFESTS);
            if offset > 0 { request.header(RANGE, format!("bytes={offset}-")) } else { request }
        };
        let mut response = self.send(ask(url)).await?;
        if response.status() == StatusCode::UNAUTHORIZED {
            // After a redirect, the login is not for whoever now asks.
            let is_same_server = Url::parse(url).is_ok_and(|asked| asked.origin() == response.url().origin());
            let login = self.source.login.as_ref().filter(|_| is_same_server);
            let again = ask(response.url().as_str());
            let header = response.headers().get(WWW_AUTHENTICATE).and_then(|header| header.to_str().ok());
            match (challenge(header.unwrap_or_default()), login) {
                ((scheme, fields), _) if scheme == "bearer" => {
                    let token = self.token(&fields, scope, login).await?;
                    response = self.send(again.bearer_auth(token)).await?;
                }
                (_, Some((user, password))) => {
                    response = self.send(again.basic_auth(user, Some(password.expose()))).await?
                }
                (_, None) => {}
            }
        }
        Ok(response)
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
        let mut asking = self.client.get(realm.ok_or_else(|| odd("has no URL"))?).timeout(ANSWER_WITHIN);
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
        proxy_for(&self.proxy, url).is_some()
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
        // No request here has a body, so each can be repeated.
        let send = || http::send(request.try_clone().unwrap_or_else(|| self.client.get("")));
        http::patiently(send).await.map_err(|error| {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_challenge_may_have_commas_in_its_values() {
        let (scheme, fields) =
            challenge(r#"Bearer realm="https://a.test/t?x=1", Service=lab,scope="repository:a:pull,push""#);
        let expected = [("realm", "https://a.test/t?x=1"), ("scope", "repository:a:pull,push"), ("service", "lab")];
        assert_eq!((scheme.as_str(), fields), ("bearer", expected.map(|(a, b)| (a.to_owned(), b.to_owned())).into()));
    }
}
