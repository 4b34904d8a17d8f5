//! Quorate's lab and end-to-end tests. See `docs/lab.md`.

mod bench;
mod cargo;
mod cluster_file;
mod demo;
mod e2e;
mod lab;
mod prepare;
mod process;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use lab::Lab;
use process::Run;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about)]
enum Task {
    /// Start the lab and build a cluster on it
    Demo(demo::Options),
    /// Run the unit tests with real programs at hand, then the end-to-end scenarios
    Test {
        /// Every Kubernetes minor, and the slow scenarios too
        #[arg(long)]
        all: bool,
    },
    /// Run end-to-end scenarios
    E2e(e2e::Options),
    /// Test hosts and their faults
    #[command(subcommand)]
    Lab(lab::cli::LabCommand),
    /// Time the built program
    Bench(bench::Options),
}

fn main() -> ExitCode {
    let task = Task::parse();
    let outcome = Lab::from_env().and_then(|lab| match task {
        Task::Demo(options) => demo::run(&lab, &options),
        Task::Test { all } => test(&lab, all),
        Task::E2e(options) => e2e::run(&lab, &options),
        Task::Lab(command) => command.run(&lab),
        Task::Bench(options) => bench::run(&lab, options),
    });
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn test(lab: &Lab, all: bool) -> Result<()> {
    let versions: &[&str] = if all { &prepare::VERSIONS } else { &[prepare::DEFAULT_VERSION] };
    versions.iter().try_for_each(|version| prepare::prepare(lab, version))?;
    cargo::command()
        .args(["test", "--workspace"])
        .env("QUORATE_TEST_PROGRAMS", prepare::test_programs(lab)?)
        .env("QUORATE_TEST_KUBEADM", std::env::join_paths(prepare::prepared_kubeadms(lab))?)
        .show()?;
    e2e::run(lab, &e2e::Options { all, ..Default::default() })
}
