//! Lists every certificate of the cluster on this host, in any layout.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::Path;

use anyhow::Result;
use aws_lc_rs::digest::{SHA256, digest};
use base64::prelude::{BASE64_STANDARD, Engine};
use quorate_model::base::{KUBELET_CLIENT, KUBERNETES_DIR, PKI_DIR};
use quorate_model::observed::{Certificate, Certificates};
use quorate_model::rpc::ListCertificates;
use quorate_shared::x509;
use serde_json::Value;
use x509_parser::prelude::{GeneralName, X509Certificate};

use crate::sys::disk::{paths_in, try_text};
use crate::sys::state::HostState;

const FOLDERS: [&str; 5] =
    [PKI_DIR, "/etc/kubernetes/pki/etcd", "/etc/kubernetes/ssl", "/etc/ssl/etcd/ssl", "/etc/quorate"];
/// Those that the kubelet rotates. Nothing checks the one that it signs itself, so that is left out.
const KUBELETS: [&str; 2] = [KUBELET_CLIENT, "/var/lib/kubelet/pki/kubelet-server-current.pem"];

/// A file's or a kubeconfig's certificates, the leaf first.
struct Stored {
    path: String,
    in_kubeconfig: bool,
    chain: Vec<Vec<u8>>,
    key: Option<String>,
}

pub(crate) fn list(state: &HostState, ListCertificates { also }: ListCertificates) -> Result<Certificates> {
    let is_certificate =
        |path: &String| path.ends_with(".crt") || (path.ends_with(".pem") && !path.ends_with("key.pem"));
    let usual = FOLDERS.iter().flat_map(|folder| paths_in(state, folder)).filter(is_certificate);
    // kubespray's `pki` is a link to its `ssl`.
    let mut seen = BTreeSet::new();
    let files = usual.chain(KUBELETS.map(str::to_owned)).chain(also);
    let files = files.filter(|path| state.path(path).canonicalize().is_ok_and(|real| seen.insert(real)));
    let mut stored: Vec<Stored> = files.filter_map(|path| from_file(state, path)).collect();
    let kubeconfigs = paths_in(state, KUBERNETES_DIR).into_iter().filter(|path| path.ends_with(".conf"));
    stored.extend(kubeconfigs.filter_map(|path| from_kubeconfig(state, path)));
    stored.sort_by(|one, other| one.path.cmp(&other.path));

    let mut authorities = Vec::new();
    for one in &stored {
        let parsed = one.chain.iter().filter_map(|der| x509::parse(der).ok());
        authorities.extend(parsed.filter(|one| one.is_ca()).map(|authority| (one.path.as_str(), authority)));
    }
    let mut certificates = Certificates::default();
    for one in &stored {
        match describe(one, &authorities) {
            Some(certificate) => certificates.found.push(certificate),
            None => certificates.damaged.push(one.path.clone()),
        }
    }
    Ok(certificates)
}

fn from_file(state: &HostState, path: String) -> Option<Stored> {
    let text = try_text(state, &path)?;
    let chain = x509::certificates(&text);
    // Keys end in `.pem` too.
    if chain.is_empty() && path.ends_with(".pem") && text.contains(" KEY-----") {
        return None;
    }
    let stem = Path::new(&path).with_extension("").display().to_string();
    let beside = || try_text(state, &format!("{stem}.key")).or_else(|| try_text(state, &format!("{stem}-key.pem")));
    let key = Some(text).filter(|text| text.contains("PRIVATE KEY")).or_else(beside);
    Some(Stored { path, in_kubeconfig: false, chain, key })
}

/// `None` for a kubeconfig that names its certificate's file or has a token, and for any other file.
fn from_kubeconfig(state: &HostState, path: String) -> Option<Stored> {
    let text = try_text(state, &path).filter(|text| text.contains("client-certificate-data"))?;
    let config: Value = serde_saphyr::from_str(&text).unwrap_or_default();
    let named = |list: &str, name: &Value| config[list].as_array()?.iter().find(|entry| entry["name"] == *name);
    let context = named("contexts", &config["current-context"]);
    let user = context.and_then(|context| named("users", &context["context"]["user"])).unwrap_or(&config["users"][0]);
    let decode = |field: &str| String::from_utf8(BASE64_STANDARD.decode(user["user"][field].as_str()?).ok()?).ok();
    let chain = x509::certificates(&decode("client-certificate-data").unwrap_or_default());
    Some(Stored { path, in_kubeconfig: true, chain, key: decode("client-key-data") })
}

fn describe(stored: &Stored, authorities: &[(&str, X509Certificate)]) -> Option<Certificate> {
    // While an authority is replaced, its file holds the old one and the new, and the key is either's.
    let chain: Vec<X509Certificate> = stored.chain.iter().filter_map(|der| x509::parse(der).ok()).collect();
    let key = stored.key.as_deref().map(x509::private_key);
    let is_keyed = |one: &X509Certificate| matches!(&key, Some(Ok(key)) if x509::is_for_key(one, key));
    let own = chain.iter().find(|one| one.is_ca() && is_keyed(one)).or(chain.first())?;
    let signer = authorities.iter().find(|(_, authority)| {
        authority.subject().as_raw() == own.issuer().as_raw()
            && own.verify_signature(Some(authority.public_key())).is_ok()
    });
    Some(Certificate {
        path: stored.path.clone(),
        in_kubeconfig: stored.in_kubeconfig,
        subject: own.subject().to_string(),
        issuer: own.issuer().to_string(),
        is_authority: own.is_ca(),
        names: names(own),
        not_before: own.validity().not_before.timestamp(),
        not_after: own.validity().not_after.timestamp(),
        public_key: hex::encode(digest(&SHA256, own.public_key().raw)),
        // A key of a kind that is not known here may well be right.
        key_matches: matches!(key, Some(Ok(_))).then(|| is_keyed(own)),
        signed_by: signer.map(|(path, _)| (*path).to_owned()),
    })
}

fn names(certificate: &X509Certificate) -> BTreeSet<String> {
    let name = |name: &GeneralName| match *name {
        GeneralName::DNSName(name) => Some(name.to_ascii_lowercase()),
        GeneralName::IPAddress(bytes) => {
            let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
            v4.or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok().map(|address| address.to_string())
        }
        _ => None,
    };
    let extension = certificate.subject_alternative_name().ok().flatten();
    extension.iter().flat_map(|names| &names.value.general_names).filter_map(name).collect()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use quorate_model::base::{Profile, Secret, Span};
    use rcgen::KeyPair;

    use super::super::issue;
    use super::super::kubeconfig::Kubeconfig;
    use super::*;

    #[test]
    fn files_and_kubeconfigs_are_listed_once_with_their_keys_and_signers() {
        let [authority_key, key] = [(); 2].map(|()| KeyPair::generate().unwrap());
        let authority = issue::authority("kubernetes", &authority_key).unwrap();
        let addresses = ["198.18.1.11".parse().unwrap()].into();
        let profile = Profile { common_name: "leaf".into(), addresses, ..Profile::default() };
        let certificate =
            issue::leaf(&authority, &authority_key, &profile, &key.public_key_pem(), Span::days(365)).unwrap();
        let (server, secret) = ("https://n1:6443".to_owned(), Secret::new(key.serialize_pem()));
        let config = Kubeconfig { server, authority: authority.clone(), certificate: certificate.clone(), key: secret };

        let root = tempfile::tempdir().unwrap();
        let state = HostState::at(root.path());
        fs::create_dir_all(state.path("/etc/kubernetes/ssl")).unwrap();
        std::os::unix::fs::symlink("ssl", state.path(PKI_DIR)).unwrap();
        for (name, text) in [
            ("ssl/ca.crt", authority.as_str()),
            ("ssl/apiserver.crt", certificate.as_str()),
            ("ssl/apiserver.key", authority_key.serialize_pem().as_str()),
            ("ssl/cut-off.crt", &certificate[..200]),
            ("admin.conf", config.to_text("a", "b", "c").expose()),
        ] {
            fs::write(state.path(KUBERNETES_DIR).join(name), text).unwrap();
        }

        let Certificates { found, damaged } = list(&state, ListCertificates::default()).unwrap();
        let keys: Vec<_> = found.iter().map(|one| (&one.path[KUBERNETES_DIR.len()..], one.key_matches)).collect();
        assert_eq!(keys, [("/admin.conf", Some(true)), ("/pki/apiserver.crt", Some(false)), ("/pki/ca.crt", None)]);
        assert_eq!(damaged, ["/etc/kubernetes/pki/cut-off.crt"]);
        let admin = &found[0];
        assert_eq!((admin.subject.as_str(), admin.issuer.as_str()), ("CN=leaf", "CN=kubernetes"));
        assert_eq!(admin.signed_by.as_deref(), Some("/etc/kubernetes/pki/ca.crt"));
        assert!(admin.in_kubeconfig && admin.is_valid_for("198.18.1.11") && found[2].is_authority);
    }
}
