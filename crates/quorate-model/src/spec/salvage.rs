//! Drops the faulty parts of a file, for commands that only look at the cluster.

use serde::Deserialize;

use super::tree::{Entry, Node, Shape};
use super::typed::Field;
use crate::spec::Spec;
use crate::spec::waiver::Waiver;

/// Without one of these, a login could reach another machine.
const ESSENTIAL: [&str; 7] = ["apiVersion", "name", "ssh", "hosts", "roles", "address", "advertise"];

pub(super) fn drop_faulty(root: &mut Node) {
    let is_valid = |entry: Entry| Spec::deserialize(Field { name: "", node: &map(vec![entry]) }).is_ok();
    retain(root, |_, entry| is_valid(entry));
    let Some(Shape::List(hosts)) = root.get_mut("hosts").map(|hosts| &mut hosts.shape) else { return };
    for host in hosts {
        retain(host, |essential, entry| {
            let hosts = Shape::List(vec![map(essential.iter().cloned().chain([entry]).collect())]);
            is_valid(Entry { key: "hosts".to_owned(), line: 0, value: Node { line: 0, shape: hosts } })
        });
    }
}

fn retain(node: &mut Node, is_valid: impl Fn(&[Entry], Entry) -> bool) {
    if let Some(Shape::List(codes)) = node.get_mut("waive").map(|codes| &mut codes.shape) {
        codes.retain(|code| code.text().is_some_and(|code| code.parse::<Waiver>().is_ok()));
    }
    let Shape::Map(entries) = &mut node.shape else { return };
    let is_essential = |entry: &Entry| ESSENTIAL.contains(&entry.key.as_str());
    let essential: Vec<Entry> = entries.iter().filter(|entry| is_essential(entry)).cloned().collect();
    entries.retain(|entry| is_essential(entry) || is_valid(&essential, entry.clone()));
}

fn map(entries: Vec<Entry>) -> Node {
    Node { line: 0, shape: Shape::Map(entries) }
}
