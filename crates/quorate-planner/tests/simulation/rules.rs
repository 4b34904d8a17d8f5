//! What etcd accepts and refuses. It protects no more than the real one does.

use quorate_model::base::NodeName;
use quorate_model::cluster::{MemberId, PeerUrl, majority};
use quorate_model::rpc::EtcdError;
use quorate_planner::plan::membership::Action;

use crate::world::{Etcd, World};

/// For how many seconds a link must be unbroken to count as connected.
const HEALTH_INTERVAL: u64 = 5;

impl World {
    /// `as_voter` skips the learner step.
    pub fn perform(&mut self, action: &Action, as_voter: bool) -> Result<(), EtcdError> {
        match action {
            Action::AddLearner { via, url } => self.add(self.receiver(via)?, url, !as_voter)?,
            Action::Promote { via, id } => self.receiver(via).and_then(|_| self.promote(*id))?,
            Action::Remove { via, id } => self.remove(self.receiver(via)?, *id)?,
            Action::MoveLeader { via, to } => {
                require(Some(self.receiver(via)?) == self.leader, EtcdError::NotLeader)?;
                require(self.acting().contains(to), timeout())?;
                self.leader = Some(*to);
            }
            Action::Start { host, own, .. } => {
                let etcd = self.etcd_on(host)?;
                require(etcd.data.is_none_or(|id| id == *own), EtcdError::Other("other data".into()))?;
                (etcd.unit, etcd.joining) = (true, true);
            }
            Action::Clear { host, .. } => *self.etcd_on(host)? = Etcd::default(),
        }
        self.settle();
        Ok(())
    }

    fn etcd_on(&mut self, name: &NodeName) -> Result<&mut Etcd, EtcdError> {
        let index = self.index(name);
        require(self.hosts[index].powered, timeout())?;
        Ok(&mut self.hosts[index].etcd)
    }

    /// The member on this host, if it can get a proposal committed.
    pub fn receiver(&self, via: &NodeName) -> Result<MemberId, EtcdError> {
        let id = self.hosts[self.index(via)].etcd.data;
        id.filter(|id| self.leader.is_some() && self.acting().contains(id)).ok_or_else(timeout)
    }

    /// As the receiver of the call sees it.
    fn is_connected(&self, receiver: MemberId, id: MemberId) -> bool {
        let steady = |id| {
            let since = self.holder(id).and_then(|host| host.etcd.connected_since);
            since.is_some_and(|since| since + HEALTH_INTERVAL <= self.now)
        };
        id == receiver || (steady(receiver) && steady(id))
    }

    /// "Started" means only that it has a name.
    fn started_voters(&self, except: Option<MemberId>) -> usize {
        let started = self.members.iter().filter(|member| !member.learner && !member.name.is_empty());
        started.filter(|member| Some(member.id) != except).count()
    }

    pub fn add(&mut self, receiver: MemberId, url: &PeerUrl, learner: bool) -> Result<(), EtcdError> {
        let voters = self.voters();
        if voters.len() > 1 {
            let enlarged = majority(voters.len() + 1);
            require(learner || self.started_voters(None) >= enlarged, EtcdError::NotEnoughStarted)?;
            let connected = voters.iter().filter(|&&id| self.is_connected(receiver, id)).count();
            require(connected >= if self.lenient { enlarged } else { voters.len() }, EtcdError::Unhealthy)?;
        }
        require(self.members.iter().all(|member| !member.peer_urls.contains(url)), EtcdError::PeerUrlExists)?;
        require(!learner || voters.len() == self.members.len(), EtcdError::TooManyLearners)?;
        self.enrol(url.clone(), learner);
        if learner {
            self.learner_match = 0;
        }
        self.committed += 1;
        Ok(())
    }

    /// There is no test that the learner lives.
    fn promote(&mut self, id: MemberId) -> Result<(), EtcdError> {
        require(self.member(id).ok_or(EtcdError::MemberNotFound)?.learner, EtcdError::AlreadyVoter)?;
        require(self.learner_match * 10 >= self.committed * 9, EtcdError::NotInSync)?;
        require(self.started_voters(None) + 1 >= majority(self.voters().len() + 1), EtcdError::NotEnoughStarted)?;
        self.members.iter_mut().filter(|member| member.id == id).for_each(|member| member.learner = false);
        self.committed += 1;
        Ok(())
    }

    fn remove(&mut self, receiver: MemberId, id: MemberId) -> Result<(), EtcdError> {
        if !self.member(id).ok_or(EtcdError::MemberNotFound)?.learner {
            let left: Vec<_> = self.voters().into_iter().filter(|voter| *voter != id).collect();
            require(self.started_voters(Some(id)) >= majority(left.len()), EtcdError::NotEnoughStarted)?;
            let connected = left.iter().filter(|&&voter| self.is_connected(receiver, voter)).count();
            require(!self.is_connected(receiver, id) || connected >= majority(left.len()), EtcdError::Unhealthy)?;
        }
        self.members.retain(|member| member.id != id);
        self.committed += 1;
        Ok(())
    }

    /// What a recovery comes to: one member is left.
    pub fn keep_only(&mut self, survivor: MemberId) {
        self.members.retain(|member| member.id == survivor);
        self.settle();
    }
}

fn require(holds: bool, error: EtcdError) -> Result<(), EtcdError> {
    if holds { Ok(()) } else { Err(error) }
}

fn timeout() -> EtcdError {
    EtcdError::Unknown("request timed out".into())
}
