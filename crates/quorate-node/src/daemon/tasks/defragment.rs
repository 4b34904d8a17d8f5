//! Defragments the host's member when that is worth it, and only while every other voter is known to serve.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use quorate_model::cluster::{QUOTA_FLAG, etcd_quota};
use quorate_model::rpc::{ChangeMembers, LockOutcome, TakeLock};

use crate::etcd::client::Client;
use crate::etcd::{local, roll_call};
use crate::sys::lock;
use crate::sys::state::HostState;

const ANSWER_WITHIN: Duration = Duration::from_secs(10);

/// Unused pages are used again, so they matter only as the file nears the quota, or in bulk.
fn is_worth_it(size: u64, in_use: u64, quota: u64) -> bool {
    let unused = size.saturating_sub(in_use);
    size > quota / 2 && unused > quota / 5 || unused > in_use.max(256 << 20)
}

pub async fn run(state: Arc<HostState>) -> Result<Option<String>> {
    let (Some(record), Ok(member)) = (state.record()?, local::require(&state)) else { return Ok(None) };
    let client = Client::of(&state, &member)?;
    let Ok(status) = client.status(ANSWER_WITHIN).await else { return Ok(None) };
    // The roll call writes, which etcd then refuses.
    anyhow::ensure!(
        !status.errors.iter().any(|error| error.contains("NOSPACE")),
        "etcd is over its quota; run `quorate defrag`"
    );
    let quota = etcd_quota(member.flags.get(QUOTA_FLAG));
    // The new file is written beside the old, and the log must have room meanwhile.
    let disk = nix::sys::statvfs::statvfs(&state.path(&member.data_dir))?;
    let has_room = disk.blocks_available() * disk.fragment_size() > status.db_size_in_use + (256 << 20);
    let is_due = has_room && is_worth_it(status.db_size, status.db_size_in_use, quota);
    let Some(others) = roll_call::answer(&state, &member, &client, status.id, is_due).await? else { return Ok(None) };
    // An operator's run comes first.
    let holder = TakeLock { holder: "the daemon, which is defragmenting etcd".into(), name: record.claim.name };
    if lock::take(state.clone(), holder).await? != LockOutcome::Taken {
        return Ok(None);
    }
    let work = async {
        let Some(turn) = roll_call::take_turn(&client).await? else { return Ok(None) };
        if let Some(heir) = others.first().filter(|_| status.leader == Some(status.id)) {
            client.change(ChangeMembers::MoveLeader(*heir)).await.ok();
        }
        // After a failure the turn runs out by itself, since the member may still be at it.
        client.defragment().await?;
        client.read_through_quorum(ANSWER_WITHIN * 6).await?;
        roll_call::end_turn(&client, turn).await?;
        Ok(Some(format!(
            "defragmented etcd from {} to {} MiB",
            status.db_size >> 20,
            client.status(ANSWER_WITHIN).await?.db_size >> 20
        )))
    };
    let outcome = work.await;
    lock::remove_file(&state);
    outcome
}

#[test]
fn it_is_worth_it_near_the_quota_or_in_bulk() {
    let cases = [(100, 10, false), (600, 200, true), (1100, 1000, false), (1500, 1000, true), (2000, 1900, false)];
    for (size, in_use, expected) in cases {
        assert_eq!(is_worth_it(size << 20, in_use << 20, 2 << 30), expected, "{size} MiB with {in_use} in use");
    }
}
