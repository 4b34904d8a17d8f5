//! What the daemon does from time to time. Each scheduled task is a process of its own, so that the balancer never waits for one.

mod defragment;
mod renewal;
mod requests;

use std::str::FromStr;
use std::sync::Arc;

use anyhow::Result;
use quorate_model::base::DAEMON_CONFIG;
use quorate_model::stored::Config;

use crate::etcd::epoch;
use crate::sys::state::HostState;

#[derive(Clone, Copy, Debug)]
pub enum ScheduledTask {
    BackUp,
    Renew,
    Defragment,
    /// Before etcd starts at a boot.
    Hear,
    /// Before containerd starts.
    MergeDropIns,
}

impl ScheduledTask {
    pub fn name(self) -> &'static str {
        match self {
            Self::BackUp => "back-up",
            Self::Renew => "renew",
            Self::Defragment => "defragment",
            Self::Hear => "hear",
            Self::MergeDropIns => "merge-drop-ins",
        }
    }

    /// Gives a line for the journal, or nothing if there was nothing to do.
    pub async fn run(self) -> Result<Option<String>> {
        let state = Arc::new(HostState::at("/"));
        match self {
            Self::BackUp => crate::backup::schedule::run(state).await.map(|place| Some(format!("saved {place}"))),
            Self::Renew => renewal::run(state).await,
            Self::Defragment => defragment::run(state).await,
            Self::Hear => hear_once(&state).await,
            Self::MergeDropIns => crate::runtime::config::merge_drop_ins(&state).map(|()| None),
        }
    }
}

/// Once for each boot, so that a restart of the daemon waits for no dead peer.
async fn hear_once(state: &HostState) -> Result<Option<String>> {
    let config = Config::parse(&std::fs::read(state.path(DAEMON_CONFIG))?)?;
    let is_first = std::fs::File::create_new(state.path("/run/quorate-heard")).is_ok();
    // At a first start there is no member to drop, and the others may not listen yet.
    let has_member = state.path(&crate::etcd::local::data_dir(state)).join("member").exists();
    if is_first && has_member { epoch::hear(state, config.peers()).await } else { Ok(None) }
}

impl FromStr for ScheduledTask {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        [Self::BackUp, Self::Renew, Self::Defragment, Self::Hear, Self::MergeDropIns]
            .into_iter()
            .find(|task| task.name() == name)
            .ok_or_else(|| "no such task".into())
    }
}
