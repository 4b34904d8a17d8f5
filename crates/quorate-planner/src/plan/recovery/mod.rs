//! Plans the way back to a quorum that does the least harm.
//!
//! Unless starting stopped members is enough, one member survives: the one with the longest log. That lets its host
//! shut out every peer, under whatever address, and the others lose nothing by joining again as learners.

mod order;
mod planner;
mod steps;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use quorate_model::base::NodeName;
use quorate_model::cluster::{Member, MemberId};
use quorate_model::rpc::DataReport;
use quorate_model::stored::{Loss, Obstacle};

pub use self::order::{next_removal, stand_ins};
pub use self::planner::{plan, plan_without_second_voter};
pub use self::steps::{label, revive_api};

pub type Reports = BTreeMap<NodeName, DataReport>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Recovery {
    /// The ways in which acknowledged writes could be lost.
    pub losses: Vec<Loss>,
    pub strategy: Strategy,
    /// Hosts whose member is stopped, and whose data is moved aside.
    pub set_aside: Vec<NodeName>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Strategy {
    /// There is a quorum. `unfinished` still has the rules and files of a recovery that was interrupted.
    Tidy {
        unfinished: Option<NodeName>,
    },
    Start {
        hosts: Vec<NodeName>,
    },
    Rebuild(Rebuild),
}

/// Shrinks etcd to one member.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rebuild {
    pub survivor: NodeName,
    pub id: MemberId,
    pub leaving: Vec<Member>,
    /// The names of those of `leaving` whose hosts did not show their data.
    pub unseen: Vec<String>,
    pub method: Method,
    /// An interrupted run has chosen the survivor already.
    pub resumed: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Method {
    StandIns { signer: NodeName },
    Force(Obstacle),
}
