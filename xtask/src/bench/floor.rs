//! What bringing the artifacts to 3 + 3 hosts costs with stock programs: compress once, then send, hash and unpack.

use std::fs;

use anyhow::Result;

use super::cost::{Cost, timed};
use crate::e2e::World;
use crate::lab::Host;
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
