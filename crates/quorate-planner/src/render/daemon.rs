//! The units of Quorate's own daemon.

use quorate_model::cluster::pod_network::tunnel_mtu;
use quorate_model::spec::ForwardingPolicy;
use quorate_model::spec::KubeProxy;
use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use quorate_model::base::{API_PORT, BALANCER_PORT, Credential, DAEMON, File, Profile, Role, Storage, TASK_COMMAND};
use quorate_model::cluster::{Cluster, Host};
use quorate_model::spec::Plugin;
use quorate_model::stored::daemon::FORMAT;
use quorate_model::stored::{Config, Direct, Duties, OwnServer, Renewal};

use super::unit::{lasting_service, limits, unit_file};

pub(super) fn files(host: &Host) -> Vec<File> {
    // systemd keeps the socket, so connections wait while the daemon restarts. With a trigger limit it would close it.
    let socket = format!(
        "[Unit]\nDescription=Quorate's balancer for the Kubernetes API\n\n\
         [Socket]\nListenStream=127.0.0.1:{BALANCER_PORT}\nNoDelay=true\nTriggerLimitIntervalSec=0\n\n\
         [Install]\nWantedBy=sockets.target\n"
    );
    // etcd starts only once the host has asked whether the cluster has gone on without it.
    let order = "Requires=quorate.socket\nWants=network-online.target\nAfter=quorate.socket network-online.target\nBefore=etcd.service kubelet.service\n";
    let start = format!("ExecStartPre=-{DAEMON} {TASK_COMMAND} hear\nExecStart={DAEMON} daemon");
    let service = format!("Type=exec\n{start}\n{}", limits(&host.platform));
    vec![unit_file("quorate.socket", &socket), lasting_service("quorate.service", "Quorate's daemon", order, &service)]
}

pub fn duties(cluster: &Cluster, host: &Host) -> Duties {
    let maintenance = cluster.settings.maintenance;
    let metrics = (maintenance.metrics_port != 0 && host.is_node())
        .then(|| SocketAddr::new(host.addresses.node_ip(), maintenance.metrics_port));
    let place = |mut credential: Credential| {
        match &mut credential.storage {
            // The kubelet renews its own.
            Storage::Kubelet => return None,
            Storage::Kubeconfig { server, .. } => server.clear(),
            Storage::Pair { .. } => {}
        }
        Some(Credential { profile: Profile::default(), ..credential })
    };
    let renewal = maintenance.auto_renew.then(|| Renewal {
        lifetime: maintenance.certificate_lifetime,
        credentials: crate::render::credentials(cluster, host).into_iter().filter_map(place).collect(),
    });
    Duties {
        metrics,
        renewal,
        defragments: cluster.settings.tuning.hardened
            && host.has(Role::Etcd)
            && quorate_model::cluster::releases::safe_to_defragment_from(cluster.settings.versions.etcd).is_none(),
    }
}

/// The virtual IP leads to the control planes of a cluster that was restored on other hosts.
fn witnesses(cluster: &Cluster) -> BTreeSet<IpAddr> {
    const WORKERS: usize = 5;
    let workers = cluster.hosts.values().filter(|host| !host.is_trusted()).take(WORKERS);
    let hosts =
        cluster.hosts.values().filter(|host| host.is_trusted()).chain(workers).map(|host| host.addresses.advertise);
    hosts.chain(cluster.settings.virtual_ip.as_ref().map(|own| own.address)).collect()
}

pub fn config(cluster: &Cluster, host: &Host, control_planes: &[&Host]) -> Config {
    let node_ip = host.addresses.node_ip();
    let own = OwnServer { advertised: host.addresses.api_server(), local: SocketAddr::new(node_ip, API_PORT) };
    let settings = &cluster.settings;
    let direct = Direct {
        pods: settings.pods,
        secondary_pods: settings.secondary.map(|family| family.pods),
        node_ip,
        tunnel_mtu: settings.addons.mtu.map(|lowest| tunnel_mtu(lowest, node_ip)),
        ipvs_services: if settings.kube_proxy == KubeProxy::Ipvs { settings.service_ranges() } else { Vec::new() },
        forwards_all: settings.host_policy.forwarding == Some(ForwardingPolicy::All),
    };
    Config {
        version: FORMAT,
        node: host.name.clone(),
        api_servers: control_planes.iter().filter(|_| host.is_node()).map(|host| host.addresses.api_server()).collect(),
        own_server: host.has(Role::ControlPlane).then_some(own),
        witnesses: if host.has(Role::Etcd) { witnesses(cluster) } else { BTreeSet::new() },
        second_port: None,
        virtual_ip: None,
        duties: duties(cluster, host),
        direct: (cluster.settings.plugin == Plugin::Direct && host.is_node()).then_some(direct),
    }
}
