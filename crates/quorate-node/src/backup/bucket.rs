//! Backups in an S3 bucket.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use aws_lc_rs::digest::{self, SHA256};
use futures::TryStreamExt;
use object_store::aws::{AmazonS3, AmazonS3Builder, Checksum};
use object_store::buffered::BufWriter;
use object_store::{Certificate, ClientOptions, ObjectStore, ObjectStoreExt, RetryConfig};
use quorate_model::stored::backup;
use tokio::io::AsyncWriteExt;

const SILENCE: Duration = Duration::from_secs(120);
const RETRIES: usize = 5;
/// Each is held in memory.
const PARTS_AT_ONCE: usize = 2;

pub struct Bucket {
    store: Arc<AmazonS3>,
    name: String,
    prefix: String,
}

impl Bucket {
    pub fn new(settings: &backup::Bucket) -> Result<Self> {
        let mut client = ClientOptions::new().with_allow_http(true).with_timeout_disabled().with_read_timeout(SILENCE);
        for authority in Certificate::from_pem_bundle(settings.ca.as_deref().unwrap_or_default().as_bytes())? {
            client = client.with_root_certificate(authority).with_no_system_certificates(true);
        }
        if let Some(proxy) = &settings.proxy {
            client = client.with_proxy_url(proxy.expose());
        }
        let mut store = AmazonS3Builder::new()
            .with_client_options(client)
            .with_endpoint(settings.url.trim_end_matches('/'))
            .with_bucket_name(&settings.name)
            .with_region(&settings.region)
            .with_access_key_id(&settings.access_key_id)
            .with_secret_access_key(settings.secret_key.expose())
            // Object Lock refuses an upload without one.
            .with_checksum_algorithm(Checksum::SHA256)
            .with_disable_bulk_delete(true)
            .with_retry(RetryConfig { max_retries: RETRIES, ..RetryConfig::default() });
        if let Some(token) = &settings.session_token {
            store = store.with_token(token.expose());
        }
        Ok(Self { store: Arc::new(store.build()?), name: settings.name.clone(), prefix: settings.prefix.clone() })
    }

    /// Uploads a file and reads it back. Gives the place where it lies.
    pub async fn put(&self, name: &str, path: &Path) -> Result<String> {
        let (key, mut file) = (self.key(name), tokio::fs::File::open(path).await?);
        let mut upload = BufWriter::new(self.store.clone(), key.clone()).with_max_concurrency(PARTS_AT_ONCE);
        if let Err(error) = tokio::io::copy(&mut file, &mut upload).await {
            // Its parts would be paid for, and never be seen.
            upload.abort().await.ok();
            return Err(self.refusal(error));
        }
        upload.shutdown().await.map_err(|error| self.refusal(error))?;
        let (mut hash, mut stored) = (
            digest::Context::new(&SHA256),
            self.store.get(&key).await.map_err(|error| self.refusal(error))?.into_stream(),
        );
        while let Some(chunk) = stored.try_next().await.map_err(|error| self.refusal(error))? {
            hash.update(&chunk);
        }
        ensure!(
            hex::encode(hash.finish()) == quorate_shared::digest::sha256_of(path)?,
            "the bucket gives {key} back altered"
        );
        Ok(format!("s3://{}/{key}", self.name))
    }

    /// The sizes of what has the prefix, by name.
    pub async fn list(&self) -> Result<BTreeMap<String, u64>> {
        let folder = self.prefix.rsplit_once('/').map(|(folder, _)| folder.into());
        let found = self.store.list_with_delimiter(folder.as_ref()).await.map_err(|error| self.refusal(error))?.objects;
        Ok(found
            .iter()
            .filter_map(|object| Some((object.location.as_ref().strip_prefix(&self.prefix)?.to_owned(), object.size)))
            .collect())
    }

    pub async fn read(&self, name: &str, range: std::ops::Range<u64>) -> Result<Vec<u8>> {
        Ok(self.store.get_range(&self.key(name), range).await.map_err(|error| self.refusal(error))?.into())
    }

    pub async fn delete(&self, name: &str) -> Result<()> {
        self.store.delete(&self.key(name)).await.map_err(|error| self.refusal(error))
    }

    fn key(&self, name: &str) -> object_store::path::Path {
        format!("{}{name}", self.prefix).into()
    }

    /// A server that refuses a signature may quote the request, token and all. So only its code is shown.
    fn refusal(&self, error: impl Into<anyhow::Error>) -> anyhow::Error {
        let cause = error.into().root_cause().to_string();
        let (start, body) = cause.split_once('<').unwrap_or((&cause, ""));
        let code = body.split_once("Code>").and_then(|(_, rest)| rest.split('<').next()).unwrap_or_default();
        anyhow!("the bucket {}: {start}{code}", self.name)
    }
}
