//! Which control plane holds the built-in virtual IP. The daemon does what [`Election::next`] says, and reports back.
//!
//! The holder owns a key in etcd through a lease. Every 0.7 s it keeps the lease alive and writes the key again,
//! and only when both are acknowledged does it give the address a new lifetime in the kernel. That lifetime ends, the
//! kernel's lateness included, within [`FENCE`] of *sending* them, whatever then becomes of the daemon.
//!
//! Another host takes the key when it is gone, or when it has seen the same revision of it for the fence that it names,
//! on its own clock. It does not wait for the lease to run out, because every election in etcd starts a lease afresh and adds to
//! it, and because etcd with slow elections grants no short lease.

use std::time::Duration;

/// How long after its last write a holder is sure to have lost the address.
pub const FENCE: Duration = Duration::from_millis(3250);
/// Longer than the fence, so that the lease never ends first.
pub const LEASE_SECONDS: i64 = 5;
/// Linux looks at addresses' lifetimes at most once a second.
pub const KERNEL_LATENESS: Duration = Duration::from_secs(1);
/// For clocks that run at different rates, and for the call that sets the lifetime.
const MARGIN: Duration = Duration::from_millis(100);
/// What the address has left when a renewal is sent, which leaves time to repeat one that gets no answer.
const RENEW_WITH: Duration = Duration::from_millis(1300);
const LOOK_EVERY: Duration = Duration::from_millis(100);
/// Long enough for another host to take over. If none does, this one stands again.
const ASIDE_FOR: Duration = Duration::from_secs(2);

pub type Lease = i64;
/// The key's revision, or 0 if there is no key.
pub type Revision = i64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Act {
    /// Ask again after at most this long.
    Wait(Duration),
    /// Read the key.
    Look,
    Grant,
    /// Write the key with the lease, if it is still at this revision.
    Claim(Lease, Revision),
    /// Keep the lease alive, then write the key again if it still has that lease.
    Renew(Lease),
    /// Put the address on the interface, for this many seconds.
    Raise(u32),
    Withdraw,
    Revoke(Lease),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// `own`: the key names this host.
    Seen {
        revision: Revision,
        own: bool,
        fence: Duration,
    },
    Granted(Lease),
    Done,
    /// etcd has answered that the condition does not hold.
    Refused,
    /// No answer, or an error. It may still take effect.
    Failed,
}

/// Times are measured from any fixed moment, on a clock that never goes back.
#[derive(Clone, Copy, Debug)]
enum State {
    Watching {
        due: Duration,
    },
    Granting {
        revision: Revision,
    },
    Claiming {
        lease: Lease,
        revision: Revision,
        sent: Duration,
    },
    Holding {
        lease: Lease,
        due: Duration,
    },
    Raising {
        lease: Lease,
        sent: Duration,
    },
    /// The address reached the kernel late, and would outlast the fence.
    Shortening {
        lease: Lease,
        sent: Duration,
    },
    Withdrawing {
        lease: Lease,
    },
    Revoking {
        lease: Lease,
    },
}

#[derive(Debug)]
pub struct Election {
    state: State,
    /// When the act that is under way was begun.
    began: Duration,
    /// The key's revision, and when it was first seen.
    seen: (Revision, Duration),
    aside_until: Duration,
    address_until: Duration,
}

impl Default for Election {
    fn default() -> Self {
        let start = Duration::ZERO;
        let state = State::Watching { due: start };
        Self { state, began: start, seen: (0, start), aside_until: start, address_until: start }
    }
}

impl Election {
    /// `fit`: the host's API server is ready, and its interface works.
    pub fn next(&mut self, now: Duration, fit: bool) -> Act {
        self.began = now;
        let stands = fit && now >= self.aside_until;
        self.state = match self.state {
            State::Granting { .. } | State::Claiming { .. } if !stands => State::Watching { due: now + LOOK_EVERY },
            State::Holding { lease, .. } | State::Raising { lease, .. } if !stands => State::Withdrawing { lease },
            State::Shortening { lease, sent } if !stands || lifetime(sent, now) == 0 => {
                self.stand_aside(now);
                State::Withdrawing { lease }
            }
            State::Raising { lease, sent } if lifetime(sent, now) == 0 => State::Holding { lease, due: now },
            state => state,
        };
        match self.state {
            State::Watching { due } | State::Holding { due, .. } if now < due => Act::Wait(due - now),
            State::Watching { .. } => Act::Look,
            State::Granting { .. } => Act::Grant,
            State::Claiming { lease, revision, .. } => Act::Claim(lease, revision),
            State::Holding { lease, .. } => Act::Renew(lease),
            State::Raising { sent, .. } | State::Shortening { sent, .. } => Act::Raise(lifetime(sent, now)),
            State::Withdrawing { .. } => Act::Withdraw,
            State::Revoking { lease } => Act::Revoke(lease),
        }
    }

    /// How the last act ended. `Wait` has no ending.
    pub fn ended(&mut self, now: Duration, outcome: Outcome) {
        let (began, watch) = (self.began, State::Watching { due: now + LOOK_EVERY });
        self.state = match (self.state, outcome) {
            (State::Watching { .. }, Outcome::Seen { revision, own, fence }) => {
                if self.seen.0 != revision {
                    self.seen = (revision, now);
                }
                // A key of this host's own, from before a crash, has kept the others away all along.
                let is_free = revision == 0 || own || now >= self.seen.1 + fence;
                if is_free { State::Granting { revision } } else { watch }
            }
            (State::Granting { revision }, Outcome::Granted(lease)) => State::Claiming { lease, revision, sent: began },
            (State::Claiming { lease, sent, .. }, Outcome::Done) => State::Raising { lease, sent },
            (State::Holding { lease, .. }, Outcome::Done) => State::Raising { lease, sent: began },
            (State::Holding { lease, .. }, Outcome::Refused) => State::Withdrawing { lease },
            (State::Claiming { lease, .. } | State::Holding { lease, .. }, Outcome::Failed) => {
                State::Holding { lease, due: now + LOOK_EVERY }
            }
            (State::Raising { lease, sent } | State::Shortening { lease, sent }, Outcome::Done) => {
                let lifetime = Duration::from_secs(lifetime(sent, began).into());
                self.address_until = began + lifetime;
                // The daemon may have been stopped between reading the clock and telling the kernel.
                if now + lifetime + KERNEL_LATENESS <= sent + FENCE {
                    State::Holding { lease, due: self.address_until.saturating_sub(RENEW_WITH) }
                } else {
                    State::Shortening { lease, sent }
                }
            }
            (State::Raising { lease, .. } | State::Shortening { lease, .. }, _) => {
                self.stand_aside(now);
                self.address_until = now;
                State::Withdrawing { lease }
            }
            (State::Withdrawing { lease }, outcome) => {
                self.address_until = now;
                // An address that could not be deleted must run out before the key does.
                if outcome == Outcome::Done { State::Revoking { lease } } else { watch }
            }
            _ => watch,
        };
    }

    /// Gives the address up, and lets the others go first.
    pub fn stand_aside(&mut self, now: Duration) {
        self.aside_until = now + ASIDE_FOR;
    }

    pub fn has_address(&self, now: Duration) -> bool {
        now < self.address_until
    }

    /// Whether the daemon can end without leaving the others to wait.
    pub fn is_idle(&self) -> bool {
        matches!(self.state, State::Watching { .. } | State::Granting { .. })
    }
}

/// The whole seconds that the address may be given at `now`, for a renewal that was sent at `sent`.
fn lifetime(sent: Duration, now: Duration) -> u32 {
    let left = (sent + FENCE).saturating_sub(now + KERNEL_LATENESS + MARGIN);
    left.as_secs().try_into().unwrap_or(0)
}
