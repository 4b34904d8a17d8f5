//! `check` names each fault, its host and its fix, and says nothing of healthy hosts.

mod cases;
mod preflight;

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use self::cases::{Case, POD_RESOLVER, ROUNDS};
use super::{N1, N2, N3, N4};
use crate::cluster_file::{ALL_ROLES, ClusterFile, WORKER};
use crate::e2e::kubeadm::Kubeadm;
use crate::e2e::quorate::Outcome;
use crate::e2e::world::World;
use crate::lab::Host;
use crate::process::in_parallel;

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

    for round in ROUNDS {
        let faulty = round.iter().fold(file.clone(), |file, case| (case.in_file)(file));
        for case in *round {
            world.lab.sh(case.host, case.inject)?;
            (case.on_lab)(&world.lab)?;
        }
        world.write(&faulty)?;
        let outcome = world.quorate(CHECK).finish()?;
        let said = in_parallel(round, |case| preflight::complaints(&kubeadm, case.host, faulty.fields()))?;
        for (case, said) in round.iter().zip(said) {
            world.check(&format!("{}: {} on {}", case.fault, case.code, case.host), || is_named(case, &outcome));
            let new: Vec<&String> = said.difference(&usual[usize::from(case.host.0) - 1]).collect();
            world.check(&format!("  and kubeadm says {:?}", case.kubeadm), || {
                ensure!(new == case.kubeadm, "it says {new:?}");
                Ok(())
            });
            world.lab.sh(case.host, case.undo)?;
            world.lab.heal(case.host)?;
        }
        world.check(&format!("nothing else is reported, after {:.1} s", outcome.seconds), || {
            let expected = |code: &Value| round.iter().any(|case| *code == case.code || *code == case.with);
            ensure!(findings(&outcome)?.iter().all(|finding| expected(&finding["code"])), "there is more in {outcome}");
            outcome.exited(if round.iter().any(|case| case.severity == "error") { 3 } else { 0 }).map(drop)
        });
    }
    world.figure(format!("{} faults", ROUNDS.iter().map(|round| round.len()).sum::<usize>()));
    Ok(())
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
    world.check("an upgrade's obstacles are all named", || {
        let (kubectl, budget) = ("kubectl --kubeconfig /etc/kubernetes/admin.conf -n kube-system", "pdb dns");
        world.lab.sh(N1, &format!("{kubectl} create {budget} --selector k8s-app=kube-dns --min-available 100%"))?;
        world.lab.sh(N1, &format!("{kubectl} wait {budget} --for condition=DisruptionAllowed=false --timeout 30s"))?;
        world.write(&three.clone().set("kubernetes.version", "1.33.4").set("etcd.version", "3.6.5"))?;
        let outcome = world.quorate(CHECK).finish()?.exited(3)?;
        outcome.finding("error", "version-downgrade")?;
        outcome.finding("warning", "budget-blocks-drain")?;
        outcome.finding("error", "upgrade-skew")?.names(&[N1, N2, N3])?;
        outcome.finding("error", "etcd-upgrade-floor")?.names(&[N1, N2, N3])
    });
    Ok(())
}

/// Without what is true of the lab: its etcd is older than upstream advises, and its one disk may be busy.
fn findings(outcome: &Outcome) -> Result<Vec<Value>> {
    let all = outcome.json()?["findings"].as_array().cloned().with_context(|| format!("no findings in {outcome}"))?;
    Ok(all
        .into_iter()
        .filter(|finding| finding["code"] != "etcd-version-unsafe" && finding["code"] != "disk-slow")
        .collect())
}

fn is_silent(world: &World, file: &ClusterFile) -> Result<()> {
    world.write(file)?;
    let outcome = world.quorate(CHECK).succeed()?;
    ensure!(findings(&outcome)?.is_empty(), "there are findings in {outcome}");
    Ok(())
}

/// The host comes first, or is one of two that have the same thing.
fn is_named(case: &Case, outcome: &Outcome) -> Result<()> {
    let blames = |finding: &Value| {
        let is_pair =
            case.code.ends_with("-duplicate") && finding["hosts"].as_array().is_some_and(|hosts| hosts.len() == 2);
        finding["hosts"][0] == case.host.name() || (is_pair && finding["hosts"][1] == case.host.name())
    };
    let is_it = |finding: &Value| {
        finding["code"] == case.code
            && finding["severity"] == case.severity
            && finding["fix"].as_str().is_some_and(|fix| fix.contains(case.fix))
            && blames(finding)
    };
    ensure!(
        findings(outcome)?.iter().any(is_it),
        "no such {} with `{}` in its fix, in {outcome}",
        case.severity,
        case.fix
    );
    Ok(())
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
    fn the_manuals_table_is_the_cases() {
        let mut cases: Vec<&Case> = ROUNDS.iter().copied().flatten().collect();
        cases.sort_by_key(|case| case.kind);
        let row = |Case { kind, fault, severity, code, kubeadm, .. }: &Case| {
            let said = if kubeadm.is_empty() { "Nothing".to_owned() } else { format!("`{}`", kubeadm.join("`, `")) };
            format!("| {kind} | {fault} | `{severity}[{code}]` | {said} |\n")
        };
        let rows: String = cases.into_iter().map(row).collect();
        let table = format!("| kubeadm's preflight |\n|---|---|---|---|\n{rows}\n");
        let page = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/checks.md")).unwrap();
        assert!(page.contains(&table), "docs/checks.md should have:\n{table}");
    }
}
