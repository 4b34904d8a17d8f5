//! Every decision about who belongs to etcd.
//!
//! [`plan`] lists the changes, [`guard`] decides each one again from a fresh view just before it is made, and
//! [`undo`] says how to leave a join that failed. `docs/guarantees.md` states what they promise together.

mod change;
mod guard;
mod plan;
pub mod roster;
#[cfg(test)]
mod tests;
mod undo;

pub use change::{Change, Join, Removal};
pub use guard::{Action, Verdict, guard};
pub use plan::{MembershipPlan, PlannedChange, Wanted, plan};
pub use undo::{Undo, undo};
