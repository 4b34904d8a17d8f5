//! Builds a plan. Passes add steps, get their handles, and meet at named milestones.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Index, IndexMut};

use quorate_model::base::{Finding, NodeName, any_error};

use super::{Action, Plan, Step, StepId};

/// A state of the cluster or of one host. One pass says which steps reach it, and none do if it holds already.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Milestone {
    /// The cluster has its identity and keys.
    Founded,
    /// The host has its record.
    Claimed,
    /// It is in the newest epoch too, so it may be changed.
    Enrolled,
    /// It has containerd's programs.
    RuntimeInstalled,
    /// It has etcd's programs and its certificates.
    EtcdInstalled,
    /// It has the runtime, the kubelet, the daemon and the images that a control plane starts with.
    NodeInstalled,
    /// It has the other images that its kubelet waits for.
    ImagesLoaded,
    /// The first control planes have the images that their kubelets did not wait for.
    LateImagesLoaded,
    /// Its swap, SELinux and NetworkManager are as wanted.
    SystemSet,
    PathsOpen,
    /// At a founding, the programs that a node starts with have taken their settings in a trial.
    Accepted,
    EtcdAccepted,
    KubeProxyAccepted,
    BackedUp,
    ProgramsSent,
    /// A joiner's own member serves.
    MemberJoined,
    EtcdReady,
    /// The kubelet has started early, to run a joining member.
    MemberKubeletStarted,
    KubeletStarted,
    ControlPlaneReady,
    /// No restart or upgrade is left that would get in the way of using the API.
    ApiReady,
    KubeProxyApplied,
    NodesMarked,
}

type Key = (Option<NodeName>, Milestone);

#[derive(Default)]
pub struct Graph {
    pub findings: Vec<Finding>,
    /// See [`Plan::partial`].
    pub partial: bool,
    steps: Vec<Step>,
    by_host: BTreeMap<Option<NodeName>, Vec<StepId>>,
    milestones: BTreeMap<Key, Vec<StepId>>,
    /// The milestones that a step has come to need, and to which none may be added.
    closed: RefCell<BTreeSet<Key>>,
}

impl Graph {
    pub fn add(&mut self, host: Option<&NodeName>, action: Action, needs: impl IntoIterator<Item = StepId>) -> StepId {
        let (id, host, needs) = (self.steps.len(), host.cloned(), needs.into_iter().collect());
        self.by_host.entry(host.clone()).or_default().push(id);
        let (after, deletes, objects, losses) = Default::default();
        self.steps.push(Step {
            id,
            host,
            action,
            needs,
            after,
            quorum: None,
            disruption: None,
            deletes,
            objects,
            losses,
        });
        id
    }

    /// Adds a step that follows the `last` ones, and is the last from now on.
    pub fn then(&mut self, host: Option<&NodeName>, action: Action, last: &mut Vec<StepId>) -> StepId {
        let id = self.add(host, action, std::mem::take(last));
        last.push(id);
        id
    }

    /// Adds a step on each host, side by side.
    pub fn on_each<'a>(
        &mut self,
        hosts: impl IntoIterator<Item = &'a NodeName>,
        action: &Action,
        needs: &[StepId],
    ) -> Vec<StepId> {
        hosts.into_iter().map(|host| self.add(Some(host), action.clone(), needs.iter().copied())).collect()
    }

    pub fn reach(&mut self, host: Option<&NodeName>, milestone: Milestone, steps: impl IntoIterator<Item = StepId>) {
        let key = (host.cloned(), milestone);
        debug_assert!(!self.closed.get_mut().contains(&key), "{key:?} is reached after it was needed");
        self.milestones.entry(key).or_default().extend(steps);
    }

    /// The steps that take the cluster to a milestone.
    pub fn at(&self, milestone: Milestone) -> Vec<StepId> {
        self.reaching((None, milestone))
    }

    /// The steps that take a host to a milestone.
    pub fn on(&self, host: &NodeName, milestone: Milestone) -> Vec<StepId> {
        self.reaching((Some(host.clone()), milestone))
    }

    fn reaching(&self, key: Key) -> Vec<StepId> {
        let steps = self.milestones.get(&key).cloned().unwrap_or_default();
        self.closed.borrow_mut().insert(key);
        steps
    }

    /// What a change on the host needs first.
    pub fn enrolled(&self, host: &NodeName) -> Vec<StepId> {
        [self.at(Milestone::Founded), self.on(host, Milestone::Enrolled)].concat()
    }

    /// What a start or restart of its member needs.
    pub fn ready_for_etcd(&self, host: &NodeName) -> Vec<StepId> {
        let own = [Milestone::EtcdInstalled, Milestone::ProgramsSent].map(|milestone| self.on(host, milestone));
        [own.concat(), self.at(Milestone::PathsOpen), self.at(Milestone::BackedUp), self.at(Milestone::EtcdAccepted)]
            .concat()
    }

    /// What a control plane's pods need on it.
    pub fn ready_for_pods(&self, host: &NodeName) -> Vec<StepId> {
        let own = [Milestone::NodeInstalled, Milestone::SystemSet, Milestone::Accepted]
            .map(|milestone| self.on(host, milestone));
        [own.concat(), self.at(Milestone::PathsOpen), self.at(Milestone::BackedUp), self.at(Milestone::Accepted)]
            .concat()
    }

    pub fn ready_for_kubelet(&self, host: &NodeName) -> Vec<StepId> {
        [self.ready_for_pods(host), self.on(host, Milestone::ImagesLoaded)].concat()
    }

    pub fn steps(&self) -> &[Step] {
        &self.steps
    }

    /// The steps so far on a host, or with `None` those on the cluster.
    pub fn steps_on(&self, host: Option<&NodeName>) -> Vec<StepId> {
        self.by_host.get(&host.cloned()).cloned().unwrap_or_default()
    }

    pub fn steps_that(&self, host: Option<&NodeName>, counts: impl Fn(&Action) -> bool) -> Vec<StepId> {
        self.steps_on(host).into_iter().filter(|id| counts(&self[*id].action)).collect()
    }

    /// The same on all hosts and the cluster.
    pub fn all_that(&self, counts: impl Fn(&Action) -> bool) -> impl Iterator<Item = StepId> {
        self.steps.iter().filter(move |step| counts(&step.action)).map(|step| step.id)
    }

    /// A plan with an error has no steps, so that nothing can run it.
    pub fn finish(self) -> Plan {
        let steps = if any_error(&self.findings) { Vec::new() } else { self.steps };
        Plan { steps, findings: self.findings, partial: self.partial }
    }

    /// Starts from some steps of a plan. One that is left out stands for those before it, so the rest keep their order.
    pub fn part_of(plan: &Plan, is_kept: impl Fn(&Step) -> bool) -> Self {
        let (mut graph, mut stands_for) = (Self::default(), Vec::<BTreeSet<StepId>>::new());
        for step in &plan.steps {
            let kept =
                |ids: &BTreeSet<StepId>| BTreeSet::from_iter(ids.iter().flat_map(|id| &stands_for[*id]).copied());
            let (mut needs, after) = (kept(&step.needs), kept(&step.after));
            if is_kept(step) {
                let id = graph.add(step.host.as_ref(), step.action.clone(), []);
                graph[id] = Step { id, needs: std::mem::replace(&mut needs, [id].into()), after, ..step.clone() };
            }
            stands_for.push(needs);
        }
        graph
    }
}

impl Index<StepId> for Graph {
    type Output = Step;

    fn index(&self, id: StepId) -> &Step {
        &self.steps[id]
    }
}

impl IndexMut<StepId> for Graph {
    fn index_mut(&mut self, id: StepId) -> &mut Step {
        &mut self.steps[id]
    }
}
