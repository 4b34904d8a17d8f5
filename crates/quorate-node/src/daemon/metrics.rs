//! Prometheus metrics over plain HTTP. They hold addresses, paths and times, and nothing secret.

use std::convert::Infallible;
use std::fmt::{Display, Write};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use quorate_model::stored::Config;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::backup::schedule;
use crate::balancer::Balancer;
use crate::sys::health::Health;
use crate::sys::log::Trouble;
use crate::sys::state::HostState;
use crate::virtual_ip::address::Addresses;

const RETRY: Duration = Duration::from_secs(2);
const ANSWER_WITHIN: Duration = Duration::from_secs(5);
/// Each client holds a descriptor, which the balancer needs more.
const MOST_CLIENTS: usize = 16;
const MAX_REQUEST_BYTES: usize = 8192;

pub async fn run(host: &HostState, mut config: watch::Receiver<Option<Config>>, balancer: &Balancer) -> Infallible {
    let (mut trouble, host) = (Trouble::about("metrics"), Arc::new(HostState::at(host.path("/"))));
    loop {
        let now = config.borrow_and_update().clone();
        let serving = async {
            let Some((address, now)) = now.and_then(|now| Some((now.duties.metrics?, now))) else {
                return std::future::pending().await;
            };
            let listener = TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"));
            if let Some(listener) = trouble.check(listener) {
                trouble.check(serve(&listener, &host, &now, balancer).await);
            }
            sleep(RETRY).await;
        };
        tokio::select! {
            () = serving => {}
            Ok(()) = config.changed() => {}
        }
    }
}

async fn serve(listener: &TcpListener, host: &Arc<HostState>, config: &Config, balancer: &Balancer) -> Result<()> {
    let mut clients = FuturesUnordered::new();
    loop {
        tokio::select! {
            accepted = listener.accept(), if clients.len() < MOST_CLIENTS => {
                clients.push(timeout(ANSWER_WITHIN, answer(accepted?.0, host, config, balancer)));
            }
            Some(_) = clients.next() => {}
        }
    }
}

async fn answer(mut client: TcpStream, host: &Arc<HostState>, config: &Config, balancer: &Balancer) -> Result<()> {
    let mut request = Vec::new();
    while !request.windows(4).any(|end| end == b"\r\n\r\n") {
        if request.len() > MAX_REQUEST_BYTES || client.read_buf(&mut request).await? == 0 {
            return Ok(());
        }
    }
    let (status, body) = if [&b"GET /metrics "[..], b"GET /metrics?"].iter().any(|start| request.starts_with(start)) {
        let host = host.clone();
        ("200 OK", in_memory(config, balancer).await? + &tokio::task::spawn_blocking(move || on_disk(&host)).await?)
    } else {
        ("404 Not Found", "The metrics are at /metrics.\n".to_owned())
    };
    let headers =
        format!("Content-Type: text/plain; version=0.0.4\r\nContent-Length: {}\r\nConnection: close", body.len());
    Ok(client.write_all(format!("HTTP/1.1 {status}\r\n{headers}\r\n\r\n{body}").as_bytes()).await?)
}

async fn in_memory(config: &Config, balancer: &Balancer) -> Result<String> {
    let addresses = Addresses::open()?.held().await?;
    let ready = |(server, health)| (label("server", server), i64::from(health == Health::Ready));
    let held =
        config.virtual_ip.iter().map(|own| (label("address", own.address), addresses.contains(&own.address).into()));
    Ok(gauge("build_info", "The daemon's version.", [(label("version", env!("CARGO_PKG_VERSION")), 1)])
        + &gauge(
            "backend_ready",
            "Whether the balancer has this API server as ready.",
            balancer.backends().into_iter().map(ready),
        )
        + &gauge("virtual_ip_held", "Whether this host holds the built-in virtual IP.", held))
}

fn on_disk(host: &HostState) -> String {
    let expiries = crate::pki::certificates(host).found.into_iter().map(|own| (label("path", own.path), own.not_after));
    let text = gauge("certificate_expiry_timestamp_seconds", "When the certificate in this file expires.", expiries);
    let Ok(Some(own)) = schedule::schedule(host) else { return text };
    let (history, plain) = (schedule::history(host), |value: i64| [(String::new(), value)]);
    let last = history.last_good.map_or(0, |good| good.time);
    text + &gauge("backup_last_success_timestamp_seconds", "When this host last took a good backup, or 0.", plain(last))
        + &gauge("backup_failing", "Whether this host's last backup failed.", plain(history.failure.is_some().into()))
        + &gauge("backup_period_seconds", "How often this host takes a backup.", plain(own.every.seconds.cast_signed()))
}

fn label(name: &str, value: impl Display) -> String {
    let escaped = value.to_string().replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n");
    format!(r#"{{{name}="{escaped}"}}"#)
}

fn gauge(name: &str, help: &str, samples: impl IntoIterator<Item = (String, i64)>) -> String {
    let mut text = format!("# HELP quorate_{name} {help}\n# TYPE quorate_{name} gauge\n");
    for (labels, value) in samples {
        writeln!(text, "quorate_{name}{labels} {value}").ok();
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_files_name_stays_one_label() {
        let text = gauge("a", "B.", [(label("path", "x\"} 1\n\\"), 7)]);
        assert_eq!(text.lines().last(), Some(r#"quorate_a{path="x\"} 1\n\\"} 7"#));
    }
}
