//! What becomes of the variables that Quorate has no setting for.

/// A variable whose loss would change the cluster in a way that matters: any but its harmless values is an error.
pub struct Vital {
    pub variables: &'static [&'static str],
    /// Besides being empty or off.
    pub harmless: &'static [&'static str],
    pub what: &'static str,
    /// The field with which an overlay takes the matter over, if there is one.
    pub path: &'static str,
}

const fn vital(
    variables: &'static [&'static str],
    harmless: &'static [&'static str],
    what: &'static str,
    path: &'static str,
) -> Vital {
    Vital { variables, harmless, what, path }
}

#[rustfmt::skip]
pub const VITAL: &[Vital] = &[
    vital(&["container_manager"], &["containerd"], "a container runtime other than containerd", "containerd.version"),
    vital(&["kata_containers_enabled", "gvisor_enabled"], &[], "a sandboxed container runtime", ""),
    vital(&["kube_encryption_resources"], &["secrets"], "encryption of more than Secrets", "apiServer.args.encryption-provider-config"),
    vital(&["cilium_encryption_enabled", "cilium_ipsec_enabled"], &[], "IPsec between pods", "addons.cilium.values.encryption"),
    vital(&["cilium_bgp_cluster_configs", "cilium_bgp_peering_policies", "cilium_loadbalancer_ip_pools"], &[], "Cilium's own objects for BGP or addresses", "addons.cilium-objects"),
    vital(&["calico_group_id"], &[], "route reflectors", ""),
    vital(&["kubernetes_audit_webhook"], &[], "an audit webhook", "apiServer.args.audit-webhook-config-file"),
    vital(&["kube_token_auth"], &[], "static tokens", "apiServer.args.token-auth-file"),
    vital(&["kube_webhook_token_auth"], &[], "an authentication webhook", "apiServer.args.authentication-token-webhook-config-file"),
    vital(&["kube_webhook_authorization"], &[], "an authorization webhook", "apiServer.args.authorization-webhook-config-file"),
    vital(&["kube_apiserver_use_authentication_config_file"], &[], "an authentication file", "apiServer.args.authentication-config"),
    vital(&["kube_apiserver_use_authorization_config_file"], &[], "an authorization file", "apiServer.args.authorization-config"),
    vital(&["kube_apiserver_admission_control_config_file", "kube_pod_security_use_default"], &[], "an admission file", "apiServer.args.admission-control-config-file"),
    vital(&["remove_anonymous_access"], &[], "a cluster-info that needs a login", ""),
    vital(&["kube_external_ca_mode"], &[], "an external CA", ""),
    vital(&["kubeadm_patches"], &[], "kubeadm's patches", ""),
    vital(&["cloud_provider", "external_cloud_provider"], &[], "a cloud provider", ""),
    vital(&["kube_network_plugin_multus"], &[], "Multus", "addons.multus"),
    vital(&["kube_apiserver_port"], &["6443"], "an API server port other than 6443", ""),
    vital(&["etcd_events_cluster_enabled"], &[], "a second etcd for events", ""),
    vital(&["dns_mode"], &["coredns", "coredns_dual"], "a cluster without CoreDNS", "kubelet.config.clusterDNS"),
    vital(&["ansible_become_method"], &["sudo", "ansible.builtin.sudo"], "a way to become root other than sudo", "ssh.user"),
];

/// Variables, with `*` for any text, and why Quorate can do without them.
#[rustfmt::skip]
pub const NOT_NEEDED: &[(&[&str], &str)] = &[
    (&["auto_renew_certificates_systemd_calendar"], "a certificate is renewed when a third of its life is left"),
    (&["ansible_*", "unsafe_show_logs", "retry_stagger", "ignore_assert_errors", "allow_unsupported_distribution_setup", "override_system_hostname", "*_retries", "drain_*", "upgrade_*", "reset_*"], "it steers Ansible's run"),
    (&["download_*", "local_release_dir", "credentials_dir", "artifacts_dir", "*_checksum", "*_checksums", "skip_downloads"], "Quorate fetches and verifies programs itself"),
    (&["kubeadm_certificate_key", "kubeadm_config_*", "kubeadm_init_timeout", "kubeadm_join_timeout", "kubeadm_ignore_preflight_errors", "kubeadm_patches_dir", "discovery_timeout"], "Quorate does not run kubeadm"),
    (&["kubeconfig_localhost*", "kubectl_localhost"], "`quorate kubeconfig` prints a kubeconfig"),
    (&["kubelet_csr_approver_*"], "`apply` signs the kubelets' certificates itself"),
    (&["kube_apiserver_insecure_port"], "no supported Kubernetes has that port"),
    (&["etcd_member_name"], "a new member is named after its host"),
    (&["kube_vip_interface", "kube_vip_bgp_routerid", "kube_vip_leader_election_enabled"], "Quorate works it out for each control plane"),
    (&["ping_access_ip"], "Quorate probes every address before it changes anything"),
    (&["loadbalancer_apiserver_*", "nginx_config_dir", "nginx_image_*", "haproxy_*"], "Quorate has its own balancer on each host"),
    (&["kube_owner", "kube_cert_group", "etcd_owner", "kube_script_dir", "kube_token_dir"], "Quorate's files belong to root, in kubeadm's layout"),
    (&["ip6", "access_ip6", "*_ipv6"], "the cluster has no use for it without `ipv6_stack`, or takes it from the ranges"),
    (&["no_proxy_exclude_workers"], "the proxy's exclusions name no other host"),
];

/// Unsupported variables for which there is something better to say than that.
#[rustfmt::skip]
pub const ADVICE: &[(&[&str], &str)] = &[
    (&["files_repo", "*_download_url", "*_url_base"], "set `artifacts.mirror` or `artifacts.directory`"),
    (&["*_image_repo"], "set `images.repository`, or a mirror in `images.registries`"),
    (&["*_registries", "*_registry_mirrors", "crio_registry_auth"], "set the same in `images.registries`"),
    (&["ipip", "ipip_mode"], "kubespray now calls it `calico_ipip_mode`"),
    (&["http_proxy"], "`proxy.url` has one proxy for HTTP and HTTPS"),
    (&["nameservers", "resolvconf_mode"], "the hosts' own resolvers are used"),
    (&["https_proxy_cert_file", "ntp_*"], "set it up with `files` and `hooks`"),
    (&["dashboard_enabled", "registry_enabled", "*_provisioner_enabled", "*_csi_enabled", "gateway_api_enabled"], "add its chart under `addons`, or install it once the cluster runs"),
    (&["ingress_*_enabled"], "ingress-nginx is retired: `addons.traefik` is built in, and any other chart goes under `addons`"),
    (&["calico_ip*_auto_method", "flannel_interface*"], "the pod network takes the interface that has each host's `ip`"),
    (&["calico_*", "typha_*", "cilium_*", "flannel_*", "metallb_*", "metrics_server_*", "local_path_provisioner_*", "cert_manager_*", "argocd_*"], "set the same through the add-on's `values`"),
    (&["kubelet_*"], "set the same through `kubelet.config`"),
];

/// Families of variables that count only when a field has a certain value.
pub const FAMILIES: &[(&str, &str, &[&str])] = &[
    ("calico_*", "network.plugin", &["calico"]),
    ("typha_*", "network.plugin", &["calico"]),
    ("cilium_*", "network.plugin", &["cilium"]),
    ("flannel_*", "network.plugin", &["flannel"]),
    ("kube_ovn_*", "network.plugin", &[]),
    ("kube_router_*", "network.plugin", &[]),
    ("macvlan_*", "network.plugin", &[]),
    ("weave_*", "network.plugin", &[]),
    ("docker_*", "containerd", &[]),
    ("crio_*", "containerd", &[]),
    ("kube_proxy_strict_arp", "network.kubeProxy", &["ipvs"]),
    ("kube_proxy_scheduler", "network.kubeProxy", &["ipvs"]),
    ("kube_proxy_*", "network.kubeProxy", &["ipvs", "iptables", "nftables"]),
];

/// Switches whose names do not follow the `PREFIX_enabled` pattern.
pub const SWITCHES: &[(&str, &str)] = &[
    ("kube_oidc_*", "kube_oidc_auth"),
    ("audit_*", "kubernetes_audit"),
    ("nodelocaldns_*", "enable_nodelocaldns"),
    ("kube_encryption_*", "kube_encrypt_secret_data"),
];

/// A name that starts like this may belong to a kubespray release that `defaults` does not cover.
pub const PREFIXES: [&str; 10] =
    ["kube_", "kubelet_", "kubeadm_", "etcd_", "containerd_", "coredns_", "calico_", "cilium_", "flannel_", "metallb_"];

pub fn matches(pattern: &str, name: &str) -> bool {
    match pattern.split_once('*') {
        Some((start, end)) => name.strip_prefix(start).is_some_and(|rest| rest.ends_with(end)),
        None => pattern == name,
    }
}

pub fn lookup(rules: &[(&[&str], &'static str)], name: &str) -> Option<&'static str> {
    rules.iter().find(|(patterns, _)| patterns.iter().any(|pattern| matches(pattern, name))).map(|(_, note)| *note)
}
