//! Why an inventory cannot be read at all.

use std::fmt;
use std::sync::Arc;

/// A line of a file. Line 0 stands for the whole file.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub file: Arc<str>,
    pub line: usize,
}

impl Place {
    pub fn file(file: impl fmt::Display) -> Self {
        Self { file: file.to_string().into(), line: 0 }
    }

    pub fn at(&self, line: usize) -> Self {
        Self { file: self.file.clone(), line }
    }

    pub fn error(&self, message: impl Into<String>, fix: impl Into<String>) -> InventoryError {
        let line = (self.line > 0).then_some(self.line);
        InventoryError { file: self.file.to_string(), line, message: message.into(), fix: fix.into() }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            0 => f.write_str(&self.file),
            line => write!(f, "{}:{line}", self.file),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{file}{}: {message}\n  fix: {fix}", line.map(|line| format!(":{line}")).unwrap_or_default())]
pub struct InventoryError {
    pub file: String,
    pub line: Option<usize>,
    pub message: String,
    pub fix: String,
}

pub type Result<T, E = InventoryError> = std::result::Result<T, E>;

/// A name from the user's files, short and without control characters.
pub fn quoted(name: &str) -> String {
    let shown: String = name.chars().take(80).map(|c| if c.is_control() { '?' } else { c }).collect();
    format!("`{shown}{}`", if name.chars().nth(80).is_some() { "..." } else { "" })
}
