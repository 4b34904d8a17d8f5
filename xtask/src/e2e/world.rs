//! What a scenario works with: the lab, the program under test, and a folder of its own.

use std::cell::{Cell, RefCell};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::Result;

use super::etcd::Etcd;
use super::kubectl::Kubectl;
use super::quorate::{Invocation, Outcome};
use crate::cluster_file::ClusterFile;
use crate::lab::{Host, Lab, remove_tree, write_file};
use crate::prepare::packages;
use crate::process::{Run, cmd};

pub struct World {
    pub lab: Lab,
    pub version: &'static str,
    pub seed: u64,
    /// When set, every run of Quorate takes its hosts from this kubespray inventory.
    pub inventory: Option<PathBuf>,
    pub program: PathBuf,
    start: Instant,
    runs: Cell<u32>,
    has_skipped: Cell<bool>,
    figures: RefCell<Vec<String>>,
    problems: RefCell<Vec<String>>,
}

impl World {
    pub fn new(lab: &Lab, program: &Path, version: &'static str, seed: u64) -> Result<Self> {
        remove_tree(&lab.path("work"))?;
        fs::create_dir_all(lab.path("work/runs"))?;
        Ok(Self {
            lab: lab.clone(),
            version,
            seed,
            inventory: None,
            program: program.into(),
            start: Instant::now(),
            runs: Cell::default(),
            has_skipped: Cell::default(),
            figures: RefCell::default(),
            problems: RefCell::default(),
        })
    }

    /// A path in the scenario's folder, which is Quorate's working directory.
    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.lab.path("work").join(name)
    }

    /// Says what the scenario does next.
    pub fn say(&self, text: impl AsRef<str>) {
        println!("{:>5} s  {}", self.start.elapsed().as_secs(), text.as_ref());
    }

    /// Reports a measurement, here and in the summary.
    pub fn figure(&self, text: String) {
        self.say(format!("measured: {text}"));
        self.figures.borrow_mut().push(text);
    }

    /// Leaves a part out, so that the scenario does not count as passed.
    pub fn skip(&self, why: &str) {
        self.has_skipped.set(true);
        self.figure(format!("skipped: {why}"));
    }

    pub fn has_skipped(&self) -> bool {
        self.has_skipped.get()
    }

    pub fn figures(&self) -> Vec<String> {
        self.figures.borrow().clone()
    }

    /// A check that nothing later depends on. If it fails, so does the scenario, but only at its end.
    pub fn check(&self, claim: &str, body: impl FnOnce() -> Result<()>) {
        self.say(claim);
        if let Err(error) = body() {
            self.fail(error.context(format!("expected: {claim}")));
        }
    }

    fn fail(&self, error: anyhow::Error) {
        let text = format!("{error:#}");
        self.say(format!("FAILED: {}", text.replace('\n', "\n         | ")));
        self.problems.borrow_mut().push(text);
    }

    /// Everything that went wrong, given how the scenario ended.
    pub fn conclude(&self, outcome: Result<()>) -> Vec<String> {
        outcome.unwrap_or_else(|error| self.fail(error));
        self.problems.take()
    }

    /// A cluster file with the lab's settings and no hosts.
    pub fn file(&self) -> ClusterFile {
        ClusterFile::new(&self.lab, self.version)
    }

    /// Makes this the file that later runs read.
    pub fn write(&self, file: &ClusterFile) -> Result<()> {
        file.write(&self.path("cluster.yaml"))
    }

    /// A run of Quorate with these space-separated arguments, where the operator sits.
    pub fn quorate(&self, arguments: &str) -> Invocation {
        self.runs.set(self.runs.get() + 1);
        let subcommand = arguments.split(' ').next().unwrap_or_default();
        let transcript = self.path(format!("runs/{:02}-{subcommand}", self.runs.get()));
        fs::copy(self.path("cluster.yaml"), transcript.with_extension("yaml")).ok();
        let mut command = self.lab.operator();
        // No terminal to prompt on, a process group for Ctrl-C, and no life after ours.
        command.args(["setsid", "setpriv", "--pdeathsig=KILL"]).arg(&self.program).args(arguments.split(' '));
        if let Some(inventory) = &self.inventory {
            command.arg("-i").arg(inventory).args(["-f", "cluster.yaml"]);
        }
        command.current_dir(self.path("")).env("XDG_CACHE_HOME", self.path("cache"));
        command.env_remove("QUORATE_SUDO_PASSWORD").env_remove("RUST_BACKTRACE");
        Invocation::new(command, arguments, self.lab.ssh_config(), transcript)
    }

    /// Writes the file and applies it, which must succeed.
    pub fn apply(&self, file: &ClusterFile) -> Result<Outcome> {
        self.write(file)?;
        self.quorate("apply --yes --output json").succeed()
    }

    /// Applies the file to bare hosts, and returns a client for the new cluster.
    pub fn build(&self, file: &ClusterFile) -> Result<Kubectl> {
        self.say("building the cluster");
        let outcome = self.apply(file)?;
        self.figure(format!("built in {:.0} s", outcome.seconds));
        self.kubectl()
    }

    /// A client with what `quorate kubeconfig` prints now.
    pub fn kubectl(&self) -> Result<Kubectl> {
        let kubeconfig = self.path("kubeconfig");
        write_file(&kubeconfig, self.quorate("kubeconfig").succeed()?.stdout)?;
        Ok(Kubectl::new(&self.lab, self.version, kubeconfig))
    }

    /// Installs Debian packages on a host, and starts none of their services.
    pub fn install(&self, host: Host, names: &[&str]) -> Result<()> {
        let folder = self.lab.var_lib(host).join("lab-packages");
        remove_tree(&folder)?;
        cmd!("cp", "--archive", "--link", packages::fetch(&self.lab, names)?, folder).run()?;
        let script = "printf '#!/bin/sh\\nexit 101\\n' >/usr/sbin/policy-rc.d; chmod +x /usr/sbin/policy-rc.d
                      export DEBIAN_FRONTEND=noninteractive
                      install() { dpkg --force-unsafe-io --skip-same-version --install /var/lib/lab-packages/*.deb; }
                      # A package that needs another before it is unpacked takes a further round.
                      install || install || install
                      dpkg --force-unsafe-io --configure --pending";
        self.lab.sh(host, script).map(drop)
    }

    /// The folder of programs and charts that were built from upstream's sources.
    pub fn upstream(&self) -> Option<PathBuf> {
        self.folder_named_by("QUORATE_UPSTREAM")
    }

    /// Without one, the scenario skips.
    pub fn folder_named_by(&self, variable: &str) -> Option<PathBuf> {
        let folder = std::env::var_os(variable).and_then(|path| fs::canonicalize(path).ok()).filter(|it| it.is_dir());
        if folder.is_none() {
            self.skip(&format!("{variable} names no folder"));
        }
        folder
    }

    /// The etcd member on a host, asked directly.
    pub fn etcd(&self, host: Host) -> Etcd<'_> {
        Etcd { lab: &self.lab, host }
    }
}
