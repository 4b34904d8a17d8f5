//! The disk and kernel of a virtual machine: Debian 13, set up as its installer would.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::debian::{MIRROR, install_missing};
use super::{once, rootfs};
use crate::lab::{Host, Lab, OPERATOR, remove_tree, write_file};
use crate::process::{Run, cmd};

/// The machine has this host's name and first address.
pub const MACHINE: Host = Host(1);
const PACKAGES: &str = "linux-image-cloud-amd64,systemd,systemd-sysv,systemd-resolved,udev,dbus,apparmor,openssh-server,\
                        sudo,iproute2,nftables,procps,kmod,mount";

/// A folder with `disk`, `kernel`, `initrd` and `host_key.pub`.
pub fn virtual_machine(lab: &Lab) -> Result<PathBuf> {
    install_missing(&[("qemu-system-x86_64", "qemu-system-x86"), ("mkfs.ext4", "e2fsprogs")])?;
    once(lab, "virtual-machine", |dir| {
        let root = dir.join("root");
        fs::create_dir_all(dir)?;
        cmd!(
            "unshare",
            "--mount",
            "mmdebstrap",
            "--variant=minbase",
            format!("--include={PACKAGES}"),
            "trixie",
            &root,
            MIRROR
        )
        .run()?;
        configure(lab, &root)?;
        for (name, path) in
            [("kernel", "vmlinuz"), ("initrd", "initrd.img"), ("host_key.pub", "etc/ssh/ssh_host_ed25519_key.pub")]
        {
            fs::copy(root.join(path), dir.join(name))?;
        }
        cmd!("mkfs.ext4", "-q", "-d", &root, dir.join("disk"), "20G").run()?;
        remove_tree(&root)
    })
}

fn configure(lab: &Lab, root: &Path) -> Result<()> {
    rootfs::add_users(lab, root)?;
    let network = format!(
        "[Match]\nType=ether\nDriver=virtio_net\n[Network]\nAddress={}/24\nGateway={OPERATOR}\nDNS={OPERATOR}\n",
        MACHINE.lan()
    );
    for (path, text) in [
        ("etc/hostname", format!("{MACHINE}\n")),
        ("etc/hosts", format!("127.0.0.1 localhost\n127.0.1.1 {MACHINE}\n")),
        ("etc/fstab", "/dev/vda / ext4 defaults 0 0\n/dev/vdb none swap sw 0 0\n".to_owned()),
        ("etc/systemd/network/lan.network", network),
    ] {
        write_file(&root.join(path), text)?;
    }
    let script = "systemctl enable systemd-networkd; ln -sf /run/systemd/resolve/stub-resolv.conf /etc/resolv.conf
                  rm -f /etc/apt/sources.list /etc/systemd/system/timers.target.wants/*";
    cmd!("chroot", root, "sh", "-ec", script).run()
}
