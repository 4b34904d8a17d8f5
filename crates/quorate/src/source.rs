//! Where the spec comes from: a cluster file, an inventory, or one over the other.

use std::path::{Path, PathBuf};

use quorate_core::finding::Finding;
use quorate_core::spec::{Loaded, Spec};

use crate::cli::Options;
use crate::fleet::Fleet;
use crate::inventory::{self, VariableReport};
use crate::outcome::Stop;
use crate::spec_file;
use crate::ssh::Connector;

pub fn file_path(options: &Options) -> &Path {
    options.file.as_deref().unwrap_or(Path::new("cluster.yaml"))
}

pub struct Source {
    pub loaded: Loaded,
    /// What an inventory asks for and the spec lacks.
    pub findings: Vec<Finding>,
    /// What became of each variable that an inventory changes; `None` for a cluster file.
    pub variables: Option<Vec<VariableReport>>,
}

pub fn load(options: &Options) -> Result<Source, Stop> {
    let Some(path) = &options.inventory else {
        let loaded = spec_file::load(file_path(options)).map_err(Stop::input)?;
        return Ok(Source { loaded, findings: Vec::new(), variables: None });
    };
    let imported = inventory::load(path, options.vault_password_file.as_deref()).map_err(Stop::input)?;
    let base = Loaded { spec: imported.spec.clone(), origins: imported.origins.clone() };
    let loaded = match &options.file {
        Some(overlay) => spec_file::load_over(base, overlay).map_err(Stop::input)?,
        None => base,
    };
    Ok(Source { findings: imported.findings_after_overlay(&loaded.spec), variables: Some(imported.report), loaded })
}

pub fn connector(options: &Options, spec: &Spec) -> Result<Connector, Stop> {
    if let Some(path) = options.ssh_config.as_ref().filter(|path| !path.exists()) {
        return Err(Stop::Input(format!("--ssh-config names {}, which does not exist", path.display())));
    }
    Ok(Connector::new(options.ssh_config.clone(), spec.artifacts.directory.as_ref().map(PathBuf::from)))
}

pub fn fleet(options: &Options, spec: &Spec) -> Result<Fleet, Stop> {
    let logins = spec.hosts.iter().map(|host| (host.name.clone(), spec.ssh_for(host))).collect();
    Ok(Fleet::new(connector(options, spec)?, logins))
}
