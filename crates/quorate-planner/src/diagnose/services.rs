//! Whether each node reaches the `kubernetes` Service and cluster DNS.

use quorate_model::base::{Code, Finding, NodeName};
use quorate_model::rpc::ServiceFaults;

use super::{Chart, Examination, Part, workloads};

/// DNS is a Service too, so it is not named where Services fail.
pub fn finding(faults: &ServiceFaults, name: &NodeName) -> Option<Finding> {
    let unrouted = faults.api.as_ref().map(|why| {
        let fix = format!("see `quorate logs {name} kube-proxy`, or the log of what replaces it");
        Code::ServiceUnreachable.error(format!("{name} cannot reach the kubernetes Service"), fix).detail(why)
    });
    let unresolved = faults.dns.as_ref().map(|why| {
        let fix = "check CoreDNS's pods and the pod network; `quorate doctor --active` tests that";
        Code::DnsBroken.error(format!("{name} cannot resolve the cluster's names"), fix).detail(why)
    });
    Some(unrouted.or(unresolved)?.on(name))
}

pub(super) fn diagnose(examination: &Examination, chart: &mut Chart) {
    let faults = examination.services.iter().filter_map(|(name, faults)| Some((name, finding(faults, name)?)));
    for (name, finding) in faults {
        let servers = examination.pods.iter().filter(|pod| pod.name.starts_with("coredns"));
        let servers = servers.filter_map(|pod| pod.node.as_ref()).filter(|_| finding.code == Code::DnsBroken);
        let on_the_way = servers.flat_map(|node| [workloads::beneath(node), vec![Part::of(node, "coredns")]].concat());
        let suspects = workloads::beneath(name).into_iter().chain([Part::of(name, "kube-proxy")]).chain(on_the_way);
        chart.add_after(finding.clone(), suspects);
    }
}
