//! Tells a ready API server from an unready one, and both from a dead one.

use std::fmt;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::time::Duration;

use reqwest::{Client, StatusCode};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::api::{Clients, without_url};

const ANSWER_WITHIN: Duration = Duration::from_secs(2);
/// A kernel accepts connections however busy its server is. This leaves time to repeat a lost SYN.
const ACCEPT_WITHIN: Duration = Duration::from_millis(2500);

/// In order of preference for a new connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Health {
    Ready,
    /// It has begun to shut down, and serves for a few seconds more.
    Leaving,
    Unready,
    /// Not checked yet, or its certificate cannot be verified.
    Unknown,
    /// It accepts connections and answers nothing on them.
    Silent,
    /// Its host is up and nothing listens. A server that is shutting down may still be finishing its requests.
    Closed,
    /// Not even its host's kernel answers.
    Dead,
}

impl fmt::Display for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Ready => "ready",
            Self::Leaving => "shutting down",
            Self::Unready => "not ready",
            Self::Unknown => "not verified",
            Self::Silent => "not answering",
            Self::Closed => "not listening",
            Self::Dead => "unreachable",
        })
    }
}

/// Gives the server's health, and the reason where the name does not say it all.
pub async fn check(server: SocketAddr, clients: &Clients) -> (Health, Option<String>) {
    let Some(anonymous) = &clients.anonymous else { return (Health::Unknown, None) };
    let mut answer = get(anonymous, server, "readyz").await;
    if let (Ok((StatusCode::UNAUTHORIZED, _)), Some(identified)) = (&answer, &clients.identified) {
        answer = get(identified, server, "readyz").await;
    }
    let error = match answer {
        Ok((StatusCode::OK, _)) => return (Health::Ready, None),
        Ok((_, checks)) if checks.contains("[-]shutdown ") => return (Health::Leaving, None),
        Ok((status, _)) => return (Health::Unready, Some(status.to_string())),
        Err(error) => error,
    };
    match timeout(ACCEPT_WITHIN, TcpStream::connect(server)).await.map(|connected| connected.map(drop)) {
        Err(_) => (Health::Dead, None),
        Ok(Err(refusal)) => match refusal.kind() {
            ErrorKind::ConnectionRefused => (Health::Closed, None),
            ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable => (Health::Dead, None),
            // Such as running out of descriptors, which says nothing about the server.
            _ => (Health::Unknown, Some(refusal.to_string())),
        },
        Ok(Ok(())) if !error.is_timeout() => (Health::Unknown, Some(without_url(error).to_string())),
        // `/readyz` waits for etcd and `/version` does not.
        Ok(Ok(())) => match get(anonymous, server, "version").await {
            Ok(_) => (Health::Unready, Some("slow".to_owned())),
            Err(_) => (Health::Silent, None),
        },
    }
}

async fn get(client: &Client, server: SocketAddr, path: &str) -> reqwest::Result<(StatusCode, String)> {
    let response = client.get(format!("https://{server}/{path}")).timeout(ANSWER_WITHIN).send().await?;
    // Only a connection whose answer was read is used again.
    Ok((response.status(), response.text().await?))
}
