//! A cluster laid out as kubespray leaves one: its folders, units, environment files, certificates and nginx, around
//! the real kubeadm. Ansible does not run. CoreDNS and the pod network are those of [`Kubeadm`].

use anyhow::Result;
use serde_json::json;

use super::kubeadm::{KUBECTL, Kubeadm, kubelet_config, merge};
use super::kubectl::Kubectl;
use super::world::World;
use crate::lab::Host;
use crate::prepare::{NGINX_IMAGE, nginx_image};
use crate::process::{Run, eventually, in_parallel};

const ETCD_SSL: &str = "/etc/ssl/etcd/ssl";

/// `planes` also run etcd, as `etcd1`, `etcd2` and so on. Gives what can join further hosts, and a client.
pub fn build(world: &World, planes: &[Host], workers: &[Host]) -> Result<(Kubeadm, Kubectl)> {
    let (kubeadm, first, all) = (configure(Kubeadm::new(world), planes), planes[0], [planes, workers].concat());
    let lab = &kubeadm.lab;
    kubeadm.install(planes, workers)?;
    in_parallel(&all, |&host| install_kubelet(&kubeadm, host))?;
    make_etcd_certificates(&kubeadm, planes)?;
    in_parallel(planes, |&host| start_etcd(&kubeadm, host, planes))?;

    let kubectl = kubeadm.init()?;
    let proxy = format!("{KUBECTL} -n kube-system get configmap kube-proxy -o yaml");
    lab.sh(first, &format!("{proxy} | sed 's|server:.*|server: https://127.0.0.1:6443|' | {KUBECTL} replace -f -"))?;
    for &host in &planes[1..] {
        copy(&kubeadm, host, "/etc/kubernetes/ssl", "ca.* front-proxy-ca.* sa.*")?;
        kubeadm.join_control_plane(host)?;
    }
    in_parallel(&all, |&host| {
        if planes.contains(&host) {
            return point_at(
                &kubeadm,
                host,
                "127.0.0.1",
                "admin.conf controller-manager.conf kubelet.conf scheduler.conf",
            );
        }
        kubeadm.join_worker(host)?;
        start_nginx(&kubeadm, host, planes)?;
        point_at(&kubeadm, host, "localhost", "kubelet.conf")
    })?;
    eventually("the nodes to be Ready", 90, || kubectl.are_ready(&all))?;
    kubeadm.await_services(&kubectl, &all)?;
    Ok((kubeadm, kubectl))
}

fn configure(base: Kubeadm, planes: &[Host]) -> Kubeadm {
    let first = planes[0];
    let own_names = planes.iter().flat_map(|host| [host.name(), host.lan()]);
    let names: Vec<_> = ["localhost", "127.0.0.1", "::1"].map(String::from).into_iter().chain(own_names).collect();
    let api_flags = [
        ("anonymous-auth", "True"),
        ("authorization-mode", "Node,RBAC"),
        ("bind-address", "::"),
        ("default-not-ready-toleration-seconds", "300"),
        ("enable-aggregator-routing", "False"),
        ("endpoint-reconciler-type", "lease"),
        ("etcd-compaction-interval", "5m0s"),
        ("kubelet-preferred-address-types", "InternalDNS,InternalIP,Hostname,ExternalDNS,ExternalIP"),
        ("profiling", "False"),
        ("request-timeout", "1m0s"),
        ("service-node-port-range", "30000-32767"),
        ("storage-backend", "etcd3"),
    ];
    let elected = [("bind-address", "::"), ("profiling", "False")];
    let cluster = json!({
        "clusterName": "cluster.local",
        "certificatesDir": "/etc/kubernetes/ssl",
        "networking": {"serviceSubnet": "10.233.0.0/18", "podSubnet": "10.233.64.0/18"},
        "etcd": {"local": null, "external": {
            "endpoints": planes.iter().map(|host| format!("https://{}:2379", host.lan())).collect::<Vec<_>>(),
            "caFile": format!("{ETCD_SSL}/ca.pem"),
            "certFile": format!("{ETCD_SSL}/node-{first}.pem"),
            "keyFile": format!("{ETCD_SSL}/node-{first}-key.pem"),
        }},
        "apiServer": {"certSANs": names, "extraArgs": base.extra_args(&api_flags)},
        "controllerManager": {"extraArgs": base.extra_args(&[("node-cidr-mask-size", "24"), elected[0], elected[1]])},
        "scheduler": {"extraArgs": base.extra_args(&elected)},
    });
    Kubeadm {
        first,
        endpoint: Some(format!("{}:6443", first.lan())),
        cluster,
        pod_prefix: "10.233",
        config_path: "/etc/kubernetes/kubeadm-config.yaml",
        uploads_certificates: false,
        ..base
    }
}

/// kubespray's kubelet reads none of the files that kubeadm writes for it.
fn install_kubelet(kubeadm: &Kubeadm, host: Host) -> Result<()> {
    let mut config = kubelet_config();
    let own = json!({
        "address": host.lan(),
        "authentication": {
            "anonymous": {"enabled": false},
            "webhook": {"enabled": true},
            "x509": {"clientCAFile": "/etc/kubernetes/ssl/ca.crt"},
        },
        "authorization": {"mode": "Webhook"},
        "cgroupDriver": "systemd",
        "clusterDNS": ["10.233.0.10"],
        "clusterDomain": "cluster.local",
        "containerRuntimeEndpoint": "unix:///var/run/containerd/containerd.sock",
        "maxPods": 110,
        "resolvConf": "/etc/resolv.conf",
        "rotateCertificates": true,
        "staticPodPath": "/etc/kubernetes/manifests",
    });
    merge(&mut config, &own);
    kubeadm.put(host, "/etc/kubernetes/kubelet-config.yaml", &serde_saphyr::to_string(&config)?)?;
    let variables = format!(
        "KUBE_LOG_LEVEL=\"--v=2\"\nKUBELET_ADDRESS=\"--node-ip={}\"\nKUBELET_HOSTNAME=\"--hostname-override={host}\"\n\n\
         KUBELET_ARGS=\"--bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf \\\n\
         --config=/etc/kubernetes/kubelet-config.yaml \\\n--kubeconfig=/etc/kubernetes/kubelet.conf \\\n  \"\n\
         KUBELET_CLOUDPROVIDER=\"\"\n\nPATH=/usr/local/bin:/usr/local/sbin:/usr/sbin:/usr/bin:/sbin:/bin\n",
        host.lan()
    );
    kubeadm.put(host, "/etc/kubernetes/kubelet.env", &variables)?;
    let words = ["KUBE_LOG_LEVEL", "KUBELET_ADDRESS", "KUBELET_PORT", "KUBELET_HOSTNAME", "KUBELET_ARGS"];
    let unit = format!(
        "[Unit]\nAfter=containerd.service\nWants=containerd.service\n\n[Service]\nEnvironmentFile=-/etc/kubernetes/kubelet.env\n\
         ExecStart=/usr/local/bin/kubelet{}\nRestart=always\nRestartSec=10s\n\n[Install]\nWantedBy=multi-user.target\n",
        words.map(|name| format!(" \\\n\t\t${name}")).concat()
    );
    kubeadm.put(host, "/etc/systemd/system/kubelet.service", &unit)?;
    let script = "cd /etc/kubernetes; mkdir ssl manifests; ln -s /etc/kubernetes/ssl pki; systemctl daemon-reload";
    kubeadm.lab.sh(host, script).map(drop)
}

/// Every certificate names every member, and every member has all of them, with the CA's key.
fn make_etcd_certificates(kubeadm: &Kubeadm, planes: &[Host]) -> Result<()> {
    let names: String = planes.iter().map(|host| format!(",DNS:{host},IP:{}", host.lan())).collect();
    let hosts = planes.iter().map(|host| host.name()).collect::<Vec<_>>().join(" ");
    let script = format!(
        "mkdir -p {ETCD_SSL}; chmod 700 {ETCD_SSL}; cd {ETCD_SSL}
         make='openssl req -x509 -nodes -newkey rsa:2048 -days 36500'
         $make -subj /CN=etcd-ca -keyout ca-key.pem -out ca.pem
         for host in {hosts}; do for kind in member admin node; do
           $make -subj /CN=etcd-$kind-$host -keyout $kind-$host-key.pem -out $kind-$host.pem -CA ca.pem -CAkey ca-key.pem \
             -addext basicConstraints=CA:FALSE -addext extendedKeyUsage=clientAuth,serverAuth \
             -addext subjectAltName=DNS:localhost,DNS:etcd.kube-system.svc,DNS:etcd,IP:127.0.0.1,IP:::1{names}
         done; done"
    );
    kubeadm.lab.sh(kubeadm.first, &script)?;
    planes[1..].iter().try_for_each(|&host| copy(kubeadm, host, ETCD_SSL, "."))
}

/// From the first host.
fn copy(kubeadm: &Kubeadm, to: Host, folder: &str, files: &str) -> Result<()> {
    let archive = kubeadm.lab.sh(kubeadm.first, &format!("cd {folder}; tar -c {files} | base64"))?;
    let unpack = format!("mkdir -p {folder}; base64 -d | tar -xC {folder}");
    kubeadm.lab.exec(to).args(["sh", "-ec", &unpack]).feed(archive.as_bytes()).map(drop)
}

fn start_etcd(kubeadm: &Kubeadm, host: Host, planes: &[Host]) -> Result<()> {
    kubeadm.put_programs(host, "/usr/local/bin", &kubeadm.artifact_files("bin", &["etcd", "etcdutl"])?)?;
    let name = |member: Host| format!("etcd{}", 1 + planes.iter().take_while(|&&other| other != member).count());
    let members: Vec<_> = planes.iter().map(|&one| format!("{}=https://{}:2380", name(one), one.lan())).collect();
    let (address, name, members) = (host.lan(), name(host), members.join(","));
    let tls = |side: &str| {
        format!(
            "ETCD_{side}TRUSTED_CA_FILE={ETCD_SSL}/ca.pem\nETCD_{side}CERT_FILE={ETCD_SSL}/member-{host}.pem\n\
             ETCD_{side}KEY_FILE={ETCD_SSL}/member-{host}-key.pem\nETCD_{side}CLIENT_CERT_AUTH=true\n\n"
        )
    };
    let variables = format!(
        "ETCD_DATA_DIR=/var/lib/etcd\nETCD_ADVERTISE_CLIENT_URLS=https://{address}:2379\n\
         ETCD_INITIAL_ADVERTISE_PEER_URLS=https://{address}:2380\nETCD_INITIAL_CLUSTER_STATE=new\nETCD_METRICS=basic\n\
         ETCD_LISTEN_CLIENT_URLS=https://{address}:2379,https://127.0.0.1:2379\nETCD_ELECTION_TIMEOUT=5000\n\
         ETCD_HEARTBEAT_INTERVAL=250\nETCD_INITIAL_CLUSTER_TOKEN=k8s_etcd\nETCD_LISTEN_PEER_URLS=https://{address}:2380\n\
         ETCD_NAME={name}\nETCD_PROXY=off\nETCD_INITIAL_CLUSTER={members}\nETCD_AUTO_COMPACTION_RETENTION=8\n\
         ETCD_SNAPSHOT_COUNT=100000\nETCD_QUOTA_BACKEND_BYTES=2147483648\nETCD_MAX_REQUEST_BYTES=1572864\n\
         ETCD_LOG_LEVEL=info\nETCD_MAX_SNAPSHOTS=5\nETCD_MAX_WALS=5\n\n{}{}\
         ETCDCTL_ENDPOINTS=https://127.0.0.1:2379\nETCDCTL_CACERT={ETCD_SSL}/ca.pem\n\
         ETCDCTL_KEY={ETCD_SSL}/admin-{host}-key.pem\nETCDCTL_CERT={ETCD_SSL}/admin-{host}.pem\n\n\
         ETCD_EXPERIMENTAL_INITIAL_CORRUPT_CHECK=True\nETCD_EXPERIMENTAL_WATCH_PROGRESS_NOTIFY_INTERVAL=5s\n",
        tls(""),
        tls("PEER_"),
    );
    kubeadm.put(host, "/etc/etcd.env", &variables)?;
    // kubespray also sets LimitNOFILE=40000, which the lab's hosts may not grant.
    let unit = "[Unit]\nDescription=etcd\nAfter=network.target\n\n[Service]\nType=notify\nUser=root\n\
                EnvironmentFile=/etc/etcd.env\nExecStart=/usr/local/bin/etcd\nNotifyAccess=all\nRestart=always\n\
                RestartSec=10s\n\n[Install]\nWantedBy=multi-user.target\n";
    kubeadm.put(host, "/etc/systemd/system/etcd.service", unit)?;
    // kubeadm wants one path on all control planes, so each has its own client certificate under every name.
    let others = planes.iter().filter(|&&other| other != host);
    let links = others
        .flat_map(|other| ["", "-key"].map(|end| format!("ln -sf $PWD/node-{host}{end}.pem node-{other}{end}.pem\n")));
    let script = format!(
        "cd {ETCD_SSL}\n{}systemctl -q enable --now etcd; sed -i s/_STATE=new/_STATE=existing/ /etc/etcd.env",
        links.collect::<String>()
    );
    kubeadm.lab.sh(host, &script).map(drop)
}

fn start_nginx(kubeadm: &Kubeadm, host: Host, planes: &[Host]) -> Result<()> {
    kubeadm.import_image(host, &nginx_image(&kubeadm.lab)?)?;
    let servers: String = planes.iter().map(|plane| format!("    server {}:6443;\n", plane.lan())).collect();
    let config = format!(
        "error_log stderr notice;\nworker_processes 1;\nevents {{\n  worker_connections 512;\n}}\n\nstream {{\n  \
         upstream kube_apiserver {{\n    least_conn;\n{servers}  }}\n\n  server {{\n    listen        127.0.0.1:6443;\n    \
         proxy_pass    kube_apiserver;\n    proxy_timeout 10m;\n    proxy_connect_timeout 1s;\n  }}\n}}\n"
    );
    kubeadm.put(host, "/etc/nginx/nginx.conf", &config)?;
    let mount = json!({"name": "etc-nginx", "mountPath": "/etc/nginx", "readOnly": true});
    let pod = json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "nginx-proxy", "namespace": "kube-system", "labels": {"k8s-app": "kube-nginx"}},
        "spec": {
            "hostNetwork": true,
            "priorityClassName": "system-node-critical",
            "containers": [{"name": "nginx-proxy", "image": NGINX_IMAGE, "volumeMounts": [mount]}],
            "volumes": [{"name": "etc-nginx", "hostPath": {"path": "/etc/nginx"}}],
        },
    });
    kubeadm.put(host, "/etc/kubernetes/manifests/nginx-proxy.yml", &serde_saphyr::to_string(&pod)?)?;
    let ask = "curl --silent --show-error --insecure --max-time 2 https://localhost:6443/livez";
    eventually("nginx to reach an API server", 40, || kubeadm.lab.sh(host, ask)).map(drop)
}

fn point_at(kubeadm: &Kubeadm, host: Host, server: &str, kubeconfigs: &str) -> Result<()> {
    let edit = format!("sed -i 's|server:.*|server: https://{server}:6443|' {kubeconfigs}");
    kubeadm.lab.sh(host, &format!("cd /etc/kubernetes; {edit}; systemctl restart kubelet")).map(drop)
}
