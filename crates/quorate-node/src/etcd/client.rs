//! Talks to an etcd process on this host.

use std::time::Duration;

use anyhow::{Context, Result};
use prost::Message;
use quorate_model::cluster::{EtcdLayout, Member, MemberId, PeerUrl};
use quorate_model::observed::installation::host_of;
use quorate_model::observed::{EtcdMember, KeyPair, MemberStatus};
use quorate_model::rpc::{ChangeMembers, EtcdError};
use quorate_model::stored::EtcdAccess;
use serde::de::DeserializeOwned;
use tonic::codegen::http::uri::PathAndQuery;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity};
use tonic::{Code, Request, Status};
use tonic_prost::ProstCodec;

use super::kv::Range;
use super::local::{self, Listener};
use super::proto;
use crate::sys::disk;
use crate::sys::state::HostState;

/// Longer than etcd's own limit with the slowest election settings in common use, so that its answer comes first.
const CHANGE_TIMEOUT: Duration = Duration::from_secs(20);
const MARK_TIMEOUT: Duration = Duration::from_secs(4);
const DEFRAGMENT_TIMEOUT: Duration = Duration::from_secs(30 * 60);

/// A certificate with which to call etcd, and the CA to trust, as PEM.
pub struct Credentials {
    authority: Vec<u8>,
    certificate: Vec<u8>,
    key: Vec<u8>,
}

impl Credentials {
    /// A client's certificate passes at the peer port from any address, where one CA signs both.
    pub fn for_peers(state: &HostState, member: &EtcdMember) -> Result<Self> {
        let pair = if member.layout == EtcdLayout::Other || member.peer_ca != member.ca {
            &member.peer
        } else {
            &member.client
        };
        Self::read(state, member.peer_ca.as_deref(), pair.as_ref())
    }

    pub fn read(state: &HostState, authority: Option<&str>, pair: Option<&KeyPair>) -> Result<Self> {
        let (authority, pair) = authority.zip(pair).context("this host has no certificate with which to call etcd")?;
        let read = |path| disk::read(state, path);
        Ok(Self { authority: read(authority)?, certificate: read(&pair.certificate)?, key: read(&pair.key)? })
    }
}

/// The member list from the peer port, which also answers for a learner and for a member that began without a quorum.
pub async fn members_at_peer_port(state: &HostState, member: &EtcdMember, limit: Duration) -> Result<Vec<Member>> {
    Ok(members(at_peer_port(state, member, "members", limit).await?))
}

pub(super) async fn at_peer_port<T: DeserializeOwned>(
    state: &HostState,
    member: &EtcdMember,
    page: &str,
    limit: Duration,
) -> Result<T> {
    let listener = Listener::for_peers(member).context("etcd's settings give no address for its peers")?;
    at_peer(
        state,
        member,
        &format!("{}://{}", if listener.has_tls { "https" } else { "http" }, listener.socket),
        page,
        limit,
    )
    .await
}

/// A page of any member's peer port.
pub(super) async fn at_peer<T: DeserializeOwned>(
    state: &HostState,
    member: &EtcdMember,
    url: &str,
    page: &str,
    limit: Duration,
) -> Result<T> {
    // The peer port accepts HTTP/2 in the handshake, and serves no page over it.
    let mut client = reqwest::Client::builder().http1_only().tls_certs_only([]);
    if url.starts_with("https") {
        let Credentials { authority, certificate, key } = Credentials::for_peers(state, member)?;
        client = reqwest::Client::builder()
            .http1_only()
            .tls_certs_only(reqwest::Certificate::from_pem_bundle(&authority)?)
            // Behind NAT, or under a DNS name, its certificate need not have the address that it listens on.
            .tls_danger_accept_invalid_hostnames(true)
            .identity(reqwest::Identity::from_pem(&[&certificate[..], b"\n", &key].concat())?);
    }
    let request = client.no_proxy().timeout(limit).build()?.get(format!("{url}/{page}"));
    Ok(request.send().await?.error_for_status()?.json().await?)
}

/// To one of the members that the host's API server uses, in that server's way. It connects at the first call.
pub fn channel_to(state: &HostState, access: &EtcdAccess, url: &str) -> Result<Channel> {
    let mut endpoint = Endpoint::from_shared(url.to_owned())?;
    if url.starts_with("https://") {
        let read = |path: &String| disk::read(state, path);
        let authority = Certificate::from_pem(read(access.ca.as_ref().context("no CA is configured")?)?);
        let mut tls = ClientTlsConfig::new().domain_name(host_of(url)).ca_certificate(authority);
        if let (Some(certificate), Some(key)) = (&access.certificate, &access.key) {
            tls = tls.identity(Identity::from_pem(read(certificate)?, read(key)?));
        }
        endpoint = endpoint.tls_config(tls)?;
    }
    Ok(endpoint.connect_lazy())
}

pub struct Client {
    pub(super) channel: Channel,
}

impl Client {
    /// For the host's own member.
    pub fn local(state: &HostState) -> Result<Self> {
        Self::of(state, &local::require(state)?)
    }

    pub fn of(state: &HostState, member: &EtcdMember) -> Result<Self> {
        let listener = Listener::for_clients(member).context("etcd's settings give no address for its clients")?;
        Self::at(&listener, || Credentials::read(state, member.ca.as_deref(), member.client.as_ref()))
    }

    /// Connects at the first call.
    pub fn at(listener: &Listener, credentials: impl FnOnce() -> Result<Credentials>) -> Result<Self> {
        if !listener.has_tls {
            return Ok(Self { channel: Endpoint::from_shared(format!("http://{}", listener.socket))?.connect_lazy() });
        }
        let credentials = credentials()?;
        let tls = ClientTlsConfig::new()
            .domain_name(&listener.name)
            .ca_certificate(Certificate::from_pem(&credentials.authority))
            .identity(Identity::from_pem(&credentials.certificate, &credentials.key));
        let endpoint = Endpoint::from_shared(format!("https://{}", listener.socket))?;
        let endpoint = endpoint.tls_config(tls).context("cannot use this host's client certificate for etcd")?;
        Ok(Self { channel: endpoint.connect_lazy() })
    }

    pub(super) async fn call<Q, A>(&self, path: &'static str, request: Q, limit: Duration) -> Result<A, EtcdError>
    where
        Q: Message + 'static,
        A: Message + Default + 'static,
    {
        let mut grpc = tonic::client::Grpc::new(self.channel.clone());
        let exchange = async {
            grpc.ready().await.map_err(|error| EtcdError::Unknown(error.to_string()))?;
            let response = grpc.unary(Request::new(request), PathAndQuery::from_static(path), ProstCodec::default());
            response.await.map(tonic::Response::into_inner).map_err(|status| classify(&status))
        };
        let late = |_| Err(EtcdError::Unknown(format!("timed out after {limit:?}")));
        tokio::time::timeout(limit, exchange).await.unwrap_or_else(late)
    }

    pub async fn status(&self, limit: Duration) -> Result<MemberStatus, EtcdError> {
        let status: proto::StatusResponse = self.call("/etcdserverpb.Maintenance/Status", (), limit).await?;
        let header = status.header.unwrap_or_default();
        Ok(MemberStatus {
            cluster_id: header.cluster_id,
            id: MemberId(header.member_id),
            version: status.version.parse().ok(),
            leader: (status.leader != 0).then_some(MemberId(status.leader)),
            learner: status.is_learner,
            term: status.raft_term,
            committed_index: status.raft_index,
            applied_index: status.raft_applied_index,
            db_size: status.db_size,
            db_size_in_use: status.db_size_in_use,
            errors: status.errors,
        })
    }

    /// Succeeds once a quorum has confirmed the leader, and this member has applied all that was committed by then.
    pub async fn read_through_quorum(&self, limit: Duration) -> Result<(), EtcdError> {
        // Linearizable, since it is not `serializable`.
        let request = Range { key: b"health".to_vec(), count_only: true, ..Range::default() };
        self.call("/etcdserverpb.KV/Range", request, limit).await
    }

    /// This member's own list.
    pub async fn members(&self, limit: Duration) -> Result<Vec<Member>, EtcdError> {
        let list: proto::Members = self.call("/etcdserverpb.Cluster/MemberList", (), limit).await?;
        Ok(members(list.members))
    }

    pub async fn change(&self, change: ChangeMembers) -> Result<Vec<Member>, EtcdError> {
        let on = |path, id: MemberId| self.call::<_, proto::Members>(path, proto::Target { id: id.0 }, CHANGE_TIMEOUT);
        match change {
            ChangeMembers::AddLearner(url) => {
                let request = proto::MemberAddRequest { peer_urls: vec![url.to_string()], is_learner: true };
                let added: proto::MemberAddResponse =
                    self.call("/etcdserverpb.Cluster/MemberAdd", request, CHANGE_TIMEOUT).await?;
                Ok(members(added.members))
            }
            ChangeMembers::Promote(id) => Ok(members(on("/etcdserverpb.Cluster/MemberPromote", id).await?.members)),
            ChangeMembers::Remove(id) => Ok(members(on("/etcdserverpb.Cluster/MemberRemove", id).await?.members)),
            ChangeMembers::Move(id, url) => {
                let request = proto::MemberUpdateRequest { id: id.0, peer_urls: vec![url.to_string()] };
                let updated: proto::Members =
                    self.call("/etcdserverpb.Cluster/MemberUpdate", request, CHANGE_TIMEOUT).await?;
                Ok(members(updated.members))
            }
            ChangeMembers::MoveLeader(id) => {
                on("/etcdserverpb.Maintenance/MoveLeader", id).await?;
                self.members(CHANGE_TIMEOUT).await
            }
        }
    }

    /// Lists the alarms, which etcd does through its log.
    pub async fn commit_mark(&self) -> Result<(), EtcdError> {
        self.call("/etcdserverpb.Maintenance/Alarm", (), MARK_TIMEOUT).await
    }

    pub async fn defragment(&self) -> Result<(), EtcdError> {
        self.call("/etcdserverpb.Maintenance/Defragment", (), DEFRAGMENT_TIMEOUT).await
    }
}

pub(super) fn members(list: Vec<proto::Member>) -> Vec<Member> {
    let convert = |member: proto::Member| Member {
        id: MemberId(member.id),
        name: member.name,
        peer_urls: member.peer_urls.into_iter().map(PeerUrl::reported_by_etcd).collect(),
        learner: member.is_learner,
    };
    let mut members: Vec<Member> = list.into_iter().map(convert).collect();
    members.sort_by_key(|member| member.id);
    members
}

/// Goes by the whole text: one is a prefix of another, and one comes with the wrong code.
fn classify(status: &Status) -> EtcdError {
    let text = status.message().trim();
    match text.strip_prefix("etcdserver: ").unwrap_or(text) {
        "unhealthy cluster" => EtcdError::Unhealthy,
        "can only promote a learner member which is in sync with leader" => EtcdError::NotInSync,
        "can only promote a learner member" => EtcdError::AlreadyVoter,
        "too many learner members in cluster" => EtcdError::TooManyLearners,
        // An ID is a hash of the URL and the second in which it was added.
        "Peer URLs already exists" | "member ID already exist" => EtcdError::PeerUrlExists,
        "re-configuration failed due to not enough started members" => EtcdError::NotEnoughStarted,
        "member not found" => EtcdError::MemberNotFound,
        "not leader" => EtcdError::NotLeader,
        other => match status.code() {
            // With these, etcd has judged the request. After any other, it may still take effect.
            Code::FailedPrecondition
            | Code::InvalidArgument
            | Code::NotFound
            | Code::PermissionDenied
            | Code::Unauthenticated
            | Code::ResourceExhausted
            | Code::Unimplemented => EtcdError::Other(other.to_owned()),
            _ => EtcdError::Unknown(root_cause(status).unwrap_or_else(|| other.to_owned())),
        },
    }
}

fn root_cause(status: &Status) -> Option<String> {
    std::iter::successors(std::error::Error::source(status), |error| error.source()).last().map(ToString::to_string)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errors_are_told_apart_by_their_whole_text() {
        let of = |code, text: &str| classify(&Status::new(code, format!("etcdserver: {text}")));
        let refused = |text| of(Code::FailedPrecondition, text);
        assert_eq!(refused("can only promote a learner member"), EtcdError::AlreadyVoter);
        assert_eq!(refused("can only promote a learner member which is in sync with leader"), EtcdError::NotInSync);
        assert_eq!(refused("bad leader transferee"), EtcdError::Other("bad leader transferee".into()));
        assert_eq!(of(Code::Unavailable, "unhealthy cluster"), EtcdError::Unhealthy);
        assert_eq!(of(Code::Unavailable, "leader changed"), EtcdError::Unknown("leader changed".into()));
        let not_started = "re-configuration failed due to not enough started members";
        assert_eq!(of(Code::Unknown, not_started), EtcdError::NotEnoughStarted);
    }
}
