//! Linux hosts made of namespaces, on networks that have no way out. See `docs/lab.md`.

mod boot;
mod cgroups;
mod claim;
pub mod cli;
mod disk;
mod faults;
mod host;
mod machine;
mod network;
mod topology;
mod uplink;
mod vantage;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
pub use claim::Claim;
pub use faults::Direction;
pub use host::{Host, OPERATOR};
pub use machine::Machine;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::process::{Run, cmd, eventually, in_parallel, myself};

const HOST_PATH: &str = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin";

/// The lab's folder, and everything that can be done to the hosts in it.
#[derive(Clone)]
pub struct Lab {
    dir: PathBuf,
    /// A Kubernetes version, and an artifacts directory that takes the place of the lab's own for it.
    pub other_artifacts: Option<(&'static str, PathBuf)>,
}

impl Lab {
    /// The lab in `$QUORATE_LAB`.
    pub fn from_env() -> Result<Self> {
        let named = std::env::var_os("QUORATE_LAB").filter(|dir| !dir.is_empty());
        let dir = std::path::absolute(named.unwrap_or("/var/tmp/quorate-lab".into()))?;
        // The path goes into overlay mount options, ssh_config and colon-separated lists.
        let plain = |text: &str| text.chars().all(|c| c.is_ascii_alphanumeric() || "/._-+".contains(c));
        ensure!(dir.to_str().is_some_and(plain), "QUORATE_LAB may hold only letters, digits and `/._-+`: {dir:?}");
        Ok(Self { dir, other_artifacts: None })
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.dir.join(name)
    }

    pub fn rootfs(&self) -> PathBuf {
        self.path("rootfs")
    }

    pub fn ssh_config(&self) -> PathBuf {
        self.path("ssh_config")
    }

    /// The private key that every user on every host accepts.
    pub fn ssh_key(&self) -> PathBuf {
        self.path("id_ed25519")
    }

    /// An artifacts directory for Quorate.
    pub fn artifacts(&self, version: &str) -> PathBuf {
        let other = self.other_artifacts.clone().filter(|(own, _)| *own == version);
        other.map_or_else(|| self.path(format!("artifacts-{version}")), |(_, folder)| folder)
    }

    /// One of Kubernetes' own programs, such as `kubeadm`.
    pub fn kubernetes_program(&self, version: &str, name: &str) -> PathBuf {
        self.path(format!("k8s-{version}/bin/{name}"))
    }

    fn host_dir(&self, host: Host) -> PathBuf {
        self.path(format!("hosts/{host}"))
    }

    /// The hosts that have a disk, whether on or off.
    pub fn hosts(&self) -> Vec<Host> {
        let entries = fs::read_dir(self.path("hosts")).into_iter().flatten().flatten();
        let mut hosts: Vec<Host> = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
        hosts.sort();
        hosts
    }

    /// Boots `n1` to `nCOUNT` from blank disks, in place of any hosts from before.
    pub fn up(&self, claim: &Claim, count: u8) -> Result<()> {
        self.down(claim)?;
        let hosts = Host::first(count);
        fs::create_dir_all(self.path("hosts"))?;
        network::create_switch()?;
        in_parallel(&hosts, |&host| disk::create(self, host))?;
        disk::write_ssh_files(self, &hosts, |host| disk::host_key(self, host).with_extension("pub"))?;
        self.on_all(&hosts)
    }

    /// Removes every host, whatever state a crash has left it in.
    pub fn down(&self, _exclusive: &Claim) -> Result<()> {
        self.remove_everything()
    }

    fn remove_everything(&self) -> Result<()> {
        in_parallel(&self.hosts(), |&host| {
            self.off(host)?;
            remove_tree(&self.host_dir(host))
        })?;
        network::remove_switch()?;
        cgroups::release();
        remove_tree(&self.path("hosts"))
    }

    /// Powers hosts on together, and waits for their SSH servers.
    pub fn on_all(&self, hosts: &[Host]) -> Result<()> {
        hosts.iter().try_for_each(|&host| self.power_on(host))?;
        in_parallel(hosts, |&host| {
            let ssh_is_up = || self.exec(host).args(["systemctl", "is-active", "ssh"]).run();
            eventually(&format!("{host} to boot"), 90, ssh_is_up).with_context(|| self.console(host))
        })?;
        Ok(())
    }

    pub fn on(&self, host: Host) -> Result<()> {
        self.on_all(&[host])
    }

    fn power_on(&self, host: Host) -> Result<()> {
        self.require(host)?;
        if self.is_on(host) {
            return Ok(());
        }
        self.off(host)?;
        let dir = self.host_dir(host);
        network::plug_in(host, self.is_behind_nat())?;
        network::ip(&host.namespace(), &self.wiring(host))?;
        cgroups::create(host, &dir.join("cgroups"))?;
        let console = File::create(dir.join("console.log"))?;
        cmd!("setsid", "--fork", "unshare", "--pid", "--fork", myself(), "lab", "boot", host.name())
            .env("QUORATE_LAB", &self.dir)
            .current_dir("/")
            .stdin(Stdio::null())
            .stdout(console.try_clone()?)
            .stderr(console)
            .show()?;
        eventually(&format!("{host} to start"), 30, || {
            let name = fs::read_to_string(format!("/proc/{}/comm", self.init(host).context("no process 1")?))?;
            ensure!(name.trim() == "systemd", "process 1 is still {name}");
            Ok(())
        })
        .with_context(|| self.console(host))
    }

    /// Pulls the plug: the links go first, so that no peer hears a connection close.
    pub fn off(&self, host: Host) -> Result<()> {
        self.require(host)?;
        let dir = self.host_dir(host);
        network::unplug(host);
        if let Some(init) = self.init(host) {
            kill(init, Signal::SIGKILL).ok();
        }
        cgroups::remove(&dir.join("cgroups"))?;
        network::remove_namespace(&host.namespace())?;
        fs::remove_file(dir.join("pid")).ok();
        Ok(())
    }

    pub fn is_on(&self, host: Host) -> bool {
        self.init(host).is_some()
    }

    /// The host's process 1. A stale number may be someone else's by now, so its namespace must match.
    fn init(&self, host: Host) -> Option<Pid> {
        let pid = fs::read_to_string(self.host_dir(host).join("pid")).ok()?.trim().parse().ok()?;
        network::holds(&host.namespace(), pid).then(|| Pid::from_raw(pid))
    }

    fn require(&self, host: Host) -> Result<()> {
        ensure!(self.host_dir(host).is_dir(), "the lab has no host {host}; start one with `cargo xtask lab up N`");
        Ok(())
    }

    fn console(&self, host: Host) -> String {
        let log = fs::read_to_string(self.host_dir(host).join("console.log")).unwrap_or_default();
        format!("{host} did not come up; its console says: {}", log.trim())
    }

    /// A command line that continues where the operator sits.
    pub fn operator(&self) -> Command {
        let mut command = network::enter(network::SWITCH);
        // The lab has no way out, so a proxy could only hide the hosts. The agent's keys are not the lab's.
        for name in ["http_proxy", "https_proxy", "all_proxy", "ssh_auth_sock"] {
            command.env_remove(name).env_remove(name.to_uppercase());
        }
        command
    }

    /// A command line that continues as root on a host, without SSH.
    pub fn exec(&self, host: Host) -> Command {
        let Some(init) = self.init(host) else {
            return cmd!("sh", "-c", format!("echo '{host} is off' >&2; exit 125"));
        };
        let mut command = cmd!("nsenter", "--target", init.to_string());
        command.args(["--mount", "--uts", "--ipc", "--net", "--pid", "--cgroup", "--root", "--wd"]);
        command.args(["/usr/bin/env", "-i", HOST_PATH, "HOME=/root"]);
        command
    }

    /// Runs a shell script on a host, stopping at its first error, and returns what it printed.
    pub fn sh(&self, host: Host, script: &str) -> Result<String> {
        self.exec(host).args(["sh", "-ec", script]).text().with_context(|| format!("on {host}"))
    }

    /// Saves a host's journal and pod logs. From a host that is off, the journal comes in its binary form.
    pub fn save_logs(&self, host: Host, to: &Path) -> Result<()> {
        fs::create_dir_all(to)?;
        let logs = self.host_dir(host).join("upper/var/log");
        let mut folders = vec![logs.join("pods")];
        if self.is_on(host) {
            let journal = self.exec(host).args(["journalctl", "--no-pager", "--output=short-precise"]).text()?;
            write_file(&to.join("journal.log"), journal)?;
            let network = "set +e; exec 2>&1; ip address; ip route; ip neighbour; nft list ruleset; conntrack -L; true";
            write_file(&to.join("network.log"), self.sh(host, network)?)?;
        } else {
            folders.push(logs.join("journal"));
        }
        folders.iter().filter(|folder| folder.exists()).try_for_each(|folder| cmd!("cp", "-r", folder, to).run())
    }

    /// Where a host's `/var/lib` is kept. It can be read while the host is off.
    pub fn var_lib(&self, host: Host) -> PathBuf {
        self.host_dir(host).join("var-lib")
    }
}

pub fn require_root() -> Result<()> {
    ensure!(nix::unistd::geteuid().is_root(), "the lab makes namespaces and cgroups, so it needs root");
    Ok(())
}

/// Removes a folder that may not exist.
pub fn remove_tree(path: &Path) -> Result<()> {
    match fs::remove_dir_all(path) {
        Err(error) if error.kind() != std::io::ErrorKind::NotFound => {
            Err(error).with_context(|| format!("cannot remove {}", path.display()))
        }
        _ => Ok(()),
    }
}

/// Writes a file, and the folders above it.
pub fn write_file(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    let made = path.parent().map_or(Ok(()), fs::create_dir_all);
    made.and_then(|()| fs::write(path, contents)).with_context(|| format!("cannot write {}", path.display()))
}
