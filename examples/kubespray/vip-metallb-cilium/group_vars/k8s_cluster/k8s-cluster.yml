kube_version: v1.34.3
kube_network_plugin: cilium
cilium_kube_proxy_replacement: strict
kube_proxy_strict_arp: true
kube_service_addresses: 10.234.0.0/18
kube_pods_subnet: 10.234.64.0/18
enable_nodelocaldns: true
# Quorate does not need this, so it is never evaluated.
kubeadm_certificate_key: "{{ lookup('password', inventory_dir + '/never-read') }}"
