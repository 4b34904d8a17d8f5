//! Opens sessions: limits how many start at once, and tries again where that can help.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::OnceCell;

use quorate_model::base::{Arch, Finding, NodeName};
use quorate_model::spec::Ssh;
use quorate_shared::wire::{self, Ended, Frame, Header, Receiver};
use tokio::sync::{Mutex, RwLock, RwLockReadGuard, Semaphore};

use super::bootstrap::{HelperSource, HelperTree, Shell, TIMEOUT};
use super::failure::{self, Failure, Refusal};
use super::helper_program::HelperProgram;
use super::login::Login;
use super::process::{Process, Streams};
use super::{Session, sudo};

const LOGINS: usize = 32;
/// By default sshd starts dropping connections when ten have not yet logged in.
const PROXIED_LOGINS: usize = 8;
const UPLOADS: usize = 12;
const RETRIES: u32 = 5;
const SILENCE_SECONDS: u32 = 10;
/// For an `ssh` that is ending anyway.
const GRACE: Duration = Duration::from_secs(2);
/// How long a host without the helper waits for one that has it.
const OTHER_LOGINS: Duration = Duration::from_secs(1);
const TIME_TO_TYPE: Duration = Duration::from_secs(600);

/// What a jump host said, if it refused the login.
type JumpRefusal = OnceCell<Option<Vec<String>>>;
type FoundHelper = Result<Arc<HelperProgram>, Vec<String>>;

pub struct Connector {
    ssh_config: Option<PathBuf>,
    artifacts_directory: Option<PathBuf>,
    cache: Option<PathBuf>,
    logins: Semaphore,
    proxied_logins: Semaphore,
    /// By proxy, what its jump host has said if it refuses a login that asks nothing.
    jump_hosts: Mutex<BTreeMap<String, Arc<JumpRefusal>>>,
    uploads: Arc<Semaphore>,
    trees: BTreeMap<Arch, HelperTree>,
    /// Read-locked by each login until it is known whether its host has the helper.
    undecided: RwLock<()>,
    helpers: Mutex<BTreeMap<Arch, FoundHelper>>,
    password: sudo::Password,
    /// Held by whoever may ask the user something.
    terminal: Mutex<()>,
}

#[derive(Clone, Copy)]
struct Approach {
    may_prompt: bool,
    reuse_helper: bool,
    /// How often sshd has dropped the connection.
    drops: u32,
}

impl Connector {
    pub fn new(ssh_config: Option<PathBuf>, artifacts_directory: Option<PathBuf>, cache: Option<PathBuf>) -> Self {
        Self {
            ssh_config,
            artifacts_directory,
            cache,
            logins: Semaphore::new(LOGINS),
            proxied_logins: Semaphore::new(PROXIED_LOGINS),
            jump_hosts: Mutex::default(),
            uploads: Arc::new(Semaphore::new(UPLOADS)),
            trees: [Arch::Amd64, Arch::Arm64].map(|arch| (arch, HelperTree::default())).into(),
            helpers: Mutex::default(),
            undecided: RwLock::default(),
            password: sudo::Password::default(),
            terminal: Mutex::default(),
        }
    }

    /// Safe to call for all hosts at once.
    pub async fn connect(&self, name: &NodeName, ssh: &Ssh) -> Result<Session, Finding> {
        let mut undecided = self.undecided.try_read().ok();
        let turn = self.logins.acquire().await;
        let login = Login::resolve(name, ssh, self.ssh_config.as_deref()).await;
        drop(turn);
        let login = login.map_err(|faults| failure::bad_settings(name, faults))?;
        // The first try asks nothing, so that hosts which need no answer do not wait their turn at the terminal.
        let mut approach = Approach { may_prompt: false, reuse_helper: true, drops: 0 };
        match self.jump_host_refuses(&login).await {
            Some(said) if !sudo::has_terminal() => return Err(Failure::Login.finding(name, &login, &said)),
            refusal => approach.may_prompt = refusal.is_some(),
        }
        loop {
            let (failure, said) = match self.attempt(name, &login, approach, undecided.take()).await {
                Ok(session) => return Ok(session),
                Err(failed) => failed,
            };
            match (&failure, Refusal::of(&said)) {
                (Failure::Login, Refusal::Dropped) if approach.drops < RETRIES => {
                    tokio::time::sleep(Duration::from_millis(100 << approach.drops)).await;
                    approach.drops += 1;
                }
                (Failure::Login, Refusal::UnknownKey | Refusal::Denied)
                    if !approach.may_prompt && sudo::has_terminal() =>
                {
                    approach.may_prompt = true;
                }
                (Failure::CachedHelperFailed, _) if approach.reuse_helper => approach.reuse_helper = false,
                _ => return Err(failure.finding(name, &login, &said)),
            }
        }
    }

    /// From 9.8 on, sshd shuts an address out after a few failed logins. So a jump host is tried once, and not for each host.
    async fn jump_host_refuses(&self, login: &Login) -> Option<Vec<String>> {
        let proxy = login.is_proxied().then(|| [login.setting("proxyjump"), login.setting("proxycommand")].concat())?;
        let known = self.jump_hosts.lock().await.entry(proxy).or_default().clone();
        let knock = async || {
            let mut shell = Shell::new(Process::spawn(login.command(false), false).ok()?);
            shell.look(login.connect_timeout()).await.err()?;
            let said = shell.process.finish(GRACE).await;
            // The host behind it has not been reached.
            let is_jumps =
                said.iter().any(|line| line.contains("_exchange_identification") || line.contains("closed by UNKNOWN"));
            (is_jumps && matches!(Refusal::of(&said), Refusal::Denied)).then_some(said)
        };
        known.get_or_init(knock).await.clone()
    }

    /// Gives `peer` the user and key with which `known` is reached, where the SSH configuration has none for it.
    pub async fn borrow_account(&self, name: &NodeName, known: &Ssh, peer: Ssh) -> Ssh {
        let (config, bare) = (self.ssh_config.as_deref(), Ssh { host: peer.host.clone(), ..Ssh::default() });
        let (Ok(known), Ok(own), Ok(stock)) = tokio::join!(
            Login::resolve(name, known, config),
            Login::resolve(name, &peer, config),
            Login::resolve(name, &bare, Some("/dev/null".as_ref())),
        ) else {
            return peer;
        };
        let borrow = |key: &str| {
            let is_unset = own.setting(key) == stock.setting(key) && known.setting(key) != stock.setting(key);
            is_unset.then(|| known.setting(key).to_owned())
        };
        Ssh { user: peer.user.or_else(|| borrow("user")), identity_file: borrow("identityfile"), ..peer }
    }

    /// Where a login connects to. `None` if it goes through a proxy, or its name does not resolve.
    pub async fn destination(&self, name: &NodeName, ssh: &Ssh) -> Option<SocketAddr> {
        let login = Login::resolve(name, ssh, self.ssh_config.as_deref()).await.ok().filter(|own| !own.is_proxied())?;
        let place = (login.setting("hostname").to_owned(), login.setting("port").parse::<u16>().ok()?);
        tokio::net::lookup_host(place).await.ok()?.next()
    }

    /// Fails with what ssh and the host said.
    async fn attempt(
        &self,
        name: &NodeName,
        login: &Login,
        approach: Approach,
        mut undecided: Option<RwLockReadGuard<'_, ()>>,
    ) -> Result<Session, (Failure, Vec<String>)> {
        let cannot_start = |error: std::io::Error| (Failure::Login, vec![format!("cannot run ssh: {error}")]);
        let runtime = wire::runtime().map_err(cannot_start)?;
        let terminal = if approach.may_prompt { Some(self.terminal.lock().await) } else { None };
        // Each drop doubles the room that a login takes, until it is alone at the jump host.
        let room = (1 << approach.drops).min(PROXIED_LOGINS as u32);
        let turn = if login.is_proxied() { &self.proxied_logins } else { &self.logins }.acquire_many(room).await;
        let spawned = Process::spawn(login.command(approach.may_prompt), approach.may_prompt);
        let mut shell = Shell::new(spawned.map_err(cannot_start)?);

        let started = async {
            let system =
                shell.look(if approach.may_prompt { TIME_TO_TYPE } else { login.connect_timeout() + TIMEOUT }).await;
            drop((terminal, turn));
            let system = system?;
            let helper = self.helper_for(system.arch).await.map_err(Failure::HelperMissing)?;
            let account = format!("{}@{name}", login.user());
            let password = self.password.get(&account, &self.terminal);
            shell.become_root(&system, &helper, approach.reuse_helper, password).await?;
            let tree = &self.trees[&system.arch];
            let others = async {
                drop(undecided.take());
                if tree.is_bare() {
                    tokio::time::timeout(OTHER_LOGINS, self.undecided.write()).await.ok();
                }
            };
            Ok((tree, shell.provide(&helper, tree, others, &self.uploads).await?))
        };
        let started = started.await;
        let Shell { process, streams: Streams { input, output }, .. } = shell;
        let mut receiver = Receiver::new(output, SILENCE_SECONDS);
        let failure = match started {
            Err(failure) => failure,
            Ok((tree, turn)) => match receiver.next().await {
                Ok(Frame { header: Header::Hello { version }, .. }) if version == wire::VERSION => {
                    process.transcript.take();
                    let finish = |reason| last_words(process, reason);
                    let session = Session::start(name.clone(), runtime, receiver, input, self.uploads.clone(), finish);
                    tree.add(name.clone(), HelperSource::new(session.downgrade()));
                    return Ok(session);
                }
                Ok(Frame { header: Header::Hello { version }, .. }) => Failure::HelperVersion(version),
                _ if turn.is_some() => Failure::HelperFailed,
                _ => Failure::CachedHelperFailed,
            },
        };
        drop(input);
        let grace = if matches!(failure, Failure::Stalled(_)) { Duration::ZERO } else { GRACE };
        Err((failure, process.finish(grace).await))
    }

    async fn helper_for(&self, arch: Arch) -> FoundHelper {
        let mut helpers = self.helpers.lock().await;
        if let Some(found) = helpers.get(&arch) {
            return found.clone();
        }
        let (artifacts, cache) = (self.artifacts_directory.clone(), self.cache.clone());
        let find = move || HelperProgram::find(arch, artifacts.as_deref(), cache.as_deref());
        let found = tokio::task::spawn_blocking(find).await;
        let found = found.unwrap_or_else(|error| Err(vec![error.to_string()])).map(Arc::new);
        helpers.entry(arch).or_insert(found).clone()
    }
}

async fn last_words(process: Process, reason: Option<Ended>) -> Option<String> {
    let grace = if matches!(reason, None | Some(Ended::Closed)) { GRACE } else { Duration::ZERO };
    process.finish(grace).await.pop()
}
