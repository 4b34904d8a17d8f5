//! What each action stops, changes, deletes and sends where. The verifier knows nothing else of a step.

use quorate_model::base::{
    Authority, Credential, DAEMON_USER, ENCRYPTION_KEY, NodeName, Program, Role, Service, StaticPod, Version,
};
use quorate_model::cluster::{Cluster, MemberId, is_trusted};
use quorate_model::observed::installation::Manifest;
use quorate_model::observed::{Cordon, Observation};
use quorate_model::stored::backup::SCHEDULE;

use crate::plan::membership::Change;
use crate::plan::{Action, Step};
use crate::render::Group;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Server {
    Member,
    Api,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Member,
    Pod(StaticPod),
    Kubelet,
    KubeProxy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Data {
    /// All that the cluster stores.
    Cluster,
    /// One member's copy of that.
    Member,
    /// What is to take its place.
    Snapshot,
    Backups,
    Pods,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// It is down from the step's start, until a later step has seen it serve.
    Stops(Server),
    /// It is down during the step, and for good if that fails.
    Pauses(Server),
    /// It is up once the step has succeeded.
    Serves(Server),
    Votes,
    Leaves(MemberId),
    Runs(Part, Version),
    Copies(Data),
    Replaces(Data),
    Deletes(Data),
    /// A key or secret that is only for hosts with one of these roles.
    Receives(&'static [Role]),
    Cordons(Cordon),
    Uncordons(Cordon),
    DeletesNode,
    Records,
    WritesFiles,
}

const PLANES: Effect = Effect::Receives(&[Role::ControlPlane]);
const TRUSTED: Effect = Effect::Receives(&[Role::ControlPlane, Role::Etcd]);

/// Each with the host that it is on. One on the whole cluster has none.
pub fn of<'a>(step: &'a Step, cluster: &Cluster, observed: &Observation) -> Vec<(Option<&'a NodeName>, Effect)> {
    let host = step.host.as_ref();
    let elsewhere = match &step.action {
        Action::AwaitQuorum { members } => {
            members.iter().map(|name| (Some(name), Effect::Serves(Server::Member))).collect()
        }
        Action::MoveBackups { to } => vec![(Some(to), PLANES)],
        _ => Vec::new(),
    };
    let own = on_its_host(&step.action, host, cluster, observed)
        .into_iter()
        .chain(of_files(&step.action).filter(|_| host.is_some()));
    own.map(|effect| (host, effect)).chain(elsewhere).collect()
}

fn on_its_host(action: &Action, host: Option<&NodeName>, cluster: &Cluster, observed: &Observation) -> Vec<Effect> {
    use Effect::*;
    use Server::{Api, Member};

    let (versions, facts) = (cluster.settings.versions, host.and_then(|name| observed.facts.get(name)));
    let kubelet = Runs(Part::Kubelet, versions.kubernetes);
    // As a rule an API server calls only its own host's member, and stands still with that.
    let calls_others = facts.is_some_and(|facts| facts.installation.etcd_servers().len() > 1);
    let pause = || [Pauses(Member), Serves(Member)].into_iter().chain((!calls_others).then_some(Pauses(Api)));
    let keys = |is_private: bool| [WritesFiles].into_iter().chain(is_private.then_some(PLANES)).collect();
    match action {
        Action::Found { .. } | Action::Refound { .. } => vec![Records, PLANES],
        Action::Claim { claim, .. } | Action::RecordSettings { claim } => {
            [Records].into_iter().chain(is_trusted(&claim.roles).then_some(TRUSTED)).collect()
        }
        Action::ShareKeys { names, .. } => keys(names.iter().any(|name| is_private(name))),
        Action::WriteAuthorities(request) => keys(request.keys.keys().any(|name| is_private(name))),
        Action::InheritFiles(own) => {
            keys(own.files.keys().any(|path| path.ends_with("ca.key") || path.ends_with("/sa.key")))
        }
        Action::IssueCredentials { credentials, .. } => {
            credentials.iter().map(|credential| Receives(holders(credential, host))).chain([WritesFiles]).collect()
        }
        Action::MakeEncryptionKey | Action::BeginEncryptionChange | Action::NoteRotation(Some(_)) => keys(true),
        Action::Try(trial) => {
            Vec::from_iter(trial.request.files.iter().any(|file| file.is_private()).then_some(PLANES))
        }
        Action::InstallAddon { .. } | Action::TryBackup => vec![PLANES],
        Action::PlaceFiles(_)
        | Action::RunHook { mark: Some(_), .. }
        | Action::MakeNextKeys(_)
        | Action::InstallPrograms { .. }
        | Action::InstallDaemon
        | Action::SendPrograms { .. } => vec![WritesFiles],

        Action::Restart { service: Service::Etcd, .. } | Action::MoveMember { .. } | Action::Defragment { .. } => {
            pause().collect()
        }
        Action::ReplacePrograms { service: Some(Service::Etcd), .. } => {
            pause().chain([Runs(Part::Member, versions.etcd)]).collect()
        }
        Action::ReplacePrograms { programs, .. } if programs.contains_key(&Program::Kubelet) => {
            vec![Stops(Api), kubelet]
        }
        Action::Start { service: Service::Kubelet, .. }
            if facts.is_some_and(|facts| !facts.services.contains_key(&Service::Kubelet)) =>
        {
            vec![kubelet]
        }
        Action::ApplyObjects { group: Group::KubeProxy, .. } => vec![Runs(Part::KubeProxy, versions.kubernetes)],
        Action::RestartPod { pod: StaticPod::ApiServer, .. } => vec![Pauses(Api), Serves(Api)],
        Action::AwaitPod(StaticPod::ApiServer) => vec![Serves(Api)],
        Action::Reboot { .. } | Action::RunCommand(_) => vec![Stops(Member), Stops(Api)],
        Action::StopControlPlane | Action::Retire | Action::Halt => vec![Stops(Api)],
        Action::StopEtcd | Action::SetAside => vec![Stops(Member)],

        Action::Membership(Change::PromoteLearner(_)) => vec![Votes, Serves(Member)],
        Action::Membership(Change::RemoveMember { id, .. }) => vec![Leaves(*id)],
        Action::Membership(Change::ClearMember { .. }) => vec![Deletes(Data::Member)],
        Action::Reset => vec![Stops(Member), Stops(Api), Deletes(Data::Member)],
        Action::BackUp(_) => vec![PLANES, Copies(Data::Cluster)],
        Action::DeleteBackups(_) => vec![Deletes(Data::Backups)],
        Action::StageSnapshot { .. } => vec![TRUSTED, Copies(Data::Snapshot)],
        Action::SwapData => vec![Stops(Member), Replaces(Data::Snapshot)],
        Action::BeginRecovery { .. } => vec![Copies(Data::Member)],
        Action::Shrink(_) => vec![Replaces(Data::Member)],
        Action::ForceNewCluster => vec![Replaces(Data::Member), Deletes(Data::Cluster)],

        Action::Drain { cordon, .. } => vec![Cordons(*cordon), Copies(Data::Pods)],
        Action::Uncordon(cordon) => vec![Uncordons(*cordon)],
        Action::DeleteNode if host.and_then(|name| observed.node(name)).is_some_and(|node| node.is_ready()) => {
            vec![DeletesNode, Replaces(Data::Pods)]
        }
        Action::DeleteNode => vec![DeletesNode],

        // Named one by one, so that a new action has to be judged.
        Action::ForgetFounders
        | Action::RunHook { .. }
        | Action::RedirectPeers(_)
        | Action::SetPeerUrl { .. }
        | Action::RestartHostPods
        | Action::RestoreObjects { .. }
        | Action::PrepareKernel { .. }
        | Action::LoadImages { .. }
        | Action::Configure { .. }
        | Action::Start { .. }
        | Action::Restart { .. }
        | Action::FoundEtcd
        | Action::AwaitQuorum { .. }
        | Action::Membership(_)
        | Action::RestartPod { .. }
        | Action::AwaitPod(_)
        | Action::ApplyObjects { .. }
        | Action::AwaitNode { .. }
        | Action::MarkNode(_)
        | Action::AwaitDns
        | Action::SetPolicy { .. }
        | Action::ProvePaths { .. }
        | Action::ConfirmEncryption { .. }
        | Action::RewriteSecrets { .. }
        | Action::ConfirmKubelets { .. }
        | Action::ProveKubeProxy { .. }
        | Action::RemoveFiles { .. }
        | Action::OfferVirtualIp { .. }
        | Action::ReleaseVirtualIp { .. }
        | Action::RemoveKubeVip
        | Action::RevokeKubeVip
        | Action::AwaitEndpoint(_)
        | Action::TrustEndpoint(_)
        | Action::AwaitAddon { .. }
        | Action::UninstallAddon(_)
        | Action::AwaitDnsCache
        | Action::StartTestPods(_)
        | Action::ProveNetwork
        | Action::PointKubelet { .. }
        | Action::AwaitServer(_)
        | Action::PatchObject(_)
        | Action::MoveBackups { .. }
        | Action::ReplacePrograms { .. }
        | Action::AwaitKubelet(_)
        | Action::ConfirmUpgrade { .. }
        | Action::AwaitWorkloads(_)
        | Action::Reclaim(_)
        | Action::NoteRestore(_)
        | Action::RaiseEpoch { .. }
        | Action::TellEpoch(_)
        | Action::Admit(_)
        | Action::WithdrawPools
        | Action::Resume
        | Action::KeepNodes(_)
        | Action::NoteRotation(_)
        | Action::RestartKubeVip
        | Action::RestartWorkloads { .. }
        | Action::RenewTokens
        | Action::PinImages(_)
        | Action::RepublishAuthorities
        | Action::ConfirmRecovery(_)
        | Action::ConfirmSurvivor(_)
        | Action::StartMembers(_)
        | Action::YieldTo(_)
        | Action::Fence(_)
        | Action::FinishRecovery
        | Action::ReviveApi => Vec::new(),
    }
}

fn of_files(action: &Action) -> impl Iterator<Item = Effect> {
    action.files().iter().flat_map(|change| {
        let file = &change.after;
        let pod =
            StaticPod::ALL.into_iter().find(|pod| file.path.ends_with(".yaml") && file.path == pod.manifest_path());
        let runs =
            pod.and_then(|pod| Some(Effect::Runs(Part::Pod(pod), Manifest::parse(&file.path, &file.text)?.version?)));
        let secret =
            if pod.is_some() || file.path == SCHEDULE { Some(PLANES) } else { file.is_private().then_some(TRUSTED) };
        [Some(Effect::WritesFiles), runs, secret].into_iter().flatten()
    })
}

fn is_private(shared_key: &str) -> bool {
    shared_key.ends_with(".key") || shared_key == ENCRYPTION_KEY
}

/// A worker may only be itself.
fn holders(credential: &Credential, host: Option<&NodeName>) -> &'static [Role] {
    let user = &credential.profile.common_name;
    let is_own =
        ["system:node:", DAEMON_USER].iter().any(|prefix| user.strip_prefix(prefix) == host.map(NodeName::as_str));
    match credential.authority {
        Authority::Etcd => &[Role::ControlPlane, Role::Etcd],
        Authority::Cluster if is_own => &[Role::ControlPlane, Role::Worker],
        _ => &[Role::ControlPlane],
    }
}
