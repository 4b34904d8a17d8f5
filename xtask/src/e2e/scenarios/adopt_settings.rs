//! The settings of a cluster that the real kubeadm made: carried into the file, and changed through it.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::N1;
use super::adopt::adopt;
use super::pod_network::EMPTY_ENDPOINTS;
use super::production::{is_ciphertext, proxy_is_put_back, settles, stored};
use crate::e2e::issuer::Issuer;
use crate::e2e::kubeadm::{KUBECTL, Kubeadm};
use crate::e2e::kubectl::Kubectl;
use crate::e2e::world::World;
use crate::process::{Run, eventually};

const THEIRS: &str = "/etc/kubernetes/theirs";
const LOG: &str = "/var/log/their-audit";
const TOKENS: &str = "/etc/kubernetes/theirs/tokens.csv";

fn policy(level: &str) -> String {
    let rule = json!({"level": level, "verbs": ["create"], "resources": [{"group": "", "resources": ["configmaps"]}]});
    json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"], "rules": [rule]})
        .to_string()
}

pub fn carried_and_changed(world: &mut World) -> Result<()> {
    let issuer = Issuer::start(world)?;
    let (kubeadm, kubectl) = build(world, &issuer)?;
    let file = adopt(world, &kubeadm, N1, &[N1])?.0;
    world.check("the file has the settings, each in its field", || {
        let wanted = [
            ("/security/audit", json!({"enabled": true, "maxAge": 9})),
            ("/security/oidc", json!({"issuerUrl": issuer.url, "clientId": "lab"})),
            ("/etcd/quota", json!("3Gi")),
            ("/kubeProxy/config/metricsBindAddress", json!("127.0.0.1:10298")),
            ("/hosts/0/labels", json!({"disk": "ssd", "rack": "a"})),
            ("/hosts/0/taints/0/key", json!("slow")),
        ];
        for (field, value) in wanted {
            ensure!(file.fields().pointer(field) == Some(&value), "{field} is {:?}", file.fields().pointer(field));
        }
        ensure!(file.fields()["security"]["encryptSecrets"] != true, "the file asks for encryption");
        Ok(())
    });

    world.say("each one is changed");
    let changed = file
        .set("security.encryptSecrets", true)
        .set("security.kubeletCertificates", true)
        .set("security.audit", json!({"maxAge": 3, "policy": policy("Request")}))
        .set("security.oidc.usernamePrefix", "id:")
        .set("apiServer.files", json!({TOKENS: "later,robot,1\n"}))
        .set("etcd.quota", "4Gi")
        .set("kubeProxy.config.metricsBindAddress", "127.0.0.1:10299")
        .set("dns.upstreams", json!(["198.18.1.1:5353"]))
        .set_on(N1, "labels.disk", "nvme")
        .set_on(N1, "kubelet.config.maxPods", 60);
    world.figure(format!("changed in {:.0} s", world.apply(&changed)?.seconds));
    world.check("etcd, the kubelet, kube-proxy, DNS and the Node follow", || others_follow(world, &kubectl));
    world.check("the API server has its settings", || api_server_follows(world, &kubectl, &issuer, "first"));
    world.check("nothing is left to do, also with the fields left out", || {
        settles(world)?;
        world.write(
            &changed.clone().set("security", json!({})).set("apiServer", json!({})).set("kubeProxy", json!({})),
        )?;
        settles(world)
    });
    world.check("a configuration that kube-proxy refuses is put back", || proxy_is_put_back(world, &changed));
    world.check("a run mends kube-proxy's emptied chains on a node that has no daemon", || {
        world.lab.sh(N1, &format!("test ! -e /etc/quorate/daemon.json && {EMPTY_ENDPOINTS}"))?;
        world.apply(&changed.clone().set_on(N1, "labels.disk", "tape"))?.mentions("kube-proxy was restarted")?;
        world.apply(&changed).map(drop)
    });
    world.check("a manifest that kubeadm writes anew has the same settings", || {
        let before = world.lab.sh(N1, "pgrep -x kube-apiserver")?;
        let config =
            format!("{KUBECTL} -n kube-system get cm kubeadm-config -o 'jsonpath={{.data.ClusterConfiguration}}'");
        world.lab.sh(
            N1,
            &format!("{config} >/root/c.yaml; kubeadm init phase control-plane apiserver --config /root/c.yaml"),
        )?;
        eventually("another API server", 120, || {
            ensure!(world.lab.sh(N1, "pgrep -x kube-apiserver")? != before, "the old one runs");
            kubectl.command("get --raw=/readyz").run()
        })?;
        api_server_follows(world, &kubectl, &issuer, "second")?;
        world.write(&changed)?;
        settles(world)
    });
    Ok(())
}

fn build(world: &World, issuer: &Issuer) -> Result<(Kubeadm, Kubectl)> {
    let mut kubeadm = Kubeadm::new(world);
    let flags = kubeadm.extra_args(&[
        ("audit-policy-file", &format!("{THEIRS}/policy.yaml")),
        ("audit-log-path", &format!("{LOG}/log")),
        ("audit-log-maxage", "9"),
        ("oidc-issuer-url", &issuer.url),
        ("oidc-client-id", "lab"),
        ("oidc-ca-file", &format!("{THEIRS}/issuer.crt")),
        ("token-auth-file", TOKENS),
    ]);
    let volumes = [("theirs", THEIRS), ("log", LOG)].map(
        |(name, path)| json!({"name": name, "hostPath": path, "mountPath": path, "pathType": "DirectoryOrCreate"}),
    );
    kubeadm.cluster = json!({
        "apiServer": {"extraArgs": flags, "extraVolumes": volumes},
        "etcd": {"local": {"extraArgs": kubeadm.extra_args(&[("quota-backend-bytes", "3221225472")])}},
    });
    kubeadm.put(N1, &format!("{THEIRS}/policy.yaml"), &policy("Metadata"))?;
    kubeadm.put(N1, &format!("{THEIRS}/issuer.crt"), &std::fs::read_to_string(world.path("issuer.crt"))?)?;
    kubeadm.put(N1, TOKENS, "earlier,robot,1\n")?;
    let kubectl = kubeadm.build(&[N1], &[])?;
    kubectl.command("create secret generic early --from-literal=word=plain-word").run()?;
    kubectl.command("label node n1 disk=ssd rack=a example.org/controllers=own").run()?;
    kubectl.command("taint node n1 slow:PreferNoSchedule").run()?;
    let edit = r#"s|metricsBindAddress: ""|metricsBindAddress: 127.0.0.1:10298|"#;
    world.lab.sh(
        N1,
        &format!("{KUBECTL} -n kube-system get cm kube-proxy -o yaml | sed '{edit}' | {KUBECTL} replace -f -"),
    )?;
    Ok((kubeadm, kubectl))
}

fn others_follow(world: &World, kubectl: &Kubectl) -> Result<()> {
    let node = kubectl.get("node n1")?;
    let labels = ["disk", "rack", "example.org/controllers"].map(|key| &node["metadata"]["labels"][key]);
    ensure!(labels == ["nvme", "a", "own"] && node["status"]["capacity"]["pods"] == "60", "n1 is {node}");
    world.lab.sh(N1, "pgrep -af '^etcd' | grep -q -- --quota-backend-bytes=4294967296")?;
    world.lab.sh(N1, "curl --silent --fail http://127.0.0.1:10299/proxyMode")?;
    let corefile = kubectl.get("configmap coredns --namespace=kube-system")?["data"]["Corefile"].to_string();
    ensure!(corefile.contains("forward . 198.18.1.1:5353"), "the Corefile is {corefile}");
    Ok(())
}

fn api_server_follows(world: &World, kubectl: &Kubectl, issuer: &Issuer, name: &str) -> Result<()> {
    is_ciphertext(&stored(world, N1, "early")?)?;
    ensure!(kubectl.get("secret early")?["data"]["word"] == "cGxhaW4td29yZA==", "the Secret reads otherwise");
    world.lab.sh(N1, "pgrep -af '^kube-apiserver' | grep -- maxage=3 | grep -q -- --kubelet-certificate-authority=")?;
    kubectl.command("get --raw /api/v1/nodes/n1/proxy/healthz").run()?;

    kubectl.command(&format!("create configmap {name}")).run()?;
    let entry =
        eventually("the audit entry", 10, || world.lab.sh(N1, &format!("grep '\"name\":\"{name}\"' {LOG}/log")))?;
    ensure!(serde_json::from_str::<Value>(&entry)?["level"] == "Request", "the entry is {entry}");

    for (token, user) in
        [(issuer.token(world, json!({"aud": "lab", "sub": "jo"}))?, "id:jo"), ("later".into(), "robot")]
    {
        let review = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "TokenReview", "spec": {"token": token}});
        eventually(&format!("the token of {user} to be accepted"), 30, || {
            let answer = kubectl.command("create --filename=- --output=json").feed(review.to_string().as_bytes())?;
            let status = serde_json::from_str::<Value>(&answer)?["status"].take();
            ensure!(status["user"]["username"] == user, "the review says {status}");
            Ok(())
        })?;
    }
    Ok(())
}
