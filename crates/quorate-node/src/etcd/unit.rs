//! etcd's systemd unit.

use anyhow::Result;

use crate::command;

const UNIT: &str = "etcd.service";

async fn property(name: &str) -> Result<String> {
    Ok(command::run("systemctl", &["show", "--value", "--property", name, UNIT]).await?.trim().to_owned())
}

/// Started, which includes waiting for a quorum or to be restarted after a crash.
pub async fn is_active() -> bool {
    property("ActiveState").await.is_ok_and(|state| matches!(&*state, "active" | "activating" | "reloading"))
}

pub async fn enable() -> Result<()> {
    command::run("systemctl", &["enable", UNIT]).await.map(drop)
}

pub async fn disable() -> Result<()> {
    command::run("systemctl", &["disable", UNIT]).await.map(drop)
}

/// Does not wait, since etcd is ready only once it has a quorum.
pub async fn restart() -> Result<()> {
    // This lifts the limit on starts, and fails for a unit that is not loaded.
    command::run("systemctl", &["reset-failed", UNIT]).await.ok();
    command::run("systemctl", &["restart", "--no-block", UNIT]).await.map(drop)
}

pub async fn stop_and_disable() -> Result<()> {
    if property("LoadState").await? != "not-found" {
        disable().await?;
    } else if !is_active().await {
        return Ok(());
    }
    command::run("systemctl", &["stop", UNIT]).await.map(drop)
}
