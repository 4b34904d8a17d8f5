//! One lab at a time on a machine, and none left behind by a crash.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};

use anyhow::{Context, Result, bail};

use super::{Lab, require_root};
use crate::process::{cmd, myself};

// Namespace names are the machine's, so these do not depend on the lab's folder. A reboot clears them.
const LOCK: &str = "/run/quorate-lab.lock";
/// Names the folder of the lab that was started last.
const OWNER: &str = "/run/quorate-lab.owner";
/// Exists while hosts are meant to outlive the command that started them.
const KEPT: &str = "/run/quorate-lab.kept";

/// The right to start and remove hosts. Unless [`Claim::keep`] is called, they go when this process does.
pub struct Claim {
    reaper: Child,
}

impl Claim {
    /// Refuses while another lab runs, and clears away one that crashed.
    pub fn take(lab: &Lab) -> Result<Self> {
        Self::take_unless(lab, |earlier| fs::exists(KEPT).is_ok_and(|kept| kept) && !earlier.hosts().is_empty())
    }

    /// Removes a lab that was left up on purpose, too.
    pub fn take_over(lab: &Lab) -> Result<Self> {
        Self::take_unless(lab, |_| false)
    }

    fn take_unless(lab: &Lab, is_wanted: impl Fn(&Lab) -> bool) -> Result<Self> {
        require_root()?;
        let lock = File::options().create(true).append(true).open(LOCK).with_context(|| format!("opening {LOCK}"))?;
        if lock.try_lock().is_err() {
            bail!("the lab is in use by process {}; wait for it to end", fs::read_to_string(LOCK)?.trim());
        }
        fs::write(LOCK, std::process::id().to_string())?;
        if let Ok(dir) = fs::read_to_string(OWNER) {
            let earlier = Lab { dir: dir.into(), other_artifacts: None };
            if is_wanted(&earlier) {
                bail!("a lab is already up in {}; take it down with `cargo xtask lab down`", earlier.dir.display());
            }
            earlier.remove_everything()?;
        }
        fs::remove_file(KEPT).ok();
        fs::write(OWNER, lab.dir.as_os_str().as_encoded_bytes())?;
        // The reaper holds the lock from here on. Its own process group keeps Ctrl-C away from it.
        let mut reaper = cmd!(myself(), "lab", "reap");
        reaper.env("QUORATE_LAB", &lab.dir).stdin(Stdio::piped()).stdout(lock).process_group(0);
        Ok(Self { reaper: reaper.spawn().context("cannot start the lab's clean-up process")? })
    }

    /// Leaves the hosts running until `lab down`.
    pub fn keep(&self) -> Result<()> {
        fs::write(KEPT, "").with_context(|| format!("cannot write {KEPT}"))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        // Waiting closes the reaper's input, just as our death would.
        self.reaper.wait().ok();
    }
}

/// Waits for the claim's holder to end, however it does, and removes the hosts.
pub fn reap(lab: &Lab) -> Result<()> {
    std::io::copy(&mut std::io::stdin(), &mut std::io::sink())?;
    if !fs::exists(KEPT)? {
        lab.remove_everything()?;
        fs::remove_file(OWNER).ok();
    }
    Ok(())
}
