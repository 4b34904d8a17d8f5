//! Images in containerd's `k8s.io` namespace, where the kubelet looks for them.

use quorate_model::rpc::PinImages;
use std::collections::BTreeSet;
use std::io::{self, PipeWriter, Write};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use quorate_model::base::Arch;
use quorate_model::rpc::PullImage;
use quorate_shared::command;

use super::cri_images;
use crate::sys::blocking;
use crate::sys::disk::entries;
use crate::sys::incoming::{Incoming, widen};
use crate::sys::state::HostState;

const INGEST_DIR: &str = "io.containerd.content.v1.content/ingest";
/// Long enough to unpack an image, which receives nothing, on a slow disk.
const STALL: Duration = Duration::from_secs(300);
const STARTING_SECONDS: u32 = 30;
const NAMESPACE: [&str; 2] = ["--namespace", "k8s.io"];

pub async fn ctr(arguments: &[&str]) -> Result<String> {
    command::run("ctr", &[&NAMESPACE, arguments].concat()).await
}

pub async fn pull(state: Arc<HostState>, PullImage { reference }: PullImage) -> Result<()> {
    state.require_lock()?;
    // The image service starts a moment after containerd's socket answers.
    let mut held = cri_images::list(&state).await;
    for _ in 0..STARTING_SECONDS * 5 {
        if held.is_ok() {
            break;
        }
        tokio::time::sleep(Duration::from_millis(200)).await;
        held = cri_images::list(&state).await;
    }
    if !held?.contains_key(&reference) {
        let pulled = tokio::select! {
            pulled = cri_images::pull(&state, &reference) => pulled,
            () = stall(&state) => Err(anyhow!("no data has come for {} s", STALL.as_secs())),
        };
        pulled.with_context(|| format!("cannot pull {reference}"))?;
    }
    record(&state, [reference].into()).await
}

/// Ends when the layers that containerd is receiving have stayed the same for too long.
async fn stall(state: &HostState) {
    let received = || -> Vec<u64> {
        entries(state.path(&super::config::root(state)).join(INGEST_DIR))
            .filter_map(|layer| Some(layer.path().join("data").metadata().ok()?.len()))
            .collect()
    };
    loop {
        let before = received();
        tokio::time::sleep(STALL).await;
        if received() == before {
            return;
        }
    }
}

pub async fn import(state: Arc<HostState>, references: BTreeSet<String>, archive: Incoming) -> Result<()> {
    // Unless it is told, ctr also wants the 32-bit images that an index lists, and an archive lacks those.
    let platform = Arch::from_machine(std::env::consts::ARCH).map(|arch| format!("--platform=linux/{arch}"));
    let (output, input) = io::pipe()?;
    widen(&input);
    let ctr = command::new("ctr")
        // It only copies, with a small heap. Go's further threads and frequent collections would take time from containerd.
        .envs([("GOMAXPROCS", "1"), ("GOGC", "400")])
        .args(NAMESPACE)
        .args(["images", "import"])
        .args(platform)
        .arg("-")
        .stdin(output)
        .spawn()
        .context("cannot run ctr")?;
    let feed = async { archive.copy_to(ToCtr(input)).await.map(drop) };
    let finish = async {
        let output = ctr.wait_with_output().await?;
        ensure!(
            output.status.success(),
            "containerd refused the image: {}",
            String::from_utf8_lossy(&output.stderr).trim()
        );
        Ok(())
    };
    tokio::try_join!(feed, finish)?;
    pin(state.clone(), PinImages(references.iter().map(|name| (name.clone(), true)).collect())).await?;
    record(&state, references).await
}

/// Ctr stops reading at the archive's end mark or at an error, and its exit status tells which.
struct ToCtr(PipeWriter);

impl Write for ToCtr {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write_all(bytes).ok();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// An image from an archive cannot be pulled again once the kubelet has collected it.
pub async fn pin(state: Arc<HostState>, PinImages(images): PinImages) -> Result<()> {
    state.require_lock()?;
    for (name, is_pinned) in images {
        ctr(&[
            "images",
            "label",
            &name,
            &format!("io.cri-containerd.pinned={}", if is_pinned { "pinned" } else { "" }),
        ])
        .await?;
    }
    Ok(())
}

async fn record(state: &Arc<HostState>, references: BTreeSet<String>) -> Result<()> {
    blocking(state, |state| crate::sys::installed::note(state, |record| record.owned.images.extend(references))).await
}
