//! What became of each scenario. The file outlives a run, so that another can resume it.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::lab::{Lab, write_file};
use crate::process::{Run, cmd};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Verdict {
    Passed,
    Failed,
    /// Wholly or in part.
    Skipped,
}

#[derive(Serialize, Deserialize)]
pub struct Row {
    pub name: String,
    pub verdict: Verdict,
    pub seconds: u64,
    pub figures: Vec<String>,
}

impl std::fmt::Display for Row {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { name, verdict, seconds, figures } = self;
        write!(f, "{:<8} {name:<24} {seconds:>4} s  {}", format!("{verdict:?}"), figures.join("; "))
    }
}

pub struct Results {
    path: PathBuf,
    pub rows: Vec<Row>,
}

impl Results {
    /// Only passes are resumed, and only those of this very program with these `settings`.
    pub fn open(lab: &Lab, program: &Path, settings: &str, resumes: bool) -> Result<Self> {
        let digest = cmd!("sh", "-c", r#"{ cat "$0"; echo "$1"; } | sha256sum"#, program, settings).text()?;
        let path = lab.path(format!("results/{digest:.16}.json"));
        let earlier = fs::read(&path).ok().filter(|_| resumes).map(|bytes| serde_json::from_slice(&bytes));
        let mut rows: Vec<Row> = earlier.transpose()?.unwrap_or_default();
        rows.retain(|row| row.verdict == Verdict::Passed);
        Ok(Self { path, rows })
    }

    pub fn add(&mut self, row: Row) -> Result<()> {
        self.rows.push(row);
        write_file(&self.path, serde_json::to_vec(&self.rows)?)
    }

    pub fn with(&self, verdict: Verdict) -> Vec<&str> {
        self.rows.iter().filter(|row| row.verdict == verdict).map(|row| row.name.as_str()).collect()
    }

    pub fn table(&self) -> String {
        let [passed, failed, skipped] =
            [Verdict::Passed, Verdict::Failed, Verdict::Skipped].map(|own| self.with(own).len());
        let lines: String = self.rows.iter().map(|row| format!("{row}\n")).collect();
        let seconds: u64 = self.rows.iter().map(|row| row.seconds).sum();
        format!("{lines}{passed} passed, {failed} failed, {skipped} skipped, in {seconds} s")
    }
}
