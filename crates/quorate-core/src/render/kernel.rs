//! Kernel modules and sysctls.

use std::collections::BTreeMap;

use super::file;
use crate::cluster::{Cluster, Host};
use crate::file::File;
use crate::rpc::host::PrepareKernel;
use crate::spec::KubeProxy;

/// The files that last over a reboot, and the same settings for the running kernel.
pub fn kernel(cluster: &Cluster, host: &Host) -> (Vec<File>, PrepareKernel) {
    if !host.is_node() {
        return Default::default();
    }
    let mut modules = Vec::new();
    let mut sysctls = vec![("net.ipv4.ip_forward", "1"), ("net.bridge.bridge-nf-call-iptables", "1")];
    if cluster.settings.pods.addr().is_ipv6() {
        sysctls.extend([("net.ipv6.conf.all.forwarding", "1"), ("net.bridge.bridge-nf-call-ip6tables", "1")]);
    }
    if host.platform.owns_kernel {
        modules.extend(["overlay", "br_netfilter", "nf_conntrack"]);
        if cluster.settings.kube_proxy == KubeProxy::Ipvs {
            modules.extend(["ip_vs", "ip_vs_rr", "ip_vs_wrr", "ip_vs_sh"]);
        }
        // The kubelet sets these itself, or with `protectKernelDefaults` refuses to start without them.
        sysctls.extend([("vm.overcommit_memory", "1"), ("kernel.panic", "10"), ("kernel.panic_on_oops", "1")]);
    }
    let modules: Vec<String> = modules.into_iter().map(str::to_owned).collect();
    let sysctls: BTreeMap<String, String> =
        sysctls.into_iter().map(|(key, value)| (key.into(), value.into())).collect();

    let mut files = Vec::new();
    if !modules.is_empty() {
        files.push(file("/etc/modules-load.d/quorate.conf", 0o644, &(modules.join("\n") + "\n")));
    }
    // The name sorts after 99-sysctl.conf, where hardening guides turn forwarding off.
    let lines: String = sysctls.iter().map(|(key, value)| format!("{key} = {value}\n")).collect();
    files.push(file("/etc/sysctl.d/zz-quorate.conf", 0o644, &lines));
    (files, PrepareKernel { modules, sysctls })
}
