//! The `addons` section of `cluster.yaml`.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;

use schemars::JsonSchema;
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Map, Value};

use super::manifest::Manifest;
use crate::spec::chart::Chart;
use crate::spec::model::parsed;

/// Add-ons by name, in the order in which they were written.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Addons(pub Vec<(String, AddonSpec)>);

impl Addons {
    pub fn get(&self, name: &str) -> Option<&AddonSpec> {
        self.0.iter().find(|(known, _)| known == name).map(|(_, addon)| addon)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct AddonSpec {
    /// A chart's name, an `oci://` reference, or a folder or archive that starts with `./`, relative to this file.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub chart: Option<String>,
    /// The URL of the Helm repository that has the chart.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repository: Option<String>,
    /// The chart's exact version.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
    /// In place of a chart: a file of Kubernetes objects, or a folder of such files, relative to this file.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub manifest: Option<String>,
    /// Made if it is missing. Default: the add-on's name for a chart, and `default` for a manifest.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
    /// Labels the namespace so that Pod Security admits privileged pods.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub privileged: Option<bool>,
    /// The chart's values, laid over those that Quorate works out. `{}` removes them all.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub values: Option<Map<String, Value>>,
    /// `false` uninstalls it. An add-on that is merely left out keeps running.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub enabled: Option<bool>,
    /// Only for `metallb`: address pools by name. `{}` removes them all.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pools: Option<BTreeMap<String, Pool>>,
    /// Only for `metallb` and `calico`: BGP routers by name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peers: Option<BTreeMap<String, Router>>,
    /// What the path in `chart` or `manifest` holds, or why it cannot be used. Whoever reads the file fills it in.
    #[serde(skip)]
    pub content: Option<Result<Content, String>>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Content {
    Chart(Chart),
    Manifest(Manifest),
}

impl AddonSpec {
    pub fn is_enabled(&self) -> bool {
        self.enabled != Some(false)
    }

    /// `chart`, if it names a folder or an archive and not a published chart.
    pub fn chart_path(&self) -> Option<&str> {
        self.chart.as_deref().filter(|chart| chart.starts_with(['.', '/', '~']) || chart.ends_with(".tgz"))
    }

    /// One of the user's values, by JSON pointer.
    pub fn value(&self, pointer: &str) -> Option<&Value> {
        let (first, rest) = pointer[1..].split_at(pointer[1..].find('/').unwrap_or(pointer.len() - 1));
        self.values.as_ref()?.get(first)?.pointer(rest).filter(|value| !value.is_null())
    }
}

/// A list of ranges that are announced on layer 2, or the same with options.
#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(untagged)]
pub enum Pool {
    Ranges(Vec<String>),
    Detailed(PoolSpec),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct PoolSpec {
    /// Ranges, as in 10.0.0.200-10.0.0.220 or 10.0.1.0/28.
    pub addresses: Vec<String>,
    /// How the network learns where an address is. Default: `layer2`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub announce: Option<Announce>,
    /// `false` keeps the pool for Services that ask for it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub auto_assign: Option<bool>,
    /// Leaves out the addresses that end in .0 and .255.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub avoid_buggy_ips: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Announce {
    Layer2,
    Bgp,
    Both,
    /// The addresses are only given out.
    None,
}

impl Pool {
    pub fn spec(&self) -> PoolSpec {
        match self {
            Self::Ranges(addresses) => PoolSpec { addresses: addresses.clone(), ..PoolSpec::default() },
            Self::Detailed(pool) => pool.clone(),
        }
    }
}

impl PoolSpec {
    pub fn on_layer2(&self) -> bool {
        matches!(self.announce, None | Some(Announce::Layer2 | Announce::Both))
    }

    pub fn by_bgp(&self) -> bool {
        matches!(self.announce, Some(Announce::Bgp | Announce::Both))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Router {
    /// The router's address.
    #[serde(deserialize_with = "parsed")]
    pub address: IpAddr,
    /// The router's AS number.
    pub asn: u32,
    /// The cluster's AS number.
    pub local_asn: u32,
    /// Default: 179.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
    /// As in 90s. Only for `metallb`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hold_time: Option<String>,
    /// For a router in another AS that is more than one hop away.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub multi_hop: Option<bool>,
    /// For TCP MD5 signatures. It is kept in a Secret.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub password: Option<String>,
}

impl Serialize for Addons {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(name, addon)| (name, addon)))
    }
}

impl<'de> Deserialize<'de> for Addons {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct InOrder;
        impl<'de> Visitor<'de> for InOrder {
            type Value = Addons;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("add-ons by name")
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Addons, A::Error> {
                let mut addons = Vec::new();
                // `metrics-server:` with nothing after it asks for the add-on as it comes.
                while let Some((name, addon)) = map.next_entry::<String, Option<AddonSpec>>()? {
                    addons.push((name, addon.unwrap_or_default()));
                }
                Ok(Addons(addons))
            }
        }
        deserializer.deserialize_map(InOrder)
    }
}

/// Not derived: an untagged enum would lose each error's line and cause.
impl<'de> Deserialize<'de> for Pool {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct AnyForm;
        impl<'de> Visitor<'de> for AnyForm {
            type Value = Pool;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a pool: write a list of ranges, as in [10.0.0.200-10.0.0.220]")
            }

            fn visit_str<E>(self, text: &str) -> Result<Pool, E> {
                Ok(Pool::Ranges(text.split(',').map(|range| range.trim().to_owned()).collect()))
            }

            fn visit_seq<A: SeqAccess<'de>>(self, ranges: A) -> Result<Pool, A::Error> {
                Deserialize::deserialize(SeqAccessDeserializer::new(ranges)).map(Pool::Ranges)
            }

            fn visit_map<A: MapAccess<'de>>(self, fields: A) -> Result<Pool, A::Error> {
                Deserialize::deserialize(MapAccessDeserializer::new(fields)).map(Pool::Detailed)
            }
        }
        deserializer.deserialize_any(AnyForm)
    }
}
