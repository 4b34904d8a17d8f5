//! Reads keys and certificates. No error quotes its input, which may be a key.

pub mod authority;

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use aws_lc_rs::signature::{
    ECDSA_P521_SHA256_ASN1, ECDSA_P521_SHA384_ASN1, ECDSA_P521_SHA512_ASN1, UnparsedPublicKey, VerificationAlgorithm,
};
use quorate_model::base::{Issued, Profile};
use rcgen::KeyPair;
use x509_parser::prelude::{FromDer, GeneralName, X509Certificate};

/// The first private key in `text`: PKCS#8, or PKCS#1 and SEC 1 as Go writes them.
pub fn private_key(text: &str) -> Result<KeyPair> {
    let block = blocks(text).find(|block| block.tag().ends_with("PRIVATE KEY")).context("it holds no private key")?;
    KeyPair::try_from(block.contents()).ok().context("its key is damaged, encrypted or of an unknown kind")
}

/// The DER of each certificate in `text`.
pub fn certificates(text: &str) -> Vec<Vec<u8>> {
    blocks(text).filter(|block| block.tag() == "CERTIFICATE").map(pem::Pem::into_contents).collect()
}

fn blocks(text: &str) -> impl Iterator<Item = pem::Pem> {
    pem::parse_many(text).unwrap_or_default().into_iter()
}

pub fn parse(der: &[u8]) -> Result<X509Certificate<'_>> {
    Ok(X509Certificate::from_der(der).ok().context("the certificate is damaged")?.1)
}

pub fn is_for_key(certificate: &X509Certificate, key: &KeyPair) -> bool {
    *certificate.public_key().subject_public_key.data == *key.public_key_raw()
}

fn has_signed(authority: &[u8], certificate: &[u8]) -> bool {
    let (Ok(authority), Ok(certificate)) = (parse(authority), parse(certificate)) else { return false };
    let key = authority.public_key();
    // x509-parser does not know the curve P-521.
    let by_library = |algorithm: &'static dyn VerificationAlgorithm| {
        let key = UnparsedPublicKey::new(algorithm, &key.subject_public_key.data);
        key.verify(certificate.tbs_certificate.as_ref(), &certificate.signature_value.data).is_ok()
    };
    let rarer = [&ECDSA_P521_SHA512_ASN1, &ECDSA_P521_SHA384_ASN1, &ECDSA_P521_SHA256_ASN1];
    authority.subject().as_raw() == certificate.issuer().as_raw()
        && (certificate.verify_signature(Some(key)).is_ok() || rarer.into_iter().any(|one| by_library(one)))
}

/// `first`, and then each one's signer, as far as `pool` has them.
pub fn chain_from(first: &[u8], pool: &[Vec<u8>]) -> Vec<Vec<u8>> {
    let mut chain = vec![first.to_vec()];
    while let Some(next) =
        pool.iter().find(|one| !chain.contains(one) && chain.last().is_some_and(|last| has_signed(one, last)))
    {
        chain.push(next.clone());
    }
    chain
}

/// Whether a kubeconfig's CAs are those of the CA's file. Of an intermediate's file, kubeadm takes only the first.
pub fn trusts_the_same(trusted: &str, authorities: &str) -> bool {
    let (trusted, all) = (certificates(trusted), certificates(authorities));
    trusted == all || matches!(&trusted[..], [only] if all.contains(only) && chain_from(only, &all).len() == all.len())
}

/// What a leaf says, if it belongs to the key and one of the authorities signed it. All three are PEM.
pub fn verify(certificate: &str, key: &str, authorities: &str) -> Result<Issued> {
    let first = certificates(certificate).into_iter().next().context("it holds no certificate")?;
    ensure!(is_for_key(&parse(&first)?, &private_key(key)?), "it was made for another key");
    Ok(signed_by(certificate, authorities)?.0)
}

/// What a leaf says, and its public key as PEM, if one of the authorities signed it.
pub fn signed_by(certificate: &str, authorities: &str) -> Result<(Issued, String)> {
    let chain = certificates(certificate);
    let first = chain.first().context("it holds no certificate")?;
    let leaf = parse(first)?;
    let trusted = certificates(authorities);
    let is_trusted = |der: &Vec<u8>| trusted.iter().any(|authority| has_signed(authority, der));
    // Or whoever has a leaf could vouch for any other.
    let issuers = Vec::from_iter(chain.iter().filter(|der| parse(der).is_ok_and(|one| one.is_ca())).cloned());
    ensure!(chain_from(first, &issuers).iter().any(is_trusted), "another CA signed it");
    let issued = Issued { profile: profile(&leaf)?, not_after: leaf.validity().not_after.timestamp(), server: None };
    Ok((issued, pem::encode(&pem::Pem::new("PUBLIC KEY", leaf.public_key().raw))))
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
