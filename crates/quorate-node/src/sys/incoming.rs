//! The receiving end of an upload.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;

use anyhow::{Context as _, Result, ensure};
use aws_lc_rs::digest::{Context, SHA256};
use bytes::Bytes;
use nix::fcntl::{FcntlArg, fcntl};
use quorate_shared::wire::{CHUNK_BYTES, Header, Id, Sender, WINDOW};
use tokio::sync::mpsc;

pub enum Part {
    Chunk(Bytes),
    End { sha256: String },
}

pub enum Incoming {
    Upload {
        id: Id,
        sender: Sender,
        parts: mpsc::Receiver<Part>,
        hash: Box<Context>,
    },
    /// An empty chunk is the last.
    Unpacked(mpsc::Receiver<io::Result<Bytes>>),
}

impl Incoming {
    pub(crate) fn new(id: Id, sender: Sender) -> (mpsc::Sender<Part>, Self) {
        let (feed, parts) = mpsc::channel(WINDOW + 1);
        (feed, Self::Upload { id, sender, parts, hash: Box::new(Context::new(&SHA256)) })
    }

    /// The contents of a compressed file whose digest has been checked.
    pub fn unpacking(file: File) -> Result<Self> {
        let (mut contents, (feed, chunks)) = (zstd::Decoder::new(file)?, mpsc::channel(2));
        let mut next = move || {
            let mut chunk = Vec::with_capacity(CHUNK_BYTES);
            contents.by_ref().take(CHUNK_BYTES as u64).read_to_end(&mut chunk).map(|_| chunk.into())
        };
        tokio::task::spawn_blocking(move || while feed.blocking_send(next()).is_ok() {});
        Ok(Self::Unpacked(chunks))
    }

    /// The next chunk, or `None` once all have come and their hash is right.
    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        const BROKEN: &str = "the upload was broken off";
        match self {
            Self::Unpacked(chunks) => Ok(Some(chunks.recv().await.context(BROKEN)??).filter(|chunk| !chunk.is_empty())),
            Self::Upload { id, sender, parts, hash } => match parts.recv().await.context(BROKEN)? {
                Part::Chunk(chunk) => {
                    sender.send(Header::Ack { id: *id });
                    hash.update(&chunk);
                    Ok(Some(chunk))
                }
                Part::End { sha256 } => {
                    ensure!(hex::encode(hash.clone().finish()) == sha256, "the upload arrived damaged");
                    Ok(None)
                }
            },
        }
    }
}

/// The most that Linux grants by default.
const WIDE_BYTES: i32 = 1 << 20;

/// Lets both ends work for longer between switches. What is no pipe stays as it is.
pub fn widen(pipe: impl AsFd) {
    fcntl(pipe, FcntlArg::F_SETPIPE_SZ(WIDE_BYTES)).ok();
}
