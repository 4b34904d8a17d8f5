//! From what the hosts show to a [`Recovery`].

use std::cmp::Reverse;
use std::collections::BTreeSet;

use quorate_model::base::{Code, Finding, NodeName, STATE_DIR, list};
use quorate_model::cluster::{DataIdentity, Member, MemberId, majority};
use quorate_model::observed::{EtcdView, LocalEtcd};
use quorate_model::rpc::DataReport;
use quorate_model::stored::{Loss, Obstacle, Unfinished};

use super::{Method, Rebuild, Recovery, Reports, Strategy, label, stand_ins};

/// After this many runs in which stand-ins did not help, forcing is offered.
const MAX_STALLS: u32 = 2;

/// A reachable host that has a member's data.
#[derive(Clone, Copy)]
struct Holder<'a> {
    host: &'a NodeName,
    data: DataIdentity,
    local: &'a LocalEtcd,
    report: &'a DataReport,
}

impl Holder<'_> {
    fn lists(&self, id: MemberId) -> bool {
        self.local.members.iter().flatten().any(|member| member.id == id)
    }

    fn has_retired(&self, other: &Self) -> bool {
        self.data.cluster_id == other.data.cluster_id && self.report.journal.retired.contains(&other.data.id)
    }

    /// The other members, by its own list.
    fn peers(&self) -> Option<Vec<Member>> {
        Some(self.local.members.as_ref()?.iter().filter(|member| member.id != self.data.id).cloned().collect())
    }

    fn runs_as_voter(&self) -> bool {
        self.local.members.iter().flatten().any(|member| member.id == self.data.id && !member.learner)
    }
}

fn holders<'a>(view: &'a EtcdView, reports: &'a Reports) -> Vec<Holder<'a>> {
    let holder = |(host, local): (&'a NodeName, &'a LocalEtcd)| {
        Some(Holder { host, data: local.data?, local, report: reports.get(host)? })
    };
    view.hosts.iter().filter_map(holder).collect()
}

fn hosts<'a>(holders: &[Holder<'a>], wanted: impl Fn(&Holder<'a>) -> bool) -> Vec<NodeName> {
    holders.iter().filter(|holder| wanted(holder)).map(|holder| holder.host.clone()).collect()
}

fn rivals(hosts: Vec<NodeName>) -> Option<Loss> {
    (!hosts.is_empty()).then_some(Loss::Rivals(hosts))
}

/// `None` when there is a quorum and nothing is left to tidy.
pub fn plan(view: &EtcdView, reports: &Reports) -> Result<Option<Recovery>, Finding> {
    let all = holders(view, reports);
    // An epoch has settled which side goes on.
    refuse_two_clusters(&Vec::from_iter(all.iter().copied().filter(|holder| holder.report.dropped_for.is_none())))?;
    // With none but dropped members left, the operator may choose their history after all.
    let all_dropped = all.iter().all(|holder| holder.report.dropped_for.is_some());
    let successors = all.last().filter(|_| all_dropped).and_then(|holder| holder.report.dropped_for.clone());
    let is_dropped = |holder: &Holder| holder.report.dropped_for.is_some() && successors.is_none();
    let is_retired = |holder: &&Holder| {
        is_dropped(holder) || all.iter().any(|other| !is_dropped(other) && other.has_retired(holder))
    };
    let (retired, current): (Vec<Holder>, Vec<Holder>) = all.iter().partition(is_retired);
    let mut set_aside = hosts(&retired, |_| true);
    let mut losses =
        Vec::from_iter(rivals(hosts(&retired, |holder| holder.local.has_quorum || holder.report.has_diverged)));
    losses.extend(successors.clone().map(Loss::Superseded));
    let interrupted = current
        .iter()
        .filter_map(|holder| Some((holder, holder.report.journal.unfinished.as_ref()?)))
        .max_by_key(|(holder, _)| (holder.local.has_quorum, holder.report.log_end));
    let is_stopped = |holder: &Holder| !holder.local.unit_active || holder.report.backing_off;
    let stopped = hosts(&current, |holder| is_stopped(holder) && !holder.report.failed_start);
    let strategy = if let Some((survivor, unfinished)) = interrupted {
        resume(survivor, unfinished, &current, reports, &mut set_aside, &mut losses)?
    } else if current.iter().any(|holder| holder.local.has_quorum) {
        if set_aside.is_empty() && losses.is_empty() {
            return Ok(None);
        }
        Strategy::Tidy { unfinished: None }
    } else {
        refuse_mixed_data(&current)?;
        let chosen_before = current.iter().filter_map(|holder| holder.report.journal.yielded_to.as_ref());
        let out_of_sight: BTreeSet<&NodeName> =
            chosen_before.filter(|host| all.iter().all(|holder| holder.host != *host)).collect();
        losses.extend(rivals(out_of_sight.into_iter().cloned().collect()));
        if stopped.is_empty() {
            refuse_while_founding(reports)?;
            let survivor = choose_survivor(&current, view)?;
            let leaving = survivor.peers().unwrap_or_default();
            losses.extend(lost_majority(survivor, &leaving, &current).or_else(|| unproven(&leaving, &current)));
            set_aside.extend(hosts(&current, |holder| holder.host != survivor.host));
            Strategy::Rebuild(rebuild(survivor, leaving, &current, reports, &mut losses)?)
        } else {
            Strategy::Start { hosts: stopped }
        }
    };
    Ok(Some(Recovery { strategy, set_aside, losses }))
}

/// Drops one of two voters without losing anything, or says why that cannot be done.
pub fn plan_without_second_voter(
    view: &EtcdView,
    reports: &Reports,
    survivor: &NodeName,
    dead: MemberId,
) -> Result<Recovery, Finding> {
    let refusal = |why: &str| {
        let message = format!("member {dead} cannot be dropped unasked: {why}");
        Code::NoQuorum.error(message, "run `quorate recover`").on(survivor)
    };
    let all = holders(view, reports);
    let holder = all.iter().find(|holder| holder.host == survivor && holder.runs_as_voter());
    let holder = holder.ok_or_else(|| refusal(&format!("no voter answers on {survivor}")))?;
    let leaving = holder.peers().unwrap_or_default();
    if leaving.iter().any(|member| member.id != dead) {
        return Err(refusal("etcd has further members"));
    }
    let mut losses = Vec::new();
    let strategy = Strategy::Rebuild(rebuild(holder, leaving, &all, reports, &mut losses)?);
    let recovery = Recovery { strategy, set_aside: hosts(&all, |holder| holder.data.id == dead), losses };
    match recovery.losses.first() {
        Some(loss) => Err(refusal("that could lose writes").detail(loss.to_string())),
        None => Ok(recovery),
    }
}

fn resume(
    survivor: &Holder,
    unfinished: &Unfinished,
    current: &[Holder],
    reports: &Reports,
    set_aside: &mut Vec<NodeName>,
    losses: &mut Vec<Loss>,
) -> Result<Strategy, Finding> {
    let was_leaving = |holder: &Holder| unfinished.leaving.iter().any(|member| member.id == holder.data.id);
    let is_other = |holder: &Holder| holder.host != survivor.host;
    let serving = hosts(current, |holder| is_other(holder) && holder.local.has_quorum);
    if survivor.local.has_quorum && !unfinished.leaving.iter().any(|member| survivor.lists(member.id)) {
        set_aside.extend(hosts(current, was_leaving));
        losses.extend(rivals(hosts(current, |holder| was_leaving(holder) && holder.local.has_quorum)));
        return Ok(Strategy::Tidy { unfinished: Some(survivor.host.clone()) });
    }
    if !survivor.local.has_quorum && !serving.is_empty() {
        // The others came back with everything that the recovery was about to give up. But the survivor may have
        // committed through stand-ins, so its log can no longer be joined with theirs.
        set_aside.push(survivor.host.clone());
        losses.push(Loss::Rivals(vec![survivor.host.clone()]));
        return Ok(Strategy::Tidy { unfinished: None });
    }
    set_aside.extend(hosts(current, is_other));
    losses.extend(
        unfinished.losses.iter().filter(|loss| matches!(loss, Loss::Majority { .. } | Loss::Unproven(_))).cloned(),
    );
    losses.extend(rivals(hosts(current, |holder| {
        is_other(holder) && (holder.local.has_quorum || holder.report.journal.unfinished.is_some())
    })));
    let leaving = survivor.peers().unwrap_or_else(|| unfinished.leaving.clone());
    rebuild(survivor, leaving, current, reports, losses).map(Strategy::Rebuild)
}

fn choose_survivor<'a>(current: &'a [Holder], view: &EtcdView) -> Result<&'a Holder<'a>, Finding> {
    let candidates = current.iter().filter(|holder| holder.runs_as_voter() && holder.report.log_end.is_some());
    let best =
        candidates.max_by_key(|holder| (holder.report.log_end, holder.report.can_redirect, Reverse(holder.host)));
    best.ok_or_else(|| {
        let state = |(host, local): (&NodeName, &LocalEtcd)| match (&local.data, &local.members) {
            (None, _) => format!("{host} has no data"),
            (_, None) => format!("{host} has data, but its etcd does not run: see `quorate logs {host} etcd`"),
            _ => format!("{host} is not a voter, or its log cannot be read"),
        };
        let fix = "bring back a host that was a voter, or restore a backup";
        Code::NoSurvivor
            .error("no reachable host runs a voter of etcd to recover from", fix)
            .on_all(current.iter().map(|holder| holder.host))
            .details(view.hosts.iter().map(state))
    })
}

/// An acknowledged write is in a majority of the logs. If fewer than that are lost, it is in one that was read, and
/// so in the longest of those.
fn lost_majority(survivor: &Holder, leaving: &[Member], current: &[Holder]) -> Option<Loss> {
    let is_covered = |member: &Member| {
        let end = current.iter().find(|holder| holder.data.id == member.id).and_then(|holder| holder.report.log_end);
        end.is_some() && end <= survivor.report.log_end
    };
    let loss = |is_promoted: bool| {
        let others = || leaving.iter().filter(|member| !member.learner || is_promoted);
        let lost: Vec<String> =
            others().filter(|member| !member.name.is_empty() && !is_covered(member)).map(label).collect();
        let voters = others().count() + 1;
        (lost.len() >= majority(voters)).then_some(Loss::Majority { lost, voters })
    };
    // The others may have committed a promotion that the survivor has only logged.
    loss(false).or_else(|| loss(true))
}

/// A host that has been up would have been told of a recovery, unless it was cut off.
fn unproven(leaving: &[Member], current: &[Holder]) -> Option<Loss> {
    let unseen = unseen(leaving.iter().filter(|member| !member.learner), current);
    (!unseen.is_empty() && current.iter().all(|holder| holder.report.was_away)).then_some(Loss::Unproven(unseen))
}

/// Those that have started, and whose data no host shows.
fn unseen<'a>(members: impl Iterator<Item = &'a Member>, current: &[Holder]) -> Vec<String> {
    let is_unseen = |member: &&Member| !member.name.is_empty() && current.iter().all(|held| held.data.id != member.id);
    members.filter(is_unseen).map(label).collect()
}

fn rebuild(
    survivor: &Holder,
    leaving: Vec<Member>,
    current: &[Holder],
    reports: &Reports,
    losses: &mut Vec<Loss>,
) -> Result<Rebuild, Finding> {
    let Holder { host, report, .. } = *survivor;
    let unfinished = report.journal.unfinished.as_ref();
    let needed = stand_ins(&leaving, survivor.data.id).len();
    if leaving.is_empty() && unfinished.is_none() {
        let message = format!("etcd on {host} is the only member, and does not serve");
        let fix = format!("see `quorate logs {host} etcd`; if its data is damaged, restore a backup");
        return Err(Code::NoSurvivor.error(message, fix).on(host));
    }
    let signers = reports.iter().filter(|(_, report)| report.can_sign).map(|(signer, _)| signer);
    let method = match signers.min_by_key(|&signer| signer != host) {
        _ if !report.can_redirect => Method::Force(Obstacle::NoFirewall),
        _ if leaving.iter().flat_map(|member| &member.peer_urls).any(|url| url.socket().is_none()) => {
            Method::Force(Obstacle::NamedPeers)
        }
        _ if unfinished.is_some_and(|unfinished| unfinished.stalls >= MAX_STALLS) => Method::Force(Obstacle::Stalled),
        None => Method::Force(Obstacle::NoSigner),
        Some(signer) => Method::StandIns { signer: signer.clone() },
    };
    let mut copies = u64::from(unfinished.is_none_or(|unfinished| unfinished.copy.is_none()));
    match method {
        Method::Force(obstacle) => losses.push(Loss::Forced(obstacle)),
        Method::StandIns { .. } => copies += needed as u64,
    }
    let room = report.data_bytes.saturating_mul(copies);
    if report.free_bytes < room {
        let (room, free) = (room.div_ceil(1 << 20), report.free_bytes >> 20);
        let message = format!("{host} needs {room} MiB for copies of etcd's data, and has {free} MiB free");
        let fix = format!("make room in {} on {host}", STATE_DIR);
        return Err(Code::RecoveryNeedsSpace.error(message, fix).on(host));
    }
    let unseen = unseen(leaving.iter(), current);
    Ok(Rebuild { survivor: host.clone(), id: survivor.data.id, leaving, unseen, method, resumed: unfinished.is_some() })
}

/// Members that a recovery left behind have since dropped the survivor in turn, so neither side is plainly the old one.
fn refuse_two_clusters(all: &[Holder]) -> Result<(), Finding> {
    for survivor in all {
        let went_on = |other: &Holder| {
            let lists_retired = survivor.report.journal.retired.iter().any(|&id| other.lists(id));
            (other.local.has_quorum && lists_retired && !other.lists(survivor.data.id))
                || (survivor.has_retired(other) && other.has_retired(survivor))
        };
        let others = hosts(all, went_on);
        if !others.is_empty() {
            let message = format!("{} and {} have each gone on as a cluster", survivor.host, list(&others));
            return Err(Code::TwoEtcdClusters.error(message, CHOOSE_A_SIDE).on(survivor.host).on_all(&others));
        }
    }
    Ok(())
}

const CHOOSE_A_SIDE: &str =
    "choose the side to keep; on the other, stop etcd for good (its unit, or its manifest) and move its data away";

fn refuse_mixed_data(current: &[Holder]) -> Result<(), Finding> {
    if current.iter().map(|holder| holder.data.cluster_id).collect::<BTreeSet<_>>().len() < 2 {
        return Ok(());
    }
    Err(Code::TwoEtcdClusters
        .error("the hosts hold the data of different etcd clusters", CHOOSE_A_SIDE)
        .on_all(current.iter().map(|holder| holder.host))
        .details(current.iter().map(|holder| format!("{}: cluster {:x}", holder.host, holder.data.cluster_id))))
}

fn refuse_while_founding(reports: &Reports) -> Result<(), Finding> {
    let waiting: Vec<_> = reports.iter().filter(|(_, report)| report.founding).map(|(host, _)| host).collect();
    if waiting.is_empty() {
        return Ok(());
    }
    let message = format!("the cluster's creation is unfinished: etcd has never started on {}", list(&waiting));
    Err(Code::NoQuorum.error(message, "run `quorate apply`").on_all(waiting))
}
