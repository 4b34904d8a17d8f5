//! Inventories in YAML or JSON form.

use quorate_model::base::Code;

use super::{GroupId, Inventory};
use crate::error::{Result, quoted};
use crate::value::{Entry, Raw, Source};

const SHAPE: &str = "a group holds `hosts`, `children` and `vars`, each a mapping (`node1:`, not `- node1`)";

pub fn parse(inventory: &mut Inventory, root: Raw, source: &Source) -> Result<()> {
    for entry in entries(root, "the inventory", 1, source)? {
        if entry.key == "plugin" && matches!(entry.value, Raw::Text(_)) {
            return Err(super::sources::dynamic(&source.place.at(entry.line)));
        }
        group(inventory, entry, source)?;
    }
    Ok(())
}

fn entries(value: Raw, what: &str, line: usize, source: &Source) -> Result<Vec<Entry>> {
    match value {
        Raw::Null => Ok(Vec::new()),
        Raw::Map(entries) => Ok(entries),
        _ => Err(source.place.at(line).error(format!("{what} is not a mapping"), SHAPE)),
    }
}

fn group(inventory: &mut Inventory, Entry { key, line, value }: Entry, source: &Source) -> Result<GroupId> {
    let id = inventory.add_group(key.trim(), &source.place.at(line))?;
    for Entry { key: section, line, value } in entries(value, &format!("the group {}", quoted(&key)), line, source)? {
        let what = format!("{} of the group {}", quoted(&section), quoted(&key));
        if !["hosts", "children", "vars"].contains(&section.as_str()) {
            let message = format!("{what} at {} is ignored", source.place.at(line));
            inventory.mistakes.note(Code::InventoryIgnored, message, "indent it under `hosts`, `children` or `vars`");
            continue;
        }
        let items = match value {
            Raw::Text(only) => vec![Entry { key: only, line, value: Raw::Null }],
            other => entries(other, &what, line, source)?,
        };
        for item in items {
            let place = source.place.at(item.line);
            match section.as_str() {
                "vars" => inventory.set_on_group(id, source.variable(item))?,
                "children" => {
                    let child = group(inventory, item, source)?;
                    inventory.add_child(id, child, &place)?;
                }
                _ => {
                    let variables = entries(item.value, &format!("the host {}", quoted(&item.key)), item.line, source)?;
                    inventory.add_hosts(id, item.key.trim(), variables, &Source { place, ..*source })?;
                }
            }
        }
    }
    Ok(id)
}
