//! Everything that the files alone show.

mod addons;
pub mod endpoint;
mod extras;
mod families;
mod flags;
mod hosts;
mod kubelet;
mod maintenance;
mod names;
mod ranges;
mod registries;
mod settings_fields;
#[cfg(test)]
mod tests;
mod versions;

use quorate_model::base::{Code, Finding};
use quorate_model::cluster::{NFTABLES_SINCE, Settings, settings};
use quorate_model::spec::{KubeProxy, Loaded, Origins, Plugin, Spec, printable};

pub use self::hosts::even_voters;
pub use self::settings_fields::MAX_FILE_BYTES;
pub use self::versions::end_of_life;

/// All findings for a cluster that does not exist yet, so that omitted fields take their defaults. Errors come first.
pub fn findings(loaded: &Loaded) -> Vec<Finding> {
    let Loaded { spec, origins } = loaded;
    let mut findings = spec_findings(loaded);
    findings.extend(settings_findings(spec, origins, &settings::resolve(spec, None)));
    findings.sort_by_key(|finding| finding.severity);
    findings
}

/// What is wrong with the written fields, whatever runs.
pub fn spec_findings(Loaded { spec, origins }: &Loaded) -> Vec<Finding> {
    let checks = [
        hosts::findings,
        names::findings,
        registries::findings,
        flags::findings,
        kubelet::findings,
        extras::findings,
        settings_fields::findings,
        addons::findings,
        maintenance::findings,
    ];
    safe_to_print(checks.into_iter().flat_map(|check| check(spec, origins)))
}

/// What depends on omitted fields too, which `settings` has from the running cluster or from the defaults.
pub fn settings_findings(spec: &Spec, origins: &Origins, settings: &Settings) -> Vec<Finding> {
    let mut findings = versions::findings(settings, origins);
    let mixed = families::findings(spec, origins, settings);
    findings.extend(if mixed.is_empty() { ranges::findings(spec, origins, settings) } else { mixed });
    findings.extend(flags::resolved_findings(spec, origins, settings));
    findings.extend(settings_fields::resolved_findings(spec, origins, settings));
    findings.extend(extras::resolved_findings(spec, origins, settings));
    findings.extend(kube_proxy(origins, settings));
    findings.extend(endpoint::offline(spec, origins, settings));
    findings.extend(addons::settings_findings(spec, origins, settings));
    let endpoint = spec.endpoint.as_ref();
    if endpoint.is_some_and(|endpoint| endpoint.port.is_some()) && settings.endpoint.is_none() {
        let message = format!("{} has no host to go with it", origins.describe("endpoint.port"));
        findings.push(Code::InvalidEndpoint.error(message, "set `endpoint.host`, or remove the port"));
    }
    safe_to_print(findings)
}

/// Whether `text` has only ASCII letters, digits and the characters in `also`.
fn is_plain(text: &str, also: &str) -> bool {
    text.chars().all(|letter| letter.is_ascii_alphanumeric() || also.contains(letter))
}

/// Messages quote the user's text, which may hold anything.
fn safe_to_print(findings: impl IntoIterator<Item = Finding>) -> Vec<Finding> {
    let clean = |text: &String| printable(text, 1000);
    let safe = |finding: Finding| Finding {
        message: clean(&finding.message),
        details: finding.details.iter().map(clean).collect(),
        fix: clean(&finding.fix),
        ..finding
    };
    findings.into_iter().map(safe).collect()
}

fn kube_proxy(origins: &Origins, settings: &Settings) -> Option<Finding> {
    let (place, kubernetes) = (origins.describe("network.kubeProxy"), settings.versions.kubernetes);
    match settings.kube_proxy {
        KubeProxy::None if settings.plugin == Plugin::Direct => Some(Code::NoServiceProxy.error(
            format!("{place} is none, and the `direct` pod network does not route Services"),
            "choose nftables or iptables, or a network that replaces kube-proxy, such as `network.plugin: cilium`",
        )),
        KubeProxy::Nftables if kubernetes < NFTABLES_SINCE => Some(Code::KubeProxyMode.error(
            format!("{place} is nftables, which needs Kubernetes {NFTABLES_SINCE} or later, not {kubernetes}"),
            "set `network.kubeProxy: iptables`",
        )),
        _ => None,
    }
}
