//! How a command ends: its one result document, and its exit status.

use std::fmt::Display;

use quorate_model::base::{Code, Finding, any_error, merged};
use quorate_model::spec::waiver::Waivers;
use quorate_planner::diagnose::probe::Results;
use serde_json::Value;

use super::document::Document;
use crate::output::timings::Timings;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Done = 0,
    Failed = 1,
    BadInput = 2,
    Refused = 3,
    HasSteps = 4,
}

/// Why a command ends early.
#[derive(Debug)]
pub enum Stop {
    /// Bad usage or input.
    Input(String),
    /// The report's findings hold an error, and nothing was changed.
    Refused,
    /// Says what state the cluster is in, and what to run next.
    Failed(String),
}

impl Stop {
    pub fn input(error: impl Display) -> Self {
        Self::Input(error.to_string())
    }

    pub fn failed(error: impl Display) -> Self {
        Self::Failed(format!("{error:#}"))
    }
}

pub type Outcome = Result<Status, Stop>;

/// What a command has to say, gathered as it goes.
#[derive(Default)]
pub struct Report {
    pub findings: Vec<Finding>,
    pub json: Document,
    /// Takes the place of `json`, for a command whose result is not a report.
    pub document: Option<Value>,
    /// The result for people.
    pub text: String,
    /// Comes before `text`, and is printed as it is: it has been made printable, and may have colour.
    pub screen: String,
    /// How many of `findings` have been shown already, before a question.
    pub shown: usize,
    /// They apply to findings as those are added.
    pub waivers: Waivers,
    /// What probing the paths between the hosts has shown.
    pub probed: Option<Results>,
    pub timings: Timings,
    /// Which cluster the hosts are, in a sentence.
    pub cluster: Option<String>,
}

impl Report {
    pub fn add(&mut self, findings: impl IntoIterator<Item = Finding>) {
        for finding in findings {
            self.keep(Finding { waived: self.waivers.cover(&finding), ..finding });
        }
    }

    fn keep(&mut self, finding: Finding) {
        if !self.findings.contains(&finding) {
            self.findings.push(finding);
        }
    }

    /// For warnings that say nothing in this command.
    pub fn forget(&mut self, codes: &[Code]) {
        self.shown -= self.findings[..self.shown].iter().filter(|finding| codes.contains(&finding.code)).count();
        self.findings.retain(|finding| !codes.contains(&finding.code));
    }

    /// The findings that are still to be shown, merged across hosts.
    pub fn unshown(&self) -> Vec<Finding> {
        merged(&self.findings[self.shown..])
    }

    /// The last line under the findings. It points at the first error, else at the first warning.
    pub fn closing_line(&self, status: Status) -> String {
        let open = self.findings[self.shown..].iter().filter(|finding| !finding.waived);
        let more =
            open.min_by_key(|finding| finding.severity).map(|first| format!("More: quorate explain {}\n", first.code));
        match (status, more) {
            (Status::Refused, Some(more)) => format!("Nothing was changed. {more}"),
            (Status::Refused, None) if !self.screen.is_empty() => String::new(),
            (Status::Refused, None) => "Nothing was changed.\n".to_owned(),
            (_, more) => more.unwrap_or_default(),
        }
    }

    /// Ends the command if any finding so far is an error.
    pub fn gate(&self) -> Result<(), Stop> {
        if any_error(&self.findings) { Err(Stop::Refused) } else { Ok(()) }
    }

    /// For a finding that leaves no way to go on, so that no waiver applies.
    pub fn refuse(&mut self, finding: Finding) -> Stop {
        self.keep(finding);
        Stop::Refused
    }

    /// Puts the timings into the JSON document, and gives them as text.
    pub fn conclude_timings(&mut self) -> String {
        self.timings.phase("finish", "Finish");
        self.json.timings = Some(self.timings.stretches.clone());
        self.timings.text()
    }

    pub fn say(&mut self, line: impl Display) {
        self.text += &format!("{line}\n");
    }
}

#[cfg(test)]
mod tests {
    use quorate_model::observed::Observation;
    use quorate_model::rpc::{Dialled, Failure, Verdict};
    use quorate_model::spec::{KubeProxy, Origins};
    use quorate_model::testing;
    use quorate_model::testing::name;
    use quorate_planner::check::hosts;
    use quorate_planner::diagnose::probe;
    use quorate_planner::diagnose::probe::Evidence;

    use super::*;
    use crate::output::style::Style;
    use crate::output::{findings, matrix, text};

    /// Two control planes with little memory, swap that is waived, and a member that drops 2380.
    fn screen_of_check(style: Style) -> String {
        let (mut cluster, mut observed) = (testing::cluster(), Observation::default());
        cluster.settings.kube_proxy = KubeProxy::Ipvs;
        for (host, memory_mib) in cluster.hosts.values().zip([4000, 1024, 900, 4000]) {
            let mut facts = testing::facts(&[("eth0", &format!("{}/24", host.addresses.address))]);
            facts.memory_bytes = memory_mib << 20;
            facts.system.swap.extend((host.name == name("n4")).then(|| "/swap.img".to_owned()));
            observed.facts.insert(host.name.clone(), facts);
        }
        let (everyone, mut evidence) = (cluster.hosts.keys().cloned().collect(), Evidence::default());
        for path in probe::paths(&cluster, &everyone) {
            let verdict = match path.to == name("n2") && path.port() == 2380 {
                true => Verdict::NotConnected { how: Failure::TimedOut, spare_connected: true },
                false => Verdict::Passed,
            };
            evidence.results.insert(path, Dialled { verdict, source: None });
        }
        let mut report = Report::default();
        report.waivers.add(&["swap-on".parse().unwrap()]);
        report.add(probe::findings(&cluster, &everyone, &evidence));
        report.add(hosts::findings(&cluster, &Origins::default(), &observed));
        let found = findings::by_severity(&report.unshown(), style);
        found + &matrix::text(&evidence.results, style) + &report.closing_line(Status::Refused)
    }

    #[test]
    fn findings_fit_80_columns_with_and_without_colour() {
        let [plain, coloured] = [false, true].map(|colour| screen_of_check(Style { columns: Some(80), colour }));
        assert!(plain.lines().all(|line| line.len() <= 80));
        assert_eq!(console::strip_ansi_codes(&coloured), plain);
        insta::assert_snapshot!("check", plain);
        insta::assert_snapshot!("check-coloured", coloured.replace('\x1b', "\\e"));
    }

    #[test]
    fn the_reasons_for_addresses_leave_a_table_that_is_too_wide() {
        let cluster = testing::cluster();
        let why = "on 198.18.1.0/24, which all hosts share and SSH arrives on";
        let mut reasons: std::collections::BTreeMap<_, _> =
            cluster.hosts.keys().map(|host| (host.clone(), why.to_owned())).collect();
        reasons.insert(name("n4"), "as it joined".to_owned());
        let shown =
            [Some(80), None].map(|columns| text::addresses(&cluster, &reasons, Style { columns, colour: false }));
        insta::assert_snapshot!("addresses", shown.join("\n"));
    }
}
