//! Where the spec comes from: a cluster file, an inventory, or one over the other.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use quorate_kubespray::VariableReport;
use quorate_model::base::{Code, Finding};
use quorate_model::spec::{Faults, Loaded, Spec, SpecError};

use crate::input::options::{Options, cache_folder};
use crate::input::{inventory, spec_file};
use crate::output::outcome::Stop;
use crate::remote::fleet::Fleet;
use crate::ssh::Connector;

pub fn file_path(options: &Options) -> &Path {
    options.file.as_deref().unwrap_or(Path::new("cluster.yaml"))
}

pub struct Source {
    pub loaded: Loaded,
    /// What an inventory asks for and the spec lacks.
    pub findings: Vec<Finding>,
    /// Those of them that are about the hosts, and keep no file from being written.
    pub about_hosts: Vec<Finding>,
    /// What became of each variable that an inventory changes; `None` for a cluster file.
    pub variables: Option<Vec<VariableReport>>,
}

pub fn load(options: &Options) -> Result<Source, Stop> {
    load_with(options, |base, path| spec_file::load(base, path, Faults::Refuse))
}

/// For diagnosis, which runs whenever the hosts can be told from the file. A fault elsewhere becomes a finding.
pub fn load_to_look(options: &Options) -> Result<(Source, Option<Finding>), Stop> {
    let mut finding = None;
    let source = load_with(options, |base, path| {
        spec_file::load(base.clone(), path, Faults::Refuse).or_else(|fault| {
            finding = Some(ignored(&fault));
            spec_file::load(base, path, Faults::Drop).or(Err(fault))
        })
    })?;
    Ok((source, finding))
}

pub fn ignored(fault: &impl Display) -> Finding {
    let said = fault.to_string();
    let mut lines = said.lines().map(|line| line.trim().to_owned());
    let message = format!("a faulty part is ignored: {}", lines.next().unwrap_or_default());
    Code::FileFaulty.warning(message, "mend it: no command changes the cluster until then").details(lines)
}

fn load_with(
    options: &Options,
    read: impl FnOnce(Option<Loaded>, &Path) -> Result<Loaded, SpecError>,
) -> Result<Source, Stop> {
    let Some(path) = &options.inventory else {
        let loaded = read(None, file_path(options)).map_err(Stop::input)?;
        return Ok(Source { loaded, about_hosts: Vec::new(), findings: Vec::new(), variables: None });
    };
    let imported = inventory::load(path, options.vault_password_file.as_deref()).map_err(Stop::input)?;
    let base = Loaded { spec: imported.spec.clone(), origins: imported.origins.clone() };
    let loaded = match &options.file {
        Some(overlay) => read(Some(base), overlay).map_err(Stop::input)?,
        None => base,
    };
    Ok(Source {
        about_hosts: imported.about_hosts().cloned().collect(),
        findings: imported.findings_after_overlay(&loaded.spec),
        variables: Some(imported.report),
        loaded,
    })
}

pub fn connector(options: &Options, spec: &Spec) -> Result<Connector, Stop> {
    if let Some(path) = options.ssh_config.as_ref().filter(|path| !path.exists()) {
        return Err(Stop::Input(format!("--ssh-config names {}, which does not exist", path.display())));
    }
    Ok(Connector::new(options.ssh_config.clone(), spec.artifacts.directory.as_ref().map(PathBuf::from), cache_folder()))
}

pub fn fleet(options: &Options, spec: &Spec) -> Result<Fleet, Stop> {
    let logins = spec.hosts.iter().map(|host| (host.name.clone(), spec.ssh_for(host))).collect();
    Ok(Fleet::new(connector(options, spec)?.into(), logins, spec.trusted_hosts(), &[].into()))
}
