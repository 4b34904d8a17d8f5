//! A cluster whose images all come from a private registry, through a proxy.

use std::fs;
use std::os::unix::fs::symlink;

use anyhow::{Result, ensure};
use serde_json::json;

use super::{N1, N2};
use crate::cluster_file::{ALL_ROLES, CLUSTER_NAME, ClusterFile};
use crate::e2e::kubectl::Kubectl;
use crate::e2e::world::World;
use crate::lab::write_file;
use crate::prepare::{ARCH, TEST_IMAGE};
use crate::process::{Run, cmd, eventually};

/// Only the proxy's host can resolve it.
const REGISTRY: &str = "registry.lab.test:5000";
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
echo '127.0.0.1 registry.lab.test' >>/etc/hosts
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
systemd-run --unit=proxy tinyproxy -d -c $PWD/tinyproxy.conf"#;

/// Pushes each archive, Kubernetes' images below `k8s/` and Docker Hub's at their own path.
const PUSH: &str = r#"cd /var/lib/registry-lab
ask() { curl -fsS --cacert ca.crt -u "robot:$(cat password)" "$@"; }
ask --retry 20 --retry-delay 1 --retry-connrefused https://registry.lab.test:5000/v2/
blob() {
  digest=sha256:$(sha256sum $1 | cut -c1-64)
  to=$(ask -X POST -o /dev/null -w '%header{location}' $api/blobs/uploads/)
  ask -T $1 "$to&digest=$digest"
  printf '{"mediaType":"application/vnd.oci.image.%s","digest":"%s","size":%s}' $2 $digest $(stat -c %s $1)
}
for archive in images/*.tar; do
  tar -xf $archive
  image=$(sed -E 's/.*"RepoTags":\["([^"]*)".*/\1/; s,^registry.k8s.io,k8s,; s,^docker.io/,,' manifest.json)
  api=https://registry.lab.test:5000/v2/${image%:*}
  config=$(blob config.json config.v1+json)
  layer=$(blob layer.tar layer.v1.tar)
  kind=application/vnd.oci.image.manifest.v1+json
  ask -X PUT -H "Content-Type: $kind" $api/manifests/${image#*:} \
    -d "{\"schemaVersion\":2,\"mediaType\":\"$kind\",\"config\":$config,\"layers\":[$layer]}"
done"#;

pub fn private(world: &mut World) -> Result<()> {
    serve(world)?;
    let artifacts = world.path("programs").join(ARCH);
    fs::create_dir_all(&artifacts)?;
    for folder in ["bin", "cni"] {
        symlink(world.lab.artifacts(world.version).join(ARCH).join(folder), artifacts.join(folder))?;
    }
    let bare = world.file().with(&[N1], ALL_ROLES).set("artifacts.directory", "programs");
    let login = json!({"caFile": "ca.crt", "username": "robot", "passwordFile": "password"});
    let hub = json!({"mirrors": [format!("https://{REGISTRY}")]});
    let proxy = |password: &str, port: u16| format!("http://squid:{password}@{}:{port}", N2.lan());
    let file = bare
        .clone()
        .set(
            "images",
            json!({"repository": format!("{REGISTRY}/k8s"), "registries": {REGISTRY: login, "docker.io": hub}}),
        )
        .set("proxy.url", proxy(PROXY_PASSWORD, 3128));

    write_file(&world.path("password"), "a wrong one\n")?;
    refused(world, "a wrong password", &file, "registry-login-refused");
    write_file(&world.path("password"), format!("{}\r\n", PASSWORDS[0].0))?;
    let no_ca = json!({REGISTRY: {"username": "robot", "passwordFile": "password"}});
    refused(world, "an unknown CA", &file.clone().set("images.registries", no_ca), "registry-untrusted");
    refused(world, "a missing image", &file.clone().set("dns.version", "1.8.5"), "image-not-found");
    refused(world, "the proxy's wrong password", &file.clone().set("proxy.url", proxy("no", 3128)), "proxy-refused");
    refused(world, "a closed proxy", &file.clone().set("proxy.url", proxy("no", 3129)), "proxy-unreachable");
    refused(world, "the lack of a proxy", &file.clone().set("proxy.url", ""), "registry-unreachable");

    world.write(&file)?;
    world.check("the plan shows containerd's login", || {
        world.quorate("plan --output json").succeed()?.mentions(".auth]")
    });
    let kubectl = world.build(&file)?;
    world.check("the kubelet pulls through the mirror", || pulls(&kubectl, "first"));
    world.check("the layers went through the proxy", || {
        let log = world.lab.sh(N2, "journalctl --output=cat --unit=registry --unit=proxy")?;
        let fetched = |line: &str| line.contains("GET /v2/k8s/pause/blobs/") && line.contains("containerd/");
        ensure!(log.lines().any(fetched), "containerd did not fetch the sandbox image");
        ensure!(log.contains(&format!("CONNECT {REGISTRY}")), "the proxy made no tunnel");
        Ok(())
    });
    for (claim, same) in [("a second apply has no steps", &file), ("omitted fields keep what runs", &bare)] {
        world.check(claim, || {
            let steps = world.apply(same)?.steps()?;
            ensure!(steps.is_empty(), "it has {steps:?}");
            Ok(())
        });
    }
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
        no_leaks(world)
    });
    world.check("a registry that is taken out loses its files, and a reset removes the rest", || {
        world.apply(&bare.clone().set("images.registries", json!({REGISTRY: {}})))?;
        world.lab.sh(N1, "test ! -e /etc/containerd/certs.d/docker.io/hosts.toml")?;
        world.quorate(&format!("reset --confirm {CLUSTER_NAME}")).succeed()?;
        world.lab.sh(N1, "test ! -e /etc/containerd").map(drop)
    });
    Ok(())
}

fn serve(world: &World) -> Result<()> {
    world.say("starting docker-registry and tinyproxy");
    world.install(N2, &["docker-registry", "tinyproxy-bin"])?;
    let folder = world.lab.var_lib(N2).join("registry-lab");
    write_file(&folder.join("htpasswd"), format!("robot:{}\n", PASSWORDS[0].1))?;
    write_file(&folder.join("password"), PASSWORDS[0].0)?;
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
    eventually("the pod to run", 30, || {
        let status = &kubectl.get(&format!("pod {pod}"))?["status"];
        ensure!(status["phase"] == "Running", "it has {}", status["containerStatuses"]);
        Ok(())
    })
}

fn no_leaks(world: &World) -> Result<()> {
    let script = "journalctl --output=cat; cat /var/lib/quorate/record.json; systemctl show containerd
                  find /etc/containerd /etc/quorate /etc/systemd/system -type f -perm /077 -exec cat {} +";
    let mut texts = vec![("n1".to_owned(), world.lab.sh(N1, script)?)];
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
    world.lab.sh(N1, "grep -q 'second one' /etc/containerd/config.toml").map(drop)
}
