//! The whole daemon, on loopback, against stand-in API servers that speak TLS.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use quorate_model::base::{CLUSTER_CA, DAEMON_CLIENT};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::task::JoinHandle;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::pki_types::PrivatePkcs8KeyDer;

use super::*;
use crate::sys::netns::{isolated, sh};

type Authority = CertifiedIssuer<'static, KeyPair>;

pub(crate) fn authority() -> Authority {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
}

fn leaf(ca: &Authority) -> (rcgen::Certificate, KeyPair) {
    let key = KeyPair::generate().unwrap();
    (CertificateParams::new(["127.0.0.1".to_owned()]).unwrap().signed_by(&key, ca).unwrap(), key)
}

#[derive(Default)]
struct Answers {
    unready: bool,
    /// What its EndpointSlice names.
    peer: Option<SocketAddr>,
    /// What a watch on Nodes sends. The list has none.
    node_events: Vec<Value>,
}

/// Answers HTTPS, and tells a client that sends a line of plain text its port.
pub(crate) struct Server {
    pub address: SocketAddr,
    answers: Arc<Mutex<Answers>>,
    task: JoinHandle<()>,
}

impl Server {
    pub async fn start(ca: &Authority) -> Self {
        let (certificate, key) = leaf(ca);
        let key = PrivatePkcs8KeyDer::from(key.serialize_der()).into();
        let tls = ServerConfig::builder_with_provider(Arc::new(aws_lc_rs::default_provider()));
        let tls = tls
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![certificate.der().clone()], key);
        let tls = TlsAcceptor::from(Arc::new(tls.unwrap()));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, answers) = (listener.local_addr().unwrap(), Arc::<Mutex<Answers>>::default());
        let shared = Arc::clone(&answers);
        let task = tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(answer(stream, tls.clone(), Arc::clone(&shared)));
            }
        });
        Self { address, answers, task }
    }
}

async fn answer(mut stream: TcpStream, tls: TlsAcceptor, answers: Arc<Mutex<Answers>>) -> std::io::Result<()> {
    let mut next = [0];
    while stream.peek(&mut next).await? == 1 && next == *b"?" {
        stream.read_u8().await?;
        stream.write_u16(stream.local_addr()?.port()).await?;
    }
    let mut stream = BufReader::new(tls.accept(stream).await?);
    let mut request = String::new();
    while stream.read_line(&mut request).await? > 2 {}
    let (status, body) = {
        let answers = answers.lock().unwrap();
        let list = |items: Vec<Value>| json!({"metadata": {"resourceVersion": "1"}, "items": items}).to_string();
        let slice = |peer: &SocketAddr| {
            let (endpoints, ports) = (json!([{"addresses": [peer.ip()]}]), json!([{"port": peer.port()}]));
            json!({"metadata": {"name": "kubernetes"}, "endpoints": endpoints, "ports": ports})
        };
        match (request.contains("/nodes"), request.contains("watch=true")) {
            _ if request.contains("/readyz") => (if answers.unready { 500 } else { 200 }, String::new()),
            (true, true) => (200, answers.node_events.iter().map(|event| format!("{event}\n")).collect()),
            (true, false) => (200, list(Vec::new())),
            (false, true) => (200, String::new()),
            _ if !request.contains("/endpointslices") => (200, list(Vec::new())),
            (false, false) => (200, list(answers.peer.iter().map(slice).collect())),
        }
    };
    let head = format!("HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: {}\r\n\r\n", body.len());
    stream.write_all((head + &body).as_bytes()).await?;
    stream.shutdown().await
}

struct Machine {
    root: TempDir,
}

impl Machine {
    fn trusting(ca: &Authority) -> Self {
        let machine = Self { root: tempfile::tempdir().unwrap() };
        let (certificate, key) = leaf(ca);
        machine.write(CLUSTER_CA, &ca.pem());
        machine.write(&format!("{DAEMON_CLIENT}.crt"), &certificate.pem());
        machine.write(&format!("{DAEMON_CLIENT}.key"), &key.serialize_pem());
        machine
    }

    fn host(&self) -> HostState {
        HostState::at(self.root.path())
    }

    fn write(&self, path: &str, text: &str) {
        let path = self.host().path(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    fn configure(&self, own: &Server, others: &[&Server], direct: Value) {
        let servers: Vec<_> = others.iter().map(|server| server.address).collect();
        let own = json!({"advertised": own.address, "local": own.address});
        let config = json!({"version": 1, "node": "n1", "apiServers": servers, "ownServer": own, "direct": direct});
        self.write(DAEMON_CONFIG, &config.to_string());
    }

    /// Runs the daemon for as long as `test` takes, and gives that the balancer's address.
    async fn run<Test: Future<Output = ()>>(&self, test: impl FnOnce(SocketAddr) -> Test) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (host, test) = (self.host(), test(listener.local_addr().unwrap()));
        let stop = CancellationToken::new();
        tokio::select! {
            result = serve(&host, listener, &stop) => panic!("the daemon ended: {result:?}"),
            () = test => {}
            () = sleep(Duration::from_secs(120)) => panic!("what the test waits for never happened"),
        }
    }
}

async fn port_behind(stream: &mut TcpStream) -> Option<u16> {
    stream.write_all(b"?").await.ok()?;
    stream.read_u16().await.ok()
}

/// Waits until twenty connections in a row reach `server`, and gives the last.
async fn settles_on(balancer: SocketAddr, server: &Server) -> TcpStream {
    let mut in_a_row = 0;
    loop {
        let mut stream = TcpStream::connect(balancer).await.unwrap();
        in_a_row = if port_behind(&mut stream).await == Some(server.address.port()) { in_a_row + 1 } else { 0 };
        if in_a_row == 20 {
            return stream;
        }
        sleep(Duration::from_millis(10)).await;
    }
}

#[tokio::test]
async fn prefers_its_own_server_then_a_ready_one_then_any() {
    let ca = authority();
    let (own, other, machine) = (&Server::start(&ca).await, &Server::start(&ca).await, Machine::trusting(&ca));
    machine.configure(own, &[other], Value::Null);
    let test = |balancer| async move {
        let mut held = settles_on(balancer, own).await;
        own.answers.lock().unwrap().unready = true;
        settles_on(balancer, other).await;
        other.answers.lock().unwrap().unready = true;
        settles_on(balancer, own).await;
        own.task.abort();
        settles_on(balancer, other).await;
        assert_eq!(port_behind(&mut held).await, Some(own.address.port()));
    };
    machine.run(test).await;
}

#[tokio::test]
async fn a_server_of_another_cluster_is_never_ready() {
    let ca = authority();
    let (stranger, other) = (&Server::start(&authority()).await, &Server::start(&ca).await);
    let machine = Machine::trusting(&ca);
    machine.configure(stranger, &[other], Value::Null);
    machine.run(|balancer| async move { drop(settles_on(balancer, other).await) }).await;
}

#[tokio::test]
async fn follows_its_configuration_and_outlives_a_damaged_one() {
    let ca = authority();
    let (first, second, machine) = (&Server::start(&ca).await, &Server::start(&ca).await, &Machine::trusting(&ca));
    let test = |balancer| async move {
        for server in [first, second] {
            machine.configure(server, &[], Value::Null);
            settles_on(balancer, server).await;
        }
        machine.write(DAEMON_CONFIG, "{");
        sleep(REREAD_EVERY * 2).await;
        settles_on(balancer, second).await;
    };
    machine.run(test).await;
}

#[tokio::test]
async fn remembers_a_server_that_only_the_cluster_named() {
    let ca = authority();
    let (old, new, machine) = (&Server::start(&ca).await, &Server::start(&ca).await, Machine::trusting(&ca));
    *old.answers.lock().unwrap() = Answers { unready: true, peer: Some(new.address), ..Answers::default() };
    machine.configure(old, &[], Value::Null);
    for _boot in 0..2 {
        machine.run(|balancer| async move { drop(settles_on(balancer, new).await) }).await;
        old.task.abort();
    }
}

#[test]
#[ignore = "needs root, ip and nft"]
fn closes_connections_to_a_server_that_vanishes_without_a_reset() {
    isolated(async {
        let ca = authority();
        let (own, other, machine) = (&Server::start(&ca).await, &Server::start(&ca).await, Machine::trusting(&ca));
        machine.configure(own, &[other], Value::Null);
        let test = |balancer| async move {
            let mut held = settles_on(balancer, own).await;
            let rule = format!("type filter hook input priority 0; tcp dport {} drop;", own.address.port());
            sh(&format!("nft 'table inet off {{ chain input {{ {rule} }}; }}'")).await;
            // The balancer still takes it for ready, and must move on because the connect is slow.
            let mut fresh = TcpStream::connect(balancer).await.unwrap();
            assert_eq!(port_behind(&mut fresh).await, Some(other.address.port()));
            // Unacknowledged data suspends TCP's keep-alive, so only the balancer can end this wait.
            assert_eq!(port_behind(&mut held).await, None);
            assert_eq!(port_behind(&mut fresh).await, Some(other.address.port()));
        };
        machine.run(test).await;
    });
}

#[test]
#[ignore = "needs root, ip and nft"]
fn builds_the_pod_network_from_nodes_that_appear_later() {
    isolated(async {
        sh("ip link add eth0 type veth; ip address add 198.18.1.1/24 dev eth0; ip link set eth0 up").await;
        let ca = authority();
        let (server, machine) = (&Server::start(&ca).await, &Machine::trusting(&ca));
        machine.configure(server, &[], json!({"pods": "10.244.0.0/16", "nodeIp": "198.18.1.1"}));
        let event = |kind: &str, n: u8| {
            let status = json!({"addresses": [{"type": "InternalIP", "address": format!("198.18.1.{n}")}]});
            let (metadata, spec) = (json!({"name": format!("n{n}")}), json!({"podCIDR": format!("10.244.{n}.0/24")}));
            json!({"type": kind, "object": {"metadata": metadata, "spec": spec, "status": status}})
        };
        let routed = async |wanted: &[&str]| {
            while !sh("ip route show proto 81").await.lines().map(|line| &line[..13]).eq(wanted.iter().copied()) {
                sleep(Duration::from_millis(50)).await;
            }
        };
        let test = |_| async move {
            let send = |events| server.answers.lock().unwrap().node_events = events;
            send(vec![event("ADDED", 1), event("ADDED", 2), event("ADDED", 3)]);
            routed(&["10.244.2.0/24", "10.244.3.0/24"]).await;
            send(vec![event("DELETED", 2)]);
            routed(&["10.244.3.0/24"]).await;
            let conflist = machine.host().path(crate::network::pods::CONFLIST);
            while !fs::read_to_string(&conflist).is_ok_and(|text| text.contains("10.244.1.0/24")) {
                sleep(Duration::from_millis(50)).await;
            }
            // An expired watch leads to a new list, which has no Nodes.
            send(vec![json!({"type": "ERROR", "object": {"metadata": {}, "status": "Failure", "code": 410}})]);
            routed(&[]).await;
        };
        machine.run(test).await;
    });
}
