//! Kernel modules and sysctls.

use quorate_model::spec::Plugin;
use std::collections::BTreeMap;

use quorate_model::base::File;
use quorate_model::cluster::addons::hosts;
use quorate_model::cluster::{Cluster, Host};
use quorate_model::rpc::PrepareKernel;
use quorate_model::spec::KubeProxy;

use super::file;

const MODULES: &str = "/etc/modules-load.d/quorate.conf";
/// The name sorts after 99-sysctl.conf, where hardening guides turn forwarding off.
const SYSCTLS: &str = "/etc/sysctl.d/zz-quorate.conf";
pub const KERNEL_FILES: [&str; 2] = [MODULES, SYSCTLS];

/// The files that last over a reboot, and the same settings for the running kernel.
pub fn kernel(cluster: &Cluster, host: &Host) -> (Vec<File>, PrepareKernel) {
    let (mut kernel, extras) = (
        if host.is_node() { of_node(cluster, host) } else { PrepareKernel::default() },
        cluster.settings.extras_for(host),
    );
    kernel.modules.retain(|module| !extras.kernel_modules.contains(module));
    kernel.modules.extend(extras.kernel_modules.clone());
    kernel.required = extras.kernel_modules;
    kernel.sysctls.extend(extras.sysctls);
    let modules: String = kernel.modules.iter().flat_map(|module| [module, "\n"]).collect();
    let sysctls: String =
        kernel.sysctls_in_order().into_iter().flat_map(|(key, value)| [key, " = ", value, "\n"]).collect();
    let files = [(MODULES, modules), (SYSCTLS, sysctls)].into_iter().filter(|(_, text)| !text.is_empty());
    (files.map(|(path, text)| file(path, 0o644, &text)).collect(), kernel)
}

fn of_node(cluster: &Cluster, host: &Host) -> PrepareKernel {
    let mut modules = Vec::new();
    let mut sysctls = vec![("net.ipv4.ip_forward", "1"), ("net.bridge.bridge-nf-call-iptables", "1")];
    let has_ipv6 = cluster.settings.pod_ranges().iter().any(|range| range.addr().is_ipv6());
    if has_ipv6 {
        sysctls.extend([("net.ipv6.conf.all.forwarding", "1"), ("net.bridge.bridge-nf-call-ip6tables", "1")]);
    }
    if cluster.settings.plugin == Plugin::Direct {
        // The daemon guards the forwarding only of the pods' families.
        let has_ipv4 = cluster.settings.pod_ranges().iter().any(|range| range.addr().is_ipv4());
        sysctls.retain(|(key, _)| has_ipv4 || *key != "net.ipv4.ip_forward");
        // Pods have link-local IPv6 addresses in any cluster, and policies hold for those too.
        sysctls.push(("net.bridge.bridge-nf-call-ip6tables", "1"));
    }
    if host.platform.owns_kernel {
        modules.extend(["overlay", "br_netfilter", "nf_conntrack"]);
        modules.extend(hosts::kernel_modules(&cluster.settings));
        if cluster.settings.kube_proxy == KubeProxy::Ipvs {
            modules.extend(["ip_vs", "ip_vs_rr", "ip_vs_wrr", "ip_vs_sh"]);
        }
        // The kubelet sets these itself, or with `protectKernelDefaults` refuses to start without them.
        sysctls.extend([("vm.overcommit_memory", "1"), ("kernel.panic", "10"), ("kernel.panic_on_oops", "1")]);
    }
    let modules: Vec<String> = modules.into_iter().map(str::to_owned).collect();
    let mut sysctls: BTreeMap<String, String> =
        sysctls.into_iter().map(|(key, value)| (key.into(), value.into())).collect();
    // With 1, an interface heeds routers only while the host forwards nothing. In a key, `/` stands for a name's dot.
    let advertised = host.platform.advertised_interfaces.iter().filter(|_| has_ipv6);
    sysctls.extend(advertised.map(|name| (format!("net.ipv6.conf.{}.accept_ra", name.replace('.', "/")), "2".into())));

    PrepareKernel { modules, sysctls, required: [].into() }
}
