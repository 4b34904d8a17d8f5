//! The settings of a production cluster, on one host.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::N1;
use super::build::changes_nothing;
use crate::cluster_file::{ALL_ROLES, ClusterFile};
use crate::e2e::issuer::{Issuer, make_authority};
use crate::e2e::kubectl::Kubectl;
use crate::e2e::world::World;
use crate::lab::{Host, write_file};
use crate::process::{Run, eventually};

/// It ends in a word that no output may have.
const AWKWARD: &str = "a \"b\" 'c' %n %% $(HOME) ${X} $$ \\ `d`\n# e=f\\\n\tunspoken";
const TOKEN: &str = "unspoken-token";
const TOKENS: &str = "/etc/kubernetes/extra/tokens.csv";
const SCHEDULER: &str = "/etc/kubernetes/extra/scheduler.yaml";
const ODD_PATH: &str = "/etc/kubernetes/extra/a \"b\" %n $X";

pub fn production(world: &mut World) -> Result<()> {
    make_authority(world, "root", None)?;
    make_authority(world, "cluster-ca", Some("root"))?;
    make_authority(world, "etcd-ca", None)?;
    let read = |name: &str| fs::read_to_string(world.path(name));
    write_file(&world.path("chain.crt"), (read("cluster-ca.crt")? + &read("root.crt")?).replace('\n', "\r\n"))?;
    let authorities = json!({
        "cluster": {"certificate": "chain.crt", "key": "cluster-ca.key"},
        "etcd": {"certificate": "etcd-ca.crt", "key": "etcd-ca.key"},
    });
    let file = world.file().with(&[N1], ALL_ROLES).set("etcd.dataDir", "/var/lib/db/etcd");
    let file =
        file.set("security", json!({"encryptSecrets": false, "kubeletCertificates": true, "authorities": authorities}));
    let kubectl = world.build(&file)?;
    kubectl.command("create secret generic early --from-literal=word=plain-word").run()?;
    world.check("the cluster is founded on the intermediate CA, and checks its kubelet with it", || {
        ensure!(world.lab.sh(N1, "cat /etc/kubernetes/pki/ca.crt")? == read("cluster-ca.crt")?, "it has another CA");
        world.lab.sh(N1, "pgrep -af '^kube-apiserver' | grep -q -- --kubelet-certificate-authority=")?;
        world.lab.sh(N1, "test -d /var/lib/db/etcd/member && test ! -e /var/lib/etcd")?;
        kubectl.command("get --raw /api/v1/nodes/n1/proxy/healthz").run()
    });
    fs::remove_file(world.path("cluster-ca.key"))?;
    world.check("another CA or data folder is refused", || {
        world.write(
            &file.clone().set("security.authorities.etcd.certificate", "root.crt").set("etcd.dataDir", "/var/lib/etcd"),
        )?;
        let outcome = world.quorate("plan").finish()?.exited(3)?;
        ["security.authorities.etcd", "etcd.dataDir"].into_iter().try_for_each(|field| outcome.mentions(field))
    });

    let issuer = Issuer::start(world)?;
    let changed = with_every_setting(file.clone(), &issuer);
    apply_from_a_saved_plan(world, &changed)?;
    world.check("awkward values arrive intact", || arrive_intact(world));
    world.check("a token of the issuer is accepted, and so is one from a file", || logins(world, &kubectl, &issuer));
    world.check("an audit entry is written, without the Secret's contents", || {
        kubectl.command("create secret generic audited --from-literal=word=plain-word").run()?;
        let find = "grep '\"name\":\"audited\"' /var/log/kubernetes/audit/audit.log";
        let entry: Value = serde_json::from_str(eventually("the entry", 10, || world.lab.sh(N1, find))?.trim())?;
        ensure!(entry["user"]["username"] == "kubernetes-admin" && entry["requestObject"].is_null(), "it is {entry}");
        Ok(())
    });
    world.check("the earlier Secret is encrypted", || stored(world, N1, "early").and_then(|it| is_ciphertext(&it)));
    world.check("the group, kube-proxy, DNS and etcd have their settings", || others_follow(world, &kubectl));

    world.check("omitted fields keep what runs, files too", || {
        world.write(&file.clone().set("security", json!({})))?;
        settles(world)?;
        changes_nothing(world, &[N1])
    });
    world.check("a configuration that kube-proxy refuses is put back", || proxy_is_put_back(world, &changed));
    world.check("a file that breaks its component is put back", || {
        world.write(
            &changed
                .clone()
                .set("scheduler.files", json!({SCHEDULER: "kind: Nothing\n", "/etc/kubernetes/extra/new": ""})),
        )?;
        let outcome = world.quorate("apply --yes --waive setting-rejected").finish()?.exited(1)?;
        ["kube-scheduler keeps exiting", "runs with its old files again"]
            .into_iter()
            .try_for_each(|it| outcome.mentions(it))?;
        world
            .lab
            .sh(N1, &format!("grep -q KubeSchedulerConfiguration {SCHEDULER} && test ! -e /etc/kubernetes/extra/new"))
            .map(drop)
    });
    world.check("a changed file restarts its reader, a dropped one goes, and encryption is turned off", || {
        let before = world.lab.sh(N1, "pgrep -x kube-scheduler")?;
        let last = changed.set("security.encryptSecrets", false).set("etcd.files", json!({}));
        world.apply(&last.set("scheduler.files", json!({SCHEDULER: scheduler_config(), ODD_PATH: "later"})))?;
        ensure!(world.lab.sh(N1, "pgrep -x kube-scheduler")? != before, "the scheduler was not restarted");
        ensure!(seen_by(world, "kube-scheduler", &format!("root{ODD_PATH}"))? == "later", "it sees the old file");
        world
            .lab
            .sh(N1, "test ! -e /etc/etcd-extra/note; ! pgrep -af '^kube-apiserver' | grep -q encryption-provider")?;
        ensure!(stored(world, N1, "audited")?.contains("plain-word"), "a Secret is still encrypted");
        kubectl.list("secrets --all-namespaces").map(drop)
    });
    Ok(())
}

fn scheduler_config() -> String {
    let connection = json!({"kubeconfig": "/etc/kubernetes/scheduler.conf"});
    json!({"apiVersion": "kubescheduler.config.k8s.io/v1", "kind": "KubeSchedulerConfiguration", "clientConnection": connection}).to_string()
}

fn with_every_setting(file: ClusterFile, issuer: &Issuer) -> ClusterFile {
    let shown = AWKWARD.replace("unspoken", "");
    let oidc = json!({"issuerUrl": issuer.url, "clientId": "lab", "caFrom": "issuer.crt", "usernamePrefix": "id:", "groupsClaim": "teams"});
    let group = json!({"labels": {"disk": "ssd"}, "taints": [{"key": "slow", "effect": "PreferNoSchedule"}], "kubelet": {"config": {"maxPods": 60}}});
    file.set("security.encryptSecrets", true)
        .set("security.audit", json!({"maxAge": 7}))
        .set("security.oidc", oidc)
        .set("apiServer.args", json!({"token-auth-file": TOKENS, "oidc-groups-prefix": shown}))
        .set("apiServer.env.NOTE", AWKWARD)
        .set("apiServer.filesFrom", json!({TOKENS: "tokens.csv"}))
        .set(
            "scheduler",
            json!({"args": {"config": SCHEDULER}, "files": {SCHEDULER: scheduler_config(), ODD_PATH: AWKWARD}}),
        )
        .set("etcd.args.experimental-distributed-tracing-service-name", shown)
        .set("etcd.env.NOTE", AWKWARD)
        .set("etcd.files", json!({"/etc/etcd-extra/note": AWKWARD}))
        .set("etcd.quota", "3Gi")
        .set("kubeProxy.config.metricsBindAddress", "127.0.0.1:10299")
        .set("dns.upstreams", json!(["198.18.1.1:5353"]))
        .set("groups.fast", group)
        .set_on(N1, "groups", json!(["fast"]))
        .set_on(N1, "kubelet.config.podPidsLimit", 4000)
}

fn apply_from_a_saved_plan(world: &World, file: &ClusterFile) -> Result<()> {
    world.say("a plan is saved, refused once a file has moved, and applied");
    let tokens = |user: &str| write_file(&world.path("tokens.csv"), format!("{TOKEN},{user},1\n"));
    tokens("robot")?;
    world.write(file)?;
    let planned = world.quorate("plan --out saved.json --limit fast --exit-code").finish()?.exited(4)?;
    let mode = fs::metadata(world.path("saved.json"))?.permissions().mode() & 0o777;
    ensure!(mode == 0o600, "the plan has the mode {mode:o}");
    tokens("intruder")?;
    let moved = world.quorate("apply --plan saved.json --output json").finish()?.refused("plan-outdated")?;
    ensure!(moved.text.contains("apiServer.files"), "it says {}", moved.text);
    tokens("robot")?;
    let applied = world.quorate("apply --plan saved.json --output json").succeed()?;
    world.figure(format!("every setting changed in {:.0} s", applied.seconds));
    world.check("no secret is in the output, the plan or the record", || {
        let record = world.lab.sh(N1, "cat /var/lib/quorate/record.json")?;
        ensure!(!record.contains(TOKEN) && !record.contains("KubeSchedulerConfiguration"), "the record has a file");
        let shown = [planned.printed(), applied.printed(), fs::read_to_string(world.path("saved.json"))?].concat();
        ensure!(!shown.contains("unspoken"), "a file or a variable was shown");
        Ok(())
    });
    world.check("the plan is not applied twice", || {
        world.quorate("apply --plan saved.json --output json").finish()?.refused("plan-outdated").map(drop)
    });
    Ok(())
}

/// A file below `/proc/PID` of a program on the host.
fn seen_by(world: &World, program: &str, file: &str) -> Result<String> {
    world.lab.exec(N1).args(["sh", "-c", "cat \"/proc/$(pgrep -x \"$0\")/$1\"", program, file]).text()
}

fn arrive_intact(world: &World) -> Result<()> {
    let shown = AWKWARD.replace("unspoken", "");
    for (program, file, wanted) in [
        ("kube-apiserver", "cmdline".to_owned(), format!("--oidc-groups-prefix={shown}")),
        ("kube-apiserver", "environ".to_owned(), format!("NOTE={AWKWARD}")),
        ("kube-scheduler", format!("root{ODD_PATH}"), AWKWARD.to_owned()),
        ("etcd", "cmdline".to_owned(), format!("--experimental-distributed-tracing-service-name={shown}")),
        ("etcd", "environ".to_owned(), format!("NOTE={AWKWARD}")),
        ("etcd", "root/etc/etcd-extra/note".to_owned(), AWKWARD.to_owned()),
    ] {
        let seen = seen_by(world, program, &file)?;
        ensure!(seen.split('\0').any(|word| word == wanted), "{file} of {program} is {seen:?}");
    }
    Ok(())
}

fn logins(world: &World, kubectl: &Kubectl, issuer: &Issuer) -> Result<()> {
    let review = |token: &str| -> Result<Value> {
        let request = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"});
        let mut curl = world.lab.operator();
        curl.args(["curl", "--silent", "--cacert"])
            .arg(world.path("cluster-ca.crt"))
            .args(["--json", &request.to_string()]);
        curl.args([
            "--oauth2-bearer",
            token,
            &format!("https://{}:6443/apis/authentication.k8s.io/v1/selfsubjectreviews", N1.lan()),
        ]);
        Ok(serde_json::from_str(&curl.text()?)?)
    };
    kubectl.await_writable(30)?;
    let token = issuer.token(world, json!({"aud": "lab", "sub": "jo", "teams": ["ops"]}))?;
    eventually("the token to be accepted", 20, || {
        let user = &review(&token)?["status"]["userInfo"];
        ensure!(
            user["username"] == "id:jo" && user["groups"][0] == AWKWARD.replace("unspoken", "ops"),
            "the user is {user}"
        );
        Ok(())
    })?;
    let foreign = review(&issuer.token(world, json!({"aud": "another", "sub": "jo"}))?)?;
    ensure!(foreign["code"] == 401, "a token for another audience gives {foreign}");
    let robot = review(TOKEN)?;
    ensure!(robot["status"]["userInfo"]["username"] == "robot", "the file's token gives {robot}");
    Ok(())
}

fn others_follow(world: &World, kubectl: &Kubectl) -> Result<()> {
    let node = kubectl.get("node n1")?;
    ensure!(node["metadata"]["labels"]["disk"] == "ssd" && node["spec"]["taints"][0]["key"] == "slow", "n1 is {node}");
    let config: Value = serde_json::from_str(&kubectl.command("get --raw /api/v1/nodes/n1/proxy/configz").text()?)?;
    let config = &config["kubeletconfig"];
    ensure!(config["maxPods"] == 60 && config["podPidsLimit"] == 4000, "the kubelet has {config}");
    world.lab.sh(N1, "curl --silent --fail http://127.0.0.1:10299/proxyMode")?;
    world.lab.sh(
        N1,
        "curl --silent http://127.0.0.1:2381/metrics | grep -q '^etcd_server_quota_backend_bytes 3.221225472e+09'",
    )?;
    let corefile = kubectl.get("configmap coredns --namespace=kube-system")?["data"]["Corefile"].to_string();
    ensure!(corefile.contains("forward . 198.18.1.1:5353 {"), "the Corefile is {corefile}");
    Ok(())
}

/// `file` is what runs, with kube-proxy's metrics on port 10299.
pub(super) fn proxy_is_put_back(world: &World, file: &ClusterFile) -> Result<()> {
    world.write(&file.clone().set("kubeProxy.config.conntrack.min", "many"))?;
    let outcome = world.quorate("apply --yes --waive setting-rejected").finish()?.exited(1)?;
    for words in ["kube-proxy keeps exiting on n1", "conntrack.min", "has its old configuration again"] {
        outcome.mentions(words)?;
    }
    eventually("kube-proxy", 90, || world.lab.sh(N1, "curl --silent --fail http://127.0.0.1:10299/proxyMode"))?;
    // The failed run is open until an apply has proved the network.
    world.apply(file).map(drop)
}

/// Until the pods that lost their lease during an API server's restart are back.
pub(super) fn settles(world: &World) -> Result<()> {
    eventually("a plan without steps", 60, || world.quorate("plan --exit-code").succeed().map(drop))
}

/// A Secret of the default namespace as etcd has it.
pub(super) fn stored(world: &World, host: Host, name: &str) -> Result<String> {
    world.etcd(host).etcdctl(&format!("get /registry/secrets/default/{name} --print-value-only"))
}

pub(super) fn is_ciphertext(value: &str) -> Result<()> {
    ensure!(value.starts_with("k8s:enc:secretbox:v1:") && !value.contains("plain-word"), "etcd has {value:?}");
    Ok(())
}
