use quorate_model::base::{File, Role, Secret, Version, repository_and_tag, split_password};
use quorate_model::cluster::images::*;
use quorate_model::cluster::{Cluster, ProxyVariables, Settings, settings};
use quorate_model::observed::containerd::{logins, proxy_password};
use quorate_model::rpc::registry::Answer;
use quorate_model::rpc::{ProbePull, PullFailure};
use quorate_model::spec::chart::Published;
use quorate_model::spec::{Origins, Spec};
use serde_json::{Value, json};

use crate::check::registries;
use crate::check::registries::Attempt;
use crate::render::change::FileChange;
use crate::render::desired::DesiredState;
use crate::testing::name;
use crate::{plan, testing};

const PASSWORD: &str = "hunter2 \"%$\\@:/'é";

fn cluster() -> Cluster {
    let written = json!({
        "images": {"repository": "r.test:5000/k8s/", "registries": {
            "docker.io": {"mirrors": ["https://r.test:5000/v2/hub/", "http://M.test:80"], "username": "hub"},
            "r.test:5000": {"username": "me"},
        }},
        "proxy": {"url": "http://squid@proxy.test:3128", "noProxy": ["Direct.test"]},
    });
    let mut cluster = testing::cluster();
    cluster.settings = resolved(written, &cluster.settings);

    cluster.settings.images.registries.get_mut("r.test:5000").unwrap().ca = Some("CA\n".into());
    with_passwords(cluster)
}

fn with_passwords(mut cluster: Cluster) -> Cluster {
    cluster.secrets.proxy = Some(Secret::new(PASSWORD));
    cluster.secrets.registries =
        cluster.settings.images.registries.keys().map(|name| (name.clone(), Secret::new(PASSWORD))).collect();
    cluster
}

fn resolved(written: Value, running: &Settings) -> Settings {
    settings::resolve(&serde_json::from_value::<Spec>(written).unwrap(), Some(running))
}

fn text_of(cluster: &Cluster, path: &str) -> String {
    let desired = DesiredState::of(cluster, None, &cluster.hosts[&name("n4")]);
    desired.files().find(|file| file.path == path).unwrap().text.clone()
}

#[test]
fn the_repository_replaces_the_registry_and_keeps_the_path() {
    let settings = cluster().settings;
    for (upstream, own) in [
        ("registry.k8s.io/coredns/coredns:v1", "r.test:5000/k8s/coredns/coredns:v1"),
        ("quay.io/cilium/cilium", "r.test:5000/k8s/cilium/cilium"),
        ("busybox@sha256:ab", "r.test:5000/k8s/library/busybox@sha256:ab"),
    ] {
        assert_eq!([settings.image(upstream), settings.image(own)], [own, own]);
        assert_eq!(testing::settings().image(upstream), upstream);
    }
    assert_eq!(repository_and_tag("r.test:5000/a/b:v1"), ("a/b".into(), "v1".into()));
    assert_eq!(repository_and_tag("busybox:1@sha256:ab"), ("library/busybox".into(), "sha256:ab".into()));
}

#[test]
fn a_mirror_has_its_own_trust() {
    let hosts = text_of(&cluster(), "/etc/containerd/certs.d/docker.io/hosts.toml");
    let expected = r#"server = "https://registry-1.docker.io"

[host."https://r.test:5000/v2/hub"]
ca = "/etc/containerd/certs.d/r.test:5000/ca.crt"
capabilities = ["pull", "resolve"]
override_path = true

[host."http://m.test"]
capabilities = ["pull", "resolve"]
"#;
    assert_eq!(hosts.split_once('\n').unwrap().1, expected);
}

#[test]
fn the_files_of_containerd_2() {
    let mut cluster = cluster();
    cluster.settings.versions.containerd = Version::new(2, 1, 9);
    let paths = [CONTAINERD_CONFIG, PROXY_ENV, "/etc/containerd/certs.d/r.test:5000/hosts.toml"];
    insta::assert_snapshot!(paths.map(|path| format!("--- {path}\n{}", text_of(&cluster, path))).concat());
}

#[test]
fn passwords_reach_root_only_files_and_come_back_intact() {
    for containerd in [Version::new(1, 7, 24), Version::new(2, 2, 7)] {
        let mut cluster = cluster();
        cluster.settings.versions.containerd = containerd;
        let found = logins(&text_of(&cluster, CONTAINERD_CONFIG));
        assert_eq!(Vec::from_iter(found.keys()), ["r.test:5000", "registry-1.docker.io"]);
        assert_eq!(found["r.test:5000"], ("me".into(), Secret::new(PASSWORD)));
        let variables = ProxyVariables::parse(text_of(&cluster, PROXY_ENV).lines());
        assert_eq!(proxy_password(&variables, "http://squid@proxy.test:3128"), Some(Secret::new(PASSWORD)));
        assert_eq!(proxy_password(&variables, "http://squid@other.test:3128"), None);

        for file in DesiredState::of(&cluster, None, &cluster.hosts[&name("n1")]).files() {
            assert!(file.mode == 0o600 || !file.text.contains("hunter2"), "{}", file.path);
            let diff = FileChange { before: None, after: file.clone() }.diff();
            assert!(!diff.contains("hunter2"), "{diff}");
        }
        assert!(!format!("{cluster:?}").contains("hunter2"));
    }
}

#[test]
fn a_url_gives_its_password_away_in_no_form() {
    for url in
        ["http://me:hunter2@p.test", "me:hunter2@p.test", "http://me:a/hunter2@b#@p.test:1/", "HTTP://me:hunter2@p"]
    {
        let spec: Spec = serde_json::from_value(json!({"proxy": {"url": url}})).unwrap();
        let settings = settings::resolve(&spec, None);
        assert!(!format!("{} {settings:?} {spec:?}", json!(spec)).contains("hunter2"), "{url}");
    }
    assert_eq!(split_password("http://me:a%40b@p.test/"), ("http://me@p.test".into(), Some(Secret::new("a@b"))));
}

#[test]
fn omitted_fields_keep_what_runs_and_empty_ones_clear_it() {
    let running = cluster().settings;
    assert_eq!(resolved(json!({}), &running), running);
    assert_eq!(resolved(json!({"images": {"registries": {"docker.io": {}, "r.test:5000": {}}}}), &running), running);
    let cleared = json!({"images": {"repository": "", "registries": {}}, "proxy": {"url": ""}});
    assert_eq!(resolved(cleared, &running), testing::settings());
}

#[test]
fn a_new_host_changes_no_exclusions() {
    let (before, mut after) = (cluster(), cluster());
    after.hosts.insert(name("n5"), testing::host(5, &[Role::ControlPlane]));
    assert_eq!(text_of(&before, PROXY_ENV), text_of(&after, PROXY_ENV));
    let variables = before.settings.proxy_variables(&before.hosts[&name("n4")], &before.secrets).unwrap();
    for direct in ["127.0.0.1", "10.96.0.1", "10.244.3.9", "198.18.1.14", "a.b.svc", "api.example.org", "r.direct.test"]
    {
        assert_eq!(variables.proxy_for(true, direct, 443), None, "{direct}");
    }
    assert!(variables.proxy_for(true, "indirect.test", 443).is_some());
}

#[test]
fn exclusions_match_as_in_go() {
    for (entry, host, is_direct) in [
        ("a.test", "a.test", true),
        (".a.test", "a.test", false),
        ("*.a.test", "B.a.test", true),
        ("a.test:443", "a.test", true),
        ("a.test:5000", "a.test", false),
        ("fd00::/8", "[fd00::1]", true),
        ("fd00::1", "[fd00:0::1]", true),
        ("0.1", "10.0.0.1", false),
        ("10.0.0.0/8", "a.test", false),
        ("*", "10.0.0.1", true),
        ("", "a.test", false),
    ] {
        let variables = ProxyVariables::parse(["https_proxy=\"http://p.test\"", &format!("NO_PROXY=x.test, {entry}")]);
        assert_eq!(variables.proxy_for(true, host, 443).is_none(), is_direct, "{entry} for {host}");
    }
}

/// What n1 and n4 of a new cluster ask for: an image, or a server's name for a login.
fn asked(fields: Value) -> [Vec<String>; 2] {
    let spec: Spec = serde_json::from_value(fields).unwrap();
    let cluster = Cluster { settings: settings::resolve(&spec, None), addons: spec.addons, ..cluster() };
    let cluster = with_passwords(cluster);
    let world = testing::World::blank(&cluster);
    let inputs = world.inputs(&cluster);
    let all = crate::check::pulls::of(&inputs, &plan::converge(&inputs));
    let subject = |request: &ProbePull| request.image.clone().unwrap_or_else(|| request.sources[0].url.clone());
    ["n1", "n4"].map(|host| all.iter().filter(|(on, _)| *on == name(host)).map(|(_, it)| subject(it)).collect())
}

#[test]
fn every_image_is_asked_of_the_one_repository() {
    let mut fields = json!({
        "images": {"repository": "r.test/k"},
        "network": {"plugin": "cilium"},
        "dns": {"localCache": true},
        "endpoint": {"virtualIp": {"address": "198.18.1.100", "provider": "kube-vip"}},
        "addons": {"metallb": {}},
    });
    let [plane, worker] = asked(fields.clone());
    let has = |images: &[String], path: &str| images.iter().any(|it| it.starts_with(&format!("r.test/k/{path}:")));
    assert!(plane.iter().all(|image| image.starts_with("r.test/k/")), "{plane:?}");
    for path in ["pause", "coredns/coredns", "dns/k8s-dns-node-cache", "cilium/cilium", "metallb/speaker"] {
        assert!(has(&plane, path) && has(&worker, path), "{path} in {worker:?}");
    }
    assert!(["kube-vip/kube-vip", "kube-apiserver"].iter().all(|path| has(&plane, path) && !has(&worker, path)));
    fields["addons"]["cilium"] = json!({"values": {"image": {"tag": "mine"}}});
    assert!(!has(&asked(fields)[1], "cilium/cilium"));
}

#[test]
fn a_login_that_no_image_of_the_cluster_tries_is_tried_alone() {
    let registries = json!({
        "docker.io": {"mirrors": ["http://m.test/v2/hub"]},
        "m.test": {"username": "me"},
        "registry.k8s.io": {"username": "me"},
    });
    let [_, worker] = asked(json!({"images": {"registries": registries}}));
    assert_eq!(Vec::from_iter(worker.iter().filter(|it| it.starts_with("http"))), ["http://m.test"]);
}

#[test]
fn a_chart_gets_its_servers_login() {
    let server = |reference: &str, repository: Option<&str>| {
        let chart =
            Published { reference: reference.into(), repository: repository.map(Into::into), version: "1".into() };
        Some(cluster().settings.images.server_for_chart(&chart, &cluster().secrets)?.login?.0)
    };
    assert_eq!(server("oci://r.test:5000/charts/a", None).unwrap(), "me");
    assert_eq!(server("oci://registry-1.docker.io/charts/a", None).unwrap(), "hub");
    assert_eq!(server("a", Some("https://r.test:5000/charts")).unwrap(), "me");
    assert_eq!([server("oci://r.test/charts/a", None), server("a", None)], [None, None]);
}

#[test]
fn each_cause_is_one_finding() {
    use PullFailure::*;
    let of = |image: Option<&str>, failures: &[Option<PullFailure>]| {
        let attempt = |host| Attempt {
            host: name(host),
            request: ProbePull {
                image: image.map(Into::into),
                sources: cluster().settings.images.sources("docker.io", &cluster().secrets),
                proxy: ProxyVariables::default(),
            },
            answers: failures.iter().map(|&failure| Answer { failure, detail: String::new() }).collect(),
        };
        let findings = registries::findings(&["n1", "n2"].map(attempt), &Origins::default());
        assert!(findings.iter().all(|finding| finding.hosts.len() == 2));
        findings.iter().map(|finding| finding.code.as_str()).collect::<Vec<_>>()
    };
    assert_eq!(of(None, &[Some(Login)]), ["registry-login-refused"]);
    assert_eq!(of(None, &[Some(Unreachable)]), ["registry-login-untested"]);
    let codes = |failures: &[Option<PullFailure>]| of(Some("busybox"), failures);
    assert_eq!(codes(&[Some(Missing), None]), [""; 0]);
    assert_eq!(codes(&[Some(Login), None]), ["mirror-unusable"]);
    assert_eq!(codes(&[Some(Missing), Some(Missing), Some(Login)]), ["registry-login-refused"]);
    assert_eq!(codes(&[Some(Missing); 3]), ["image-not-found"]);
}

#[test]
fn another_spelling_of_a_file_is_the_same_but_another_order_of_mirrors_is_not() {
    let file = |text: &str| File { path: "hosts.toml".into(), mode: 0o644, text: text.into() };
    let written = file("[host.a]\nx = 1\ny = 2\n[host.b]\n");
    assert!(written.says_the_same(&file("# ours\nhost.a = {y = 2, x = 1}\nhost.b = {}\n")));
    assert!(!written.says_the_same(&file("[host.b]\n[host.a]\nx = 1\ny = 2\n")));
}
