//! Deliberate bugs in real plans. The verifier must pass each plan without its bug, and name the rule with it.

use quorate_model::base::{Role, StaticPod};
use quorate_planner::plan::renewal::Certified;
use quorate_planner::plan::verify::{Rule, verify};
use quorate_planner::plan::{self, Action, Plan, Step, maintenance, restore};
use quorate_planner::testing::{self, name};

use crate::schedule::{User, inputs, starts};
use crate::world::Machine;

/// Three control planes with etcd, and the worker n4.
fn usual() -> User {
    starts().swap_remove(2)
}

fn catches(user: &User, mut plan: Plan, rule: Rule, bug: impl FnOnce(&mut Plan)) {
    let judge = |plan: &Plan| {
        verify(plan.clone(), &user.cluster, &user.world.observe().0, &[]).err().map(|violation| violation.rule)
    };
    assert_eq!(judge(&plan), None);
    bug(&mut plan);
    assert_eq!(judge(&plan), Some(rule));
}

fn nth<'a>(plan: &'a mut Plan, place: usize, summary: &str) -> &'a mut Step {
    plan.steps.iter_mut().filter(|step| step.action.summary().starts_with(summary)).nth(place).unwrap()
}

/// Leaves a step in its place that does nothing.
fn forget(plan: &mut Plan, place: usize, summary: &str) {
    nth(plan, place, summary).action = Action::AwaitDns;
}

fn with_new_flags() -> User {
    let mut user = usual();
    user.cluster.settings.tuning.api_server.args.insert("event-ttl".into(), "2h".into());
    user.cluster.settings.tuning.etcd.args.insert("snapshot-count".into(), "5".into());
    user
}

fn upgrading() -> User {
    let mut user = usual();
    user.cluster.settings.versions.kubernetes.minor += 1;
    user
}

fn with_new_worker() -> User {
    let (mut user, host) = (usual(), testing::host(5, &[Role::Worker]));
    user.world.machines.insert(host.name.clone(), Machine::blank(&host));
    user.cluster.hosts.insert(host.name.clone(), host);
    user
}

fn removing(host: &str) -> (User, Plan) {
    let mut user = usual();
    let ((observed, contents), host) = (user.world.observe(), user.cluster.hosts.remove(&name(host)).unwrap());
    let shelves = observed.facts.keys().map(|name| (name.clone(), Default::default())).collect();
    let plan = plan::remove(
        &inputs(&user.cluster, &observed, &contents),
        &host.name,
        Some(host.addresses.peer_url()),
        &shelves,
    );
    (user, plan)
}

#[test]
fn two_api_servers_at_once() {
    let mut user = starts().swap_remove(5);
    user.cluster.settings.tuning.api_server.args.insert("event-ttl".into(), "2h".into());
    catches(&user, user.apply(), Rule::ApiServer, |plan| nth(plan, 1, "Restart kube-apiserver").needs.clear());
}

#[test]
fn two_members_at_once() {
    let user = with_new_flags();
    catches(&user, user.apply(), Rule::Quorum, |plan| nth(plan, 1, "Restart etcd").needs.clear());
}

#[test]
fn a_restart_that_goes_on_after_the_last_one_failed() {
    let user = with_new_flags();
    catches(&user, user.apply(), Rule::Quorum, |plan| {
        let second = nth(plan, 1, "Restart etcd");
        second.after = std::mem::take(&mut second.needs);
    });
}

#[test]
fn a_reboot_before_the_last_member_is_back() {
    let user = usual();
    let plan = maintenance::reboot(
        &user.cluster,
        &user.world.observe().0,
        &[name("n2"), name("n3")].into(),
        &[].into(),
        &Action::Reboot { command: None },
    );
    catches(&user, plan, Rule::Quorum, |plan| forget(plan, 0, "Wait for etcd"));
}

#[test]
fn an_outage_that_is_not_declared() {
    let user = starts().swap_remove(1);
    let plan = maintenance::defragment(&user.cluster, &user.world.observe().0);
    catches(&user, plan, Rule::Quorum, |plan| plan.steps[0].disruption = None);
}

#[test]
fn a_kubelet_before_its_api_server() {
    let user = upgrading();
    catches(&user, user.apply(), Rule::Skew, |plan| nth(plan, 3, "Cordon").needs.clear());
}

#[test]
fn a_scheduler_before_the_last_api_server() {
    let user = upgrading();
    catches(&user, user.apply(), Rule::Skew, |plan| {
        let first = nth(plan, 0, &format!("Restart {}", StaticPod::ApiServer)).id;
        nth(plan, 0, "Restart kube-scheduler").needs = [first].into();
    });
}

#[test]
fn an_upgrade_without_its_backup() {
    let user = upgrading();
    catches(&user, user.apply(), Rule::Data, |plan| forget(plan, 0, "Take a backup"));
}

#[test]
fn a_wipe_before_its_copy() {
    let mut user = usual();
    let observed = user.world.observe().0;
    let source = user.source(&observed);
    let plan = restore::in_place(&user.cluster, &observed, &restore::Programs::default(), &source);
    catches(&user, plan, Rule::Data, |plan| forget(plan, 1, "Unpack the snapshot"));
}

#[test]
fn a_reset_of_a_host_that_still_votes() {
    let (user, plan) = removing("n3");
    catches(&user, plan, Rule::Data, |plan| forget(plan, 0, "Remove etcd member"));
}

#[test]
fn a_node_deleted_with_its_pods_on_it() {
    let (user, plan) = removing("n4");
    catches(&user, plan, Rule::Data, |plan| forget(plan, 0, "Cordon"));
}

#[test]
fn a_key_to_a_worker() {
    let user = with_new_worker();
    catches(&user, user.apply(), Rule::Secrets, |plan| {
        nth(plan, 0, "Copy ca.crt").action =
            Action::ShareKeys { from: name("n1"), names: ["ca.key".to_owned()].into() };
    });
}

#[test]
fn a_control_planes_certificates_to_a_worker() {
    let user = usual();
    let (observed, contents) = user.world.observe();
    let keys = contents.hosts.into_iter().map(|(name, host)| (name, host.keys)).collect();
    let plan = Certified { cluster: &user.cluster, observed: &observed, keys: &keys }.renew();
    catches(&user, plan, Rule::Secrets, |plan| nth(plan, 0, "Issue").host = Some(name("n4")));
}

#[test]
fn a_node_left_cordoned() {
    let user = upgrading();
    catches(&user, user.apply(), Rule::Cordon, |plan| forget(plan, 2, "Uncordon"));
}

#[test]
fn a_file_before_its_record() {
    let user = with_new_worker();
    catches(&user, user.apply(), Rule::Record, |plan| nth(plan, 0, "Install").needs.clear());
}

#[test]
fn a_cycle() {
    let user = with_new_flags();
    catches(&user, user.apply(), Rule::Order, |plan| plan.steps[0].needs = [1].into());
}
