//! The calls to the host's API server.

use std::sync::Arc;

use quorate_model::base::StaticPod;
use quorate_model::rpc::ProbeControlPlane;

use crate::handlers::router::Router;
use crate::host::kube::{Cache, PROBE_TIMEOUT, health_endpoint, send};

pub fn routes(router: &mut Router) {
    let cache = Arc::new(Cache::default());
    let shared = cache.clone();
    router.add(move |state, request| send(shared.api(&state), request));
    router.add(move |state, ProbeControlPlane { pod }| {
        let target = match pod {
            StaticPod::ApiServer => cache.api(&state).map(|api| (api.client, format!("{}/readyz", api.server))),
            StaticPod::ControllerManager => health_endpoint(&state, pod, 10257),
            StaticPod::Scheduler => health_endpoint(&state, pod, 10259),
        };
        async move {
            let Ok((client, url)) = target else { return Ok(false) };
            Ok(client.get(url).timeout(PROBE_TIMEOUT).send().await.is_ok_and(|answer| answer.status().is_success()))
        }
    });
}
