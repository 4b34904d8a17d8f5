//! A download that goes on where it broke off, in this run or the next.

use std::error::Error;
use std::fs::{self, File};
use std::io::{self, Seek, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use quorate_model::base::{Code, Finding};
use quorate_shared::digest::sha256_of_stream;
use reqwest::{Response, StatusCode};

use super::{blocking, cache};
use crate::output::progress::Progress;

/// How long a server may send nothing. A download that moves may take any time.
pub const STALL: Duration = Duration::from_secs(60);

pub struct Wanted<'a> {
    pub title: &'a str,
    pub sha256: &'a str,
    pub most_bytes: u64,
    pub stall: Duration,
    pub progress: &'a Progress,
}

pub enum Fault<E> {
    /// The request's own.
    Refused(E),
    BrokeOff(String),
    TooLarge,
    /// With the SHA-256 of what came.
    Mismatch(String),
    Unwritable(Finding),
}

pub struct Partial {
    file: File,
    /// `None` while another run has that file. This one then leaves nothing behind.
    path: Option<PathBuf>,
}

impl Partial {
    pub fn open(folder: &Path, name: &str) -> Result<Self, Finding> {
        let path = folder.join(format!("{name}.partial"));
        let open = || {
            fs::create_dir_all(folder)?;
            let file = File::options().read(true).append(true).create(true).open(&path)?;
            Ok(match file.try_lock() {
                Ok(()) => Self { file, path: Some(path.clone()) },
                Err(_) => Self { file: tempfile::tempfile_in(folder)?, path: None },
            })
        };
        open().map_err(|error| cache::unwritable(&folder.display().to_string(), &error))
    }

    /// Gives the whole file, from its start, only if its checksum agrees. `ask` requests it from an offset.
    pub async fn complete<E>(
        &self,
        wanted: &Wanted<'_>,
        ask: impl AsyncFn(u64) -> Result<Response, E>,
    ) -> Result<File, Fault<E>> {
        let unwritable = |error| Fault::Unwritable(cache::unwritable(wanted.title, &error));
        let mut furthest = self.length();
        // What an earlier run left may be of another file.
        let mut may_start_over = furthest > 0;
        loop {
            let response = ask(self.length()).await.map_err(Fault::Refused)?;
            match self.receive(response, wanted).await {
                Err(Fault::BrokeOff(_)) if self.length() > furthest => furthest = self.length(),
                Err(fault) => return Err(fault),
                Ok(()) => {
                    let file = self.rewound().map_err(unwritable)?;
                    let actual = blocking(|| sha256_of_stream(file)).await.map_err(unwritable)?;
                    if actual == wanted.sha256 {
                        return self.rewound().map_err(unwritable);
                    }
                    self.empty().map_err(unwritable)?;
                    if !std::mem::take(&mut may_start_over) {
                        return Err(Fault::Mismatch(actual));
                    }
                    furthest = 0;
                }
            }
        }
    }

    async fn receive<E>(&self, mut response: Response, wanted: &Wanted<'_>) -> Result<(), Fault<E>> {
        let unwritable = |error| Fault::Unwritable(cache::unwritable(wanted.title, &error));
        match response.status() {
            StatusCode::RANGE_NOT_SATISFIABLE => return Ok(()),
            StatusCode::PARTIAL_CONTENT => {}
            _ => self.empty().map_err(unwritable)?,
        }
        let mut received = self.length();
        let total = response.content_length().map(|rest| format!(" of {}", mebibytes(received.saturating_add(rest))));
        let total = total.unwrap_or_default();
        while let Some(chunk) = in_time(wanted.stall, response.chunk()).await.map_err(Fault::BrokeOff)? {
            received += chunk.len() as u64;
            if received > wanted.most_bytes {
                self.empty().map_err(unwritable)?;
                return Err(Fault::TooLarge);
            }
            (&self.file).write_all(&chunk).map_err(unwritable)?;
            wanted.progress.wait(format!("downloading {}: {}{total} MiB", wanted.title, mebibytes(received)));
        }
        Ok(())
    }

    /// Once its contents are in their place.
    pub fn discard(self) {
        // It only wastes space if it stays.
        self.empty().ok();
    }

    fn length(&self) -> u64 {
        self.file.metadata().map_or(0, |metadata| metadata.len())
    }

    fn empty(&self) -> io::Result<()> {
        self.file.set_len(0).and_then(|()| (&self.file).rewind())
    }

    fn rewound(&self) -> io::Result<File> {
        (&self.file).rewind().and_then(|()| self.file.try_clone())
    }
}

impl Drop for Partial {
    fn drop(&mut self) {
        if let Some(path) = self.path.as_ref().filter(|_| self.length() == 0) {
            fs::remove_file(path).ok();
        }
    }
}

/// The error leaves the URL out, since a redirect's is long and signed.
pub async fn in_time<T>(stall: Duration, step: impl Future<Output = reqwest::Result<T>>) -> Result<T, String> {
    let result = tokio::time::timeout(stall, step).await;
    result.map_err(|_| format!("nothing arrived for {} s", stall.as_secs()))?.map_err(causes)
}

pub fn causes(error: reqwest::Error) -> String {
    let error: &dyn Error = &error.without_url();
    std::iter::successors(Some(error), |&error| error.source()).map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

/// At most `most_bytes` of a small answer, and a little more if it is longer.
pub async fn small_body(mut response: Response, most_bytes: usize, stall: Duration) -> Result<Vec<u8>, String> {
    let mut body = Vec::new();
    while body.len() <= most_bytes
        && let Some(chunk) = in_time(stall, response.chunk()).await?
    {
        body.extend_from_slice(&chunk);
    }
    Ok(body)
}

pub fn mismatch(title: &str) -> Finding {
    let message = format!("the download of {title} does not match its published checksum");
    let fix = "it was thrown away; if it happens again, the mirror or a proxy is serving another file";
    Code::ChecksumMismatch.error(message, fix)
}

fn mebibytes(bytes: u64) -> String {
    format!("{:.1}", bytes as f64 / f64::from(1 << 20))
}
