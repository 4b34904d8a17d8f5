//! A virtual machine on the lab's first network, with a kernel of its own. qemu emulates its processor.

use std::fs::{self, File};

use anyhow::{Context, Result};

use super::network::{self, SWITCH};
use super::{Lab, disk};
use crate::prepare::{MACHINE, virtual_machine};
use crate::process::{Background, Run, cmd, eventually, last_lines};

const SWAP_BYTES: u64 = 256 << 20;

/// It is switched off when this is dropped.
pub struct Machine {
    lab: Lab,
    _qemu: Background,
}

impl Machine {
    /// On a lab that has no other host.
    pub fn boot(lab: &Lab) -> Result<Self> {
        let (image, own) = (virtual_machine(lab)?, lab.path("hosts/machine"));
        fs::create_dir_all(&own)?;
        cmd!("cp", "--sparse=always", image.join("disk"), &own).run()?;
        File::create(own.join("swap"))?.set_len(SWAP_BYTES)?;
        cmd!("mkswap", own.join("swap")).run()?;
        disk::write_ssh_files(lab, &[MACHINE], |_| image.join("host_key.pub"))?;
        network::ip(SWITCH, "tuntap add machine mode tap\nlink set machine master lan up\n")?;

        let mut qemu = cmd!("qemu-system-x86_64", "-kernel", image.join("kernel"), "-initrd", image.join("initrd"));
        qemu.args("-nodefaults -display none -accel tcg,tb-size=1024 -cpu Westmere -smp 2 -m 4G".split(' '));
        qemu.args(
            "-device virtio-rng-pci -nic tap,model=virtio-net-pci,ifname=machine,script=no,downscript=no".split(' '),
        );
        qemu.args(["-append", "root=/dev/vda console=ttyS0 mitigations=off"]);
        qemu.args(["-serial", &format!("file:{}", own.join("console.log").display())]);
        for drive in ["disk", "swap"] {
            qemu.args(["-drive", &format!("file={},format=raw,if=virtio", own.join(drive).display())]);
        }
        let machine = Self { lab: lab.clone(), _qemu: Background::start(lab.operator(), qemu)? };
        let console = || last_lines(&fs::read_to_string(own.join("console.log")).unwrap_or_default(), 30);
        eventually("the machine to boot", 300, || machine.sh("true")).with_context(console)?;
        Ok(machine)
    }

    /// Runs a shell script as root, over SSH.
    pub fn sh(&self, script: &str) -> Result<String> {
        let mut ssh = self.lab.operator();
        ssh.args(["ssh", "-o", "ConnectTimeout=20", "-F"]).arg(self.lab.ssh_config());
        ssh.args([&MACHINE.name(), "sh -e"]).feed(script.as_bytes())
    }
}
