//! An upgrade's stages. Kubernetes, etcd and containerd each go one supported step at a time.
//!
//! Each stage is planned, run and recorded as an upgrade of its own. The rest of the way depends only on where the
//! cluster stands, so a run that was killed finds it again.

use quorate_model::base::Role;
use std::collections::BTreeSet;
use std::fmt;

use quorate_model::base::{Program, Version, list, version_in};
use quorate_model::cluster::Package::{Containerd, Dns, Etcd, Kubernetes};
use quorate_model::cluster::releases::{self, CONTAINERD_LONG_TERM, ETCD_FLOORS, KUBELET_SKEW};
use quorate_model::cluster::{Cluster, Package, Versions};
use quorate_model::observed::Observation;
use quorate_model::spec::Spec;
use schemars::JsonSchema;
use serde::Serialize;

/// The versions of which an artifacts directory has programs or images.
pub type AtHand = BTreeSet<(Package, Version)>;

/// What an upgrade does to one package.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, JsonSchema)]
pub struct Move {
    pub package: Package,
    pub from: Version,
    pub to: Version,
    pub via: Vec<Version>,
}

impl fmt::Display for Move {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} -> {}", self.package, self.from, self.to)?;
        if self.via.is_empty() { Ok(()) } else { write!(f, ", by way of {}", list(&self.via)) }
    }
}

/// Where the file asks for a newer minor of Kubernetes, gives the omitted versions what that needs. `offered` is what
/// an artifacts directory holds, or else upstream's.
pub fn raise_omitted(spec: &mut Spec, observed: &Observation, offered: impl Fn(Package) -> Option<Version>) {
    let Some((now, kubernetes)) = observed.settled().zip(spec.kubernetes.version) else { return };
    if kubernetes.line() <= now.kubernetes.line() {
        return;
    }
    for package in [Etcd, Containerd, Dns] {
        let field = package.in_spec(spec);
        // As with kubeadm, CoreDNS follows every minor.
        let is_due = package == Dns || now.of(package) < releases::advised(package, kubernetes);
        *field = field.or_else(|| is_due.then(|| offered(package)).flatten().filter(|new| *new > now.of(package)));
    }
}

/// Gives `cluster` the versions of the next stage, and those of the later ones.
pub fn follow(cluster: &mut Cluster, observed: &Observation, at_hand: &AtHand) {
    let Some(start) = start(cluster, observed) else { return };
    // A stage that has begun goes on with the patch that it began with.
    let servers =
        observed.facts.values().filter_map(|facts| Some((Kubernetes, facts.installation.api_server()?.version?)));
    let members = observed.etcd.hosts.values().filter_map(|local| Some((Etcd, local.status.as_ref()?.version?)));
    let way = Way { goal: cluster.settings.versions, sources: [servers.chain(members).collect(), at_hand.clone()] };
    let kubelets = cluster.with_role(Role::ControlPlane).filter_map(|host| observed.kubelet_version(&host.name));
    let mut stages = way.stages(start, kubelets.min().unwrap_or(start.kubernetes));
    (cluster.settings.versions, cluster.onward) = (stages.remove(0), stages);
}

/// Only the control planes' runtimes count, since a worker may claim anything.
fn start(cluster: &Cluster, observed: &Observation) -> Option<Versions> {
    let mut start = observed.settled()?;
    for package in [Containerd, Package::Runc, Package::Cni] {
        let theirs =
            cluster.with_role(Role::ControlPlane).filter_map(|host| observed.their_version(&host.name, package));
        let behind = theirs.filter(|own| *own < cluster.goal().of(package)).min();
        if cluster.settings.given.has(package.field()) {
            *start.of_mut(package) = behind.unwrap_or(start.of(package));
        } else if observed.adoption.as_ref().is_some_and(|adoption| adoption.recorded.is_none()) {
            // No host has a runtime of Quorate's yet, so the version is only what a joiner would get.
            *start.of_mut(package) = cluster.goal().of(package);
        }
    }
    Some(start)
}

/// One for each package that changes.
pub fn moves(cluster: &Cluster, observed: &Observation) -> Vec<Move> {
    let of = |package| {
        let later = [cluster.settings.versions].into_iter().chain(cluster.onward.iter().copied());
        let mut via =
            Vec::from_iter([start(cluster, observed)?].into_iter().chain(later).map(|stage| stage.of(package)));
        via.dedup();
        let (from, to) = (via.remove(0), via.pop()?);
        Some(Move { package, from, to, via })
    };
    Package::ALL.into_iter().filter_map(of).collect()
}

/// A kubelet sits out the stages that the skew policy lets it, so that its node is drained seldom.
pub fn moves_kubelet(kubelet: Version, stage: &Versions, onward: &[Versions]) -> bool {
    let next = onward.iter().find(|later| later.kubernetes.minor > stage.kubernetes.minor);
    next.is_none_or(|next| kubelet.minor + KUBELET_SKEW < next.kubernetes.minor)
}

/// The programs that each stage before the last brings.
pub fn programs_on_the_way(cluster: &Cluster, observed: &Observation) -> Vec<(Versions, BTreeSet<Program>)> {
    let Some(mut before) = start(cluster, observed) else { return Vec::new() };
    let nodes = observed.nodes.iter().flatten();
    let mut kubelets: BTreeSet<Version> = nodes.filter_map(|(_, node)| version_in(node.kubelet_version()?)).collect();
    let (stages, mut all) = ([&[cluster.settings.versions], &cluster.onward[..]].concat(), Vec::new());
    for (place, stage) in stages[..stages.len() - 1].iter().enumerate() {
        let is_due =
            |own: &Version| before.containerd != stage.containerd || moves_kubelet(*own, stage, &stages[place + 1..]);
        let moved = kubelets.iter().map(|own| if is_due(own) { stage.kubernetes } else { *own }).collect();
        let changes = [
            (Kubernetes, moved != kubelets),
            (Etcd, before.etcd != stage.etcd),
            (Containerd, before.containerd != stage.containerd),
        ];
        let programs = changes.into_iter().filter(|(_, changes)| *changes).flat_map(|(package, _)| package.programs());
        all.push((*stage, programs.copied().collect()));
        (before, kubelets) = (*stage, moved);
    }
    all
}

/// In how many stages some node is drained.
pub fn drains(cluster: &Cluster, observed: &Observation) -> usize {
    let drains =
        |programs: &BTreeSet<Program>| programs.contains(&Program::Kubelet) || programs.contains(&Program::Containerd);
    let last = moves(cluster, observed).iter().any(|own| [Kubernetes, Containerd].contains(&own.package));
    programs_on_the_way(cluster, observed).iter().filter(|(_, programs)| drains(programs)).count() + usize::from(last)
}

/// Whether upstream supports going straight from one version to the other.
pub fn is_one_step(package: Package, from: Version, to: Version) -> bool {
    to.line() <= from.line() || next_line(package, from, to) == to.line()
}

fn next_line(package: Package, from: Version, to: Version) -> (u32, u32) {
    match (package, from.line()) {
        (Containerd, line) if line == CONTAINERD_LONG_TERM[0] && to.line() >= CONTAINERD_LONG_TERM[1] => {
            CONTAINERD_LONG_TERM[1]
        }
        (Containerd, (1, 7)) => (2, 0),
        (_, (major, minor)) => (major, minor + 1),
    }
}

struct Way {
    goal: Versions,
    /// Where to look first for the patch of a minor release on the way.
    sources: [AtHand; 2],
}

impl Way {
    /// Ends in the goal.
    fn stages(&self, mut now: Versions, mut kubelet: Version) -> Vec<Versions> {
        let mut stages = Vec::new();
        loop {
            let [kubernetes, etcd, containerd] = [Kubernetes, Etcd, Containerd].map(|own| self.steps(own, now.of(own)));
            let left = kubernetes.len().max(etcd.len()).max(containerd.len());
            if left <= 1 {
                return [stages, vec![self.goal]].concat();
            }
            // Each step comes as late as it can, so that the last of each share one stage and one drain.
            let mut next = now;
            for (package, steps) in [(Kubernetes, &kubernetes), (Etcd, &etcd), (Containerd, &containerd)] {
                if steps.len() == left || package == Etcd && now.etcd < releases::oldest(Etcd, now.kubernetes) {
                    *next.of_mut(package) = steps.first().copied().unwrap_or(now.of(package));
                }
            }
            let is_kubelet_due = kubernetes.len() == left && kubelet.minor + KUBELET_SKEW < kubernetes[1].minor;
            let needed = releases::oldest(Containerd, next.kubernetes);
            // Kubelets that are ahead show a stage that was killed after it had begun to drain.
            let drains = is_kubelet_due || next.containerd != now.containerd || kubelet.minor > now.kubernetes.minor;
            if let Some(&first) = containerd.first().filter(|_| drains && now.containerd < needed) {
                next.containerd = first;
                next.kubernetes = if first < needed { now.kubernetes } else { next.kubernetes };
            }
            kubelet = if drains { next.kubernetes } else { kubelet };
            stages.push(next);
            now = next;
        }
    }

    /// The versions that follow `from`. Where no way is known, it is the goal alone, which the checks then refuse.
    fn steps(&self, package: Package, from: Version) -> Vec<Version> {
        let (to, mut steps, mut now) = (self.goal.of(package), Vec::new(), from);
        while now != to {
            let floor = |line| ETCD_FLOORS.into_iter().find(|floor| package == Etcd && floor.line() == line);
            let is_below_floor = to.line() > now.line() && floor(now.line()).is_some_and(|floor| now < floor);
            if !is_below_floor && is_one_step(package, now, to) {
                return [steps, vec![to]].concat();
            }
            let line = if is_below_floor { now.line() } else { next_line(package, now, to) };
            let fits = |own: &Version| own.line() == line && floor(line).is_none_or(|floor| *own >= floor);
            let among =
                |all: &AtHand| all.iter().filter(|(own, _)| *own == package).map(|(_, own)| *own).filter(fits).max();
            let known = || releases::line_of(package, line).map(|known| known.version);
            let Some(next) = self.sources.iter().find_map(among).or_else(known) else { return vec![to] };
            steps.push(next);
            now = next;
        }
        steps
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn versions(text: &str) -> Versions {
        let all: Vec<Version> = text.split(' ').map(|one| one.parse().unwrap()).collect();
        Versions { kubernetes: all[0], etcd: all[1], containerd: all[2], ..releases::default_versions(None) }
    }

    fn stages(from: &str, to: &str, at_hand: AtHand) -> Vec<String> {
        let (from, way) = (versions(from), Way { goal: versions(to), sources: [AtHand::new(), at_hand] });
        let text = |stage: &Versions| format!("{} {} {}", stage.kubernetes, stage.etcd, stage.containerd);
        way.stages(from, from.kubernetes).iter().map(text).collect()
    }

    #[test]
    fn each_package_takes_the_steps_that_upstream_supports() {
        let at_hand = [(Kubernetes, Version::new(1, 31, 4)), (Etcd, Version::new(3, 5, 16))].into();
        assert_eq!(
            stages("1.29.4 3.5.16 1.7.24", "1.34.3 3.7.1 2.3.4", at_hand),
            [
                "1.30.14 3.5.16 1.7.24",
                "1.31.4 3.5.16 1.7.24",
                "1.32.13 3.5.33 1.7.24",
                "1.33.13 3.6.17 1.7.24",
                "1.34.3 3.7.1 2.3.4"
            ]
        );
        assert_eq!(
            stages("1.34.3 3.6.5 1.7.24", "1.34.3 3.6.5 2.2.7", [].into()),
            ["1.34.3 3.6.5 2.0.11", "1.34.3 3.6.5 2.1.9", "1.34.3 3.6.5 2.2.7"]
        );
        // The kubelets of 1.33 must move at 1.36, and need containerd 2 there.
        assert_eq!(stages("1.33.4 3.6.5 1.7.24", "1.37.4 3.6.5 2.3.4", [].into())[2], "1.36.8 3.6.5 2.3.4");
        assert_eq!(stages("1.38.0 3.7.4 2.3.4", "1.40.1 3.7.4 2.3.4", [].into()), ["1.40.1 3.7.4 2.3.4"]);
    }

    #[test]
    fn from_any_stage_the_rest_of_the_way_is_the_same_and_every_step_is_supported() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let [mut from, mut goal] = [releases::default_versions(None); 2];
            for package in [Kubernetes, Etcd, Containerd] {
                let mut pair = [(); 2].map(|()| rng.choice(releases::lines(package)).unwrap().version);
                pair.sort();
                (*from.of_mut(package), *goal.of_mut(package)) =
                    (Version { patch: rng.u32(..=pair[0].patch), ..pair[0] }, pair[1]);
            }
            if [from, goal].iter().any(|own| own.containerd < releases::oldest(Containerd, own.kubernetes)) {
                continue;
            }
            let way = Way { goal, sources: Default::default() };
            let (all, mut before, mut kubelet) = (way.stages(from, from.kubernetes), from, from.kubernetes);
            for (place, stage) in all.iter().enumerate() {
                assert_eq!(way.stages(before, kubelet), all[place..]);
                assert_eq!(crate::check::upgrade::between(&before, stage, &Default::default()), [], "{all:?}");
                assert!(kubelet.minor + KUBELET_SKEW >= stage.kubernetes.minor, "{all:?}");
                if before.containerd != stage.containerd || moves_kubelet(kubelet, stage, &all[place + 1..]) {
                    kubelet = stage.kubernetes;
                }
                assert_eq!(way.stages(before, kubelet), all[place..], "killed once the kubelets had moved");
                // Only a patch can be lacking, which upstream recommends and does not demand.
                assert!(stage.containerd.line() >= releases::oldest(Containerd, kubelet).line(), "{from:?} {all:?}");
                before = *stage;
            }
            assert_eq!((before, kubelet), (goal, goal.kubernetes));
        }
    }
}
