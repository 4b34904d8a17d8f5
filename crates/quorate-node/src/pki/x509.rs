//! Reads keys and certificates. No error quotes its input, which may be a key.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use quorate_core::credential::{Issued, Profile};
use rcgen::KeyPair;
use x509_parser::prelude::{FromDer, GeneralName, X509Certificate};

/// The first private key in `text`: PKCS#8, or PKCS#1 and SEC 1 as Go writes them.
pub(super) fn private_key(text: &str) -> Result<KeyPair> {
    let block = blocks(text).find(|block| block.tag().ends_with("PRIVATE KEY")).context("it holds no private key")?;
    KeyPair::try_from(block.contents()).ok().context("its key is damaged, encrypted or of an unknown kind")
}

/// The DER of each certificate in `text`.
pub(super) fn certificates(text: &str) -> Vec<Vec<u8>> {
    blocks(text).filter(|block| block.tag() == "CERTIFICATE").map(pem::Pem::into_contents).collect()
}

fn blocks(text: &str) -> impl Iterator<Item = pem::Pem> {
    pem::parse_many(text).unwrap_or_default().into_iter()
}

pub(super) fn parse(der: &[u8]) -> Result<X509Certificate<'_>> {
    Ok(X509Certificate::from_der(der).ok().context("the certificate is damaged")?.1)
}

pub(super) fn is_for_key(certificate: &X509Certificate, key: &KeyPair) -> bool {
    *certificate.public_key().subject_public_key.data == *key.public_key_raw()
}

/// What a leaf says, if it belongs to the key and one of the authorities signed it. All three are PEM.
pub(super) fn verify(certificate: &str, key: &str, authorities: &str) -> Result<Issued> {
    let chain = certificates(certificate);
    let leaf = parse(chain.first().context("it holds no certificate")?)?;
    ensure!(is_for_key(&leaf, &private_key(key)?), "it was made for another key");
    let signed = |authority: X509Certificate| {
        authority.subject().as_raw() == leaf.issuer().as_raw()
            && leaf.verify_signature(Some(authority.public_key())).is_ok()
    };
    ensure!(certificates(authorities).iter().any(|der| parse(der).is_ok_and(signed)), "another CA signed it");
    Ok(Issued { profile: profile(&leaf)?, not_after: leaf.validity().not_after.timestamp(), server: None })
}

fn profile(leaf: &X509Certificate) -> Result<Profile> {
    let subject = leaf.subject();
    let usage = leaf.extended_key_usage()?.map(|usage| usage.value);
    let mut profile = Profile {
        common_name: subject.iter_common_name().find_map(|name| name.as_str().ok()).unwrap_or_default().to_owned(),
        organization: subject.iter_organization().find_map(|name| name.as_str().ok()).map(str::to_owned),
        server: usage.is_some_and(|usage| usage.server_auth),
        client: usage.is_some_and(|usage| usage.client_auth),
        ..Profile::default()
    };
    for name in leaf.subject_alternative_name()?.iter().flat_map(|names| &names.value.general_names) {
        match *name {
            GeneralName::DNSName(name) => profile.dns_names.extend([name.to_owned()]),
            GeneralName::IPAddress(bytes) => {
                let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
                profile.addresses.extend(v4.or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from)));
            }
            _ => {}
        }
    }
    Ok(profile)
}
