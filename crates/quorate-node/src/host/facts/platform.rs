//! What the host's system allows: less in a system container than on a machine.

use std::net::{IpAddr, Ipv4Addr};

use nix::unistd::{AccessFlags, access};
use quorate_model::base::Arch;
use quorate_model::cluster::Platform;

use super::field;
use crate::sys::disk::{text, try_text};
use crate::sys::state::HostState;

const CAP_SYS_RESOURCE: u32 = 24;
const RESOLV_CONF: &str = "/etc/resolv.conf";
const RESOLVED_STUBS: [Ipv4Addr; 2] = [Ipv4Addr::new(127, 0, 0, 53), Ipv4Addr::new(127, 0, 0, 54)];
const RESOLVED_UPSTREAMS: &str = "/run/systemd/resolve/resolv.conf";
const CA_DIRS: [&str; 6] = [
    "/etc/ca-certificates",
    "/etc/pki/ca-trust",
    "/etc/pki/tls/certs",
    "/etc/ssl/certs",
    "/usr/local/share/ca-certificates",
    "/usr/share/ca-certificates",
];

/// Limits and capabilities are read from systemd's process, since services get theirs from it and not from a login.
pub fn of(state: &HostState, arch: Arch) -> Platform {
    let exists = |path: &str| state.path(path).exists();
    let status = text(state, "/proc/1/status");
    let capabilities = field(&status, "CapEff:", 0).and_then(|mask| u64::from_str_radix(mask, 16).ok()).unwrap_or(0);
    // In a user namespace, root has every capability and none of them counts for limits.
    let uid_map = text(state, "/proc/1/uid_map");
    let is_real_root = uid_map.is_empty() || uid_map.split_whitespace().eq(["0", "0", "4294967295"]);
    let open_files = field(&text(state, "/proc/1/limits"), "Max open files", 1).and_then(|hard| hard.parse().ok());
    let is_stub = |server: &IpAddr| RESOLVED_STUBS.iter().any(|stub| stub == server);
    let has_stub = nameservers(state, RESOLV_CONF).is_some_and(|servers| servers.iter().any(is_stub));
    let resolv_conf = if has_stub && exists(RESOLVED_UPSTREAMS) { RESOLVED_UPSTREAMS } else { RESOLV_CONF };
    let memory_kib = field(&text(state, "/proc/meminfo"), "MemTotal:", 0).and_then(|number| number.parse::<u64>().ok());
    Platform {
        arch,
        cpus: std::thread::available_parallelism().map_or(1, |count| count.get() as u32),
        memory_gib: (memory_kib.unwrap_or(0) as f64 / f64::from(1 << 20)).round() as u32,
        cgroup_v2: exists("/sys/fs/cgroup/cgroup.controllers"),
        can_raise_limits: is_real_root && capabilities >> CAP_SYS_RESOURCE & 1 == 1,
        open_files_limit: open_files.unwrap_or(u64::MAX),
        // A privileged container could write the kernel's settings, but they are not its own.
        owns_kernel: !exists("/run/systemd/container")
            && access(&state.path("/proc/sys/fs/file-max"), AccessFlags::W_OK).is_ok(),
        resolv_conf: resolv_conf.to_owned(),
        resolver: text(state, resolv_conf)
            .lines()
            .map(str::trim)
            .filter(|line| line.starts_with(char::is_alphabetic))
            .map(str::to_owned)
            .collect(),
        needs_no_imports: crate::runtime::config::needs_no_imports(state),
        advertised_interfaces: super::ipv6::advertised_interfaces(state),
        ca_dirs: CA_DIRS.into_iter().filter(|folder| state.path(folder).is_dir()).map(str::to_owned).collect(),
    }
}

pub fn nameservers(state: &HostState, resolv_conf: &str) -> Option<Vec<IpAddr>> {
    let server = |line: &str| field(line.trim_start(), "nameserver", 0)?.split(['%', '#', ';']).next()?.parse().ok();
    Some(try_text(state, resolv_conf)?.lines().filter_map(server).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::fixture::host_with;

    const MACHINE: [(&str, &str); 7] = [
        ("/proc/1/status", "CapInh:\t0000000000000000\nCapEff:\t000001ffffffffff\n"),
        ("/proc/1/uid_map", "         0          0 4294967295\n"),
        ("/proc/1/limits", "Max open files            1024                 524288               files\n"),
        ("/proc/sys/fs/file-max", "1\n"),
        ("/sys/fs/cgroup/cgroup.controllers", ""),
        (RESOLV_CONF, "# nameserver 192.0.2.9\nnameserver 127.0.0.53\n"),
        (RESOLVED_UPSTREAMS, "nameserver 192.0.2.1\nnameserver fe80::1%eth0\n"),
    ];

    fn platform_with(changes: &[(&str, &str)]) -> Platform {
        of(&host_with(&[&MACHINE, changes].concat()).1, Arch::Amd64)
    }

    #[test]
    fn a_machine_with_systemd_resolved_gives_pods_the_real_servers() {
        let platform = platform_with(&[]);
        assert!(platform.cgroup_v2 && platform.can_raise_limits && platform.owns_kernel);
        assert_eq!((platform.open_files_limit, &*platform.resolv_conf), (524_288, RESOLVED_UPSTREAMS));
        let servers = nameservers(&host_with(&MACHINE).1, RESOLVED_UPSTREAMS).unwrap();
        assert_eq!(servers.iter().map(IpAddr::to_string).collect::<Vec<_>>(), ["192.0.2.1", "fe80::1"]);
        assert_eq!(platform_with(&[(RESOLV_CONF, "nameserver 192.0.2.1\n")]).resolv_conf, RESOLV_CONF);
    }

    #[test]
    fn system_containers_are_recognised() {
        assert!(!platform_with(&[("/proc/1/status", "CapEff:\t000001fffeffffff\n")]).can_raise_limits);
        assert!(!platform_with(&[("/proc/1/uid_map", "0 100000 65536\n")]).can_raise_limits);
        assert!(!platform_with(&[("/run/systemd/container", "lxc\n")]).owns_kernel);
    }
}
