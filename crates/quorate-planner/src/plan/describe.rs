//! Each action's kind, which scripts match on, and its summary for people.

use quorate_model::base::counted;
use quorate_model::base::list;
use quorate_model::rpc::{ReclaimSpace, SetPolicy};

use super::recovery::{Method, label};
use super::{Action, Workloads};
use crate::render::Group;
use crate::render::encryption::Phase;

macro_rules! says {
    ($kind:expr, $($summary:tt)+) => {
        ($kind, format!($($summary)+))
    };
}

impl Action {
    pub fn kind(&self) -> &'static str {
        self.describe().0
    }

    pub fn summary(&self) -> String {
        self.describe().1
    }

    fn describe(&self) -> (&'static str, String) {
        match self {
            Self::Found { claim, .. } => {
                says!("found", "Create the cluster {}: its identity and keys", claim.cluster.name)
            }
            Self::Claim { claim, .. } => says!("claim", "Record the host as {}", list(&claim.roles)),
            Self::ForgetFounders => says!("forget-founders", "Leave the list of first members to those members"),
            Self::RecordSettings { .. } => says!("record-settings", "Record the settings that now run"),
            Self::ShareKeys { from, names } => says!("share-keys", "Copy {} from {from}", list(names)),
            Self::IssueCredentials { signer, credentials } => {
                let names = list(credentials.iter().map(|credential| &credential.name));
                says!("issue-certificates", "Issue {names}, signed on {signer}")
            }
            Self::PrepareKernel { .. } => says!("prepare-kernel", "Set up kernel modules and sysctls"),
            Self::InstallPrograms { programs, .. } => says!("install-programs", "Install {}", list(programs)),
            Self::InstallDaemon => says!("install-daemon", "Install Quorate's daemon"),
            Self::LoadImages { archives, pulls, .. } => {
                says!("load-images", "Load {}", list(archives.iter().map(|archive| &archive.file_name).chain(pulls)))
            }
            Self::PinImages(images) => {
                says!("pin-images", "Set which images are kept for good: {} to change", images.0.len())
            }
            Self::Try(trial) => says!("try-settings", "See that {} accepts its settings", trial.title()),
            Self::Configure { what, .. } => says!("configure", "Configure {what}"),
            Self::Start { service, .. } => says!("start-service", "Start {service}"),
            Self::Restart { service, .. } => says!("restart-service", "Restart {service}"),
            Self::FoundEtcd => says!("found-etcd", "Start etcd as a first member"),
            Self::AwaitQuorum { members } => says!("await-quorum", "Wait for etcd on {}", list(members)),
            Self::Membership(change) => {
                let summary = change.summary();
                says!(change.kind(), "{}{}", summary[..1].to_uppercase(), &summary[1..])
            }
            Self::RestartPod { pod, .. } => says!("restart-pod", "Restart {pod}"),
            Self::AwaitPod(pod) => says!("await-pod", "Wait for {pod}"),
            Self::ApplyObjects { group, .. } => says!("apply-objects", "Apply {}", objects(*group)),
            Self::AwaitNode { .. } => says!("await-node", "Wait for the node"),
            Self::MarkNode(_) => says!("mark-node", "Set the node's labels and taints"),
            Self::AwaitDns => says!("await-dns", "Wait for cluster DNS"),
            Self::Drain { .. } => says!("drain", "Cordon the node and evict its pods"),
            Self::StopControlPlane => says!("stop-control-plane", "Stop the control plane"),
            Self::DeleteNode => says!("delete-node", "Delete the Node"),
            Self::Reset => says!("reset", "Remove all that Quorate put on the host"),

            Self::SetPolicy { change, .. } => policy(change),
            Self::ProvePaths { hosts } => says!("prove-paths", "Probe the ports that were opened on {}", list(hosts)),

            Self::MakeEncryptionKey => says!("make-encryption-key", "Make the key that encrypts Secrets"),
            Self::BeginEncryptionChange => {
                says!("begin-encryption-change", "Prepare to read both plain and encrypted Secrets")
            }
            Self::ConfirmEncryption { phases, .. } => says!("confirm-encryption", "See that {}", encryption(phases)),
            Self::RewriteSecrets { encrypted: true } => says!("rewrite-secrets", "Rewrite every Secret, encrypted"),
            Self::RewriteSecrets { encrypted: false } => says!("rewrite-secrets", "Rewrite every Secret, unencrypted"),
            Self::ConfirmKubelets { .. } => {
                says!("confirm-kubelets", "See that every kubelet has its serving certificate")
            }
            Self::ProveKubeProxy { .. } => {
                says!("prove-kube-proxy", "See that kube-proxy runs with its new configuration")
            }
            Self::PlaceFiles(own) => says!("write-files", "Write {}", list(own.files.keys())),
            Self::RunHook { hook, .. } => says!("run-hook", "Run the hook {hook}"),
            Self::MoveMember { url, .. } => says!("move-member", "Move the member of etcd to {url}"),
            Self::RedirectPeers(own) if own.0.is_empty() => {
                says!("redirect-peers", "End any redirect to etcd's new addresses")
            }
            Self::RedirectPeers(_) => {
                says!("redirect-peers", "Lead etcd from its peers' old addresses to the new ones")
            }
            Self::SetPeerUrl { url, .. } => says!("set-peer-url", "Tell etcd that the member is at {url}"),
            Self::RestartHostPods => says!("restart-host-pods", "Restart the DaemonSets' pods on the host's network"),
            Self::RunCommand(_) => says!("run-command", "Run the command"),
            Self::RestoreObjects { release, objects } => {
                says!("restore-objects", "Put back, of {release}: {}", list(objects.iter().map(|own| &own.title)))
            }
            Self::RemoveFiles { paths, .. } => says!("remove-files", "Remove {}", list(paths)),

            Self::OfferVirtualIp { virtual_ip: own, .. } => {
                says!("offer-virtual-ip", "Offer to hold the virtual IP {} (provider: {})", own.address, own.provider())
            }
            Self::ReleaseVirtualIp { address, .. } => {
                says!("release-virtual-ip", "Stop offering the virtual IP {address}")
            }
            Self::RemoveKubeVip => says!("remove-kube-vip", "Remove kube-vip"),
            Self::RevokeKubeVip => says!("revoke-kube-vip", "Take kube-vip's rights away"),
            Self::AwaitEndpoint(at) => says!("await-endpoint", "Wait for the API to answer on {}", at.authority()),
            Self::TrustEndpoint(at) => says!("trust-endpoint", "Take {} on trust", at.authority()),

            Self::InstallAddon { release, runs } => {
                let verb = if *runs { "Upgrade" } else { "Install" };
                says!("install-addon", "{verb} {} in {}", release.title(), release.namespace)
            }
            Self::AwaitAddon { release, .. } => says!("await-addon", "Wait for {}", release.name),
            Self::UninstallAddon(own) => says!("uninstall-addon", "Uninstall {} from {}", own.name, own.namespace),
            Self::StartTestPods(nodes) => {
                says!("start-test-pods", "Start test pods on {}", counted(nodes.len(), "node"))
            }
            Self::ProveNetwork => says!("prove-network", "See that pods reach each other, Services, DNS and the API"),
            Self::AwaitDnsCache => says!("await-dns-cache", "Wait for NodeLocal DNS"),

            Self::InheritFiles(own) => says!("inherit-files", "Copy {} from {}", list(own.files.values()), own.from),
            Self::PointKubelet { server, .. } => {
                says!("point-kubelet", "Point the kubelet at {server}, and restart it")
            }
            Self::AwaitServer(server) => says!("await-server", "See that {server} answers"),
            Self::PatchObject(patch) => ("patch-object", patch.what.clone()),
            Self::Retire => says!("retire", "Stop and disable the kubelet, and stop any control plane"),
            Self::StopEtcd => says!("stop-etcd", "Stop and disable etcd, and keep its data"),

            Self::BackUp(_) => says!("back-up", "Take a backup"),
            Self::TryBackup => says!("try-backup", "Take the schedule's first backup"),
            Self::MoveBackups { to } => says!("move-backups", "Move the backups to {to}"),
            Self::DeleteBackups(_) => says!("delete-backups", "Delete the backups"),

            Self::SendPrograms { programs, .. } => says!("send-programs", "Send the new {}", list(programs.keys())),
            Self::ReplacePrograms { programs, .. } => {
                says!("replace-programs", "Change over to the new {}", list(programs.keys()))
            }
            Self::AwaitKubelet(Some(version)) => says!("await-kubelet", "Wait for the kubelet of {version}"),
            Self::AwaitKubelet(None) => says!("await-kubelet", "Wait for the kubelet"),
            Self::ConfirmUpgrade { version, .. } => says!("confirm-upgrade", "See that the nodes run {version}"),
            Self::AwaitWorkloads(Workloads::KubeProxy) => says!("await-workloads", "Wait for the new kube-proxy"),
            Self::AwaitWorkloads(Workloads::All) => says!("await-workloads", "Wait for the pods of kube-system"),
            Self::Uncordon(_) => says!("uncordon", "Uncordon the node"),

            Self::Reboot { command: Some(_) } => says!("reboot", "Run the command, and reboot"),
            Self::Reboot { command: None } => says!("reboot", "Reboot"),
            Self::Reclaim(ReclaimSpace::Compact) => says!("compact", "Drop etcd's old revisions"),
            Self::Reclaim(ReclaimSpace::Disarm) => says!("clear-alarm", "Clear etcd's space alarm"),
            Self::Defragment { .. } => says!("defragment", "Defragment etcd"),

            Self::Refound { claim, .. } => {
                says!("found", "Create the cluster {} with the backup's keys", claim.cluster.name)
            }
            Self::StageSnapshot { .. } => says!("stage-snapshot", "Unpack the snapshot beside etcd's data"),
            Self::NoteRestore(Some(_)) => says!("note-restore", "Record how far the restore is"),
            Self::NoteRestore(None) => says!("note-restore", "Record that the restore has ended"),
            Self::RaiseEpoch { .. } => says!("raise-epoch", "Fence every other member"),
            Self::TellEpoch(_) => says!("tell-epoch", "Tell the host of the last recovery or restore"),
            Self::Admit(addresses) => says!("admit", "Let the balancers use {} again", list(addresses)),
            Self::SetAside => says!("set-aside", "Stop the dropped member, and move its data aside"),
            Self::WithdrawPools => says!("withdraw-pools", "Delete MetalLB's announcements"),
            Self::Halt => says!("halt", "Stop the kubelet and the control plane"),
            Self::SwapData => says!("swap-data", "Put the snapshot in place, and keep the old data"),
            Self::Resume => says!("resume", "Start etcd and the kubelet"),
            Self::KeepNodes(_) => says!("delete-nodes", "Delete the Nodes that the file does not list"),

            Self::NoteRotation(Some(_)) => says!("note-rotation", "Record the rotation's phase"),
            Self::NoteRotation(None) => says!("note-rotation", "Forget the old keys"),
            Self::WriteAuthorities(own) => says!("write-authorities", "Write {}", list(own.keys.keys())),
            Self::RestartKubeVip => says!("restart-kube-vip", "Restart kube-vip"),
            Self::MakeNextKeys(all) => {
                says!("make-keys", "Make new keys for {}", list(all.iter().map(|own| &own.name)))
            }
            Self::RestartWorkloads { is_for_all: false } => {
                says!("restart-system-pods", "Restart the pods of kube-system and of the built-in add-ons")
            }
            Self::RestartWorkloads { is_for_all: true } => {
                says!("restart-system-pods", "Restart every workload that has a token for the API")
            }
            Self::RenewTokens => says!("renew-tokens", "Give service accounts new tokens"),
            Self::RepublishAuthorities => says!("republish-authorities", "Publish the CAs anew"),

            Self::ConfirmRecovery(_) => says!("confirm-recovery", "See that etcd is still as it was"),
            Self::ConfirmSurvivor(_) => says!("confirm-survivor", "See that the survivor still has the longest log"),
            Self::StartMembers(hosts) => says!("start-members", "Start etcd on {}", list(hosts)),
            Self::YieldTo(survivor) => says!("yield", "Record that {survivor} goes on without this member"),
            Self::BeginRecovery { .. } => {
                says!("begin-recovery", "Cut the survivor off from its peers, and copy its data")
            }
            Self::Fence(_) => says!("raise-epoch", "Fence every other member"),
            Self::ForceNewCluster => says!("force-new-cluster", "Start etcd once with --force-new-cluster"),
            Self::Shrink(rebuild) => {
                let how = if matches!(rebuild.method, Method::StandIns { .. }) { ", with stand-ins" } else { "" };
                says!("shrink-etcd", "Go on without {}{how}", list(rebuild.leaving.iter().map(label)))
            }
            Self::FinishRecovery => says!("finish-recovery", "Take the stand-ins and the firewall rules off"),
            Self::ReviveApi => says!("await-api", "Wait for the API, and restart what holds it back"),
        }
    }
}

fn objects(group: Group) -> &'static str {
    match group {
        Group::Access => "access rules and ConfigMaps",
        Group::KubeProxy => "kube-proxy",
        Group::Dns => "CoreDNS",
        Group::LocalDns => "NodeLocal DNS",
    }
}

fn encryption(phases: &[Phase]) -> &'static str {
    match phases {
        [Phase::Encrypting] => "every API server encrypts Secrets",
        _ if phases.contains(&Phase::Off) => "no API server encrypts Secrets",
        _ => "every API server reads encrypted Secrets",
    }
}

fn policy(change: &SetPolicy) -> (&'static str, String) {
    match change {
        SetPolicy::Ufw { add, remove } => {
            let rules = add.iter().cloned().chain(remove.iter().map(|rule| format!("delete {rule}")));
            says!("set-firewall", "Set ufw's rules: {}", Vec::from_iter(rules).join("; "))
        }
        SetPolicy::Firewalld(_) => says!("set-firewall", "Set firewalld's policies, and reload it"),
        SetPolicy::NetworkManager(_) => {
            says!("configure-network-manager", "Have NetworkManager leave the pod network's interfaces alone")
        }
        SetPolicy::DisableSwap(_) => says!("disable-swap", "Turn swap off, now and at boot"),
        SetPolicy::PermissiveSelinux => says!("set-selinux", "Make SELinux permissive, now and at boot"),
    }
}
