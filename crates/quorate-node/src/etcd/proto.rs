//! The few messages of etcd's gRPC API that Quorate uses, with only the fields that it reads.

use prost::Message;
use serde::Deserialize;

#[derive(Clone, Message)]
pub struct Header {
    #[prost(uint64, tag = "1")]
    pub cluster_id: u64,
    #[prost(uint64, tag = "2")]
    pub member_id: u64,
    #[prost(uint64, tag = "3")]
    pub revision: u64,
}

#[derive(Clone, Message)]
pub struct StatusResponse {
    #[prost(message, optional, tag = "1")]
    pub header: Option<Header>,
    #[prost(string, tag = "2")]
    pub version: String,
    #[prost(uint64, tag = "3")]
    pub db_size: u64,
    #[prost(uint64, tag = "4")]
    pub leader: u64,
    #[prost(uint64, tag = "5")]
    pub raft_index: u64,
    #[prost(uint64, tag = "6")]
    pub raft_term: u64,
    #[prost(uint64, tag = "7")]
    pub raft_applied_index: u64,
    #[prost(string, repeated, tag = "8")]
    pub errors: Vec<String>,
    #[prost(uint64, tag = "9")]
    pub db_size_in_use: u64,
    #[prost(bool, tag = "10")]
    pub is_learner: bool,
}

/// The peer port and the database give it as JSON.
#[derive(Clone, Message, Deserialize)]
pub struct Member {
    #[prost(uint64, tag = "1")]
    pub id: u64,
    #[prost(string, tag = "2")]
    #[serde(default)]
    pub name: String,
    #[prost(string, repeated, tag = "3")]
    #[serde(default, rename = "peerURLs")]
    pub peer_urls: Vec<String>,
    #[prost(bool, tag = "5")]
    #[serde(default, rename = "isLearner")]
    pub is_learner: bool,
}

#[derive(Clone, Message)]
pub struct MemberAddRequest {
    #[prost(string, repeated, tag = "1")]
    pub peer_urls: Vec<String>,
    #[prost(bool, tag = "2")]
    pub is_learner: bool,
}

#[derive(Clone, Message)]
pub struct MemberAddResponse {
    #[prost(message, repeated, tag = "3")]
    pub members: Vec<Member>,
}

/// The request of MemberPromote, MemberRemove and MoveLeader.
#[derive(Clone, Message)]
pub struct Target {
    #[prost(uint64, tag = "1")]
    pub id: u64,
}

/// The response of MemberList, MemberPromote and MemberRemove.
#[derive(Clone, Message)]
pub struct Members {
    #[prost(message, repeated, tag = "2")]
    pub members: Vec<Member>,
}

#[derive(Clone, Message)]
pub struct MemberUpdateRequest {
    #[prost(uint64, tag = "1")]
    pub id: u64,
    #[prost(string, repeated, tag = "2")]
    pub peer_urls: Vec<String>,
}
