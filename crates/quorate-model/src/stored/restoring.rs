//! How far a restore has come. The control planes' records say so from its first change on, so that it can be resumed.

use serde::{Deserialize, Serialize};

use crate::base::{Code, Finding};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Restoring {
    /// The command that finishes it.
    pub command: String,
    /// The SHA-256 of the snapshot.
    pub snapshot: String,
    /// The hosts were blank.
    pub is_founding: bool,
    pub stage: Stage,
    /// No epoch from before it has this number or a higher one.
    pub since: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Stage {
    /// Some members may have the snapshot, and none runs with it.
    Begun,
    /// All have it, and may have taken writes since. It is not put in place again.
    Swapped,
    /// What is left is no more than `apply` does.
    Serving,
}

impl Restoring {
    #[must_use]
    pub fn at(&self, stage: Stage) -> Self {
        Self { stage, ..self.clone() }
    }

    /// An error for as long as no other command can make sense of the hosts.
    pub fn finding(&self) -> Finding {
        let (message, fix) = (
            "a restore has begun, and has not finished",
            format!("unless it is still at work, run `{}`", self.command),
        );
        match self.stage {
            Stage::Serving => Code::RunUnfinished.warning(message, fix),
            _ => Code::RestoreUnfinished.error(message, fix),
        }
    }
}
