//! Starts each scheduled task when it is due.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Result, ensure};
use quorate_model::base::TASK_COMMAND;
use quorate_model::stored::Config;
use quorate_shared::{clock, command};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use crate::backup::schedule;
use crate::daemon::tasks::ScheduledTask;
use crate::sys::log::{Trouble, say};
use crate::sys::state::HostState;

const LOOK_EVERY: Duration = Duration::from_secs(2);
/// A daemon starts before its API server and etcd do, and `apply` takes a new schedule's first backup itself.
const SETTLING: Duration = Duration::from_secs(20);

pub async fn back_up(host: &HostState) -> Infallible {
    let (mut trouble, mut since) = (Trouble::about("backups"), None);
    loop {
        sleep(LOOK_EVERY).await;
        let own = match schedule::schedule(host) {
            Ok(Some(own)) => own,
            unscheduled => {
                since = None;
                trouble.check(unscheduled);
                continue;
            }
        };
        let now = clock::now();
        if since.get_or_insert_with(Instant::now).elapsed() >= SETTLING && own.is_due(&schedule::history(host), now) {
            // A disk that is too full to note the failure must not make this a busy loop.
            since = trouble.check(run(ScheduledTask::BackUp).await).and(since);
        }
    }
}

pub async fn renew(config: watch::Receiver<Option<Config>>) -> Infallible {
    let (mut trouble, mut last) = (Trouble::about("renewing certificates"), Instant::now());
    loop {
        sleep(LOOK_EVERY).await;
        let period = config.borrow().as_ref().and_then(|config| Some(config.duties.renewal.as_ref()?.period()));
        if period.is_some_and(|period| last.elapsed().as_secs() >= period.seconds) {
            trouble.check(run(ScheduledTask::Renew).await);
            last = Instant::now();
        }
    }
}

pub async fn defragment(config: watch::Receiver<Option<Config>>) -> Infallible {
    let mut trouble = Trouble::about("defragmenting etcd");
    loop {
        sleep(crate::etcd::roll_call::EVERY).await;
        if config.borrow().as_ref().is_some_and(|config| config.duties.defragments) {
            trouble.check(run(ScheduledTask::Defragment).await);
        }
    }
}

async fn run(task: ScheduledTask) -> Result<()> {
    let output = command::new("/proc/self/exe").args([TASK_COMMAND, task.name()]).output().await?;
    let said = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{}", said.trim().trim_start_matches("error: "));
    said.lines().for_each(say);
    Ok(())
}
