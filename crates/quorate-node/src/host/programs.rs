//! Replacing a program so that the old one can be put back. Whose file it is does not change.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use quorate_model::rpc::{Switch, SwitchPrograms};
use quorate_shared::digest::sha256_of;

use crate::sys::disk::unless_absent;
use crate::sys::installed;
use crate::sys::state::{HostState, check_ownable};

/// Where the next version of the program at `path` goes. A reset then finds what a killed upgrade has left.
pub fn prepare_for(state: &HostState, path: &str) -> Result<PathBuf> {
    let [next, old] = [uploaded, previous].map(|place| place(Path::new(path)).display().to_string());
    state.own(&[&next, &old], None)?;
    Ok(state.path(&next))
}

fn uploaded(program: &Path) -> PathBuf {
    beside(program, "next")
}

fn previous(program: &Path) -> PathBuf {
    beside(program, "previous")
}

fn beside(program: &Path, kind: &str) -> PathBuf {
    program.with_file_name(format!(".{}.quorate-{kind}", program.file_name().unwrap_or_default().display()))
}

pub fn switch(state: &HostState, SwitchPrograms { paths, to, stale }: SwitchPrograms) -> Result<()> {
    installed::note(state, |record| record.stale.extend(stale))?;
    for path in paths {
        check_ownable(&path)?;
        let program = state.path(&path);
        let exchange = || {
            match to {
                // After a killed run, the previous one that is there is the one that ran.
                Switch::Uploaded if sha256_of(&program)? == sha256_of(&uploaded(&program))? => {
                    fs::remove_file(uploaded(&program))?;
                }
                Switch::Uploaded => {
                    unless_absent(fs::remove_file(previous(&program)))?;
                    fs::hard_link(&program, previous(&program))?;
                    fs::rename(uploaded(&program), &program)?;
                }
                Switch::Previous => unless_absent(fs::rename(previous(&program), &program))?,
                Switch::Keep => unless_absent(fs::remove_file(previous(&program)))?,
            }
            program.parent().map_or(Ok(()), |folder| File::open(folder)?.sync_all())
        };
        exchange().with_context(|| format!("cannot replace {path}"))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_program_that_ran_comes_back_after_a_repeated_switch() {
        let (_root, state) = crate::host::fixture::host_with(&[("/usr/bin/kubelet", "old")]);
        state.mark_locked();
        let program = state.path("/usr/bin/kubelet");
        let go =
            |to| switch(&state, SwitchPrograms { paths: vec!["/usr/bin/kubelet".into()], to, stale: None }).unwrap();
        for _ in 0..2 {
            fs::write(uploaded(&program), "new").unwrap();
            go(Switch::Uploaded);
            assert_eq!(fs::read_to_string(&program).unwrap(), "new");
        }
        go(Switch::Previous);
        assert_eq!(fs::read_to_string(&program).unwrap(), "old");
        assert_eq!(fs::read_dir(state.path("/usr/bin")).unwrap().count(), 1);
    }
}
