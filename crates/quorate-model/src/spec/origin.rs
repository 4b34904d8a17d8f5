//! Where each value of a spec was written, for messages that point at it.

use std::collections::BTreeMap;
use std::fmt;

use crate::base::NodeName;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin {
    pub file: String,
    /// 0 for a value that no line sets, such as one of kubespray's defaults.
    pub line: usize,
    /// What the user calls the value there: `advertise` in `cluster.yaml`, `access_ip` in an inventory.
    pub key: String,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            0 => write!(f, "`{}`, {}", self.key, self.file),
            line => write!(f, "`{}` at {}:{line}", self.key, self.file),
        }
    }
}

/// Origins by dotted path: `network.pods`, or `hosts.n1.advertise` with the host's name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Origins(pub BTreeMap<String, Origin>);

impl Origins {
    /// The field as the user wrote it, with file and line; just its path if the user did not write it.
    pub fn describe(&self, path: &str) -> String {
        self.0.get(path).map_or_else(|| format!("`{path}`"), Origin::to_string)
    }

    pub fn describe_host(&self, host: &NodeName, field: &str) -> String {
        self.0.get(&format!("hosts.{host}.{field}")).map_or_else(|| format!("`{field}` of {host}"), Origin::to_string)
    }
}
