//! Reads the deliberate differences from the manual, so that there is only one list of them.

use anyhow::{Context, Result, bail, ensure};

use crate::statements::{Differences, Side};

const MANUAL: &str = include_str!("../../../../docs/layout.md");
const HEADER: &str = "| Where | Only kubeadm | Only Quorate | Kubernetes | Why |";

/// Each code span in a side's cell is a difference at each place in the row's first cell.
pub fn differences(minor: u32) -> Result<Differences> {
    let rows = MANUAL.lines().skip_while(|line| *line != HEADER).skip(2).take_while(|line| line.starts_with('|'));
    let mut all = Differences::new();
    for row in rows {
        let cells: Vec<&str> = row.split('|').map(str::trim).collect();
        let ["", places, kubeadm, quorate, minors, why, ""] = cells[..] else { bail!("not five cells: {row}") };
        let items: Vec<_> = spans(kubeadm)
            .map(|item| (Side::Kubeadm, item))
            .chain(spans(quorate).map(|item| (Side::Quorate, item)))
            .collect();
        ensure!(spans(places).count() > 0 && !items.is_empty() && !why.is_empty(), "incomplete: {row}");
        if includes(minors, minor).with_context(|| format!("unclear versions: {row}"))? {
            for place in spans(places) {
                all.extend(items.iter().map(|&(side, item)| (side, place.to_owned(), item.to_owned())));
            }
        }
    }
    Ok(all)
}

fn spans(cell: &str) -> impl Iterator<Item = &str> {
    cell.split('`').skip(1).step_by(2)
}

/// Takes `all`, `1.31` or `1.29 to 1.30`.
fn includes(range: &str, minor: u32) -> Option<bool> {
    let number = |version: &str| version.strip_prefix("1.")?.parse::<u32>().ok();
    let (first, last) = range.split_once(" to ").unwrap_or((range, range));
    Some(range == "all" || (number(first)?..=number(last)?).contains(&minor))
}
