//! What the kubelet would refuse in `kubelet.config`: a number given as text, text as a number, or half of a pair.

use quorate_model::base::{Code, Finding, NodeName};
use quorate_model::cluster::tuning;
use quorate_model::spec::{Origins, Spec};
use serde_json::{Map, Value};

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

/// The kubelet settings of the cluster, of a group or of a host.
pub struct Layer<'a> {
    pub config: &'a Map<String, Value>,
    origins: &'a Origins,
    group: Option<&'a String>,
    host: Option<&'a NodeName>,
}

impl Layer<'_> {
    pub fn place(&self, field: &str) -> String {
        let path = format!("kubelet.config.{field}");
        match (self.group, self.host) {
            (Some(group), _) => format!("`{field}` in {}", self.origins.describe(&format!("groups.{group}.kubelet"))),
            (_, Some(host)) => self.origins.describe_host(host, &path),
            _ => self.origins.describe(&path),
        }
    }
}

pub fn layers<'a>(spec: &'a Spec, origins: &'a Origins) -> Vec<Layer<'a>> {
    let groups = spec.groups.iter().map(|(name, group)| (&group.kubelet, Some(name), None));
    let hosts = spec.hosts.iter().map(|host| (&host.kubelet, None, Some(&host.name)));
    let all = [(&spec.kubelet, None, None)].into_iter().chain(groups).chain(hosts);
    all.filter_map(|(kubelet, group, host)| Some(Layer { config: kubelet.config.as_ref()?, origins, group, host }))
        .collect()
}

pub fn findings(spec: &Spec, origins: &Origins) -> Vec<Finding> {
    let mut findings: Vec<Finding> = layers(spec, origins).iter().flat_map(wrong_types).collect();
    // A pair may be split between the cluster and a host, so each node is judged by all that it gets.
    let Some(shared) = &spec.kubelet.config else { return findings };
    for host in &spec.hosts {
        let (own, mut config) = (tuning::declared(spec, host, Default::default()).kubelet, shared.clone());
        tuning::combine(&mut config, &own);
        let layer = Layer { config: &config, origins, group: None, host: (!own.is_empty()).then_some(&host.name) };
        for finding in lone_settings(&layer) {
            if !findings.contains(&finding) {
                findings.push(finding);
            }
        }
    }
    findings
}

fn wrong_types(layer: &Layer) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (field, value) in layer.config {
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
            let place = layer.place(field);
            let message = format!("{place} gives {value} as {kind}, which the kubelet refuses");
            findings.push(Code::InvalidKubeletConfig.error(message, fix));
        }
    }
    findings
}

fn lone_settings(layer: &Layer) -> Vec<Finding> {
    let config = Value::Object(layer.config.clone());
    let has = |pointer: &&str| config.pointer(pointer).is_some_and(|value| !value.is_null() && value != "0s");
    let reserves_cpu = ["/kubeReserved/cpu", "/systemReserved/cpu", "/reservedSystemCPUs"].iter().any(has);
    let lacks_period = has(&"/shutdownGracePeriodCriticalPods") && !has(&"/shutdownGracePeriod");
    let rules = [
        (config["cpuManagerPolicy"] == "static" && !reserves_cpu, "cpuManagerPolicy", "kubeReserved.cpu"),
        (lacks_period, "shutdownGracePeriodCriticalPods", "shutdownGracePeriod"),
    ];
    let finding = |(_, field, partner): (bool, &str, &str)| {
        let message = format!("the kubelet refuses {} by itself", layer.place(field));
        Code::InvalidKubeletConfig.error(message, format!("set `kubelet.config.{partner}` too"))
    };
    rules.into_iter().filter(|(is_broken, ..)| *is_broken).map(finding).collect()
}

/// "0" is left alone, since it is also a duration.
fn needs_no_quotes(text: &str) -> bool {
    text.parse::<bool>().is_ok() || text.parse::<i64>().is_ok_and(|number| number != 0)
}
