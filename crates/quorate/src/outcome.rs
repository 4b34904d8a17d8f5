//! How a command ends: its one result document, and its exit status.

use std::fmt::Display;

use quorate_core::finding::{Finding, any_error};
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
    /// How many of `findings` have been shown already, before a question.
    pub shown: usize,
}

impl Report {
    pub fn add(&mut self, findings: impl IntoIterator<Item = Finding>) {
        for finding in findings {
            if !self.findings.contains(&finding) {
                self.findings.push(finding);
            }
        }
    }

    /// Ends the command if any finding so far is an error.
    pub fn gate(&self) -> Result<(), Stop> {
        if any_error(&self.findings) { Err(Stop::Refused) } else { Ok(()) }
    }

    pub fn refuse(&mut self, finding: Finding) -> Stop {
        self.add([finding]);
        Stop::Refused
    }

    pub fn set(&mut self, field: &str, value: impl Serialize) {
        self.fields.insert(field.to_owned(), json!(value));
    }

    pub fn say(&mut self, line: impl Display) {
        self.text += &format!("{line}\n");
    }
}
