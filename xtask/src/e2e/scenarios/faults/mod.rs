//! `check` names each fault, its host and its fix, and says nothing of healthy hosts.

mod bare;
mod case;
mod preflight;
mod running;

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use self::bare::POD_RESOLVER;
use self::case::{Case, findings};
use super::{N1, N2, N3, N4};
use crate::cluster_file::{ALL_ROLES, ClusterFile, PLANE, WORKER};
use crate::e2e::kubeadm::Kubeadm;
use crate::e2e::world::World;
use crate::lab::{Direction, Host};
use crate::process::{eventually, in_parallel};

const HOSTS: [Host; 4] = [N1, N2, N3, N4];
const CHECK: &str = "check --output json";

pub fn bare_hosts(world: &mut World) -> Result<()> {
    let kubeadm = Kubeadm::new(world);
    let listed = world.file().with(&[N1, N2, N3], ALL_ROLES).with(&[N4], WORKER);
    let pin = |file: ClusterFile, &host: &Host| {
        file.set_on(host, "address", host.lan()).set_on(host, "ssh.host", host.name())
    };
    let file = HOSTS.iter().fold(listed, pin);
    let usual = in_parallel(&HOSTS, |&host| {
        preflight::install(&kubeadm, host)?;
        kubeadm.lab.sh(host, &format!("cp /etc/resolv.conf {POD_RESOLVER}"))?;
        preflight::complaints(&kubeadm, host, file.fields())
    })?;
    world.figure(format!("of a healthy bare host, kubeadm says {:?}", usual[0]));

    let contents =
        || world.lab.sh(N1, "find /etc /opt /usr/local /var/lib /tmp -path /var/lib/quorate -prune -o -print | sort");
    let before = contents()?;
    world.check("healthy hosts give no finding", || is_silent(world, &file));
    world.check("nothing is left on a host but the helper", || {
        ensure!(contents()? == before, "n1 has other files than before");
        Ok(())
    });
    world.check("waivers work by flag and by host", || waivers(world, &file));

    let unpinned = world.file().with(&[N1, N2, N3], ALL_ROLES).with(&[N4], WORKER);
    world.check("the report fits a terminal of 80 columns", || screen(world, &unpinned));

    for round in bare::ROUNDS {
        inject(world, &file, round, |faulty| {
            let said = in_parallel(round, |case| preflight::complaints(&kubeadm, case.host, faulty.fields()))?;
            for (case, said) in round.iter().zip(said) {
                let new: Vec<&String> = said.difference(&usual[usize::from(case.host.0) - 1]).collect();
                world.check(&format!("{}: kubeadm says {:?}", case.fault, case.kubeadm), || {
                    ensure!(new == case.kubeadm, "it says {new:?}");
                    Ok(())
                });
            }
            Ok(())
        });
    }
    world.figure(format!("{} faults", bare::ROUNDS.iter().copied().flatten().count()));
    Ok(())
}

/// Runs `check` with the round's faults in place, then `meanwhile`, and ends the faults.
fn inject(world: &World, file: &ClusterFile, round: &[Case], meanwhile: impl FnOnce(&ClusterFile) -> Result<()>) {
    world.check(&format!("a round of {}", round.len()), || {
        let faulty = round.iter().fold(file.clone(), |file, case| (case.in_file)(file));
        for case in round {
            case.run(&world.lab, case.inject)?;
            (case.on_lab)(&world.lab)?;
        }
        world.write(&faulty)?;
        let outcome = world.quorate(CHECK).finish()?;
        for case in round {
            world.check(&format!("{}: {}: {}", case.kind, case.fault, case.code), || case.is_named(&outcome));
        }
        world.check(&format!("nothing else is reported, after {:.1} s", outcome.seconds), || {
            let codes: Vec<&str> =
                round.iter().flat_map(|case| [&case.code].into_iter().chain(case.with)).copied().collect();
            let is_expected = |finding: &Value| codes.iter().any(|code| finding["code"] == *code);
            ensure!(findings(&outcome)?.iter().all(is_expected), "there is more in {outcome}");
            outcome.exited(if round.iter().any(|case| case.severity == "error") { 3 } else { 0 }).map(drop)
        });
        meanwhile(&faulty)
    });
    for case in round {
        if let Err(error) = case.run(&world.lab, case.undo).and_then(|()| world.lab.heal(case.host)) {
            world.check("the fault ends", || Err(error));
        }
    }
}

/// Clusters of one and of three control planes give no finding, and a fault that they run with stops no `apply`.
pub fn running_clusters(world: &mut World) -> Result<()> {
    let one = world.file().with(&[N1], ALL_ROLES);
    let three = one.clone().with(&[N2, N3], ALL_ROLES);
    world.check("bare hosts give no finding", || is_silent(world, &three));
    world.apply(&one)?;
    world.check("one control plane gives no finding", || is_silent(world, &one));
    world.check("nor do two hosts that are to join it", || is_silent(world, &three));
    world.apply(&three)?;
    world.check("three control planes give no finding", || is_silent(world, &three));

    world.lab.sh(N2, "echo '/swap.img none swap sw 0 0' >>/etc/fstab; mount --bind -o ro /opt/cni/bin /opt/cni/bin")?;
    world.check("a fault on a running host is at most a warning", || {
        world.apply(&three)?.finding("warning", "swap-returns")?.names(&[N2])
    });
    world.check("a change that would walk into it is refused", || {
        world.write(&three.clone().set("kubelet.config.failSwapOn", true))?;
        world.quorate("apply --yes --output json").finish()?.refused("swap-returns")?.names(&[N2])
    });
    world.lab.sh(N2, "sed -i /swap/d /etc/fstab; umount /opt/cni/bin")?;

    running::ROUNDS.iter().for_each(|round| inject(world, &three, round, |_| Ok(())));
    world.figure(format!("{} faults", running::ROUNDS.iter().copied().flatten().count()));
    world.apply(&three)?;
    world.check("after the `apply` that the last fix names, there is no finding", || is_silent(world, &three));
    Ok(())
}

/// The real kubeadm's clusters of one and of three control planes give no finding that is not true of them.
pub fn kubeadm_clusters(world: &mut World) -> Result<()> {
    let kubeadm = Kubeadm::new(world);
    let listed = json!({"apiVersion": "quorate/v1", "name": "lab", "artifacts": {"directory": kubeadm.artifacts()?}});
    let one = ClusterFile::from(listed).with(&[N1], PLANE);
    kubeadm.install(&[N1, N2, N3], &[])?;
    let kubectl = kubeadm.init()?;
    eventually("n1 to be Ready", 90, || kubectl.are_ready(&[N1]))?;
    // The lab's kubelets have settings of their own, which this file leaves out.
    world.check("one control plane gives only that it takes no pods", || {
        gives(world, &one, &["no-worker", "setting-kept"])
    });

    [N2, N3].into_iter().try_for_each(|host| kubeadm.join_control_plane(host))?;
    eventually("the nodes to be Ready", 90, || kubectl.are_ready(&[N1, N2, N3]))?;
    let three = one.with(&[N2, N3], PLANE);
    // This cluster's endpoint is n1's own address, as in many that began with one host.
    world.check("three add only that their endpoint is n1", || {
        gives(world, &three, &["no-worker", "setting-kept", "endpoint-is-a-host"])
    });
    // The lab's kubelets allow swap, which kubeadm's do not by default.
    world.lab.sh(N2, "sed -i /failSwapOn/d /var/lib/kubelet/config.yaml")?;
    world.lab.sh(N2, "echo '/swap.img none swap sw 0 0' >>/etc/fstab")?;
    world.check("swap that would stop kubeadm's kubelet is named so", || {
        let finding = world.quorate(CHECK).succeed()?.finding("warning", "swap-returns")?;
        ensure!(finding.hosts == ["n2"] && finding.text.contains("do not start with swap"), "it says {finding:?}");
        Ok(())
    });
    Ok(())
}

fn is_silent(world: &World, file: &ClusterFile) -> Result<()> {
    gives(world, file, &[])
}

fn gives(world: &World, file: &ClusterFile, warnings: &[&str]) -> Result<()> {
    world.write(file)?;
    let outcome = world.quorate(CHECK).succeed()?;
    let codes: Vec<Value> = findings(&outcome)?.iter().map(|finding| finding["code"].clone()).collect();
    ensure!(codes == warnings, "wanted only {warnings:?} from {outcome}");
    Ok(())
}

fn screen(world: &World, file: &ClusterFile) -> Result<()> {
    world.write(file)?;
    let healthy = world.quorate("check").env("NO_COLOR", "1").on_screen()?.exited(0)?;
    world.lab.block_port(N2, 2380, Direction::In)?;
    let (plain, coloured) =
        (world.quorate("check").env("NO_COLOR", "1").on_screen(), world.quorate("check").on_screen());
    world.lab.heal(N2)?;
    let plain = plain?.exited(3)?;
    plain.mentions("error[port-blocked]: n2 cannot be reached on 2380/tcp")?;
    plain.mentions("Nothing was changed. More: quorate explain port-blocked")?;
    for shown in [healthy, plain] {
        ensure!(
            shown.stdout.lines().all(|line| line.len() <= 80 && !line.contains('\x1b')),
            "it does not fit: {shown}"
        );
    }
    coloured?.mentions("\x1b[31m\x1b[1merror[port-blocked]")
}

fn waivers(world: &World, file: &ClusterFile) -> Result<()> {
    let on_both = |script: &str| [N2, N3].iter().try_for_each(|&host| world.lab.sh(host, script).map(drop));
    let run = |file: &ClusterFile, flags: &str, status: i32| -> Result<BTreeSet<String>> {
        world.write(file)?;
        let outcome = world.quorate(&format!("{CHECK}{flags}")).finish()?.exited(status)?;
        let gist = |finding: &Value| format!("{} {} {}", finding["severity"], finding["hosts"], finding["waived"]);
        Ok(findings(&outcome)?.iter().map(gist).collect())
    };
    on_both("mv /etc/resolv.conf /root/")?;
    let by_flag = run(file, " --waive resolver-missing", 0);
    let by_host = run(&file.clone().set_on(N2, "waive", json!(["resolver-missing"])), "", 3);
    on_both("mv /root/resolv.conf /etc/")?;
    let (by_flag, by_host) = (Vec::from_iter(by_flag?), Vec::from_iter(by_host?));
    ensure!(by_flag == [r#""error" ["n2","n3"] true"#], "with the flag: {by_flag:?}");
    ensure!(by_host == [r#""error" ["n2"] true"#, r#""error" ["n3"] false"#], "with n2's waiver: {by_host:?}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manuals_tables_are_the_cases() {
        let page = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/checks.md")).unwrap();
        for (rounds, has_preflight) in [(bare::ROUNDS, true), (running::ROUNDS, false)] {
            let mut cases: Vec<&Case> = rounds.iter().copied().flatten().collect();
            cases.sort_by_key(|case| case.kind);
            let row = |Case { kind, fault, severity, code, kubeadm, .. }: &Case| {
                let said = match kubeadm {
                    _ if !has_preflight => String::new(),
                    [] => " Nothing |".to_owned(),
                    checks => format!(" `{}` |", checks.join("`, `")),
                };
                format!("| {kind} | {fault} | `{severity}[{code}]` |{said}\n")
            };
            let table = format!("---|\n{}\n", cases.into_iter().map(row).collect::<String>());
            assert!(page.contains(&table), "docs/checks.md should have:\n{table}");
        }
    }
}
