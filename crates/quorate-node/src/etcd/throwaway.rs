//! Restores a snapshot into an etcd that nobody else can reach, and looks into it.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use quorate_model::base::layout::STATE_DIR;
use quorate_model::base::{Program, Secret};
use quorate_model::rpc::Census;
use quorate_shared::backup::secrets::SAMPLE;
use quorate_shared::command;
use tonic::transport::Endpoint;

use super::client::Client;
use super::kv::{Found, Range};
use crate::sys::disk::unless_absent;
use crate::sys::state::HostState;

const ANSWER_WITHIN: Duration = Duration::from_secs(600);
/// Beside two copies of the database: its log.
pub const LOG_BYTES: u64 = 128 << 20;

/// A private folder, which goes with all in it.
pub struct Workshop(PathBuf);

impl Drop for Workshop {
    fn drop(&mut self) {
        fs::remove_dir_all(&self.0).ok();
    }
}

fn uploads(state: &HostState) -> PathBuf {
    state.path(STATE_DIR).join("throwaway-uploaded")
}

/// Where an upload goes. The snapshot comes first.
pub fn prepare_for(state: &HostState, program: Option<Program>) -> Result<PathBuf> {
    match program {
        Some(program) => Ok(uploads(state).join(program.file_name())),
        None => Ok(make(uploads(state))?.join("snapshot")),
    }
}

fn make(folder: PathBuf) -> Result<PathBuf> {
    unless_absent(fs::remove_dir_all(&folder))?;
    DirBuilder::new().mode(0o700).create(&folder)?;
    Ok(folder)
}

impl Workshop {
    pub fn uploaded(state: &HostState) -> Self {
        Self(uploads(state))
    }

    /// `None` unless the host has the programs.
    pub fn with_own_programs(state: &HostState) -> Result<Option<Self>> {
        let programs =
            [Program::Etcd, Program::Etcdutl].map(|program| (state.path(&program.host_path()), program.file_name()));
        if !programs.iter().all(|(path, _)| path.exists()) {
            return Ok(None);
        }
        let workshop = Self(make(state.path(STATE_DIR).join("throwaway"))?);
        programs.iter().try_for_each(|(path, name)| symlink(path, workshop.0.join(name)))?;
        Ok(Some(workshop))
    }

    pub fn snapshot(&self) -> PathBuf {
        self.0.join("snapshot")
    }

    pub async fn read(self) -> Result<Census> {
        let program = |name: &str| {
            let mut command = command::new(&self.0.join(name).display().to_string());
            command.current_dir(&self.0);
            command
        };
        let restored = program("etcdutl")
            .args(["snapshot", "restore", "snapshot", "--data-dir=data"])
            .output()
            .await
            .context("cannot run etcdutl")?;
        ensure!(
            restored.status.success(),
            "etcdutl cannot restore it: {}",
            String::from_utf8_lossy(&restored.stderr).lines().next_back().unwrap_or_default()
        );
        // Under another name, nothing takes it for the host's member.
        fs::rename(self.0.join("etcd"), self.0.join("throwaway"))?;
        let mut server = program("throwaway");
        server.args([
            "--data-dir=data",
            "--quota-backend-bytes=-1",
            "--unsafe-no-fsync",
            "--heartbeat-interval=10",
            "--election-timeout=100",
        ]);
        server.args([
            "--listen-client-urls=unix://client:0",
            "--advertise-client-urls=unix://client:0",
            "--listen-peer-urls=unix://peer:0",
        ]);
        server
            .args(["--enable-grpc-gateway=false", "--log-level=error"])
            .stdout(Stdio::null())
            .stderr(fs::File::create(self.0.join("log"))?);
        let mut server = server.spawn().context("cannot run etcd")?;
        // It would inherit the daemon's shelter from the OOM killer.
        server.id().map(|id| fs::write(format!("/proc/{id}/oom_score_adj"), "1000"));
        let client = Client {
            channel: Endpoint::from_shared(format!("unix://{}", self.0.join("client:0").display()))?.connect_lazy(),
        };
        let look = async {
            while client.read_through_quorum(ANSWER_WITHIN).await.is_err() {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
            let first = async |prefix: &str| {
                let range = Range {
                    key: prefix.into(),
                    end: [prefix.as_bytes(), &[u8::MAX]].concat(),
                    limit: 1,
                    ..Range::default()
                };
                client.call::<_, Found>("/etcdserverpb.KV/Range", range, ANSWER_WITHIN).await
            };
            let (objects, secrets) = (first("/registry/").await?.count, first("/registry/secrets/").await?);
            let sample = secrets
                .entries
                .first()
                .map(|entry| Secret::new(BASE64_STANDARD.encode(&entry.value[..entry.value.len().min(SAMPLE)])));
            Ok(Census { objects, secrets: secrets.count, sample })
        };
        let census = tokio::select! {
            census = tokio::time::timeout(ANSWER_WITHIN, look) => census.context("etcd does not serve it").flatten(),
            _ = server.wait() => {
                let said = fs::read_to_string(self.0.join("log")).unwrap_or_default();
                bail!("etcd does not start with it: {:.300}", said.lines().next().unwrap_or_default())
            }
        };
        server.kill().await?;
        census
    }
}
