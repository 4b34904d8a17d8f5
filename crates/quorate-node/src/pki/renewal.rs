//! A host's own part in renewing its certificates. A renewed one says what the old one said.

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use quorate_model::base::{Authority, Credential, DAEMON_USER, NodeName, Profile, Service, Span};
use quorate_model::observed::KeyPair;
use quorate_model::rpc::{InstallCredential, MakeKey, Sign};
use quorate_model::stored::Renewal;
use quorate_shared::{clock, x509};
use rcgen::CertificateParams;

use super::{credential, paths, read, signing_key};
use crate::sys::state::HostState;

/// With the profiles that they have now.
pub fn due(state: &HostState, renewal: &Renewal) -> Vec<Credential> {
    let now = clock::now();
    let due = |place: &Credential| {
        let issued = credential::inspect(state, place).ok()??;
        renewal.is_due(issued.not_after, now).then(|| place.clone().as_issued(&issued))
    };
    renewal.credentials.iter().filter_map(due).collect()
}

pub fn can_sign(state: &HostState, authority: Authority) -> bool {
    signing_key(state, &paths::authority(state, authority)).is_ok()
}

/// On a host that has the authority's key.
pub fn sign_own(state: &HostState, credential: &Credential, lifetime: Span) -> Result<String> {
    let public_key = credential::make_key(state, MakeKey { credential: credential.clone() })?;
    let (authority, profile) = (credential.authority, credential.profile.clone());
    super::sign(state, Sign { authority, profile, public_key, lifetime })
}

pub fn install(state: &HostState, credential: Credential, certificate: String) -> Result<()> {
    let stale = credential.is_kubelets().then_some(Service::Kubelet);
    credential::install(state, InstallCredential { credential, certificate, stale })
}

/// A pair's present certificate, and in base64 a signing request for its key, which the API insists on.
pub fn request_for(state: &HostState, stem: &str) -> Result<(String, String)> {
    let pair = KeyPair::at(stem);
    let key = x509::private_key(&read(state, &pair.key)?)?;
    let request = CertificateParams::default().serialize_request(&key)?.pem()?;
    Ok((read(state, &pair.certificate)?, BASE64_STANDARD.encode(request)))
}

/// Signs `old` again for the same key, if it is one of `node`'s own and still valid. So a node gains nothing but time.
pub fn extend(state: &HostState, node: &NodeName, old: &str, lifetime: Span) -> Result<String> {
    sign_again(state, Authority::Cluster, old, lifetime, |profile| is_own(profile, node))
}

/// The same for a certificate of etcd's CA.
pub fn extend_for_etcd(state: &HostState, old: &str, lifetime: Span) -> Result<String> {
    sign_again(state, Authority::Etcd, old, lifetime, |_| true)
}

fn sign_again(
    state: &HostState,
    authority: Authority,
    old: &str,
    lifetime: Span,
    is_askers: impl Fn(&Profile) -> bool,
) -> Result<String> {
    let authorities = read(state, &paths::authority(state, authority).certificate)?;
    let (issued, public_key) = x509::signed_by(old, &authorities)?;
    ensure!(issued.not_after > clock::now(), "its certificate has expired");
    ensure!(is_askers(&issued.profile), "the certificate is not that node's own");
    super::sign(state, Sign { authority, profile: issued.profile, public_key, lifetime })
}

/// The daemon's client certificate, or the kubelet's serving one.
fn is_own(profile: &Profile, node: &NodeName) -> bool {
    profile.common_name == format!("{}{node}", DAEMON_USER)
        || profile.common_name == format!("system:node:{node}") && !profile.client
}

#[cfg(test)]
mod tests {
    use quorate_model::base::CLUSTER_CA;

    use super::super::{issue, shared};
    use super::*;

    #[test]
    fn a_node_can_extend_only_its_own_valid_certificates() {
        let root = tempfile::tempdir().unwrap();
        let (state, day) = (HostState::at(root.path()), Span::days(1));
        std::fs::create_dir_all(state.path("/etc/kubernetes/pki/etcd")).unwrap();
        for (name, text) in shared::generate().unwrap() {
            std::fs::write(state.path(&format!("/etc/kubernetes/pki/{name}")), text.expose()).unwrap();
        }
        let key = issue::key().unwrap();
        let old = |authority, name: &str, client, lifetime| {
            let profile = Profile { common_name: name.into(), client, server: !client, ..Profile::default() };
            super::super::sign(&state, Sign { authority, profile, public_key: key.public_key_pem(), lifetime }).unwrap()
        };
        let extended = |old: String| extend(&state, &"n1".parse().unwrap(), &old, Span::days(9));
        let authority = read(&state, CLUSTER_CA).unwrap();
        for (name, client) in [("quorate:daemon:n1", true), ("system:node:n1", false)] {
            let new = extended(old(Authority::Cluster, name, client, day)).unwrap();
            let new = x509::verify(&new, &key.serialize_pem(), &authority).unwrap();
            assert_eq!((new.profile.common_name.as_str(), new.profile.client), (name, client));
            assert!(new.not_after > clock::now() + 8 * 86_400);
        }
        let own = old(Authority::Cluster, "quorate:daemon:n1", true, day);
        let mut forged = CertificateParams::default();
        forged.distinguished_name.push(rcgen::DnType::CommonName, "quorate:daemon:n1");
        forged.distinguished_name.push(rcgen::DnType::OrganizationName, "system:masters");
        let forged = forged.signed_by(&key, &rcgen::Issuer::from_ca_cert_pem(&own, &key).unwrap()).unwrap();
        for (old, words) in [
            (forged.pem() + &own, "another CA"),
            (old(Authority::Cluster, "quorate:daemon:n2", true, day), "not that node's own"),
            (old(Authority::Cluster, "system:node:n1", true, day), "not that node's own"),
            (old(Authority::Cluster, "kubernetes-admin", true, day), "not that node's own"),
            (old(Authority::Etcd, "quorate:daemon:n1", true, day), "another CA"),
            (old(Authority::Cluster, "quorate:daemon:n1", true, Span { seconds: 0 }), "expired"),
        ] {
            assert!(extended(old).unwrap_err().to_string().contains(words), "{words}");
        }
    }
}
