//! Services and static pods that have stopped or keep exiting, with the cause from their own logs.

use quorate_model::base::text::span;
use quorate_model::base::{Code, NodeName, StaticPod, list, log};
use quorate_model::rpc::ComponentState;

use super::signature::{self, Effect};
use super::{Chart, Examination, ExaminedHost, Part};

const QUOTED_LINES: usize = 3;
/// A crash loop's process may live this many seconds.
const BRIEFLY: u64 = 10;
/// The API server takes a few seconds to become ready, and waits this long for etcd.
const STARTING: u64 = 25;

/// It has exited and is tried again, or has been started again and again and has not lasted yet.
pub fn is_failing(component: &ComponentState) -> bool {
    !component.running || (component.restarts >= 3 && component.age.is_some_and(|age| age < BRIEFLY))
}

/// Reports a component that does not work. `broken` are the parts whose failure would explain one that gives no cause.
pub fn failure(host: &NodeName, name: &str, component: Option<&ComponentState>, broken: Vec<Part>, chart: &mut Chart) {
    let (own, fix) = (Part::of(host, name), format!("see `quorate logs {host} {name}`"));
    let Some(component) = component else {
        let message = format!("the kubelet on {host} has not started {name}");
        let finding = Code::ComponentDown.error(message, format!("see `quorate logs {host} kubelet`")).on(host);
        return chart.add_after(finding, [own.clone()].into_iter().chain(broken)).breaking([own]);
    };
    let is_stopped =
        !component.running && if component.pod.is_some() { component.restarts == 0 } else { !component.active };
    let is_looping = !is_stopped
        && (!component.running || (component.restarts > 0 && component.age.is_some_and(|age| age < STARTING)));
    let mut finding = match (is_stopped, is_looping) {
        (true, _) if component.pod.is_none() => Code::ComponentDown
            .error(format!("{name} on {host} is stopped"), format!("run `systemctl start {name}` on {host}")),
        (true, _) => Code::ComponentDown.error(format!("{name} on {host} has exited"), fix),
        (_, true) => Code::CrashLoop.error(format!("{name} on {host} keeps exiting"), fix),
        _ => Code::ComponentNotReady.error(format!("{name} on {host} runs, and is not ready"), fix),
    }
    .on(host);
    let words = match is_stopped || is_looping {
        true => signature::last_words(&component.log, component.running),
        false => signature::just_now(&component.log),
    };
    let mut suspects = vec![own.clone()];
    match signature::recognise(name, words) {
        Some(known) => {
            finding = known.finding(host, &finding.message);
            match known.signature.effect {
                Effect::WaitsForEtcd | Effect::WaitsForApi => suspects.extend(broken),
                _ if finding.code == Code::PeersUnreachable => {
                    suspects.extend([Part::Port(host.clone(), 2380), Part::Quorum])
                }
                _ if finding.code == Code::RuntimeUnreachable => suspects.extend(broken),
                _ => {}
            }
        }
        None => {
            finding = finding.details(log::telling(words, QUOTED_LINES).into_iter().map(|line| format!("| {line}")));
            // Nothing else switches a service off.
            suspects.extend(broken.into_iter().filter(|_| !is_stopped || component.pod.is_some()));
        }
    }
    if let Some(age) = component.age.filter(|_| is_looping) {
        finding = finding.detail(format!("restarts: {}, the last {} ago", component.restarts, span(age as i64)));
    }
    chart.add_after(finding, suspects).breaking([own]);
}

/// What a static pod needs in order to be started.
pub fn under_pods(host: &NodeName) -> Vec<Part> {
    vec![Part::of(host, "containerd"), Part::of(host, "kubelet")]
}

/// Reports a component that fails, or else what it keeps complaining of, unless that is known already.
fn examine(host: &NodeName, component: &ComponentState, broken: Vec<Part>, chart: &mut Chart) {
    if is_failing(component) {
        return failure(host, &component.name, Some(component), broken, chart);
    }
    let Some(known) = signature::lasting(&component.name, &component.log) else { return };
    let own = Part::of(host, &component.name);
    let finding = known.finding(host, &format!("{} on {host} does not do its work", component.name));
    chart.add_after(finding, [own.clone()]).breaking([own]);
}

pub fn services(examination: &Examination, chart: &mut Chart) {
    for (name, host) in examination.hosts.iter().filter(|(_, host)| host.setup.kubelet.is_some()) {
        let uses_containerd = host.setup.runtime.as_deref() == Some("containerd");
        let wanted = [("containerd", uses_containerd), ("quorate", host.setup.has_record), ("kubelet", true)];
        for (service, _) in wanted.into_iter().filter(|(_, is_wanted)| *is_wanted) {
            let beneath = Vec::from_iter((service == "kubelet").then(|| Part::of(name, "containerd")));
            if let Some(component) = host.component(service, false) {
                examine(name, component, beneath, chart);
            }
        }
    }
}

pub fn control_plane(examination: &Examination, chart: &mut Chart) {
    let planes =
        || examination.hosts.iter().filter(|(_, host)| host.components.is_some() && host.setup.api_server.is_some());
    let is_ready = |host: &ExaminedHost, pod| host.ready_pods.contains(&pod);
    for (name, host) in planes().filter(|(_, host)| !is_ready(host, StaticPod::ApiServer)) {
        let component = host.component("kube-apiserver", true);
        let mut broken = vec![Part::Quorum, Part::of(name, "etcd"), Part::Port(name.clone(), 2379)];
        match component.is_some_and(|one| one.running) {
            true => broken.push(Part::Sight(name.clone(), "kube-apiserver".to_owned())),
            false => broken.extend(under_pods(name)),
        }
        failure(name, "kube-apiserver", component, broken, chart);
    }
    api(examination, chart);
    let needs = |name: &NodeName| [vec![Part::Api, Part::of(name, "kube-apiserver")], under_pods(name)].concat();
    for (name, host) in planes() {
        for pod in host.setup.control_plane.keys().filter(|pod| **pod != StaticPod::ApiServer && !is_ready(host, **pod))
        {
            // Its health port may be one that is not known here, so only an exit counts.
            let component = host.component(pod.name(), true);
            if component.is_none_or(is_failing) {
                failure(name, pod.name(), component, needs(name), chart);
            }
        }
    }
    for (name, host) in &examination.hosts {
        // One that the kubelet has not started may be an operator's own, in a namespace that is not read.
        for component in host.setup.other_pods.iter().filter_map(|container| host.component(container, true)) {
            examine(name, component, needs(name), chart);
        }
    }
}

fn api(examination: &Examination, chart: &mut Chart) {
    let is_ready = |host: &ExaminedHost| host.ready_pods.contains(&StaticPod::ApiServer);
    if examination.nodes.is_some() || examination.hosts.values().any(is_ready) {
        return;
    }
    let planes = examination.hosts.iter().filter(|(_, host)| host.setup.api_server.is_some());
    let planes: Vec<&NodeName> = planes.map(|(name, _)| name).collect();
    if !planes.is_empty() {
        let message = format!("the Kubernetes API does not answer on {}", list(&planes));
        let finding = Code::ApiDown.error(message, "mend the API servers").on_all(planes.iter().copied());
        let servers = planes.iter().map(|name| Part::of(name, "kube-apiserver"));
        chart.add_after(finding, [Part::Quorum].into_iter().chain(servers)).breaking([Part::Api]);
    } else if examination.hosts.values().any(|host| host.setup.belongs_to_a_cluster()) {
        let message = "no control plane could be examined, so nothing is known of the API";
        let finding = Code::ControlPlaneUnseen.warning(message, "run `quorate doctor HOST` with a control plane");
        let down = examination.silent.keys().map(|name| Part::Host(name.clone()));
        chart.add_after(finding, down);
    }
}
