//! Runs the operator's own command, or a hook.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use quorate_model::rpc::RunCommand;
use quorate_shared::command;
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::sys::state::HostState;

const SHOWN_LINES: usize = 12;

pub async fn run(state: Arc<HostState>, RunCommand { command, env, stops_at_failure }: RunCommand) -> Result<()> {
    state.require_lock()?;
    let mut shell = command::new("sh");
    shell
        .args([if stops_at_failure { "-ec" } else { "-c" }, r#"exec 2>&1; eval "$QUORATE_RUN""#])
        .env("QUORATE_RUN", command.expose())
        .envs(env);
    let mut shell =
        shell.env("HOME", "/root").env("DEBIAN_FRONTEND", "noninteractive").spawn().context("cannot run sh")?;
    let (mut output, mut last) =
        (BufReader::new(shell.stdout.take().context("sh has no output")?).split(b'\n'), Vec::new());
    // A daemon that the command starts may keep the output open for good.
    let status = loop {
        tokio::select! {
            biased;
            Ok(Some(line)) = output.next_segment() => {
                last.push(format!("\n  | {}", String::from_utf8_lossy(&line[..line.len().min(400)])));
                last.drain(..last.len().saturating_sub(SHOWN_LINES));
            }
            status = shell.wait() => break status?,
        }
    };
    ensure!(status.success(), "the command ended with {status}{}", last.concat());
    Ok(())
}
