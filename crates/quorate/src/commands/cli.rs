//! The command line. Scripts depend on these names.

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};
use quorate_model::base::{Arch, NodeName, Span};

use crate::commands::on_host::Role;
use crate::input::options::{Confirm, Limit, Options};

const EXIT_STATUSES: &str = "\
Exit status:
  0  done, perhaps with warnings
  1  failed while changing things
  2  bad usage or input
  3  a check, `doctor` or `audit` found an error; nothing was changed
  4  `plan --exit-code` has steps";

/// Builds and runs highly available Kubernetes clusters on your own machines, over SSH.
#[derive(Parser)]
#[command(name = "quorate", version, after_help = EXIT_STATUSES)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub options: Options,
}

#[derive(Subcommand)]
pub enum Command {
    /// Look at hosts and write a cluster file for them
    Init(Init),
    /// Print the cluster file that another tool's configuration amounts to
    #[command(subcommand)]
    Import(Import),
    /// Print the cluster file for a cluster that kubeadm or kubespray made, changing nothing
    Adopt {
        /// Any host of the cluster, as [USER@]HOST[:PORT]
        host: String,
    },
    /// Report what would go wrong, changing nothing
    Check {
        /// Read files alone, and contact no host
        #[arg(long)]
        offline: bool,
        #[command(flatten)]
        limit: Limit,
    },
    /// Say what a finding's code means, or list the codes
    Explain { code: Option<String> },
    /// Show the steps that `apply` would take
    Plan {
        /// Exit with 4 if there are steps
        #[arg(long)]
        exit_code: bool,
        /// Save the plan for `apply --plan`
        #[arg(long, value_name = "FILE")]
        out: Option<PathBuf>,
        #[command(flatten)]
        limit: Limit,
    },
    /// Make the hosts what the file says
    Apply {
        /// Make the changes of a saved plan without asking, unless something has moved since
        #[arg(long, value_name = "FILE", conflicts_with = "limit")]
        plan: Option<PathBuf>,
        /// Stop an upgrade after its first worker. Another `apply` goes on
        #[arg(long)]
        pause: bool,
        #[command(flatten)]
        limit: Limit,
        #[command(flatten)]
        confirm: Confirm,
    },
    /// Show the hosts, etcd's members and how many failures the cluster survives
    Status {
        /// Keep it up to date, until Ctrl-C
        #[arg(short, long)]
        watch: bool,
    },
    /// Say what is wrong with a running cluster, root causes first. It may be kubeadm's or kubespray's
    Doctor(Doctor),
    /// Judge a running cluster by the CIS Kubernetes Benchmark. It may be kubeadm's or kubespray's
    Audit {
        /// Any host of the cluster, as [USER@]HOST[:PORT]. With it, no cluster file is needed
        host: Option<String>,
    },
    /// Get a kubeconfig: the administrator's, or a short-lived one for a user
    Kubeconfig(Kubeconfig),
    /// List every certificate, renew them, or replace the cluster's keys
    Certs {
        #[command(subcommand)]
        action: Option<Certs>,
    },
    /// Save etcd's data, the keys and the settings to one verified file
    Backup(Backup),
    /// Put a backup back, on the cluster's own hosts or on blank ones
    Restore(Restore),
    /// Cordon nodes and evict their pods, until `uncordon`
    Drain {
        #[command(flatten)]
        nodes: Nodes,
        #[command(flatten)]
        confirm: Confirm,
    },
    /// Let nodes take pods again
    Uncordon(Nodes),
    /// Drain and reboot hosts in turn
    Reboot(Reboot),
    /// Give etcd's unused space back, one member at a time, and clear its space alarm
    Defrag,
    /// Print a component's log, with the API down too
    Logs(Logs),
    /// Take a host out of the cluster, alive or dead
    Remove {
        host: NodeName,
        #[command(flatten)]
        confirm: Confirm,
    },
    /// Regain etcd's quorum by the least harmful way
    Recover {
        /// Any host of the cluster, as [USER@]HOST[:PORT]. With it, no cluster file is read
        host: Option<String>,
        #[command(flatten)]
        confirm: Confirm,
    },
    /// Remove the cluster, with its data, from every host
    Reset(Confirm),
    /// Gather the cluster's programs, images and charts into a folder, for use without internet
    Bundle(Bundle),
    /// Print the cluster file's JSON schema
    Schema {
        /// Print the schema of what `--output json` prints instead
        #[arg(long)]
        report: bool,
    },
    /// Print a script with which a shell completes these commands
    Completions { shell: clap_complete::Shell },
    /// Write a man page for each command into a folder
    ManPages {
        #[arg(value_name = "DIR")]
        folder: PathBuf,
    },
    #[cfg(target_os = "linux")]
    #[command(flatten)]
    OnHost(Role),
}

#[derive(Args)]
pub struct Bundle {
    /// The folder to fill, for `artifacts.directory`
    #[arg(value_name = "DIR")]
    pub folder: PathBuf,
    /// For these architectures, without asking the hosts: amd64, arm64
    #[arg(long, value_name = "ARCH,...", value_delimiter = ',', value_parser = architecture)]
    pub arch: Vec<Arch>,
    /// A further image, which every node is then given. May be repeated
    #[arg(long, value_name = "NAME")]
    pub image: Vec<String>,
    /// Leave out an image, with or without its tag, or all those of an add-on. May be repeated
    #[arg(long, value_name = "NAME")]
    pub skip: Vec<String>,
}

fn architecture(name: &str) -> Result<Arch, &'static str> {
    Arch::from_machine(name).ok_or("write amd64 or arm64")
}

#[derive(Args)]
pub struct Kubeconfig {
    /// Write it to this file, or merge it into one, which then only its owner can read
    #[arg(long, value_name = "FILE")]
    pub out: Option<PathBuf>,
    /// Issue a certificate for this user. It has only the rights that you bind to the user or the group
    #[arg(long, value_name = "NAME")]
    pub user: Option<String>,
    /// The user's group
    #[arg(long, value_name = "NAME", requires = "user")]
    pub group: Option<String>,
    /// How long it lasts, as in 30m or 7d. It cannot be revoked
    #[arg(long, value_name = "TIME", requires = "user", default_value = "8h")]
    pub ttl: Span,
}

#[derive(Clone, Copy, Subcommand)]
pub enum Certs {
    /// Issue every certificate again, expired or not, with no outage
    Renew,
    /// Run the next of the three phases that replace the CAs
    RotateCa {
        /// Run all that are left with no pause, and restart every workload that has a token for the API
        #[arg(long)]
        all: bool,
    },
    /// Run the next of the three phases that replace the keys for service accounts' tokens and for Secrets
    RotateKeys {
        /// Replace the CAs and every certificate's key too, as after a leak
        #[arg(long)]
        with_ca: bool,
        /// Run all that are left, with no pause
        #[arg(long)]
        all: bool,
    },
}

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
pub struct Backup {
    #[command(subcommand)]
    pub action: Option<Backups>,
    /// The file to write
    #[arg(value_name = "FILE", required = true)]
    pub path: Option<PathBuf>,
    /// Encrypt it to this public key of age or SSH. May be repeated
    #[arg(long, value_name = "KEY")]
    pub recipient: Vec<String>,
}

#[derive(Args)]
pub struct Restore {
    /// A backup, a plain snapshot of etcd, or `latest` for the newest on the control planes or in the bucket
    #[arg(value_name = "FILE")]
    pub path: PathBuf,
    /// The file with the key to an encrypted backup
    #[arg(long, value_name = "FILE")]
    pub identity: Option<PathBuf>,
    #[command(flatten)]
    pub confirm: Confirm,
}

#[derive(Args)]
pub struct Reboot {
    /// Hosts, groups or roles [default: all]
    #[arg(value_name = "HOST")]
    pub hosts: Vec<String>,
    /// A shell command to run as root on each drained host before it reboots
    #[arg(long, value_name = "COMMAND")]
    pub run: Option<String>,
    /// Only drain, run the command and uncordon
    #[arg(long, requires = "run")]
    pub no_reboot: bool,
    #[command(flatten)]
    pub confirm: Confirm,
}

#[derive(Args)]
pub struct Doctor {
    /// Any host of the cluster, as [USER@]HOST[:PORT]. With it, no cluster file is needed
    pub host: Option<String>,
    /// Also start a small pod on each node, to test the pod network, Services, DNS and large packets
    #[arg(long)]
    pub active: bool,
    /// Write findings, logs and settings to this tar.gz, with secrets hidden
    #[arg(long, value_name = "FILE")]
    pub bundle: Option<PathBuf>,
}

#[derive(Args)]
pub struct Logs {
    /// A host of the cluster file, or without one, [USER@]HOST[:PORT]
    pub host: String,
    /// etcd, kubelet, containerd, quorate, or a container of kube-system such as kube-apiserver
    pub component: String,
    /// How many of the last lines to print
    #[arg(short = 'n', long, default_value_t = 200)]
    pub lines: usize,
    /// Go on printing new lines, across restarts, until Ctrl-C
    #[arg(long)]
    pub follow: bool,
}

#[derive(Args)]
pub struct Init {
    /// Each as ssh knows it: [USER@]HOST[:PORT]
    #[arg(required = true, value_name = "HOST")]
    pub hosts: Vec<String>,
    /// The cluster's name
    #[arg(long, default_value = "kubernetes")]
    pub name: String,
    /// An artifacts directory to install from, whose versions are then pinned
    #[arg(long, value_name = "DIR")]
    pub artifacts: Option<PathBuf>,
    /// The network that the hosts talk over, if they share several
    #[arg(long, value_name = "CIDR")]
    pub nodes: Option<ipnet::IpNet>,
    /// A free address on the control planes' network, at which the API is then reached
    #[arg(long, value_name = "ADDRESS")]
    pub virtual_ip: Option<std::net::IpAddr>,
}

#[derive(Subcommand)]
pub enum Import {
    /// From a kubespray inventory, file or folder
    Kubespray {
        #[arg(value_name = "INVENTORY")]
        path: PathBuf,
    },
}

#[derive(Subcommand)]
pub enum Backups {
    /// List the backups on the control planes and in the bucket
    List,
    /// Copy one of those to this machine
    Fetch {
        /// As `backup list` shows it
        #[arg(default_value = "latest")]
        name: String,
        /// The file to write [default: its name]
        #[arg(long, value_name = "FILE")]
        out: Option<PathBuf>,
    },
    /// Restore a backup into a throwaway etcd on a host, count its objects and open a Secret
    Verify {
        #[arg(value_name = "FILE")]
        path: PathBuf,
        /// The file with the key to an encrypted backup
        #[arg(long, value_name = "FILE")]
        identity: Option<PathBuf>,
    },
}

#[derive(Debug, clap::Args)]
pub struct Nodes {
    /// Hosts, groups or roles
    #[arg(value_name = "HOST", required = true)]
    pub names: Vec<String>,
}
