//! The calls that read logs.

use quorate_model::rpc::{ReadConfiguration, ReadLogs};

use crate::handlers::router::Router;
use crate::host::logs::{components, follow, last};

pub fn routes(router: &mut Router) {
    router.add(follow);
    router.add(components);
    router.add(|state, ReadLogs { component, lines }| last(state, component, lines));
    router.add_blocking(|state, _: ReadConfiguration| Ok(crate::host::logs::secrets::read(state).1));
}
