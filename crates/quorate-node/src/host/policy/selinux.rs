//! SELinux's mode, in the running kernel and for the next boot.

use std::fs;

use anyhow::{Context, Result};
use quorate_shared::atomic;

use crate::sys::disk::text;
use crate::sys::state::HostState;

const CONFIG: &str = "/etc/selinux/config";
const ENFORCE: &str = "/sys/fs/selinux/enforce";
const PERMISSIVE: &str = "SELINUX=permissive";
/// Before the line that was replaced, which stays as a comment for a reset to put back.
const MARK: &str = "# Before Quorate: ";

fn is_enforcing(line: &str) -> bool {
    let mode = line.trim().strip_prefix("SELINUX=").map(|mode| mode.trim_matches('"'));
    mode.is_some_and(|mode| mode.eq_ignore_ascii_case("enforcing"))
}

/// A kernel that runs without SELinux is left so, whatever the file says.
pub fn enforces(state: &HostState) -> bool {
    state.path(ENFORCE).exists()
        && (text(state, ENFORCE).trim() == "1" || text(state, CONFIG).lines().any(is_enforcing))
}

fn rewrite(state: &HostState, change: impl FnMut(&str) -> String) -> Result<()> {
    let before = text(state, CONFIG);
    let after: String = before.split_inclusive('\n').map(change).collect();
    if after == before {
        return Ok(());
    }
    // On Red Hat's systems other paths are links to this one, never the reverse.
    atomic::write(&state.path(CONFIG), after.as_bytes(), 0o644)
}

pub fn make_permissive(state: &HostState) -> Result<()> {
    rewrite(state, |line| {
        if is_enforcing(line) { format!("{MARK}{}\n{PERMISSIVE}\n", line.trim()) } else { line.to_owned() }
    })?;
    fs::write(state.path(ENFORCE), "0").context("cannot make SELinux permissive")
}

/// Only for the next boot: enforcing at once could stop whatever has started meanwhile.
pub fn restore(state: &HostState) -> Result<()> {
    let mut replaced: Option<String> = None;
    rewrite(state, |line| match (line.strip_prefix(MARK), replaced.take()) {
        (Some(original), _) => {
            replaced = Some(original.to_owned());
            String::new()
        }
        (None, Some(original)) if line.trim() == PERMISSIVE => original,
        _ => line.to_owned(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::fixture::host_with;

    #[test]
    fn permissive_lasts_and_a_reset_puts_the_file_back() {
        let config = "# SELINUX=enforcing is safest\nSELINUX=enforcing\nSELINUXTYPE=targeted\n";
        let (_root, state) = host_with(&[(CONFIG, config), (ENFORCE, "1")]);
        assert!(enforces(&state));
        for _ in 0..2 {
            make_permissive(&state).unwrap();
            assert!(!enforces(&state));
            assert_eq!(text(&state, CONFIG).matches("\nSELINUX=permissive\n").count(), 1);
        }
        restore(&state).unwrap();
        assert_eq!(text(&state, CONFIG), config);
        assert!(enforces(&state) && !enforces(&host_with(&[(CONFIG, config)]).1));
    }
}
