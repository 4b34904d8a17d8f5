//! What a control plane puts into a backup.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::sync::Arc;

use anyhow::{Context, Result};
use quorate_model::base::{DAEMON_CONFIG, Secret, StaticPod};
use quorate_model::cluster::ENCRYPTION_FLAG;
use quorate_model::observed::Installation;
use quorate_model::stored::backup::FORMAT;
use quorate_model::stored::{Backup, Config, EtcdAccess, Manifest, Subject};
use quorate_shared::backup::archive;
use quorate_shared::clock;

use crate::etcd::snapshot::Snapshot;
use crate::sys::installed;
use crate::sys::state::HostState;

/// Flags whose files are no host's own, and without which the data may be of no use.
const NAMING_FLAGS: [&str; 7] = [
    ENCRYPTION_FLAG,
    "audit-policy-file",
    "authentication-config",
    "authorization-config",
    "admission-control-config-file",
    "oidc-ca-file",
    "config",
];

pub struct Source {
    backup: Backup,
    snapshot: Snapshot,
}

impl Source {
    pub async fn open(state: &Arc<HostState>, Subject { host, cluster, settings, spec }: Subject) -> Result<Self> {
        let installation = installed::files(state);
        let access = installation.api_server().and_then(EtcdAccess::of).context("the host runs no API server")?;
        let snapshot = Snapshot::open(state, &access).await?;
        let own = StaticPod::ALL.map(|pod| settings.overrides(pod)).into_iter().chain([&settings.tuning.etcd]);
        let paths = own.flat_map(|overrides| overrides.files.iter().cloned()).chain(named(&installation));
        let read = |path: String| Some((path.clone(), Secret::new(fs::read_to_string(state.path(&path)).ok()?)));
        let files: BTreeMap<String, Secret> = paths.filter_map(read).collect();
        let taken = clock::now();
        let encrypted = installation.api_server().is_some_and(|own| own.flags.contains_key(ENCRYPTION_FLAG));
        let backups = super::schedule::schedule(state).ok().flatten().map(|own| own.as_spec());
        let config = fs::read(state.path(DAEMON_CONFIG)).ok().and_then(|bytes| Config::parse(&bytes).ok());
        let own = installation.api_server().and_then(|own| own.flags.get("advertise-address")?.parse().ok());
        let servers =
            config.into_iter().flat_map(|config| config.api_servers).map(|server| server.ip()).chain(own).collect();
        let manifest = Manifest { version: FORMAT, taken, host, cluster, settings, encrypted, backups, servers };
        Ok(Self { backup: Backup { manifest, spec, keys: crate::pki::shared_keys(state)?, files }, snapshot })
    }

    /// Uncompressed, and so the most that it takes.
    pub fn bytes(&self) -> u64 {
        self.snapshot.bytes
    }

    /// Blocks.
    pub fn write(self, out: &mut dyn Write) -> Result<()> {
        let bytes = self.bytes();
        archive::write(out, &self.backup, self.snapshot, bytes)
    }
}

fn named(installation: &Installation) -> impl Iterator<Item = String> {
    installation.control_plane.values().flat_map(|manifest| NAMING_FLAGS.iter().filter_map(|flag| manifest.file(flag)))
}
