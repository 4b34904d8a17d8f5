//! Who answers at an endpoint.

use std::time::Duration;

use anyhow::Result;
use quorate_model::rpc::ProbeEndpoint;
use quorate_model::rpc::endpoint::Answer;
use reqwest::{Certificate, Client};

const ANSWER_WITHIN: Duration = Duration::from_secs(3);

pub async fn probe(request: &ProbeEndpoint) -> Answer {
    let Err(error) = get(request).await else { return Answer::Good };
    // The TLS library's error comes wrapped in several others, so only its text can be had.
    let cause = error.root_cause().to_string();
    match cause.split_once("invalid peer certificate: ") {
        // The name is checked only once the signature has been.
        Some((_, why)) if ["not valid for name", "NotValidForName", "xpired"].iter().any(|sign| why.contains(sign)) => {
            Answer::Outdated
        }
        Some(_) => Answer::Stranger,
        None if error.downcast_ref().is_some_and(reqwest::Error::is_timeout) => Answer::None("timed out".to_owned()),
        None => Answer::None(cause),
    }
}

/// Any status will do: a cluster may refuse anonymous requests.
async fn get(ProbeEndpoint { endpoint, ca_pem }: &ProbeEndpoint) -> Result<()> {
    let client =
        Client::builder().http1_only().no_proxy().user_agent("quorate").redirect(reqwest::redirect::Policy::none());
    let client =
        client.tls_certs_only(Certificate::from_pem_bundle(ca_pem.as_bytes())?).timeout(ANSWER_WITHIN).build()?;
    client.get(format!("https://{}/version", endpoint.authority())).send().await?;
    Ok(())
}
