//! Calls that regain a lost quorum. All but [`InspectData`] need the lock, and all can be repeated.

use std::collections::BTreeSet;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::calls;
use crate::base::NodeName;
use crate::cluster::{LogPosition, Member, MemberId};
use crate::stored::{Journal, Loss};

calls! {
    InspectData => DataReport,
    WakeEtcd => (), RedirectPeers => (),
    NoteFailedStart => (),
    YieldTo => (),
    BeginRecovery => (),
    MakeStandInKey => StandInKey,
    RunStandIns => (),
    WatchStandIns => StandIns,
    NoteStall => (),
    ForceNewCluster => (),
    FinishRecovery => (),
    ReviveApi => ApiState,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct InspectData {
    /// Reading the log takes a moment, and tells nothing while there is a quorum.
    pub read_log: bool,
}

/// What a host can contribute to a recovery.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DataReport {
    /// `None` without a readable log.
    pub log_end: Option<LogPosition>,
    pub committed: Option<u64>,
    /// The host has booted since its member is last known to have served, so the others may have gone on meanwhile.
    pub was_away: bool,
    /// The hosts from which an epoch has gone on without this member. The operator's side fills this in.
    pub dropped_for: Option<Vec<NodeName>>,
    /// Likewise: it may hold writes that those lack.
    pub has_diverged: bool,
    pub data_bytes: u64,
    /// Where copies and stand-ins are kept.
    pub free_bytes: u64,
    /// It has the key of etcd's CA.
    pub can_sign: bool,
    /// It has a working nftables or iptables.
    pub can_redirect: bool,
    /// It is one of etcd's first members, and has yet to start.
    pub founding: bool,
    /// Its member is a static pod that does not run, and that the kubelet may hold back for minutes.
    pub backing_off: bool,
    /// Starting its member was tried in the last minutes, and failed.
    pub failed_start: bool,
    pub journal: Journal,
}

/// Enables and starts a member that has data.
#[derive(Debug, Serialize, Deserialize)]
pub struct WakeEtcd;

/// Keeps the next observations from trying the same start for ever.
#[derive(Debug, Serialize, Deserialize)]
pub struct NoteFailedStart;

/// Tells a stopped member which host goes on without it, for the case that the next run cannot see that host.
#[derive(Debug, Serialize, Deserialize)]
pub struct YieldTo {
    pub survivor: NodeName,
}

/// The commit point. Makes this host the survivor: writes the journal, keeps etcd from starting at boot, cuts it off
/// from all peers, copies its data, and starts it if it is stopped.
#[derive(Debug, Serialize, Deserialize)]
pub struct BeginRecovery {
    pub leaving: Vec<Member>,
    pub losses: Vec<Loss>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct MakeStandInKey {
    pub members: Vec<Member>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct StandInKey {
    pub public_key: String,
    /// Those under which stand-ins are dialled, and from which they dial.
    pub addresses: BTreeSet<IpAddr>,
}

/// Replaces any stand-ins with blank ones for these members. They end with the session.
#[derive(Debug, Serialize, Deserialize)]
pub struct RunStandIns {
    pub stand_for: BTreeSet<MemberId>,
    /// The survivor's whole list.
    pub members: Vec<Member>,
    pub certificate: String,
}

/// Also hands the leadership to the survivor, should a stand-in have it.
#[derive(Debug, Serialize, Deserialize)]
pub struct WatchStandIns;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StandIns {
    pub running: BTreeSet<MemberId>,
    pub data_bytes: u64,
    /// The last warnings and errors that they logged.
    pub complaints: Vec<String>,
}

/// Stops the stand-ins, and counts a run in which they did not help.
#[derive(Debug, Serialize, Deserialize)]
pub struct NoteStall;

/// Runs etcd once with `--force-new-cluster`, outside its unit, unless this recovery has done so already.
#[derive(Debug, Serialize, Deserialize)]
pub struct ForceNewCluster;

/// Takes stand-ins, rules and files away, lets etcd start at boot again, and retires the members that left.
#[derive(Debug, Serialize, Deserialize)]
pub struct FinishRecovery;

/// Looks at the host's API server, after hurrying it along if asked to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ReviveApi {
    Look,
    /// Restarts the kubelet if a pod of the control plane does not run.
    StartPods,
    /// Ends the API server first.
    RestartServer,
    /// Ends a scheduler that began without the API, and so may wait a minute before it asks again.
    RestartScheduler,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ApiState {
    /// The host is no control plane.
    Absent,
    /// `faults` are the files that its kubelet lacks.
    Stopped {
        faults: Vec<String>,
    },
    Unready {
        process: i32,
    },
    Ready,
}

/// Leads this host's connections to each first address to the second. With none, it ends that.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RedirectPeers(pub Vec<(std::net::SocketAddr, std::net::SocketAddr)>);
