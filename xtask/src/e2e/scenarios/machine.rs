//! One host with a kernel of its own: cgroup v2, loadable modules, AppArmor, swap and a real reboot.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::N1;
use super::build::is_complete;
use crate::cluster_file::ALL_ROLES;
use crate::e2e::workload;
use crate::e2e::world::World;
use crate::lab::{Machine, write_file};
use crate::process::Run;

/// Emulation is over ten times as slow as the processor.
const RUN_LIMIT: Duration = Duration::from_secs(1800);
const BOOT_ID: &str = "cat /proc/sys/kernel/random/boot_id";
const KERNEL_IS_SET_UP: &str = "test -d /sys/module/br_netfilter; test -d /sys/module/overlay
    for key in net.ipv4.ip_forward net.bridge.bridge-nf-call-iptables vm.overcommit_memory; do test $(sysctl -n $key) = 1; done
    test -d /sys/fs/cgroup/kubepods.slice; test -z \"$(systemctl --failed --no-legend)\"";

pub fn install_and_reboot(world: &mut World) -> Result<()> {
    let machine = Machine::boot(&world.lab)?;
    let outcome = on(world, &machine);
    if outcome.is_err() {
        let logs = machine.sh("journalctl --no-pager; tail -n 60 /var/log/pods/*/*/*.log || true");
        write_file(&world.path("runs/machine.log"), logs.unwrap_or_else(|error| format!("{error:#}")))?;
    }
    outcome
}

fn on(world: &World, machine: &Machine) -> Result<()> {
    machine
        .sh("test -f /sys/fs/cgroup/cgroup.controllers; test ! -d /sys/module/br_netfilter; grep vdb /proc/swaps")?;
    world.say(format!("Linux {} has booted", machine.sh("uname -r")?.trim()));
    world.write(&world.file().set("ssh.user", "ops").with(&[N1], ALL_ROLES))?;
    let run = |arguments| world.quorate(arguments).within(RUN_LIMIT).succeed();
    world.figure(format!("built in {:.0} s", run("apply --yes --timings")?.seconds));
    let kubectl = world.kubectl()?;
    is_complete(&kubectl, &[N1])?;
    machine.sh(KERNEL_IS_SET_UP)?;
    workload::deploy(&kubectl, N1, N1)?;
    workload::verify(&kubectl, 300)?;
    // A drain refuses pods that nothing would start again.
    kubectl.command("delete pods --all --wait=false").run()?;

    let boot = machine.sh(BOOT_ID)?;
    world.figure(format!("rebooted in {:.0} s", run("reboot --yes --timings")?.seconds));
    ensure!(machine.sh(BOOT_ID)? != boot, "the kernel has not started again");
    machine.sh(KERNEL_IS_SET_UP)?;
    workload::deploy(&kubectl, N1, N1)?;
    workload::verify(&kubectl, 300)?;
    run("plan --exit-code").map(drop)
}
