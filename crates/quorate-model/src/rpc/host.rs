//! Calls about a host's files, services and logs. Each one that changes something needs the lock, can be
//! repeated, and enters what it makes in the record first.

use crate::base::Program;
use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::calls;
use crate::base::{File, NodeName, Service, StaticPod};
use crate::observed::{Facts, Inspection};
use crate::stored::{Claim, Founders, Runs};

calls! {
    GatherFacts => Facts,
    TakeLock => LockOutcome,
    Inspect => Inspection,
    WriteClaim => (),
    NoteRuns => (),
    ForgetFounders => (),
    WriteFiles => (), PlaceFiles => (),
    RemoveFiles => (),
    InstallDaemon => (),
    PrepareKernel => (),
    RunService => (),
    StopService => (),
    StopContainer => (),
    MendKubeProxy => Option<String>,
    PullImage => (),
    PinImages => (),
    ReadPermissions => Permissions,
    CheckHealth => Health,
    ReadLogs => Vec<String> [64 << 20],
    Reset => (),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct GatherFacts;

/// Holds the host's lock until the session ends.
#[derive(Debug, Serialize, Deserialize)]
pub struct TakeLock {
    /// Who is asking, as a later run will be told.
    pub holder: String,
    /// What the asker calls this host. With both the same, the lock is taken over from the run's own lost session.
    pub name: NodeName,
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LockOutcome {
    Taken,
    Busy {
        holder: String,
    },
    /// The same run holds it, and knows the host by this other name.
    SameMachine {
        name: NodeName,
    },
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Inspect {
    /// Files whose text is wanted. Never keys.
    pub read: Vec<String>,
    /// Paths of which only the presence is wanted.
    pub look_for: Vec<String>,
    /// Folders whose entries are wanted.
    pub list: Vec<String>,
    pub sysctls: Vec<String>,
    /// Whether to compare the daemon with the helper, which reads both whole.
    pub daemon: bool,
}

/// Makes or updates the record. Refuses a host that belongs to another cluster.
#[derive(Debug, Serialize, Deserialize)]
pub struct WriteClaim {
    pub claim: Claim,
    /// Kept only when this call makes the record.
    pub founders: Option<Founders>,
    /// Data folders to own, from now on. They are not made here.
    pub trees: BTreeSet<String>,
    /// Kept only by a control plane or a member of etcd.
    pub runs: Runs,
}

/// Does nothing on a host without a record.
#[derive(Debug, Serialize, Deserialize)]
pub struct NoteRuns(pub Runs);

/// Drops the list of first members from the record of a host that is not one of them.
#[derive(Debug, Serialize, Deserialize)]
pub struct ForgetFounders;

/// Deletes those of the files that the record owns.
#[derive(Debug, Serialize, Deserialize)]
pub struct RemoveFiles {
    pub paths: Vec<String>,
    pub stale: Option<Service>,
}

/// Asks the pod's container to end. The kubelet starts it again while its manifest is there.
#[derive(Debug, Serialize, Deserialize)]
pub struct StopContainer {
    pub pod: StaticPod,
}

/// Waits until kube-proxy's rules need mending, and says what it did. Gives nothing where the daemon sees to that.
#[derive(Debug, Serialize, Deserialize)]
pub struct MendKubeProxy;

/// Writes each file atomically, and reloads systemd if one is a unit.
#[derive(Debug, Serialize, Deserialize)]
pub struct WriteFiles {
    pub files: Vec<File>,
    /// The service that must restart to see them.
    pub stale: Option<Service>,
}

/// Writes the user's files. One that was there before is replaced, and never deleted.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PlaceFiles {
    /// The mode and the text, by path.
    pub files: BTreeMap<String, (u32, crate::base::Secret)>,
    pub stale: Option<Service>,
}

/// Installs the running helper as the daemon, and marks that stale.
#[derive(Debug, Serialize, Deserialize)]
pub struct InstallDaemon;

/// Loads modules and sets sysctls in the running kernel. Files make them last.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PrepareKernel {
    pub modules: Vec<String>,
    /// Those of `modules` that the user has asked for, and that must load.
    pub required: BTreeSet<String>,
    pub sysctls: BTreeMap<String, String>,
}

/// Enables and starts a service, or restarts it if it is stale.
#[derive(Debug, Serialize, Deserialize)]
pub struct RunService {
    pub service: Service,
}

/// Stops and disables a service.
#[derive(Debug, Serialize, Deserialize)]
pub struct StopService {
    pub service: Service,
}

/// Pulls an image into containerd's `k8s.io` namespace unless it is there, and records it.
#[derive(Debug, Serialize, Deserialize)]
pub struct PullImage {
    pub reference: String,
}

/// Whether each image is to be kept from the kubelet's garbage collection.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct PinImages(pub BTreeMap<String, bool>);

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct ReadPermissions {
    pub paths: BTreeSet<String>,
    /// Folders, with all that is in them.
    pub trees: BTreeSet<String>,
    pub encryption_config: Option<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Permissions {
    /// Of those that exist, the mode and `USER:GROUP`.
    pub files: BTreeMap<String, (u32, String)>,
    /// The kind of provider that writes Secrets.
    pub encryption_provider: Option<String>,
}

/// Where an upload goes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Destination {
    /// An executable, put in place atomically once its hash is right.
    Program {
        path: String,
    },
    /// An archive streamed into containerd's `k8s.io` namespace.
    Image {
        references: BTreeSet<String>,
    },
    /// The next version of the program at this path, which stays as it is.
    Successor {
        path: String,
    },
    Restore(super::maintenance::RestorePart),
    /// A program for a throwaway etcd, or else its snapshot.
    Throwaway(Option<Program>),
    /// The helper's memory, for a trial.
    Trial(Program),
    /// The end of this artifact in the spool.
    Spool(super::Artifact),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Component {
    Service(Service),
    /// The newest container on the host whose name is this, in a pod of `kube-system`. Found with the API down too.
    Container(String),
}

impl From<StaticPod> for Component {
    fn from(pod: StaticPod) -> Self {
        Self::Container(pod.name().to_owned())
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct CheckHealth {
    pub component: Component,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Health {
    pub running: bool,
    /// Tells one start from the next: systemd's invocation, or the pod's identifier and attempt.
    pub instance: Option<String>,
    /// How often it has been started again after exiting.
    pub restarts: u32,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ReadLogs {
    pub component: Component,
    pub lines: usize,
}

/// Stops pods and services, and removes what the record owns, with the record last.
#[derive(Debug, Serialize, Deserialize)]
pub struct Reset;

impl From<Service> for Component {
    fn from(service: Service) -> Self {
        Self::Service(service)
    }
}

impl PrepareKernel {
    /// `accept_ra` goes first: turning forwarding on drops the routes of each interface that does not have it at 2.
    pub fn sysctls_in_order(&self) -> Vec<(&String, &String)> {
        let mut sysctls: Vec<_> = self.sysctls.iter().collect();
        sysctls.sort_by_key(|(key, _)| !key.ends_with(".accept_ra"));
        sysctls
    }
}
