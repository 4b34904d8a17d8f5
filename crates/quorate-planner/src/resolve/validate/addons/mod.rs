//! Add-ons: each entry by itself, and together with the network that it would run on.

mod network;
mod pools;
#[cfg(test)]
mod tests;

use quorate_model::base::{Code, Finding, Version};
use quorate_model::cluster::Settings;
use quorate_model::cluster::addons::calico;
use quorate_model::cluster::addons::{Builtin, metallb};
use quorate_model::spec::{AddonSpec, Origins, Spec};

/// Helm allows 53, and a manifest's definitions get a release with `-crds` added.
const LONGEST_NAME: usize = 48;

struct Entry<'a> {
    name: &'a str,
    addon: &'a AddonSpec,
    origins: &'a Origins,
}

pub fn findings(spec: &Spec, origins: &Origins) -> Vec<Finding> {
    let of_entry = |(name, addon): &(String, AddonSpec)| {
        let entry = Entry { name, addon, origins };
        entry.names(spec).or_else(|| entry.misplaced()).or_else(|| entry.source()).or_else(|| entry.unreadable())
    };
    spec.addons.0.iter().filter_map(of_entry).collect()
}

pub fn settings_findings(spec: &Spec, origins: &Origins, settings: &Settings) -> Vec<Finding> {
    [network::findings(spec, origins, settings), pools::findings(spec, origins, settings)].concat()
}

pub(super) fn is_label(text: &str, longest: usize) -> bool {
    let is_end = |letter: char| letter.is_ascii_lowercase() || letter.is_ascii_digit();
    text.len() <= longest
        && text.starts_with(is_end)
        && text.ends_with(is_end)
        && text.chars().all(|letter| is_end(letter) || letter == '-')
}

/// A user or password in it would be on Helm's command line.
fn is_plain_url(text: &str, schemes: &[&str]) -> bool {
    let rest = schemes.iter().find_map(|scheme| text.strip_prefix(scheme));
    rest.is_some_and(|rest| {
        !rest.is_empty() && rest.chars().all(|letter| letter.is_ascii_graphic() && !"@?#".contains(letter))
    })
}

fn is_exact_version(text: &str) -> bool {
    let release = text.split(['-', '+']).next().unwrap_or_default();
    release.parse::<Version>().is_ok() && super::is_plain(text, ".-+")
}

impl Entry<'_> {
    fn place(&self, field: &str) -> String {
        self.origins.describe(format!("addons.{}.{field}", self.name).trim_end_matches('.'))
    }

    fn invalid(&self, field: &str, fault: &str, fix: &str) -> Option<Finding> {
        Some(Code::InvalidAddon.error(format!("{} {fault}", self.place(field)), fix))
    }

    fn names(&self, spec: &Spec) -> Option<Finding> {
        let fix = |longest: usize| format!("use at most {longest} lower-case letters, digits and '-'");
        let has_definitions = |name| spec.addons.get(name).is_some_and(|addon| addon.manifest.is_some());
        if !is_label(self.name, LONGEST_NAME) {
            self.invalid("", "cannot be the name of a Helm release", &fix(LONGEST_NAME))
        } else if [metallb::POOLS_RELEASE, calico::PEERS_RELEASE].contains(&self.name)
            || self.name.strip_suffix("-crds").is_some_and(has_definitions)
        {
            self.invalid("", "is the name of a release that Quorate makes for another add-on", "choose another name")
        } else if self.addon.namespace.as_ref().is_some_and(|namespace| !is_label(namespace, 63)) {
            self.invalid("namespace", "cannot be the name of a namespace", &fix(63))
        } else {
            None
        }
    }

    fn misplaced(&self) -> Option<Finding> {
        let (addon, builtin) = (self.addon, Builtin::of(self.name, self.addon));
        let first =
            |fields: &[(&'static str, bool)]| fields.iter().find(|(_, is_set)| *is_set).map(|(field, _)| *field);
        let of_metallb =
            first(&[("pools", addon.pools.is_some()), ("peers", addon.peers.is_some() && self.name != "calico")]);
        let of_published = first(&[("repository", addon.repository.is_some()), ("version", addon.version.is_some())]);
        let of_chart = first(&[("chart", addon.chart.is_some()), ("values", addon.values.is_some())]).or(of_published);
        if let Some(field) = of_metallb.filter(|_| builtin != Some(Builtin::METALLB)) {
            self.invalid(field, "is only for `metallb`", "move it there, or into `values`")
        } else if self.name == "calico"
            && addon.peers.iter().any(|peers| {
                peers.values().any(|peer| {
                    peer.hold_time.is_some() || peers.values().any(|other| other.local_asn != peer.local_asn)
                })
            })
        {
            self.invalid(
                "peers",
                "has a `holdTime`, or more than one `localAsn`",
                "Calico takes one AS number for the cluster, and no hold time",
            )
        } else if addon.manifest.is_some() && builtin.is_some() {
            self.invalid("manifest", "is under the name of a built-in chart", "give the manifest a name of its own")
        } else if let Some(field) = of_chart.filter(|_| addon.manifest.is_some()) {
            self.invalid(field, "is for a chart, and this add-on is a manifest", "remove it, or remove `manifest`")
        } else if let Some(field) = of_published.filter(|_| addon.chart_path().is_some()) {
            self.invalid(field, "is for a published chart, and `chart` is a path", "remove it")
        } else if builtin.is_some_and(Builtin::is_network) && !addon.is_enabled() {
            self.invalid("enabled", "is false, and Quorate never uninstalls a pod network", "remove it")
        } else {
            None
        }
    }

    fn source(&self) -> Option<Finding> {
        let addon = self.addon;
        if addon.manifest.is_some() || addon.chart_path().is_some() || !addon.is_enabled() {
            return None;
        }
        let is_builtin = Builtin::of(self.name, addon).is_some();
        let is_oci = addon.chart.as_ref().is_some_and(|chart| is_plain_url(chart, &["oci://"]));
        let is_name = |chart: &String| is_label(&chart.to_ascii_lowercase().replace(['.', '_'], "-"), 200);
        if !is_builtin && addon.chart.is_none() && addon.repository.is_none() && addon.version.is_none() {
            let is_near = |name: &&str| strsim::damerau_levenshtein(name, self.name) <= 2;
            let fix = match Builtin::ALL.iter().map(|builtin| builtin.name()).find(is_near) {
                Some(name) => format!("did you mean `{name}`?"),
                None => "give it a `chart` or a `manifest`".to_owned(),
            };
            self.invalid("", "is not one of the built-in add-ons", &fix)
        } else if !is_oci && !addon.chart.iter().all(is_name) {
            let fix = "write the chart's name with a `repository`, oci://HOST/PATH with no login, or a path that starts with ./";
            self.invalid("chart", "is not a chart's name, an OCI reference or a path", fix)
        } else if is_oci && addon.repository.is_some() {
            self.invalid("repository", "does not go with an OCI reference", "remove it")
        } else if addon.repository.as_ref().is_some_and(|url| !is_plain_url(url, &["https://", "http://"])) {
            let fix = "write https://HOST/PATH, or `chart: oci://...`; a chart that needs a login goes in the artifacts directory";
            self.invalid("repository", "is not the URL of a Helm repository, without a login or a query", fix)
        } else if addon.version.as_ref().map_or(!is_builtin, |version| !is_exact_version(version)) {
            let field = if addon.version.is_some() { "version" } else { "" };
            self.invalid(field, "has no exact version", "write all three numbers, as in `version: 1.2.3`")
        } else {
            None
        }
    }

    fn unreadable(&self) -> Option<Finding> {
        let why = self.addon.content.as_ref()?.as_ref().err().filter(|_| self.addon.is_enabled())?;
        let place = self.place(if self.addon.manifest.is_some() { "manifest" } else { "chart" });
        let fix = "mend that, or correct the path, which is relative to the cluster file";
        Some(Code::AddonUnreadable.error(format!("{place} cannot be used: {why}"), fix))
    }
}
