//! The faults that the lab's hosts cannot have, as a host would report them. Each goes the whole way from the file to
//! the plan, and must give its code, host and fix, and nothing else.

use quorate_model::base::{ENCRYPTION_KEY, Finding, Role, any_error, merged};
use quorate_model::cluster::PeerUrl;
use quorate_model::observed::{Absence, Facts, Kubelet, LocalEtcd, Route, Runtime};
use quorate_model::rpc::{Disk, Examination};
use quorate_model::spec::{Loaded, parse};
use serde_json::json;

use super::*;
use crate::plan::converge;
use crate::resolve::{resolve, validate};
use crate::testing;
use crate::testing::{World, name};

const FILE: &str = "apiVersion: quorate/v1
name: prod
kubernetes: {version: 1.34.3}
containerd: {version: 1.7.24}
hosts:
- {name: n1, roles: [control-plane, etcd]}
- {name: n2, roles: [control-plane, etcd]}
- {name: n3, roles: [control-plane, etcd]}
- {name: n4, roles: [worker]}
";
const GIB: u64 = 1 << 30;
const DAY: i64 = 86_400;

/// Four hosts, of which a fault of one host is on n2.
struct Scene {
    file: String,
    world: World,
    /// What n2 says of whichever of these folders and files it is asked about.
    examination: Examination,
}

impl Scene {
    fn bare() -> Self {
        Self::of(World::blank(&testing::cluster()))
    }

    fn running() -> Self {
        let bare = Self::bare();
        let Loaded { spec, origins } = bare.loaded();
        let cluster = resolve(&spec, &origins, &bare.world.observed).cluster;
        let mut world = World::running(&cluster);
        for (name, facts) in &mut world.observed.facts {
            let record = facts.record.as_mut().unwrap();
            record.claim.settings = cluster.settings.clone();
            record.owned.files.extend(world.contents.hosts[name].inspection.present.iter().cloned());
            record.owned.files.extend(facts.services.values().map(|service| service.unit_path.clone()));
        }
        for host in cluster.with_role(Role::ControlPlane) {
            let keys = &mut world.contents.hosts.get_mut(&host.name).unwrap().keys;
            keys.shared.insert(ENCRYPTION_KEY.into(), "digest".into());
        }
        Self::of(world)
    }

    fn of(mut world: World) -> Self {
        let gateway = Some([198, 18, 1, 1].into());
        for (name, facts) in &mut world.observed.facts {
            facts.hostname = name.to_string();
            facts.routes.push(Route { destination: "0.0.0.0/0".parse().unwrap(), gateway, interface: "eth0".into() });
        }
        Self { file: FILE.to_owned(), world, examination: Examination::default() }
    }

    fn loaded(&self) -> Loaded {
        parse("cluster.yaml", self.file.as_bytes()).unwrap()
    }

    fn host(&mut self, host: &str) -> &mut Facts {
        self.world.observed.facts.get_mut(&name(host)).unwrap()
    }

    fn n2(&mut self) -> &mut Facts {
        self.host("n2")
    }

    fn disk(&mut self, folder: &str) -> &mut Disk {
        let good = Disk { mount: "/".into(), total_bytes: 100 * GIB, free_bytes: 50 * GIB, ..Disk::default() };
        self.examination.disks.entry(folder.to_owned()).or_insert(good)
    }

    fn each_etcd(&mut self, change: impl Fn(&mut LocalEtcd)) {
        self.world.observed.etcd.hosts.values_mut().filter(|local| local.data.is_some()).for_each(change);
    }

    /// Without the note on which versions the lab has run.
    fn check(&self) -> Vec<Finding> {
        let (loaded, World { observed, contents }) = (self.loaded(), &self.world);
        let Loaded { spec, origins } = &loaded;
        let resolved = resolve(spec, origins, observed);
        let cluster = &resolved.cluster;
        let answer = examined::questions(cluster, origins, observed, true).remove(&name("n2")).map(|question| {
            let mut answer = self.examination.clone();
            answer.disks.retain(|folder, _| question.folders.contains(folder));
            answer.missing.retain(|path| question.files.contains(path));
            (name("n2"), answer)
        });
        let mut findings = [
            validate::spec_findings(&loaded),
            identity::findings(spec, origins, observed),
            resolved.findings.clone(),
            validate::settings_findings(spec, origins, &cluster.settings),
            of_observation(spec, origins, cluster, observed),
            examined::findings(cluster, origins, observed, &answer.into_iter().collect()),
            upgrade::findings(cluster, origins, observed),
            of_contents(cluster, observed, contents),
        ]
        .concat();
        if !any_error(&findings) {
            let inputs = self.world.inputs(cluster);
            let plan = converge(&inputs);
            findings.extend(running::mendable(&inputs, &plan).into_iter().chain(plan.findings));
        }
        findings.retain(|finding| finding.code.as_str() != "versions-not-run");
        merged(&findings)
    }
}

struct Fault {
    kind: &'static str,
    what: &'static str,
    /// As in `error[clock-skew] n2`, with the hosts at fault.
    finding: &'static str,
    /// Words of the fix.
    fix: &'static str,
    scene: Scene,
}

fn fault(
    (kind, what): (&'static str, &'static str),
    mut scene: Scene,
    inject: impl FnOnce(&mut Scene),
    (finding, fix): (&'static str, &'static str),
) -> Fault {
    inject(&mut scene);
    Fault { kind, what, finding, fix, scene }
}

fn of_systems() -> Vec<Fault> {
    let on_n2 = |what, inject: fn(&mut Facts), finding, fix| {
        fault(("Host set-up", what), Scene::bare(), |scene| inject(scene.n2()), (finding, fix))
    };
    let old_ubuntu = |n2: &mut Facts| (n2.system.distribution, n2.system.release) = ("ubuntu".into(), "18.04".into());
    let no_memory_cgroup = |n2: &mut Facts| n2.system.missing_cgroups = ["memory".into()].into();
    let replaced = |n2: &mut Facts| n2.system.missing_modules = [("overlay".into(), Absence::KernelReplaced)].into();
    vec![
        on_n2("Ubuntu 18.04", old_ubuntu, "warning[distribution-old] n2", "ubuntu 20"),
        on_n2("Linux 5.4, with nftables mode", |n2| n2.kernel = "5.4.0".into(), "error[kernel-old] n2", "iptables"),
        on_n2("The memory cgroup is off", no_memory_cgroup, "error[cgroup-missing] n2", "cgroup_enable=memory"),
        on_n2("The kernel was updated and not booted", replaced, "error[kernel-module-missing] n2", "reboot"),
        on_n2("A control plane has 1 GiB", |n2| n2.memory_bytes = GIB, "warning[memory-low] n2", "2 GiB"),
        on_n2("A control plane has one CPU", |n2| n2.cpus = 1, "warning[cpus-few] n2", "2 CPUs"),
        fault(
            ("Host set-up", "Two virtual machines have one UUID"),
            Scene::bare(),
            |scene| ["n1", "n2"].into_iter().for_each(|host| scene.host(host).system.product_uuid = Some("u".into())),
            ("warning[product-uuid-duplicate] n1 n2", "of its own"),
        ),
        fault(
            ("Host set-up", "containerd and the kubelet have different cgroup drivers"),
            Scene::running(),
            |scene| {
                let installed = &mut scene.n2().installation;
                let flags = [("cgroup-driver".to_owned(), "systemd".to_owned())].into_iter().collect();
                installed.kubelet = Some(Kubelet { flags, ..Kubelet::default() });
                let cgroup_driver = Some("cgroupfs".to_owned());
                installed.runtime = Some(Runtime { name: "containerd".into(), cgroup_driver, ..Runtime::default() });
            },
            ("warning[cgroup-driver-differs] n2", "SystemdCgroup = true"),
        ),
        fault(
            ("Host set-up", "One host's own kubelet settings refuse its swap"),
            Scene::bare(),
            |scene| {
                scene.file = FILE.replace("name: n2,", "name: n2, kubelet: {config: {failSwapOn: true}},");
                scene.n2().system.swap = vec!["/swap.img".into()];
            },
            ("error[swap-on] n2", "swapoff -a"),
        ),
        fault(
            ("Host set-up", "A flag of the API server names a missing file"),
            Scene::bare(),
            |scene| {
                scene.file += "apiServer: {args: {token-auth-file: /etc/kubernetes/pki/tokens.csv}}\n";
                scene.examination.missing.insert("/etc/kubernetes/pki/tokens.csv".into());
            },
            ("error[file-missing] n2", "apiServer.args.token-auth-file"),
        ),
    ]
}

fn of_disks_and_clocks() -> Vec<Fault> {
    let syncs = |what, time: u64, finding| {
        let inject = |scene: &mut Scene| scene.examination.sync_microseconds = vec![time, 900, time];
        fault(("Slow hosts", what), Scene::bare(), inject, (finding, "/var/lib/etcd on an SSD"))
    };
    let clock = |what, skew: i64, finding| {
        fault(("Clocks", what), Scene::bare(), |scene| scene.n2().clock_ms = skew, (finding, "NTP"))
    };
    vec![
        syncs("A sync takes 40 ms", 40_000, "warning[disk-slow] n2"),
        syncs("A sync takes 2 s", 2_000_000, "error[disk-slow] n2"),
        clock("One clock is 30 s ahead", 30_000, "warning[clock-skew] n2"),
        clock("One clock is 10 minutes behind", -600_000, "error[clock-skew] n2"),
        fault(
            ("Host set-up", "`etcd.dataDir` is on NFS"),
            Scene::bare(),
            |scene| {
                scene.file += "etcd: {dataDir: /data/etcd}\n";
                scene.disk("/data/etcd").kind = "nfs4".into();
            },
            ("warning[filesystem-unsuitable] n2", "a local disk at /data/etcd"),
        ),
        fault(
            ("Host set-up", "The kubelet's disk is 95% full"),
            Scene::bare(),
            |scene| scene.disk("/var/lib/kubelet").free_bytes = 5 * GIB,
            ("warning[disk-full] n2", "free space in /"),
        ),
        fault(
            ("Restore and quota", "A joiner's disk is too small for the database"),
            Scene::running(),
            |scene| {
                scene.each_etcd(|local| local.status.iter_mut().for_each(|status| status.db_size = GIB));
                scene.world.observed.etcd.hosts.insert(name("n2"), Default::default());
                scene.disk("/var/lib/etcd").free_bytes = GIB;
            },
            ("error[disk-full] n2", "2560 MiB"),
        ),
    ]
}

fn of_clusters() -> Vec<Fault> {
    vec![
        fault(
            ("Addresses", "DHCP has moved a member"),
            Scene::running(),
            |scene| scene.n2().addresses[0].network = "198.18.1.77/24".parse().unwrap(),
            ("error[address-drift] n2", "give it 198.18.1.12 back"),
        ),
        fault(
            ("Host names", "Two entries' logins are swapped"),
            Scene::bare(),
            |scene| (scene.host("n2").hostname, scene.host("n4").hostname) = ("n4".into(), "n2".into()),
            ("warning[hostname-mismatch] n2 n4", "`ssh.host`"),
        ),
        fault(
            ("Host names", "A new host has the name of a Node"),
            Scene::running(),
            |scene| {
                scene.world.wipe(&testing::host(4, &[]));
                let node = json!({"status": {"addresses": [{"type": "InternalIP", "address": "198.18.1.99"}]}});
                scene.world.observed.nodes.get_or_insert_default().insert(name("n4"), testing::object(node));
            },
            ("error[name-taken] n4", "quorate remove n4"),
        ),
        fault(
            ("Membership", "A listed host belongs to another etcd cluster"),
            Scene::running(),
            |scene| {
                let local = scene.world.observed.etcd.hosts.get_mut(&name("n2")).unwrap();
                local.data.iter_mut().for_each(|data| data.cluster_id = 99);
                (local.status, local.members, local.has_quorum, local.unit_active) = (None, None, false, true);
            },
            ("error[foreign-etcd-data] n2", "move the data away"),
        ),
        fault(
            ("Addresses", "etcd knows a member by another address"),
            Scene::running(),
            |scene| {
                let old = || vec![PeerUrl::reported_by_etcd("https://10.0.2.15:2380".into())];
                scene.each_etcd(|local| local.members.iter_mut().for_each(|members| members[1].peer_urls = old()));
            },
            ("error[peer-url-differs] n2", "quorate remove n2"),
        ),
        fault(
            ("Certificates", "A certificate has a week left"),
            Scene::running(),
            |scene| {
                let keys = &mut scene.world.contents.hosts.get_mut(&name("n2")).unwrap().keys;
                keys.issued.get_mut("apiserver").unwrap().not_after = 7 * DAY;
            },
            ("warning[certificate-expiring] n2", "quorate apply"),
        ),
        fault(
            ("Restore and quota", "The data is back, and the keys are not"),
            Scene::running(),
            |scene| scene.world.contents.hosts.values_mut().for_each(|host| host.keys.shared.clear()),
            ("error[keys-missing]", "restore /etc/kubernetes/pki"),
        ),
        fault(
            ("Endpoint", "IPVS would answer ARP for MetalLB's addresses"),
            Scene::bare(),
            |scene| {
                scene.file += "network: {kubeProxy: ipvs, strictArp: false}\n";
                scene.file += "addons: {metallb: {pools: {main: [198.18.1.200-198.18.1.220]}}}\n";
            },
            ("error[addon-conflict]", "network.strictArp"),
        ),
    ]
}

fn faults() -> Vec<Fault> {
    [of_systems(), of_disks_and_clocks(), of_clusters()].into_iter().flatten().collect()
}

#[test]
fn healthy_hosts_and_clusters_give_no_finding() {
    assert_eq!(Scene::bare().check(), []);
    assert_eq!(Scene::running().check(), []);
}

#[test]
fn each_fault_gives_its_code_host_and_fix() {
    let wrong = |Fault { what, finding, fix, scene, .. }: Fault| {
        let gist = |one: &Finding| {
            let hosts: String = one.at_fault().iter().map(|host| format!(" {host}")).collect();
            format!("{}[{}]{hosts}", one.label(), one.code.as_str())
        };
        let mut found = scene.check();
        // A member with another cluster's data is missed in its own.
        found.retain(|one| one.code.as_str() != "voter-down" || !finding.contains("foreign-etcd-data"));
        let is_right = matches!(&found[..], [only] if gist(only) == finding && only.fix.contains(fix));
        (!is_right).then(|| format!("{what}: {found:#?}"))
    };
    let wrong: Vec<String> = faults().into_iter().filter_map(wrong).collect();
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn the_manuals_table_is_these_faults() {
    let mut faults = faults();
    faults.sort_by_key(|fault| fault.kind);
    let row = |Fault { kind, what, finding, .. }: &Fault| {
        format!("| {kind} | {what} | `{}` |\n", finding.split(' ').next().unwrap())
    };
    let table = format!("---|\n{}\n", faults.iter().map(row).collect::<String>());
    let page = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/checks.md")).unwrap();
    assert!(page.contains(&table), "docs/checks.md should have:\n{table}");
}

#[test]
fn an_alarm_does_not_stop_the_run_that_raises_the_quota() {
    let mut scene = Scene::running();
    let alarm = || vec!["memberID:2 alarm:NOSPACE ".to_owned()];
    scene.each_etcd(|local| local.status.iter_mut().for_each(|status| status.errors = alarm()));
    let labels =
        |scene: &Scene| Vec::from_iter(scene.check().iter().map(|finding| (finding.label(), finding.code.as_str())));
    assert_eq!(labels(&scene), [("error", "etcd-space-alarm")]);
    scene.file += "etcd: {quota: 8Gi}\n";
    assert_eq!(labels(&scene), [("warning", "etcd-space-alarm")]);
}

#[test]
fn lost_datagrams_are_blamed_on_the_end_that_they_share() {
    use crate::check::datagrams::{Flow, findings, flows};
    let flows_in = |mut scene: Scene| {
        scene.file += "network: {plugin: flannel}\n";
        let Loaded { spec, origins } = scene.loaded();
        flows(&resolve(&spec, &origins, &scene.world.observed).cluster, &scene.world.observed)
    };
    assert_eq!(flows_in(Scene::running()), []);
    let fixes = |is_lost: fn(&Flow) -> bool| {
        let lost: Vec<Flow> = flows_in(Scene::bare()).into_iter().filter(is_lost).collect();
        Vec::from_iter(findings(&lost).iter().map(|finding| finding.fix.split(',').next().unwrap().to_owned()))
    };
    assert_eq!(fixes(|flow| flow.to == name("n2")), ["allow 8472/udp from the other nodes on n2"]);
    assert_eq!(fixes(|flow| flow.from == name("n4")), ["allow 8472/udp to the other nodes on n4"]);
}
