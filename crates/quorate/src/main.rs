//! The `quorate` program: the operator's command line, and the helper and daemon on each host.

use std::process::ExitCode;

use clap::Parser;
use quorate::commands::cli::{Cli, Command};
use tokio::runtime::Builder;

fn main() -> ExitCode {
    quorate::ssh::use_builtin_resolvers();
    let cli = Cli::parse();
    #[cfg(target_os = "linux")]
    if let Command::OnHost(role) = cli.command {
        return run_on(role.runtime(), role.serve());
    }
    run_on(Builder::new_multi_thread(), quorate::commands::run(cli))
}

fn run_on(mut builder: Builder, work: impl Future<Output = ExitCode>) -> ExitCode {
    match builder.enable_all().build() {
        Ok(runtime) => {
            let status = runtime.block_on(work);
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
