//! The steps of upgrades, reboots, restores, defragmenting and the rotation of the CAs.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use quorate_model::base::{Arch, NodeName, Program, Secret, Service, Version, list};
use quorate_model::observed::Cordon;
use quorate_model::rpc::{BackUpHere, ReclaimSpace, StageRestore, TellEpoch, WriteAuthorities};
use quorate_model::stored::{Claim, Founders, Restoring, Rotation};

use super::Action;
use crate::render::change::FileChange;

/// Programs, and where each lies on the host.
pub type Placed = BTreeMap<Program, String>;

#[derive(Clone, Debug)]
pub enum UpkeepStep {
    BackUp(Box<BackUpHere>),
    /// Takes the first backup of a new schedule.
    TryBackup,
    /// Copies the host's backups to one that stays, and then deletes them.
    MoveBackups {
        to: NodeName,
    },
    DeleteBackups(BTreeSet<String>),
    /// Puts new programs beside those that run.
    SendPrograms {
        arch: Arch,
        programs: Placed,
    },
    /// Puts the old programs and files back if the service does not come up with the new ones.
    Replace {
        service: Option<Service>,
        programs: Placed,
        files: Vec<FileChange>,
    },
    /// Until the host's kubelet has been heard anew, with this version if one is given.
    AwaitKubelet(Option<Version>),
    ConfirmUpgrade {
        nodes: BTreeSet<NodeName>,
        version: Version,
    },
    /// Until these Deployments and DaemonSets of `kube-system` run their newest revision.
    AwaitWorkloads(Workloads),
    /// Only a node that Quorate has cordoned for this reason.
    Uncordon(Cordon),
    /// Hands the host's duties over, and runs any command first.
    Reboot {
        command: Option<Secret>,
    },
    Reclaim(ReclaimSpace),
    /// Under the space alarm no write succeeds anyway, so the quorum is not waited for.
    Defragment {
        is_full: bool,
    },
    /// A founding with a backup's identity and keys.
    Refound {
        claim: Box<Claim>,
        founders: Founders,
        keys: BTreeMap<String, Secret>,
        restoring: Restoring,
    },
    /// With an architecture, the host lacks `etcdutl` and gets it for this.
    StageSnapshot {
        snapshot: String,
        stage: StageRestore,
        tool: Option<Arch>,
    },
    /// On every trusted host that has a record. `None` ends the restore.
    NoteRestore(Option<Restoring>),
    /// Drops every member but those on these hosts.
    RaiseEpoch {
        members: BTreeSet<NodeName>,
        fenced: BTreeSet<IpAddr>,
    },
    TellEpoch(Box<TellEpoch>),
    /// Lets the balancers use these API servers again.
    Admit(BTreeSet<IpAddr>),
    /// Stops a member that was dropped, and keeps its data.
    SetAside,
    /// Keeps a copy's MetalLB from announcing the addresses of its original.
    WithdrawPools,
    Halt,
    SwapData,
    Resume,
    /// Deletes every Node but these.
    KeepNodes(BTreeSet<NodeName>),
    /// `None` ends the rotation.
    NoteRotation(Option<Box<Rotation>>),
    WriteAuthorities(WriteAuthorities),
    RestartKubeVip,
    /// Restarts the pods of `kube-system`, once they would be given the CAs that the hosts trust.
    RestartSystemPods,
    /// The API servers add to the CAs that they publish for other servers, and drop none that is valid.
    RepublishAuthorities,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Workloads {
    KubeProxy,
    All,
}

impl From<UpkeepStep> for Action {
    fn from(step: UpkeepStep) -> Self {
        Self::Upkeep(step)
    }
}

impl UpkeepStep {
    pub fn kind(&self) -> &'static str {
        match self {
            Self::BackUp(_) => "back-up",
            Self::SendPrograms { .. } => "send-programs",
            Self::Replace { .. } => "replace-programs",
            Self::AwaitKubelet(_) => "await-kubelet",
            Self::ConfirmUpgrade { .. } => "confirm-upgrade",
            Self::AwaitWorkloads(_) => "await-workloads",
            Self::Uncordon(_) => "uncordon",
            Self::Reboot { .. } => "reboot",
            Self::TryBackup => "try-backup",
            Self::MoveBackups { .. } => "move-backups",
            Self::DeleteBackups(_) => "delete-backups",
            Self::RestartKubeVip => "restart-kube-vip",
            Self::Reclaim(ReclaimSpace::Compact) => "compact",
            Self::Reclaim(ReclaimSpace::Disarm) => "clear-alarm",
            Self::Defragment { .. } => "defragment",
            Self::Refound { .. } => "found",
            Self::StageSnapshot { .. } => "stage-snapshot",
            Self::NoteRestore(_) => "note-restore",
            Self::RaiseEpoch { .. } => "raise-epoch",
            Self::TellEpoch(_) => "tell-epoch",
            Self::Admit(_) => "admit",
            Self::SetAside => "set-aside",
            Self::WithdrawPools => "withdraw-pools",
            Self::Halt => "halt",
            Self::SwapData => "swap-data",
            Self::Resume => "resume",
            Self::KeepNodes(_) => "delete-nodes",
            Self::NoteRotation(_) => "note-rotation",
            Self::WriteAuthorities(_) => "write-authorities",
            Self::RestartSystemPods => "restart-system-pods",
            Self::RepublishAuthorities => "republish-authorities",
        }
    }

    pub fn summary(&self) -> String {
        let fixed = match self {
            Self::SendPrograms { programs, .. } => return format!("Send the new {}", list(programs.keys())),
            Self::Replace { programs, .. } => return format!("Change over to the new {}", list(programs.keys())),
            Self::AwaitKubelet(Some(version)) => return format!("Wait for the kubelet of {version}"),
            Self::ConfirmUpgrade { version, .. } => return format!("See that the nodes run {version}"),
            Self::Refound { claim, .. } => return format!("Found {} with the backup's keys", claim.cluster.name),
            Self::MoveBackups { to } => return format!("Move the backups to {to}"),
            Self::DeleteBackups(_) => "Delete the backups",
            Self::BackUp(_) => "Take a backup",
            Self::AwaitKubelet(None) => "Wait for the kubelet",
            Self::AwaitWorkloads(Workloads::KubeProxy) => "Wait for the new kube-proxy",
            Self::AwaitWorkloads(Workloads::All) => "Wait for the pods of kube-system",
            Self::Uncordon(_) => "Uncordon the node",
            Self::Reboot { command: Some(_) } => "Run the command, and reboot",
            Self::Reboot { command: None } => "Reboot",
            Self::TryBackup => "Take the schedule's first backup",
            Self::RestartKubeVip => "Restart kube-vip",
            Self::Reclaim(ReclaimSpace::Compact) => "Drop etcd's old revisions",
            Self::Reclaim(ReclaimSpace::Disarm) => "Clear etcd's space alarm",
            Self::Defragment { .. } => "Defragment etcd",
            Self::StageSnapshot { .. } => "Unpack the snapshot beside etcd's data",
            Self::Admit(addresses) => return format!("Let the balancers use {} again", list(addresses)),
            Self::NoteRestore(Some(_)) => "Record how far the restore is",
            Self::NoteRestore(None) => "Record that the restore has ended",
            Self::RaiseEpoch { .. } => "Fence every other member",
            Self::TellEpoch(_) => "Tell the host of the last recovery or restore",
            Self::SetAside => "Stop the dropped member, and move its data aside",
            Self::WithdrawPools => "Delete MetalLB's announcements",
            Self::Halt => "Stop the kubelet and the control plane",
            Self::SwapData => "Put the snapshot in place, and keep the old data",
            Self::Resume => "Start etcd and the kubelet",
            Self::KeepNodes(_) => "Delete the Nodes that the file does not list",
            Self::NoteRotation(Some(_)) => "Record the rotation's phase",
            Self::NoteRotation(None) => "Forget the old CAs",
            Self::WriteAuthorities(_) => "Write the CAs",
            Self::RestartSystemPods => "Restart the pods of kube-system",
            Self::RepublishAuthorities => "Publish the CAs anew",
        };
        fixed.to_owned()
    }

    pub fn files(&self) -> &[FileChange] {
        match self {
            Self::Replace { files, .. } => files,
            _ => &[],
        }
    }

    pub fn restarts(&self) -> Option<&'static str> {
        match self {
            Self::Replace { service, .. } => service.map(Service::name),
            _ => None,
        }
    }

    pub fn programs(&self) -> Vec<(Arch, Program)> {
        match self {
            Self::SendPrograms { arch, programs } => programs.keys().map(|program| (*arch, *program)).collect(),
            Self::StageSnapshot { tool: Some(arch), .. } => vec![(*arch, Program::Etcdutl)],
            _ => Vec::new(),
        }
    }
}
