# The API is reached through the virtual IP. kubespray before 2.26 hangs on this.
ansible_user: ops
loadbalancer_apiserver:
  address: "{{ kube_vip_address }}"
  port: 6443
