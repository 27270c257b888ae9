//! Checks a server's certificate as libpq does.
//!
//! rustls follows the web's rules. The certificates that Postgres's manual teaches people to make
//! break those rules: X.509 v1, self-signed with `CA:TRUE`, the host in the common name. So this
//! module checks a "plain" chain (no name constraints or unknown critical extensions) itself, and
//! leaves other chains to rustls. The server must always prove that it holds the certificate's key.

use std::net::IpAddr;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, ServerName, SignatureVerificationAlgorithm, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use x509_cert::Certificate;
use x509_cert::der::oid::db::{rfc4519, rfc5280};
use x509_cert::der::{Any, Decode, Encode};
use x509_cert::ext::pkix::name::GeneralName;
use x509_cert::ext::pkix::{BasicConstraints, ExtendedKeyUsage, KeyUsage, SubjectAltName};

use super::provider::PROVIDER;

const MOST_INTERMEDIATES: u8 = 6;

#[derive(Debug)]
pub struct Verifier {
    /// With `None`, any certificate is accepted: the connection is encrypted, to an unknown peer.
    pub roots: Option<Vec<CertificateDer<'static>>>,
    pub check_name: bool,
    /// For HTTPS: roots that are checked by rustls's rules alone, and are tried first.
    pub web_roots: Option<RootCertStore>,
}

impl Verifier {
    fn by_libpq_rules(
        &self,
        end_entity: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        host: &ServerName<'_>,
        now: UnixTime,
    ) -> Result<(), Error> {
        let Some(roots) = &self.roots else { return Ok(()) };
        let leaf = parse(end_entity)?;
        check_dates(&leaf, now)?;
        // rustls does not check a root. libpq requires it unexpired, and not marked "not a CA".
        let is_fit = |root: Certificate| {
            check_dates(&root, now).is_ok() && may_sign(&root, 0).unwrap_or(true)
        };
        let issuers = roots.iter().filter(|root| parse(root).map_or(true, is_fit));
        let plain = roots.iter().any(|root| root.as_ref() == end_entity.as_ref())
            || has_plain_chain(
                &leaf,
                intermediates,
                issuers.clone().flat_map(parse).collect(),
                now,
            );
        if !plain {
            let mut store = RootCertStore::empty();
            store.add_parsable_certificates(issuers.cloned());
            check_web_chain(end_entity, intermediates, &store, now)
                .map_err(|_| CertificateError::UnknownIssuer)?;
        }
        // rustls checks a CA's name constraints against the alternative names alone, so the common
        // name counts only in a plain chain.
        if self.check_name && !is_named(&leaf, &host.to_str(), plain) {
            return Err(CertificateError::NotValidForName.into());
        }
        Ok(())
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        host: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let by_web_rules = self.web_roots.as_ref().map(|roots| {
            verify_server_name(&check_web_chain(leaf, intermediates, roots, now)?, host)
        });
        let by_libpq_rules = || self.by_libpq_rules(leaf, intermediates, host, now);
        match by_web_rules {
            // If both checks fail, rustls's error says more, unless it is about the format.
            None | Some(Err(Error::InvalidCertificate(CertificateError::Other(_)))) => {
                by_libpq_rules()?
            }
            Some(outcome) => outcome.or_else(|refusal| by_libpq_rules().or(Err(refusal)))?,
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls12_signature(message, certificate, signed, algorithms()).or_else(|_| {
            let scheme = algorithms().mapping.iter().find(|(scheme, _)| *scheme == signed.scheme);
            let algorithms = scheme.map_or(&[][..], |(_, algorithms)| algorithms);
            signed_by(&parse(certificate)?, algorithms, message, signed.signature())
                .then(HandshakeSignatureValid::assertion)
                .ok_or(CertificateError::BadSignature.into())
        })
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls13_signature(message, certificate, signed, algorithms()).or_else(|_| {
            let key = parse(certificate)?.tbs_certificate.subject_public_key_info.to_der();
            let key = key.map_err(|_| CertificateError::BadEncoding)?.into();
            crypto::verify_tls13_signature_with_raw_key(message, &key, signed, algorithms())
        })
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        algorithms().supported_schemes()
    }
}

fn algorithms() -> &'static WebPkiSupportedAlgorithms {
    &PROVIDER.signature_verification_algorithms
}

/// Whether signatures lead from `leaf` to a root. Among the signers, only a root may be X.509 v1.
fn has_plain_chain(
    leaf: &Certificate,
    intermediates: &[CertificateDer<'_>],
    roots: Vec<Certificate>,
    now: UnixTime,
) -> bool {
    let intermediates: Vec<_> = intermediates.iter().flat_map(parse).collect();
    let mut subject = leaf;
    for below in 0..=MOST_INTERMEDIATES {
        let issued = |issuer: &&Certificate| {
            issuer.tbs_certificate.subject == subject.tbs_certificate.issuer
                && check_dates(issuer, now).is_ok()
                && is_plain(issuer)
                && is_plain(subject)
                && subject.tbs_certificate.to_der().is_ok_and(|body| {
                    signed_by(issuer, algorithms().all, &body, subject.signature.raw_bytes())
                })
        };
        if roots.iter().any(|root| may_sign(root, below).unwrap_or(true) && issued(&root)) {
            return true;
        }
        match intermediates.iter().filter(|ca| may_sign(ca, below) == Some(true)).find(issued) {
            Some(issuer) => subject = issuer,
            None => break,
        }
    }
    false
}

fn check_web_chain<'a>(
    leaf: &'a CertificateDer<'a>,
    intermediates: &[CertificateDer<'_>],
    roots: &RootCertStore,
    now: UnixTime,
) -> Result<ParsedCertificate<'a>, Error> {
    let leaf = ParsedCertificate::try_from(leaf)?;
    verify_server_cert_signed_by_trust_anchor(&leaf, roots, intermediates, now, algorithms().all)?;
    Ok(leaf)
}

fn parse(certificate: &CertificateDer<'_>) -> Result<Certificate, Error> {
    Certificate::from_der(certificate).map_err(|_| CertificateError::BadEncoding.into())
}

fn signed_by(
    signer: &Certificate,
    algorithms: &[&dyn SignatureVerificationAlgorithm],
    message: &[u8],
    signature: &[u8],
) -> bool {
    let key = &signer.tbs_certificate.subject_public_key_info;
    let Ok(kind) = Any::encode_from(&key.algorithm) else { return false };
    algorithms.iter().any(|algorithm| {
        algorithm.public_key_alg_id().as_ref() == kind.value()
            && algorithm
                .verify_signature(key.subject_public_key.raw_bytes(), message, signature)
                .is_ok()
    })
}

/// Whether the certificate is a CA that may have `below` intermediates below it. `None` if the
/// certificate does not say.
fn may_sign(certificate: &Certificate, below: u8) -> Option<bool> {
    let subject = &certificate.tbs_certificate;
    match (subject.get::<BasicConstraints>(), subject.get::<KeyUsage>()) {
        (_, Ok(Some((_, usage)))) if !usage.key_cert_sign() => Some(false),
        (Ok(found), Ok(_)) => found.map(|(_, constraints)| {
            constraints.ca && constraints.path_len_constraint.is_none_or(|most| below <= most)
        }),
        _ => Some(false),
    }
}

/// Whether the certificate is valid for servers, and has no restriction that this module ignores.
fn is_plain(certificate: &Certificate) -> bool {
    let subject = &certificate.tbs_certificate;
    let for_servers = subject.get::<ExtendedKeyUsage>().is_ok_and(|usage| {
        usage.is_none_or(|(_, usage)| usage.0.contains(&rfc5280::ID_KP_SERVER_AUTH))
    });
    for_servers
        && subject.extensions.iter().flatten().all(|extension| match extension.extn_id {
            rfc5280::ID_CE_NAME_CONSTRAINTS => false,
            rfc5280::ID_CE_BASIC_CONSTRAINTS
            | rfc5280::ID_CE_KEY_USAGE
            | rfc5280::ID_CE_EXT_KEY_USAGE
            | rfc5280::ID_CE_SUBJECT_ALT_NAME => true,
            _ => !extension.critical,
        })
}

fn check_dates(certificate: &Certificate, now: UnixTime) -> Result<(), CertificateError> {
    let validity = certificate.tbs_certificate.validity;
    if now.as_secs() < validity.not_before.to_unix_duration().as_secs() {
        Err(CertificateError::NotValidYet)
    } else if now.as_secs() > validity.not_after.to_unix_duration().as_secs() {
        Err(CertificateError::Expired)
    } else {
        Ok(())
    }
}

/// Whether the certificate names the host. The common name counts only if there is no alternative
/// name of the host's own kind, DNS name or IP address.
fn is_named(certificate: &Certificate, host: &str, by_common_name: bool) -> bool {
    let subject = &certificate.tbs_certificate;
    let Ok(extension) = subject.get::<SubjectAltName>() else { return false };
    let names = extension.map_or(Vec::new(), |(_, names)| names.0);
    let address = host.parse().ok().map(|address| match address {
        IpAddr::V4(address) => address.octets().to_vec(),
        IpAddr::V6(address) => address.octets().to_vec(),
    });
    let matches = |name: &GeneralName| match name {
        GeneralName::DnsName(name) => name_matches(name.as_str(), host),
        GeneralName::IpAddress(octets) => address.as_deref() == Some(octets.as_bytes()),
        _ => false,
    };
    let of_own_kind = |name: &GeneralName| match name {
        GeneralName::DnsName(_) => address.is_none(),
        GeneralName::IpAddress(_) => address.is_some(),
        _ => false,
    };
    let mut attributes = subject.subject.0.iter().flat_map(|part| part.0.iter());
    let common_name = attributes.find(|attribute| attribute.oid == rfc4519::CN);
    let common_name = common_name.and_then(|name| str::from_utf8(name.value.value()).ok());
    names.iter().any(matches)
        || (by_common_name
            && !names.iter().any(of_own_kind)
            && common_name.is_some_and(|name| name_matches(name, host)))
}

/// A leading `*.` stands for exactly one label.
fn name_matches(name: &str, host: &str) -> bool {
    match (name.strip_prefix("*."), host.split_once('.')) {
        (Some(domain), Some((_, rest))) => domain.eq_ignore_ascii_case(rest),
        _ => name.eq_ignore_ascii_case(host),
    }
}
