//! Calico and metrics-server, from upstream's own programs and charts.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use serde_json::json;

use super::endpoint::has_no_steps;
use super::{N1, N2, N3};
use crate::cluster_file::{ALL_ROLES, WORKER};
use crate::e2e::{World, pods};
use crate::lab::write_file;
use crate::prepare::packages;
use crate::prepare::{ARCH, pack_image, packet_filters};
use crate::process::{Run, eventually};

/// What the real image does with runit, for the services that VXLAN needs.
const NODE: &str = "#!/bin/busybox sh
export PATH=/usr/sbin:/bin
calico-node -startup && export NODENAME=$(busybox cat /var/lib/calico/nodename) &&
  calico-node -allocate-tunnel-addrs -allocate-tunnel-addrs-run-once || exit 1
calico-node -complete-startup &
while :; do FELIX_FELIXHOSTNAME=$NODENAME FELIX_DATASTORETYPE=$DATASTORE_TYPE calico-node -felix; busybox sleep 1; done
";

fn artifacts(world: &World, upstream: &Path) -> Result<PathBuf> {
    let (lab, folder, start) =
        (&world.lab, super::addons::artifacts_with_charts(world, upstream)?, world.path("start"));
    let (images, built) = (folder.join(ARCH).join("images"), |name: &str| upstream.join("bin").join(name));
    write_file(&start, NODE)?;
    fs::set_permissions(&start, fs::Permissions::from_mode(0o755))?;
    let pack = |name: &str, entrypoint, files: &[(&str, PathBuf)]| pack_image(lab, &images, name, entrypoint, files);
    let filters = packet_filters(&lab.rootfs())?;
    let mut node = Vec::from_iter(filters.iter().map(|(path, file)| (path.as_str(), file.clone())));
    let ipset = packages::unpack(lab, "ipset")?;
    let library = format!("usr/lib/{}-linux-gnu/libipset.so.13", std::env::consts::ARCH);
    let place = format!("/{library}");
    node.extend([("/usr/sbin/ipset", ipset.join("usr/sbin/ipset")), (&place, ipset.join(library))]);
    node.extend([("/bin/calico-node", built("calico-node")), ("/start", start)]);
    pack("quay.io/calico/node:v3.31.2", &["/start"], &node)?;
    let plugins = ["/opt/cni/bin/calico", "/opt/cni/bin/calico-ipam"].map(|path| (path, built("calico")));
    pack(
        "quay.io/calico/cni:v3.31.2",
        &[],
        &[&plugins[..], &[("/opt/cni/bin/install", built("calico-install"))]].concat(),
    )?;
    pack("quay.io/calico/typha:v3.31.2", &["/typha"], &[("/typha", built("calico-typha"))])?;
    pack("quay.io/tigera/operator:v1.40.2", &[], &[("/bin/operator", built("tigera-operator"))])?;
    pack(
        "registry.k8s.io/metrics-server/metrics-server:v0.8.0",
        &["/server"],
        &[("/server", built("metrics-server"))],
    )?;
    Ok(folder)
}

pub fn calico(world: &mut World) -> Result<()> {
    let Some(upstream) = world.upstream() else { return Ok(()) };
    let file = world.file().with(&[N1], ALL_ROLES).with(&[N2], WORKER).set("network.plugin", "calico");
    let file =
        file.set("artifacts.directory", json!(artifacts(world, &upstream)?)).set("addons.metrics-server", json!({}));
    // The lab has no images of Calico's API server, its controllers and its CSI driver.
    let mut values = json!({"apiServer": {"enabled": false}, "installation": {"kubeletVolumePluginPath": "None"}});
    // The only Typha is to be on the node that will die.
    let workers = json!({"weight": 100, "preference": {"matchExpressions": [{"key": "node-role.kubernetes.io/control-plane", "operator": "DoesNotExist"}]}});
    values["installation"]["typhaAffinity"] =
        json!({"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [workers]}});
    let file = file
        .set("addons.calico", json!({"version": "3.31.2", "values": values}))
        .set("waive", json!(["registry-unreachable"]));
    let kubectl = world.build(&file)?;
    let [client, server] = pods::start(&kubectl, [("client", N1), ("server", N2)])?;
    world.check("Calico carries traffic, and enforces a policy", || {
        ensure!(client.reaches(&server)? && world.lab.sh(N1, "ip route")?.contains("vxlan.calico"));
        pods::apply(&kubectl, &[pods::policy("closed", &json!({"podSelector": {}}))])?;
        eventually("the policy to hold", 20, || {
            ensure!(!client.reaches(&server)?);
            Ok(())
        })
    });
    world.check("`kubectl top nodes` answers", || {
        eventually("metrics of both nodes", 90, || {
            let top = kubectl.command("top nodes --no-headers").text()?;
            ensure!(top.matches("Mi ").count() == 2, "it prints {top}");
            Ok(())
        })
    });
    has_no_steps(world, &file)?;

    world.say("a node joins while another is dead");
    world.lab.off(N2)?;
    eventually("n2 to count as lost", 90, || {
        kubectl.are_ready(&[N2]).map_or(Ok(()), |()| Err(anyhow::anyhow!("it is Ready")))
    })?;
    world.figure(format!("joined in {:.0} s", world.apply(&file.with(&[N3], WORKER))?.seconds));
    kubectl.are_ready(&[N3])
}
