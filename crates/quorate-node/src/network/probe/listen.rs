//! Temporary listeners on the ports that the cluster's servers will use.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use futures::future::select_all;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use quorate_model::base::NodeName;
use quorate_model::rpc::{Listeners, OpenListeners};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use super::wire::{self, Answer, GREETING, NONCE_BYTES, Wire};

/// For listeners whose run was interrupted before it closed them.
pub(super) const LIFETIME: Duration = Duration::from_secs(90);
/// Longer than any dialler's, which is the one to give the verdict.
const TIMEOUT: Duration = Duration::from_secs(15);
const BACKLOG: u32 = 4096;

/// The open listeners of this session, by token.
#[derive(Default)]
pub struct Registry(Mutex<HashMap<String, JoinHandle<()>>>);

impl Registry {
    pub fn open(&self, request: &OpenListeners) -> Result<Listeners> {
        let address = |port| SocketAddr::new(request.address, port);
        let spare = bind(address(0)).with_context(|| format!("cannot listen on {}", request.address))?;
        let spare_port = spare.local_addr()?.port();
        let (mut sockets, mut temporary) = (vec![spare], BTreeMap::new());
        for &port in &request.ports {
            let socket = match bind(address(port)) {
                Err(error) if error.kind() == ErrorKind::AddrInUse => None,
                other => Some(other.with_context(|| format!("cannot listen on {}", address(port)))?),
            };
            temporary.insert(port, socket.is_some());
            sockets.extend(socket);
        }
        let token = wire::nonce()?;
        let task = tokio::spawn(timeout(LIFETIME, serve(sockets, request.name.clone(), token.clone())).map(drop));
        self.0.lock().unwrap_or_else(PoisonError::into_inner).insert(token.clone(), task);
        Ok(Listeners { token, temporary, spare_port })
    }

    pub async fn close(&self, token: &str) {
        let task = self.0.lock().unwrap_or_else(PoisonError::into_inner).remove(token);
        if let Some(task) = task {
            task.abort();
            task.await.ok();
        }
    }
}

fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    // Without it, connections that linger in TIME_WAIT would keep the real server off its port.
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

/// One task holds every socket, so that all are closed when it ends.
async fn serve(sockets: Vec<TcpListener>, name: NodeName, token: String) {
    let mut conversations = FuturesUnordered::new();
    loop {
        let accept = select_all(sockets.iter().map(|socket| Box::pin(socket.accept())));
        tokio::select! {
            (accepted, ..) = accept => match accepted {
                Ok((stream, _)) => conversations.push(converse(stream, &name, &token)),
                // Out of descriptors: finishing a conversation frees one.
                Err(_) if !conversations.is_empty() => _ = conversations.next().await,
                Err(_) => sleep(Duration::from_millis(50)).await,
            },
            Some(_) = conversations.next() => {}
        }
    }
}

async fn converse(stream: TcpStream, name: &NodeName, token: &str) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let source = stream.peer_addr()?.ip().to_canonical();
    let mut wire = Wire { stream, deadline: TIMEOUT };
    // Real clients call too, when their server is down.
    if wire.read().await? != *GREETING {
        return Ok(());
    }
    let nonce = String::from_utf8_lossy(&wire.read::<NONCE_BYTES>().await?).into_owned();
    let answer = Answer { nonce, token: token.to_owned(), name: name.clone(), source };
    wire.write(GREETING).await?;
    wire.write_frame(&serde_json::to_vec(&answer)?).await?;
    wire.receive_large().await?;
    wire.send_large().await
}
