//! How to leave a join that failed or was interrupted.

use quorate_model::base::NodeName;
use quorate_model::cluster::Member;
use quorate_model::observed::EtcdView;

use super::change::{Change, Join, Removal};
use super::roster;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Undo {
    /// The join added no member.
    Nothing,
    /// The newcomer is a healthy voter, and stays.
    Joined,
    /// Each passes its own guard. `clear` is absent when the host does not answer.
    Remove {
        remove: Change,
        clear: Option<Change>,
    },
    /// The second voter failed and took the quorum with it. The first holds every committed write.
    DropSecondVoter {
        survivor: NodeName,
        dead: Member,
    },
    /// The newcomer is a dead voter, but removing it is not safe, for this reason.
    Unsafe(String),
    NoQuorum,
}

pub fn undo(join: &Join, view: &EtcdView) -> Undo {
    let newcomer = join.newcomer(view);
    if !view.has_quorum() {
        return newcomer.and_then(|newcomer| drop_second_voter(join, newcomer, view)).unwrap_or(Undo::NoQuorum);
    }
    let Some(member) = newcomer else { return Undo::Nothing };
    if !member.learner && view.is_healthy(member) {
        return Undo::Joined;
    }
    let before = view.quorum();
    if let Some(risk) = roster::removal_risk(before, roster::without(before, member, false)) {
        return Undo::Unsafe(risk);
    }
    let Join { host, .. } = join;
    let why = if member.learner { Removal::Learner } else { Removal::DeadNewcomer };
    let discard = member.learner.then_some(member.id);
    Undo::Remove {
        remove: Change::RemoveMember { id: member.id, host: Some(host.clone()), why, leaves_two: false },
        clear: view.hosts.contains_key(host).then(|| Change::ClearMember { host: host.clone(), discard }),
    }
}

fn drop_second_voter(join: &Join, newcomer: &Member, view: &EtcdView) -> Option<Undo> {
    let others: Vec<_> = roster::voters(view).filter(|voter| voter.id != newcomer.id).collect();
    let [first] = others[..] else { return None };
    let (survivor, _) = view.live(first.id).filter(|_| join.voters == 1 && !newcomer.learner)?;
    Some(Undo::DropSecondVoter { survivor: survivor.clone(), dead: newcomer.clone() })
}
