//! Dials the other hosts and judges each path.
//!
//! A wrong refusal stops an operator's work, so a path fails only when two overlapping attempts do, and a transfer
//! fails only when it stands still right after the other end has shown that it is awake.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::pin::pin;
use std::time::Duration;

use futures::future::{Either, select};
use futures::{StreamExt, stream};
use quorate_model::rpc::{Dialled, Failure, Listeners, Target, Verdict};
use tokio::net::{TcpStream, lookup_host};
use tokio::time::{sleep, timeout};

use super::wire::{self, Answer, GREETING, Wire};

/// How long the first attempt may stand still. The second starts later and ends with it.
const TIMEOUT: Duration = Duration::from_millis(3400);
const SECOND_ATTEMPT_AFTER: Duration = Duration::from_millis(1300);
/// Kernels connect promptly under any load, but the answer needs the other helper to be scheduled.
const ANSWER_WITHIN: Duration = Duration::from_secs(6);
/// The spare port is often closed by a firewall, and each such probe waits this long.
const SPARE_WITHIN: Duration = Duration::from_millis(1500);
const GIVE_UP_AFTER: Duration = Duration::from_secs(30);
/// With up to three sockets each, this stays within the usual limit of 1024 descriptors.
const AT_ONCE: usize = 200;

pub async fn all(targets: Vec<Target>) -> Vec<Dialled> {
    let one = |(index, target): (usize, Target)| async move {
        (index, timeout(GIVE_UP_AFTER, dial(&target)).await.unwrap_or_else(|_| undecided("too slow to test")))
    };
    let dials = stream::iter(targets.into_iter().enumerate()).map(one);
    let mut results: Vec<_> = dials.buffer_unordered(AT_ONCE).collect().await;
    results.sort_by_key(|&(index, _)| index);
    results.into_iter().map(|(_, dialled)| dialled).collect()
}

async fn dial(target: &Target) -> Dialled {
    let resolved = timeout(TIMEOUT, lookup_host((target.host.as_str(), target.port))).await;
    let addresses: Vec<SocketAddr> = resolved.into_iter().flatten().flatten().collect();
    let Some(&address) = addresses.first() else { return not_connected(Failure::UnknownName) };
    let Some(listeners) = &target.listeners else { return twice(|deadline| knock(&addresses, deadline)).await };
    if listeners.temporary.get(&target.port) == Some(&true) {
        dial_temporary(address, listeners).await
    } else {
        dial_server(address, listeners).await
    }
}

async fn dial_temporary(address: SocketAddr, listeners: &Listeners) -> Dialled {
    let mut examined = pin!(twice(|deadline| examine(address, &listeners.token, deadline)));
    let mut spare = pin!(spare_connects(address.ip(), listeners));
    let (dialled, spare_connected) = match timeout(SECOND_ATTEMPT_AFTER, &mut examined).await {
        Ok(dialled) if dialled.verdict == Verdict::Passed => return dialled,
        Ok(dialled) => (dialled, spare.await),
        Err(_) => tokio::join!(examined, &mut spare),
    };
    with_spare(dialled, spare_connected)
}

/// A real server is only connected to. What that cannot show is tried on the spare port, which may well be blocked.
async fn dial_server(address: SocketAddr, listeners: &Listeners) -> Dialled {
    let on_spare = async {
        let spare = SocketAddr::new(address.ip(), listeners.spare_port);
        if !spare_connects(address.ip(), listeners).await {
            return None;
        }
        Some(twice(|deadline| examine(spare, &listeners.token, deadline)).await)
    };
    let addresses = [address];
    match tokio::join!(twice(|deadline| knock(&addresses, deadline)), on_spare) {
        (Dialled { verdict: Verdict::Passed, .. }, Some(examined))
            if matches!(examined.verdict, Verdict::Passed | Verdict::LargePacketsLost { .. }) =>
        {
            examined
        }
        (knocked, examined) => with_spare(knocked, examined.is_some()),
    }
}

async fn spare_connects(address: IpAddr, listeners: &Listeners) -> bool {
    connect(&[SocketAddr::new(address, listeners.spare_port)], SPARE_WITHIN).await.is_ok()
}

fn with_spare(mut dialled: Dialled, connected: bool) -> Dialled {
    if let Verdict::NotConnected { spare_connected, .. } = &mut dialled.verdict {
        *spare_connected = connected;
    }
    dialled
}

/// Starts a second attempt beside a slow first one. A new connection is free of the first one's back-off.
async fn twice<Attempt: Future<Output = Dialled>>(attempt: impl Fn(Duration) -> Attempt) -> Dialled {
    let mut first = pin!(attempt(TIMEOUT));
    if let Ok(dialled) = timeout(SECOND_ATTEMPT_AFTER, &mut first).await {
        if dialled.verdict == Verdict::Passed {
            return dialled;
        }
        sleep(Duration::from_millis(100)).await;
        return agree(dialled, attempt(TIMEOUT - SECOND_ATTEMPT_AFTER).await);
    }
    match select(first, pin!(attempt(TIMEOUT - SECOND_ATTEMPT_AFTER))).await {
        Either::Left((dialled, _)) | Either::Right((dialled, _)) if dialled.verdict == Verdict::Passed => dialled,
        Either::Left((dialled, other)) | Either::Right((dialled, other)) => agree(dialled, other.await),
    }
}

fn agree(one: Dialled, other: Dialled) -> Dialled {
    match (&one.verdict, &other.verdict) {
        (_, Verdict::Passed) => other,
        (Verdict::NotConnected { how: Failure::TimedOut, .. }, Verdict::NotConnected { .. }) => other,
        (a, b) if std::mem::discriminant(a) == std::mem::discriminant(b) => one,
        _ => undecided("two attempts failed in different ways"),
    }
}

async fn connect(addresses: &[SocketAddr], deadline: Duration) -> Result<TcpStream, Dialled> {
    let connected = timeout(deadline, TcpStream::connect(addresses)).await;
    connected.unwrap_or_else(|elapsed| Err(elapsed.into())).map_err(|error| match error.kind() {
        ErrorKind::TimedOut => not_connected(Failure::TimedOut),
        ErrorKind::ConnectionRefused | ErrorKind::ConnectionReset => not_connected(Failure::Refused),
        ErrorKind::HostUnreachable => not_connected(Failure::HostUnreachable),
        // A blackhole route gives "invalid argument".
        ErrorKind::NetworkUnreachable | ErrorKind::InvalidInput => not_connected(Failure::NoRoute),
        ErrorKind::PermissionDenied => not_connected(Failure::Denied),
        _ => undecided(error),
    })
}

async fn knock(addresses: &[SocketAddr], deadline: Duration) -> Dialled {
    match connect(addresses, deadline).await {
        Ok(stream) => Dialled { verdict: Verdict::Passed, source: stream.local_addr().ok().map(|own| own.ip()) },
        Err(failed) => failed,
    }
}

/// The whole exchange with a temporary listener.
async fn examine(address: SocketAddr, token: &str, deadline: Duration) -> Dialled {
    let mut wire = match connect(&[address], deadline).await {
        Ok(stream) => Wire { stream, deadline: ANSWER_WITHIN },
        Err(failed) => return failed,
    };
    let wrong_host = |name| Dialled { verdict: Verdict::WrongHost(name), source: None };
    let source = match greet(&mut wire).await {
        Ok(Some(answer)) if answer.token == token => answer.source,
        Ok(other) => return wrong_host(other.map(|answer| answer.name)),
        Err(error) => match error.kind() {
            ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => return wrong_host(None),
            ErrorKind::TimedOut => return undecided("connected, but nothing answered"),
            _ => return undecided(error),
        },
    };
    wire.deadline = deadline;
    let transfer = async {
        wire.send_large().await.map_err(|error| (error, false))?;
        wire.receive_large().await.map_err(|error| (error, true))
    };
    let verdict = match transfer.await {
        Ok(()) => Verdict::Passed,
        Err((error, returning)) if error.kind() == ErrorKind::TimedOut => Verdict::LargePacketsLost { returning },
        Err((error, _)) => Verdict::Undecided(error.to_string()),
    };
    Dialled { verdict, source: Some(source) }
}

/// `None` when what answers is not a listener of Quorate's.
async fn greet(wire: &mut Wire) -> io::Result<Option<Answer>> {
    let nonce = wire::nonce()?;
    wire.stream.set_nodelay(true)?;
    wire.write(&[GREETING, nonce.as_bytes()].concat()).await?;
    if wire.read().await? != *GREETING {
        return Ok(None);
    }
    Ok(serde_json::from_slice::<Answer>(&wire.read_frame().await?).ok().filter(|answer| answer.nonce == nonce))
}

fn not_connected(how: Failure) -> Dialled {
    Dialled { verdict: Verdict::NotConnected { how, spare_connected: false }, source: None }
}

fn undecided(why: impl ToString) -> Dialled {
    Dialled { verdict: Verdict::Undecided(why.to_string()), source: None }
}
