//! Makes keys and certificates, of kubeadm's kind and lifetime.

use anyhow::{Context, Result, ensure};
use quorate_model::base::{Profile, Span};
use quorate_shared::x509;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyIdMethod,
    KeyPair, KeyUsagePurpose, PKCS_ECDSA_P256_SHA256, PKCS_RSA_SHA256, PublicKeyData, RsaKeySize, SanType,
    SerialNumber, SigningKey, SubjectPublicKeyInfo,
};
use time::{Duration, OffsetDateTime};
use x509_parser::asn1_rs::{Any, FromDer};
use x509_parser::prelude::ParsedExtension;

const AUTHORITY_LIFETIME: Duration = Duration::days(3650);
/// A host whose clock is a little behind must accept a new certificate at once.
const BACKDATING: Duration = Duration::minutes(5);

pub(super) fn key() -> Result<KeyPair> {
    KeyPair::generate_rsa_for(&PKCS_RSA_SHA256, RsaKeySize::_2048).context("cannot make a key")
}

/// A server's is RSA, as its users may have pinned ciphers that need it. A client's is P-256, which takes no time to make.
pub(super) fn key_for(profile: &Profile) -> Result<KeyPair> {
    if profile.server { key() } else { KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256).context("cannot make a key") }
}

/// A self-signed CA certificate, as PEM.
pub(super) fn authority(name: &str, key: &KeyPair) -> Result<String> {
    let profile = Profile { common_name: name.into(), dns_names: [name.to_owned()].into(), ..Profile::default() };
    let mut params = params(&profile, AUTHORITY_LIFETIME)?;
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.key_usages.push(KeyUsagePurpose::KeyCertSign);
    Ok(params.self_signed(key)?.pem())
}

/// That one of the PEM `authorities` to which `key` belongs, and then those above it, as DER.
pub(super) fn signing_chain(authorities: &str, key: &KeyPair) -> Result<Vec<Vec<u8>>> {
    let bundle = x509::certificates(authorities);
    // A renewed CA may have kept its key.
    let own =
        bundle.iter().filter_map(|der| Some((der, x509::parse(der).ok().filter(|one| x509::is_for_key(one, key))?)));
    let newest = own.max_by_key(|(_, one)| one.validity().not_after);
    let (der, authority) = newest.context("the CA's key does not belong to its certificate")?;
    let expiry = authority.validity().not_after.to_datetime();
    ensure!(expiry > OffsetDateTime::now_utc(), "the CA expired on {}", expiry.date());
    Ok(x509::chain_from(der, &bundle))
}

/// Signs a leaf as the first of [`signing_chain`]. Gives PEM: the leaf, and then the intermediates, so that a peer
/// which trusts only the root accepts it too.
pub(super) fn leaf(
    authorities: &str,
    key: &KeyPair,
    profile: &Profile,
    public_key: &str,
    lifetime: Span,
) -> Result<String> {
    let mut chain = signing_chain(authorities, key)?;
    let authority = x509::parse(chain.first().context("there is no CA")?)?;
    let mut params = params(profile, Duration::seconds(lifetime.seconds.cast_signed()))?;
    let mut issuer = CertificateParams::default();
    for extension in authority.extensions() {
        if let ParsedExtension::SubjectKeyIdentifier(identifier) = extension.parsed_extension() {
            issuer.key_identifier_method = KeyIdMethod::PreSpecified(identifier.0.to_vec());
            params.use_authority_key_identifier_extension = true;
        }
    }
    let public_key = SubjectPublicKeyInfo::from_pem(public_key).ok().context("the public key is unreadable")?;
    if public_key.algorithm() == &PKCS_ECDSA_P256_SHA256 {
        params.key_usages.retain(|usage| *usage != KeyUsagePurpose::KeyEncipherment);
    }
    let draft = params.signed_by(&public_key, &Issuer::new(issuer, key))?;
    let leaf = with_issuer(draft.der(), authority.subject().as_raw(), key)?;
    chain.retain(|der| x509::parse(der).is_ok_and(|one| one.subject().as_raw() != one.issuer().as_raw()));
    let blocks: Vec<_> = [leaf].into_iter().chain(chain).map(|der| pem::Pem::new("CERTIFICATE", der)).collect();
    let config = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    Ok(blocks.iter().map(|block| pem::encode_config(block, config)).collect())
}

fn params(profile: &Profile, lifetime: Duration) -> Result<CertificateParams> {
    let mut params = CertificateParams::new(Vec::from_iter(profile.dns_names.iter().cloned()))?;
    params.subject_alt_names.extend(profile.addresses.iter().copied().map(SanType::IpAddress));
    params.distinguished_name = DistinguishedName::new();
    if let Some(organization) = &profile.organization {
        params.distinguished_name.push(DnType::OrganizationName, organization.as_str());
    }
    params.distinguished_name.push(DnType::CommonName, profile.common_name.as_str());
    params.is_ca = IsCa::ExplicitNoCa;
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature, KeyUsagePurpose::KeyEncipherment];
    params.extended_key_usages.extend(profile.server.then_some(ExtendedKeyUsagePurpose::ServerAuth));
    params.extended_key_usages.extend(profile.client.then_some(ExtendedKeyUsagePurpose::ClientAuth));
    let now = OffsetDateTime::now_utc();
    (params.not_before, params.not_after) = (now - BACKDATING, now + lifetime);
    // rcgen would derive the number from the key, and so repeat it on renewal.
    let mut serial = [0; 16];
    aws_lc_rs::rand::fill(&mut serial).ok().context("the system gives no random numbers")?;
    params.serial_number = Some(SerialNumber::from_slice(&serial));
    Ok(params)
}

/// Puts the CA's subject into a certificate byte for byte, and signs that again. rcgen would encode the name anew,
/// losing repeated attributes, and the leaf of such a CA could not be verified.
fn with_issuer(certificate: &[u8], issuer: &[u8], key: &KeyPair) -> Result<Vec<u8>> {
    const SEQUENCE: u8 = 0x30;
    const BIT_STRING: u8 = 0x03;
    // After the version, the serial number and the algorithm.
    const ISSUER_FIELD: usize = 3;

    let outer = fields(certificate)?;
    let [body, algorithm, _] = outer[..] else { anyhow::bail!("a certificate must have three parts") };
    let mut body = fields(body)?;
    *body.get_mut(ISSUER_FIELD).context("a certificate must have an issuer")? = issuer;
    let body = encode(SEQUENCE, &body.concat());
    let signature = encode(BIT_STRING, &[&[0][..], &key.sign(&body)?].concat());
    Ok(encode(SEQUENCE, &[&body, algorithm, &signature].concat()))
}

/// The encoded fields of a DER sequence.
fn fields(sequence: &[u8]) -> Result<Vec<&[u8]>> {
    let (mut rest, mut fields) = (Any::from_der(sequence)?.1.data, Vec::new());
    while !rest.is_empty() {
        let after = Any::from_der(rest)?.0;
        fields.push(&rest[..rest.len() - after.len()]);
        rest = after;
    }
    Ok(fields)
}

fn encode(tag: u8, contents: &[u8]) -> Vec<u8> {
    let length: Vec<u8> = contents.len().to_be_bytes().into_iter().skip_while(|&byte| byte == 0).collect();
    match contents.len() {
        short @ ..0x80 => [&[tag, short as u8], contents].concat(),
        _ => [&[tag, 0x80 | length.len() as u8], &length[..], contents].concat(),
    }
}
