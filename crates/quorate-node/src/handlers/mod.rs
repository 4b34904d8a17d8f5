//! Every call that the helper answers.

pub mod adopted;
pub mod backup;
pub mod etcd;
pub mod helm;
pub mod host;
pub mod network;
pub mod pki;
pub mod relay;
pub mod reset;
pub mod router;
pub mod upload;

use crate::handlers::router::Router;
use crate::runtime::registry;

pub fn all() -> Router {
    let mut router = Router::default();
    host::routes(&mut router);
    adopted::routes(&mut router);
    backup::routes(&mut router);
    helm::routes(&mut router);
    pki::routes(&mut router);
    etcd::routes(&mut router);
    network::routes(&mut router);
    relay::routes(&mut router);
    router.add(registry::probe);
    router
}
