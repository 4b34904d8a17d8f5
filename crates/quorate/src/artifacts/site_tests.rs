//! Downloads from servers that behave as the real sites do.

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use quorate_model::base::{Arch, Program, Version};
use quorate_model::cluster::releases::default_versions;
use quorate_model::cluster::{Images, ProxyVariables, Secrets, Source};
use quorate_model::spec::Artifacts;
use quorate_shared::digest::sha256_of_stream;
use quorate_shared::http::registry::Registry;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;

use super::Store;
use crate::output::progress::Progress;

const PROGRAM: &str = "#!/bin/sh\n";

/// Each request's head in lower case, and when it came.
type Log = Arc<Mutex<Vec<(String, Instant)>>>;

/// `answer` gets the request's head and how many came before it. It gives a status with any headers, and a body.
async fn serve(answer: impl Fn(&str, usize) -> (String, String) + Send + 'static) -> (String, Log) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, log) = (listener.local_addr().unwrap().to_string(), Log::default());
    let own = log.clone();
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let (mut stream, mut head) = (BufReader::new(stream), String::new());
            while stream.read_line(&mut head).await.unwrap() > 2 {}
            let (status, body) = answer(&head, own.lock().unwrap().len());
            own.lock().unwrap().push((head.to_lowercase(), Instant::now()));
            let reply =
                format!("HTTP/1.1 {status}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{body}", body.len());
            stream.write_all(reply.as_bytes()).await.unwrap();
        }
    });
    (address, log)
}

fn empty(status: &str) -> (String, String) {
    (status.to_owned(), String::new())
}

fn release(head: &str) -> (String, String) {
    let body =
        if head.contains(".sha256") { sha256_of_stream(PROGRAM.as_bytes()).unwrap() } else { PROGRAM.to_owned() };
    ("200 OK".to_owned(), body)
}

fn redirect(head: &str, to: &str) -> (String, String) {
    empty(&format!("302 Found\r\nLocation: {to}{}", head.split(' ').nth(1).unwrap()))
}

async fn download(address: &str) -> Result<(), String> {
    let cache = tempfile::tempdir().unwrap();
    let artifacts = Artifacts { directory: None, mirror: Some(format!("http://me:hunter2@{address}")) };
    let store = Store::new(&artifacts, default_versions(Some(Version::new(1, 34, 3))));
    let store = Store { cache: Some(cache.path().into()), ..store };
    let progress = Progress { events: tokio::sync::mpsc::unbounded_channel().0, step: 0, host: None, kind: "fetch" };
    let fetched = store.fetch(&[(Arch::Arm64, Program::Kubelet)].into(), &progress).await;
    fetched.map(drop).map_err(|finding| finding.details.concat())
}

#[tokio::test]
async fn a_busy_site_is_asked_again_and_no_sooner_than_it_says() {
    let (address, log) = serve(|head, before| match before {
        0 => empty("429 Too Many Requests\r\nRetry-After: 1"),
        1 => empty("503 Service Unavailable\r\nRetry-After: Sun, 06 Nov 1994 08:49:37 GMT"),
        3 => empty("502 Bad Gateway"),
        _ => release(head),
    })
    .await;
    download(&address).await.unwrap();
    let log = log.lock().unwrap();
    assert!(log.len() == 5 && (log[1].1 - log[0].1).as_secs() >= 1, "{log:?}");
    assert!(log.iter().all(|(head, _)| head.contains("user-agent: quorate/")));
}

#[tokio::test]
async fn a_site_that_stays_away_or_refuses_is_given_up() {
    let tomorrow = "429 Too Many Requests\r\nRetry-After: Fri, 01 Jan 2100 00:00:00 GMT";
    for (status, requests) in [("500 Oops\r\nRetry-After: 0", 4), (tomorrow, 1), ("403 Forbidden", 1)] {
        let (address, log) = serve(move |_, _| empty(status)).await;
        assert!(download(&address).await.unwrap_err().contains(&status[..3]));
        assert_eq!(log.lock().unwrap().len(), requests, "{status}");
    }
}

#[tokio::test]
async fn a_login_does_not_follow_a_redirect() {
    // The second redirect stays on the storage's own server.
    let (storage, stored) =
        serve(|head, _| if head.contains("/signed") { release(head) } else { redirect(head, "/signed") }).await;
    let (address, asked) = serve(move |head, _| redirect(head, &format!("http://{storage}"))).await;
    download(&address).await.unwrap();
    assert!(asked.lock().unwrap().iter().all(|(head, _)| head.contains("authorization: basic")));
    let stored = stored.lock().unwrap();
    assert_eq!(stored.len(), 4);
    assert!(stored.iter().all(|(head, _)| !head.contains("authorization") && !head.contains("hunter2")), "{stored:?}");
}

#[tokio::test]
async fn a_registry_that_is_busy_and_refuses_head_still_shows_its_image() {
    let (address, log) = serve(|head, before| match before {
        0 => empty("429 Too Many Requests\r\nRetry-After: 0"),
        _ if head.starts_with("HEAD") => empty("405 Method Not Allowed"),
        _ => empty("200 OK"),
    })
    .await;
    let source = Source { url: format!("http://{address}"), ..Images::default().server(&address, &Secrets::default()) };
    let registry = Registry::new(Path::new("/"), source, ProxyVariables::default()).unwrap();
    registry.probe(Some(&format!("{address}/pause:3.10"))).await.unwrap();
    let log = log.lock().unwrap();
    assert_eq!(Vec::from_iter(log.iter().map(|(head, _)| head.split(' ').next().unwrap())), ["head", "head", "get"]);
    assert!(log.iter().all(|(head, _)| head.contains("user-agent: quorate/")));
}
