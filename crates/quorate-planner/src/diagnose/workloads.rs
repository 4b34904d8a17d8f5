//! What the API says of the nodes, the add-ons and the cluster's own pods.

use quorate_model::base::text::span;
use quorate_model::base::{API_PORT, Code, NodeName, list};

use super::{Chart, Examination, Part, PodState, components};

/// A pod may take this many seconds to pull its image and become ready.
const SETTLING: i64 = 120;
const MOST_SHOWN: usize = 3;

pub(super) fn beneath(name: &NodeName) -> Vec<Part> {
    let mut parts = vec![Part::Host(name.clone()), Part::Node(name.clone())];
    parts.extend(components::under_pods(name));
    let balancers = ["quorate", "nginx-proxy"].map(|balancer| Part::of(name, balancer));
    parts.extend(balancers.into_iter().chain([Part::Port(name.clone(), API_PORT), Part::Api]));
    parts
}

pub fn diagnose(examination: &Examination, chart: &mut Chart) {
    let Some(nodes) = &examination.nodes else { return };
    // A pod network that keeps exiting is why its node is not Ready, so such pods come first.
    let troubled = || examination.pods.iter().filter(|pod| pod.trouble.is_some());
    let is_looping =
        |pod: &&PodState| pod.restarts >= 2 || pod.trouble.as_ref().is_some_and(|why| why.starts_with("CrashLoop"));
    troubled().filter(is_looping).for_each(|pod| crashing(examination, pod, chart));
    for (name, node) in nodes {
        if let Some(why) = &node.not_ready {
            let lacks_network = why.contains("NetworkPluginNotReady") || why.contains("cni plugin");
            let fix = match lacks_network {
                true => format!("install a pod network, or see why it does not run on {name}"),
                false => format!("see `quorate logs {name} kubelet`"),
            };
            let agents = ["calico-node", "cilium-agent", "kube-flannel"].map(|agent| Part::of(name, agent));
            let own_server = Part::of(name, "kube-apiserver");
            let finding = Code::NodeNotReady.error(format!("the node {name} is not Ready"), fix).on(name).detail(why);
            chart
                .add_after(finding, beneath(name).into_iter().chain(agents).chain([own_server]))
                .breaking([Part::Node(name.clone())]);
        }
        if !node.pressures.is_empty() {
            let message =
                format!("the node {name} reports {}, so it evicts pods and takes no new ones", list(&node.pressures));
            chart.add(Code::NodePressure.warning(message, "free what it is short of").on(name));
        }
        if node.cordoned {
            let fix = format!("if nobody is at work on it, run `kubectl uncordon {name}`");
            chart.add(
                Code::NodeCordoned.warning(format!("the node {name} is cordoned, and takes no new pods"), fix).on(name),
            );
        }
    }
    for (name, _) in
        examination.hosts.iter().filter(|(name, host)| host.setup.kubelet.is_some() && !nodes.contains_key(*name))
    {
        // The file may call a host by another name than its Node has.
        let is_renamed = nodes
            .values()
            .any(|node| node.address.is_some_and(|address| examination.hosts[name].setup.has_address(address)));
        if !is_renamed {
            let message = format!("{name} has a kubelet set up, and the cluster has no such node");
            let finding = Code::NodeNotRegistered.error(message, format!("see `quorate logs {name} kubelet`")).on(name);
            chart.add_after(finding, beneath(name));
        }
    }
    for addon in examination.addons.iter().filter(|addon| !addon.finished) {
        let message = format!("the add-on {} is unfinished: {}", addon.name, addon.trouble());
        let fix = "unless a run is at work on it, run `quorate apply`, which finishes it or says why it cannot";
        let pods = troubled().filter(|pod| pod.namespace == addon.namespace).take(MOST_SHOWN);
        let why = pods.map(|pod| format!("{}: {}", pod.name, pod.trouble.as_deref().unwrap_or_default()));
        chart.add(Code::AddonUnfinished.warning(message, fix).details(why));
    }
    for pod in troubled().filter(|pod| !is_looping(pod) && pod.age > SETTLING) {
        let message = format!("the pod {} of {} is not ready", pod.name, pod.namespace);
        let finding = Code::PodNotReady
            .warning(message, format!("see `kubectl -n {} describe pod {}`", pod.namespace, pod.name))
            .on_all(&pod.node)
            .details(pod.trouble.clone())
            .detail(format!("it is {} old", span(pod.age)));
        let suspects = match &pod.node {
            Some(name) => beneath(name),
            None => nodes.keys().map(|name| Part::Node(name.clone())).collect(),
        };
        chart.add_after(finding, suspects);
    }
}

fn crashing(examination: &Examination, pod: &PodState, chart: &mut Chart) {
    let (Some(name), Some(container)) = (&pod.node, &pod.container) else { return };
    let mut on_host = examination.hosts.get(name).into_iter().flat_map(|host| host.components.iter().flatten());
    match on_host.find(|one| one.name == *container && one.pod.as_ref() == Some(&pod.name)) {
        // The API hears of a recovery some seconds later.
        Some(component)
            if component.running && component.age.is_some_and(|age| age < 30) && !components::is_failing(component) => {
        }
        Some(component) => components::failure(name, container, Some(component), beneath(name), chart),
        None => {
            let fix = format!("see `kubectl -n {} logs --previous {} -c {container}`", pod.namespace, pod.name);
            let finding = Code::CrashLoop.error(format!("{container} on {name} keeps exiting"), fix);
            chart
                .add_after(finding.on(name).details(pod.trouble.clone()), beneath(name))
                .breaking([Part::of(name, container)]);
        }
    }
}
