//! Failures that are known by a line of the component's own log. `doctor` and the waits of `apply` share them.

use quorate_model::base::log::Line;
use quorate_model::base::{Code, Finding, NodeName, log};

/// A program that gives up says why within this many seconds of its last line.
const LAST_WORDS: u64 = 30;
/// A fault that lasts is logged again at least this often.
const REPEATS_WITHIN: u64 = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// It exits, and will again until someone mends the cause.
    AlwaysExits,
    /// It exits or is stuck, though a later try may succeed.
    Stops,
    /// It keeps running, and keeps saying so.
    Lasts,
    /// The cause is in etcd.
    WaitsForEtcd,
    /// The cause is in the API servers.
    WaitsForApi,
}

#[derive(Debug)]
pub struct Signature {
    pub code: Code,
    /// Empty for any.
    components: &'static [&'static str],
    /// A line must have every part of one of these.
    marks: &'static [&'static [&'static str]],
    pub effect: Effect,
    cause: &'static str,
    /// `HOST` stands for the host's name.
    fix: &'static str,
}

/// Where several match, the first is nearest the root.
#[rustfmt::skip]
const SIGNATURES: &[Signature] = &[
    Signature {
        code: Code::FlagRejected, components: &[], effect: Effect::AlwaysExits,
        marks: &[&["unknown flag: "], &["flag provided but not defined"], &["invalid argument", "\" flag: "],
            &["invalid value", " for flag -"], &["unrecognized feature gate"], &["conflicting environment variable"]],
        cause: "it does not accept one of its flags",
        fix: "correct the flag that the log names, or take it away",
    },
    Signature {
        code: Code::CertificateKeyMismatch, components: &[], effect: Effect::AlwaysExits,
        marks: &[&["private key does not match public key"], &["private key type does not match"]],
        cause: "its certificate was made for another key",
        fix: "put back the key that belongs to the certificate, or issue the certificate again",
    },
    Signature {
        code: Code::PeerUrlMismatch, components: &["etcd"], effect: Effect::AlwaysExits,
        marks: &[&["resolved urls"], &["--initial-cluster has", "missing from"]],
        cause: "its member list and its own peer URL give HOST two different addresses",
        fix: "use one address for HOST in --initial-cluster and --initial-advertise-peer-urls, and listen where it \
              arrives; in kubespray these come from `ip` and `access_ip`",
    },
    Signature {
        code: Code::MemberRemoved, components: &["etcd"], effect: Effect::AlwaysExits,
        marks: &[&["the member has been permanently removed from the cluster"], &["data-dir used by this member must be removed"]],
        cause: "its member was removed from the cluster",
        fix: "join HOST again as a new member, with no data: `quorate apply` does that",
    },
    Signature {
        code: Code::MemberListMismatch, components: &["etcd"], effect: Effect::Stops,
        marks: &[&["member count is unequal"], &["error validating peerURLs"], &["has already been bootstrapped"],
            &["is out of range", "Was the raft log corrupted"]],
        cause: "it has no data, and the cluster does not expect it as a new member",
        fix: "remove the member of HOST, and join HOST again: `quorate apply` does that",
    },
    Signature {
        code: Code::AddressDrift, components: &[], effect: Effect::Stops,
        marks: &[&["listen tcp", "cannot assign requested address"]],
        cause: "it is set to listen on an address that HOST does not have",
        fix: "give HOST its address back, and keep DHCP from moving it",
    },
    Signature {
        code: Code::PortInUse, components: &[], effect: Effect::Stops,
        marks: &[&["listen tcp", "address already in use"]],
        cause: "another program has its port",
        fix: "stop that program; `ss -ltnp` on HOST names it",
    },
    Signature {
        code: Code::DiskFull, components: &[], effect: Effect::Stops,
        marks: &[&["no space left on device"]],
        cause: "its disk is full",
        fix: "free space on HOST",
    },
    Signature {
        code: Code::EtcdDataDamaged, components: &["etcd"], effect: Effect::AlwaysExits,
        marks: &[&["walpb: crc mismatch"], &["failed to find database snapshot file"], &["invalid freelist page"],
            &["freepages: failed"], &["failed to open database", "invalid database"], &["found data inconsistency"]],
        cause: "its data is damaged",
        fix: "if the other members have a quorum, run `quorate remove HOST` and apply; else restore a backup",
    },
    Signature {
        code: Code::SwapOn, components: &["kubelet"], effect: Effect::AlwaysExits,
        marks: &[&["unning with swap on is not supported"]],
        cause: "swap is on, and it is set to refuse that",
        fix: "turn swap off, in /etc/fstab too, or set `failSwapOn: false`",
    },
    Signature {
        code: Code::CgroupDriverDiffers, components: &["kubelet"], effect: Effect::Lasts,
        marks: &[&["is different from docker cgroup driver"], &["expected cgroupsPath to be of format"]],
        cause: "it and the container runtime use different cgroup drivers",
        fix: "set `cgroupDriver: systemd` for the kubelet, and `SystemdCgroup = true` for containerd",
    },
    Signature {
        code: Code::FileMissing, components: &[], effect: Effect::Stops,
        marks: &[&["command failed", "no such file or directory"], &["Error: ", "no such file or directory"],
            &["\"fatal\"", "no such file or directory"], &["Failed to load environment files"], &["Failed at step EXEC"]],
        cause: "a file that its settings name is missing",
        fix: "put the file back, or change the setting that names it",
    },
    Signature {
        code: Code::KubeletFileMissing, components: &["kubelet"], effect: Effect::Lasts,
        marks: &[&["andbox", "open /", "resolv", "no such file or directory"]],
        cause: "its resolver file is missing, so it starts no pod",
        fix: "put the file back, or point --resolv-conf or `resolvConf` at one that exists",
    },
    Signature {
        code: Code::SettingsRejected, components: &["kubelet", "containerd", "kube-proxy", "coredns"], effect: Effect::AlwaysExits,
        marks: &[&["failed to load kubelet config file"], &["failed to validate kubelet configuration"],
            &["failed to load TOML"], &["failed to unmarshal TOML"], &["Error during parsing"]],
        cause: "it does not accept its configuration",
        fix: "correct the setting that the log names",
    },
    Signature {
        code: Code::CertificateExpired, components: &[], effect: Effect::Stops,
        marks: &[&["certificate has expired or is not yet valid"], &["bootstrap client certificate", "expired"]],
        cause: "a certificate, its own or the other side's, is out of date",
        fix: "check the hosts' clocks, and renew the certificate",
    },
    Signature {
        code: Code::PeerCertificateRefused, components: &["etcd"], effect: Effect::Lasts,
        marks: &[&["rejected connection", "x509: certificate is valid for"], &["rejected connection", "does not match any of DNSNames"]],
        cause: "it refuses a peer whose certificate does not name the address that its connections come from",
        fix: "issue that peer's certificate with its source address, or route its traffic from the address that is \
              named. The quorum may hold now and be lost at the next restart",
    },
    Signature {
        code: Code::TwoEtcdClusters, components: &["etcd"], effect: Effect::Lasts,
        marks: &[&["cluster ID mismatch"]],
        cause: "it and one of its peers belong to different clusters",
        fix: "stop the member that does not belong, move its data away, and join its host again",
    },
    Signature {
        code: Code::PeersUnreachable, components: &["etcd"], effect: Effect::Stops,
        marks: &[&["cannot fetch cluster info from peer urls"]],
        cause: "it is joining, and no member answers it",
        fix: "open 2380/tcp both ways, and check that its peer certificate names the address that it dials from",
    },
    Signature {
        code: Code::SnapshotInterrupted, components: &["etcd"], effect: Effect::Lasts,
        marks: &[&["failed to save incoming database snapshot"], &["failed to send database snapshot"]],
        cause: "the transfer of its database breaks off, and starts from zero each time",
        fix: "mend the link: a gap of 5 s ends a transfer. A defragmented database is sent sooner",
    },
    Signature {
        code: Code::VirtualIpDeadlock, components: &["kube-vip"], effect: Effect::Lasts,
        marks: &[&["leases.coordination.k8s.io", "is forbidden", "kubernetes-admin"]],
        cause: "its admin.conf has no rights yet, and kubeadm would grant them through the virtual IP",
        fix: "on HOST, mount super-admin.conf in kube-vip's manifest until the cluster is up",
    },
    Signature {
        code: Code::ResolverLoop, components: &["coredns", "node-cache"], effect: Effect::AlwaysExits,
        marks: &[&["plugin/loop: Loop"]],
        cause: "it forwards queries to itself, since its node's resolver file names a loopback server",
        fix: "point the kubelet's `resolvConf` on HOST at a file with the real name servers",
    },
    Signature {
        code: Code::RuntimeUnreachable, components: &["kubelet"], effect: Effect::Stops,
        marks: &[&["unknown service runtime.v1"], &["validate CRI v1 runtime API"]],
        cause: "it cannot use the container runtime",
        fix: "start the runtime; in containerd's configuration, take `cri` out of `disabled_plugins`",
    },
    Signature {
        code: Code::EtcdUnreachable, components: &["kube-apiserver"], effect: Effect::WaitsForEtcd,
        marks: &[&["Error creating leases"], &["createTransport failed to connect", ":2379"], &["etcd-client", "DeadlineExceeded"],
            &["etcdserver: request timed out"], &["etcdserver: no leader"], &["rpc not supported for learner"]],
        cause: "etcd does not answer it",
        fix: "see `quorate logs HOST etcd`, and check --etcd-servers and the certificate that it has for etcd",
    },
    Signature {
        code: Code::ApiUnreachable, components: &["kube-controller-manager", "kube-scheduler", "kube-vip"], effect: Effect::WaitsForApi,
        marks: &[&["leaderelection lost"], &["Leaderelection lost"], &["failed to wait for apiserver being healthy"]],
        cause: "it has lost the API server",
        fix: "see `quorate logs HOST kube-apiserver`",
    },
];

/// A signature, and the line that shows it.
#[derive(Debug)]
pub struct Recognised {
    pub signature: &'static Signature,
    pub quote: String,
}

impl Recognised {
    pub fn cause(&self, host: &NodeName) -> String {
        self.signature.cause.replace("HOST", host.as_str())
    }

    pub fn fix(&self, host: &NodeName) -> String {
        self.signature.fix.replace("HOST", host.as_str())
    }

    /// `state` is what the component does, as in "etcd on n1 keeps exiting".
    pub fn finding(&self, host: &NodeName, state: &str) -> Finding {
        let finding = self.signature.code.error(format!("{state}: {}", self.cause(host)), self.fix(host));
        finding.on(host).detail(format!("| {}", self.quote))
    }
}

/// The end of the last run that has ended, and all that has been logged since. Earlier runs may have had other faults.
pub fn last_words(log: &[Line], is_running: bool) -> &[Line] {
    let start_of = |log: &[Line]| log.iter().rposition(|line| line.first).unwrap_or(0);
    let ended = if is_running { &log[..start_of(log)] } else { log };
    let oldest = ended.last().or(log.last()).map_or(0, |line| line.age) + LAST_WORDS;
    let run = &log[start_of(ended)..];
    &run[run.iter().position(|line| line.age <= oldest).unwrap_or(run.len())..]
}

/// What a component that runs has logged just now.
pub fn just_now(log: &[Line]) -> &[Line] {
    let run = &log[log.iter().rposition(|line| line.first).unwrap_or(0)..];
    &run[run.iter().position(|line| line.age <= REPEATS_WITHIN).unwrap_or(run.len())..]
}

pub fn recognise(component: &str, lines: &[Line]) -> Option<Recognised> {
    find(component, lines, |_| true)
}

/// A fault that a running component still reports.
pub fn lasting(component: &str, log: &[Line]) -> Option<Recognised> {
    find(component, just_now(log), |signature| signature.effect == Effect::Lasts)
}

fn find(component: &str, lines: &[Line], is_wanted: fn(&Signature) -> bool) -> Option<Recognised> {
    let applies = |signature: &&Signature| signature.components.is_empty() || signature.components.contains(&component);
    SIGNATURES.iter().filter(applies).filter(|signature| is_wanted(signature)).find_map(|signature| {
        // Pages of usage are indented.
        let mut said = lines.iter().rev().filter(|line| !line.text.starts_with([' ', '\t']));
        let line =
            said.find(|line| signature.marks.iter().any(|parts| parts.iter().all(|part| line.text.contains(part))))?;
        Some(Recognised { signature, quote: log::quote(&line.text) })
    })
}
