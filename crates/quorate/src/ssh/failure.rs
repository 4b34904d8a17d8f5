//! Why no session came about, and what to do about it.

use std::time::Duration;

use quorate_model::base::{Code, Finding, NodeName, STATE_DIR};
use quorate_shared::wire::VERSION;

use super::login::Login;
use super::sudo::VARIABLE;

const SHOWN_LINES: usize = 6;

#[derive(Debug)]
pub enum Failure {
    /// No shell answered. What `ssh` said tells why.
    Login,
    Stalled(Duration),
    Unsupported(String),
    NoSystemd,
    NoSudo,
    SudoRefused,
    NoPassword,
    WrongPassword,
    HelperMissing(Vec<String>),
    HelperVersion(String),
    NoExec,
    HelperFailed,
    CachedHelperFailed,
}

/// Why OpenSSH gave no shell.
#[derive(Debug, PartialEq, Eq)]
pub enum Refusal {
    ChangedKey,
    UnknownKey,
    Denied,
    /// The login worked, but the account may not run commands.
    NoShell,
    /// Closed before the key exchange, as a busy sshd does.
    Dropped,
    Unreachable,
}

impl Refusal {
    pub fn of(said: &[String]) -> Self {
        let any = |phrases: &[&str]| said.iter().any(|line| phrases.iter().any(|phrase| line.contains(phrase)));
        // A jump host's failure also ends in a closed connection, so that is considered last.
        if any(&["HOST IDENTIFICATION HAS CHANGED", "has changed and you have requested", "REVOKED HOST KEY"]) {
            Self::ChangedKey
        } else if any(&["Host key verification failed"]) {
            Self::UnknownKey
        } else if any(&["Permission denied (", "Permission denied, please", "Too many authentication failures"]) {
            Self::Denied
        } else if any(&[
            "account is currently not available",
            "Please login as",
            "password has expired",
            "account has expired",
        ]) {
            Self::NoShell
        } else if any(&[
            "ssh: connect to host",
            "Could not resolve hostname",
            "open failed",
            "forwarding failed",
            "timed out",
        ]) {
            Self::Unreachable
        } else if any(&["_exchange_identification:", "Connection reset by", "Connection closed by"]) {
            Self::Dropped
        } else {
            Self::Unreachable
        }
    }
}

pub fn bad_settings(name: &NodeName, faults: Vec<String>) -> Finding {
    let fix = "correct the host's ssh settings or the SSH configuration; OpenSSH 7.6 or later must be on the PATH";
    Code::HostUnreachable.error(format!("ssh cannot be started for {name}"), fix).on(name).details(faults)
}

impl Failure {
    pub fn finding(self, name: &NodeName, login: &Login, said: &[String]) -> Finding {
        let (user, by_hand) = (login.user(), login.by_hand());
        let finding = match self {
            Self::Login => refused(name, login, said),
            Self::Stalled(waited) => Code::HostUnreachable.error(
                format!("{name} gave no answer for {} s while Quorate logged in", waited.as_secs()),
                format!("see that `{by_hand} true` returns, and that no shell profile or sudo waits for input"),
            ),
            Self::Unsupported(system) => Code::UnsupportedArchitecture
                .error(format!("{name} runs {system}"), "use a host with 64-bit Linux on amd64 or arm64"),
            Self::NoSystemd => Code::SystemdMissing.error(
                format!("{name} was not booted with systemd, which runs Quorate's services"),
                "use a distribution that has systemd as its init",
            ),
            Self::NoSudo => Code::SudoMissing.error(
                format!("{name} has no sudo, and {user} is not root"),
                format!("install sudo on {name} and let {user} use it, or set ssh.user to root"),
            ),
            Self::SudoRefused => {
                let needs_terminal = said.iter().any(|line| line.contains("must have a tty"));
                let rule = if needs_terminal {
                    format!("Defaults:{user} !requiretty")
                } else {
                    format!("{user} ALL=(ALL) ALL")
                };
                Code::SudoMissing.error(
                    format!("sudo on {name} does not let {user} run commands as root"),
                    format!("add `{rule}` to the sudoers of {name}, or set ssh.user to root"),
                )
            }
            Self::NoPassword => Code::SudoPassword.error(
                format!("sudo on {name} wants a password for {user}, and none was given"),
                format!("set {VARIABLE}, run Quorate on a terminal, or give {user} NOPASSWD in sudoers"),
            ),
            Self::WrongPassword => Code::SudoPassword.error(
                format!("sudo on {name} refused the password for {user}"),
                format!("give the right one, in {VARIABLE} or at the prompt; all hosts get the same"),
            ),
            Self::HelperMissing(reasons) => Code::HelperMissing
                .error(
                    format!("no copy of Quorate at hand can run on {name}"),
                    format!("put a static Linux build of Quorate {VERSION} at ARCH/bin/quorate in artifacts.directory"),
                )
                .details(reasons),
            Self::HelperVersion(version) => Code::HelperMissing.error(
                format!("the artifacts hold Quorate {version} for {name}, but this is {VERSION}"),
                format!("replace ARCH/bin/quorate in artifacts.directory with a static Linux build of {VERSION}"),
            ),
            Self::NoExec => Code::StateFolderNoexec.error(
                format!("{STATE_DIR} on {name} is mounted noexec"),
                "mount it with `exec`, in /etc/fstab too, or mount another file system there",
            ),
            Self::HelperFailed | Self::CachedHelperFailed => Code::HostUnreachable.error(
                format!("Quorate's helper did not start on {name}"),
                format!("see that {STATE_DIR} on {name} has free space and can be written"),
            ),
        };
        finding.on(name).details(evidence(said))
    }
}

fn refused(name: &NodeName, login: &Login, said: &[String]) -> Finding {
    let (account, by_hand) = (login.account(), login.by_hand());
    let or_jump = if login.is_proxied() { " or of its jump host" } else { "" };
    match Refusal::of(said) {
        Refusal::ChangedKey => Code::HostKeyChanged.error(
            format!("the SSH host key of {name}{or_jump} is not the one on record ({account})"),
            format!(
                "if the host was reinstalled, remove its old key with `ssh-keygen -R` and run `{by_hand}` to accept \
                 the new one; if not, find out what answers at its address"
            ),
        ),
        Refusal::UnknownKey => Code::HostKeyUnknown.error(
            format!("the SSH host key of {name}{or_jump} is not known ({account})"),
            format!(
                "run `{by_hand}` once and compare the fingerprint, or trust new hosts with \
                 `ssh: {{options: {{StrictHostKeyChecking: accept-new}}}}`"
            ),
        ),
        Refusal::Denied => Code::LoginRefused.error(
            format!("the SSH login to {name} was refused ({account})"),
            format!(
                "set ssh.user and ssh.identityFile, or load the key with ssh-add, until `{by_hand} true` asks nothing"
            ),
        ),
        Refusal::NoShell => Code::LoginRefused.error(
            format!("{} may not run commands on {name} ({account})", login.user()),
            format!("set ssh.user to an account with a shell and a current password; try it with `{by_hand} true`"),
        ),
        Refusal::Dropped | Refusal::Unreachable => Code::HostUnreachable.error(
            format!("{name} cannot be reached over SSH ({account})"),
            format!("see that the host is up and that ssh.host and ssh.port are right; try it with `{by_hand} true`"),
        ),
    }
}

/// The last lines, without the frame and sermon that OpenSSH puts around a changed key, and without sudo's
/// remark on being left at its prompt.
fn evidence(said: &[String]) -> Vec<String> {
    const FILLER: [&str; 7] = [
        "@",
        "IT IS POSSIBLE",
        "Someone could be",
        "It is also possible",
        "Please contact",
        "Add correct",
        "sudo: no password was",
    ];
    let lines: Vec<_> = said.iter().filter(|line| !FILLER.iter().any(|start| line.starts_with(start))).collect();
    lines[lines.len().saturating_sub(SHOWN_LINES)..].iter().map(|&line| line.clone()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const CHANGED: &str = "\
@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@
@    WARNING: REMOTE HOST IDENTIFICATION HAS CHANGED!     @
@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@@
IT IS POSSIBLE THAT SOMEONE IS DOING SOMETHING NASTY!
Offending ED25519 key in /home/ops/.ssh/known_hosts:1
Host key for 192.0.2.1 has changed and you have requested strict checking.
Host key verification failed.";
    const PROXY_GONE: &str =
        "kex_exchange_identification: Connection closed by remote host\nConnection closed by UNKNOWN port 65535";

    fn lines(text: &str) -> Vec<String> {
        text.lines().map(str::to_owned).collect()
    }

    #[test]
    fn opensshs_messages_are_told_apart_also_from_a_jump_host() {
        for (text, refusal) in [
            (CHANGED, Refusal::ChangedKey),
            ("Host key verification failed.", Refusal::UnknownKey),
            ("ops@192.0.2.1: Permission denied (publickey,password).", Refusal::Denied),
            ("Received disconnect from 192.0.2.1 port 22:2: Too many authentication failures", Refusal::Denied),
            ("This account is currently not available.", Refusal::NoShell),
            ("ssh: connect to host 192.0.2.1 port 22: Connection refused", Refusal::Unreachable),
            ("ssh: connect to host 192.0.2.1 port 22: Permission denied", Refusal::Unreachable),
            ("ssh: Could not resolve hostname n9: Name or service not known", Refusal::Unreachable),
            ("Connection timed out during banner exchange", Refusal::Unreachable),
            ("channel 0: open failed: connect failed: No route to host\nstdio forwarding failed", Refusal::Unreachable),
            ("kex_exchange_identification: read: Connection reset by peer", Refusal::Dropped),
        ] {
            assert_eq!(Refusal::of(&lines(text)), refusal, "{text}");
            assert_eq!(Refusal::of(&lines(&format!("Authorised use only\n{text}\n{PROXY_GONE}"))), refusal, "{text}");
        }
        assert_eq!(Refusal::of(&[]), Refusal::Unreachable);
    }

    #[test]
    fn the_evidence_for_a_changed_key_starts_at_the_line_to_remove() {
        assert_eq!(evidence(&lines(CHANGED))[0], "Offending ED25519 key in /home/ops/.ssh/known_hosts:1");
    }
}
