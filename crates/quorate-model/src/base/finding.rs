//! What a check reports.

use schemars::JsonSchema;
use serde::Serialize;

use super::Code;
use crate::base::{NodeName, list};

/// Of paths or names in one finding. `hosts` always has them all.
pub const MOST_SHOWN: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Error,
    Warning,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, JsonSchema)]
pub struct Finding {
    /// Stable, in kebab case: scripts match on it.
    #[schemars(with = "String")]
    pub code: Code,
    pub severity: Severity,
    /// The host at fault comes first.
    pub hosts: Vec<NodeName>,
    /// One line: what and where.
    pub message: String,
    /// The evidence, a line each.
    pub details: Vec<String>,
    pub fix: String,
    /// The code of the finding that this is a symptom of.
    #[serde(rename = "followsFrom", skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub follows_from: Option<Code>,
    /// The operator has accepted it, so it stops nothing, whatever its severity.
    pub waived: bool,
    /// How many of the last `hosts` only noticed the fault.
    #[serde(skip)]
    pub witnesses: usize,
    /// The one that is blocked.
    #[serde(skip)]
    pub port: Option<u16>,
}

impl Code {
    pub fn error(self, message: impl Into<String>, fix: impl Into<String>) -> Finding {
        Finding {
            code: self,
            severity: Severity::Error,
            hosts: Vec::new(),
            message: message.into(),
            details: Vec::new(),
            fix: fix.into(),
            follows_from: None,
            waived: false,
            witnesses: 0,
            port: None,
        }
    }

    pub fn warning(self, message: impl Into<String>, fix: impl Into<String>) -> Finding {
        Finding { severity: Severity::Warning, ..self.error(message, fix) }
    }
}

impl Finding {
    #[must_use]
    pub fn on(self, host: &NodeName) -> Self {
        self.on_all([host])
    }

    #[must_use]
    pub fn on_all<'a>(mut self, hosts: impl IntoIterator<Item = &'a NodeName>) -> Self {
        self.hosts.extend(hosts.into_iter().cloned());
        self
    }

    /// Names hosts that noticed the fault, after those that have it.
    #[must_use]
    pub fn seen_from<'a>(self, hosts: impl IntoIterator<Item = &'a NodeName>) -> Self {
        let blamed = self.at_fault().len();
        let finding = self.on_all(hosts);
        Self { witnesses: finding.hosts.len() - blamed, ..finding }
    }

    pub fn at_fault(&self) -> &[NodeName] {
        &self.hosts[..self.hosts.len().saturating_sub(self.witnesses)]
    }

    #[must_use]
    pub fn detail(self, line: impl Into<String>) -> Self {
        self.details([line.into()])
    }

    #[must_use]
    pub fn details(mut self, lines: impl IntoIterator<Item = String>) -> Self {
        self.details.extend(lines);
        self
    }

    /// Whether it stops the command, which a waived error does not.
    pub fn is_error(&self) -> bool {
        self.severity == Severity::Error && !self.waived
    }

    /// The word that is printed before the code.
    pub fn label(&self) -> &'static str {
        match self.severity {
            _ if self.waived => "waived",
            Severity::Error => "error",
            Severity::Warning => "warning",
        }
    }
}

pub fn any_error(findings: &[Finding]) -> bool {
    findings.iter().any(Finding::is_error)
}

/// The finding as an error if `is_error`, and else as a warning.
pub fn error_if(is_error: bool, finding: Finding) -> Finding {
    Finding { severity: if is_error { Severity::Error } else { Severity::Warning }, ..finding }
}

/// Makes one finding of those that say the same of different hosts, in the place of the first.
pub fn merged(findings: &[Finding]) -> Vec<Finding> {
    let mut groups: Vec<Vec<&Finding>> = Vec::new();
    for finding in findings {
        let belongs = |group: &&mut Vec<&Finding>| group.iter().all(|other| is_same_elsewhere(finding, other));
        match groups.iter_mut().find(belongs) {
            Some(group) => group.push(finding),
            None => groups.push(vec![finding]),
        }
    }
    groups.iter().map(|group| merge(group[0], &group[1..])).collect()
}

fn is_same_elsewhere(one: &Finding, other: &Finding) -> bool {
    let ([here], [there]) = (&one.hosts[..], &other.hosts[..]) else { return false };
    (one.code, one.severity, one.waived) == (other.code, other.severity, other.waived)
        && here != there
        && one.follows_from == other.follows_from
        && (one.follows_from.is_none() || for_any_host(&one.message, here) == for_any_host(&other.message, there))
        && (one.fix == other.fix || for_any_host(&one.fix, here) == for_any_host(&other.fix, there))
}

/// Where the others' words differ in more than the host's name, they are kept as details.
fn merge(first: &Finding, others: &[&Finding]) -> Finding {
    let mut all = first.clone();
    if others.is_empty() {
        return all;
    }
    let gist = |finding: &Finding| -> Vec<String> {
        [&finding.message]
            .into_iter()
            .chain(&finding.details)
            .map(|line| for_any_host(line, &finding.hosts[0]))
            .collect()
    };
    all.hosts.extend(others.iter().map(|other| other.hosts[0].clone()));
    all.message += &format!(" (also on {})", list(&all.hosts[1..]));
    for other in others.iter().filter(|other| gist(other) != gist(first)) {
        all.details.push(other.message.clone());
        all.details.extend(other.details.iter().map(|line| format!("  {line}")));
    }
    if others.iter().any(|other| other.fix != first.fix) {
        all.fix = format!("for each HOST, {}", for_any_host(&first.fix, &first.hosts[0]));
    }
    all
}

fn for_any_host(text: &str, host: &NodeName) -> String {
    let ends_word = |character: char| !character.is_alphanumeric() && !"-.".contains(character);
    let word = |piece: &str| match piece.strip_prefix(host.as_str()) {
        Some(rest) if rest.chars().all(ends_word) => format!("HOST{rest}"),
        _ => piece.to_owned(),
    };
    text.split_inclusive(ends_word).map(word).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::name;

    fn low(host: &str, memory: u32) -> Finding {
        Code::MemoryLow.warning(format!("{host} has {memory} MiB"), "add some").on(&name(host))
    }

    #[test]
    fn the_same_finding_on_several_hosts_is_one_and_loses_no_figure() {
        let waived = Finding { waived: true, ..low("n4", 900) };
        let all = merged(&[low("n1", 900), waived.clone(), low("n10", 900), low("n2", 512)]);
        assert_eq!(all[0].hosts, ["n1", "n10", "n2"].map(name));
        assert_eq!(all[0].message, format!("n1 has 900 MiB (also on {})", list(["n10", "n2"])));
        assert_eq!(all[0].details, ["n2 has 512 MiB"]);
        assert_eq!(all[1..], [waived]);
    }

    #[test]
    fn a_fix_that_names_its_host_is_made_to_fit_all() {
        let with = |host: &str, fix: &str| Finding { fix: fix.to_owned(), ..low(host, 900) };
        let all = merged(&[with("n1", "run `x n1`"), with("n2", "run `x n2`"), with("n3", "run `x n30`")]);
        assert_eq!(
            all.iter().map(|one| one.fix.as_str()).collect::<Vec<_>>(),
            ["for each HOST, run `x HOST`", "run `x n30`"]
        );
    }
}
