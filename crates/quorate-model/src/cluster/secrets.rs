//! What goes with the settings to the hosts that need it, and is in no record.

use crate::cluster::NodeName;
use std::collections::BTreeMap;

use crate::base::{File, Secret, split_password};
use crate::spec::Spec;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Secrets {
    /// The text of components' `files`, by their path on the hosts. One that is not here is left as it is.
    pub files: BTreeMap<String, Secret>,
    /// The same for `files`: the cluster's under `None`, and a host's own or its groups' under its name.
    pub host_files: BTreeMap<(Option<NodeName>, String), Secret>,
    /// The operator's CAs for a founding, by their names among the shared keys.
    pub authorities: BTreeMap<String, Secret>,
    /// The passwords, by registry.
    pub registries: BTreeMap<String, Secret>,
    /// The proxy's password.
    pub proxy: Option<Secret>,
    /// The cluster file, for backups.
    pub spec: Option<Secret>,
    /// The control planes' schedule of backups, if they have ever had one. It holds the bucket's key.
    pub backups: Option<File>,
}

impl Secrets {
    /// Those that the cluster file itself holds.
    pub fn written(spec: &Spec) -> Self {
        let files = [&spec.api_server.files, &spec.controller_manager.files, &spec.scheduler.files, &spec.etcd.files];
        let files = files.into_iter().flatten().flatten().map(|(path, text)| (path.clone(), Secret::new(text)));
        let proxy = spec.proxy.url.as_ref().and_then(|url| split_password(url.expose()).1);
        let own = spec.hosts.iter().flat_map(|host| spec.layers_of(host).map(|layer| (Some(&host.name), layer)));
        let host_files =
            [(None, spec.layer())].into_iter().chain(own).flat_map(|(host, layer)| {
                layer.files.iter().flatten().filter_map(move |(path, file)| {
                    Some(((host.cloned(), path.clone()), Secret::new(file.text.as_ref()?)))
                })
            });
        Self { files: files.collect(), host_files: host_files.collect(), proxy, ..Self::default() }
    }
}
