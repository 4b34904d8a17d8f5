//! Paths and ports on a host. Those under `/etc/kubernetes` are kubeadm's.

pub const STATE_DIR: &str = "/var/lib/quorate";
pub const RECORD: &str = "/var/lib/quorate/record.json";
pub const BIN_DIR: &str = "/usr/local/bin";
/// Not among the other programs: an operator may keep their own `quorate` there, and a reset must leave it.
pub const UNIT_DIR: &str = "/etc/systemd/system";
pub const DAEMON: &str = "/usr/local/libexec/quorate";
/// Its subcommand that runs one task. The hosts' units name it.
pub const TASK_COMMAND: &str = "chore";
/// Likewise, since the host may have a `helm` of any age.
pub const HELM: &str = "/usr/local/libexec/quorate-helm";
pub const CNI_BIN_DIR: &str = "/opt/cni/bin";
pub const CNI_CONFIG_DIR: &str = "/etc/cni/net.d";
pub const KUBERNETES_DIR: &str = "/etc/kubernetes";
pub const PKI_DIR: &str = "/etc/kubernetes/pki";
pub const MANIFEST_DIR: &str = "/etc/kubernetes/manifests";
pub const CLUSTER_CA: &str = "/etc/kubernetes/pki/ca.crt";
pub const ETCD_CA: &str = "/etc/kubernetes/pki/etcd/ca.crt";
pub const SUPER_ADMIN_CONFIG: &str = "/etc/kubernetes/super-admin.conf";
pub const ADMIN_CONFIG: &str = "/etc/kubernetes/admin.conf";
pub const KUBELET_DIR: &str = "/var/lib/kubelet";
/// A link to the kubelet's present client certificate and key.
pub const KUBELET_CLIENT: &str = "/var/lib/kubelet/pki/kubelet-client-current.pem";
/// With `.crt` and `.key`.
pub const KUBELET_SERVER: &str = "/var/lib/kubelet/pki/kubelet-server";
pub const AUDIT_POLICY: &str = "/etc/quorate/audit-policy.yaml";
pub const AUDIT_DIR: &str = "/var/log/kubernetes/audit";
pub const OIDC_CA: &str = "/etc/quorate/oidc-ca.crt";
pub const ETCD_DATA_DIR: &str = "/var/lib/etcd";
/// Copies of etcd's data, and data that was moved aside, each in a folder named after the time.
pub const ETCD_KEPT_DIR: &str = "/var/lib/quorate/etcd-kept";
/// The user's variables for etcd. In the unit, anyone on the host could read them.
pub const ETCD_ENV: &str = "/etc/quorate/etcd.env";
/// `ETCD_INITIAL_CLUSTER*`, written when a member starts. It is not rendered, so a new member restarts no other.
pub const ETCD_MEMBERSHIP_ENV: &str = "/etc/quorate/etcd-membership.env";
pub const DAEMON_CONFIG: &str = "/etc/quorate/daemon.json";
/// The API servers that the daemon's balancer takes to be ready, as a JSON list.
pub const BALANCED_SERVERS: &str = "/var/lib/quorate/balanced-servers.json";
/// With `.crt` and `.key`.
pub const DAEMON_CLIENT: &str = "/etc/quorate/daemon-client";
/// Not `kube-vip.yaml`, which is what people call their own.
pub const KUBE_VIP_MANIFEST: &str = "/etc/kubernetes/manifests/quorate-kube-vip.yaml";
pub const KUBE_VIP_DIR: &str = "/etc/quorate/kube-vip";
pub const KUBE_VIP_CONFIG: &str = "/etc/quorate/kube-vip/kubeconfig";
pub const CONTAINERD_DIR: &str = "/var/lib/containerd";
pub const CONTAINERD_DROP_INS: &str = "/etc/containerd/conf.d";
/// Where containerd before 2.1 finds the drop-ins merged with Quorate's settings.
pub const CONTAINERD_MERGED: &str = "/run/quorate-containerd";
/// The digest of each install hook that has succeeded.
pub const HOOK_DIR: &str = "/var/lib/quorate/hooks";
pub const CONTAINERD_SOCKET: &str = "/run/containerd/containerd.sock";

pub const API_PORT: u16 = 6443;
pub const BALANCER_PORT: u16 = 6445;
pub const ETCD_CLIENT_PORT: u16 = 2379;
pub const ETCD_PEER_PORT: u16 = 2380;
pub const ETCD_METRICS_PORT: u16 = 2381;
pub const KUBELET_PORT: u16 = 10250;

/// The keys that all control planes share, relative to [`PKI_DIR`].
pub const SHARED_KEYS: [&str; 8] =
    ["ca.crt", "ca.key", "front-proxy-ca.crt", "front-proxy-ca.key", "etcd/ca.crt", "etcd/ca.key", "sa.key", "sa.pub"];
/// One more shared key, in a cluster that encrypts Secrets or has done so: the API servers' whole configuration.
pub const ENCRYPTION_KEY: &str = "quorate-encryption.yaml";
/// That key in a configuration that only reads with it. It is there while encryption is being turned on or off.
pub const ENCRYPTION_CHANGE: &str = "/etc/kubernetes/pki/quorate-encryption-change.yaml";

/// Every shared key that a cluster may have.
pub fn shared_key_names() -> impl Iterator<Item = &'static str> {
    SHARED_KEYS.into_iter().chain([ENCRYPTION_KEY])
}

/// The folders that a node's programs fill, and a reset removes whole.
pub const NODE_TREES: [&str; 7] = [
    KUBELET_DIR,
    "/var/log/pods",
    "/var/log/containers",
    CONTAINERD_DIR,
    "/opt/containerd",
    "/run/containerd",
    "/var/lib/cni",
];

/// Where each daemon tells the newest [epoch](crate::stored::epoch).
pub const EPOCH_PORT: u16 = 6446;

pub const KUBELET_CONFIG: &str = "/var/lib/kubelet/config.yaml";

pub const KUBELET_KUBECONFIG: &str = "/etc/kubernetes/kubelet.conf";

pub const KUBELET_FLAGS: &str = "/var/lib/kubelet/kubeadm-flags.env";

/// Where kubeadm and kubespray keep what makes a host part of a cluster.
pub const CLUSTER_FOLDERS: [&str; 3] = [PKI_DIR, MANIFEST_DIR, "/etc/kubernetes/ssl"];

/// A cache: a file that cannot be read counts as empty.
pub const MEMORY: &str = "/var/lib/quorate/api-servers.json";
