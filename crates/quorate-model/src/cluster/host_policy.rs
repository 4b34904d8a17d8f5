//! The files that `hostPolicy` may write.

pub const NETWORK_MANAGER_FILE: &str = "/etc/NetworkManager/conf.d/quorate.conf";

/// They turn swap on without a swap unit.
pub const SWAP_SERVICES: [&str; 3] = ["dphys-swapfile.service", "zramswap.service", "zram-config.service"];

pub const SWAP_TARGET: &str = "/etc/systemd/system/swap.target";

/// Every file that a policy may write.
pub fn paths() -> Vec<String> {
    let fixed = FIREWALLD_FILES.into_iter().chain([NETWORK_MANAGER_FILE]).map(str::to_owned);
    fixed.chain(swap_paths()).collect()
}

pub fn swap_paths() -> Vec<String> {
    SWAP_SERVICES.into_iter().chain(["swap"]).map(drop_in).chain([SWAP_TARGET.to_owned()]).collect()
}

pub fn drop_in(unit: &str) -> String {
    format!("/etc/systemd/system/{unit}.d/quorate.conf")
}

pub const FIREWALLD_FILES: [&str; 2] =
    ["/etc/firewalld/policies/quorate-host.xml", "/etc/firewalld/policies/quorate-pods.xml"];

/// On each of Quorate's rules in ufw. It is how a later run and a reset know them.
pub const UFW_COMMENT: &str = "quorate";
