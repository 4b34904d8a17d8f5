//! A backup on a disk: it gets its name only once it has been read back whole.
//!
//! Encryption is left to the `age` program, so that every kind of key and plugin that it knows works.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};
use quorate_model::stored::Backup;

use super::archive;
use crate::atomic;

const GZIP: &[u8] = &[0x1f, 0x8b];
const AGE: [&[u8]; 2] = [b"age-encryption.org/", b"-----BEGIN AGE"];

/// Stores what `produce` writes, with mode 0600. After a failure, `path` is as it was and nothing else is left.
pub fn store(path: &Path, recipients: &[String], produce: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<Backup> {
    let staged = atomic::staging_path(path);
    let attempt = || {
        let mut file = atomic::create_staged(path)?;
        let own_key = (!recipients.is_empty()).then(throwaway_key).transpose()?;
        match &own_key {
            None => produce(&mut file)?,
            Some((_, own)) => encrypt(file.try_clone()?, recipients.iter().chain([own]), produce)?,
        }
        file.sync_all()?;
        let read_back = match &own_key {
            None => archive::read(BufReader::new(File::open(&staged)?), &mut io::sink()),
            Some((identity, _)) => decrypt(&staged, Path::new("-"), identity, &mut io::sink()),
        };
        let backup = read_back.context("it does not read back")?;
        atomic::commit(file, path, 0o600).map(|()| backup)
    };
    attempt()
        .inspect_err(|_| drop(fs::remove_file(&staged)))
        .with_context(|| format!("{} was not written", path.display()))
}

/// Verifies a backup and copies its snapshot to `snapshot`. Gives `None` for a plain snapshot of etcd.
pub fn open(path: &Path, identity: Option<&Path>, snapshot: &mut dyn Write) -> Result<Option<Backup>> {
    let mut file = BufReader::new(File::open(path)?);
    let start = file.fill_buf()?;
    ensure!(!start.is_empty(), "it is empty");
    if AGE.iter().any(|mark| start.starts_with(mark)) {
        decrypt(path, identity.context("it is encrypted: name the key's file with --identity")?, "", snapshot).map(Some)
    } else if start.starts_with(GZIP) {
        archive::read(file, snapshot).map(Some)
    } else {
        archive::copy_snapshot(&mut file, snapshot).map(|()| None)
    }
}

/// An identity and its recipient, with which the writer can check a file that only others' keys open afterwards.
fn throwaway_key() -> Result<(String, String)> {
    let output = start(Command::new("age-keygen").stdin(Stdio::null()).stdout(Stdio::piped()))?.wait_with_output()?;
    let identity = String::from_utf8_lossy(&output.stdout).into_owned();
    let recipient = identity.split_whitespace().find(|word| word.starts_with("age1")).map(str::to_owned);
    Ok((identity, recipient.context("age-keygen made no key")?))
}

fn encrypt<'a>(
    to: File,
    recipients: impl Iterator<Item = &'a String>,
    produce: impl FnOnce(&mut dyn Write) -> Result<()>,
) -> Result<()> {
    let recipients = recipients.map(|recipient| format!("--recipient={recipient}"));
    let mut age = start(Command::new("age").arg("--encrypt").args(recipients).stdin(Stdio::piped()).stdout(to))?;
    let produced = produce(&mut age.stdin.take().context("age has no input")?);
    finish(age).and(produced)
}

fn decrypt(path: &Path, identity: &Path, input: &str, snapshot: &mut dyn Write) -> Result<Backup> {
    let mut age = Command::new("age");
    age.arg("--decrypt").arg("--identity").arg(identity).arg("--").arg(path);
    let mut age = start(age.stdin(Stdio::piped()).stdout(Stdio::piped()))?;
    age.stdin.take().context("age has no input")?.write_all(input.as_bytes())?;
    let mut plain = BufReader::new(age.stdout.take().context("age has no output")?);
    let backup = archive::read(&mut plain, snapshot);
    // A closed pipe would end age with a complaint that hides the real one.
    io::copy(&mut plain, &mut io::sink())?;
    finish(age).and(backup)
}

fn start(command: &mut Command) -> Result<Child> {
    let name = command.get_program().display().to_string();
    command.stderr(Stdio::piped()).spawn().with_context(|| format!("cannot run {name}; install the package `age`"))
}

fn finish(age: Child) -> Result<()> {
    let output = age.wait_with_output()?;
    ensure!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr).lines().next().unwrap_or("age failed")
    );
    Ok(())
}
