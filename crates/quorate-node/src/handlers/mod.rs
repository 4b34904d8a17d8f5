//! Every call that the helper answers.

pub mod adopted;
pub mod backup;
pub mod epoch;
pub mod etcd;
pub mod helm;
pub mod host;
pub mod kube;
pub mod logs;
pub mod pki;
pub mod power;
pub mod probe;
pub mod recovery;
pub mod reset;
pub mod router;
pub mod upload;
pub mod virtual_ip;

use crate::handlers::router::Router;
use crate::runtime::registry;

pub fn all() -> Router {
    let mut router = Router::default();
    host::routes(&mut router);
    adopted::routes(&mut router);
    backup::routes(&mut router);
    helm::routes(&mut router);
    pki::routes(&mut router);
    epoch::routes(&mut router);
    etcd::routes(&mut router);
    probe::routes(&mut router);
    router.add(registry::probe);
    virtual_ip::routes(&mut router);
    router
}
