//! Every call that the helper answers.

use crate::router::Router;

pub fn all() -> Router {
    let mut router = Router::default();
    crate::host::routes(&mut router);
    crate::adopted::routes(&mut router);
    crate::backup::routes(&mut router);
    crate::helm::routes(&mut router);
    crate::pki::routes(&mut router);
    crate::epoch::routes(&mut router);
    crate::etcd::routes(&mut router);
    crate::probe::routes(&mut router);
    router.add(crate::registry::probe);
    crate::virtual_ip::routes(&mut router);
    router
}
