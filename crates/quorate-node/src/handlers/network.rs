//! The calls that probe paths, and those about the virtual IP.

use std::sync::Arc;

use quorate_model::rpc::{
    AskNeighbours, CloseListeners, Dial, HeldAddresses, OpenListeners, ProbeEndpoint, ReadFilters, RemoveKubeVip,
};
use tokio::time::timeout;

use crate::handlers::router::Router;
use crate::network::kube_proxy;
use crate::network::probe::listen::Registry;
use crate::network::probe::{LIST_WITHIN, datagrams, dial, pod, read_filters, services};
use crate::virtual_ip::{hand_over, held, kube_vip, neighbours};

pub fn routes(router: &mut Router) {
    router.add(|_, request| pod::listen(request));
    router.add(|_, request| pod::dial(request));
    router.add(|_, request| pod::look_up(request));
    router.add(services::dial);
    router.add(kube_proxy::stand_in);
    let opening = Arc::new(Registry::default());
    let closing = Arc::clone(&opening);
    router.add(move |_, request: OpenListeners| {
        let registry = Arc::clone(&opening);
        async move { registry.open(&request) }
    });
    router.add(move |_, request: CloseListeners| {
        let registry = Arc::clone(&closing);
        async move {
            registry.close(&request.token).await;
            Ok(())
        }
    });
    router.add(|_, request: Dial| async move { Ok(dial::all(request.targets).await) });
    router.add(|_, request| datagrams::catch(request));
    router.add(|_, request| datagrams::send(request));
    router.add(|_, _: ReadFilters| async { Ok(timeout(LIST_WITHIN, read_filters()).await.unwrap_or_default()) });

    router.add(|_, _: HeldAddresses| held());
    router.add_to_finish(hand_over);
    router.add_to_finish(|state, _: RemoveKubeVip| async move { kube_vip::remove(&state).await });
    router.add_blocking(|_, AskNeighbours { interface, address }| neighbours::ask(&interface, address));
    router.add(|_, request: ProbeEndpoint| async move { Ok(quorate_shared::endpoint::probe(&request).await) });
}
