//! Reads a cluster file from disk.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use quorate_model::base::Secret;
use quorate_model::spec;
use quorate_model::spec::{Faults, Loaded, MAX_BYTES, SpecError};
use quorate_shared::bounded;

use crate::input::addon_files;

/// With a `base`, which was imported from an inventory, the file is a partial one that is laid over it.
pub fn load(base: Option<Loaded>, path: &Path, faults: Faults) -> Result<Loaded, SpecError> {
    let name = path.display().to_string();
    anchor_paths(spec::parse_with(base, &name, &read(&name, path)?, faults)?, &name, path)
}

/// The spec for a backup. Read afresh from its one file, it has no path of this machine's, and is the same for everyone.
pub fn as_written(loaded: &Loaded) -> Secret {
    let files: BTreeSet<&str> = loaded.origins.0.values().map(|origin| origin.file.as_str()).collect();
    let only = files.first().filter(|name| files.len() == 1 && Path::new(name).is_file());
    let afresh = only.and_then(|name| spec::parse(name, &read(name, Path::new(name)).ok()?).ok());
    Secret::new(spec::to_yaml(&afresh.as_ref().unwrap_or(loaded).spec, false))
}

/// The parser refuses what is over the limit.
fn read(name: &str, path: &Path) -> Result<Vec<u8>, SpecError> {
    bounded::read(path, MAX_BYTES).map_err(|error| unreadable(name, &error))
}

fn unreadable(name: &str, error: &io::Error) -> SpecError {
    let (message, fix) = match error.kind() {
        ErrorKind::NotFound => {
            ("there is no such file".to_owned(), "write one with `quorate init HOST...`, or name another with -f")
        }
        ErrorKind::IsADirectory => {
            ("this is a folder".to_owned(), "name the cluster file with -f, or a kubespray inventory with -i")
        }
        _ => (format!("cannot read the file: {error}"), "check its permissions, or name another with -f"),
    };
    SpecError::new(name, message, fix)
}

/// Makes the paths that this file gave absolute, so that they mean the same from any working directory.
fn anchor_paths(mut loaded: Loaded, name: &str, path: &Path) -> Result<Loaded, SpecError> {
    let file = std::path::absolute(path).map_err(|error| unreadable(name, &error))?;
    let folder = file.parent().unwrap_or(&file);
    let Loaded { spec, origins } = &mut loaded;
    let registries = spec.images.registries.iter_mut().flatten().flat_map(|(name, registry)| {
        [&mut registry.ca_file, &mut registry.password_file].map(|path| (format!("images.registries.{name}"), path))
    });
    let pulling = registries.chain([("proxy.passwordFile".to_owned(), &mut spec.proxy.password_file)]);
    let shared =
        [("artifacts.directory", &mut spec.artifacts.directory), ("ssh.identityFile", &mut spec.ssh.identity_file)];
    let own = spec
        .hosts
        .iter_mut()
        .map(|host| (format!("hosts.{}.ssh.identityFile", host.name), &mut host.ssh.identity_file));
    let anchor = |written: &str| absolute(written, folder, std::env::home_dir().as_deref());
    let anchor_own = |field: &str, value: &mut String| {
        if origins.0.get(field).is_some_and(|origin| origin.file == name) {
            *value = anchor(value);
        }
    };
    for (field, value) in shared.into_iter().map(|(field, value)| (field.to_owned(), value)).chain(pulling).chain(own) {
        value.iter_mut().for_each(|value| anchor_own(&field, value));
    }
    spec.visit_settings_paths(anchor_own);
    for (_, addon) in &mut loaded.spec.addons.0 {
        addon.chart = addon.chart_path().map(anchor).or(addon.chart.take());
        addon.manifest = addon.manifest.as_deref().map(anchor);
        addon_files::load(addon);
    }
    Ok(loaded)
}

fn absolute(written: &str, folder: &Path, home: Option<&Path>) -> String {
    let path = match (written.strip_prefix("~/"), home) {
        (Some(rest), Some(home)) => home.join(rest.trim_start_matches('/')),
        // OpenSSH expands `~user/` and `%d/` itself, and the checks report an empty path.
        _ if written.is_empty() || written.starts_with(['~', '%']) => return written.to_owned(),
        _ => folder.join(written),
    };
    path.components().collect::<PathBuf>().display().to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILE: &str = "{apiVersion: quorate/v1, name: a, ssh: {identityFile: shared},
                         hosts: [{name: a, roles: [etcd], ssh: {identityFile: keys/a}}]}";

    #[test]
    fn paths_are_relative_to_the_file_that_gave_them() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("cluster.yaml");
        let inside = |name: &str| Some(folder.path().join(name).display().to_string());
        std::fs::write(&path, FILE).unwrap();
        let spec = load(None, &path, Faults::Refuse).unwrap().spec;
        assert_eq!((spec.ssh.identity_file, &spec.hosts[0].ssh.identity_file), (inside("shared"), &inside("keys/a")));

        std::fs::write(&path, "artifacts: {directory: ./bundle}").unwrap();
        let spec = load(spec::parse("inventory", FILE.as_bytes()).ok(), &path, Faults::Refuse).unwrap().spec;
        assert_eq!((spec.artifacts.directory, spec.ssh.identity_file), (inside("bundle"), Some("shared".to_owned())));
    }

    #[test]
    fn the_home_folder_is_expanded() {
        let absolute = |written| absolute(written, Path::new("/work"), Some(Path::new("/home/me")));
        assert_eq!(["~/.ssh/id", "/etc/id", "%d/id"].map(absolute), ["/home/me/.ssh/id", "/etc/id", "%d/id"]);
    }

    #[test]
    fn missing_and_endless_files_are_explained() {
        let folder = tempfile::tempdir().unwrap();
        assert!(
            load(None, &folder.path().join("cluster.yaml"), Faults::Refuse).unwrap_err().fix.contains("quorate init")
        );
        assert!(load(None, folder.path(), Faults::Refuse).unwrap_err().message.contains("folder"));
        assert!(load(None, Path::new("/dev/zero"), Faults::Refuse).unwrap_err().message.contains("8 MiB"));
    }
}
