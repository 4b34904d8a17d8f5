//! The receiving end of an upload.

use std::os::fd::AsFd;

use anyhow::{Context as _, Result, ensure};
use aws_lc_rs::digest::{Context, SHA256};
use bytes::Bytes;
use nix::fcntl::{FcntlArg, fcntl};
use quorate_shared::wire::{Header, Id, Sender, WINDOW};
use tokio::sync::mpsc;

pub(crate) enum Part {
    Chunk(Bytes),
    End { sha256: String },
}

pub struct Incoming {
    id: Id,
    sender: Sender,
    parts: mpsc::Receiver<Part>,
    hash: Context,
}

impl Incoming {
    pub(crate) fn new(id: Id, sender: Sender) -> (mpsc::Sender<Part>, Self) {
        let (feed, parts) = mpsc::channel(WINDOW + 1);
        (feed, Self { id, sender, parts, hash: Context::new(&SHA256) })
    }

    /// The next chunk, or `None` once all have come and their hash is right.
    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        match self.parts.recv().await.context("the upload was broken off")? {
            Part::Chunk(chunk) => {
                self.sender.send(Header::Ack { id: self.id });
                self.hash.update(&chunk);
                Ok(Some(chunk))
            }
            Part::End { sha256 } => {
                ensure!(hex::encode(self.hash.clone().finish()) == sha256, "the upload arrived damaged");
                Ok(None)
            }
        }
    }
}

/// The most that Linux grants by default.
const WIDE_BYTES: i32 = 1 << 20;

/// Lets both ends work for longer between switches. What is no pipe stays as it is.
pub fn widen(pipe: impl AsFd) {
    fcntl(pipe, FcntlArg::F_SETPIPE_SZ(WIDE_BYTES)).ok();
}
