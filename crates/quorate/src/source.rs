//! Where the spec comes from: a cluster file, an inventory, or one over the other.

use std::path::{Path, PathBuf};

use quorate_core::spec::{Loaded, Spec};

use crate::cli::Options;
use crate::fleet::Fleet;
use crate::outcome::{Report, Stop};
use crate::spec_file;
use crate::ssh::Connector;

pub fn file_path(options: &Options) -> &Path {
    options.file.as_deref().unwrap_or(Path::new("cluster.yaml"))
}

pub fn load(options: &Options, _report: &mut Report) -> Result<Loaded, Stop> {
    spec_file::load(file_path(options)).map_err(Stop::input)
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
