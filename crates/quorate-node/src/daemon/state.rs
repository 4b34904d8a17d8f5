//! What the daemon knows at this moment.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};

use super::balancer::Balancer;
use super::health::Health;

pub struct State {
    pub(super) balancer: Balancer,
    holds: AtomicBool,
}

impl State {
    pub(super) fn new(balancer: Balancer) -> Self {
        Self { balancer, holds: AtomicBool::new(false) }
    }

    /// The API servers behind the local balancer.
    pub fn backends(&self) -> Vec<(SocketAddr, Health)> {
        self.balancer.backends()
    }

    /// Whether this host has the built-in virtual IP.
    pub fn holds_virtual_ip(&self) -> bool {
        self.holds.load(Ordering::Relaxed)
    }

    /// Says whether that is a change.
    pub(super) fn set_holds(&self, holds: bool) -> bool {
        self.holds.swap(holds, Ordering::Relaxed) != holds
    }
}
