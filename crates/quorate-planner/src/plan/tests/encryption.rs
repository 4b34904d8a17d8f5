//! Encryption is turned on and off by runs that are killed at random, while control planes join.

use quorate_model::base::{ENCRYPTION_CHANGE, ENCRYPTION_KEY};
use quorate_model::cluster::ENCRYPTION_FLAG;

use super::*;
use crate::render::encryption::Phase;

/// The world, and how its Secrets may be stored.
struct Store {
    world: World,
    has_plain: bool,
    has_encrypted: bool,
}

impl Store {
    fn phases(&self) -> Vec<(&HostContents, Phase)> {
        let path = StaticPod::ApiServer.manifest_path();
        let hosts = self.world.contents.hosts.values();
        hosts.filter_map(|host| Some((host, Phase::of(host.inspection.files.get(&path)?)))).collect()
    }

    fn perform(&mut self, step: &Step) {
        let phases: Vec<Phase> = self.phases().into_iter().map(|(_, phase)| phase).collect();
        let has_key = |host: &HostContents| host.keys.shared.contains_key(ENCRYPTION_KEY);
        let is_made = self.world.contents.hosts.values().any(has_key);
        let host = step.host.as_ref().and_then(|name| self.world.contents.hosts.get_mut(name));
        match (&step.action, host) {
            (Action::ConfirmEncryption { phases: allowed, .. }, _) => {
                assert!(phases.iter().all(|phase| allowed.contains(phase)), "{phases:?}");
            }
            (Action::RewriteSecrets { .. }, _) => (self.has_plain, self.has_encrypted) = (false, false),
            (Action::MakeEncryptionKey, Some(host)) => {
                assert!(!is_made, "a second key");
                host.keys.shared.insert(ENCRYPTION_KEY.into(), "digest".into());
            }
            (Action::ShareKeys { names, .. }, Some(host)) => {
                assert!(is_made);
                host.keys.shared.extend(names.iter().map(|name| (name.clone(), "digest".into())));
            }
            (Action::BeginEncryptionChange, Some(host)) => {
                assert!(has_key(host));
                host.inspection.present.insert(ENCRYPTION_CHANGE.into());
            }
            (Action::RemoveFiles { .. }, Some(host)) => _ = host.inspection.present.remove(ENCRYPTION_CHANGE),
            (Action::RecordSettings { claim } | Action::Claim { claim, .. }, _) => {
                let facts = self.world.observed.facts.get_mut(&claim.name).unwrap();
                facts.record.as_mut().unwrap().claim = *claim.clone();
            }
            (action, Some(host)) => {
                host.inspection.files.extend(action.files().iter().map(|it| (it.after.path.clone(), it.after.clone())));
            }
            _ => {}
        }
        self.serve();
    }

    /// Every server writes a Secret, and reads them all.
    fn serve(&mut self) {
        let writes = |encrypted| self.phases().iter().any(|(_, phase)| (*phase == Phase::Encrypting) == encrypted);
        (self.has_plain, self.has_encrypted) = (self.has_plain || writes(false), self.has_encrypted || writes(true));
        for (host, phase) in self.phases() {
            assert!(match phase {
                Phase::Reading => host.inspection.present.contains(ENCRYPTION_CHANGE),
                Phase::Encrypting => host.keys.shared.contains_key(ENCRYPTION_KEY),
                _ => !self.has_encrypted,
            });
        }
    }

    /// Runs up to `count` steps, in any order that the plan allows.
    fn run(&mut self, cluster: &Cluster, count: usize, rng: &mut fastrand::Rng) {
        let (plan, mut done) = (self.world.plan(cluster), BTreeSet::new());
        assert_eq!(plan.findings, []);
        for _ in 0..count.min(plan.steps.len()) {
            let is_next = |step: &&Step| !done.contains(&step.id) && step.needs.is_subset(&done);
            let step = rng.choice(plan.steps.iter().filter(is_next).collect::<Vec<_>>()).unwrap();
            if let Action::ApplyObjects { group, .. } = step.action {
                let objects = render::objects(cluster, group, "CA").into_iter();
                self.world.contents.api.as_mut().unwrap().objects.extend(objects.map(|it| (it.path, it.body)));
            }
            self.perform(step);
            done.insert(step.id);
        }
    }
}

fn encrypting(on: bool) -> Cluster {
    let mut cluster = cluster_of(&[PLANE, &[ControlPlane], &[ControlPlane]]);
    cluster.settings.security.encrypt_secrets = on;
    cluster
}

#[test]
fn every_secret_stays_readable_however_runs_are_killed_and_minds_changed() {
    for seed in 0..8 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut store = Store { world: World::running(&encrypting(false)), has_plain: true, has_encrypted: false };
        for round in 0..5 {
            store.run(&encrypting(round == 0 || rng.bool()), rng.usize(..22), &mut rng);
            // A joiner has neither a manifest nor a key, which some other server holds by then.
            let is_held = store.world.contents.hosts[&name("n1")].keys.shared.contains_key(ENCRYPTION_KEY);
            if is_held && rng.u8(..4) == 0 {
                let joiner = store.world.contents.hosts.get_mut(&name("n3")).unwrap();
                joiner.inspection.files.remove(&StaticPod::ApiServer.manifest_path());
                joiner.inspection.present.remove(ENCRYPTION_CHANGE);
                joiner.keys.shared.remove(ENCRYPTION_KEY);
            }
        }
        let on = rng.bool();
        store.run(&encrypting(on), usize::MAX, &mut rng);
        assert_eq!((store.has_plain, store.has_encrypted), (!on, on), "seed {seed}");
        let left = store.world.plan(&encrypting(on)).steps;
        assert!(left.is_empty(), "seed {seed}: {left:?}");
    }
}

#[test]
fn a_new_cluster_encrypts_from_its_first_start() {
    let cluster = encrypting(true);
    let plan = World::blank(&cluster).plan(&cluster);
    assert_eq!(hosts_of(&plan, "make-encryption-key"), ["n1"]);
    assert!(restarts(&plan).is_empty() && of_kind(&plan, "rewrite-secrets").is_empty());
    let files = plan.steps.iter().flat_map(|step| step.action.files());
    let manifests = files.filter(|file| file.after.path == StaticPod::ApiServer.manifest_path());
    assert_eq!(manifests.map(|file| Phase::of(&file.after)).collect::<Vec<_>>(), [Phase::Encrypting; 3]);
}

#[test]
fn what_would_lose_secrets_is_refused() {
    let refusal = |world: &World| world.plan(&encrypting(true)).findings.first().map(|finding| finding.code.as_str());
    let mut silent = World::running(&encrypting(false));
    silent.observed.facts.remove(&name("n3"));
    assert_eq!(refusal(&silent), Some("encryption-needs-all"));
    assert_eq!(refusal(&World::running(&encrypting(true))), Some("encryption-key-missing"));
    let mut theirs = encrypting(false);
    theirs.settings.tuning.api_server.args.insert(ENCRYPTION_FLAG.into(), "/etc/kubernetes/pki/mine.yaml".into());
    assert_eq!(refusal(&World::running(&theirs)), Some("encryption-foreign"));
    assert_eq!(restarts(&World::running(&theirs).plan(&theirs)).len(), 0);
}

#[test]
fn a_key_outlives_its_listing_and_is_never_made_twice() {
    const OWN: &str = "/etc/kubernetes/pki/mine.yaml";
    let owning = |cluster: &Cluster| {
        let mut world = recorded(cluster);
        for record in world.observed.facts.values_mut().flat_map(|facts| &mut facts.record) {
            record.owned.files.insert(OWN.into());
        }
        world
    };
    let mut unlisted = encrypting(false);
    unlisted.settings.tuning.api_server.args.insert(ENCRYPTION_FLAG.into(), OWN.into());
    let mut listed = unlisted.clone();
    listed.settings.tuning.api_server.files.insert(OWN.into());
    assert!(of_kind(&owning(&listed).plan(&unlisted), "remove-files").is_empty());

    let mut damaged = owning(&encrypting(true));
    for host in damaged.contents.hosts.values_mut() {
        host.inspection.files.get_mut(&StaticPod::ApiServer.manifest_path()).unwrap().text = "{".into();
    }
    assert_eq!(codes(&damaged.plan(&encrypting(true))), ["encryption-key-missing"]);
}
