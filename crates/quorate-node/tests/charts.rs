//! Upstream's charts with Quorate's values, through real Helm into a real API server. There is no node, so no pod runs.

#![allow(clippy::unwrap_used)]

use std::fs;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use quorate_model::base::Role;
use quorate_model::cluster::{Cluster, addons, settings};
use quorate_model::observed::{Observed, State};
use quorate_model::rpc::HelmOutcome;
use quorate_model::spec::chart::Chart;
use quorate_model::{spec, testing};
use quorate_node::handlers::helm::Helm;
use quorate_planner::render;
use quorate_planner::render::Group;
use serde_json::{Value, json};

struct Server {
    programs: PathBuf,
    charts: PathBuf,
    helm: Helm,
    children: Vec<Child>,
    _folder: tempfile::TempDir,
}

impl Drop for Server {
    fn drop(&mut self) {
        for child in &mut self.children {
            child.kill().ok();
            child.wait().ok();
        }
    }
}

impl Server {
    fn start(programs: &Path, upstream: &Path) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let [client, peer, api] =
            [0; 3].map(|_| TcpListener::bind("127.0.0.1:0").unwrap()).map(|it| it.local_addr().unwrap().port());
        let write = |name: &str, text: String| fs::write(folder.path().join(name), text).unwrap();
        let key = rcgen::KeyPair::generate().unwrap();
        write("sa.key", key.serialize_pem());
        write("sa.pub", key.public_key_pem());
        write("tokens", "test,admin,admin,system:masters\n".to_owned());
        let cluster = json!({"server": format!("https://127.0.0.1:{api}"), "insecure-skip-tls-verify": true});
        let kubeconfig = json!({
            "clusters": [{"name": "a", "cluster": cluster}],
            "users": [{"name": "a", "user": {"token": "test"}}],
            "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
            "current-context": "a",
        });
        write("kubeconfig", kubeconfig.to_string());
        let etcd = format!(
            "--unsafe-no-fsync --listen-client-urls=http://127.0.0.1:{client} --advertise-client-urls=http://127.0.0.1:{client} \
             --listen-peer-urls=http://127.0.0.1:{peer}"
        );
        // With these last two, it dials no Service's address.
        let server = format!(
            "--etcd-servers=http://127.0.0.1:{client} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port={api} \
             --endpoint-reconciler-type=none --cert-dir=. --token-auth-file=tokens --service-account-issuer=test \
             --service-account-key-file=sa.pub --service-account-signing-key-file=sa.key --allow-privileged \
             --service-cluster-ip-range=10.96.0.0/16 --enable-aggregator-routing --disable-admission-plugins=ValidatingAdmissionWebhook"
        );
        let children = [("etcd", etcd), ("kube-apiserver", server)].map(|(name, flags)| {
            let mut command = Command::new(programs.join(name));
            command
                .args(flags.split(' '))
                .current_dir(&folder)
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn()
                .unwrap()
        });
        let (kubeconfig, scratch) = (folder.path().join("kubeconfig"), folder.path().join("helm"));
        let helm =
            Helm { program: upstream.join("bin/helm"), kubeconfig, server: ([127, 0, 0, 1], api).into(), scratch };
        let mut server = Self {
            programs: programs.into(),
            charts: upstream.join("charts"),
            helm,
            children: children.into(),
            _folder: folder,
        };
        while server.kubectl("get namespace kube-system -o json", None).is_err() {
            assert!(server.children.iter_mut().all(|child| child.try_wait().unwrap().is_none()), "a server has exited");
            std::thread::sleep(Duration::from_secs(1));
        }
        server
    }

    fn kubectl(&self, arguments: &str, input: Option<&Value>) -> Result<Value, String> {
        let (mut command, file) =
            (Command::new(self.programs.join("kubectl")), self.helm.kubeconfig.with_file_name("input"));
        command
            .env_clear()
            .env("KUBECONFIG", &self.helm.kubeconfig)
            .env("HOME", &self.helm.scratch)
            .args(arguments.split(' '));
        if let Some(input) = input {
            fs::write(&file, input.to_string()).unwrap();
            command.arg("-f").arg(file);
        }
        let output = command.output().unwrap();
        serde_json::from_slice(&output.stdout).map_err(|_| String::from_utf8_lossy(&output.stderr).into_owned())
    }

    fn get(&self, what: &str) -> Value {
        self.kubectl(&format!("get {what} -o json"), None).unwrap()
    }

    fn observe(&self, releases: &[addons::Release]) -> Observed {
        let list = self.kubectl(&format!("get --raw {}", Observed::query(releases)), None).unwrap();
        Observed { revisions: testing::object(list["items"].clone()), ..Observed::default() }
    }

    /// Installs or upgrades every release of a cluster with these roles and these lines in its file.
    async fn install(&self, roles: &[&[Role]], lines: &str) -> Cluster {
        let file = format!("apiVersion: quorate/v1\nname: a\nhosts: [{{name: a, roles: [etcd]}}]\n{lines}");
        let spec = spec::parse("c.yaml", file.as_bytes()).unwrap().spec;
        let mut cluster =
            Cluster { settings: settings::resolve(&spec, None), addons: spec.addons, ..testing::cluster_of(roles) };
        cluster.settings.addons.mtu = Some(1400);
        let releases = addons::releases(&cluster);
        for release in &releases {
            let State::Outdated { next, .. } = self.observe(&releases).state(release) else {
                panic!("{release:?} is there")
            };
            let chart = match release.chart.clone().unwrap() {
                Chart::Published(chart) => Chart::archive(
                    &chart.file_names().iter().find_map(|name| fs::read(self.charts.join(name)).ok()).unwrap(),
                ),
                own => own,
            };
            self.kubectl("create -o json", Some(&release.new_namespace())).ok();
            if let HelmOutcome::Failed(said) = self.helm.install(release.request(chart, next)).await.unwrap() {
                panic!("{release:?}: {}", said.expose());
            }
            assert!(matches!(self.observe(&releases).state(release), State::Unsettled(_)), "{release:?}");
        }
        cluster
    }
}

fn has(object: &Value, wanted: Value) {
    for (pointer, value) in wanted.as_object().unwrap() {
        assert_eq!(object.pointer(pointer), Some(value), "{pointer} of {}", object["metadata"]["name"]);
    }
}

/// No image in these objects is from upstream's registry.
fn is_from_own_registry(objects: &Value) {
    let text = objects.to_string();
    let images: Vec<&str> = text.split("\"image\":\"").skip(1).filter_map(|rest| rest.split('"').next()).collect();
    assert!(
        !images.is_empty() && images.iter().all(|image| image.starts_with("own.test/k/") && !image.contains('@')),
        "{images:?}"
    );
}

const ONE: &[&[Role]] = &[&[Role::ControlPlane, Role::Etcd]];
const TWO: &[&[Role]] = &[&[Role::ControlPlane, Role::Etcd], &[Role::Worker]];
const OWN_REGISTRY: &str = "images: {repository: own.test/k}";
const DUAL: &str = "pods: 10.8.0.0/16, secondary: {pods: 'fd00:8::/56', services: 'fd00:9::/112'}";

#[tokio::test]
#[ignore = "needs QUORATE_TEST_PROGRAMS and QUORATE_UPSTREAM"]
async fn upstreams_charts_take_quorates_values() {
    let [programs, upstream] =
        ["QUORATE_TEST_PROGRAMS", "QUORATE_UPSTREAM"].map(|name| std::env::var_os(name).expect(name));
    let server = Server::start(programs.as_ref(), upstream.as_ref());
    flannel(&server).await;
    metallb(&server).await;
    calico(&server).await;
    cilium(&server).await;
    dns_cache_and_metrics(&server).await;
    let workloads = "deployments,daemonsets --all-namespaces";
    is_from_own_registry(&server.get(workloads));
}

async fn flannel(server: &Server) {
    server.install(TWO, &format!("network: {{plugin: flannel, {DUAL}}}\n{OWN_REGISTRY}")).await;
    let config = server.get("configmap kube-flannel-cfg -n kube-flannel");
    let network: Value = serde_json::from_str(config["data"]["net-conf.json"].as_str().unwrap()).unwrap();
    has(&network, json!({"/Network": "10.8.0.0/16", "/IPv6Network": "fd00:8::/56", "/Backend/MTU": 1400}));
    let pods = server.get("daemonset kube-flannel-ds -n kube-flannel");
    has(&pods, json!({"/spec/template/spec/nodeSelector": {"quorate/flannel": "true"}}));
}

async fn metallb(server: &Server) {
    let peers = "peers: {r: {address: 198.18.1.1, asn: 64512, localAsn: 4200000000, holdTime: 90s, password: a}}";
    let pools = "near: 198.18.1.200-198.18.1.209, far: {addresses: [10.9.0.0/28], announce: bgp, autoAssign: false}";
    server.install(ONE, &format!("addons: {{metallb: {{pools: {{{pools}}}, {peers}}}}}")).await;
    let of = |what: &str| server.get(&format!("{what} -n metallb-system"));
    let [speaker] = &of("daemonsets")["items"].as_array().unwrap().clone()[..] else { panic!("FRR is installed") };
    assert!(speaker["spec"]["template"]["spec"]["containers"][0]["args"].to_string().contains("--ignore-exclude-lb"));
    has(&of("ipaddresspool far"), json!({"/spec/addresses": ["10.9.0.0-10.9.0.15"], "/spec/autoAssign": false}));
    has(&of("l2advertisement near"), json!({"/spec/nodeSelectors/0/matchExpressions/0/key": "pool.quorate/near"}));
    has(&of("bgpadvertisement far"), json!({"/spec/ipAddressPools": ["far"]}));
    has(
        &of("bgppeer r"),
        json!({"/spec/myASN": 4_200_000_000u32, "/spec/passwordSecret/name": "bgp-r", "/spec/holdTime": "90s"}),
    );

    let pools = "pools: {six: {addresses: ['fd00:7::/120'], announce: bgp}}";
    server.install(TWO, &format!("addons: {{metallb: {{{pools}, {peers}}}}}\n{OWN_REGISTRY}")).await;
    assert_eq!(of("daemonsets")["items"].as_array().unwrap().len(), 2, "IPv6 needs FRR");
    assert_eq!(of("ipaddresspools")["items"].as_array().unwrap().len(), 1, "the pools that were taken out are gone");
}

async fn calico(server: &Server) {
    let cluster = server.install(ONE, &format!("network: {{plugin: calico, {DUAL}}}\n{OWN_REGISTRY}")).await;
    // The API server drops a field that the definition lacks.
    let (installation, values) = (server.get("installation default"), addons::releases(&cluster)[0].all_values());
    for (field, value) in
        values["installation"].as_object().unwrap().iter().filter(|(field, _)| *field != "calicoNetwork")
    {
        assert_eq!(&installation["spec"][field], value, "{field}");
    }
    has(
        &installation["spec"]["calicoNetwork"],
        json!({
            "/ipPools/0/cidr": "10.8.0.0/16", "/ipPools/0/encapsulation": "VXLAN", "/ipPools/1/blockSize": 122, "/mtu": 1330,
            "/bgp": "Disabled", "/linuxDataplane": "Nftables", "/nodeAddressAutodetectionV6/kubernetes": "NodeInternalIP",
        }),
    );
}

async fn cilium(server: &Server) {
    let of = |what: &str| server.get(&format!("{what} -n kube-system"));
    server.install(ONE, "network: {plugin: cilium, kubeProxy: none}").await;
    has(
        &of("configmap cilium-config")["data"],
        json!({"/kube-proxy-replacement": "true", "/ipam": "kubernetes", "/mtu": "1400"}),
    );
    has(&of("deployment cilium-operator"), json!({"/spec/replicas": 1}));
    for workload in ["daemonset cilium", "daemonset cilium-envoy", "deployment cilium-operator"].map(of) {
        let pod = &workload["spec"]["template"]["spec"];
        let variables = pod["containers"][0]["env"].as_array().unwrap();
        let value = |name: &str| &variables.iter().find(|variable| variable["name"] == name).unwrap()["value"];
        let reached = json!([pod["hostNetwork"], value("KUBERNETES_SERVICE_HOST"), value("KUBERNETES_SERVICE_PORT")]);
        assert_eq!(reached, json!([true, "127.0.0.1", "6445"]));
    }

    let network = "network: {plugin: cilium, pods: 'fd00:8::/56', services: 'fd00:9::/112'}";
    let values = "addons: {cilium: {values: {hubble: {relay: {enabled: true}, ui: {enabled: true}}}}}";
    server.install(TWO, &format!("{network}\ndns: {{domain: own.test}}\n{values}\n{OWN_REGISTRY}")).await;
    has(
        &of("configmap cilium-config")["data"],
        json!({
            "/kube-proxy-replacement": "false", "/cni-chaining-mode": "portmap", "/enable-ipv4": "false", "/enable-ipv6": "true",
            "/underlay-protocol": "ipv6", "/k8s-require-ipv6-pod-cidr": "true",
        }),
    );
    has(&of("deployment cilium-operator"), json!({"/spec/replicas": 2}));
    assert!(of("configmap hubble-relay-config").to_string().contains("svc.own.test"));

    let values = "addons: {cilium: {values: {routingMode: native, ipam: {mode: cluster-pool}}}}";
    let network = "network: {plugin: cilium, pods: 10.8.0.0/16, nodePrefix: 25}";
    server.install(TWO, &format!("{network}\n{values}\n{OWN_REGISTRY}")).await;
    has(
        &of("configmap cilium-config")["data"],
        json!({
            "/ipv4-native-routing-cidr": "10.8.0.0/16", "/cluster-pool-ipv4-cidr": "10.8.0.0/16",
            "/cluster-pool-ipv4-mask-size": "25",
        }),
    );
}

async fn dns_cache_and_metrics(server: &Server) {
    let cluster =
        server.install(ONE, &format!("dns: {{localCache: true}}\naddons: {{metrics-server: }}\n{OWN_REGISTRY}")).await;
    let pod = server.get("deployment metrics-server -n kube-system")["spec"]["template"]["spec"].take();
    assert!(pod["containers"][0]["args"].to_string().contains("--kubelet-insecure-tls"));
    has(&pod, json!({"/tolerations/0/key": "node-role.kubernetes.io/control-plane"}));
    let objects = render::objects(&cluster, Group::LocalDns, "");
    assert_eq!(objects.len(), 3);
    for object in objects {
        let live = server.kubectl("create --validate=strict -o json", Some(&object.body)).unwrap();
        assert!(holds(&live, &object.body), "the next plan would apply {} again: {live}", object.path);
    }
}

fn holds(live: &Value, wanted: &Value) -> bool {
    match wanted {
        Value::Object(fields) => fields.iter().all(|(key, value)| holds(&live[key], value)),
        Value::Array(items) => items.iter().enumerate().all(|(index, item)| holds(&live[index], item)),
        _ => live == wanted,
    }
}
