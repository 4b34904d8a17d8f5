//! Transfers go on beside other work, and nothing starts before what it needs is there.

use quorate_model::base::ImageArchive;

use super::*;

/// The steps that load this image on a host.
fn loading<'a>(plan: &'a Plan, host: &str, image: &str) -> Vec<&'a Step> {
    let steps = of_kind(plan, "load-images").into_iter().filter(|step| step.host == Some(name(host)));
    steps.filter(|step| step.action.summary().contains(image)).collect()
}

fn on<'a>(plan: &'a Plan, host: &str, summary: &str) -> &'a Step {
    let is_it =
        |step: &&Step| step.action.summary().contains(summary) && step.host.as_ref().is_none_or(|it| *it == name(host));
    plan.steps.iter().find(is_it).unwrap()
}

#[test]
fn only_the_first_control_planes_start_before_they_have_every_image() {
    let cluster = testing::cluster();
    let plan = World::blank(&cluster).plan(&cluster);
    for host in ["n1", "n2", "n4"] {
        let (kubelet, proxy) = (on(&plan, host, "Start kubelet"), loading(&plan, host, "kube-proxy")[0]);
        assert!(depends(&plan, kubelet, loading(&plan, host, "pause")[0]));
        assert_eq!(depends(&plan, kubelet, proxy), host == "n4");
    }
    for pods in ["Apply kube-proxy", "Apply CoreDNS"] {
        assert!(depends(&plan, on(&plan, "n1", pods), loading(&plan, "n3", "coredns")[0]));
    }
}

#[test]
fn a_restored_cluster_has_pods_at_once_so_no_image_is_put_off() {
    let cluster = testing::cluster();
    let mut world = World::blank(&cluster);
    world.observed.restored = Some(cluster.settings.clone());
    let plan = world.plan(&cluster);
    assert!(depends(&plan, on(&plan, "n1", "Start kubelet"), loading(&plan, "n1", "kube-proxy")[0]));
}

#[test]
fn a_joiner_has_its_control_plane_s_images_first_and_the_rest_before_its_kubelet() {
    let (mut world, cluster) = (World::running(&cluster_of(&[PLANE])), cluster_of(&[PLANE, PLANE]));
    world.wipe(&cluster.hosts[&name("n2")]);
    let plan = world.plan(&cluster);
    let (learner, late) = (on(&plan, "n2", "as a learner"), loading(&plan, "n2", "kube-proxy")[0]);
    assert!(depends(&plan, learner, loading(&plan, "n2", "kube-apiserver")[0]) && !depends(&plan, learner, late));
    assert!(depends(&plan, on(&plan, "n2", "Start kubelet"), late));
}

#[test]
fn each_architecture_gets_its_own_files_and_each_archive_once() {
    let mut cluster = testing::cluster();
    cluster.hosts.get_mut(&name("n4")).unwrap().platform.arch = Arch::Arm64;
    let references: BTreeSet<String> = render::images(&cluster, &cluster.hosts[&name("n1")]).into_iter().collect();
    let all_in_one =
        |arch: Arch| (arch, vec![ImageArchive { file_name: format!("{arch}.tar"), references: references.clone() }]);
    let (world, archives) = (World::blank(&cluster), [Arch::Amd64, Arch::Arm64].map(all_in_one).into());
    let plan = converge(&Inputs { archives: &archives, ..world.inputs(&cluster) });
    for (host, own, other) in [("n1", "amd64", "arm64"), ("n4", "arm64", "amd64")] {
        assert_eq!((loading(&plan, host, own).len(), loading(&plan, host, other).len()), (1, 0));
    }
    let of_worker: Vec<Program> =
        plan.programs().into_iter().filter(|(arch, _)| *arch == Arch::Arm64).map(|it| it.1).collect();
    assert_eq!(of_worker, [&[Program::Kubelet][..], &Program::RUNTIME, &Program::CNI].concat());
}
