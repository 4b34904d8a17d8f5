//! The calls about the virtual IP.

use quorate_model::rpc::{AskNeighbours, HeldAddresses, ProbeEndpoint, RemoveKubeVip};

use crate::handlers::router::Router;
use crate::virtual_ip::{hand_over, held};

pub fn routes(router: &mut Router) {
    router.add(|_, _: HeldAddresses| held());
    router.add_to_finish(hand_over);
    router.add_to_finish(|state, _: RemoveKubeVip| async move { crate::virtual_ip::kube_vip::remove(&state).await });
    router.add_blocking(|_, AskNeighbours { interface, address }| {
        crate::virtual_ip::neighbours::ask(&interface, address)
    });
    router.add(|_, request: ProbeEndpoint| async move { Ok(quorate_shared::endpoint::probe(&request).await) });
}
