//! Forwards TCP connections from loopback to the API servers.

pub mod discovery;

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use anyhow::Context;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use quorate_model::base::BALANCED_SERVERS;
use quorate_shared::atomic;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::copy_bidirectional_with_sizes;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::sys::api::Clients;
use crate::sys::health;
use crate::sys::health::Health;
use crate::sys::log::{Trouble, say};
use crate::sys::state::HostState;

const CHECK_EVERY: Duration = Duration::from_secs(1);
const CHECK_WHILE_NONE_READY: Duration = Duration::from_millis(500);
const PUBLISH_EVERY: Duration = Duration::from_millis(250);
/// How long a connect may take before the next server is dialled as well.
const HEAD_START: Duration = Duration::from_millis(300);
/// The same, when the next one is not ready: a distant server is better than that.
const HEAD_START_OVER_UNREADY: Duration = Duration::from_secs(2);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// A frozen server's kernel keeps its connections open. Its clients must move before their Node's lease runs out.
const FROZEN_AFTER: Duration = Duration::from_secs(15);
/// Finds connections that a server forgot by rebooting, or that go to one which is no longer checked.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(10)).with_interval(Duration::from_secs(5)).with_retries(4);

const REQUEST_BUFFER_BYTES: usize = 16 << 10;
/// Lists are the bulk of the traffic.
const ANSWER_BUFFER_BYTES: usize = 64 << 10;

pub struct Balancer {
    pool: Arc<Mutex<Pool>>,
    clients: watch::Receiver<Clients>,
}

#[derive(Default)]
struct Pool {
    servers: BTreeMap<SocketAddr, Server>,
    own: Option<SocketAddr>,
    /// Whether any server was ready at the last check.
    ready: watch::Sender<bool>,
}

struct Server {
    health: Health,
    /// Cancelled to close the connections that are open now.
    connections: CancellationToken,
    monitor: AbortHandle,
}

impl Drop for Server {
    fn drop(&mut self) {
        self.monitor.abort();
    }
}

fn lock(pool: &Mutex<Pool>) -> MutexGuard<'_, Pool> {
    pool.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Balancer {
    pub fn new(clients: watch::Receiver<Clients>) -> Self {
        Self { pool: Arc::default(), clients }
    }

    /// Connections to a server that is left out stay open.
    pub fn set_servers(&self, addresses: &BTreeSet<SocketAddr>, own: Option<SocketAddr>) {
        let mut pool = lock(&self.pool);
        pool.own = own;
        for (address, _) in pool.servers.extract_if(.., |address, _| !addresses.contains(address)) {
            say(format_args!("API server {address}: forgotten"));
        }
        for &address in addresses {
            pool.servers.entry(address).or_insert_with(|| Server {
                health: Health::Unknown,
                connections: CancellationToken::new(),
                monitor: tokio::spawn(monitor(Arc::downgrade(&self.pool), address, self.clients.clone()))
                    .abort_handle(),
            });
        }
    }

    pub fn any_ready(&self) -> watch::Receiver<bool> {
        lock(&self.pool).ready.subscribe()
    }

    /// Closes the connections to a server whose cluster has gone on without it.
    pub fn cut_off(&self, address: SocketAddr) {
        lock(&self.pool).servers.get(&address).into_iter().for_each(|server| server.connections.cancel());
    }

    /// Keeps the ready servers in a file, so that a rolling change can wait until one is back.
    pub async fn publish(&self, host: &HostState) -> Infallible {
        let (path, mut published) = (host.path(BALANCED_SERVERS), None);
        let staged = atomic::staging_path(&path);
        loop {
            let backends = self.backends().into_iter();
            let ready: Vec<SocketAddr> =
                backends.filter(|(_, health)| *health == Health::Ready).map(|(at, _)| at).collect();
            // Not synced: a slow disk must not hold up connections, and it is written anew at each start.
            let write = || {
                std::fs::write(&staged, serde_json::json!(ready).to_string())
                    .and_then(|()| std::fs::rename(&staged, &path))
            };
            if published.as_ref() != Some(&ready) && write().is_ok() {
                published = Some(ready);
            }
            sleep(PUBLISH_EVERY).await;
        }
    }

    pub fn backends(&self) -> Vec<(SocketAddr, Health)> {
        lock(&self.pool).servers.iter().map(|(&address, server)| (address, server.health)).collect()
    }

    pub async fn serve(&self, listener: &TcpListener) -> Infallible {
        let mut trouble = Trouble::about("balancer");
        loop {
            match trouble.check(listener.accept().await.context("cannot accept a connection")) {
                Some((client, _)) => _ = tokio::spawn(forward(Arc::clone(&self.pool), client)),
                None => sleep(CHECK_WHILE_NONE_READY).await,
            }
        }
    }
}

impl Pool {
    fn any_ready(&self) -> bool {
        self.servers.values().any(|server| server.health == Health::Ready)
    }

    /// The healthiest first; among equals the host's own, then the others in a new random order.
    fn candidates(&self) -> Vec<(SocketAddr, Health)> {
        let shuffle = RandomState::new();
        let mut all: Vec<_> = self.servers.iter().map(|(&address, server)| (address, server.health)).collect();
        all.sort_by_key(|&(address, health)| (health, Some(address) != self.own, shuffle.hash_one(address)));
        all
    }

    fn record(&mut self, address: SocketAddr, health: Health, silent_for: Duration) {
        let give_up = health == Health::Dead || (silent_for >= FROZEN_AFTER && self.any_ready());
        if let Some(server) = self.servers.get_mut(&address) {
            server.health = health;
            if give_up {
                std::mem::take(&mut server.connections).cancel();
            }
        }
        self.ready.send_replace(self.any_ready());
    }
}

async fn monitor(pool: Weak<Mutex<Pool>>, address: SocketAddr, clients: watch::Receiver<Clients>) {
    let mut last = Health::Unknown;
    let mut last_reason = None;
    let mut last_heard = Instant::now();
    loop {
        let current = clients.borrow().clone();
        let (health, reason) = health::check(address, &current).await;
        if health != Health::Silent {
            last_heard = Instant::now();
        }
        if (health, &reason) != (last, &last_reason) {
            let why = reason.as_ref().map(|reason| format!(" ({reason})")).unwrap_or_default();
            say(format_args!("API server {address}: {health}{why}"));
            (last, last_reason) = (health, reason);
        }
        let Some(any_ready) = pool.upgrade().map(|pool| {
            let mut pool = lock(&pool);
            pool.record(address, health, last_heard.elapsed());
            pool.any_ready()
        }) else {
            return;
        };
        sleep(if any_ready { CHECK_EVERY } else { CHECK_WHILE_NONE_READY }).await;
    }
}

async fn forward(pool: Arc<Mutex<Pool>>, mut client: TcpStream) -> io::Result<()> {
    let candidates = lock(&pool).candidates();
    let Some((address, mut server)) = connect_any(&candidates).await else { return Ok(()) };
    let given_up = lock(&pool).servers.get(&address).map(|server| server.connections.clone()).unwrap_or_default();
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    SockRef::from(&server).set_tcp_keepalive(&KEEPALIVE)?;
    let copy = copy_bidirectional_with_sizes(&mut client, &mut server, REQUEST_BUFFER_BYTES, ANSWER_BUFFER_BYTES);
    if given_up.run_until_cancelled(copy).await.is_none() {
        // A reset, so that nothing still queued reaches the server if it comes back.
        SockRef::from(&server).set_linger(Some(Duration::ZERO))?;
    }
    Ok(())
}

/// Dials in order, moving on when an attempt fails or is slow. Slow attempts go on, and the first success wins.
async fn connect_any(candidates: &[(SocketAddr, Health)]) -> Option<(SocketAddr, TcpStream)> {
    let mut waiting = candidates.iter().copied().peekable();
    let mut attempts = FuturesUnordered::new();
    loop {
        let mut head_start = HEAD_START;
        if let Some((address, health)) = waiting.next() {
            attempts.push(async move { (address, timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await) });
            if health == Health::Ready && waiting.peek().is_some_and(|&(_, next)| next != Health::Ready) {
                head_start = HEAD_START_OVER_UNREADY;
            }
        }
        match timeout(head_start, attempts.next()).await {
            Ok(None) => return None,
            Ok(Some((address, Ok(Ok(stream))))) => return Some((address, stream)),
            Ok(Some(_)) | Err(_) => {}
        }
    }
}
