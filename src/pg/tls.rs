//! libpq's `ssl*` settings, turned into a rustls configuration.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::ClientConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use sha2::{Digest, Sha256, Sha384, Sha512};
use x509_cert::der::Decode;
use x509_cert::der::oid::db::rfc5912 as oids;

use super::keywords::one_of;
use crate::error::{Error, Result};
use crate::net::provider::PROVIDER;
use crate::net::tls::{self, read_certificates, system_roots};
use crate::net::verifier::Verifier;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SslMode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

#[derive(Clone, Debug)]
pub struct Tls {
    pub mode: SslMode,
    roots: Option<PathBuf>,
    certificate: Option<PathBuf>,
    key: Option<PathBuf>,
    /// `~/.postgresql`, which holds the default for each file that the settings do not name.
    folder: Option<PathBuf>,
    server_name_indication: bool,
    only_tls13: bool,
}

impl Tls {
    pub(super) fn from_keywords<'a>(
        get: impl Fn(&str) -> Option<&'a str>,
        folder: Option<PathBuf>,
    ) -> Result<Self> {
        let system_roots = get("sslrootcert") == Some("system");
        let mode = match get("sslmode") {
            None if system_roots => SslMode::VerifyFull,
            Some("disable") => SslMode::Disable,
            Some("allow") => SslMode::Allow,
            Some("prefer") | None => SslMode::Prefer,
            Some("require") => SslMode::Require,
            Some("verify-ca") => SslMode::VerifyCa,
            Some("verify-full") => SslMode::VerifyFull,
            Some(_) => {
                let choices = "disable, allow, prefer, require, verify-ca or verify-full";
                return Err(one_of("sslmode", choices));
            }
        };
        if system_roots && mode != SslMode::VerifyFull {
            return Err(one_of("with sslrootcert=system, sslmode", "verify-full"));
        }
        Ok(Tls {
            mode,
            roots: get("sslrootcert").map(PathBuf::from),
            certificate: get("sslcert").map(PathBuf::from),
            key: get("sslkey").map(PathBuf::from),
            folder,
            server_name_indication: get("sslsni") != Some("0"),
            only_tls13: match get("ssl_min_protocol_version").map(str::to_lowercase).as_deref() {
                None | Some("tlsv1" | "tlsv1.1" | "tlsv1.2") => false,
                Some("tlsv1.3") => true,
                Some(_) => return Err(one_of("ssl_min_protocol_version", "TLSv1.2 or TLSv1.3")),
            },
        })
    }

    /// Reads the files at each call, so that a renewed certificate counts at the next connect.
    pub fn client_config(&self) -> Result<ClientConfig> {
        let roots = self.roots()?;
        let revoked = self.file(&None, "root.crl");
        if let Some(path) = revoked.filter(|path| roots.is_some() && path.exists()) {
            return Err(Error::fatal(format!("walstep cannot check {}", path.display()))
                .fix("To go without revocation lists, move that file away"));
        }
        let verifier =
            Verifier { roots, check_name: self.mode == SslMode::VerifyFull, web_roots: None };
        let versions: &[_] =
            if self.only_tls13 { &[&rustls::version::TLS13] } else { rustls::DEFAULT_VERSIONS };
        let builder = tls::builder(verifier, versions)?;
        let mut config = match self.identity()? {
            Some(identity) => builder.with_client_cert_resolver(Arc::new(identity)),
            None => builder.with_no_client_auth(),
        };
        config.enable_sni = self.server_name_indication;
        config.alpn_protocols = vec![b"postgresql".to_vec()];
        Ok(config)
    }

    /// As in libpq, a root file that exists is used in every mode, and only `verify-*` requires it.
    fn roots(&self) -> Result<Option<Vec<CertificateDer<'static>>>> {
        match self.file(&self.roots, "root.crt") {
            Some(path) if path == Path::new("system") => system_roots().map(Some),
            Some(path) if path.exists() => read_certificates(&path).map(Some),
            _ if self.mode < SslMode::VerifyCa => Ok(None),
            path => {
                let path = path.unwrap_or_else(|| "~/.postgresql/root.crt".into());
                Err(Error::fatal(format!("the root certificate {} does not exist", path.display()))
                    .fix("Name the server's CA with sslrootcert=FILE, or use sslrootcert=system"))
            }
        }
    }

    fn identity(&self) -> Result<Option<SingleCertAndKey>> {
        let certificate = self.file(&self.certificate, "postgresql.crt");
        let Some(certificate) = certificate.filter(|path| path.exists()) else { return Ok(None) };
        let path = self.file(&self.key, "postgresql.key").unwrap_or_default();
        let unusable = |cause: String| {
            Error::fatal(format!("cannot use the client key {}: {cause}", path.display()))
                .fix("Name an unencrypted PEM key with sslkey=FILE")
        };
        let key =
            PrivateKeyDer::from_pem_file(&path).map_err(|error| unusable(error.to_string()))?;
        let key = (PROVIDER.key_provider.load_private_key(key))
            .map_err(|error| unusable(error.to_string()))?;
        // Built by hand, because rustls's shortcut parses the certificate and refuses X.509 v1.
        Ok(Some(CertifiedKey::new(read_certificates(&certificate)?, key).into()))
    }

    fn file(&self, named: &Option<PathBuf>, default: &str) -> Option<PathBuf> {
        named.clone().or_else(|| Some(self.folder.as_ref()?.join(default)))
    }
}

/// SCRAM's `tls-server-end-point`: the certificate's hash, by its own signature's hash function.
pub fn channel_binding(certificate: &[u8]) -> Option<Vec<u8>> {
    match x509_cert::Certificate::from_der(certificate).ok()?.signature_algorithm.oid {
        oids::SHA_1_WITH_RSA_ENCRYPTION
        | oids::SHA_256_WITH_RSA_ENCRYPTION
        | oids::ECDSA_WITH_SHA_256 => Some(Sha256::digest(certificate).to_vec()),
        oids::SHA_384_WITH_RSA_ENCRYPTION | oids::ECDSA_WITH_SHA_384 => {
            Some(Sha384::digest(certificate).to_vec())
        }
        oids::SHA_512_WITH_RSA_ENCRYPTION => Some(Sha512::digest(certificate).to_vec()),
        _ => None,
    }
}
