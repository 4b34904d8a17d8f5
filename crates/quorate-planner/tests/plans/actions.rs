//! What each action does to the world. This knows nothing of the effects that the verifier goes by.

use std::collections::BTreeSet;
use std::net::IpAddr;

use quorate_model::base::{
    ENCRYPTION_CHANGE, ENCRYPTION_KEY, Issued, NodeName, Program, SHARED_KEYS, Service, StaticPod, Storage,
};
use quorate_model::cluster::{Cluster, DataIdentity, Member, MemberId, PeerUrl, is_trusted};
use quorate_model::observed::installation::Manifest;
use quorate_model::observed::node::CORDONED;
use quorate_model::observed::{DNS_DEPLOYMENT, Node, ServiceState};
use quorate_model::stored::recovery::Unfinished;
use quorate_model::stored::{Epoch, Heard, Record, Signed};
use quorate_planner::plan::membership::Change;
use quorate_planner::plan::{Action, Step};
use quorate_planner::render::change::FileChange;
use quorate_planner::{render, testing};
use serde_json::{Value, json};

use crate::world::{Machine, World};

type Outcome = Result<(), String>;

impl Machine {
    pub fn write(&mut self, changes: &[FileChange]) -> Outcome {
        for file in changes.iter().map(|change| &change.after) {
            self.record()?.owned.files.insert(file.path.clone());
            self.contents.inspection.files.insert(file.path.clone(), file.clone());
            let installation = &mut self.facts.installation;
            if let Some(pod) = StaticPod::ALL.into_iter().find(|pod| pod.manifest_path() == file.path) {
                installation.control_plane.insert(pod, Manifest::parse(&file.path, &file.text).unwrap());
            } else if file.path.ends_with("/etcd.service") {
                installation.etcd = testing::read(&[(&file.path, &file.text)]).etcd;
            } else if file.path.ends_with("/kubelet.service") {
                installation.kubelet = testing::read(&[(&file.path, &file.text)]).kubelet;
            }
        }
        Ok(())
    }

    fn start(&mut self, service: Service) -> Outcome {
        self.record()?.owned.services.insert(service);
        self.record()?.stale.remove(&service);
        self.facts.services.insert(service, ServiceState { active: true, enabled: true, unit_path: String::new() });
        for (own, program) in [(Service::Kubelet, Program::Kubelet), (Service::Etcd, Program::Etcd)] {
            if own == service {
                self.started.insert(
                    service,
                    *self.programs.get(&program).ok_or("a service starts before its program is there")?,
                );
            }
        }
        self.may_register |= service == Service::Kubelet;
        Ok(())
    }

    fn stop(&mut self, service: Service) {
        self.facts.services.entry(service).and_modify(|state| state.active = false);
    }

    fn install<'a>(&mut self, programs: impl IntoIterator<Item = &'a Program>, cluster: &Cluster) -> Outcome {
        let versions = cluster.settings.versions;
        for program in programs {
            self.record()?.owned.files.insert(program.host_path());
            self.contents.inspection.present.insert(program.host_path());
            self.programs.insert(*program, if *program == Program::Etcd { versions.etcd } else { versions.kubernetes });
        }
        Ok(())
    }

    fn remove<'a>(&mut self, paths: impl IntoIterator<Item = &'a String>) {
        for path in paths {
            self.contents.inspection.files.remove(path);
            self.contents.inspection.present.remove(path);
            self.facts.installation.control_plane.retain(|_, manifest| manifest.path != *path);
        }
    }

    fn give_keys(&mut self, names: impl IntoIterator<Item = impl ToString>) -> Outcome {
        self.record()?;
        self.contents.keys.shared.extend(names.into_iter().map(|name| (name.to_string(), "digest".to_owned())));
        Ok(())
    }

    fn tell(&mut self, signed: &Signed, is_member: bool) {
        self.heard =
            Heard::after(self.heard.as_ref(), signed.clone(), self.data.filter(|_| !is_member)).or(self.heard.take());
    }

    /// The marks that come before a change, and what goes down for it.
    pub fn begin(&mut self, action: &Action) -> Outcome {
        match action {
            Action::Restart { service, .. }
            | Action::Start { service, .. }
            | Action::ReplacePrograms { service: Some(service), .. } => {
                self.record()?.stale.insert(*service);
                self.is_member_down |= *service == Service::Etcd;
                if *service == Service::Kubelet && matches!(action, Action::ReplacePrograms { .. }) {
                    self.is_api_down = true;
                }
            }
            Action::RestartPod { pod, .. } => {
                self.record()?.stale_pods.insert(*pod);
                self.is_api_down |= *pod == StaticPod::ApiServer;
            }
            Action::Reboot { .. } => (self.is_member_down, self.is_api_down) = (true, true),
            Action::Defragment { .. } => self.is_member_down = true,
            _ => {}
        }
        Ok(())
    }

    /// The part of an action that bears on nothing but its host.
    fn finish(&mut self, action: &Action, cluster: &Cluster) -> Outcome {
        self.write(action.files())?;
        match action {
            Action::Found { claim, founders } => {
                self.facts.record.get_or_insert(Record::new((**claim).clone(), Some(founders.clone())));
                self.give_keys(SHARED_KEYS)?;
            }
            Action::Claim { claim, founders, trees } => {
                let record = self.facts.record.get_or_insert(Record::new((**claim).clone(), None));
                record.claim = claim.clone().to_store();
                record.founders = record.founders.take().or(founders.clone());
                record.owned.trees.extend(trees.iter().cloned());
            }
            Action::RecordSettings { claim } => self.record()?.claim = claim.clone().to_store(),
            Action::ForgetFounders => self.record()?.founders = None,
            Action::ShareKeys { names, .. } => self.give_keys(names)?,
            Action::MakeEncryptionKey => self.give_keys([ENCRYPTION_KEY])?,
            Action::WriteAuthorities(request) => {
                self.record()?.stale.extend(&request.stale);
                self.give_keys(request.keys.keys())?;
            }
            Action::IssueCredentials { credentials, .. } => {
                for credential in credentials {
                    self.record()?.stale.extend(credential.is_kubelets().then_some(Service::Kubelet));
                    let server = if let Storage::Kubeconfig { server, .. } = &credential.storage {
                        Some(server.clone())
                    } else {
                        None
                    };
                    let issued = Issued { profile: credential.profile.clone(), not_after: testing::YEAR, server };
                    self.contents.keys.issued.insert(credential.name.clone(), issued);
                }
            }
            Action::PrepareKernel { kernel, .. } => self.contents.inspection.sysctls = kernel.sysctls.clone(),
            Action::InstallPrograms { programs, .. } => self.install(programs, cluster)?,
            Action::InstallDaemon => self.contents.inspection.daemon_current = true,
            Action::LoadImages { pulls, .. } => self.record()?.owned.images.extend(pulls.iter().cloned()),
            Action::Start { service, .. } | Action::Restart { service, .. } => {
                self.start(*service)?;
                self.is_member_down &= *service != Service::Etcd;
            }
            Action::ReplacePrograms { service, programs, .. } => {
                self.install(programs.keys(), cluster)?;
                service.map_or(Ok(()), |service| self.start(service))?;
                self.is_member_down &= *service != Some(Service::Etcd);
            }
            Action::RestartPod { pod, .. } => {
                self.record()?.stale_pods.remove(pod);
                self.is_api_down &= *pod != StaticPod::ApiServer;
            }
            // After a new kubelet or a boot, a server is only back once it has been waited for.
            Action::AwaitPod(StaticPod::ApiServer) => self.is_api_down = false,
            Action::Defragment { .. } => self.is_member_down = false,
            Action::BeginEncryptionChange => _ = self.contents.inspection.present.insert(ENCRYPTION_CHANGE.to_owned()),
            Action::RemoveFiles { paths, .. } => self.remove(paths),
            Action::StopControlPlane => self.remove(&StaticPod::ALL.map(StaticPod::manifest_path)),
            Action::Halt => {
                self.stop(Service::Kubelet);
                self.pods.clear();
            }
            Action::Resume => {
                self.data.map_or(Ok(()), |_| self.start(Service::Etcd))?;
                self.facts.installation.kubelet.clone().map_or(Ok(()), |_| self.start(Service::Kubelet))?;
            }
            Action::StopEtcd => self.stop(Service::Etcd),
            Action::SetAside | Action::Membership(Change::ClearMember { .. }) => {
                self.stop(Service::Etcd);
                (self.data, self.journal) = Default::default();
            }
            Action::TellEpoch(request) => self.tell(&request.signed, request.is_member),
            Action::NoteRotation(journal) => self.rotation = journal.as_deref().cloned(),
            Action::YieldTo(survivor) => self.journal.yielded_to = Some(survivor.clone()),
            Action::BeginRecovery { leaving, losses, .. } => {
                self.journal.unfinished.get_or_insert(Unfinished {
                    leaving: leaving.clone(),
                    losses: losses.clone(),
                    ..Unfinished::default()
                });
            }
            Action::FinishRecovery => {
                let left = self.journal.unfinished.take().unwrap_or_default().leaving;
                self.journal.retired.extend(left.iter().map(|member| member.id));
            }
            _ => {}
        }
        Ok(())
    }
}

impl World {
    /// Whether what the step waits for has come about.
    pub fn can_finish(&self, step: &Step) -> bool {
        let (machine, node) =
            step.host.as_ref().map_or((None, None), |name| (self.machines.get(name), self.stored.nodes.get(name)));
        match &step.action {
            Action::Membership(Change::RemoveMember { .. }) => self.has_quorum(),
            Action::Drain { .. } | Action::DeleteNode => self.has_api(),
            _ if machine.is_some_and(|own| !own.is_on) => false,
            Action::ShareKeys { from, names } => {
                names.iter().all(|name| self.machines[from].contents.keys.shared.contains_key(name))
            }
            Action::Membership(Change::AddLearner(_) | Change::PromoteLearner(_)) => self.voters().0 == self.voters().1,
            Action::Membership(_) => self.has_quorum(),
            Action::AwaitQuorum { members } => {
                let is_up = |name: &NodeName, own: &Machine| {
                    own.runs(Service::Etcd) && (!own.is_member_down || members.contains(name))
                };
                let votes = |own: &Machine| self.member_on(own).is_some_and(|member| !member.learner);
                let up = self.machines.iter().filter(|(name, own)| votes(own) && is_up(name, own)).count();
                2 * up > self.voters().1 && members.iter().all(|name| is_up(name, &self.machines[name]))
            }
            Action::AwaitPod(pod) | Action::RestartPod { pod, .. } => self.would_be_ready(machine.unwrap(), *pod),
            Action::AwaitNode { .. } | Action::AwaitKubelet(_) => {
                self.will_have_api() && node.is_some_and(Node::is_ready)
            }
            Action::MarkNode(_) => self.has_api() && node.is_some(),
            Action::ApplyObjects { .. }
            | Action::Uncordon(_)
            | Action::RewriteSecrets { .. }
            | Action::AwaitDns
            | Action::StartTestPods(_)
            | Action::ProveNetwork
            | Action::AwaitEndpoint(_)
            | Action::ConfirmUpgrade { .. }
            | Action::BackUp(_) => self.has_api(),
            _ => true,
        }
    }

    fn would_be_ready(&self, machine: &Machine, pod: StaticPod) -> bool {
        machine.pods.contains_key(&pod) && (pod != StaticPod::ApiServer || self.finds_etcd(machine))
    }

    /// A lone API server comes back by itself while its kubelet is waited for.
    fn will_have_api(&self) -> bool {
        self.machines.values().any(|own| own.is_on && self.would_be_ready(own, StaticPod::ApiServer))
    }

    pub fn finish(&mut self, step: &Step, cluster: &Cluster) -> Outcome {
        if let Some(machine) = step.host.as_ref().and_then(|name| self.machines.get_mut(name)) {
            machine.finish(&step.action, cluster)?;
        }
        match (&step.action, &step.host) {
            (Action::AwaitQuorum { members }, _) => {
                members.iter().for_each(|name| self.machine(name).is_member_down = false)
            }
            (Action::ApplyObjects { group, paths }, _) => {
                for object in
                    render::objects(cluster, *group, "CA").into_iter().filter(|object| paths.contains(&object.path))
                {
                    self.stored.objects.insert(object.path, object.body);
                }
                self.stored
                    .objects
                    .entry(DNS_DEPLOYMENT.into())
                    .and_modify(|own| own["status"] = json!({"availableReplicas": 1}));
            }
            (Action::AwaitEndpoint(_), _) => {
                let holder = self.machines.values_mut().find(|own| own.is_on && !own.pods.is_empty()).unwrap();
                holder.facts.virtual_ips.extend(cluster.settings.virtual_ip.as_ref().map(|own| own.address));
            }
            (Action::NoteRestore(restoring), _) => {
                let records =
                    self.machines.values_mut().filter(|own| own.is_on).filter_map(|own| own.facts.record.as_mut());
                records
                    .filter(|record| is_trusted(&record.claim.roles))
                    .for_each(|record| record.restoring = restoring.clone());
            }
            (Action::RaiseEpoch { members, fenced }, _) => self.raise_epoch(members, fenced.clone()),
            (Action::Admit(addresses), _) => {
                let newest = self.observe().0.epochs.newest.unwrap().epoch;
                let epoch = Epoch { revision: newest.revision + 1, fenced: &newest.fenced - addresses, ..newest };
                let signed = Signed { epoch, proofs: Vec::new() };
                let knows = |own: &&mut Machine| {
                    own.is_on
                        && own.heard.as_ref().is_some_and(|heard| heard.signed.epoch.number == signed.epoch.number)
                };
                self.machines.values_mut().filter(knows).for_each(|own| own.tell(&signed, false));
            }
            (Action::StartMembers(hosts), _) => {
                hosts.iter().try_for_each(|name| self.machine(name).start(Service::Etcd))?
            }
            (Action::Membership(Change::RemoveMember { id, .. }), _) => self.members.retain(|member| member.id != *id),
            (action, Some(name)) => self.finish_on(name, action)?,
            _ => {}
        }
        Ok(())
    }

    fn finish_on(&mut self, name: &NodeName, action: &Action) -> Outcome {
        match action {
            Action::FoundEtcd => {
                let founders =
                    self.machine(name).record()?.founders.take().ok_or("a member starts as new without the list")?;
                if self.members.is_empty() {
                    self.members = founders.iter().map(|(name, url)| self.member(name.as_str(), url, false)).collect();
                }
                self.start_member(name, &founders[name])?;
            }
            Action::Membership(Change::AddLearner(join)) => {
                let learner = self.member("", &join.url, true);
                self.members.push(learner);
            }
            Action::Membership(Change::StartLearner(join)) => self.start_member(name, &join.url)?,
            Action::Membership(Change::PromoteLearner(_)) => {
                self.members.iter_mut().for_each(|member| member.learner = false)
            }
            Action::StageSnapshot { stage, .. } => {
                let cluster_id: u64 = stage.token.parse().unwrap();
                let member = |(place, (name, url)): (u64, (&String, &PeerUrl))| Member {
                    id: MemberId(1000 * cluster_id + place),
                    name: name.clone(),
                    peer_urls: vec![url.clone()],
                    learner: false,
                };
                let members: Vec<Member> = (0..).zip(&stage.members).map(member).collect();
                let id = members.iter().find(|member| member.name == stage.name).unwrap().id;
                self.machine(name).staged = Some((DataIdentity { cluster_id, id }, members));
            }
            Action::SwapData => {
                let machine = self.machine(name);
                let (data, members) = machine.staged.take().ok_or("the data is replaced with nothing")?;
                machine.stop(Service::Etcd);
                (machine.data, machine.journal) = (Some(data), Default::default());
                (self.cluster_id, self.members, self.stored) = (data.cluster_id, members, self.backup.clone().unwrap());
            }
            Action::Fence(rebuild) => {
                let unseen = rebuild.leaving.iter().filter(|member| rebuild.unseen.contains(&member.name));
                self.raise_epoch(
                    &[name.clone()].into(),
                    unseen.map(|member| member.peer_urls[0].socket().unwrap().ip()).collect(),
                );
            }
            Action::Shrink(rebuild) => self.members.retain(|member| member.id == rebuild.id),
            Action::Reset => *self.machine(name) = Machine::blank(&testing::host(1, &[])),
            Action::DeleteNode => _ = self.stored.nodes.remove(name),
            _ => self.stored.nodes.get_mut(name).into_iter().for_each(|node| change_node(node, action)),
        }
        Ok(())
    }

    pub fn machine(&mut self, name: &NodeName) -> &mut Machine {
        self.machines.get_mut(name).unwrap()
    }

    fn member(&mut self, name: &str, url: &PeerUrl, learner: bool) -> Member {
        Member { id: MemberId(self.next()), name: name.to_owned(), peer_urls: vec![url.clone()], learner }
    }

    fn start_member(&mut self, name: &NodeName, url: &PeerUrl) -> Outcome {
        let member =
            self.members.iter_mut().find(|member| member.peer_urls.contains(url)).ok_or("etcd has no such member")?;
        member.name = name.to_string();
        let data = DataIdentity { cluster_id: self.cluster_id, id: member.id };
        self.machine(name).data = Some(data);
        self.machine(name).facts.installation.etcd.iter_mut().for_each(|own| own.name = name.to_string());
        self.machine(name).start(Service::Etcd)
    }

    fn raise_epoch(&mut self, hosts: &BTreeSet<NodeName>, fenced: BTreeSet<IpAddr>) {
        let members = hosts.iter().map(|name| (name.clone(), self.machines[name].data.unwrap())).collect();
        let epoch =
            Epoch { cluster: String::new(), number: self.next() as i64, revision: 0, members, fork: None, fenced };
        let signed = Signed { epoch, proofs: Vec::new() };
        self.machines.values_mut().filter(|own| own.is_on).for_each(|own| own.tell(&signed, false));
    }
}

fn change_node(node: &mut Node, action: &Action) {
    let patch = match action {
        Action::MarkNode(marks) => node.patch_for(marks).unwrap_or_default(),
        Action::Drain { cordon, .. } => {
            json!({"metadata": {"annotations": {CORDONED: cordon}}, "spec": {"unschedulable": true}})
        }
        Action::Uncordon(why) if node.own_cordon() == Some(*why) => {
            json!({"metadata": {"annotations": {CORDONED: null}}, "spec": {"unschedulable": false}})
        }
        _ => return,
    };
    for (field, own) in [("labels", &mut node.metadata.labels), ("annotations", &mut node.metadata.annotations)] {
        for (key, value) in patch["metadata"][field].as_object().into_iter().flatten() {
            match value {
                Value::String(text) => own.insert(key.clone(), text.clone()),
                _ => own.remove(key),
            };
        }
    }
    node.spec.unschedulable = patch["spec"]["unschedulable"].as_bool().unwrap_or(node.spec.unschedulable);
    if let Some(taints) = patch["spec"].get("taints") {
        node.spec.taints = testing::object(taints.clone());
    }
}
