//! The calls about the host itself, its power, its logs and its API server.

use std::sync::Arc;

use quorate_model::base::StaticPod;
use quorate_model::rpc::{
    CheckHealth, Component, EndContainer, ForgetFounders, HaltControlPlane, KubeRequest, MendRecord, NoteRestore,
    NoteRuns, ProbeControlPlane, ReadConfiguration, ReadLogs, Verb,
};

use crate::handlers::router::Router;
use crate::host::kube::{Cache, PROBE_TIMEOUT, health_endpoint, send};
use crate::host::{examine, facts, files, logs, metrics, policy, power, programs, room, services};
use crate::runtime::{containers, images, revive};
use crate::sys::{blocking, installed, kernel, lock, pods, shell};

pub fn routes(router: &mut Router) {
    router.add_blocking(room::measure);
    router.add_blocking(|state, NoteRestore(restoring)| installed::note(state, |record| record.restoring = restoring));
    router.add_blocking(|state, MendRecord(record)| state.mend_record(record));
    router.add(facts::gather);
    router.add(examine::examine);
    router.add(lock::take);
    router.add_blocking(files::inspect);
    router.add_blocking(files::write_claim);
    router.add_to_finish(files::write);
    router.add_to_finish(files::place);
    router.add_blocking(files::remove);
    router.add_blocking(|state, _: ForgetFounders| state.update_record(|record| record.founders = None));
    router.add_blocking(|state, NoteRuns(runs)| installed::note(state, |record| record.runs = runs));
    router.add_blocking(pods::signal);
    router.add_blocking(files::install_daemon);
    router.add_blocking(containers::stop);
    router.add_blocking(containers::mark);
    router.add(kernel::prepare);
    router.add(policy::inspect);
    router.add_to_finish(policy::set);
    router.add_to_finish(services::run);
    router.add_to_finish(services::stop);
    router.add_to_finish(revive::api);
    router.add(images::pull);
    router.add(images::pin);
    router.add_blocking(crate::host::permissions::read);
    router.add_to_finish(crate::handlers::reset::reset);
    router.add(|state, CheckHealth { component }| async move {
        match crate::etcd::control::locate(&state, component) {
            Component::Service(service) => services::health(service).await,
            Component::Container(name) => blocking(&state, move |state| Ok(containers::health(state, &name))).await,
        }
    });
    router.add_blocking(programs::switch);
    router.add(crate::host::trial::run);
    router.add(metrics::read);

    // A package manager that is stopped halfway leaves more to mend than one that finishes.
    router.add_to_finish(shell::run);
    router.add_to_finish(|state, HaltControlPlane { is_everywhere }| async move {
        power::halt(&state, is_everywhere).await
    });
    router.add_to_finish(power::reboot);
    router.add_to_finish(power::resume);
    router.add_blocking(power::boot_mark);
    router.add_blocking(power::note_work);
    router.add_blocking(power::read_work);
    router.add_blocking(|state, EndContainer { name }| {
        state.require_lock()?;
        containers::terminate(state, &name)
    });

    router.add(logs::follow);
    router.add(logs::components);
    router.add(|state, ReadLogs { component, lines }| logs::last(state, component, lines));
    router.add_blocking(|state, _: ReadConfiguration| Ok(logs::secrets::read(state).1));

    let cache = Arc::new(Cache::default());
    let shared = cache.clone();
    // A connection carries only so many requests at once, and each node that is waited for has a watch.
    let for_watches = Cache::default();
    router.add(move |state, request: KubeRequest| {
        let cache = if matches!(request.verb, Verb::AwaitEvent) { &for_watches } else { &shared };
        send(cache.api(&state), request)
    });
    router.add(move |state, ProbeControlPlane { pod }| {
        let target = match pod {
            StaticPod::ApiServer => cache.api(&state).map(|api| (api.client, format!("{}/readyz", api.server))),
            StaticPod::ControllerManager | StaticPod::Scheduler => health_endpoint(&state, pod),
        };
        async move {
            let Ok((client, url)) = target else { return Ok(false) };
            Ok(client.get(url).timeout(PROBE_TIMEOUT).send().await.is_ok_and(|answer| answer.status().is_success()))
        }
    });
}
