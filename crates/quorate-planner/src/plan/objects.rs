//! What goes through the API: access rules, kube-proxy, Nodes and cluster DNS.

use crate::plan::Disruption;
use quorate_model::observed::KUBEADM_CONFIG;
use std::collections::{BTreeMap, BTreeSet};

use quorate_model::base::{Code, Finding, NodeName, Role, list};
use quorate_model::cluster::Host;
use quorate_model::cluster::addons::hosts;
use quorate_model::observed::{DNS_DEPLOYMENT, Marks, Node};
use quorate_model::spec::Plugin;
use serde_json::Value;

use super::addons::{self, Addons};
use super::{Action, Graph, Inputs, Milestone, StepId, Target};
use crate::render::adopted::objects::KUBELET_CONFIG_MAP;
use crate::render::{self, Group, Object, node};

pub fn converge(graph: &mut Graph, inputs: &Inputs, targets: &[Target]) {
    let (api, late_images) = (graph.at(Milestone::ApiReady), graph.at(Milestone::LateImagesLoaded));
    let access = access(graph, inputs, &api);
    let for_pods = || api.iter().chain(&late_images).copied();
    let proxy = apply(graph, inputs, Group::KubeProxy, for_pods().chain(graph.at(Milestone::KubeProxyAccepted)));
    graph.reach(None, Milestone::KubeProxyApplied, proxy);
    let started = |name| Some((name, graph.on(name, Milestone::KubeletStarted).pop()?));
    let kubelets = BTreeMap::from_iter(targets.iter().map(Target::name).filter_map(started));
    let has_pod_network = inputs.cluster.settings.plugin != Plugin::None;

    let mut addons = Addons::new(graph, inputs, targets);
    let adoption = inputs.observed.adoption.as_ref();
    // An adopted cluster's Nodes are unknown while its API is down, and then only new ones are looked after.
    let is_known = |target: &Target| {
        adoption.is_none_or(|adoption| adoption.objects.is_some()) || kubelets.contains_key(target.name())
    };
    let targets: Vec<&Target> = targets.iter().filter(|target| target.host.is_node() && is_known(target)).collect();
    let needs = |target: &Target| kubelets.get(target.name()).copied().into_iter().chain(api.clone());

    let mut nodes = Vec::new();
    for target in &targets {
        let node = inputs.observed.node(target.name());
        let mut marks = marks(inputs, target.host);
        if let Some(adoption) = adoption {
            marks = super::adopted::marks(adoption, target, node, marks);
        }
        graph.findings.extend(node.and_then(|node| unproven_taints(target.name(), node, &marks)));
        if node.is_none_or(|node| node.patch_for(&marks).is_some()) {
            nodes.push(graph.add(Some(target.name()), Action::MarkNode(marks), needs(target)));
        }
    }
    graph.reach(None, Milestone::NodesMarked, nodes.clone());
    let serving: Vec<StepId> = for_pods().chain(access).chain(proxy).collect();
    let network = addons.network(graph, serving.clone(), &nodes);
    for target in &targets {
        let (name, node) = (target.name(), inputs.observed.node(target.name()));
        let kubelet = kubelets.get(name).copied();
        if kubelet.is_some() || node.is_none_or(|node| has_pod_network && !node.is_ready()) {
            let stale_heartbeat = kubelet.and(node).and_then(|node| node.heartbeat()).map(str::to_owned);
            let needs = needs(target).chain(access).chain(proxy).chain(network);
            nodes.push(graph.add(Some(name), Action::AwaitNode { stale_heartbeat }, needs));
        }
    }

    // CoreDNS comes last: started before its node's kube-proxy, it loses 30 s to a dead connection.
    let dns = apply(graph, inputs, Group::Dns, for_pods());
    let deployment = inputs.contents.workload(DNS_DEPLOYMENT);
    let wait = has_pod_network && (dns.is_some() || !deployment.is_some_and(|own| own.is_available()));
    let wait = wait.then(|| graph.add(None, Action::AwaitDns, dns.into_iter().chain(api.clone()).chain(network)));
    if let Some(first) = dns.or(wait) {
        graph[first].after.extend(&nodes);
    }
    let cache = addons::dns_cache(graph, inputs, serving.clone(), &nodes);
    addons.rest(graph, serving.into_iter().chain([network, dns, wait, cache].into_iter().flatten()).collect(), &nodes);
}

/// kubeadm's ConfigMaps repeat the settings, and must not keep one that a control plane has refused. So they go last.
fn access(graph: &mut Graph, inputs: &Inputs, api: &[StepId]) -> Option<StepId> {
    let servers = inputs.cluster.with_role(Role::ControlPlane);
    let restarts = servers.flat_map(|host| graph.steps_that(Some(&host.name), |action| action.restarts().is_some()));
    let restarts: Vec<StepId> = restarts.collect();
    let is_late = |path: &String| !restarts.is_empty() && [KUBEADM_CONFIG, KUBELET_CONFIG_MAP].contains(&path.as_str());
    let (late, early): (BTreeSet<String>, BTreeSet<String>) =
        outdated(inputs, Group::Access).into_iter().partition(is_late);
    let mut add = |paths: BTreeSet<String>, needs| {
        (!paths.is_empty()).then(|| graph.add(None, Action::ApplyObjects { group: Group::Access, paths }, needs))
    };
    let first = add(early, api.to_vec());
    let step = first.or(add(late, [&restarts[..], if first.is_some() { &[] } else { api }].concat()))?;
    let policies = inputs.contents.api.as_ref().map(|api| &api.unenforced).filter(|names| !names.is_empty());
    graph[step].disruption = policies.map(|names| Disruption::PoliciesBegin(list(names)));
    Some(step)
}

pub fn apply(
    graph: &mut Graph,
    inputs: &Inputs,
    group: Group,
    needs: impl IntoIterator<Item = StepId>,
) -> Option<StepId> {
    let paths = outdated(inputs, group);
    (!paths.is_empty()).then(|| graph.add(None, Action::ApplyObjects { group, paths }, needs))
}

/// The paths of the objects that are not as wanted.
fn outdated(inputs: &Inputs, group: Group) -> BTreeSet<String> {
    let api = inputs.contents.api.as_ref();
    let mut objects = render::objects(inputs.cluster, group, api.map_or("", |api| &api.ca_pem));
    objects.retain(super::adopted::is_ours(inputs, group));
    let is_live = |object: &Object| {
        let live = api.and_then(|api| api.objects.get(&object.path));
        live.is_some_and(|live| contains(live, &object.body_over(Some(live))))
    };
    objects.retain(|object| !is_live(object) && !super::endpoint::object_waits(inputs, &object.path));
    objects.into_iter().map(|object| object.path).collect()
}

fn unproven_taints(name: &NodeName, node: &Node, marks: &Marks) -> Option<Finding> {
    let keys = node.unproven_taints(marks);
    let message = format!("{name} keeps the taint {}, since only its own word says that the file gave it", list(&keys));
    let fix = format!("write it in the file, or take it off with `kubectl taint node {name} KEY-`");
    (!keys.is_empty()).then(|| Code::RecordDisagrees.warning(message, fix).on(name))
}

fn marks(inputs: &Inputs, host: &Host) -> Marks {
    let Inputs { cluster, observed, .. } = inputs;
    let of_addons = hosts::node_annotations(&cluster.settings, host);
    Marks {
        labels: node::pool_labels(cluster, observed, host).into_iter().chain(render::node_labels(host)).collect(),
        annotations: of_addons
            .into_iter()
            .chain(render::node_annotations(cluster))
            .chain(node::pod_network_annotations(host))
            .collect(),
        taints: render::node_taints(host),
        declared: host.declared(),
        omitted: host.omitted,
    }
}

/// Whether `live` has all that `wanted` has. The API server and others add fields of their own.
fn contains(live: &Value, wanted: &Value) -> bool {
    match (live, wanted) {
        (Value::Object(_), Value::Object(fields)) => fields.iter().all(|(key, value)| contains(&live[key], value)),
        (Value::Array(live), Value::Array(wanted)) => {
            live.len() == wanted.len() && live.iter().zip(wanted).all(|(live, wanted)| contains(live, wanted))
        }
        _ => live == wanted,
    }
}
