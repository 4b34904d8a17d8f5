//! The `quorate` program: the operator's command line, and the helper and daemon on each host.

use std::process::ExitCode;

use clap::Parser;
use quorate::cli::{Cli, Command};
use tokio::runtime::Builder;

fn main() -> ExitCode {
    quorate::ssh::use_builtin_resolvers();
    let cli = Cli::parse();
    // The daemon runs on every node for good, so it keeps to one thread.
    let mut builder = match cli.command {
        Command::Daemon | Command::Chore { .. } => Builder::new_current_thread(),
        _ => Builder::new_multi_thread(),
    };
    match builder.enable_all().build() {
        Ok(runtime) => {
            let status = runtime.block_on(quorate::commands::run(cli));
            // A read of standard input may still be waiting.
            runtime.shutdown_background();
            status
        }
        Err(error) => {
            eprintln!("error: cannot start: {error}");
            ExitCode::FAILURE
        }
    }
}
