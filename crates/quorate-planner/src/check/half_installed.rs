//! Hosts on which kubeadm or kubespray stopped halfway, and the command that cleans just those.

use std::collections::BTreeMap;

use quorate_model::base::{
    ADMIN_CONFIG, API_PORT, Code, ETCD_DATA_DIR, Finding, KUBELET_CLIENT, NodeName, StaticPod, joined, list,
};
use quorate_model::cluster::{Maker, Member};
use quorate_model::observed::{EtcdMember, EtcdView, Facts, Installation, Observation, STOPPED_ETCD_MANIFEST};

/// One finding for each command.
pub fn findings(observed: &Observation) -> Vec<Finding> {
    let observed = &*observed.as_told();
    let mut groups: BTreeMap<(Maker, String), Vec<(&NodeName, String)>> = BTreeMap::new();
    for (name, facts) in &observed.facts {
        if let Some((maker, why)) = facts.installation.maker.zip(unfinished(name, facts, observed)) {
            let command = if maker == Maker::Kubeadm { kubeadm_cleaning(&facts.installation) } else { String::new() };
            groups.entry((maker, command)).or_default().push((name, why));
        }
    }
    let finding = |((maker, command), hosts): ((Maker, String), Vec<(&NodeName, String)>)| {
        let names: Vec<&NodeName> = hosts.iter().map(|(name, _)| *name).collect();
        let fix = match maker {
            Maker::Kubespray => format!(
                "in kubespray's folder, run `ansible-playbook -i INVENTORY --become --limit {} reset.yml`",
                joined(&names)
            ),
            _ => format!("as root on {}, and nowhere else, run `{command}`", list(&names)),
        };
        let finding = Code::HalfInstalled.error(format!("{maker} has left {} half installed", list(&names)), fix);
        finding.on_all(names).details(hosts.into_iter().map(|(name, why)| format!("{name}: {why}")))
    };
    groups.into_iter().map(finding).collect()
}

/// Completes kubespray's command, where the inventory is known.
pub fn name_inventory(findings: &mut [Finding], path: &str) {
    for finding in findings.iter_mut().filter(|finding| finding.code == Code::HalfInstalled) {
        finding.fix = finding.fix.replace("-i INVENTORY", &format!("-i {}", quoted(path)));
    }
}

/// Why the host is no working part of a cluster. `None` wherever cleaning it might do harm.
fn unfinished(name: &NodeName, facts: &Facts, observed: &Observation) -> Option<String> {
    let installation = &facts.installation;
    let member = installation.etcd.as_ref();
    // An operator's own CA, and the certificates that it signs, are put there before anything is installed.
    let is_supplied =
        |path: &String| ["/ca.crt", "/ca.pem", ADMIN_CONFIG, KUBELET_CLIENT].iter().any(|end| path.ends_with(end));
    let has_begun =
        !installation.control_plane.is_empty() || member.is_some() || !installation.traces.iter().all(is_supplied);
    let is_theirs = matches!(installation.maker, Some(Maker::Kubeadm | Maker::Kubespray)) && !installation.has_record;
    let serves = installation.api_server().is_some() && facts.listening.contains_key(&API_PORT);
    if is_theirs && member.is_some_and(|member| is_failed_init(name, member, observed)) {
        return Some("its API server answers, and has neither a Node nor kubeadm's configuration".to_owned());
    }
    if !is_theirs || !has_begun || may_hold_votes(name, installation, &observed.etcd) {
        return None;
    }
    let listed = member.and_then(|member| entry(member, &observed.etcd));
    let node = observed.node(installation.node_name.as_ref().unwrap_or(name));
    let is_ready = node.is_some_and(|node| node.is_ready());
    let is_admitted = installation.kubelet.as_ref().is_some_and(|kubelet| kubelet.has_kubeconfig);
    match listed {
        // It was a voter and has lost its data, which is no failed installation.
        Some(listed) if !listed.learner && !listed.name.is_empty() => None,
        Some(listed) if listed.learner => Some("its member of etcd was added, and never promoted".to_owned()),
        Some(_) => Some("its member of etcd was added, and never started".to_owned()),
        None if is_ready || serves => None,
        None if !is_admitted => {
            Some(format!("its kubelet was never admitted, and it has {}", list(&installation.traces)))
        }
        None if member.is_some_and(|member| !member.has_data) && observed.nodes.is_some() && node.is_none() => {
            Some("its etcd has never started, and it is no Node".to_owned())
        }
        None => None,
    }
}

/// `kubeadm init` gave up after its pods had started, as it does when the endpoint leads nowhere.
fn is_failed_init(name: &NodeName, member: &EtcdMember, observed: &Observation) -> bool {
    let is_alone = observed.etcd.members().len() == 1 && entry(member, &observed.etcd).is_some();
    // A cluster that has kubeadm's configuration counts as running.
    let is_empty = observed.running().is_none() && observed.nodes.as_ref().is_some_and(BTreeMap::is_empty);
    member.manifest().is_some() && is_alone && is_empty && observed.is_ready(name, StaticPod::ApiServer)
}

fn entry<'a>(member: &EtcdMember, view: &'a EtcdView) -> Option<&'a Member> {
    let own = member.peer_urls();
    view.members().iter().find(|listed| listed.peer_urls.iter().any(|url| own.contains(&url.as_str())))
}

/// Data counts as a voter's unless a quorum of the same cluster says that it is a learner's.
fn may_hold_votes(name: &NodeName, installation: &Installation, view: &EtcdView) -> bool {
    let data = view.hosts.get(name).and_then(|local| local.data);
    let has_data = data.is_some()
        || installation.etcd.as_ref().is_some_and(|member| member.has_data)
        || installation.traces.iter().any(|path| path.starts_with(ETCD_DATA_DIR) && installation.etcd.is_none());
    let quorum = view.witness().filter(|(_, witness)| witness.has_quorum).and_then(|(_, witness)| witness.data);
    let is_learner = data.zip(quorum).is_some_and(|(own, theirs)| {
        own.cluster_id == theirs.cluster_id && view.members().iter().any(|one| one.id == own.id && one.learner)
    });
    has_data && !is_learner
}

/// kubeadm's own removal of the member is skipped: it goes by address, and waits for a quorum.
fn kubeadm_cleaning(installation: &Installation) -> String {
    let mut paths = Vec::new();
    if let Some(member) = &installation.etcd {
        paths.push(quoted(&format!("{}/member", member.data_dir)));
        paths.extend(member.manifest().map(|pod| pod.path.clone()).filter(|path| path == STOPPED_ETCD_MANIFEST));
    }
    let mut commands = Vec::new();
    if installation.kubeadm.is_some() {
        commands.push("kubeadm reset --force --skip-phases=remove-etcd-member".to_owned());
    } else {
        commands.extend(installation.kubelet.is_some().then(|| "systemctl stop kubelet".to_owned()));
        paths.push("/etc/kubernetes /var/lib/kubelet/pki /var/lib/kubelet/kubeadm-flags.env".to_owned());
    }
    commands.extend((!paths.is_empty()).then(|| format!("rm -rf {}", paths.join(" "))));
    commands.join(" && ")
}

/// One word for a shell.
fn quoted(text: &str) -> String {
    let is_plain = text.chars().all(|letter| letter.is_ascii_alphanumeric() || "/._-".contains(letter));
    if is_plain { text.to_owned() } else { format!("'{}'", text.replace('\'', "'\\''")) }
}

#[cfg(test)]
mod tests {
    use quorate_model::base::Role;
    use quorate_model::cluster::{DataIdentity, MemberId, PeerUrl};
    use quorate_model::observed::{LocalEtcd, Node};

    use super::*;
    use crate::testing;
    use crate::testing::{facts, name, read};

    const POD: (&str, &str) = (
        "/etc/kubernetes/manifests/etcd.yaml",
        "{metadata: {name: etcd}, spec: {containers: [{command: [etcd, '--data-dir=/a b', --initial-advertise-peer-urls=u2]}]}}",
    );

    fn observed(hosts: &[(&str, &[(&str, &str)])]) -> Observation {
        let host =
            |&(host, files): &(&str, &[(&str, &str)])| (name(host), Facts { installation: read(files), ..facts(&[]) });
        Observation { facts: hosts.iter().map(host).collect(), ..Observation::default() }
    }

    #[test]
    fn kubesprays_hosts_share_one_command_that_leaves_out_any_with_data() {
        let begun = [("/etc/etcd.env", "")];
        let with_data = [begun[0], ("/var/lib/etcd/member", "")];
        let supplied = [("/etc/kubernetes/pki/ca.crt", ""), (ADMIN_CONFIG, ""), (KUBELET_CLIENT, "")];
        let mut found =
            findings(&observed(&[("a", &begun), ("b", &with_data), ("c", &begun), ("d", &[]), ("e", &supplied)]));
        name_inventory(&mut found, "/my hosts");
        assert_eq!(found.len(), 1);
        assert!(
            found[0].fix.ends_with("`ansible-playbook -i '/my hosts' --become --limit a,c reset.yml`"),
            "{}",
            found[0].fix
        );
    }

    #[test]
    fn a_first_control_plane_is_cleaned_only_if_its_api_shows_that_it_is_empty() {
        let mut observed = observed(&[("n2", &[POD])]);
        let peer_urls = vec![PeerUrl::reported_by_etcd("u2".into())];
        let members = Some(vec![Member { id: MemberId(2), name: "n2".into(), peer_urls, learner: false }]);
        let data = Some(DataIdentity { cluster_id: 7, id: MemberId(2) });
        observed.etcd.hosts.insert(name("n2"), LocalEtcd { data, members, has_quorum: true, ..LocalEtcd::default() });
        observed.ready_pods.insert((name("n2"), StaticPod::ApiServer));
        let one = BTreeMap::from([(name("n2"), Node::default())]);
        for (nodes, count) in [(None, 0), (Some(one), 0), (Some(BTreeMap::new()), 1)] {
            observed.nodes = nodes;
            assert_eq!(findings(&observed).len(), count);
        }
        observed.facts.get_mut(&name("n2")).unwrap().record = Some(testing::record(&testing::host(2, &[Role::Etcd])));
        assert_eq!(findings(&observed), []);
    }

    #[test]
    fn a_member_is_cleaned_only_if_it_never_voted() {
        let fix = |own_name: &str, learner: bool, has_data: bool, has_quorum: bool| {
            let mut observed = observed(&[("n2", &[POD, ("/usr/bin/kubeadm", "")])]);
            let data = |id| Some(DataIdentity { cluster_id: 7, id: MemberId(id) });
            let peer_urls = vec![PeerUrl::reported_by_etcd("u2".into())];
            let members = Some(vec![Member { id: MemberId(2), name: own_name.into(), peer_urls, learner }]);
            observed
                .etcd
                .hosts
                .insert(name("n1"), LocalEtcd { data: data(1), members, has_quorum, ..LocalEtcd::default() });
            observed
                .etcd
                .hosts
                .insert(name("n2"), LocalEtcd { data: data(2).filter(|_| has_data), ..LocalEtcd::default() });
            findings(&observed).pop().map(|finding| finding.fix)
        };
        let command = "`kubeadm reset --force --skip-phases=remove-etcd-member && rm -rf '/a b/member'`";
        assert!(fix("", false, false, false).unwrap().ends_with(command));
        assert!(fix("n2", true, true, true).is_some());
        // Without a quorum, the list may not show its promotion yet.
        assert_eq!(fix("n2", true, true, false), None);
        assert_eq!((fix("n2", false, true, true), fix("n2", false, false, true)), (None, None));
    }
}
