//! Asks every host about its etcd member, at one moment.

use std::time::Duration;

use futures::future::join_all;
use quorate_model::base::NodeName;
use quorate_model::cluster::Member;
use quorate_model::observed::{EtcdView, Observation};
use quorate_model::rpc::{ObserveEtcd, ReadStoredMembers};

use crate::remote::fleet::Fleet;

/// A helper answers within about two seconds, whatever state its member is in.
const ANSWER_TIMEOUT: Duration = Duration::from_millis(3500);

/// A host that does not answer in time is absent from the view. So is a worker, whatever it would say.
pub async fn observe(fleet: &Fleet, hosts: impl IntoIterator<Item = NodeName>) -> EtcdView {
    observe_at(ObserveEtcd::Quickly, fleet, hosts).await
}

pub async fn observe_at(pace: ObserveEtcd, fleet: &Fleet, hosts: impl IntoIterator<Item = NodeName>) -> EtcdView {
    let trusted = fleet.trusted();
    as_told(pace, fleet, hosts.into_iter().filter(|host| trusted.contains(host))).await
}

/// With what workers say, for an observation to judge.
pub async fn as_told(pace: ObserveEtcd, fleet: &Fleet, hosts: impl IntoIterator<Item = NodeName>) -> EtcdView {
    let ask = async |host: NodeName| Some((host.clone(), fleet.ask(&host, pace.stretch(ANSWER_TIMEOUT), pace).await?));
    EtcdView { hosts: join_all(hosts.into_iter().map(ask)).await.into_iter().flatten().collect() }
}

/// As a member that runs has them, else as the databases on the disks do.
pub async fn members(fleet: &Fleet, observed: &Observation) -> Vec<Member> {
    let mut members = observed.etcd.members().to_vec();
    for name in observed.facts.keys().filter(|name| observed.etcd.members().is_empty() && observed.has_etcd_data(name))
    {
        let stored = fleet.call(name, ReadStoredMembers).await.unwrap_or_default();
        members.extend(Vec::from_iter(stored.into_iter().filter(|member| !members.contains(member))));
    }
    members
}
