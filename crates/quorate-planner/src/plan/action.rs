//! All that a step can do. Each action can be repeated.

use quorate_model::cluster::MemberId;
use quorate_model::cluster::PeerUrl;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use quorate_model::base::{Arch, Credential, ImageArchive, NodeName, Program, Secret, Service, StaticPod, Version};
use quorate_model::cluster::addons::Release;
use quorate_model::cluster::{Endpoint, Member, VirtualIp};
use quorate_model::observed::{Cordon, Marks};
use quorate_model::rpc::{
    BackUpHere, KubeRequest, PrepareKernel, ReclaimSpace, SetPolicy, StageRestore, TellEpoch, WriteAuthorities,
};
use quorate_model::stored::{Claim, Founders, Restoring, Rotation, recovery};

use super::recovery::{Rebuild, Recovery};
use crate::plan::membership::Change;
use crate::render::Group;
use crate::render::adopted::inherit::Inheritance;
use crate::render::adopted::objects::Patch;
use crate::render::change::FileChange;
use crate::render::encryption::Phase;

/// Programs, and where each lies on the host.
pub type ProgramPaths = BTreeMap<Program, String>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Workloads {
    KubeProxy,
    All,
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
    InstallPrograms {
        arch: Arch,
        programs: BTreeSet<Program>,
    },
    InstallDaemon,
    LoadImages {
        arch: Arch,
        archives: Vec<ImageArchive>,
        pulls: Vec<String>,
    },
    PinImages(quorate_model::rpc::PinImages),
    /// Fails if the program rejects its settings.
    Try(Box<super::trial::Trial>),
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
    Drain {
        cordon: Cordon,
        /// The host does not answer and is to be removed, so nothing can show that its pods have ended.
        is_abandoned: bool,
    },
    StopControlPlane,
    DeleteNode,
    Reset,

    // The host's own system
    /// `files` are those of the change that differ, to be shown.
    SetPolicy {
        change: SetPolicy,
        files: Vec<FileChange>,
    },
    /// Probes the paths of hosts whose firewalls have just been opened.
    ProvePaths {
        hosts: BTreeSet<NodeName>,
    },

    // Changes of settings
    MakeEncryptionKey,
    BeginEncryptionChange,
    /// Looks afresh: each of these servers runs in one of the phases.
    ConfirmEncryption {
        servers: BTreeSet<NodeName>,
        phases: Vec<Phase>,
    },
    RewriteSecrets {
        encrypted: bool,
    },
    /// Looks afresh: each of these kubelets runs, and owes no restart.
    ConfirmKubelets {
        nodes: BTreeSet<NodeName>,
    },
    /// Sends the requests of `undo` if the first new pod keeps exiting.
    ProveKubeProxy {
        undo: Vec<KubeRequest>,
    },
    RemoveFiles {
        paths: Vec<String>,
        /// The service that read them.
        stale: Option<Service>,
    },
    PlaceFiles(quorate_model::rpc::PlaceFiles),
    /// Writes `mark` once the hook has succeeded.
    RunHook {
        hook: quorate_model::spec::Hook,
        command: quorate_model::rpc::RunCommand,
        mark: Option<quorate_model::base::File>,
    },

    // New addresses
    /// Gives the member its new URL, and restarts it there.
    MoveMember {
        member: Member,
        url: PeerUrl,
        files: Vec<FileChange>,
    },
    RedirectPeers(quorate_model::rpc::RedirectPeers),
    SetPeerUrl {
        id: MemberId,
        url: PeerUrl,
    },
    /// Has DaemonSets replace their pods on the host's network, which read its address only as they start.
    RestartHostPods,

    // The endpoint
    /// Enters the host in the election, through the daemon's configuration or kube-vip's files.
    OfferVirtualIp {
        virtual_ip: VirtualIp,
        files: Vec<FileChange>,
    },
    /// Takes the host out of the built-in election, and waits for the address to go.
    ReleaseVirtualIp {
        address: IpAddr,
        files: Vec<FileChange>,
    },
    RemoveKubeVip,
    RevokeKubeVip,
    /// Until one of the cluster's API servers answers there, with a certificate that is good for it.
    AwaitEndpoint(Endpoint),
    /// In place of that, where the operator has waived it. It only joins the steps before it to those after it.
    TrustEndpoint(Endpoint),

    // Add-ons
    /// Runs Helm on the step's host, and waits for none of the release's pods.
    InstallAddon {
        release: Box<Release>,
        runs: bool,
    },
    /// Of a pod network, only what runs without one is awaited, and that on each of `nodes`.
    AwaitAddon {
        release: Box<Release>,
        nodes: BTreeSet<NodeName>,
    },
    UninstallAddon(Box<Release>),
    /// Puts back objects that were deleted or edited.
    RestoreObjects {
        release: String,
        objects: Vec<quorate_model::observed::releases::Drifted>,
    },
    AwaitDnsCache,
    /// On those of the nodes that are Ready.
    StartTestPods(BTreeSet<NodeName>),
    /// Dials from the test pods, and removes them.
    ProveNetwork,

    // Adopted clusters
    InheritFiles(Inheritance),
    /// Puts the old server back if the kubelet does not report through the new one.
    PointKubelet {
        kubeconfig: String,
        server: String,
    },
    AwaitServer(String),
    PatchObject(Patch),
    /// Stops a kubelet and control plane that are not Quorate's, and deletes nothing.
    Retire,
    /// A unit would start the removed member again and again.
    StopEtcd,

    // Backups
    BackUp(Box<BackUpHere>),
    /// Takes the first backup of a new schedule.
    TryBackup,
    /// Copies the host's backups to one that stays, and then deletes them.
    MoveBackups {
        to: NodeName,
    },
    DeleteBackups(BTreeSet<String>),

    // Upgrades
    /// Puts new programs beside those that run.
    SendPrograms {
        arch: Arch,
        programs: ProgramPaths,
    },
    /// Puts the old programs and files back if the service does not come up with the new ones.
    ReplacePrograms {
        service: Option<Service>,
        programs: ProgramPaths,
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

    // Reboots and defragmenting
    /// Hands the host's duties over, and runs any command first.
    Reboot {
        command: Option<Secret>,
    },
    /// The same, without the reboot.
    RunCommand(Secret),
    Reclaim(ReclaimSpace),
    /// Under the space alarm no write succeeds anyway, so the quorum is not waited for.
    Defragment {
        is_full: bool,
    },

    // Restores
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

    // Replacing the CAs
    /// `None` ends the rotation.
    NoteRotation(Option<Box<Rotation>>),
    WriteAuthorities(WriteAuthorities),
    RestartKubeVip,
    /// Makes the keys that these certificates are next issued for.
    MakeNextKeys(Vec<Credential>),
    /// Restarts the cluster's own pods, or all that call the API, once they would be given the CAs that the hosts trust.
    RestartWorkloads {
        is_for_all: bool,
    },
    /// Has the tokens in Secrets signed anew, and waits until pods have read their own again.
    RenewTokens,
    /// The API servers add to the CAs that they publish for other servers, and drop none that is valid.
    RepublishAuthorities,

    // Recoveries
    /// Looks afresh, and fails unless this is still the least harmful way.
    ConfirmRecovery(Box<Recovery>),
    /// Until they stopped, the other members could have won an election with one that is not seen.
    ConfirmSurvivor(Box<Recovery>),
    StartMembers(Vec<NodeName>),
    YieldTo(NodeName),
    /// The commit point: cuts the survivor off from its peers, and copies its data.
    BeginRecovery {
        leaving: Vec<Member>,
        losses: Vec<recovery::Loss>,
        is_resumed: bool,
    },
    /// Raises the epoch, before the survivor takes a write.
    Fence(Box<Rebuild>),
    ForceNewCluster,
    /// Until the survivor serves alone.
    Shrink(Box<Rebuild>),
    FinishRecovery,
    /// Until an API server answers, if any host has one.
    ReviveApi,
}

impl Action {
    pub fn files(&self) -> &[FileChange] {
        match self {
            Self::PrepareKernel { files, .. }
            | Self::Configure { files, .. }
            | Self::Start { files, .. }
            | Self::Restart { files, .. }
            | Self::RestartPod { files, .. }
            | Self::SetPolicy { files, .. }
            | Self::OfferVirtualIp { files, .. }
            | Self::ReleaseVirtualIp { files, .. }
            | Self::MoveMember { files, .. }
            | Self::ReplacePrograms { files, .. } => files,
            Self::PatchObject(patch) => &patch.shown,
            _ => &[],
        }
    }

    /// The running program that the step restarts.
    pub fn restarts(&self) -> Option<&'static str> {
        match self {
            Self::PointKubelet { .. } => Some(Service::Kubelet.name()),
            Self::Restart { service, .. } | Self::ReplacePrograms { service: Some(service), .. } => {
                Some(service.name())
            }
            Self::RestartPod { pod, .. } => Some(pod.name()),
            Self::MoveMember { .. } => Some(Service::Etcd.name()),
            _ => None,
        }
    }

    /// The programs that it sends to its host.
    pub fn programs(&self) -> Vec<(Arch, Program)> {
        match self {
            Self::InstallPrograms { arch, programs } => programs.iter().map(|program| (*arch, *program)).collect(),
            Self::SendPrograms { arch, programs } => programs.keys().map(|program| (*arch, *program)).collect(),
            Self::Try(trial) => Vec::from_iter(trial.sent().map(|program| (trial.arch, program))),
            Self::StageSnapshot { tool: Some(arch), .. } => vec![(*arch, Program::Etcdutl)],
            _ => Vec::new(),
        }
    }
}
