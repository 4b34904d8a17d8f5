//! An etcd process that belongs to this session, and listens only on loopback ports of its own.

use std::fs::{self, File};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use quorate_core::layout::ETCD_CA;
use quorate_core::program::Program;
use quorate_core::version::Version;
use tokio::process::Child;

use crate::command;
use crate::etcd::client::{Client, Credentials};
use crate::state::HostState;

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

impl Process {
    /// `key_pair` is a path without `.crt` or `.key`.
    pub fn spawn(state: &HostState, ports: Ports, key_pair: &str, log: PathBuf, flags: &[String]) -> Result<Self> {
        let (peer, client) = (ports.peer()?, ports.client.local_addr()?);
        let program = Program::Etcd.host_path();
        let mut command = command::new(&program);
        command.args(flags).args([
            format!("--listen-peer-urls=https://{peer}"),
            format!("--listen-client-urls=https://{client}"),
            format!("--advertise-client-urls=https://{client}"),
            // The default quota would raise an alarm in the whole cluster if the database is larger.
            "--quota-backend-bytes=-1".to_owned(),
            "--log-level=warn".to_owned(),
        ]);
        let (stem, authority) = (state.path(key_pair), state.path(ETCD_CA));
        for side in ["", "peer-"] {
            command.args([
                format!("--{side}cert-file={}.crt", stem.display()),
                format!("--{side}key-file={}.key", stem.display()),
                format!("--{side}trusted-ca-file={}", authority.display()),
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
        let client = Client::on_port(&Credentials::read(state)?, client.port())?;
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
        last_complaints(&self.log)
    }
}

fn last_complaints(log: &Path) -> Vec<String> {
    let text = fs::read_to_string(log).unwrap_or_default();
    let brief = |line: &str| match serde_json::from_str::<serde_json::Value>(line) {
        Ok(entry) => Some(["msg", "error"].iter().filter_map(|key| entry[key].as_str()).collect::<Vec<_>>().join(": ")),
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

pub async fn installed_version() -> Result<Version> {
    let text = command::run(&Program::Etcd.host_path(), &["--version"]).await?;
    let number = text.lines().find_map(|line| line.strip_prefix("etcd Version:")?.split('-').next());
    Ok(number.context("`etcd --version` names no version")?.parse()?)
}
