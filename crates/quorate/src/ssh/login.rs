//! The command line of `ssh` for one host: the user's own settings first, Quorate's defaults where they say nothing.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use quorate_model::base::NodeName;
use quorate_model::spec::Ssh;
use tokio::process::Command;
use tokio::sync::OnceCell;

use super::sudo;

/// What a session cannot work without. The first value given for an option is the one that OpenSSH takes.
const REQUIRED: [&str; 6] = [
    "RequestTTY=no",
    "RemoteCommand=none",
    "ClearAllForwardings=yes",
    "ForwardX11=no",
    "ControlMaster=no",
    "LogLevel=ERROR",
];
/// Several times faster than OpenSSH's first choice on processors with AES instructions.
const FAST_CIPHER: &str = "aes128-gcm@openssh.com";
const CONNECT_SECONDS: u64 = 4;
/// Through a jump host, the same timeout also covers logging in there.
const JUMP_CONNECT_SECONDS: u64 = 10;

pub struct Login {
    arguments: Vec<OsString>,
    destination: String,
    /// As `ssh -G` prints them, with keys in lower case.
    effective: BTreeMap<String, String>,
    ciphers: Option<String>,
}

impl Login {
    /// Fails with the lines that say what is wrong with the settings.
    pub async fn resolve(name: &NodeName, ssh: &Ssh, config: Option<&Path>) -> Result<Self, Vec<String>> {
        static STOCK_CIPHERS: OnceCell<Option<String>> = OnceCell::const_new();
        let destination = ssh.host.clone().unwrap_or_else(|| name.to_string());
        let arguments = arguments(&destination, ssh, config).map_err(|fault| vec![fault])?;
        let effective = effective_settings(&arguments, &destination).await?;
        let stock =
            async || effective_settings(&["-F".into(), "/dev/null".into()], "host").await.ok()?.remove("ciphers");
        let stock = STOCK_CIPHERS.get_or_init(stock).await.as_ref();
        let ciphers = stock.filter(|&stock| effective.get("ciphers") == Some(stock)).and_then(|list| fast_first(list));
        Ok(Self { arguments, destination, effective, ciphers })
    }

    pub fn command(&self, may_prompt: bool) -> Command {
        let mut defaults = Vec::from_iter(self.ciphers.iter().map(|list| format!("Ciphers={list}")));
        if !may_prompt {
            defaults
                .extend(["BatchMode=yes".to_owned(), format!("ConnectTimeout={}", self.connect_timeout().as_secs())]);
        }
        if self.setting("serveraliveinterval") == "0" {
            // Ends an `ssh` that has outlived both this program and the host.
            defaults.push("ServerAliveInterval=20".to_owned());
        }
        let mut command = ssh();
        command.args(&self.arguments).args(defaults.iter().flat_map(|option| ["-o", option]));
        // Every login shell understands this much. The scripts follow on standard input.
        command.args(["--", &self.destination, "exec /bin/sh"]);
        command
    }

    pub fn connect_timeout(&self) -> Duration {
        let default = if self.is_proxied() { JUMP_CONNECT_SECONDS } else { CONNECT_SECONDS };
        Duration::from_secs(self.setting("connecttimeout").parse::<u32>().map_or(default, u64::from))
    }

    pub fn is_proxied(&self) -> bool {
        ["proxyjump", "proxycommand"].iter().any(|key| !matches!(self.setting(key), "" | "none"))
    }

    pub fn user(&self) -> &str {
        self.setting("user")
    }

    /// Such as `ops@192.0.2.1 port 22`.
    pub fn account(&self) -> String {
        let jump = self.effective.get("proxyjump").map(|jump| format!(" through {jump}")).unwrap_or_default();
        format!("{}@{} port {}{jump}", self.user(), self.setting("hostname"), self.setting("port"))
    }

    /// The same login, for a person to try. It leaves out the options' values, which may be private.
    pub fn by_hand(&self) -> String {
        let pairs = self.arguments.chunks(2).filter(|pair| pair[0] != "-o").flatten();
        let words = pairs.map(|word| word.to_string_lossy().into_owned()).chain([self.destination.clone()]);
        words.fold("ssh".to_owned(), |line, word| format!("{line} {}", shlex::try_quote(&word).unwrap_or_default()))
    }

    pub fn setting(&self, key: &str) -> &str {
        self.effective.get(key).map_or("", String::as_str)
    }
}

fn ssh() -> Command {
    let mut command = Command::new("ssh");
    command.env_remove(sudo::VARIABLE);
    command
}

/// Pairs of a flag and its value.
fn arguments(destination: &str, ssh: &Ssh, config: Option<&Path>) -> Result<Vec<OsString>, String> {
    // OpenSSH pastes these into a shell command when there is a jump host or a proxy command.
    let is_plain = |word: &str| {
        word.split([',', '@']).all(|part| !part.is_empty() && !part.starts_with('-'))
            && word.chars().all(|letter| letter.is_alphanumeric() || "._-:@,[]%/+=\\".contains(letter))
    };
    for (field, word) in [("host", Some(destination)), ("user", ssh.user.as_deref()), ("jump", ssh.jump.as_deref())] {
        if let Some(word) = word.filter(|word| !is_plain(word)) {
            return Err(format!("ssh.{field} is {word:?}, which is not a name or an address"));
        }
    }
    let mut pairs: Vec<(&str, OsString)> = Vec::from_iter(config.map(|file| ("-F", file.into())));
    pairs.extend(REQUIRED.map(|option| ("-o", option.into())));
    let port = ssh.port.map(|port| port.to_string());
    for (flag, value) in [("-l", &ssh.user), ("-p", &port), ("-i", &ssh.identity_file), ("-J", &ssh.jump)] {
        pairs.extend(value.iter().map(|value| (flag, value.into())));
    }
    for (key, value) in &ssh.options {
        if key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_alphanumeric()) || value.contains(['\n', '\r', '\0'])
        {
            return Err(format!("ssh.options has {key:?}, which is not one option with a value of one line"));
        }
        pairs.push(("-o", format!("{key}={value}").into()));
    }
    Ok(pairs.into_iter().flat_map(|(flag, value)| [flag.into(), value]).collect())
}

async fn effective_settings(arguments: &[OsString], host: &str) -> Result<BTreeMap<String, String>, Vec<String>> {
    let output = ssh().arg("-G").args(arguments).args(["--", host]).stdin(Stdio::null()).output().await;
    let output = output.map_err(|error| vec![format!("cannot run ssh, OpenSSH's client: {error}")])?;
    if !output.status.success() {
        return Err(String::from_utf8_lossy(&output.stderr).lines().map(|line| line.trim().to_owned()).collect());
    }
    let text = String::from_utf8_lossy(&output.stdout);
    Ok(text.lines().filter_map(|line| line.split_once(' ')).map(|(key, value)| (key.into(), value.into())).collect())
}

fn fast_first(ciphers: &str) -> Option<String> {
    let (fast, rest): (Vec<&str>, Vec<&str>) = ciphers.split(',').partition(|&cipher| cipher == FAST_CIPHER);
    (!fast.is_empty()).then(|| [fast, rest].concat().join(","))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn login(ssh: &Ssh, effective: &[(&str, &str)]) -> Login {
        let arguments = arguments("n1", ssh, Some(Path::new("my config"))).unwrap();
        let effective = effective.iter().map(|&(key, value)| (key.into(), value.into())).collect();
        Login { arguments, destination: "n1".into(), effective, ciphers: None }
    }

    fn line(login: &Login, may_prompt: bool) -> String {
        let command = login.command(may_prompt);
        command.as_std().get_args().map(|word| word.to_str().unwrap()).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn the_users_settings_come_before_the_defaults() {
        let options = [("BatchMode".to_owned(), "no".to_owned())].into();
        let ssh = Ssh { user: Some("ops".into()), port: Some(2222), options, ..Ssh::default() };
        let login = login(&ssh, &[("connecttimeout", "45")]);
        let tail = "-l ops -p 2222 -o BatchMode=no -o BatchMode=yes -o ConnectTimeout=45 -- n1 exec /bin/sh";
        assert!(line(&login, false).ends_with(tail), "{}", line(&login, false));
        assert!(!line(&login, true).contains("BatchMode=yes"));
        assert_eq!(login.by_hand(), "ssh -F 'my config' -l ops -p 2222 n1");
    }

    #[test]
    fn a_jump_host_gets_longer_to_answer() {
        let timeout = |effective| login(&Ssh::default(), effective).connect_timeout().as_secs();
        assert_eq!(timeout(&[("connecttimeout", "none")]), 4);
        assert_eq!(timeout(&[("connecttimeout", "none"), ("proxyjump", "gate")]), 10);
    }

    #[test]
    fn a_value_is_never_a_flag_or_a_command() {
        for bad in ["-v", "a b", "a;b", "$(id)", "gate,-v", "ops@-v", ""] {
            assert!(arguments(bad, &Ssh::default(), None).is_err(), "{bad}");
            assert!(arguments("n1", &Ssh { jump: Some(bad.into()), ..Ssh::default() }, None).is_err(), "{bad}");
        }
        let jump = Some("ops@gate.example:2222,[2001:db8::1]:22".into());
        assert!(arguments("fe80::1%eth0", &Ssh { jump, ..Ssh::default() }, None).is_ok());
        let options = [("Port 1\nUser".to_owned(), "x".to_owned())].into();
        assert!(arguments("n1", &Ssh { options, ..Ssh::default() }, None).is_err());
    }

    #[test]
    fn the_fast_cipher_moves_first_only_if_it_is_offered() {
        assert_eq!(fast_first("a,aes128-gcm@openssh.com,b").unwrap(), "aes128-gcm@openssh.com,a,b");
        assert_eq!(fast_first("a,b"), None);
    }
}
