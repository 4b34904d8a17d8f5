//! For tests: a network namespace of their own, with no way out.

use nix::sched::{CloneFlags, unshare};
use quorate_shared::command;

/// Runs `test` on a thread with a new network namespace.
pub fn isolated(test: impl Future<Output = ()> + Send) {
    let on_own_thread = || {
        unshare(CloneFlags::CLONE_NEWNET).unwrap();
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
            command::run("ip", &["link", "set", "lo", "up"]).await.unwrap();
            test.await;
        });
    };
    std::thread::scope(|scope| scope.spawn(on_own_thread).join()).unwrap();
}

pub async fn sh(script: &str) -> String {
    command::run("sh", &["-ec", script]).await.unwrap()
}
