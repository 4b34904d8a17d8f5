//! Turning the encryption of Secrets on or off, so that every server can read every Secret at every moment.
//!
//! No server is [`Phase::Off`] while another is [`Phase::Encrypting`], or while an encrypted Secret may exist. A
//! server's phase is seen in its manifest, and [`ENCRYPTION_CHANGE`] stays on the hosts until the change is over.

use std::collections::{BTreeMap, BTreeSet};

use quorate_model::base::{ENCRYPTION_CHANGE, ENCRYPTION_KEY, File, Finding, NodeName, PKI_DIR, Role, StaticPod, list};
use quorate_model::cluster::ENCRYPTION_FLAG;
use quorate_model::observed::Manifest;

use super::host::Prepared;
use super::{Action, Inputs, Plan, SettingStep, Site, StepId};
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
    pub fn set(plan: &mut Plan, inputs: &Inputs, servers: &[&Site]) -> Self {
        // A damaged manifest says nothing of how Secrets are stored.
        let is_whole = |manifest: &&File| Manifest::parse(&manifest.path, &manifest.text).is_some();
        let phase = |site: &&Site| Some((site.name().clone(), Phase::of(site.api_manifest().filter(is_whole)?)));
        let present: BTreeMap<NodeName, Phase> = servers.iter().filter_map(phase).collect();
        let any = |phase: Phase| present.values().any(|other| *other == phase);
        let is_theirs = |site: &&Site| Phase::of(&site.needs.manifests[&StaticPod::ApiServer]) == Phase::Theirs;
        let recorded = inputs.survey.running().map(|claim| claim.settings.security.encrypt_secrets);
        let (goal, rewrites) = if servers.iter().any(is_theirs) {
            (Phase::Theirs, false)
        } else if inputs.cluster.settings.security.encrypt_secrets {
            let is_unfinished = servers.iter().any(|site| is_changing(site)) || recorded == Some(false);
            (Phase::Encrypting, any(Phase::Off) || any(Phase::Reading) || is_unfinished)
        } else {
            // With no manifest left to tell, a key may mean that Secrets are encrypted.
            let is_unknown = present.is_empty() && servers.iter().any(|site| has_key(site));
            (Phase::Off, any(Phase::Encrypting) || any(Phase::Reading) || is_unknown)
        };
        let course = Self { goal, present, rewrites };
        plan.findings.extend(course.change_of_hands());
        plan.findings.extend(rewrites.then(|| out_of_reach(inputs, servers)).flatten());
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
    pub fn provide(
        &self,
        plan: &mut Plan,
        inputs: &Inputs,
        servers: &[&Site],
        prepared: &BTreeMap<NodeName, Prepared>,
    ) -> BTreeMap<NodeName, StepId> {
        let mut provided = BTreeMap::new();
        let holder = servers.iter().find(|site| has_key(site));
        let Some(source) = holder.or(servers.first()).filter(|_| self.goal == Phase::Encrypting || self.rewrites)
        else {
            return provided;
        };
        let early = |site: &Site| prepared[site.name()].for_etcd.clone();
        let mut made = None;
        if holder.is_none() {
            let has_served = servers.iter().any(|site| site.facts.owns_file(&StaticPod::ApiServer.manifest_path()));
            let is_recorded = inputs.survey.running().is_some_and(|claim| claim.settings.security.encrypt_secrets);
            if has_served && is_recorded && self.present.is_empty()
                || self.present.values().any(|phase| matches!(phase, Phase::Reading | Phase::Encrypting))
            {
                let message = format!("no control plane that answers holds {PKI_DIR}/{ENCRYPTION_KEY}");
                let fix = "put it back on one from a backup, before any API server restarts; a new key would not help";
                plan.findings.push(Finding::error("encryption-key-missing", message, fix));
            } else if !self.rewrites {
                plan.findings.extend(out_of_reach(inputs, servers));
            }
            made = Some(plan.add(Some(source.name()), Action::Setting(SettingStep::MakeEncryptionKey), early(source)));
        }
        for site in servers {
            let mut last = made;
            if !has_key(site) && site.name() != source.name() {
                let share =
                    Action::ShareKeys { from: source.name().clone(), names: [ENCRYPTION_KEY.to_owned()].into() };
                last = Some(plan.add(Some(site.name()), share, early(site).into_iter().chain(last)));
            }
            if self.rewrites && !is_changing(site) {
                let begin = Action::Setting(SettingStep::BeginEncryptionChange);
                last = Some(plan.add(Some(site.name()), begin, early(site).into_iter().chain(last)));
            }
            provided.extend(last.map(|id| (site.name().clone(), id)));
        }
        provided
    }

    /// The files that mark a change, where there will be one to remove.
    pub fn leaves_mark_on(&self, site: &Site) -> bool {
        self.rewrites || is_changing(site)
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
                Some(Finding::warning("encryption-replaced", message, fix).on_all(ours))
            }
            Phase::Off if !theirs.is_empty() => {
                let message = format!("your `{ENCRYPTION_FLAG}` is taken away, so what it encrypted cannot be read");
                let fix = "first put `identity` at the top of its providers, and rewrite every Secret";
                Some(Finding::warning("encryption-replaced", message, fix).on_all(theirs))
            }
            Phase::Encrypting if !theirs.is_empty() => {
                let message = format!("the API servers have their own `{ENCRYPTION_FLAG}`, whose keys Quorate's lacks");
                let fix = "leave `security.encryptSecrets` out; or decrypt the Secrets and remove that flag first";
                Some(Finding::error("encryption-foreign", message, fix).on_all(theirs))
            }
            _ => None,
        }
    }
}

fn has_key(site: &Site) -> bool {
    site.contents.keys.shared.contains_key(ENCRYPTION_KEY)
}

fn is_changing(site: &Site) -> bool {
    site.contents.inspection.present.contains(ENCRYPTION_CHANGE)
}

/// A server that is left behind would come back unable to read Secrets, or holding another key.
fn out_of_reach(inputs: &Inputs, servers: &[&Site]) -> Option<Finding> {
    let survey = inputs.survey;
    // A founding needs every host anyway, and says so itself.
    survey.running()?;
    let listed = inputs.cluster.with_role(Role::ControlPlane).map(|host| &host.name);
    let nodes = survey.nodes.iter().flatten();
    let labelled = nodes.filter(|(_, node)| node.is_control_plane());
    // Without the API, nothing says what a silent host is.
    let unknown =
        survey.unreachable.keys().filter(|name| survey.nodes.is_none() && !inputs.cluster.hosts.contains_key(*name));
    let mut missing: BTreeSet<&NodeName> = listed.chain(labelled.map(|(name, _)| name)).chain(unknown).collect();
    missing.retain(|name| servers.iter().all(|site| site.name() != *name));
    let message = format!("the encryption of Secrets cannot change without {}", list(&missing));
    let fix = "list every control plane and let it answer, or take a dead one out with `quorate remove`";
    (!missing.is_empty()).then(|| Finding::error("encryption-needs-all", message, fix).on_all(missing))
}
