//! The true state of the hosts, etcd and the API, and what observing them would show.

use std::collections::{BTreeMap, BTreeSet};

use quorate_model::base::{Code, NodeName, Program, Service, StaticPod, Version};
use quorate_model::cluster::{DataIdentity, Host, Member, MemberId};
use quorate_model::observed::objects::Condition;
use quorate_model::observed::{ApiContents, Contents, Facts, HostContents, LocalEtcd, MemberStatus, Node, Observation};
use quorate_model::stored::recovery::Journal;
use quorate_model::stored::{Heard, Record, Rotation};
use quorate_planner::testing;
use serde_json::Value;

#[derive(Clone)]
pub struct Machine {
    pub is_on: bool,
    pub facts: Facts,
    pub contents: HostContents,
    /// On its disk.
    pub programs: BTreeMap<Program, Version>,
    /// What each service was last started with.
    pub started: BTreeMap<Service, Version>,
    pub pods: BTreeMap<StaticPod, Version>,
    /// A kubelet registers only as it starts.
    pub may_register: bool,
    /// In a step, or after its failure.
    pub is_member_down: bool,
    pub is_api_down: bool,
    pub data: Option<DataIdentity>,
    pub staged: Option<(DataIdentity, Vec<Member>)>,
    pub heard: Option<Heard>,
    pub journal: Journal,
    pub rotation: Option<Rotation>,
}

/// What etcd holds.
#[derive(Clone, Default)]
pub struct Stored {
    pub nodes: BTreeMap<NodeName, Node>,
    pub objects: BTreeMap<String, Value>,
}

#[derive(Clone, Default)]
pub struct World {
    pub machines: BTreeMap<NodeName, Machine>,
    pub cluster_id: u64,
    pub members: Vec<Member>,
    pub stored: Stored,
    pub backup: Option<Stored>,
    /// For IDs and times.
    pub counter: u64,
}

impl Machine {
    pub fn blank(host: &Host) -> Self {
        Self {
            is_on: true,
            facts: testing::facts(&[("eth0", &format!("{}/24", host.addresses.address))]),
            contents: HostContents::default(),
            programs: BTreeMap::new(),
            started: BTreeMap::new(),
            pods: BTreeMap::new(),
            may_register: false,
            is_member_down: false,
            is_api_down: false,
            data: None,
            staged: None,
            heard: None,
            journal: Journal::default(),
            rotation: None,
        }
    }

    pub fn record(&mut self) -> Result<&mut Record, String> {
        self.facts.record.as_mut().ok_or_else(|| "the host is changed before it has a record".to_owned())
    }

    pub fn runs(&self, service: Service) -> bool {
        self.is_on && self.facts.services.get(&service).is_some_and(|state| state.active)
    }
}

impl World {
    pub fn next(&mut self) -> u64 {
        self.counter += 1;
        self.counter
    }

    /// The member whose data it has, unless that has been removed or is of an ended history.
    pub fn member_on(&self, machine: &Machine) -> Option<&Member> {
        let data = machine.data.filter(|data| data.cluster_id == self.cluster_id)?;
        self.members.iter().find(|member| member.id == data.id)
    }

    pub fn runs_member(&self, machine: &Machine) -> bool {
        machine.runs(Service::Etcd) && !machine.is_member_down && self.member_on(machine).is_some()
    }

    fn votes(&self, machine: &Machine) -> bool {
        self.runs_member(machine) && self.member_on(machine).is_some_and(|member| !member.learner)
    }

    /// How many voters are up, and how many there are.
    pub fn voters(&self) -> (usize, usize) {
        (
            self.machines.values().filter(|own| self.votes(own)).count(),
            self.members.iter().filter(|own| !own.learner).count(),
        )
    }

    pub fn has_quorum(&self) -> bool {
        let (up, all) = self.voters();
        2 * up > all
    }

    pub fn in_quorum(&self, machine: &Machine) -> bool {
        self.votes(machine) && self.has_quorum()
    }

    pub fn finds_etcd(&self, machine: &Machine) -> bool {
        match machine.facts.installation.etcd_servers()[..] {
            [url] if url.contains("127.0.0.1") => self.in_quorum(machine),
            _ => self.has_quorum(),
        }
    }

    pub fn is_ready(&self, machine: &Machine, pod: StaticPod) -> bool {
        machine.is_on
            && machine.pods.contains_key(&pod)
            && (pod != StaticPod::ApiServer || !machine.is_api_down && self.finds_etcd(machine))
    }

    pub fn has_api(&self) -> bool {
        self.machines.values().any(|machine| self.is_ready(machine, StaticPod::ApiServer))
    }

    /// What the kubelets and the control plane do by themselves.
    pub fn settle(&mut self) {
        for machine in self.machines.values_mut().filter(|machine| machine.runs(Service::Kubelet)) {
            let manifests = machine.facts.installation.control_plane.iter();
            machine.pods = manifests.map(|(pod, manifest)| (*pod, manifest.version.unwrap())).collect();
        }
        if !self.has_api() {
            return;
        }
        for (name, machine) in &mut self.machines {
            let runs = machine.runs(Service::Kubelet);
            let has_started = runs && std::mem::take(&mut machine.may_register);
            if has_started {
                let node = self.stored.nodes.entry(name.clone()).or_default();
                node.status.node_info.kubelet_version = Some(format!("v{}", machine.started[&Service::Kubelet]));
            }
            if let Some(node) = self.stored.nodes.get_mut(name).filter(|node| node.is_ready() != runs) {
                let status = if runs { "True" } else { "Unknown" }.to_owned();
                node.status.conditions = vec![Condition { r#type: "Ready".into(), status, ..Condition::default() }];
            }
        }
    }

    /// systemd and the kubelets start again what a step left down.
    pub fn mend(&mut self) {
        for machine in self.machines.values_mut() {
            (machine.is_member_down, machine.is_api_down) = (false, false);
        }
        self.settle();
    }

    fn local_etcd(&self, machine: &Machine) -> LocalEtcd {
        let (unit_active, data) = (machine.runs(Service::Etcd), machine.data);
        let Some(member) = self.member_on(machine).filter(|_| self.runs_member(machine)) else {
            return LocalEtcd { unit_active, data, ..LocalEtcd::default() };
        };
        let leader = self.machines.values().find(|other| self.in_quorum(other)).and_then(|other| other.data);
        let status = MemberStatus {
            cluster_id: self.cluster_id,
            id: member.id,
            version: machine.started.get(&Service::Etcd).copied(),
            leader: leader.map(|data| data.id),
            learner: member.learner,
            term: 2,
            committed_index: 9,
            applied_index: 9,
            // Some databases are mostly free pages.
            db_size: if member.id == MemberId(2) { 100 << 20 } else { 1 << 20 },
            db_size_in_use: 1 << 20,
            errors: Vec::new(),
        };
        LocalEtcd {
            unit_active,
            data,
            status: Some(status),
            members: Some(self.members.clone()),
            has_quorum: self.in_quorum(machine),
        }
    }

    pub fn observe(&self) -> (Observation, Contents) {
        let (mut observed, mut contents) = (Observation::default(), Contents::default());
        for (name, machine) in &self.machines {
            if !machine.is_on {
                observed.unreachable.insert(name.clone(), Code::HostUnreachable.error("", ""));
                continue;
            }
            observed.facts.insert(name.clone(), machine.facts.clone());
            observed.etcd.hosts.insert(name.clone(), self.local_etcd(machine));
            let ready = StaticPod::ALL.into_iter().filter(|pod| self.is_ready(machine, *pod));
            observed.ready_pods.extend(ready.map(|pod| (name.clone(), pod)));
            observed.epochs.heard.extend(machine.heard.clone().map(|heard| (name.clone(), heard)));
            contents.hosts.insert(name.clone(), machine.contents.clone());
        }
        let heard = observed.epochs.heard.values().map(|heard| &heard.signed);
        observed.epochs.newest = heard.max_by_key(|signed| (signed.epoch.number, signed.epoch.revision)).cloned();
        if observed.restoring().is_none() {
            let dropped: BTreeSet<NodeName> = observed.epochs.dropped(&observed.etcd);
            observed.drop_hosts(dropped.into_iter().map(|name| (name, false)).collect());
        }
        if self.has_api() {
            observed.nodes = Some(self.stored.nodes.clone());
            contents.api =
                Some(ApiContents { ca_pem: "CA".into(), objects: self.stored.objects.clone(), unenforced: Vec::new() });
        }
        (observed, contents)
    }
}
