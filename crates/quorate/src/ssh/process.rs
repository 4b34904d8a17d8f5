//! One running `ssh`: its streams, and what it and the far end have said.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::process::Stdio;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use quorate_shared::wire;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::UnixStream;
use tokio::process::{Child, ChildStdout, Command};
use tokio::sync::Notify;
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::sudo;

const KEPT_LINES: usize = 60;
const LINE_BYTES: u64 = 4096;

pub struct Streams {
    pub input: UnixStream,
    pub output: BufReader<ChildStdout>,
}

/// Killed when dropped.
pub struct Process {
    child: Child,
    listener: JoinHandle<()>,
    pub transcript: Transcript,
    /// Signalled each time that sudo asks for the password.
    pub password_wanted: Arc<Notify>,
}

impl Process {
    /// Without `may_prompt`, neither this `ssh` nor one that it starts for a jump host can reach the terminal.
    pub fn spawn(mut command: Command, may_prompt: bool) -> io::Result<(Self, Streams)> {
        // Unlike a pipe, a socket wakes its writer only when much of it is free, and ssh reads little at a time.
        let (input, theirs) = std::os::unix::net::UnixStream::pair()?;
        input.set_nonblocking(true)?;
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
        #[allow(unsafe_code)]
        // SAFETY: `signal` and `setsid` are safe to call between fork and exec.
        unsafe {
            command.pre_exec(move || {
                // Ctrl-C must leave the sessions up, for the rollback that it starts.
                libc::signal(libc::SIGINT, libc::SIG_IGN);
                if !may_prompt {
                    libc::setsid();
                }
                Ok(())
            });
        }
        let _served_by = wire::runtime()?.enter();
        let mut child = command.spawn()?;
        let input = UnixStream::from_std(input)?;
        let (Some(output), Some(errors)) = (child.stdout.take(), child.stderr.take()) else {
            return Err(io::ErrorKind::BrokenPipe.into());
        };
        let (transcript, password_wanted) = (Transcript::default(), Arc::new(Notify::new()));
        let listener = tokio::spawn(listen(BufReader::new(errors), transcript.clone(), password_wanted.clone()));
        Ok((Self { child, listener, transcript, password_wanted }, Streams { input, output: BufReader::new(output) }))
    }

    /// Gives it `grace` to exit by itself, and returns all that it said.
    pub async fn finish(mut self, grace: Duration) -> Vec<String> {
        if timeout(grace, self.child.wait()).await.is_err() {
            self.child.kill().await.ok();
        }
        // A proxy command may keep standard error open for longer.
        timeout(Duration::from_millis(250), self.listener).await.ok();
        self.transcript.take()
    }
}

async fn listen(mut errors: impl AsyncBufRead + Unpin, transcript: Transcript, password_wanted: Arc<Notify>) {
    let mut partial = Vec::new();
    while let Some(line) = read_line(&mut errors, &mut partial).await {
        if line.contains(sudo::PROMPT) { password_wanted.notify_one() } else { transcript.add(&line) }
    }
}

/// A line of bounded length, or `None` at the end. `partial` keeps what a cancelled call has read.
pub async fn read_line(stream: &mut (impl AsyncBufRead + Unpin), partial: &mut Vec<u8>) -> Option<String> {
    stream.take(LINE_BYTES).read_until(b'\n', partial).await.ok()?;
    let line = std::mem::take(partial);
    (!line.is_empty()).then(|| String::from_utf8_lossy(&line).into_owned())
}

/// The latest lines, made safe to show on a terminal.
#[derive(Clone, Default)]
pub struct Transcript(Arc<Mutex<VecDeque<String>>>);

impl Transcript {
    pub fn add(&self, line: &str) {
        let line: String = line.trim().chars().filter(|letter| !letter.is_control()).take(240).collect();
        let mut lines = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if !line.is_empty() {
            lines.push_back(line);
        }
        if lines.len() > KEPT_LINES {
            lines.pop_front();
        }
    }

    pub fn take(&self) -> Vec<String> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).drain(..).collect()
    }
}
