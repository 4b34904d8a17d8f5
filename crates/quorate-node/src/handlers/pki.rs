//! The calls about keys and certificates.

use crate::handlers::router::Router;
use crate::pki::{inspect, sign};

pub fn routes(router: &mut Router) {
    router.add_blocking(crate::pki::shared::found);
    router.add_blocking(crate::pki::shared::found_with);
    router.add_blocking(crate::pki::encryption::make_key);
    router.add_blocking(crate::pki::encryption::begin_change);
    router.add_blocking(crate::pki::shared::read_keys);
    router.add_blocking(crate::pki::shared::write_keys);
    router.add_blocking(inspect);
    router.add_blocking(crate::pki::listing::list);
    router.add_blocking(crate::pki::credential::make_key);
    router.add_blocking(crate::pki::credential::make_next_keys);
    router.add_blocking(sign);
    router.add_blocking(crate::pki::credential::install);
    router.add_blocking(crate::pki::kubeconfig::read_admin);
    router.add_blocking(crate::pki::kubeconfig::issue_for_user);
    router.add_blocking(crate::pki::rotation::make);
    router.add_blocking(crate::pki::rotation::read_journal);
    router.add_blocking(crate::pki::rotation::write_journal);
    router.add_blocking(crate::pki::rotation::write_authorities);
}
