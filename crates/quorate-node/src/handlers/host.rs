//! The calls about the host itself.

use quorate_model::rpc::{CheckHealth, Component, MendRecord, NoteRestore};

use crate::handlers::router::Router;
use crate::sys::{blocking, installed};

pub fn routes(router: &mut Router) {
    router.add_blocking(crate::host::room::measure);
    router.add_blocking(|state, NoteRestore(restoring)| installed::note(state, |record| record.restoring = restoring));
    router.add_blocking(|state, MendRecord(record)| state.mend_record(record));
    router.add(crate::host::facts::gather);
    router.add(crate::host::examine::examine);
    router.add(crate::sys::lock::take);
    router.add_blocking(crate::host::files::inspect);
    router.add_blocking(crate::host::files::write_claim);
    router.add_to_finish(crate::host::files::write);
    router.add_blocking(crate::host::files::remove);
    router.add_blocking(crate::host::files::forget_founders);
    router.add_blocking(crate::host::files::note_runs);
    router.add_blocking(crate::sys::pods::signal);
    router.add_blocking(crate::host::files::install_daemon);
    router.add_blocking(crate::runtime::containers::stop);
    router.add_blocking(crate::runtime::containers::mark);
    router.add(crate::sys::kernel::prepare);
    router.add(crate::host::policy::inspect);
    router.add_to_finish(crate::host::policy::set);
    router.add_to_finish(crate::host::services::run);
    router.add_to_finish(crate::host::services::stop);
    router.add_to_finish(crate::runtime::revive::api);
    router.add(crate::runtime::images::pull);
    router.add_to_finish(crate::handlers::reset::reset);
    router.add(|state, CheckHealth { component }| async move {
        match crate::etcd::control::locate(&state, component) {
            Component::Service(service) => crate::host::services::health(service).await,
            Component::Container(name) => {
                blocking(&state, move |state| Ok(crate::runtime::containers::health(state, &name))).await
            }
        }
    });
    router.add_blocking(crate::host::programs::switch);
    crate::handlers::power::routes(router);
    crate::handlers::logs::routes(router);
    router.add(crate::host::metrics::read);
    crate::handlers::kube::routes(router);
}
