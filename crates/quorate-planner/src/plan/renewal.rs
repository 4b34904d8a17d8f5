//! Renewing every certificate, and replacing the CAs. A renewal needs neither etcd nor the API to answer at first.

use quorate_model::spec::Plugin;
use std::collections::{BTreeMap, BTreeSet};

use quorate_model::base::{
    CLUSTER_CA, Code, Credential, File, NodeName, Role, SHARED_KEYS, Service, StaticPod, Storage,
};
use quorate_model::cluster::{Cluster, Host, majority};
use quorate_model::observed::{KeyInspection, Observation};
use quorate_model::rpc::WriteAuthorities;
use quorate_model::stored::{Phase, Rotation, SIGNER};

use super::outage::leads;
use super::{Action, Graph, Plan, StepId, outage};
use crate::render::adopted::objects::CLUSTER_INFO;
use crate::render::change::FileChange;
use crate::render::{self, Group, edit};

const SIGNER_FLAG: &str = "cluster-signing-cert-file";

/// A cluster as it runs, with the certificates of each host that answers.
pub struct Certified<'a> {
    pub cluster: &'a Cluster,
    pub observed: &'a Observation,
    pub keys: &'a BTreeMap<NodeName, KeyInspection>,
}

impl Certified<'_> {
    /// Each certificate is issued again, saying what it said.
    pub fn renew(&self) -> Plan {
        let mut graph = Graph::default();
        let claimed = self.claim(&mut graph);
        let mut last = self.reissue(&mut graph, |_| true, &claimed);
        // This also ends the back-off of the pods that an expired certificate had stopped.
        let restart = Action::Start { service: Service::Kubelet, files: Vec::new() };
        last.extend(graph.on_each(self.nodes(), &restart, &last));
        let members = self.observed.etcd.hosts.iter().filter(|(_, local)| local.data.is_some());
        let members = members.filter(|(name, local)| local.unit_active || self.runs_etcd_pod(name));
        let members: BTreeSet<NodeName> = members.map(|(name, _)| name.clone()).collect();
        // Expired certificates hide the member list, and then only a renewal can help.
        let listed = if members.is_empty() { self.cluster.with_role(Role::Etcd).count() } else { 0 };
        let (up, voters) = (members.len(), self.observed.etcd.quorum().voters.max(listed));
        if !self.observed.etcd.has_quorum() && voters > 0 && up < majority(voters) {
            let message = format!("only {up} of etcd's {voters} voters run, so no renewal can bring the cluster back");
            graph.findings.push(Code::NoQuorum.error(message, "bring the others back, or run `quorate recover`"));
        }

        let quorum = graph.add(None, Action::AwaitQuorum { members }, last);
        let serving = |host: &Host| graph.add(Some(&host.name), Action::AwaitPod(StaticPod::ApiServer), [quorum]);
        let mut last: Vec<StepId> = self.servers().map(serving).collect();
        self.restart_clients(&mut graph, |_| Vec::new(), &mut last);
        graph.on_each(self.nodes(), &Action::AwaitKubelet(None), &last);
        graph.finish()
    }

    /// One whole phase. Every step of it can be repeated. Without `pauses`, nobody else will restart the users' pods.
    pub fn rotate(&self, rotation: &Rotation, pauses: bool) -> Plan {
        let (mut graph, files, phase) = (Graph::default(), rotation.files(), rotation.phase);
        let (authorities, keys) = (rotation.replaces_authorities(), rotation.replaces_keys());
        let (changes_trust, is_signing) = (authorities && phase != Phase::Sign, phase == Phase::Sign);
        let claimed = self.claim(&mut graph);
        let mut noted = self.note(&mut graph, Some(rotation), &claimed);
        // Before the CA's file holds two certificates, or a controller manager that restarts meanwhile stays down.
        for host in self.servers().filter(|_| authorities && phase == Phase::Trust) {
            let (pod, files) = (StaticPod::ControllerManager, self.signer_files(host, rotation));
            graph.then(Some(&host.name), Action::RestartPod { pod, files }, &mut noted);
        }
        // A restore since the last phase may have brought back Secrets that only the old key opens.
        if keys && phase == Phase::Retire && self.cluster.settings.security.encrypt_secrets {
            graph.then(None, Action::RewriteSecrets { encrypted: true }, &mut noted);
        }
        // A kubelet asks for its pods' tokens anew as it starts.
        let restarts_kubelets = authorities || is_signing;
        let write = |host: &Host| {
            let (mut keys, names) = (files.clone(), render::shared_keys(host));
            keys.retain(|name, _| names.contains(name) || host.has(Role::ControlPlane));
            let readers = [
                (Service::Kubelet, host.is_node() && restarts_kubelets),
                (Service::Etcd, host.has(Role::Etcd) && changes_trust),
            ];
            let stale =
                BTreeSet::from_iter(readers.into_iter().filter_map(|(service, reads)| reads.then_some(service)));
            let is_needed = !keys.is_empty() || !stale.is_empty();
            is_needed.then(|| {
                graph.add(Some(&host.name), Action::WriteAuthorities(WriteAuthorities { keys, stale }), noted.clone())
            })
        };
        let mut last: Vec<StepId> = self.hosts().filter_map(write).collect();
        for host in self.hosts().filter(|_| authorities && is_signing) {
            let mut pairs = render::credentials(self.cluster, host);
            pairs.retain(|own| matches!(own.storage, Storage::Pair { .. }));
            last.push(graph.add(Some(&host.name), Action::MakeNextKeys(pairs), noted.clone()));
        }
        // A kubeconfig holds the CAs that it trusts.
        let is_due =
            |own: &Credential| authorities && (is_signing || matches!(own.storage, Storage::Kubeconfig { .. }));
        let mut last = self.reissue(&mut graph, is_due, &last);
        if changes_trust {
            self.restart_members(&mut graph, &mut last);
        }
        if changes_trust || keys {
            self.restart_servers(&mut graph, &mut last);
        }
        if restarts_kubelets {
            let signer = |host: &Host| {
                if phase == Phase::Trust || !authorities { Vec::new() } else { self.signer_files(host, rotation) }
            };
            self.restart_clients(&mut graph, signer, &mut last);
            let restart = || Action::Restart { service: Service::Kubelet, files: Vec::new() };
            let mut heard = Vec::new();
            for name in self.nodes() {
                let restarted = graph.add(Some(name), restart(), last.iter().chain(heard.first()).copied());
                heard.push(graph.add(Some(name), Action::AwaitKubelet(None), [restarted]));
            }
            last = heard;
        }
        let publish = Action::ApplyObjects { group: Group::Access, paths: [CLUSTER_INFO.to_owned()].into() };
        let ends = [
            (authorities, publish),
            (authorities && phase == Phase::Trust, Action::RestartWorkloads { is_for_all: !pauses }),
            (authorities && phase == Phase::Retire, Action::RepublishAuthorities),
            (
                keys && is_signing && self.cluster.settings.security.encrypt_secrets,
                Action::RewriteSecrets { encrypted: true },
            ),
            // A pod network may have copied its token to the hosts.
            (
                keys && is_signing && self.cluster.settings.plugin != Plugin::Direct,
                Action::RestartWorkloads { is_for_all: false },
            ),
            (keys && is_signing, Action::RenewTokens),
        ];
        for (_, action) in ends.into_iter().filter(|(is_due, _)| *is_due) {
            graph.then(None, action, &mut last);
        }
        for host in self.servers().filter(|_| authorities && phase == Phase::Retire) {
            graph.then(
                Some(&host.name),
                Action::RemoveFiles { paths: vec![SIGNER.to_owned()], stale: None },
                &mut last,
            );
        }
        let finished = (phase != Phase::Retire).then(|| Rotation { finished: true, ..rotation.clone() });
        self.note(&mut graph, finished.as_ref(), &last);
        graph.finish()
    }

    /// The members of an adopted cluster get the records that any change needs.
    fn claim(&self, graph: &mut Graph) -> Vec<StepId> {
        self.hosts().filter_map(|host| super::adopted::claim(graph, self.cluster, self.observed, &host.name)).collect()
    }

    fn hosts(&self) -> impl Iterator<Item = &Host> {
        self.cluster.hosts.values().filter(|host| self.keys.contains_key(&host.name))
    }

    fn nodes(&self) -> impl Iterator<Item = &NodeName> {
        self.hosts().filter(|host| host.is_node()).map(|host| &host.name)
    }

    fn servers(&self) -> impl Iterator<Item = &Host> {
        self.hosts().filter(|host| host.has(Role::ControlPlane))
    }

    /// Such a member is down while its kubelet is.
    fn runs_etcd_pod(&self, host: &NodeName) -> bool {
        let member = self.observed.facts.get(host).and_then(|facts| facts.installation.etcd.as_ref());
        member.is_some_and(|member| member.manifest().is_some())
    }

    /// Gives the steps after which all are issued.
    fn reissue(&self, graph: &mut Graph, is_due: impl Fn(&Credential) -> bool, after: &[StepId]) -> Vec<StepId> {
        let signs = |own: &KeyInspection| SHARED_KEYS.iter().all(|name| own.shared.contains_key(*name));
        let Some((signer, _)) = self.keys.iter().find(|(_, own)| signs(own)) else {
            let fix = "bring a control plane back, or put the CAs' keys on one";
            let message = "no control plane that answers holds the cluster's keys";
            graph.findings.push(Code::KeysMissing.error(message, fix));
            return Vec::new();
        };
        let mut issued = after.to_vec();
        for host in self.hosts() {
            let as_it_is = |credential: Credential| {
                let Some(present) = self.keys[&host.name].issued.get(&credential.name) else {
                    // What another tool's host lacks, it does not use.
                    return self.observed.adoption.is_none().then_some(credential);
                };
                Some(credential.as_issued(present))
            };
            let due = render::credentials(self.cluster, host).into_iter().filter(&is_due);
            let credentials: Vec<Credential> = due.filter_map(as_it_is).collect();
            if !credentials.is_empty() {
                let issue = Action::IssueCredentials { signer: signer.clone(), credentials };
                issued.push(graph.add(Some(&host.name), issue, after.iter().copied()));
            }
        }
        issued
    }

    /// etcd and the API servers read their certificates as those change, but the CAs only as they start.
    fn restart_members(&self, graph: &mut Graph, last: &mut Vec<StepId>) {
        let mut members: Vec<&NodeName> = self.cluster.with_role(Role::Etcd).map(|host| &host.name).collect();
        members.sort_by_key(|name| leads(self.observed, name));
        let quorum = self.observed.etcd.quorum();
        for name in members {
            let id = graph.then(Some(name), Action::Restart { service: Service::Etcd, files: Vec::new() }, last);
            graph[id].quorum = Some(quorum);
            graph[id].disruption = outage::of_member(self.cluster, self.observed, quorum, name, "restarts its member");
        }
    }

    fn restart_servers(&self, graph: &mut Graph, last: &mut Vec<StepId>) {
        for name in self.servers().map(|host| &host.name) {
            let id = graph.then(Some(name), Action::RestartPod { pod: StaticPod::ApiServer, files: Vec::new() }, last);
            graph[id].disruption = outage::of_api(self.cluster, self.observed, name, "restarts");
        }
    }

    /// One host at a time. `files` are the controller manager's.
    fn restart_clients(&self, graph: &mut Graph, files: impl Fn(&Host) -> Vec<FileChange>, last: &mut Vec<StepId>) {
        for host in self.servers() {
            let pods = [(StaticPod::ControllerManager, files(host)), (StaticPod::Scheduler, Vec::new())];
            let restart = |(pod, files)| graph.add(Some(&host.name), Action::RestartPod { pod, files }, last.clone());
            *last = pods.map(restart).into();
            if self.cluster.settings.kube_vip().is_some() {
                graph.then(Some(&host.name), Action::RestartKubeVip, last);
            }
        }
    }

    /// The controller manager refuses to sign with a file that holds two certificates.
    fn signer_files(&self, host: &Host, rotation: &Rotation) -> Vec<FileChange> {
        let facts = self.observed.facts.get(&host.name);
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

    fn note(&self, graph: &mut Graph, rotation: Option<&Rotation>, needs: &[StepId]) -> Vec<StepId> {
        let note = Action::NoteRotation(rotation.cloned().map(Box::new));
        graph.on_each(self.servers().map(|host| &host.name), &note, needs)
    }
}
