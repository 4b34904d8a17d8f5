//! Steps are data: `plan` prints them and `apply` runs them.

use std::collections::BTreeSet;

use quorate_model::base::{Arch, Credential, ImageArchive, NodeName, Program, Service, StaticPod, list};
use quorate_model::observed::{Cordon, Marks, Quorum};
use quorate_model::rpc::PrepareKernel;
use quorate_model::stored::{Claim, Founders};
use serde::Serialize;
use serde_json::json;

use super::{EndpointStep, PolicyAction, SettingStep};
use crate::plan::membership::Change;
use crate::render::Group;
use crate::render::change::FileChange;

/// A step's place in its plan. A step depends only on earlier ones.
pub type StepId = usize;

#[derive(Clone, Debug)]
pub struct Step {
    pub id: StepId,
    pub host: Option<NodeName>,
    pub action: Action,
    /// It runs only if all of these succeeded.
    pub needs: BTreeSet<StepId>,
    /// It waits for these, however they end.
    pub after: BTreeSet<StepId>,
    /// etcd once the step is done, where the step bears on it.
    pub quorum: Option<Quorum>,
    /// What users of the cluster will notice.
    pub disruption: Option<String>,
    /// What else it deletes, which is made again or holds no data.
    pub deletes: Vec<String>,
    /// It runs only with `--confirm`, and may lose nothing but these.
    pub losses: Vec<Loss>,
}

/// Data that is gone for good.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Loss {
    /// Tells the object from all others, and stays the same while its counts change.
    pub id: String,
    pub what: String,
}

#[derive(Clone, Debug)]
pub enum Action {
    Found {
        claim: Box<Claim>,
        founders: Founders,
    },
    Claim {
        claim: Box<Claim>,
        founders: Option<Founders>,
        trees: BTreeSet<String>,
    },
    ForgetFounders,
    RecordSettings {
        claim: Box<Claim>,
    },
    ShareKeys {
        from: NodeName,
        names: BTreeSet<String>,
    },
    IssueCredentials {
        signer: NodeName,
        credentials: Vec<Credential>,
    },
    PrepareKernel {
        files: Vec<FileChange>,
        kernel: PrepareKernel,
    },
    Policy(PolicyAction),
    InstallPrograms {
        arch: Arch,
        programs: BTreeSet<Program>,
    },
    InstallDaemon,
    Adopted(super::Adopted),
    LoadImages {
        arch: Arch,
        archives: Vec<ImageArchive>,
        pulls: Vec<String>,
    },
    /// Writes files and restarts nothing.
    Configure {
        what: &'static str,
        files: Vec<FileChange>,
    },
    Start {
        service: Service,
        files: Vec<FileChange>,
    },
    /// Puts the old files back if the service does not come up with the new ones.
    Restart {
        service: Service,
        files: Vec<FileChange>,
    },
    FoundEtcd,
    AwaitQuorum {
        members: BTreeSet<NodeName>,
    },
    Membership(Change),
    /// `files` has its manifest, if that changes, and files that it reads. With none, it has only to read them again.
    RestartPod {
        pod: StaticPod,
        files: Vec<FileChange>,
    },
    AwaitPod(StaticPod),
    Setting(SettingStep),
    Endpoint(EndpointStep),
    Upkeep(super::UpkeepStep),
    ApplyObjects {
        group: Group,
        paths: BTreeSet<String>,
    },
    /// `stale_heartbeat` is the report of the kubelet that ran before this plan's.
    AwaitNode {
        stale_heartbeat: Option<String>,
    },
    MarkNode(Marks),
    AwaitDns,
    Addon(super::AddonAction),
    Drain {
        cordon: Cordon,
        /// The host does not answer and is to be removed, so nothing can show that its pods have ended.
        is_abandoned: bool,
    },
    StopControlPlane,
    DeleteNode,
    Reset,
}

impl Action {
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Found { .. } => "found",
            Self::Claim { .. } => "claim",
            Self::ForgetFounders => "forget-founders",
            Self::RecordSettings { .. } => "record-settings",
            Self::ShareKeys { .. } => "share-keys",
            Self::IssueCredentials { .. } => "issue-certificates",
            Self::PrepareKernel { .. } => "prepare-kernel",
            Self::Policy(action) => action.kind(),
            Self::InstallPrograms { .. } => "install-programs",
            Self::InstallDaemon => "install-daemon",
            Self::Adopted(step) => step.kind(),
            Self::LoadImages { .. } => "load-images",
            Self::Configure { .. } => "configure",
            Self::Start { .. } => "start-service",
            Self::Restart { .. } => "restart-service",
            Self::FoundEtcd => "found-etcd",
            Self::AwaitQuorum { .. } => "await-quorum",
            Self::Membership(change) => change.kind(),
            Self::RestartPod { .. } => "restart-pod",
            Self::AwaitPod(_) => "await-pod",
            Self::Setting(step) => step.kind(),
            Self::Endpoint(step) => step.kind(),
            Self::Upkeep(step) => step.kind(),
            Self::ApplyObjects { .. } => "apply-objects",
            Self::AwaitNode { .. } => "await-node",
            Self::MarkNode(_) => "mark-node",
            Self::AwaitDns => "await-dns",
            Self::Addon(action) => action.kind(),
            Self::Drain { .. } => "drain",
            Self::StopControlPlane => "stop-control-plane",
            Self::DeleteNode => "delete-node",
            Self::Reset => "reset",
        }
    }

    pub fn summary(&self) -> String {
        match self {
            Self::Found { claim, .. } => format!("Found the cluster {}: its identity and keys", claim.cluster.name),
            Self::Claim { claim, .. } => format!("Record the host as {}", list(&claim.roles)),
            Self::ForgetFounders => "Leave the list of first members to those members".to_owned(),
            Self::RecordSettings { .. } => "Record the settings that now run".to_owned(),
            Self::ShareKeys { from, names } => format!("Copy {} from {from}", list(names)),
            Self::IssueCredentials { signer, credentials } => {
                format!("Issue {}, signed on {signer}", list(credentials.iter().map(|credential| &credential.name)))
            }
            Self::PrepareKernel { .. } => "Set up kernel modules and sysctls".to_owned(),
            Self::Policy(action) => action.summary(),
            Self::InstallPrograms { programs, .. } => format!("Install {}", list(programs)),
            Self::InstallDaemon => "Install Quorate's daemon".to_owned(),
            Self::Adopted(step) => step.summary(),
            Self::LoadImages { archives, pulls, .. } => {
                format!("Load {}", list(archives.iter().map(|archive| &archive.file_name).chain(pulls)))
            }
            Self::Configure { what, .. } => format!("Configure {what}"),
            Self::Start { service, .. } => format!("Start {service}"),
            Self::Restart { service, .. } => format!("Restart {service}"),
            Self::FoundEtcd => "Start etcd as a first member".to_owned(),
            Self::AwaitQuorum { members } => format!("Wait for etcd on {}", list(members)),
            Self::Membership(change) => {
                let mut summary = change.summary();
                if let Some(first) = summary.get_mut(..1) {
                    first.make_ascii_uppercase();
                }
                summary
            }
            Self::RestartPod { pod, .. } => format!("Restart {pod}"),
            Self::AwaitPod(pod) => format!("Wait for {pod}"),
            Self::Setting(step) => step.summary(),
            Self::Endpoint(step) => step.summary(),
            Self::Upkeep(step) => step.summary(),
            Self::ApplyObjects { group: Group::Access, .. } => "Apply access rules and ConfigMaps".to_owned(),
            Self::ApplyObjects { group: Group::KubeProxy, .. } => "Apply kube-proxy".to_owned(),
            Self::ApplyObjects { group: Group::Dns, .. } => "Apply CoreDNS".to_owned(),
            Self::ApplyObjects { group: Group::LocalDns, .. } => "Apply NodeLocal DNS".to_owned(),
            Self::Addon(action) => action.summary(),
            Self::AwaitNode { .. } => "Wait for the node".to_owned(),
            Self::MarkNode(_) => "Set the node's labels and taints".to_owned(),
            Self::AwaitDns => "Wait for cluster DNS".to_owned(),
            Self::Drain { .. } => "Cordon the node and evict its pods".to_owned(),
            Self::StopControlPlane => "Stop the control plane".to_owned(),
            Self::DeleteNode => "Delete the Node".to_owned(),
            Self::Reset => "Remove all that Quorate put on the host".to_owned(),
        }
    }

    pub fn files(&self) -> &[FileChange] {
        match self {
            Self::Adopted(step) => step.files(),
            Self::PrepareKernel { files, .. }
            | Self::Configure { files, .. }
            | Self::Start { files, .. }
            | Self::Restart { files, .. }
            | Self::RestartPod { files, .. } => files,
            Self::Policy(action) => action.files(),
            Self::Endpoint(step) => step.files(),
            Self::Upkeep(step) => step.files(),
            _ => &[],
        }
    }

    /// The running program that the step restarts.
    pub fn restarts(&self) -> Option<&'static str> {
        match self {
            Self::Adopted(super::Adopted::PointKubelet { .. }) => Some(Service::Kubelet.name()),
            Self::Restart { service, .. } => Some(service.name()),
            Self::RestartPod { pod, .. } => Some(pod.name()),
            Self::Upkeep(step) => step.restarts(),
            _ => None,
        }
    }
}

impl Serialize for Step {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let file = |change: &FileChange| json!({"path": change.after.path, "new": change.before.is_none(), "diff": change.diff()});
        let step = json!({
            "id": self.id,
            "kind": self.action.kind(),
            "host": self.host,
            "summary": self.action.summary(),
            "needs": self.needs,
            "after": self.after,
            "restarts": Vec::from_iter(self.action.restarts()),
            "files": Vec::from_iter(self.action.files().iter().map(file)),
            "quorum": self.quorum,
            "disruption": self.disruption,
            "deletes": self.deletes,
            "losses": Vec::from_iter(self.losses.iter().map(|loss| &loss.what)),
        });
        step.serialize(serializer)
    }
}
