//! Who reaches whom, for when some path between hosts fails.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use quorate_model::base::{NodeName, counted, names};
use quorate_model::rpc::Verdict;
use quorate_planner::diagnose::probe::{Path, Results};

use super::style::{Style, Tone, shortened};
use crate::output::document::FailedPath;

const MOST_HOSTS: usize = 6;
const WIDEST_CELL: usize = 9;

fn failure(verdict: &Verdict) -> Option<&'static str> {
    match verdict {
        Verdict::NotConnected { .. } | Verdict::WrongHost(_) => Some("blocked"),
        Verdict::LargePacketsLost { .. } => Some("large-packets-lost"),
        _ => None,
    }
}

fn failed(results: &Results) -> impl Iterator<Item = (&Path, &'static str)> {
    let between_hosts = results.iter().filter(|(path, _)| path.from != path.to);
    between_hosts.filter_map(|(path, dialled)| Some((path, failure(&dialled.verdict)?)))
}

/// The paths that fail.
pub fn json(results: &Results) -> Vec<FailedPath> {
    let entry = |(path, result): (&Path, _)| FailedPath {
        from: path.from.clone(),
        to: path.to.clone(),
        port: path.port(),
        result,
    };
    failed(results).map(entry).collect()
}

/// Empty while every path works. In a large cluster, it has the hosts with the most failures.
pub fn text(results: &Results, style: Style) -> String {
    if failed(results).next().is_none() {
        return String::new();
    }
    let mut failures: BTreeMap<&NodeName, usize> =
        results.keys().flat_map(|path| [(&path.from, 0), (&path.to, 0)]).collect();
    for end in failed(results).flat_map(|(path, _)| [&path.from, &path.to]) {
        *failures.entry(end).or_default() += 1;
    }
    let mut hosts: Vec<&NodeName> = failures.keys().copied().collect();
    hosts.sort_by_key(|host| Reverse(failures[host]));
    let rest = hosts.split_off(hosts.len().min(MOST_HOSTS));
    hosts.sort();

    let names: Vec<String> = hosts.iter().map(|host| shortened(host.as_str(), WIDEST_CELL)).collect();
    let header: Vec<&str> = ["FROM \\ TO"].into_iter().chain(names.iter().map(String::as_str)).collect();
    let row = |from: &&NodeName| {
        [(from.to_string(), Tone::Plain)].into_iter().chain(hosts.iter().map(|to| cell(results, from, to))).collect()
    };
    let mut text = style.line("Who reaches whom, with the ports that fail:");
    text += &style.table(&header, &hosts.iter().map(row).collect::<Vec<_>>(), &[]);
    if !rest.is_empty() {
        let troubled = rest.iter().filter(|host| failures[*host] > 0).count();
        text += &style.line(&format!("Not shown: {}, {troubled} with a path that fails.", counted(rest.len(), "host")));
    }
    text
}

fn cell(results: &Results, from: &NodeName, to: &NodeName) -> (String, Tone) {
    let tried = results.iter().filter(|(path, _)| from != to && path.from == *from && path.to == *to);
    let tried: Vec<(u16, Option<&str>)> =
        tried.map(|(path, dialled)| (path.port(), failure(&dialled.verdict))).collect();
    let blocked: BTreeSet<u16> =
        tried.iter().filter(|(_, how)| *how == Some("blocked")).map(|(port, _)| *port).collect();
    let ports = names::joined(&blocked);
    match blocked.first() {
        _ if tried.is_empty() => ("-".to_owned(), Tone::Plain),
        None if tried.iter().all(|(_, how)| how.is_none()) => ("ok".to_owned(), Tone::Good),
        None => ("MTU".to_owned(), Tone::Bad),
        Some(_) if blocked.len() > 1 && tried.iter().all(|(port, _)| blocked.contains(port)) => {
            ("all".to_owned(), Tone::Bad)
        }
        Some(first) if ports.len() > WIDEST_CELL => (format!("{first}+{}", blocked.len() - 1), Tone::Bad),
        Some(_) => (ports, Tone::Bad),
    }
}
