//! A host's process 1: builds its view of the world, then becomes systemd.

use std::convert::Infallible;
use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use nix::mount::{MntFlags, MsFlags, umount2};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::stat::{Mode, SFlag, makedev, mknod, umask};
use nix::unistd::{pivot_root, sethostname};

use super::{Host, Lab, cgroups, network};
use crate::process::cmd;

/// Settings that the kubelet writes and that no namespace covers. Each host gets a file in their place.
const PRIVATE_SYSCTLS: [&str; 6] = [
    "vm/overcommit_memory",
    "vm/panic_on_oom",
    "kernel/panic",
    "kernel/panic_on_oops",
    "kernel/keys/root_maxkeys",
    "kernel/keys/root_maxbytes",
];

pub fn boot(lab: &Lab, host: Host) -> Result<Infallible> {
    ensure!(std::process::id() == 1, "`lab boot` is started by `lab up` and `lab on`");
    let dir = lab.host_dir(host);
    // /proc is still the machine's, so this is the number by which the machine knows us.
    fs::write(dir.join("pid"), fs::read_link("/proc/self")?.as_os_str().as_encoded_bytes())?;
    setns(File::open(network::namespace_file(&host.namespace()))?, CloneFlags::CLONE_NEWNET)?;
    cgroups::join(&dir.join("cgroups"))?;
    unshare(
        CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWUTS | CloneFlags::CLONE_NEWIPC | CloneFlags::CLONE_NEWCGROUP,
    )?;
    change_mount("/", MsFlags::MS_REC | MsFlags::MS_PRIVATE)?;
    sethostname(host.name())?;
    umask(Mode::from_bits_truncate(0o022));

    std::env::set_current_dir(&dir)?;
    let layers = format!("lowerdir={},upperdir=upper,workdir=work", lab.rootfs().display());
    mount("overlay", "root", MsFlags::empty(), &layers)?;
    // containerd's own overlays cannot sit on an overlay.
    bind("var-lib", "root/var/lib")?;
    std::env::set_current_dir("root")?;
    mount("tmpfs", "run", MsFlags::empty(), "mode=755")?;
    mount("sysfs", "sys", MsFlags::MS_RDONLY, "")?;
    mount_proc()?;
    mount_devices()?;
    mount_cgroups()?;

    pivot_root(".", ".")?;
    umount2(".", MntFlags::MNT_DETACH)?;
    std::env::set_current_dir("/")?;
    change_mount("/", MsFlags::MS_REC | MsFlags::MS_SHARED)?;
    let mut systemd = cmd!("/lib/systemd/systemd");
    if !cgroups::is_v2() && !Path::new("/sys/fs/cgroup").join(cgroups::UNIFIED).exists() {
        // It would mount that hierarchy by itself, and we have no cgroup of our own there.
        systemd.args(["systemd.unified_cgroup_hierarchy=0", "systemd.legacy_systemd_cgroup_controller=1"]);
    }
    Err(systemd.env_clear().env("container", "quorate-lab").exec()).context("starting systemd")
}

/// Only `net.*` is the host's own. The rest of `/proc/sys` is the machine's, and so read-only.
fn mount_proc() -> Result<()> {
    mount("proc", "proc", MsFlags::empty(), "")?;
    bind("proc/sys/net", "proc/sys/net")?;
    for shared in ["proc/sys", "proc/sysrq-trigger"].into_iter().filter(|path| Path::new(path).exists()) {
        bind(shared, shared)?;
        change_mount(shared, MsFlags::MS_REMOUNT | MsFlags::MS_BIND | MsFlags::MS_RDONLY)?;
    }
    fs::create_dir("run/lab-sysctl")?;
    for key in PRIVATE_SYSCTLS {
        let (real, copy) = (format!("proc/sys/{key}"), format!("run/lab-sysctl/{}", key.replace('/', ".")));
        fs::write(&copy, fs::read(&real).with_context(|| format!("reading /{real}"))?)?;
        bind(&copy, &real)?;
    }
    Ok(())
}

fn mount_devices() -> Result<()> {
    mount("tmpfs", "dev", MsFlags::empty(), "mode=755")?;
    let mask = umask(Mode::empty());
    for (name, major, minor) in
        [("null", 1, 3), ("zero", 1, 5), ("full", 1, 7), ("random", 1, 8), ("urandom", 1, 9), ("tty", 5, 0)]
    {
        mknod(format!("dev/{name}").as_str(), SFlag::S_IFCHR, Mode::from_bits_truncate(0o666), makedev(major, minor))?;
    }
    umask(mask);
    mount("devpts", "dev/pts", MsFlags::empty(), "newinstance,ptmxmode=666,mode=620,gid=5")?;
    // The kubelet will not start without a kernel log, and must not have the machine's.
    for (link, target) in [("dev/ptmx", "pts/ptmx"), ("dev/console", "null"), ("dev/kmsg", "null")] {
        symlink(target, link)?;
    }
    Ok(())
}

fn mount_cgroups() -> Result<()> {
    if cgroups::is_v2() {
        return mount("cgroup2", "sys/fs/cgroup", MsFlags::empty(), "");
    }
    mount("tmpfs", "sys/fs/cgroup", MsFlags::empty(), "mode=755")?;
    for hierarchy in cgroups::hierarchies()? {
        let folder = &hierarchy.folder;
        let kind = if folder == cgroups::UNIFIED { "cgroup2" } else { "cgroup" };
        mount(kind, &format!("sys/fs/cgroup/{folder}"), MsFlags::empty(), &hierarchy.mount_options)?;
        for controller in folder.split(',').filter(|controller| controller != folder) {
            symlink(folder, format!("sys/fs/cgroup/{controller}"))?;
        }
    }
    Ok(())
}

fn mount(kind: &str, target: &str, flags: MsFlags, options: &str) -> Result<()> {
    fs::create_dir_all(target)?;
    nix::mount::mount(Some(kind), target, Some(kind), flags, Some(options))
        .with_context(|| format!("cannot mount {kind} on {target}"))
}

fn bind(source: &str, target: &str) -> Result<()> {
    nix::mount::mount(Some(source), target, None::<&str>, MsFlags::MS_BIND | MsFlags::MS_REC, None::<&str>)
        .with_context(|| format!("cannot bind {source} to {target}"))
}

fn change_mount(target: &str, flags: MsFlags) -> Result<()> {
    nix::mount::mount(None::<&str>, target, None::<&str>, flags, None::<&str>)
        .with_context(|| format!("cannot make {target} {flags:?}"))
}
