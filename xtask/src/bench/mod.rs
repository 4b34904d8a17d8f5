//! Benchmarks of the built program, each beside its baseline.

mod import;

use std::path::PathBuf;

use anyhow::Result;

use crate::cargo;
use crate::lab::Lab;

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
    /// The import of a kubespray inventory of 5,000 hosts, beside ansible-inventory if it is on the PATH
    Import,
}

pub fn run(_lab: &Lab, options: Options) -> Result<()> {
    let quorate = options.quorate.map_or_else(|| cargo::build_quorate(&["--release"]), Ok)?;
    match options.bench {
        Bench::Import => import::run(&quorate),
    }
}

/// The middle one of some measurements.
pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    let at = |index: usize| values.get(index).copied().unwrap_or(f64::NAN);
    at(values.len() / 2).midpoint(at(values.len().saturating_sub(1) / 2))
}
