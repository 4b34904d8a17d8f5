//! A client that writes throughout a scenario, and afterwards looks for every write that was acknowledged.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::etcd;
use super::kubectl::Kubectl;
use super::world::World;
use crate::lab::{Host, Lab, write_file};
use crate::process::eventually;

/// `lab` in base64. Eight more digits keep it valid, so keys need no encoding.
const ETCD_PREFIX: &str = "bGFi";
/// Shared by all writers, so that no name is ever written twice.
static NEXT_WRITE: AtomicU32 = AtomicU32::new(0);

#[derive(Clone, Copy, PartialEq)]
enum Target {
    /// ConfigMaps, ten a second.
    Api,
    /// Keys, as fast as etcd takes them.
    Etcd,
}

/// Sends writes through curl, which keeps one connection for a whole batch.
#[derive(Clone)]
struct Client {
    lab: Lab,
    target: Target,
    /// The CA, the certificate and the key.
    credentials: [PathBuf; 3],
}

impl Client {
    fn etcd(world: &World, host: Host) -> Result<Self> {
        let read = |path| world.lab.sh(host, &format!("cat {path}"));
        Self::new(world, Target::Etcd, "etcd", [read(etcd::CA)?, read(etcd::CERTIFICATE)?, read(etcd::KEY)?])
    }

    fn api(world: &World, kubectl: &Kubectl) -> Result<Self> {
        let pems = [
            kubectl.pem("/clusters/0/cluster/certificate-authority-data")?,
            kubectl.pem("/users/0/user/client-certificate-data")?,
            kubectl.pem("/users/0/user/client-key-data")?,
        ];
        Self::new(world, Target::Api, "api", pems)
    }

    fn new(world: &World, target: Target, name: &str, pems: [String; 3]) -> Result<Self> {
        let credentials = ["ca", "crt", "key"].map(|part| world.path(format!("{name}-client.{part}")));
        credentials.iter().zip(pems).try_for_each(|(path, pem)| write_file(path, pem))?;
        Ok(Self { lab: world.lab.clone(), target, credentials })
    }

    /// Sends `count` writes, until one fails. Returns whether all were acknowledged.
    fn send(&self, host: Host, count: u32, mut acknowledged: impl FnMut(&str)) -> Result<bool> {
        let first = NEXT_WRITE.fetch_add(count, Ordering::Relaxed);
        let requests: Vec<_> = (first..first + count).map(|number| self.request(host, number)).collect();
        let mut curl = self.lab.operator();
        curl.args(["curl", "--disable", "--silent", "--fail-early", "--config", "-"]);
        if self.target == Target::Api {
            curl.args(["--rate", "10/s"]);
        }
        let mut curl = curl.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn()?;
        curl.stdin.take().context("no standard input")?.write_all(requests.join("next\n").as_bytes())?;
        for line in BufReader::new(curl.stderr.take().context("no standard error")?).lines() {
            if let Some(("200" | "201", name)) = line?.split_once(' ') {
                acknowledged(name);
            }
        }
        Ok(curl.wait()?.success())
    }

    fn request(&self, host: Host, number: u32) -> String {
        let (name, port_and_path, body) = match self.target {
            Target::Api => {
                let name = format!("write-{number}");
                let body = json!({"metadata": {"name": name}});
                (name, "6443/api/v1/namespaces/default/configmaps", body)
            }
            Target::Etcd => {
                let name = format!("{ETCD_PREFIX}{number:08}");
                let body = json!({"key": name});
                (name, "2379/v3/kv/put", body)
            }
        };
        let [ca, certificate, key] = self.credentials.each_ref().map(|path| path.display());
        // Standard error is not buffered, so each acknowledgement is seen when it comes.
        format!(
            "url = https://{}:{port_and_path}\ncacert = {ca}\ncert = {certificate}\nkey = {key}\n\
             header = Content-Type:application/json\ndata = {body}\nfail\nconnect-timeout = 1\nmax-time = 3\n\
             write-out = \"%{{stderr}}%{{http_code}} {name}\\n\"\n",
            host.lan()
        )
    }
}

#[derive(Default)]
struct Log {
    acknowledged: Mutex<Vec<(String, Instant)>>,
    stop: AtomicBool,
}

impl Log {
    fn entries(&self) -> std::sync::MutexGuard<'_, Vec<(String, Instant)>> {
        self.acknowledged.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub struct Writer {
    /// Where API writes are read back. Without it, they went to etcd.
    kubectl: Option<Kubectl>,
    log: Arc<Log>,
    threads: Vec<JoinHandle<Result<()>>>,
}

impl Writer {
    /// Writes through the Kubernetes API, moving on to the next of `hosts` after a failure.
    pub fn api(world: &World, kubectl: &Kubectl, hosts: &[Host]) -> Result<Self> {
        Self::start(Client::api(world, kubectl)?, Some(kubectl.clone()), hosts, 1, 20)
    }

    /// Floods one etcd member, so that writes are in flight whenever a fault lands.
    pub fn etcd(world: &World, host: Host) -> Result<Self> {
        Self::start(Client::etcd(world, host)?, None, &[host], 4, 100)
    }

    fn start(client: Client, kubectl: Option<Kubectl>, hosts: &[Host], threads: usize, batch: u32) -> Result<Self> {
        let log = Arc::new(Log::default());
        let spawn = |_| {
            let (client, log, mut hosts) = (client.clone(), log.clone(), hosts.to_vec());
            std::thread::spawn(move || {
                while !log.stop.load(Ordering::Relaxed) {
                    if !client.send(hosts[0], batch, |name| log.entries().push((name.into(), Instant::now())))? {
                        hosts.rotate_left(1);
                        std::thread::sleep(Duration::from_millis(200));
                    }
                }
                Ok(())
            })
        };
        let writer = Self { kubectl, threads: (0..threads).map(spawn).collect(), log };
        writer.await_writes(30)?;
        Ok(writer)
    }

    /// Waits until writes that began after now have been acknowledged.
    pub fn await_writes(&self, seconds: u64) -> Result<()> {
        let wanted = self.log.entries().len() + self.threads.len() + 2;
        eventually("writes to be acknowledged", seconds, || {
            ensure!(self.log.entries().len() >= wanted, "the cluster takes none");
            Ok(())
        })
    }

    pub fn stop(&mut self) -> Result<()> {
        self.log.stop.store(true, Ordering::Relaxed);
        self.threads
            .drain(..)
            .try_for_each(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    }

    /// Stops writing, and looks on `host` for everything that was acknowledged.
    pub fn verify(mut self, world: &World, host: Host) -> Result<()> {
        world.say("every acknowledged write is there");
        self.stop()?;
        let stored: BTreeSet<String> = eventually("the writes to be read back", 60, || match &self.kubectl {
            Some(kubectl) => Ok(kubectl.via(host).list("configmaps --chunk-size=0")?.into_keys().collect()),
            None => {
                let reply = world.etcd(host).etcdctl("get lab --prefix --keys-only --write-out=json")?;
                let reply: Value = serde_json::from_str(&reply)?;
                let pairs = reply["kvs"].as_array().into_iter().flatten();
                Ok(pairs.filter_map(|pair| pair["key"].as_str().map(Into::into)).collect())
            }
        })?;
        let log = self.log.entries();
        let lost: Vec<_> = log.iter().map(|(name, _)| name).filter(|name| !stored.contains(*name)).collect();
        let some = &lost[..lost.len().min(5)];
        ensure!(lost.is_empty(), "{} of {} acknowledged writes are lost, such as {some:?}", lost.len(), log.len());
        let pause = log.windows(2).map(|pair| pair[1].1 - pair[0].1).max().unwrap_or_default();
        world.figure(format!("{} writes, none lost, longest pause {:.1} s", log.len(), pause.as_secs_f64()));
        Ok(())
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.log.stop.store(true, Ordering::Relaxed);
        // The next scenario's hosts have the same addresses.
        for thread in self.threads.drain(..) {
            thread.join().ok();
        }
    }
}
