//! What a dialler and a temporary listener say to each other.
//!
//! 1. The dialler sends [`GREETING`] and a nonce. The listener answers with an [`Answer`]. Both are small.
//! 2. The dialler sends one full segment, then a bulk payload. The listener confirms each.
//! 3. The listener does the same the other way.

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use quorate_model::base::NodeName;
use serde::{Deserialize, Serialize};
use socket2::SockRef;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

pub const GREETING: &[u8; 16] = b"quorate-probe/1\n";
pub const NONCE_BYTES: usize = 32;
/// More than two jumbo frames, and little enough that many probes share a slow link.
const BULK_BYTES: usize = 20_000;
const PIECE_BYTES: usize = 4000;
const MORE: u8 = b'.';
const DONE: u8 = b'!';

#[derive(Serialize, Deserialize)]
pub struct Answer {
    pub nonce: String,
    pub token: String,
    pub name: NodeName,
    pub source: IpAddr,
}

/// [`NONCE_BYTES`] of random text.
pub fn nonce() -> io::Result<String> {
    let mut bytes = [0; NONCE_BYTES / 2];
    aws_lc_rs::rand::fill(&mut bytes).map_err(|_| io::Error::other("no random numbers"))?;
    Ok(hex::encode(bytes))
}

/// A connection whose reads fail with `TimedOut` when nothing has moved for a while, however long the whole takes.
pub struct Wire {
    pub stream: TcpStream,
    pub deadline: Duration,
}

impl Wire {
    pub async fn read<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes).await.map(|()| bytes)
    }

    async fn fill(&mut self, mut rest: &mut [u8]) -> io::Result<()> {
        while !rest.is_empty() {
            match timeout(self.deadline, self.stream.read(rest)).await?? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                count => rest = &mut rest[count..],
            }
        }
        Ok(())
    }

    pub async fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        timeout(self.deadline, self.stream.write_all(bytes)).await?
    }

    /// Its length in two bytes, then the body.
    pub async fn write_frame(&mut self, body: &[u8]) -> io::Result<()> {
        let length = u16::try_from(body.len()).map_err(io::Error::other)?;
        self.write(&[&length.to_be_bytes(), body].concat()).await
    }

    pub async fn read_frame(&mut self) -> io::Result<Vec<u8>> {
        let mut body = vec![0; u16::from_be_bytes(self.read().await?).into()];
        self.fill(&mut body).await.map(|()| body)
    }

    pub async fn send_large(&mut self) -> io::Result<()> {
        // On virtual links, bulk data travels as oversized offloaded packets that no MTU stops. A lone segment does not.
        let segment = SockRef::from(&self.stream).tcp_mss()? as usize;
        for size in [segment.saturating_sub(2).min(BULK_BYTES), BULK_BYTES] {
            // Random, so that a compressing tunnel cannot shrink it.
            let mut payload = vec![0; size];
            aws_lc_rs::rand::fill(&mut payload).map_err(|_| io::Error::other("no random numbers"))?;
            self.write_frame(&payload).await?;
            // The receiver reports each piece that arrives, so that a slow link shows progress.
            while self.read().await? != [DONE] {}
        }
        Ok(())
    }

    pub async fn receive_large(&mut self) -> io::Result<()> {
        for _ in 0..2 {
            let mut payload = vec![0; u16::from_be_bytes(self.read().await?).into()];
            for piece in payload.chunks_mut(PIECE_BYTES) {
                self.fill(piece).await?;
                self.write(&[MORE]).await?;
            }
            self.write(&[DONE]).await?;
        }
        Ok(())
    }
}
