//! Clusters that kubeadm and kubespray made, and left broken.

use anyhow::Result;

use super::{N1, N2, N3, N4};
use crate::e2e::kubeadm::Kubeadm;
use crate::e2e::kubespray_layout;
use crate::e2e::world::World;
use crate::lab::Host;
use crate::prepare::VERSIONS;

pub fn builders(world: &mut World) -> Result<()> {
    let endpoint = Some(format!("{}:6443", N1.back()));
    let kubeadm =
        Kubeadm { version: VERSIONS[0], address: Host::back, endpoint, packaged: true, ..Kubeadm::new(world) };
    std::thread::scope(|scope| {
        let built = scope.spawn(|| {
            kubeadm.own_authority("etcd/ca", "/DC=org/DC=example/O=Société/CN=etcd", true)?;
            kubeadm.build(&[N1, N2], &[])
        });
        world.check("kubespray's layout works", || {
            kubespray_layout::build(world, &[N3], &[N4])?.1.await_heartbeats(&[N3, N4], 30)?;
            world.etcd(N3).has_voters(&[N3])
        });
        world.check("kubeadm's cluster works", || {
            built.join().expect("the builder does not panic")?;
            world.etcd(N1).has_voters(&[N1, N2])
        });
    });
    Ok(())
}
