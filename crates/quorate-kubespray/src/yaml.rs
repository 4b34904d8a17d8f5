//! YAML as Ansible reads it: version 1.1 scalars, merge keys, `!vault` and `!unsafe`, and the last of two equal keys.

use std::collections::HashMap;
use std::sync::LazyLock;

use quorate_model::base::text;
use regex::Regex;
use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle, StrInput, Tag, options};

use crate::error::{InventoryError, Result, quoted};
use crate::limits;
use crate::value::{Entry, Raw, Source};

pub struct Document {
    pub root: Raw,
    pub repeated: Vec<RepeatedKey>,
}

pub struct RepeatedKey {
    pub key: String,
    pub first: usize,
    pub again: usize,
}

pub fn parse(text: &str, source: &Source) -> Result<Document> {
    refuse_fence(text, source)?;
    let text = &*text::with_plain_spaces(text);
    let indented_with_tabs = |line: &str| line.trim_start_matches(' ').starts_with('\t');
    parse_exactly(text, source).or_else(|error| {
        if !text.lines().any(indented_with_tabs) {
            return Err(error);
        }
        // YAML forbids such tabs. Their meaning is clear if every usual width that parses gives the same document.
        let mut readings = [2, 4, 8].into_iter().filter_map(|width| parse_exactly(&untab(text, width), source).ok());
        let fix = "indent with spaces only";
        let first = readings.next().ok_or_else(|| InventoryError { fix: fix.to_owned(), ..error })?;
        if readings.all(|other| other.root == first.root) {
            return Ok(first);
        }
        let line = text.lines().position(indented_with_tabs).map_or(0, |index| index + 1);
        Err(source.place.at(line).error("tabs and spaces are mixed, so the meaning depends on a tab's width", fix))
    })
}

pub fn refuse_fence(text: &str, source: &Source) -> Result<()> {
    let fence = || source.place.at(1).error("this is a Markdown code fence", "delete the lines that start with ```");
    if text.trim_start().starts_with("```") { Err(fence()) } else { Ok(()) }
}

fn untab(text: &str, width: usize) -> String {
    let lines = text.split_inclusive('\n').map(|line| {
        let rest = line.trim_start_matches([' ', '\t']);
        let advance = |column: usize, byte| if byte == b'\t' { (column / width + 1) * width } else { column + 1 };
        " ".repeat(line.bytes().take(line.len() - rest.len()).fold(0, advance)) + rest
    });
    lines.collect()
}

fn parse_exactly(text: &str, source: &Source) -> Result<Document> {
    let options = options! { emit_comments: false, block_scalar_eof_without_line_feed: true };
    let events = Parser::new_from_str_with_options(text, options);
    let mut builder = Builder { events, source, anchors: HashMap::new(), copied: 0, values: 0, repeated: Vec::new() };
    let mut root = Raw::Null;
    while let Some((event, line)) = builder.next()? {
        let value = builder.node(event, line, 0)?;
        if root == Raw::Null {
            root = value;
        } else if value != Raw::Null {
            return Err(builder.error(line, "a second YAML document starts here", "remove the `---` above this line"));
        }
    }
    Ok(Document { root, repeated: builder.repeated })
}

struct Builder<'a> {
    events: Parser<'a, StrInput<'a>>,
    source: &'a Source,
    anchors: HashMap<usize, Raw>,
    copied: usize,
    values: usize,
    repeated: Vec<RepeatedKey>,
}

impl<'a> Builder<'a> {
    fn error(&self, line: usize, message: impl Into<String>, fix: &str) -> InventoryError {
        self.source.place.at(line).error(message, fix)
    }

    /// The next node's first event, or `None` where a collection or the stream ends.
    fn next(&mut self) -> Result<Option<(Event<'a>, usize)>> {
        loop {
            match self.events.next() {
                Some(Err(error)) => {
                    // The parser's words can quote the text.
                    let cause = if self.source.encrypted { "in the decrypted text".to_owned() } else { error.info() };
                    let fix = "check the indentation and quotes on this line and the one before";
                    return Err(self.error(error.marker().line(), format!("invalid YAML: {cause}"), fix));
                }
                None | Some(Ok((Event::SequenceEnd { .. } | Event::MappingEnd { .. }, _))) => return Ok(None),
                Some(Ok((event, span))) if event.is_node() => return Ok(Some((event, span.start.line()))),
                Some(Ok(_)) => {}
            }
        }
    }

    fn node(&mut self, event: Event<'a>, line: usize, depth: usize) -> Result<Raw> {
        self.values += 1;
        if self.values > limits::VALUES {
            return Err(self.error(
                line,
                format!("more values than the limit of {}", limits::VALUES),
                "split the file, or move it out of the inventory",
            ));
        }
        self.check_depth(depth, line)?;
        if let Some(id) = event.alias_id() {
            let value = self.anchors.get(&id).cloned();
            let value = value.ok_or_else(|| self.error(line, "an alias refers to itself", "write the value out"))?;
            self.charge(&value, line, depth)?;
            return Ok(value);
        }
        let tag = event.tag().map(Tag::suffix);
        let mut value = match (event.scalar(), tag) {
            (Some((text, _)), Some("vault" | "vault-encrypted")) => Raw::Encrypted(text.to_owned()),
            (Some((text, ScalarStyle::Plain { .. })), None)
            | (Some((text, _)), Some("int" | "float" | "bool" | "null")) => resolve(text),
            (Some((text, _)), None | Some("str" | "unsafe" | "binary" | "timestamp")) => Raw::Text(text.to_owned()),
            (None, None | Some("map" | "seq" | "unsafe")) if matches!(event, Event::MappingStart { .. }) => {
                self.mapping(depth + 1)?
            }
            (None, None | Some("map" | "seq" | "unsafe")) => {
                let mut items = Vec::new();
                while let Some((event, line)) = self.next()? {
                    items.push(self.node(event, line, depth + 1)?);
                }
                Raw::List(items)
            }
            _ => return Err(self.error(line, "unknown YAML tag", "quote a value that starts with `!`")),
        };
        if tag == Some("unsafe") {
            make_verbatim(&mut value);
        }
        if let Some(id) = event.anchor_id() {
            self.charge(&value, line, depth)?;
            self.anchors.insert(id, value.clone());
        }
        Ok(value)
    }

    fn mapping(&mut self, depth: usize) -> Result<Raw> {
        let (mut merged, mut own) = (Vec::new(), Vec::new());
        while let Some((event, line)) = self.next()? {
            let is_merge = matches!(event.scalar(), Some(("<<", ScalarStyle::Plain { .. })));
            let key = self.node(event, line, depth)?.into_key().ok_or_else(|| {
                self.error(line, "a list or mapping is used as a key", "quote a value that starts with `{{`")
            })?;
            let Some((event, value_line)) = self.next()? else { break };
            let value = self.node(event, value_line, depth)?;
            if !is_merge {
                own.push(Entry { key, line, value });
                continue;
            }
            let parts = if let Raw::List(parts) = value { parts } else { vec![value] };
            for part in parts.into_iter().rev() {
                let Raw::Map(entries) = part else {
                    return Err(self.error(line, "`<<` merges only mappings", "point it at a mapping's anchor"));
                };
                merged.extend(entries);
            }
        }
        let inherited = merged.len();
        let mut entries: Vec<Entry> = Vec::with_capacity(inherited + own.len());
        let mut seen: HashMap<String, (usize, bool)> = HashMap::new();
        for (position, entry) in merged.into_iter().chain(own).enumerate() {
            let (index, written) = seen.entry(entry.key.clone()).or_insert((entries.len(), false));
            match entries.get_mut(*index) {
                None => entries.push(entry),
                Some(earlier) => {
                    if *written && earlier.value.to_json() != entry.value.to_json() {
                        let key = quoted(&entry.key);
                        self.repeated.push(RepeatedKey { key, first: earlier.line, again: entry.line });
                    }
                    *earlier = entry;
                }
            }
            *written = position >= inherited;
        }
        Ok(Raw::Map(entries))
    }

    fn check_depth(&self, depth: usize, line: usize) -> Result<()> {
        if depth > limits::NESTING {
            let message = format!("values nest deeper than the limit of {}", limits::NESTING);
            return Err(self.error(line, message, "flatten this value"));
        }
        Ok(())
    }

    fn charge(&mut self, value: &Raw, line: usize, depth: usize) -> Result<()> {
        self.check_depth(depth, line)?;
        self.copied += 1;
        match value {
            Raw::Text(text) | Raw::Verbatim(text) | Raw::Encrypted(text) => self.copied += text.len() / 64,
            Raw::List(items) => items.iter().try_for_each(|item| self.charge(item, line, depth + 1))?,
            Raw::Map(entries) => entries.iter().try_for_each(|entry| {
                self.copied += entry.key.len() / 64;
                self.charge(&entry.value, line, depth + 1)
            })?,
            _ => {}
        }
        if self.copied > limits::ALIASED_VALUES {
            let message = format!("aliases copy more than the limit of {} values", limits::ALIASED_VALUES);
            return Err(self.error(line, message, "use fewer aliases of aliases, or put shared values on a group"));
        }
        Ok(())
    }
}

fn make_verbatim(value: &mut Raw) {
    match value {
        Raw::Text(text) => *value = Raw::Verbatim(std::mem::take(text)),
        Raw::List(items) => items.iter_mut().for_each(make_verbatim),
        Raw::Map(entries) => entries.iter_mut().for_each(|entry| make_verbatim(&mut entry.value)),
        _ => {}
    }
}

/// The type of an unquoted scalar in YAML 1.1.
fn resolve(text: &str) -> Raw {
    match text {
        "" | "~" | "null" | "Null" | "NULL" => Raw::Null,
        "true" | "True" | "TRUE" | "yes" | "Yes" | "YES" | "on" | "On" | "ON" => Raw::Bool(true),
        "false" | "False" | "FALSE" | "no" | "No" | "NO" | "off" | "Off" | "OFF" => Raw::Bool(false),
        _ => number(text).unwrap_or_else(|| Raw::Text(text.to_owned())),
    }
}

fn number(text: &str) -> Option<Raw> {
    static FLOAT: LazyLock<Option<Regex>> =
        LazyLock::new(|| Regex::new(r"^([-+]?[0-9][0-9_]*\.[0-9_]*|\.[0-9][0-9_]*)([eE][-+][0-9]+)?$").ok());
    let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
    if !unsigned.starts_with(|c: char| c.is_ascii_digit() || c == '.') {
        return None;
    }
    let digits = unsigned.replace('_', "");
    let sign = if text.starts_with('-') { -1 } else { 1 };
    if digits.contains('.') {
        let value: f64 = text.replace('_', "").parse().ok()?;
        return (value.is_finite() && FLOAT.as_ref()?.is_match(text)).then_some(Raw::Float(value));
    }
    if digits.contains(['-', '+']) {
        return None;
    }
    let value = match digits.as_bytes() {
        [b'0', b'x', ..] => i64::from_str_radix(&digits[2..], 16).ok()?,
        [b'0', b'b', ..] => i64::from_str_radix(&digits[2..], 2).ok()?,
        [b'0', ..] => i64::from_str_radix(&digits, 8).ok()?,
        // `1:30` is 90.
        _ => {
            let mut parts = digits.split(':');
            let first: i64 = parts.next()?.parse().ok()?;
            parts.try_fold(first, |sum, part| {
                let sixtieths = part.parse().ok().filter(|&value: &i64| value < 60 && part.len() <= 2)?;
                sum.checked_mul(60)?.checked_add(sixtieths)
            })?
        }
    };
    Some(Raw::Int(sign * value))
}
