//! What stock kubeadm's preflight says of a host.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::e2e::kubeadm::Kubeadm;
use crate::lab::Host;

/// Off the PATH, where Quorate would take it for another installation.
const FOLDER: &str = "/opt/preflight";

pub fn install(kubeadm: &Kubeadm, host: Host) -> Result<()> {
    kubeadm.put_programs(host, FOLDER, &[kubeadm.lab.kubernetes_program(kubeadm.version, "kubeadm")])
}

/// The checks that fail, as in `ERROR Port-6443`, when kubeadm is given the settings of Quorate's `file`.
pub fn complaints(kubeadm: &Kubeadm, host: Host, file: &Value) -> Result<BTreeSet<String>> {
    const API: &str = "kubeadm.k8s.io/v1beta4";
    let entry = file["hosts"].as_array().into_iter().flatten().find(|entry| entry["name"] == host.name());
    let address = entry.map(|entry| &entry["address"]);
    let mut kubelet = file["kubelet"]["config"].clone();
    (kubelet["apiVersion"], kubelet["kind"]) = (json!("kubelet.config.k8s.io/v1beta1"), json!("KubeletConfiguration"));
    let endpoint = match file["endpoint"]["host"].as_str() {
        Some(host) => format!("{host}:{}", file["endpoint"]["port"]),
        None => file["endpoint"]["virtualIp"]["address"].as_str().unwrap_or_default().to_owned(),
    };
    let range = |field: &str, usual| file["network"][field].as_str().unwrap_or(usual);
    let documents = [
        json!({"apiVersion": API, "kind": "InitConfiguration", "localAPIEndpoint": {"advertiseAddress": address}}),
        json!({
            "apiVersion": API,
            "kind": "ClusterConfiguration",
            "kubernetesVersion": format!("v{}", kubeadm.version),
            "controlPlaneEndpoint": endpoint,
            "networking": {"podSubnet": range("pods", "10.244.0.0/16"), "serviceSubnet": range("services", "10.96.0.0/12")},
        }),
        kubelet,
    ];
    kubeadm.put(
        host,
        &format!("{FOLDER}/config.yaml"),
        &documents.map(|document| format!("---\n{document}\n")).concat(),
    )?;
    // With a login's environment. It always fails, for want of a kubelet, and so never gets to pull images.
    let script = format!(
        "set -a; [ ! -e /etc/environment ] || . /etc/environment
         {FOLDER}/kubeadm init phase preflight --config {FOLDER}/config.yaml 2>&1 || true"
    );
    let said = kubeadm.lab.sh(host, &script)?;
    ensure!(said.contains("Running pre-flight checks"), "kubeadm on {host} checked nothing: {said}");
    let tag = |line: &str| Some(line.trim().strip_prefix('[')?.split_once("]:")?.0.to_owned());
    Ok(said.lines().filter_map(tag).collect())
}
