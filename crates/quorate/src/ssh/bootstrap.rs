//! The conversation with a host's shell that leads from a login to a running helper.
//!
//! Each side waits for the other before it goes on, so a shell that reads ahead swallows nothing meant for sudo or the
//! helper. Answers are lines that start with `quorate:`; any other output is a profile's noise.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use quorate_model::base::{Arch, STATE_DIR, Secret};
use quorate_model::rpc::OfferHelper;
use tokio::io::AsyncWriteExt;
use tokio::sync::{OnceCell, Semaphore};
use tokio::time::timeout;

use super::failure::Failure;
use super::helper_program::HelperProgram;
use super::process::{Process, Streams, read_line};
use super::session::WeakSession;
use super::sudo;
use super::tree::{Tree, Turn};

const LOOK: &str = concat!(
    r#"PATH=$PATH:/usr/bin:/bin; printf '\nquorate:%s %s %s %s\n' "$(uname -sm)" "$(id -u)" "#,
    r#""$([ -d /run/systemd/system ] && echo yes || echo no)" "$(command -v sudo >/dev/null && echo yes || echo no)""#,
);
/// How long any one answer or write may take.
pub const TIMEOUT: Duration = Duration::from_secs(30);

pub struct Shell {
    pub process: Process,
    pub streams: Streams,
    partial_line: Vec<u8>,
}

pub struct System {
    pub arch: Arch,
    is_root: bool,
}

pub type HelperTree = Tree<HelperSource>;

/// A host that runs the helper. It listens only once another needs it.
#[derive(Clone)]
pub struct HelperSource(WeakSession, Arc<OnceCell<Option<String>>>);

impl HelperSource {
    pub fn new(session: WeakSession) -> Self {
        Self(session, Arc::default())
    }

    /// The line that tells a shell where to fetch it.
    async fn offer(&self) -> Option<&str> {
        let ask = async || {
            let (place, ticket) =
                timeout(Duration::from_secs(5), self.0.upgrade()?.call(OfferHelper)).await.ok()?.ok()?;
            // Any host may have said this.
            let is_plain = ticket.len() <= 64 && ticket.chars().all(|letter| letter.is_ascii_hexdigit());
            is_plain.then(|| format!("{} {} {ticket}", place.ip(), place.port()))
        };
        self.1.get_or_init(ask).await.as_deref()
    }
}

enum Heard {
    Answer(String),
    PasswordPrompt,
}

impl Shell {
    pub fn new((process, streams): (Process, Streams)) -> Self {
        Self { process, streams, partial_line: Vec::new() }
    }

    /// Waits for the login, and finds out whether the host can run a helper.
    pub async fn look(&mut self, deadline: Duration) -> Result<System, Failure> {
        self.say(LOOK).await;
        let Some(Heard::Answer(answer)) = self.hear(deadline).await? else { return Err(Failure::Login) };
        // From here on, a banner can be mistaken for nothing.
        self.process.transcript.take();
        let [kernel, machine, uid, systemd, sudo] = answer.split(' ').collect::<Vec<_>>()[..] else {
            return Err(Failure::Unsupported(answer));
        };
        match Arch::from_machine(machine).filter(|_| kernel == "Linux") {
            None => Err(Failure::Unsupported(format!("{kernel} on {machine}"))),
            Some(_) if systemd != "yes" => Err(Failure::NoSystemd),
            Some(_) if uid != "0" && sudo != "yes" => Err(Failure::NoSudo),
            Some(arch) => Ok(System { arch, is_root: uid == "0" }),
        }
    }

    /// Starts the script that starts the helper. `password` is awaited only if sudo asks.
    pub async fn become_root(
        &mut self,
        system: &System,
        helper: &HelperProgram,
        reuse: bool,
        password: impl Future<Output = Option<&Secret>>,
    ) -> Result<(), Failure> {
        self.say(&start_command(system, helper, reuse)).await;
        let mut password = Some(password);
        loop {
            match self.hear(TIMEOUT).await? {
                Some(Heard::Answer(_)) => return Ok(()),
                Some(Heard::PasswordPrompt) => {
                    let password = password.take().ok_or(Failure::WrongPassword)?;
                    self.say(password.await.ok_or(Failure::NoPassword)?.expose()).await;
                }
                None if system.is_root => return Err(Failure::HelperFailed),
                None => return Err(Failure::SudoRefused),
            }
        }
    }

    /// Brings the helper unless the host has it, and gives the turn in which it came. The next output is the helper's own.
    /// `others` ends once the hosts that have it are in the tree.
    pub async fn provide<'a>(
        &mut self,
        helper: &HelperProgram,
        tree: &'a HelperTree,
        others: impl Future<Output = ()>,
        uploads: &Semaphore,
    ) -> Result<Option<Turn<'a, HelperSource>>, Failure> {
        let (mut turn, mut failed, mut others) = (None::<Turn<_>>, BTreeSet::new(), Some(others));
        loop {
            // On a slow link, megabytes may still be on their way after the last write.
            match self.hear(if turn.is_some() { TIMEOUT * 4 } else { TIMEOUT }).await? {
                Some(Heard::Answer(answer)) if answer == "start" => return Ok(turn),
                Some(Heard::Answer(answer)) if answer == "noexec" => return Err(Failure::NoExec),
                Some(Heard::Answer(answer)) if answer == "send" => {}
                _ => return Err(Failure::HelperFailed),
            }
            if let Some(others) = others.take() {
                others.await;
            }
            if let Some(last) = turn.take() {
                failed.insert(last.relay.as_ref().ok_or(Failure::HelperFailed)?.0.clone());
            }
            loop {
                drop(turn.take());
                let Some((name, source)) = &turn.insert(tree.turn(&failed).await).relay else {
                    let _turn = uploads.acquire().await;
                    break self.send(helper).await?;
                };
                if let Some(line) = source.offer().await {
                    break self.say(line).await;
                }
                failed.insert(name.clone());
            }
        }
    }

    async fn send(&mut self, helper: &HelperProgram) -> Result<(), Failure> {
        let unreadable = |error| Failure::HelperMissing(vec![format!("{}: {error}", helper.path.display())]);
        let mut rest = helper.packed().await.map_err(unreadable)?;
        self.say(&rest.len().to_string()).await;
        while !rest.is_empty() {
            let written = timeout(TIMEOUT, self.streams.input.write(rest)).await;
            rest = &rest[written.map_err(|_| Failure::Stalled(TIMEOUT))?.map_err(|_| Failure::HelperFailed)?..];
        }
        Ok(())
    }

    async fn say(&mut self, line: &str) {
        // If ssh has gone, the missing answer shows it.
        self.streams.input.write_all(format!("{line}\n").as_bytes()).await.ok();
    }

    /// `None` when the connection has closed.
    async fn hear(&mut self, deadline: Duration) -> Result<Option<Heard>, Failure> {
        let listen = async {
            loop {
                let line = tokio::select! {
                    line = read_line(&mut self.streams.output, &mut self.partial_line) => line?,
                    () = self.process.password_wanted.notified() => return Some(Heard::PasswordPrompt),
                };
                match line.strip_prefix("quorate:") {
                    Some(answer) => return Some(Heard::Answer(answer.trim().replace(char::is_control, ""))),
                    None => self.process.transcript.add(&line),
                }
            }
        };
        timeout(deadline, listen).await.map_err(|_| Failure::Stalled(deadline))
    }
}

fn start_command(system: &System, helper: &HelperProgram, reuse: bool) -> String {
    let statements = include_str!("start_helper.sh").lines().map(str::trim).filter(|line| !line.starts_with('#'));
    let script = statements.collect::<Vec<_>>().join(" ").replace('\'', r"'\''");
    let sudo = if system.is_root { String::new() } else { format!("sudo -S -p '{}\n' --", sudo::PROMPT) };
    let (sha256, bytes, cache) = (&helper.sha256, helper.bytes, if reuse { "reuse" } else { "replace" });
    // In C's locale, sudo's refusals can be told apart.
    format!(
        r#"LC_ALL=C; export LC_ALL; exec {sudo} /bin/sh -c '{script}' quorate {STATE_DIR} {sha256} {bytes} {cache} "$SSH_CONNECTION""#
    )
}
