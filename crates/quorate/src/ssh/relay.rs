//! Brings programs and images to hosts, so that each crosses the operator's link once, compressed.
//!
//! A host uses nothing before it has checked the operator's digest, so a relay can only cost it time.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::future::join_all;
use quorate_model::base::NodeName;
use quorate_model::cluster::Addresses;
use quorate_model::rpc::{Artifact, Destination, FetchArtifact, MeasureSpool, Offer, OfferArtifact};
use tokio::sync::{Mutex, OnceCell, Semaphore};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::Session;
use super::packing::Source;
use super::tree::Tree;

/// All other hosts may be waiting.
const OFFER_WITHIN: Duration = Duration::from_secs(5);

pub struct Relay {
    addresses: BTreeMap<NodeName, Addresses>,
    /// The hosts that may have kept artifacts of earlier runs.
    keepers: Vec<Session>,
    cache: Option<PathBuf>,
    packed: Mutex<HashMap<PathBuf, Arc<OnceCell<Packed>>>>,
    packing: Semaphore,
    /// For each host, the relays that have failed it.
    failed: Mutex<BTreeMap<NodeName, BTreeSet<NodeName>>>,
}

struct Packed {
    artifact: Artifact,
    source: Source,
    /// Compressed, once that is needed.
    file: OnceCell<Arc<File>>,
    tree: Tree<(IpAddr, Offer)>,
    /// Two steps of one host may want it at once.
    hosts: BTreeMap<NodeName, Mutex<()>>,
}

impl Relay {
    pub fn new(addresses: BTreeMap<NodeName, Addresses>, keepers: Vec<Session>, cache: Option<PathBuf>) -> Self {
        let packing = Semaphore::new(std::thread::available_parallelism().map_or(1, usize::from));
        Self { addresses, keepers, cache, packed: Mutex::default(), packing, failed: Mutex::default() }
    }

    /// Puts the file into the host's spool. `on_progress` tells of what the operator sends.
    pub async fn bring(
        &self,
        host: &Session,
        local: &Path,
        name: &str,
        on_progress: impl Fn(u64, u64) + Send + Sync,
    ) -> Result<Artifact> {
        let cell = self.packed.lock().await.entry(local.to_owned()).or_default().clone();
        let packed @ Packed { artifact, .. } = cell.get_or_try_init(|| self.pack(local, name)).await?;
        let _alone = packed.hosts.get(host.name()).context("the host is not in the cluster")?.lock().await;
        let measure = || host.call(MeasureSpool(artifact.clone()));
        let mut held = measure().await?;
        while held < artifact.bytes {
            let failed = self.failed.lock().await.get(host.name()).cloned().unwrap_or_default();
            let (turn, before) = (packed.tree.turn(&failed).await, held);
            if let Some((relay, (from, offer))) = turn.relay.clone() {
                let fetched = host.call(FetchArtifact { artifact: artifact.clone(), from, offer }).await;
                held = if fetched.is_ok() { artifact.bytes } else { measure().await? };
                // A wrong digest may come of the bytes that an earlier source left.
                if fetched.is_err() && (before == 0 || held > 0) {
                    self.failed.lock().await.entry(host.name().clone()).or_default().insert(relay);
                }
            } else {
                host.upload_from(self.file_of(packed).await?, held, Destination::Spool(artifact.clone()), &on_progress)
                    .await?;
                held = measure().await?;
                ensure!(held == artifact.bytes || before > 0, "it arrives damaged");
            }
            // Within the turn, or the next host would find no relay.
            if held == artifact.bytes {
                self.enlist(host, packed).await;
            }
        }
        Ok(artifact.clone())
    }

    async fn pack(&self, local: &Path, name: &str) -> Result<Packed> {
        let source = Source::new(local, name, self.cache.as_deref());
        let (artifact, file) = match source.remembered() {
            Some(artifact) => (artifact, OnceCell::new()),
            None => self.compress(&source).await.map(|(artifact, file)| (artifact, Arc::new(file).into()))?,
        };
        let hosts = self.addresses.keys().map(|name| (name.clone(), Mutex::default())).collect();
        let packed = Packed { artifact, source, file, tree: Tree::default(), hosts };
        join_all(self.keepers.iter().map(|keeper| self.enlist(keeper, &packed))).await;
        Ok(packed)
    }

    async fn file_of(&self, packed: &Packed) -> Result<Arc<File>> {
        let make = async || {
            let (artifact, file) = self.compress(&packed.source).await?;
            ensure!(artifact.sha256 == packed.artifact.sha256, "it has changed during the run; run this again");
            Ok(Arc::new(file))
        };
        packed.file.get_or_try_init(make).await.cloned()
    }

    async fn compress(&self, source: &Source) -> Result<(Artifact, File)> {
        let (_turn, source) = (self.packing.acquire().await, source.clone());
        spawn_blocking(move || source.compress()).await?.context("cannot compress it into $TMPDIR")
    }

    /// A host that cannot serve is not asked to.
    async fn enlist(&self, host: &Session, packed: &Packed) {
        let Some(own) = self.addresses.get(host.name()).filter(|_| self.addresses.len() > 1) else { return };
        let asked = host.call(OfferArtifact { artifact: packed.artifact.clone(), address: own.address });
        if let Ok(Ok(Some(offer))) = timeout(OFFER_WITHIN, asked).await {
            packed.tree.add(host.name().clone(), (if own.nat { own.advertise } else { own.address }, offer));
        }
    }
}
