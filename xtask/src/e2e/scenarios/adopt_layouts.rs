//! Adopting and growing clusters whose etcd is no static pod: kubespray's layout, and kubeadm's with an outside etcd.

use anyhow::{Result, ensure};
use serde_json::json;

use super::adopt::{adopt, grow, has, has_no_steps};
use super::{N1, N2, N3, N4};
use crate::cluster_file::{PLANE, WORKER};
use crate::e2e::kubeadm::Kubeadm;
use crate::e2e::world::World;
use crate::e2e::{kubespray_layout, workload};
use crate::lab::Host;
use crate::process::eventually;

const ETCD_TLS: &str = "/etc/etcd-tls";

/// A control plane and a worker in kubespray's layout, found from the worker, gain one of each.
pub fn kubespray(world: &mut World) -> Result<()> {
    let (kubeadm, kubectl) = kubespray_layout::build(world, &[N1], &[N2])?;
    kubeadm.install(&[], &[N4])?;
    let (file, report) = adopt(world, &kubeadm, N2, &[N1, N2])?;
    world.check("the report has kubespray's settings", || {
        ensure!(
            ["kubespray made", "etcd.electionTimeout: 5000", "nginx-proxy"].iter().all(|text| report.contains(text)),
            "{report}"
        );
        Ok(())
    });
    let theirs =
        || world.lab.sh(N1, "cat /etc/etcd.env /etc/kubernetes/kubelet-config.yaml /etc/kubernetes/manifests/*");
    let before = theirs()?;
    let four = file.with(&[N3], PLANE).with(&[N4], WORKER);
    grow(world, &four, &[N1, N3])?;
    kubeadm.pod_network(N3)?;
    world.check("n1's manifests and etcd are as they were", || {
        ensure!(theirs()? == before, "they changed");
        Ok(())
    });
    world.check("the joiners match", || {
        has(world, N3, "/etc/etcd.env", "ETCD_ELECTION_TIMEOUT")?;
        has(world, N3, "/etc/kubernetes/manifests/kube-apiserver.yaml", "--profiling=False")?;
        has(world, N4, "/var/lib/kubelet/config.yaml", "10.233.0.10")?;
        let local = "curl --silent --show-error --insecure --max-time 2 https://localhost:6443/livez";
        eventually("n4 to answer where nginx would", 30, || world.lab.sh(N4, local)).map(drop)
    });
    eventually("all nodes to be Ready", 60, || kubectl.via(N3).has_ready_nodes(&[N1, N2, N3, N4]))?;
    workload::run(&kubectl.via(N3), N2, N4)?;

    world.say("n1 is taken out, and the rest goes on");
    let removed = world.quorate("remove n1 --yes").succeed()?;
    ["reset.yml", "nginx-proxy on n2 would lose the API"].into_iter().try_for_each(|text| removed.mentions(text))?;
    world.etcd(N3).has_voters(&[N3])?;
    world.lab.sh(N1, "! systemctl is-enabled etcd")?;
    kubectl.via(N3).await_heartbeats(&[N2, N3, N4], 40)?;
    world.write(&four.without(N1))?;
    has_no_steps(world)
}

/// etcd is the operator's own service on n3, and the endpoint a name, so the nodes need no balancer of Quorate's.
pub fn outside_etcd(world: &mut World) -> Result<()> {
    let servers = format!("https://{}:2379", N3.lan());
    let external = json!({
        "endpoints": [servers],
        "caFile": format!("{ETCD_TLS}/ca.crt"),
        "certFile": format!("{ETCD_TLS}/own.crt"),
        "keyFile": format!("{ETCD_TLS}/own.key"),
    });
    let (cluster, endpoint) =
        (json!({"etcd": {"local": null, "external": external}}), Some("api.lab.test:6443".into()));
    let kubeadm = Kubeadm { cluster, endpoint, ..Kubeadm::new(world) };
    let name_endpoint = |host| world.lab.sh(host, &format!("echo '{} api.lab.test' >>/etc/hosts", N1.lan()));
    kubeadm.install(&[N1, N2], &[])?;
    start_own_etcd(&kubeadm, N3)?;
    name_endpoint(N1)?;
    let kubectl = kubeadm.init()?;
    eventually("n1 to be Ready", 60, || kubectl.are_ready(&[N1]))?;

    let two = adopt(world, &kubeadm, N1, &[N1, N3])?.0.with(&[N2], &["control-plane"]);
    world.write(&two)?;
    world.check("a joiner that cannot resolve the endpoint is refused", || {
        world.quorate("apply --yes --output json").finish()?.refused("endpoint-needed")?.names(&[N2])
    });
    name_endpoint(N2)?;
    world.say("one apply adds a control plane and changes the kubelets");
    world.apply(&two.set("kubelet.config.maxPods", 60))?;
    world.check("both serve, with the new setting and no daemon", || {
        eventually("both nodes to be Ready", 60, || kubectl.via(N2).has_ready_nodes(&[N1, N2]))?;
        for host in [N1, N2] {
            has(world, host, "/etc/kubernetes/manifests/kube-apiserver.yaml", &format!("--etcd-servers={servers}"))?;
            world.lab.sh(host, "test ! -e /etc/quorate/daemon.json")?;
            let pods = kubectl.get(&format!("node {host}"))?["status"]["capacity"]["pods"].take();
            ensure!(pods == "60", "{host} takes {pods} pods");
        }
        has(world, N2, "/etc/kubernetes/kubelet.conf", "api.lab.test")?;
        has_no_steps(world)
    });

    world.say("with etcd down, the disks still tell");
    world.lab.sh(N3, "systemctl kill -s KILL etcd; systemctl stop etcd")?;
    let blind = world.quorate("adopt n2 --output json").succeed()?;
    // Only the endpoint's name leads to n1, and the operator's machine does not know it.
    ["api-unavailable", "host-unreachable"].into_iter().try_for_each(|code| blind.mentions(code))?;
    let file = blind.json()?;
    let has_role = |name: &str, role: &str| {
        let mut hosts = file["hosts"].as_array().into_iter().flatten();
        hosts.any(|host| host["name"] == name && host["roles"] == json!([role]))
    };
    ensure!(has_role("n2", "control-plane") && has_role("n3", "etcd"), "{file}");
    Ok(())
}

/// One certificate serves the member and its clients. The CA's key is thrown away.
fn start_own_etcd(kubeadm: &Kubeadm, host: Host) -> Result<()> {
    kubeadm.put_programs(host, "/usr/local/bin", &kubeadm.artifact_files("bin", &["etcd"])?)?;
    let (address, lab) = (host.lan(), &kubeadm.lab);
    let [clients, peers] = [2379, 2380].map(|port| format!("https://{address}:{port}"));
    let tls = ["", "peer-"].map(|side| {
        format!(
            "--{side}cert-file={ETCD_TLS}/own.crt --{side}key-file={ETCD_TLS}/own.key \
             --{side}trusted-ca-file={ETCD_TLS}/ca.crt --{side}client-cert-auth"
        )
    });
    let unit = format!(
        "[Service]\nType=notify\nExecStart=/usr/local/bin/etcd --name=store --data-dir=/var/lib/store {} \
         --listen-client-urls={clients} --advertise-client-urls={clients} --listen-peer-urls={peers} \
         --initial-advertise-peer-urls={peers} --initial-cluster=store={peers}\n[Install]\nWantedBy=multi-user.target\n",
        tls.join(" ")
    );
    kubeadm.put(host, "/etc/systemd/system/etcd.service", &unit)?;
    let script = format!(
        "mkdir {ETCD_TLS}; cd {ETCD_TLS}; make='openssl req -x509 -nodes -newkey rsa:2048'
         $make -subj /CN=ca -keyout ca.key -out ca.crt
         $make -subj /CN=store -keyout own.key -out own.crt -CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE \
           -addext subjectAltName=IP:{address}
         rm ca.key; systemctl -q enable --now etcd"
    );
    lab.sh(host, &script)?;
    ["ca.crt", "own.crt", "own.key"]
        .map(|name| format!("{ETCD_TLS}/{name}"))
        .iter()
        .try_for_each(|path| kubeadm.put(kubeadm.first, path, &lab.sh(host, &format!("cat {path}"))?))
}
