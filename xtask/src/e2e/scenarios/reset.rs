//! `reset` removes what Quorate owns, and nothing else.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};

use crate::cluster_file::CLUSTER_NAME;
use crate::e2e::world::World;
use crate::lab::Host;

/// Someone else's files, in the folders that Quorate uses too.
const FOREIGN_FILES: &str = "/etc/kubernetes/notes.txt /etc/cni/net.d/notes.txt /opt/cni/bin/other-plugin \
                             /usr/local/bin/other-tool /etc/sysctl.d/notes.txt /etc/systemd/system/other.service";

/// Paths, the hashes of files in `/etc`, links, network cards and firewall tables: one a line.
/// Left out are the helper's cache, what systemd keeps for itself, and the audit log, which outlives its cluster.
const INVENTORY: &str = "find /etc /opt /usr/local /usr/libexec /var/lib /var/log \\
                           \\( -path /var/lib/quorate -o -path /var/lib/systemd -o -path /var/log/journal -o -path /var/log/kubernetes \\) -prune -o -print
                         find /etc /opt /usr/local -type f -exec sha256sum {} +
                         ls /sys/class/net | sed 's/^/card /'
                         nft list tables | grep -Ev 'ip6? (filter|nat|mangle)$' || true";

pub struct Inventory(BTreeSet<String>);

fn inventory(world: &World, host: Host) -> Result<Inventory> {
    Ok(Inventory(world.lab.sh(host, INVENTORY)?.lines().map(Into::into).collect()))
}

/// Gives a bare host some things of its own, and notes all that it has.
pub fn furnish(world: &World, host: Host) -> Result<Inventory> {
    let script = format!(
        "for file in {FOREIGN_FILES}; do mkdir -p $(dirname $file); echo '# not yours' >$file; done
         nft add table inet other"
    );
    world.lab.sh(host, &script)?;
    inventory(world, host)
}

pub fn reset(world: &World, host: Host, before: &Inventory) -> Result<()> {
    world.check("--yes is not enough for a reset", || {
        let outcome = world.quorate("reset --yes").finish()?;
        ensure!(matches!(outcome.code, Some(2 | 3)), "wanted a refusal from {outcome}");
        world.etcd(host).has_voters(&[host])
    });
    world.say("resetting");
    world.quorate(&format!("reset --confirm {CLUSTER_NAME}")).succeed()?;
    is_as_before(world, host, before)
}

pub fn is_as_before(world: &World, host: Host, before: &Inventory) -> Result<()> {
    let after = inventory(world, host)?;
    world.check("the host has all that it had before", || {
        let lost: Vec<_> = before.0.difference(&after.0).collect();
        ensure!(lost.is_empty(), "lost or changed: {lost:?}");
        Ok(())
    });
    world.check("nothing of the cluster is left", || {
        let left: Vec<_> = after.0.difference(&before.0).take(40).collect();
        ensure!(left.is_empty(), "left behind: {left:?}");
        let script = "test ! -e /var/lib/quorate/record.json || echo record.json
                      pgrep -l '^(etcd|kube|containerd|coredns|busybox)' || true
                      grep -E 'kubelet|containerd|netns/' /proc/mounts || true
                      nft list ruleset 2>/dev/null | grep KUBE-SERVICES || true";
        let left = world.lab.sh(host, script)?;
        ensure!(left.is_empty(), "left behind:\n{left}");
        Ok(())
    });
    Ok(())
}
