//! The import of a large kubespray inventory.

use std::fs;
use std::net::Ipv4Addr;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

const HOSTS: u32 = 5000;
const GOAL: Duration = Duration::from_secs(1);
const RUNS: usize = 5;

const ALL: &str = "ansible_user: ops\naccess_ip: '{{ ip }}'\n";
const CLUSTER: &str = "\
kube_version: v1.34.3
kube_network_plugin: cni
enable_nodelocaldns: false
site: 64
kube_pods_subnet: '10.{{ site }}.0.0/11'
cluster_name: cluster.local
dns_domain: '{{ cluster_name }}'
node_labels: {rack: 'r{{ rack }}'}
";

pub fn run(quorate: &Path) -> Result<()> {
    let mut slowest = Duration::ZERO;
    println!("{HOSTS} hosts: Quorate's median of {RUNS} runs, and one run of ansible-inventory --list");
    for (form, text) in [("INI", ini()), ("YAML", yaml())] {
        let folder = tempfile::tempdir()?;
        fs::create_dir(folder.path().join("group_vars"))?;
        for (name, text) in
            [("hosts", text.as_str()), ("group_vars/all.yml", ALL), ("group_vars/k8s_cluster.yml", CLUSTER)]
        {
            fs::write(folder.path().join(name), text)?;
        }
        let ours = time_quorate(quorate, folder.path())?;
        let theirs = time_ansible(folder.path())?.map_or("not installed".to_owned(), |time| format!("{time:.2?}"));
        println!("{form:<4}  quorate {ours:.2?}  ansible-inventory {theirs}");
        slowest = slowest.max(ours);
    }
    ensure!(slowest < GOAL, "the import took {slowest:.2?}, and must take less than {GOAL:?}");
    Ok(())
}

/// Each host's name, address and rack.
fn hosts() -> impl Iterator<Item = (String, Ipv4Addr, u32)> {
    (1..=HOSTS).map(|n| (format!("node{n:04}"), Ipv4Addr::from(Ipv4Addr::new(198, 18, 0, 0).to_bits() + n), n / 40))
}

fn ini() -> String {
    let hosts: String =
        hosts().map(|(name, ip, rack)| format!("{name} ansible_host={ip} ip={ip} rack={rack}\n")).collect();
    format!(
        "[all]\n{hosts}[kube_control_plane]\nnode[0001:0003]\n[etcd:children]\nkube_control_plane\n\
         [kube_node]\nnode[0004:{HOSTS}]\n[k8s_cluster:children]\nkube_control_plane\nkube_node\n"
    )
}

fn yaml() -> String {
    let host =
        |(name, ip, rack)| format!("    {name}:\n      ansible_host: {ip}\n      ip: {ip}\n      rack: {rack}\n");
    let hosts: String = hosts().map(host).collect();
    format!(
        "all:\n  hosts:\n{hosts}kube_control_plane:\n  hosts:\n    node[0001:0003]:\n\
         etcd:\n  children:\n    kube_control_plane:\nkube_node:\n  hosts:\n    node[0004:{HOSTS}]:\n\
         k8s_cluster:\n  children:\n    kube_control_plane:\n    kube_node:\n"
    )
}

fn timed(command: &mut Command) -> Result<(Duration, String)> {
    let start = Instant::now();
    let output = command.stdin(Stdio::null()).output().with_context(|| format!("cannot run {command:?}"))?;
    let time = start.elapsed();
    ensure!(output.status.success(), "{command:?} failed:\n{}", String::from_utf8_lossy(&output.stderr));
    Ok((time, String::from_utf8(output.stdout)?))
}

fn time_quorate(quorate: &Path, inventory: &Path) -> Result<Duration> {
    let mut times = Vec::new();
    for _ in 0..RUNS {
        let (time, printed) = timed(Command::new(quorate).args(["import", "kubespray"]).arg(inventory))?;
        let counts = ["name: node", "address: 198.18.", "rack: r"].map(|part| printed.matches(part).count());
        ensure!(
            counts == [HOSTS as usize; 3],
            "the import printed these numbers of names, addresses and labels: {counts:?}"
        );
        times.push(time);
    }
    times.sort();
    Ok(times[RUNS / 2])
}

/// `--list` reads files, evaluates no template and contacts no host.
fn time_ansible(inventory: &Path) -> Result<Option<Duration>> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let program =
        std::env::split_paths(&path).map(|folder| folder.join("ansible-inventory")).find(|path| path.is_file());
    let Some(program) = program else { return Ok(None) };
    let (time, printed) = timed(Command::new(program).args(["--list", "-i"]).arg(inventory).env("LC_ALL", "C.UTF-8"))?;
    let listing: Value = serde_json::from_str(&printed)?;
    let listed = listing["_meta"]["hostvars"].as_object().map_or(0, |hosts| hosts.len());
    ensure!(listed == HOSTS as usize, "ansible-inventory listed {listed} hosts");
    Ok(Some(time))
}
