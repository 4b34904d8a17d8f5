//! Calls that keep a cluster running: backups and restores, reboots, upgrades, etcd's space and the CAs.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::calls;
use super::etcd::EtcdError;
use crate::base::{NodeName, Secret, Service, Span};
use crate::cluster::PeerUrl;
use crate::stored::{Record, Restoring, Rotation, Shelf, Standing, Subject};

calls! {
    OpenBackup => (),
    ReadBackup => Option<Secret>,
    NoteBackup => (),
    BackUpHere => String,
    ReadBackupHistory => Standing,
    StageRestore => (),
    SwapInRestore => (),
    NoteRestore => (),
    MeasureRoom => Vec<Shortfall>,
    MendRecord => (),
    BackUpOnSchedule => String,
    ReadThrowaway => Census,
    ReadRevision => u64,
    EndContainer => (),
    IssueKubeconfig => Secret,
    HaltControlPlane => (),
    ResumeControlPlane => (),
    ReclaimSpace => Result<(), EtcdError>,
    SignalPods => BTreeSet<String>,
    ListStoredBackups => Shelf,
    ReadStoredBackup => Secret, ListBucket => BTreeMap<String, u64>, ReadFromBucket => Secret,
    WriteStoredBackup => (),
    DeleteStoredBackups => (),
    RunCommand => (),
    ReadBootMark => String, NoteWork => (), ReadWork => Option<WorkDone>,
    Reboot => (),
    SwitchPrograms => (),
    MakeSharedKeys => BTreeMap<String, Secret>,
    ReadRotation => Option<Rotation>,
    WriteRotation => (),
    WriteAuthorities => (),
}

/// Starts a backup on a control plane, which [`ReadBackup`] then gives.
#[derive(Debug, Serialize, Deserialize)]
pub struct OpenBackup(pub Subject);

/// The next part, in base64; `None` after the last.
#[derive(Debug, Serialize, Deserialize)]
pub struct ReadBackup;

/// Enters a backup that lies elsewhere in the host's history.
#[derive(Debug, Serialize, Deserialize)]
pub struct NoteBackup {
    pub place: String,
}

/// Takes a backup before an upgrade, and keeps it on the host. Gives its path.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BackUpHere {
    pub subject: Subject,
    /// Those of the schedule that is wanted, which the host may not have yet.
    pub recipients: Option<Vec<String>>,
}

/// Takes the schedule's next backup now. Gives its place.
#[derive(Debug, Serialize, Deserialize)]
pub struct BackUpOnSchedule;

#[derive(Debug, Serialize, Deserialize)]
pub struct ReadBackupHistory;

/// The cluster's backups on the host's disk.
#[derive(Debug, Serialize, Deserialize)]
pub struct ListStoredBackups;

/// The part from `offset` on, in base64; empty at the end.
#[derive(Debug, Serialize, Deserialize)]
pub struct ReadStoredBackup {
    pub path: String,
    pub offset: u64,
}

/// The sizes of what has the bucket's prefix, by name.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ListBucket(pub crate::stored::backup::Bucket);

/// A part, in base64.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReadFromBucket {
    pub bucket: crate::stored::backup::Bucket,
    pub name: String,
    pub range: std::ops::Range<u64>,
}

/// Stores the next part of a backup from a host that leaves.
#[derive(Debug, Serialize, Deserialize)]
pub struct WriteStoredBackup {
    pub from: NodeName,
    pub name: String,
    pub offset: u64,
    pub part: Secret,
    /// With the last part: the SHA-256 that the file must have to get its name.
    pub sha256: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct DeleteStoredBackups(pub BTreeSet<String>);

/// Sends each pod, known by its UID, any signal that it is given. Gives those that had a process.
#[derive(Debug, Serialize, Deserialize)]
pub struct SignalPods(pub BTreeMap<String, Option<PodSignal>>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PodSignal {
    /// To each container's first process.
    Terminate,
    Kill,
}

/// The revision that the host's member has reached. It needs no quorum.
#[derive(Debug, Serialize, Deserialize)]
pub struct ReadRevision;

/// Asks a container of `kube-system` to end, so that the kubelet starts it again.
#[derive(Debug, Serialize, Deserialize)]
pub struct EndContainer {
    pub name: String,
}

/// A kubeconfig with a new key and certificate, of which the host keeps nothing.
#[derive(Debug, Serialize, Deserialize)]
pub struct IssueKubeconfig {
    pub server: String,
    pub cluster_name: String,
    pub user: String,
    pub group: Option<String>,
    pub lifetime: Span,
}

/// Restores the uploaded snapshot into an etcd of its own, looks into that, and removes all that was uploaded.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct ReadThrowaway;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Census {
    pub objects: u64,
    pub secrets: u64,
    /// The start of one Secret as it is stored, in base64.
    pub sample: Option<Secret>,
}

/// Where a restore's uploads go: beside etcd's data.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum RestorePart {
    Snapshot,
    /// `etcdutl`, for a host that has none.
    Tool,
}

/// Makes a member's data from the uploaded snapshot, beside the data that runs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StageRestore {
    pub name: String,
    /// By their names in etcd.
    pub members: BTreeMap<String, PeerUrl>,
    pub token: String,
    /// What is added to the snapshot's revision.
    pub leap: u64,
}

/// `None` ends the restore.
#[derive(Debug, Serialize, Deserialize)]
pub struct NoteRestore(pub Option<Restoring>);

/// Gives the file systems that cannot take all of this.
#[derive(Debug, Serialize, Deserialize)]
pub struct MeasureRoom(pub Vec<Write>);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Write {
    /// A folder or a file, and the bytes.
    At(String, u64),
    InEtcdFolder(u64),
    /// The member's data is moved aside, which takes room only on another file system.
    KeptData,
    /// It is copied to where it would be moved.
    CopiedData,
    /// A second copy of the member's database.
    Defragmented,
    Daemon,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Shortfall {
    pub mount: String,
    pub needed: u64,
    pub free: u64,
}

/// Replaces a record that is damaged, and keeps that one beside it.
#[derive(Debug, Serialize, Deserialize)]
pub struct MendRecord(pub Record);

/// Stops the member, moves its data aside, and puts the staged data in place.
#[derive(Debug, Serialize, Deserialize)]
pub struct SwapInRestore;

/// Stops the kubelet and the control plane's pods until [`ResumeControlPlane`] or the next boot. Other pods run on.
#[derive(Debug, Serialize, Deserialize)]
pub struct HaltControlPlane {
    /// No other API server stays, so one that lingers over a request only lengthens the outage.
    pub is_everywhere: bool,
}

/// Starts the host's etcd member and kubelet, as far as it has them.
#[derive(Debug, Serialize, Deserialize)]
pub struct ResumeControlPlane;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum ReclaimSpace {
    /// Forgets every revision but the present one.
    Compact,
    /// Clears the space alarms, and no others.
    Disarm,
}

/// Runs the operator's command in a shell, as root. Fails with the end of its output.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunCommand {
    pub command: Secret,
    pub env: BTreeMap<String, String>,
    /// As with `set -e`.
    pub stops_at_failure: bool,
}

/// Text that differs after each boot, of a machine or a system container.
#[derive(Debug, Serialize, Deserialize)]
pub struct ReadBootMark;

/// Notes that the host has had the command of `quorate reboot`, if that has one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NoteWork(pub Option<Secret>);

/// What has been noted, if it is of this command.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReadWork(pub Option<Secret>);

#[derive(Debug, Serialize, Deserialize)]
pub struct WorkDone {
    pub seconds_ago: i64,
    pub has_booted: bool,
}

/// Halts the control plane, and asks systemd to reboot.
#[derive(Debug, Serialize, Deserialize)]
pub struct Reboot;

/// Exchanges programs for their other version, which lies beside them from its upload until it is dropped.
#[derive(Debug, Serialize, Deserialize)]
pub struct SwitchPrograms {
    pub paths: Vec<String>,
    pub to: Switch,
    /// The service that must restart to run them.
    pub stale: Option<Service>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Switch {
    Uploaded,
    Previous,
    /// Keeps what is in place, and drops the previous one.
    Keep,
}

/// Makes successors, and stores nothing.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct MakeSharedKeys {
    pub authorities: bool,
    /// Those for service accounts' tokens and for Secrets.
    pub keys: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ReadRotation;

/// `None` removes the journal.
#[derive(Debug, Serialize, Deserialize)]
pub struct WriteRotation(pub Option<Rotation>);

/// Replaces these shared keys.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WriteAuthorities {
    /// The services that must restart to see them.
    pub stale: BTreeSet<Service>,
    pub keys: BTreeMap<String, Secret>,
}
