//! What each action comes to.

use super::rotation;
use anyhow::Result;
use futures::future::try_join_all;
use quorate_model::base::Service;
use quorate_model::rpc;
use quorate_model::stored::Claim;
use quorate_planner::plan::Action;

use super::{
    Context, Task, addons, adopted, backups, drain, endpoint, etcd, files, keys, membership, nodes, pods, policy,
    reboot, recovery, services, settings, upgrade, workloads,
};
use crate::remote::{epoch, records};

pub async fn perform(action: &Action, task: &Task<'_>) -> Result<()> {
    let Context { fleet, runs, .. } = task.context;
    let record = |claim: &Claim, founders, trees| rpc::WriteClaim {
        claim: claim.clone().to_store(),
        runs: runs.clone(),
        founders,
        trees,
    };
    let saved = |place: String| task.progress.wait(format!("saved {place}"));
    match action {
        Action::Found { claim, founders } => settings::found_cluster(task, claim, founders).await,
        Action::Claim { claim, founders, trees } => task.call(record(claim, founders.clone(), trees.clone())).await,
        Action::RecordSettings { claim } => task.call(record(claim, None, [].into())).await,
        Action::ForgetFounders => task.call(rpc::ForgetFounders).await,
        Action::ShareKeys { from, names } => keys::share(task, from, names).await,
        Action::IssueCredentials { signer, credentials } => keys::issue(task, signer, credentials).await,
        Action::PrepareKernel { files, kernel } => files::prepare_kernel(task, files, kernel).await,
        Action::InstallPrograms { arch, programs } => files::install(task, *arch, programs).await,
        Action::InstallDaemon => task.call(rpc::InstallDaemon).await,
        Action::LoadImages { arch, archives, pulls } => files::load_images(task, *arch, archives, pulls).await,
        Action::PinImages(images) => task.call(images.clone()).await,
        Action::Try(trial) => super::trial::run(task, trial).await,
        Action::Configure { files, .. } => files::write(task, files, None).await,
        Action::Start { service, files } => services::start(task, *service, files).await,
        Action::Restart { service, files } => services::restart(task, *service, files, &[].into()).await,
        Action::FoundEtcd => etcd::found(task).await,
        Action::AwaitQuorum { members } => etcd::await_healthy(task, members).await,
        Action::Membership(change) => membership::run(task, change).await,
        Action::RestartPod { pod, files } => pods::restart(task, *pod, files).await,
        Action::AwaitPod(pod) => pods::await_ready(task, *pod, None).await,
        Action::StopControlPlane => pods::stop(task).await,
        Action::ApplyObjects { group, paths } => nodes::apply_objects(task, *group, paths).await,
        Action::AwaitNode { stale_heartbeat } => nodes::await_ready(task, stale_heartbeat.as_deref()).await,
        Action::MarkNode(marks) => nodes::mark(task, marks).await,
        Action::AwaitDns => nodes::await_dns(task).await,
        Action::Drain { cordon, is_abandoned } => drain::run(task, *cordon, *is_abandoned).await,
        Action::DeleteNode => drain::delete_node(task).await,
        Action::Reset => task.call(rpc::Reset).await,

        Action::SetPolicy { change, .. } => task.call(change.clone()).await,
        Action::ProvePaths { hosts } => policy::prove(task, hosts).await,

        Action::MakeEncryptionKey => task.call(rpc::MakeEncryptionKey).await,
        Action::BeginEncryptionChange => task.call(rpc::BeginEncryptionChange).await,
        Action::ConfirmEncryption { servers, phases } => {
            try_join_all(servers.iter().map(|server| settings::confirm_phase(task, server, phases))).await.map(drop)
        }
        Action::RewriteSecrets { .. } => settings::rewrite_secrets(task).await,
        Action::ConfirmKubelets { nodes } => settings::confirm_kubelets(task, nodes).await,
        Action::ProveKubeProxy { undo } => settings::prove_kube_proxy(task, undo).await,
        Action::RemoveFiles { paths, stale } => {
            task.call(rpc::RemoveFiles { paths: paths.clone(), stale: *stale }).await
        }
        Action::PlaceFiles(files) => task.call(files.clone()).await,
        Action::RunHook { command, mark, .. } => {
            task.call(command.clone()).await?;
            files::put(task, Vec::from_iter(mark.clone()), None).await
        }
        Action::MoveMember { member, url, files } => super::moves::member(task, member, url, files).await,
        Action::RedirectPeers(request) => task.call(request.clone()).await,
        Action::SetPeerUrl { id, url } => super::moves::set_peer_url(task, *id, url).await,
        Action::RestartHostPods => super::moves::restart_host_pods(task).await,
        Action::RunCommand(command) => reboot::run_command(task, command).await,
        Action::RestoreObjects { objects, .. } => addons::restore(task, objects).await,

        Action::OfferVirtualIp { virtual_ip, files } if virtual_ip.kube_vip.is_none() => {
            files::write(task, files, None).await
        }
        Action::OfferVirtualIp { files, .. } => endpoint::run_kube_vip(task, files).await,
        Action::ReleaseVirtualIp { address, files } => endpoint::release(task, *address, files).await,
        Action::RemoveKubeVip => task.call(rpc::RemoveKubeVip).await,
        Action::RevokeKubeVip => endpoint::revoke_kube_vip(task).await,
        Action::AwaitEndpoint(at) => endpoint::await_answer(task, at).await,
        Action::TrustEndpoint(_) => Ok(()),

        Action::InstallAddon { release, .. } => addons::install(task, release).await,
        Action::AwaitAddon { release, nodes } => addons::await_ready(task, release, nodes).await,
        Action::UninstallAddon(release) => addons::uninstall(task, release).await,
        Action::StartTestPods(nodes) => super::network_proof::start(task, nodes).await,
        Action::ProveNetwork => super::network_proof::prove(task).await,
        Action::AwaitDnsCache => addons::await_dns_cache(task).await,

        Action::InheritFiles(inheritance) => adopted::inherit(task, inheritance).await,
        Action::PointKubelet { kubeconfig, server } => adopted::point_kubelet(task, kubeconfig, server).await,
        Action::AwaitServer(server) => adopted::await_server(task, server).await,
        Action::PatchObject(patch) => adopted::patch(task, patch).await,
        Action::Retire => adopted::retire(task).await,
        Action::StopEtcd => task.call(rpc::StopService { service: Service::Etcd }).await,

        Action::BackUp(request) => task.call((**request).clone()).await.map(saved),
        Action::TryBackup => task.call(rpc::BackUpOnSchedule).await.map(saved),
        Action::MoveBackups { to } => backups::move_to(task, to).await,
        Action::DeleteBackups(paths) => task.call(rpc::DeleteStoredBackups(paths.clone())).await,

        Action::SendPrograms { arch, programs } => files::send_all(task, *arch, programs).await,
        Action::ReplacePrograms { service, programs, files } => upgrade::replace(task, *service, programs, files).await,
        Action::AwaitKubelet(version) => workloads::await_kubelet(task, *version).await,
        Action::ConfirmUpgrade { nodes, version } => workloads::confirm(task, nodes, *version).await,
        Action::AwaitWorkloads(which) => workloads::await_rolled_out(task, *which).await,
        Action::Uncordon(reason) => drain::uncordon(task, *reason).await,

        Action::Reboot { command } => reboot::run(task, command.as_ref()).await,
        Action::Reclaim(how) => Ok(task.call(*how).await??),
        Action::Defragment { is_full } => etcd::defragment(task, *is_full).await,

        Action::Refound { claim, founders, keys, restoring } => {
            let found = rpc::FoundCluster { claim: (**claim).clone(), founders: founders.clone() };
            task.call(rpc::FoundWithAuthorities { found, keys: keys.clone(), restoring: Some(restoring.clone()) }).await
        }
        Action::StageSnapshot { snapshot, stage, tool } => backups::stage(task, snapshot, stage, *tool).await,
        Action::NoteRestore(restoring) => records::note_restore(fleet, restoring.as_ref()).await,
        Action::RaiseEpoch { members, fenced } => epoch::raise(fleet, members, None, fenced.clone()).await,
        Action::TellEpoch(request) => task.call((**request).clone()).await,
        Action::Admit(addresses) => epoch::admit(fleet, addresses).await,
        Action::SetAside => task.call(rpc::ClearEtcd { keep_data: true }).await,
        Action::WithdrawPools => workloads::withdraw_pools(task).await,
        Action::Halt => task.call(rpc::HaltControlPlane { is_everywhere: true }).await,
        Action::SwapData => task.call(rpc::SwapInRestore).await,
        Action::Resume => task.call(rpc::ResumeControlPlane).await,
        Action::KeepNodes(kept) => workloads::keep_nodes(task, kept).await,

        Action::NoteRotation(journal) => task.call(rpc::WriteRotation(journal.as_deref().cloned())).await,
        Action::WriteAuthorities(request) => task.call(request.clone()).await,
        Action::RestartKubeVip => endpoint::restart_kube_vip(task).await,
        Action::MakeNextKeys(all) => task.call(rpc::MakeNextKeys(all.clone())).await,
        Action::RestartWorkloads { is_for_all } => rotation::restart_workloads(task, *is_for_all).await,
        Action::RenewTokens => rotation::renew_tokens(task).await,
        Action::RepublishAuthorities => rotation::republish_authorities(task).await,

        Action::ConfirmRecovery(agreed) => recovery::confirm(fleet, agreed).await,
        Action::ConfirmSurvivor(agreed) => recovery::confirm_survivor(fleet, agreed).await,
        Action::StartMembers(hosts) => recovery::start(fleet, hosts, &task.progress).await,
        Action::YieldTo(survivor) => task.call(rpc::YieldTo { survivor: survivor.clone() }).await,
        Action::BeginRecovery { leaving, losses, .. } => {
            task.call(rpc::BeginRecovery { leaving: leaving.clone(), losses: losses.clone() }).await
        }
        Action::Fence(rebuild) => recovery::fence(rebuild, fleet).await,
        Action::ForceNewCluster => task.call(rpc::ForceNewCluster).await,
        Action::Shrink(rebuild) => recovery::shrink(task, rebuild).await,
        Action::FinishRecovery => task.call(rpc::FinishRecovery).await,
        Action::ReviveApi => recovery::revive_api(fleet, &task.progress).await,
    }
}
