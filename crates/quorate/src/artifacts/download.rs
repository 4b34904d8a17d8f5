//! Downloads a release's file and checks it against the published checksum.

use std::error::Error;
use std::fs::File;
use std::net::IpAddr;
use std::time::Duration;

use aws_lc_rs::digest::{Context, SHA256};
use bytes::Bytes;
use quorate_core::finding::Finding;
use reqwest::{Client, Response, StatusCode, Url};
use tokio::io::AsyncWriteExt;

use super::cache;
use super::upstream::Asset;
use crate::progress::Progress;

/// Several times the largest program, so that a wrong URL cannot fill the disk.
pub const MAX_FILE_BYTES: u64 = 1 << 30;
const MAX_CHECKSUMS_BYTES: usize = 1 << 20;

const NETWORK_FIX: &str = "check this machine's network and HTTPS_PROXY, and run the command again; \
                           without access to the releases, set `artifacts.mirror` or `artifacts.directory`";

pub enum Failure {
    NotFound(Finding),
    Other(Finding),
}

impl Failure {
    pub fn into_finding(self) -> Finding {
        let (Self::NotFound(finding) | Self::Other(finding)) = self;
        finding
    }
}

impl From<Finding> for Failure {
    fn from(finding: Finding) -> Self {
        Self::Other(finding)
    }
}

pub struct Downloader<'a> {
    client: Client,
    asset: &'a Asset,
    stall: Duration,
}

impl<'a> Downloader<'a> {
    pub fn new(asset: &'a Asset, stall: Duration) -> Result<Self, Finding> {
        let url = Url::parse(&asset.folder)
            .map_err(|error| failed(asset, &asset.file, error.to_string(), "correct `artifacts.mirror`"))?;
        let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
        let is_local = host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback());
        let is_https = url.scheme() == "https";
        let builder = || {
            let builder = Client::builder().user_agent(concat!("quorate/", env!("CARGO_PKG_VERSION")));
            if is_local { builder.no_proxy() } else { builder }.https_only(is_https)
        };
        let client = builder()
            .build()
            // A plain mirror works on a machine that has no root certificates.
            .or_else(|error| if is_https { Err(error) } else { builder().tls_certs_only([]).build() })
            .map_err(|error| failed(asset, &asset.file, causes(error), "install this machine's CA certificates"))?;
        Ok(Self { client, asset, stall })
    }

    /// Fills `file` with the asset, and returns it only if the checksum agrees.
    pub async fn verified(&self, file: File, progress: &Progress) -> Result<File, Failure> {
        let asset = self.asset;
        progress.wait(format!("asking for {}", asset.shown(&asset.file)));
        let published = self.checksum().await?;

        let mut response = self.get(&asset.file).await?;
        let total = response.content_length().map(|total| format!(" of {}", mebibytes(total))).unwrap_or_default();
        let (mut file, mut digest, mut received) = (tokio::fs::File::from_std(file), Context::new(&SHA256), 0);
        let unwritable = |error| cache::unwritable(&asset.title, &error);
        while let Some(chunk) = self.chunk(&mut response, &asset.file).await? {
            received += chunk.len() as u64;
            if received > MAX_FILE_BYTES {
                return Err(
                    failed(asset, &asset.file, "it is larger than 1 GiB", "check what the mirror serves").into()
                );
            }
            digest.update(&chunk);
            file.write_all(&chunk).await.map_err(unwritable)?;
            progress.wait(format!("downloading {}: {}{total} MiB", asset.title, mebibytes(received)));
        }
        file.flush().await.map_err(unwritable)?;

        let actual = hex::encode(digest.finish());
        if actual != published {
            let message = format!("the download of {} does not match its published checksum", asset.title);
            let fix = "it was thrown away; if it happens again, the mirror or a proxy is serving another file";
            let finding = Finding::error("checksum-mismatch", message, fix)
                .detail(format!("{} has SHA-256 {actual}", asset.shown(&asset.file)))
                .detail(format!("{} says {published}", asset.shown(&asset.checksums)));
            return Err(finding.into());
        }
        Ok(file.into_std().await)
    }

    async fn checksum(&self) -> Result<String, Failure> {
        let name = &self.asset.checksums;
        let (mut response, mut list) = (self.get(name).await?, Vec::new());
        while list.len() < MAX_CHECKSUMS_BYTES
            && let Some(chunk) = self.chunk(&mut response, name).await?
        {
            list.extend_from_slice(&chunk);
        }
        self.asset.checksum_in(&String::from_utf8_lossy(&list)).ok_or_else(|| {
            let cause = format!("it has no SHA-256 for {}", self.asset.file);
            failed(self.asset, name, cause, "check that no proxy or mirror answers with a page of its own").into()
        })
    }

    async fn get(&self, name: &str) -> Result<Response, Failure> {
        let response = self.watch(name, self.client.get(format!("{}/{name}", self.asset.folder)).send()).await?;
        let refused = |fix: &str| failed(self.asset, name, format!("the server answered {}", response.status()), fix);
        match response.status() {
            StatusCode::OK => Ok(response),
            StatusCode::NOT_FOUND => Err(Failure::NotFound(refused(&format!(
                "check that `{}` names a release that exists, and that any mirror has this file",
                self.asset.field
            )))),
            _ => Err(refused(NETWORK_FIX).into()),
        }
    }

    async fn chunk(&self, response: &mut Response, name: &str) -> Result<Option<Bytes>, Finding> {
        self.watch(name, response.chunk()).await
    }

    async fn watch<T>(&self, name: &str, step: impl Future<Output = reqwest::Result<T>>) -> Result<T, Finding> {
        let stalled = |_| format!("nothing arrived for {} s", self.stall.as_secs());
        let result = tokio::time::timeout(self.stall, step).await.map_err(stalled);
        result.and_then(|result| result.map_err(causes)).map_err(|cause| failed(self.asset, name, cause, NETWORK_FIX))
    }
}

fn failed(asset: &Asset, name: &str, cause: impl Into<String>, fix: &str) -> Finding {
    let detail = format!("{}: {}", asset.shown(name), cause.into());
    Finding::error("download-failed", format!("cannot download {}", asset.title), fix).detail(detail)
}

/// The URL is left out, since a redirect's is long and signed.
fn causes(error: reqwest::Error) -> String {
    let error: &dyn Error = &error.without_url();
    std::iter::successors(Some(error), |&error| error.source()).map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

fn mebibytes(bytes: u64) -> String {
    format!("{:.1}", bytes as f64 / f64::from(1 << 20))
}
