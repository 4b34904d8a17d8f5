//! Host patterns: `node[01:12].example:2222`.

use std::net::Ipv6Addr;

use crate::error::{InventoryError, Place, Result, quoted};
use crate::limits;

const LETTERS: &str = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";

pub fn too_many_hosts(place: &Place) -> InventoryError {
    place.error(format!("more hosts than the limit of {}", limits::HOSTS), "check the ends of the host ranges")
}

/// The names that a pattern stands for, and its port.
pub fn expand(pattern: &str, place: &Place) -> Result<(Vec<String>, Option<u16>)> {
    if pattern.is_empty() || pattern.len() > limits::HOST_PATTERN_BYTES {
        let message = format!("a host's name is empty, or longer than the limit of {}", limits::HOST_PATTERN_BYTES);
        return Err(place.error(message, "start the line with the host's name"));
    }
    let (mut rest, port) = split_port(pattern);
    if rest.ends_with(':') && rest.parse::<Ipv6Addr>().is_err() {
        return Err(place.error(format!("{} ends in a colon", quoted(pattern)), "remove the colon, or add a port"));
    }
    let mut names = vec![String::new()];
    while let Some((head, tail)) = rest.split_once('[') {
        let invalid = || {
            let fix = "write it as [1:5], [01:10], [a:f] or [1:9:2], the lower end first";
            place.error(format!("{} has an invalid range", quoted(pattern)), fix)
        };
        let (range, tail) = tail.split_once(']').ok_or_else(invalid)?;
        let items: Vec<String> = items(range).ok_or_else(invalid)?.take(limits::HOSTS + 1).collect();
        if names.len() * items.len() > limits::HOSTS {
            return Err(too_many_hosts(place));
        }
        names = names.iter().flat_map(|name| items.iter().map(move |item| format!("{name}{head}{item}"))).collect();
        rest = tail;
    }
    names.iter_mut().for_each(|name| name.push_str(rest));
    Ok((names, port))
}

fn split_port(pattern: &str) -> (&str, Option<u16>) {
    let split = pattern.rsplit_once(':').and_then(|(host, port)| Some((host, port.parse().ok()?)));
    let Some((host, port)) = split else { return (pattern, None) };
    let bracketed = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
    if let Some(address) = bracketed.filter(|address| address.parse::<std::net::IpAddr>().is_ok()) {
        return (address, Some(port));
    }
    // Another colon outside the ranges makes it an IPv6 address. Nor does Ansible see a port after a range like [:3].
    if host.contains("[:") || host.split(['[', ']']).step_by(2).any(|part| part.contains(':')) {
        (pattern, None)
    } else {
        (host, Some(port))
    }
}

fn items(range: &str) -> Option<Box<dyn Iterator<Item = String>>> {
    let (first, last, step) = match range.split(':').collect::<Vec<_>>()[..] {
        [first, last] => (first, last, 1),
        [first, last, step] => (first, last, step.parse().ok().filter(|&step: &usize| step > 0)?),
        _ => return None,
    };
    let letter = |bound: &str| LETTERS.find(bound).filter(|_| bound.len() == 1);
    if let (Some(first), Some(last)) = (letter(first), letter(last)) {
        let letters = LETTERS.get(first..=last).filter(|letters| !letters.is_empty())?;
        return Some(Box::new(letters.chars().step_by(step).map(String::from)));
    }
    let width = if first.len() > 1 && first.starts_with('0') { first.len() } else { 0 };
    let (from, to): (u128, u128) = (if first.is_empty() { 0 } else { first.parse().ok()? }, last.parse().ok()?);
    let valid = from <= to && (width == 0 || width == last.len());
    valid.then(|| Box::new((from..=to).step_by(step).map(move |number| format!("{number:0width$}"))) as Box<_>)
}
