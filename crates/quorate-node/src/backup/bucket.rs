//! Backups in an S3 bucket. A signed URL is a credential, so no error names one.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use aws_lc_rs::digest::{self, SHA256};
use quorate_model::stored::backup;
use reqwest::header::CONTENT_LENGTH;
use reqwest::{Client, RequestBuilder, Response};
use rusty_s3::actions::ListObjectsV2;
use rusty_s3::{Credentials, S3Action, UrlStyle};

const SIGNED_FOR: Duration = Duration::from_secs(900);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);

pub struct Bucket {
    bucket: rusty_s3::Bucket,
    credentials: Credentials,
    prefix: String,
    client: Client,
}

impl Bucket {
    pub fn new(settings: &backup::Bucket) -> Result<Self> {
        let (url, name, region) = (settings.url.parse()?, settings.name.clone(), settings.region.clone());
        Ok(Self {
            bucket: rusty_s3::Bucket::new(url, UrlStyle::Path, name, region)?,
            credentials: Credentials::new(&settings.access_key_id, settings.secret_key.expose()),
            prefix: settings.prefix.clone(),
            client: Client::builder().no_proxy().connect_timeout(CONNECT_TIMEOUT).build()?,
        })
    }

    /// Uploads a file and reads it back. Gives the place where it lies.
    pub async fn put(&self, name: &str, path: &Path) -> Result<String> {
        let (key, credentials) = (self.key(name), Some(&self.credentials));
        let file = tokio::fs::File::open(path).await?;
        let put = self.client.put(self.bucket.put_object(credentials, &key).sign(SIGNED_FOR));
        self.send(put.header(CONTENT_LENGTH, file.metadata().await?.len()).body(file)).await?;

        let mut stored = self.send(self.client.get(self.bucket.get_object(credentials, &key).sign(SIGNED_FOR))).await?;
        let mut hash = digest::Context::new(&SHA256);
        while let Some(chunk) = stored.chunk().await.map_err(reqwest::Error::without_url)? {
            hash.update(&chunk);
        }
        ensure!(
            hex::encode(hash.finish()) == quorate_shared::digest::sha256_of(path)?,
            "the bucket gives {key} back altered"
        );
        Ok(format!("s3://{}/{key}", self.bucket.name()))
    }

    /// The names that start so.
    pub async fn list(&self, start: &str) -> Result<Vec<String>> {
        let (mut names, mut token) = (Vec::new(), None);
        loop {
            let mut list = self.bucket.list_objects_v2(Some(&self.credentials));
            list.with_prefix(self.key(start));
            if let Some(token) = token {
                list.with_continuation_token(token);
            }
            let page = self.send(self.client.get(list.sign(SIGNED_FOR))).await?.text().await;
            let page = ListObjectsV2::parse_response(&page.map_err(reqwest::Error::without_url)?);
            let page = page.ok().context("the bucket's listing is unreadable")?;
            names.extend(
                page.contents.iter().filter_map(|object| Some(object.key.strip_prefix(&self.prefix)?.to_owned())),
            );
            token = page.next_continuation_token.filter(|token| !token.is_empty());
            if token.is_none() {
                return Ok(names);
            }
        }
    }

    pub async fn delete(&self, name: &str) -> Result<()> {
        let url = self.bucket.delete_object(Some(&self.credentials), &self.key(name)).sign(SIGNED_FOR);
        self.send(self.client.delete(url)).await.map(drop)
    }

    fn key(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    async fn send(&self, request: RequestBuilder) -> Result<Response> {
        let name = self.bucket.name();
        let response = request.send().await.map_err(|error| {
            anyhow!("the bucket {name} does not answer: {}", anyhow::Error::from(error.without_url()).root_cause())
        })?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let body = response.text().await.unwrap_or_default();
        let code = body.split_once("<Code>").and_then(|(_, rest)| rest.split('<').next()).unwrap_or_default();
        Err(anyhow!("the bucket {name} says {status} {code}"))
    }
}
