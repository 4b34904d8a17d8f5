//! Quorate's lab and end-to-end tests. See `docs/lab.md`.

mod bench;
mod cargo;
mod cluster_file;
mod demo;
mod e2e;
mod lab;
mod prepare;
mod process;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use lab::Lab;
use process::{Run, cmd};

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about)]
enum Task {
    /// Start the lab and build a cluster on it
    Demo(demo::Options),
    /// Run the unit tests with real programs at hand, then the end-to-end scenarios
    Test {
        /// Every Kubernetes minor, and the slow scenarios too
        #[arg(long)]
        all: bool,
    },
    /// Run end-to-end scenarios
    E2e(e2e::Options),
    /// Test hosts and their faults
    #[command(subcommand)]
    Lab(lab::cli::LabCommand),
    /// Time the built program
    Bench(bench::Options),
}

fn main() -> ExitCode {
    let task = Task::parse();
    let outcome = Lab::from_env().and_then(|lab| match task {
        Task::Demo(options) => demo::run(&lab, &options),
        Task::Test { all } => test(&lab, all),
        Task::E2e(options) => e2e::run(&lab, &options),
        Task::Lab(command) => command.run(&lab),
        Task::Bench(options) => bench::run(&lab, options),
    });
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn test(lab: &Lab, all: bool) -> Result<()> {
    let versions: &[&str] = if all { &prepare::VERSIONS } else { &[prepare::DEFAULT_VERSION] };
    versions.iter().try_for_each(|version| prepare::prepare(lab, version))?;
    // A test that needs root or a program is marked as ignored. Of those, only these can lack what they need here.
    let is_set = |variable| std::env::var_os(variable).is_some();
    let needy = [
        ("ansible::", cmd!("ansible-inventory", "--version").text().is_ok()),
        ("upstreams_charts", is_set("QUORATE_UPSTREAM")),
        ("kubesprays_own_samples", is_set("QUORATE_TEST_KUBESPRAY")),
    ];
    let skipped = Vec::from_iter(needy.into_iter().filter(|(_, can_run)| !can_run).map(|(name, _)| name));
    cargo::command()
        .args(["test", "--workspace", "--", "--include-ignored"])
        .args(skipped.iter().flat_map(|name| ["--skip", name]))
        .env("QUORATE_TEST_PROGRAMS", prepare::test_programs(lab)?)
        .env("QUORATE_TEST_KUBEADM", std::env::join_paths(prepare::prepared_kubeadms(lab))?)
        .show()?;
    skipped.iter().for_each(|name| println!("skipped: the tests named {name}*, which lack a program or a checkout"));
    e2e::run(lab, &e2e::Options { all, ..Default::default() })
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::Path;

    use super::*;

    fn manual() -> String {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
        let pages = fs::read_dir(root.join("docs")).unwrap().map(|entry| entry.unwrap().path());
        pages.chain([root.join("README.md")]).map(|path| fs::read_to_string(path).unwrap()).collect()
    }

    #[test]
    fn the_manual_s_commands_parse_and_name_real_scenarios() {
        let manual = manual();
        let lines: Vec<&str> =
            manual.split("cargo xtask ").skip(1).filter_map(|rest| rest.split(['`', '#', '\n']).next()).collect();
        assert!(lines.len() > 20);
        for line in lines {
            // From its first placeholder on, a line is a pattern.
            let words = line.split_whitespace().take_while(|word| !word.starts_with(['[', '.']) && *word != "NAME");
            match Task::try_parse_from(["xtask"].into_iter().chain(words)) {
                Ok(Task::E2e(options)) => drop(e2e::choose(&options).unwrap()),
                Ok(_) => {}
                Err(error) => assert!(line.ends_with("..."), "{line}: {error}"),
            }
        }
    }

    #[test]
    fn the_manual_lists_every_scenario() {
        let (manual, all) = (manual(), e2e::choose(&e2e::Options { all: true, ..Default::default() }).unwrap());
        let names = all.iter().map(|scenario| scenario.name).filter(|name| !name.starts_with("kubernetes-"));
        assert_eq!(Vec::from_iter(names.filter(|name| !manual.contains(&format!("`{name}`")))), [""; 0]);
    }
}
