//! A cluster whose images all come from a private registry, through a proxy.

use std::fs;
use std::os::unix::fs::symlink;

use anyhow::{Result, ensure};
use serde_json::json;

use super::adopt::adopt;
use super::{N1, N2};
use crate::cluster_file::{ALL_ROLES, CLUSTER_NAME, ClusterFile, WORKER};
use crate::e2e::kubeadm::Kubeadm;
use crate::e2e::kubectl::Kubectl;
use crate::e2e::world::World;
use crate::lab::{Host, write_file};
use crate::prepare::{ARCH, TEST_IMAGE};
use crate::process::{Run, cmd, eventually};

/// Only the proxy can resolve it.
const REGISTRY: &str = "registry.lab.test:5000";
/// An artifacts directory without images.
pub(super) const PROGRAMS: &str = "programs";
/// Each with its bcrypt hash.
const PASSWORDS: [(&str, &str); 2] = [
    (r#"it's "100%" $ecret \n"#, "$2b$04$WJBkddpLsLgShPsljbOzp.B5AJcg9qvoldX2QRVATSn1hMiUgILsm"),
    ("the second one", "$2b$04$UNYRWf82MnpgsPs/49/DWuqUl3v0dim.kAvhvbCm.bdJyxo5pgdYy"),
];
const PROXY_PASSWORD: &str = "through-the.proxy";
/// Parts of the passwords that no quoting changes.
const SECRETS: [&str; 3] = ["$ecret", "second one", "through-the"];

/// Starts the registry and the proxy, from the folder that holds `htpasswd`.
const SERVE: &str = r#"cd /var/lib/registry-lab
echo '127.0.0.1 registry.lab.test' >hosts
key='-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2'
openssl req -x509 $key -keyout ca.key -out ca.crt -subj /CN=lab-ca
openssl req -x509 $key -keyout tls.key -out tls.crt -subj /CN=registry -CA ca.crt -CAkey ca.key \
  -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:registry.lab.test
cat >registry.yml <<EOF
version: 0.1
storage: {filesystem: {rootdirectory: $PWD/data}}
auth: {htpasswd: {realm: lab, path: $PWD/htpasswd}}
http: {addr: "127.0.0.1:5000", tls: {certificate: $PWD/tls.crt, key: $PWD/tls.key}}
EOF
printf 'Port 3128\nTimeout 600\nLogLevel Connect\nBasicAuth squid %s\n' "$(cat proxy-password)" >tinyproxy.conf
systemd-run --unit=registry docker-registry serve $PWD/registry.yml
systemd-run --unit=proxy --property=BindReadOnlyPaths=$PWD/hosts:/etc/hosts tinyproxy -d -c $PWD/tinyproxy.conf"#;

/// Pushes each archive, Kubernetes' images below `k8s/` and Docker Hub's at their own path, and then a chart.
const PUSH: &str = r#"cd /var/lib/registry-lab
ask() { curl -fsS --resolve registry.lab.test:5000:127.0.0.1 --cacert ca.crt -u "robot:$(cat password)" "$@"; }
ask --retry 20 --retry-delay 1 --retry-connrefused https://registry.lab.test:5000/v2/
blob() {
  digest=sha256:$(sha256sum $1 | cut -c1-64)
  to=$(ask -X POST -o /dev/null -w '%header{location}' $api/blobs/uploads/)
  ask -T $1 "$to&digest=$digest"
  printf '{"mediaType":"application/vnd.%s","digest":"%s","size":%s}' $2 $digest $(stat -c %s $1)
}
push() {
  api=https://registry.lab.test:5000/v2/${1%:*}
  config=$(blob $2 $3)
  layer=$(blob $4 $5)
  kind=application/vnd.oci.image.manifest.v1+json
  ask -X PUT -H "Content-Type: $kind" $api/manifests/${1#*:} \
    -d "{\"schemaVersion\":2,\"mediaType\":\"$kind\",\"config\":$config,\"layers\":[$layer]}"
}
for archive in images/*.tar; do
  tar -xf $archive
  image=$(sed -E 's/.*"RepoTags":\["([^"]*)".*/\1/; s,^registry.k8s.io,k8s,; s,^docker.io/,,' manifest.json)
  push $image config.json oci.image.config.v1+json layer.tar oci.image.layer.v1.tar
done
mkdir -p note/templates
echo '{"apiVersion":"v2","name":"note","version":"1.0.0"}' >note/Chart.yaml
echo '{"apiVersion":"v1","kind":"ConfigMap","metadata":{"name":"note"}}' >note/templates/note.yaml
tar -czf note.tgz note
push charts/note:1.0.0 note/Chart.yaml cncf.helm.config.v1+json note.tgz cncf.helm.chart.content.v1.tar+gzip"#;

/// Builds n1 from the registry on n2. `bare` has no field for either, and takes its artifacts from [`PROGRAMS`].
pub(super) fn build(world: &World, bare: &ClusterFile) -> Result<Kubectl> {
    serve(world, &PASSWORDS[0])?;
    let login = json!({"caFile": "ca.crt", "username": "robot", "passwordFile": "password"});
    let hub = json!({"mirrors": [format!("https://{REGISTRY}")]});
    let file = bare
        .clone()
        .set(
            "images",
            json!({"repository": format!("{REGISTRY}/k8s"), "registries": {REGISTRY: login, "docker.io": hub}}),
        )
        .set("proxy.url", proxy(PROXY_PASSWORD, 3128));

    write_file(&world.path("password"), "a wrong one\n")?;
    refused(world, "a wrong password", &file, "registry-login-refused");
    let archived = file.clone().set("artifacts.directory", json!(world.lab.artifacts(world.version)));
    let archived = archived.set("images.repository", "");
    refused(world, "a wrong password that only pods would use", &archived, "registry-login-refused");
    write_file(&world.path("password"), format!("{}\r\n", PASSWORDS[0].0))?;
    let no_ca = json!({REGISTRY: {"username": "robot", "passwordFile": "password"}});
    refused(world, "an unknown CA", &file.clone().set("images.registries", no_ca), "registry-untrusted");
    let more = file.clone().set("endpoint.virtualIp", json!({"address": "198.18.1.100", "provider": "kube-vip"}));
    world.check("kube-vip's and an add-on's images are looked for in the repository", || {
        world.write(&more.set("network.plugin", "flannel"))?;
        let text = world.quorate("check --output json").finish()?.refused("image-not-found")?.text;
        let is_named = |path: &str| text.contains(&format!("{REGISTRY}/k8s/{path}:v"));
        ensure!(is_named("kube-vip/kube-vip") && is_named("flannel-io/flannel"), "it is {text}");
        Ok(())
    });
    refused(world, "the proxy's wrong password", &file.clone().set("proxy.url", proxy("no", 3128)), "proxy-refused");

    let kubectl = world.build(&file)?;
    world.check("the kubelet pulls through the mirror", || pulls(&kubectl, "first"));
    world.check("the layers went through the proxy", || fetched_through_proxy(world));
    for (claim, same) in [("a second apply has no steps", &file), ("omitted fields keep what runs", bare)] {
        world.check(claim, || {
            let steps = world.apply(same)?.steps()?;
            ensure!(steps.is_empty(), "it has {steps:?}");
            Ok(())
        });
    }
    world.check("Helm fetches a chart with the CA and the password, through the proxy", || {
        let chart = json!({"chart": format!("oci://{REGISTRY}/charts/note"), "version": "1.0.0"});
        world.apply(&bare.clone().set("addons.note", chart))?;
        kubectl.get("configmap note --namespace=note").map(drop)
    });
    world.check("a new password from the environment is proved, then rolled out", || {
        write_file(&world.lab.var_lib(N2).join("registry-lab/htpasswd"), format!("robot:{}\n", PASSWORDS[1].1))?;
        let registries = json!({REGISTRY: {"passwordEnv": "PULL_PASSWORD"}, "docker.io": {}});
        world.write(&bare.clone().set("images.registries", registries))?;
        let apply = |password| world.quorate("apply --yes --output json").env("PULL_PASSWORD", password).finish();
        apply("a wrong one")?.refused("registry-login-refused")?;
        let steps = apply(PASSWORDS[1].0)?.exited(0)?.steps()?;
        ensure!(steps == ["restart-service"], "it has {steps:?}");
        pulls(&kubectl, "second")
    });
    world.check("no password is in any output, record or journal, or in a file that others can read", || {
        no_leaks(world, N1)
    });
    Ok(kubectl)
}

pub fn changes(world: &mut World) -> Result<()> {
    let bare = world.file().with(&[N1], ALL_ROLES).set("artifacts.directory", PROGRAMS);
    let kubectl = build(world, &bare)?;
    world.check("the cluster moves from the repository to upstream's names and a mirror", || {
        let mirror = json!({"mirrors": [mirror_of_kubernetes()]});
        let registries = json!({REGISTRY: {}, "docker.io": {}, "registry.k8s.io": mirror});
        let moved = world.apply(&bare.clone().set("images", json!({"repository": "", "registries": registries})))?;
        world.figure(format!("moved in {:.0} s", moved.seconds));
        eventually("every pod to run an image of upstream's name", 60, || {
            for (name, pod) in kubectl.list("pods --namespace=kube-system")? {
                let image = pod["spec"]["containers"][0]["image"].as_str().unwrap_or_default();
                ensure!(
                    image.starts_with("registry.k8s.io/") && pod["status"]["phase"] == "Running",
                    "{name}: {image}"
                );
            }
            Ok(())
        })
    });
    world.check("a registry that is taken out loses its files, and a reset removes the rest", || {
        world.apply(&bare.clone().set("images.registries", json!({REGISTRY: {}})))?;
        world.lab.sh(N1, "test ! -e /etc/containerd/certs.d/docker.io/hosts.toml")?;
        world.quorate(&format!("reset --confirm {CLUSTER_NAME}")).succeed()?;
        world.lab.sh(N1, "test ! -e /etc/containerd").map(drop)
    });
    Ok(())
}

/// kubeadm's node has the settings, and the host that joins it has nothing but programs.
pub fn adopted(world: &mut World) -> Result<()> {
    serve(world, &PASSWORDS[1])?;
    let kubeadm = Kubeadm::new(world);
    kubeadm.install(&[N1], &[])?;
    let table = r#"plugins."io.containerd.grpc.v1.cri".registry"#;
    let config = world.lab.sh(N1, "cat /etc/containerd/config.toml")?
        + &format!("\n[{table}]\nconfig_path = '/etc/containerd/certs.d'\n[{table}.configs.\"{REGISTRY}\".auth]\n")
        + &format!("username = 'robot'\npassword = '{}'\n", PASSWORDS[1].0);
    let mirror = format!("[host.\"{}\"]\noverride_path = true\nca = '/etc/registry-ca.pem'\n", mirror_of_kubernetes());
    let drop_in = format!("[Service]\nEnvironment=\"HTTPS_PROXY={}\"\n", proxy(PROXY_PASSWORD, 3128));
    for (path, text) in [
        ("/etc/containerd/config.toml", config),
        ("/etc/containerd/certs.d/registry.k8s.io/hosts.toml", mirror),
        ("/etc/registry-ca.pem", fs::read_to_string(world.path("ca.crt"))?),
        ("/etc/systemd/system/containerd.service.d/http-proxy.conf", drop_in),
    ] {
        kubeadm.put(N1, path, &text)?;
    }
    world.lab.sh(N1, "systemctl daemon-reload; systemctl restart containerd")?;
    let kubectl = kubeadm.init()?;
    eventually("n1 to be Ready", 90, || kubectl.are_ready(&[N1]))?;

    let file = adopt(world, &kubeadm, N1, &[N1])?.0.set("artifacts.directory", PROGRAMS);
    let theirs = || world.lab.sh(N1, "cat /etc/containerd/config.toml; systemctl show --property=MainPID containerd");
    let before = theirs()?;
    world.say("n2 joins, with no password or CA on the operator's machine");
    let hub = json!({"mirrors": [format!("https://{REGISTRY}")]});
    let mut registries = file.fields()["images"]["registries"].clone();
    registries["docker.io"] = hub;
    let file = file.with(&[N2], WORKER).set("images.registries", registries);
    world.figure(format!("joined in {:.0} s", world.apply(&file)?.seconds));
    kubeadm.pod_network(N2)?;
    world.check("n2 has pulled its images through the proxy", || fetched_through_proxy(world));
    world.check("its kubelet pulls through the new mirror", || {
        eventually("n2 to be Ready", 60, || kubectl.are_ready(&[N2]))?;
        pulls(&kubectl, "first")
    });
    world.check("kubeadm's containerd has that mirror too, and is otherwise as it was", || {
        ensure!(theirs()? == before, "it was changed or restarted");
        world.lab.sh(N1, &format!("grep -q {REGISTRY} /etc/containerd/certs.d/docker.io/hosts.toml")).map(drop)
    });
    world.check("a second apply has no steps, and nothing to warn of", || {
        let outcome = world.apply(&file)?;
        ensure!(outcome.steps()?.is_empty() && outcome.finding("warning", "file-theirs").is_err(), "{outcome}");
        Ok(())
    });
    world.check("no password is in any output or record", || no_leaks(world, N2));
    Ok(())
}

fn proxy(password: &str, port: u16) -> String {
    format!("http://squid:{password}@{}:{port}", N2.lan())
}

fn mirror_of_kubernetes() -> String {
    format!("https://{REGISTRY}/v2/k8s")
}

fn fetched_through_proxy(world: &World) -> Result<()> {
    let log = world.lab.sh(N2, "journalctl --output=cat --unit=registry --unit=proxy")?;
    let fetched = |line: &str| line.contains("GET /v2/k8s/pause/blobs/") && line.contains("containerd/");
    ensure!(log.lines().any(fetched), "containerd did not fetch the sandbox image");
    ensure!(log.contains(&format!("CONNECT {REGISTRY}")), "the proxy made no tunnel");
    Ok(())
}

/// Also makes [`PROGRAMS`].
fn serve(world: &World, (password, hash): &(&str, &str)) -> Result<()> {
    let artifacts = world.path(PROGRAMS).join(ARCH);
    fs::create_dir_all(&artifacts)?;
    for folder in ["bin", "cni"] {
        symlink(world.lab.artifacts(world.version).join(ARCH).join(folder), artifacts.join(folder))?;
    }
    world.say("starting docker-registry and tinyproxy");
    world.install(N2, &["docker-registry", "tinyproxy-bin"])?;
    let folder = world.lab.var_lib(N2).join("registry-lab");
    write_file(&folder.join("htpasswd"), format!("robot:{hash}\n"))?;
    write_file(&folder.join("password"), password)?;
    write_file(&folder.join("proxy-password"), PROXY_PASSWORD)?;
    cmd!("cp", "--archive", "--link", world.lab.artifacts(world.version).join(ARCH).join("images"), &folder).run()?;
    world.lab.sh(N2, SERVE)?;
    world.lab.sh(N2, PUSH)?;
    Ok(fs::copy(folder.join("ca.crt"), world.path("ca.crt")).map(drop)?)
}

fn refused(world: &World, what: &str, file: &ClusterFile, code: &str) {
    world.check(&format!("{what} is named before any change"), || {
        world.write(file)?;
        let outcome = world.quorate("apply --yes --output json").finish()?;
        let seconds = outcome.seconds;
        outcome.refused(code)?.names(&[N1])?;
        world.figure(format!("{code} in {seconds:.1} s"));
        world.lab.sh(N1, "test ! -e /etc/containerd; test ! -e /var/lib/quorate/record.json").map(drop)
    });
}

/// A pod that asks the registry for Docker Hub's image, whether the host has it or not.
fn pulls(kubectl: &Kubectl, pod: &str) -> Result<()> {
    let run = format!("run {pod} --image={TEST_IMAGE} --image-pull-policy=Always -- sleep inf");
    eventually("the pod to be accepted", 30, || kubectl.command(&run).run())?;
    eventually("the pod to run", 60, || {
        let status = &kubectl.get(&format!("pod {pod}"))?["status"];
        ensure!(status["phase"] == "Running", "it has {}", status["containerStatuses"]);
        Ok(())
    })
}

fn no_leaks(world: &World, host: Host) -> Result<()> {
    let script = "journalctl --output=cat; cat /var/lib/quorate/record.json; systemctl show containerd
                  find /etc/containerd $(ls -d /etc/quorate) /etc/systemd/system -type f -perm /077 -exec cat {} +";
    let mut texts = vec![(host.name(), world.lab.sh(host, script)?)];
    for entry in fs::read_dir(world.path("runs"))? {
        let path = entry?.path();
        if path.extension().is_some_and(|end| end != "yaml") {
            texts.push((path.display().to_string(), fs::read_to_string(path)?));
        }
    }
    for (place, text) in texts {
        let encoded = PROXY_PASSWORD.replace('-', "%2D").replace('.', "%2E");
        let leak = text.lines().find(|line| line.contains(&encoded) || SECRETS.iter().any(|it| line.contains(it)));
        ensure!(leak.is_none(), "{place} has {leak:?}");
    }
    world.lab.sh(host, "grep -q 'second one' /etc/containerd/config.toml").map(drop)
}
