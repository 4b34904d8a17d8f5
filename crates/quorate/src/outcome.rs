//! How a command ends: its one result document, and its exit status.

use std::fmt::Display;

use quorate_core::finding::{Finding, any_error, merged};
use quorate_core::waiver::Waivers;
use serde::Serialize;
use serde_json::{Map, Value, json};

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
}

pub type Outcome = Result<Status, Stop>;

/// What a command has to say, gathered as it goes.
#[derive(Default)]
pub struct Report {
    pub findings: Vec<Finding>,
    /// The fields of the JSON document beside `findings`.
    pub fields: Map<String, Value>,
    /// The JSON document, for a command whose result is not a report.
    pub document: Option<Value>,
    /// The result for people.
    pub text: String,
    /// Comes before `text`, and is printed as it is: it has been made printable, and may have colour.
    pub screen: String,
    /// How many of `findings` have been shown already, before a question.
    pub shown: usize,
    /// They apply to findings as those are added.
    pub waivers: Waivers,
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

    pub fn set(&mut self, field: &str, value: impl Serialize) {
        self.fields.insert(field.to_owned(), json!(value));
    }

    pub fn say(&mut self, line: impl Display) {
        self.text += &format!("{line}\n");
    }
}
