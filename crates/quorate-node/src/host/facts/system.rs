//! The distribution, the machine's identity, cgroups and swap.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::os::unix::fs::MetadataExt;

use quorate_model::base::UNIT_DIR;
use quorate_model::cluster::SWAP_SERVICES;
use quorate_model::observed::{InterfaceAddress, System};

use super::after;
use crate::sys::disk::{names_in, text};
use crate::sys::state::HostState;

const CONTROLLERS: [&str; 4] = ["cpu", "cpuset", "memory", "pids"];

/// Without the modules and the leases, which have their own sources.
pub fn of(state: &HostState, os_release: &str, addresses: &[InterfaceAddress]) -> System {
    let value = |text: &str, label: &str| Some(after(text, label)?.trim().trim_matches(['"', '\'']).to_owned());
    let first_line = |path: &str| settings(&text(state, path)).next().map(str::to_owned);
    let hardware_address = |own: &InterfaceAddress| {
        let address = first_line(&format!("/sys/class/net/{}/address", own.interface))?;
        // A tunnel has none, zeros, or its end's IP address.
        (address.len() == 17 && address != "00:00:00:00:00:00").then(|| (own.interface.clone(), address))
    };
    System {
        distribution: value(os_release, "ID=").unwrap_or_default(),
        release: value(os_release, "VERSION_ID=").unwrap_or_default(),
        boot_hostname: first_line("/etc/hostname"),
        product_uuid: first_line("/sys/class/dmi/id/product_uuid"),
        hardware_addresses: addresses.iter().filter_map(hardware_address).collect(),
        leased: BTreeSet::new(),
        missing_cgroups: missing_cgroups(state),
        missing_modules: BTreeMap::new(),
        swap: text(state, "/proc/swaps").lines().skip(1).filter_map(first_word).collect(),
        swap_at_boot: swap_at_boot(state),
        hostile_services: ["fapolicyd", "nm-cloud-setup"]
            .into_iter()
            .filter(|name| is_wanted(state, name))
            .map(str::to_owned)
            .collect(),
        earlier_runc: earlier_runc(state),
        has_32_bit_userland: is_32_bit(state, "/bin/sh"),
        cni_folder_is_foreign: state.path("/opt/cni/bin").metadata().is_ok_and(|folder| folder.uid() != 0),
    }
}

/// Whether another unit wants it, as its service or its timer.
fn is_wanted(state: &HostState, name: &str) -> bool {
    let folders = names_in(&state.path(UNIT_DIR)).into_iter().filter(|folder| folder.ends_with(".wants"));
    let mut units = folders.flat_map(|folder| names_in(&state.path(&format!("{UNIT_DIR}/{folder}"))));
    units.any(|unit| unit.rsplit_once('.').is_some_and(|(stem, _)| stem == name))
}

/// Only this folder comes before Quorate's on systemd's path. Some systems make the two one.
fn earlier_runc(state: &HostState) -> Option<String> {
    let [earlier, own] =
        ["/usr/local/sbin/runc", "/usr/local/bin/runc"].map(|path| state.path(path).canonicalize().ok());
    (earlier.is_some() && earlier != own).then(|| "/usr/local/sbin/runc".to_owned())
}

fn is_32_bit(state: &HostState, program: &str) -> bool {
    let mut start = [0; 5];
    std::fs::File::open(state.path(program))
        .is_ok_and(|mut file| file.read_exact(&mut start).is_ok() && start == *b"\x7fELF\x01")
}

/// The lines that are neither empty nor comments.
fn settings(text: &str) -> impl Iterator<Item = &str> {
    text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'))
}

fn first_word(line: &str) -> Option<String> {
    line.split_whitespace().next().map(str::to_owned)
}

fn missing_cgroups(state: &HostState) -> BTreeSet<String> {
    let unified = text(state, "/sys/fs/cgroup/cgroup.controllers");
    let is_on = |name: &str| {
        unified.split_whitespace().any(|listed| listed == name)
            || state.path(&format!("/sys/fs/cgroup/{name}")).exists()
    };
    CONTROLLERS.into_iter().filter(|name| !is_on(name)).map(str::to_owned).collect()
}

fn swap_at_boot(state: &HostState) -> Vec<String> {
    // A link to /dev/null, or an empty file.
    let is_masked = |unit: &str| state.path(&format!("{UNIT_DIR}/{unit}")).metadata().is_ok_and(|file| file.len() == 0);
    if is_masked("swap.target") {
        return Vec::new();
    }
    let is_swap = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [device, _, "swap", ref rest @ ..] => {
            let unit = format!("{}.swap", device.trim_start_matches('/').replace('/', "-"));
            !is_masked(&unit) && rest.first().is_none_or(|options| options.split(',').all(|option| option != "noauto"))
        }
        _ => false,
    };
    let mut files = Vec::new();
    files.extend(settings(&text(state, "/etc/fstab")).any(is_swap).then(|| "/etc/fstab".to_owned()));
    for folder in ["swap.target.wants", "multi-user.target.wants"] {
        let units = names_in(&state.path(&format!("{UNIT_DIR}/{folder}"))).into_iter();
        let makes_swap = |unit: &String| unit.ends_with(".swap") || SWAP_SERVICES.contains(&unit.as_str());
        files.extend(
            units.filter(makes_swap).filter(|unit| !is_masked(unit)).map(|unit| format!("{UNIT_DIR}/{folder}/{unit}")),
        );
    }
    // An empty file in /etc turns the distribution's own off.
    let zram = ["/etc/systemd/zram-generator.conf", "/usr/lib/systemd/zram-generator.conf"];
    let zram = zram.into_iter().find(|path| state.path(path).exists());
    files.extend(
        zram.filter(|path| settings(&text(state, path)).any(|line| line.starts_with("[zram"))).map(str::to_owned),
    );
    files
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::fixture::host_with;

    #[test]
    fn controllers_are_found_under_either_hierarchy() {
        let missing = |files: &[(&str, &str)]| Vec::from_iter(missing_cgroups(&host_with(files).1));
        assert_eq!(missing(&[("/sys/fs/cgroup/cgroup.controllers", "cpuset cpu io pids\n")]), ["memory"]);
        assert_eq!(
            missing(&[("/sys/fs/cgroup/memory/tasks", ""), ("/sys/fs/cgroup/cpu/tasks", "")]),
            ["cpuset", "pids"]
        );
    }

    #[test]
    fn swap_returns_by_fstab_a_unit_or_zram() {
        const ZRAM: (&str, &str) = ("/usr/lib/systemd/zram-generator.conf", "[zram0]\n");
        const UNIT: (&str, &str) = ("/etc/systemd/system/multi-user.target.wants/dphys-swapfile.service", "");
        let returns = |files: &[(&str, &str)]| swap_at_boot(&host_with(files).1);
        assert_eq!(
            returns(&[("/etc/fstab", "/swap.img\tnone\tswap\tsw\t0\t0\n"), UNIT, ZRAM]),
            ["/etc/fstab", UNIT.0, ZRAM.0]
        );
        let off = "#/swap.img none swap sw 0 0\n/dev/sda2 none swap sw,noauto 0 0\n/dev/sda3 /swap ext4 defaults\n";
        assert_eq!(returns(&[("/etc/fstab", off), ZRAM, ("/etc/systemd/zram-generator.conf", "")]), [""; 0]);
    }
}
