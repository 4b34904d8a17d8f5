//! Getting onto hosts.

use std::fs;
use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::{N1, N2};
use crate::cluster_file::{ALL_ROLES, ClusterFile};
use crate::e2e::quorate::Invocation;
use crate::e2e::world::World;
use crate::lab::{OPERATOR, write_file};
use crate::prepare::{PASSWORD_USER, SUDO_PASSWORD};
use crate::process::{Background, Run, cmd, eventually};

pub fn ssh(world: &mut World) -> Result<()> {
    let file = world.file().with(&[N1], ALL_ROLES);
    world.check("root logs in, and a check changes nothing", || {
        passes(check(world, &file)?)?;
        world.lab.sh(N1, "test ! -e /etc/kubernetes; test ! -e /var/lib/quorate/record.json").map(drop)
    });
    sudo(world, &file);
    host_keys(world, &file)?;
    agent(world, &file)?;
    other_routes(world, &file)
}

fn sudo(world: &World, file: &ClusterFile) {
    let [ops, careful] = ["ops", PASSWORD_USER].map(|user| file.clone().set("ssh.user", user));
    world.check("sudo works without a password", || passes(check(world, &ops)?));
    world.check("a missing sudo password is named", || is_refused(check(world, &careful)?, "sudo-password"));
    world.check("a wrong sudo password is named", || {
        is_refused(check(world, &careful)?.env("QUORATE_SUDO_PASSWORD", "guess"), "sudo-password")
    });
    world.check("sudo works with a password, which is printed and logged nowhere", || {
        let outcome = check(world, &careful)?.env("QUORATE_SUDO_PASSWORD", SUDO_PASSWORD).succeed()?;
        let seen = outcome.printed() + &world.lab.sh(N1, "journalctl --no-pager")?;
        ensure!(!seen.contains(SUDO_PASSWORD), "the password is in the output or the journal");
        Ok(())
    });
    world.check("a missing sudo is named", || {
        world.lab.sh(N1, "rm /usr/bin/sudo")?;
        is_refused(check(world, &ops)?, "sudo-missing")
    });
}

fn host_keys(world: &World, file: &ClusterFile) -> Result<()> {
    let (real, ours) = (world.lab.path("known_hosts"), world.path("known_hosts"));
    let config = ssh_config(world, &real.to_string_lossy(), &ours.to_string_lossy())?;
    let stranger = format!("{} {}", N1.lan(), world.lab.sh(N2, "cat /etc/ssh/ssh_host_ed25519_key.pub")?);
    for (code, known) in [("host-key-unknown", ""), ("host-key-changed", &stranger)] {
        world.check(&format!("{code} is named, and no key is trusted unasked"), || {
            write_file(&ours, known)?;
            is_refused(check(world, file)?.ssh_config(config.clone()), code)?;
            ensure!(fs::read_to_string(&ours)? == known, "known_hosts was changed");
            Ok(())
        });
    }
    Ok(())
}

fn agent(world: &World, file: &ClusterFile) -> Result<()> {
    let key = world.lab.ssh_key();
    let config = ssh_config(world, &format!("{}\n  IdentitiesOnly yes", key.display()), "none")?;
    world.check("a refused login is named", || {
        is_refused(check(world, file)?.ssh_config(config.clone()), "login-refused")
    });
    world.check("a key in an agent works", || {
        let socket = world.path("agent");
        let _agent = Background::start(world.lab.operator(), cmd!("ssh-agent", "-D", "-a", &socket))?;
        eventually("the agent", 10, || cmd!("ssh-add", &key).env("SSH_AUTH_SOCK", &socket).run())?;
        passes(check(world, file)?.ssh_config(config).env("SSH_AUTH_SOCK", socket))
    });
    Ok(())
}

fn other_routes(world: &World, file: &ClusterFile) -> Result<()> {
    let close_port_22 = format!(
        "nft 'table inet ssh {{ chain input {{ type filter hook input priority 0; \
         ip saddr {OPERATOR} tcp dport 22 reject with tcp reset; }}; }}'"
    );
    world.lab.sh(N1, &format!("{close_port_22}; /usr/sbin/sshd -p 2222 -o PidFile=none"))?;
    world.check("a closed port is named", || is_refused(check(world, file)?, "host-unreachable"));
    world.check("another port works", || passes(check(world, &file.clone().set_on(N1, "ssh.port", 2222))?));
    world.check("a jump host works", || passes(check(world, &file.clone().set("ssh.jump", N2.name()))?));
    world.check("a jump host that refuses the key is tried once, however many hosts are behind it", || {
        let behind = world.file().with(&[N1, super::N3, super::N4, super::N5], crate::cluster_file::ALL_ROLES);
        is_refused(check(world, &behind.set("ssh.jump", format!("stranger@{}", N2.name())))?, "login-refused")?;
        let tries = world.lab.sh(N2, "journalctl | grep -c 'Invalid user stranger'")?;
        ensure!(tries.trim() == "1", "it saw {tries} logins");
        Ok(())
    });
    Ok(())
}

/// The lab's SSH configuration, with one thing changed.
fn ssh_config(world: &World, from: &str, to: &str) -> Result<PathBuf> {
    let (original, path) = (fs::read_to_string(world.lab.ssh_config())?, world.path("ssh_config"));
    ensure!(original.contains(from), "the lab's ssh_config has no `{from}`");
    write_file(&path, original.replace(from, to))?;
    Ok(path)
}

fn check(world: &World, file: &ClusterFile) -> Result<Invocation> {
    world.write(file)?;
    Ok(world.quorate("check --output json"))
}

fn passes(check: Invocation) -> Result<()> {
    check.succeed().map(drop)
}

fn is_refused(check: Invocation, code: &str) -> Result<()> {
    check.finish()?.refused(code)?.names(&[N1])
}
