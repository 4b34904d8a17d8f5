//! Running programs, and waiting for things to become true.

use std::io::Write;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

/// A [`Command`] from a program and arguments of mixed types.
macro_rules! cmd {
    ($program:expr $(, $argument:expr)* $(,)?) => {{
        #[allow(unused_mut)]
        let mut command = std::process::Command::new($program);
        $(command.arg($argument);)*
        command
    }};
}
pub(crate) use cmd;

/// Ways to run a command to its end. A failure carries the command line and what it printed.
pub trait Run {
    /// Returns standard output.
    fn text(&mut self) -> Result<String>;
    /// Writes `input` to standard input, and returns standard output.
    fn feed(&mut self, input: &[u8]) -> Result<String>;
    /// Lets the command print to our own terminal.
    fn show(&mut self) -> Result<()>;

    /// Discards the output.
    fn run(&mut self) -> Result<()> {
        self.text().map(drop)
    }

    /// Whether the command ran and exited with 0.
    fn succeeds(&mut self) -> bool {
        self.text().is_ok()
    }
}

impl Run for Command {
    fn text(&mut self) -> Result<String> {
        self.feed(&[])
    }

    fn feed(&mut self, input: &[u8]) -> Result<String> {
        self.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = self.spawn().with_context(|| format!("cannot start `{}`", describe(self)))?;
        let mut stdin = child.stdin.take().context("no standard input")?;
        let output = std::thread::scope(|scope| {
            // A command that stops reading early explains itself through its exit status.
            scope.spawn(move || stdin.write_all(input).ok());
            child.wait_with_output()
        })?;
        let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
        ensure!(
            output.status.success(),
            "`{}` ended with {}\n{}",
            describe(self),
            output.status,
            last_lines(&format!("{stdout}{}", String::from_utf8_lossy(&output.stderr)), 20)
        );
        Ok(stdout)
    }

    fn show(&mut self) -> Result<()> {
        let status = self.status().with_context(|| format!("cannot start `{}`", describe(self)))?;
        ensure!(status.success(), "`{}` ended with {status}", describe(self));
        Ok(())
    }
}

fn describe(command: &Command) -> String {
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ")
}

/// A server that ends when this value is dropped, or this program dies.
pub struct Background(Child);

impl Background {
    /// Starts `server` as the continuation of the command line `place`.
    pub fn start(mut place: Command, server: Command) -> Result<Self> {
        place.args(["setpriv", "--pdeathsig=KILL"]).arg(server.get_program()).args(server.get_args());
        let child = place.stdin(Stdio::null()).stdout(Stdio::null()).spawn();
        Ok(Self(child.with_context(|| format!("cannot start `{}`", describe(&server)))?))
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}

pub fn last_lines(text: &str, count: usize) -> String {
    let lines: Vec<_> = text.lines().collect();
    lines[lines.len().saturating_sub(count)..].join("\n")
}

/// This very program, even after a rebuild has replaced its file.
pub fn myself() -> PathBuf {
    format!("/proc/{}/exe", std::process::id()).into()
}

pub fn on_path(program: &str) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path).any(|folder| folder.join(program).is_file())
}

/// Retries until `attempt` succeeds. Past the deadline, its last error is the cause.
pub fn eventually<T>(what: &str, seconds: u64, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    loop {
        match attempt() {
            Ok(value) => return Ok(value),
            Err(error) if start.elapsed().as_secs() >= seconds => {
                return Err(error.context(format!("waited {seconds} s for {what}")));
            }
            // Backing off leaves the processor to whatever we are waiting for.
            Err(_) => {
                std::thread::sleep((start.elapsed() / 4).clamp(Duration::from_millis(20), Duration::from_secs(1)))
            }
        }
    }
}

/// Runs `job` on every item at once, and returns the results in order.
pub fn in_parallel<I: Sync, T: Send>(items: &[I], job: impl Fn(&I) -> Result<T> + Sync) -> Result<Vec<T>> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = items.iter().map(|item| scope.spawn(|| job(item))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap_or_else(|e| std::panic::resume_unwind(e))).collect()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_names_the_command_and_quotes_its_output() {
        let error = cmd!("sh", "-c", "cat >&2; exit 7").feed(b"no such disk").unwrap_err().to_string();
        assert!(error.starts_with("`sh -c cat >&2; exit 7` ended with exit status: 7"), "{error}");
        assert!(error.ends_with("no such disk"), "{error}");
    }

    #[test]
    fn a_wait_that_runs_out_keeps_the_cause() {
        let error = eventually::<()>("the API", 0, || anyhow::bail!("refused")).unwrap_err();
        assert_eq!(format!("{error:#}"), "waited 0 s for the API: refused");
    }
}
