//! Brings hosts into the newest epoch: their dropped data goes aside, they hear of it, and the balancers take them back.

use quorate_model::rpc::TellEpoch;

use super::{Graph, Inputs, Loss, Milestone, Target};
use crate::plan::Action;

pub(super) fn converge(graph: &mut Graph, inputs: &Inputs, targets: &[Target]) {
    let observed = inputs.observed;
    let newest = observed.epochs.newest.as_ref().filter(|_| observed.running().is_some());
    let (mut fenced, mut told) = (Vec::new(), Vec::new());
    for target in targets {
        let name = target.name();
        let mut last = graph.on(name, Milestone::Claimed);
        if newest.is_some() && observed.dropped.contains_key(name) {
            let id = graph.then(Some(name), Action::SetAside, &mut last);
            graph[id].losses.extend(observed.dropped[name].then(|| Loss::HistorySetAside(name.clone())));
        }
        // An adopted host gets no record for this alone. But a daemon that heard it first would take its member for dropped.
        let can_keep =
            observed.is_recorded(name) || target.facts.record.is_none() || target.desired.daemon_config.is_some();
        if let Some(signed) = newest.filter(|_| observed.epochs.is_behind(name) && can_keep) {
            let request = TellEpoch { signed: signed.clone(), is_member: observed.has_etcd_data(name) };
            graph.then(Some(name), Action::TellEpoch(Box::new(request)), &mut last);
        }
        if newest.is_some_and(|signed| signed.epoch.fenced.contains(&target.host.addresses.advertise)) {
            fenced.push(target.host);
            told.extend(last);
        } else {
            graph.reach(Some(name), Milestone::Enrolled, last);
        }
    }
    if !fenced.is_empty() {
        let admitted =
            graph.add(None, Action::Admit(fenced.iter().map(|host| host.addresses.advertise).collect()), told);
        // Only the hosts that have heard of the epoch get its new revision.
        let tells = graph.all_that(|action| matches!(action, Action::TellEpoch(_)));
        graph[admitted].after = tells.filter(|id| !graph[admitted].needs.contains(id)).collect();
        fenced.iter().for_each(|host| graph.reach(Some(&host.name), Milestone::Enrolled, [admitted]));
    }
}
