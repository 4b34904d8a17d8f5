//! The parts of a host's own system that bear on the cluster: firewall, SELinux, swap and NetworkManager.

pub mod firewall;

use quorate_model::base::{File, NOTICE};
use quorate_model::cluster::{NETWORK_MANAGER_FILE, SWAP_TARGET, drop_in};
use quorate_model::observed::PolicyState;

/// The interfaces of kube-proxy, NodeLocal DNS and the pod networks that Quorate installs.
const POD_INTERFACES: [&str; 13] = [
    // Pods' own. Where udev does not run, as in a container, NetworkManager would take them off their bridge.
    "veth????????",
    "quorate0",
    "quorate-vx",
    "kube-ipvs0",
    "nodelocaldns",
    "cni0",
    "flannel*",
    "cali*",
    "tunl0",
    "vxlan.calico",
    "vxlan-v6.calico",
    "cilium_*",
    "lxc_health",
];

/// They keep swap off at boot and leave `/etc/fstab` as it is, so removing them brings swap back.
pub fn swap_files(seen: &PolicyState) -> Vec<File> {
    let held = |unit: &str| {
        let path = drop_in(unit);
        File { text: format!("{NOTICE}[Unit]\nConditionPathExists=!{path}\n"), path, mode: 0o644 }
    };
    // An empty unit is a masked one. This is for a systemd that reads no drop-in for a whole type of unit.
    let masked = File { path: SWAP_TARGET.to_owned(), mode: 0o644, text: String::new() };
    seen.swap_services.iter().map(String::as_str).chain(["swap"]).map(held).chain([masked]).collect()
}

pub fn network_manager_file() -> File {
    let devices = POD_INTERFACES.map(|name| format!("interface-name:{name}")).join(",");
    // A section of its own, since `unmanaged-devices` would replace the host's list.
    let text = format!("{NOTICE}[device-quorate]\nmatch-device={devices}\nmanaged=0\n");
    File { path: NETWORK_MANAGER_FILE.to_owned(), mode: 0o644, text }
}
