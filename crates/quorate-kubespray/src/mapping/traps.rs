//! Combinations that Quorate handles and that are known to break kubespray itself.

use quorate_model::base::{Code, NodeName, Version};

use super::groups::Scope::ControlPlanes;
use super::kind::Kind;
use super::reader::{Reader, ask};

/// From this release, admin.conf has no rights until kubeadm grants them through the cluster's endpoint.
const ADMIN_NEEDS_BINDING: Version = Version::new(1, 29, 0);

pub fn two_addresses(reader: &mut Reader, etcd_hosts: &[NodeName]) {
    let Some(first) = etcd_hosts.first() else { return };
    let place = reader.origins.describe_host(first, "advertise");
    let message = format!("{place} differs from `ip` on an etcd host, which breaks kubespray 2.15 to 2.27");
    let finding = Code::KubesprayTwoAddresses.warning(message,
        "nothing for Quorate; for kubespray, use 2.28 or later",
    )
    .detail(
        "they list etcd's members by `ip` and advertise `access_ip`: etcd exits with \"resolved urls do not match\"",
    );
    reader.report(finding.on_all(etcd_hosts), "");
}

pub fn warn(reader: &mut Reader) {
    virtual_ip(reader);
    strict_arp(reader);
    cilium_owner(reader);
}

fn virtual_ip(reader: &mut Reader) {
    let address = reader.field("endpoint.virtualIp.address");
    let version = reader.field("kubernetes.version").as_str().and_then(|version| version.parse::<Version>().ok());
    if address.is_null() || address != reader.field("endpoint.host") || version.is_some_and(|v| v < ADMIN_NEEDS_BINDING)
    {
        return;
    }
    let [balancer, enabled] = ["endpoint.host", "endpoint.virtualIp"].map(|path| reader.origins.describe(path));
    let message = format!("{balancer} is kube-vip's own address ({enabled}), which hangs kubespray before 2.26");
    let finding = Code::KubesprayVipDeadlock
        .warning(message, "nothing for Quorate; for kubespray, use 2.26 or later")
        .detail("kube-vip needs rights that kubeadm grants through the virtual IP, so `kubeadm init` never finishes");
    reader.report(finding, "");
}

fn assertion(reader: &mut Reader, message: String, for_kubespray: &str) {
    let fix = format!("nothing for Quorate; for kubespray, set {for_kubespray}");
    reader.report(Code::KubesprayAssertion.warning(message, fix), "");
}

fn strict_arp(reader: &mut Reader) {
    let announces =
        !reader.field("endpoint.virtualIp").is_null() && reader.on(ControlPlanes, "kube_vip_arp_enabled", "").is_some();
    let path = if announces { "endpoint.virtualIp" } else { "addons.metallb" };
    // kubespray asserts this even where Cilium replaces kube-proxy.
    if reader.field(path).is_null()
        || reader.on(ControlPlanes, "kube_proxy_remove", "").is_some()
        || reader.shared(ControlPlanes, ask("kube_proxy_mode", Kind::Text, "")).is_none_or(|mode| mode.text() != "ipvs")
        || reader.peek("kube_proxy_strict_arp").as_ref().and_then(crate::value::truth) == Some(true)
    {
        return;
    }
    let message = format!("kubespray refuses {} in ipvs mode without strict ARP", reader.origins.describe(path));
    assertion(reader, message, "kube_proxy_strict_arp: true");
}

fn cilium_owner(reader: &mut Reader) {
    if reader.field("network.plugin") == "cilium" && reader.peek("kube_owner").is_none_or(|owner| owner != "root") {
        let place = reader.origins.describe("network.plugin");
        assertion(
            reader,
            format!("recent kubespray refuses Cilium ({place}) unless `kube_owner` is root"),
            "kube_owner: root",
        );
    }
}
