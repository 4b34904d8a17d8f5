//! What a check reports.

use serde::Serialize;

use crate::names::NodeName;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Error,
    Warning,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Finding {
    /// Stable, in kebab case: scripts match on it.
    pub code: &'static str,
    pub severity: Severity,
    /// The host at fault comes first.
    pub hosts: Vec<NodeName>,
    /// One line: what and where.
    pub message: String,
    /// The evidence, a line each.
    pub details: Vec<String>,
    pub fix: String,
}

impl Finding {
    pub fn error(code: &'static str, message: impl Into<String>, fix: impl Into<String>) -> Self {
        let (message, fix) = (message.into(), fix.into());
        Self { code, severity: Severity::Error, hosts: Vec::new(), message, details: Vec::new(), fix }
    }

    pub fn warning(code: &'static str, message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { severity: Severity::Warning, ..Self::error(code, message, fix) }
    }

    #[must_use]
    pub fn on(self, host: &NodeName) -> Self {
        self.on_all([host])
    }

    #[must_use]
    pub fn on_all<'a>(mut self, hosts: impl IntoIterator<Item = &'a NodeName>) -> Self {
        self.hosts.extend(hosts.into_iter().cloned());
        self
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

    pub fn is_error(&self) -> bool {
        self.severity == Severity::Error
    }
}

pub fn any_error(findings: &[Finding]) -> bool {
    findings.iter().any(Finding::is_error)
}
