//! The distribution, the kernel, cgroups, memory and swap.

use quorate_model::base::{Code, Finding, Role, Version, list};
use quorate_model::cluster::releases;
use quorate_model::observed::{Absence, Kubelet};
use quorate_model::spec::{KubeProxy, Plugin, SwapPolicy};

use super::subject::Subject;

const MIB: u64 = 1 << 20;
/// A machine of 2 GiB, or of 1 GiB, shows less.
const CONTROL_PLANE_MEMORY: u64 = 1700 * MIB;
const OTHER_MEMORY: u64 = 700 * MIB;
/// The oldest release of each that has a kernel and a systemd for today's Kubernetes.
const OLDEST_RELEASES: [(&str, u32); 7] =
    [("amzn", 2023), ("centos", 8), ("debian", 11), ("ol", 8), ("rhel", 8), ("sles", 15), ("ubuntu", 20)];
/// That of RHEL 8.
const OLDEST_KERNEL: (u32, u32) = (4, 18);
const NFTABLES_KERNEL: (u32, u32) = (5, 13);
const CGROUP_V1_DEPRECATED: Version = Version::new(1, 35, 0);

pub fn findings(subject: &Subject) -> Vec<Finding> {
    let mut findings: Vec<Finding> = [distribution, memory, cpus].iter().filter_map(|check| check(subject)).collect();
    if subject.host.is_node() {
        findings.extend(
            [kernel, controllers, cgroup_version, cgroup_driver, swap].iter().filter_map(|check| check(subject)),
        );
        findings.extend(modules(subject));
        findings.extend(tools(subject));
        findings.extend(later_failures(subject));
    }
    findings
}

fn distribution(Subject { name, facts, .. }: &Subject) -> Option<Finding> {
    let (id, oldest) = OLDEST_RELEASES.into_iter().find(|(id, _)| *id == facts.system.distribution)?;
    let release: u32 = facts.system.release.split('.').next()?.parse().ok()?;
    let message = format!("{name} runs {}, which is too old for today's Kubernetes and containerd", facts.os);
    (release < oldest)
        .then(|| Code::DistributionOld.warning(message, format!("install {id} {oldest} or later")).on(name))
}

fn memory(Subject { name, host, facts, .. }: &Subject) -> Option<Finding> {
    let (least, role, fix) = match host.has(Role::ControlPlane) {
        true => (CONTROL_PLANE_MEMORY, "a control plane", "give it at least 2 GiB"),
        false => (OTHER_MEMORY, "any role", "give it at least 1 GiB"),
    };
    let message = format!("{name} has {} MiB of memory, which is little for {role}", facts.memory_bytes / MIB);
    (facts.memory_bytes < least).then(|| Code::MemoryLow.warning(message, fix).on(name))
}

fn cpus(Subject { name, host, facts, .. }: &Subject) -> Option<Finding> {
    let message = format!("{name} has one CPU, and a control plane's own pods ask for most of one");
    (host.has(Role::ControlPlane) && facts.cpus < 2)
        .then(|| Code::CpusFew.warning(message, "give it at least 2 CPUs").on(name))
}

pub fn kernel_release(kernel: &str) -> Option<(u32, u32)> {
    let mut numbers = kernel.split(|c: char| !c.is_ascii_digit()).map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}

fn kernel(Subject { name, facts, cluster, .. }: &Subject) -> Option<Finding> {
    let release = kernel_release(&facts.kernel)?;
    let runs = format!("{name} runs Linux {} ({})", facts.kernel, facts.os);
    if cluster.settings.kube_proxy == KubeProxy::Nftables && release < NFTABLES_KERNEL {
        let message = format!("{runs}, and kube-proxy's nftables mode needs 5.13");
        return Some(
            Code::KernelOld.error(message, "set `network.kubeProxy: iptables`, or update the kernel").on(name),
        );
    }
    let message = format!("{runs}, which Kubernetes no longer supports");
    (release < OLDEST_KERNEL).then(|| Code::KernelOld.warning(message, "update the kernel to 5.10 or later").on(name))
}

fn controllers(subject: &Subject) -> Option<Finding> {
    let missing = &subject.facts.system.missing_cgroups;
    let message =
        format!("{} has no {} cgroup, and the kubelet does not start without that", subject.name, list(missing));
    let fix = if subject.host.platform.owns_kernel {
        let options: Vec<String> = missing.iter().map(|name| format!("cgroup_enable={name}")).collect();
        format!("boot it with `{}`; on a Raspberry Pi that goes in /boot/firmware/cmdline.txt", options.join(" "))
    } else {
        format!("have the machine that holds this container delegate {} to it", list(missing))
    };
    (!missing.is_empty()).then(|| subject.blame(Code::CgroupMissing.error(message, fix), subject.becomes_node()))
}

fn cgroup_version(subject: &Subject) -> Option<Finding> {
    let Subject { name, host, cluster, .. } = subject;
    let (kubernetes, fix) = (cluster.goal().kubernetes, "boot it with `systemd.unified_cgroup_hierarchy=1`");
    if host.platform.cgroup_v2 {
        return None;
    }
    if subject.kubelet_setting("failCgroupV1").is_some_and(|value| value == true) {
        let place = subject.origins.describe("kubelet.config.failCgroupV1");
        let message = format!("{name} uses cgroup v1, and {place} makes the kubelet refuse that");
        return Some(subject.blame(Code::CgroupV1.error(message, fix), subject.kubelet_gets("failCgroupV1")));
    }
    // Nobody has chosen this version, and its kubelet would run here only if it were told to put up with it.
    let is_default = subject.observed.running().is_none()
        && subject.observed.restored.is_none()
        && !subject.cluster.settings.given.has("kubernetes.version");
    if is_default
        && host.is_node()
        && kubernetes >= CGROUP_V1_DEPRECATED
        && subject.kubelet_setting("failCgroupV1").is_none()
    {
        let newest = releases::newest_for_cgroup_v1();
        let message = format!("{name} uses cgroup v1, which the default Kubernetes, {kubernetes}, does not support");
        let fix = format!("{fix}; or write `kubernetes.version: {newest}`, the newest that does");
        return Some(Code::CgroupV1.error(message, fix).on(name));
    }
    let message = format!("{name} uses cgroup v1, which Kubernetes {kubernetes} has deprecated");
    (kubernetes >= CGROUP_V1_DEPRECATED).then(|| Code::CgroupV1.warning(message, fix).on(name))
}

fn cgroup_driver(subject: &Subject) -> Option<Finding> {
    let Subject { name, facts, cluster, .. } = subject;
    let (versions, installed) = (&cluster.settings.versions, facts.installation.runtime.as_ref());
    let containerd = installed.and_then(|runtime| runtime.version).unwrap_or(versions.containerd);
    // With these, the kubelet asks the runtime and ignores its own setting.
    if (containerd.major >= 2 && versions.kubernetes.minor >= 31) || installed.is_some_and(|it| it.name != "containerd")
    {
        return None;
    }
    let (kubelet, runtime) = match (subject.becomes_node(), installed) {
        (true, None) => (Some("systemd"), Some("systemd")),
        // Adoption judges a runtime that a joiner brings.
        (true, Some(_)) if cluster.settings.adopted_from.is_some() => return None,
        (_, runtime) => (
            facts.installation.kubelet.as_ref().and_then(|kubelet| kubelet.setting("cgroup-driver", "/cgroupDriver")),
            runtime.and_then(|runtime| runtime.cgroup_driver.as_deref()),
        ),
    };
    let written = subject.kubelet_setting("cgroupDriver").and_then(|value| value.as_str());
    let (kubelet, runtime) = (written.or(kubelet)?, runtime?);
    let message = format!("on {name}, the kubelet's cgroup driver is {kubelet} and containerd's is {runtime}");
    let fix = match runtime {
        "systemd" => "set `kubelet.config.cgroupDriver: systemd`",
        _ => "set `SystemdCgroup = true` in /etc/containerd/config.toml, and restart containerd",
    };
    let is_ahead = written.is_some() && subject.kubelet_gets("cgroupDriver");
    (kubelet != runtime).then(|| subject.blame(Code::CgroupDriverDiffers.error(message, fix), is_ahead))
}

/// Quorate's kubelets run with swap, unless the file says otherwise. A file that says what to do with swap gets no warning.
fn swap(subject: &Subject) -> Option<Finding> {
    let (name, system) = (subject.name, &subject.facts.system);
    let written = subject.kubelet_setting("failSwapOn").and_then(|value| value.as_bool());
    let refuses = written.or_else(|| inherits_refusal_of_swap(subject).then_some(true));
    let policy = subject.cluster.settings.host_policy.swap;
    let is_accepted =
        refuses.map_or(policy.is_some() || subject.kubelet_setting("memorySwap").is_some(), |refuses| !refuses);
    if is_accepted || policy == Some(SwapPolicy::Disable) {
        return None;
    }
    let harm = match (written, refuses) {
        (Some(_), _) => format!("{} stops the kubelet", subject.origins.describe("kubelet.config.failSwapOn")),
        (None, Some(_)) => "this cluster's kubelets do not start with swap".to_owned(),
        (None, None) => "the cluster's programs and secrets can be paged out to it".to_owned(),
    };
    let at_boot = format!("take swap out of {}", list(&system.swap_at_boot));
    let finding = match (system.swap.is_empty(), system.swap_at_boot.is_empty()) {
        (true, true) => return None,
        (true, false) => {
            Code::SwapReturns.error(format!("swap is off on {name} until it reboots, and then {harm}"), at_boot)
        }
        (false, once) => {
            let fix = if once { "run `swapoff -a`".to_owned() } else { format!("run `swapoff -a`, and {at_boot}") };
            Code::SwapOn.error(format!("{name} has swap on ({}), and {harm}", list(&system.swap)), fix)
        }
    };
    let finding = Finding { fix: finding.fix + "; or set `hostPolicy.swap: disable`", ..finding };
    Some(subject.blame(finding, refuses.is_some() && subject.kubelet_gets("failSwapOn")))
}

/// Another tool's kubelets refuse swap unless they are told otherwise, and a joiner gets their configuration.
fn inherits_refusal_of_swap(Subject { facts, cluster, observed, .. }: &Subject) -> bool {
    let mut kubelets =
        [*facts].into_iter().chain(observed.facts.values()).flat_map(|facts| &facts.installation.kubelet);
    let refuses = |kubelet: &Kubelet| match kubelet.flags.get("fail-swap-on") {
        Some(flag) => flag != "false",
        None => kubelet.config.get("failSwapOn").is_none_or(|field| field != false),
    };
    cluster.settings.adopted_from.is_some() && kubelets.find(|kubelet| !kubelet.config.is_empty()).is_some_and(refuses)
}

fn modules(subject: &Subject) -> Vec<Finding> {
    let Subject { name, facts, cluster, .. } = subject;
    let (plugin, proxy) = (cluster.settings.plugin, cluster.settings.kube_proxy);
    let finding = |(module, absence): (&String, &Absence)| {
        let (user, otherwise) = match module.as_str() {
            "overlay" => ("containerd", ""),
            "br_netfilter" | "nf_conntrack" | "veth" => ("the pod network", ""),
            "bridge" if matches!(plugin, Plugin::Direct | Plugin::Flannel) => ("the pod network", ""),
            "vxlan" if cluster.has_tunnels() || !matches!(plugin, Plugin::Direct | Plugin::None) => {
                ("the pod network's tunnel", "")
            }
            "nf_tables" if plugin == Plugin::Direct => ("the pod network", ""),
            "nf_tables" if proxy == KubeProxy::Nftables => ("kube-proxy", "; or set `network.kubeProxy: iptables`"),
            "ip_vs_rr" if facts.system.missing_modules.contains_key("ip_vs") => return None,
            "ip_vs" | "ip_vs_rr" if proxy == KubeProxy::Ipvs => {
                ("kube-proxy", "; or set `network.kubeProxy: nftables`")
            }
            _ => return None,
        };
        let fix = match absence {
            Absence::NotInstalled => "install the distribution's extra modules, or a kernel that has it".to_owned(),
            Absence::KernelReplaced => "reboot: the running kernel's modules are no longer installed".to_owned(),
            Absence::Forbidden(place) => format!("allow it: {place} forbids loading it"),
            Absence::NotLoaded => format!("run `modprobe {module}` on the machine that holds this container"),
        };
        let message = format!("{name} cannot load the kernel module {module}, which {user} needs");
        // A chart's values may choose a way without a tunnel.
        let is_certain = plugin == Plugin::Direct && module != "overlay" || module != "vxlan" && subject.becomes_node();
        Some(subject.blame(Code::KernelModuleMissing.error(message, fix + otherwise), is_certain))
    };
    facts.system.missing_modules.iter().filter_map(finding).collect()
}

/// What lets a node come up, and breaks it afterwards.
fn later_failures(subject: &Subject) -> Vec<Finding> {
    let (name, system) = (subject.name, &subject.facts.system);
    let of_service = |service: &String| {
        match service.as_str() {
        "fapolicyd" => Code::ServiceHostile.error(
            format!("fapolicyd on {name} lets no program run that its package manager does not know"),
            "allow /usr/local/bin, /opt/cni/bin, /var/lib/quorate, /run/containerd and containers' programs in its rules and waive this, or disable it",
        ),
        _ => Code::ServiceHostile.error(
            format!("{service} on {name} adds routing rules that take pods' traffic away"),
            format!("run `systemctl disable --now {service}.service {service}.timer`, and reboot"),
        ),
    }
    };
    let is_theirs = subject
        .observed
        .adoption
        .as_ref()
        .is_some_and(|all| all.hosts.get(name).is_some_and(|host| host.has_their_runtime()));
    let runc = system.earlier_runc.iter().filter(|_| !is_theirs).map(|path| {
        Code::RuncShadowed.error(
            format!("containerd on {name} would run {path}, which no upgrade replaces"),
            format!("remove {path}"),
        )
    });
    let userland = system.has_32_bit_userland.then(|| {
        Code::Userland32Bit.error(
            format!("{name} has a 64-bit kernel, and 32-bit programs"),
            "install the 64-bit edition of its system",
        )
    });
    let all = system.hostile_services.iter().map(of_service).chain(runc).chain(userland);
    all.map(|finding| subject.blame(finding, subject.becomes_node())).collect()
}

fn tools(subject: &Subject) -> Vec<Finding> {
    let (name, tools, mut findings) = (subject.name, &subject.facts.tools, Vec::new());
    if subject.cluster.settings.plugin == Plugin::Direct && !tools.contains("nft") {
        let message = format!("{name} has no nft, with which the direct pod network enforces NetworkPolicy");
        findings.push(Code::ToolMissing.error(message, "install the nftables package").on(name));
    }
    if !tools.contains("mount") {
        let message = format!("{name} has no mount command, with which the kubelet gives pods their volumes");
        let finding = Code::ToolMissing.error(message, "install the mount or util-linux package");
        findings.push(subject.blame(finding, subject.becomes_node()));
    }
    findings
}
