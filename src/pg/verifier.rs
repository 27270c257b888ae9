//! Judges a server's certificate as libpq does.
//!
//! rustls follows the web's rules. The certificates that Postgres's manual teaches people to make
//! break them: X.509 v1, self-signed with `CA:TRUE`, the host in the common name. So where rustls
//! refuses a chain, we still accept a certificate in date that a trusted root is, or signed itself.
//! Whatever the mode, the server must prove that it holds the certificate's key.

use std::net::IpAddr;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::crypto::WebPkiSupportedAlgorithms;
use rustls::pki_types::{CertificateDer, ServerName, SignatureVerificationAlgorithm, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use x509_cert::Certificate;
use x509_cert::der::oid::db::{rfc4519, rfc5280};
use x509_cert::der::{Any, Decode, Encode};
use x509_cert::ext::pkix::name::GeneralName;
use x509_cert::ext::pkix::{BasicConstraints, ExtendedKeyUsage, NameConstraints, SubjectAltName};

#[derive(Debug)]
pub struct Verifier {
    /// With none, any certificate will do: the link is encrypted, and the peer is unknown.
    roots: Option<Vec<CertificateDer<'static>>>,
    check_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    pub fn new(
        roots: Option<Vec<CertificateDer<'static>>>,
        check_name: bool,
        algorithms: WebPkiSupportedAlgorithms,
    ) -> Self {
        Verifier { roots, check_name, algorithms }
    }

    fn vouches_for(&self, root: &Certificate, leaf: &Certificate) -> bool {
        let (issuer, subject) = (&root.tbs_certificate, &leaf.tbs_certificate);
        let may_sign = match issuer.get::<BasicConstraints>() {
            Ok(Some((_, constraints))) => constraints.ca,
            Ok(None) => issuer.extensions.is_none(),
            Err(_) => false,
        };
        let for_servers = subject.get::<ExtendedKeyUsage>().is_ok_and(|usage| {
            usage.is_none_or(|(_, usage)| usage.0.contains(&rfc5280::ID_KP_SERVER_AUTH))
        });
        let unconstrained = matches!(issuer.get::<NameConstraints>(), Ok(None));
        let signed = || {
            let signature = leaf.signature.raw_bytes();
            subject
                .to_der()
                .is_ok_and(|body| signed_by(root, self.algorithms.all, &body, signature))
        };
        root == leaf
            || (may_sign
                && for_servers
                && unconstrained
                && subject.issuer == issuer.subject
                && signed())
    }

    fn verify_handshake(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let scheme = self.algorithms.mapping.iter().find(|(scheme, _)| *scheme == signed.scheme);
        let algorithms = scheme.map_or(&[][..], |(_, algorithms)| algorithms);
        if signed_by(&parse(certificate)?, algorithms, message, signed.signature()) {
            Ok(HandshakeSignatureValid::assertion())
        } else {
            Err(CertificateError::BadSignature.into())
        }
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        end_entity: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        server_name: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let Some(roots) = &self.roots else { return Ok(ServerCertVerified::assertion()) };
        let leaf = parse(end_entity)?;
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(roots.iter().cloned());
        let by_web_rules = ParsedCertificate::try_from(end_entity).and_then(|parsed| {
            let algorithms = self.algorithms.all;
            verify_server_cert_signed_by_trust_anchor(
                &parsed,
                &store,
                intermediates,
                now,
                algorithms,
            )
        });
        if by_web_rules.is_err() {
            check_dates(&leaf, now)?;
            if !roots.iter().flat_map(parse).any(|root| self.vouches_for(&root, &leaf)) {
                return Err(CertificateError::UnknownIssuer.into());
            }
        }
        if self.check_name && !is_named(&leaf, &server_name.to_str()) {
            return Err(CertificateError::NotValidForName.into());
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.verify_handshake(message, certificate, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let key = parse(certificate)?.tbs_certificate.subject_public_key_info.to_der();
        let key = key.map_err(|_| CertificateError::BadEncoding)?.into();
        rustls::crypto::verify_tls13_signature_with_raw_key(message, &key, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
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

/// The common name counts only if there is no alternative name of the host's own kind.
fn is_named(certificate: &Certificate, host: &str) -> bool {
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
        || (!names.iter().any(of_own_kind)
            && common_name.is_some_and(|name| name_matches(name, host)))
}

/// A leading `*.` stands for exactly one label.
fn name_matches(name: &str, host: &str) -> bool {
    match (name.strip_prefix("*."), host.split_once('.')) {
        (Some(domain), Some((_, rest))) => domain.eq_ignore_ascii_case(rest),
        _ => name.eq_ignore_ascii_case(host),
    }
}
