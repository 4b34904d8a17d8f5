//! Clusters that kubeadm or kubespray made. Quorate changes on them only what the file asks for.
//!
//! `recognise` finds such a cluster in an observation, and gives each member, in memory, the record that it would have. So
//! resolving, checking and `status` treat it like any other. [`AdoptedHost::record`] is the one on the disk, which alone says
//! what Quorate owns. `running` reads the settings from the hosts and ConfigMaps, and `fit` narrows a host's needs to
//! the difference between those settings and the wanted ones, laid on the files that are there by `merge`.
//!
//! # How a change of version flows through
//!
//! [`Adoption::running`] has the oldest API server's version, so it stays the old one until the last has moved.
//!
//! - A manifest that is rendered with the new version differs in its image's tag, and perhaps in flags and probes. The
//!   merge moves only the tag, whatever the repository, and leaves a host that has it already unchanged. etcd's static
//!   pod goes the same way. Flags that the new release has dropped go only if Quorate renders them for the old one.
//! - [`Fit::images`] has the images that the merged manifests name and the old ones did not.
//! - [`patches`] moves the tags of kube-proxy and CoreDNS, and the versions in `kubeadm-config`. It starts from the
//!   recorded settings, so it must run before `RecordSettings`.
//! - Programs do not flow. A kubelet, runtime or etcd that Quorate did not install is left out of `DesiredState::programs`,
//!   since a package manager may own it: [`AdoptedHost::owns`] tells which. Neither does `kubeadm-flags.env`.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde_json::Value;

use crate::base::{
    BALANCER_PORT, DAEMON_CONFIG, KUBELET_DIR, KUBELET_FLAGS, KUBELET_KUBECONFIG, KUBERNETES_DIR, MANIFEST_DIR,
    NodeName, PKI_DIR, Role, Service, is_loopback,
};
use crate::cluster::{Addresses, Cluster, Host, Maker, Platform, Settings, host};
use crate::observed::installation::{host_of, port_of};
use crate::observed::{Facts, Inspection, Installation};
use crate::stored::Record;

/// All that is known of an adopted cluster before anything is resolved.
#[derive(Clone, Debug, PartialEq)]
pub struct Adoption {
    pub maker: Maker,
    /// Every listed host that answers, member or not.
    pub hosts: BTreeMap<NodeName, AdoptedHost>,
    /// Those of [`OBJECTS`] that exist; `None` when no API server answers.
    pub objects: Option<BTreeMap<String, Value>>,
    /// What an omitted field keeps.
    pub running: Settings,
    /// The same without all that only a record says: what the other tool's files amount to.
    pub bare: Settings,
    /// The settings with which a run last finished; `None` until Quorate has changed something.
    pub recorded: Option<Settings>,
    pub report: Vec<Setting>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct AdoptedHost {
    pub installation: Installation,
    pub platform: Platform,
    /// The record on its disk.
    pub record: Option<Record>,
    /// What it runs now. Empty for a host that has yet to join.
    pub roles: BTreeSet<Role>,
    /// `None` for a host that has yet to join.
    pub addresses: Option<Addresses>,
    /// The kubelet settings of its own that the file last gave it.
    pub kubelet: serde_json::Map<String, Value>,
    /// A digest for each file that the control plane names, by its path on this host.
    pub named: BTreeMap<String, String>,
}

/// What became of one of the cluster's settings.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Setting {
    pub verdict: Verdict,
    pub name: String,
    /// The value of a carried setting, else the reason. Never a secret.
    pub note: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    /// It is in the cluster file, and changes with it.
    Carried,
    /// It stays as it is, and joiners get it where they need it.
    LeftAlone,
    Blocking,
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict = match self.verdict {
            Verdict::Carried => "carried",
            Verdict::LeftAlone => "left alone",
            Verdict::Blocking => "blocking",
        };
        write!(f, "{verdict:<10}  {}: {}", self.name, self.note)
    }
}

impl AdoptedHost {
    pub fn owns(&self, path: &str) -> bool {
        self.record.as_ref().is_some_and(|record| record.owned.files.contains(path))
    }

    pub fn has(&self, role: Role) -> bool {
        self.roles.contains(&role)
    }

    pub fn is_node(&self) -> bool {
        self.has(Role::ControlPlane) || self.has(Role::Worker)
    }

    /// Whether `host` is to run something that it does not yet. Taking ordinary pods is only a matter of a taint.
    pub fn is_joining(&self, host: &Host) -> bool {
        (host.is_node() && !self.is_node())
            || [Role::ControlPlane, Role::Etcd].into_iter().any(|role| host.has(role) && !self.has(role))
    }

    pub fn kubelet_server(&self) -> Option<&str> {
        self.installation.kubelet.as_ref()?.server.as_deref().filter(|_| self.is_node())
    }
}

/// The local balancer, as a kubeconfig names it.
pub fn balancer_url() -> String {
    format!("https://127.0.0.1:{BALANCER_PORT}")
}

impl Adoption {
    pub fn control_planes(&self) -> impl Iterator<Item = (&NodeName, &AdoptedHost)> {
        self.hosts.iter().filter(|(_, found)| found.has(Role::ControlPlane))
    }

    pub fn is_recorded(&self, host: &NodeName) -> bool {
        self.hosts.get(host).is_some_and(|found| found.record.is_some())
    }

    pub fn joiners<'a>(&'a self, cluster: &'a Cluster) -> impl Iterator<Item = (&'a Host, &'a AdoptedHost)> {
        let pairs = cluster.hosts.values().filter_map(|host| Some((host, self.hosts.get(&host.name)?)));
        pairs.filter(|(host, found)| found.is_joining(host))
    }

    /// Whether every node gets the daemon, and its kubelet goes through it. That starts only when the nodes' own way to
    /// the API would not do for the cluster that is wanted, and then it lasts.
    pub fn is_balanced(&self, cluster: &Cluster) -> bool {
        let is_local = |server: &str| is_loopback(host_of(server)) || port_of(server) == Some(BALANCER_PORT);
        let uses_loopback = || self.hosts.values().filter_map(AdoptedHost::kubelet_server).any(is_local);
        let outgrows = |(host, found): (&Host, &AdoptedHost)| {
            let adds_server = host.has(Role::ControlPlane) && !found.has(Role::ControlPlane);
            (adds_server && shared_endpoint(cluster).is_none()) || (host.is_node() && uses_loopback())
        };
        self.hosts.values().any(|found| found.owns(DAEMON_CONFIG))
            || cluster.settings.virtual_ip.is_some()
            || cluster.gives_the_daemon_duties()
            || cluster.settings.endpoint != self.running.endpoint
            || self.joiners(cluster).any(outgrows)
    }

    /// The settings that a file may not contradict. The runtime's and the plugins' versions apply only to hosts on
    /// which Quorate installs them, and some settings cannot be read while the API is down.
    pub fn fixed(&self, wanted: &Settings) -> Settings {
        if self.objects.is_none() && self.recorded.is_none() {
            return wanted.clone();
        }
        with_own_programs(&self.running, wanted)
    }

    /// The cluster's control planes and etcd members as they run now, with these settings.
    pub fn before(&self, cluster: &Cluster, settings: &Settings) -> Cluster {
        let silent = cluster.hosts.values().filter(|host| host.is_trusted() && !self.hosts.contains_key(&host.name));
        let member = |(name, found): (&NodeName, &AdoptedHost)| {
            let like = cluster.hosts.get(name).or(cluster.hosts.values().next())?;
            let (name, roles, platform) = (name.clone(), found.roles.clone(), found.platform.clone());
            Some(Host { name, roles, platform, addresses: found.addresses?, ..like.clone() })
        };
        let members = self.hosts.iter().filter(|(_, found)| host::is_trusted(&found.roles)).filter_map(member);
        let hosts = silent.cloned().chain(members).map(|host| (host.name.clone(), host)).collect();
        let settings = with_own_programs(settings, &cluster.settings);
        Cluster::plain(cluster.name.clone(), settings, hosts)
    }
}

fn with_own_programs(settings: &Settings, wanted: &Settings) -> Settings {
    let mut settings = settings.clone();
    let (own, wanted) = (&mut settings.versions, wanted.versions);
    (own.containerd, own.runc, own.cni) = (wanted.containerd, wanted.runc, wanted.cni);
    settings
}

/// The host whose own name or address the endpoint is.
pub fn endpoint_host(cluster: &Cluster) -> Option<&NodeName> {
    let endpoint = &cluster.settings.endpoint.as_ref()?.host;
    let is_it = |host: &&Host| {
        host.name.as_str() == endpoint || endpoint.parse().is_ok_and(|ip| host.addresses.certified().contains(&ip))
    };
    cluster.with_role(Role::ControlPlane).find(is_it).map(|host| &host.name).filter(|_| !is_loopback(endpoint))
}

/// The endpoint's URL, if it outlives any one host.
pub fn shared_endpoint(cluster: &Cluster) -> Option<String> {
    let endpoint = cluster.settings.endpoint.as_ref().filter(|endpoint| !is_loopback(&endpoint.host))?;
    endpoint_host(cluster).is_none().then(|| format!("https://{}", endpoint.authority()))
}

pub fn parse_yaml(text: &str) -> Value {
    serde_saphyr::from_str(text.trim_start_matches('\u{feff}')).unwrap_or_default()
}

impl Cluster {
    fn gives_the_daemon_duties(&self) -> bool {
        self.settings.maintenance.auto_renew
            || self.settings.maintenance.metrics_port != 0
            || self.secrets.schedule().is_some()
            || self.settings.tuning.hardened
    }
}

impl AdoptedHost {
    /// Whether its container runtime is one that Quorate did not install.
    pub fn has_their_runtime(&self) -> bool {
        (self.installation.runtime.is_some() || self.is_node()) && !self.owns(CONTAINERD_UNIT)
    }

    /// Whether the other tool joined it.
    pub fn is_theirs(&self) -> bool {
        match self.is_node() {
            true => !self.owns(KUBELET_KUBECONFIG),
            false => self.has(Role::Etcd) && !self.owns("/etc/systemd/system/etcd.service"),
        }
    }

    pub fn has_their_kubelet(&self) -> bool {
        self.installation.kubelet.as_ref().is_some_and(|kubelet| !self.owns(&kubelet.unit_path))
    }
}

impl Adoption {
    /// A host without what it may have from others: all of it on a member, and on a joiner an installed runtime and
    /// kubelet, and the certificates that the operator has put there. What is left is foreign.
    pub fn without_theirs(&self, host: &Host, facts: &Facts, seen: &Inspection) -> (Facts, Inspection) {
        let (mut facts, mut seen) = (facts.clone(), seen.clone());
        let Some(found) = self.hosts.get(&host.name) else { return (facts, seen) };
        if facts.record.is_some() {
            facts.services.clear();
            return (facts, Inspection::default());
        }
        let installation = &found.installation;
        let has_pods = !installation.control_plane.is_empty() || !installation.other_pods.is_empty();
        let has_traces_in = |folder: &str| installation.traces.iter().any(|path| path.starts_with(folder));
        facts.services.remove(&Service::Containerd);
        if found.has_their_kubelet() && !has_pods && !has_traces_in(KUBELET_DIR) {
            facts.services.remove(&Service::Kubelet);
            seen.present.retain(|path| path != KUBELET_DIR && path != MANIFEST_DIR);
        }
        let is_supplied =
            self.control_planes().any(|(_, peer)| peer.installation.cluster_ca == installation.cluster_ca);
        if is_supplied && !has_pods && !installation.traces.contains(KUBELET_KUBECONFIG) {
            seen.present.retain(|path| path != PKI_DIR && path != KUBELET_DIR);
            seen.listed.retain(|path| !path.starts_with(KUBERNETES_DIR));
            if found.has_their_kubelet() && !installation.traces.contains(KUBELET_FLAGS) {
                facts.services.remove(&Service::Kubelet);
            }
            facts.installation.maker = None;
        }
        (facts, seen)
    }
}

const CONTAINERD_UNIT: &str = "/etc/systemd/system/containerd.service";
