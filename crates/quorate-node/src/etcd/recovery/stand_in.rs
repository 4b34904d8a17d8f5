//! Blank members that take the place of dead ones, so that the survivor has a quorum.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use quorate_model::base::{Version, names};
use quorate_model::cluster::{Member, MemberId};
use quorate_model::observed::KeyPair;
use quorate_model::rpc::{ChangeMembers, MakeStandInKey, RunStandIns, StandInKey, StandIns, WatchStandIns};
use quorate_shared::atomic;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep};

use super::fence::{Firewall, Rules};
use super::process::{Launcher, Ports, Process};
use super::{WORK_DIR, journal, own_id, peer_port, sockets};
use crate::etcd::{data, local, membership};
use crate::sys::disk;
use crate::sys::state::HostState;

/// A helper serves one session, so these are the session's.
static RUNNING: Mutex<BTreeMap<MemberId, Process>> = Mutex::const_new(BTreeMap::new());

/// etcd's upper limit. It keeps a stand-in from campaigning while it knows only the start of the log, where the
/// member that it stands for may have been the only voter.
const ELECTION_TIMEOUT_MS: u32 = 50_000;

/// One question needs a quorum, so the survivor answers it only after its request timeout: 7 s by default.
const QUESTIONING: Duration = Duration::from_secs(40);

fn key_pair() -> KeyPair {
    KeyPair::at(&format!("{WORK_DIR}/peer"))
}

pub fn make_key(state: &HostState, request: MakeStandInKey) -> Result<StandInKey> {
    journal::unfinished(state)?;
    data::own_private_tree(state, WORK_DIR)?;
    let key = rcgen::KeyPair::generate()?;
    atomic::write(&state.path(&key_pair().key), key.serialize_pem().as_bytes(), 0o600)?;
    let mut addresses = local::addresses(state, &local::require(state)?)?.certified();
    for peer in sockets(&request.members) {
        addresses.extend([peer.ip()].into_iter().chain(source_towards(peer)));
    }
    Ok(StandInKey { public_key: key.public_key_pem(), addresses })
}

/// Asks the routing table. Nothing is sent.
fn source_towards(peer: SocketAddr) -> Option<IpAddr> {
    let any: IpAddr = if peer.is_ipv6() { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect(peer).ok()?;
    socket.local_addr().ok().map(|local| local.ip())
}

pub async fn run(state: Arc<HostState>, request: RunStandIns) -> Result<()> {
    journal::unfinished(&state)?;
    stop(&state).await?;
    atomic::write(&state.path(&key_pair().certificate), request.certificate.as_bytes(), 0o600)?;
    let survivor = local::require(&state)?;
    let (own, addresses, port) = (own_id(&state)?, local::addresses(&state, &survivor)?, peer_port(&survivor));
    let others = || request.members.iter().filter(|member| member.id != own);

    let mut rules = Rules { port: Some(port), refused: sockets(others()).collect(), redirects: Vec::new() };
    if addresses.nat {
        // The way out and back in is shut like any other.
        rules.redirects.push((SocketAddr::new(addresses.advertise, port), SocketAddr::new(addresses.address, port)));
    }
    let firewall = Firewall::find(addresses.address).await.context("neither nft nor iptables works")?;
    firewall.raise(&rules).await?;

    let (launcher, v6) = (Launcher::of(&state, &survivor).await?, addresses.address.is_ipv6());
    for member in others().filter(|member| request.stand_for.contains(&member.id)) {
        let ports = Ports::reserve(if v6 { Ipv6Addr::LOCALHOST.into() } else { Ipv4Addr::LOCALHOST.into() })?;
        let local = ports.peer()?;
        rules.redirects.extend(sockets([member]).filter(|peer| peer.is_ipv6() == v6).map(|peer| (peer, local)));
        let folder = folder(&state, member.id);
        fs::create_dir_all(&folder).with_context(|| format!("cannot create {}", folder.display()))?;
        let mut flags = flags(member, &request.members, launcher.version)?;
        flags.push(format!("--data-dir={}", folder.join("data").display()));
        let process =
            Process::spawn(&state, &launcher, ports, (Some(&key_pair()), "127.0.0.1"), folder.join("log"), &flags)?;
        RUNNING.lock().await.insert(member.id, process);
    }
    // A starting member questions all its peers before it answers any. So stand-ins that could reach each other
    // would wait for each other, and they get their addresses only once each has begun its log.
    let deadline = Instant::now() + QUESTIONING;
    let is_starting = |(&id, process): (&MemberId, &mut Process)| {
        process.is_running() && !folder(&state, id).join("data/member/wal").exists()
    };
    while RUNNING.lock().await.iter_mut().any(is_starting) && Instant::now() < deadline {
        sleep(Duration::from_millis(50)).await;
    }
    firewall.raise(&rules).await
}

fn folder(state: &HostState, id: MemberId) -> PathBuf {
    state.path(&format!("{WORK_DIR}/members/{id}"))
}

/// It learns its ID from the survivor, by its peer URL.
fn flags(member: &Member, members: &[Member], version: Version) -> Result<Vec<String>> {
    let name = if names::is_dns_name(&member.name) { &member.name } else { "stand-in" };
    let urls: Vec<&str> = member.peer_urls.iter().map(|url| url.as_str()).collect();
    let stage = if version < Version::new(3, 6, 0) { "experimental-" } else { "" };
    Ok(vec![
        format!("--name={name}"),
        format!("--initial-advertise-peer-urls={}", urls.join(",")),
        format!("--initial-cluster={}", membership::initial_cluster(member.id, name, members)?),
        "--initial-cluster-state=existing".to_owned(),
        format!("--election-timeout={ELECTION_TIMEOUT_MS}"),
        "--initial-election-tick-advance=false".to_owned(),
        "--pre-vote=true".to_owned(),
        // With the dead member's network gone, the survivor may dial from an address that its certificate lacks.
        format!("--{stage}peer-skip-client-san-verification"),
    ])
}

pub async fn watch(state: Arc<HostState>, _: WatchStandIns) -> Result<StandIns> {
    journal::unfinished(&state)?;
    let own = own_id(&state)?;
    let (mut running, mut complaints) = (BTreeSet::new(), Vec::new());
    for (&id, process) in RUNNING.lock().await.iter_mut() {
        complaints.extend(process.complaints());
        if !process.is_running() {
            continue;
        }
        running.insert(id);
        if process.client.status(Duration::from_millis(200)).await.is_ok_and(|status| status.leader == Some(id)) {
            complaints.extend(process.client.change(ChangeMembers::MoveLeader(own)).await.err().map(|e| e.to_string()));
        }
    }
    // Without the log, whose files have their full size from the start.
    let received = |&id| data::size(&folder(&state, id).join("data/member/snap"));
    let data_bytes = running.iter().map(received).sum();
    complaints.dedup();
    Ok(StandIns { running, data_bytes, complaints })
}

/// Ends the stand-ins, and removes their data.
pub async fn stop(state: &HostState) -> Result<()> {
    for process in std::mem::take(&mut *RUNNING.lock().await).into_values() {
        process.kill().await;
    }
    let folder = format!("{WORK_DIR}/members");
    disk::unless_absent(fs::remove_dir_all(state.path(&folder))).with_context(|| format!("cannot remove {folder}"))
}
