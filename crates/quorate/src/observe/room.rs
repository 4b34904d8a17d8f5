//! Measures each file system that a run would write to, before it changes anything.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use futures::future::join_all;
use quorate_model::base::{Arch, Code, Finding, NodeName, PKI_DIR, Program, STATE_DIR};
use quorate_model::rpc::{MeasureRoom, Shortfall, Write};
use quorate_planner::plan::membership::Change;
use quorate_planner::plan::{Action, Plan, Step};

use crate::artifacts::directory;
use crate::remote::fleet::Fleet;

/// For a record or a certificate, and the copy that it is written as.
const SMALL: u64 = 32 << 10;
/// etcd reserves two logs of 64 MB as it starts.
const FIRST_LOGS: u64 = 128 << 20;

type Programs = BTreeMap<(Arch, Program), PathBuf>;

pub async fn for_plan(fleet: &Fleet, plan: &Plan, programs: &Programs, artifacts: Option<&Path>) -> Vec<Finding> {
    let mut all: BTreeMap<NodeName, Vec<Write>> = BTreeMap::new();
    for (host, step) in plan.steps.iter().filter_map(|step| Some((step.host.clone()?, step))) {
        all.entry(host).or_default().extend(writes(step, programs, artifacts));
    }
    // A host that cannot tell is left to fail its own steps, which may be a part of removing it.
    let asked = all.into_iter().filter(|(_, writes)| !writes.is_empty()).map(async |(name, writes)| {
        let finding = |Shortfall { mount, needed, free }| {
            let message = format!(
                "{name} has {} MiB free in {mount}, and this run writes up to {} MiB there",
                free >> 20,
                needed.div_ceil(1 << 20)
            );
            Code::DiskFull.error(message, format!("make room in {mount}")).on(&name)
        };
        Some(fleet.call(&name, MeasureRoom(writes)).await.ok()?.into_iter().map(finding).collect::<Vec<_>>())
    });
    join_all(asked).await.into_iter().flatten().flatten().collect()
}

fn writes(step: &Step, programs: &Programs, artifacts: Option<&Path>) -> Vec<Write> {
    let size = |path: &Path| path.metadata().map_or(0, |file| file.len());
    let program = |arch: Arch, program: Program, to: String| {
        Write::At(to, programs.get(&(arch, program)).map_or(0, |path| size(path)))
    };
    let own = match &step.action {
        Action::Found { .. } | Action::Claim { .. } | Action::RecordSettings { .. } => {
            vec![Write::At(STATE_DIR.into(), SMALL)]
        }
        Action::ShareKeys { .. } | Action::IssueCredentials { .. } | Action::WriteAuthorities(_) => {
            vec![Write::At(PKI_DIR.into(), SMALL), Write::At(STATE_DIR.into(), SMALL)]
        }
        Action::InstallPrograms { arch, programs } => {
            programs.iter().map(|own| program(*arch, *own, own.host_path())).collect()
        }
        Action::SendPrograms { arch, programs } => {
            programs.iter().map(|(own, to)| program(*arch, *own, to.clone())).collect()
        }
        Action::InstallDaemon => vec![Write::Daemon],
        Action::LoadImages { arch, archives, .. } => {
            let folder = artifacts.map(|artifacts| directory::images(artifacts, *arch)).unwrap_or_default();
            // containerd keeps an image both packed and unpacked.
            archives
                .iter()
                .map(|own| Write::At("/var/lib/containerd".into(), 2 * size(&folder.join(&own.file_name))))
                .collect()
        }
        Action::StageSnapshot { snapshot, tool, .. } => {
            let tool = tool.map(|arch| program(arch, Program::Etcdutl, STATE_DIR.into()));
            tool.into_iter().chain([Write::InEtcdFolder(2 * size(snapshot.as_ref()) + FIRST_LOGS)]).collect()
        }
        Action::SwapData | Action::SetAside | Action::Membership(Change::ClearMember { discard: None, .. }) => {
            vec![Write::KeptData, Write::At(STATE_DIR.into(), SMALL)]
        }
        Action::BeginRecovery { is_resumed: false, .. } => vec![Write::CopiedData, Write::At(STATE_DIR.into(), SMALL)],
        Action::Defragment { .. } => {
            vec![Write::Defragmented]
        }
        _ => Vec::new(),
    };
    // Compressed, a program has less than half its size, and an image of compressed layers all of it.
    let half = |write: &Write| if let Write::At(_, bytes) = write { bytes / 2 } else { 0 };
    let spool = match step.action {
        Action::InstallPrograms { .. } | Action::SendPrograms { .. } | Action::LoadImages { .. } => {
            Some(Write::At(STATE_DIR.into(), own.iter().map(half).sum()))
        }
        _ => None,
    };
    let files =
        step.action.files().iter().map(|change| Write::At(change.after.path.clone(), change.after.text.len() as u64));
    files.chain(own).chain(spool).collect()
}
