//! Asking etcd itself, so that no scenario has to take Quorate's word.

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::Value;

use crate::lab::{Host, Lab};
use crate::process::eventually;

pub const CA: &str = "/etc/kubernetes/pki/etcd/ca.crt";
pub const CERTIFICATE: &str = "/etc/kubernetes/pki/etcd/healthcheck-client.crt";
pub const KEY: &str = "/etc/kubernetes/pki/etcd/healthcheck-client.key";

pub struct Etcd<'a> {
    pub lab: &'a Lab,
    pub host: Host,
}

#[derive(Debug, Deserialize, PartialEq)]
pub struct Member {
    #[serde(rename = "ID")]
    pub id: u64,
    /// Empty until the member has started.
    #[serde(default)]
    pub name: String,
    #[serde(rename = "peerURLs")]
    pub peer_urls: Vec<String>,
    #[serde(default, rename = "isLearner")]
    pub is_learner: bool,
}

impl Member {
    /// kubespray numbers its members.
    fn is_on(&self, host: Host) -> bool {
        let peer_url = format!("https://{}:2380", host.lan());
        self.name == host.name() || (self.name.starts_with("etcd") && self.peer_urls.contains(&peer_url))
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    pub header: Header,
    #[serde(default)]
    pub leader: u64,
    pub db_size: u64,
    pub db_size_in_use: u64,
}

#[derive(Deserialize)]
pub struct Header {
    pub cluster_id: u64,
    pub revision: u64,
}

impl Etcd<'_> {
    pub fn etcdctl(&self, arguments: &str) -> Result<String> {
        let tls = format!("--endpoints=https://127.0.0.1:2379 --cacert={CA} --cert={CERTIFICATE} --key={KEY}");
        // kubespray's file tells etcdctl the same.
        let choose = format!("if [ -f /etc/etcd.env ]; then set -a; . /etc/etcd.env; else tls='{tls}'; fi");
        self.lab.sh(self.host, &format!("{choose}; etcdctl $tls {arguments}"))
    }

    fn ask(&self, arguments: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.etcdctl(&format!("{arguments} --write-out=json"))?)?)
    }

    pub fn members(&self) -> Result<Vec<Member>> {
        Ok(Vec::deserialize(&self.ask("member list")?["members"])?)
    }

    pub fn id_of(&self, host: Host) -> Result<u64> {
        let member = self.members()?.into_iter().find(|member| member.is_on(host));
        Ok(member.with_context(|| format!("{host} is no member"))?.id)
    }

    pub fn status(&self) -> Result<Status> {
        Ok(Status::deserialize(&self.ask("endpoint status")?[0]["Status"])?)
    }

    pub fn leader(&self) -> Result<Host> {
        eventually("a leader", 20, || {
            let id = self.status()?.leader;
            let leader = self.members()?.into_iter().find(|member| member.id == id).context("there is none")?;
            leader.name.parse().map_err(anyhow::Error::msg)
        })
    }

    /// The members are exactly these hosts, and all vote.
    pub fn has_voters(&self, hosts: &[Host]) -> Result<()> {
        let members = self.members()?;
        let votes = |host: &Host| members.iter().any(|member| member.is_on(*host) && !member.is_learner);
        let wanted: Vec<_> = hosts.iter().map(|host| host.name()).collect();
        ensure!(
            members.len() == hosts.len() && hosts.iter().all(votes),
            "wanted the voters {wanted:?}, not {members:?}"
        );
        Ok(())
    }

    /// Adds a member that never starts, as a failed run of another tool leaves behind.
    pub fn add_ghost(&self, host: Host, as_learner: bool) -> Result<()> {
        let add = format!("member add {host} --peer-urls=https://{}:2380 --learner={as_learner}", host.lan());
        // etcd refuses for five seconds after a member has connected.
        eventually("etcd to accept a member", 20, || self.etcdctl(&add)).map(drop)
    }
}
