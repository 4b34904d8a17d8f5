//! Runs a program as `nobody`, in namespaces of its own that end with it.

use std::fs;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use quorate_model::base::Secret;
use quorate_model::rpc::{Executable, TRIAL_KEY, TRIAL_ROOT, Tried, TryProgram};
use quorate_shared::command;

use crate::runtime::images::ctr;
use crate::sys::state::HostState;

const NOBODY: u32 = 65534;

/// They answer within a second, unless the host is very busy.
const ANSWER_WITHIN: Duration = Duration::from_secs(60);

pub async fn run(state: Arc<HostState>, request: TryProgram) -> Result<Tried> {
    state.require_lock()?;
    // Namespaces belong to a thread and its children, so this one does nothing else.
    let (answer, answered) = tokio::sync::oneshot::channel();
    std::thread::Builder::new().spawn(move || {
        let work = || {
            isolate().context("cannot make a sandbox")?;
            tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(inside(&state, &request))
        };
        answer.send(work()).ok();
    })?;
    answered.await?
}

fn isolate() -> nix::Result<()> {
    const NONE: Option<&str> = None;
    unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWNET)?;
    // As a slave it holds no volume that the host unmounts meanwhile.
    mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_SLAVE, NONE)?;
    mount(Some("tmpfs"), "/tmp", Some("tmpfs"), MsFlags::MS_NOSUID | MsFlags::MS_NODEV, Some("mode=755"))
}

async fn inside(state: &HostState, request: &TryProgram) -> Result<Tried> {
    write(Path::new(TRIAL_KEY), rcgen::KeyPair::generate()?.serialize_pem().as_bytes())?;
    for file in &request.files {
        write(Path::new(&format!("{TRIAL_ROOT}{}", file.path)), file.text.as_bytes())?;
    }
    match &request.executable {
        Executable::Installed(path) => ask(&state.path(path), request).await,
        Executable::Sent(program) => {
            let path = Path::new(TRIAL_ROOT).join(program.file_name());
            write(&path, &state.sent_for_trial(*program).context("the program has not been sent")?)?;
            ask(&path, request).await
        }
        Executable::InImage { image, command } => {
            // containerd names the image's snapshot after this path.
            let root = format!("/tmp/quorate-trial-{}", image.replace(|letter: char| !letter.is_alphanumeric(), "-"));
            fs::create_dir(&root)?;
            ctr(&["images", "mount", image, &root]).await?;
            let tried = async { ask(&find(&root, command)?, request).await }.await;
            ctr(&["images", "unmount", "--rm", &root]).await?;
            tried
        }
    }
}

fn find(root: &str, command: &str) -> Result<PathBuf> {
    let folders = command::PATH.split(':').chain([""]);
    let mut paths = folders.map(|folder| PathBuf::from(format!("{root}{folder}/{command}")));
    paths.find(|path| path.is_file()).with_context(|| format!("the image has no {command}"))
}

/// The file and its folders become `nobody`'s.
fn write(path: &Path, contents: &[u8]) -> std::io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::write(path, contents)?;
    path.ancestors().take_while(|path| path.starts_with(TRIAL_ROOT)).try_for_each(|path| {
        fs::set_permissions(path, fs::Permissions::from_mode(0o700))?;
        chown(path, Some(NOBODY), Some(NOBODY))
    })
}

async fn ask(program: &Path, request: &TryProgram) -> Result<Tried> {
    const LOG: &str = "/tmp/log";
    let mut command = command::new(&program.to_string_lossy());
    command.args(&request.args).envs(request.env.iter().map(|(name, value)| (name, value.expose())));
    command.current_dir(TRIAL_ROOT).uid(NOBODY).gid(NOBODY).stdout(Stdio::null()).stderr(fs::File::create(LOG)?);
    let mut child = loop {
        match command.spawn() {
            // Another thread's child has the new file open, until it runs its own program.
            Err(error) if error.kind() == std::io::ErrorKind::ExecutableFileBusy => {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
            Err(error) if error.kind() != std::io::ErrorKind::PermissionDenied => {
                return Ok(Tried { has_failed: true, log: Secret::new(format!("it cannot be started: {error}")) });
            }
            spawned => break spawned.context("it cannot be started")?,
        }
    };
    let status = tokio::time::timeout(ANSWER_WITHIN, child.wait()).await.ok().transpose()?;
    child.kill().await.ok();
    let log = quorate_shared::bounded::read(Path::new(LOG), 1 << 20)?;
    Ok(Tried {
        has_failed: status.is_some_and(|status| !status.success()),
        log: Secret::new(String::from_utf8_lossy(&log)),
    })
}

#[cfg(test)]
mod tests {
    use quorate_model::base::File;

    use super::*;

    #[tokio::test]
    #[ignore = "needs root"]
    async fn the_program_has_its_files_and_neither_rights_nor_a_network() {
        let state = Arc::new(HostState::at("/"));
        state.mark_locked();
        let script =
            format!("exec >&2; id -u; cat {TRIAL_ROOT}/etc/a; echo $A; grep -c 0 /proc/self/net/route; exit 1");
        let request = TryProgram {
            executable: Executable::Installed("/bin/sh".to_owned()),
            args: vec!["-c".to_owned(), script],
            env: [("A".to_owned(), Secret::new("b"))].into(),
            files: vec![File::private("/etc/a", &Secret::new("text\n"))],
        };
        let tried = run(state, request).await.unwrap();
        assert_eq!((tried.has_failed, tried.log.expose()), (true, "65534\ntext\nb\n0\n"));
        assert!(!Path::new(TRIAL_ROOT).exists());
    }
}
