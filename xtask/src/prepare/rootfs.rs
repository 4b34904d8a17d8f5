//! The file system that every host starts from: a bare Debian with systemd and sshd.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::Result;

use super::debian::MIRROR;
use crate::lab::{Lab, OPERATOR, write_file};
use crate::process::{Run, cmd};

/// The user whose sudo asks for a password. `ops` needs none.
pub const PASSWORD_USER: &str = "careful";
/// The quote and the spaces catch a password that passes through a shell.
pub const SUDO_PASSWORD: &str = "it's only a lab";

/// Debian 12, because later systemd no longer runs under cgroup v1.
pub const SUITE: &str = "bookworm";
const PACKAGES: &str = "systemd,systemd-sysv,dbus,openssh-server,sudo,iproute2,iptables,nftables,conntrack,ethtool,\
                        procps,kmod,mount,ca-certificates,curl,busybox-static,libseccomp2";

/// Units that would reach past the host to the machine, or that want a console.
const MASKED_UNITS: [&str; 14] = [
    "systemd-modules-load.service",
    "systemd-binfmt.service",
    "systemd-timesyncd.service",
    "systemd-pstore.service",
    "systemd-random-seed.service",
    "systemd-remount-fs.service",
    "console-getty.service",
    "getty@tty1.service",
    "getty-static.service",
    "dev-hugepages.mount",
    "sys-fs-fuse-connections.mount",
    "sys-kernel-config.mount",
    "sys-kernel-debug.mount",
    "sys-kernel-tracing.mount",
];

pub fn build(lab: &Lab, root: &Path) -> Result<()> {
    // Its own mount namespace keeps an interrupted run from leaving /dev mounted in the folder.
    cmd!("unshare", "--mount", "mmdebstrap", "--variant=minbase", format!("--include={PACKAGES}"), SUITE, root, MIRROR)
        .run()?;
    add_users(lab, root)?;
    for unit in MASKED_UNITS {
        symlink("/dev/null", root.join(format!("etc/systemd/system/{unit}")))?;
    }
    // systemd-sysctl stays, so that a reboot shows whether Quorate's settings last. Debian's own are for a kernel.
    let unwanted = "/etc/ssh/ssh_host_* /etc/apt/sources.list /etc/resolv.conf /usr/lib/sysctl.d/* \
                    /etc/systemd/system/timers.target.wants/*";
    cmd!("chroot", root, "sh", "-c", format!("rm -f {unwanted}")).run()?;
    // Nothing answers there, but CoreDNS needs somewhere to forward to.
    write_file(&root.join("etc/resolv.conf"), format!("nameserver {OPERATOR}\n"))
}

pub fn add_users(lab: &Lab, root: &Path) -> Result<()> {
    if !lab.ssh_key().exists() {
        cmd!("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "quorate-lab", "-f", lab.ssh_key()).run()?;
    }
    for user in ["ops", PASSWORD_USER] {
        cmd!("chroot", root, "useradd", "--create-home", "--shell", "/bin/bash", "--password", "*", user).run()?;
    }
    cmd!("chroot", root, "chpasswd").feed(format!("{PASSWORD_USER}:{SUDO_PASSWORD}\n").as_bytes())?;
    write_file(
        &root.join("etc/sudoers.d/lab"),
        format!("ops ALL=(ALL) NOPASSWD:ALL\n{PASSWORD_USER} ALL=(ALL) ALL\n"),
    )?;
    let public_key = fs::read(lab.ssh_key().with_extension("pub"))?;
    for home in ["root", "home/ops", &format!("home/{PASSWORD_USER}")] {
        write_file(&root.join(home).join(".ssh/authorized_keys"), &public_key)?;
    }
    Ok(())
}
