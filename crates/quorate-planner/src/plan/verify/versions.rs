//! Upstream's version skew policy, and the backup that comes before a new minor release.

use quorate_model::base::{NodeName, Role, StaticPod, Version, version_in};

use super::effects::{Data, Effect, Part};
use super::{Rule, Subject, Violation};
use crate::plan::StepId;

const API: Part = Part::Pod(StaticPod::ApiServer);
/// In minor releases.
const KUBELET_LAG: u32 = 3;

pub(super) fn check(plan: &Subject, are_kubelets_waived: bool) -> Result<(), Violation> {
    let with_role = |role| Vec::from_iter(plan.cluster.with_role(role).map(|host| &host.name));
    let (servers, members) = (with_role(Role::ControlPlane), with_role(Role::Etcd));
    for (host, id, effect) in plan.all() {
        let Effect::Runs(part, Version { minor, .. }) = effect else { continue };
        let before = host.and_then(|host| plan.observed(part, host)).map(|version| version.minor);
        let all = |part, hosts: &[&NodeName], fits: &dyn Fn(u32) -> bool| {
            hosts.iter().filter_map(|host| plan.surely(part, host, id)).all(fits)
        };
        let holds = match part {
            _ if before == Some(minor) => true,
            Part::Member => all(part, &members, &|other| other.abs_diff(minor) <= 1),
            API => {
                let nodes = Vec::from_iter(plan.observed.nodes.iter().flatten().map(|(name, _)| name));
                let has_room =
                    || all(Part::Kubelet, &nodes, &|kubelet| (kubelet..=kubelet + KUBELET_LAG).contains(&minor));
                all(API, &servers, &|other| other.abs_diff(minor) <= 1)
                    && (before.is_none() || are_kubelets_waived || has_room())
            }
            _ => all(API, &servers, &|server| server >= minor),
        };
        plan.ensure(holds, Rule::Skew, id)?;
        if part == API && before.is_some_and(|before| before < minor) && !plan.has_begun(&servers, &members) {
            let is_copied =
                servers.iter().any(|server| plan.comes_after(id, Some(server), Effect::Copies(Data::Cluster)));
            plan.ensure(is_copied, Rule::Data, id)?;
        }
    }
    Ok(())
}

impl<'a> Subject<'a> {
    fn observed(&self, part: Part, host: &NodeName) -> Option<Version> {
        match part {
            Part::Member => self.observed.etcd.hosts.get(host)?.status.as_ref()?.version,
            Part::Pod(pod) => self.observed.facts.get(host)?.installation.control_plane.get(&pod)?.version,
            Part::Kubelet => version_in(self.observed.node(host)?.kubelet_version()?),
            Part::KubeProxy => None,
        }
    }

    /// The minor release that it runs at the step, as far as no order or failure can change that.
    fn surely(&self, part: Part, host: &'a NodeName, step: StepId) -> Option<u32> {
        let moved = self.on(Some(host)).filter_map(|(id, effect)| match effect {
            Effect::Runs(own, version) if own == part && self.follows(step, id) => Some(version),
            _ => None,
        });
        moved.last().or(self.observed(part, host)).map(|version| version.minor)
    }

    /// Whether an earlier run has begun the upgrade, and so has taken the backup.
    fn has_begun(&self, servers: &[&NodeName], members: &[&NodeName]) -> bool {
        let wanted = self.cluster.settings.versions;
        let runs =
            |part, hosts: &[&NodeName], version| hosts.iter().any(|host| self.observed(part, host) == Some(version));
        let moves_etcd = self.observed.running().is_some_and(|claim| claim.settings.versions.etcd != wanted.etcd);
        runs(API, servers, wanted.kubernetes) || moves_etcd && runs(Part::Member, members, wanted.etcd)
    }
}
