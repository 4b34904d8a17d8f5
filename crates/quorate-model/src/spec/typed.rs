//! Reads the tree into the model's types. The field decides what a value means, so `1.30` can stay text and `"22"`
//! can be a port, and every error gets its line.

use std::fmt::Display;

use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{self, Deserializer, IntoDeserializer, Visitor};

use super::error::Fault;
use super::fields::{nearest, squash};
use super::tree::{Entry, Node, Shape};

impl de::Error for Fault {
    /// The model's types say "what is wrong: what to do".
    fn custom<T: Display>(message: T) -> Self {
        let message = message.to_string();
        let (message, fix) = message.rsplit_once(": ").unwrap_or((&message, "`quorate schema` lists the fields"));
        Self::new(message, fix)
    }

    fn missing_field(field: &'static str) -> Self {
        let fix = match field {
            "roles" => "add `roles: [control-plane, etcd, worker]`, or those of them that the host has".to_owned(),
            _ => format!("add `{field}`"),
        };
        Self::new(format!("`{field}` is missing"), fix)
    }
}

/// A value, and the field that holds it.
#[derive(Clone, Copy)]
pub(super) struct Field<'a> {
    /// Empty for the whole file.
    pub name: &'a str,
    pub node: &'a Node,
}

impl<'a> Field<'a> {
    fn subject(self) -> String {
        if self.name.is_empty() { "the file".to_owned() } else { format!("`{}`", self.name) }
    }

    fn mismatch(self, wanted: &str, fix: impl Into<String>) -> Fault {
        let found = match &self.node.shape {
            Shape::List(_) => "a list",
            Shape::Map(_) => "a map",
            _ if self.node.is_null() => "nothing",
            _ => "a single value",
        };
        Fault::at(self.node.line, format!("{} must hold {wanted}, and holds {found}", self.subject()), fix)
    }

    fn text(self) -> Result<&'a str, Fault> {
        self.node.text().ok_or_else(|| {
            self.mismatch("a single value", "write it on one line, in quotes, with commas between any parts")
        })
    }

    fn invalid(self, wanted: &str, fix: impl Into<String>) -> Fault {
        let text = self.node.text().unwrap_or_default();
        Fault::at(self.node.line, format!("{} is {text:?}, which is not {wanted}", self.subject()), fix)
    }

    /// Gives this value's line to an error that the model raised.
    fn locate(self, fault: Fault) -> Fault {
        match fault.line {
            Some(_) => fault,
            None => Fault::at(self.node.line, format!("in {}, {}", self.subject(), fault.message), fault.fix),
        }
    }

    fn visit_items<'de, V: Visitor<'de>>(self, items: &[Node], visitor: V) -> Result<V::Value, Fault> {
        visitor.visit_seq(SeqDeserializer::new(items.iter().map(|node| Field { name: self.name, node })))
    }

    fn unknown(self, entry: &Entry, fields: &[&str]) -> Fault {
        let fix = match nearest(&entry.key, fields) {
            Some(field) => format!("did you mean `{field}`?"),
            None if entry.key.contains(':') => "put a space after the colon".to_owned(),
            None if let Some((section, field)) = entry.key.split_once('.') => {
                format!("nest it, as in `{section}: {{{field}: ...}}`")
            }
            None => format!("check its indent; the fields here are {}", fields.join(", ")),
        };
        let key = entry.key.split_inclusive(':').next().unwrap_or_default();
        Fault::at(entry.line, format!("unknown field `{key}` in {}", self.subject()), fix)
    }
}

fn visit_entries<'a, 'de, V: Visitor<'de>>(
    entries: impl Iterator<Item = &'a Entry>,
    visitor: V,
) -> Result<V::Value, Fault> {
    let pairs = entries.map(|entry| (entry.key.as_str(), Field { name: &entry.key, node: &entry.value }));
    visitor.visit_map(MapDeserializer::new(pairs))
}

/// As Kubernetes reads YAML, which includes `yes` and `off`.
pub(super) fn boolean(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" => Some(true),
        "false" | "no" | "off" => Some(false),
        _ => None,
    }
}

impl<'de> IntoDeserializer<'de, Fault> for Field<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

impl<'de> Deserializer<'de> for Field<'_> {
    type Error = Fault;

    /// Only free-form sections such as `kubelet.config` get here, where the spelling has to give the type.
    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        let text = match &self.node.shape {
            Shape::Map(entries) => return visit_entries(entries.iter(), visitor),
            Shape::List(items) => return self.visit_items(items, visitor),
            Shape::Quoted(text) => return visitor.visit_str(text),
            Shape::Plain(_) if self.node.is_null() => return visitor.visit_unit(),
            Shape::Plain(text) => text,
        };
        if let Some(value) = boolean(text) {
            visitor.visit_bool(value)
        } else if let Ok(value) = text.parse() {
            visitor.visit_u64(value)
        } else if let Ok(value) = text.parse() {
            visitor.visit_i64(value)
        } else if let Some(value) = text.parse().ok().filter(|value: &f64| value.is_finite()) {
            visitor.visit_f64(value)
        } else {
            visitor.visit_str(text)
        }
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        let value = boolean(self.text()?.trim());
        visitor.visit_bool(value.ok_or_else(|| self.invalid("true or false", "write true or false"))?)
    }

    /// The only such field is a prefix length.
    fn deserialize_u8<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        let value = self.text()?.trim().trim_start_matches('/').parse();
        visitor.visit_u8(value.map_err(|_| self.invalid("a prefix length", "write a number such as 24"))?)
    }

    /// The only such fields are ports.
    fn deserialize_u16<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        let value = self.text()?.trim().parse();
        visitor.visit_u16(value.map_err(|_| self.invalid("a port", "write a number from 1 to 65535"))?)
    }

    fn deserialize_u32<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        let value = self.text()?.trim().parse();
        visitor.visit_u32(value.map_err(|_| self.invalid("a whole number", "write it without a unit"))?)
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        visitor.visit_str(self.text()?)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        if self.node.is_null() { visitor.visit_none() } else { visitor.visit_some(self).map_err(|f| self.locate(f)) }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        match &self.node.shape {
            Shape::List(items) => self.visit_items(items, visitor),
            Shape::Map(_) => Err(self.mismatch("a list", "start each item with `- `")),
            // `roles: worker`, or `roles: etcd, worker`.
            Shape::Plain(text) | Shape::Quoted(text) => {
                let item = |text: &str| Node { line: self.node.line, shape: Shape::Quoted(text.trim().to_owned()) };
                self.visit_items(&text.split_terminator(',').map(item).collect::<Vec<_>>(), visitor)
            }
        }
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        match &self.node.shape {
            Shape::Map(entries) => visit_entries(entries.iter(), visitor),
            _ => Err(self.mismatch("a map", "write a `name: value` on each line below it, without dashes")),
        }
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Fault> {
        let Shape::Map(entries) = &self.node.shape else {
            let first = fields.first().unwrap_or(&"name");
            let fix = format!("write fields, as in `{first}: ...`; those here are {}", fields.join(", "));
            return Err(self.mismatch("fields", fix));
        };
        if let Some(entry) = entries.iter().find(|entry| !fields.contains(&entry.key.as_str())) {
            return Err(self.unknown(entry, fields));
        }
        // A field with nothing after it is an omitted one.
        visit_entries(entries.iter().filter(|entry| !entry.value.is_null()), visitor).map_err(|f| self.locate(f))
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Fault> {
        let text = self.text()?;
        if let Some(variant) = variants.iter().find(|variant| squash(variant) == squash(text)) {
            return visitor.visit_enum(variant.into_deserializer());
        }
        let wanted = format!("one of {}", variants.join(", "));
        Err(match nearest(text, variants) {
            Some(variant) => self.invalid(&wanted, format!("did you mean `{variant}`?")),
            None => self.invalid(&wanted, format!("write {wanted}")),
        })
    }

    serde::forward_to_deserialize_any! {
        i8 i16 i32 i64 u64 f32 f64 char str bytes byte_buf unit unit_struct newtype_struct tuple tuple_struct
        identifier ignored_any
    }
}
