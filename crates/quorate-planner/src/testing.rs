//! Simulated hosts, bare or running.

use std::collections::BTreeMap;

use quorate_model::base::Role::Etcd;
use quorate_model::base::{ImageArchives, Issued, Storage, UNIT_DIR};
use quorate_model::cluster::{Cluster, DataIdentity, Host, Member, MemberId};
use quorate_model::observed::{
    ApiContents, Contents, DNS_DEPLOYMENT, HostContents, LocalEtcd, MemberStatus, Node, Observation, ServiceState,
};
use quorate_model::stored::Shelves;
pub use quorate_model::testing::*;
use serde_json::json;

use crate::plan::{Inputs, Plan, converge};
use crate::render::desired::DesiredState;
use crate::render::{self, Group};

pub const YEAR: i64 = 365 * 24 * 3600;

/// What observing would show.
pub struct World {
    pub observed: Observation,
    pub contents: Contents,
}

impl World {
    pub fn blank(cluster: &Cluster) -> Self {
        let mut world = Self { observed: Observation::default(), contents: Contents::default() };
        cluster.hosts.values().for_each(|host| world.wipe(host));
        world
    }

    pub fn wipe(&mut self, host: &Host) {
        self.observed.facts.insert(host.name.clone(), facts(&[("eth0", &format!("{}/24", host.addresses.address))]));
        self.observed.etcd.hosts.insert(host.name.clone(), LocalEtcd::default());
        self.observed.ready_pods.retain(|(name, _)| *name != host.name);
        self.contents.hosts.insert(host.name.clone(), HostContents::default());
    }

    pub fn running(cluster: &Cluster) -> Self {
        let mut world = Self::blank(cluster);
        let member = |(id, host): (u64, &Host)| Member {
            id: MemberId(id),
            name: host.name.to_string(),
            peer_urls: vec![host.addresses.peer_url()],
            learner: false,
        };
        let members: Vec<Member> = (1..).zip(cluster.with_role(Etcd)).map(member).collect();
        for own in &members {
            world.observed.etcd.hosts.insert(name(&own.name), healthy(own.id, &members));
        }
        let desired_of = DesiredState::within(cluster, None);
        cluster.hosts.values().for_each(|host| world.install(cluster, host, desired_of(host)));
        let objects = [Group::Access, Group::KubeProxy, Group::Dns]
            .into_iter()
            .flat_map(|group| render::objects(cluster, group, "CA"));
        let mut objects: BTreeMap<_, _> = objects.map(|object| (object.path, object.body)).collect();
        objects.get_mut(DNS_DEPLOYMENT).expect("it was just put there")["status"] = json!({"availableReplicas": 2});
        world.contents.api = Some(ApiContents { ca_pem: "CA".into(), objects, unenforced: Vec::new() });
        world
    }

    fn install(&mut self, cluster: &Cluster, host: &Host, desired: DesiredState) {
        let mut record = record(host);
        let (facts, has) = (
            self.observed.facts.get_mut(&host.name).expect("it was just put there"),
            self.contents.hosts.get_mut(&host.name).expect("it was just put there"),
        );
        record.owned.trees.clone_from(&desired.trees);
        record.owned.files = desired.files().map(|file| file.path.clone()).collect();
        record.owned.files.extend(desired.programs.iter().map(|program| program.host_path()));
        record.owned.services = desired.services.keys().copied().collect();
        record.owned.images = render::images(cluster, host).into_iter().collect();
        facts.record = Some(record);
        let up =
            |service| ServiceState { active: true, enabled: true, unit_path: format!("{UNIT_DIR}/{service}.service") };
        facts.services = desired.services.keys().map(|&service| (service, up(service))).collect();
        has.inspection.files = desired.files().map(|file| (file.path.clone(), file.clone())).collect();
        has.inspection.present = desired.programs.iter().map(|program| program.host_path()).collect();
        (has.inspection.sysctls, has.inspection.daemon_current) = (desired.kernel.sysctls.clone(), true);
        has.keys.shared = render::shared_keys(host).into_iter().map(|key| (key, "digest".to_owned())).collect();
        for credential in desired.credentials {
            let server = if let Storage::Kubeconfig { server, .. } = credential.storage { Some(server) } else { None };
            has.keys.issued.insert(credential.name, Issued { profile: credential.profile, not_after: YEAR, server });
        }
        self.observed.ready_pods.extend(desired.manifests.keys().map(|pod| (host.name.clone(), *pod)));
        let node = json!({
            "metadata": {"labels": render::node_labels(host), "annotations": render::node_annotations(cluster)},
            "spec": {"taints": render::node_taints(host)},
            "status": {"conditions": [{"type": "Ready", "status": "True"}]},
        });
        self.observed
            .nodes
            .get_or_insert_default()
            .extend(host.is_node().then(|| (host.name.clone(), quorate_model::testing::object::<Node>(node))));
    }

    pub fn inputs<'a>(&'a self, cluster: &'a Cluster) -> Inputs<'a> {
        static NO_ARCHIVES: ImageArchives = ImageArchives::new();
        Inputs {
            cluster,
            observed: &self.observed,
            contents: &self.contents,
            archives: &NO_ARCHIVES,
            fresh_id: "fresh",
        }
    }

    /// No host has a backup.
    pub fn shelves(&self) -> Shelves {
        self.observed.facts.keys().map(|name| (name.clone(), Default::default())).collect()
    }

    pub fn plan(&self, cluster: &Cluster) -> Plan {
        verified(converge(&self.inputs(cluster)), cluster, &self.observed)
    }
}

fn healthy(id: MemberId, members: &[Member]) -> LocalEtcd {
    let status = MemberStatus {
        cluster_id: 7,
        id,
        version: None,
        leader: Some(MemberId(1)),
        learner: false,
        term: 2,
        committed_index: 9,
        applied_index: 9,
        db_size: 1000,
        db_size_in_use: 1000,
        errors: Vec::new(),
    };
    let data = Some(DataIdentity { cluster_id: 7, id });
    LocalEtcd { unit_active: true, data, status: Some(status), members: Some(members.to_vec()), has_quorum: true }
}

/// So that every plan that a test makes is verified too.
pub fn verified(plan: Plan, cluster: &Cluster, observed: &Observation) -> Plan {
    let verified = crate::plan::verify::verify(plan, cluster, observed, &[]);
    Plan::clone(&verified.unwrap_or_else(|violation| panic!("{violation}")))
}
