//! The releases that a cluster should have, in order. A manifest is a release too, of a chart made around it.

use super::calico;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

use super::{Builtin, metallb};
use crate::base::json::lay_over;
use crate::base::{Secret, yaml};
use crate::cluster::Cluster;
use crate::spec::chart::{Chart, Published};
use crate::spec::{AddonSpec, Content};

/// Shorter values are words such as `true` or `info`, without which a message cannot be read.
const SHORTEST_SECRET: usize = 6;
const OBJECTS: &str = "objects.yaml";

#[derive(Clone, PartialEq)]
pub struct Release {
    /// Its key under `addons`, which may give several releases.
    pub addon: String,
    pub name: String,
    pub namespace: String,
    pub builtin: Option<Builtin>,
    /// `None` for a release that is to be uninstalled.
    pub chart: Option<Chart>,
    pub privileged: bool,
    /// Its objects may be there already, from an earlier version of another chart.
    pub takes_over: bool,
    /// Its chart is made around a manifest.
    is_plain: bool,
    /// Those that Quorate works out.
    pub values: Map<String, Value>,
    /// The user's. `None` keeps those that run.
    pub(super) own_values: Option<Map<String, Value>>,
    /// Further text that no message may quote.
    pub(super) secrets: Vec<Secret>,
}

impl std::fmt::Debug for Release {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Release({}/{})", self.namespace, self.name)
    }
}

/// The pod network first, then the others as they were declared.
pub fn releases(cluster: &Cluster) -> Vec<Release> {
    let mut releases = Vec::new();
    if let Some(network) = cluster.settings.network_chart() {
        let own = of_builtin(cluster, network, &cluster.addons.written(network));
        releases.extend(definitions(&own).into_iter().chain([own]));
    }
    for (name, addon) in &cluster.addons.0 {
        match Builtin::of(name, addon) {
            Some(builtin) if Builtin::of_plugin(cluster.settings.plugin) == Some(builtin) => {
                releases.extend(calico_peers(addon).filter(|_| cluster.settings.network_chart().is_some()));
            }
            Some(builtin) if !builtin.is_network() => {
                let own = of_builtin(cluster, builtin, addon);
                let pools = (builtin == Builtin::METALLB).then(|| pools(&own, addon)).flatten();
                releases.extend(
                    if addon.is_enabled() { [Some(own), pools] } else { [pools, Some(own)] }.into_iter().flatten(),
                );
            }
            _ => releases.extend(of_other(name, addon)),
        }
    }
    releases
}

fn plain(name: &str, addon: &AddonSpec, namespace: &str) -> Release {
    Release {
        addon: name.to_owned(),
        name: name.to_owned(),
        namespace: addon.namespace.as_deref().unwrap_or(namespace).to_owned(),
        builtin: None,
        chart: None,
        privileged: addon.privileged == Some(true),
        takes_over: false,
        is_plain: addon.manifest.is_some(),
        values: Map::new(),
        own_values: addon.values.clone(),
        secrets: Vec::new(),
    }
}

/// `None` while a path has not been read, which the offline check reports.
fn chart_of(addon: &AddonSpec, default: Published) -> Option<Chart> {
    match (&addon.content, addon.chart_path()) {
        (Some(Ok(Content::Chart(chart))), _) => Some(chart.clone()),
        (_, Some(_)) => None,
        (_, None) => {
            let reference = addon.chart.clone().unwrap_or(default.reference);
            let repository =
                addon.repository.clone().or(default.repository).filter(|_| !reference.starts_with("oci://"));
            // An OCI tag must be asked for as it is written.
            Some(Chart::Published(Published {
                reference,
                repository,
                version: addon.version.clone().unwrap_or(default.version),
            }))
        }
    }
}

fn of_builtin(cluster: &Cluster, builtin: Builtin, addon: &AddonSpec) -> Release {
    let mut upstream = builtin.chart();
    if let Some(version) = cluster.settings.addons.charts.get(builtin.name()) {
        upstream.version.clone_from(version);
    }
    let chart = chart_of(addon, upstream.clone()).unwrap_or(Chart::Published(upstream));
    Release {
        builtin: Some(builtin),
        chart: (addon.is_enabled() || builtin.is_network()).then_some(chart),
        privileged: addon.privileged.unwrap_or(builtin.about().is_privileged),
        values: builtin.all_values(cluster, addon),
        ..plain(builtin.name(), addon, builtin.about().namespace)
    }
}

/// The release that must come before a built-in one whose chart lacks its CRDs.
fn definitions(own: &Release) -> Option<Release> {
    let ((first, name), Chart::Published(chart)) = (own.builtin?.about().definitions_from?, own.chart.as_ref()?) else {
        return None;
    };
    let reference = chart.reference.rsplit_once('/').map_or(name.to_owned(), |(folder, _)| format!("{folder}/{name}"));
    (super::line_of(&chart.version)? >= first).then(|| Release {
        addon: own.addon.clone(),
        chart: Some(Chart::Published(Published { reference, ..chart.clone() })),
        takes_over: true,
        own_values: Some(Map::new()),
        ..plain(&format!("{}-crds", own.name), &AddonSpec::default(), &own.namespace)
    })
}

fn pools(metallb: &Release, addon: &AddonSpec) -> Option<Release> {
    let name = metallb::POOLS_RELEASE;
    let chart = match addon.is_enabled() {
        true => Some(around(name, metallb::objects(addon)?.iter().map(yaml::to_string))),
        false => None,
    };
    let passwords = addon.peers.iter().flatten().filter_map(|(_, peer)| peer.password.as_deref());
    Some(Release {
        addon: metallb.addon.clone(),
        chart,
        is_plain: true,
        secrets: passwords.map(Secret::new).collect(),
        ..plain(name, &AddonSpec::default(), &metallb.namespace)
    })
}

/// A release of its own, since Calico's operator makes the definitions. `None` keeps the peers that there are.
fn calico_peers(addon: &AddonSpec) -> Option<Release> {
    let (name, peers) = (calico::PEERS_RELEASE, addon.peers.as_ref()?);
    Some(Release {
        addon: "calico".to_owned(),
        chart: (!peers.is_empty()).then(|| around(name, calico::peer_objects(peers).iter().map(yaml::to_string))),
        is_plain: true,
        secrets: peers.values().filter_map(|peer| peer.password.as_deref()).map(Secret::new).collect(),
        ..plain(name, &AddonSpec::default(), "calico-system")
    })
}

fn of_other(name: &str, addon: &AddonSpec) -> Vec<Release> {
    let release = plain(name, addon, if addon.manifest.is_some() { "default" } else { name });
    match &addon.content {
        // A manifest's definitions stay: deleting one would delete every object of its kind.
        _ if !addon.is_enabled() => vec![release],
        Some(Ok(Content::Manifest(manifest))) => {
            let part = |name: String, documents: &[Secret]| Release {
                chart: Some(around(&name, documents.iter().map(|text| text.expose().to_owned()))),
                name,
                secrets: manifest.secrets.clone(),
                ..release.clone()
            };
            let definitions =
                (!manifest.definitions.is_empty()).then(|| part(format!("{name}-crds"), &manifest.definitions));
            definitions.into_iter().chain([part(name.to_owned(), &manifest.objects)]).collect()
        }
        _ if addon.manifest.is_some() => Vec::new(),
        _ => {
            let default = Published { reference: name.to_owned(), repository: None, version: String::new() };
            Vec::from_iter(chart_of(addon, default).map(|chart| Release { chart: Some(chart), ..release }))
        }
    }
}

/// The objects are a plain file of the chart, so nothing in them is run as a template.
fn around(name: &str, documents: impl Iterator<Item = String>) -> Chart {
    Chart::files([
        ("Chart.yaml".to_owned(), format!("apiVersion: v2\nname: \"{name}\"\nversion: 1.0.0\n")),
        ("templates/objects.yaml".to_owned(), "{{ .Files.Get \"objects.yaml\" }}\n".to_owned()),
        (OBJECTS.to_owned(), documents.map(|document| format!("---\n{document}")).collect()),
    ])
}

impl Release {
    pub fn is_network(&self) -> bool {
        self.builtin.is_some_and(Builtin::is_network)
    }

    pub fn omits_values(&self) -> bool {
        self.own_values.is_none() && self.chart.is_some()
    }

    /// Its objects, if it has no templates for Helm to run.
    pub fn plain_manifest(&self) -> Option<String> {
        let Some(Chart::Files(files)) = self.chart.as_ref().filter(|_| self.is_plain) else { return None };
        String::from_utf8(STANDARD.decode(files.get(OBJECTS)?.expose()).ok()?).ok()
    }

    /// Its name, with the version of a published chart.
    pub fn title(&self) -> String {
        match &self.chart {
            Some(Chart::Published(chart)) => format!("{} {}", self.name, chart.version),
            _ => self.name.clone(),
        }
    }

    /// Marked as Helm marks the add-on's own objects, since its chart or manifest may hold the namespace too.
    pub fn new_namespace(&self) -> Value {
        let owner = json!({"meta.helm.sh/release-name": self.addon, "meta.helm.sh/release-namespace": self.namespace});
        let metadata =
            json!({"name": self.namespace, "labels": {"app.kubernetes.io/managed-by": "Helm"}, "annotations": owner});
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
    }

    /// The metadata that Helm gives each of its objects.
    pub fn marks(&self) -> Value {
        let owner = json!({"meta.helm.sh/release-name": self.name, "meta.helm.sh/release-namespace": self.namespace});
        json!({"labels": {"app.kubernetes.io/managed-by": "Helm"}, "annotations": owner})
    }

    /// Quorate's values, with the user's on top.
    pub fn all_values(&self) -> Value {
        let mut all = Value::Object(self.values.clone());
        lay_over(&mut all, &json!(self.own_values.clone().unwrap_or_default()));
        all
    }

    /// Of the chart and Quorate's values. Where a published chart is fetched from makes no difference.
    pub fn digest(&self) -> String {
        match &self.chart {
            Some(Chart::Published(chart)) => digest(&json!([chart.file_names()[0], self.values])),
            other => digest(&json!([other, self.values])),
        }
    }

    pub fn own_digest(&self) -> String {
        let values = self.own_values.as_ref().filter(|values| !values.is_empty());
        values.map_or(NO_VALUES.to_owned(), |values| digest(&json!(values)))
    }

    /// Helm's error, fit to be shown. One about a large object may quote all of it.
    pub fn quoted(&self, said: &str) -> String {
        self.without_secrets(said).chars().take(1500).collect::<String>().replace('\n', "\n  ")
    }

    /// Hides each of the user's values that `text` quotes, plainly or in base64.
    pub fn without_secrets(&self, text: &str) -> String {
        let mut secrets: Vec<&str> = self.secrets.iter().map(Secret::expose).collect();
        self.own_values.iter().flat_map(Map::values).for_each(|value| texts_in(value, &mut secrets));
        let lines = secrets.iter().flat_map(|secret| secret.lines()).map(|line| line.trim().to_owned());
        let encoded =
            secrets.iter().filter(|secret| secret.len() >= SHORTEST_SECRET).map(|secret| STANDARD.encode(secret));
        let mut forms: Vec<String> = lines.chain(encoded).collect();
        forms.retain(|form| form.len() >= SHORTEST_SECRET && *form != self.name && *form != self.namespace);
        forms.sort_by_key(|form| std::cmp::Reverse(form.len()));
        forms.iter().fold(text.to_owned(), |text, form| text.replace(form, "<hidden>"))
    }
}

fn texts_in<'a>(value: &'a Value, texts: &mut Vec<&'a str>) {
    match value {
        Value::String(text) => texts.push(text),
        Value::Array(items) => items.iter().for_each(|item| texts_in(item, texts)),
        Value::Object(fields) => fields.values().for_each(|field| texts_in(field, texts)),
        _ => {}
    }
}

fn digest(value: &Value) -> String {
    hex::encode(&Sha256::digest(yaml::to_string(value))[..16])
}

pub const DIGEST_LABEL: &str = "quorate/digest";

pub const VALUES_LABEL: &str = "quorate/values";

pub const NO_VALUES: &str = "none";

/// Helm copies labels from one revision to the next, so these two hold the number of the revision that they mean.
pub const REVISION_LABEL: &str = "quorate/revision";

pub const READY_LABEL: &str = "quorate/ready";
