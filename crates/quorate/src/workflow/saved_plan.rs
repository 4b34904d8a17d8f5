//! The file of `plan --out` and `apply --plan`.

use std::io::Write;
use std::path::Path;

use quorate_planner::plan::saved::{Basis, Saved};
use quorate_shared::bounded;
use serde_json::json;

use super::Job;
use crate::input::source;
use crate::output::outcome::Stop;
use crate::workflow::assess::Assessment;

const MAX_BYTES: usize = 256 << 20;

pub fn of(job: &Job<'_>, assessment: &Assessment) -> Saved {
    let Assessment { spec, cluster, observed, contents, plan, limit, .. } = assessment;
    let file = std::path::absolute(source::file_path(job.options)).unwrap_or_default();
    let folder = file.parent().unwrap_or(&file).display().to_string();
    let certificates = cluster.secrets.authorities.iter().filter(|(name, _)| name.ends_with(".crt"));
    let authorities = certificates.map(|(_, certificate)| certificate.expose()).collect();
    Saved::of(plan, &Basis { spec, observed, contents, authorities, folder: &folder }, limit.clone())
}

/// Only its owner can read it. It replaces an earlier plan, and no other file.
pub fn write(path: &Path, saved: &Saved) -> Result<(), Stop> {
    if path.metadata().is_ok_and(|file| !file.is_file() || file.len() > 0) && read(path).is_err() {
        return Err(Stop::Input(format!("--out names {}, which exists and is no saved plan", path.display())));
    }
    let write = || {
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(format!("{:#}\n", json!(saved)).as_bytes())?;
        file.persist(path).map(drop).map_err(|failure| failure.error)
    };
    write().map_err(|error| Stop::Input(format!("cannot write {}: {error}", path.display())))
}

pub fn read(path: &Path) -> Result<Saved, Stop> {
    let saved = match bounded::read(path, MAX_BYTES) {
        Ok(bytes) if bytes.len() > MAX_BYTES => Err(format!("it is over the limit of {} MiB", MAX_BYTES >> 20)),
        Ok(bytes) => Saved::parse(&bytes),
        Err(error) => Err(error.to_string()),
    };
    let fix = "write one with `quorate plan --out FILE`";
    saved.map_err(|fault| Stop::Input(format!("cannot use the plan {}: {fault}\n  fix: {fix}", path.display())))
}
