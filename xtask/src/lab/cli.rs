//! `cargo xtask lab ...`

use std::ffi::OsString;
use std::os::unix::process::CommandExt;

use anyhow::{Result, ensure};
use clap::{Subcommand, value_parser};

use super::host::MAX_HOSTS;
use super::{Claim, Direction, Host, Lab, boot, claim, require_root};
use crate::prepare::{self, DEFAULT_VERSION};

#[derive(Subcommand)]
pub enum LabCommand {
    /// Fetch programs, and build the hosts' file system and an artifacts directory
    Prepare {
        /// Kubernetes versions, such as 1.33.4
        #[arg(default_value = DEFAULT_VERSION)]
        versions: Vec<String>,
        /// Every minor that the tests run
        #[arg(long, conflicts_with = "versions")]
        all: bool,
    },
    /// Boot the hosts n1 to nCOUNT
    Up {
        #[arg(value_parser = value_parser!(u8).range(1..=i64::from(MAX_HOSTS)))]
        count: u8,
    },
    /// Run a command where the operator sits
    Run {
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<OsString>,
    },
    /// Run a command on a host as root, without SSH
    Exec {
        host: Host,
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<OsString>,
    },
    /// Pull a host's power
    Off { host: Host },
    /// Boot a host again from its disk
    On { host: Host },
    /// Drop connections to a TCP port in a host's firewall
    Block { host: Host, port: u16, direction: Direction },
    /// Lose large packets between a host and the others
    BlackHole {
        host: Host,
        #[arg(default_value_t = 1200)]
        bytes: u16,
    },
    /// Lose all traffic between a host and the others, but not the operator's
    Partition { host: Host },
    /// Pull a host's cables
    Cut { host: Host },
    /// Slow the links between a host and the others
    Slow {
        host: Host,
        #[arg(value_parser = value_parser!(u32).range(1..))]
        kilobits: u32,
    },
    /// End a host's network faults
    Heal { host: Host },
    /// Turn every host's second address into a 1:1 NAT address
    Nat,
    /// Boot a host from a blank disk
    Wipe { host: Host },
    /// Remove every host
    Down,
    #[command(hide = true)]
    Boot { host: Host },
    #[command(hide = true)]
    Reap,
    #[command(hide = true)]
    Delay { host: String, port: u16 },
}

impl LabCommand {
    pub fn run(self, lab: &Lab) -> Result<()> {
        require_root()?;
        let running = |host| {
            lab.require(host)?;
            ensure!(lab.is_on(host), "{host} is off; boot it with `cargo xtask lab on {host}`");
            Ok(host)
        };
        match self {
            Self::Prepare { all: true, .. } => {
                prepare::VERSIONS.iter().try_for_each(|each| prepare::prepare(lab, each))
            }
            Self::Prepare { versions, .. } => {
                versions.iter().try_for_each(|each| prepare::prepare(lab, each.trim_start_matches('v')))
            }
            Self::Up { count } => {
                let claim = Claim::take(lab)?;
                prepare::prepare(lab, DEFAULT_VERSION)?;
                lab.up(&claim, count)?;
                println!("Log in with: cargo xtask lab run ssh -F {} n1", lab.ssh_config().display());
                claim.keep()
            }
            Self::Run { command } => {
                ensure!(!lab.hosts().is_empty(), "no lab is up; start one with `cargo xtask lab up N`");
                Err(lab.operator().args(command).exec().into())
            }
            Self::Exec { host, command } => Err(lab.exec(running(host)?).args(command).exec().into()),
            Self::Off { host } => lab.off(host),
            Self::On { host } => lab.on(host),
            Self::Block { host, port, direction } => lab.block_port(running(host)?, port, direction),
            Self::BlackHole { host, bytes } => lab.black_hole(running(host)?, bytes),
            Self::Partition { host } => lab.partition(running(host)?),
            Self::Cut { host } => lab.cut(running(host)?),
            Self::Slow { host, kilobits } => lab.slow(running(host)?, kilobits),
            Self::Heal { host } => lab.require(host).and_then(|()| lab.heal(host)),
            Self::Nat => lab.nat(),
            Self::Wipe { host } => lab.wipe(host),
            Self::Down => lab.down(&Claim::take_over(lab)?),
            Self::Boot { host } => match boot::boot(lab, host)? {},
            Self::Reap => claim::reap(lab),
            Self::Delay { host, port } => super::uplink::delay(&host, port),
        }
    }
}
