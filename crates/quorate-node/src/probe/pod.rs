//! Listens, dials and resolves from inside a pod's network, so that the pod itself needs no program.

use std::fs::{self, File};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::sched::{CloneFlags, setns};
use quorate_core::rpc::diagnosis::{DialFromPod, ListenInPod, ResolveInPod};
use tokio::net::UdpSocket;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use super::dial;
use super::listen::{LIFETIME, Registry};
use crate::router::Router;

const QUERIES: usize = 3;
const ANSWER_WITHIN: Duration = Duration::from_millis(1500);

pub fn routes(router: &mut Router) {
    router.add(|_, ListenInPod { uid, listeners }| async move {
        inside(&process_of(&uid)?, LIFETIME, async move || Registry::default().open(&listeners)).await
    });
    router.add(|_, DialFromPod { uid, targets }| async move {
        inside(&process_of(&uid)?, Duration::ZERO, async move || Ok(dial::all(targets).await)).await
    });
    router.add(|_, ResolveInPod { uid }| async move {
        let process = process_of(&uid)?;
        let resolver =
            fs::read_to_string(process.join("root/etc/resolv.conf")).context("the pod has no resolver file")?;
        inside(&process, Duration::ZERO, async move || Ok(resolve(&resolver).await.err().map(|why| why.to_string())))
            .await
    });
}

/// The newest process in the pod's cgroup that is in a network of its own. The oldest is the sandbox's.
fn process_of(uid: &str) -> Result<PathBuf> {
    ensure!(uid.len() >= 32, "{uid:?} does not identify a pod");
    let network = |process: &Path| fs::metadata(process.join("ns/net")).map(|file| file.ino()).ok();
    let (own, names) =
        (network(Path::new("/proc/self")), [format!("pod{uid}"), format!("pod{}", uid.replace('-', "_"))]);
    let is_in_pod = |process: &PathBuf| {
        let cgroup = fs::read_to_string(process.join("cgroup")).unwrap_or_default();
        names.iter().any(|name| cgroup.contains(name)) && network(process).is_some_and(|its| Some(its) != own)
    };
    let processes = fs::read_dir("/proc")?.flatten().map(|entry| entry.path()).filter(is_in_pod);
    processes
        .max_by_key(|process| process.join("root/etc/resolv.conf").exists())
        .context("the pod has no process on this host")
}

/// Runs `work` on a thread of its own in the process's network. What it has spawned goes on for `linger`.
async fn inside<T: Send + 'static>(
    process: &Path,
    linger: Duration,
    work: impl AsyncFnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let network = File::open(process.join("ns/net")).context("the pod has ended")?;
    let (reply, replied) = oneshot::channel();
    std::thread::spawn(move || {
        let entered = setns(network, CloneFlags::CLONE_NEWNET).context("cannot enter the pod's network");
        match entered.and_then(|()| Ok(tokio::runtime::Builder::new_current_thread().enable_all().build()?)) {
            Ok(runtime) => runtime.block_on(async {
                reply.send(work().await).ok();
                sleep(linger).await;
            }),
            Err(error) => drop(reply.send(Err(error))),
        }
    });
    replied.await?
}

/// Asks the pod's first name server for the `kubernetes` Service.
async fn resolve(resolver: &str) -> Result<()> {
    let values = |key: &'static str| {
        resolver.lines().filter_map(move |line| line.strip_prefix(key)).flat_map(str::split_whitespace)
    };
    let server: IpAddr =
        values("nameserver").find_map(|address| address.parse().ok()).context("it has no name server")?;
    let domain =
        values("search").find(|domain| domain.starts_with("svc.")).context("the kubelet gives it no cluster DNS")?;
    let name = format!("kubernetes.default.{domain}");
    let any: IpAddr = if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    for _ in 0..QUERIES {
        // A new port each time, since a Service keeps sending one port's packets to the same server.
        let exchange = async {
            let (socket, mut answer) = (UdpSocket::bind(SocketAddr::new(any, 0)).await?, [0; 512]);
            socket.connect(SocketAddr::new(server, 53)).await?;
            socket.send(&query(&name, server.is_ipv6())).await?;
            socket.recv(&mut answer).await.map(|_| answer)
        };
        if let Ok(Ok(answer)) = timeout(ANSWER_WITHIN, exchange).await {
            let (code, answers) = (answer[3] & 0xf, u16::from_be_bytes([answer[6], answer[7]]));
            ensure!(code == 0 && answers > 0, "{server} has no address for {name} (response code {code})");
            return Ok(());
        }
    }
    bail!("{server} does not answer for {name}")
}

fn query(name: &str, for_ipv6: bool) -> Vec<u8> {
    // An identifier, the wish for recursion, and one question.
    let mut packet = vec![0x51, 0x44, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0];
    for label in name.split('.').filter(|label| !label.is_empty()) {
        packet.push(label.len().min(63) as u8);
        packet.extend(label.bytes().take(63));
    }
    packet.extend([0, 0, if for_ipv6 { 28 } else { 1 }, 0, 1]);
    packet
}
