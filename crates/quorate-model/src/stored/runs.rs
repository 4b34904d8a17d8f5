//! The runs that have begun and not ended. The control planes' records have them, so that any later command knows.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub const APPLY: &str = "quorate apply";
pub const RECOVER: &str = "quorate recover";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Runs {
    /// Rises with each change, so that a host which was away does not bring an ended run back.
    pub(crate) serial: u64,
    /// By the command that finishes it, when each began, in seconds since 1970.
    pub(crate) open: BTreeMap<String, i64>,
}

impl Runs {
    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }

    pub fn is_newer_than(&self, other: &Self) -> bool {
        self.serial > other.serial
    }

    pub fn has_open(&self) -> bool {
        !self.open.is_empty()
    }

    pub fn began(&self, command: &str) -> Option<i64> {
        self.open.get(command).copied()
    }

    pub fn is_open(&self, command: &str) -> bool {
        self.open.keys().any(|open| is_same_job(open, command))
    }

    #[must_use]
    pub fn begin(mut self, command: &str, now: i64) -> Self {
        self.open.entry(command.to_owned()).or_insert(now);
        Self { serial: self.serial + 1, ..self }
    }

    /// Once `command` has succeeded. `None` if that ends no run.
    pub fn end(&self, command: &str) -> Option<Self> {
        // A whole `apply` leaves the hosts as the file says, whatever was tried before.
        let is_ended = |open: &str| is_same_job(open, command) || command == APPLY;
        let mut open = self.open.clone();
        open.retain(|other, _| !is_ended(other));
        (open != self.open).then_some(Self { serial: self.serial + 1, open })
    }
}

/// A recovery can be finished through any host, or with the cluster file; and a reboot with another command.
fn is_same_job(one: &str, other: &str) -> bool {
    one.split(" #").next() == other.split(" #").next() || one.starts_with(RECOVER) && other.starts_with(RECOVER)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_recovery_ends_through_another_host() {
        let runs = Runs::default().begin("quorate recover n1", 0).begin(APPLY, 0);
        assert!(runs.is_open(RECOVER));
        assert_eq!(Vec::from_iter(runs.end("quorate recover n2").unwrap().open.into_keys()), [APPLY]);
    }
}
