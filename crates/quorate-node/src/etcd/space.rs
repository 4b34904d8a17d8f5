//! etcd's revisions, and getting it back from its space alarm.

use std::time::Duration;

use prost::Message;
use quorate_model::rpc::{EtcdError, ReclaimSpace};

use super::client::Client;
use super::proto::StatusResponse;

const ANSWER_WITHIN: Duration = Duration::from_secs(20);
const COMPACT_WITHIN: Duration = Duration::from_secs(30 * 60);
const ALARM: &str = "/etcdserverpb.Maintenance/Alarm";
const DEACTIVATE: i32 = 2;
const NO_SPACE: i32 = 1;

#[derive(Clone, Message)]
struct Compaction {
    #[prost(uint64, tag = "1")]
    revision: u64,
    /// The answer then waits until the revisions are gone from the database.
    #[prost(bool, tag = "2")]
    physical: bool,
}

#[derive(Clone, Message)]
struct AlarmRequest {
    #[prost(int32, tag = "1")]
    action: i32,
    #[prost(uint64, tag = "2")]
    member: u64,
    #[prost(int32, tag = "3")]
    kind: i32,
}

#[derive(Clone, Message)]
struct Alarms {
    #[prost(message, repeated, tag = "2")]
    alarms: Vec<Alarm>,
}

#[derive(Clone, Message)]
struct Alarm {
    #[prost(uint64, tag = "1")]
    member: u64,
    #[prost(int32, tag = "2")]
    kind: i32,
}

pub async fn revision(client: &Client) -> Result<u64, EtcdError> {
    let status: StatusResponse = client.call("/etcdserverpb.Maintenance/Status", (), ANSWER_WITHIN).await?;
    Ok(status.header.unwrap_or_default().revision)
}

pub async fn reclaim(client: &Client, how: ReclaimSpace) -> Result<(), EtcdError> {
    match how {
        ReclaimSpace::Compact => {
            let all = Compaction { revision: revision(client).await?, physical: true };
            match client.call("/etcdserverpb.KV/Compact", all, COMPACT_WITHIN).await {
                Err(error) if error.to_string().contains("has been compacted") => Ok(()),
                other => other,
            }
        }
        ReclaimSpace::Disarm => {
            let raised: Alarms = client.call(ALARM, (), ANSWER_WITHIN).await?;
            for Alarm { member, kind } in raised.alarms.into_iter().filter(|alarm| alarm.kind == NO_SPACE) {
                let () = client.call(ALARM, AlarmRequest { action: DEACTIVATE, member, kind }, ANSWER_WITHIN).await?;
            }
            Ok(())
        }
    }
}
