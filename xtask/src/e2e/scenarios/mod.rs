//! The list of scenarios. Each starts on bare hosts.

mod access;
mod account;
pub mod addons;
mod adopt;
mod adopt_layouts;
mod adopt_settings;
mod backups;
pub mod build;
mod bundle;
mod calico;
mod disasters;
pub mod doctor;
mod doctor_kubeadm;
mod doctor_waits;
mod drains;
mod endpoint;
mod expiry;
mod extras;
mod families;
mod faults;
mod grow;
mod hardened;
mod host_policy;
mod interrupted;
mod join_faults;
mod kube_vip;
mod kubespray;
mod large_database;
mod leaving;
mod losses;
mod machine;
mod moves;
mod pod_network;
mod policies;
mod power;
mod probes;
mod production;
mod reconfigure;
mod recover;
mod registry;
mod rejected;
mod released;
mod rescue;
mod reset;
mod resumed;
mod rolling;
mod shipping;
mod shrink;
mod soak;
mod trust;
mod truthful;
mod upgrade;
mod upgrade_stages;
mod virtual_ip;

use anyhow::Result;

use super::world::World;
use crate::lab::Host;
use crate::prepare::{DEFAULT_VERSION, OLD_VERSION, VERSIONS};

const N1: Host = Host(1);
const N2: Host = Host(2);
const N3: Host = Host(3);
const N4: Host = Host(4);
const N5: Host = Host(5);
const N6: Host = Host(6);

pub struct Scenario {
    pub name: &'static str,
    pub hosts: u8,
    pub version: &'static str,
    /// Whether it runs without `--all`.
    pub by_default: bool,
    pub about: &'static str,
    pub run: Body,
}

type Body = fn(&mut World) -> Result<()>;

const fn core(name: &'static str, hosts: u8, run: Body, about: &'static str) -> Scenario {
    Scenario { name, hosts, version: DEFAULT_VERSION, by_default: true, about, run }
}

const fn extra(name: &'static str, hosts: u8, run: Body, about: &'static str) -> Scenario {
    Scenario { by_default: false, ..core(name, hosts, run, about) }
}

const fn minor(name: &'static str, version: &'static str) -> Scenario {
    Scenario { version, ..extra(name, 1, build::minor, "A cluster of this version works, and its kubeadm reads it") }
}

pub const SCENARIOS: &[Scenario] = &[
    core("ssh", 2, access::ssh, "Users, sudo, ports, jump hosts and agents work; each failure has its own message"),
    core("single-host", 1, build::single_host, "One host with all roles works, is reset, and is built again"),
    extra("ha", 6, build::highly_available, "3 + 3 hosts work, need no second change, and survive power cuts"),
    extra("killed", 3, interrupted::killed, "Two runs at once, then runs killed at random, end in one cluster"),
    core("probes", 2, probes::refusals, "Blocked ports, wrong addresses and black holes are refused within 10 s"),
    extra("faults", 4, faults::bare_hosts, "`check` names each injected fault, beside what kubeadm's preflight says"),
    extra("check-running", 3, faults::running_clusters, "`check` is silent on healthy clusters, and names faults"),
    extra("check-kubeadm", 3, faults::kubeadm_clusters, "`check` is silent on kubeadm's healthy clusters"),
    extra("grow", 5, grow::one_three_five_three, "1 to 3 to 5 to 3 control planes loses no write"),
    core("dead-second-voter", 2, join_faults::after_promotion, "The second voter loses power right after promotion"),
    extra("recover-partition", 2, recover::partition, "The leader of two is cut off and dies; no write is lost"),
    extra("each-plane-off", 4, power::each_plane_off, "Writes go on with each control plane off in turn"),
    extra("init", 1, build::init_then_apply, "The file that `init` writes builds a cluster"),
    extra("external-etcd", 4, build::external_etcd, "etcd on hosts of its own, through sudo with a password"),
    extra("bundle", 1, bundle::builds_alone, "A bundle resumes, names its damaged files, and builds a cluster alone"),
    extra(
        "cargo-install",
        1,
        shipping::cargo_install,
        "What `cargo install` gives, from git and from a package, works",
    ),
    extra("release", 2, shipping::release, "A release's files work, and amd64 and arm64 hosts each get their own"),
    extra("virtual-machine", 0, machine::install_and_reboot, "Debian 13 in qemu is installed, and really reboots"),
    extra("mirror", 1, build::from_mirror, "Programs are downloaded, verified and cached"),
    extra("registry", 2, registry::changes, "A running cluster moves from one repository to a mirror"),
    extra("adopt-registry", 2, registry::adopted, "A joiner gets the mirror, CA, login and proxy of kubeadm's node"),
    extra("dual-stack", 2, families::dual_stack, "Both families, a private registry, a proxy, and a host with ufw"),
    extra("firewalld", 2, host_policy::firewalld, "A host with firewalld, NetworkManager and systemd-resolved"),
    extra("ipv6-only", 2, families::ipv6_only, "Hosts without IPv4 run a cluster"),
    extra("reconfigure", 1, reconfigure::settings, "Changed settings are rolled out, and bad flags taken back"),
    extra("production", 1, production::production, "Own CAs, encryption, audit, OIDC, files and saved plans work"),
    extra("rolling", 3, rolling::rolling, "Flags and encryption roll through three servers, and no request fails"),
    extra("adopt-settings", 1, adopt_settings::carried_and_changed, "kubeadm's settings are carried, and then changed"),
    extra("certificates", 1, reconfigure::certificates, "The kubelet rotates its certificate, and apply renews others"),
    extra(
        "join-diagnosed",
        2,
        join_faults::diagnosed,
        "A learner that cannot start, is refused or is cut off is named so",
    ),
    extra("virtual-ip", 3, virtual_ip::faults, "The virtual IP moves under each fault, and never has two holders"),
    extra("endpoint", 2, endpoint::moves, "The endpoint moves between HAProxy, a virtual IP and a DNS name"),
    extra("kube-vip", 3, kube_vip::first_install, "kube-vip holds the address at once, for Services and by BGP too"),
    extra(
        "doctor",
        3,
        doctor::own_cluster,
        "doctor, status and logs on a healthy cluster, and on one fault after another",
    ),
    extra(
        "doctor-kubeadm",
        3,
        doctor_kubeadm::kubeadm,
        "doctor HOST on kubeadm's and kubespray's clusters, well and broken",
    ),
    extra(
        "doctor-waits",
        2,
        doctor_waits::stalls,
        "A stall, and faults of the virtual IP, an add-on, the MTU and the quota",
    ),
    core("incident-first", 2, adopt::first_incident, "kubeadm on a second network grows; a missing file is named"),
    Scenario {
        version: VERSIONS[0],
        ..core("incident-second", 2, adopt::second_incident, "kubeadm 1.29 grows over a slow link to another subnet")
    },
    extra("adopt-highly-available", 3, adopt::highly_available, "One kubeadm control plane becomes three"),
    Scenario {
        version: VERSIONS[4],
        ..extra("adopt-kubeadm-again", 3, adopt::kubeadm_again, "kubeadm upgrades and joins what Quorate has grown")
    },
    extra("adopt-kubespray", 4, adopt_layouts::kubespray, "A cluster in kubespray's layout is adopted and grown"),
    extra("adopt-outside-etcd", 3, adopt_layouts::outside_etcd, "kubeadm with the operator's own etcd gains a server"),
    extra("gain-role", 3, grow::gain_roles, "Workers become etcd members, and one a control plane"),
    extra("dead-worker", 3, shrink::dead_worker, "A dead worker stops no run, and can be removed"),
    extra("replace", 3, shrink::replace, "A wiped host is replaced; a dead one is removed, but not a needed one"),
    extra("join-interrupted", 3, interrupted::join, "Ctrl-C and kill -9 in a join, and another tool's learner"),
    extra("join-power-loss", 2, join_faults::power_loss, "The joiner loses power at each step"),
    extra("join-link-loss", 2, join_faults::link_loss, "The joiner loses its link at each step"),
    extra("slow-join", 2, large_database::slow_join, "160 MB joins over 8 Mbit/s, with a true percentage"),
    extra("defragment", 2, large_database::defragment, "A mostly empty database is defragmented before a join"),
    extra("recover-majority", 3, recover::majority, "Two of three die, and come back after `recover`"),
    extra("incident-first-rescue", 2, rescue::pods::first_incident, "kubeadm's cluster, killed by a join, is rescued"),
    Scenario {
        version: OLD_VERSION,
        ..extra("rescue-old", 2, rescue::pods::old, "kubeadm 1.25 with etcd 3.4 is rescued, and `apply` refuses it")
    },
    extra("rescue-units", 3, rescue::units::units, "etcd in kubespray's layout, and in Debian's unit, is rescued"),
    extra("recover-ghost", 1, recover::ghost_voter, "A voter that never started is taken out"),
    core("addons", 1, addons::in_order, "Charts install in order past a slow webhook and a kill; a stuck one is named"),
    extra("incident-fourth", 4, addons::fourth_incident, "The virtual IP comes up, and Cilium is installed without it"),
    extra("upstream-addons", 2, addons::upstream, "Real flannel joins two subnets, and real MetalLB answers outside"),
    extra("backups", 2, backups::backups, "Backups by hand, to a folder and to S3; restores; a full database"),
    extra(
        "extras",
        2,
        extras::extras,
        "Runtimes, files, hooks, drift, drains, kube-proxy's mode and the latest backup",
    ),
    extra(
        "moves",
        4,
        moves::addresses,
        "One host, the only control plane and all hosts change their address; a role goes",
    ),
    extra("hardened", 1, hardened::audited, "A default cluster passes an audit, and one setting hardens kubeadm's"),
    extra("all-keys", 3, hardened::all_keys, "Every key is replaced under load, and the old ones are refused"),
    extra("neglect", 3, hardened::neglect, "Renewals, defragmenting, a small disk and image collection, unattended"),
    extra("expiry", 2, expiry::expiry, "Certificates renew themselves, come back from expiry, and get new CAs"),
    extra("reboot", 3, upgrade::reboot, "Reboots, defragmenting, renewal and new CAs keep three hosts serving"),
    Scenario {
        version: VERSIONS[3],
        ..extra("upgrade", 5, upgrade::two_minors, "1.32 to 1.34, killed once, loses no write")
    },
    Scenario {
        version: VERSIONS[4],
        ..extra("roll-back", 1, upgrade::roll_back, "A finished upgrade is undone from its backup")
    },
    Scenario {
        version: VERSIONS[4],
        ..core("upgrade-adopted", 2, upgrade::adopted, "kubeadm's cluster goes from 1.33 to 1.34")
    },
    Scenario {
        version: VERSIONS[0],
        ..extra("upgrade-adopted-etcd", 3, upgrade::adopted_etcd, "kubeadm's etcd goes from 3.4 to 3.5")
    },
    Scenario {
        version: VERSIONS[0],
        ..extra("upgrade-far", 2, upgrade_stages::five_minors, "One apply takes kubeadm's 1.29 to 1.34, killed once")
    },
    extra(
        "upgrade-runtime",
        3,
        upgrade_stages::own_runtime,
        "etcd goes from 3.5 to 3.7 and containerd from 1.7 to 2.3, killed once",
    ),
    extra("upgrade-adopted-runtime", 3, upgrade_stages::adopted_runtime, "The same on kubeadm's cluster"),
    extra(
        "other-subnet",
        3,
        pod_network::other_subnet,
        "A node behind a router joins through a tunnel; rules come back",
    ),
    extra(
        "cloud-network",
        3,
        pod_network::cloud,
        "Pods work past a source check and at a /32; a broken network fails the run",
    ),
    core("policies", 2, policies::fail_closed, "NetworkPolicy holds, and fails closed"),
    extra(
        "policy-matrix",
        2,
        policies::beside_kube_router,
        "49 cases of NetworkPolicy agree with kube-router, in both families",
    ),
    extra("calico", 3, calico::calico, "Real Calico carries traffic and enforces a policy, and metrics-server answers"),
    extra("rejected", 1, rejected::settings, "The programs' own answers refuse bad settings, with nothing changed"),
    core("restore-three", 3, resumed::restore_three, "Three members are founded, backed up and restored"),
    extra("etcd-renewal", 2, expiry::etcd_host, "A host with only etcd renews its certificates by itself"),
    extra(
        "lying-worker",
        2,
        trust::lying_worker,
        "Nothing that a worker forges changes another host, or gets it a key",
    ),
    core("addon-losses", 1, losses::addons, "Add-ons delete data only with --confirm, and omitted fields are named"),
    extra("leaving", 2, leaving::backups_and_data, "Schedules keep their fields; a leaving host's backups move"),
    extra("drains", 3, drains::drains, "Returning pods, slow budgets, dead kubelets and pods without a controller"),
    Scenario {
        version: VERSIONS[4],
        ..extra("truthful", 2, truthful::reports, "Dead Services and a half-done upgrade are named; a flaky API is not")
    },
    extra("fencing", 4, disasters::fencing, "Members that a recovery dropped never serve as a second cluster"),
    extra("planes-lost", 3, disasters::planes_lost, "A backup makes a copy, and then gives a live worker a new plane"),
    extra("true-account", 3, account::true_account, "Unsafe restores and resets are refused, and damage is named"),
    extra("restore-killed", 3, resumed::restore_in_place, "A restore in place is killed at each kind of step"),
    extra("refound-killed", 4, resumed::restore_on_blank_hosts, "A restore on blank hosts is killed likewise"),
    extra("recover-killed", 2, resumed::recover, "A recovery is killed likewise"),
    extra("rotation-killed", 2, resumed::rotate_ca, "Each phase of a rotation of the CAs is killed likewise"),
    extra("soak", 4, soak::soak, "An hour of random jobs and faults under a writer loses no write"),
    extra("released", 4, released::carries_on, "The first release's cluster converges, and its backup restores"),
    core("kubespray", 6, kubespray::second_card, "An inventory whose `access_ip` is a second card"),
    extra("kubespray-nat", 6, kubespray::nat, "An inventory whose `access_ip` is a 1:1 NAT address"),
    minor("kubernetes-1.29", VERSIONS[0]),
    minor("kubernetes-1.30", VERSIONS[1]),
    minor("kubernetes-1.31", VERSIONS[2]),
    minor("kubernetes-1.32", VERSIONS[3]),
    minor("kubernetes-1.33", VERSIONS[4]),
];
