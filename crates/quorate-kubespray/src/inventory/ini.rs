//! Inventories in INI form.

use std::collections::HashSet;

use quorate_model::base::{Code, names};

use super::{GroupId, Inventory, UNGROUPED};
use crate::error::{Place, Result, quoted};
use crate::python;
use crate::value::{Entry, Raw, Source};

#[derive(Clone, Copy, PartialEq)]
enum Section {
    Hosts,
    Children,
    Vars,
}

pub fn parse(inventory: &mut Inventory, text: &str, source: &Source) -> Result<()> {
    let (mut group, mut section) = (UNGROUPED, Section::Hosts);
    let known_before = inventory.groups.len();
    let mut declared = HashSet::new();
    let mut mentioned: Vec<(GroupId, Section, Place)> = Vec::new();
    for (index, line) in text.lines().enumerate() {
        let (line, place) = (line.trim(), source.place.at(index + 1));
        if line.is_empty() || line.starts_with(['#', ';']) {
            continue;
        }
        if let Some((name, kind)) = header(line, &place)? {
            (group, section) = (inventory.add_group(name, &place)?, kind);
            if kind == Section::Vars {
                mentioned.push((group, kind, place));
            } else if declared.insert(group) && group >= known_before {
                inventory.groups[group].place = place;
            }
            continue;
        }
        let source = Source { place: place.clone(), ..*source };
        match section {
            Section::Hosts => host_line(inventory, group, line, &source)?,
            Section::Vars => variable_line(inventory, group, line, &source)?,
            Section::Children => {
                let name = line.split('#').next().unwrap_or_default().trim();
                if name.contains(|c: char| c.is_whitespace() || c == ':') {
                    let fix = "list hosts under [GROUP], and only groups under [GROUP:children]";
                    return Err(place.error("expected the name of a group", fix));
                }
                let child = inventory.add_group(name, &place)?;
                inventory.add_child(group, child, &place)?;
                mentioned.push((child, section, place));
            }
        }
    }
    match mentioned.iter().find(|(group, ..)| *group >= known_before && !declared.contains(group)) {
        None => Ok(()),
        Some((group, section, place)) => {
            let name = &inventory.groups[*group].name;
            Err(if *section == Section::Children && inventory.host_id(name).is_some() {
                let message = format!("{} is a host, and `:children` lists groups", quoted(name));
                place.error(message, "move it to a section without `:children`")
            } else {
                let fix = "correct the name, or add a section for the group, which may be empty";
                place.error(format!("there is no group {}", quoted(name)), fix)
            })
        }
    }
}

fn header<'a>(line: &'a str, place: &Place) -> Result<Option<(&'a str, Section)>> {
    let Some(inner) = line.strip_prefix('[') else { return Ok(None) };
    let invalid = || place.error("invalid section", "write [GROUP], [GROUP:children] or [GROUP:vars]");
    let (inner, rest) = inner.split_once(']').ok_or_else(invalid)?;
    if !matches!(rest.trim_start().chars().next(), None | Some('#' | ';')) {
        // A host may start with a range or a bracketed address.
        return if inner.contains([':', '.']) { Ok(None) } else { Err(invalid()) };
    }
    let (name, section) = match inner.split_once(':').map(|(name, kind)| (name, kind.trim())) {
        None => (inner, Section::Hosts),
        Some((name, "hosts")) => (name, Section::Hosts),
        Some((name, "children")) => (name, Section::Children),
        Some((name, "vars")) => (name, Section::Vars),
        Some(_) => return Err(invalid()),
    };
    let name = name.trim();
    if name.is_empty() || name.contains(char::is_whitespace) { Err(invalid()) } else { Ok(Some((name, section))) }
}

fn entry(key: &str, text: &str, place: &Place) -> Entry {
    Entry {
        key: key.to_owned(),
        line: place.line,
        value: python::literal(text).unwrap_or_else(|| Raw::Text(text.into())),
    }
}

fn variable_line(inventory: &mut Inventory, group: GroupId, line: &str, source: &Source) -> Result<()> {
    let place = &source.place;
    let (key, text) = line.split_once('=').ok_or_else(|| {
        place.error("expected NAME=VALUE", "in a [GROUP:vars] section write one NAME=VALUE on each line")
    })?;
    let entry = entry(key.trim(), text.trim(), place);
    let has_comment = [" #", "\t#", " ;", "\t;"].iter().any(|start| text.contains(start));
    if has_comment && matches!(&entry.value, Raw::Text(kept) if kept == text.trim()) {
        let message = format!("the comment after {} at {place} is part of its value", quoted(&entry.key));
        inventory.mistakes.note(Code::CommentInValue, message, "move the comment to a line of its own");
    }
    inventory.set_on_group(group, source.variable(entry))
}

fn host_line(inventory: &mut Inventory, group: GroupId, line: &str, source: &Source) -> Result<()> {
    let place = &source.place;
    let (words, comment) = split(line).ok_or_else(|| place.error("a quote is not closed", "close the quote"))?;
    let mut words = words.into_iter();
    let continues = |word: &String| word.starts_with('=');
    let pattern = words.next().unwrap_or_default();
    if pattern.contains('=') || words.as_slice().first().is_some_and(continues) {
        let fix = "put it after a host's name on the same line, or under [GROUP:vars]";
        return Err(place.error("a variable stands where a host's name should", fix));
    }
    let mut entries = Vec::new();
    while let Some(mut word) = words.next() {
        // Stray spaces around `=`.
        if !word.contains('=') && words.as_slice().first().is_some_and(continues) {
            word.extend(words.next());
        }
        let lacks_value = word.find('=').is_some_and(|at| at + 1 == word.len());
        if let [next, after @ ..] = words.as_slice()
            && lacks_value
            && !next.contains('=')
            && !after.first().is_some_and(continues)
        {
            word.extend(words.next());
        }
        // The word may be part of a password, so it is not quoted back.
        let (key, text) = word.split_once('=').ok_or_else(|| {
            let fix = "quote a value that holds spaces, and give each host a line of its own";
            place.error(format!("expected NAME=VALUE after the host {}", quoted(&pattern)), fix)
        })?;
        entries.push(entry(key, text, place));
    }
    let is_setting = |key: &&str| {
        key.starts_with("ansible_")
            || ["ip", "access_ip", "ip6", "access_ip6", "node_labels", "node_taints"].contains(key)
    };
    let hidden = comment.split([' ', '\t', '#']).filter_map(|word| Some(word.split_once('=')?.0)).filter(is_setting);
    let hidden: Vec<_> =
        hidden.take(8).filter(|key| entries.iter().all(|entry| entry.key != *key)).map(quoted).collect();
    if !hidden.is_empty() {
        let message = format!("the `#` at {place} hides {} of {}", names::list(hidden), quoted(&pattern));
        inventory.mistakes.note(
            Code::SettingInComment,
            message,
            "remove the `#` to use the setting, or delete the comment",
        );
    }
    inventory.add_hosts(group, &pattern, entries, source)
}

/// Words and the comment, as Python's `shlex` finds them: unlike in a shell, `#` starts a comment inside a word too.
fn split(line: &str) -> Option<(Vec<String>, &str)> {
    let (mut words, mut word) = (Vec::new(), None::<String>);
    let mut chars = line.chars();
    while let Some(c) = chars.next() {
        match c {
            '#' => break,
            '\\' => word.get_or_insert_default().push(chars.next()?),
            '"' | '\'' => {
                let word = word.get_or_insert_default();
                loop {
                    match chars.next()? {
                        end if end == c => break,
                        '\\' if c == '"' => match chars.next()? {
                            escaped @ ('"' | '\\') => word.push(escaped),
                            other => word.extend(['\\', other]),
                        },
                        other => word.push(other),
                    }
                }
            }
            _ if c.is_whitespace() => words.extend(word.take()),
            _ => word.get_or_insert_default().push(c),
        }
    }
    words.extend(word);
    Some((words, chars.as_str()))
}
