//! Joining a cluster whose database is large.

use std::fs;
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use super::build::has_voters;
use super::{N1, N2};
use crate::cluster_file::{ALL_ROLES, PLANE};
use crate::e2e::world::World;
use crate::e2e::writer::Writer;
use crate::process::eventually;

const MEGABYTE: f64 = 1e6;
const DATABASE_BYTES: u64 = 160_000_000;
const LINK_KILOBITS: u32 = 8000;

pub fn slow_join(world: &mut World) -> Result<()> {
    let one = world.file().with(&[N1], ALL_ROLES).set("etcd.args.snapshot-count", "100");
    let kubectl = world.build(&one)?;
    let size = fill(world)? as f64 / MEGABYTE;
    // An old cluster has long dropped the start of its log, so a joiner gets a snapshot. A restart drops it now.
    world.lab.sh(N1, "systemctl restart etcd")?;
    let writer = Writer::api(world, &kubectl, &[N1])?;
    world.lab.slow(N2, LINK_KILOBITS)?;

    world.say(format!("joining {size:.0} MB over {} Mbit/s", LINK_KILOBITS / 1000));
    world.write(&one.with(&[N2], PLANE))?;
    let mut run = world.quorate("apply --yes").start()?;
    let mut samples = Vec::new();
    while let Some(event) = run.next_event()? {
        let report = Report::parse(&event.text).filter(|_| event.kind.ends_with("-learner"));
        if let Some((report, on_disk)) = report.zip(received_megabytes(world)) {
            samples.push((report, on_disk, Instant::now()));
        }
    }
    world.figure(format!("{size:.0} MB joined in {:.0} s", run.finish()?.exited(0)?.seconds));
    has_voters(world, &[N1, N2])?;

    world.check("the percentage and the time left were true", || {
        ensure!(samples.len() >= 10, "there were only {} reports of the transfer", samples.len());
        let errors = samples.iter().map(|(report, on_disk, _)| (report.percent - 100.0 * on_disk / size).abs());
        let worst = errors.fold(0.0, f64::max);
        world.figure(format!("{} reports, at most {worst:.1} points off", samples.len()));
        ensure!(worst <= 5.0, "a percentage was {worst:.1} points off");

        let ((middle, _, then), (_, last_on_disk, last)) = (&samples[samples.len() / 2], &samples[samples.len() - 1]);
        let actual = (*last - *then).as_secs_f64() + (size - last_on_disk) * 8000.0 / f64::from(LINK_KILOBITS);
        let promised = middle.seconds_left.context("the middle report has no time left")?;
        ensure!((promised - actual).abs() <= actual / 4.0, "it promised {promised} s, and took {actual:.0} s");
        Ok(())
    });
    writer.verify(world, N2)
}

pub fn defragment(world: &mut World) -> Result<()> {
    let one = world.file().with(&[N1], ALL_ROLES);
    let kubectl = world.build(&one)?;
    let full = fill(world)?;
    let etcd = world.etcd(N1);
    etcd.etcdctl("del ballast --prefix --command-timeout=60s")?;
    etcd.etcdctl(&format!("compact {} --physical --command-timeout=60s", etcd.status()?.header.revision))?;
    let writer = Writer::api(world, &kubectl, &[N1])?;
    eventually("the space to be freed", 30, || {
        ensure!(etcd.status()?.db_size_in_use < full / 5, "it is still in use");
        Ok(())
    })?;

    world.say("the plan defragments before it adds the learner");
    let two = one.with(&[N2], PLANE);
    world.write(&two)?;
    let mut steps = world.quorate("plan --output json").succeed()?.steps()?;
    steps.retain(|kind| kind == "defragment" || kind == "add-learner");
    ensure!(steps == ["defragment", "add-learner"], "the plan has {steps:?}");
    world.apply(&two)?;
    let after = etcd.status()?.db_size;
    world.figure(format!("{:.0} MB shrank to {:.0} MB", full as f64 / MEGABYTE, after as f64 / MEGABYTE));
    ensure!(after < full / 4, "the database is still {after} bytes");
    has_voters(world, &[N1, N2])?;
    writer.verify(world, N2)
}

/// Grows n1's database under the prefix `ballast`, and returns its size.
fn fill(world: &World) -> Result<u64> {
    world.say("filling the database");
    world.lab.sh(N1, "head -c 1000000 /dev/urandom >/run/megabyte")?;
    let etcd = world.etcd(N1);
    loop {
        let status = etcd.status()?;
        if status.db_size >= DATABASE_BYTES {
            return Ok(status.db_size);
        }
        for index in 0..5 {
            let key = format!("ballast/{}/{index}", status.header.revision);
            etcd.etcdctl(&format!("put {key} --command-timeout=30s </run/megabyte"))?;
        }
    }
}

/// The size of the snapshot that n2 is receiving.
fn received_megabytes(world: &World) -> Option<f64> {
    let files = fs::read_dir(world.lab.var_lib(N2).join("etcd/member/snap")).ok()?.flatten();
    let partial = files.filter(|file| file.file_name().to_string_lossy().starts_with("tmp"));
    partial.filter_map(|file| file.metadata().ok()).map(|file| file.len()).max().map(|bytes| bytes as f64 / MEGABYTE)
}

/// `41.2 MB of 163.9 MB (25%), about 2m03s left`
#[derive(Debug, PartialEq)]
struct Report {
    percent: f64,
    seconds_left: Option<f64>,
}

impl Report {
    fn parse(text: &str) -> Option<Self> {
        let (percent, rest) = text.split_once("B (")?.1.split_once("%)")?;
        let seconds_left = || {
            let time = rest.split_once("about ")?.1.split_once("s left")?.0;
            let (minutes, seconds) = time.split_once('m').unwrap_or(("0", time));
            Some(minutes.parse::<f64>().ok()? * 60.0 + seconds.parse::<f64>().ok()?)
        };
        Some(Self { percent: percent.parse().ok()?, seconds_left: seconds_left() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn transfer_reports_are_read() {
        let report = |percent, seconds_left| Some(Report { percent, seconds_left });
        assert_eq!(Report::parse("41.2 MB of 163.9 MB (25%), about 2m03s left"), report(25.0, Some(123.0)));
        assert_eq!(Report::parse("160.0 MB of 163.9 MB (97%), about 4s left"), report(97.0, Some(4.0)));
        assert_eq!(Report::parse("0.1 MB of 163.9 MB (0%)"), report(0.0, None));
        assert_eq!(Report::parse("waiting for the leader"), None);
    }
}
