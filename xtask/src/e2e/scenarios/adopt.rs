//! Adopting and growing clusters that the real kubeadm made.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::{N1, N2, N3};
use crate::cluster_file::{ALL_ROLES, ClusterFile, PLANE};
use crate::e2e::kubeadm::{KUBECTL, Kubeadm};
use crate::e2e::kubectl::Kubectl;
use crate::e2e::workload;
use crate::e2e::world::World;
use crate::e2e::writer::Writer;
use crate::lab::{Host, write_file};
use crate::prepare::DEFAULT_VERSION;
use crate::process::{Run, eventually};

const VIRTUAL_IP: &str = "198.18.1.100";
const BALANCER: &str = "https://127.0.0.1:6445";
/// It stands for a key, so no run of Quorate may print it.
const ENCRYPTION_KEY: &str = "dGhlIGxhYidzIG9ubHkgZW5jcnlwdGlvbiBrZXkhISE=";

/// Every file of the cluster's configuration on a host, with its hash.
fn state(world: &World, host: Host) -> Result<String> {
    let files = "/etc/kubernetes/ /etc/etcd.env /etc/quorate /var/lib/kubelet/config.yaml /var/lib/quorate/record.json";
    world.lab.sh(host, &format!("find {files} -type f 2>/dev/null | sort | xargs -r sha256sum"))
}

/// Takes the printed file as it is, and sees that it asks for nothing. Gives it with the lab's artifacts.
pub(super) fn adopt(world: &World, kubeadm: &Kubeadm, from: Host, members: &[Host]) -> Result<(ClusterFile, String)> {
    // `apply` asks cluster DNS, which a cluster of a few seconds' age does not have yet.
    let servers = "-n kube-system get endpoints kube-dns -o 'jsonpath={.subsets[0].addresses[0].ip}' | grep .";
    eventually("cluster DNS to serve", 90, || world.lab.sh(kubeadm.first, &format!("{KUBECTL} {servers}")))?;
    world.say(format!("adopting from {from}"));
    let states = || members.iter().map(|&host| state(world, host)).collect::<Result<Vec<_>>>();
    let before = states()?;
    let printed = world.quorate(&format!("adopt {from}")).succeed()?;
    write_file(&world.path("cluster.yaml"), &printed.stdout)?;
    let file: Value = serde_saphyr::from_str(&printed.stdout)?;
    let listed: Vec<&str> =
        file["hosts"].as_array().into_iter().flatten().filter_map(|host| host["name"].as_str()).collect();
    ensure!(listed == members.iter().map(|host| host.name()).collect::<Vec<_>>(), "the file lists {listed:?}");
    world.check("the printed file asks for nothing, and nothing was changed", || {
        has_no_steps(world)?;
        world.quorate("apply --yes").succeed()?.mentions("Nothing to do")?;
        ensure!(states()? == before, "files changed, from {before:?}");
        Ok(())
    });
    Ok((ClusterFile::from(file).set("artifacts.directory", json!(kubeadm.artifacts()?)), printed.stderr))
}

pub(super) fn has_no_steps(world: &World) -> Result<()> {
    let plan = world.quorate("plan --output json").succeed()?;
    ensure!(plan.steps()?.is_empty(), "the plan has {}", plan.json()?["steps"]);
    Ok(())
}

pub(super) fn grow(world: &World, file: &ClusterFile, voters: &[Host]) -> Result<()> {
    world.say("one apply grows it");
    world.figure(format!("grown in {:.0} s", world.apply(file)?.seconds));
    let members = world.etcd(N1).members()?;
    ensure!(members.len() == voters.len() && members.iter().all(|member| !member.is_learner), "etcd has {members:?}");
    world.check("a second apply has nothing to do", || has_no_steps(world));
    Ok(())
}

pub(super) fn has(world: &World, host: Host, path: &str, text: &str) -> Result<()> {
    world
        .lab
        .sh(host, &format!("grep -qF -e '{text}' {path}"))
        .map(drop)
        .with_context(|| format!("no {text} in {path} on {host}"))
}

fn config_map_has(kubectl: &Kubectl, namespace: &str, name: &str, text: &str) -> Result<()> {
    let data = kubectl.get(&format!("configmap {name} --namespace={namespace}"))?["data"].to_string();
    ensure!(data.contains(text), "{name} lacks {text}: {data}");
    Ok(())
}

fn names_the_virtual_ip(world: &World, kubectl: &Kubectl, planes: &[Host]) -> Result<()> {
    for &host in planes {
        has(world, host, "/etc/kubernetes/kubelet.conf", BALANCER)?;
        has(world, host, "/etc/kubernetes/admin.conf", VIRTUAL_IP)?;
    }
    let maps = [("kube-system", "kube-proxy"), ("kube-system", "kubeadm-config"), ("kube-public", "cluster-info")];
    maps.into_iter().try_for_each(|(namespace, name)| config_map_has(kubectl, namespace, name, VIRTUAL_IP))
}

/// The nodes are on the second network and the default route on the first, and the joiner's kubelet names a missing file.
pub fn first_incident(world: &mut World) -> Result<()> {
    let endpoint = Some(format!("{}:6443", N1.back()));
    let kubeadm = Kubeadm { address: Host::back, endpoint, packaged: true, ..Kubeadm::new(world) };
    kubeadm.install(&[N1, N2], &[])?;
    kubeadm.put(N2, "/etc/default/kubelet", "KUBELET_EXTRA_ARGS=--resolv-conf=/etc/kubelet-resolv.conf\n")?;
    let kubectl = kubeadm.init()?;
    eventually("n1 to be Ready", 60, || kubectl.are_ready(&[N1]))?;
    world.check("a host without a cluster is told so", || {
        world.quorate("adopt n2 --output json").finish()?.refused("nothing-to-adopt").map(drop)
    });
    let two = adopt(world, &kubeadm, N1, &[N1])?.0.with(&[N2], PLANE);
    let refusal = |code| world.quorate("apply --yes --output json").finish()?.refused(code);

    world.write(&two)?;
    let before = [state(world, N1)?, state(world, N2)?];
    world.check("the missing file is named, and nothing changes", || {
        let finding = refusal("kubelet-file-missing")?;
        ensure!(
            ["/etc/kubelet-resolv.conf", "/etc/default/kubelet"].iter().all(|path| finding.text.contains(path)),
            "{finding:?}"
        );
        ensure!([state(world, N1)?, state(world, N2)?] == before, "files changed");
        world.etcd(N1).has_voters(&[N1])
    });
    world.lab.sh(N2, "cp /etc/resolv.conf /etc/kubelet-resolv.conf")?;
    world.check("without the CA's key, the certificates to supply are listed", || {
        world.lab.sh(N1, "mv /etc/kubernetes/pki/etcd/ca.key /root/")?;
        let finding = refusal("ca-key-missing");
        world.lab.sh(N1, "mv /root/ca.key /etc/kubernetes/pki/etcd/")?;
        let text = finding?.text;
        ensure!(text.contains("etcd/peer.crt") && text.contains(&N2.back()) && !text.contains("admin.conf"), "{text}");
        Ok(())
    });
    grow(world, &two, &[N1, N2])?;
    world.check("n2 is on the members' network, with the kubelet and runtime that it had", || {
        let members = world.etcd(N2).members()?;
        ensure!(
            members.iter().any(|member| member.peer_urls == [format!("https://{}:2380", N2.back())]),
            "{members:?}"
        );
        has(world, N2, "/etc/kubernetes/manifests/kube-apiserver.yaml", &format!("--advertise-address={}", N2.back()))?;
        world.lab.sh(N2, "test ! -e /usr/local/bin/kubelet -a ! -e /usr/local/bin/containerd")?;
        eventually("both nodes to be Ready", 30, || kubectl.has_ready_nodes(&[N1, N2]))
    });
    world.check("status and kubeconfig work", || {
        let status = world.quorate("status --output json").succeed()?.json()?;
        ensure!(
            status["hosts"].as_array().is_some_and(|hosts| hosts.iter().all(|host| host["ready"] == true)),
            "{status}"
        );
        world.kubectl()?.has_ready_nodes(&[N1, N2])
    });

    world.say("remove and reset take only what is Quorate's");
    world.quorate("remove n2 --yes").succeed()?;
    world.etcd(N1).has_voters(&[N1])?;
    world.check("n2 keeps its packages, and no key", || {
        world
            .lab
            .sh(N2, "test -e /usr/bin/kubelet -a ! -e /etc/kubernetes/pki/ca.key; systemctl is-active containerd")
            .map(drop)
    });
    world.write(&two.without(N2))?;
    world.quorate("reset --confirm kubernetes").succeed()?.mentions("kubeadm reset")?;
    world.lab.sh(N1, "test -e /etc/kubernetes/pki/apiserver.crt -a ! -e /etc/quorate/daemon.json")?;
    has(world, N1, "/etc/kubernetes/kubelet.conf", &N1.back())?;
    config_map_has(&kubectl, "kube-system", "kube-proxy", &N1.back())?;
    kubectl.await_heartbeats(&[N1], 30)
}

/// Another subnet, the first node as the endpoint, the operator's own etcd CA, a fragmented database and a slow link.
pub fn second_incident(world: &mut World) -> Result<()> {
    const KILOBITS: u32 = 4000;
    world.lab.split(&[N2])?;
    let mut kubeadm = Kubeadm::new(world);
    kubeadm.cluster = json!({"etcd": {"local": {"extraArgs": kubeadm.extra_args(&[("snapshot-count", "10")])}}});
    kubeadm.own_authority("etcd/ca", "/C=FR/O=Société Générale d’Étude/CN=Autorité etcd", false)?;
    let kubectl = kubeadm.build(&[N1], &[])?;

    world.say("filling and fragmenting the database");
    let etcd = world.etcd(N1);
    world.lab.sh(N1, "head -c 1000000 /dev/urandom >/run/megabyte")?;
    for index in 0..60 {
        let prefix = if index % 6 == 0 { "kept" } else { "ballast" };
        etcd.etcdctl(&format!("put {prefix}/{index} --command-timeout=30s </run/megabyte"))?;
    }
    etcd.etcdctl("del ballast --prefix --command-timeout=60s")?;
    etcd.etcdctl(&format!("compact {} --physical --command-timeout=60s", etcd.status()?.header.revision))?;
    (0..12).try_for_each(|index| etcd.etcdctl(&format!("put small/{index} x")).map(drop))?;
    // An old cluster has long dropped the start of its log, so a joiner gets a snapshot. A restart drops it now.
    world.lab.sh(N1, "pid=$(pgrep -x etcd); kill -9 $pid; while kill -0 $pid 2>/dev/null; do sleep 0.1; done")?;
    kubectl.await_writable(90)?;
    eventually("the API server to be ready", 60, || kubectl.command("get --raw=/readyz").run())?;
    let full = etcd.status()?;

    let two = adopt(world, &kubeadm, N1, &[N1])?.0.with(&[N2], PLANE);
    world.lab.slow(N2, KILOBITS)?;
    grow(world, &two, &[N1, N2])?;
    let megabytes = |bytes: u64| bytes as f64 / 1e6;
    let moved = world.etcd(N2).status()?.db_size;
    world.figure(format!(
        "{:.0} MB shrank to {:.0} MB, and moved at {} Mbit/s",
        megabytes(full.db_size),
        megabytes(moved),
        KILOBITS / 1000
    ));
    world.check("the database was defragmented, and came whole", || {
        ensure!(moved < full.db_size / 2, "n2 has {moved} bytes");
        ensure!(
            world.etcd(N2).etcdctl("get kept --prefix --keys-only")?.split_whitespace().count() == 10,
            "keys are missing"
        );
        Ok(())
    });
    world.check("n2's peer certificate is from the operator's CA", || {
        world.lab.sh(N2, "cd /etc/kubernetes/pki/etcd; openssl verify -CAfile ca.crt peer.crt").map(drop)
    });
    world.check("no node depends on the first one's API server", || {
        [N1, N2].into_iter().try_for_each(|host| has(world, host, "/etc/kubernetes/kubelet.conf", BALANCER))?;
        config_map_has(&kubectl, "kube-system", "kube-proxy", BALANCER)?;
        world.quorate("plan --output json").succeed()?.finding("warning", "endpoint-is-a-host").map(drop)
    });
    kubeadm.pod_network(N2)?;
    eventually("both nodes to be Ready", 60, || kubectl.has_ready_nodes(&[N1, N2]))
}

/// One control plane with no endpoint, encrypted Secrets and a flag of its own becomes three behind a virtual IP.
pub fn highly_available(world: &mut World) -> Result<()> {
    let (folder, all) = ("/etc/kubernetes/secrets", [N1, N2, N3]);
    let config = format!("{folder}/encryption.yaml");
    let mut kubeadm = Kubeadm { endpoint: None, ..Kubeadm::new(world) };
    let flags = kubeadm.extra_args(&[("encryption-provider-config", &config), ("event-ttl", "2h")]);
    let volume =
        json!({"name": "secrets", "hostPath": folder, "mountPath": folder, "readOnly": true, "pathType": "Directory"});
    kubeadm.cluster = json!({"apiServer": {"extraArgs": flags, "extraVolumes": [volume]}});
    let provider = json!({"aescbc": {"keys": [{"name": "theirs", "secret": ENCRYPTION_KEY}]}});
    let resources = json!([{"resources": ["secrets"], "providers": [provider]}]);
    let encryption =
        json!({"apiVersion": "apiserver.config.k8s.io/v1", "kind": "EncryptionConfiguration", "resources": resources});
    kubeadm.put(N1, &config, &encryption.to_string())?;
    // n2 stays bare, and n3 has a runtime and a kubelet.
    kubeadm.install(&[N1, N3], &[])?;
    let kubectl = kubeadm.init()?;
    kubectl.command("taint node n1 node-role.kubernetes.io/control-plane-").run()?;
    kubectl.command("create secret generic kept --from-literal=word=swordfish").run()?;
    workload::deploy(&kubectl, N1, N1)?;
    workload::verify(&kubectl, 90)?;
    let containers = || {
        let statuses = kubectl.list("pods")?.into_values().map(|pod| pod["status"]["containerStatuses"][0].clone());
        anyhow::Ok(statuses.map(|status| json!([status["containerID"], status["restartCount"]])).collect::<Vec<_>>())
    };
    let theirs = || {
        let version =
            |what: &str| anyhow::Ok(kubectl.get(&format!("{what} --namespace=kube-system"))?["metadata"].take());
        let dns = [version("deployment coredns")?["generation"].take(), version("configmap coredns")?];
        anyhow::Ok((dns, world.lab.sh(N1, "sha256sum /etc/cni/net.d/* /etc/containerd/config.toml")?))
    };
    let (before, theirs_before) = (containers()?, theirs()?);

    let (one, report) = adopt(world, &kubeadm, N1, &[N1])?;
    world.check("the report tells what is carried and what is left alone", || {
        let says =
            |verdict: &str, name: &str| report.lines().any(|line| line.starts_with(verdict) && line.contains(name));
        ensure!(says("carried", "event-ttl: 2h") && says("left alone", "encryption-provider-config"), "{report}");
        Ok(())
    });
    let three = one.with(&[N2, N3], ALL_ROLES).set("endpoint.virtualIp.address", VIRTUAL_IP);
    let writer = Writer::api(world, &kubectl, &[N1])?;
    grow(world, &three, &all)?;
    writer.verify(world, N3)?;
    world.check("the pod network, DNS and the runtime were left alone", || {
        ensure!(theirs()? == theirs_before, "they were {theirs_before:?}");
        world.lab.sh(N2, "test -z \"$(ls /etc/cni/net.d)\"").map(drop)
    });
    kubeadm.pod_network(N2)?;
    world.check("no pod outside kube-system was restarted, and they still work", || {
        ensure!(containers()? == before, "the containers were {before:?}");
        workload::verify(&kubectl, 30)
    });
    world.check("the joiners have the flag, and read the encrypted Secret", || {
        let stored = world.etcd(N2).etcdctl("get /registry/secrets/default/kept")?;
        ensure!(stored.contains("k8s:enc:aescbc:v1:theirs") && !stored.contains("swordfish"), "it is not encrypted");
        [N2, N3].into_iter().try_for_each(|host| {
            ensure!(
                kubectl.via(host).get("secret kept")?["data"]["word"] == "c3dvcmRmaXNo",
                "{host} reads something else"
            );
            has(world, host, "/etc/kubernetes/manifests/kube-apiserver.yaml", "--event-ttl=2h")
        })?;
        let grep = crate::process::cmd!("grep", "-rlF", ENCRYPTION_KEY, world.path("runs")).text();
        ensure!(grep.is_err(), "the key was printed in {grep:?}");
        Ok(())
    });
    world.check("nothing names the first host any more", || names_the_virtual_ip(world, &kubectl, &all));

    world.say("it outlives its first host");
    let outside = world.kubectl()?;
    let start = std::time::Instant::now();
    world.lab.off(N1)?;
    outside.await_writable(60)?;
    world.figure(format!("writable through the virtual IP {} s after n1 went off", start.elapsed().as_secs()));
    outside.await_heartbeats(&[N2, N3], 40)?;
    world.quorate("remove n1 --confirm kubernetes").succeed()?;
    world.etcd(N2).has_voters(&[N2, N3])?;
    outside.has_ready_nodes(&[N2, N3])
}

/// Quorate grows a cluster and moves its endpoint off the first host. Stock kubeadm upgrades and joins it, and Quorate
/// carries on.
pub fn kubeadm_again(world: &mut World) -> Result<()> {
    let mut kubeadm = Kubeadm::new(world);
    kubeadm.install(&[N1, N2], &[])?;
    let kubectl = kubeadm.init()?;
    eventually("n1 to be Ready", 60, || kubectl.are_ready(&[N1]))?;
    let one = adopt(world, &kubeadm, N1, &[N1])?.0.set("scheduler.args.v", "1");
    let two = one.with(&[N2], PLANE).set("endpoint.virtualIp.address", VIRTUAL_IP).set("endpoint.host", VIRTUAL_IP);
    grow(world, &two, &[N1, N2])?;
    world.check("the endpoint has moved", || names_the_virtual_ip(world, &kubectl, &[N1, N2]));

    world.say("kubeadm upgrade");
    eventually("the nodes to be Ready", 60, || kubectl.are_ready(&[N1, N2]))?;
    kubeadm.upgrade(DEFAULT_VERSION, &[N1, N2], &[])?;
    let two = two.set("kubernetes.version", Value::Null).set("artifacts.directory", json!(kubeadm.artifacts()?));
    world.write(&two)?;
    world.check("kubeadm kept Quorate's flag, and Quorate follows kubeadm's version", || {
        [N1, N2]
            .into_iter()
            .try_for_each(|host| has(world, host, "/etc/kubernetes/manifests/kube-scheduler.yaml", "--v=1"))?;
        has(world, N2, "/etc/kubernetes/manifests/kube-apiserver.yaml", DEFAULT_VERSION)?;
        eventually("the nodes to be Ready", 60, || kubectl.are_ready(&[N1, N2]))?;
        world.quorate("status").succeed()?.mentions(&format!("Kubernetes {DEFAULT_VERSION}"))?;
        // The new kubelets take a while to report their pods as ready.
        eventually("a plan with no steps", 90, || has_no_steps(world))
    });

    world.say("kubeadm join");
    kubeadm.install(&[N3], &[])?;
    kubeadm.join_control_plane(N3)?;
    world.etcd(N1).has_voters(&[N1, N2, N3])?;
    eventually("n3 to serve", 60, || kubectl.via(N3).has_ready_nodes(&[N1, N2, N3]))?;

    world.say("Quorate manages all three");
    world.apply(&two.with(&[N3], PLANE).set("kubernetes.version", DEFAULT_VERSION).set("scheduler.args.v", "2"))?;
    for host in [N1, N2, N3] {
        has(world, host, "/etc/kubernetes/manifests/kube-scheduler.yaml", "--v=2")?;
        has(world, host, "/etc/kubernetes/kubelet.conf", BALANCER)?;
    }
    has_no_steps(world)?;
    world.say("and takes out the one that kubeadm joined");
    world.quorate("remove n3 --yes").succeed()?.mentions("kubeadm reset")?;
    world.etcd(N1).has_voters(&[N1, N2])?;
    world.lab.sh(N3, "test -e /etc/kubernetes/manifests/kube-apiserver.yaml; ! pgrep -x 'kubelet|kube-apiserver'")?;
    kubectl.has_ready_nodes(&[N1, N2])
}
