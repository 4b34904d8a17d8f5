//! The calls that halt and reboot.

use quorate_model::rpc::{EndContainer, HaltControlPlane};

use crate::handlers::router::Router;
use crate::host::power::{boot_mark, halt, reboot, resume};
use crate::runtime::containers;
use crate::sys::shell;

pub fn routes(router: &mut Router) {
    // A package manager that is stopped halfway leaves more to mend than one that finishes.
    router.add_to_finish(shell::run);
    router.add_to_finish(|state, _: HaltControlPlane| async move { halt(&state).await });
    router.add_to_finish(reboot);
    router.add_to_finish(resume);
    router.add_blocking(boot_mark);
    router.add_blocking(|state, EndContainer { name }| {
        state.require_lock()?;
        containers::terminate(state, &name)
    });
}
