//! Brings the control plane's pods back once etcd serves again, without sitting out the kubelet's back-off.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use quorate_model::base::{Service, StaticPod};
use quorate_model::observed::{Manifest, NamedFile};
use quorate_model::rpc::{ApiState, ReviveApi};
use quorate_shared::command;
use reqwest::{Client, StatusCode};

use crate::sys::state::HostState;
use crate::sys::systemd::systemctl;
use crate::sys::{installed, processes, systemd};

pub async fn api(state: Arc<HostState>, request: ReviveApi) -> Result<ApiState> {
    let installation = installed::files(&state);
    let Some(server) = installation.api_server() else { return Ok(ApiState::Absent) };
    if request != ReviveApi::Look {
        state.require_lock()?;
        let scheduler = installation.control_plane.get(&StaticPod::Scheduler);
        let hung = match (request, scheduler) {
            (ReviveApi::RestartServer, _) => process(&state, server),
            (ReviveApi::RestartScheduler, Some(own))
                if readiness(StaticPod::Scheduler, own).await? == Some(StatusCode::INTERNAL_SERVER_ERROR) =>
            {
                process(&state, own)
            }
            _ => None,
        };
        // An API server would spend a minute on a graceful end that needs etcd.
        hung.map(|pid| kill(pid, Signal::SIGKILL));
        if hung.is_some() || installation.control_plane.values().any(|pod| process(&state, pod).is_none()) {
            restart_kubelet(&state).await?;
        }
    }
    Ok(match process(&state, server) {
        _ if is_ready(server).await? => ApiState::Ready,
        Some(pid) => ApiState::Unready { process: pid.as_raw() },
        None => ApiState::Stopped { faults: missing_files(&state) },
    })
}

/// A kubelet tells the API of a static pod before it starts it, and a server without etcd leaves that call hanging.
pub async fn end_unready_server(state: &HostState) -> Result<()> {
    let installation = installed::files(state);
    if let Some((server, pid)) = installation.api_server().and_then(|server| Some((server, process(state, server)?)))
        && !is_ready(server).await?
    {
        kill(pid, Signal::SIGKILL).ok();
    }
    Ok(())
}

/// By its whole command line, since pods of other clusters' control planes may run here too.
fn process(state: &HostState, pod: &Manifest) -> Option<Pid> {
    let wanted: Vec<String> = pod.command.iter().skip(1).map(|word| word.replace("$$", "$")).collect();
    let is_it = |line: String| {
        let words: Vec<&str> = line.split_terminator('\0').skip(1).collect();
        let is_same = |(word, wanted): (&&str, &String)| word == wanted || wanted.contains("$(");
        !words.is_empty() && words.len() == wanted.len() && words.iter().zip(&wanted).all(is_same)
    };
    let mut all = processes(state);
    all.find(|(_, folder)| fs::read_to_string(folder.join("cmdline")).is_ok_and(is_it))
        .map(|(pid, _)| Pid::from_raw(pid))
}

/// Where the manifest lets the pod listen.
pub fn address(pod: StaticPod, manifest: Option<&Manifest>) -> SocketAddr {
    let flag = |name: &str| manifest?.flags.get(name);
    let bound = flag("bind-address").and_then(|address| address.parse::<IpAddr>().ok());
    let port = flag("secure-port").and_then(|port| port.parse().ok()).unwrap_or(pod.port());
    SocketAddr::new(bound.filter(|address| !address.is_unspecified()).unwrap_or(Ipv4Addr::LOCALHOST.into()), port)
}

/// It is sent no credentials, so that this works with no kubeconfig, and its certificate does not matter.
async fn readiness(pod: StaticPod, manifest: &Manifest) -> Result<Option<StatusCode>> {
    let client =
        Client::builder().http1_only().no_proxy().tls_certs_only([]).tls_danger_accept_invalid_certs(true).build()?;
    let request = client.get(format!("https://{}/readyz", address(pod, Some(manifest))));
    Ok(request.timeout(Duration::from_secs(2)).send().await.ok().map(|answer| answer.status()))
}

async fn is_ready(server: &Manifest) -> Result<bool> {
    // Where anonymous requests are refused, that is all the answer there is.
    Ok(matches!(readiness(StaticPod::ApiServer, server).await?, Some(StatusCode::OK | StatusCode::UNAUTHORIZED)))
}

/// A new kubelet has forgotten its back-offs, and leaves running containers alone.
pub async fn restart_kubelet(state: &HostState) -> Result<()> {
    let is_fatal = |file: &NamedFile| !file.setting.to_lowercase().contains("resolv");
    let is_doomed = installed::files(state).kubelet.is_some_and(|kubelet| kubelet.missing_files().any(is_fatal));
    let runs = systemd::show(Service::Kubelet.units()).await?.iter().any(|unit| unit.running);
    ensure!(
        !(is_doomed && runs),
        "the kubelet would not come back from a restart: {}",
        missing_files(state).join("; ")
    );
    systemctl(&["reset-failed"], Service::Kubelet.units()).await.ok();
    systemctl(&["restart"], Service::Kubelet.units()).await.map(drop)
}

fn missing_files(state: &HostState) -> Vec<String> {
    let missing =
        |file: &NamedFile| format!("{} in {} names {}, which is missing", file.setting, file.source, file.path);
    installed::files(state).kubelet.iter().flat_map(|kubelet| kubelet.missing_files().map(missing)).collect()
}

/// Why the kubelet starts no pod: the files that it lacks, else its last word on etcd's.
pub async fn kubelet_faults(state: &HostState) -> Vec<String> {
    let missing = missing_files(state);
    if !missing.is_empty() {
        return missing;
    }
    let log = command::run("journalctl", &["--quiet", "--output=cat", "--lines=300", "--unit=kubelet"]).await;
    let is_telling =
        |line: &&str| line.starts_with('E') && (line.contains("/etcd-") || line.contains("command failed"));
    let plain = |line: &str| line.chars().filter(|letter| !letter.is_control()).take(400).collect();
    log.unwrap_or_default().lines().rfind(is_telling).map(plain).into_iter().collect()
}
