//! The options that commands share.

use std::collections::BTreeSet;
use std::path::PathBuf;

use clap::{Args, ValueEnum};
use quorate_model::base::NodeName;
use quorate_model::spec::Spec;
use quorate_model::spec::waiver::Waiver;
use quorate_planner::plan::limit;

use crate::output::outcome::Stop;

#[derive(Args, Clone)]
#[command(next_help_heading = "Common options")]
pub struct Options {
    /// The cluster file [default: cluster.yaml]. With -i, it is laid over the inventory
    #[arg(short, long, global = true)]
    pub file: Option<PathBuf>,
    /// A kubespray inventory, file or folder, to use in place of the cluster file
    #[arg(short, long, global = true)]
    pub inventory: Option<PathBuf>,
    /// A file that holds the inventory's Vault password
    #[arg(long, global = true, value_name = "FILE")]
    pub vault_password_file: Option<PathBuf>,
    /// An OpenSSH configuration to use in place of ~/.ssh/config
    #[arg(long, global = true, value_name = "FILE")]
    pub ssh_config: Option<PathBuf>,
    /// Accept the findings with this code: they are shown, and stop nothing. May be repeated
    #[arg(long, global = true, value_name = "CODE")]
    pub waive: Vec<String>,
    /// Make the changes without asking
    #[arg(short, long, global = true)]
    pub yes: bool,
    /// At the end, show where the time went: the run's critical path
    #[arg(long, global = true)]
    pub timings: bool,
    /// The form of the result on standard output
    #[arg(short, long, global = true, value_enum, default_value_t = Format::Text)]
    pub output: Format,
}

impl Options {
    pub fn waivers(&self) -> impl Iterator<Item = Result<Waiver, String>> {
        let codes = self.waive.iter().flat_map(|codes| codes.split(','));
        codes.map(|code| code.parse().map_err(|error| format!("in --waive, {error}")))
    }
}

#[derive(Args, Default)]
pub struct Confirm {
    /// Accept that data is lost, by naming the cluster. Nothing more is asked
    #[arg(long, value_name = "CLUSTER_NAME")]
    pub confirm: Option<String>,
}

#[derive(Args)]
pub struct Limit {
    /// Change only these hosts, groups or roles. All hosts are still checked
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    pub limit: Vec<String>,
}

impl Limit {
    pub fn hosts(&self, spec: &Spec) -> Result<Option<BTreeSet<NodeName>>, Stop> {
        let hosts = (!self.limit.is_empty()).then(|| limit::select(spec, &self.limit)).transpose();
        hosts.map_err(|fault| Stop::Input(format!("in --limit, {fault}")))
    }
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Text,
    Json,
}

pub fn cache_folder() -> Option<PathBuf> {
    let chosen = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    Some(chosen.or_else(|| Some(std::env::home_dir()?.join(".cache")))?.join("quorate"))
}
