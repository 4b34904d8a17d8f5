//! Whose word counts for what.
//!
//! The cluster file, the control planes and etcd's members decide. What any other host says is a fact about that host
//! alone, so each observation passes through here before anything reads it.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::mem::take;

use crate::base::{Code, Finding, NodeName, Role, list};
use crate::cluster::is_trusted;
use crate::observed::{Installation, LocalEtcd, Observation};
use crate::stored::Claim;

/// What a worker told, of which the observation keeps only a part. It may stop a run, and never steers one.
#[derive(Clone, Debug, Default)]
pub struct Told {
    pub claim: Option<Claim>,
    /// Only if it shows a control plane or a member of etcd.
    installation: Option<Installation>,
    etcd: LocalEtcd,
}

impl Observation {
    /// `trusted`, and the hosts that those know as members of etcd. A Node's label proves nothing: a restore brings old ones back.
    pub fn vouched_for(&self, trusted: &BTreeSet<NodeName>) -> BTreeSet<NodeName> {
        let members = trusted.iter().filter_map(|name| self.etcd.hosts.get(name)?.members.as_ref()).flatten();
        members.filter_map(|member| member.name.parse().ok()).chain(trusted.iter().cloned()).collect()
    }

    /// Takes a worker of the cluster for silent if its record is unreadable or another's, so that it stops no rescue and
    /// not its own removal.
    pub fn set_strangers_aside(&mut self) {
        let Some(cluster) = self.running().map(|claim| claim.cluster.clone()) else { return };
        let may_have_joined = |name: &&NodeName| self.nodes.is_none() || self.node(name).is_some();
        let stranger = |name: &NodeName| {
            let facts = self.facts.get(name)?;
            let claim = facts.record.as_ref().map(|record| &record.claim);
            let other = claim.filter(|claim| claim.cluster != cluster || claim.name != *name);
            let why = facts
                .record_fault
                .as_ref()
                .map(ToString::to_string)
                .or(other.map(|it| format!("it is of {} in {} ({})", it.name, it.cluster.name, it.cluster.id)))?;
            let fix =
                format!("see that this is the right machine; `quorate remove {name}` takes it out of the cluster");
            let message = format!("{name} is left alone, since its record does not fit: {why}");
            Some((name.clone(), Code::RecordDisagrees.error(message, fix).on(name)))
        };
        let strangers: Vec<_> = self.workers.keys().filter(may_have_joined).filter_map(stranger).collect();
        for (name, finding) in strangers {
            self.facts.remove(&name);
            self.workers.remove(&name);
            self.etcd.hosts.remove(&name);
            self.unreachable.insert(name, finding);
        }
    }

    /// Takes from every other host all that it says of a control plane, of etcd and of the cluster's settings.
    pub fn trust_only(&mut self, trusted: &BTreeSet<NodeName>) {
        let others = self.facts.keys().filter(|name| !trusted.contains(*name));
        self.workers = others.map(|name| (name.clone(), Told::default())).collect();
        self.ready_pods.retain(|(name, _)| trusted.contains(name));
        let settings = self.running().map(|claim| claim.settings.for_worker());
        for (name, told) in &mut self.workers {
            told.etcd = self.etcd.hosts.get_mut(name).map(take).unwrap_or_default();
            let Some(facts) = self.facts.get_mut(name) else { continue };
            let installation = &mut facts.installation;
            if !installation.control_plane.is_empty() || installation.etcd.is_some() {
                told.installation = Some(installation.clone());
                installation.control_plane.clear();
                installation.etcd = None;
            }
            let Some(record) = &mut facts.record else { continue };
            told.claim = Some(record.claim.clone());
            (record.pending_keys, record.founders, record.claim.revision) = (None, None, 0);
            record.claim.roles = [Role::Worker].into();
            record.claim.settings = settings.clone().unwrap_or_else(|| record.claim.settings.for_worker());
        }
    }

    /// With the control planes and etcd members that workers say they run, for checks that can only refuse.
    pub fn as_told(&self) -> Cow<'_, Self> {
        let mut observed = Cow::Borrowed(self);
        for (name, told) in self.workers.iter().filter(|(_, it)| it.installation.is_some() || it.etcd.data.is_some()) {
            let observed = observed.to_mut();
            observed.etcd.hosts.insert(name.clone(), told.etcd.clone());
            if let Some((facts, installation)) = observed.facts.get_mut(name).zip(told.installation.clone()) {
                facts.installation = installation;
            }
            observed.ignore_unrelated_etcd();
        }
        observed
    }

    /// The claim on the host's disk.
    pub fn stored_claim(&self, host: &NodeName) -> Option<&Claim> {
        match self.workers.get(host) {
            Some(told) => told.claim.as_ref(),
            None => self.record(host).filter(|_| self.is_recorded(host)).map(|record| &record.claim),
        }
    }
}

/// The workers whose records say more than the file and the control planes do.
pub fn findings(observed: &Observation) -> Vec<Finding> {
    let running = observed.running();
    let settings = match &observed.adoption {
        Some(adoption) => adoption.recorded.as_ref(),
        None => running.map(|claim| &claim.settings),
    };
    let of_worker = |(name, told): (&NodeName, &Told)| {
        let claim = told.claim.as_ref()?;
        let roles = claim.roles.iter().filter(|role| **role != Role::Worker);
        let mut lines = Vec::from_iter(is_trusted(&claim.roles).then(|| format!("it has the role {}", list(roles))));
        // One that is merely behind was away during a change.
        let is_ahead = running.is_some_and(|running| match claim.revision {
            0 => claim.settings.tuning != Default::default(),
            own => own > running.revision || own == running.revision && Some(&claim.settings) != settings,
        });
        lines.extend(is_ahead.then(|| "it has settings that no control plane which answers has".to_owned()));
        let message = format!("the record on {name} disagrees with the cluster, and is not believed");
        let fix = format!(
            "if the file lacks a role of {name}, write it; if not, find out who changed the record, which `quorate apply` rewrites"
        );
        (!lines.is_empty()).then(|| Code::RecordDisagrees.warning(message, fix).on(name).details(lines))
    };
    observed.workers.iter().filter_map(of_worker).collect()
}
