//! Every variable that Quorate has a setting for. A new setting gets a row here, and the manual's table follows.

use super::groups::Scope;
use super::kind::Kind::{
    self, Count, Flag, Flags, Gates, Mapping, Number, Prefix, Range, Switch, Text, Texts, Version,
};

/// A variable whose value goes into one field as it is.
pub struct Row {
    pub variable: &'static str,
    pub path: &'static str,
    pub kind: Kind,
    /// A switch that has to be on.
    pub only_if: Option<&'static str>,
    /// The value in kubespray's sample, where Quorate needs nothing written to get the same.
    pub neutral: Option<&'static str>,
}

impl Row {
    const fn only_if(self, switch: &'static str) -> Self {
        Self { only_if: Some(switch), ..self }
    }

    pub const fn neutral(self, value: &'static str) -> Self {
        Self { neutral: Some(value), ..self }
    }

    pub fn scope(&self) -> Scope {
        match self.path.split('.').next() {
            Some("etcd") => Scope::Etcd,
            Some("kubernetes" | "kubelet" | "containerd" | "runc" | "cni") => Scope::Nodes,
            _ => Scope::ControlPlanes,
        }
    }
}

pub const fn row(variable: &'static str, kind: Kind, path: &'static str) -> Row {
    Row { variable, path, kind, only_if: None, neutral: None }
}

const fn flag(variable: &'static str, path: &'static str) -> Row {
    row(variable, Flag, path)
}

const OIDC: &str = "kube_oidc_auth";
const AUDIT: &str = "kubernetes_audit";

/// Of two rows for one field, the later one wins.
#[rustfmt::skip]
pub const ROWS: &[Row] = &[
    row("cluster_name", Text, "name"),
    row("dns_domain", Text, "dns.domain"),
    row("upstream_dns_servers", Texts, "dns.upstreams"),
    row("searchdomains", Texts, "dns.searchDomains"),
    row("drain_timeout", Kind::Time, "upgrade.drainTimeout"),
    row("enable_nodelocaldns", Switch, "dns.localCache"),
    row("kube_version", Version, "kubernetes.version"),
    row("etcd_version", Version, "etcd.version"),
    row("coredns_version", Version, "dns.version"),
    row("containerd_version", Version, "containerd.version"),
    row("runc_version", Version, "runc.version"),
    row("cni_version", Version, "cni.version"),
    row("kube_pods_subnet", Range, "network.pods"),
    row("kube_service_addresses", Range, "network.services"),
    row("kube_network_node_prefix", Prefix, "network.nodePrefix"),

    flag("authorization_modes", "apiServer.args.authorization-mode").neutral("Node,RBAC"),
    flag("event_ttl_duration", "apiServer.args.event-ttl").neutral("1h0m0s"),
    flag("kube_api_aggregator_routing", "apiServer.args.enable-aggregator-routing"),
    flag("kube_api_anonymous_auth", "apiServer.args.anonymous-auth").neutral("true"),
    flag("kube_api_runtime_config", "apiServer.args.runtime-config"),
    flag("kube_apiserver_disable_admission_plugins", "apiServer.args.disable-admission-plugins"),
    flag("kube_apiserver_enable_admission_plugins", "apiServer.args.enable-admission-plugins"),
    flag("kube_apiserver_etcd_compaction_interval", "apiServer.args.etcd-compaction-interval"),
    flag("kube_apiserver_node_port_range", "apiServer.args.service-node-port-range"),
    flag("kube_apiserver_pod_eviction_not_ready_timeout_seconds", "apiServer.args.default-not-ready-toleration-seconds"),
    flag("kube_apiserver_pod_eviction_unreachable_timeout_seconds", "apiServer.args.default-unreachable-toleration-seconds"),
    flag("kube_apiserver_request_timeout", "apiServer.args.request-timeout"),
    flag("kube_apiserver_service_account_lookup", "apiServer.args.service-account-lookup"),
    flag("kubelet_preferred_address_types", "apiServer.args.kubelet-preferred-address-types"),
    row("kube_oidc_url", Text, "security.oidc.issuerUrl").only_if(OIDC),
    row("kube_oidc_client_id", Text, "security.oidc.clientId").only_if(OIDC),
    row("kube_oidc_username_claim", Text, "security.oidc.usernameClaim").only_if(OIDC),
    row("kube_oidc_username_prefix", Text, "security.oidc.usernamePrefix").only_if(OIDC),
    row("kube_oidc_groups_claim", Text, "security.oidc.groupsClaim").only_if(OIDC),
    row("kube_oidc_groups_prefix", Text, "security.oidc.groupsPrefix").only_if(OIDC),
    row("audit_log_maxage", Count, "security.audit.maxAge").only_if(AUDIT),
    row("audit_log_maxbackups", Count, "security.audit.maxBackups").only_if(AUDIT),
    row("audit_log_maxsize", Count, "security.audit.maxSize").only_if(AUDIT),

    flag("kube_controller_manager_leader_elect_lease_duration", "controllerManager.args.leader-elect-lease-duration"),
    flag("kube_controller_manager_leader_elect_renew_deadline", "controllerManager.args.leader-elect-renew-deadline"),
    flag("kube_controller_node_monitor_grace_period", "controllerManager.args.node-monitor-grace-period"),
    flag("kube_controller_node_monitor_period", "controllerManager.args.node-monitor-period"),
    flag("kube_controller_terminated_pod_gc_threshold", "controllerManager.args.terminated-pod-gc-threshold"),
    flag("kube_scheduler_leader_elect_lease_duration", "scheduler.args.leader-elect-lease-duration"),
    flag("kube_scheduler_leader_elect_renew_deadline", "scheduler.args.leader-elect-renew-deadline"),

    flag("kube_profiling", "apiServer.args.profiling"),
    flag("kube_profiling", "controllerManager.args.profiling"),
    flag("kube_profiling", "scheduler.args.profiling"),
    flag("tls_min_version", "apiServer.args.tls-min-version"),
    flag("tls_min_version", "controllerManager.args.tls-min-version"),
    flag("tls_min_version", "scheduler.args.tls-min-version"),
    row("tls_min_version", Text, "kubelet.config.tlsMinVersion"),
    flag("tls_cipher_suites", "apiServer.args.tls-cipher-suites"),
    flag("tls_cipher_suites", "controllerManager.args.tls-cipher-suites"),
    flag("tls_cipher_suites", "scheduler.args.tls-cipher-suites"),
    row("tls_cipher_suites", Texts, "kubelet.config.tlsCipherSuites"),
    flag("kube_feature_gates", "apiServer.args.feature-gates"),
    flag("kube_feature_gates", "controllerManager.args.feature-gates"),
    flag("kube_feature_gates", "scheduler.args.feature-gates"),
    row("kube_feature_gates", Gates, "kubelet.config.featureGates"),
    flag("kube_apiserver_feature_gates", "apiServer.args.feature-gates"),
    flag("kube_controller_feature_gates", "controllerManager.args.feature-gates"),
    flag("kube_scheduler_feature_gates", "scheduler.args.feature-gates"),
    row("kubelet_feature_gates", Gates, "kubelet.config.featureGates"),
    row("kube_kubeadm_apiserver_extra_args", Flags, "apiServer.args"),
    row("kube_kubeadm_controller_extra_args", Flags, "controllerManager.args"),
    row("kube_kubeadm_scheduler_extra_args", Flags, "scheduler.args"),

    flag("etcd_compaction_retention", "etcd.args.auto-compaction-retention"),
    row("etcd_election_timeout", Count, "etcd.electionTimeout"),
    row("etcd_heartbeat_interval", Count, "etcd.heartbeatInterval"),
    flag("etcd_log_level", "etcd.args.log-level"),
    flag("etcd_max_request_bytes", "etcd.args.max-request-bytes"),
    flag("etcd_max_snapshots", "etcd.args.max-snapshots"),
    flag("etcd_max_wals", "etcd.args.max-wals"),
    flag("etcd_metrics", "etcd.args.metrics"),
    row("etcd_quota_backend_bytes", Text, "etcd.quota"),
    row("etcd_data_dir", Text, "etcd.dataDir").neutral("/var/lib/etcd"),
    flag("etcd_snapshot_count", "etcd.args.snapshot-count"),
    flag("etcd_tls_cipher_suites", "etcd.args.cipher-suites"),
    row("etcd_extra_vars", Flags, "etcd.env"),

    row("eviction_hard", Flags, "kubelet.config.evictionHard"),
    row("kube_cpu_reserved", Text, "kubelet.config.kubeReserved.cpu"),
    row("kube_memory_reserved", Text, "kubelet.config.kubeReserved.memory"),
    row("kube_ephemeral_storage_reserved", Text, "kubelet.config.kubeReserved.ephemeral-storage"),
    row("kube_pid_reserved", Text, "kubelet.config.kubeReserved.pid"),
    row("system_cpu_reserved", Text, "kubelet.config.systemReserved.cpu"),
    row("system_memory_reserved", Text, "kubelet.config.systemReserved.memory"),
    row("system_ephemeral_storage_reserved", Text, "kubelet.config.systemReserved.ephemeral-storage"),
    row("system_pid_reserved", Text, "kubelet.config.systemReserved.pid"),
    row("kube_read_only_port", Number, "kubelet.config.readOnlyPort"),
    row("kube_resolv_conf", Text, "kubelet.config.resolvConf"),
    row("kubelet_cpu_manager_policy", Text, "kubelet.config.cpuManagerPolicy"),
    row("kubelet_cpu_manager_policy_options", Flags, "kubelet.config.cpuManagerPolicyOptions"),
    row("kubelet_event_record_qps", Number, "kubelet.config.eventRecordQPS"),
    row("kubelet_fail_cgroup_v1", Switch, "kubelet.config.failCgroupV1"),
    row("kubelet_fail_swap_on", Switch, "kubelet.config.failSwapOn"),
    row("kubelet_image_gc_high_threshold", Number, "kubelet.config.imageGCHighThresholdPercent"),
    row("kubelet_image_gc_low_threshold", Number, "kubelet.config.imageGCLowThresholdPercent"),
    row("kubelet_logfiles_max_nr", Number, "kubelet.config.containerLogMaxFiles"),
    row("kubelet_logfiles_max_size", Text, "kubelet.config.containerLogMaxSize"),
    row("kubelet_make_iptables_util_chains", Switch, "kubelet.config.makeIPTablesUtilChains"),
    row("kubelet_max_pods", Number, "kubelet.config.maxPods"),
    row("kubelet_pod_pids_limit", Number, "kubelet.config.podPidsLimit"),
    row("kubelet_seccomp_default", Switch, "kubelet.config.seccompDefault"),
    row("kubelet_shutdown_grace_period", Text, "kubelet.config.shutdownGracePeriod"),
    row("kubelet_shutdown_grace_period_critical_pods", Text, "kubelet.config.shutdownGracePeriodCriticalPods"),
    row("kubelet_status_update_frequency", Text, "kubelet.config.nodeStatusUpdateFrequency"),
    row("kubelet_streaming_connection_idle_timeout", Text, "kubelet.config.streamingConnectionIdleTimeout"),
    row("kubelet_swap_behavior", Text, "kubelet.config.memorySwap.swapBehavior"),
    row("kubelet_topology_manager_policy", Text, "kubelet.config.topologyManagerPolicy"),
    row("kubelet_topology_manager_scope", Text, "kubelet.config.topologyManagerScope"),
    row("kubelet_config_extra_args", Mapping, "kubelet.config"),
];

/// The variables that `cluster`, `hosts` and `ssh` interpret, with their field and a remark for the manual.
#[rustfmt::skip]
pub const INTERPRETED: &[(&[&str], &str, &str)] = &[
    (&["ip"], "hosts[].address", ""),
    (&["access_ip"], "hosts[].advertise", "Where it differs from `ip`"),
    (&["ip6", "access_ip6"], "hosts[].secondaryAddress", "Without `ipv4_stack`, they take the place of `ip` and `access_ip`"),
    (&["kube_override_hostname"], "hosts[].name", "Default: the name in the inventory"),
    (&["node_labels"], "hosts[].labels", ""),
    (&["node_taints"], "hosts[].taints", ""),
    (&["kubelet_node_config_extra_args"], "hosts[].kubelet.config", "On workers. A variable for `kubelet.config` goes here too, where hosts differ in it"),
    (&["auto_renew_certificates"], "certificates.autoRenew", "If it is off, a new cluster renews them all the same"),
    (&["kube_encrypt_secret_data"], "security.encryptSecrets", "With a new key. If it is off, a new cluster encrypts all the same"),
    (&["kubelet_rotate_server_certificates"], "security.kubeletCertificates", "`apply` signs and renews them"),
    (&["kubernetes_audit", "audit_policy_custom_rules"], "security.audit", "Without custom rules, the policy is Quorate's"),
    (&["kube_oidc_ca_cert"], "security.oidc.ca", "With `kube_oidc_auth`. `kube_oidc_ca_file` alone is refused"),
    (&super::settings::KUBE_PROXY_VARIABLES, "kubeProxy.config", "Those that apply to its mode"),
    (&["etcd_deployment_type", "etcd_kubeadm_enabled"], "hosts[].roles", "With `kubeadm`, only the control planes run etcd"),
    (&["ansible_host", "ansible_ssh_host"], "hosts[].ssh.host", "Default: the name in the inventory"),
    (&["ansible_port", "ansible_ssh_port"], "ssh.port", ""),
    (&["ansible_user", "ansible_ssh_user"], "ssh.user", ""),
    (&["ansible_private_key_file", "ansible_ssh_private_key_file"], "ssh.identityFile", ""),
    (&["ansible_ssh_args", "ansible_ssh_common_args", "ansible_ssh_extra_args"], "ssh.options", "`-J` becomes `ssh.jump`"),
    (&["ansible_connection"], "hosts[].ssh.host", "`local` becomes SSH to `localhost`"),
    (&["kube_network_plugin"], "network.plugin", "`cni` and `custom_cni` become `none`"),
    (&["ipv6_stack", "enable_dual_stack_networks", "ipv4_stack"], "network.secondary", "Without `ipv4_stack`, the IPv6 ranges go to `network` itself"),
    (&["kube_pods_subnet_ipv6"], "network.secondary.pods", ""),
    (&["kube_service_addresses_ipv6"], "network.secondary.services", ""),
    (&["kube_network_node_prefix_ipv6"], "network.secondary.nodePrefix", ""),
    (&["kube_image_repo"], "images.repository", "It then applies to the images of every registry"),
    (&["containerd_registries_mirrors", "containerd_insecure_registries", "containerd_registry_auth"], "images.registries", "A password is not written: `passwordEnv` names a variable for it"),
    (&["https_proxy", "http_proxy"], "proxy.url", "A password is not written: `proxy.passwordEnv` names a variable for it, or set `proxy.passwordFile`"),
    (&["no_proxy", "additional_no_proxy"], "proxy.noProxy", ""),
    (&["preinstall_selinux_state"], "hostPolicy.selinux", "Only if it is written. `disabled` becomes `permissive`, and a written `kubelet_fail_swap_on: true` gives `hostPolicy.swap`"),
    (&["kube_proxy_mode"], "network.kubeProxy", ""),
    (&["kube_proxy_strict_arp"], "network.strictArp", "On by itself with MetalLB or a virtual IP"),
    (&["kube_proxy_remove", "cilium_kube_proxy_replacement", "calico_bpf_enabled"], "network.kubeProxy", "Gives `none`"),
    (&["loadbalancer_apiserver"], "endpoint.host", "Its `port` becomes `endpoint.port`"),
    (&["apiserver_loadbalancer_domain_name"], "endpoint.extraNames", "`endpoint.host` if the balancer has no `address`"),
    (&["supplementary_addresses_in_ssl_keys"], "endpoint.extraNames", ""),
    (&["kube_vip_enabled", "kube_vip_controlplane_enabled", "kube_vip_address"], "endpoint.virtualIp", ""),
    (&["kube_vip_arp_enabled", "kube_vip_bgp_enabled", "kube_vip_services_enabled"], "endpoint.virtualIp.provider", "`builtin`, or `kube-vip` for BGP or Services"),
    (&["kube_vip_version"], "endpoint.virtualIp.kubeVip.version", ""),
    (&["kube_vip_local_as", "kube_vip_bgp_peeraddress", "kube_vip_bgp_peeras", "kube_vip_bgppeers"], "endpoint.virtualIp.kubeVip.bgp", "Passwords are not carried"),
    (&["kube_vip_leaseduration", "kube_vip_renewdeadline", "kube_vip_retryperiod", "kube_vip_services_interface", "kube_vip_bgp_sourceif"], "endpoint.virtualIp.kubeVip.env", ""),
    (&["metallb_enabled", "metallb_config", "metallb_ip_range"], "addons.metallb.pools", "With `layer3`, `addons.metallb.peers` too"),
    (&["metallb_speaker_enabled"], "addons.metallb.values.speaker.enabled", ""),
    (&["containerd_storage_dir"], "containerd.root", "On the host, where hosts differ in it, as for the next three"),
    (&["containerd_additional_runtimes", "containerd_default_runtime"], "containerd.runtimes", ""),
    (&["kubelet_custom_flags"], "kubelet.args", ""),
    (&["additional_sysctl"], "sysctls", ""),
    (&["apiserver_extra_volumes", "controller_manager_extra_volumes", "scheduler_extra_volumes"], "apiServer.volumes", "And those of the other two"),
    (&["helm_enabled"], "helm", ""),
    (&["local_path_provisioner_enabled", "cert_manager_enabled", "argocd_enabled"], "addons", "`local-path`, `cert-manager` and `argo-cd`, at Quorate's versions of their charts"),
    (&["local_path_provisioner_claim_root"], "addons.local-path.values.nodePathMap", ""),
    (&["peer_with_router", "peers", "global_as_num"], "addons.calico.peers", "Every node must have the same peers"),
    (&["cilium_encryption_enabled", "cilium_encryption_type"], "addons.cilium.values.encryption", "IPsec needs a key, and so an overlay"),
    (&["metrics_server_enabled"], "addons.metrics-server", ""),
    (&["metrics_server_metric_resolution"], "addons.metrics-server.values.args", ""),
    (&["cilium_tunnel_mode"], "addons.cilium.values.tunnelProtocol", "`disabled` gives `routingMode: native`"),
    (&["cilium_ipam_mode"], "addons.cilium.values.ipam.mode", "`cluster-pool` becomes `kubernetes`, with the same range"),
    (&["cilium_extra_values"], "addons.cilium.values", ""),
    (&["calico_vxlan_mode", "calico_ipip_mode", "calico_network_backend", "calico_pool_cidr", "calico_pool_blocksize", "nat_outgoing", "nat_outgoing_ipv6"], "addons.calico.values.installation.calicoNetwork", ""),
];

pub fn mapped_names() -> impl Iterator<Item = &'static str> {
    ROWS.iter()
        .chain(super::addons::ROWS)
        .map(|row| row.variable)
        .chain(INTERPRETED.iter().flat_map(|(names, ..)| names.iter().copied()))
}
