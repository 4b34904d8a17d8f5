//! The password for sudo: from the environment, else asked for once.

use std::io::IsTerminal;

use quorate_model::base::Secret;
use tokio::sync::{Mutex, OnceCell};

pub const VARIABLE: &str = "QUORATE_SUDO_PASSWORD";
/// What sudo is told to print when it wants the password.
pub const PROMPT: &str = "quorate-wants-the-sudo-password";

/// Whether someone is there to answer a question.
pub fn has_terminal() -> bool {
    std::io::stdin().is_terminal() && std::io::stderr().is_terminal()
}

#[derive(Default)]
pub struct Password(OnceCell<Option<Secret>>);

impl Password {
    /// `terminal` is held while asking, so that questions come one at a time.
    pub async fn get(&self, account: &str, terminal: &Mutex<()>) -> Option<&Secret> {
        let find = async || {
            let text = match std::env::var(VARIABLE) {
                Ok(text) if !text.is_empty() => text,
                _ if has_terminal() => {
                    let _turn = terminal.lock().await;
                    let question = format!("sudo password for {account} (used on every host that asks): ");
                    tokio::task::spawn_blocking(|| rpassword::prompt_password(question)).await.ok()?.ok()?
                }
                _ => return None,
            };
            // Sudo reads one line, and would pass any more on to the shell's children.
            text.lines().next().map(Secret::new)
        };
        self.0.get_or_init(find).await.as_ref()
    }
}
