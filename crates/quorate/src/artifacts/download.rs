//! Downloads a release's file and checks it against the published checksum.

use std::fs::File;
use std::time::Duration;

use quorate_model::base::{Code, Finding, names};
use reqwest::header::RANGE;
use reqwest::{Client, Response, StatusCode, Url};

use quorate_shared::http;

use super::partial::{self, Fault, Partial, Wanted, causes};
use super::upstream::Asset;
use crate::output::progress::Progress;

/// Several times the largest program, so that a wrong URL cannot fill the disk.
pub const MAX_FILE_BYTES: u64 = 1 << 30;
const MAX_CHECKSUMS_BYTES: usize = 1 << 20;

const NETWORK_FIX: &str = "check this machine's network and HTTPS_PROXY, and run the command again; \
                           without access to the releases, set `artifacts.mirror` or `artifacts.directory`";

pub enum Failure {
    NotFound(Finding),
    Other(Finding),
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
        let is_local = url.host_str().is_some_and(names::is_loopback);
        let is_https = url.scheme() == "https";
        let builder = || {
            let builder = http::client();
            if is_local { builder.no_proxy() } else { builder }.https_only(is_https)
        };
        let client = builder()
            .build()
            // A plain mirror works on a machine that has no root certificates.
            .or_else(|error| if is_https { Err(error) } else { builder().tls_certs_only([]).build() })
            .map_err(|error| failed(asset, &asset.file, causes(error), "install this machine's CA certificates"))?;
        Ok(Self { client, asset, stall })
    }

    /// Gives the asset only if its checksum agrees.
    pub async fn verified(&self, partial: &Partial, progress: &Progress) -> Result<File, Failure> {
        let (asset, stall) = (self.asset, self.stall);
        progress.wait(format!("asking for {}", asset.shown(&asset.file)));
        let (published, source) = match asset.pinned() {
            Some(pinned) => (pinned.to_owned(), "Quorate's own list".to_owned()),
            None => (self.checksum().await?, asset.shown(&asset.checksums)),
        };
        let wanted = Wanted { title: &asset.title, sha256: &published, most_bytes: MAX_FILE_BYTES, stall, progress };
        let file = partial.complete(&wanted, async |offset| self.get(&asset.file, offset).await).await;
        file.map_err(|fault| match fault {
            Fault::Refused(failure) => failure,
            Fault::Unwritable(finding) => finding.into(),
            Fault::BrokeOff(cause) => failed(asset, &asset.file, cause, NETWORK_FIX).into(),
            Fault::TooLarge => {
                failed(asset, &asset.file, "it is larger than 1 GiB", "check what the mirror serves").into()
            }
            Fault::Mismatch(actual) => partial::mismatch(&asset.title)
                .detail(format!("{} has SHA-256 {actual}", asset.shown(&asset.file)))
                .detail(format!("{source} says {published}"))
                .into(),
        })
    }

    async fn checksum(&self) -> Result<String, Failure> {
        let name = &self.asset.checksums;
        let list = partial::small_body(self.get(name, 0).await?, MAX_CHECKSUMS_BYTES, self.stall).await;
        let list = list.map_err(|cause| failed(self.asset, name, cause, NETWORK_FIX))?;
        self.asset.checksum_in(&String::from_utf8_lossy(&list)).ok_or_else(|| {
            let cause = format!("it has no SHA-256 for {}", self.asset.file);
            failed(self.asset, name, cause, "check that no proxy or mirror answers with a page of its own").into()
        })
    }

    async fn get(&self, name: &str, offset: u64) -> Result<Response, Failure> {
        let ask = || {
            let request = self.client.get(format!("{}/{name}", self.asset.folder));
            let request = if offset > 0 { request.header(RANGE, format!("bytes={offset}-")) } else { request };
            partial::in_time(self.stall, http::send(request))
        };
        let response = http::patiently(ask).await;
        let response = response.map_err(|cause| failed(self.asset, name, cause, NETWORK_FIX))?;
        let refused = |fix: &str| failed(self.asset, name, format!("the server answered {}", response.status()), fix);
        match response.status() {
            StatusCode::OK => Ok(response),
            StatusCode::PARTIAL_CONTENT | StatusCode::RANGE_NOT_SATISFIABLE if offset > 0 => Ok(response),
            StatusCode::NOT_FOUND => Err(Failure::NotFound(refused(&format!(
                "check that `{}` names a release that exists, and that any mirror has this file",
                self.asset.field
            )))),
            _ => Err(refused(NETWORK_FIX).into()),
        }
    }
}

fn failed(asset: &Asset, name: &str, cause: impl Into<String>, fix: &str) -> Finding {
    let detail = format!("{}: {}", asset.shown(name), cause.into());
    Code::DownloadFailed.error(format!("cannot download {}", asset.title), fix).detail(detail)
}
