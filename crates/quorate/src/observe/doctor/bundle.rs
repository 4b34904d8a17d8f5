//! The support archive. Hosts hide their own secrets before they answer, and the cluster file's are hidden here.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use futures::future::join_all;
use quorate_model::base::{NodeName, Service};
use quorate_model::observed::redact::Redactor;
use quorate_model::rpc::{Component, ReadConfiguration, ReadLogs};
use quorate_planner::diagnose::{Examination, ExaminedHost};
use quorate_shared::clock::now;
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use super::call;
use crate::remote::fleet::Fleet;

/// Rises only when a file moves or changes its meaning.
const FORMAT: u32 = 1;
const FOLDER: &str = "quorate-doctor";
const MANIFEST: &str = "manifest.json";
const LOG_LINES: usize = 2000;

pub struct Bundle {
    path: PathBuf,
    /// Only its owner can read it, from the start.
    staged: NamedTempFile,
    redactor: Redactor,
    files: BTreeMap<String, String>,
    /// What could not be collected.
    gaps: Vec<String>,
}

impl Bundle {
    /// Fails at once where the file cannot be written. It replaces no file but an earlier bundle.
    pub fn begin(path: &Path) -> io::Result<Self> {
        if path.metadata().is_ok_and(|file| !file.is_file() || (file.len() > 0 && !is_bundle(path))) {
            return Err(io::Error::new(ErrorKind::AlreadyExists, "it exists and is not a bundle; name another file"));
        }
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let staged =
            tempfile::Builder::new().prefix(".quorate-doctor").tempfile_in(folder).map_err(|error| error.kind())?;
        Ok(Self {
            path: path.to_owned(),
            staged,
            redactor: Redactor::default(),
            files: BTreeMap::new(),
            gaps: Vec::new(),
        })
    }

    /// Add it first, so that its secrets are hidden in the rest too.
    pub fn add_spec(&mut self, spec: &Value) {
        let shown = self.redactor.document(spec);
        self.files.insert("cluster.json".to_owned(), format!("{shown:#}\n"));
    }

    pub fn add_json(&mut self, name: &str, mut document: Value) {
        self.redactor.hide_known_in(&mut document);
        self.files.insert(name.to_owned(), format!("{document:#}\n"));
    }

    pub fn add_text(&mut self, name: &str, text: &str) {
        self.files.insert(name.to_owned(), self.redactor.hide_known(text));
    }

    pub async fn add_hosts(&mut self, fleet: &Fleet, examination: &Examination) {
        let hosts = examination.hosts.iter().map(|(name, host)| from_host(fleet, name, host));
        for collected in join_all(hosts).await.into_iter().flatten() {
            match collected {
                Ok((name, text)) => self.add_text(&name, &text),
                Err(why) => self.gaps.push(why),
            }
        }
        self.gaps.extend(examination.silent.keys().map(|name| format!("{name} could not be examined")));
    }

    /// Gives the number of files in it.
    pub fn finish(self) -> io::Result<usize> {
        let Self { path, staged, files, gaps, .. } = self;
        let (created, release) = (now(), env!("CARGO_PKG_VERSION"));
        let names: Vec<&String> = files.keys().collect();
        let manifest =
            json!({"version": FORMAT, "quorate": release, "created": created, "files": names, "missing": gaps});
        let mut archive = tar::Builder::new(GzEncoder::new(staged.as_file(), Compression::fast()));
        for (name, text) in [(&MANIFEST.to_owned(), &format!("{manifest:#}\n"))].into_iter().chain(&files) {
            let mut header = tar::Header::new_gnu();
            header.set_size(text.len() as u64);
            header.set_mode(0o600);
            header.set_mtime(created.unsigned_abs());
            header.set_uid(0);
            header.set_gid(0);
            archive.append_data(&mut header, format!("{FOLDER}/{name}"), text.as_bytes())?;
        }
        archive.into_inner()?.finish()?.sync_all()?;
        staged.persist(path).map_err(|failure| failure.error)?;
        Ok(files.len() + 1)
    }
}

fn is_bundle(path: &Path) -> bool {
    let first = || {
        let mut archive = tar::Archive::new(GzDecoder::new(File::open(path).ok()?));
        let entry = archive.entries().ok()?.next()?.ok()?;
        Some(entry.path().ok()?.into_owned())
    };
    first() == Some(Path::new(FOLDER).join(MANIFEST))
}

async fn from_host(fleet: &Fleet, name: &NodeName, host: &ExaminedHost) -> Vec<Result<(String, String), String>> {
    let mut files = match call(fleet, name, ReadConfiguration).await {
        Ok(files) => files.into_iter().map(|(path, text)| Ok((format!("hosts/{name}/files{path}"), text))).collect(),
        Err(why) => vec![Err(why)],
    };
    let components: BTreeSet<&str> =
        host.components.iter().flatten().map(|component| component.name.as_str()).collect();
    // One at a time, to spare a host that is in trouble.
    for wanted in components {
        let service = Service::ALL.into_iter().find(|service| service.name() == wanted);
        let component = service.map_or_else(|| Component::Container(wanted.to_owned()), Component::Service);
        let log = call(fleet, name, ReadLogs { component, lines: LOG_LINES }).await;
        files.push(log.map(|lines| (format!("hosts/{name}/logs/{wanted}.log"), lines.join("\n") + "\n")));
    }
    files
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn nothing_that_is_planted_in_the_cluster_file_reaches_the_archive() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("support.tar.gz");
        let mut bundle = Bundle::begin(&path).unwrap();
        bundle.add_spec(&json!({
            "apiServer": {"args": {"oidc-client-secret": "planted-flag", "v": "2"}, "env": {"NOTE": "planted-variable"}},
            "artifacts": {"mirror": "https://me:planted-login@mirror.example"},
            "ssh": {"options": {"ProxyCommand": "sshpass -p planted-option ssh gate"}},
            "addons": {"chart": {"values": {"anything": "planted-value"}}},
        }));
        bundle.add_text("hosts/n1/logs/kubelet.log", "it said planted-flag, planted-variable and planted-login");
        bundle.add_json("examination.json", json!({"log": ["planted-variable"]}));
        assert_eq!(bundle.finish().unwrap(), 4);

        let mut all = Vec::new();
        GzDecoder::new(File::open(&path).unwrap()).read_to_end(&mut all).unwrap();
        let all = String::from_utf8_lossy(&all);
        assert!(!all.contains("planted"), "{all}");
        assert!(
            ["\"version\": 1", "\"v\": \"2\"", "mirror.example", "it said <hidden>"]
                .iter()
                .all(|kept| all.contains(kept))
        );
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
        assert!(Bundle::begin(&path).is_ok(), "an earlier bundle may be replaced");
    }

    #[test]
    fn no_other_file_is_replaced() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("cluster.yaml"), "mine").unwrap();
        for name in ["cluster.yaml", "", "absent/support.tar.gz"] {
            assert!(Bundle::begin(&folder.path().join(name)).is_err(), "{name}");
        }
    }
}
