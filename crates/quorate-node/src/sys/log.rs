//! Lines for the journal.

use std::fmt::Display;
use std::io::{Write, stderr};

use anyhow::Result;

pub fn say(line: impl Display) {
    // `eprintln!` would panic, and take the balancer down, if the journal went away.
    writeln!(stderr(), "{line}").ok();
}

/// For work that is retried without end: logs a failure once, and logs when it is over.
pub struct Trouble {
    subject: String,
    last: Option<String>,
}

impl Trouble {
    pub fn about(subject: impl Into<String>) -> Self {
        Self { subject: subject.into(), last: None }
    }

    pub fn check<T>(&mut self, result: Result<T>) -> Option<T> {
        let now = result.as_ref().err().map(|error| format!("{error:#}"));
        if now != self.last {
            say(format_args!("{}: {}", self.subject, now.as_deref().unwrap_or("ok")));
            self.last = now;
        }
        result.ok()
    }
}
