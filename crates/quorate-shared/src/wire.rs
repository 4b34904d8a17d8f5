//! The frames that the operator's side and the helper exchange over SSH's standard input and output.
//!
//! A frame is two big-endian 32-bit lengths, a JSON header and a blob. Frames carry keys, so they have no `Debug`
//! and no error quotes one.

use std::io;
use std::sync::OnceLock;
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use quorate_model::rpc::Destination;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufWriter};
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::time::timeout;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
pub const CHUNK_BYTES: usize = 512 << 10;
/// How many chunks of an upload may be unacknowledged. It bounds memory, and how long a call waits behind them.
pub const WINDOW: usize = 4;
pub const MAX_BLOB_BYTES: usize = 256 << 20;
const MAX_HEADER_BYTES: usize = 1 << 20;
const LENGTHS_BYTES: usize = 8;
/// Read beyond the frame at hand. It is little, since it must be copied once the next frame's length is known.
const READ_AHEAD_BYTES: usize = 8 << 10;
const BEAT: Duration = Duration::from_secs(1);

/// Chosen by the operator's side for each call or upload.
pub type Id = u64;

#[derive(Serialize, Deserialize)]
pub enum Header {
    /// The helper's first frame. Its form never changes, so that any two versions can tell that they differ.
    Hello {
        version: String,
    },
    Beat,
    /// The blob is the request as JSON.
    Call {
        id: Id,
        method: String,
    },
    Upload {
        id: Id,
        to: Destination,
    },
    /// The blob is the next part of an upload.
    Chunk {
        id: Id,
    },
    End {
        id: Id,
        sha256: String,
    },
    Cancel {
        id: Id,
    },
    /// The helper has taken one chunk.
    Ack {
        id: Id,
    },
    /// The blob is the reply as JSON.
    Reply {
        id: Id,
    },
    /// The blob is the message.
    Fail {
        id: Id,
    },
}

pub struct Frame {
    pub header: Header,
    pub blob: Bytes,
}

#[derive(Debug, thiserror::Error)]
pub enum Ended {
    #[error("the connection closed")]
    Closed,
    #[error("nothing was heard for {0} s")]
    Silent(u32),
    #[error("something other than Quorate wrote to the connection")]
    Garbled,
    #[error("a reply was larger than the limit of {0} MiB")]
    Oversized(usize),
    #[error("the connection failed: {0}")]
    Io(#[from] io::Error),
}

/// A thread that serves only connections, so that no other work in the process can hold up a heartbeat.
pub fn runtime() -> io::Result<&'static Handle> {
    static RUNTIME: OnceLock<io::Result<Runtime>> = OnceLock::new();
    let build = || Builder::new_multi_thread().worker_threads(1).thread_name("wire").enable_all().build();
    RUNTIME.get_or_init(build).as_ref().map(Runtime::handle).map_err(|error| io::Error::other(error.to_string()))
}

/// Queues frames. The stream closes when the last clone is dropped.
#[derive(Clone)]
pub struct Sender(UnboundedSender<Frame>);

impl Sender {
    /// The future writes the frames, and a heartbeat in each second without one.
    pub fn new<W: AsyncWrite + Unpin>(stream: W) -> (Self, impl Future<Output = io::Result<()>>) {
        let (sender, queue) = mpsc::unbounded_channel();
        (Self(sender), write_frames(BufWriter::new(stream), queue))
    }

    pub fn send(&self, header: Header) {
        self.send_with(header, Bytes::new());
    }

    pub fn send_with(&self, header: Header, blob: impl Into<Bytes>) {
        // A broken connection is reported once, by its receiver.
        self.0.send(Frame { header, blob: blob.into() }).ok();
    }
}

async fn write_frames(mut stream: impl AsyncWrite + Unpin, mut queue: UnboundedReceiver<Frame>) -> io::Result<()> {
    let beat = |_| Some(Frame { header: Header::Beat, blob: Bytes::new() });
    while let Some(frame) = timeout(BEAT, queue.recv()).await.unwrap_or_else(beat) {
        let header = serde_json::to_vec(&frame.header)?;
        for length in [header.len(), frame.blob.len()] {
            stream.write_u32(length.try_into().map_err(io::Error::other)?).await?;
        }
        stream.write_all(&header).await?;
        stream.write_all(&frame.blob).await?;
        if queue.is_empty() {
            stream.flush().await?;
        }
    }
    Ok(())
}

enum Taken {
    Whole(Frame),
    Lacks(usize),
}

pub struct Receiver<R> {
    stream: R,
    buffer: BytesMut,
    patience_seconds: u32,
}

impl<R: AsyncRead + Unpin> Receiver<R> {
    pub fn new(stream: R, patience_seconds: u32) -> Self {
        Self { stream, buffer: BytesMut::new(), patience_seconds }
    }

    /// The next frame that is not a heartbeat. Any byte is a sign of life, so a slow link is not taken for a dead one.
    pub async fn next(&mut self) -> Result<Frame, Ended> {
        self.next_within(|_| MAX_BLOB_BYTES).await
    }

    /// Likewise, with the largest blob that each header may have. A larger one is not read.
    pub async fn next_within(&mut self, limit: impl Fn(&Header) -> usize) -> Result<Frame, Ended> {
        // Counting waits instead of reading a clock keeps a pause of this process from being blamed on the peer.
        let mut silent = 0;
        loop {
            let wanted = match self.take_frame(&limit)? {
                Taken::Whole(Frame { header: Header::Beat, .. }) => continue,
                Taken::Whole(frame) => return Ok(frame),
                Taken::Lacks(bytes) => bytes + READ_AHEAD_BYTES,
            };
            self.buffer.reserve(wanted);
            match timeout(BEAT, self.stream.read_buf(&mut (&mut self.buffer).limit(wanted))).await.ok().transpose()? {
                Some(0) => return Err(Ended::Closed),
                Some(_) => silent = 0,
                None => silent += 1,
            }
            if silent >= self.patience_seconds {
                return Err(Ended::Silent(silent));
            }
        }
    }

    fn take_frame(&mut self, limit: impl Fn(&Header) -> usize) -> Result<Taken, Ended> {
        let Some(mut lengths) = self.buffer.get(..LENGTHS_BYTES) else { return Ok(Taken::Lacks(LENGTHS_BYTES)) };
        let (header, blob) = (lengths.get_u32() as usize, lengths.get_u32() as usize);
        if header > MAX_HEADER_BYTES || blob > MAX_BLOB_BYTES {
            return Err(Ended::Garbled);
        }
        let start = LENGTHS_BYTES + header;
        let Some(header) = self.buffer.get(LENGTHS_BYTES..start) else {
            return Ok(Taken::Lacks(start - self.buffer.len()));
        };
        let header = serde_json::from_slice(header).map_err(|_| Ended::Garbled)?;
        if blob > limit(&header) {
            return Err(Ended::Oversized(limit(&header) >> 20));
        } else if let lacking @ 1.. = (start + blob).saturating_sub(self.buffer.len()) {
            return Ok(Taken::Lacks(lacking));
        }
        self.buffer.advance(start);
        Ok(Taken::Whole(Frame { header, blob: self.buffer.split_to(blob).freeze() }))
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::duplex;

    use super::*;

    #[tokio::test]
    async fn frames_arrive_whole_and_in_order_through_a_narrow_pipe() {
        let (near, far) = duplex(7);
        let (sender, writing) = Sender::new(near);
        tokio::spawn(writing);
        let blobs = [vec![], vec![b'\n'; 1], (0..=255).cycle().take(20_000).collect()];
        for (id, blob) in (0..).zip(&blobs) {
            sender.send(Header::Beat);
            sender.send_with(Header::Chunk { id }, blob.clone());
        }
        drop(sender);
        let mut receiver = Receiver::new(far, 60);
        for (wanted, blob) in (0..).zip(&blobs) {
            let frame = receiver.next().await.unwrap();
            assert!(matches!(frame.header, Header::Chunk { id } if id == wanted));
            assert_eq!(frame.blob, blob);
        }
        assert!(matches!(receiver.next().await, Err(Ended::Closed)));
    }

    #[tokio::test]
    async fn an_idle_sender_beats_and_a_silent_one_is_given_up() {
        let (near, mut far) = duplex(64);
        let (_sender, writing) = Sender::new(near);
        tokio::spawn(writing);
        let (_mute, listening) = duplex(64);
        let mut receiver = Receiver::new(listening, 1);
        let mut beat = [0; 14];
        let (heard, silence) = tokio::join!(far.read_exact(&mut beat), receiver.next());
        heard.unwrap();
        assert_eq!(&beat, b"\0\0\0\x06\0\0\0\0\"Beat\"");
        assert!(matches!(silence, Err(Ended::Silent(1))));
    }

    #[tokio::test]
    async fn stray_text_is_refused_without_being_quoted() {
        for stray in [&b"Welcome to n1, secret"[..], b"\0\0\0\x06\0\0\0\0secret"] {
            assert!(matches!(Receiver::new(stray, 60).next().await, Err(Ended::Garbled)));
        }
    }

    #[tokio::test]
    async fn fuzzed_frames_end_and_hold_no_more_than_was_sent() {
        let mut whole = Vec::new();
        let (sender, writing) = Sender::new(&mut whole);
        sender.send(Header::Hello { version: VERSION.into() });
        sender.send_with(Header::Call { id: 1, method: "Inspect".into() }, "{}");
        sender.send_with(Header::Chunk { id: 2 }, vec![7; 40]);
        sender.send(Header::End { id: 2, sha256: "5eed".into() });
        drop(sender);
        writing.await.unwrap();
        for bytes in quorate_model::testing::mutants(&whole) {
            let (mut receiver, mut held) = (Receiver::new(&bytes[..], 60), 0);
            while let Ok(frame) = receiver.next().await {
                held += LENGTHS_BYTES + frame.blob.len();
                assert!(held <= bytes.len(), "{bytes:?}");
            }
        }
    }
}
