//! Looking at a cluster through its API, as its users do.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::lab::{Host, Lab};
use crate::process::{Run, cmd, eventually};

#[derive(Clone)]
pub struct Kubectl {
    lab: Lab,
    program: PathBuf,
    kubeconfig: PathBuf,
    server: Option<Host>,
}

impl Kubectl {
    pub fn new(lab: &Lab, version: &str, kubeconfig: PathBuf) -> Self {
        Self { lab: lab.clone(), program: lab.kubernetes_program(version, "kubectl"), kubeconfig, server: None }
    }

    /// The same client, talking to this control plane and not to the kubeconfig's.
    pub fn via(&self, host: Host) -> Self {
        Self { server: Some(host), ..self.clone() }
    }

    /// kubectl with these space-separated arguments.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = self.lab.operator();
        command.args(["timeout", "20"]).arg(&self.program).arg("--kubeconfig").arg(&self.kubeconfig);
        command.arg("--cache-dir").arg(self.kubeconfig.with_file_name("kubectl-cache"));
        command.args(self.server.map(|host| format!("--server=https://{}:6443", host.lan())));
        command.args(arguments.split(' '));
        command
    }

    pub fn get(&self, what: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.command(&format!("get --output=json --request-timeout=5s {what}")).text()?)?)
    }

    /// Objects by name.
    pub fn list(&self, what: &str) -> Result<BTreeMap<String, Value>> {
        let list = self.get(what)?;
        let named = |item: &Value| Some((item["metadata"]["name"].as_str()?.to_owned(), item.clone()));
        Ok(list["items"].as_array().context("kubectl printed no list")?.iter().filter_map(named).collect())
    }

    /// The PEM text behind a `-data` field of the kubeconfig, such as `/users/0/user/client-key-data`.
    pub fn pem(&self, pointer: &str) -> Result<String> {
        let config: Value = serde_json::from_str(&self.command("config view --raw --output=json").text()?)?;
        let data = config.pointer(pointer).and_then(Value::as_str).with_context(|| format!("no {pointer}"))?;
        cmd!("base64", "--decode").feed(data.as_bytes())
    }

    /// The Nodes are exactly these, and Ready, right now.
    pub fn has_ready_nodes(&self, hosts: &[Host]) -> Result<()> {
        let nodes = self.list("nodes")?;
        ensure!(nodes.len() == hosts.len(), "wanted {} nodes, not {:?}", hosts.len(), nodes.keys());
        self.are_ready(hosts)
    }

    pub fn are_ready(&self, hosts: &[Host]) -> Result<()> {
        let nodes = self.list("nodes")?;
        for host in hosts {
            let node = nodes.get(&host.name()).with_context(|| format!("{host} is no node"))?;
            let mut conditions = node["status"]["conditions"].as_array().into_iter().flatten();
            let ready = conditions.find(|condition| condition["type"] == "Ready").unwrap_or(&Value::Null);
            ensure!(ready["status"] == "True", "{host} is not Ready: {ready}");
        }
        Ok(())
    }

    /// Waits for a new heartbeat from each kubelet. A dead node stays Ready for most of a minute, so that alone shows little.
    pub fn await_heartbeats(&self, hosts: &[Host], seconds: u64) -> Result<()> {
        let leases = || self.list("leases --namespace=kube-node-lease");
        let before = eventually("the API to answer", seconds, leases)?;
        eventually("every kubelet's heartbeat", seconds, || {
            let now = leases()?;
            for name in hosts.iter().map(|host| host.name()) {
                let renewed = |all: &BTreeMap<String, Value>| Some(all.get(&name)?["spec"]["renewTime"].clone());
                ensure!(renewed(&now) != renewed(&before), "{name} has not renewed its lease");
            }
            Ok(())
        })
    }

    /// Waits until the cluster takes a write.
    pub fn await_writable(&self, seconds: u64) -> Result<()> {
        eventually("the API to take a write", seconds, || {
            self.command(&format!("create configmap writable-{} --request-timeout=3s", fastrand::u64(..))).run()
        })
    }
}
