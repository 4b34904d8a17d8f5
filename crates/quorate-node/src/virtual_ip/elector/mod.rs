//! Holds the built-in virtual IP when the election says so.

mod store;

use std::convert::Infallible;
use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result};
use quorate_model::base::NodeName;
use quorate_model::stored::{Candidacy, Config};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use self::store::Store;
use crate::sys::api::Clients;
use crate::sys::health;
use crate::sys::health::Health;
use crate::sys::log::{Trouble, say};
use crate::sys::state::HostState;
use crate::virtual_ip::HAND_OVER;
use crate::virtual_ip::address::Addresses;
use crate::virtual_ip::election::{Act, Election, Outcome};
use crate::virtual_ip::neighbours::Card;

/// With the others' look at etcd, this is what a dying API server costs its clients.
const CHECK_EVERY: Duration = Duration::from_millis(250);
const TICK: Duration = Duration::from_millis(100);
/// The first few renewals announce the address, since a frame may be lost, and then every fifth.
const FIRST_ANNOUNCEMENTS: u32 = 4;
const ANNOUNCE_EVERY: u32 = 5;

#[derive(Clone, PartialEq)]
struct Role {
    candidacy: Candidacy,
    node: NodeName,
    server: SocketAddr,
}

impl Role {
    fn of(config: &watch::Receiver<Option<Config>>) -> Option<Self> {
        let config = config.borrow();
        let config = config.as_ref()?;
        Some(Self {
            candidacy: config.virtual_ip.clone()?,
            node: config.node.clone(),
            server: config.own_server?.local,
        })
    }
}

/// Returns after `stop`, once the address is given up.
pub async fn run(
    host: &HostState,
    mut config: watch::Receiver<Option<Config>>,
    clients: watch::Receiver<Clients>,
    stop: &CancellationToken,
) {
    let mut trouble = Trouble::about("virtual IP");
    while !stop.is_cancelled() {
        let Some(role) = Role::of(&config) else {
            stop.run_until_cancelled(config.changed()).await;
            continue;
        };
        let Some(addresses) = trouble.check(Addresses::open()) else {
            sleep(CHECK_EVERY).await;
            continue;
        };
        let (report, fit) = watch::channel(false);
        let is_over = || stop.is_cancelled() || Role::of(&config).as_ref() != Some(&role);
        tokio::select! {
            () = stand(host, &role, &addresses, fit, is_over) => {}
            never = check_fitness(&role, &addresses, &clients, report) => match never {},
        }
    }
}

async fn check_fitness(
    role: &Role,
    addresses: &Addresses,
    clients: &watch::Receiver<Clients>,
    report: watch::Sender<bool>,
) -> Infallible {
    let Candidacy { address, interface, .. } = &role.candidacy;
    let mut trouble = Trouble::about(format!("standing for {address}"));
    loop {
        let clients = clients.borrow().clone();
        let mut health = health::check(role.server, &clients).await.0;
        // A kept connection may just have been closed.
        if health == Health::Unknown {
            health = health::check(role.server, &clients).await.0;
        }
        let fitness = match health {
            Health::Ready if addresses.is_connected(interface).await => Ok(()),
            Health::Ready => Err(anyhow::anyhow!("{interface} is down")),
            other => Err(anyhow::anyhow!("the host's API server is {other}")),
        };
        let fit = trouble.check(fitness).is_some();
        report.send_if_modified(|known| std::mem::replace(known, fit) != fit);
        sleep(CHECK_EVERY).await;
    }
}

async fn stand(
    host: &HostState,
    role: &Role,
    addresses: &Addresses,
    mut fit: watch::Receiver<bool>,
    is_over: impl Fn() -> bool,
) {
    let (address, start) = (role.candidacy.address, Instant::now());
    let (mut election, mut store) = (Election::default(), Store::new(host, &role.candidacy, &role.node));
    let mut interface = Interface { name: &role.candidacy.interface, address, addresses, card: None, renewals: 0 };
    let mut etcd_trouble = Trouble::about(format!("electing the holder of {address}"));
    let mut kernel_trouble = Trouble::about(format!("holding {address}"));
    let mut held = false;
    loop {
        if fs::remove_file(host.path(HAND_OVER)).is_ok() {
            say(format_args!("virtual IP {address}: handing over"));
            election.stand_aside(start.elapsed());
        }
        let holds = election.has_address(start.elapsed());
        if std::mem::replace(&mut held, holds) != holds {
            say(format_args!("virtual IP {address}: {}", if holds { "held here" } else { "no longer held here" }));
        }
        if !holds {
            interface.renewals = 0;
        }
        let is_over = is_over();
        if is_over && election.is_idle() {
            return;
        }
        let stands = *fit.borrow_and_update() && !is_over;
        let act = election.next(start.elapsed(), stands);
        let done = |()| Outcome::Done;
        let outcome = match act {
            Act::Wait(time) => {
                tokio::time::timeout(time.min(TICK), fit.changed()).await.ok();
                continue;
            }
            Act::Raise(seconds) => kernel_trouble.check(interface.raise(seconds).await).map(done),
            Act::Withdraw => kernel_trouble.check(addresses.withdraw(address).await).map(done),
            Act::Look => etcd_trouble.check(store.look().await),
            Act::Grant => etcd_trouble.check(store.grant().await),
            Act::Claim(lease, revision) => etcd_trouble.check(store.claim(lease, revision).await),
            Act::Renew(lease) => etcd_trouble.check(store.renew(lease).await),
            Act::Revoke(lease) => etcd_trouble.check(store.revoke(lease).await),
        };
        election.ended(start.elapsed(), outcome.unwrap_or(Outcome::Failed));
        if matches!(act, Act::Raise(_)) && election.has_address(start.elapsed()) {
            kernel_trouble.check(interface.announce());
        }
    }
}

struct Interface<'a> {
    name: &'a str,
    address: IpAddr,
    addresses: &'a Addresses,
    card: Option<Card>,
    /// Since the address came to this host.
    renewals: u32,
}

impl Interface<'_> {
    async fn raise(&mut self, seconds: u32) -> Result<()> {
        // The interface may have been made anew, with another index or hardware address.
        let card = match self.card.take().filter(|_| self.renewals > 0) {
            Some(card) => card,
            None => Card::open(self.name, 0)?.with_context(|| format!("{} has no ARP", self.name))?,
        };
        self.addresses.raise(card.index, self.address, seconds).await?;
        self.card = Some(card);
        Ok(())
    }

    fn announce(&mut self) -> Result<()> {
        let is_due = self.renewals < FIRST_ANNOUNCEMENTS || self.renewals.is_multiple_of(ANNOUNCE_EVERY);
        self.renewals = self.renewals.saturating_add(1);
        self.card.iter().filter(|_| is_due).try_for_each(|card| card.announce(self.address))
    }
}
