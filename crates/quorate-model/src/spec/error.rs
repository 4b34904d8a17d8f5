//! Why a cluster file cannot be read.

use std::fmt;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SpecError {
    pub file: String,
    pub line: Option<usize>,
    /// The text of `line`, safe to print.
    pub source_line: Option<String>,
    pub message: String,
    pub fix: String,
}

impl SpecError {
    /// An error about the file as a whole.
    pub fn new(file: &str, message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { file: file.to_owned(), line: None, source_line: None, message: message.into(), fix: fix.into() }
    }
}

impl fmt::Display for SpecError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            Some(line) => writeln!(f, "{}:{line}: {}", self.file, self.message)?,
            None => writeln!(f, "{}: {}", self.file, self.message)?,
        }
        if let (Some(line), Some(text)) = (self.line, &self.source_line) {
            writeln!(f, "  {line} | {text}")?;
        }
        write!(f, "  fix: {}", self.fix)
    }
}

impl std::error::Error for SpecError {}

/// An error on its way up, before the file's name and text are at hand.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub(super) struct Fault {
    pub line: Option<usize>,
    pub message: String,
    pub fix: String,
}

impl Fault {
    pub fn new(message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { line: None, message: message.into(), fix: fix.into() }
    }

    pub fn at(line: usize, message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { line: Some(line), ..Self::new(message, fix) }
    }

    pub fn in_file(self, file: &str, text: &str) -> SpecError {
        // What is left open is noticed only after the last line.
        let line = self.line.map(|line| line.min(text.lines().count()));
        let source = line.and_then(|line| text.lines().nth(line.checked_sub(1)?));
        SpecError {
            line,
            source_line: source.map(|source| printable(&without_secrets(source.trim_end()), 200)),
            ..SpecError::new(file, printable(&self.message, 300), printable(&self.fix, 400))
        }
    }
}

/// Cuts a line short where it seems to go on with a credential.
fn without_secrets(line: &str) -> String {
    let lower = line.to_ascii_lowercase();
    let after_name = ["password", "secret", "token", "key-data", "_key"]
        .into_iter()
        .filter_map(|word| lower.find(word))
        .filter_map(|start| Some(start + lower[start..].find([':', '='])? + 1));
    let after_scheme = lower.find("://").filter(|&start| lower[start..].contains('@')).map(|start| start + 3);
    match after_name.chain(after_scheme).min() {
        Some(end) if end < line.len() => format!("{}...", &line[..end]),
        _ => line.to_owned(),
    }
}

/// The user's text for a message: at most `limit` characters, and none that a terminal would obey.
pub fn printable(text: &str, limit: usize) -> String {
    let mut shown = String::new();
    for (count, character) in text.chars().enumerate() {
        match character {
            _ if count == limit => return shown + "...",
            '\t' => shown.push(' '),
            _ if character.is_control() => shown.extend(character.escape_debug()),
            _ => shown.push(character),
        }
    }
    shown
}
