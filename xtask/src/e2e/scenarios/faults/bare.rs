//! The faults of bare hosts and of the file.

use super::super::{N1, N2, N3, N4};
use super::case::{Case, error, warning};
use crate::lab::{Direction, OPERATOR};

/// Every host has it, until a case takes it away.
pub const POD_RESOLVER: &str = "/etc/resolv.pods";
/// On no network that the hosts share.
const ISLAND: &str = "198.18.9.15";

pub const ROUNDS: &[&[Case]] = &[
    &[
        Case {
            inject: "systemd-run --quiet --unit web busybox httpd -f -p 6443 -h /tmp
                     retry sh -c 'ss -Hltn | grep -q :6443'",
            undo: "systemctl stop web",
            kubeadm: &["ERROR Port-6443"],
            ..error("Host set-up", "A web server listens on 6443", N1, "port-in-use", "off port 6443")
        },
        Case {
            inject: "mkdir -p /var/lib/etcd/member/snap; echo old >/var/lib/etcd/member/snap/db",
            undo: "rm -r /var/lib/etcd",
            kubeadm: &["ERROR DirAvailable--var-lib-etcd"],
            ..error("Stale state", "An old etcd data folder", N2, "foreign-state", "move them away")
        },
        Case {
            inject: "mv /etc/resolv.conf /root/",
            undo: "mv /root/resolv.conf /etc/",
            ..error("Host set-up", "`/etc/resolv.conf` is deleted", N3, "resolver-missing", "restore the file")
        },
        Case {
            inject: "cp /etc/resolv.conf /root/; echo nameserver 127.0.0.1 >/etc/resolv.conf",
            undo: "mv /root/resolv.conf /etc/",
            ..error("Host set-up", "The resolver is on loopback", N4, "resolver-loop", "outside loopback")
        },
    ],
    &[
        Case {
            inject: "echo '/swap.img none swap sw 0 0' >>/etc/fstab",
            undo: "sed -i /swap/d /etc/fstab",
            ..warning("Host set-up", "Swap is off, but still in `/etc/fstab`", N1, "swap-returns", "/etc/fstab")
        },
        Case {
            inject: "mkdir -p /etc/cni/net.d; echo '{}' >/etc/cni/net.d/10-calico.conflist",
            undo: "rm -r /etc/cni",
            ..error("Stale state", "Another pod network's configuration", N2, "foreign-state", "move them away")
        },
        Case {
            inject: "ip route add 10.244.8.0/24 dev eth1",
            undo: "ip route delete 10.244.8.0/24",
            ..error("Ranges", "A host has a route into the pod range", N3, "range-overlap", "network.pods")
        },
        Case {
            inject: "cp /etc/machine-id /root/",
            on_lab: |lab| {
                lab.sh(N4, &format!("echo {} >/etc/machine-id", lab.sh(N1, "cat /etc/machine-id")?.trim())).map(drop)
            },
            undo: "cat /root/machine-id >/etc/machine-id",
            blamed: Some(&[N1, N4]),
            ..warning("Host set-up", "A clone has another's machine ID", N4, "machine-id-duplicate", "/etc/machine-id")
        },
    ],
    &[
        Case {
            inject: "mount --bind -o ro /usr/local/bin /usr/local/bin",
            undo: "umount /usr/local/bin",
            ..error("Host set-up", "`/usr/local/bin` is read-only", N1, "folder-unusable", "with `rw`")
        },
        Case {
            inject: "mkdir /var/lib/etcd; mount -t tmpfs -o size=1g none /var/lib/etcd",
            undo: "umount /var/lib/etcd; rmdir /var/lib/etcd",
            ..error("Host set-up", "etcd's folder is in memory", N2, "etcd-disk-volatile", "a local disk")
        },
        Case {
            inject: "mkdir /var/lib/containerd; mount -t tmpfs -o size=100m none /var/lib/containerd",
            undo: "umount /var/lib/containerd; rmdir /var/lib/containerd",
            ..error("Host set-up", "The images' file system has 100 MiB", N3, "disk-full", "in /var/lib/containerd")
        },
        Case {
            inject: "echo template >/etc/hostname",
            undo: "echo n4 >/etc/hostname",
            ..warning("Host names", "The name changes at the next boot", N4, "hostname-changes", "set-hostname n4")
        },
    ],
    &[
        Case {
            inject: "ip link set eth0 mtu 1400",
            undo: "ip link set eth0 mtu 1500",
            ..warning("MTU", "One interface has an MTU of 1400", N1, "mtu-differs", "to 1500")
        },
        Case {
            inject: "ip address change 198.18.1.12/24 dev eth0 valid_lft 3600 preferred_lft 3600",
            undo: "ip address change 198.18.1.12/24 dev eth0 valid_lft forever preferred_lft forever",
            ..warning("Addresses", "The address has a lease", N2, "address-dynamic", "static")
        },
        Case {
            inject: "hostname N4",
            undo: "hostname n3",
            blamed: Some(&[N3, N4]),
            kubeadm: &["WARNING Hostname"],
            ..warning("Host names", "Two host names differ only in case", N3, "hostname-duplicate", "set-hostname")
        },
        Case {
            inject: "cd /usr/sbin; mv nft nft.off; mv iptables iptables.off",
            undo: "cd /usr/sbin; mv nft.off nft; mv iptables.off iptables",
            ..error("Host set-up", "Neither nft nor iptables is installed", N4, "tool-missing", "nftables") }, ],
    &[
        Case {
            inject: "cd /etc/systemd/system; mkdir -p timers.target.wants; touch timers.target.wants/nm-cloud-setup.timer",
            undo: "rm /etc/systemd/system/timers.target.wants/nm-cloud-setup.timer",
            ..error("Host set-up", "`nm-cloud-setup` is enabled", N1, "service-hostile", "systemctl disable")
        },
        Case {
            inject: "mkdir -p /usr/local/sbin; cp /bin/true /usr/local/sbin/runc",
            undo: "rm /usr/local/sbin/runc",
            ..error("Host set-up", "Another `runc` is earlier on the path", N2, "runc-shadowed", "remove")
        },
        Case {
            inject: "systemd-run --unit=squatter busybox nc -ll -p 10256 -e true; sleep 0.5",
            undo: "systemctl stop squatter",
            ..error("Host set-up", "kube-proxy's port is taken", N3, "port-in-use", "stop that program")
        },
        Case {
            inject: "mkdir -p /var/lib/quorate; mount -t tmpfs -o noexec none /var/lib/quorate",
            undo: "umount /var/lib/quorate",
            ..error("Host set-up", "`/var/lib` is mounted `noexec`", N4, "state-folder-noexec", "with `exec`")
        },
    ],
    &[
        Case {
            inject: "(cat /proc/swaps; echo '/swap.img file 2097148 0 -2') >/run/swaps; mount --bind /run/swaps /proc/swaps",
            undo: "umount /proc/swaps",
            kubeadm: &["WARNING Swap"],
            ..warning("Host set-up", "`/proc/swaps` lists a swap file", N1, "swap-on", "swapoff -a")
        },
        Case {
            in_file: |file| file.set_on(N2, "address", ISLAND),
            ..error("Addresses", "The address is not on the host", N2, "address-not-local", "the host's own addresses")
        },
        Case {
            inject: "mkdir -p /etc/kubernetes/manifests; touch /etc/kubernetes/manifests/kube-apiserver.yaml",
            undo: "rm -r /etc/kubernetes",
            kubeadm: &["ERROR FileAvailable--etc-kubernetes-manifests-kube-apiserver.yaml"],
            ..error("Stale state", "A reset missed a manifest", N3, "foreign-state", "move them away")
        },
        Case {
            inject: "ip route delete default",
            undo: "ip route add default via 198.18.1.1",
            ..warning("Ranges", "No route covers the service range", N4, "service-route-missing", "a default route")
        },
    ],
    &[
        Case {
            on_lab: |lab| lab.block_port(N1, 6443, Direction::Out),
            ..error("Firewall", "A host drops its own connections to 6443", N1, "port-blocked", "allow 6443/tcp to")
        },
        Case {
            on_lab: |lab| lab.block_port(N2, 2380, Direction::In),
            ..error("Firewall", "A member drops 2380, inbound only", N2, "port-blocked", "allow 2380/tcp from")
        },
        Case {
            inject: "mv /etc/resolv.pods /root/",
            undo: "mv /root/resolv.pods /etc/",
            in_file: |file| file.set("kubelet.config.resolvConf", POD_RESOLVER),
            ..error("Host set-up", "The file that `resolvConf` names is missing", N3, "file-missing", POD_RESOLVER)
        },
        Case {
            on_lab: |lab| lab.block_port(N4, 10250, Direction::In),
            ..error("Firewall", "A worker drops the kubelet's port", N4, "port-blocked", "allow 10250/tcp from")
        },
    ],
    &[Case {
        inject: "ip address add 198.18.9.15/32 dev eth1",
        undo: "ip address delete 198.18.9.15/32 dev eth1",
        in_file: |file| file.set_on(N2, "address", ISLAND),
        with: &["not-one-network"],
        ..error(
            "Addresses",
            "The address is on the wrong interface",
            N2,
            "address-unreachable",
            "that the other hosts use",
        )
    }],
    &[
        Case {
            inject: "echo https_proxy=http://198.18.1.14:3128 >>/etc/environment",
            undo: "sed -i /proxy/d /etc/environment",
            kubeadm: &["WARNING HTTPProxy", "WARNING HTTPProxyCIDR"],
            ..warning("HTTP proxy", "`/etc/environment` has a proxy, and no exclusions", N1, "proxy-inherited", "no_proxy")
        },
        Case {
            inject: "systemctl set-environment HTTPS_PROXY=http://198.18.1.14:3128",
            undo: "systemctl unset-environment HTTPS_PROXY",
            ..error("HTTP proxy", "systemd gives every service a proxy", N2, "proxy-inherited", "DefaultEnvironment")
        },
        Case {
            in_file: |file| file.set("endpoint.virtualIp.address", OPERATOR),
            blamed: Some(&[N1, N2, N3]),
            ..error("Endpoint", "Another machine has the virtual IP", N3, "virtual-ip-in-use", "a free address")
        },
        Case {
            inject: "mkdir /opt/cni; mount -t tmpfs -o noexec none /opt/cni",
            undo: "umount /opt/cni; rmdir /opt/cni",
            ..error("Host set-up", "`/opt/cni` is mounted `noexec`", N4, "folder-unusable", "with `exec`")
        },
    ],
    &[
        Case {
            in_file: |file| file.set("endpoint.virtualIp.address", ISLAND),
            blamed: Some(&[N1, N2, N3]),
            ..error("Endpoint", "The virtual IP is on no host's network", N1, "virtual-ip-off-network", "all control planes share")
        },
        Case {
            in_file: |file| file.set("network.services", "10.244.128.0/20"),
            blamed: Some(&[]),
            ..error("Ranges", "The service range is inside the pod range", N2, "range-overlap", "network.services")
        },
    ],
    &[
        Case {
            in_file: |file| file.set("network.pods", "10.244.0.0/23"),
            blamed: Some(&[]),
            ..error("Ranges", "The pod range has room for two of four nodes", N1, "range-too-small", "a /22 or wider")
        },
        Case {
            inject: "cd /root; openssl req -x509 -nodes -newkey ed25519 -subj /CN=other -keyout key -out certificate
                     systemd-run --quiet --unit other openssl s_server -www -accept 8443 -key /root/key -cert /root/certificate
                     retry sh -c 'ss -Hltn | grep -q :8443'",
            undo: "systemctl stop other",
            in_file: |file| file.set("endpoint.host", N4.back()).set("endpoint.port", 8443),
            blamed: Some(&[N1, N2, N3, N4]),
            ..error("Endpoint", "The endpoint leads to another server", N4, "endpoint-foreign", "without ending TLS")
        },
    ],
    &[Case {
        inject: "nft 'table inet site { chain input { type filter hook input priority 0; udp dport 8472 drop; }; }'",
        undo: "nft delete table inet site",
        in_file: |file| file.set("network.plugin", "flannel"),
        // The lab's artifacts have neither its chart nor its images.
        with: &["artifact-missing", "registry-unreachable"],
        ..error("Firewall", "A worker drops the UDP port of flannel's tunnels", N4, "port-blocked", "allow 8472/udp from")
    }],
    &[Case {
        on_lab: |lab| lab.black_hole(N3, 1200),
        ..error("MTU", "Packets of over 1,200 bytes vanish", N3, "large-packets-lost", "lower the MTU")
    }],
    &[Case {
        on_lab: |lab| {
            [N1, N2, N3, N4]
                .iter()
                .try_for_each(|&host| lab.sh(host, "ip address add 198.18.9.15/24 dev eth1").map(drop))
        },
        in_file: |file| file.set_on(N4, "address", ISLAND),
        with: &["not-one-network"],
        ..error(
            "Addresses",
            "The address is that of every host's NAT card",
            N4,
            "address-duplicate",
            "that no other host has",
        )
    }],
];
