//! Tells the epoch to whoever asks, and asks the other hosts for a newer one.

use std::convert::Infallible;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use anyhow::{Context, Result};
use quorate_model::base::EPOCH_PORT;
use quorate_model::stored::Config;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::etcd::epoch;
use crate::sys::log::{Trouble, say};
use crate::sys::state::HostState;

const ASK_EVERY: Duration = Duration::from_secs(1);
/// There may be thousands of workers, and a recovery tells those that it reaches.
const WORKERS_ASK_EVERY: Duration = Duration::from_secs(15);

pub async fn tell(host: &HostState) -> Infallible {
    let mut trouble = Trouble::about("telling the epoch");
    loop {
        trouble.check(serve(host).await);
        sleep(WORKERS_ASK_EVERY).await;
    }
}

/// It reads nothing, and what it writes is no secret.
async fn serve(host: &HostState) -> Result<Infallible> {
    let everywhere =
        [IpAddr::from(Ipv6Addr::UNSPECIFIED), Ipv4Addr::UNSPECIFIED.into()].map(|address| (address, EPOCH_PORT).into());
    let listener =
        TcpListener::bind(&everywhere[..]).await.with_context(|| format!("cannot listen on {EPOCH_PORT}"))?;
    loop {
        let (mut peer, _) = listener.accept().await?;
        if let Some(heard) = epoch::read(host) {
            let answer = serde_json::to_vec(&heard.signed)?;
            tokio::spawn(async move { timeout(ASK_EVERY, peer.write_all(&answer)).await });
        }
    }
}

pub async fn listen(host: &HostState, config: watch::Receiver<Option<Config>>) -> Infallible {
    let mut trouble = Trouble::about("hearing of epochs");
    loop {
        let (peers, is_worker) =
            config.borrow().as_ref().map(|own| (own.peers(), own.witnesses.is_empty())).unwrap_or_default();
        trouble.check(epoch::hear(host, peers).await).flatten().into_iter().for_each(say);
        sleep(if is_worker { WORKERS_ASK_EVERY } else { ASK_EVERY }).await;
    }
}
