//! Reads what is installed on this host.

use quorate_model::base::Program;
use std::collections::BTreeSet;
use std::fs;
use std::io::Read;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::Result;
use quorate_model::cluster::EtcdLayout;
use quorate_model::observed::{Disk, EtcdMember, Installation};
use quorate_model::stored::Record;

use crate::sys::disk::names_in;
use crate::sys::state::HostState;

/// Of a larger file, such as a program, only the start is read.
const MAX_FILE_BYTES: u64 = 1 << 20;
const VERSION_TIMEOUT: Duration = Duration::from_secs(10);

struct HostDisk<'a> {
    state: &'a HostState,
    /// The programs that are not asked for their version; `None` for all.
    unasked: Option<BTreeSet<String>>,
}

/// Of the programs that Quorate installed, runs only those whose version nothing else reports.
pub fn installation(state: &HostState) -> Installation {
    let mut owned = record(state).map(|record| record.owned.files).unwrap_or_default();
    owned.retain(|path| ![Program::Runc, Program::Bridge].map(Program::host_path).contains(path));
    Installation::read(&HostDisk { state, unasked: Some(owned) })
}

/// Runs no program, so only images have a version.
pub fn files(state: &HostState) -> Installation {
    Installation::read(&HostDisk { state, unasked: None })
}

impl Disk for HostDisk<'_> {
    fn read(&self, path: &str) -> Option<String> {
        let (path, mut bytes) = (Some(self.state.path(path)).filter(|path| path.is_file())?, Vec::new());
        let mut file = fs::File::open(path).ok()?;
        file.by_ref().take(4).read_to_end(&mut bytes).ok()?;
        if bytes != b"\x7fELF" {
            file.take(MAX_FILE_BYTES).read_to_end(&mut bytes).ok()?;
        }
        Some(String::from_utf8_lossy(&bytes).into_owned())
    }

    fn exists(&self, path: &str) -> bool {
        self.state.path(path).exists()
    }

    fn list(&self, folder: &str) -> Vec<String> {
        BTreeSet::from_iter(names_in(&self.state.path(folder))).into_iter().collect()
    }

    fn resolve(&self, path: &str) -> String {
        let resolved = || {
            let (root, real) = (self.state.path("/").canonicalize().ok()?, self.state.path(path).canonicalize().ok()?);
            Some(format!("/{}", real.strip_prefix(root).ok()?.to_str()?))
        };
        resolved().unwrap_or_else(|| path.to_owned())
    }

    fn version_text(&self, program: &str) -> Option<String> {
        // A wrapper script might ignore the argument, and start the real thing.
        if self.unasked.as_ref()?.contains(program) || self.read(program)? != "\x7fELF" {
            return None;
        }
        let mut command = Command::new(self.state.path(program));
        command.arg("--version").env_clear().stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let (mut child, deadline) = (command.spawn().ok()?, Instant::now() + VERSION_TIMEOUT);
        while child.try_wait().is_ok_and(|status| status.is_none()) {
            if Instant::now() > deadline {
                child.kill().ok();
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        // The CNI plugins print it as an error.
        let output = child.wait_with_output().ok()?;
        let text = if output.stdout.is_empty() && output.status.success() { output.stderr } else { output.stdout };
        Some(String::from_utf8_lossy(&text).into_owned())
    }
}

/// Runs no program, so a unit's version is unknown.
/// An etcd of someone else's on a host of a cluster that is known to run its own otherwise is no member.
pub fn member(state: &HostState) -> Option<EtcdMember> {
    let is_unrelated = || record(state).is_some_and(|record| record.claim.settings.etcd_layout != EtcdLayout::Other);
    let found = EtcdMember::read(&HostDisk { state, unasked: None });
    found.filter(|member| member.layout != EtcdLayout::Other || !is_unrelated())
}

/// A record that cannot be read stops no rescue.
pub fn record(state: &HostState) -> Option<Record> {
    state.record().ok().flatten()
}

/// Changes the record, if the host has one.
pub fn note(state: &HostState, change: impl FnOnce(&mut Record)) -> Result<()> {
    state.require_lock()?;
    if record(state).is_some() { state.update_record(change) } else { Ok(()) }
}
