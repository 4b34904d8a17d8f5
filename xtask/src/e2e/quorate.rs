//! Running the program under test: watching its progress, interrupting it, and reading its results.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::pty::{Winsize, openpty};
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;
use serde::Deserialize;
use serde_json::Value;

use crate::lab::Host;
use crate::process::last_lines;

/// Quorate promises no silent wait, so a run that prints nothing for this long has hung.
const SILENCE_LIMIT: Duration = Duration::from_secs(180);
const RUN_LIMIT: Duration = Duration::from_secs(600);

pub struct Invocation {
    command: Command,
    arguments: String,
    ssh_config: PathBuf,
    transcript: PathBuf,
    limit: Duration,
}

impl Invocation {
    /// Output is kept in `transcript` with the extensions `stdout` and `stderr`.
    pub fn new(command: Command, arguments: &str, ssh_config: PathBuf, transcript: PathBuf) -> Self {
        Self { command, arguments: arguments.into(), ssh_config, transcript, limit: RUN_LIMIT }
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    pub fn ssh_config(self, ssh_config: PathBuf) -> Self {
        Self { ssh_config, ..self }
    }

    pub fn within(self, limit: Duration) -> Self {
        Self { limit, ..self }
    }

    pub fn start(self) -> Result<Running> {
        let stdout = File::create(self.transcript.with_extension("stdout"))?;
        self.start_with(stdout.into())
    }

    /// Runs to the end with a terminal of 80 columns as standard output.
    pub fn on_screen(self) -> Result<Outcome> {
        let terminal = openpty(&Winsize { ws_row: 24, ws_col: 80, ws_xpixel: 0, ws_ypixel: 0 }, None)?;
        // A child that kept this would keep the terminal open.
        fcntl(&terminal.slave, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC))?;
        let (mut screen, path) = (File::from(terminal.master), self.transcript.with_extension("stdout"));
        let mut copy = File::create(&path)?;
        // Reading ends with an error once nobody has the other end open.
        let reader = std::thread::spawn(move || std::io::copy(&mut screen, &mut copy).ok());
        let outcome = self.env("TERM", "xterm").start_with(terminal.slave.into())?.finish()?;
        reader.join().ok();
        Ok(Outcome { stdout: fs::read_to_string(path)?.replace("\r\n", "\n"), ..outcome })
    }

    fn start_with(mut self, stdout: Stdio) -> Result<Running> {
        let stderr = self.transcript.with_extension("stderr");
        fs::write(self.transcript.with_extension("command"), format!("quorate {}\n", self.arguments))?;
        self.command.arg("--ssh-config").arg(&self.ssh_config);
        self.command.stdin(Stdio::null()).stdout(stdout).stderr(File::create(&stderr)?);
        Ok(Running {
            child: self.command.spawn().context("cannot start quorate")?,
            progress: BufReader::new(File::open(stderr)?),
            line: Vec::new(),
            start: Instant::now(),
            invocation: self,
        })
    }

    pub fn finish(self) -> Result<Outcome> {
        self.start()?.finish()
    }

    pub fn succeed(self) -> Result<Outcome> {
        self.finish()?.exited(0)
    }
}

/// A line of progress: `[  12.3s] HOST VERB KIND: TEXT`.
#[derive(Debug, PartialEq)]
pub struct Event {
    pub verb: String,
    pub kind: String,
    pub text: String,
}

impl Event {
    pub fn parse(line: &str) -> Option<Self> {
        let (_, rest) = line.strip_prefix('[')?.split_once("s] ")?;
        let (head, text) = rest.split_once(':').unwrap_or((rest, ""));
        let [_host, verb, kind] = head.split_whitespace().collect::<Vec<_>>()[..] else { return None };
        Some(Self { verb: verb.into(), kind: kind.into(), text: text.trim().into() })
    }
}

pub struct Running {
    child: Child,
    progress: BufReader<File>,
    line: Vec<u8>,
    start: Instant,
    invocation: Invocation,
}

impl Running {
    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id().cast_signed())
    }

    /// The next event, or `None` once the run has ended.
    pub fn next_event(&mut self) -> Result<Option<Event>> {
        let mut heard = Instant::now();
        loop {
            let ended = self.child.try_wait()?.is_some();
            self.progress.read_until(b'\n', &mut self.line)?;
            if self.line.ends_with(b"\n") {
                heard = Instant::now();
                if let Some(event) = Event::parse(&String::from_utf8_lossy(&std::mem::take(&mut self.line))) {
                    return Ok(Some(event));
                }
            } else if ended {
                return Ok(None);
            } else if heard.elapsed() > SILENCE_LIMIT || self.start.elapsed() > self.invocation.limit {
                bail!("gave up on {}", self.outcome(None)?);
            } else {
                std::thread::sleep(Duration::from_millis(3));
            }
        }
    }

    /// Lets the run go on until this event.
    pub fn until(&mut self, verb: &str, kind: &str) -> Result<()> {
        while let Some(event) = self.next_event()? {
            if event.verb == verb && event.kind == kind {
                return Ok(());
            }
        }
        let code = self.child.wait()?.code();
        bail!("`{verb} {kind}` never came in {}", self.outcome(code)?)
    }

    /// Holds the run still meanwhile, so that a fault lands at the step it is meant for.
    pub fn paused<T>(&self, action: impl FnOnce() -> Result<T>) -> Result<T> {
        kill(self.pid(), Signal::SIGSTOP)?;
        let result = action();
        kill(self.pid(), Signal::SIGCONT)?;
        result
    }

    /// Signals the whole process group, as a terminal does.
    pub fn ctrl_c(&self) -> Result<()> {
        Ok(killpg(self.pid(), Signal::SIGINT)?)
    }

    /// Leaves the outcome to [`finish`](Self::finish), since the run may have ended first.
    pub fn kill_now(&mut self) -> Result<()> {
        Ok(self.child.kill()?)
    }

    /// `kill -9` of Quorate alone: its SSH clients are left to notice.
    pub fn kill(mut self) -> Result<()> {
        self.kill_now()?;
        self.child.wait()?;
        self.note("killed")
    }

    pub fn finish(mut self) -> Result<Outcome> {
        while self.next_event()?.is_some() {}
        let status = self.child.wait()?;
        self.note(&status.to_string())?;
        self.outcome(status.code())
    }

    fn note(&self, ending: &str) -> Result<()> {
        let mut file = File::options().append(true).open(self.invocation.transcript.with_extension("command"))?;
        Ok(writeln!(file, "{ending} after {:.1} s", self.start.elapsed().as_secs_f64())?)
    }

    fn outcome(&self, code: Option<i32>) -> Result<Outcome> {
        let read = |stream| fs::read(self.invocation.transcript.with_extension(stream));
        Ok(Outcome {
            arguments: self.invocation.arguments.clone(),
            code,
            stdout: String::from_utf8_lossy(&read("stdout")?).into(),
            stderr: String::from_utf8_lossy(&read("stderr")?).into(),
            seconds: self.start.elapsed().as_secs_f64(),
        })
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

pub struct Outcome {
    arguments: String,
    /// `None` if it did not exit by itself.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
    pub seconds: f64,
}

#[derive(Debug, Deserialize)]
pub struct Finding {
    pub code: String,
    pub severity: String,
    pub hosts: Vec<String>,
    /// The whole finding, as JSON.
    #[serde(skip)]
    pub text: String,
}

impl Finding {
    pub fn names(&self, hosts: &[Host]) -> Result<()> {
        let named = |host: &Host| self.hosts.contains(&host.name()) || self.text.contains(&host.name());
        ensure!(hosts.iter().all(named), "not all of {hosts:?} are named in {}", self.text);
        Ok(())
    }
}

impl Outcome {
    pub fn exited(self, code: i32) -> Result<Self> {
        ensure!(self.code == Some(code), "wanted exit status {code} from {self}");
        Ok(self)
    }

    /// Both streams.
    pub fn printed(&self) -> String {
        format!("{}{}", self.stdout, self.stderr)
    }

    pub fn mentions(&self, text: &str) -> Result<()> {
        ensure!(self.printed().contains(text), "no `{text}` in {self}");
        Ok(())
    }

    pub fn json(&self) -> Result<Value> {
        serde_json::from_str(&self.stdout).with_context(|| format!("no JSON document from {self}"))
    }

    /// The kinds of the steps, in order.
    pub fn steps(&self) -> Result<Vec<String>> {
        let document = self.json()?;
        let steps = document["steps"].as_array().with_context(|| format!("no `steps` in {self}"))?;
        // It goes with any edit of the file.
        let steps = steps.iter().filter(|step| step["summary"] != "Configure the backups' copy of the cluster file");
        steps.map(|step| step["kind"].as_str().map(Into::into).context("a step has no kind")).collect()
    }

    pub fn finding(&self, severity: &str, code: &str) -> Result<Finding> {
        for entry in self.json()?["findings"].as_array().into_iter().flatten() {
            let finding = Finding { text: entry.to_string(), ..Finding::deserialize(entry)? };
            if finding.severity == severity && finding.code == code {
                return Ok(finding);
            }
        }
        bail!("no {severity} {code} in {self}")
    }

    /// The error with which a check stopped the run.
    pub fn refused(self, code: &str) -> Result<Finding> {
        self.exited(3)?.finding("error", code)
    }
}

impl std::fmt::Display for Outcome {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let status = self.code.map_or("no exit status".into(), |code| format!("exit status {code}"));
        // Steps would crowd out the findings.
        let stdout = match serde_json::from_str::<Value>(&self.stdout) {
            Ok(Value::Object(mut document)) => {
                document.remove("steps");
                Value::Object(document).to_string()
            }
            _ => last_lines(&self.stdout, 20),
        };
        writeln!(f, "`quorate {}` ({status} after {:.1} s)", self.arguments, self.seconds)?;
        write!(f, "{}\n{stdout}", last_lines(&self.stderr, 30))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn progress_lines_are_told_from_messages() {
        let event = Event::parse("[  12.3s] n2 wait await-learner: etcd says: not yet\n").unwrap();
        assert_eq!([event.verb, event.kind, event.text], ["wait", "await-learner", "etcd says: not yet"]);
        assert_eq!(Event::parse("error[port-blocked]: n2 cannot be reached"), None);
    }
}
