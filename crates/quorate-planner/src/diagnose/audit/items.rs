//! The benchmark's items, by its numbers and in Quorate's words.

use quorate_model::base::StaticPod;

use super::Files::*;
use super::Part::Etcd;
use super::Test::*;
use super::Wanted::*;
use super::{Files, Item, Part, Test};

const API: Part = Part::Pod(StaticPod::ApiServer);
const MANAGER: Part = Part::Pod(StaticPod::ControllerManager);
const SCHEDULER: Part = Part::Pod(StaticPod::Scheduler);
const ROOT: &str = "root:root";
const ENABLED: &str = "enable-admission-plugins";
const DISABLED: &str = "disable-admission-plugins";

const fn item(number: &'static str, title: &'static str, test: Test) -> Item {
    Item { number, title, test, left: Option::None }
}

impl Item {
    const fn left(self, why: &'static str) -> Self {
        Self { left: Some(why), ..self }
    }
}

#[rustfmt::skip]
pub(super) const ALL: &[Item] = &[
    item("1.1.1", "The API server's manifest: mode 600 or less", Mode(Manifest(API), 0o600)),
    item("1.1.2", "The API server's manifest: owner", Owner(Manifest(API), ROOT)),
    item("1.1.3", "The controller manager's manifest: mode 600 or less", Mode(Manifest(MANAGER), 0o600)),
    item("1.1.4", "The controller manager's manifest: owner", Owner(Manifest(MANAGER), ROOT)),
    item("1.1.5", "The scheduler's manifest: mode 600 or less", Mode(Manifest(SCHEDULER), 0o600)),
    item("1.1.6", "The scheduler's manifest: owner", Owner(Manifest(SCHEDULER), ROOT)),
    item("1.1.7", "etcd's manifest: mode 600 or less", Mode(Manifest(Etcd), 0o600)),
    item("1.1.8", "etcd's manifest: owner", Owner(Manifest(Etcd), ROOT)),
    item("1.1.9", "The CNI plugins' files: mode 600 or less", Mode(CniState, 0o600)).left("the plugins choose the mode, and the files hold only addresses"),
    item("1.1.10", "The CNI plugins' files: owner", Owner(CniState, ROOT)),
    item("1.1.11", "etcd's data: mode 700 or less", Mode(EtcdData, 0o700)),
    item("1.1.12", "etcd's data: owner", Owner(EtcdData, "etcd:etcd")).left("etcd runs as root, to read keys that 1.1.19 keeps for root"),
    item("1.1.13", "The administrators' kubeconfigs: mode 600 or less", Mode(Kubeconfigs(&["admin.conf", "super-admin.conf"]), 0o600)),
    item("1.1.14", "The administrators' kubeconfigs: owner", Owner(Kubeconfigs(&["admin.conf", "super-admin.conf"]), ROOT)),
    item("1.1.15", "scheduler.conf: mode 600 or less", Mode(Kubeconfigs(&["scheduler.conf"]), 0o600)),
    item("1.1.16", "scheduler.conf: owner", Owner(Kubeconfigs(&["scheduler.conf"]), ROOT)),
    item("1.1.17", "controller-manager.conf: mode 600 or less", Mode(Kubeconfigs(&["controller-manager.conf"]), 0o600)),
    item("1.1.18", "controller-manager.conf: owner", Owner(Kubeconfigs(&["controller-manager.conf"]), ROOT)),
    item("1.1.19", "The folder of keys: owner", Owner(Pki(""), ROOT)),
    item("1.1.20", "Certificates: mode 644 or less", Mode(Pki(".crt"), 0o644)),
    item("1.1.21", "Keys: mode 600 or less", Mode(Pki(".key"), 0o600)),
    item("1.2.1", "No anonymous requests", Flags(API, &["anonymous-auth"], Is("false"))).left("health checks and kubeadm's joins are anonymous, and RBAC allows them no more"),
    item("1.2.2", "No file of static tokens", Flags(API, &["token-auth-file"], Unset)),
    item("1.2.3", "Services get no external IPs", Flags(API, &[ENABLED], Has("DenyServiceExternalIPs"))).left("it breaks Services that use them"),
    item("1.2.4", "A client certificate for kubelets", Flags(API, &["kubelet-client-certificate", "kubelet-client-key"], Set)),
    item("1.2.5", "Kubelets' certificates are verified", Flags(API, &["kubelet-certificate-authority"], Set)),
    item("1.2.6", "Requests are authorised", Flags(API, &["authorization-mode"], Lacks("AlwaysAllow"))),
    item("1.2.7", "The Node authoriser is on", Flags(API, &["authorization-mode"], Has("Node"))),
    item("1.2.8", "RBAC is on", Flags(API, &["authorization-mode"], Has("RBAC"))),
    item("1.2.9", "Events are rate-limited", Flags(API, &[ENABLED], Has("EventRateLimit"))).left("it is alpha, and its limits depend on the cluster"),
    item("1.2.10", "Admission is not switched off", Flags(API, &[ENABLED], Lacks("AlwaysAdmit"))),
    item("1.2.11", "Every start pulls its image", Flags(API, &[ENABLED], Has("AlwaysPullImages"))).left("pods would not start without their registry"),
    item("1.2.12", "Service accounts are admitted", Flags(API, &[DISABLED], Lacks("ServiceAccount"))),
    item("1.2.13", "Namespaces that end take nothing new", Flags(API, &[DISABLED], Lacks("NamespaceLifecycle"))),
    item("1.2.14", "A kubelet changes only its own Node", Flags(API, &[ENABLED], Has("NodeRestriction"))),
    item("1.2.15", "No profiling of the API server", Flags(API, &["profiling"], Is("false"))),
    item("1.2.16", "An audit log is written", Flags(API, &["audit-log-path"], Set)),
    item("1.2.17", "It is kept for 30 days", Flags(API, &["audit-log-maxage"], AtLeast(30))),
    item("1.2.18", "Ten of its files are kept", Flags(API, &["audit-log-maxbackup"], AtLeast(10))),
    item("1.2.19", "Each holds 100 MB", Flags(API, &["audit-log-maxsize"], AtLeast(100))),
    item("1.2.20", "The requests' timeout fits", ByHand),
    item("1.2.21", "A deleted token is refused", Flags(API, &["service-account-lookup"], Usually("true"))),
    item("1.2.22", "Tokens have a key of their own", Flags(API, &["service-account-key-file"], Set)),
    item("1.2.23", "A client certificate for etcd", Flags(API, &["etcd-certfile", "etcd-keyfile"], Set)),
    item("1.2.24", "The API server has a certificate", Flags(API, &["tls-cert-file", "tls-private-key-file"], Set)),
    item("1.2.25", "Clients' certificates are verified", Flags(API, &["client-ca-file"], Set)),
    item("1.2.26", "etcd's certificate is verified", Flags(API, &["etcd-cafile"], Set)),
    item("1.2.27", "Encryption at rest is configured", Flags(API, &["encryption-provider-config"], Set)),
    item("1.2.28", "Its provider is a strong one", Provider),
    item("1.2.29", "The API server's ciphers are strong", Flags(API, &["tls-cipher-suites"], StrongCiphers)),
    item("1.2.30", "Pods' tokens are not extended", Flags(API, &["service-account-extend-token-expiration"], Is("false"))).left("a program that reads its token only once would fail after an hour"),
    item("1.3.1", "A limit on ended pods is chosen", Flags(MANAGER, &["terminated-pod-gc-threshold"], Set)).left("Kubernetes' own is 12,500, and a lower one deletes Jobs' logs"),
    item("1.3.2", "No profiling of the controller manager", Flags(MANAGER, &["profiling"], Is("false"))),
    item("1.3.3", "Each controller has its own account", Flags(MANAGER, &["use-service-account-credentials"], Is("true"))),
    item("1.3.4", "It has the key for tokens", Flags(MANAGER, &["service-account-private-key-file"], Set)),
    item("1.3.5", "Pods are given the CA", Flags(MANAGER, &["root-ca-file"], Set)),
    item("1.3.6", "Kubelets' serving certificates can be renewed", Flags(MANAGER, &["feature-gates"], Lacks("RotateKubeletServerCertificate=false"))),
    item("1.3.7", "The controller manager is on loopback", Flags(MANAGER, &["bind-address"], Is("127.0.0.1"))),
    item("1.4.1", "No profiling of the scheduler", Flags(SCHEDULER, &["profiling"], Is("false"))),
    item("1.4.2", "The scheduler is on loopback", Flags(SCHEDULER, &["bind-address"], Is("127.0.0.1"))),
    item("2.1", "etcd has TLS for clients", Flags(Etcd, &["cert-file", "key-file"], Set)),
    item("2.2", "Its clients need certificates", Flags(Etcd, &["client-cert-auth"], Is("true"))),
    item("2.3", "It signs no certificate for itself", Flags(Etcd, &["auto-tls"], IsNot("true"))),
    item("2.4", "etcd has TLS for peers", Flags(Etcd, &["peer-cert-file", "peer-key-file"], Set)),
    item("2.5", "Its peers need certificates", Flags(Etcd, &["peer-client-cert-auth"], Is("true"))),
    item("2.6", "It signs none for its peer port", Flags(Etcd, &["peer-auto-tls"], IsNot("true"))),
    item("2.7", "etcd has a CA of its own", OwnEtcdCa),
    item("3.1.1", "People use no client certificates", ByHand),
    item("3.1.2", "People use no service accounts' tokens", ByHand),
    item("3.1.3", "People use no bootstrap tokens", ByHand),
    item("3.2.1", "There is an audit policy", Flags(API, &["audit-policy-file"], Set)),
    item("3.2.2", "It covers what matters", ByHand),
    item("4.1.1", "The kubelet's unit: mode 600 or less", Mode(KubeletUnit, 0o600)),
    item("4.1.2", "The kubelet's unit: owner", Owner(KubeletUnit, ROOT)),
    item("4.1.3", "kube-proxy's kubeconfig on the host: mode 600 or less", Mode(Files::None, 0o600)),
    item("4.1.4", "kube-proxy's kubeconfig on the host: owner", Owner(Files::None, ROOT)),
    item("4.1.5", "The kubelet's kubeconfig: mode 600 or less", Mode(KubeletKubeconfig, 0o600)),
    item("4.1.6", "The kubelet's kubeconfig: owner", Owner(KubeletKubeconfig, ROOT)),
    item("4.1.7", "The kubelet's CA: mode 644 or less", Mode(KubeletCa, 0o644)),
    item("4.1.8", "The kubelet's CA: owner", Owner(KubeletCa, ROOT)),
    item("4.1.9", "The kubelet's configuration: mode 600 or less", Mode(KubeletConfig, 0o600)),
    item("4.1.10", "The kubelet's configuration: owner", Owner(KubeletConfig, ROOT)),
    item("4.2.1", "No anonymous requests to the kubelet", Kubelet("anonymous-auth", "/authentication/anonymous/enabled", Is("false"))),
    item("4.2.2", "Its requests are authorised", Kubelet("authorization-mode", "/authorization/mode", Is("Webhook"))),
    item("4.2.3", "It verifies clients' certificates", Kubelet("client-ca-file", "/authentication/x509/clientCAFile", Set)),
    item("4.2.4", "It has no read-only port", Kubelet("read-only-port", "/readOnlyPort", Usually("0"))),
    item("4.2.5", "Idle streams end", Kubelet("streaming-connection-idle-timeout", "/streamingConnectionIdleTimeout", IsNot("0"))),
    item("4.2.6", "It keeps its iptables chains", Kubelet("make-iptables-util-chains", "/makeIPTablesUtilChains", Usually("true"))),
    item("4.2.7", "The Node has its host's name", Kubelet("hostname-override", "", Unset)).left("the file names the Node, whatever the host is called later"),
    item("4.2.8", "Its rate of Events fits", ByHand),
    item("4.2.9", "It has a serving certificate", Kubelet("tls-cert-file", "/tlsCertFile", Set)),
    item("4.2.10", "It renews its client certificate", Kubelet("rotate-certificates", "/rotateCertificates", Is("true"))),
    item("4.2.11", "It may renew its serving certificate", Kubelet("", "/featureGates/RotateKubeletServerCertificate", Usually("true"))),
    item("4.2.12", "Its ciphers are strong", Kubelet("tls-cipher-suites", "/tlsCipherSuites", StrongCiphers)),
    item("4.2.13", "A pod's processes are limited", Kubelet("pod-max-pids", "/podPidsLimit", AtLeast(1))),
    item("4.2.14", "Pods get a seccomp profile", Kubelet("seccomp-default", "/seccompDefault", Is("true"))).left("it breaks pods that need a call which the profile forbids"),
    item("4.3.1", "kube-proxy's metrics are on loopback", ProxyMetrics),
];
