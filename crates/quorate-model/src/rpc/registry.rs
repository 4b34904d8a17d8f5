//! The call that tests a pull. It needs no lock and no container runtime, and leaves nothing behind.

use serde::{Deserialize, Serialize};

use super::calls;
use crate::cluster::{ProxyVariables, Source};

calls! {
    ProbePull => Vec<Answer>,
}

/// Asks each source in turn for the image's manifest, as containerd would, until one has it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProbePull {
    /// Without one, only the login is tried.
    pub image: Option<String>,
    pub sources: Vec<Source>,
    pub proxy: ProxyVariables,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Answer {
    pub failure: Option<PullFailure>,
    /// The status or error, for a person.
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum PullFailure {
    Login,
    Untrusted,
    NotTls,
    Missing,
    Unreachable,
    ProxyRefused,
    ProxyUnreachable,
}
