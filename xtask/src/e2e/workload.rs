//! A web server and its client, to show that a cluster does what clusters are for.

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::kubectl::Kubectl;
use crate::lab::Host;
use crate::prepare::TEST_IMAGE;
use crate::process::{Run, eventually};

const GREETING: &str = "hello from the server";

/// Has the scheduler place the two pods on these hosts, with a Service in front of the server.
pub fn deploy(kubectl: &Kubectl, server: Host, client: Host) -> Result<()> {
    let pod = |name: &str, host: Host, script: &str| {
        json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": name, "labels": {"app": name}},
            "spec": {
                "nodeSelector": {"kubernetes.io/hostname": host.name()},
                "terminationGracePeriodSeconds": 0,
                "containers": [{"name": name, "image": TEST_IMAGE, "imagePullPolicy": "Never", "args": ["sh", "-c", script]}],
            },
        })
    };
    let serve = format!("mkdir -p /www; echo {GREETING} | tee /www/index.html; exec httpd -f -p 8080 -h /www");
    let service = json!({
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": "web"},
        "spec": {"selector": {"app": "server"}, "ports": [{"port": 80, "targetPort": 8080}]},
    });
    let items = [service, pod("server", server, &serve), pod("client", client, "exec sleep inf")];
    let list = json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string();
    // Pods are refused until the namespace has its service account.
    eventually("the pods to be accepted", 30, || kubectl.command("apply --validate=false -f -").feed(list.as_bytes()))?;
    Ok(())
}

/// The client reaches the server by the Service's name, which takes `exec`, DNS, kube-proxy and the pod network.
pub fn verify(kubectl: &Kubectl, seconds: u64) -> Result<()> {
    let fetch = "exec client -- /bin/busybox timeout 3 /bin/busybox wget -qO- http://web.default.svc";
    let page = eventually("the client to reach the server", seconds, || kubectl.command(fetch).text())
        .with_context(|| clues(kubectl))?;
    ensure!(page.trim() == GREETING, "the client got {page:?}");
    let log = kubectl.command("logs server").text()?;
    ensure!(log.contains(GREETING), "the server's log is {log:?}");
    Ok(())
}

/// Tells a fault of the pods from one of DNS or of the Service.
fn clues(kubectl: &Kubectl) -> String {
    let web = kubectl.command("get service web --output=jsonpath={.spec.clusterIP}").text().unwrap_or_default();
    let questions = [
        "get pods,endpointslices --all-namespaces --output=wide",
        "exec client -- /bin/busybox timeout 3 /bin/busybox nslookup web.default.svc.cluster.local",
        &format!("exec client -- /bin/busybox timeout 3 /bin/busybox wget -O- http://{web}"),
    ];
    questions.map(|question| kubectl.command(question).text().unwrap_or_else(|error| format!("{error:#}"))).join("\n")
}

pub fn run(kubectl: &Kubectl, server: Host, client: Host) -> Result<()> {
    deploy(kubectl, server, client)?;
    verify(kubectl, 60)
}
