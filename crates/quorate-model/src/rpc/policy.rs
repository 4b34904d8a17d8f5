//! Calls about the parts of a host's own system that bear on the cluster.

use serde::{Deserialize, Serialize};

use super::calls;
use crate::base::File;
use crate::observed::PolicyState;

calls! {
    InspectPolicy => PolicyState,
    SetPolicy => (),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct InspectPolicy;

/// Each can be repeated, and is undone by a reset.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SetPolicy {
    Ufw { add: Vec<String>, remove: Vec<String> },
    Firewalld(Vec<File>),
    NetworkManager(Vec<File>),
    DisableSwap(Vec<File>),
    PermissiveSelinux,
}
