//! Two bridges in a namespace of their own, and each host's cables to them.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use super::{Host, OPERATOR};
use crate::process::{Run, cmd};

/// The namespace of the bridges and the operator. Nothing links it to the machine's network.
pub const SWITCH: &str = "quorate-lab-switch";
/// Each bridge, and the card that a host has on it.
pub const NETWORKS: [(&str, &str); 2] = [("lan", "eth0"), ("back", "eth1")];

pub fn namespace_file(name: &str) -> PathBuf {
    format!("/run/netns/{name}").into()
}

/// A command line that continues in a network namespace, and fails if that is gone.
pub fn enter(namespace: &str) -> Command {
    cmd!("nsenter", format!("--net={}", namespace_file(namespace).display()))
}

/// Whether a process lives in the namespace.
pub fn holds(namespace: &str, pid: i32) -> bool {
    let identity = |path: PathBuf| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    identity(namespace_file(namespace)).is_some_and(|ours| identity(format!("/proc/{pid}/ns/net").into()) == Some(ours))
}

/// Runs `ip` commands, one a line.
pub fn ip(namespace: &str, commands: &str) -> Result<()> {
    enter(namespace).args(["ip", "-batch", "-"]).feed(commands.as_bytes()).map(drop)
}

/// Sets `net.*` keys, which belong to the namespace. Keys that this kernel lacks are skipped.
pub fn sysctl(namespace: &str, settings: &[&str]) -> Result<()> {
    enter(namespace).args(["sysctl", "--quiet", "--ignore", "--write"]).args(settings).run()
}

pub fn create_switch() -> Result<()> {
    cmd!("ip", "netns", "add", SWITCH).run()?;
    sysctl(
        SWITCH,
        &[
            "net.ipv4.ip_forward=0",
            "net.bridge.bridge-nf-call-iptables=0",
            "net.ipv4.conf.all.send_redirects=0",
            "net.ipv4.conf.default.send_redirects=0",
        ],
    )?;
    let mut commands = "link set lo up\n".to_owned();
    for (index, (bridge, _)) in NETWORKS.iter().enumerate() {
        // Left to itself, a bridge changes its hardware address as hosts come and go.
        commands += &format!(
            "link add {bridge} address 02:00:00:00:{index:02x}:00 up type bridge\n\
             address add 198.18.{}.1/24 dev {bridge}\n",
            index + 1
        );
    }
    ip(SWITCH, &commands)
}

pub fn remove_switch() -> Result<()> {
    remove_namespace(SWITCH)
}

pub fn remove_namespace(name: &str) -> Result<()> {
    if namespace_file(name).exists() { cmd!("ip", "netns", "delete", name).run() } else { Ok(()) }
}

/// Makes the host's namespace and cards. Behind NAT it has the first card only.
pub fn plug_in(host: Host, behind_nat: bool) -> Result<()> {
    let namespace = host.namespace();
    cmd!("ip", "netns", "add", &namespace).run()?;
    // A new namespace copies this from the machine, but a bare host does not forward.
    sysctl(&namespace, &["net.ipv4.ip_forward=0"])?;
    let (mut on_switch, mut on_host) = (String::new(), "link set lo up\n".to_owned());
    let cards = NETWORKS.iter().zip([host.lan(), host.back()]).take(if behind_nat { 1 } else { 2 });
    for (index, ((bridge, card), address)) in cards.enumerate() {
        on_switch += &format!(
            "link add {host}-{bridge} type veth peer name {card} address 02:00:00:00:{index:02x}:{:02x} netns {namespace}\n\
             link set {host}-{bridge} master {bridge} up\n",
            host.0
        );
        on_host += &format!("address add {address}/24 dev {card}\nlink set {card} up\n");
    }
    ip(SWITCH, &on_switch)?;
    ip(&namespace, &format!("{on_host}route add default via {OPERATOR}\n"))
}

/// Removes whichever of the host's cables are there.
pub fn unplug(host: Host) {
    let commands = format!("link delete {host}-lan\nlink delete {host}-back\n");
    enter(SWITCH).args(["ip", "-force", "-batch", "-"]).feed(commands.as_bytes()).ok();
}
