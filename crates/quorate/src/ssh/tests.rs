//! A session and the helper's real server, joined by a pipe.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use quorate_model::base::File;
use quorate_model::cluster::Addresses;
use quorate_model::rpc::{Artifact, FetchArtifact, Offer, OfferArtifact, UnpackArtifact};
use quorate_model::rpc::{Call, Destination, Inspect, InstallDaemon, Reset, WriteClaim, WriteFiles};
use quorate_model::stored::{Claim, Identity};
use quorate_model::testing;
use quorate_node::handlers::host;
use quorate_node::handlers::router::Router;
use quorate_node::helper::Server;
use quorate_node::sys::state::HostState;
use quorate_shared::wire::{CHUNK_BYTES, Ended, Header, Receiver, WINDOW};
use serde::{Deserialize, Serialize};
use tempfile::TempDir;
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use super::{CallError, Relay, Session};

struct Pair {
    session: Session,
    state: Arc<HostState>,
    server: JoinHandle<Ended>,
    root: TempDir,
}

async fn pair(add_routes: impl FnOnce(&mut Router)) -> Pair {
    let root = tempfile::tempdir().unwrap();
    let state = Arc::new(HostState::at(root.path()));
    let mut router = Router::default();
    add_routes(&mut router);
    let ((near_output, far_input), (far_output, near_input)) = (tokio::io::duplex(4096), tokio::io::duplex(4096));
    let server = Server { state: state.clone(), router, work: Handle::current() };
    let server = tokio::spawn(server.run(far_input, far_output, std::future::pending()));
    let mut receiver = Receiver::new(near_input, 60);
    assert!(matches!(receiver.next().await.unwrap().header, Header::Hello { .. }));
    let uploads = Arc::new(tokio::sync::Semaphore::new(1));
    let session =
        Session::start(testing::name("n1"), &Handle::current(), receiver, near_output, uploads, |_| async { None });
    Pair { session, state, server, root }
}

fn claim(id: &str) -> WriteClaim {
    let host = testing::host(1, &[]);
    let cluster = Identity { name: "prod".into(), id: id.into() };
    let claim = Claim { cluster, settings: testing::settings(), ..testing::record(&host).claim };
    WriteClaim { claim, founders: None, trees: BTreeSet::new(), runs: Default::default() }
}

async fn claimed_host() -> Pair {
    let pair = pair(host::routes).await;
    pair.state.mark_locked();
    pair.session.call(claim("a")).await.unwrap();
    pair
}

#[derive(Serialize, Deserialize)]
struct Echo(u32);

impl Call for Echo {
    const LARGEST_REPLY: usize = 1 << 20;
    const METHOD: &'static str = "Echo";
    type Reply = u32;
}

/// A handler that never answers, and tells when it has begun and when it is dropped.
#[derive(Clone, Default)]
struct Hang {
    begun: CancellationToken,
    dropped: CancellationToken,
}

impl Hang {
    async fn run<T>(self) -> anyhow::Result<T> {
        let _guard = self.dropped.drop_guard();
        self.begun.cancel();
        std::future::pending().await
    }
}

#[tokio::test]
async fn a_later_call_may_be_answered_first() {
    let gate = Arc::new(Notify::new());
    let opened = gate.clone();
    let echo = move |_, Echo(number)| {
        let opened = opened.clone();
        async move {
            if number == 1 {
                opened.notified().await;
            }
            Ok(number)
        }
    };
    let Pair { session, .. } = pair(|router| router.add(echo)).await;
    let second = async { session.call(Echo(2)).await.inspect(|_| gate.notify_one()) };
    assert_eq!(tokio::join!(biased; session.call(Echo(1)), second), (Ok(1), Ok(2)));
}

#[tokio::test]
async fn a_failure_or_panic_names_the_host_and_spares_the_session() {
    let divide = |_, Echo(number)| async move { Ok(6 / number) };
    let Pair { session, .. } = pair(|router| router.add(divide)).await;
    assert_eq!(session.call(Reset).await.unwrap_err().to_string(), "n1: the helper has no call named Reset");
    assert!(matches!(session.call(Echo(0)).await, Err(CallError::Failed { .. })));
    assert_eq!(session.call(Echo(2)).await, Ok(3));
}

#[tokio::test]
async fn giving_up_cancels_a_handler_unless_it_must_finish_and_closing_stops_all() {
    let (optional, essential) = (Hang::default(), Hang::default());
    let (first, second) = (optional.clone(), essential.clone());
    let Pair { session, server, .. } = pair(|router| {
        router.add(move |_, _: Echo| first.clone().run());
        router.add_to_finish(move |_, _: Reset| second.clone().run());
    })
    .await;
    tokio::select! {
        _ = session.call(Reset) => unreachable!(),
        () = essential.begun.cancelled() => {}
    }
    tokio::select! {
        _ = session.call(Echo(0)) => unreachable!(),
        () = optional.begun.cancelled() => {}
    }
    optional.dropped.cancelled().await;
    assert!(!essential.dropped.is_cancelled());

    session.close().await;
    assert!(matches!(server.await.unwrap(), Ended::Closed));
    assert!(essential.dropped.is_cancelled() && session.is_lost());
}

#[tokio::test]
async fn a_lost_helper_fails_waiting_and_later_calls() {
    let hang = Hang::default();
    let handler = hang.clone();
    let Pair { session, server, .. } = pair(|router| router.add(move |_, _: Echo| handler.clone().run())).await;
    let crash = async {
        hang.begun.cancelled().await;
        server.abort();
    };
    let (waiting, ()) = tokio::join!(session.call(Echo(0)), crash);
    assert_eq!(waiting.unwrap_err().to_string(), "no connection to n1: the connection closed");
    assert!(matches!(session.call(Echo(0)).await, Err(CallError::Lost { .. })));
}

#[tokio::test]
async fn an_upload_of_any_size_arrives_whole_and_is_owned() {
    let Pair { session, state, root, .. } = claimed_host().await;
    for size in [0, 1, CHUNK_BYTES, (2 * WINDOW + 1) * CHUNK_BYTES + 1] {
        let (local, contents): (_, Vec<u8>) =
            (root.path().join(format!("local-{size}")), (0..=250).cycle().take(size).collect());
        std::fs::write(&local, &contents).unwrap();
        let reports = Mutex::new(Vec::new());
        let to = Destination::Program { path: "/opt/cni/bin/bridge".into() };
        session.upload(&local, to, |done, total| reports.lock().unwrap().push((done, total))).await.unwrap();
        assert!(std::fs::read(state.path("/opt/cni/bin/bridge")).unwrap() == contents, "{size}");
        let reports = reports.into_inner().unwrap();
        assert!(reports.is_sorted() && reports.last() == Some(&(size as u64, size as u64)), "{reports:?}");
    }
    let owned = state.record().unwrap().unwrap().owned;
    assert_eq!(Vec::from_iter(owned.files), ["/opt/cni/bin/bridge"]);
    assert_eq!(Vec::from_iter(owned.folders), ["/opt", "/opt/cni", "/opt/cni/bin"]);
}

#[tokio::test]
async fn nothing_changes_without_the_lock() {
    let Pair { session, root, .. } = pair(host::routes).await;
    let local = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&local, vec![0; 3 * WINDOW * CHUNK_BYTES]).unwrap();
    let upload = session.upload(local.path(), Destination::Program { path: "/usr/bin/a".into() }, |_, _| {}).await;
    for refusal in [upload, session.call(claim("a")).await, session.call(InstallDaemon).await] {
        assert_eq!(refusal.unwrap_err().to_string(), "n1: this session does not hold the host's lock");
    }
    assert_eq!(std::fs::read_dir(&root).unwrap().count(), 0);
}

#[tokio::test]
async fn written_files_read_back_and_another_cluster_is_refused() {
    let Pair { session, root: _root, .. } = claimed_host().await;
    let file = File { path: "/etc/quorate/daemon.json".into(), mode: 0o640, text: "{}\n".into() };
    session.call(WriteFiles { files: vec![file.clone()], stale: None }).await.unwrap();
    session.call(InstallDaemon).await.unwrap();
    let seen =
        session.call(Inspect { read: vec![file.path.clone()], daemon: true, ..Inspect::default() }).await.unwrap();
    assert_eq!((&seen.files[&file.path], seen.daemon_current), (&file, true));
    let refusal = session.call(claim("b")).await.unwrap_err();
    assert_eq!(refusal.to_string(), "n1: the host belongs to another cluster: prod (a)");
}

/// Three hosts on loopback, and a file that does not compress.
async fn relaying() -> (Vec<Pair>, Relay, tempfile::NamedTempFile) {
    let mut hosts = Vec::new();
    for name in ["n1", "n2", "n3"].map(testing::name) {
        let pair = pair(|router| *router = quorate_node::handlers::all()).await;
        pair.state.mark_locked();
        pair.session.call(claim("a")).await.unwrap();
        hosts.push(Pair { session: pair.session.renamed(name), ..pair });
    }
    let (local, mut bytes) = (tempfile::NamedTempFile::new().unwrap(), vec![0; 3 * CHUNK_BYTES]);
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    std::fs::write(&local, bytes).unwrap();
    let relay = relay_between(&hosts);
    (hosts, relay, local)
}

/// For one run. The first host is a keeper, and lends its folder for the operator's cache.
fn relay_between(hosts: &[Pair]) -> Relay {
    let address = [127, 0, 0, 1].into();
    let loopback = Addresses { address, advertise: address, nat: false, secondary: None };
    let addresses = BTreeMap::from_iter(hosts.iter().map(|host| (host.session.name().clone(), loopback)));
    Relay::new(addresses, vec![hosts[0].session.clone()], Some(hosts[0].root.path().join("cache")))
}

/// Brings the file to the host, which then serves it.
async fn offered(relay: &Relay, host: &Pair, local: &Path) -> (Artifact, IpAddr, Offer) {
    let artifact = relay.bring(&host.session, local, "a", |_, _| {}).await.unwrap();
    let address = [127, 0, 0, 1].into();
    let offer = host.session.call(OfferArtifact { artifact: artifact.clone(), address }).await.unwrap().unwrap();
    (artifact, address, offer)
}

/// Checks the result. Gives the artifact's place in the spool, and the offset of each upload from the operator.
async fn install(relay: &Relay, host: &Pair, local: &Path) -> (PathBuf, Vec<u64>) {
    let reports = Mutex::new(vec![u64::MAX]);
    let artifact = relay.bring(&host.session, local, "a", |done, _| reports.lock().unwrap().push(done)).await.unwrap();
    let spooled = host.state.spool.whole(&artifact).unwrap();
    host.session
        .call(UnpackArtifact { artifact, to: Destination::Program { path: "/usr/bin/a".into() } })
        .await
        .unwrap();
    assert!(std::fs::read(host.state.path("/usr/bin/a")).unwrap() == std::fs::read(local).unwrap());
    (spooled, reports.into_inner().unwrap().windows(2).filter(|pair| pair[1] < pair[0]).map(|pair| pair[1]).collect())
}

#[tokio::test]
async fn the_operator_sends_an_artifact_once() {
    let (hosts, relay, local) = relaying().await;
    let all = futures::future::join_all(hosts.iter().map(|host| install(&relay, host, local.path()))).await;
    assert_eq!(all.iter().flat_map(|(_, uploads)| uploads).collect::<Vec<_>>(), [&0]);
    hosts[0].state.spool.clear();
    assert!(!all[0].0.exists());
}

#[tokio::test]
async fn a_relay_that_lies_or_breaks_off_costs_only_time() {
    for (length, is_true, uploads) in [
        (usize::MAX, false, vec![0]),
        (CHUNK_BYTES + 9, true, vec![CHUNK_BYTES as u64]),
        (CHUNK_BYTES, false, vec![CHUNK_BYTES as u64, 0]),
    ] {
        let (hosts, relay, local) = relaying().await;
        let (spooled, _) = install(&relay, &hosts[0], local.path()).await;
        let mut bytes = std::fs::read(&spooled).unwrap();
        bytes.truncate(length);
        bytes[100] ^= u8::from(!is_true);
        std::fs::write(spooled, bytes).unwrap();
        assert_eq!(install(&relay, &hosts[1], local.path()).await.1, uploads);
        assert_eq!(install(&relay, &hosts[2], local.path()).await.1.len(), 0, "the second host serves the third");
    }
}

#[tokio::test]
async fn a_relay_serves_nobody_without_the_ticket() {
    let (hosts, relay, local) = relaying().await;
    let (artifact, address, offer) = offered(&relay, &hosts[0], local.path()).await;
    let forged =
        FetchArtifact { artifact: artifact.clone(), from: address, offer: Offer { ticket: "0".into(), ..offer } };
    assert!(hosts[1].session.call(forged).await.is_err());
    assert_eq!(hosts[1].state.spool.measure(&artifact).unwrap(), 0);
}

#[tokio::test]
async fn a_later_run_takes_a_kept_copy_unless_it_is_damaged() {
    let (hosts, relay, local) = relaying().await;
    let artifact = relay.bring(&hosts[0].session, local.path(), "a", |_, _| {}).await.unwrap();
    hosts[0].state.spool.keep(&artifact).unwrap();
    hosts[0].state.spool.clear();
    assert_eq!(install(&relay_between(&hosts), &hosts[1], local.path()).await.1.len(), 0);

    std::fs::write(hosts[0].state.spool.find(&artifact).unwrap(), vec![0; artifact.bytes as usize]).unwrap();
    assert_eq!(install(&relay_between(&hosts), &hosts[2], local.path()).await.1, [0]);
}

#[tokio::test]
async fn a_part_that_fills_the_disk_is_removed() {
    let (hosts, relay, local) = relaying().await;
    let (artifact, address, offer) = offered(&relay, &hosts[0], local.path()).await;
    let part = hosts[1].state.path("/var/lib/quorate/spool").join(&artifact.sha256);
    std::fs::create_dir_all(part.parent().unwrap()).unwrap();
    for is_relayed in [true, false] {
        std::os::unix::fs::symlink("/dev/full", &part).unwrap();
        let (session, artifact) = (&hosts[1].session, artifact.clone());
        let outcome = match is_relayed {
            true => session.call(FetchArtifact { artifact, from: address, offer: offer.clone() }).await,
            false => session.upload(local.path(), Destination::Spool(artifact), |_, _| {}).await,
        };
        assert!(outcome.unwrap_err().to_string().contains("No space left"));
        assert!(!part.is_symlink());
    }
}

#[tokio::test]
async fn a_relay_that_falls_silent_is_given_up_and_what_it_sent_stays() {
    use tokio::io::AsyncReadExt;

    let (hosts, relay, local) = relaying().await;
    let (artifact, address, offer) = offered(&relay, &hosts[0], local.path()).await;
    // Passes on so many of the relay's bytes, and then holds the connection open.
    let fetch = async |host: &Pair, passed: u64| {
        let listener = tokio::net::TcpListener::bind((address, 0)).await.unwrap();
        let (port, real) = (listener.local_addr().unwrap().port(), offer.port);
        tokio::spawn(async move {
            let (mut asked, mut answers) = listener.accept().await.unwrap().0.into_split();
            let (served, mut requests) = tokio::net::TcpStream::connect((address, real)).await.unwrap().into_split();
            let mut served = served.take(passed);
            tokio::join!(tokio::io::copy(&mut asked, &mut requests), tokio::io::copy(&mut served, &mut answers))
        });
        let request =
            FetchArtifact { artifact: artifact.clone(), from: address, offer: Offer { port, ..offer.clone() } };
        assert!(host.session.call(request).await.unwrap_err().to_string().contains("deadline"));
        host.state.spool.measure(&artifact).unwrap()
    };
    let held = tokio::join!(fetch(&hosts[1], 0), fetch(&hosts[2], CHUNK_BYTES as u64 * 3 / 2));
    assert_eq!(held, (0, CHUNK_BYTES as u64));
}
