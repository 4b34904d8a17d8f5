//! Benchmarks of the built program, each beside its baseline.

mod check;
mod cost;
mod daemon;
mod doctor;
mod floor;
mod import;
mod install;
mod network;
mod rolling;
mod virtual_ip;
mod worker;

use std::path::PathBuf;

use anyhow::Result;

use crate::cargo;
use crate::e2e::measure;
use crate::lab::Lab;
use crate::process::Run;

#[derive(clap::Args)]
pub struct Options {
    #[command(subcommand)]
    bench: Bench,
    /// The program to measure [default: a fresh release build]
    #[arg(long, global = true, value_name = "PATH")]
    quorate: Option<PathBuf>,
}

#[derive(clap::Subcommand)]
enum Bench {
    /// 3 + 3 bare hosts to Ready with DNS, beside kubeadm; then `apply` with nothing to do
    Install {
        /// With the three control planes
        #[arg(long, default_value_t = 6, value_parser = clap::value_parser!(u8).range(4..=100))]
        hosts: u8,
        #[command(flatten)]
        rounds: install::Rounds,
    },
    /// 3 + 3 hosts from one minor to the next, beside `kubeadm upgrade` with drains
    Upgrade(install::Rounds),
    /// From one control plane to three, beside kubeadm
    Grow(install::Rounds),
    /// Adding one worker to 3 nodes and to 12
    Worker,
    /// Checking and planning 5,000 simulated hosts
    Plan,
    /// The daemon's memory, and its balancer's throughput beside HAProxy's
    Daemon,
    /// The import of a kubespray inventory of 5,000 hosts, beside ansible-inventory if it is on the PATH
    Import,
    /// A client's outage when the virtual IP moves, beside keepalived
    VirtualIp {
        #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
        rounds: u8,
    },
    /// What clients notice while a flag rolls through three API servers, beside editing the manifests in turn
    Rolling,
    /// `check` on bare hosts, all well and behind a silent firewall, with its peak memory
    Check {
        #[arg(long, default_value = "10,100", value_delimiter = ',', value_parser = clap::value_parser!(u8).range(3..=100))]
        hosts: Vec<u8>,
    },
    /// Pod-to-pod throughput with routes, policies and VXLAN, beside flannel if `$QUORATE_UPSTREAM` has it
    Network,
    /// The daemon's memory, and how soon a policy holds, among 10,000 pods and 1,000 policies
    Policies,
    /// `doctor` on three control planes, one of which is down
    Doctor,
}

pub fn run(lab: &Lab, options: Options) -> Result<()> {
    let quorate = || options.quorate.map_or_else(|| cargo::build_quorate(&["--release"]), Ok);
    match options.bench {
        Bench::Install { hosts, rounds } => install::bare_hosts(lab, &quorate()?, hosts, &rounds),
        Bench::Upgrade(rounds) => install::upgrade(lab, &quorate()?, &rounds),
        Bench::Grow(rounds) => install::grow(lab, &quorate()?, &rounds),
        Bench::Worker => measure(lab, &quorate()?, worker::HOSTS, worker::run),
        Bench::Plan => cargo::command().args(["run", "--release", "--example", "plan"]).show(),
        Bench::Daemon => measure(lab, &quorate()?, daemon::HOSTS, daemon::run),
        Bench::Import => import::run(&quorate()?),
        Bench::VirtualIp { rounds } => {
            measure(lab, &quorate()?, virtual_ip::HOSTS, |world| virtual_ip::run(world, rounds))
        }
        Bench::Rolling => measure(lab, &quorate()?, rolling::HOSTS, |world| rolling::run(world)),
        Bench::Check { hosts } => check::run(lab, &quorate()?, &hosts),
        Bench::Network => network::throughput(lab, &quorate()?),
        Bench::Policies => measure(lab, &quorate()?, 2, network::at_scale),
        Bench::Doctor => measure(lab, &quorate()?, doctor::HOSTS, doctor::run),
    }
}

/// The middle one of some measurements.
pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    let at = |index: usize| values.get(index).copied().unwrap_or(f64::NAN);
    at(values.len() / 2).midpoint(at(values.len().saturating_sub(1) / 2))
}
