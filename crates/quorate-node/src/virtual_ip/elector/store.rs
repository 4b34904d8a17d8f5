//! The election's key and lease in etcd, reached the way that the host's API server does.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use prost::Message;
use quorate_model::base::NodeName;
use quorate_model::stored::{Candidacy, EtcdAccess};
use tonic::Request;
use tonic::codegen::http::uri::PathAndQuery;
use tonic::transport::Channel;
use tonic_prost::ProstCodec;

use crate::etcd::kv::*;
use crate::sys::state::HostState;
use crate::virtual_ip::election::{FENCE, LEASE_SECONDS, Lease, Outcome, Revision};

/// A request that is on its way as etcd's leader dies gets no answer for many seconds.
const ANSWER_WITHIN: Duration = Duration::from_secs(1);

/// Of a holder whose key names none.
const LONGEST_FENCE: Duration = Duration::from_secs(4);

pub struct Store<'a> {
    host: &'a HostState,
    access: &'a EtcdAccess,
    key: Vec<u8>,
    node: &'a NodeName,
    /// Each failure drops the connection and moves on to the next server.
    failures: usize,
    channel: Option<Channel>,
}

impl<'a> Store<'a> {
    pub fn new(host: &'a HostState, candidacy: &'a Candidacy, node: &'a NodeName) -> Self {
        let key = format!("/quorate/virtual-ip/{}", candidacy.address).into_bytes();
        Self { host, access: &candidacy.etcd, key, node, failures: 0, channel: None }
    }

    /// Answered by the member alone. An old answer is harmless, since a claim names the revision.
    pub async fn look(&mut self) -> Result<Outcome> {
        let found: Found = self
            .call("/etcdserverpb.KV/Range", Range { key: self.key.clone(), serializable: true, ..Range::default() })
            .await?;
        let entry = found.entries.into_iter().next().unwrap_or_default();
        let value = String::from_utf8_lossy(&entry.value);
        let (holder, fence) = holder_and_fence(&value);
        Ok(Outcome::Seen { revision: entry.mod_revision, own: holder == self.node.as_str(), fence })
    }

    pub async fn grant(&mut self) -> Result<Outcome> {
        let lease: LeaseState = self.call("/etcdserverpb.Lease/LeaseGrant", Grant { seconds: LEASE_SECONDS }).await?;
        Ok(Outcome::Granted(lease.id))
    }

    pub async fn claim(&mut self, lease: Lease, revision: Revision) -> Result<Outcome> {
        self.put_if(Compare { target: MOD_REVISION, mod_revision: Some(revision), ..Compare::default() }, lease).await
    }

    pub async fn renew(&mut self, lease: Lease) -> Result<Outcome> {
        // On the wire, a stream of one message each way is a plain call.
        let kept: LeaseState = self.call("/etcdserverpb.Lease/LeaseKeepAlive", LeaseId { id: lease }).await?;
        if kept.seconds <= 0 {
            return Ok(Outcome::Refused);
        }
        self.put_if(Compare { target: LEASE, lease: Some(lease), ..Compare::default() }, lease).await
    }

    pub async fn revoke(&mut self, lease: Lease) -> Result<Outcome> {
        self.call("/etcdserverpb.Lease/LeaseRevoke", LeaseId { id: lease }).await.map(|()| Outcome::Done)
    }

    async fn put_if(&mut self, condition: Compare, lease: Lease) -> Result<Outcome> {
        let put = Put { key: self.key.clone(), value: value_for(self.node.as_str()).into(), lease };
        let compare = vec![Compare { key: self.key.clone(), ..condition }];
        let request = Transaction { compare, success: vec![Operation { put: Some(put) }] };
        let verdict: Verdict = self.call("/etcdserverpb.KV/Txn", request).await?;
        Ok(if verdict.succeeded { Outcome::Done } else { Outcome::Refused })
    }

    async fn call<Q, A>(&mut self, path: &'static str, request: Q) -> Result<A>
    where
        Q: Message + 'static,
        A: Message + Default + 'static,
    {
        let exchange = async {
            let channel = self.channel.take().map_or_else(|| self.connect(), Ok)?;
            let mut grpc = tonic::client::Grpc::new(channel.clone());
            grpc.ready().await?;
            let answer =
                grpc.unary(Request::new(request), PathAndQuery::from_static(path), ProstCodec::default()).await;
            let answer = answer.map_err(|status| match std::error::Error::source(&status) {
                None => anyhow!("{}", status.message()),
                Some(_) => anyhow!("{}", anyhow::Error::new(status).root_cause()),
            })?;
            self.channel = Some(channel);
            anyhow::Ok(answer.into_inner())
        };
        let answer = tokio::time::timeout(ANSWER_WITHIN, exchange).await.unwrap_or_else(|_| Err(anyhow!("timed out")));
        self.failures += usize::from(answer.is_err());
        answer.context("etcd")
    }

    /// Reads the files each time, and so takes up a renewed certificate.
    fn connect(&self) -> Result<Channel> {
        let servers = &self.access.servers;
        let url = servers.get(self.failures % servers.len().max(1)).context("no server is configured")?;
        crate::etcd::channel_to(self.host, self.access, url)
    }
}

/// The holder names its own fence, since the hosts take up a new release one after another.
fn value_for(holder: &str) -> String {
    format!("{holder} {}", FENCE.as_millis())
}

fn holder_and_fence(value: &str) -> (&str, Duration) {
    let (holder, millis) = value.split_once(' ').unwrap_or((value, ""));
    (holder, millis.parse::<u16>().map_or(LONGEST_FENCE, |millis| Duration::from_millis(millis.into())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_holder_is_waited_for_as_long_as_its_own_release_needs() {
        assert_eq!(holder_and_fence(&value_for("n1")), ("n1", FENCE));
        assert_eq!(holder_and_fence("n1"), ("n1", Duration::from_secs(4)));
    }
}
