//! Notices that a firewall's reload has swept tables away.

use crate::sys::awaitable;
use std::convert::Infallible;
use std::os::fd::AsRawFd;
use std::time::Duration;

use anyhow::Result;
use nix::errno::Errno;
use nix::sys::socket::{AddressFamily, MsgFlags, NetlinkAddr, SockFlag, SockProtocol, SockType, bind, recv, socket};
use quorate_shared::command::run;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::runtime::containers;
use crate::sys::log::{Trouble, say};
use crate::sys::state::HostState;

/// For what deletes no table: a flushed chain, or a changed policy.
const LOOK_EVERY: Duration = Duration::from_secs(10);
const NFTABLES_GROUP: u32 = 1 << 6;
/// The type of a message: the subsystem of nftables, and its `DELTABLE`.
const TABLE_DELETED: u16 = 10 << 8 | 2;

/// Tells `suspect` at once when a table is deleted, and now and then in any case.
pub async fn watch(suspect: &watch::Sender<()>) -> Infallible {
    let mut trouble = Trouble::about("watching nftables");
    loop {
        let listen = async {
            trouble.check(listen(suspect).await);
            std::future::pending::<()>().await;
        };
        timeout(LOOK_EVERY, listen).await.ok();
        suspect.send_replace(());
    }
}

async fn listen(suspect: &watch::Sender<()>) -> Result<Infallible> {
    let flags = SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC;
    let events = awaitable(socket(AddressFamily::Netlink, SockType::Raw, flags, SockProtocol::NetlinkNetFilter)?)?;
    bind(events.as_raw_fd(), &NetlinkAddr::new(0, NFTABLES_GROUP))?;
    let mut buffer = vec![0; 1 << 16];
    loop {
        let mut ready = events.readable().await?;
        match recv(events.as_raw_fd(), &mut buffer, MsgFlags::empty()) {
            Err(Errno::EAGAIN) => ready.clear_ready(),
            Ok(length) if !deletes_table(&buffer[..length]) => {}
            // Many events at once overrun the socket, and a reload makes many.
            Ok(_) | Err(Errno::ENOBUFS) => suspect.send_replace(()),
            Err(error) => return Err(error.into()),
        }
    }
}

fn deletes_table(mut messages: &[u8]) -> bool {
    while let &[a, b, c, d, low, high, ..] = messages {
        if u16::from_ne_bytes([low, high]) == TABLE_DELETED {
            return true;
        }
        messages =
            messages.get((u32::from_ne_bytes([a, b, c, d]) as usize).max(1).next_multiple_of(4)..).unwrap_or_default();
    }
    false
}

/// In nftables mode, kube-proxy does not miss its table until a Service changes. It writes all anew when it starts.
pub async fn revive_kube_proxy(host: &HostState, mut suspect: watch::Receiver<()>) -> Infallible {
    let (mut trouble, mut had_table) = (Trouble::about("kube-proxy"), false);
    loop {
        if let Ok(tables) = run("nft", &["list", "tables"]).await {
            let has_table = tables.contains(" kube-proxy\n");
            if had_table && !has_table {
                say("kube-proxy: its table is gone, so it is restarted");
                trouble.check(containers::terminate(host, "kube-proxy"));
            }
            had_table = has_table;
        }
        suspect.changed().await.ok();
    }
}
