//! An etcd process that belongs to this session, and listens only on loopback ports of its own.

use std::fs::{self, File};
use std::io::Read;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::path::PathBuf;

use anyhow::{Context, Result};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use quorate_model::base::{Version, version_in};
use quorate_model::observed::{EtcdMember, KeyPair, Runner};
use quorate_shared::{atomic, command};
use tokio::process::Child;

use super::WORK_DIR;
use crate::etcd::client::{Client, Credentials};
use crate::etcd::local::Listener;
use crate::etcd::{data, pod};
use crate::sys::state::HostState;

/// Ports that stay taken until their process starts.
pub struct Ports {
    peer: TcpListener,
    client: TcpListener,
}

impl Ports {
    pub fn reserve(peer_address: IpAddr) -> Result<Self> {
        let bind = |address| TcpListener::bind((address, 0)).with_context(|| format!("cannot listen on {address}"));
        Ok(Self { peer: bind(peer_address)?, client: bind(Ipv4Addr::LOCALHOST.into())? })
    }

    pub fn peer(&self) -> Result<SocketAddr> {
        Ok(self.peer.local_addr()?)
    }
}

pub struct Process {
    child: Child,
    pub client: Client,
    log: PathBuf,
}

/// The survivor's own etcd program, and the CA that its peers trust.
pub struct Launcher {
    program: String,
    authority: Option<String>,
    pub version: Version,
}

impl Launcher {
    /// The program of a member that runs in a container is copied from its process, so that must be running.
    pub async fn of(state: &HostState, member: &EtcdMember) -> Result<Self> {
        data::own_private_tree(state, WORK_DIR)?;
        let is_native = |program: &str| {
            let mut start = [0; 4];
            File::open(state.path(program))
                .is_ok_and(|mut file| file.read_exact(&mut start).is_ok() && start == *b"\x7fELF")
        };
        let program = match &member.runner {
            Runner::Unit { program, .. } if program.ends_with("/etcd") && is_native(program) => state.path(program),
            _ => {
                let copy = state.path(WORK_DIR).join("etcd");
                if !copy.exists() {
                    let pid =
                        pod::process(state, member).context("etcd does not run, so its program cannot be found")?;
                    let program =
                        fs::read(state.path(&format!("/proc/{pid}/exe"))).context("cannot read etcd's program")?;
                    atomic::write(&copy, &program, 0o700)?;
                }
                copy
            }
        };
        let program = program.display().to_string();
        let version =
            version_in(&command::run(&program, &["--version"]).await?).context("`etcd --version` names no version")?;
        Ok(Self { program, authority: member.peer_ca.clone().or(member.ca.clone()), version })
    }
}

impl Process {
    /// Without a `key_pair`, it speaks plain HTTP. `name` is one that the certificate has.
    pub fn spawn(
        state: &HostState,
        launcher: &Launcher,
        ports: Ports,
        (key_pair, name): (Option<&KeyPair>, &str),
        log: PathBuf,
        flags: &[String],
    ) -> Result<Self> {
        let (peer, client) = (ports.peer()?, ports.client.local_addr()?);
        let (program, tls) = (&launcher.program, key_pair.zip(launcher.authority.as_deref()));
        let scheme = if tls.is_some() { "https" } else { "http" };
        let mut command = command::new(program);
        command.args(flags).args([
            format!("--listen-peer-urls={scheme}://{peer}"),
            format!("--listen-client-urls={scheme}://{client}"),
            format!("--advertise-client-urls={scheme}://{client}"),
            // The default quota would raise an alarm in the whole cluster if the database is larger.
            "--quota-backend-bytes=-1".to_owned(),
            // 3.4 has another logger by default.
            "--logger=zap".to_owned(),
            "--log-level=warn".to_owned(),
        ]);
        // 3.4 refuses to run on arm64 without this, and later releases ignore it.
        command.envs(cfg!(target_arch = "aarch64").then_some(("ETCD_UNSUPPORTED_ARCH", "arm64")));
        for (side, (pair, authority)) in ["", "peer-"].into_iter().filter_map(|side| Some((side, tls?))) {
            command.args([
                format!("--{side}cert-file={}", state.path(&pair.certificate).display()),
                format!("--{side}key-file={}", state.path(&pair.key).display()),
                format!("--{side}trusted-ca-file={}", state.path(authority).display()),
                format!("--{side}client-cert-auth"),
            ]);
        }
        let output = File::create(&log).with_context(|| format!("cannot create {}", log.display()))?;
        command.stdout(output.try_clone()?).stderr(output);
        // SAFETY: the closure makes one system call, and allocates nothing.
        #[allow(unsafe_code)]
        unsafe {
            // Even a helper that is killed leaves no etcd behind.
            command.pre_exec(|| Ok(set_pdeathsig(Signal::SIGKILL)?));
        }
        let listener = Listener { socket: client, has_tls: tls.is_some(), name: name.to_owned() };
        let client = Client::at(&listener, || Credentials::read(state, launcher.authority.as_deref(), key_pair))?;
        drop(ports);
        Ok(Self { child: command.spawn().with_context(|| format!("cannot run {program}"))?, client, log })
    }

    pub fn is_running(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
    }

    pub async fn kill(mut self) {
        // It may have exited already.
        self.child.kill().await.ok();
    }

    /// Lets it write out its database.
    pub async fn shut_down(mut self) -> Result<()> {
        if let Some(id) = self.child.id() {
            kill(Pid::from_raw(id.try_into()?), Signal::SIGTERM)?;
        }
        self.child.wait().await?;
        Ok(())
    }

    pub fn complaints(&self) -> Vec<String> {
        let text = fs::read_to_string(&self.log).unwrap_or_default();
        let brief = |line: &str| match serde_json::from_str::<serde_json::Value>(line) {
            Ok(entry) => {
                Some(["msg", "error"].iter().filter_map(|key| entry[key].as_str()).collect::<Vec<_>>().join(": "))
            }
            Err(_) => (line.starts_with("panic") || line.starts_with("flag ")).then(|| line.to_owned()),
        };
        let mut lines = Vec::new();
        for line in text.lines().rev().filter_map(brief) {
            if !lines.contains(&line) {
                lines.insert(0, line);
            }
            if lines.len() == 5 {
                break;
            }
        }
        lines
    }
}
