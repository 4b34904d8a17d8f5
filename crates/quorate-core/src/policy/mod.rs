//! The parts of a host's own system that bear on the cluster: firewall, SELinux, swap and NetworkManager.

pub mod firewall;
mod report;
#[cfg(test)]
mod tests;

pub use self::report::findings;
use crate::file::File;
use crate::render::NOTICE;
use crate::rpc::policy::PolicyState;
use crate::spec::HostPolicy;

pub const NETWORK_MANAGER_FILE: &str = "/etc/NetworkManager/conf.d/quorate.conf";
/// The interfaces of kube-proxy, NodeLocal DNS and the pod networks that Quorate installs.
const POD_INTERFACES: [&str; 11] = [
    "quorate0",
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
/// They turn swap on without a swap unit.
pub const SWAP_SERVICES: [&str; 3] = ["dphys-swapfile.service", "zramswap.service", "zram-config.service"];
const SWAP_TARGET: &str = "/etc/systemd/system/swap.target";

impl HostPolicy {
    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

/// Every file that a policy may write.
pub fn paths() -> Vec<String> {
    let fixed = firewall::FIREWALLD_FILES.into_iter().chain([NETWORK_MANAGER_FILE]).map(str::to_owned);
    fixed.chain(swap_paths()).collect()
}

pub fn swap_paths() -> Vec<String> {
    SWAP_SERVICES.into_iter().chain(["swap"]).map(drop_in).chain([SWAP_TARGET.to_owned()]).collect()
}

fn drop_in(unit: &str) -> String {
    format!("/etc/systemd/system/{unit}.d/quorate.conf")
}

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
