//! Judges a CA that the operator brings, before a cluster is founded on it.

use anyhow::{Context, Result, ensure};
use quorate_model::base::Secret;
use time::OffsetDateTime;

use crate::x509;

/// The certificate and key as hosts store them.
///
/// Of a chain, only the certificate that signs is kept. With its parents, the cluster would trust every client that
/// they have ever signed, and the controller manager would not start.
pub fn prepare(certificates: &str, key: &Secret) -> Result<(String, Secret)> {
    let chain = x509::certificates(certificates);
    ensure!(!chain.is_empty(), "its `certificate` holds no PEM certificate");
    let key = x509::private_key(key.expose()).context("its `key` cannot be used")?;
    let signs = |der: &&Vec<u8>| x509::parse(der).is_ok_and(|one| x509::is_for_key(&one, &key));
    let der = chain.iter().find(signs).context("its key belongs to none of its certificates")?;
    let own = x509::parse(der)?;
    let may_sign = own.key_usage().ok().flatten().is_none_or(|usage| usage.value.key_cert_sign());
    ensure!(own.is_ca() && may_sign, "its certificate is not that of a CA");
    let (start, end) = (own.validity().not_before.to_datetime(), own.validity().not_after.to_datetime());
    ensure!(
        (start..end).contains(&OffsetDateTime::now_utc()),
        "it is valid only from {} to {}",
        start.date(),
        end.date()
    );
    let unix = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    Ok((pem::encode_config(&pem::Pem::new("CERTIFICATE", der.clone()), unix), Secret::new(key.serialize_pem())))
}

/// Whether two PEM files have a certificate in common, however each is laid out.
pub fn overlap(one: &str, other: &str) -> bool {
    let other = x509::certificates(other);
    x509::certificates(one).iter().any(|der| other.contains(der))
}

#[cfg(test)]
mod tests {
    use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

    use super::*;

    fn params(name: &str) -> CertificateParams {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, name);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params
    }

    #[test]
    fn of_a_chain_only_the_signing_certificate_is_kept() {
        let root = CertifiedIssuer::self_signed(params("root"), KeyPair::generate().unwrap()).unwrap();
        let key = KeyPair::generate().unwrap();
        let own = params("intermediate").signed_by(&key, &root).unwrap().pem();
        for chain in [format!("{own}{}", root.pem()), format!("{}{own}", root.pem()).replace('\n', "\r\n")] {
            let (kept, _) = prepare(&chain, &Secret::new(key.serialize_pem())).unwrap();
            assert!(overlap(&kept, &own) && overlap(&kept, &chain) && !overlap(&kept, &root.pem()));
        }
    }

    #[test]
    fn what_cannot_sign_is_refused() {
        let (key, other) = (KeyPair::generate().unwrap(), KeyPair::generate().unwrap());
        let (mut expired, mut leaf) = (params("old"), params("leaf"));
        (expired.not_after, leaf.is_ca) = (rcgen::date_time_ymd(2001, 1, 1), IsCa::ExplicitNoCa);
        for (params, signer, words) in [
            (expired, &key, "to 2001-01-01"),
            (leaf, &key, "not that of a CA"),
            (params("ca"), &other, "belongs to none"),
        ] {
            let error = prepare(&params.self_signed(signer).unwrap().pem(), &Secret::new(key.serialize_pem()));
            assert!(error.unwrap_err().to_string().contains(words), "{words}");
        }
    }
}
