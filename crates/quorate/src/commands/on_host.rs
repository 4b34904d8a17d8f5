//! What the program is on a host: the helper, the daemon, or one of the daemon's scheduled tasks.

use std::process::ExitCode;

use quorate_model::base::TASK_COMMAND;
use quorate_node::daemon::tasks::ScheduledTask;
use tokio::runtime::Builder;

use crate::output::note;

#[derive(clap::Subcommand)]
pub enum Role {
    #[command(hide = true)]
    Helper,
    #[command(hide = true)]
    Daemon,
    #[command(hide = true, name = TASK_COMMAND)]
    ScheduledTask { task: ScheduledTask },
}

impl Role {
    /// The daemon runs on every node for good, so it keeps to one thread.
    pub fn runtime(&self) -> Builder {
        if matches!(self, Self::Helper) { Builder::new_multi_thread() } else { Builder::new_current_thread() }
    }

    pub async fn serve(self) -> ExitCode {
        let served = match self {
            Self::Helper => quorate_node::helper::serve().await,
            Self::Daemon => quorate_node::daemon::run().await,
            Self::ScheduledTask { task } => {
                task.run().await.map(|said| said.iter().for_each(|line| note(&format!("{line}\n"))))
            }
        };
        if let Err(error) = &served {
            note(&format!("error: {error:#}\n"));
        }
        ExitCode::from(u8::from(served.is_err()))
    }
}
