//! Units, through `systemctl`.

use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use quorate_model::base::Service;
use quorate_model::observed::installation::unit::UNIT_DIRS;
use quorate_shared::command;
use tokio::time::{Instant, sleep};

use super::state::HostState;

const POLL: Duration = Duration::from_millis(100);
/// Longer than systemd gives a process to stop.
const TIMEOUT: Duration = Duration::from_secs(120);
/// The rest of the load path in `systemd.unit(5)`. A SysV script's unit is in the last.
const FURTHER_UNIT_DIRS: [&str; 8] = [
    "/etc/systemd/system.control",
    "/run/systemd/system.control",
    "/run/systemd/transient",
    "/run/systemd/generator.early",
    "/etc/systemd/system.attached",
    "/run/systemd/system.attached",
    "/run/systemd/generator",
    "/run/systemd/generator.late",
];
const PROPERTIES: &str =
    "--property=Names,ActiveState,SubState,UnitFileState,FragmentPath,InvocationID,NRestarts,NeedDaemonReload";

#[derive(Debug, Default, PartialEq)]
pub struct Unit {
    pub name: &'static str,
    /// Empty if there is no unit file.
    pub path: String,
    /// Started, which includes still starting and waiting to be restarted.
    pub active: bool,
    /// Its process exists.
    pub running: bool,
    pub enabled: bool,
    pub invocation: String,
    pub restarts: u32,
    pub needs_reload: bool,
}

/// In the order asked for.
pub async fn show(units: &[&'static str]) -> Result<Vec<Unit>> {
    let text = systemctl(&["show", PROPERTIES], units).await?;
    let shown = Vec::from_iter(units.iter().zip(text.split("\n\n")).map(|(name, block)| parse(name, block)));
    ensure!(shown.len() == units.len(), "`systemctl show` described {} of {} units", shown.len(), units.len());
    Ok(shown)
}

/// Those that have a file or run, in the order asked for. Asked for any other by name, systemd searches all its folders.
pub async fn show_existing(state: &HostState, units: &[&'static str]) -> Result<Vec<Unit>> {
    let with_file = Vec::from_iter(units.iter().filter(|unit| has_file(state, unit)));
    // A pattern matches only what systemd has in memory.
    let word = |unit: &&'static str| match with_file.contains(&unit) {
        true => (*unit).to_owned(),
        false => format!("[{}]{}", &unit[..1], &unit[1..]),
    };
    let words = Vec::from_iter(units.iter().map(word));
    let text = systemctl(&["show", PROPERTIES], &Vec::from_iter(words.iter().map(String::as_str))).await?;
    let shown = by_name(units, &text);
    let left_out = with_file.into_iter().find(|name| shown.iter().all(|unit| unit.name != **name));
    left_out.map_or(Ok(shown), |name| Err(anyhow!("`systemctl show` did not describe {name}")))
}

fn has_file(state: &HostState, unit: &str) -> bool {
    UNIT_DIRS.iter().chain(&FURTHER_UNIT_DIRS).any(|folder| state.path(folder).join(unit).symlink_metadata().is_ok())
}

/// False too where systemd cannot be asked.
pub async fn is(service: Service, wanted: fn(&Unit) -> bool) -> bool {
    show(service.units()).await.is_ok_and(|units| units.iter().any(wanted))
}

fn by_name(units: &[&'static str], text: &str) -> Vec<Unit> {
    let block = |name| text.split("\n\n").find(|block| property(block, "Names").split(' ').any(|own| own == name));
    units.iter().filter_map(|&name| Some(parse(name, block(name)?))).collect()
}

fn property<'a>(block: &'a str, key: &str) -> &'a str {
    block.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix('=')).unwrap_or("")
}

fn parse(name: &'static str, block: &str) -> Unit {
    let value = |key| property(block, key);
    Unit {
        name,
        path: value("FragmentPath").to_owned(),
        active: matches!(value("ActiveState"), "active" | "activating" | "reloading"),
        running: matches!(value("SubState"), "running" | "start" | "start-post" | "reload"),
        enabled: matches!(value("UnitFileState"), "enabled" | "static"),
        invocation: value("InvocationID").to_owned(),
        restarts: value("NRestarts").parse().unwrap_or(0),
        needs_reload: value("NeedDaemonReload") == "yes",
    }
}

pub async fn systemctl(verb: &[&str], units: &[&str]) -> Result<String> {
    command::run("systemctl", &[verb, units].concat()).await
}

pub async fn reload() -> Result<()> {
    systemctl(&["daemon-reload"], &[]).await.map(drop)
}

/// Also for a service whose unit files are gone.
pub async fn stop_and_disable(service: Service) -> Result<()> {
    let units = show(service.units()).await?;
    let those = |wanted: fn(&Unit) -> bool| units.iter().filter(|unit| wanted(unit)).map(|unit| unit.name).collect();
    // Disabled first, so that a reboot in between does not bring it back.
    let steps: [(&str, Vec<&str>); 2] = [
        ("disable", those(|unit| unit.enabled && std::path::Path::new(&unit.path).exists())),
        ("stop", those(|unit| unit.active || !unit.path.is_empty())),
    ];
    for (verb, names) in steps.iter().filter(|(_, names)| !names.is_empty()) {
        systemctl(&[verb], names).await?;
    }
    Ok(())
}

pub async fn until<Met: Future<Output = bool>>(otherwise: &str, condition: impl Fn() -> Met) -> Result<()> {
    let deadline = Instant::now() + TIMEOUT;
    while !condition().await {
        ensure!(Instant::now() < deadline, "{otherwise} within {} s", TIMEOUT.as_secs());
        sleep(POLL).await;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_generated_unit_has_a_file_too() {
        let files = [("/run/systemd/generator.late/etcd.service", ""), ("/lib/systemd/system/kubelet.service", "")];
        let (_root, state) = crate::host::fixture::host_with(&files);
        let units = ["etcd.service", "kubelet.service", "containerd.service"];
        assert_eq!(units.map(|unit| has_file(&state, unit)), [true, true, false]);
    }

    #[test]
    fn a_crashing_unit_is_active_but_not_running() {
        let text = "NRestarts=4\nActiveState=activating\nSubState=auto-restart\nFragmentPath=/etc/systemd/system/a.service\n\
                    UnitFileState=enabled\nNeedDaemonReload=no\nInvocationID=9f\nNames=alias.service a.service\n\n\
                    NRestarts=0\nActiveState=inactive\nSubState=dead\nFragmentPath=\nUnitFileState=\nInvocationID=\nNames=b.service\n";
        let units = by_name(&["a.service", "absent.service", "b.service"], text);
        assert!(units[0].active && units[0].enabled && !units[0].running);
        assert_eq!((units[0].restarts, &*units[0].invocation), (4, "9f"));
        assert_eq!(units[1], Unit { name: "b.service", ..Unit::default() });
    }
}
