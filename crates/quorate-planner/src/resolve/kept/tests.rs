use quorate_model::base::{Secret, Version};
use quorate_model::cluster::settings::*;
use quorate_model::cluster::{Cluster, Maker};
use quorate_model::spec::{KubeProxy, Spec, omitted};
use quorate_model::stored::Schedule;
use serde_json::{Value, json};

use crate::resolve::kept;

fn spec(fields: Value) -> Spec {
    serde_json::from_value(fields).unwrap()
}

fn running() -> Settings {
    let written = json!({
        "kubernetes": {"version": "1.30.3"},
        "etcd": {"version": "3.5.16", "args": {"quota-backend-bytes": "1"}},
        "network": {"pods": "10.8.0.0/14", "nodePrefix": 25, "plugin": "none"},
        "endpoint": {"host": "API.example.org.", "port": 443, "extraNames": ["a.example.org"]},
        "apiServer": {"args": {"v": "2"}, "env": {"A": "b"}},
        "kubelet": {"config": {"maxPods": 50}},
    });
    resolve(&spec(written), None)
}

#[test]
fn a_new_cluster_gets_defaults_that_suit_its_kubernetes() {
    let settings = resolve(&Spec::default(), None);
    assert_eq!(settings.pods.to_string(), "10.244.0.0/16");
    assert_eq!(settings.services.to_string(), "10.96.0.0/12");
    assert_eq!((settings.kube_proxy, settings.endpoint), (KubeProxy::Nftables, None));
    assert_eq!(running().kube_proxy, KubeProxy::Iptables);
    assert_eq!(running().endpoint.unwrap().authority(), "api.example.org:443");
}

#[test]
fn omitted_fields_keep_what_runs() {
    assert_eq!(resolve(&Spec::default(), Some(&running())), running());
    assert_eq!(resolve(&spec(json!({"endpoint": {}})), Some(&running())), running());
}

#[test]
fn a_new_kubernetes_moves_nothing_else() {
    let mut expected = running();
    expected.versions.kubernetes = Version::new(1, 31, 4);
    assert_eq!(resolve(&spec(json!({"kubernetes": {"version": "1.31.4"}})), Some(&running())), expected);
}

#[test]
fn an_empty_map_or_list_clears_only_itself() {
    let written = spec(json!({"apiServer": {"args": {}}, "endpoint": {"extraNames": []}}));
    let mut expected = running();
    expected.tuning.api_server.args.clear();
    expected.extra_names.clear();
    assert_eq!(resolve(&written, Some(&running())), expected);
}

/// Fields that say how to do the work, or where to read a value from. Hosts and add-ons keep theirs in the API.
const NO_SETTINGS: &str = "apiVersion name id artifacts ssh groups addons waive hosts authorities nodes enabled filesFrom \
    policyFrom caFrom passwordFile passwordEnv secretKeyFile secretKeyEnv sessionTokenFile sessionTokenEnv caFile";

/// Every setting, with no default for a value. The two samples differ wherever they can.
fn sample(n: u8) -> Value {
    let (text, is_on, version) = (format!("text{n}"), n == 1, format!("1.3{n}.0"));
    let component = json!({"args": {&text: "a"}, "env": {&text: "b"}, "files": {format!("/etc/{text}"): "c"}});
    let etcd = json!({"version": version, "dataDir": format!("/srv/{n}"), "quota": format!("{}Gi", n + 2), "heartbeatInterval": n, "electionTimeout": n});
    let bgp = json!({"as": n, "peers": [{"address": format!("10.0.0.{n}"), "as": n}]});
    let kube_vip = json!({"version": version, "services": is_on, "bgp": bgp, "env": {&text: "d"}});
    let secondary = json!({"pods": format!("fd0{n}::/48"), "nodePrefix": 60 + n, "services": format!("fd1{n}::/112")});
    let registry =
        json!({"mirrors": [format!("https://{text}")], "plainHttp": is_on, "skipVerify": is_on, "username": text});
    let oidc = "issuerUrl clientId ca usernameClaim usernamePrefix groupsClaim groupsPrefix".split(' ');
    let s3 = "url bucket region prefix accessKeyId".split(' ');
    let [oidc, s3] = [oidc, s3].map(|fields| fields.map(|field| (field, text.clone())).collect::<Value>());
    let policy = |one: &str, other: &str| if is_on { one.to_owned() } else { other.to_owned() };
    let mut all = json!({
        "etcd": component, "apiServer": component, "controllerManager": component, "scheduler": component,
        "dns": {"version": version, "domain": text, "upstreams": [text], "localCache": is_on},
        "images": {"repository": text, "registries": {"r.test": registry}},
        "proxy": {"url": format!("http://{text}"), "noProxy": [text]},
        "kubelet": {"config": {&text: 1}}, "kubeProxy": {"config": {&text: 2}}, "metrics": {"port": n},
        "certificates": {"lifetime": format!("{n}d"), "autoRenew": !is_on},
        "upgrade": {"maxUnavailable": n + 1, "drainTimeout": format!("{n}h")},
    });
    quorate_model::base::json::lay_over(
        &mut all,
        &json!({
            "etcd": etcd,
            "hostPolicy": {"firewall": policy("open", "report"), "selinux": policy("permissive", "keep"), "swap": policy("disable", "keep"), "networkManager": policy("exclude", "keep"), "forwarding": policy("all", "pods")},
            "endpoint": {"host": text, "port": n, "extraNames": [text], "virtualIp": {"address": format!("10.0.1.{n}"), "provider": "kube-vip", "kubeVip": kube_vip}},
        }),
    );
    all["network"] = json!({"pods": format!("10.{n}.0.0/16"), "nodePrefix": 24 + n, "services": format!("10.1{n}.0.0/16"), "secondary": secondary, "plugin": "none", "kubeProxy": "ipvs", "strictArp": is_on});
    all["security"] = json!({"hardened": true, "podSecurity": policy("enforce", "none"), "encryptSecrets": !is_on, "kubeletCertificates": is_on, "oidc": oidc, "audit": {"policy": text, "maxAge": n, "maxBackups": n, "maxSize": n}});
    all["backups"] =
        json!({"every": format!("{n}h"), "keep": n, "directory": format!("/{text}"), "recipients": [text], "s3": s3});
    ["kubernetes", "containerd", "runc", "cni"].into_iter().for_each(|part| all[part] = json!({"version": version}));
    let runtimes = json!({&text: {"binary": "/bin/r"}});
    all["containerd"] =
        json!({"version": version, "config": {&text: 3}, "runtimes": runtimes, "root": format!("/srv/c{n}")});
    all["kubelet"]["args"] = json!({&text: "e"});
    all["dns"]["searchDomains"] = json!([text]);
    for part in ["apiServer", "controllerManager", "scheduler"] {
        all[part]["volumes"] = json!([{"path": format!("/run/{text}")}]);
    }
    (all["files"], all["hooks"]) = (json!({format!("/etc/{text}"): {"text": "f"}}), json!({"afterDrain": text}));
    (all["sysctls"], all["kernelModules"], all["helm"]) = (json!({&text: "1"}), json!([text]), json!(is_on));
    all
}

/// The JSON pointer of each setting in the schema.
fn fields(schema: &Value, part: &Value, pointer: &str) -> Vec<String> {
    let part = part["anyOf"].get(0).or(part["allOf"].get(0)).unwrap_or(part);
    let part = part["$ref"].as_str().and_then(|name| schema.pointer(&name[1..])).unwrap_or(part);
    if pointer == "/images/registries" {
        return fields(schema, &part["additionalProperties"], "/images/registries/r.test");
    }
    let Some(within) = part["properties"].as_object().filter(|_| pointer != "/hooks") else {
        return vec![pointer.to_owned()];
    };
    let settings = within.iter().filter(|(name, _)| !NO_SETTINGS.split(' ').any(|other| other == *name));
    settings.flat_map(|(name, part)| fields(schema, part, &format!("{pointer}/{name}"))).collect()
}

fn set(file: &mut Value, path: impl IntoIterator<Item = impl AsRef<str>>, value: Value) {
    *path.into_iter().fold(file, |part, name| &mut part[name.as_ref()]) = value;
}

/// With the schedule of backups, as the operator's side completes them.
fn applied(file: &Value, running: Option<&Cluster>) -> Cluster {
    let (written, none) = (spec(file.clone()), || Secret::new(""));
    let kept = running.and_then(|running| running.secrets.schedule()).map(|own| own.as_spec());
    let whole = omitted::filled(&written.backups, &kept).filter(|whole| whole.enabled != Some(false));
    let mut cluster = with(resolve(&written, running.map(|running| &running.settings)));
    cluster.secrets.backups = whole.map(|whole| Schedule::file(Some(&Schedule::new(&whole, Some(none()), none()))));
    cluster
}

fn with(settings: Settings) -> Cluster {
    Cluster::plain(String::new(), settings, Default::default())
}

#[test]
fn any_field_of_the_schema_that_is_omitted_keeps_what_runs() {
    let schema = quorate_model::spec::schema();
    let all = fields(&schema, &schema, "");
    assert!(all.len() > 80, "{all:?}");
    let mut random = fastrand::Rng::with_seed(15);
    for round in 0..300 {
        let (old, new) = if random.bool() { (sample(1), sample(2)) } else { (sample(2), sample(1)) };
        let (mut written, mut expected, share) = (json!({}), old.clone(), round % 10);
        for pointer in all.iter().filter(|_| random.u32(..9) < share) {
            let value = new.pointer(pointer).unwrap_or_else(|| panic!("the sample lacks {pointer}"));
            [&mut written, &mut expected]
                .into_iter()
                .for_each(|file| set(file, pointer[1..].split('/'), value.clone()));
        }
        // Services that kube-vip newly holds switch this on, unless it is written.
        if written.pointer("/endpoint/virtualIp/kubeVip/services") == Some(&json!(true)) {
            set(&mut written, ["network", "strictArp"], expected["network"]["strictArp"].clone());
        }
        let (got, wanted) = (applied(&written, Some(&applied(&old, None))), applied(&expected, None));
        assert_eq!(got, wanted, "{written}");
    }
}

#[test]
fn each_kept_setting_is_named_until_its_line_has_been_applied() {
    let sections =
        json!({"backups": {}, "security": {"audit": {}}, "endpoint": {"virtualIp": {"address": "10.0.1.1"}}});
    for file in [json!({}), sections] {
        let mut first = applied(&sample(1), None);
        assert_eq!(kept::of_settings(&spec(sample(1)), &Default::default(), &mut first), []);
        let mut running = applied(&file, Some(&first));
        let named = kept::of_settings(&spec(file.clone()), &Default::default(), &mut running);
        assert!(named.len() > 30 && named.iter().any(|kept| kept.path == ["security", "oidc"]), "{named:?}");
        assert_eq!(kept::of_settings(&spec(file.clone()), &Default::default(), &mut running.clone()), named);
        let mut removing = file.clone();
        named.into_iter().for_each(|kept| set(&mut removing, kept.path, kept.removal));
        let mut after = applied(&file, Some(&applied(&removing, Some(&running))));
        assert_eq!(kept::of_settings(&spec(file), &Default::default(), &mut after), []);
    }
}

#[test]
fn what_only_another_tool_gave_is_named_beside_a_file_and_not_beside_an_inventory() {
    let mut adopted = with(Settings { adopted_from: Some(Maker::Kubeadm), ..running() });
    let file =
        quorate_model::spec::parse("c.yaml", b"{apiVersion: quorate/v1, name: a, hosts: [{name: a, roles: [etcd]}]}")
            .unwrap();
    assert_eq!(kept::of_settings(&file.spec, &file.origins, &mut adopted.clone()).len(), 5);
    assert_eq!(kept::of_settings(&Spec::default(), &Default::default(), &mut adopted), []);
    assert_eq!(kept::of_settings(&Spec::default(), &Default::default(), &mut with(running())).len(), 5);
}
