//! What parts of Quorate's work cost with stock programs.

use std::fs;
use std::path::Path;
use std::time::Instant;

use anyhow::Result;

use super::cost::{Cost, timed};
use crate::e2e::World;
use crate::lab::{Host, Lab};
use crate::prepare::{ARCH, install_missing};
use crate::process::{Run, cmd, in_parallel};

const COMPRESS: &str = r#"for file in "$0"/*/*; do zstd -q -1 --no-check "$file" -o "${file##*/}.zst"; done
rm helm.zst; openssl sha256 *.zst"#;
const ONLY_FOR_PLANES: [&str; 5] =
    ["etcd*", "kubectl*", "kube-apiserver*", "kube-controller-manager*", "kube-scheduler*"];
const SEND: &str = r#"tar --create "${@:3}" *.zst | ssh -F "$0" -c aes128-gcm@openssh.com "$1" "$2""#;
/// Images go into a pipe, as they do for `ctr`, and no further.
const UNPACK: &str = "set -e; mkdir /var/lib/copy; cd /var/lib/copy; tar --extract; openssl sha256 *.zst
../zstd -dc *.tar.zst | wc -c; rm *.tar.zst; ../zstd -qd --rm *.zst; sync *";

/// To 32 hosts at once. Each gets the file `$1` as its input, and runs `$2`.
const ON_EACH: &str = r#"input=$1 script=$2; shift 2; printf '%s\n' "$@" |
xargs -P 32 -n 1 sh -c 'ssh -F "$0" -c aes128-gcm@openssh.com "$3" "$2" <"$1"' "$0" "$input" "$script""#;
/// Some of what Quorate asks of any host. It probes no path.
const ASK_HOST: &str =
    "set -e; exec >/dev/null; ip address; ip route; ss -ltnp; df /var/lib; systemctl show-environment
systemctl show -p ActiveState,UnitFileState containerd kubelet etcd quorate quorate.socket firewalld NetworkManager";
/// And of a node. It reads no add-on, and checks no certificate.
const ASK_NODE: &str = "runc --version; /opt/cni/bin/bridge --version 2>&1; openssl sha256 /usr/local/libexec/quorate
ctr -n k8s.io images list -q; cat /etc/kubernetes/*.conf; cd /etc/kubernetes/pki/etcd 2>/dev/null || exit 0
etcdctl --cacert ca.crt --cert healthcheck-client.crt --key healthcheck-client.key endpoint status
kubectl --kubeconfig /etc/kubernetes/admin.conf get --raw /api/v1/nodes";

/// The median seconds of three rounds in which every host runs `script`.
fn on_each(lab: &Lab, input: &Path, script: &str) -> Result<f64> {
    let mut all = lab.operator();
    all.args(["sh", "-c", ON_EACH]).arg(lab.ssh_config()).arg(input).arg(script);
    all.args(lab.hosts().into_iter().map(Host::name));
    let once = |_| {
        let start = Instant::now();
        all.run().map(|()| start.elapsed().as_secs_f64())
    };
    (0..3).map(once).collect::<Result<_>>().map(super::median)
}

pub fn bare_logins(lab: &Lab) -> Result<f64> {
    on_each(lab, Path::new("/dev/null"), "true")
}

pub fn asking_nodes(lab: &Lab) -> Result<f64> {
    on_each(lab, Path::new("/dev/null"), &format!("{ASK_HOST}\n{ASK_NODE}"))
}

/// Copies `program` to each host, hashes it, and asks.
pub fn first_contact(lab: &Lab, program: &Path) -> Result<f64> {
    on_each(lab, program, &format!("{ASK_HOST}\ncat >/var/lib/copy; openssl sha256 /var/lib/copy; rm /var/lib/copy"))
}

/// Brings the artifacts to 3 + 3 hosts: compresses once, then sends, hashes and unpacks.
pub fn with_stock_programs(world: &mut World) -> Result<Cost> {
    install_missing(&[("zstd", "zstd"), ("openssl", "openssl")])?;
    let (lab, packed) = (&world.lab, world.path("packed"));
    fs::create_dir(&packed)?;
    for host in lab.hosts() {
        fs::copy("/usr/bin/zstd", lab.var_lib(host).join("zstd"))?;
    }
    let send = |host: &Host| {
        let mut send = lab.operator();
        send.args(["bash", "-o", "pipefail", "-c", SEND]).arg(lab.ssh_config()).args([&host.name(), UNPACK]);
        send.args(ONLY_FOR_PLANES.iter().filter(|_| host.0 > 3).map(|name| format!("--exclude={name}")));
        send.current_dir(&packed).run()
    };
    timed(lab, || {
        cmd!("sh", "-ec", COMPRESS, lab.artifacts(world.version).join(ARCH)).current_dir(&packed).run()?;
        in_parallel(&lab.hosts(), send).map(drop)
    })
}
