mod settings;

use quorate_model::observed::KUBEADM_CONFIG;
use std::collections::{BTreeMap, BTreeSet};

use quorate_model::base::{Authority, File, Finding, NodeName, SHARED_KEYS, Service, StaticPod};
use quorate_model::cluster::{CONTROL_PLANE, DataIdentity, Host, Member, MemberId, Overrides, PeerUrl};
use quorate_model::observed::adoption::*;
use quorate_model::observed::{
    ApiContents, Contents, Disk, HostContents, Installation, LocalEtcd, MemberStatus, Observation, ServiceState,
};
use quorate_model::spec::{Origins, Spec};
use quorate_model::{spec, testing};
use serde_json::{Value, json};

use super::recognise;
use crate::check::adopted::blockers;
use crate::plan;
use crate::plan::{Action, Plan, Step};
use crate::render::Group;
use crate::render::adopted::inherit::named_files;
use crate::render::adopted::merge::{container, flags, merge, merge_pod, moved_image};
use crate::render::adopted::objects;
use crate::render::adopted::objects::Patch;
use crate::render::desired::DesiredState;
use crate::resolve::adopted::Seen;
use crate::resolve::adopted::callers::stranded_without;
use crate::resolve::resolve;
use crate::testing::{Files, name};

/// The files and objects of `kubeadm init --dry-run`, for a host on the second of two networks.
const KUBEADM: &str = include_str!("../../../../fixtures/kubeadm-1.34.json");
const API_SERVER: &str = "/etc/kubernetes/manifests/kube-apiserver.yaml";
const ENCRYPTION: &str = "/srv/keys/encryption.yaml";

pub(crate) fn packages() -> Files {
    let unit = "[Service]\nEnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env\nEnvironmentFile=-/etc/default/kubelet\n\
                ExecStart=/usr/bin/kubelet --config=/var/lib/kubelet/config.yaml \
                --kubeconfig=/etc/kubernetes/kubelet.conf $KUBELET_KUBEADM_ARGS $EXTRA\n";
    Files::default().with(&[
        ("/usr/bin/kubelet", "Kubernetes v1.34.3"),
        ("/lib/systemd/system/kubelet.service", unit),
        ("/usr/bin/containerd", "containerd 1.7.24"),
        ("/lib/systemd/system/containerd.service", "[Service]\nExecStart=/usr/bin/containerd\n"),
        ("/etc/containerd/config.toml", "SystemdCgroup = true\n"),
    ])
}

pub(crate) fn control_plane(number: u8) -> Files {
    let fixture: Value = serde_json::from_str(KUBEADM).unwrap();
    let mut files = packages().with(&[
        ("/etc/kubernetes/kubelet.conf", "clusters: [{cluster: {server: 'https://198.18.2.11:6443'}}]"),
        ("/etc/kubernetes/admin.conf", ""),
        ("/var/lib/etcd/member/wal/0.wal", ""),
        (ENCRYPTION, "the key"),
    ]);
    files.0.extend(serde_json::from_value::<BTreeMap<String, String>>(fixture["files"].clone()).unwrap());
    let keys = SHARED_KEYS.into_iter().chain(["apiserver.crt", "etcd/peer.crt", "etcd/peer.key"]);
    files.0.extend(keys.map(|key| (format!("/etc/kubernetes/pki/{key}"), key.to_owned())));
    files.replacing("198.18.2.11", &format!("198.18.2.1{number}")).replacing("=n1", &format!("=n{number}"))
}

/// Hosts `n1` and on, with these disks. Those with a control plane are the cluster.
pub(crate) struct World {
    disks: BTreeMap<NodeName, Files>,
    observed: Observation,
}

impl World {
    pub(crate) fn of(disks: impl IntoIterator<Item = Files>) -> Self {
        Self::with_objects(disks, |_| ())
    }

    fn with_objects(disks: impl IntoIterator<Item = Files>, change: impl FnOnce(&mut BTreeMap<String, Value>)) -> Self {
        Self::edited(disks, |_, seen| change(seen.objects.as_mut().unwrap()))
    }

    /// `edit` changes what the API holds.
    fn edited(disks: impl IntoIterator<Item = Files>, edit: impl FnOnce(&mut Observation, &mut Seen)) -> Self {
        let (mut observed, mut seen, mut members) = (Observation::default(), Seen::default(), Vec::new());
        seen.objects =
            serde_json::from_value(serde_json::from_str::<Value>(KUBEADM).unwrap()["objects"].take()).unwrap();
        let disks: BTreeMap<NodeName, Files> =
            (1..).zip(disks).map(|(n, disk)| (name(&format!("n{n}")), disk)).collect();
        for (number, (host, disk)) in (1..).zip(&disks) {
            let mut facts = testing::facts(&[
                ("eth0", &format!("198.18.1.1{number}/24")),
                ("wg0", &format!("198.18.2.1{number}/24")),
            ]);
            (facts.hostname, facts.installation) = (host.to_string(), Installation::read(disk));
            let up = ServiceState { active: true, enabled: true, ..ServiceState::default() };
            let units = [Service::Kubelet, Service::Containerd].map(|service| (service, up.clone()));
            facts.services.extend(units.into_iter().filter(|_| facts.installation.kubelet.is_some()));
            let paths = named_files(&facts.installation).0.into_iter().chain([ENCRYPTION.to_owned()]);
            seen.named.insert(host.clone(), paths.filter_map(|path| Some((path.clone(), disk.read(&path)?))).collect());
            observed.etcd.hosts.insert(host.clone(), LocalEtcd::default());
            if facts.installation.api_server().is_some() {
                let url = PeerUrl::reported_by_etcd(format!("https://198.18.2.1{number}:2380"));
                members.push(Member {
                    id: MemberId(number),
                    name: host.to_string(),
                    peer_urls: vec![url],
                    learner: false,
                });
                observed.ready_pods.extend(StaticPod::ALL.map(|pod| (host.clone(), pod)));
                let node = json!({
                    "metadata": {"labels": {CONTROL_PLANE: ""}},
                    "spec": {"taints": [{"key": CONTROL_PLANE, "effect": "NoSchedule"}]},
                    "status": {"addresses": [{"type": "InternalIP", "address": format!("198.18.1.1{number}")}]},
                });
                observed.nodes.get_or_insert_default().insert(host.clone(), testing::object(node));
            }
            observed.facts.insert(host.clone(), facts);
        }
        for Member { id, name: host, .. } in &members {
            let status = json!({
                "cluster_id": 7, "id": id, "leader": 1, "learner": false, "term": 2, "committed_index": 9,
                "applied_index": 9, "db_size": 1, "db_size_in_use": 1, "errors": [],
            });
            let local = observed.etcd.hosts.get_mut(&name(host)).unwrap();
            local.status = Some(serde_json::from_value::<MemberStatus>(status).unwrap());
            (local.unit_active, local.has_quorum) = (true, true);
            (local.data, local.members) = (Some(DataIdentity { cluster_id: 7, id: *id }), Some(members.clone()));
        }
        edit(&mut observed, &mut seen);
        recognise(&mut observed, seen);
        Self { disks, observed }
    }

    /// What `adopt` prints, with `fields` laid over it and the other hosts as control planes.
    fn spec(&self, fields: Value) -> Spec {
        let printed = spec::to_yaml(&super::describe::describe(&self.observed, &BTreeMap::new()).unwrap(), false);
        let mut file = parse_yaml(&printed);
        for host in self.disks.keys().filter(|host| self.observed.record(host).is_none()) {
            file["hosts"].as_array_mut().unwrap().push(json!({"name": host, "roles": ["control-plane", "etcd"]}));
        }
        quorate_model::base::json::merge_patch(&mut file, fields.as_object().unwrap());
        serde_json::from_value(file).unwrap()
    }

    pub(crate) fn plan(&self, fields: Value) -> Plan {
        let cluster = resolve(&self.spec(fields), &Origins::default(), &self.observed).cluster;
        let look = |host: &Host| {
            let (disk, mut has) = (&self.disks[&host.name], HostContents::default());
            let file =
                |path: &String| Some((path.clone(), File { path: path.clone(), mode: 0o600, text: disk.read(path)? }));
            has.inspection.files = DesiredState::of(&cluster, self.observed.adoption.as_deref(), host)
                .inspect()
                .read
                .iter()
                .filter_map(file)
                .collect();
            let shared = |key: &str| Some((key.to_owned(), disk.read(&format!("/etc/kubernetes/pki/{key}"))?));
            has.keys.shared = SHARED_KEYS.into_iter().filter_map(shared).collect();
            let is_locked = has.keys.shared.get("etcd/ca.key").is_some_and(|key| key == "ENCRYPTED");
            has.keys.cannot_sign.extend(is_locked.then(|| (Authority::Etcd, "encrypted".into())));
            (host.name.clone(), has)
        };
        let contents = Contents {
            hosts: cluster.hosts.values().map(look).collect(),
            api: Some(ApiContents::default()),
            ..Contents::default()
        };
        let mut plan = crate::testing::World { observed: self.observed.clone(), contents }.plan(&cluster);
        plan.findings.extend(
            blockers(&self.observed).into_iter().chain(crate::check::adopted::findings(&cluster, &self.observed)),
        );
        plan
    }

    fn error(&self, code: &str) -> Finding {
        let findings = self.plan(json!({})).findings;
        findings
            .iter()
            .find(|one| one.code.as_str() == code && one.is_error())
            .cloned()
            .unwrap_or_else(|| panic!("{findings:?}"))
    }
}

fn on<'a>(plan: &'a Plan, host: &'a str) -> impl Iterator<Item = &'a Step> {
    plan.steps.iter().filter(move |step| step.host == Some(name(host)))
}

fn written(plan: &Plan, host: &str, path: &str) -> String {
    let files = on(plan, host).flat_map(|step| step.action.files());
    files
        .filter(|change| change.after.path == path)
        .last()
        .map(|change| change.after.text.clone())
        .unwrap_or_else(|| panic!("{path}: {plan:#?}"))
}

fn follows(plan: &Plan, later: &Step, is_earlier: &dyn Fn(&Step) -> bool) -> bool {
    let mut needed = later.needs.clone();
    for step in plan.steps.iter().rev() {
        if needed.contains(&step.id) {
            needed.extend(&step.needs);
        }
    }
    let earlier: Vec<&Step> = plan.steps.iter().filter(|step| is_earlier(step)).collect();
    !earlier.is_empty() && earlier.iter().all(|step| needed.contains(&step.id))
}

#[test]
fn the_printed_file_asks_for_nothing_and_holds_no_secret() {
    let odd_one = control_plane(2).replacing("event-ttl=2h", "event-ttl=3h");
    for world in [World::of([control_plane(1)]), World::of([control_plane(1), odd_one])] {
        let plan = world.plan(json!({}));
        assert!(plan.steps.is_empty() && plan.findings.is_empty(), "{plan:#?}");
    }
    let world = World::of([control_plane(1)]);
    let report: String =
        world.observed.adoption.as_ref().unwrap().report.iter().map(|line| format!("{line}\n")).collect();
    let text = spec::to_yaml(&world.spec(json!({})), false) + "\n" + &report;
    assert!(!text.contains("hunter2"));
    insta::assert_snapshot!(text);
}

#[test]
fn a_changed_flag_is_all_that_changes() {
    let plan = World::of([control_plane(1)])
        .plan(json!({"apiServer": {"args": {"event-ttl": null, "shutdown-delay-duration": "3s"}}}));
    let before = control_plane(1).0[API_SERVER].replace("    - --event-ttl=2h\n", "");
    let mut expected = parse_yaml(&before);
    expected["spec"]["containers"][0]["command"].as_array_mut().unwrap().push(json!("--shutdown-delay-duration=3s"));
    assert_eq!(parse_yaml(&written(&plan, "n1", API_SERVER)), expected);
    let kinds: Vec<&str> = plan.steps.iter().map(|step| step.action.kind()).collect();
    assert_eq!(kinds, ["claim", "restart-pod", "patch-object", "record-settings"]);
    let config = &plan.steps[2].action.files()[0].after.text;
    assert!(
        config.contains("shutdown-delay") && config.contains("encryption-provider") && !config.contains("event-ttl"),
        "{config}"
    );
}

#[test]
fn a_joiner_inherits_on_the_members_network_and_keeps_its_packages() {
    let plan = World::of([control_plane(1), packages()]).plan(json!({}));
    let expected = control_plane(2).0[API_SERVER].replace("type: Directory\n", "type: DirectoryOrCreate\n");
    assert_eq!(parse_yaml(&written(&plan, "n2", API_SERVER)), parse_yaml(&expected));
    assert_eq!(parse_yaml(&written(&plan, "n2", "/var/lib/kubelet/config.yaml"))["maxPods"], 50);
    let copied = |step: &Step| match &step.action {
        Action::InheritFiles(copy) => Vec::from_iter(copy.files.values().cloned()),
        _ => Vec::new(),
    };
    assert_eq!(plan.steps.iter().flat_map(copied).collect::<Vec<_>>(), [ENCRYPTION]);
    let programs: Vec<String> = plan.programs().into_iter().map(|(_, program)| program.to_string()).collect();
    assert!(
        programs.iter().all(|program| !["kubelet", "containerd", "runc"].contains(&program.as_str())),
        "{programs:?}"
    );
    assert!(
        on(&plan, "n1").all(|step| !matches!(step.action, Action::RestartPod { .. } | Action::InstallPrograms { .. }))
    );
}

#[test]
fn nothing_moves_before_the_certificates_and_daemons_are_there() {
    let plan = World::of([control_plane(1), Files::default()]).plan(json!({"endpoint": {"host": "api.example.org"}}));
    let is = |kind: &'static str| move |step: &Step| step.action.kind() == kind;
    let is_daemon = |step: &Step| matches!(step.action, Action::Start { service: Service::Quorate, .. });
    let pointed = plan.steps.iter().find(|step| is("point-kubelet")(step)).unwrap();
    assert!(follows(&plan, pointed, &is("issue-certificates")) && follows(&plan, pointed, &is_daemon));
    let patches: Vec<&Step> = plan.steps.iter().filter(|step| is("patch-object")(step)).collect();
    assert!(
        patches
            .iter()
            .all(|patch| follows(&plan, patch, &is("point-kubelet")) && follows(&plan, patch, &is("await-server")))
    );
    let shown: Vec<&File> = patches.iter().flat_map(|patch| patch.action.files()).map(|change| &change.after).collect();
    assert!(shown.len() == 3 && shown.iter().all(|file| file.text.contains("api.example.org:6443")), "{shown:#?}");
    assert!(shown[2].path.contains("kubeadm-config") && shown[2].text.contains("127.0.0.1"));
    let applied = plan.steps.iter().flat_map(|step| match &step.action {
        Action::ApplyObjects { paths, .. } => paths.clone(),
        _ => BTreeSet::new(),
    });
    assert!(applied.map(|path| assert!(path.ends_with("quorate:daemons"), "{path}")).count() > 0);
}

fn patch_of<'a>(plan: &'a Plan, path: &str) -> Option<&'a Patch> {
    plan.steps.iter().find_map(|step| match &step.action {
        Action::PatchObject(patch) if patch.path == path => Some(patch),
        _ => None,
    })
}

#[test]
fn kubeadm_config_keeps_its_format_and_its_secrets_are_not_shown() {
    let stored =
        "apiVersion: kubeadm.k8s.io/v1beta3\napiServer: {extraArgs: {event-ttl: 2h, oidc-client-secret: hunter2}}";
    let world = World::with_objects([control_plane(1)], |objects| {
        objects.get_mut(KUBEADM_CONFIG).unwrap()["data"]["ClusterConfiguration"] = json!(stored);
    });
    let plan = world.plan(json!({"apiServer": {"args": {"event-ttl": "3h"}}}));
    let patch = patch_of(&plan, KUBEADM_CONFIG).unwrap();
    let written = parse_yaml(patch.body["data"]["ClusterConfiguration"].as_str().unwrap());
    assert_eq!(written, parse_yaml(&stored.replace("2h", "3h")));
    let diffs: String = plan.steps.iter().flat_map(|step| step.action.files()).map(|change| change.diff()).collect();
    assert!(diffs.contains("oidc-client-secret") && !diffs.contains("hunter2"), "{diffs}");
}

#[test]
fn a_joiner_has_what_kubeadm_upgrade_reads() {
    let older = |files: Files| files.replacing("v1.34.3", "v1.33.4");
    let plan = World::of([control_plane(1), packages()].map(older)).plan(json!({}));
    let flags = written(&plan, "n2", quorate_model::base::KUBELET_FLAGS);
    assert!(
        flags.starts_with("KUBELET_KUBEADM_ARGS=\"--container-runtime-endpoint=unix:///run/containerd/"),
        "{flags}"
    );
    written(&plan, "n2", "/etc/kubernetes/manifests/.quorate-keep");
}

#[test]
fn the_pod_network_and_dns_are_left_alone_whatever_joins_or_is_added() {
    let pools = json!({"addons": {"metallb": {"pools": {"lan": ["198.18.1.200-198.18.1.220"]}}}});
    let plan = World::of([control_plane(1), Files::default()]).plan(pools);
    assert!(plan.installs().count() > 0 && plan.installs().all(|release| release.addon == "metallb"));
    for step in &plan.steps {
        let is_theirs = match &step.action {
            Action::ApplyObjects { group, .. } => *group != Group::Access,
            Action::PatchObject(patch) => patch.path.contains("coredns"),
            other => other.files().iter().any(|change| change.after.text.contains("\"direct\"")),
        };
        assert!(!is_theirs, "{step:#?}");
    }
    let labels = on(&plan, "n1").find_map(|step| match &step.action {
        Action::MarkNode(marks) => Some(Vec::from_iter(marks.labels.keys().cloned())),
        _ => None,
    });
    assert_eq!(labels.unwrap(), [CONTROL_PLANE, "pool.quorate/lan"]);
}

#[test]
fn a_cilium_that_calls_one_host_is_named_and_keeps_that_host() {
    let calling = |server: &str| {
        let container = json!({"env": [{"name": "KUBERNETES_SERVICE_HOST", "value": server}]});
        let pods = json!({"spec": {"template": {"spec": {"containers": [container]}}}});
        let world = World::with_objects([control_plane(1), packages()], |objects| {
            objects.insert(objects::CILIUM.to_owned(), pods);
        });
        let findings = [world.plan(json!({})).findings, stranded_without(&world.observed, &name("n1"))].concat();
        Vec::from_iter(findings.iter().filter(|one| one.code.as_str() == "api-address-theirs").map(Finding::is_error))
    };
    assert_eq!((calling("198.18.2.11"), calling("api.example.org")), (vec![false, true], vec![]));
}

#[test]
fn kube_proxy_leaves_the_balancer_only_with_the_endpoint_or_in_a_reset() {
    let world = World::with_objects([control_plane(1), packages()], |objects| {
        let kubeconfig = json!({"clusters": [{"cluster": {"server": balancer_url()}}]});
        objects.get_mut(objects::KUBE_PROXY_CONFIG).unwrap()["data"]["kubeconfig.conf"] = json!(kubeconfig.to_string());
        let config = "{controlPlaneEndpoint: '198.18.2.99:6443'}";
        objects.get_mut(KUBEADM_CONFIG).unwrap()["data"]["ClusterConfiguration"] = json!(config);
    });
    let server = |plan: Plan| patch_of(&plan, objects::KUBE_PROXY_CONFIG).map(|patch| patch.what.clone());
    let virtual_ip = |host: &str| json!({"endpoint": {"host": host, "virtualIp": {"address": "198.18.2.100"}}});
    assert_eq!(server(world.plan(virtual_ip("198.18.2.99"))), None);
    assert!(server(world.plan(virtual_ip("198.18.2.100"))).unwrap().ends_with("198.18.2.100:6443"));
    assert!(server(plan::reset(&world.observed)).unwrap().ends_with("198.18.2.11:6443"));
    assert!(plan::reset(&World::of([control_plane(1)]).observed).steps.is_empty());
}

#[test]
fn what_would_fail_halfway_is_refused() {
    let joining = |joiner: Files| World::of([control_plane(1), joiner]);
    let missing = joining(packages().with(&[("/etc/default/kubelet", "EXTRA=--resolv-conf=/etc/gone.conf\n")]));
    assert!(missing.error("kubelet-file-missing").message.contains("/etc/gone.conf"));
    joining(packages().replacing("v1.34.3", "v1.35.0")).error("kubelet-skew");
    joining(packages().replacing("$EXTRA", "--node-ip=198.18.1.12")).error("kubelet-unusable");
    joining(packages().replacing("= true", "= false")).error("runtime-unusable");
    joining(packages().with(&[(ENCRYPTION, "another key")])).error("inherited-file-differs");
    for (old, new, named) in [("the key", "another key", ENCRYPTION), ("event-ttl=2h", "event-ttl=3h", "--event-ttl")] {
        let finding =
            World::of([control_plane(1), control_plane(2).replacing(old, new), packages()]).error("peers-disagree");
        assert!(format!("{finding:?}").contains(named), "{finding:?}");
    }
    World::of([control_plane(1).replacing("v1.34.3", "v1.28.9")]).error("cluster-too-old");
    World::of([control_plane(1).replacing("secure-port=6443", "secure-port=443")]).error("cannot-adopt");
}

#[test]
fn without_a_key_the_certificates_to_supply_are_listed() {
    let mut keyless = control_plane(1);
    keyless.0.remove("/etc/kubernetes/pki/front-proxy-ca.key");
    assert!(World::of([keyless.clone()]).plan(json!({})).findings.is_empty());
    let details = World::of([keyless, packages()]).error("ca-key-missing").details;
    assert!(
        details[1..] == ["/etc/kubernetes/pki/ca.crt and /etc/kubernetes/pki/front-proxy-ca.crt: as on n1"]
            && details[0].contains("front-proxy-client.crt")
            && details[0].contains("CN=front-proxy-client")
    );
}

const CERTS: &str = "/etc/containerd/certs.d";

/// With a mirror that has a CA and a login, behind a proxy.
fn pulling(host: Files) -> Files {
    let registry = r#"plugins."io.containerd.grpc.v1.cri".registry"#;
    let config = format!(
        "SystemdCgroup = true\n[{registry}]\nconfig_path = '{CERTS}'\n\
         [{registry}.configs.\"m.test\".auth]\nusername = 'me'\npassword = 'hunter2'\n"
    );
    host.with(&[
        ("/etc/containerd/config.toml", &config),
        // This disk lists a folder only if it has an entry.
        ("/etc/containerd/certs.d/docker.io", ""),
        ("/etc/containerd/certs.d/docker.io/hosts.toml", "[host.\"https://m.test\"]\nca = '/etc/m.pem'\n"),
        ("/etc/m.pem", "-----BEGIN CERTIFICATE-----\nAA==\n-----END CERTIFICATE-----\n"),
        (
            "/etc/systemd/system/containerd.service.d/proxy.conf",
            "[Service]\nEnvironment=HTTPS_PROXY=http://me:hunter2@p.test:3128 NO_PROXY=a.test\n",
        ),
    ])
}

#[test]
fn registries_and_the_proxy_are_carried_to_a_joiner() {
    let world = World::of([pulling(control_plane(1)), control_plane(2)]);
    let (file, plan) = (spec::to_json(&world.spec(json!({}))), world.plan(json!({})));
    let registries = json!({"docker.io": {"mirrors": ["https://m.test"]}, "m.test": {"username": "me"}});
    assert_eq!(file["images"]["registries"], registries);
    assert_eq!(file["proxy"], json!({"url": "http://me@p.test:3128", "noProxy": ["a.test"]}));
    assert!(plan.steps.is_empty() && plan.findings.is_empty(), "{plan:#?}");

    let plan = World::of([pulling(control_plane(1)), Files::default()]).plan(json!({}));
    assert!(written(&plan, "n2", &format!("{CERTS}/docker.io/hosts.toml")).contains("m.test/ca.crt"));
    assert!(written(&plan, "n2", &format!("{CERTS}/m.test/ca.crt")).contains("AA=="));
    assert!(written(&plan, "n2", "/etc/containerd/proxy.env").contains("me@p.test:3128"));
    assert!(on(&plan, "n1").flat_map(|step| step.action.files()).all(|it| !it.after.path.contains("containerd")));
}

#[test]
fn their_containerd_gets_a_new_registry_and_nothing_else() {
    let registries =
        json!({"quay.io": {"mirrors": ["https://m.test"]}, "docker.io": {"mirrors": ["https://o.test"]}, "m.test": {}});
    let fields = json!({"images": {"registries": registries}, "proxy": {"url": "http://o.test"}});
    let plan = World::of([pulling(control_plane(1))]).plan(fields.clone());
    let paths = |plan: &Plan| -> Vec<String> {
        plan.steps.iter().flat_map(|step| step.action.files()).map(|change| change.after.path.clone()).collect()
    };
    assert_eq!(paths(&plan), [format!("{CERTS}/m.test/ca.crt"), format!("{CERTS}/quay.io/hosts.toml")]);
    let [finding] = &plan.findings[..] else { panic!("{:?}", plan.findings) };
    assert!(["docker.io", "the proxy"].iter().all(|it| finding.message.contains(it)), "{finding:?}");

    let deaf = World::of([control_plane(1)]).plan(fields);
    assert!(paths(&deaf).is_empty() && deaf.findings[0].message.contains("quay.io"), "{deaf:#?}");
}

#[test]
fn a_key_that_cannot_sign_is_named_before_any_change() {
    let locked = control_plane(1).with(&[("/etc/kubernetes/pki/etcd/ca.key", "ENCRYPTED")]);
    let details = World::of([locked, packages()]).error("ca-key-missing").details;
    assert!(details[0] == "encrypted" && details.iter().any(|line| line.contains("etcd/peer.crt")), "{details:?}");
}

#[test]
fn a_new_version_moves_only_the_tag() {
    let mirrored = control_plane(1).replacing("registry.k8s.io/kube-scheduler", "mirror.example:5000/scheduler");
    let plan = World::of([mirrored]).plan(json!({"kubernetes": {"version": "1.34.9"}}));
    assert!(
        written(&plan, "n1", "/etc/kubernetes/manifests/kube-scheduler.yaml")
            .contains("mirror.example:5000/scheduler:v1.34.9")
    );
    assert_eq!(moved_image("m/a:v1@sha256:0", "r/a:v1", "r/a:v1"), "m/a:v1@sha256:0");
}

#[test]
fn the_merge_keeps_what_others_wrote_and_can_be_repeated_and_undone() {
    let pod = |command: Value, mounts: Value| json!({"spec": {"containers": [{"name": "a", "command": command, "volumeMounts": mounts}]}});
    let theirs = pod(
        json!(["a", "--theirs=1", "--both", "x", "--twice=1", "--twice=2"]),
        json!([{"name": "t", "mountPath": "/t"}]),
    );
    let old = pod(json!(["a", "--both=x", "--ours=1"]), Value::Null);
    let new = pod(
        json!(["a", "--both=y", "--ours=1", "--new=1"]),
        json!([{"name": "n", "mountPath": "/n"}, {"name": "u", "mountPath": "/t"}]),
    );
    let merged = merge_pod(&theirs, &old, &new, &Overrides::default());
    assert_eq!(
        container(&merged)["command"],
        json!(["a", "--theirs=1", "--both=y", "--twice=1", "--twice=2", "--new=1"])
    );
    assert_eq!(
        container(&merged)["volumeMounts"],
        json!([{"name": "t", "mountPath": "/t"}, {"name": "n", "mountPath": "/n"}])
    );
    assert_eq!(merge_pod(&merged, &old, &new, &Overrides::default()), merged);
    let mut undone = merged;
    merge(&mut undone, &new, &old);
    assert_eq!(flags(&container(&undone)["command"]).into_keys().collect::<Vec<_>>(), ["both", "theirs", "twice"]);
    assert_eq!(container(&undone)["volumeMounts"], container(&theirs)["volumeMounts"]);
}
