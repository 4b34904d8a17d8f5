//! The steps of a membership plan.

use quorate_model::base::NodeName;
use quorate_model::cluster::{Member, MemberId, PeerUrl};
use quorate_model::observed::EtcdView;

use crate::plan::Disruption;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    RemoveMember {
        id: MemberId,
        host: Option<NodeName>,
        why: Removal,
        /// It takes the cluster from three voters, all healthy, to two.
        leaves_two: bool,
    },
    /// Stops etcd on a host that is no member, and takes its data away.
    ClearMember {
        host: NodeName,
        /// This learner's data is deleted. Any other data is kept aside.
        discard: Option<MemberId>,
    },
    MoveLeader {
        from: MemberId,
        host: NodeName,
    },
    AddLearner(Join),
    StartLearner(Join),
    AwaitLearner(Join),
    PromoteLearner(Join),
    ConfirmVoter(Join),
}

/// Why a member goes. The reason is checked again just before it does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Removal {
    Asked,
    Learner,
    NeverStarted,
    Wiped,
    DeadNewcomer,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Join {
    pub host: NodeName,
    pub url: PeerUrl,
    /// How many voters there are before it.
    pub voters: usize,
    /// The voter that had this URL when the plan was made, which must never be taken for the newcomer.
    pub replaces: Option<MemberId>,
}

impl Join {
    /// The member that this join added. It is found by URL, since the reply that gave its ID may have been lost.
    pub fn newcomer<'a>(&self, view: &'a EtcdView) -> Option<&'a Member> {
        view.members().iter().find(|member| member.peer_urls.contains(&self.url) && Some(member.id) != self.replaces)
    }
}

impl Change {
    pub fn kind(&self) -> &'static str {
        match self {
            Self::RemoveMember { .. } => "remove-member",
            Self::ClearMember { .. } => "clear-member",
            Self::MoveLeader { .. } => "move-leader",
            Self::AddLearner(_) => "add-learner",
            Self::StartLearner(_) => "start-learner",
            Self::AwaitLearner(_) => "await-learner",
            Self::PromoteLearner(_) => "promote-learner",
            Self::ConfirmVoter(_) => "confirm-voter",
        }
    }

    /// The host that the change is about. That of a member being removed may be dead.
    pub fn host(&self) -> Option<&NodeName> {
        match self {
            Self::ClearMember { host, .. } | Self::MoveLeader { host, .. } => Some(host),
            Self::RemoveMember { host, .. } => host.as_ref(),
            _ => self.joiner(),
        }
    }

    pub fn join(&self) -> Option<&Join> {
        match self {
            Self::AddLearner(join)
            | Self::StartLearner(join)
            | Self::AwaitLearner(join)
            | Self::PromoteLearner(join)
            | Self::ConfirmVoter(join) => Some(join),
            _ => None,
        }
    }

    /// The host whose etcd programs, certificates and unit must be in place before this change.
    pub fn joiner(&self) -> Option<&NodeName> {
        self.join().map(|join| &join.host)
    }

    pub fn summary(&self) -> String {
        match self {
            Self::RemoveMember { id, why, .. } => match why {
                Removal::Asked => format!("remove etcd member {id}"),
                Removal::Learner => format!("remove etcd learner {id}, whose join did not finish"),
                Removal::NeverStarted => format!("remove etcd voter {id}, which never started"),
                Removal::Wiped => format!("remove etcd voter {id}, whose data is gone"),
                Removal::DeadNewcomer => format!("remove etcd voter {id}, which failed just after joining"),
            },
            Self::ClearMember { discard: Some(_), .. } => "stop etcd and delete the learner's data".to_owned(),
            Self::ClearMember { discard: None, .. } => "stop etcd and move any old data aside".to_owned(),
            Self::MoveLeader { .. } => "hand etcd's leadership to another voter".to_owned(),
            Self::AddLearner(join) => format!("add {} to etcd as a learner", join.url),
            Self::StartLearner(_) => "start the etcd learner".to_owned(),
            Self::AwaitLearner(_) => "wait for the learner to catch up".to_owned(),
            Self::PromoteLearner(_) => "promote the learner to a voter".to_owned(),
            Self::ConfirmVoter(_) => "confirm that etcd commits with the new voter".to_owned(),
        }
    }

    /// What the operator must know before agreeing to this change.
    pub fn disruption(&self) -> Option<Disruption> {
        match self {
            Self::PromoteLearner(Join { host, voters: 1, .. }) => Some(Disruption::SecondVoter(host.clone())),
            Self::RemoveMember { leaves_two: true, .. } => Some(Disruption::TwoVoters),
            _ => None,
        }
    }
}
