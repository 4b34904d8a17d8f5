//! YAML as a tree that keeps each value's line and spelling, with aliases and merge keys resolved.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;
use serde_saphyr::granit_parser::{ErrorKind, Event, Parser, ScalarStyle, ScanError, StrInput, Tag};

use super::error::Fault;

const MAX_DEPTH: usize = 32;
const MAX_KEY_BYTES: usize = 320;
/// Each value weighs its text and [`VALUE_WEIGHT`] more, as often as aliases repeat it.
const MAX_WEIGHT: usize = 32 << 20;
const VALUE_WEIGHT: usize = 32;

#[derive(Clone, Debug)]
pub(super) struct Node {
    pub line: usize,
    pub shape: Shape,
}

#[derive(Clone, Debug)]
pub(super) enum Shape {
    /// Unquoted, so what it means depends on the field: `1.30` is a number or text.
    Plain(String),
    Quoted(String),
    List(Vec<Node>),
    Map(Vec<Entry>),
}

#[derive(Clone, Debug)]
pub(super) struct Entry {
    pub key: String,
    pub line: usize,
    pub value: Node,
}

impl Node {
    pub fn is_null(&self) -> bool {
        matches!(&self.shape, Shape::Plain(text) if ["", "null", "Null", "NULL"].contains(&text.as_str()))
    }

    pub fn text(&self) -> Option<&str> {
        match &self.shape {
            Shape::Plain(text) | Shape::Quoted(text) => Some(text),
            Shape::List(_) | Shape::Map(_) => None,
        }
    }

    pub fn entries(&self) -> &[Entry] {
        if let Shape::Map(entries) = &self.shape { entries } else { &[] }
    }

    pub fn items(&self) -> &[Node] {
        if let Shape::List(items) = &self.shape { items } else { &[] }
    }

    pub fn get(&self, key: &str) -> Option<&Node> {
        self.entries().iter().find(|entry| entry.key == key).map(|entry| &entry.value)
    }

    pub fn get_mut(&mut self, key: &str) -> Option<&mut Node> {
        let Shape::Map(entries) = &mut self.shape else { return None };
        entries.iter_mut().find(|entry| entry.key == key).map(|entry| &mut entry.value)
    }

    /// A tree from no file: its lines are 0.
    pub fn from_json(value: Value) -> Self {
        let entry = |(key, value)| Entry { key, line: 0, value: Self::from_json(value) };
        let shape = match value {
            Value::String(text) => Shape::Quoted(text),
            Value::Array(items) => Shape::List(items.into_iter().map(Self::from_json).collect()),
            Value::Object(fields) => Shape::Map(fields.into_iter().map(entry).collect()),
            other => Shape::Plain(other.to_string()),
        };
        Self { line: 0, shape }
    }

    fn children(&self) -> impl Iterator<Item = &Node> {
        self.items().iter().chain(self.entries().iter().map(|entry| &entry.value))
    }

    fn height(&self) -> usize {
        self.children().map(|child| child.height() + 1).max().unwrap_or(0)
    }

    fn weight(&self) -> usize {
        let keys: usize = self.entries().iter().map(|entry| entry.key.len()).sum();
        VALUE_WEIGHT + keys + self.text().map_or(0, str::len) + self.children().map(Self::weight).sum::<usize>()
    }
}

/// The file's one document, or `None` if it holds only comments.
pub(super) fn read(text: &str, lossy: bool) -> Result<Option<Node>, Fault> {
    let mut reader = Reader { parser: Parser::new_from_str(text), anchors: BTreeMap::new(), weight: 0, lossy };
    let mut document = None;
    while let Some(node) = reader.node(0)? {
        if !node.is_null() {
            let line = node.line;
            if document.replace(node).is_some() {
                return Err(Fault::at(line, "a second YAML document starts here", "keep one cluster in each file"));
            }
        }
    }
    Ok(document)
}

struct Reader<'a> {
    parser: Parser<'a, StrInput<'a>>,
    anchors: BTreeMap<usize, Node>,
    weight: usize,
    lossy: bool,
}

impl Reader<'_> {
    /// The next value, or `None` at the end of the list, map or file.
    fn node(&mut self, depth: usize) -> Result<Option<Node>, Fault> {
        loop {
            let Some(next) = self.parser.next() else { return Ok(None) };
            let (event, span) = next.map_err(syntax)?;
            let (line, anchor) = (span.start.line(), event.anchor_id());
            let is_text = tagged_as_text(event.tag(), line)?;
            let shape = match event {
                Event::Scalar { value, style, .. } => {
                    self.scalar(&value, matches!(style, ScalarStyle::Plain { .. }) && !is_text, line)?
                }
                Event::SequenceStart { .. } => self.list(deeper(depth, 1, line)?)?,
                Event::MappingStart { .. } => self.map(deeper(depth, 1, line)?)?,
                Event::Alias { anchor_id, .. } => return self.alias(anchor_id, depth, line).map(Some),
                Event::SequenceEnd { .. } | Event::MappingEnd { .. } => return Ok(None),
                _ => continue,
            };
            let node = Node { line, shape };
            self.charge(VALUE_WEIGHT + node.text().map_or(0, str::len), line)?;
            if let Some(anchor) = anchor {
                self.charge(node.weight(), line)?;
                self.anchors.insert(anchor, node.clone());
            }
            return Ok(Some(node));
        }
    }

    fn scalar(&self, text: &str, plain: bool, line: usize) -> Result<Shape, Fault> {
        if self.lossy && text.contains(char::REPLACEMENT_CHARACTER) {
            return Err(Fault::at(line, "this line is not UTF-8", "save the file as UTF-8"));
        }
        if !plain {
            return Ok(Shape::Quoted(text.to_owned()));
        }
        let text = text.trim_matches(|character: char| character.is_whitespace() || character == '\u{200b}');
        if text.starts_with(['“', '”', '„', '‘', '’']) {
            return Err(Fault::at(line, "YAML does not take curly quotes as quotes", "use straight ones: \" or '"));
        }
        // The parser spells a value that was left out as `~`, too.
        Ok(Shape::Plain(if text == "~" { String::new() } else { text.to_owned() }))
    }

    fn list(&mut self, depth: usize) -> Result<Shape, Fault> {
        std::iter::from_fn(|| self.node(depth).transpose()).collect::<Result<_, _>>().map(Shape::List)
    }

    fn map(&mut self, depth: usize) -> Result<Shape, Fault> {
        let (mut entries, mut inherited) = (Vec::new(), Vec::new());
        while let Some(key) = self.node(depth)? {
            let Some(value) = self.node(depth)? else { break };
            let line = key.line;
            match key.shape {
                Shape::Plain(key) if key == "<<" => inherited.extend(merged_entries(value)?),
                Shape::Plain(key) | Shape::Quoted(key) if key.len() <= MAX_KEY_BYTES => {
                    entries.push(Entry { key, line, value });
                }
                _ => {
                    let message = format!("a key must be text of at most {MAX_KEY_BYTES} bytes");
                    return Err(Fault::at(line, message, "write `name: value`; templates such as {{ }} are not run"));
                }
            }
        }
        refuse_duplicates(&entries)?;
        let mut keys: BTreeSet<String> = entries.iter().map(|entry| entry.key.clone()).collect();
        entries.extend(inherited.into_iter().filter(|entry| keys.insert(entry.key.clone())));
        Ok(Shape::Map(entries))
    }

    fn alias(&mut self, anchor: usize, depth: usize, line: usize) -> Result<Node, Fault> {
        let circular = || Fault::at(line, "this alias is inside the value that it names", "write the value out");
        let node = self.anchors.get(&anchor).ok_or_else(circular)?.clone();
        deeper(depth, node.height(), line)?;
        self.charge(node.weight(), line)?;
        Ok(node)
    }

    fn charge(&mut self, weight: usize, line: usize) -> Result<(), Fault> {
        self.weight += weight;
        if self.weight > MAX_WEIGHT {
            let message = format!("the file's values, with aliases written out, exceed {} MiB", MAX_WEIGHT >> 20);
            return Err(Fault::at(line, message, "use fewer values, and no aliases of aliases"));
        }
        Ok(())
    }
}

fn deeper(depth: usize, levels: usize, line: usize) -> Result<usize, Fault> {
    if depth + levels > MAX_DEPTH { Err(too_deep(line)) } else { Ok(depth + levels) }
}

fn too_deep(line: usize) -> Fault {
    Fault::at(line, format!("values are nested more than {MAX_DEPTH} levels deep"), "check the brackets and indents")
}

fn tagged_as_text(tag: Option<&Tag>, line: usize) -> Result<bool, Fault> {
    let Some(tag) = tag else { return Ok(false) };
    match tag.core_suffix() {
        Some(suffix) => Ok(suffix == "str"),
        None => Err(Fault::at(line, "YAML tags are not supported", "quote a value that starts with `!`")),
    }
}

fn merged_entries(value: Node) -> Result<Vec<Entry>, Fault> {
    let sources = if let Shape::List(items) = value.shape { items } else { vec![value] };
    let mut merged = Vec::new();
    for source in sources {
        let Shape::Map(entries) = source.shape else {
            return Err(Fault::at(source.line, "`<<` merges only maps", "write `<<: *name`, naming a map's anchor"));
        };
        merged.extend(entries);
    }
    Ok(merged)
}

pub(super) fn refuse_duplicates(entries: &[Entry]) -> Result<(), Fault> {
    let mut lines = BTreeMap::new();
    for Entry { key, line, .. } in entries {
        if let Some(first) = lines.insert(key, line) {
            let fix = if key == "name" { "remove one, or start a new host with `- `" } else { "keep only one" };
            return Err(Fault::at(*line, format!("`{key}` is written twice, first on line {first}"), fix));
        }
    }
    Ok(())
}

fn syntax(error: ScanError) -> Fault {
    let line = error.marker().line();
    let fix = match error.kind() {
        ErrorKind::RecursionLimitExceeded => return too_deep(line),
        ErrorKind::UnknownAnchor => "define the anchor with `&` further up, or quote a value that starts with `*`",
        ErrorKind::UnclosedQuotedScalar | ErrorKind::InvalidQuotedScalarIndent => {
            "close the quote that opens on or above this line"
        }
        ErrorKind::UnknownQuotedScalarEscape | ErrorKind::InvalidQuotedScalarHexEscape => {
            "put text with backslashes in single quotes"
        }
        ErrorKind::UnclosedFlowCollection { .. }
        | ErrorKind::MismatchedFlowCollectionEnd { .. }
        | ErrorKind::ExpectedFlowMappingSeparator
        | ErrorKind::ExpectedFlowSequenceSeparator => "close each [ and {, and put commas between their items",
        _ => "check this line and the one above: line up the indents, put a space after `:`, and quote text with `: `",
    };
    Fault::at(line, format!("this is not valid YAML: {}", error.info()), fix)
}
