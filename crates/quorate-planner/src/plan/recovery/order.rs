//! Which members get stand-ins, and in which order members leave.
//!
//! The survivor and the stand-ins are always a bare majority. So the stand-ins alone can neither elect a leader nor
//! commit, and whatever is acknowledged meanwhile is in the survivor's log.

use std::collections::BTreeSet;

use quorate_model::cluster::{Member, MemberId, majority};

/// The voters other than the survivor, those that have started first: etcd counts only them when it judges a removal.
fn other_voters(members: &[Member], survivor: MemberId) -> Vec<MemberId> {
    let mut voters: Vec<&Member> = members.iter().filter(|member| !member.learner && member.id != survivor).collect();
    voters.sort_by_key(|member| (member.name.is_empty(), member.id));
    voters.into_iter().map(|member| member.id).collect()
}

pub fn stand_ins(members: &[Member], survivor: MemberId) -> BTreeSet<MemberId> {
    let others = other_voters(members, survivor);
    let needed = majority(others.len() + 1) - 1;
    others.into_iter().take(needed).collect()
}

/// `None` once the survivor is alone.
pub fn next_removal(members: &[Member], survivor: MemberId, standing: &BTreeSet<MemberId>) -> Option<MemberId> {
    let others = other_voters(members, survivor);
    let needed_afterwards = majority(others.len()) - 1;
    let (standing, dead): (Vec<_>, Vec<_>) = others.into_iter().partition(|id| standing.contains(id));
    let voter = if standing.len() > needed_afterwards { standing.last() } else { dead.last() };
    voter.copied().or_else(|| members.iter().map(|member| member.id).find(|&id| id != survivor))
}
