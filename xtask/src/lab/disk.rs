//! A host's disk, and the SSH files with which the operator reaches it.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;

use super::{Host, Lab, remove_tree, write_file};
use crate::process::{Run, cmd};

/// Makes a blank disk. A host keeps its SSH key over a wipe, as under most provisioning tools.
pub fn create(lab: &Lab, host: Host) -> Result<()> {
    let dir = lab.host_dir(host);
    for folder in ["upper", "work", "var-lib"] {
        remove_tree(&dir.join(folder))?;
    }
    for folder in ["upper/etc/ssh", "work", "root"] {
        fs::create_dir_all(dir.join(folder))?;
    }
    cmd!("cp", "--archive", lab.rootfs().join("var/lib"), lab.var_lib(host)).run()?;
    let etc = dir.join("upper/etc");
    write_file(&etc.join("hostname"), format!("{host}\n"))?;
    write_file(&etc.join("hosts"), format!("127.0.0.1 localhost\n{} {host}\n", host.lan()))?;
    write_file(&etc.join("machine-id"), format!("{:032x}\n", fastrand::u128(1..)))?;
    let key = host_key(lab, host);
    if !key.exists() {
        cmd!("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", host.name(), "-f", &key).run()?;
    }
    cmd!("cp", "--archive", &key, key.with_extension("pub"), etc.join("ssh")).run()
}

pub fn host_key(lab: &Lab, host: Host) -> PathBuf {
    lab.host_dir(host).join("ssh_host_ed25519_key")
}

pub fn write_ssh_files(lab: &Lab, hosts: &[Host], public_key: impl Fn(Host) -> PathBuf) -> Result<()> {
    let (mut config, mut known) = (String::new(), String::new());
    for &host in hosts {
        config += &format!("Host {host}\n  HostName {}\n", host.lan());
        let key = fs::read_to_string(public_key(host))?;
        known += &format!("{},{} {key}", host.lan(), host.back());
    }
    config += &format!(
        "Host *\n  User root\n  IdentityFile {}\n  IdentitiesOnly yes\n  UserKnownHostsFile {}\n  \
         GlobalKnownHostsFile /dev/null\n  Ciphers aes128-gcm@openssh.com\n",
        lab.ssh_key().display(),
        lab.path("known_hosts").display()
    );
    write_file(&lab.ssh_config(), config)?;
    write_file(&lab.path("known_hosts"), known)
}
