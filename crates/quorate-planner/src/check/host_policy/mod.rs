//! What in a host's own system would get in the cluster's way.

#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv6Addr};

use quorate_model::base::finding::error_if;
use quorate_model::base::{
    API_PORT, Code, ETCD_CLIENT_PORT, ETCD_PEER_PORT, Finding, NodeName, Role, list, split_password,
};
use quorate_model::cluster::{Cluster, Host, ProxyVariables};
use quorate_model::observed::{Contents, Observation, PolicyState};
use quorate_model::spec::FirewallPolicy;

use crate::render::host_policy::firewall;
use crate::render::host_policy::firewall::{firewalld_commands, missing_from};

/// `blocked` are the hosts that a probe could not reach.
pub fn findings(
    cluster: &Cluster,
    observed: &Observation,
    contents: &Contents,
    blocked: &BTreeSet<NodeName>,
) -> Vec<Finding> {
    let mut findings = Vec::new();
    for host in cluster.hosts.values() {
        let Some(seen) = contents.hosts.get(&host.name).map(|contents| &contents.policy) else { continue };
        // A member that works has had its firewall seen to, in whatever way.
        let is_new = observed.record(&host.name).is_none() && observed.node(&host.name).is_none();
        if cluster.settings.host_policy.firewall == Some(FirewallPolicy::Open) {
            findings.extend(cannot_open(cluster, host, seen));
        } else if is_new || blocked.contains(&host.name) {
            findings.extend(firewall_active(cluster, host, observed, seen));
        }
        if is_new && host.is_node() && seen.selinux_enforces && cluster.settings.host_policy.selinux.is_none() {
            let message =
                format!("SELinux is enforcing on {}, and Quorate installs no policy for containers", host.name);
            let fix = "set `hostPolicy.selinux: permissive`, or `keep` to go on as it is";
            findings.push(Code::SelinuxEnforcing.warning(message, fix).on(&host.name));
        }
        findings.extend(inherited_proxy(cluster, host, observed, seen));
    }
    findings
}

fn firewall_active(cluster: &Cluster, host: &Host, observed: &Observation, seen: &PolicyState) -> Vec<Finding> {
    let openings = || firewall::openings(cluster, host, observed);
    let ufw = seen.ufw.as_ref().map(|ufw| missing_from(ufw, &openings()));
    let ufw = ufw.map(|rules| ("ufw", rules.iter().map(|rule| format!("ufw {rule}")).collect::<Vec<_>>()));
    let firewalld = seen.firewalld.as_ref().map(|_| ("firewalld", firewalld_commands(&openings())));
    let finding = |(program, commands): (&str, Vec<String>)| {
        let message = format!("{program} is on on {}, and may stop the cluster's or the pods' traffic", host.name);
        let fix = format!("set `hostPolicy.firewall: open`, or run these commands on {}", host.name);
        Code::FirewallActive.warning(message, fix).on(&host.name).details(commands)
    };
    ufw.into_iter().chain(firewalld).filter(|(_, commands)| !commands.is_empty()).map(finding).collect()
}

fn cannot_open(cluster: &Cluster, host: &Host, seen: &PolicyState) -> Option<Finding> {
    let name = &host.name;
    let needs_ipv6 = cluster.settings.has_family_of(Ipv6Addr::UNSPECIFIED.into());
    let (message, fix) = if needs_ipv6 && seen.ufw.as_ref().is_some_and(|ufw| !ufw.has_ipv6) {
        (format!("ufw on {name} drops all of IPv6"), "set IPV6=yes in /etc/default/ufw, and run `ufw reload`")
    } else if seen.firewalld.as_ref().is_some_and(|firewalld| !firewalld.has_policies) {
        (format!("firewalld on {name} is older than 0.9, and has no policies"), "update firewalld")
    } else {
        return None;
    };
    Some(Code::FirewallUnsupported.error(message, fix).on(name))
}

/// Go's programs send even their traffic to peers through a proxy that they find in their environment.
fn inherited_proxy(cluster: &Cluster, host: &Host, observed: &Observation, seen: &PolicyState) -> Option<Finding> {
    let name = &host.name;
    let caught = |variables: &ProxyVariables, role, port| {
        let proxy = split_password(variables.https.as_ref()?.expose()).0;
        let peers = cluster.with_role(role).map(|peer| peer.addresses.advertise);
        let is_caught = |address: &IpAddr| variables.proxy_for(true, &address.to_string(), port).is_some();
        let caught: Vec<IpAddr> = peers.filter(is_caught).collect();
        (!caught.is_empty()).then(|| (proxy, list(caught)))
    };
    let has_peers = host.has(Role::Etcd) && cluster.with_role(Role::Etcd).count() > 1;
    let finding = if let Some((proxy, peers)) =
        caught(&seen.systemd_proxy, Role::Etcd, ETCD_PEER_PORT).filter(|_| has_peers)
    {
        let message =
            format!("systemd on {name} gives every service the proxy {proxy}, so etcd would reach {peers} through it");
        let fix = "take it out of DefaultEnvironment and set `proxy.url` instead, or add the hosts' network to NO_PROXY there";
        // A member that runs has shown that its proxy passes this.
        error_if(!observed.has_etcd_data(name), Code::ProxyInherited.error(message, fix))
    } else {
        let for_api = caught(&seen.login_proxy, Role::ControlPlane, API_PORT).filter(|_| host.has(Role::ControlPlane));
        let for_etcd = || caught(&seen.login_proxy, Role::Etcd, ETCD_CLIENT_PORT).filter(|_| host.has(Role::Etcd));
        let (proxy, servers) = for_api.or_else(for_etcd)?;
        let message =
            format!("/etc/environment on {name} sends kubectl and etcdctl to {servers} through the proxy {proxy}");
        Code::ProxyInherited.warning(message, "add the hosts' network to no_proxy there")
    };
    Some(finding.on(name))
}
