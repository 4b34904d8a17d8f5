//! Runs the system's programs.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Output, Stdio};

use anyhow::{Context, Result, bail};
use tokio::io::AsyncWriteExt;
use tokio::process::{Child, Command};

pub const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub fn is_installed(program: &str) -> bool {
    find(program).is_some()
}

fn find(program: &str) -> Option<PathBuf> {
    let can_run = |path: &PathBuf| path.metadata().is_ok_and(|own| own.is_file() && own.mode() & 0o111 != 0);
    PATH.split(':').map(|folder| Path::new(folder).join(program)).find(can_run)
}

/// A command that inherits nothing, neither a proxy setting nor the RPC stream, and dies with its caller.
pub fn new(program: &str) -> Command {
    // Given a whole path, the standard library spawns it without copying this process first.
    let mut command = Command::new(find(program).unwrap_or_else(|| program.into()));
    command.env_clear().env("PATH", PATH).env("LC_ALL", "C").kill_on_drop(true);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// Gives standard output, or fails with standard error.
pub async fn run(program: &str, args: &[&str]) -> Result<String> {
    run_with_input(program, args, "").await
}

pub async fn run_with_input(program: &str, args: &[&str], input: &str) -> Result<String> {
    let child =
        new(program).args(args).stdin(Stdio::piped()).spawn().with_context(|| format!("cannot run {program}"))?;
    let output = feed(child, input).await?;
    if !output.status.success() {
        bail!("`{program} {}` failed: {}", args.join(" "), String::from_utf8_lossy(&output.stderr).trim());
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Writes `input` to a program, and waits for its end.
pub async fn feed(mut child: Child, input: &str) -> Result<Output> {
    let stdin = child.stdin.take();
    let feed = async move {
        // A program that exits early explains itself better than the broken pipe does.
        if let Some(mut stdin) = stdin {
            stdin.write_all(input.as_bytes()).await.ok();
        }
    };
    Ok(tokio::join!(feed, child.wait_with_output()).1?)
}
