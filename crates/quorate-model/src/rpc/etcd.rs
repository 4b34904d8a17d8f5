//! Calls about the etcd member on the helper's own host.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::calls;
use crate::cluster::{Member, MemberId, PeerUrl};
use crate::observed::LocalEtcd;

calls! {
    ObserveEtcd => LocalEtcd,
    StartEtcd => (),
    SealEtcd => bool,
    ClearEtcd => (),
    ChangeMembers => Result<Vec<Member>, EtcdError>,
    Defragment => Result<(), EtcdError>,
    CommitMark => Result<(), EtcdError>,
    JoinProgress => Transfer,
    PrepareForNextMinor => Option<String>,
}

/// Works towards the state in which the member can start as the next minor release. Says what is still lacking.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct PrepareForNextMinor;

/// Answers within about two seconds, and at once where etcd is healthy, stopped or absent.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum ObserveEtcd {
    Quickly,
    /// Gives a busy member five times as long.
    Patiently,
}

impl ObserveEtcd {
    pub fn stretch(self, limit: Duration) -> Duration {
        match self {
            Self::Quickly => limit,
            Self::Patiently => limit * 5,
        }
    }
}

/// Writes the membership file, then enables and starts the unit.
#[derive(Debug, Serialize, Deserialize)]
pub struct StartEtcd {
    pub start: Start,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Start {
    /// As `new`, with the founders in the host's own record. Refused without them.
    Found,
    /// As `existing`, with the list that adding it returned. The member with this ID is the host's own.
    Join { own: MemberId, members: Vec<Member> },
}

/// Once the member has data: drops the record's founders and rewrites the membership file, so that it can never
/// start as `new` or join by itself again. False while it has no data.
#[derive(Debug, Serialize, Deserialize)]
pub struct SealEtcd;

/// Stops and disables the unit, and takes the data, the membership file and the record's founders away.
#[derive(Debug, Serialize, Deserialize)]
pub struct ClearEtcd {
    /// Moves the data aside, below Quorate's own folder, instead of deleting it.
    pub keep_data: bool,
}

/// Gives the member list afterwards.
#[derive(Debug, Serialize, Deserialize)]
pub enum ChangeMembers {
    AddLearner(PeerUrl),
    Promote(MemberId),
    Remove(MemberId),
    Move(MemberId, PeerUrl),
    /// Must be sent to the leader's host.
    MoveLeader(MemberId),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum EtcdError {
    #[error("etcd wants its members connected for 5 s first")]
    Unhealthy,
    #[error("the learner has not caught up")]
    NotInSync,
    #[error("the member is a voter already")]
    AlreadyVoter,
    #[error("etcd has a learner already")]
    TooManyLearners,
    #[error("a member has this peer URL already")]
    PeerUrlExists,
    #[error("too few members have started")]
    NotEnoughStarted,
    #[error("etcd has no such member")]
    MemberNotFound,
    #[error("this member is not the leader")]
    NotLeader,
    /// No leader, a timeout or a lost connection: the change may or may not have happened.
    #[error("no answer from etcd: {0}")]
    Unknown(String),
    #[error("etcd refused: {0}")]
    Other(String),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Defragment;

/// Commits a log entry that changes no data, through this voter.
#[derive(Debug, Serialize, Deserialize)]
pub struct CommitMark;

#[derive(Debug, Serialize, Deserialize)]
pub struct JoinProgress;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Transfer {
    /// The newest `member/snap/tmp*` file and its size. A new name means that the transfer began again from zero.
    pub snapshot: Option<(String, u64)>,
    /// The bytes written in the data folder, which also grows while a log is replayed instead.
    pub data_bytes: u64,
}
