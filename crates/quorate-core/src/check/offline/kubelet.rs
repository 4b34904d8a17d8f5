//! What the kubelet would refuse in `kubelet.config`: a number given as text, text as a number, or half of a pair.

use serde_json::Value;

use crate::finding::Finding;
use crate::spec::{Origins, Spec};

/// Text that can look like a number, and maps of such text.
const TEXT_FIELDS: [&str; 9] = [
    "containerLogMaxSize",
    "evictionHard",
    "evictionMinimumReclaim",
    "evictionSoft",
    "evictionSoftGracePeriod",
    "kubeReserved",
    "providerID",
    "reservedSystemCPUs",
    "systemReserved",
];

pub fn findings(spec: &Spec, origins: &Origins) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (field, value) in spec.kubelet.config.iter().flatten() {
        let wants_text = TEXT_FIELDS.contains(&field.as_str());
        let values: Vec<(&String, &Value)> = match value {
            Value::Object(entries) if wants_text || field == "featureGates" => entries.iter().collect(),
            _ => vec![(field, value)],
        };
        for (name, value) in values {
            let (kind, fix) = match value {
                Value::Number(number) if wants_text => ("a number", format!("write `{name}: \"{number}\"`")),
                Value::String(text) if !wants_text && needs_no_quotes(text) => {
                    ("text", format!("write `{name}: {text}`"))
                }
                _ => continue,
            };
            let place = origins.describe(&format!("kubelet.config.{field}"));
            let message = format!("{place} gives {value} as {kind}, which the kubelet refuses");
            findings.push(Finding::error("invalid-kubelet-config", message, fix));
        }
    }
    findings.extend(lone_settings(spec, origins));
    findings
}

fn lone_settings(spec: &Spec, origins: &Origins) -> Vec<Finding> {
    let config = Value::Object(spec.kubelet.config.clone().unwrap_or_default());
    let has = |pointer: &&str| config.pointer(pointer).is_some_and(|value| !value.is_null() && value != "0s");
    let reserves_cpu = ["/kubeReserved/cpu", "/systemReserved/cpu", "/reservedSystemCPUs"].iter().any(has);
    let lacks_period = has(&"/shutdownGracePeriodCriticalPods") && !has(&"/shutdownGracePeriod");
    let rules = [
        (config["cpuManagerPolicy"] == "static" && !reserves_cpu, "cpuManagerPolicy", "kubeReserved.cpu"),
        (lacks_period, "shutdownGracePeriodCriticalPods", "shutdownGracePeriod"),
    ];
    let finding = |(_, field, partner): (bool, &str, &str)| {
        let message = format!("the kubelet refuses {} by itself", origins.describe(&format!("kubelet.config.{field}")));
        Finding::error("invalid-kubelet-config", message, format!("set `kubelet.config.{partner}` too"))
    };
    rules.into_iter().filter(|(is_broken, ..)| *is_broken).map(finding).collect()
}

/// "0" is left alone, since it is also a duration.
fn needs_no_quotes(text: &str) -> bool {
    text.parse::<bool>().is_ok() || text.parse::<i64>().is_ok_and(|number| number != 0)
}
