//! A snapshot of etcd, read as it arrives.

use std::io::{self, Cursor, Read};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use aws_lc_rs::digest::SHA256_OUTPUT_LEN;
use prost::Message;
use quorate_model::stored::EtcdAccess;
use tokio::runtime::Handle;
use tokio::time::timeout;
use tonic::codegen::http::uri::PathAndQuery;
use tonic::{Request, Streaming};
use tonic_prost::ProstCodec;

use super::client::{Client, channel_to};
use crate::sys::state::HostState;

const QUORUM_WITHIN: Duration = Duration::from_secs(10);
const SILENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Message)]
struct Part {
    #[prost(uint64, tag = "2")]
    remaining_bytes: u64,
    #[prost(bytes = "vec", tag = "3")]
    blob: Vec<u8>,
}

pub struct Snapshot {
    /// With the hash at its end.
    pub bytes: u64,
    part: Cursor<Vec<u8>>,
    rest: Streaming<Part>,
    runtime: Handle,
}

impl Snapshot {
    /// From the first member that has all that the quorum has committed. A member that is cut off would give old data.
    pub async fn open(state: &HostState, access: &EtcdAccess) -> Result<Self> {
        let mut failure = anyhow!("the API server names no member");
        for url in &access.servers {
            match timeout(SILENCE, Self::from_member(state, access, url)).await.context("it does not answer").flatten()
            {
                Ok(snapshot) => return Ok(snapshot),
                Err(error) => failure = error.context(format!("etcd at {url} gives no snapshot")),
            }
        }
        Err(failure)
    }

    async fn from_member(state: &HostState, access: &EtcdAccess, url: &str) -> Result<Self> {
        let channel = channel_to(state, access, url)?;
        Client { channel: channel.clone() }.read_through_quorum(QUORUM_WITHIN).await?;
        let mut grpc = tonic::client::Grpc::new(channel);
        grpc.ready().await?;
        let path = PathAndQuery::from_static("/etcdserverpb.Maintenance/Snapshot");
        let mut rest: Streaming<Part> =
            grpc.server_streaming(Request::new(()), path, ProstCodec::default()).await?.into_inner();
        let first = rest.message().await?.context("it is empty")?;
        let bytes = first.remaining_bytes + (first.blob.len() + SHA256_OUTPUT_LEN) as u64;
        Ok(Self { bytes, part: Cursor::new(first.blob), rest, runtime: Handle::current() })
    }
}

/// Only for a thread that may block.
impl Read for Snapshot {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.part.position() == self.part.get_ref().len() as u64 {
            let next = self.runtime.block_on(async { timeout(SILENCE, self.rest.message()).await })?;
            match next
                .map_err(|status| io::Error::other(format!("etcd broke the snapshot off: {}", status.message())))?
            {
                Some(part) => self.part = Cursor::new(part.blob),
                None => return Ok(0),
            }
        }
        self.part.read(buffer)
    }
}
