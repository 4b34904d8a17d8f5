//! The types that settings have, and the forms that inventories give them in.

use std::net::IpAddr;

use ipnet::IpNet;
use quorate_model::base::Version;
use serde_json::{Map, Value as Json, json};

use crate::python;
use crate::value::{scalar_text, truth};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Any,
    Text,
    /// A command-line value: a list is joined with commas.
    Flag,
    Switch,
    Number,
    /// A number that is not negative, and fits 32 bits.
    Count,
    Port,
    Prefix,
    Version,
    Time,
    Address,
    Range,
    Texts,
    Mapping,
    /// A mapping of `Flag`s.
    Flags,
    /// `[Name=true]` as a mapping.
    Gates,
}

impl Kind {
    pub fn wanted(self) -> &'static str {
        match self {
            Self::Any => "a value",
            Self::Text => "a single value",
            Self::Flag => "a single value or a list of them",
            Self::Switch => "true or false",
            Self::Number => "a whole number",
            Self::Count => "a whole number from 0 to 4294967295",
            Self::Port => "a port from 1 to 65535",
            Self::Prefix => "a prefix length, such as 24",
            Self::Version => "a version of three numbers, such as 1.34.3",
            Self::Time => "a time, such as 360s",
            Self::Address => "an IP address, such as 10.0.0.11",
            Self::Range => "an address range, such as 10.233.0.0/18",
            Self::Texts => "a list of single values",
            Self::Mapping => "a mapping",
            Self::Flags => "a mapping of names to single values",
            Self::Gates => "a list such as [Name=true]",
        }
    }

    pub fn convert(self, value: &Json) -> Option<Json> {
        let text = || scalar_text(value).map(|text| text.trim().to_owned());
        Some(match self {
            Self::Any => value.clone(),
            Self::Text => text()?.into(),
            Self::Flag => match &structured(value) {
                Json::Array(items) => texts(items)?.join(",").into(),
                _ if value == "True" || value == "False" => text()?.to_ascii_lowercase().into(),
                _ => text()?.into(),
            },
            Self::Switch => truth(value)?.into(),
            Self::Number => text()?.parse::<i64>().ok()?.into(),
            Self::Count => text()?.parse::<u32>().ok()?.into(),
            Self::Port => text()?.parse::<u16>().ok().filter(|&port| port > 0)?.into(),
            Self::Prefix => text()?.trim_start_matches('/').parse::<u8>().ok().filter(|&bits| bits <= 128)?.into(),
            Self::Version => json!(text()?.parse::<Version>().ok()?),
            Self::Time => json!(text()?.parse::<quorate_model::base::Span>().ok()?),
            Self::Address => json!(text()?.parse::<IpAddr>().ok()?),
            Self::Range => json!(text()?.parse::<IpNet>().ok()?),
            Self::Texts => texts(structured(value).as_array()?)?.into(),
            Self::Mapping => Some(structured(value)).filter(Json::is_object)?,
            Self::Flags => {
                let flag = |(name, value): (&String, _)| {
                    Some((name.trim_start_matches('-').to_owned(), Self::Flag.convert(value)?))
                };
                structured(value).as_object()?.iter().map(flag).collect::<Option<Map<_, _>>>()?.into()
            }
            Self::Gates => {
                let gate = |gate: &String| {
                    let (name, switch) = gate.split_once('=')?;
                    Some((name.trim().to_owned(), truth(&switch.into())?.into()))
                };
                texts(structured(value).as_array()?)?.iter().map(gate).collect::<Option<Map<_, _>>>()?.into()
            }
        })
    }
}

fn texts(items: &[Json]) -> Option<Vec<String>> {
    items.iter().map(|item| Some(scalar_text(item)?.trim().to_owned())).collect()
}

/// Ansible turns text that spells a list or a mapping, as templates print them, into one.
fn structured(value: &Json) -> Json {
    let text = value.as_str().map(str::trim).filter(|text| text.starts_with(['[', '{']));
    let parsed =
        text.and_then(|text| serde_json::from_str(text).ok().or_else(|| Some(python::literal(text)?.to_json())));
    parsed.unwrap_or_else(|| value.clone())
}

pub fn is_empty(value: &Json) -> bool {
    match structured(value) {
        Json::Null => true,
        Json::String(text) => text.trim().is_empty(),
        Json::Array(items) => items.is_empty(),
        Json::Object(map) => map.is_empty(),
        Json::Bool(_) | Json::Number(_) => false,
    }
}
