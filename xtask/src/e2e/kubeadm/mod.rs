//! Clusters made by the real kubeadm, for Quorate to adopt and to rescue.

mod install;

use std::path::PathBuf;

use anyhow::Result;
use serde_json::{Value, json};

use super::kubectl::Kubectl;
use super::world::World;
use crate::lab::{Host, Lab, write_file};
use crate::prepare::{COREDNS_VERSION, ETCD_VERSION, artifacts_with_etcd_image};
use crate::process::{Run, eventually, in_parallel};

const TOKEN: &str = "labtkn.0123456789abcdef";
const CERTIFICATE_KEY: &str = "abababababababababababababababababababababababababababababababab";
/// The hosts have no `/boot` to read the kernel's configuration from, and the lab's etcd and CoreDNS are old.
const IGNORE: &str = "--ignore-preflight-errors=SystemVerification,NumCPU,ExternalEtcdVersion,CoreDNSMigration,\
                      CoreDNSUnsupportedPlugins";
pub const KUBECTL: &str = "kubectl --kubeconfig /etc/kubernetes/admin.conf";

/// How programs and images reach the hosts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Transport {
    /// By links onto their disks, which takes no time.
    Links,
    /// As they would reach real hosts.
    Ssh,
}

/// Set the fields, as in `Kubeadm { endpoint: None, ..Kubeadm::new(world) }`, then [`build`](Self::build).
#[derive(Clone)]
pub struct Kubeadm {
    pub lab: Lab,
    pub version: &'static str,
    /// The host of `kubeadm init`.
    pub first: Host,
    /// Each node's address: [`Host::lan`] or [`Host::back`].
    pub address: fn(Host) -> String,
    /// `controlPlaneEndpoint`, as `HOST:PORT`.
    pub endpoint: Option<String>,
    /// Fields of the ClusterConfiguration, merged over the lab's. `null` removes one.
    pub cluster: Value,
    /// As the Debian packages install it: in `/usr/bin`, with a drop-in and `/etc/default/kubelet`.
    pub packaged: bool,
    /// The first two numbers of the pods' addresses.
    pub pod_prefix: &'static str,
    /// Where the configuration given to kubeadm is left on a host.
    pub config_path: &'static str,
    /// Whether a joining control plane gets the shared keys through the API.
    pub uploads_certificates: bool,
    pub transport: Transport,
}

impl Kubeadm {
    /// The scenario's version on the first network, with n1 as the endpoint.
    pub fn new(world: &World) -> Self {
        Self {
            lab: world.lab.clone(),
            version: world.version,
            first: Host(1),
            address: Host::lan,
            endpoint: Some(format!("{}:6443", Host(1).lan())),
            cluster: json!({}),
            packaged: false,
            pod_prefix: "10.244",
            config_path: "/root/kubeadm.yaml",
            uploads_certificates: true,
            transport: Transport::Links,
        }
    }

    /// For `artifacts.directory`: the lab's, with the image that a new static-pod member of etcd needs.
    pub fn artifacts(&self) -> Result<PathBuf> {
        artifacts_with_etcd_image(&self.lab, self.version)
    }

    /// From bare hosts to Ready nodes. `planes` includes the first.
    pub fn build(&self, planes: &[Host], workers: &[Host]) -> Result<Kubectl> {
        self.install(planes, workers)?;
        let kubectl = self.init()?;
        planes.iter().filter(|&&host| host != self.first).try_for_each(|&host| self.join_control_plane(host))?;
        in_parallel(workers, |&host| self.join_worker(host))?;
        eventually("the nodes to be Ready", 90, || kubectl.are_ready(&[planes, workers].concat()))?;
        Ok(kubectl)
    }

    /// A Ready node's kube-proxy may not have written its rules yet, and CoreDNS's pods come later still.
    pub fn await_services(&self, kubectl: &Kubectl, hosts: &[Host]) -> Result<()> {
        kubectl.command("rollout status deployment/coredns --namespace=kube-system --timeout=90s").run()?;
        for (service, port) in [("kubernetes", 443), ("kube-dns --namespace=kube-system", 53)] {
            let service = kubectl.get(&format!("service {service}"))?;
            let dial = format!("timeout 2 bash -c ': </dev/tcp/'{}/{port}", service["spec"]["clusterIP"]);
            for &host in hosts {
                eventually("a Service to answer", 90, || self.lab.sh(host, &dial))?;
            }
        }
        Ok(())
    }

    /// Before [`init`](Self::init): makes the CA `ca`, `etcd/ca` or `front-proxy-ca`, with a subject as openssl takes
    /// it. An intermediate's file holds its root after it.
    pub fn own_authority(&self, stem: &str, subject: &str, intermediate: bool) -> Result<()> {
        let make = "openssl req -x509 -utf8 -multivalue-rdn -nodes -days 3650 -newkey rsa:2048 \
                    -addext keyUsage=critical,digitalSignature,keyEncipherment,keyCertSign";
        let own = format!("{make} -subj '{subject}' -keyout {stem}.key -out {stem}.crt");
        let script = match intermediate {
            false => own,
            true => format!(
                "root=$(mktemp); {make} -subj '/CN=Root of {}' -keyout $root.key -out $root
                 {own} -CA $root -CAkey $root.key; cat $root >>{stem}.crt",
                stem.replace('/', " ")
            ),
        };
        self.lab
            .sh(self.first, &format!("mkdir -p /etc/kubernetes/pki/etcd; cd /etc/kubernetes/pki; {script}"))
            .map(drop)
    }

    /// `kubeadm init` on the first host.
    pub fn init(&self) -> Result<Kubectl> {
        let mut cluster = json!({
            "apiVersion": self.api_version(),
            "kind": "ClusterConfiguration",
            "kubernetesVersion": format!("v{}", self.version),
            "controlPlaneEndpoint": self.endpoint.clone().unwrap_or_default(),
            "networking": {"podSubnet": format!("{}.0.0/16", self.pod_prefix)},
            "etcd": {"local": {"imageTag": format!("{ETCD_VERSION}-0")}},
            "dns": {"imageTag": format!("v{COREDNS_VERSION}")},
        });
        merge(&mut cluster, &self.cluster);
        let init = json!({
            "apiVersion": self.api_version(),
            "kind": "InitConfiguration",
            "bootstrapTokens": [{"token": TOKEN}],
            "certificateKey": CERTIFICATE_KEY,
            "localAPIEndpoint": {"advertiseAddress": (self.address)(self.first)},
            "nodeRegistration": self.registration(self.first),
        });
        let proxy = json!({
            "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
            "kind": "KubeProxyConfiguration",
            "mode": if self.minor() > 30 { "nftables" } else { "iptables" },
            "oomScoreAdj": 0,
            "conntrack": {"maxPerCore": 0},
        });
        let verb = if self.uploads_certificates { "init --upload-certs" } else { "init" };
        self.run(self.first, verb, &[init, cluster, kubelet_config(), proxy])?;
        self.mend_corefile()?;
        self.kubectl()
    }

    /// A client with the first host's `admin.conf`, which talks to that host.
    pub fn kubectl(&self) -> Result<Kubectl> {
        let server = format!("s|server: .*|server: https://{}:6443|", (self.address)(self.first));
        let kubeconfig = self.lab.path(format!("work/admin-{}.conf", self.first));
        write_file(&kubeconfig, self.lab.sh(self.first, &format!("sed '{server}' /etc/kubernetes/admin.conf"))?)?;
        Ok(Kubectl::new(&self.lab, self.version, kubeconfig))
    }

    pub fn join_worker(&self, host: Host) -> Result<()> {
        self.run(host, "join", &[self.joining(host)])
    }

    pub fn join_control_plane(&self, host: Host) -> Result<()> {
        self.run(host, "join", &[self.joining_control_plane(host)])
    }

    /// Only some phases of a control plane's join, such as `control-plane-prepare all`.
    pub fn join_phase(&self, host: Host, phase: &str) -> Result<()> {
        self.configure(host, &[self.joining_control_plane(host)])?;
        self.lab.sh(host, &format!("kubeadm join phase {phase} --config {}", self.config_path)).map(drop)
    }

    /// `kubeadm upgrade` on every host, the first one first, then each one's kubelet.
    pub fn upgrade(&mut self, version: &'static str, planes: &[Host], workers: &[Host]) -> Result<()> {
        self.version = version;
        self.artifacts()?;
        let all = [planes, workers].concat();
        in_parallel(&all, |&host| self.bring_version(host, planes.contains(&host)))?;
        self.lab.sh(self.first, &format!("kubeadm upgrade apply v{version} --yes {IGNORE}"))?;
        for &host in all.iter().filter(|&&host| host != self.first) {
            self.lab.sh(host, &format!("kubeadm upgrade node {IGNORE}"))?;
        }
        self.mend_corefile()?;
        in_parallel(&all, |&host| self.replace_kubelet(host)).map(drop)
    }

    /// To this version, one host after another.
    pub fn upgrade_with_drains(&self, kubectl: &Kubectl, planes: &[Host], workers: &[Host]) -> Result<()> {
        let all = [planes, workers].concat();
        in_parallel(&all, |&host| self.bring_version(host, planes.contains(&host)))?;
        let patiently = |command: String| eventually(&command, 180, || kubectl.command(&command).run());
        for host in all {
            let verb = if host == self.first { format!("apply v{} --yes", self.version) } else { "node".into() };
            self.lab.sh(host, &format!("kubeadm upgrade {verb} {IGNORE}"))?;
            if planes.last() == Some(&host) {
                self.mend_corefile()?;
            }
            patiently(format!("drain {host} --ignore-daemonsets"))?;
            self.replace_kubelet(host)?;
            patiently(format!(
                "wait node/{host} --for=jsonpath={{.status.nodeInfo.kubeletVersion}}=v{}",
                self.version
            ))?;
            patiently(format!("wait node/{host} --for=condition=Ready"))?;
            patiently(format!("uncordon {host}"))?;
        }
        Ok(())
    }

    /// Writes a file on a host, and the folders above it.
    pub fn put(&self, host: Host, path: &str, text: &str) -> Result<()> {
        let script = r#"mkdir -p "$(dirname "$0")"; cat >"$0""#;
        self.lab.exec(host).args(["sh", "-ec", script, path]).feed(text.as_bytes()).map(drop)
    }

    fn minor(&self) -> u32 {
        self.version.split('.').nth(1).and_then(|minor| minor.parse().ok()).unwrap_or_default()
    }

    fn api_version(&self) -> &'static str {
        if self.minor() > 30 { "kubeadm.k8s.io/v1beta4" } else { "kubeadm.k8s.io/v1beta3" }
    }

    /// `extraArgs`, in the form that this version takes.
    pub fn extra_args(&self, flags: &[(&str, &str)]) -> Value {
        match self.minor() > 30 {
            true => flags.iter().map(|(name, value)| json!({"name": name, "value": value})).collect(),
            false => Value::Object(flags.iter().map(|(name, value)| (name.to_string(), json!(value))).collect()),
        }
    }

    fn registration(&self, host: Host) -> Value {
        let address = (self.address)(host);
        if address == host.lan() {
            json!({})
        } else {
            json!({"kubeletExtraArgs": self.extra_args(&[("node-ip", &address)])})
        }
    }

    fn joining(&self, host: Host) -> Value {
        let server = format!("{}:6443", (self.address)(self.first));
        json!({
            "apiVersion": self.api_version(),
            "kind": "JoinConfiguration",
            "discovery": {"bootstrapToken": {"apiServerEndpoint": server, "token": TOKEN, "unsafeSkipCAVerification": true}},
            "nodeRegistration": self.registration(host),
        })
    }

    fn joining_control_plane(&self, host: Host) -> Value {
        let mut join = self.joining(host);
        join["controlPlane"] = json!({"localAPIEndpoint": {"advertiseAddress": (self.address)(host)}});
        if self.uploads_certificates {
            join["controlPlane"]["certificateKey"] = json!(CERTIFICATE_KEY);
        }
        join
    }

    fn configure(&self, host: Host, documents: &[Value]) -> Result<()> {
        let texts: Vec<String> = documents.iter().map(|document| format!("{document}\n")).collect();
        self.put(host, self.config_path, &format!("---\n{}", texts.join("---\n")))
    }

    fn run(&self, host: Host, verb: &str, documents: &[Value]) -> Result<()> {
        self.configure(host, documents)?;
        self.lab.sh(host, &format!("timeout 200 kubeadm {verb} --config {} {IGNORE}", self.config_path)).map(drop)
    }

    /// The lab's CoreDNS predates the cache plugin's `disable`.
    fn mend_corefile(&self) -> Result<()> {
        let get = format!("{KUBECTL} -n kube-system get configmap coredns -o yaml");
        eventually("the Corefile to be replaced", 30, || {
            self.lab.sh(self.first, &format!("{get} | sed '/^ *disable /d' | {KUBECTL} replace -f -")).map(drop)
        })
    }
}

/// What a kubelet needs on the lab's hosts, which can raise no limit and share the machine's disk.
pub fn kubelet_config() -> Value {
    json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "failSwapOn": false,
        "oomScoreAdj": 0,
        "maxOpenFiles": 16384,
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {"nodefs.available": "0%", "imagefs.available": "0%"},
    })
}

pub fn merge(target: &mut Value, patch: &Value) {
    match (target.as_object_mut(), patch.as_object()) {
        (Some(fields), Some(changes)) => {
            for (key, value) in changes {
                match value {
                    Value::Null => drop(fields.remove(key)),
                    _ => merge(fields.entry(key).or_insert(Value::Null), value),
                }
            }
        }
        _ => *target = patch.clone(),
    }
}
