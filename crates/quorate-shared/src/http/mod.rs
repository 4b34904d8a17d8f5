//! What download sites and registries expect of a client.

pub mod registry;

use reqwest::header::{AUTHORIZATION, LOCATION};
use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use reqwest::Response;
use reqwest::header::RETRY_AFTER;
use time::OffsetDateTime;
use time::format_description::well_known::Rfc2822;

const USER_AGENT: &str = concat!("quorate/", env!("CARGO_PKG_VERSION"));

/// A server that asks for a longer pause is taken to have refused.
const LONGEST_PAUSE: Duration = Duration::from_secs(120);

const MOST_REDIRECTS: usize = 10;

/// For requests that go through [`send`].
pub fn client() -> reqwest::ClientBuilder {
    reqwest::Client::builder().http1_only().user_agent(USER_AGENT).redirect(reqwest::redirect::Policy::none())
}

/// Follows redirects, and leaves the login behind for good at the first to another server. reqwest sends it again at
/// the next.
pub async fn send(request: reqwest::RequestBuilder) -> reqwest::Result<Response> {
    let (client, request) = request.build_split();
    let (mut request, mut redirects) = (request?, 0);
    loop {
        let again = request.try_clone();
        let response = client.execute(request).await?;
        let is_followed = response.status().is_redirection() && redirects < MOST_REDIRECTS;
        let place = response.headers().get(LOCATION).and_then(|place| response.url().join(place.to_str().ok()?).ok());
        let Some((next, url)) = again.zip(place).filter(|_| is_followed) else { return Ok(response) };
        (request, redirects) = (next, redirects + 1);
        if url.origin() != response.url().origin() {
            request.headers_mut().remove(AUTHORIZATION);
        }
        *request.url_mut() = url;
    }
}

/// Asks again, up to three times, while the server is busy or failing. Gives its last answer.
pub async fn patiently<E, F: Future<Output = Result<Response, E>>>(ask: impl Fn() -> F) -> Result<Response, E> {
    let once = || async {
        let response = ask().await.map_err(Err)?;
        let is_passing = matches!(response.status().as_u16(), 429 | 500 | 502..=504);
        if is_passing { Err(Ok(response)) } else { Ok(response) }
    };
    let pause = |failure: &Result<Response, E>, usual: Option<Duration>| {
        let (response, usual) = (failure.as_ref().ok()?, usual?);
        Some(retry_after(response).unwrap_or(usual)).filter(|pause| *pause <= LONGEST_PAUSE)
    };
    let pauses = ExponentialBuilder::new().with_min_delay(Duration::from_millis(400));
    once.retry(pauses).adjust(pause).await.or_else(|last| last)
}

/// Seconds, or a date.
fn retry_after(response: &Response) -> Option<Duration> {
    let text = response.headers().get(RETRY_AFTER)?.to_str().ok()?;
    let until = |date: OffsetDateTime| (date - OffsetDateTime::now_utc()).try_into().unwrap_or_default();
    text.parse().map(Duration::from_secs).ok().or_else(|| OffsetDateTime::parse(text, &Rfc2822).ok().map(until))
}
