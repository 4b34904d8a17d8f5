//! The pod network, and probes of the paths between hosts.

pub mod kube_proxy;
pub mod pods;
mod policy;
pub mod probe;
pub mod relay;

const BRIDGE: &str = "quorate0";
const TUNNEL: &str = "quorate-vx";
/// Below `/run`, because a reboot ends every pod without releasing its address.
const LEASES: &str = "/run/quorate-ipam";
