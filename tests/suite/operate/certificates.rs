//! Makes the certificates that the TLS tests present, sound and unsound.

use base64::prelude::{BASE64_STANDARD, Engine};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, IsCa, Issuer, KeyPair,
    SigningKey,
};
use x509_cert::der::asn1::BitString;
use x509_cert::der::{Decode, Encode};

/// A certificate yet to be signed, with a key of its own.
pub struct Draft {
    pub params: CertificateParams,
    key: KeyPair,
    version_1: bool,
}

pub struct Identity {
    issuer: Issuer<'static, KeyPair>,
    pub certificate: String,
    /// The certificate and those above it, without the root, as a server presents them.
    pub chain: String,
    is_root: bool,
}

pub fn named(common_name: &str, alternatives: &[&str]) -> Draft {
    let alternatives: Vec<_> = alternatives.iter().map(|name| name.to_string()).collect();
    let mut params = CertificateParams::new(alternatives).unwrap();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    Draft { params, key: KeyPair::generate().unwrap(), version_1: false }
}

pub fn authority(name: &str) -> Draft {
    named(name, &[]).with(|it| it.is_ca = IsCa::Ca(BasicConstraints::Unconstrained))
}

impl Draft {
    pub fn with(mut self, change: impl FnOnce(&mut CertificateParams)) -> Self {
        change(&mut self.params);
        self
    }

    pub fn expired(self) -> Self {
        self.with(|it| it.not_after = rcgen::date_time_ymd(2020, 1, 1))
    }

    pub fn version_1(self) -> Self {
        Draft { version_1: true, ..self }
    }

    pub fn self_signed(self) -> Identity {
        let signed = self.params.self_signed(&self.key).unwrap();
        let certificate = pem(signed.der(), self.version_1.then_some(&self.key));
        let issuer = Issuer::new(self.params, self.key);
        Identity { issuer, chain: certificate.clone(), certificate, is_root: true }
    }

    pub fn signed_by(self, above: &Identity) -> Identity {
        let signed = self.params.signed_by(&self.key, &above.issuer).unwrap();
        let certificate = pem(signed.der(), self.version_1.then_some(above.issuer.key()));
        let chain = certificate.clone() + if above.is_root { "" } else { &above.chain };
        Identity { issuer: Issuer::new(self.params, self.key), certificate, chain, is_root: false }
    }
}

impl Identity {
    pub fn key(&self) -> String {
        self.issuer.key().serialize_pem()
    }
}

/// rcgen writes only version 3, so version 1 is made by stripping that and signing again.
fn pem(der: &[u8], as_version_1_by: Option<&KeyPair>) -> String {
    let mut certificate = x509_cert::Certificate::from_der(der).unwrap();
    if let Some(key) = as_version_1_by {
        let body = &mut certificate.tbs_certificate;
        (body.version, body.extensions) = (x509_cert::Version::V1, None);
        let signature = key.sign(&body.to_der().unwrap()).unwrap();
        certificate.signature = BitString::from_bytes(&signature).unwrap();
    }
    let text = BASE64_STANDARD.encode(certificate.to_der().unwrap());
    let lines: Vec<_> = text.as_bytes().chunks(64).map(String::from_utf8_lossy).collect();
    format!("-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n", lines.join("\n"))
}
