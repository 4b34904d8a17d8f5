//! A worker has no CA's key, so it asks the control planes through a CertificateSigningRequest.

use anyhow::{Result, bail, ensure};
use aws_lc_rs::digest::{SHA256, digest};
use base64::prelude::{BASE64_STANDARD, Engine};
use quorate_model::base::json::items;
use quorate_model::base::{Authority, BALANCER_PORT, Credential, DAEMON_USER, NodeName, Span, Storage};
use quorate_model::observed::Node;
use quorate_model::observed::objects::{self, SigningRequest, condition};
use quorate_model::rpc::{KubeRequest, Verb};
use quorate_model::stored::RENEWAL_SIGNER;
use reqwest::StatusCode;
use serde_json::json;

use crate::daemon::own_client;
use crate::host::kube;
use crate::pki::renewal;
use crate::sys::state::HostState;

const REQUESTS: &str = "/apis/certificates.k8s.io/v1/certificatesigningrequests";
/// The annotation that holds the certificate to renew.
const RENEWS: &str = "quorate/renews";

/// Gives the new certificate once a control plane has answered; until then, sees that the request is there.
pub async fn ask(state: &HostState, node: &NodeName, credential: &Credential) -> Result<Option<String>> {
    let Storage::Pair { stem } = &credential.storage else { bail!("the host lacks its CA's key") };
    let (old, request) = renewal::request_for(state, stem)?;
    if credential.authority == Authority::Etcd {
        return crate::etcd::renewals::ask(state, &old).await;
    }
    let name = format!("quorate-{}", &hex::encode(digest(&SHA256, old.as_bytes()))[..20]);
    let (client, url) = (own_client(state)?, format!("https://127.0.0.1:{BALANCER_PORT}{REQUESTS}"));
    let wait = std::time::Duration::from_secs(20);
    let answer = client.get(format!("{url}/{name}")).timeout(wait).send().await?;
    if answer.status() != StatusCode::NOT_FOUND {
        let SigningRequest { status, .. } = objects::parse(answer.error_for_status()?.json().await?)?;
        if let Some(denial) = condition(&status.conditions, "Denied") {
            bail!("the request {name} was denied: {}", denial.message.as_deref().unwrap_or_default());
        }
        let decode = |text: &str| Ok(String::from_utf8(BASE64_STANDARD.decode(text)?)?);
        return status.certificate.as_deref().map(decode).transpose();
    }
    let usage = if credential.profile.client { "client auth" } else { "server auth" };
    let body = json!({
        "metadata": {"name": name, "annotations": {RENEWS: old, "quorate/node": node}},
        "spec": {"signerName": RENEWAL_SIGNER, "request": request, "usages": [usage]},
    });
    client.post(url).json(&body).timeout(wait).send().await?.error_for_status()?;
    Ok(None)
}

/// Every control plane tries, and the first to answer a request wins.
pub async fn answer_all(state: &HostState, lifetime: Span) -> Result<()> {
    let call = async |verb, path: String| kube::request(state, KubeRequest { verb, path }).await;
    let listed = call(Verb::Get, format!("{REQUESTS}?fieldSelector=spec.signerName%3D{RENEWAL_SIGNER}")).await?;
    ensure!(listed.status == 200, "the API server answers {}", listed.status);
    let requests: Vec<SigningRequest> = objects::parse(json!(items(&listed.body["items"])))?;
    for request in requests
        .iter()
        .filter(|own| own.status.certificate.is_none() && condition(&own.status.conditions, "Denied").is_none())
    {
        let path = format!("{REQUESTS}/{}", request.metadata.name);
        // The API server itself writes the user's name.
        let node = request.spec.username.strip_prefix(DAEMON_USER).and_then(|name| name.parse().ok());
        let signed = match node {
            None => Err(anyhow::anyhow!("only a node's daemon may ask")),
            Some(node) => match call(Verb::Get, Node::path(&node)).await?.status {
                200 => renewal::extend(state, &node, request.metadata.annotation(RENEWS).unwrap_or_default(), lifetime),
                404 => Err(anyhow::anyhow!("{node} is no node of this cluster")),
                other => bail!("the API server answers {other}"),
            },
        };
        let (kind, message) =
            signed.as_ref().map_or_else(|why| ("Denied", format!("{why:#}")), |_| ("Approved", String::new()));
        let verdict = json!({"type": kind, "status": "True", "reason": "QuorateRenewal", "message": message});
        call(Verb::MergePatch(json!({"status": {"conditions": [verdict]}})), format!("{path}/approval")).await?;
        if let Ok(certificate) = signed {
            let patch = json!({"status": {"certificate": BASE64_STANDARD.encode(certificate)}});
            call(Verb::MergePatch(patch), format!("{path}/status")).await?;
        }
    }
    Ok(())
}
