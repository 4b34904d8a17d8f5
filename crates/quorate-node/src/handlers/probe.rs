//! The calls that probe paths.

use std::sync::Arc;

use quorate_model::rpc::{CloseListeners, Dial, OpenListeners, ReadFilters};
use tokio::time::timeout;

use crate::handlers::router::Router;
use crate::network::probe::listen::Registry;
use crate::network::probe::{LIST_WITHIN, datagrams, dial, pod, read_filters, services};

pub fn routes(router: &mut Router) {
    router.add(|_, request| pod::listen(request));
    router.add(|_, request| pod::dial(request));
    router.add(|_, request| pod::look_up(request));
    router.add(services::dial);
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
}
