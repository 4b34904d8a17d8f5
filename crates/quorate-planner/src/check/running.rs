//! Faults of a cluster that exists already.

use std::collections::BTreeMap;

use quorate_model::base::finding::error_if;
use quorate_model::base::text::span;
use quorate_model::base::{Code, Credential, Finding, Issued, NodeName, RENEWAL_SECONDS, Role, Service, list};
use quorate_model::cluster::{Cluster, MemberId, Tuning};
use quorate_model::observed::Observation;

use crate::diagnose::{Examination, diagnose};
use crate::plan::membership::{Change, Removal};
use crate::plan::{Action, Inputs, Plan, Step};

/// Those of `doctor`'s findings about etcd that the first look shows. An alarm stops every run but the one that may end it.
pub fn etcd(cluster: &Cluster, observed: &Observation) -> Vec<Finding> {
    let Some(running) = observed.running() else { return Vec::new() };
    let of_etcd = |tuning: &Tuning| (tuning.etcd.clone(), tuning.etcd_limits.clone());
    let weigh = |finding: Finding| {
        let stops = match finding.code {
            Code::EtcdSpaceAlarm => of_etcd(&running.settings.tuning) == of_etcd(&cluster.settings.tuning),
            Code::EtcdCorruptAlarm => cluster.with_role(Role::Etcd).all(|host| observed.has_etcd_data(&host.name)),
            Code::EtcdQuotaNear | Code::ForceNewClusterLeft | Code::PeerUrlLoopback => false,
            _ => return None,
        };
        Some(error_if(stops, finding))
    };
    // None of these depends on the time.
    diagnose(&Examination::of(observed, 0), &BTreeMap::new()).into_iter().filter_map(weigh).collect()
}

/// What the plan mends by itself. `plan` and `apply` show the steps, and `check`, which shows none, names the faults.
pub fn mendable(inputs: &Inputs, plan: &Plan) -> Vec<Finding> {
    let of_step = |step: &Step| match (&step.action, &step.host) {
        (Action::Membership(Change::RemoveMember { id, host, why, .. }), _) => {
            Vec::from_iter(leftover(inputs.observed, *id, *why).map(|finding| finding.on_all(host)))
        }
        (Action::Start { service, .. }, Some(host)) => Vec::from_iter(stopped(inputs.observed, host, *service)),
        (Action::IssueCredentials { credentials, .. }, Some(host)) => {
            let has = |name: &String| inputs.contents.hosts.get(host)?.keys.issued.get(name);
            let lacking = |wanted: &Credential| lacking_names(host, wanted, has(&wanted.name)?);
            credentials.iter().filter_map(lacking).collect()
        }
        _ => Vec::new(),
    };
    let old = inputs.contents.hosts.keys().flat_map(|host| old_certificates(inputs, plan, host));
    plan.steps.iter().flat_map(of_step).chain(old).collect()
}

fn leftover(observed: &Observation, id: MemberId, why: Removal) -> Option<Finding> {
    const REMOVES: &str = "run `quorate apply`, which removes it";
    let at = list(&observed.etcd.members().iter().find(|member| member.id == id)?.peer_urls);
    let finding = match why {
        Removal::NeverStarted => {
            let message = format!("etcd counts a voter that was added at {at} and never started");
            Code::VoterNeverStarted.warning(message, REMOVES)
        }
        Removal::Learner => {
            Code::LearnerLeftover.warning(format!("a failed join has left an etcd learner at {at}"), REMOVES)
        }
        Removal::Wiped => {
            let message = format!("the host at {at} no longer has the data of the etcd voter there");
            Code::MemberWiped.warning(message, format!("{REMOVES} and joins the host again"))
        }
        Removal::Asked | Removal::DeadNewcomer => return None,
    };
    Some(finding.detail(format!("etcd has {}", observed.etcd.quorum())))
}

fn stopped(observed: &Observation, host: &NodeName, service: Service) -> Option<Finding> {
    let is_stopped = match service {
        Service::Etcd => observed.etcd.hosts.get(host).is_some_and(|local| local.data.is_some() && !local.unit_active),
        _ => {
            let is_active = observed.facts.get(host)?.services.get(&service).is_some_and(|state| state.active);
            !is_active && observed.record(host)?.owned.services.contains(&service)
        }
    };
    let (message, fix) = (format!("{} on {host} is stopped", service.name()), "run `quorate apply`, which starts it");
    is_stopped.then(|| Code::ComponentDown.warning(message, fix).on(host))
}

fn lacking_names(host: &NodeName, wanted: &Credential, has: &Issued) -> Option<Finding> {
    let addresses = wanted.profile.addresses.difference(&has.profile.addresses).map(ToString::to_string);
    let names: Vec<String> =
        wanted.profile.dns_names.difference(&has.profile.dns_names).cloned().chain(addresses).collect();
    let message = format!("the certificate {} on {host} does not name {}", wanted.name, list(&names));
    let fix = "run `quorate apply`, which issues it with every name";
    (!names.is_empty()).then(|| Code::CertificateNameMissing.warning(message, fix).on(host))
}

fn old_certificates(inputs: &Inputs, plan: &Plan, host: &NodeName) -> Vec<Finding> {
    let (issued, now) = (&inputs.contents.hosts[host].keys.issued, inputs.contents.now);
    let is_renewed = |name: &String| {
        plan.steps.iter().any(|step| match &step.action {
            Action::IssueCredentials { credentials, .. } if step.host.as_ref() == Some(host) => {
                credentials.iter().any(|credential| credential.name == *name)
            }
            _ => false,
        })
    };
    let (expired, valid): (Vec<_>, Vec<_>) = issued.iter().partition(|(_, one)| one.not_after < now);
    let expiring = valid.into_iter().filter(|(name, one)| one.not_after - now < RENEWAL_SECONDS && is_renewed(name));
    let finding = |all: Vec<(&String, &Issued)>| {
        let left = all.iter().map(|(_, one)| one.not_after - now).min()?;
        let (names, time) = (list(all.iter().map(|(name, _)| name)), span(left));
        let fix = match all.iter().all(|(name, _)| is_renewed(name)) {
            true => "run `quorate apply`, which issues certificates anew",
            false => "run `quorate doctor`, which says how to renew it",
        };
        let finding = match left {
            ..0 => Code::CertificateExpired.warning(format!("on {host}, {names} expired {time} ago"), fix),
            _ => Code::CertificateExpiring.warning(format!("on {host}, {names} will expire in {time}"), fix),
        };
        Some(finding.on(host))
    };
    [expired, expiring.collect()].into_iter().filter_map(finding).collect()
}
