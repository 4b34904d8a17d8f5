//! Reads a cluster file, whole or partial.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::error::{Fault, SpecError};
use super::fields::COMPONENTS;
use super::model::{API_VERSION, Spec};
use super::origin::{Origin, Origins};
use super::tree::{self, Node, Shape};
use super::typed::Field;
use super::{overlay, text, write};
use crate::base::NodeName;
use crate::base::text::Decoded;

pub const MAX_BYTES: usize = 8 << 20;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Loaded {
    pub spec: Spec,
    pub origins: Origins,
}

/// What becomes of a file with a fault in a part that no login depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Faults {
    Refuse,
    Drop,
}

pub fn parse(file_name: &str, bytes: &[u8]) -> Result<Loaded, SpecError> {
    parse_with(None, file_name, bytes, Faults::Refuse)
}

/// Lays a file that needs no `apiVersion`, `name` or `hosts` over `base`. Maps merge by key and hosts by name.
pub fn parse_over(base: Loaded, file_name: &str, bytes: &[u8]) -> Result<Loaded, SpecError> {
    parse_with(Some(base), file_name, bytes, Faults::Refuse)
}

pub fn parse_with(base: Option<Loaded>, file_name: &str, bytes: &[u8], faults: Faults) -> Result<Loaded, SpecError> {
    read(file_name, bytes, |mut root| {
        root.iter_mut().filter(|_| faults == Faults::Drop).for_each(super::salvage::drop_faulty);
        match &base {
            None => whole(file_name, root),
            Some(base) => partial(base, file_name, root),
        }
    })
}

fn whole(file_name: &str, root: Option<Node>) -> Result<Loaded, Fault> {
    let root = root.ok_or_else(|| Fault::new("the file is empty", "write one with `quorate init HOST...`"))?;
    let spec = Spec::deserialize(Field { name: "", node: &root })?;
    require_fields(&spec)?;
    Ok(Loaded { spec, origins: origins(file_name, &root) })
}

fn partial(base: &Loaded, file_name: &str, top: Option<Node>) -> Result<Loaded, Fault> {
    let Some(top) = top else { return Ok(base.clone()) };
    let mut root = Node::from_json(write::tidy(&base.spec));
    overlay::lay_over(&mut root, top.clone())?;
    let spec = Spec::deserialize(Field { name: "", node: &root })?;
    let mut merged = base.origins.clone();
    merged.0.extend(origins(file_name, &top).0);
    Ok(Loaded { spec, origins: merged })
}

fn read(
    file_name: &str,
    bytes: &[u8],
    load: impl Fn(Option<Node>) -> Result<Loaded, Fault>,
) -> Result<Loaded, SpecError> {
    if bytes.len() > MAX_BYTES {
        let message = format!("the file is larger than {} MiB, the limit for a cluster file", MAX_BYTES >> 20);
        return Err(SpecError::new(file_name, message, "check that this is the right file"));
    }
    let Decoded { text, bad_line } = text::decode(bytes).map_err(|fault| fault.in_file(file_name, ""))?;
    if text.starts_with("```") {
        let fault = Fault::at(1, "this is a Markdown code fence, not YAML", "delete the lines that start with ```");
        return Err(fault.in_file(file_name, &text));
    }
    // Another encoding is harmless in a comment, and nowhere else.
    let load = |text: &str| load(tree::read(text, bad_line.is_some())?.map(prepare).transpose()?);
    let loaded = load(&text).or_else(|fault| match text::first_tab(&text) {
        Some(line) => at_any_tab_width(&text, line, load),
        None => Err(fault),
    });
    loaded.map_err(|fault| fault.in_file(file_name, &text))
}

/// YAML forbids indenting with tabs, since their width is unknown. Here they do when only one reading is valid.
fn at_any_tab_width(text: &str, line: usize, load: impl Fn(&str) -> Result<Loaded, Fault>) -> Result<Loaded, Fault> {
    let [first, others @ ..] = [2, 4, 8].map(|width| load(&text::expand_tabs(text, width)));
    let ambiguous = || Fault::at(line, "the file's meaning depends on how wide a tab is", "indent with spaces");
    let mut best = first;
    for other in others {
        best = match (best, other) {
            (Ok(one), Ok(other)) if one.spec != other.spec => return Err(ambiguous()),
            (Err(_), Ok(other)) => Ok(other),
            (best, _) => best,
        };
    }
    best
}

/// Checks what kind of file this is, drops the sections that only hold anchors, and takes the dashes off flags.
fn prepare(mut root: Node) -> Result<Node, Fault> {
    if let Some(node) = root.get("apiVersion").filter(|node| !node.is_null())
        && node.text() != Some(API_VERSION)
    {
        let message = format!("`apiVersion` is {:?}, and this Quorate reads {API_VERSION}", node.text().unwrap_or(""));
        let fix = format!("write `apiVersion: {API_VERSION}`, or name the right file with -f");
        return Err(Fault::at(node.line, message, fix));
    }
    if root.get("all").or(root.get("kube_control_plane")).is_some() {
        return Err(Fault::new("this looks like an Ansible inventory", "pass it with -i instead of -f"));
    }
    if let Shape::Map(entries) = &mut root.shape {
        entries.retain(|entry| !entry.key.starts_with("x-"));
    }
    take_dashes_off(&mut root)?;
    if let Some(Shape::Map(groups)) = root.get_mut("groups").map(|groups| &mut groups.shape) {
        groups.iter_mut().try_for_each(|group| take_dashes_off(&mut group.value))?;
    }
    if let Some(Shape::List(hosts)) = root.get_mut("hosts").map(|hosts| &mut hosts.shape) {
        hosts.iter_mut().try_for_each(take_dashes_off)?;
    }
    // A name's own error would only get the line of its host.
    let hosts = root.get("hosts").map_or(&[][..], Node::items);
    for name in hosts.iter().filter_map(|host| host.get("name")).filter(|name| !name.is_null()) {
        Option::<NodeName>::deserialize(Field { name: "name", node: name })?;
    }
    Ok(root)
}

fn take_dashes_off(section: &mut Node) -> Result<(), Fault> {
    for component in COMPONENTS {
        let args = section.get_mut(component).and_then(|section| section.get_mut("args"));
        if let Some(Shape::Map(flags)) = args.map(|args| &mut args.shape) {
            flags.iter_mut().for_each(|flag| flag.key = flag.key.trim_start_matches('-').to_owned());
            tree::refuse_duplicates(flags)?;
        }
    }
    Ok(())
}

fn require_fields(spec: &Spec) -> Result<(), Fault> {
    let (field, fix) = if spec.api_version.is_empty() {
        ("apiVersion", format!("start the file with `apiVersion: {API_VERSION}`"))
    } else if spec.name.is_empty() {
        ("name", "name the cluster, as in `name: prod`".to_owned())
    } else if spec.hosts.is_empty() {
        ("hosts", "list them, as in `hosts: [{name: n1, roles: [control-plane, etcd, worker]}]`".to_owned())
    } else {
        return Ok(());
    };
    Err(Fault::new(format!("`{field}` is missing or empty"), fix))
}

pub(super) fn host_name(host: &Node) -> Option<String> {
    host.get("name")?.text()?.parse::<NodeName>().ok().map(String::from)
}

fn origins(file: &str, root: &Node) -> Origins {
    let mut origins = Origins::default();
    record(&mut origins, file, "", &[], root);
    let mut counts = BTreeMap::new();
    for host in root.get("hosts").map_or(&[][..], Node::items) {
        let Some(name) = host_name(host) else { continue };
        let count = counts.entry(name.clone()).and_modify(|count| *count += 1).or_insert(1);
        // A repeated name is an error that points at each entry.
        let prefix = if *count == 1 { format!("hosts.{name}.") } else { format!("hosts.{name}#{count}.") };
        record(&mut origins, file, &prefix, &[], host);
    }
    origins
}

fn record(origins: &mut Origins, file: &str, prefix: &str, parents: &[&str], node: &Node) {
    /// As deep as `endpoint.virtualIp.kubeVip.services`: no message points further in.
    const DEPTH: usize = 4;
    /// From `apiServer.args.FLAG` on, a key means something with no value too.
    const DEPTH_OF_NAMES: usize = 3;
    for entry in node.entries() {
        let path = [parents, &[entry.key.as_str()]].concat();
        if path.len() < DEPTH_OF_NAMES && entry.value.is_null() && parents != ["labels"] {
            continue;
        }
        let key = path.join(".");
        origins.0.insert(format!("{prefix}{key}"), Origin { file: file.to_owned(), line: entry.line, key });
        if path.len() < DEPTH {
            record(origins, file, prefix, &path, &entry.value);
        }
    }
}
