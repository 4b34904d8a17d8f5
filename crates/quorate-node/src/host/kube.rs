//! Requests to the control plane on this host.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use quorate_model::base::{ADMIN_CONFIG, SUPER_ADMIN_CONFIG, StaticPod};
use quorate_model::observed::Manifest;
use quorate_model::rpc::{KubeRequest, KubeResponse, Verb};
use reqwest::header::{ACCEPT, CONTENT_TYPE, RETRY_AFTER};
use reqwest::{Certificate, Client, ClientBuilder, Identity, Method, Url};
use serde_json::Value;

use crate::runtime::revive;
use crate::sys::disk;
use crate::sys::state::HostState;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);
pub const SERVICE_NAME: &str = "kubernetes";
pub(crate) const PROBE_TIMEOUT: Duration = Duration::from_secs(3);

/// On a connection of its own.
pub async fn request(state: &HostState, request: KubeRequest) -> Result<KubeResponse> {
    send(Cache::default().api(state), request).await
}

#[derive(Clone)]
pub(crate) struct Api {
    pub(crate) client: Client,
    pub(crate) server: String,
}

/// Keeps connections open between calls, until the kubeconfig or the server's manifest changes.
#[derive(Default)]
pub(crate) struct Cache(Mutex<Option<([String; 2], Api)>>);

impl Cache {
    pub(crate) fn api(&self, state: &HostState) -> Result<Api> {
        let path = admin_config(state);
        let text = fs::read_to_string(state.path(path)).with_context(|| format!("cannot read {path}"))?;
        let key = [text, disk::text(state, &StaticPod::ApiServer.manifest_path())];
        let mut cached = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, api)) = cached.as_ref().filter(|(known, _)| *known == key) {
            return Ok(api.clone());
        }
        // No cause is given, since a parser would quote the key.
        let api = api_from(&key[0], own_server(state)).with_context(|| format!("{path} is not a usable kubeconfig"))?;
        Ok(cached.insert((key, api)).1.clone())
    }
}

fn client() -> ClientBuilder {
    let builder = Client::builder().no_proxy().user_agent("quorate").connect_timeout(PROBE_TIMEOUT);
    builder.redirect(reqwest::redirect::Policy::none())
}

/// kubeadm gives only its first control plane a `super-admin.conf`.
pub fn admin_config(state: &HostState) -> &'static str {
    if state.path(SUPER_ADMIN_CONFIG).exists() { SUPER_ADMIN_CONFIG } else { ADMIN_CONFIG }
}

/// Where the manifest lets this host's API server listen.
pub fn own_server(state: &HostState) -> SocketAddr {
    let path = StaticPod::ApiServer.manifest_path();
    let manifest = fs::read_to_string(state.path(&path)).ok().and_then(|text| Manifest::parse(&path, &text));
    revive::address(StaticPod::ApiServer, manifest.as_ref())
}

/// Another tool's kubeconfig names the endpoint, which may be any server or none. So the host's own is dialled, under a
/// name that every API server's certificate has.
fn api_from(kubeconfig: &str, own: SocketAddr) -> Option<Api> {
    let config: Value = serde_saphyr::from_str(kubeconfig).ok()?;
    let (cluster, user) = (&config["clusters"][0]["cluster"], &config["users"][0]["user"]);
    let pem = |field: &Value| STANDARD.decode(field.as_str()?).ok();
    let roots = Certificate::from_pem_bundle(&pem(&cluster["certificate-authority-data"])?).ok()?;
    let pair = [pem(&user["client-certificate-data"])?, pem(&user["client-key-data"])?].join(&b'\n');
    // With HTTP/2, the requests of one client share a handshake. Its pings end a connection that leads nowhere.
    let builder = client().http2_keep_alive_interval(PROBE_TIMEOUT).http2_keep_alive_timeout(REQUEST_TIMEOUT / 2);
    let builder = builder.tls_certs_only(roots).identity(Identity::from_pem(&pair).ok()?);
    let client = builder.resolve(SERVICE_NAME, own).build().ok()?;
    Some(Api { client, server: format!("https://{SERVICE_NAME}:{}", own.port()) })
}

/// Where the kubelet probes it too. Its certificate is self-signed, and it is sent no credentials.
pub(crate) fn health_endpoint(state: &HostState, pod: StaticPod) -> Result<(Client, String)> {
    let manifest: Value = serde_saphyr::from_str(&fs::read_to_string(state.path(&pod.manifest_path()))?)?;
    let probe = &manifest["spec"]["containers"][0]["livenessProbe"]["httpGet"];
    let address = probe["host"].as_str().and_then(|host| host.parse::<IpAddr>().ok());
    let port = probe["port"].as_u64().and_then(|port| port.try_into().ok());
    let server = SocketAddr::new(address.unwrap_or(Ipv4Addr::LOCALHOST.into()), port.unwrap_or(pod.port()));
    let client = client().http1_only().tls_certs_only([]).tls_danger_accept_invalid_certs(true).build()?;
    Ok((client, format!("https://{server}/healthz")))
}

pub(crate) async fn send(api: Result<Api>, KubeRequest { verb, path }: KubeRequest) -> Result<KubeResponse> {
    let Api { client, server } = api?;
    ensure!(path.starts_with('/'), "{path:?} is not a path on the API server");
    let mut url = Url::parse(&format!("{server}{path}"))?;
    if matches!(verb, Verb::Apply(_)) {
        url.query_pairs_mut().append_pair("force", "true");
    }
    let accept = match verb {
        Verb::ListNames => "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1",
        Verb::Rewrite => "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1",
        _ => "application/json, */*",
    };
    let is_watch = matches!(verb, Verb::AwaitEvent);
    let (method, body) = match verb {
        Verb::Get | Verb::ListNames | Verb::AwaitEvent => (Method::GET, None),
        Verb::Rewrite => (Method::PATCH, Some(("application/merge-patch+json", serde_json::json!({})))),
        Verb::Delete => (Method::DELETE, None),
        Verb::Create(object) => (Method::POST, Some(("application/json", object))),
        Verb::Apply(object) => (Method::PATCH, Some(("application/apply-patch+yaml", object))),
        Verb::MergePatch(patch) => (Method::PATCH, Some(("application/merge-patch+json", patch))),
    };
    let request = match body {
        None => client.request(method, url),
        Some((kind, object)) => {
            url.query_pairs_mut().append_pair("fieldManager", "quorate");
            client.request(method, url).header(CONTENT_TYPE, kind).body(object.to_string())
        }
    };
    let unanswered = |error: reqwest::Error| {
        let cause = anyhow::Error::from(error).root_cause().to_string();
        anyhow::anyhow!("no answer from the host's API server: {cause}")
    };
    let request = request.header(ACCEPT, accept).timeout(REQUEST_TIMEOUT);
    let mut answer = request.send().await.map_err(unanswered)?;
    let retry_after = answer.headers().get(RETRY_AFTER).and_then(|seconds| seconds.to_str().ok()?.parse().ok());
    let status = answer.status().as_u16();
    let body = match is_watch {
        true => answer.chunk().await.map(|_| Value::Null),
        false => answer.bytes().await.map(|bytes| body_of(&bytes)),
    };
    Ok(KubeResponse { status, retry_after, body: body.map_err(unanswered)? })
}

fn body_of(bytes: &[u8]) -> Value {
    let mut body = serde_json::from_slice(bytes).unwrap_or_else(|_| Value::from(String::from_utf8_lossy(bytes)));
    let strip = |object: &mut Value| {
        object.get_mut("metadata").and_then(Value::as_object_mut).map(|metadata| metadata.remove("managedFields"));
    };
    strip(&mut body);
    body.get_mut("items").and_then(Value::as_array_mut).into_iter().flatten().for_each(strip);
    body
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn answers_lose_their_managed_fields_and_text_stays_text() {
        let list =
            json!({"metadata": {"managedFields": []}, "items": [{"metadata": {"name": "a", "managedFields": []}}]});
        assert_eq!(
            body_of(list.to_string().as_bytes()),
            json!({"metadata": {}, "items": [{"metadata": {"name": "a"}}]})
        );
        assert_eq!(body_of(b"[+]ping ok"), json!("[+]ping ok"));
    }

    #[test]
    fn a_damaged_kubeconfig_is_not_quoted() {
        let (_root, state) = crate::host::fixture::host_with(&[(SUPER_ADMIN_CONFIG, "client-key-data: [c2VjcmV0")]);
        let error = Cache::default().api(&state).err().unwrap();
        assert_eq!(format!("{error:#}"), format!("{SUPER_ADMIN_CONFIG} is not a usable kubeconfig"));
    }

    #[test]
    fn the_scheduler_is_probed_where_its_manifest_says() {
        let manifest = "spec: {containers: [{livenessProbe: {httpGet: {host: '::1', port: 9000}}}]}";
        let (_root, state) = crate::host::fixture::host_with(&[(&StaticPod::Scheduler.manifest_path(), manifest)]);
        assert_eq!(health_endpoint(&state, StaticPod::Scheduler).unwrap().1, "https://[::1]:9000/healthz");
    }
}
