//! Add-ons with real Helm: charts of the project's own, and upstream's flannel and MetalLB.

use crate::lab::Lab;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::{N1, N2};
use crate::cluster_file::{ALL_ROLES, CLUSTER_NAME, WORKER};
use crate::e2e::kubectl::Kubectl;
use crate::e2e::quorate::{Event, Running};
use crate::e2e::workload;
use crate::e2e::world::World;
use crate::lab::write_file;
use crate::prepare::{ARCH, TEST_IMAGE, pack_image, packet_filters};
use crate::process::{Run, cmd, eventually};

const CHART: [(&str, &str); 3] = [
    ("Chart.yaml", include_str!("../../../charts/widgets/Chart.yaml")),
    ("templates/all.yaml", include_str!("../../../charts/widgets/templates/all.yaml")),
    ("webhook.sh", include_str!("../../../charts/widgets/webhook.sh")),
];
macro_rules! example {
    ($($name:literal),*) => {
        [$(($name, include_str!(concat!("../../../../examples/kubespray/vip-metallb-cilium/", $name)))),*]
    };
}
const INVENTORY: [(&str, &str); 4] = example!(
    "inventory.ini",
    "group_vars/all/all.yml",
    "group_vars/k8s_cluster/addons.yml",
    "group_vars/k8s_cluster/k8s-cluster.yml"
);
const PASSWORD: &str = "never-in-any-output";
const HELM: &str = "HOME=/tmp KUBECONFIG=/etc/kubernetes/super-admin.conf /usr/local/libexec/quorate-helm";
/// From Windows, and with text that must not be run as a template.
const WIDGET: &str =
    "\u{feff}apiVersion: lab.example/v1\r\nkind: Widget\r\nmetadata: {name: one}\r\nspec: {text: '{{ fail }}'}\r\n";
const BROKEN: &str = "{apiVersion: apps/v1, kind: Deployment, metadata: {name: broken}, spec: {
    selector: {matchLabels: {app: broken}}, template: {metadata: {labels: {app: broken}},
    spec: {containers: [{name: a, image: 'lab.example/absent:1', imagePullPolicy: Never}]}}}}";

pub fn in_order(world: &mut World) -> Result<()> {
    for (name, text) in CHART {
        write_file(&world.path("widgets").join(name), text)?;
    }
    write_file(&world.path("a-widget.yaml"), WIDGET)?;
    write_file(&world.path("broken.yaml"), BROKEN)?;
    declare(world, "")?;

    world.say("building the cluster, and killing the run while Helm waits for a hook");
    let mut run = world.quorate("apply --yes").start()?;
    until(&mut run, "the hook gate runs")?;
    run.kill()?;
    eventually("the helper and its Helm to end", 40, || {
        world.lab.sh(N1, "! pgrep -f 'quorate-hel[m]|/helper-[0-9a-f]'")
    })?;
    let kubectl = world.kubectl()?;
    ensure!(revisions(&kubectl)? == ["widgets 1 pending-install"], "the kill left {:?}", revisions(&kubectl)?);

    world.say("resuming");
    world.lab.sh(N1, "touch /run/gate-open")?;
    let mut run = world.quorate("apply --yes --output json").start()?;
    until(&mut run, "the webhook widgets.lab.example does not answer")?;
    world.check("the next add-on waits for the webhook", || {
        ensure!(revisions(&kubectl)? == ["widgets 1 deployed"], "there is {:?}", revisions(&kubectl)?);
        Ok(())
    });
    world.lab.sh(N1, "touch /run/webhook-open")?;
    let resumed = run.finish()?.exited(0)?;
    world.figure(format!("resumed in {:.0} s", resumed.seconds));
    world.check("the webhook has seen the object, whose text is as it was written", || {
        let spec = kubectl.get("widget one")?["spec"].take();
        ensure!(spec == json!({"text": "{{ fail }}", "admitted": true}), "the widget has {spec}");
        Ok(())
    });
    world.check("a value reaches the chart, and neither the output nor the host's files", || {
        let given =
            kubectl.command("get secret widgets -n widgets -o go-template={{.data.PASSWORD|base64decode}}").text()?;
        ensure!(given == PASSWORD && !resumed.printed().contains(PASSWORD), "the chart got {given:?}");
        // Backups hold the cluster file, so their schedule does too, for root alone.
        world
            .lab
            .sh(N1, &format!("! grep -rlI --exclude=backups.json {PASSWORD} /var/lib/quorate /etc/quorate"))
            .map(drop)
    });
    has_no_steps(world);

    world.say("one release is uninstalled by hand, one is someone else's, and one has no image");
    let theirs = "mkdir /tmp/c; printf 'apiVersion: v2\\nname: c\\nversion: 1.0.0\\n' >/tmp/c/Chart.yaml";
    world.lab.sh(N1, &format!("{theirs}; {HELM} install theirs /tmp/c && {HELM} uninstall a-widget"))?;
    declare(world, "  theirs: {manifest: broken.yaml}\n  broken: {manifest: broken.yaml}\n")?;
    world.check("the first comes back, the second is left alone, and the image is named", || {
        let outcome = world.quorate("apply --yes --output json").finish()?.exited(1)?;
        world.figure(format!("a missing image ends the run after {:.0} s", outcome.seconds));
        outcome.finding("warning", "addon-foreign")?;
        outcome.mentions("has no image lab.example/absent:1")?;
        let wanted = ["a-widget 1 deployed", "broken 1 deployed", "theirs 1 deployed", "widgets 1 deployed"];
        ensure!(revisions(&kubectl)? == wanted, "there is {:?}", revisions(&kubectl)?);
        kubectl.get("widget one").map(drop)
    });
    declare(world, "  broken: {manifest: broken.yaml, enabled: false}\n")?;
    world.check("`enabled: false` uninstalls it", || {
        let steps = world.quorate("apply --yes --output json").succeed()?.steps()?;
        // The last run has failed, so this one proves the network too.
        ensure!(
            steps == ["uninstall-addon", "start-test-pods", "prove-network"] && kubectl.list("deployments")?.is_empty(),
            "the steps were {steps:?}"
        );
        Ok(())
    });
    world.check("what an upgrade deletes is not waited for, however slowly it goes", || slow_deletions(world));
    Ok(())
}

/// Helm returns before a finalizer lets go, and before an operator removes what it made in the release's name.
fn slow_deletions(world: &World) -> Result<()> {
    let kubectl = world.kubectl()?;
    let deployment = |name: &str, replicas: u64| {
        let labels = json!({"app": name});
        let pod = json!({"nodeSelector": {"no": "node"}, "containers": [{"name": "a", "image": TEST_IMAGE}]});
        json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}, "spec": {"replicas": replicas,
            "selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}}})
    };
    let mut held = deployment("held", 0);
    held["metadata"]["finalizers"] = json!(["lab.example/held"]);
    write_file(&world.path("slow.yaml"), held.to_string())?;
    declare(world, "  slow: {manifest: slow.yaml}\n")?;
    world.quorate("apply --yes").succeed()?;

    kubectl.command("scale deployment held --replicas=1").run()?;
    let (mut made, own) = (deployment("made", 1), kubectl.get("deployment held")?["metadata"].take());
    made["metadata"] = json!({"name": "made", "labels": own["labels"], "annotations": own["annotations"]});
    kubectl.command("create --validate=false -f -").feed(made.to_string().as_bytes())?;
    write_file(&world.path("slow.yaml"), deployment("next", 0).to_string())?;
    let mut run = world.quorate("apply --yes").start()?;
    run.until("wait", "await-addon")?;
    kubectl.command("delete deployment made").run()?;
    run.finish()?.exited(0)?;
    ensure!(kubectl.get("deployment held")?["metadata"]["deletionTimestamp"].is_string(), "Helm did not delete it");
    Ok(())
}

/// As text, since the order of these is not the alphabet's.
fn declare(world: &World, more: &str) -> Result<()> {
    world.write(&world.file().with(&[N1], ALL_ROLES))?;
    let widgets = format!("{{chart: ./widgets, values: {{image: '{TEST_IMAGE}', password: {PASSWORD}}}}}");
    let addons = format!("addons:\n  widgets: {widgets}\n  a-widget: {{manifest: a-widget.yaml}}\n{more}");
    write_file(&world.path("cluster.yaml"), fs::read_to_string(world.path("cluster.yaml"))? + &addons)
}

fn until(run: &mut Running, words: &str) -> Result<()> {
    let mut last = None;
    while let Some(event) = run.next_event()? {
        if event.text.contains(words) {
            return Ok(());
        }
        last = Some(event).filter(|event: &Event| event.verb == "fail").or(last);
    }
    bail!("the run ended without saying `{words}`; its last failure was {last:?}")
}

/// Each as "NAME NUMBER STATUS".
fn revisions(kubectl: &Kubectl) -> Result<Vec<String>> {
    let secrets = kubectl.list("secrets --all-namespaces --selector=owner=helm")?;
    let labels = secrets.values().map(|secret| &secret["metadata"]["labels"]);
    Ok(labels
        .map(|labels| ["name", "version", "status"].map(|key| labels[key].as_str().unwrap_or("?")).join(" "))
        .collect())
}

fn has_no_steps(world: &World) {
    world.check("a second apply has no steps", || {
        let outcome = world.quorate("apply --yes --output json").succeed()?;
        world.figure(format!("an apply with nothing to do takes {:.1} s", outcome.seconds));
        ensure!(outcome.steps()?.is_empty(), "it had {:?}", outcome.steps()?);
        Ok(())
    });
}

pub fn upstream(world: &mut World) -> Result<()> {
    const BALANCED: &str = "198.18.1.200";
    let Some(upstream) = world.upstream() else { return Ok(()) };
    let artifacts = artifacts_with_images(world, &upstream)?;
    world.lab.split(&[N2])?;
    world.lab.sh(N2, "ip link set eth1 mtu 1400")?;
    // The default route is not by the card that the cluster uses.
    world.lab.sh(
        N1,
        "ip link add other type bridge; ip address add 198.18.9.11/24 dev other; ip link set other up
                      ip route add 198.18.2.0/24 via 198.18.1.1; ip route replace default via 198.18.9.1",
    )?;
    for host in [N1, N2] {
        // The cache takes an interface that is there, so the machine's kernel need not have `dummy`.
        world.lab.sh(host, "ip link add nodelocaldns type bridge")?;
    }
    start_router(world)?;
    let pool = json!({"addresses": [format!("{BALANCED}-198.18.1.210")], "announce": "both"});
    let peer = json!({"address": N2.back(), "asn": 64512, "localAsn": 64513, "multiHop": true, "password": PASSWORD});
    let file = world.file().with(&[N1], ALL_ROLES).with(&[N2], WORKER).set("dns.localCache", true);
    let file = file.set_on(N1, "address", N1.lan()).set_on(N2, "address", N2.back());
    let file = file.set("artifacts.directory", json!(artifacts)).set("network.plugin", "flannel");
    let file = file.set("addons.metallb", json!({"pools": {"near": pool}, "peers": {"router": peer}}));
    let kubectl = world.build(&file)?;

    world.check("a pod reaches one in the other subnet, by a Service's name", || workload::run(&kubectl, N2, N1));
    world.check("the pod has asked its own node's DNS cache", || {
        let metrics = world.lab.sh(N1, "busybox wget -qO- http://127.0.0.1:9253/metrics")?;
        ensure!(
            metrics.lines().any(|line| line.starts_with("coredns_dns_responses_total") && line.contains("NOERROR"))
        );
        Ok(())
    });
    world.check("the tunnel uses the node's own card, with the lower of the two MTUs", || {
        let link = world.lab.sh(N1, "ip -d link show flannel.1")?;
        ensure!(link.contains("mtu 1350") && link.contains(&format!("local {} dev eth0", N1.lan())), "{link}");
        Ok(())
    });
    world.check("a LoadBalancer Service answers from outside, through the node on the pool's network", || {
        kubectl.command("patch service web --patch={\"spec\":{\"type\":\"LoadBalancer\"}}").run()?;
        let fetch = || world.lab.operator().args(["curl", "-sS", "--noproxy", "*", "--max-time", "2", BALANCED]).text();
        let page = eventually("MetalLB to answer", 40, fetch)?;
        ensure!(page.contains("hello from the server"), "the operator got {page:?}");
        let far = kubectl.get("node n2")?["metadata"]["labels"]["pool.quorate/near"].take();
        ensure!(far == "false", "n2 may announce: {far}");
        Ok(())
    });
    world.check("the router has learnt the address, in a signed BGP session", || {
        let route = format!("birdc show route | grep {BALANCED}/32 || {{ birdc show protocols all >&2; false; }}");
        eventually("the route", 60, || world.lab.sh(N2, &route)).map(drop)
    });
    has_no_steps(world);
    world.check("a pod that fits nowhere is explained while the run waits", || {
        write_file(
            &world.path("large.yaml"),
            BROKEN.replace("imagePullPolicy: Never", "resources: {requests: {cpu: 999}}"),
        )?;
        world.write(&file.clone().set("addons.large.manifest", "large.yaml"))?;
        let outcome = world.quorate("apply --yes").finish()?.exited(1)?;
        world.figure(format!("a pod that fits nowhere ends the run after {:.0} s", outcome.seconds));
        outcome.mentions("fits on no node: 0/2 nodes are available: 2 Insufficient cpu")
    });
    world.check("a reset removes what flannel put on a host", || {
        world.quorate(&format!("reset --confirm {CLUSTER_NAME}")).succeed()?;
        let left = world
            .lab
            .sh(N2, "ls /sys/class/net /etc/cni/net.d /opt/cni/bin 2>&1 | grep -E 'flannel|cni0|dns' || true")?;
        ensure!(left.is_empty(), "left behind: {left}");
        Ok(())
    });
    Ok(())
}

/// The lab has no images of Cilium, so the run gets as far as its pods.
pub fn fourth_incident(world: &mut World) -> Result<()> {
    const VIRTUAL_IP: &str = "198.18.1.100";
    let Some(upstream) = world.upstream() else { return Ok(()) };
    for (name, text) in INVENTORY {
        write_file(&world.path("inventory").join(name), text)?;
    }
    world.inventory = Some(world.path("inventory"));
    let never = json!({"image": {"pullPolicy": "Never"}});
    let values = json!({"image": never["image"], "envoy": never, "operator": never});
    let overlay = world.file().set("network", json!({})).set("dns.localCache", false);
    let overlay = overlay.set("artifacts.directory", json!(artifacts_with_charts(world, &upstream)?));
    // MetalLB's images are missing too, and the run ends before it needs them.
    world.write(&overlay.set("addons.cilium.values", values).set("waive", json!(["registry-unreachable"])))?;

    world.check("MetalLB's pools are planned after Cilium, and neither after the virtual IP", || {
        let plan = world.quorate("plan --output json").succeed()?.json()?;
        let summary = |step: &Value| step["summary"].as_str().unwrap_or_default().to_owned();
        let (mut awaited, mut earlier) = (Vec::new(), Vec::new());
        for step in plan["steps"].as_array().context("the plan has no steps")?.iter().rev() {
            if awaited.contains(&&step["id"]) || summary(step).starts_with("Install metallb-pools") {
                awaited.extend(["needs", "after"].into_iter().filter_map(|field| step[field].as_array()).flatten());
                earlier.push(summary(step));
            }
        }
        let has = |words: &str| earlier.iter().any(|summary| summary.contains(words));
        ensure!(has("Install cilium") && !has("virtual IP") && !has(VIRTUAL_IP), "they follow {earlier:?}");
        Ok(())
    });
    world.say("building the cluster");
    let outcome = world.quorate("apply --yes").finish()?.exited(1)?;
    world.figure(format!("Cilium's missing image is named after {:.0} s", outcome.seconds));
    outcome.mentions("has no image quay.io/cilium/")?;

    let kubectl = world.kubectl()?;
    world.check("the virtual IP leads to four Nodes, with no kube-proxy", || {
        ensure!(fs::read_to_string(world.path("kubeconfig"))?.contains(&format!("https://{VIRTUAL_IP}:6443")));
        let (nodes, agents) = (kubectl.list("nodes")?, kubectl.list("daemonsets -n kube-system")?);
        ensure!(
            nodes.len() == 4 && agents.keys().eq(["cilium", "cilium-envoy"]),
            "{:?}",
            (nodes.keys(), agents.keys())
        );
        Ok(())
    });
    world.check("Cilium is given the address by which a worker's kubelet has registered", || {
        let pod = kubectl.get("daemonset cilium -n kube-system")?["spec"]["template"]["spec"].take();
        let [host, port] = ["KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT"].map(|name| {
            let mut variables = pod["containers"][0]["env"].as_array().into_iter().flatten();
            variables.find(|variable| variable["name"] == name).and_then(|it| it["value"].as_str()).unwrap_or("?")
        });
        ensure!(host != VIRTUAL_IP && pod["hostNetwork"] == true, "it dials {host}");
        world.lab.sh(N2, &format!("grep -F 'https://{host}:{port}' /etc/kubernetes/kubelet.conf")).map(drop)
    });
    Ok(())
}

/// Debian's BIRD on n2, which takes routes from n1 and uses none of them.
fn start_router(world: &World) -> Result<()> {
    world.install(N2, &["bird2"])?;
    let peer = format!("local as 64512; neighbor {} as 64513; multihop; passive; password \"{PASSWORD}\"", N1.lan());
    let config = format!(
        "router id {}; protocol device {{}} protocol bgp {{ {peer}; ipv4 {{ import all; export none; }}; }}",
        N2.back()
    );
    world.lab.sh(N2, &format!("echo '{config}' >/etc/bird/bird.conf; systemctl start bird")).map(drop)
}

/// The lab's artifacts, and upstream's charts.
pub fn artifacts_with_charts(world: &World, upstream: &Path) -> Result<PathBuf> {
    let folder = world.path("artifacts");
    cmd!("cp", "--archive", "--link", world.lab.artifacts(world.version), &folder).run()?;
    cmd!("cp", "--recursive", upstream.join("charts"), &folder).run()?;
    Ok(folder)
}

/// The same, with upstream's programs in images of the names that its charts use.
fn artifacts_with_images(world: &World, upstream: &Path) -> Result<PathBuf> {
    let (lab, folder) = (&world.lab, artifacts_with_charts(world, upstream)?);
    let (images, built) = (folder.join(ARCH).join("images"), |name: &str| upstream.join("bin").join(name));
    let filters = packet_filters(&lab.rootfs()).context("listing iptables' files")?;
    let filters: Vec<(&str, PathBuf)> = filters.iter().map(|(path, file)| (path.as_str(), file.clone())).collect();
    let cache = [&filters[..], &[("/node-cache", built("node-cache"))]].concat();
    pack_image(lab, &images, "registry.k8s.io/dns/k8s-dns-node-cache:1.25.0", &["/node-cache"], &cache)?;
    pack_flannel(lab, &images, upstream)?;
    let controller = [("/controller", built("metallb-controller"))];
    pack_image(lab, &images, "quay.io/metallb/controller:v0.16.1", &["/controller"], &controller)?;
    pack_image(
        lab,
        &images,
        "quay.io/metallb/speaker:v0.16.1",
        &["/speaker"],
        &[("/speaker", built("metallb-speaker"))],
    )?;
    Ok(folder)
}

pub fn pack_flannel(lab: &Lab, images: &Path, upstream: &Path) -> Result<()> {
    let (filters, built) = (packet_filters(&lab.rootfs())?, |name: &str| upstream.join("bin").join(name));
    let mut files = Vec::from_iter(filters.iter().map(|(path, file)| (path.as_str(), file.clone())));
    files.extend([("/opt/bin/flanneld", built("flanneld")), ("/opt/bin/install-conf", built("install-conf"))]);
    pack_image(lab, images, "ghcr.io/flannel-io/flannel:v0.28.9", &[], &files)?;
    let plugin = [("/flannel", built("flannel")), ("/bin/cp", lab.rootfs().join("usr/bin/busybox"))];
    pack_image(lab, images, "ghcr.io/flannel-io/flannel-cni-plugin:v1.9.1-flannel3", &[], &plugin)
}
