//! Renewing every certificate, and replacing the CAs. A renewal needs neither etcd nor the API to answer at first.

use std::collections::{BTreeMap, BTreeSet};

use quorate_model::base::{
    CLUSTER_CA, Credential, File, Finding, NodeName, Role, SHARED_KEYS, Service, StaticPod, Storage,
};
use quorate_model::cluster::{Cluster, Host};
use quorate_model::observed::{KeyInspection, Survey};
use quorate_model::rpc::WriteAuthorities;
use quorate_model::stored::{Phase, Rotation, SIGNER};

use super::maintenance::{leads, outage};
use super::{Action, Plan, SettingStep, StepId, UpkeepStep, Workloads};
use crate::render::adopted::objects::CLUSTER_INFO;
use crate::render::change::FileChange;
use crate::render::{self, Group, edit};

const SIGNER_FLAG: &str = "cluster-signing-cert-file";

/// A cluster as it runs, with the certificates of each host that answers.
pub struct Certified<'a> {
    pub cluster: &'a Cluster,
    pub survey: &'a Survey,
    pub keys: &'a BTreeMap<NodeName, KeyInspection>,
}

impl Certified<'_> {
    /// Each certificate is issued again, saying what it said.
    pub fn renew(&self) -> Plan {
        let mut plan = Plan::default();
        let mut last = self.reissue(&mut plan, |_| true, &[]);
        // This also ends the back-off of the pods that an expired certificate had stopped.
        let restart = || Action::Start { service: Service::Kubelet, files: Vec::new() };
        let nodes = self.hosts().filter(|host| host.is_node());
        let kubelets: Vec<StepId> = nodes.map(|host| plan.add(Some(&host.name), restart(), last.clone())).collect();
        last.extend(kubelets);
        let members = self.survey.etcd.hosts.iter().filter(|(_, local)| local.data.is_some());
        let members = members.filter(|(name, local)| local.unit_active || self.runs_etcd_pod(name));
        let members = members.map(|(name, _)| name.clone()).collect();
        let quorum = plan.add(None, Action::AwaitQuorum { members }, last);
        let serving = |host: &Host| plan.add(Some(&host.name), Action::AwaitPod(StaticPod::ApiServer), [quorum]);
        let mut last: Vec<StepId> = self.servers().map(serving).collect();
        self.restart_clients(&mut plan, |_| Vec::new(), &mut last);
        for host in self.hosts().filter(|host| host.is_node()) {
            plan.add(Some(&host.name), UpkeepStep::AwaitKubelet(None).into(), last.clone());
        }
        plan.checked()
    }

    /// One whole phase. Every step of it can be repeated.
    pub fn rotate(&self, rotation: &Rotation) -> Plan {
        let (mut plan, files, phase) = (Plan::default(), rotation.files(), rotation.phase);
        let changes_trust = phase != Phase::Sign;
        let mut noted = self.note(&mut plan, Some(rotation), &[]);
        // Before the CA's file holds two certificates, or a controller manager that restarts meanwhile stays down.
        for host in self.servers().filter(|_| phase == Phase::Trust) {
            let (pod, files) = (StaticPod::ControllerManager, self.signer_files(host, rotation));
            plan.then(Some(&host.name), Action::RestartPod { pod, files }, &mut noted);
        }
        let write = |host: &Host| {
            let (mut keys, names) = (files.clone(), render::shared_keys(host));
            keys.retain(|name, _| names.contains(name));
            let readers = [(Service::Kubelet, host.is_node()), (Service::Etcd, host.has(Role::Etcd) && changes_trust)];
            let stale = readers.into_iter().filter_map(|(service, reads)| reads.then_some(service)).collect();
            let step = UpkeepStep::WriteAuthorities(WriteAuthorities { keys, stale });
            plan.add(Some(&host.name), step.into(), noted.clone())
        };
        let written: Vec<StepId> = self.hosts().map(write).collect();
        // A kubeconfig holds the CAs that it trusts.
        let is_due = |own: &Credential| !changes_trust || matches!(own.storage, Storage::Kubeconfig { .. });
        let mut last = self.reissue(&mut plan, is_due, &written);
        if changes_trust {
            self.restart_servers(&mut plan, &mut last);
        }
        let signer = |host: &Host| if phase == Phase::Trust { Vec::new() } else { self.signer_files(host, rotation) };
        self.restart_clients(&mut plan, signer, &mut last);
        let restart = || Action::Restart { service: Service::Kubelet, files: Vec::new() };
        let mut heard = Vec::new();
        for host in self.hosts().filter(|host| host.is_node()) {
            let first = heard.first().copied();
            let restarted = plan.add(Some(&host.name), restart(), last.iter().copied().chain(first));
            heard.push(plan.add(Some(&host.name), UpkeepStep::AwaitKubelet(None).into(), [restarted]));
        }
        let publish = Action::ApplyObjects { group: Group::Access, paths: [CLUSTER_INFO.to_owned()].into() };
        let mut last = vec![plan.add(None, publish, heard)];
        match phase {
            Phase::Trust => {
                plan.then(None, UpkeepStep::RestartSystemPods.into(), &mut last);
                plan.then(None, UpkeepStep::AwaitWorkloads(Workloads::All).into(), &mut last);
            }
            Phase::Sign => {}
            Phase::Retire => {
                plan.then(None, UpkeepStep::RepublishAuthorities.into(), &mut last);
                for host in self.servers() {
                    let remove = SettingStep::RemoveFiles { paths: vec![SIGNER.to_owned()] };
                    plan.then(Some(&host.name), Action::Setting(remove), &mut last);
                }
            }
        }
        let finished = (phase != Phase::Retire).then(|| Rotation { finished: true, ..rotation.clone() });
        self.note(&mut plan, finished.as_ref(), &last);
        plan.checked()
    }

    fn hosts(&self) -> impl Iterator<Item = &Host> {
        self.cluster.hosts.values().filter(|host| self.keys.contains_key(&host.name))
    }

    fn servers(&self) -> impl Iterator<Item = &Host> {
        self.hosts().filter(|host| host.has(Role::ControlPlane))
    }

    /// Such a member is down while its kubelet is.
    fn runs_etcd_pod(&self, host: &NodeName) -> bool {
        let member = self.survey.facts.get(host).and_then(|facts| facts.installation.etcd.as_ref());
        member.is_some_and(|member| member.manifest().is_some())
    }

    /// Gives the steps after which all are issued.
    fn reissue(&self, plan: &mut Plan, is_due: impl Fn(&Credential) -> bool, after: &[StepId]) -> Vec<StepId> {
        let signs = |own: &KeyInspection| SHARED_KEYS.iter().all(|name| own.shared.contains_key(*name));
        let Some((signer, _)) = self.keys.iter().find(|(_, own)| signs(own)) else {
            let fix = "bring a control plane back, or put the CAs' keys on one";
            let message = "no control plane that answers holds the cluster's keys";
            plan.findings.push(Finding::error("keys-missing", message, fix));
            return Vec::new();
        };
        let mut issued = after.to_vec();
        for host in self.hosts() {
            let as_it_is = |credential: Credential| {
                let Some(present) = self.keys[&host.name].issued.get(&credential.name) else {
                    // What another tool's host lacks, it does not use.
                    return self.survey.adoption.is_none().then_some(credential);
                };
                Some(credential.as_issued(present))
            };
            let due = render::credentials(self.cluster, host).into_iter().filter(&is_due);
            let credentials: Vec<Credential> = due.filter_map(as_it_is).collect();
            if !credentials.is_empty() {
                let issue = Action::IssueCredentials { signer: signer.clone(), credentials };
                issued.push(plan.add(Some(&host.name), issue, after.iter().copied()));
            }
        }
        issued
    }

    /// etcd and the API servers read their certificates as those change, but the CAs only as they start.
    fn restart_servers(&self, plan: &mut Plan, last: &mut Vec<StepId>) {
        let mut members: Vec<&NodeName> = self.cluster.with_role(Role::Etcd).map(|host| &host.name).collect();
        members.sort_by_key(|name| leads(self.survey, name));
        for name in members {
            let id = plan.then(Some(name), Action::Restart { service: Service::Etcd, files: Vec::new() }, last);
            plan.steps[id].quorum = Some(self.survey.etcd.quorum());
            plan.steps[id].disruption = outage(self.survey, name, "restarts its member");
        }
        let servers: BTreeSet<&NodeName> = self.servers().map(|host| &host.name).collect();
        for name in &servers {
            let id = plan.then(Some(name), Action::RestartPod { pod: StaticPod::ApiServer, files: Vec::new() }, last);
            plan.steps[id].disruption = (servers.len() == 1)
                .then(|| format!("{name} has the only API server, so the API stops while it restarts"));
        }
    }

    /// One host at a time. `files` are the controller manager's.
    fn restart_clients(&self, plan: &mut Plan, files: impl Fn(&Host) -> Vec<FileChange>, last: &mut Vec<StepId>) {
        for host in self.servers() {
            let pods = [(StaticPod::ControllerManager, files(host)), (StaticPod::Scheduler, Vec::new())];
            let restart = |(pod, files)| plan.add(Some(&host.name), Action::RestartPod { pod, files }, last.clone());
            *last = pods.map(restart).into();
            if self.cluster.settings.kube_vip().is_some() {
                plan.then(Some(&host.name), UpkeepStep::RestartKubeVip.into(), last);
            }
        }
    }

    /// The controller manager refuses to sign with a file that holds two certificates.
    fn signer_files(&self, host: &Host, rotation: &Rotation) -> Vec<FileChange> {
        let facts = self.survey.facts.get(&host.name);
        let Some(live) = facts.and_then(|facts| facts.installation.control_plane.get(&StaticPod::ControllerManager))
        else {
            return Vec::new();
        };
        let before = File { path: live.path.clone(), mode: 0o600, text: live.text.expose().to_owned() };
        let signer = rotation.signer().filter(|_| rotation.phase != Phase::Retire);
        let named = if signer.is_some() { SIGNER } else { CLUSTER_CA };
        let signer = signer.map(|text| File { path: SIGNER.to_owned(), mode: 0o644, text: text.to_owned() });
        let manifest = (edit::flag(&before, SIGNER_FLAG).as_deref() != Some(named))
            .then(|| FileChange { after: edit::with_flag(&before, SIGNER_FLAG, Some(named)), before: Some(before) });
        signer.map(|after| FileChange { before: None, after }).into_iter().chain(manifest).collect()
    }

    fn note(&self, plan: &mut Plan, rotation: Option<&Rotation>, needs: &[StepId]) -> Vec<StepId> {
        let step = UpkeepStep::NoteRotation(rotation.cloned().map(Box::new));
        self.servers().map(|host| plan.add(Some(&host.name), step.clone().into(), needs.iter().copied())).collect()
    }
}
