//! Times all that Quorate works out between looking at 5,000 simulated hosts and running the first step.

#![allow(clippy::disallowed_macros, clippy::disallowed_types)]

use std::net::Ipv4Addr;
use std::time::Instant;

use quorate_model::base::Role;
use quorate_model::cluster::{Addresses, Cluster};
use quorate_model::spec::Loaded;
use quorate_model::{spec, testing};
use quorate_planner::assess::{Evidence, assess};
use quorate_planner::check;
use quorate_planner::check::pulls;
use quorate_planner::diagnose::probe;
use quorate_planner::plan::verify::verify;
use quorate_planner::render::desired::DesiredState;
use quorate_planner::resolve::{resolve, validate};
use quorate_planner::testing::World;

const HOSTS: u32 = 5000;
const PLANES: u32 = 3;
const RUNS: usize = 5;

fn main() {
    let mut cluster = Cluster { hosts: Default::default(), ..testing::cluster() };
    cluster.settings.pods = "10.128.0.0/9".parse().expect("a valid network");
    let mut file = "apiVersion: quorate/v1\nname: prod\nnetwork: {pods: 10.128.0.0/9}\nhosts:\n".to_owned();
    for number in 1..=HOSTS {
        let roles: &[Role] = if number <= PLANES { &[Role::ControlPlane, Role::Etcd] } else { &[Role::Worker] };
        let mut host = testing::host(1, roles);
        host.name = testing::name(&format!("n{number}"));
        host.addresses = Addresses::plain(Ipv4Addr::from_bits(Ipv4Addr::new(198, 18, 0, 0).to_bits() + number).into());
        file += &format!("  - {{name: {}, roles: {}}}\n", host.name, serde_json::json!(roles));
        cluster.hosts.insert(host.name.clone(), host);
    }
    for (case, mut world) in [("bare", World::blank(&cluster)), ("running", World::running(&cluster))] {
        for (name, facts) in &mut world.observed.facts {
            let on_one_network = testing::facts(&[("eth0", &format!("{}/16", cluster.hosts[name].addresses.address))]);
            (facts.addresses, facts.routes) = (on_one_network.addresses, on_one_network.routes);
            facts.record.iter_mut().for_each(|record| record.claim.settings = cluster.settings.clone());
        }
        let mut runs: Vec<(f64, usize)> = (0..RUNS).map(|_| timed(&file, &world)).collect();
        runs.sort_by(|one, other| one.0.total_cmp(&other.0));
        let (seconds, steps) = runs[RUNS / 2];
        println!("{HOSTS} {case} hosts: {steps} steps in {seconds:.2} s (median of {RUNS})");
    }
}

/// The seconds, and the number of steps.
fn timed(file: &str, world: &World) -> (f64, usize) {
    let start = Instant::now();
    let loaded = spec::parse("cluster.yaml", file.as_bytes()).expect("a valid file");
    let (Loaded { spec, origins }, observed) = (&loaded, &world.observed);
    let mut findings = validate::spec_findings(&loaded);
    findings.extend(check::identity::findings(spec, origins, observed));
    let resolved = resolve(spec, origins, observed);
    let cluster = &resolved.cluster;
    findings.extend(resolved.findings);
    findings.extend(validate::settings_findings(spec, origins, &cluster.settings));
    let looks: Vec<_> =
        cluster.hosts.values().map(DesiredState::within(cluster, None)).map(|desired| desired.inspect()).collect();
    let paths = probe::paths(cluster, &cluster.hosts.keys().cloned().collect());
    let (inputs, blocked) = (world.inputs(cluster), Default::default());
    let evidence = Evidence {
        loaded: &loaded,
        inputs,
        is_resolved: true,
        blocked,
        findings: &findings,
        limit: None,
        is_check: false,
    };
    let (more, plan) = assess(&evidence);
    let plan = verify(plan.expect("a plan"), cluster, observed, &[]).expect("a safe plan");
    std::hint::black_box((looks, paths, pulls::of(&evidence.inputs, &plan)));
    let seconds = start.elapsed().as_secs_f64();
    let error = findings.iter().chain(&more).chain(&plan.findings).find(|finding| finding.is_error());
    assert!(error.is_none(), "{error:?}");
    (seconds, plan.steps.len())
}
