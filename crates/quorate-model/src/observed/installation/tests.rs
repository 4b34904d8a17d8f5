use super::*;
use crate::cluster::EtcdLayout;
use crate::testing::read;

const PACKAGES: [(&str, &str); 6] = [
    ("/usr/bin/kubelet", "Kubernetes v1.29.4"),
    ("/lib/systemd/system/kubelet.service", "[Service]\nExecStart=/usr/bin/kubelet\n"),
    (
        "/lib/systemd/system/kubelet.service.d/10-kubeadm.conf",
        "[Service]\nEnvironment=\"A=--kubeconfig=/etc/kubernetes/kubelet.conf --config /var/lib/kubelet/config.yaml\"\n\
         EnvironmentFile=-/etc/default/kubelet\nExecStart=\nExecStart=/usr/bin/kubelet $A \\\n# why\n  $EXTRA\n",
    ),
    ("/usr/bin/containerd", "containerd github.com/containerd/containerd 1.6.20~ds1 1.6.20~ds1-1+b1"),
    ("/lib/systemd/system/containerd.service", "[Service]\nExecStart=/usr/bin/containerd\n"),
    ("/etc/containerd/config.toml", "options = { SystemdCgroup = true }\n# disabled_plugins = [\"cri\"]\n"),
];

#[test]
fn packages_alone_are_no_cluster() {
    assert_eq!(read(&[]), Installation::default());
    let found = read(&PACKAGES);
    assert_eq!((found.maker, found.kubelet.as_ref().unwrap().version), (None, Some(Version::new(1, 29, 4))));
    let runtime = found.runtime.unwrap();
    assert_eq!((runtime.version, runtime.cgroup_driver.as_deref()), (Some(Version::new(1, 6, 20)), Some("systemd")));
    assert!(!runtime.cri_disabled);
}

#[test]
fn a_static_pod_is_read_through_its_mounts_and_a_missing_file_is_traced() {
    let pod = "metadata: {name: etcd}\nspec:\n  containers:\n  - name: etcd\n    image: r.example:5000/etcd:3.4.13-0\n    \
               command: [etcd, --name=a, --data-dir=/var/lib/etcd, '--initial-cluster=a=https://[fd00::1]:2380']\n    \
               env: [{name: TOKEN, value: hunter2}]\n    volumeMounts: [{name: d, mountPath: /var/lib/etcd}]\n  \
               volumes: [{name: d, hostPath: {path: /srv/etcd/}}]\n";
    let more = [
        ("/etc/default/kubelet", "# note\r\nEXTRA=--resolv-conf=/etc/gone.conf --hostname-override=Pi\r\n"),
        ("/var/lib/kubelet/config.yaml", "resolvConf: /etc/overridden.conf\n"),
        ("/etc/kubernetes/manifests/etcd.yaml", pod),
        ("/etc/kubernetes/manifests/notes", "{"),
        ("/srv/etcd/member/wal/0.wal", ""),
    ];
    let found = read(&[&PACKAGES[..], &more].concat());
    assert_eq!((found.maker, found.node_name.as_ref().unwrap().as_str()), (Some(Maker::Kubeadm), "pi"));
    let missing: Vec<_> =
        found.kubelet.iter().flat_map(Kubelet::missing_files).map(|f| (&*f.path, &*f.source)).collect();
    assert_eq!(missing, [("/etc/gone.conf", "/etc/default/kubelet")]);
    let member = found.etcd.as_ref().unwrap();
    assert_eq!((&*member.data_dir, member.has_data, member.version), ("/srv/etcd", true, Some(Version::new(3, 4, 13))));
    assert_eq!(found.known_hosts(), ["fd00::1".to_owned()].into());
    assert_eq!(found.unreadable.keys().collect::<Vec<_>>(), ["/etc/kubernetes/manifests/notes"]);
    assert!(!format!("{found:?}").contains("hunter2"));
}

#[test]
fn kubespray_is_read_from_its_variables() {
    let found = read(&[
        (
            "/etc/systemd/system/etcd.service",
            "[Service]\nUser=root\nEnvironmentFile=/etc/etcd.env\nExecStart=/b/etcd\n",
        ),
        ("/b/etcd", "etcd Version: 3.5.16\nGo Version: go1.22.7"),
        (
            "/etc/etcd.env",
            "ETCD_NAME=etcd2\nETCD_DATA_DIR=/d\nETCD_TRUSTED_CA_FILE=/s/ca.pem\nETCDCTL_CERT=/s/a\nETCDCTL_KEY=/s/k",
        ),
        ("/s/ca-key.pem", ""),
        ("/s/a", ""),
        ("/s/k", ""),
        (
            "/etc/systemd/system/kubelet.service",
            "[Service]\nEnvironmentFile=-/k.env\nExecStart=/b/kubelet \\\n\t$NONE $ARGS",
        ),
        ("/k.env", "ARGS=\"--v=2 \\\n--node-ip=10.0.0.2 \\\n \"\nPATH=/b\n"),
        (
            "/etc/kubernetes/manifests/nginx-proxy.yml",
            "spec: {containers: [{name: nginx-proxy, volumeMounts: [{name: n, mountPath: /etc/nginx}]}],\n  \
             volumes: [{name: n, hostPath: {path: /etc/nginx}}]}",
        ),
        ("/etc/nginx/nginx.conf", "  server 10.0.0.1:6443;\n  server {\n  listen   127.0.0.1:6443;\n listen 8081;"),
    ]);
    assert_eq!(found.maker, Some(Maker::Kubespray));
    assert_eq!(found.kubelet.unwrap().flags.into_values().collect::<Vec<_>>(), ["10.0.0.2", "2"]);
    let proxy = found.nginx_proxy.unwrap();
    assert_eq!(proxy.servers, ["10.0.0.1:6443"]);
    let member = found.etcd.unwrap();
    assert_eq!((member.layout, &*member.name, &*member.data_dir), (EtcdLayout::Kubespray, "etcd2", "/d"));
    assert_eq!(member.client.unwrap().key, "/s/k");
    assert_eq!(member.version, Some(Version::new(3, 5, 16)));
}
