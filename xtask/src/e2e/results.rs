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
    /// Earlier passes that this run does not show. Running one scenario must not cost hours of them.
    kept: Vec<Row>,
}

impl Results {
    /// Only passes are resumed, and only those of this very program with these `settings`.
    pub fn open(lab: &Lab, program: &Path, settings: &str, resumes: bool) -> Result<Self> {
        let digest = cmd!("sh", "-c", r#"{ cat "$0"; echo "$1"; } | sha256sum"#, program, settings).text()?;
        Self::at(lab.path(format!("results/{digest:.16}.json")), resumes)
    }

    fn at(path: PathBuf, resumes: bool) -> Result<Self> {
        let earlier = fs::read(&path).ok().map(|bytes| serde_json::from_slice(&bytes));
        let mut rows: Vec<Row> = earlier.transpose()?.unwrap_or_default();
        rows.retain(|row| row.verdict == Verdict::Passed);
        let kept = if resumes { Vec::new() } else { std::mem::take(&mut rows) };
        Ok(Self { path, rows, kept })
    }

    pub fn add(&mut self, row: Row) -> Result<()> {
        self.kept.retain(|earlier| earlier.name != row.name);
        self.rows.push(row);
        write_file(&self.path, serde_json::to_vec(&Vec::from_iter(self.kept.iter().chain(&self.rows)))?)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_that_does_not_resume_replaces_only_its_own_results() {
        let folder = tempfile::tempdir().unwrap();
        let open = |resumes| Results::at(folder.path().join("results.json"), resumes).unwrap();
        let row = |name: &str, verdict| Row { name: name.into(), verdict, seconds: 1, figures: Vec::new() };
        let mut first = open(false);
        ["ha", "soak"].into_iter().for_each(|name| first.add(row(name, Verdict::Passed)).unwrap());
        let mut second = open(false);
        assert!(second.rows.is_empty());
        second.add(row("ha", Verdict::Failed)).unwrap();
        assert_eq!(open(true).with(Verdict::Passed), ["soak"]);
    }
}
