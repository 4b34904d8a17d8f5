//! Shrinks etcd to its survivor. Each round looks at the survivor afresh: committing its log may change the member
//! list, and an interrupted run may have got anywhere.

use std::time::Duration;

use anyhow::{Result, bail};
use quorate_model::base::{Authority, NodeName, Profile, Span, list};
use quorate_model::cluster::Member;
use quorate_model::observed::LocalEtcd;
use quorate_model::rpc::{
    ChangeMembers, InspectData, MakeStandInKey, NoteStall, ObserveEtcd, RunStandIns, Sign, StandIns, WatchStandIns,
};
use quorate_planner::plan::recovery::{Method, Rebuild, label, next_removal, stand_ins};
use tokio::time::{Instant, sleep};

use super::POLL;
use super::start::last_lines;
use crate::execute::Task;
use crate::remote::epoch;
use crate::remote::fleet::Fleet;
use crate::ssh::Session;

/// Without a member leaving or a stand-in's data growing. It is less than a stand-in's election timeout.
const STALL: Duration = Duration::from_secs(30);
/// For the survivor to open its data after a start.
const OPENING: Duration = Duration::from_secs(300);
const LAUNCHES: u32 = 3;

pub async fn shrink(task: &Task<'_>, plan: &Rebuild) -> Result<()> {
    let (session, since) = (&task.fleet.get(&plan.survivor)?, Instant::now());
    let mut shrinking = Shrinking { task, plan, session, since, launches: 0, received: 0 };
    while !shrinking.round().await? {
        sleep(POLL).await;
    }
    Ok(())
}

/// Before the survivor takes a write. Members that answer are stopped, so only the others' API servers are fenced.
pub async fn fence(plan: &Rebuild, fleet: &Fleet) -> Result<()> {
    let report = fleet.call(&plan.survivor, InspectData { read_log: true }).await?;
    let unseen = plan.leaving.iter().filter(|member| plan.unseen.contains(&label(member)));
    let fenced = unseen.flat_map(|member| &member.peer_urls).filter_map(|url| Some(url.socket()?.ip())).collect();
    // A resumed run's log has grown past the point at which the histories parted.
    let earlier = epoch::gather(fleet).await.epoch().filter(|_| plan.resumed).map(|epoch| epoch.fork);
    epoch::raise(fleet, &[plan.survivor.clone()].into(), earlier.unwrap_or(report.log_end), fenced).await
}

struct Shrinking<'a> {
    plan: &'a Rebuild,
    task: &'a Task<'a>,
    session: &'a Session,
    /// The last sign of progress.
    since: Instant,
    launches: u32,
    /// The most data that the present stand-ins have held.
    received: u64,
}

impl Shrinking<'_> {
    /// True once the survivor serves alone.
    async fn round(&mut self) -> Result<bool> {
        let local = self.session.call(ObserveEtcd::Quickly).await?;
        let Some(members) = &local.members else {
            self.task.progress.wait(format!("etcd is opening its data on {}", self.plan.survivor));
            let limit = if local.unit_active { OPENING } else { STALL };
            return self.unless_stalled(limit, "the survivor does not answer", &[]).await;
        };
        let standing = self.session.call(WatchStandIns).await?;
        if !local.has_quorum {
            return self.seek_quorum(&local, members, &standing).await;
        }
        // A read through the quorum needs a leader that has committed its whole log, and only the survivor can have
        // been elected. So it has committed and applied all that it held.
        let Some(id) = next_removal(members, self.plan.id, &standing.running) else { return Ok(true) };
        // By its name in the plan, since a stand-in names a member that had none.
        let name = list(self.plan.leaving.iter().chain(members).find(|member| member.id == id).map(label));
        match self.session.call(ChangeMembers::Remove(id)).await? {
            Ok(_) => {
                self.task.progress.wait(format!("removed {name} from etcd"));
                self.since = Instant::now();
                Ok(false)
            }
            Err(error) => {
                let waiting = format!("removing {name}: {error}");
                self.task.progress.wait(&waiting);
                self.unless_stalled(2 * STALL, &waiting, &standing.complaints).await
            }
        }
    }

    async fn seek_quorum(&mut self, local: &LocalEtcd, members: &[Member], standing: &StandIns) -> Result<bool> {
        let Rebuild { survivor, id, .. } = self.plan;
        let wanted = stand_ins(members, *id);
        let signer = match &self.plan.method {
            Method::StandIns { signer } if !wanted.is_empty() => signer,
            _ => {
                self.task.progress.wait(format!("etcd on {survivor} is electing itself"));
                return self.unless_stalled(2 * STALL, "the survivor does not serve", &[]).await;
            }
        };
        if standing.data_bytes > self.received {
            (self.received, self.since) = (standing.data_bytes, Instant::now());
        }
        let running = members.iter().filter(|member| standing.running.contains(&member.id)).count();
        if running >= wanted.len() && self.since.elapsed() < STALL {
            let held = self.received >> 20;
            self.task.progress.wait(format!("waiting for a quorum on {survivor}; its stand-ins hold {held} MiB"));
        } else if running < wanted.len() && local.status.as_ref().is_some_and(|status| status.leader == Some(*id)) {
            // A leader remembers how far each member had come, and a blank one crashes when it is told.
            self.task.progress.wait(format!("waiting for {survivor} to notice that it has no quorum"));
            return self.unless_stalled(2 * STALL, "the survivor leads without a quorum", &[]).await;
        } else if self.launches < LAUNCHES {
            self.launch(members, signer).await?;
        } else {
            self.session.call(NoteStall).await?;
            return self.unless_stalled(Duration::ZERO, "the stand-ins brought no quorum", &standing.complaints).await;
        }
        Ok(false)
    }

    async fn launch(&mut self, members: &[Member], signer: &NodeName) -> Result<()> {
        let Rebuild { survivor, id, .. } = self.plan;
        let stand_for = stand_ins(members, *id);
        let names = list(members.iter().filter(|member| stand_for.contains(&member.id)).map(label));
        self.task.progress.wait(format!("standing in for {names} on {survivor}"));
        let key = self.session.call(MakeStandInKey { members: members.to_vec() }).await?;
        let sources = self.task.cluster.hosts.get(survivor).into_iter().flat_map(|host| host.sources.iter().copied());
        let profile = Profile {
            common_name: survivor.to_string(),
            server: true,
            client: true,
            addresses: key.addresses.into_iter().chain(sources).collect(),
            ..Profile::default()
        };
        let request = Sign { authority: Authority::Etcd, profile, public_key: key.public_key, lifetime: Span::days(1) };
        let certificate = self.task.fleet.call(signer, request).await?;
        self.session.call(RunStandIns { stand_for, members: members.to_vec(), certificate }).await?;
        (self.launches, self.received, self.since) = (self.launches + 1, 0, Instant::now());
        Ok(())
    }

    /// Asks for another round, or fails with the logs once nothing has moved for `limit`.
    async fn unless_stalled(&self, limit: Duration, why: &str, complaints: &[String]) -> Result<bool> {
        if self.since.elapsed() < limit {
            return Ok(false);
        }
        let mut lines = vec![why.to_owned()];
        lines.extend(complaints.iter().map(|line| format!("stand-in: {line}")));
        lines.extend(last_lines(self.task.fleet, &self.plan.survivor).await);
        bail!(lines.join("\n"))
    }
}
