//! The daemon that runs on each host: the local balancer, the virtual IP, and the `direct` pod network.
//!
//! It starts before the API server, its own permissions and its Node exist, so every part waits for what it needs
//! and none of them gives up.

mod epoch;
mod metrics;
mod scheduler;
pub mod tasks;
#[cfg(test)]
pub(crate) mod tests;

use std::convert::Infallible;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::{FromRawFd, RawFd};
use std::{env, fs, process};

use anyhow::{Context, Result};
use quorate_model::base::{BALANCER_PORT, DAEMON_CONFIG};
use quorate_model::stored::{Config, REREAD_EVERY};
use socket2::Socket;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::balancer::Balancer;
use crate::network::{kube_proxy, pods};
use crate::sys::api::{Api, Clients, KeyFiles};
use crate::sys::log::Trouble;
use crate::sys::state::HostState;
use crate::virtual_ip::elector;

/// Runs until it is told to stop. Routes and rules stay, so that pods do not notice a restart.
pub async fn run() -> Result<()> {
    let listener = listener().await?;
    let mut terminate = signal(SignalKind::terminate())?;
    let stop = CancellationToken::new();
    let stopping = stop.clone();
    tokio::spawn(async move {
        terminate.recv().await;
        stopping.cancel();
    });
    serve(&HostState::at("/"), listener, &stop).await
}

/// A client with the daemon's certificate.
pub(crate) fn own_client(host: &HostState) -> Result<reqwest::Client> {
    let mut clients = Clients::default();
    clients.reload(&KeyFiles::read(host))?;
    clients.identified.context("the daemon has no certificate")
}

async fn listener() -> Result<TcpListener> {
    const FIRST_PASSED: RawFd = 3;
    let number = |name| env::var(name).ok().and_then(|text| text.parse::<u32>().ok());
    if number("LISTEN_PID") != Some(process::id()) || number("LISTEN_FDS").unwrap_or(0) == 0 {
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, BALANCER_PORT));
        return TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"));
    }
    // SAFETY: systemd says that it opened this descriptor for this very process, and nothing else here takes it.
    #[expect(unsafe_code)]
    let socket = unsafe { Socket::from_raw_fd(FIRST_PASSED) };
    let adopt = || {
        socket.set_cloexec(true)?;
        socket.set_nonblocking(true)?;
        TcpListener::from_std(socket.into())
    };
    adopt().context("cannot use the socket from systemd")
}

async fn serve(host: &HostState, listener: TcpListener, stop: &CancellationToken) -> Result<()> {
    let (config_sender, config) = watch::channel(None);
    let (clients_sender, clients) = watch::channel(Clients::default());
    let balancer = Balancer::new(clients.clone());
    let api = Api::new(listener.local_addr()?, clients.clone(), balancer.any_ready());
    // In order, so that the servers are known before the first waiting client is accepted.
    let never = tokio::select! {
           biased;
           never = reread(host, &config_sender, &clients_sender) => never,
           never = crate::balancer::discovery::run(host, &api, config.clone(), &balancer) => never,
           () = elector::run(host, config.clone(), clients, stop) => return Ok(()),
           never = balancer.serve(&listener) => never,
        never = serve_second_port(&balancer, config.clone()) => never,
           never = epoch::tell(host) => never,
           never = epoch::listen(host, config.clone()) => never,
           never = scheduler::back_up(host) => never,
           never = scheduler::renew(config.clone()) => never,
    never = scheduler::defragment(config.clone()) => never,
           never = metrics::run(host, config.clone(), &balancer) => never,
           never = pods::run(host, &api, config) => never,
        never = kube_proxy::watch(host) => never,
       };
    match never {}
}

async fn serve_second_port(balancer: &Balancer, mut config: watch::Receiver<Option<Config>>) -> Infallible {
    let (mut trouble, wanted) =
        (Trouble::about("the balancer's second port"), |config: &Option<Config>| config.as_ref()?.second_port);
    loop {
        let port = wanted(&config.borrow());
        let serve = async {
            let Some(port) = port else { return std::future::pending().await };
            match trouble.check(TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await.map_err(Into::into)) {
                Some(listener) => match balancer.serve(&listener).await {},
                None => sleep(REREAD_EVERY).await,
            }
        };
        tokio::select! {
            () = serve => {}
            Ok(_) = config.wait_for(|config| wanted(config) != port) => {}
        }
    }
}

/// Publishes the configuration and the keys whenever they change. A bad file leaves the last good one in force.
async fn reread(
    host: &HostState,
    config: &watch::Sender<Option<Config>>,
    clients: &watch::Sender<Clients>,
) -> Infallible {
    let mut config_trouble = Trouble::about(DAEMON_CONFIG);
    let mut key_trouble = Trouble::about("certificates");
    let mut loaded = None;
    loop {
        let read = || anyhow::Ok(Config::parse(&fs::read(host.path(DAEMON_CONFIG))?)?);
        if let Some(read) = config_trouble.check(read())
            && config.borrow().as_ref() != Some(&read)
        {
            config.send_replace(Some(read));
        }
        let files = KeyFiles::read(host);
        // A host with only etcd has no way to the API, and waits for none.
        let is_node =
            files.ca.is_some() || config.borrow().as_ref().is_none_or(|config| !config.api_servers.is_empty());
        if is_node && loaded.as_ref() != Some(&files) {
            clients.send_modify(|clients| _ = key_trouble.check(clients.reload(&files)));
            loaded = Some(files);
        }
        sleep(REREAD_EVERY).await;
    }
}
