//! Running a program where it can change nothing, to hear what it makes of its settings.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::calls;
use crate::base::{File, Program, Secret};

calls! {
    TryProgram => Tried,
}

/// Where the program finds its `files`, each below its own path. It can write here, and only here.
pub const TRIAL_ROOT: &str = "/tmp/files";

/// A private key that is made for the one run.
pub const TRIAL_KEY: &str = "/tmp/files/throwaway.key";

/// Runs it as `nobody`, with no network and a `/tmp` of its own.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TryProgram {
    pub executable: Executable,
    pub args: Vec<String>,
    pub env: BTreeMap<String, Secret>,
    pub files: Vec<File>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Executable {
    /// By its path.
    Installed(String),
    /// This session has uploaded it for that.
    Sent(Program),
    InImage {
        image: String,
        command: String,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tried {
    /// False also if it was still running when its time was up.
    pub has_failed: bool,
    /// Its standard error, which may repeat any value.
    pub log: Secret,
}
