//! What a host's operating system offers, beyond what is rendered from. Only checks read it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

/// The default is a system with nothing to report.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct System {
    /// `ID` of os-release.
    pub distribution: String,
    /// `VERSION_ID` of os-release.
    pub release: String,
    /// The name in `/etc/hostname`, which the next boot gives the host.
    pub boot_hostname: Option<String>,
    pub product_uuid: Option<String>,
    /// By interface, for those that have one.
    pub hardware_addresses: BTreeMap<String, String>,
    /// The IPv4 addresses that expire unless they are renewed.
    pub leased: BTreeSet<IpAddr>,
    /// Those of the controllers that the kubelet needs which are off.
    pub missing_cgroups: BTreeSet<String>,
    /// Only modules that are known to be neither loaded, built in nor loadable.
    pub missing_modules: BTreeMap<String, Absence>,
    /// The devices and files that are in use as swap.
    pub swap: Vec<String>,
    /// The files that turn swap on at boot.
    pub swap_at_boot: Vec<String>,
    /// `/opt/cni/bin` belongs to another user than root.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub cni_folder_is_foreign: bool,
    /// Of `fapolicyd` and `nm-cloud-setup`, those that start at boot.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub hostile_services: BTreeSet<String>,
    /// A `runc` that services find before Quorate's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub earlier_runc: Option<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_32_bit_userland: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Absence {
    /// The kernel was built without it, or its package is not installed.
    NotInstalled,
    /// The running kernel's modules are gone, as after an update of the kernel.
    KernelReplaced,
    /// The file or setting that forbids loading it.
    Forbidden(String),
    /// In a container, which cannot load it.
    NotLoaded,
}
