//! Listens, dials and resolves from inside a pod's network, so that the pod itself needs no program.

use std::fs::{self, File};
use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, setns};
use quorate_model::rpc::{DialFromPod, Dialled, ListenInPod, Listeners, ResolveInPod};
use tokio::sync::oneshot;
use tokio::time::sleep;

use super::dial;
use super::listen::{LIFETIME, Registry};
use crate::sys::pods;

/// The newest process in the pod's cgroup that is in a network of its own. The oldest is the sandbox's.
fn process_of(uid: &str) -> Result<PathBuf> {
    let network = |process: &Path| fs::metadata(process.join("ns/net")).map(|file| file.ino()).ok();
    let own = network(Path::new("/proc/self"));
    let processes = pods::processes(uid)?.into_values();
    processes
        .filter(|process| network(process).is_some_and(|its| Some(its) != own))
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
    super::services::resolve(server, &format!("kubernetes.default.{domain}")).await
}

pub async fn listen(ListenInPod { uid, listeners }: ListenInPod) -> Result<Listeners> {
    inside(&process_of(&uid)?, LIFETIME, async move || Registry::default().open(&listeners)).await
}

pub async fn dial(DialFromPod { uid, targets }: DialFromPod) -> Result<Vec<Dialled>> {
    inside(&process_of(&uid)?, Duration::ZERO, async move || Ok(dial::all(targets).await)).await
}

/// Gives the reason if the pod's resolver fails.
pub async fn look_up(ResolveInPod { uid }: ResolveInPod) -> Result<Option<String>> {
    let process = process_of(&uid)?;
    let resolver = fs::read_to_string(process.join("root/etc/resolv.conf")).context("the pod has no resolver file")?;
    inside(&process, Duration::ZERO, async move || Ok(resolve(&resolver).await.err().map(|why| why.to_string()))).await
}
