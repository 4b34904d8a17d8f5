//! What a program's file says about itself: the machine that it is for, and its version.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use quorate_model::base::{Arch, Code, Finding, Version};

const ELF_HEADER_BYTES: usize = 64;
const TIMEOUT: Duration = Duration::from_secs(20);

pub fn runs_on(path: &Path, arch: Arch) -> Result<(), Finding> {
    let fault = fault(path, arch).unwrap_or_else(|error| Some(format!("cannot be read: {error}")));
    fault.map_or(Ok(()), |fault| {
        let fix = format!("replace it with a readable copy of the linux-{arch} build");
        Err(Code::ArtifactUnusable.error(format!("{} {fault}", path.display()), fix))
    })
}

fn fault(path: &Path, wanted: Arch) -> io::Result<Option<String>> {
    let (file, mut header) = (File::open(path)?, Vec::new());
    let length = file.metadata()?.len();
    file.take(ELF_HEADER_BYTES as u64).read_to_end(&mut header)?;
    if header.starts_with(b"#!") {
        return Ok(None);
    }
    if !header.starts_with(b"\x7fELF") || header.len() < ELF_HEADER_BYTES {
        return Ok(Some("is not a Linux program".to_owned()));
    }
    let number =
        |at: usize, bytes: usize| header[at..at + bytes].iter().rfold(0, |sum, &byte| sum << 8 | u64::from(byte));
    let actual = match number(18, 2) {
        0x3E => Some(Arch::Amd64),
        0xB7 => Some(Arch::Arm64),
        _ => None,
    };
    // The section headers usually come last, so a copy that was interrupted lacks them.
    let sections_end = number(40, 8).saturating_add(number(58, 2) * number(60, 2));
    Ok(match actual {
        None => Some(format!("is built for another processor than {wanted}")),
        Some(actual) if actual != wanted => Some(format!("is built for {actual}, not {wanted}")),
        Some(_) => (length < sections_end).then(|| format!("is cut short: {length} of {sections_end} bytes")),
    })
}

/// The architecture whose programs this machine can run.
pub fn native_arch() -> Option<Arch> {
    Arch::from_machine(std::env::consts::ARCH).filter(|_| cfg!(target_os = "linux"))
}

/// What `--version` prints, if the program runs here.
pub fn version(path: &Path) -> Option<Version> {
    // Unlike a pipe, a file never blocks either side.
    let mut output = tempfile::tempfile().ok()?;
    let mut command = Command::new(path);
    command
        .arg("--version")
        .env_clear()
        .stdin(Stdio::null())
        .stdout(output.try_clone().ok()?)
        .stderr(output.try_clone().ok()?);
    let deadline = Instant::now() + TIMEOUT;
    let wait = || {
        std::thread::sleep(Duration::from_millis(5));
        Instant::now() < deadline
    };
    let mut child = loop {
        match command.spawn() {
            Err(error) if error.kind() == ErrorKind::ExecutableFileBusy && wait() => {}
            spawned => break spawned.ok()?,
        }
    };
    while matches!(child.try_wait(), Ok(None)) && wait() {}
    child.kill().ok();
    child.wait().ok().filter(|status| status.success())?;

    let mut text = String::new();
    output.rewind().and_then(|()| output.take(4096).read_to_string(&mut text)).ok()?;
    // The later lines have the versions of specifications, and an earlier one may be a warning.
    let line = text.lines().find(|line| !line.contains("level=") && !line.contains(".go:"))?;
    line.split_whitespace().find_map(release)
}

/// The release in a word such as `v1.34.3`, `1.7.24~ds1` or `3.5.16-0`.
pub fn release(word: &str) -> Option<Version> {
    word.split(['-', '+', '~']).next()?.parse().ok()
}
