//! Turning the encryption of Secrets on or off, so that every server can read every Secret at every moment.
//!
//! No server is [`Phase::Off`] while another is [`Phase::Encrypting`], or while an encrypted Secret may exist. A
//! server's phase is seen in its manifest, and [`ENCRYPTION_CHANGE`] stays on the hosts until the change is over.

use std::collections::{BTreeMap, BTreeSet};

use quorate_model::base::{Code, ENCRYPTION_CHANGE, ENCRYPTION_KEY, Finding, NodeName, PKI_DIR, Role, StaticPod, list};
use quorate_model::cluster::ENCRYPTION_FLAG;
use quorate_model::observed::Manifest;

use super::{Action, Graph, Inputs, StepId, Target};
use crate::render::encryption::Phase;

/// The way from the servers' phases to the wanted one.
pub(super) struct Course {
    pub goal: Phase,
    /// Of the servers that have a manifest.
    present: BTreeMap<NodeName, Phase>,
    /// Whether Secrets may be stored otherwise than `goal` stores them.
    pub rewrites: bool,
}

impl Course {
    pub fn set(graph: &mut Graph, inputs: &Inputs, servers: &[&Target]) -> Self {
        // A damaged manifest says nothing of how Secrets are stored.
        let phase = |target: &&Target| {
            let mut pod = target.api_manifest().and_then(|file| Manifest::parse(&file.path, &file.text))?;
            Some((target.name().clone(), Phase::with(pod.flags.remove(ENCRYPTION_FLAG))))
        };
        let present: BTreeMap<NodeName, Phase> = servers.iter().filter_map(phase).collect();
        let any = |phase: Phase| present.values().any(|other| *other == phase);
        let is_theirs = |target: &&Target| Phase::of(&target.desired.manifests[&StaticPod::ApiServer]) == Phase::Theirs;
        let recorded = inputs.observed.running().map(|claim| claim.settings.security.encrypt_secrets);
        let (goal, rewrites) = if servers.iter().any(is_theirs) {
            (Phase::Theirs, false)
        } else if inputs.cluster.settings.security.encrypt_secrets {
            let is_unfinished = servers.iter().any(|target| is_changing(target)) || recorded == Some(false);
            (Phase::Encrypting, any(Phase::Off) || any(Phase::Reading) || is_unfinished)
        } else {
            // With no manifest left to tell, a key may mean that Secrets are encrypted.
            let is_unknown = present.is_empty() && servers.iter().any(|target| has_key(target));
            (Phase::Off, any(Phase::Encrypting) || any(Phase::Reading) || is_unknown)
        };
        let course = Self { goal, present, rewrites };
        graph.findings.extend(course.change_of_hands());
        graph.findings.extend(rewrites.then(|| out_of_reach(inputs, servers)).flatten());
        course
    }

    /// The phase that a server can take at once, whatever the others do meanwhile.
    pub fn first_phase(&self, server: &NodeName) -> Phase {
        let any_encrypts = self.present.values().any(|phase| *phase == Phase::Encrypting);
        match (self.rewrites, self.goal, self.present.get(server)) {
            (false, goal, _) => goal,
            (true, Phase::Encrypting, Some(Phase::Encrypting)) => Phase::Encrypting,
            (true, Phase::Off, Some(Phase::Off)) if !any_encrypts => Phase::Off,
            (true, ..) => Phase::Reading,
        }
    }

    /// Gives each server the files of its phases. The steps are those that its manifest must wait for.
    pub fn provide(&self, graph: &mut Graph, inputs: &Inputs, servers: &[&Target]) -> BTreeMap<NodeName, StepId> {
        let mut provided = BTreeMap::new();
        let holder = servers.iter().find(|target| has_key(target));
        let Some(source) = holder.or(servers.first()).filter(|_| self.goal == Phase::Encrypting || self.rewrites)
        else {
            return provided;
        };

        let mut made = None;
        if holder.is_none() {
            let has_served = servers.iter().any(|target| target.facts.owns_file(&StaticPod::ApiServer.manifest_path()));
            let is_recorded = inputs.observed.running().is_some_and(|claim| claim.settings.security.encrypt_secrets);
            if has_served && is_recorded && self.present.is_empty()
                || self.present.values().any(|phase| matches!(phase, Phase::Reading | Phase::Encrypting))
            {
                let message = format!("no control plane that answers holds {PKI_DIR}/{ENCRYPTION_KEY}");
                let fix = "put it back on one from a backup, before any API server restarts; a new key would not help";
                graph.findings.push(Code::EncryptionKeyMissing.error(message, fix));
            } else if !self.rewrites {
                graph.findings.extend(out_of_reach(inputs, servers));
            }
            made = Some(graph.add(Some(source.name()), Action::MakeEncryptionKey, graph.ready_for_etcd(source.name())));
        }
        for target in servers {
            let (name, mut last) = (target.name(), made);
            let share = (!has_key(target) && name != source.name())
                .then(|| Action::ShareKeys { from: source.name().clone(), names: [ENCRYPTION_KEY.to_owned()].into() });
            let begin = (self.rewrites && !is_changing(target)).then_some(Action::BeginEncryptionChange);
            for action in share.into_iter().chain(begin) {
                last = Some(graph.add(Some(name), action, graph.ready_for_etcd(name).into_iter().chain(last)));
            }
            provided.extend(last.map(|id| (name.clone(), id)));
        }
        provided
    }

    /// The files that mark a change, where there will be one to remove.
    pub fn leaves_mark_on(&self, target: &Target) -> bool {
        self.rewrites || is_changing(target)
    }

    fn change_of_hands(&self) -> Option<Finding> {
        let hosts_in = |phases: &[Phase]| -> Vec<&NodeName> {
            self.present.iter().filter(|(_, phase)| phases.contains(phase)).map(|(name, _)| name).collect()
        };
        let (theirs, ours) = (hosts_in(&[Phase::Theirs]), hosts_in(&[Phase::Reading, Phase::Encrypting]));
        match self.goal {
            Phase::Theirs if !ours.is_empty() => {
                let message =
                    format!("your `{ENCRYPTION_FLAG}` takes the place of Quorate's, which has encrypted Secrets");
                let fix = format!("see that your configuration has the provider from {PKI_DIR}/{ENCRYPTION_KEY} too");
                Some(Code::EncryptionReplaced.warning(message, fix).on_all(ours))
            }
            Phase::Off if !theirs.is_empty() => {
                let message = format!("your `{ENCRYPTION_FLAG}` is taken away, so what it encrypted cannot be read");
                let fix = "first put `identity` at the top of its providers, and rewrite every Secret";
                Some(Code::EncryptionReplaced.warning(message, fix).on_all(theirs))
            }
            Phase::Encrypting if !theirs.is_empty() => {
                let message = format!("the API servers have their own `{ENCRYPTION_FLAG}`, whose keys Quorate's lacks");
                let fix = "leave `security.encryptSecrets` out; or decrypt the Secrets and remove that flag first";
                Some(Code::EncryptionForeign.error(message, fix).on_all(theirs))
            }
            _ => None,
        }
    }
}

fn has_key(target: &Target) -> bool {
    target.contents.keys.shared.contains_key(ENCRYPTION_KEY)
}

fn is_changing(target: &Target) -> bool {
    target.contents.inspection.present.contains(ENCRYPTION_CHANGE)
}

/// A server that is left behind would come back unable to read Secrets, or holding another key.
fn out_of_reach(inputs: &Inputs, servers: &[&Target]) -> Option<Finding> {
    let observed = inputs.observed;
    // A founding needs every host anyway, and says so itself.
    observed.running()?;
    let listed = inputs.cluster.with_role(Role::ControlPlane).map(|host| &host.name);
    let nodes = observed.nodes.iter().flatten();
    let labelled = nodes.filter(|(_, node)| node.is_control_plane());
    // Without the API, nothing says what a silent host is.
    let silent = observed.unreachable.keys();
    let unknown = silent.filter(|name| observed.nodes.is_none() && !inputs.cluster.hosts.contains_key(*name));
    let mut missing: BTreeSet<&NodeName> = listed.chain(labelled.map(|(name, _)| name)).chain(unknown).collect();
    missing.retain(|name| servers.iter().all(|target| target.name() != *name));
    let message = format!("the encryption of Secrets cannot change without {}", list(&missing));
    let fix = "list every control plane and let it answer, or take a dead one out with `quorate remove`";
    (!missing.is_empty()).then(|| Code::EncryptionNeedsAll.error(message, fix).on_all(missing))
}
