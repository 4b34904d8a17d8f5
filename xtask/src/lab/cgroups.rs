//! A cgroup for each host, below our own, so that our limits hold for the hosts too.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::Host;
use crate::process::{Run, cmd, eventually};

const ROOT: &str = "/sys/fs/cgroup";
/// What the kubelet needs under cgroup v2.
const CONTROLLERS: [&str; 4] = ["cpu", "cpuset", "memory", "pids"];
const DELEGATED_UNIT: &str = "quorate-lab.service";

pub fn is_v2() -> bool {
    Path::new(ROOT).join("cgroup.controllers").exists()
}

/// The hierarchy without controllers that systemd keeps beside the v1 ones, where the machine has it.
pub const UNIFIED: &str = "unified";

/// A hierarchy on a cgroup v1 machine, and our place in it.
#[derive(Debug, PartialEq)]
pub struct Hierarchy {
    /// Its folder under `/sys/fs/cgroup`, such as `cpu,cpuacct`.
    pub folder: String,
    pub mount_options: String,
    own: String,
}

pub fn hierarchies() -> Result<Vec<Hierarchy>> {
    let mut all = parse_hierarchies(&fs::read_to_string("/proc/self/cgroup")?);
    all.retain(|hierarchy| Path::new(ROOT).join(&hierarchy.folder).is_dir());
    Ok(all)
}

fn parse_hierarchies(listing: &str) -> Vec<Hierarchy> {
    let parse = |line: &str| {
        let (controllers, own) = line.split_once(':')?.1.split_once(':')?;
        let (folder, mount_options) = match controllers.strip_prefix("name=") {
            Some(name) => (name, format!("none,{controllers}")),
            None if controllers.is_empty() => (UNIFIED, String::new()),
            None => (controllers, controllers.to_owned()),
        };
        Some(Hierarchy { folder: folder.into(), mount_options, own: own.into() })
    };
    listing.lines().filter_map(parse).collect()
}

/// Makes the host's cgroups. They are listed in `record` first, so that a crash cannot lose one.
pub fn create(host: Host, record: &Path) -> Result<()> {
    let parents = if is_v2() {
        vec![v2_parent()?]
    } else {
        hierarchies()?.iter().map(|each| PathBuf::from(format!("{ROOT}/{}{}", each.folder, each.own))).collect()
    };
    let name = format!("quorate-lab-{host}");
    fs::write(record, parents.iter().map(|parent| format!("{}\n", parent.join(&name).display())).collect::<String>())?;
    for parent in parents {
        let cgroup = parent.join(&name);
        fs::create_dir_all(&cgroup).with_context(|| format!("cannot make the cgroup {}", cgroup.display()))?;
        // A new v1 cpuset is empty and accepts no process.
        for file in ["cpuset.cpus", "cpuset.mems"] {
            if !is_v2() && parent.join(file).exists() {
                fs::write(cgroup.join(file), fs::read(parent.join(file))?)?;
            }
        }
    }
    Ok(())
}

/// Under v2, only the root and cgroups without processes can hand controllers down. Ours has a process,
/// so unless it is the root, systemd is asked for a cgroup that we may manage.
fn v2_parent() -> Result<PathBuf> {
    let listing = fs::read_to_string("/proc/self/cgroup")?;
    let own = listing.lines().find_map(|line| line.strip_prefix("0::")).context("this process is in no cgroup")?;
    let own = PathBuf::from(format!("{ROOT}{own}"));
    let handed_down = fs::read_to_string(own.join("cgroup.subtree_control"))?;
    if CONTROLLERS.iter().all(|wanted| handed_down.split_whitespace().any(|name| name == *wanted)) {
        return Ok(own);
    }
    ensure!(
        Path::new("/run/systemd/system").is_dir(),
        "{} does not hand down the controllers {}, and there is no systemd to ask for a cgroup that does",
        own.display(),
        CONTROLLERS.join(", ")
    );
    if !cmd!("systemctl", "is-active", DELEGATED_UNIT).succeeds() {
        cmd!("systemd-run", "--collect", "--service-type=exec", "--unit", DELEGATED_UNIT)
            .args(["--property=Delegate=yes", "--property=TasksMax=infinity", "sleep", "infinity"])
            .run()?;
    }
    let property = |name| cmd!("systemctl", "show", "--value", "--property", name, DELEGATED_UNIT).text();
    let parent = PathBuf::from(format!("{ROOT}{}", property("ControlGroup")?.trim()));
    fs::create_dir_all(parent.join("keeper"))?;
    fs::write(parent.join("keeper/cgroup.procs"), property("MainPID")?)?;
    let available = fs::read_to_string(parent.join("cgroup.controllers"))?;
    let enable: Vec<_> = available.split_whitespace().map(|name| format!("+{name}")).collect();
    fs::write(parent.join("cgroup.subtree_control"), enable.join(" "))?;
    Ok(parent)
}

/// Gives back the cgroup that systemd lent, if it lent one.
pub fn release() {
    if is_v2() {
        cmd!("systemctl", "stop", DELEGATED_UNIT).run().ok();
    }
}

/// Moves this process into the recorded cgroups.
pub fn join(record: &Path) -> Result<()> {
    for cgroup in fs::read_to_string(record)?.lines() {
        fs::write(Path::new(cgroup).join("cgroup.procs"), "0").with_context(|| format!("cannot join {cgroup}"))?;
    }
    Ok(())
}

/// Removes the recorded cgroups, which the kernel allows once the host's last process is gone.
pub fn remove(record: &Path) -> Result<()> {
    let Ok(listing) = fs::read_to_string(record) else { return Ok(()) };
    for cgroup in listing.lines() {
        eventually(&format!("the processes in {cgroup} to end"), 60, || Ok(remove_nested(Path::new(cgroup))?))?;
    }
    Ok(fs::remove_file(record)?)
}

fn remove_nested(cgroup: &Path) -> std::io::Result<()> {
    if !cgroup.exists() {
        return Ok(());
    }
    for entry in fs::read_dir(cgroup)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            remove_nested(&entry.path())?;
        }
    }
    fs::remove_dir(cgroup)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn joint_named_and_unified_hierarchies_are_understood() {
        let found = parse_hierarchies("4:cpu,cpuacct:/user.slice\n1:name=systemd:/a:b\n0::/session\n");
        let hierarchy = |folder: &str, options: &str, own: &str| Hierarchy {
            folder: folder.into(),
            mount_options: options.into(),
            own: own.into(),
        };
        assert_eq!(
            found,
            [
                hierarchy("cpu,cpuacct", "cpu,cpuacct", "/user.slice"),
                hierarchy("systemd", "none,name=systemd", "/a:b"),
                hierarchy("unified", "", "/session")
            ]
        );
    }
}
