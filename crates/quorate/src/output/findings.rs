//! Findings as people read them.

use quorate_model::base::{Code, Finding};

use super::style::{Style, Tone};

/// Errors come last, where the eye lands.
pub fn by_severity(findings: &[Finding], style: Style) -> String {
    let mut sorted = findings.to_vec();
    sorted.sort_by_key(Finding::is_error);
    sorted.iter().map(|finding| one(finding, style)).collect()
}

/// The causes in the given order, each with its symptoms set in under it.
pub fn by_cause(findings: &[Finding], style: Style) -> String {
    let mut groups: Vec<(&Finding, Vec<&Finding>)> = Vec::new();
    for finding in findings {
        match groups.iter_mut().rfind(|(cause, _)| finding.follows_from == Some(cause.code)) {
            Some((_, symptoms)) => symptoms.push(finding),
            None => groups.push((finding, Vec::new())),
        }
    }
    let symptom = |finding: &&Finding| {
        // Its evidence is in the JSON. Here, the log's own words are enough.
        let quote =
            finding.details.iter().rfind(|line| line.starts_with("| ")).map(|line| detail(line, "      ", style));
        headline(finding, "    ", style) + &quote.unwrap_or_default()
    };
    let group = |(cause, symptoms): &(&Finding, Vec<&Finding>)| {
        let title = if symptoms.is_empty() { "" } else { "  Symptoms that follow from it:\n" };
        let other_way = symptoms.iter().find(|one| one.code == Code::NoQuorum && !one.fix.ends_with(&cause.fix));
        let other_way = other_way.map(|finding| fix(finding, "    ", style)).unwrap_or_default();
        one(cause, style) + title + &symptoms.iter().map(symptom).collect::<String>() + &other_way
    };
    groups.iter().map(group).collect::<Vec<_>>().join("\n")
}

pub fn headlines(findings: &[Finding], style: Style) -> String {
    findings.iter().map(|finding| headline(finding, "", style)).collect()
}

fn one(finding: &Finding, style: Style) -> String {
    let details: String = finding.details.iter().map(|line| detail(line, "  ", style)).collect();
    headline(finding, "", style) + &details + &fix(finding, "  ", style)
}

fn headline(finding: &Finding, indent: &str, style: Style) -> String {
    let tone = if finding.is_error() { Tone::Bad } else { Tone::Doubtful };
    let label = style.paint(&format!("{}[{}]", finding.label(), finding.code), tone);
    style.wrapped(&format!("{indent}{label}: "), &finding.message, &format!("{indent}    "))
}

fn detail(line: &str, indent: &str, style: Style) -> String {
    style.wrapped(indent, line, &format!("{indent}{}", if line.starts_with("| ") { "|   " } else { "  " }))
}

fn fix(finding: &Finding, indent: &str, style: Style) -> String {
    style.wrapped(&format!("{indent}{} ", style.paint("fix:", Tone::Strong)), &finding.fix, &format!("{indent}     "))
}
