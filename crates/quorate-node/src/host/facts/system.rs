//! The distribution, the machine's identity, cgroups, swap and file systems.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use nix::sys::statvfs::{FsFlags, statvfs};
use quorate_core::facts::InterfaceAddress;
use quorate_core::policy::SWAP_SERVICES;
use quorate_core::system::{Disk, FOLDERS, System};

use super::{after, text};
use crate::host::entries;
use crate::state::HostState;

const CONTROLLERS: [&str; 4] = ["cpu", "cpuset", "memory", "pids"];
/// kubeadm's, then kubespray's.
const KUBELET_CONFIGS: [&str; 2] = ["/var/lib/kubelet/config.yaml", "/etc/kubernetes/kubelet-config.yaml"];

/// Without the modules and the leases, which have their own sources.
pub fn of(state: &HostState, os_release: &str, addresses: &[InterfaceAddress]) -> System {
    let value = |text: &str, label: &str| Some(after(text, label)?.trim().trim_matches(['"', '\'']).to_owned());
    let first_line = |path: &str| settings(&text(state, path)).next().map(str::to_owned);
    let hardware_address = |own: &InterfaceAddress| {
        let address = first_line(&format!("/sys/class/net/{}/address", own.interface))?;
        // A tunnel has none, zeros, or its end's IP address.
        (address.len() == 17 && address != "00:00:00:00:00:00").then(|| (own.interface.clone(), address))
    };
    let mounts = text(state, "/proc/self/mounts");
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
        kubelet_cgroup_driver: KUBELET_CONFIGS.iter().rev().find_map(|path| value(&text(state, path), "cgroupDriver:")),
        runtime_cgroup_driver: runtime_cgroup_driver(&text(state, "/etc/containerd/config.toml")),
        disks: FOLDERS
            .iter()
            .filter_map(|path| Some(((*path).to_owned(), disk(&state.path(path), &mounts)?)))
            .collect(),
    }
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
    const UNITS: &str = "/etc/systemd/system";
    // A link to /dev/null, or an empty file.
    let is_masked = |unit: &str| state.path(&format!("{UNITS}/{unit}")).metadata().is_ok_and(|file| file.len() == 0);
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
        let units =
            entries(state.path(&format!("{UNITS}/{folder}"))).filter_map(|unit| unit.file_name().into_string().ok());
        let makes_swap = |unit: &String| unit.ends_with(".swap") || SWAP_SERVICES.contains(&unit.as_str());
        files.extend(
            units.filter(makes_swap).filter(|unit| !is_masked(unit)).map(|unit| format!("{UNITS}/{folder}/{unit}")),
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

fn runtime_cgroup_driver(config: &str) -> Option<String> {
    let values: Vec<&str> = settings(config).filter_map(|line| line.strip_prefix("SystemdCgroup")).collect();
    let driver = if values.iter().any(|value| value.contains("true")) { "systemd" } else { "cgroupfs" };
    (!values.is_empty()).then(|| driver.to_owned())
}

/// The folder itself, or the one that it would be made in, with links followed.
pub fn nearest_existing(folder: &Path) -> PathBuf {
    folder.ancestors().find_map(|path| path.canonicalize().ok()).unwrap_or_default()
}

fn disk(folder: &Path, mounts: &str) -> Option<Disk> {
    let folder = nearest_existing(folder);
    let numbers = statvfs(&folder).ok()?;
    let holding = mounts.lines().filter_map(|line| {
        let mut columns = line.split(' ').skip(1);
        let (mount, kind) = (columns.next()?.replace("\\040", " "), columns.next()?);
        folder.starts_with(&mount).then_some((mount, kind))
    });
    // Of two mounts at one place, the later hides the earlier.
    let (mount, kind) = holding.max_by_key(|(mount, _)| mount.len())?;
    Some(Disk {
        mount,
        kind: kind.to_owned(),
        total_bytes: numbers.blocks() * numbers.fragment_size(),
        free_bytes: numbers.blocks_available() * numbers.fragment_size(),
        read_only: numbers.flags().contains(FsFlags::ST_RDONLY),
        no_exec: numbers.flags().contains(FsFlags::ST_NOEXEC),
    })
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

    #[test]
    fn a_folder_to_be_made_is_on_the_last_and_deepest_mount() {
        let (root, state) = host_with(&[("/var/lib/other", "")]);
        let base = root.path().canonicalize().unwrap().display().to_string();
        let mounts = format!("a / ext4 rw\nb {base}/var xfs rw\nc {base}/var tmpfs rw\nd {base}/var/li nfs rw\n");
        assert_eq!(disk(&state.path("/var/lib/etcd"), &mounts).unwrap().kind, "tmpfs");
    }

    #[test]
    fn the_runtimes_driver_is_known_only_where_it_is_written() {
        assert_eq!(runtime_cgroup_driver("  SystemdCgroup = false\n").as_deref(), Some("cgroupfs"));
        assert_eq!(runtime_cgroup_driver("SystemdCgroup=true\n").as_deref(), Some("systemd"));
        assert_eq!(runtime_cgroup_driver("# SystemdCgroup = true\n"), None);
    }
}
