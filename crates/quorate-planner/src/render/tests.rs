use quorate_model::base::{ETCD_DATA_DIR, Version};
use quorate_model::cluster::releases::default_versions;
use quorate_model::cluster::{Addresses, Endpoint, EtcdLayout, Maker, host};
use quorate_model::observed::Installation;
use quorate_model::spec::{Taint, TaintEffect};

use super::*;
use crate::testing;
use crate::testing::{Files, name};

const CONTROL_PLANE: &[Role] = &[Role::ControlPlane];

fn host_files(cluster: &Cluster, host: &Host) -> Vec<File> {
    let mut files = kernel(cluster, host).0;
    files.extend(Service::ALL.iter().flat_map(|&service| service_files(cluster, host, service)));
    files.extend(StaticPod::ALL.map(|pod| manifest(cluster, host, pod)));
    files
}

fn show(files: &[File]) -> String {
    files.iter().map(|file| format!("== {} {:o}\n{}\n", file.path, file.mode, file.text.replace(NOTICE, ""))).collect()
}

fn text_of(cluster: &Cluster, host: &Host, path_end: &str) -> String {
    host_files(cluster, host).into_iter().find(|file| file.path.ends_with(path_end)).unwrap().text
}

fn yaml_of(cluster: &Cluster, host: &Host, path_end: &str) -> Value {
    serde_saphyr::from_str(&text_of(cluster, host, path_end)).unwrap()
}

fn body_of(cluster: &Cluster, path_end: &str) -> Value {
    let mut all = Group::ALL.into_iter().flat_map(|group| objects(cluster, group, "CA"));
    all.find(|object| object.path.ends_with(path_end)).unwrap().body
}

fn first(cluster: &Cluster) -> &Host {
    &cluster.hosts[&name("n1")]
}

#[test]
fn files_of_a_control_plane() {
    let cluster = testing::cluster();
    insta::assert_snapshot!(show(&host_files(&cluster, first(&cluster))));
}

#[test]
fn files_of_a_system_container_with_the_newest_releases() {
    let mut cluster = testing::cluster();
    let versions = &mut cluster.settings.versions;
    (versions.kubernetes, versions.etcd) = (Version::new(1, 36, 4), Version::new(3, 7, 1));
    versions.containerd = Version::new(2, 3, 4);
    let mut host = testing::host(1, &[Role::Worker, Role::Etcd]);
    host.platform = testing::system_container();
    host.addresses.advertise = "198.18.2.11".parse().unwrap();
    let mut files = kernel(&cluster, &host).0;
    files.extend([Service::Containerd, Service::Etcd].iter().flat_map(|&one| service_files(&cluster, &host, one)));
    files.push(service_files(&cluster, &host, Service::Kubelet).remove(1));
    insta::assert_snapshot!(show(&files));
}

#[test]
fn credentials_of_a_control_plane_behind_nat() {
    let mut cluster = testing::cluster();
    cluster.settings.extra_names = ["198.18.1.99".into(), "K8s.Example.org".into()].into();
    let mut host = first(&cluster).clone();
    host.addresses = Addresses { advertise: "198.18.2.11".parse().unwrap(), nat: true, ..host.addresses };
    host.sources.insert("198.18.3.1".parse().unwrap());
    insta::assert_snapshot!(yaml::to_string(&json!(credentials(&cluster, &host))));
}

#[test]
fn objects_of_a_cluster() {
    let cluster = testing::cluster();
    let mut shown = String::new();
    for Object { path, mut body } in Group::ALL.into_iter().flat_map(|group| objects(&cluster, group, "CA")) {
        let data = body.as_object_mut().unwrap().remove("data").unwrap_or(json!({}));
        shown += &format!("== {path}\n{}", yaml::to_string(&body));
        for (key, text) in data.as_object().unwrap() {
            shown += &format!("-- {key}\n{}", text.as_str().unwrap());
        }
    }
    insta::assert_snapshot!(shown);
}

#[test]
fn each_minor_gets_only_what_it_knows() {
    for minor in 29..=36 {
        let mut cluster = testing::cluster();
        cluster.settings.versions = default_versions(Some(Version::new(1, minor, 1)));
        let host = Host { platform: testing::system_container(), ..first(&cluster).clone() };
        assert_eq!(yaml_of(&cluster, &host, "/config.yaml").get("failCgroupV1").is_some(), minor >= 35);
        assert_eq!(text_of(&cluster, &host, "kube-scheduler.yaml").contains("/readyz"), minor >= 31);
        assert_eq!(body_of(&cluster, "configmaps/kube-proxy").to_string().contains("NFTablesProxyMode"), minor < 31);
        assert_eq!(body_of(&cluster, "configmaps/kubeadm-config").to_string().contains("v1beta4"), minor >= 31);
        let has_instance_config = show(&host_files(&cluster, &host)).contains("instance-config.yaml");
        assert_eq!(has_instance_config, node_annotations(&cluster).is_empty());
    }
}

#[test]
fn a_new_host_changes_only_the_etcd_servers_of_a_control_plane_without_etcd() {
    let stacked = &[Role::ControlPlane, Role::Etcd][..];
    let before = testing::cluster_of(&[stacked, CONTROL_PLANE, &[Role::Etcd]]);
    let mut after = before.clone();
    after.hosts.insert(name("n0"), Host { platform: testing::system_container(), ..testing::host(0, stacked) });
    let mut changed = Vec::new();
    for host in before.hosts.values().filter(|host| host.is_node()) {
        assert_eq!(credentials(&before, host), credentials(&after, host));
        let (old, new) = (show(&host_files(&before, host)), show(&host_files(&after, host)));
        assert_eq!(old.lines().count(), new.lines().count());
        let differing = old.lines().zip(new.lines()).filter(|(old, new)| old != new);
        changed.extend(differing.map(|(_, line)| format!("{} {}", host.name, line.trim())));
    }
    let servers = "https://198.18.1.10:2379,https://198.18.1.11:2379,https://198.18.1.13:2379";
    assert_eq!(changed, [format!("n2 - --etcd-servers={servers}")]);
}

#[test]
fn the_users_text_stays_text() {
    let text = "a \"b\" 'c' %n $(HOME) ${X} \\\n[Service]";
    let mut cluster = testing::cluster();
    let tuning = &mut cluster.settings.tuning;
    for overrides in [&mut tuning.etcd, &mut tuning.api_server] {
        overrides.args.insert("aaa".into(), text.into());
        overrides.env.insert("NOTE".into(), text.into());
    }
    let unit = text_of(&cluster, first(&cluster), "etcd.service");
    assert!(unit.contains(r#"  "--aaa=a \"b\" 'c' %%n $$(HOME) $${X} \\\x0a[Service]" \"#), "{unit}");
    let variables = text_of(&cluster, first(&cluster), "etcd.env");
    assert!(variables.ends_with("NOTE=\"a \\\"b\\\" 'c' %n \\$(HOME) \\${X} \\\\\n[Service]\"\n"), "{variables}");
    let container = &yaml_of(&cluster, first(&cluster), "kube-apiserver.yaml")["spec"]["containers"][0];
    let escaped = "a \"b\" 'c' %n $$(HOME) $${X} \\\n[Service]";
    assert_eq!(container["command"][1], format!("--aaa={escaped}"));
    assert_eq!(container["env"], json!([{"name": "NOTE", "value": escaped}]));
}

#[test]
fn etcd_gets_no_setting_twice() {
    let mut cluster = testing::cluster();
    let etcd = &mut cluster.settings.tuning.etcd;
    etcd.args = [("log-level", "warn"), ("initial-cluster-state", "new")].map(|(k, v)| (k.into(), v.into())).into();
    etcd.env = [("ETCD_SNAPSHOT_COUNT", "5"), ("ETCD_LOG_LEVEL", "debug")].map(|(k, v)| (k.into(), v.into())).into();
    let unit = text_of(&cluster, first(&cluster), "etcd.service");
    let variables = text_of(&cluster, first(&cluster), "etcd.env");
    assert!(variables.contains("ETCD_SNAPSHOT_COUNT=\"5\"\n") && !unit.contains("--snapshot-count"));
    assert!(unit.contains("--log-level=warn") && !variables.contains("ETCD_LOG_LEVEL"));
    assert!(!unit.contains("--initial-cluster"));
}

#[test]
fn the_users_kubelet_settings_are_merged_on_top() {
    let mut cluster = testing::cluster();
    let patch = json!({"maxPods": 200, "healthzPort": null, "authentication": {"webhook": {"cacheTTL": "1m"}}});
    cluster.settings.tuning.kubelet = patch.as_object().unwrap().clone();
    let config = yaml_of(&cluster, first(&cluster), "/config.yaml");
    assert_eq!((&config["maxPods"], config.get("healthzPort")), (&json!(200), None));
    assert_eq!(config["authentication"]["webhook"], json!({"enabled": true, "cacheTTL": "1m"}));
}

#[test]
fn probes_follow_the_users_address_and_port() {
    let mut cluster = testing::cluster();
    for (bound, probed) in [("0.0.0.0", "127.0.0.1"), ("198.18.1.11", "198.18.1.11")] {
        cluster.settings.tuning.scheduler.args =
            [("bind-address".into(), bound.into()), ("secure-port".into(), "10300".into())].into();
        let pod = yaml_of(&cluster, first(&cluster), "kube-scheduler.yaml");
        let get = &pod["spec"]["containers"][0]["livenessProbe"]["httpGet"];
        assert_eq!((&get["host"], &get["port"]), (&json!(probed), &json!(10300)));
    }
}

#[test]
fn other_roles_get_only_what_they_use() {
    let cluster = testing::cluster();
    let (etcd, worker) = (testing::host(5, &[Role::Etcd]), testing::host(6, &[Role::Worker]));
    let names = |host| credentials(&cluster, host).into_iter().map(|one| one.name).collect::<Vec<_>>();
    assert_eq!(names(&etcd), ["etcd-server", "etcd-peer", "etcd-healthcheck-client"]);
    assert_eq!(names(&worker), ["kubelet.conf", "quorate-daemon"]);
    assert_eq!(shared_keys(&etcd), ["etcd/ca.crt".to_owned()].into());
    assert_eq!(shared_keys(&worker), ["ca.crt".to_owned()].into());
    assert_eq!(shared_keys(&testing::host(7, CONTROL_PLANE)).len(), 8);
    assert_eq!(trees(&testing::settings(), &etcd), [ETCD_DATA_DIR.to_owned()].into());
    assert!(!trees(&testing::settings(), &worker).contains(ETCD_DATA_DIR));
    assert_eq!((images(&cluster, &etcd).len(), images(&cluster, &worker).len()), (0, 3));
    assert_eq!(kernel(&cluster, &etcd), Default::default());
}

#[test]
fn only_a_control_plane_that_is_no_worker_repels_work() {
    let mut dedicated = testing::host(1, CONTROL_PLANE);
    let taint = Taint { key: host::CONTROL_PLANE.into(), value: None, effect: TaintEffect::NoSchedule };
    dedicated.taints = vec![Taint { value: Some(String::new()), ..taint.clone() }];
    assert_eq!(node_taints(&dedicated), [taint]);
    let mixed = testing::host(2, &[Role::ControlPlane, Role::Worker]);
    assert_eq!(node_taints(&mixed), []);
    let excluded = "node.kubernetes.io/exclude-from-external-load-balancers";
    assert!(node_labels(&dedicated).contains_key(excluded) && !node_labels(&mixed).contains_key(excluded));
}

#[test]
fn kube_proxy_adapts_to_one_system_container_and_rolls() {
    let mut cluster = testing::cluster();
    let before = body_of(&cluster, "daemonsets/kube-proxy");
    cluster.hosts.get_mut(&name("n4")).unwrap().platform = testing::system_container();
    let config = body_of(&cluster, "configmaps/kube-proxy")["data"]["config.conf"].to_string();
    assert!(config.contains("maxPerCore: 0") && config.contains("oomScoreAdj: 0"));
    assert_ne!(body_of(&cluster, "daemonsets/kube-proxy")["spec"]["template"], before["spec"]["template"]);
    cluster.settings.kube_proxy = KubeProxy::None;
    assert_eq!(objects(&cluster, Group::KubeProxy, "CA"), []);
}

#[test]
fn an_old_coredns_gets_a_plain_cache() {
    let mut cluster = testing::cluster();
    cluster.settings.versions.dns = Version::new(1, 8, 4);
    assert!(body_of(&cluster, "configmaps/coredns")["data"]["Corefile"].as_str().unwrap().contains("cache 30\n"));
}

#[test]
fn cluster_info_never_names_loopback() {
    let mut cluster = testing::cluster();
    for host in [None, Some("127.0.0.1"), Some("localhost")] {
        cluster.settings.endpoint = host.map(|host| Endpoint { host: host.into(), port: 6443 });
        assert!(body_of(&cluster, "configmaps/cluster-info").to_string().contains("server: https://198.18.1.11:6443"));
    }
}

#[test]
fn a_server_that_refuses_anonymous_requests_is_probed_by_its_port() {
    let mut cluster = testing::cluster();
    cluster.settings.tuning.api_server.args.insert("anonymous-auth".into(), "false".into());
    let probe = &yaml_of(&cluster, first(&cluster), "kube-apiserver.yaml")["spec"]["containers"][0]["livenessProbe"];
    assert_eq!((probe.get("httpGet"), &probe["tcpSocket"]["port"]), (None, &json!(6443)));
}

#[test]
fn the_users_admission_plugins_add_to_node_restriction() {
    let mut cluster = testing::cluster();
    cluster.settings.tuning.api_server.args.insert("enable-admission-plugins".into(), "AlwaysPullImages".into());
    let text = manifest(&cluster, first(&cluster), StaticPod::ApiServer).text;
    assert!(text.contains("--enable-admission-plugins=NodeRestriction,AlwaysPullImages"), "{text}");
}

#[test]
fn what_quorate_renders_is_read_back() {
    let mut cluster = testing::cluster();
    let odd = "/srv/a \"b\" $c 100%";
    cluster.settings.tuning.etcd.args.insert("data-dir".into(), odd.into());
    cluster.settings.tuning.etcd.env.insert("NOTE".into(), odd.into());
    let host = first(&cluster);
    let files = Service::ALL.into_iter().flat_map(|unit| service_files(&cluster, host, unit));
    let found = Installation::read(&Files(files.map(|file| (file.path, file.text)).collect()));
    assert_eq!((found.maker, found.node_name), (Some(Maker::Quorate), Some(host.name.clone())));
    let member = found.etcd.unwrap();
    assert_eq!((member.layout, &*member.data_dir, member.env["NOTE"].expose()), (EtcdLayout::Quorate, odd, odd));
    assert_eq!(member.peer_urls(), [host.addresses.peer_url().as_str()]);
}
