//! Holds the files of an artifacts directory against its `SHA256SUMS`, if it has one.

use crate::artifacts::Store;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use quorate_model::base::{Code, Finding};
use quorate_model::spec::chart::Chart;
use quorate_model::stored::{CHECKSUMS, Checksums};
use quorate_planner::plan::{Action, Plan};
use quorate_shared::bundle::{listed, read};
use quorate_shared::digest::sha256_of;

use super::{charts, directory};

const FIX: &str = "copy the file again, or run `quorate bundle` on this folder; \
                   if you replaced it on purpose, delete its line from SHA256SUMS";

/// Names each listed file that `plan` would install and that has changed.
pub fn findings(store: &Store, directory: &Path, plan: &Plan) -> Vec<Finding> {
    let files = installed_by(store, directory, plan);
    if files.is_empty() {
        return Vec::new();
    }
    read(directory).map_or_else(|finding| vec![finding], |checksums| damaged(&checksums, directory, &files))
}

pub(super) fn damaged(checksums: &Checksums, directory: &Path, files: &BTreeSet<PathBuf>) -> Vec<Finding> {
    let check = |path: &PathBuf| {
        // One that is missing or unreadable has a finding of its own.
        let (wanted, actual) = (listed(checksums, directory, path)?, sha256_of(path).ok()?);
        let finding = Code::ArtifactDamaged.error(format!("{} is damaged", path.display()), FIX);
        (actual != *wanted)
            .then(|| finding.detail(format!("its SHA-256 is {actual}")).detail(format!("{CHECKSUMS} says {wanted}")))
    };
    std::thread::scope(|scope| {
        let checks: Vec<_> = files.iter().map(|path| scope.spawn(move || check(path))).collect();
        checks
            .into_iter()
            .filter_map(|check| check.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}

fn installed_by(store: &Store, root: &Path, plan: &Plan) -> BTreeSet<PathBuf> {
    let mut files: BTreeSet<PathBuf> =
        plan.programs().into_iter().map(|(arch, program)| store.place(root, arch, program)).collect();
    for step in &plan.steps {
        if let Action::LoadImages { arch, archives, .. } = &step.action {
            files.extend(archives.iter().map(|archive| directory::images(root, *arch).join(&archive.file_name)));
        }
    }
    for release in plan.installs() {
        if let Some(Chart::Published(chart)) = &release.chart {
            files.extend(charts::at_hand(Some(root), chart));
        }
    }
    files
}
