//! Lays a partial file over a whole spec: maps merge by key, hosts by name, and anything else is replaced.

use super::error::Fault;
use super::fields::{is_free_map, nearest};
use super::parse::host_name;
use super::tree::{Entry, Node, Shape};

pub(super) fn lay_over(base: &mut Node, mut top: Node) -> Result<(), Fault> {
    if let (Some(Shape::List(hosts)), Some(Shape::List(changes))) =
        (base.get_mut("hosts").map(|node| &mut node.shape), top.get_mut("hosts").map(|node| &mut node.shape))
    {
        merge_hosts(hosts, std::mem::take(changes))?;
        *changes = std::mem::take(hosts);
    }
    merge(base, top, false);
    Ok(())
}

fn merge_hosts(hosts: &mut Vec<Node>, changes: Vec<Node>) -> Result<(), Fault> {
    let mut unmatched: Vec<Option<String>> = hosts.iter().map(host_name).collect();
    for change in changes {
        let name = host_name(&change);
        match (unmatched.iter().position(|known| known.is_some() && *known == name), name) {
            (Some(index), _) => {
                // A second entry of this name stays a second host, for the checks to report.
                unmatched[index] = None;
                merge(&mut hosts[index], change, false);
            }
            (None, Some(name)) if change.get("roles").is_none() => {
                let known: Vec<&str> = unmatched.iter().flatten().map(String::as_str).collect();
                let guess = nearest(&name, &known).map(|known| format!("did you mean `{known}`? If not, "));
                return Err(Fault::at(
                    change.line,
                    format!("host {name} is not in the inventory, or is listed twice here"),
                    format!("{}give a new host its `roles`", guess.unwrap_or_default()),
                ));
            }
            (None, _) => hosts.push(change),
        }
    }
    Ok(())
}

/// `free` is set in maps with the user's own keys, where `{}` clears and an empty value is a value.
fn merge(base: &mut Node, top: Node, free: bool) {
    match (&mut base.shape, top.shape) {
        (Shape::Map(entries), Shape::Map(changes)) if !(free && changes.is_empty()) => {
            let inherited = entries.len();
            for Entry { key, line, value } in changes {
                match entries[..inherited].iter_mut().find(|entry| entry.key == key) {
                    Some(_) if value.is_null() && !free => {}
                    Some(entry) => merge(&mut entry.value, value, free || is_free_map(&key)),
                    None => entries.push(Entry { key, line, value }),
                }
            }
        }
        (old, new) => *old = new,
    }
    base.line = top.line;
}
