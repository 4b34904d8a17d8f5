//! What a schedule of backups keeps, and what becomes of files on a host that leaves.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{N1, N2};
use crate::cluster_file::ALL_ROLES;
use crate::e2e::world::World;
use crate::prepare::packages;
use crate::process::{Run, cmd, eventually};

const FOLDER: &str = "/var/backups/quorate";
const DATA: &str = "/var/lib/data";
/// Of another cluster with the same name and host names, as each release has named them.
const THEIRS: [&str; 2] = ["lab-n1-20200101T000000Z.tar.gz", "lab-n1-20200101T000000Z-0123456789abcdef.tar.gz"];

pub fn backups_and_data(world: &mut World) -> Result<()> {
    let file = world.file().with(&[N1, N2], ALL_ROLES).set("etcd.dataDir", DATA);
    world.build(&file.clone().set("backups", json!({"keep": 50})))?;
    let schedule = || anyhow::Ok(serde_json::from_str::<Value>(&world.lab.sh(N1, "cat /etc/quorate/backups.json")?)?);
    let scheduled = |fields: Value| world.apply(&file.clone().set("backups", fields));

    world.check("a field of the schedule that is left out keeps its value, and is named", || {
        let outcome = scheduled(json!({"every": "12h"}))?;
        ensure!(schedule()?["keep"] == 50, "the schedule keeps {}", schedule()?["keep"]);
        outcome.finding("warning", "setting-kept").map(drop)
    });
    world.check("backups stay encrypted when `recipients` is left out", || {
        let age = packages::unpack(&world.lab, "age")?.join("usr/bin");
        let key = cmd!(age.join("age-keygen")).text()?;
        let recipient = cmd!(age.join("age-keygen"), "-y").feed(key.as_bytes())?;
        scheduled(json!({"recipients": [recipient.trim()]}))?;
        scheduled(json!({"every": "6h"}))?;
        ensure!(schedule()?["recipients"][0] == recipient.trim(), "the recipients are gone");
        Ok(())
    });
    world.check("pruning leaves the backups of another cluster of this name", || {
        world.lab.sh(N1, &format!("cd {FOLDER}; touch {}", THEIRS.join(" ")))?;
        let own = || world.lab.sh(N1, &format!("ls {FOLDER} | grep -v 20200101"));
        let before = own()?;
        scheduled(json!({"every": "10s", "keep": 2, "recipients": []}))?;
        eventually("the earlier backups to be pruned", 90, || {
            let now = own()?;
            ensure!(before.lines().all(|name| !now.contains(name)), "there are {now}");
            Ok(())
        })?;
        world.lab.sh(N1, &format!("cd {FOLDER}; ls {}", THEIRS.join(" "))).map(drop)
    });

    scheduled(json!({"every": "6h", "keep": 2, "recipients": []}))?;
    let backups = eventually("n2 to have backups", 60, || world.lab.sh(N2, &format!("cd {FOLDER}; sha256sum lab-*")))?;
    world.lab.sh(N2, &format!("echo mine >{DATA}/notes; echo mine >{FOLDER}/notes"))?;
    world.quorate("remove n2 --yes").succeed()?;
    world.check("the backups of a host that leaves are on one that stays, and nowhere else", || {
        let left = world.lab.sh(N2, &format!("ls -A {FOLDER}"))?;
        ensure!(left == "notes\n", "n2 still has {left}");
        let mut check = world.lab.exec(N1);
        check.args(["sh", "-ec", &format!("cd {FOLDER}/from-n2; sha256sum --check; ! find . -perm /077 | grep .")]);
        check.feed(backups.as_bytes()).map(drop)
    });
    world.check("of etcd's folder, only etcd's own data is gone", || {
        let left = world.lab.sh(N2, &format!("ls -A {DATA}"))?;
        ensure!(left == "notes\n", "it holds {left}");
        Ok(())
    });
    world.check("a reset says which backups it leaves", || {
        world.write(&file.clone().without(N2))?;
        world.quorate("reset --confirm lab").succeed()?.mentions(FOLDER)?;
        world.lab.sh(N1, &format!("test ! -e {DATA}; ls {FOLDER}/lab-n1-*")).map(drop)
    });
    Ok(())
}
