//! The helper: answers one operator's calls, as root, on the standard input and output of an SSH session.

mod server;

use std::io::{IsTerminal, stdin, stdout};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use quorate_shared::wire;
use quorate_shared::wire::Ended;
pub use server::Server;
use tokio::net::unix::pipe;
use tokio::runtime::Handle;
use tokio::signal::unix::{SignalKind, signal};

use crate::handlers;
use crate::sys::lock;
use crate::sys::state::HostState;

/// Serves until the connection closes or falls silent, then ends the process. Returns only if it cannot start.
pub async fn serve() -> Result<()> {
    ensure!(
        !stdin().is_terminal(),
        "`quorate helper` is what Quorate runs on hosts over SSH, and is not for use by hand"
    );
    let (input, output) = connection().context("standard input and output are neither pipes nor sockets")?;
    // Whatever else prints cannot garble a frame.
    nix::unistd::dup2_stdout(std::io::stderr())?;

    let (mut terminate, mut hang_up) = (signal(SignalKind::terminate())?, signal(SignalKind::hangup())?);
    let told_to_stop = async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = hang_up.recv() => {}
        }
    };
    let state = Arc::new(HostState::at("/"));
    let server = Server { state: state.clone(), router: handlers::all(), work: Handle::current() };
    let ended = wire::runtime()?.spawn(server.run(input, output, told_to_stop)).await?;

    // Exiting here stops blocking handlers too, which must not go on writing once the lock is free.
    state.spool.clear();
    lock::remove_file(&state);
    std::process::exit(i32::from(!matches!(ended, Ended::Closed)))
}

/// Standard input and output, which sshd makes of pipes or of sockets, served by the connection's own thread.
fn connection() -> Result<(pipe::Receiver, pipe::Sender)> {
    let _served_by = wire::runtime()?.enter();
    crate::sys::incoming::widen(stdin());
    let input = pipe::Receiver::from_owned_fd_unchecked(without_blocking(stdin())?)?;
    Ok((input, pipe::Sender::from_owned_fd_unchecked(without_blocking(stdout())?)?))
}

fn without_blocking(stream: impl AsFd) -> Result<OwnedFd> {
    let flags = OFlag::from_bits_retain(fcntl(&stream, FcntlArg::F_GETFL)?);
    fcntl(&stream, FcntlArg::F_SETFL(flags | OFlag::O_NONBLOCK))?;
    Ok(stream.as_fd().try_clone_to_owned()?)
}
