//! NodeLocal DNS: a cache on each node, at an address that is the same on all of them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use quorate_model::cluster::Settings;
use quorate_model::cluster::releases::local_dns_image;
use serde_json::{Value, json};

use super::{Object, SYSTEM, config_map, hash, object, service_account};
use crate::render::dns_service_address;

const NAME: &str = "node-local-dns";
const HEALTH_PORT: u16 = 9254;
pub const LOCAL_DNS_DAEMON_SET: &str = "/apis/apps/v1/namespaces/kube-system/daemonsets/node-local-dns";

/// Where pods ask first, if there is a cache.
pub fn local_dns_address(settings: &Settings) -> Option<IpAddr> {
    settings.addons.local_dns.map(|_| match settings.services.addr() {
        IpAddr::V4(_) => Ipv4Addr::new(169, 254, 25, 10).into(),
        IpAddr::V6(_) => Ipv6Addr::new(0xfd00, 0x169, 0x254, 0x25, 0, 0, 0, 0x10).into(),
    })
}

pub(super) fn objects(settings: &Settings) -> Vec<Object> {
    let (Some(version), Some(address)) = (settings.addons.local_dns, local_dns_address(settings)) else {
        return Vec::new();
    };
    let corefile = corefile(settings, address);
    let pods = daemon_set(&settings.image(&local_dns_image(version)), address, &hash(&json!(corefile)));
    vec![
        service_account(NAME),
        config_map(SYSTEM, NAME, "Corefile", &corefile),
        object("apps/v1", "DaemonSet", Some(SYSTEM), NAME, pods),
    ]
}

/// Every name goes on to CoreDNS, so that what the operator adds to its Corefile holds. TCP loses no query to a race
/// in connection tracking.
fn corefile(settings: &Settings, address: IpAddr) -> String {
    let (upstream, health) = (dns_service_address(settings), SocketAddr::new(address, HEALTH_PORT));
    format!(
        ".:53 {{
    errors
    bind {address}
    health {health}
    prometheus :9253
    cache {{
        success 9984 30
        denial 9984 5
    }}
    forward . {upstream} {{
        force_tcp
    }}
    reload
}}
"
    )
}

fn daemon_set(image: &str, address: IpAddr, config_hash: &str) -> Value {
    let health = json!({"host": address, "path": "/health", "port": HEALTH_PORT, "scheme": "HTTP"});
    let container = json!({
        "name": "node-cache",
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        "args": ["-localip", address, "-conf", "/etc/coredns/Corefile", "-health-port", HEALTH_PORT.to_string()],
        "livenessProbe": {"httpGet": health, "initialDelaySeconds": 60, "timeoutSeconds": 5},
        "readinessProbe": {"httpGet": health, "periodSeconds": 2, "failureThreshold": 10},
        "resources": {"requests": {"cpu": "25m", "memory": "32Mi"}},
        "securityContext": {"capabilities": {"add": ["NET_ADMIN"]}},
        "volumeMounts": [
            {"name": "config-volume", "mountPath": "/etc/coredns"},
            {"name": "xtables-lock", "mountPath": "/run/xtables.lock"},
        ],
    });
    let volumes = json!([
        {"name": "config-volume", "configMap": {"name": NAME}},
        {"name": "xtables-lock", "hostPath": {"path": "/run/xtables.lock", "type": "FileOrCreate"}},
    ]);
    let mut daemon_set = super::daemon_set(NAME, config_hash, container, volumes);
    daemon_set["spec"]["updateStrategy"]["rollingUpdate"] = json!({"maxUnavailable": "10%"});
    daemon_set["spec"]["template"]["spec"]["dnsPolicy"] = json!("Default");
    daemon_set
}
