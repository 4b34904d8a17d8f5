//! Watching an address that moves between control planes, and the faults that make it move.

use std::net::{IpAddr, SocketAddr, TcpStream, UdpSocket};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::world::World;
use crate::lab::{Host, Lab, OPERATOR};
use crate::process::eventually;

const SAMPLE_EVERY: Duration = Duration::from_millis(5);
const DIAL_EVERY: Duration = Duration::from_millis(20);
const DIAL_TIMEOUT: Duration = Duration::from_millis(50);

#[derive(Default)]
struct Seen {
    holders: Vec<Host>,
    samples: u64,
    overlaps: Vec<Vec<Host>>,
    /// When the client got through to port 6443.
    connections: Vec<Instant>,
}

/// A sampler of the hosts' addresses, and a client where the operator sits. They run until it is dropped.
pub struct Watched {
    address: IpAddr,
    seen: Arc<Mutex<Seen>>,
}

fn lock(seen: &Mutex<Seen>) -> MutexGuard<'_, Seen> {
    seen.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Watched {
    pub fn start(address: &str, hosts: &[Host]) -> Result<Self> {
        let (address, hosts): (IpAddr, _) = (address.parse()?, hosts.to_vec());
        let seen = Arc::<Mutex<Seen>>::default();
        let (sampler, client) = (Arc::downgrade(&seen), Arc::downgrade(&seen));
        std::thread::spawn(move || {
            // Only an address of the host's own can be bound, once it has any: while it is powered on, all can.
            let has = |host: &Host| {
                Lab::move_thread_to(Some(*host)).is_ok()
                    && UdpSocket::bind((OPERATOR, 0)).is_err()
                    && UdpSocket::bind((address, 0)).is_ok()
            };
            while let Some(seen) = sampler.upgrade() {
                let holders: Vec<Host> = hosts.iter().copied().filter(has).collect();
                // Hosts are asked in turn, so the first must still have it after the last was asked.
                let overlap = (holders.len() > 1 && has(&holders[0])).then(|| holders.clone());
                let mut seen = lock(&seen);
                (seen.holders, seen.samples) = (holders, seen.samples + 1);
                seen.overlaps.extend(overlap);
                drop(seen);
                sleep(SAMPLE_EVERY);
            }
        });
        std::thread::spawn(move || -> Result<()> {
            Lab::move_thread_to(None)?;
            while let Some(seen) = client.upgrade() {
                if TcpStream::connect_timeout(&SocketAddr::new(address, 6443), DIAL_TIMEOUT).is_ok() {
                    lock(&seen).connections.push(Instant::now());
                }
                sleep(DIAL_EVERY);
            }
            Ok(())
        });
        Ok(Self { address, seen })
    }

    /// As of a sample that begins after this call.
    pub fn holders(&self) -> Vec<Host> {
        let fresh = lock(&self.seen).samples + 2;
        while lock(&self.seen).samples < fresh {
            sleep(SAMPLE_EVERY);
        }
        lock(&self.seen).holders.clone()
    }

    /// Waits until exactly one host holds the address, other than `not`, and the client gets through.
    pub fn holder(&self, not: Option<Host>) -> Result<Host> {
        let holder = eventually(&format!("{} to settle", self.address), 30, || {
            let holders = self.holders();
            ensure!(holders.len() == 1 && Some(holders[0]) != not, "it is on {holders:?}");
            Ok(holders[0])
        })?;
        let since = Instant::now();
        eventually(&format!("{} to answer on {holder}", self.address), 10, || {
            lock(&self.seen).connections.last().filter(|last| **last > since).map(drop).context("it does not")
        })?;
        Ok(holder)
    }

    /// The client's longest time without a connection since `start`, in seconds, once `old` has lost the address.
    pub fn outage(&self, start: Instant, old: Host) -> Result<f64> {
        self.holder(Some(old))?;
        let seen = lock(&self.seen);
        let gaps = seen.connections.windows(2).filter(|pair| pair[1] > start);
        gaps.map(|pair| (pair[1] - pair[0]).as_secs_f64()).reduce(f64::max).context("the client never got through")
    }

    /// Gives the number of samples.
    pub fn never_had_two_holders(&self) -> Result<u64> {
        let seen = lock(&self.seen);
        let count = seen.overlaps.len();
        ensure!(count == 0, "{count} samples have two holders of {}, first {:?}", self.address, seen.overlaps[0]);
        Ok(seen.samples)
    }
}

pub fn signal_daemon(world: &World, host: Host, signal: &str) -> Result<()> {
    world.lab.sh(host, &format!("kill -{signal} $(systemctl show --property=MainPID --value quorate)")).map(drop)
}

pub fn kill_api_server(world: &World, host: Host) -> Result<()> {
    world.lab.sh(host, "kill -KILL $(pidof kube-apiserver)").map(drop)
}

pub fn make_etcd_leader(world: &World, host: Host) -> Result<()> {
    eventually(&format!("{host} to lead etcd"), 20, || {
        let leader = world.etcd(host).leader()?;
        if leader != host {
            world.etcd(leader).etcdctl(&format!("move-leader {:x}", world.etcd(leader).id_of(host)?))?;
        }
        Ok(())
    })
}

/// Waits until each of these hosts could take the address.
pub fn await_candidates(world: &World, hosts: &[Host]) -> Result<()> {
    for &host in hosts {
        let ready =
            "systemctl is-active quorate; curl --insecure --silent --fail --max-time 3 https://127.0.0.1:6443/readyz";
        eventually(&format!("{host}'s API server"), 120, || world.lab.sh(host, ready))?;
    }
    // A host that has just handed over stands aside for 2 s.
    sleep(Duration::from_secs(2));
    Ok(())
}
