//! The `ETCD_INITIAL_CLUSTER*` settings, which decide what a member without data does when it starts.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use quorate_model::base::is_dns_name;
use quorate_model::cluster::{Member, MemberId, PeerUrl};
use quorate_model::stored::{Claim, Founders};

pub fn founding(claim: &Claim, founders: &Founders) -> Result<String> {
    ensure!(founders.contains_key(&claim.name), "{} is not one of etcd's first members", claim.name);
    file(claim, &entries(founders.iter().map(|(name, url)| (name.as_str(), url))), "new")
}

pub fn joining(claim: &Claim, own: MemberId, members: &[Member]) -> Result<String> {
    file(claim, &initial_cluster(own, claim.name.as_str(), members)?, "existing")
}

/// `existing` founds nothing, and with no peer to ask, an empty member cannot learn its old identity. It exits.
pub fn sealed(claim: &Claim) -> Result<String> {
    file(claim, &entries([(claim.name.as_str(), &claim.addresses.peer_url())]), "existing")
}

/// etcd finds itself in this list by name, and all others by URL. Their names need only differ.
pub fn initial_cluster(own: MemberId, own_name: &str, members: &[Member]) -> Result<String> {
    ensure!(members.iter().any(|member| member.id == own), "member {own} is not in etcd's member list");
    let mut taken = BTreeSet::from([own_name]);
    let mut named = Vec::new();
    for member in members {
        let name = if member.id == own {
            own_name.to_owned()
        } else if is_dns_name(&member.name) && taken.insert(&member.name) {
            member.name.clone()
        } else {
            format!("member_{}", member.id)
        };
        named.push((name, &member.peer_urls));
    }
    Ok(entries(named.iter().flat_map(|(name, urls)| urls.iter().map(|url| (name.as_str(), url)))))
}

fn entries<'a>(members: impl IntoIterator<Item = (&'a str, &'a PeerUrl)>) -> String {
    members.into_iter().map(|(name, url)| format!("{name}={url}")).collect::<Vec<_>>().join(",")
}

fn file(claim: &Claim, cluster: &str, state: &str) -> Result<String> {
    let mut text = String::from("# Written by Quorate. etcd reads these only while it has no data.\n");
    for (suffix, value) in [("", cluster), ("_STATE", state), ("_TOKEN", &claim.cluster.id)] {
        let plain = value.chars().all(|letter| letter.is_ascii_alphanumeric() || "=,:/.-_[]".contains(letter));
        ensure!(plain, "{value:?} cannot be a value of ETCD_INITIAL_CLUSTER{suffix}");
        text.push_str(&format!("ETCD_INITIAL_CLUSTER{suffix}={value}\n"));
    }
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_member_gets_a_name_of_its_own() {
        let member = |id, name: &str| Member {
            id: MemberId(id),
            name: name.into(),
            peer_urls: vec![PeerUrl::reported_by_etcd(format!("u{id}"))],
            learner: false,
        };
        let members = [member(1, "n1"), member(2, "n4"), member(3, ""), member(4, ""), member(5, "a,b\n")];
        let list = initial_cluster(MemberId(4), "n4", &members).unwrap();
        assert_eq!(list, "n1=u1,member_2=u2,member_3=u3,n4=u4,member_5=u5");
        assert!(initial_cluster(MemberId(6), "n6", &members).is_err());
    }
}
