//! What the daemon does from time to time. Each chore is a process of its own, so that the balancer never waits for one.

mod renewal;
mod requests;

use std::str::FromStr;
use std::sync::Arc;

use anyhow::Result;

use crate::state::HostState;

#[derive(Clone, Copy, Debug)]
pub enum Chore {
    BackUp,
    Renew,
}

impl Chore {
    pub fn name(self) -> &'static str {
        match self {
            Self::BackUp => "back-up",
            Self::Renew => "renew",
        }
    }

    /// Gives a line for the journal, or nothing if there was nothing to do.
    pub async fn run(self) -> Result<Option<String>> {
        let state = Arc::new(HostState::at("/"));
        match self {
            Self::BackUp => crate::backup::schedule::run(state).await.map(|place| Some(format!("saved {place}"))),
            Self::Renew => renewal::run(state).await,
        }
    }
}

impl FromStr for Chore {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        [Self::BackUp, Self::Renew].into_iter().find(|chore| chore.name() == name).ok_or_else(|| "no such chore".into())
    }
}
