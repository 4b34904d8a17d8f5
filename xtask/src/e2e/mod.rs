//! End-to-end scenarios: the built program, real Kubernetes, and the lab's faults.

mod etcd;
pub mod failover;
mod issuer;
mod kubeadm;
mod kubectl;
mod kubespray_layout;
pub mod load;
mod mirror;
pub mod pods;
mod quorate;
mod results;
mod scenarios;
mod workload;
mod world;
mod writer;

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
pub use kubeadm::{Kubeadm, Transport};
pub use kubectl::Kubectl;
use results::{Results, Row, Verdict};
pub use scenarios::addons::{artifacts_with_charts, pack_flannel};
pub use scenarios::build::{idle_apply, is_complete, leaving_alone};
pub use scenarios::doctor::{BY_HOST, host_down, is_well};
use scenarios::{SCENARIOS, Scenario};
pub use world::World;

use crate::cargo::install_quorate;
use crate::lab::{Claim, Lab, remove_tree, write_file};
use crate::prepare::overlay;
use crate::prepare::{DEFAULT_VERSION, prepare};
use crate::process::{Run, cmd};

/// They need nothing of the lab's own images and versions.
const FOR_ANY_VERSION: [&str; 5] = ["single-host", "rejected", "grow", "recover-majority", "restore-three"];

#[derive(clap::Args, Default)]
pub struct Options {
    /// Scenarios to run; without any, the default set
    #[arg(value_name = "NAME")]
    pub names: Vec<String>,
    /// Run the slow scenarios too
    #[arg(long, conflicts_with = "names")]
    pub all: bool,
    /// Leave out the scenarios that this build has passed already
    #[arg(long)]
    pub resume: bool,
    /// Run only every Nth scenario, starting with the Ith
    #[arg(long, value_name = "I/N", value_parser = shard)]
    pub shard: Option<(usize, usize)>,
    /// List the scenarios
    #[arg(long)]
    pub list: bool,
    /// Stop at the first failure, and leave the last scenario's hosts up
    #[arg(long)]
    pub keep: bool,
    /// Test this program instead of building one
    #[arg(long, value_name = "PATH")]
    pub quorate: Option<PathBuf>,
    /// Use this Kubernetes with its default programs and images, downloaded from upstream
    #[arg(long, value_name = "VERSION", conflicts_with_all = ["with", "all"])]
    pub kubernetes: Option<String>,
    /// Use the programs in this folder, such as etcd-3.7.1, in place of the lab's
    #[arg(long, value_name = "FOLDER")]
    pub with: Vec<PathBuf>,
    /// The seed for random moments
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
}

fn shard(text: &str) -> Result<(usize, usize)> {
    let (own, all) = text.split_once('/').context("write it as in 1/3")?;
    let (own, all) = (own.parse()?, all.parse()?);
    ensure!((1..=all).contains(&own), "there is no shard {own} of {all}");
    Ok((own, all))
}

pub fn run(lab: &Lab, options: &Options) -> Result<()> {
    if options.list {
        for Scenario { name, hosts, by_default, about, .. } in SCENARIOS {
            println!("{name:<20} {:<8} {hosts} hosts  {about}", if *by_default { "default" } else { "--all" });
        }
        return Ok(());
    }
    let (own, all) = options.shard.unwrap_or((1, 1));
    let mut chosen = Vec::from_iter(choose(options)?.into_iter().skip(own - 1).step_by(all));
    let claim = Claim::take(lab)?;
    chosen.iter().try_for_each(|scenario| prepare(lab, scenario.version))?;
    let program = lab.path("quorate");
    install_quorate(options.quorate.as_deref(), &program)?;
    let version: &'static str = options.kubernetes.clone().map_or(DEFAULT_VERSION, |own| own.leak());
    let mut lab = lab.clone();
    if options.kubernetes.is_some() {
        lab.other_artifacts = Some((version, overlay::from_upstream(&lab, version, &program)?));
    } else if !options.with.is_empty() {
        lab.other_artifacts = Some((version, overlay::with_programs(&lab, &options.with)?));
    }
    let lab = &lab;

    let settings = format!("{version} {:?} {}", options.with, options.seed);
    let mut results = Results::open(lab, &program, &settings, options.resume)?;
    chosen.retain(|scenario| !results.with(Verdict::Passed).contains(&scenario.name));
    for scenario in chosen {
        println!("\n== {}: {}", scenario.name, scenario.about);
        let began = Instant::now();
        lab.up(&claim, scenario.hosts)?;
        let version = if scenario.version == DEFAULT_VERSION { version } else { scenario.version };
        let mut world = World::new(lab, &program, version, options.seed)?;
        let outcome = (scenario.run)(&mut world);
        let problems = world.conclude(outcome);
        let verdict = match (problems.is_empty(), world.has_skipped()) {
            (false, _) => Verdict::Failed,
            (true, true) => Verdict::Skipped,
            (true, false) => Verdict::Passed,
        };
        let row =
            Row { name: scenario.name.into(), verdict, seconds: began.elapsed().as_secs(), figures: world.figures() };
        println!("{row}");
        results.add(row)?;
        let evidence = lab.path("failures").join(scenario.name);
        remove_tree(&evidence)?;
        if !problems.is_empty() {
            write_file(&evidence.join("failure.txt"), problems.join("\n\n") + "\n")?;
            cmd!("cp", "-r", world.path("runs"), &evidence).run()?;
            for host in lab.hosts() {
                if let Err(error) = lab.save_logs(host, &evidence.join(host.name())) {
                    println!("       some of {host}'s logs are missing: {error:#}");
                }
            }
            println!("       output and logs: {}", evidence.display());
            if options.keep {
                break;
            }
        }
    }
    println!("\n{}", results.table());
    if options.keep {
        claim.keep()?;
        println!("The hosts are still up, and the files in {}.", lab.path("work").display());
        println!("Take them down with `cargo xtask lab down`.");
    }
    let failed = results.with(Verdict::Failed);
    ensure!(failed.is_empty(), "failed: {}", failed.join(" "));
    Ok(())
}

/// Runs a benchmark's `body` as a scenario is run: on bare hosts, which go when it ends.
pub fn measure<T>(lab: &Lab, quorate: &Path, hosts: u8, body: impl FnOnce(&mut World) -> Result<T>) -> Result<T> {
    let claim = Claim::take(lab)?;
    prepare(lab, DEFAULT_VERSION)?;
    let program = lab.path("quorate");
    install_quorate(Some(quorate), &program)?;
    lab.up(&claim, hosts)?;
    let mut world = World::new(lab, &program, DEFAULT_VERSION, 0)?;
    let measured = body(&mut world)?;
    ensure!(world.conclude(Ok(())).is_empty(), "the benchmark failed");
    Ok(measured)
}

pub fn choose(options: &Options) -> Result<Vec<&'static Scenario>> {
    if options.names.is_empty() {
        let is_chosen = |scenario: &&Scenario| match options.kubernetes {
            Some(_) => FOR_ANY_VERSION.contains(&scenario.name),
            None => options.all || scenario.by_default,
        };
        return Ok(SCENARIOS.iter().filter(is_chosen).collect());
    }
    let find = |name: &String| {
        let found = SCENARIOS.iter().find(|scenario| scenario.name == name);
        found.with_context(|| format!("there is no scenario `{name}`; see `cargo xtask e2e --list`"))
    };
    options.names.iter().map(find).collect()
}
