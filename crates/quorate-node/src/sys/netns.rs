//! For tests: a network namespace of their own, with no way out.

use nix::sched::{CloneFlags, unshare};
use quorate_shared::command;

/// Runs `test` on a thread with a new network namespace, or says that it skips where none can be had.
pub fn isolated(test: impl Future<Output = ()> + Send) {
    let on_own_thread = || {
        if let Err(error) = unshare(CloneFlags::CLONE_NEWNET) {
            return println!("skipped: cannot make a network namespace ({error})");
        }
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
            match command::run("sh", &["-ec", "ip link set lo up; nft list tables"]).await {
                Ok(_) => test.await,
                Err(error) => println!("skipped: needs ip and nft ({error:#})"),
            }
        });
    };
    std::thread::scope(|scope| scope.spawn(on_own_thread).join()).unwrap();
}

pub async fn sh(script: &str) -> String {
    command::run("sh", &["-ec", script]).await.unwrap()
}
