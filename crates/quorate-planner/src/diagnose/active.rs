//! The test with real pods: what is started, who dials whom, and what the results mean.
//!
//! The pods run only the node's own pause image, so nothing is pulled. The helper dials from inside their networks.

use std::collections::{BTreeMap, BTreeSet};

use quorate_model::base::{Code, Finding, MOST_SHOWN, NodeName, list};
use quorate_model::observed::LABEL;
use quorate_model::rpc::{Failure, Verdict};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub const NAMESPACE: &str = "kube-system";
pub const PORT: u16 = 8080;
/// After this many seconds the kubelet ends a pod by itself, and a later run removes it.
pub const LIFETIME: i64 = 300;
/// In a larger cluster, each node dials only this many of the next ones.
const NEIGHBOURS: usize = 5;

/// It meets the `restricted` Pod Security level. Only a `backend` is behind the Service.
pub fn pod(run: &str, index: usize, node: &NodeName, image: &str, backend: bool) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": format!("quorate-doctor-{run}-{index}"),
            "labels": {LABEL: run, "quorate/backend": backend.to_string()},
        },
        "spec": {
            "nodeName": node,
            "tolerations": [{"operator": "Exists"}],
            "restartPolicy": "Never",
            "activeDeadlineSeconds": LIFETIME,
            "terminationGracePeriodSeconds": 0,
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "securityContext": {"runAsNonRoot": true, "runAsUser": 65535, "seccompProfile": {"type": "RuntimeDefault"}},
            "containers": [{
                "name": "pause",
                "image": image,
                "imagePullPolicy": "IfNotPresent",
                "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
            }],
        },
    })
}

pub fn service(run: &str) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": format!("quorate-doctor-{run}"), "labels": {LABEL: run}},
        "spec": {
            "selector": {LABEL: run, "quorate/backend": "true"},
            "ports": [{"port": PORT}],
            "ipFamilyPolicy": "PreferDualStack",
        },
    })
}

pub fn policy(run: &str) -> Value {
    json!({
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": {"name": format!("quorate-doctor-{run}"), "labels": {LABEL: run}},
        "spec": {"podSelector": {"matchLabels": {LABEL: run}}, "ingress": [{}], "egress": [{}]},
    })
}

pub fn untested(why: String) -> Finding {
    let fix = "mend that, and run `quorate doctor --active`";
    Code::ActiveTestSkipped.warning("the pod network, Services and DNS were not tested", fix).detail(why)
}

/// The pods that the one at `index` dials, of `count`.
pub fn neighbours(index: usize, count: usize) -> impl Iterator<Item = usize> {
    (1..count).take(NEIGHBOURS).map(move |step| (index + step) % count)
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Trial {
    /// Why a node's pod did not start, or could not be entered.
    pub not_started: BTreeMap<NodeName, String>,
    /// From a pod on the first node to a pod on the second.
    pub pods: Vec<(NodeName, NodeName, Verdict)>,
    pub service: BTreeMap<NodeName, Verdict>,
    /// At the `kubernetes` Service.
    pub api: BTreeMap<NodeName, Verdict>,
    /// Why a name was not resolved; `None` if it was.
    pub dns: BTreeMap<NodeName, Option<String>>,
    /// The address family of these results, where pods have two.
    pub family: Option<String>,
}

fn outcome(verdict: &Verdict) -> &'static str {
    match verdict {
        Verdict::NotConnected { how: Failure::Refused, .. } => "refused",
        Verdict::NotConnected { how: Failure::TimedOut, .. } => "timed out",
        Verdict::NotConnected { .. } => "no route",
        Verdict::LargePacketsLost { .. } => "full-size packets are lost",
        _ => "answered by something else",
    }
}

fn is_cut(verdict: &Verdict) -> bool {
    matches!(verdict, Verdict::NotConnected { .. } | Verdict::WrongHost(_))
}

impl Trial {
    pub fn findings(&self) -> Vec<Finding> {
        let not_started = self.not_started.iter().map(|(node, why)| {
            let message = format!("a test pod does not start on {node}");
            Code::PodNotStarted.error(message, format!("see `quorate logs {node} kubelet`")).on(node).detail(why)
        });
        let cut = self.between_pods(is_cut, |node| {
            let fix = format!("check the pod network on {node}, that it forwards packets, and that firewalls pass the pods' traffic or its tunnel");
            Code::PodNetworkBroken.error(format!("pods on {node} are cut off from other pods"), fix)
        });
        let lost = self.between_pods(
            |verdict| matches!(verdict, Verdict::LargePacketsLost { .. }),
            |node| {
                let message = format!("pods on {node} exchange small packets with others, and lose full-size ones");
                Code::PodLargePacketsLost.error(
                    message,
                    "lower the pod network's MTU to what the hosts' path carries, less its tunnel's headers",
                )
            },
        );
        let symptom = |finding: Finding, cause: Option<&Finding>| match cause {
            Some(cause) => Finding { follows_from: Some(cause.code), fix: cause.fix.clone(), ..finding },
            None => finding,
        };
        let failed = |results: &'_ BTreeMap<NodeName, Verdict>, what: &str| -> Vec<(NodeName, String)> {
            let cut = results.iter().filter(|(_, verdict)| is_cut(verdict));
            cut.map(|(node, verdict)| (node.clone(), format!("{what}: {}", outcome(verdict)))).collect()
        };
        let services =
            [failed(&self.service, "the test's Service"), failed(&self.api, "the kubernetes Service")].concat();
        let services = from_nodes(&services, |nodes| {
            Code::ServiceUnreachable
                .error(format!("pods on {nodes} cannot reach Services"), "check kube-proxy there, or what replaces it")
        });
        let names: Vec<_> = self.dns.iter().filter_map(|(node, why)| Some((node.clone(), why.clone()?))).collect();
        let names = from_nodes(&names, |nodes| {
            Code::DnsBroken.error(
                format!("pods on {nodes} cannot resolve the cluster's names"),
                "check CoreDNS, and the kubelet's clusterDNS",
            )
        });
        // Services and DNS are pods too.
        let cause = cut.first();
        let names = names.map(|finding| symptom(finding, cause.or(services.as_ref())));
        let later = services.map(|finding| symptom(finding, cause)).into_iter().chain(names);
        // Symptoms stand right under their cause.
        let under = self.not_started.len() + if cause.is_some() { 1 } else { lost.len() };
        let mut findings: Vec<Finding> = not_started.chain(cut).chain(lost).collect();
        findings.splice(under..under, later);
        if let Some(family) = &self.family {
            findings.iter_mut().for_each(|finding| finding.message += &format!(" ({family})"));
        }
        findings
    }

    /// Blames the node that is at an end of most of the failed paths, until all are accounted for.
    fn between_pods(&self, has_failed: fn(&Verdict) -> bool, finding: fn(&NodeName) -> Finding) -> Vec<Finding> {
        let mut failed: Vec<_> = self.pods.iter().filter(|(.., verdict)| has_failed(verdict)).collect();
        let mut findings = Vec::new();
        loop {
            let ends = failed.iter().flat_map(|(from, to, _)| [from, to]);
            let count = |node: &&NodeName| failed.iter().filter(|(from, to, _)| from == *node || to == *node).count();
            let Some(node) = ends.max_by_key(count).cloned() else { return findings };
            let its: Vec<_> = failed.extract_if(.., |(from, to, _)| *from == node || *to == node).collect();
            let others: BTreeSet<&NodeName> =
                its.iter().flat_map(|(from, to, _)| [from, to]).filter(|other| **other != node).collect();
            // One node has two pods.
            let lines: BTreeSet<String> = its
                .iter()
                .map(|(from, to, verdict)| format!("pod on {from} -> pod on {to}  {}", outcome(verdict)))
                .collect();
            findings.push(finding(&node).on(&node).seen_from(others).details(lines.into_iter().take(MOST_SHOWN)));
        }
    }
}

fn from_nodes(failures: &[(NodeName, String)], finding: fn(String) -> Finding) -> Option<Finding> {
    let nodes: BTreeSet<&NodeName> = failures.iter().map(|(node, _)| node).collect();
    let lines = failures.iter().take(MOST_SHOWN).map(|(node, why)| format!("from {node}, {why}"));
    (!nodes.is_empty()).then(|| finding(list(nodes.iter().take(MOST_SHOWN))).on_all(nodes).details(lines))
}
