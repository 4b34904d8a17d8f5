//! What goes through the API: access rules, kube-proxy, Nodes and cluster DNS.

use std::collections::BTreeSet;

use quorate_model::base::{Finding, NodeName, Role, list};
use quorate_model::cluster::Host;
use quorate_model::cluster::addons::hosts;
use quorate_model::observed::{DNS_DEPLOYMENT, Marks, Node, is_available};
use quorate_model::spec::Plugin;
use serde_json::Value;

use super::addons::{self, Addons};
use super::control_plane::Started;
use super::{Action, Inputs, Plan, Site, StepId};
use crate::render::adopted::objects::{KUBEADM_CONFIG, KUBELET_CONFIG_MAP};
use crate::render::{self, Group, Object, node};

pub fn converge(plan: &mut Plan, inputs: &Inputs, sites: &[Site], started: &Started) {
    let access = apply(plan, inputs, Group::Access, started.api);
    if let Some(access) = access {
        tell_kubeadm_last(plan, inputs, access);
    }
    let for_pods = || started.api.into_iter().chain(started.late_images.iter().copied());
    let proxy = apply(plan, inputs, Group::KubeProxy, for_pods());
    let has_pod_network = inputs.cluster.settings.plugin != Plugin::None;

    let mut addons = Addons::new(plan, inputs, sites);
    let adoption = inputs.survey.adoption.as_ref();
    // An adopted cluster's Nodes are unknown while its API is down, and then only new ones are looked after.
    let is_known = |site: &Site| {
        adoption.is_none_or(|adoption| adoption.objects.is_some()) || started.kubelets.contains_key(site.name())
    };
    let sites: Vec<&Site> = sites.iter().filter(|site| site.host.is_node() && is_known(site)).collect();
    let needs = |site: &Site| started.kubelets.get(site.name()).copied().into_iter().chain(started.api);

    let mut nodes = Vec::new();
    for site in &sites {
        let node = inputs.survey.node(site.name());
        let mut marks = marks(inputs, site.host);
        if let Some(adoption) = adoption {
            marks = super::adopted::marks(adoption, site, node, marks);
        }
        plan.findings.extend(node.and_then(|node| unproven_taints(site.name(), node, &marks)));
        if node.is_none_or(|node| node.patch_for(&marks).is_some()) {
            nodes.push(plan.add(Some(site.name()), Action::MarkNode(marks), needs(site)));
        }
    }
    let serving: Vec<StepId> = for_pods().chain(access).chain(proxy).collect();
    let network = addons.network(plan, serving.clone(), &nodes);
    for site in &sites {
        let (name, node) = (site.name(), inputs.survey.node(site.name()));
        let kubelet = started.kubelets.get(name).copied();
        if kubelet.is_some() || node.is_none_or(|node| has_pod_network && !node.is_ready()) {
            let stale_heartbeat = kubelet.and(node).and_then(|node| node.heartbeat()).map(str::to_owned);
            let needs = needs(site).chain(access).chain(proxy).chain(network);
            nodes.push(plan.add(Some(name), Action::AwaitNode { stale_heartbeat }, needs));
        }
    }

    // CoreDNS comes last: started before its node's kube-proxy, it loses 30 s to a dead connection.
    let dns = apply(plan, inputs, Group::Dns, for_pods());
    let deployment = inputs.contents.api.as_ref().and_then(|api| api.objects.get(DNS_DEPLOYMENT));
    let wait = has_pod_network && (dns.is_some() || !deployment.is_some_and(is_available));
    let wait = wait.then(|| plan.add(None, Action::AwaitDns, dns.into_iter().chain(started.api).chain(network)));
    if let Some(first) = dns.or(wait) {
        plan.steps[first].after.extend(&nodes);
    }
    let cache = addons::dns_cache(plan, inputs, serving.clone(), &nodes);
    addons.rest(plan, serving.into_iter().chain([network, dns, wait, cache].into_iter().flatten()).collect(), &nodes);
}

/// kubeadm's ConfigMaps repeat the settings, and must not keep one that a control plane has refused.
fn tell_kubeadm_last(plan: &mut Plan, inputs: &Inputs, access: StepId) {
    let is_server = |name: &NodeName| inputs.cluster.hosts.get(name).is_some_and(|host| host.has(Role::ControlPlane));
    let restarts = plan.steps.iter().filter(|step| step.action.restarts().is_some());
    let restarts: Vec<StepId> =
        restarts.filter(|step| step.host.as_ref().is_some_and(is_server)).map(|step| step.id).collect();
    let Action::ApplyObjects { paths, .. } = &mut plan.steps[access].action else { return };
    let (late, early): (BTreeSet<String>, BTreeSet<String>) =
        paths.iter().cloned().partition(|path| [KUBEADM_CONFIG, KUBELET_CONFIG_MAP].contains(&path.as_str()));
    if early.is_empty() {
        plan.steps[access].needs.extend(restarts);
    } else if !late.is_empty() && !restarts.is_empty() {
        *paths = early;
        plan.add(None, Action::ApplyObjects { group: Group::Access, paths: late }, restarts);
    }
}

pub fn apply(
    plan: &mut Plan,
    inputs: &Inputs,
    group: Group,
    needs: impl IntoIterator<Item = StepId>,
) -> Option<StepId> {
    let api = inputs.contents.api.as_ref();
    let mut objects = render::objects(inputs.cluster, group, api.map_or("", |api| &api.ca_pem));
    objects.retain(super::adopted::is_ours(inputs, group));
    let is_live = |object: &Object| {
        let live = api.and_then(|api| api.objects.get(&object.path));
        live.is_some_and(|live| contains(live, &object.body_over(Some(live))))
    };
    let mut paths: BTreeSet<String> =
        objects.into_iter().filter(|object| !is_live(object)).map(|object| object.path).collect();
    paths.retain(|path| !super::endpoint::object_waits(inputs, path));
    (!paths.is_empty()).then(|| plan.add(None, Action::ApplyObjects { group, paths }, needs))
}

fn unproven_taints(name: &NodeName, node: &Node, marks: &Marks) -> Option<Finding> {
    let keys = node.unproven_taints(marks);
    let message = format!("{name} keeps the taint {}, since only its own word says that the file gave it", list(&keys));
    let fix = format!("write it in the file, or take it off with `kubectl taint node {name} KEY-`");
    (!keys.is_empty()).then(|| Finding::warning("record-disagrees", message, fix).on(name))
}

fn marks(inputs: &Inputs, host: &Host) -> Marks {
    let Inputs { cluster, survey, .. } = inputs;
    Marks {
        labels: node::pool_labels(cluster, survey, host).into_iter().chain(render::node_labels(host)).collect(),
        annotations: hosts::node_annotations(&cluster.settings, host)
            .into_iter()
            .chain(render::node_annotations(cluster))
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
