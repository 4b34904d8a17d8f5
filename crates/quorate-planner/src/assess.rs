//! The pure part of the way through: from all that was observed, to findings and a plan.

use std::collections::BTreeSet;

use quorate_model::base::{Code, Finding, NodeName};
use quorate_model::spec::Loaded;

use crate::check;
use crate::plan::{self, Inputs, Plan};
use crate::resolve::validate;

/// With one of these, the planner would only report what follows from it.
const NO_PLAN: [Code; 4] = [Code::NoControlPlane, Code::NoEtcd, Code::NoRoles, Code::RoleRemoved];

pub struct Evidence<'a> {
    pub loaded: &'a Loaded,
    pub inputs: Inputs<'a>,
    /// False if some host has no address.
    pub is_resolved: bool,
    /// The hosts that the probes blame.
    pub blocked: BTreeSet<NodeName>,
    /// What the file and the probes have shown, with the operator's waivers applied.
    pub findings: &'a [Finding],
    pub limit: Option<&'a BTreeSet<NodeName>>,
    /// No steps will be shown, so what they would mend is named.
    pub is_check: bool,
}

/// The further findings, and a plan unless the errors leave no sense in one.
pub fn assess(evidence: &Evidence) -> (Vec<Finding>, Option<Plan>) {
    let (Loaded { spec, origins }, inputs @ Inputs { cluster, observed, contents, .. }) =
        (evidence.loaded, &evidence.inputs);
    let mut findings = [
        check::of_observation(spec, origins, cluster, observed),
        check::of_contents(cluster, observed, contents),
        check::host_policy::findings(cluster, observed, contents, &evidence.blocked),
    ]
    .concat();
    let bars_a_plan = |finding: &Finding| finding.is_error() && NO_PLAN.contains(&finding.code);
    if !evidence.is_resolved || findings.iter().chain(evidence.findings).any(bars_a_plan) {
        return (findings, None);
    }
    let mut plan = plan::converge(inputs);
    if evidence.is_check {
        findings.extend(check::running::mendable(inputs, &plan));
    }
    if let Some(hosts) = evidence.limit {
        plan = plan::limit::narrow(plan, cluster, observed, hosts);
    }
    plan.heed_endpoint_waivers(cluster, evidence.findings);
    findings.extend(validate::even_voters(spec, plan.final_quorum(observed).voters));
    (findings, Some(plan))
}
