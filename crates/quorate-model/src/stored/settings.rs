//! The settings as records and backups hold them. A field that an earlier format lacks reads as "off".

use crate::base::is_default;
use std::collections::BTreeSet;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::cluster::addons::AddonSettings;
use crate::cluster::settings::Given;
use crate::cluster::{
    Endpoint, EtcdLayout, Family, Images, Maintenance, Maker, Proxy, Security, Settings, Theirs, Tuning, Versions,
    VirtualIp,
};
use crate::spec::{HostPolicy, KubeProxy, Plugin};

#[derive(Serialize, Deserialize)]
#[serde(remote = "Settings", rename_all = "camelCase")]
pub(super) struct StoredSettings {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    adopted_from: Option<Maker>,
    versions: Versions,
    pods: IpNet,
    node_prefix: u8,
    services: IpNet,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    secondary: Option<Family>,
    #[serde(default, skip_serializing_if = "is_default")]
    images: Images,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    proxy: Option<Proxy>,
    #[serde(default, skip_serializing_if = "is_default")]
    host_policy: HostPolicy,
    plugin: Plugin,
    kube_proxy: KubeProxy,
    #[serde(default, skip_serializing_if = "is_default")]
    etcd_layout: EtcdLayout,
    #[serde(default, skip_serializing_if = "is_default")]
    addons: AddonSettings,
    dns_domain: String,
    endpoint: Option<Endpoint>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    virtual_ip: Option<VirtualIp>,
    extra_names: BTreeSet<String>,
    #[serde(default = "no_security", skip_serializing_if = "is_no_security")]
    security: Security,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    etcd_data_dir: Option<String>,
    #[serde(rename = "upkeep", default = "no_maintenance", skip_serializing_if = "is_no_maintenance")]
    maintenance: Maintenance,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    restore_id: Option<String>,
    #[serde(default, skip_serializing_if = "Given::is_unknown")]
    given: Given,
    #[serde(skip)]
    theirs: Theirs,
    tuning: Tuning,
}

fn no_security() -> Security {
    Settings::bare().security
}

fn is_no_security(security: &Security) -> bool {
    *security == no_security()
}

fn no_maintenance() -> Maintenance {
    Settings::bare().maintenance
}

fn is_no_maintenance(maintenance: &Maintenance) -> bool {
    *maintenance == no_maintenance()
}
