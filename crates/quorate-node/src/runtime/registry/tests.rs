//! Against the real docker-registry and tinyproxy, in a network namespace with no way out.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use quorate_model::base::Secret;
use quorate_model::cluster::{ProxyVariables, Source};
use quorate_model::rpc::PullFailure::*;
use quorate_shared::command;
use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair};
use reqwest::{Client, RequestBuilder};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::process::Child;

use super::*;
use crate::sys::netns::{isolated, sh};

/// Not loopback, which no proxy is used for.
const HERE: &str = "198.18.0.1";
const PASSWORD: &str = "the second one";
const HTPASSWD: &str = "robot:$2b$04$UNYRWf82MnpgsPs/49/DWuqUl3v0dim.kAvhvbCm.bdJyxo5pgdYy\n";

async fn serve(program: &Path, verb: &[&str], config: PathBuf, text: String, port: u16) -> Child {
    std::fs::write(&config, text).unwrap();
    let mut command = command::new(program.to_str().unwrap());
    let child = command.args(verb).arg(config).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    for _ in 0..1200 {
        if TcpStream::connect((HERE, port)).await.is_ok() {
            return child;
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    panic!("{program:?} does not listen");
}

/// Gives a token to whoever has the password and asks for the right repository, or for none.
async fn give_tokens(listener: TcpListener) {
    use base64::prelude::*;
    let login = format!("Basic {}", BASE64_STANDARD.encode(format!("robot:{PASSWORD}")));
    while let Ok((mut stream, _)) = listener.accept().await {
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") {
            head.push(stream.read_u8().await.unwrap());
        }
        let head = String::from_utf8(head).unwrap();
        let queries = ["service=lab ", "service=lab&scope=repository%3Ak8s%2Fpause%3Apull"];
        let is_right = head.contains(&login) && queries.iter().any(|query| head.contains(query));
        let status = if is_right { "200 OK" } else { "401 Unauthorized" };
        let reply = format!("HTTP/1.1 {status}\r\nConnection: close\r\n\r\n{{\"token\": \"t\"}}");
        stream.write_all(reply.as_bytes()).await.unwrap();
    }
}

async fn push(api: &str) {
    let client = Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
    let send =
        async |request: RequestBuilder| request.bearer_auth("t").send().await.unwrap().error_for_status().unwrap();
    let digest = format!("sha256:{}", hex::encode(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, b"{}")));
    let upload = send(client.post(format!("{api}/blobs/uploads/"))).await;
    send(client.put(format!("{}&digest={digest}", upload.headers()["location"].to_str().unwrap())).body("{}")).await;
    let kind = "application/vnd.oci.image.manifest.v1+json";
    let config = json!({"mediaType": "application/vnd.oci.image.config.v1+json", "digest": digest, "size": 2});
    let manifest = json!({"schemaVersion": 2, "mediaType": kind, "config": config, "layers": []}).to_string();
    send(client.put(format!("{api}/manifests/1")).header("content-type", kind).body(manifest)).await;
}

#[test]
#[ignore = "needs root, and docker-registry and tinyproxy in QUORATE_TEST_PROGRAMS"]
fn each_way_that_a_pull_fails_is_told_apart() {
    let programs = std::env::var_os("QUORATE_TEST_PROGRAMS").map(PathBuf::from).unwrap();
    let [registry, tinyproxy] = ["docker-registry", "tinyproxy"].map(|name| programs.join(name));
    isolated(async move {
        sh(&format!("ip address add {HERE}/32 dev lo")).await;
        let folder = tempfile::tempdir().unwrap();
        let path = |name: &str| folder.path().join(name);
        // Its own CA, as `openssl req -x509` makes it.
        let (mut params, key) = (CertificateParams::new([HERE.to_owned()]).unwrap(), KeyPair::generate().unwrap());
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let ca = params.self_signed(&key).unwrap().pem();
        for (name, text) in [("tls.crt", &*ca), ("tls.key", &key.serialize_pem()), ("htpasswd", HTPASSWD)] {
            std::fs::write(path(name), text).unwrap();
        }
        let config = |auth, http| {
            json!({"version": "0.1", "storage": {"filesystem": {"rootdirectory": path("data")}}, "auth": auth, "http": http}).to_string()
        };
        let tls = json!({"addr": ":5000", "tls": {"certificate": path("tls.crt"), "key": path("tls.key")}});
        let basic = config(json!({"htpasswd": {"realm": "lab", "path": path("htpasswd")}}), tls);
        let bearer = config(
            json!({"silly": {"realm": format!("http://{HERE}:5002/token"), "service": "lab"}}),
            json!({"addr": ":5001"}),
        );
        let _servers = [
            serve(&registry, &["serve"], path("basic.yml"), basic, 5000).await,
            serve(&registry, &["serve"], path("bearer.yml"), bearer, 5001).await,
            serve(&tinyproxy, &["-d", "-c"], path("proxy.conf"), "Port 3128\nBasicAuth squid p-w\n".into(), 3128).await,
        ];
        tokio::spawn(give_tokens(TcpListener::bind((HERE, 5002)).await.unwrap()));
        push(&format!("http://{HERE}:5001/v2/k8s/pause")).await;

        let source = |scheme: &str, port: u16, password: &str| Source {
            url: format!("{scheme}://{HERE}:{port}"),
            name: String::new(),
            is_mirror: false,
            ca: Some(ca.clone()),
            skip_verify: false,
            login: (!password.is_empty()).then(|| ("robot".to_owned(), Secret::new(password))),
        };
        let (secure, plain) = (source("https", 5000, PASSWORD), source("http", 5001, PASSWORD));
        let (good, bad, closed) = ("squid:p%2Dw@127.0.0.1:3128", "squid:no@127.0.0.1:3128", "127.0.0.1:1");
        let cases = [
            (vec![secure.clone()], "1", "", vec![None]),
            (vec![plain.clone()], "1", "", vec![None]),
            (vec![secure.clone()], "1", good, vec![None]),
            (vec![plain.clone()], "1", good, vec![None]),
            (vec![Source { ca: None, skip_verify: true, ..secure.clone() }], "1", "", vec![None]),
            (vec![Source { ca: None, ..secure.clone() }], "1", good, vec![Some(Untrusted)]),
            (vec![Source { url: "https://127.0.0.1:5000".into(), ..secure.clone() }], "1", "", vec![Some(Untrusted)]),
            (vec![source("https", 5000, "wrong")], "1", good, vec![Some(Login)]),
            (vec![source("https", 5000, "")], "1", "", vec![Some(Login)]),
            (vec![source("http", 5001, "wrong")], "1", "", vec![Some(Login)]),
            (vec![source("http", 5001, "wrong")], "1", good, vec![Some(Login)]),
            (vec![source("https", 5001, "")], "1", "", vec![Some(NotTls)]),
            (vec![source("https", 5000, "wrong"), secure.clone()], "", "", vec![Some(Login), None]),
            (vec![source("http", 5001, "wrong"), plain.clone()], "", "", vec![Some(Login), None]),
            (vec![secure.clone(), plain.clone()], "2", "", vec![Some(Missing); 2]),
            (vec![secure.clone(), plain.clone()], "1", bad, vec![Some(ProxyRefused); 2]),
            (vec![secure.clone(), plain.clone()], "1", closed, vec![Some(ProxyUnreachable); 2]),
            (
                vec![source("https", 1, ""), Source { is_mirror: true, ..secure }, plain],
                "1",
                "",
                vec![Some(Unreachable), None],
            ),
        ];
        let (state, mut wrong) = (Arc::new(HostState::at(folder.path())), Vec::new());
        for (index, (sources, tag, proxy, expected)) in cases.into_iter().enumerate() {
            let url = (!proxy.is_empty()).then(|| Secret::new(proxy));
            let proxy = ProxyVariables { http: url.clone(), https: url, ..ProxyVariables::default() };
            let image = (!tag.is_empty()).then(|| format!("r.test/k8s/pause:{tag}"));
            let request = ProbePull { image, sources, proxy };
            let answers = probe(state.clone(), request).await.unwrap();
            if !answers.iter().map(|answer| answer.failure).eq(expected) {
                wrong.push((index, answers));
            }
        }
        assert_eq!(wrong, []);
    });
}
