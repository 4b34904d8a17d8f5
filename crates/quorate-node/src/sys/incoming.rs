//! The receiving end of an upload.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::AsFd;

use anyhow::{Context as _, Result, ensure};
use aws_lc_rs::digest::{Context, SHA256};
use bytes::Bytes;
use nix::fcntl::{FcntlArg, fcntl};
use quorate_shared::wire::{Header, Id, Sender, WINDOW};
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;

/// Small enough to stay in the processor's cache from unpacking to writing.
const BLOCK_BYTES: usize = 256 << 10;
/// After so many, a call that was cancelled stops.
const BLOCKS_AT_ONCE: usize = 16;

pub enum Part {
    Chunk(Bytes),
    End { sha256: String },
}

pub enum Incoming {
    Upload { id: Id, sender: Sender, parts: mpsc::Receiver<Part>, hash: Box<Context> },
    Packed(Box<dyn BufRead + Send>),
}

impl Incoming {
    pub(crate) fn new(id: Id, sender: Sender) -> (mpsc::Sender<Part>, Self) {
        let (feed, parts) = mpsc::channel(WINDOW + 1);
        (feed, Self::Upload { id, sender, parts, hash: Box::new(Context::new(&SHA256)) })
    }

    /// The contents of a compressed file whose digest has been checked.
    pub fn unpacking(file: File) -> Result<Self> {
        Ok(Self::Packed(Box::new(BufReader::with_capacity(BLOCK_BYTES, zstd::Decoder::new(file)?))))
    }

    /// Succeeds once all has come and its hash is right.
    pub async fn copy_to<W: Write + Send + 'static>(self, mut sink: W) -> Result<W> {
        match self {
            Self::Packed(mut contents) => loop {
                let copy = move || copy_blocks(&mut contents, &mut sink).map(|is_done| (is_done, contents, sink));
                match spawn_blocking(copy).await?? {
                    (true, _, sink) => return Ok(sink),
                    (false, rest, so_far) => (contents, sink) = (rest, so_far),
                }
            },
            Self::Upload { id, sender, mut parts, mut hash } => loop {
                match parts.recv().await.context("the upload was broken off")? {
                    Part::Chunk(chunk) => {
                        sender.send(Header::Ack { id });
                        hash.update(&chunk);
                        sink = spawn_blocking(move || sink.write_all(&chunk).map(|()| sink)).await??;
                    }
                    Part::End { sha256 } => {
                        ensure!(hex::encode(hash.finish()) == sha256, "the upload arrived damaged");
                        return Ok(sink);
                    }
                }
            },
        }
    }
}

/// Whether the contents have ended.
fn copy_blocks(contents: &mut impl BufRead, sink: &mut impl Write) -> io::Result<bool> {
    for _ in 0..BLOCKS_AT_ONCE {
        let block = contents.fill_buf()?;
        let length = sink.write_all(block).map(|()| block.len())?;
        contents.consume(length);
    }
    Ok(contents.fill_buf()?.is_empty())
}

/// The most that Linux grants by default.
const WIDE_BYTES: i32 = 1 << 20;

/// Lets both ends work for longer between switches. What is no pipe stays as it is.
pub fn widen(pipe: impl AsFd) {
    fcntl(pipe, FcntlArg::F_SETPIPE_SZ(WIDE_BYTES)).ok();
}
