//! Reads a kubespray inventory, and finds its vault password if it turns out to need one.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

pub use quorate_kubespray::{Imported, InventoryError, Outcome, VariableReport};
use quorate_model::base::Secret;
use quorate_shared::bounded;

const PASSWORD_FILE_VARIABLE: &str = "ANSIBLE_VAULT_PASSWORD_FILE";
const PASSWORD_BYTES: usize = 64 << 10;

pub fn load(path: &Path, vault_password_file: Option<&Path>) -> Result<Imported, InventoryError> {
    let from_environment =
        || std::env::var_os(PASSWORD_FILE_VARIABLE).filter(|file| !file.is_empty()).map(PathBuf::from);
    let file = vault_password_file.map(Path::to_owned).or_else(from_environment);
    let ask = move || file.as_deref().map_or_else(|| Ok(prompt()), |file| read_password(file).map(Some));
    quorate_kubespray::import(path, Box::new(ask))
}

fn prompt() -> Option<Secret> {
    let has_operator = io::stdin().is_terminal() && io::stderr().is_terminal();
    has_operator
        .then(|| rpassword::prompt_password("Vault password: ").ok())
        .flatten()
        .map(|text| Secret::new(text.trim()))
}

/// The file may be a pipe, as in `<(pass show vault)`. Unlike Ansible, Quorate never runs it.
fn read_password(path: &Path) -> Result<Secret, InventoryError> {
    let error = |message: String, fix: &str| InventoryError {
        file: path.display().to_string(),
        line: None,
        message,
        fix: fix.to_owned(),
    };
    let in_home = path.strip_prefix("~").ok().and_then(|rest| Some(std::env::home_dir()?.join(rest)));
    let text = bounded::read_text(in_home.as_deref().unwrap_or(path), PASSWORD_BYTES).map_err(|cause| {
        error(format!("cannot read the vault password: {cause}"), "check the path and its permissions")
    })?;
    if text.starts_with("#!") {
        let fix = "run it yourself, as in --vault-password-file <(SCRIPT)";
        return Err(error("the vault password file is a script, and Quorate runs none".to_owned(), fix));
    }
    let password = text.trim_start_matches('\u{feff}').trim_ascii();
    if password.is_empty() || text.len() > PASSWORD_BYTES {
        let message = format!("the vault password is empty, or longer than the limit of {} KiB", PASSWORD_BYTES >> 10);
        return Err(error(message, "put only the password in the file"));
    }
    Ok(Secret::new(password))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_password_file_is_read_and_never_run() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("password");
        let read = |text: &str| fs::write(&file, text).map(|()| read_password(&file)).unwrap();
        assert_eq!(read("\u{feff}open sesame\r\n").unwrap().expose(), "open sesame");
        assert!(read("#!/bin/sh\necho open sesame\n").unwrap_err().message.contains("is a script"));
        assert!(read("\n").unwrap_err().message.contains("is empty"));
    }

    #[test]
    fn a_password_file_is_opened_only_when_something_is_encrypted() {
        let example = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples/kubespray/two-addresses");
        assert_eq!(load(&example, Some(Path::new("no-such-file"))).unwrap().spec.hosts.len(), 6);
    }
}
