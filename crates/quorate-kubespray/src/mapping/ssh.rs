//! How Ansible logs in to a host, as OpenSSH's settings.

use quorate_model::base::Code;
use quorate_model::spec::{Origin, Origins, Spec, Ssh};

use super::kind::Kind;
use super::reader::{Reader, Setting, ask};
use super::report::Outcome;
use crate::inventory::HostId;
use crate::jinja::Secrecy;
use crate::value::Raw;

const KEYS: [&str; 2] = ["ansible_ssh_private_key_file", "ansible_private_key_file"];
const ARGUMENTS: [&str; 3] = ["ansible_ssh_args", "ansible_ssh_common_args", "ansible_ssh_extra_args"];
const SUDO_PASSWORDS: [&str; 4] =
    ["ansible_become_password", "ansible_become_pass", "ansible_sudo_pass", "ansible_sudo_password"];
const LOGIN_PASSWORDS: [&str; 3] = ["ansible_password", "ansible_ssh_pass", "ansible_ssh_password"];

pub struct Logins {
    /// The bastion as `ProxyJump` takes it.
    jump: Option<(String, Origin)>,
}

impl Logins {
    pub fn new(reader: &mut Reader) -> Self {
        let jump = reader.members.bastion.map(|bastion| {
            let mut part = |names, kind| {
                either(reader, bastion, names, kind, "ssh.jump").map(|setting| {
                    reader.settle(&setting, Outcome::Carried, "ssh.jump");
                    crate::value::scalar_text(&setting.value).unwrap_or_default()
                })
            };
            let user =
                part(["ansible_ssh_user", "ansible_user"], Kind::Text).map(|user| user + "@").unwrap_or_default();
            let port = part(["ansible_ssh_port", "ansible_port"], Kind::Port)
                .map(|port| format!(":{port}"))
                .unwrap_or_default();
            let address = part(["ansible_ssh_host", "ansible_host"], Kind::Text);
            if let Some(key) = KEYS.into_iter().find_map(|name| reader.definition(bastion, name)) {
                let message = format!("{key} is not used for the bastion: OpenSSH passes no key on to a jump host");
                let fix = "add the key to ssh-agent, or give the bastion an IdentityFile in ~/.ssh/config";
                reader.report(Code::BastionKey.warning(message, fix), "ssh.jump");
            }
            let host = &reader.evaluator.variables.inventory.hosts[bastion];
            let address = address.unwrap_or_else(|| host.name.clone());
            let address = if address.contains(':') { format!("[{address}]") } else { address };
            let origin = Origin { file: host.place.file.to_string(), line: host.place.line, key: host.name.clone() };
            (format!("{user}{address}{port}"), origin)
        });
        Self { jump }
    }

    pub fn of(&self, reader: &mut Reader, id: HostId) -> Ssh {
        let mut field = |names: [&str; 2], kind, field: &str| {
            let path = names.iter().any(|name| reader.is_written(name)).then(|| reader.host_path(field))?;
            either(reader, id, names, kind, &path).inspect(|setting| reader.carry_on_host(setting, field))
        };
        let text = |setting: Setting| setting.text().to_owned();
        let mut ssh = Ssh {
            host: field(["ansible_ssh_host", "ansible_host"], Kind::Text, "ssh.host").map(text),
            user: field(["ansible_ssh_user", "ansible_user"], Kind::Text, "ssh.user").map(text),
            port: field(["ansible_ssh_port", "ansible_port"], Kind::Port, "ssh.port")
                .and_then(|port| port.value.as_u64()?.try_into().ok()),
            identity_file: field(KEYS, Kind::Text, "ssh.identityFile").map(text),
            ..Ssh::default()
        };
        ARGUMENTS.into_iter().for_each(|name| arguments(reader, id, name, &mut ssh));
        let is_local = connection(reader, id);
        ssh.host.get_or_insert_with(|| {
            if is_local { "localhost" } else { &reader.evaluator.variables.inventory.hosts[id].name }.to_owned()
        });
        let has_proxy =
            ssh.jump.is_some() || ssh.options.keys().any(|option| option.eq_ignore_ascii_case("ProxyCommand"));
        if let Some((jump, origin)) =
            self.jump.as_ref().filter(|_| !has_proxy && !is_local && reader.members.bastion != Some(id))
        {
            ssh.jump = Some(jump.clone());
            reader.host_origin("ssh.jump", origin.clone());
        }
        passwords(reader, id);
        ssh
    }
}

/// The first of two names for one setting, as Ansible prefers them.
fn either(reader: &mut Reader, id: HostId, names: [&str; 2], kind: Kind, path: &str) -> Option<Setting> {
    let Some(preferred) = reader.on_host(id, ask(names[0], kind, path)) else {
        return reader.on_host(id, ask(names[1], kind, path));
    };
    if let Some(other) = reader.definition(id, names[1]) {
        reader.judge(&other, Outcome::NotNeeded, &format!("Ansible prefers {}", names[0]));
    }
    Some(preferred)
}

/// Returns whether the host is the machine that Ansible runs on.
fn connection(reader: &mut Reader, id: HostId) -> bool {
    let Some(setting) = reader.on_host(id, ask("ansible_connection", Kind::Text, "")) else { return false };
    match setting.text().trim_start_matches("ansible.builtin.") {
        "ssh" | "smart" | "paramiko" | "paramiko_ssh" => {
            reader.settle(&setting, Outcome::NotNeeded, "Quorate always uses SSH")
        }
        "local" => {
            reader.settle(&setting, Outcome::Carried, "hosts[].ssh.host");
            let message = format!("{} is local, and Quorate reaches even this machine over SSH", setting.source);
            let finding = Code::LocalConnection.warning(message, "run sshd here, and let your key log in to it");
            reader.report(finding, &reader.host_path("ssh.host"));
            return true;
        }
        _ => {
            let message = format!("{} is {}, and Quorate uses only SSH", setting.source, setting.shown());
            let finding = Code::SettingUnsupported.error(message, "remove it, and let the host accept SSH");
            reader.refuse(&setting, finding, &reader.host_path("ssh.host"));
        }
    }
    false
}

/// Passwords are never evaluated, so they need no vault password and can reach no output.
fn passwords(reader: &mut Reader, id: HostId) {
    let sudo = "put the sudo password in the environment variable QUORATE_SUDO_PASSWORD";
    let login = "log in with a key: `ssh-copy-id` installs one";
    for (names, fix) in [(&SUDO_PASSWORDS[..], sudo), (&LOGIN_PASSWORDS, login)] {
        for name in names {
            let Some(variable) = reader.definition(id, name).filter(|variable| variable.value != Raw::Null) else {
                continue;
            };
            reader.judge(&variable, Outcome::Unsupported, fix);
            let message = format!(
                "`{name}` in {} is not read: Quorate takes no passwords from an inventory",
                variable.place.file
            );
            reader.report(Code::PasswordNotCarried.warning(message, fix), "");
        }
    }
}

fn arguments(reader: &mut Reader, id: HostId, name: &str, ssh: &mut Ssh) {
    let Some(path) = reader.is_written(name).then(|| reader.host_path("ssh.options")) else { return };
    let Some(setting) = reader.on_host(id, ask(name, Kind::Text, &path)) else { return };
    let has_encrypted_command =
        setting.secrecy != Secrecy::Plain && setting.text().to_ascii_lowercase().contains("command");
    if has_encrypted_command || setting.text().contains("sshpass -p") {
        let message = format!(
            "{} holds a command with a password or encrypted parts, which would end up in cluster.yaml",
            setting.source
        );
        let fix = "move the command to a file for --ssh-config, and remove it here";
        return reader.refuse(&setting, Code::SecretNotCarried.error(message, fix), &path);
    }
    match options(setting.text()) {
        Some(options) => {
            for (option, value) in options {
                reader.host_origin(&format!("ssh.options.{option}"), setting.source.origin());
                apply(ssh, option, value);
            }
            reader.carry_on_host(&setting, "ssh.options");
        }
        None => {
            let message =
                format!("{} has an argument that is not -o, -J, -i, -l, -p, -A, -C, -4 or -6", setting.source);
            let fix = "write it as `-o Name=value`; for -F, pass the file with --ssh-config";
            reader.refuse(&setting, Code::SettingUnsupported.error(message, fix), &path);
        }
    }
}

/// ssh's arguments as `ssh_config` options.
fn options(arguments: &str) -> Option<Vec<(String, String)>> {
    let (mut words, mut options) = (shlex::split(arguments)?.into_iter(), Vec::new());
    while let Some(word) = words.next() {
        let (flag, attached) = word.split_at_checked(2)?;
        let mut value = || if attached.is_empty() { words.next() } else { Some(attached.to_owned()) };
        let (option, value) = match (flag, attached) {
            ("-q" | "-v" | "-t" | "-T", "" | "t" | "v" | "vv") => continue,
            ("-A", "") => ("ForwardAgent", "yes".to_owned()),
            ("-C", "") => ("Compression", "yes".to_owned()),
            ("-4", "") => ("AddressFamily", "inet".to_owned()),
            ("-6", "") => ("AddressFamily", "inet6".to_owned()),
            ("-J", _) => ("ProxyJump", value()?),
            ("-i", _) => ("IdentityFile", value()?),
            ("-l", _) => ("User", value()?),
            ("-p", _) => ("Port", value()?),
            ("-o", _) => {
                let text = value()?;
                let (option, value) = text.trim().split_once(['=', ' '])?;
                options.push((option.to_owned(), value.trim_start_matches([' ', '=']).to_owned()));
                continue;
            }
            _ => return None,
        };
        options.push((option.to_owned(), value));
    }
    Some(options)
}

/// As in ssh, the first value of an option stands.
fn apply(ssh: &mut Ssh, option: String, value: String) {
    match option.to_ascii_lowercase().as_str() {
        // Quorate keeps one session to each host by itself.
        "controlmaster" | "controlpath" | "controlpersist" => {}
        "proxyjump" => ssh.jump = ssh.jump.take().or(Some(value)),
        "user" => ssh.user = ssh.user.take().or(Some(value)),
        "identityfile" if ssh.identity_file.is_none() => ssh.identity_file = Some(value),
        "port" if value.parse::<u16>().is_ok() => ssh.port = ssh.port.or(value.parse().ok()),
        _ => {
            ssh.options.entry(option).or_insert(value);
        }
    }
}

/// Moves what every host has in common to the cluster's `ssh`.
pub fn share(spec: &mut Spec, origins: &mut Origins) {
    fn common<T: Clone + Default + PartialEq>(spec: &mut Spec, field: fn(&mut Ssh) -> &mut T) {
        let Some(first) = spec.hosts.first_mut().map(|host| field(&mut host.ssh).clone()) else { return };
        if spec.hosts.iter_mut().all(|host| *field(&mut host.ssh) == first) {
            spec.hosts.iter_mut().for_each(|host| *field(&mut host.ssh) = T::default());
            *field(&mut spec.ssh) = first;
        }
    }
    common(spec, |ssh| &mut ssh.user);
    common(spec, |ssh| &mut ssh.port);
    common(spec, |ssh| &mut ssh.identity_file);
    common(spec, |ssh| &mut ssh.jump);
    common(spec, |ssh| &mut ssh.options);
    let Some(first) = spec.hosts.first() else { return };
    let fields = ["user", "port", "identityFile", "jump"].map(str::to_owned);
    for field in fields.into_iter().chain(spec.ssh.options.keys().map(|option| format!("options.{option}"))) {
        let is_shared = field.starts_with("options.") || !serde_json::json!(spec.ssh)[&field].is_null();
        if let Some(origin) = origins.0.get(&format!("hosts.{}.ssh.{field}", first.name)).filter(|_| is_shared) {
            origins.0.insert(format!("ssh.{field}"), origin.clone());
        }
    }
}
