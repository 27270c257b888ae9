//! What TLS needs for Postgres and HTTPS alike: a client's settings, and certificates from files.

use std::path::Path;
use std::sync::Arc;

use rustls::client::WantsClientCert;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ConfigBuilder, SupportedProtocolVersion};

use super::provider::PROVIDER;
use super::verifier::Verifier;
use crate::error::{Error, Result};

pub fn builder(
    verifier: Verifier,
    versions: &[&'static SupportedProtocolVersion],
) -> Result<ConfigBuilder<ClientConfig, WantsClientCert>> {
    let builder = ClientConfig::builder_with_provider(PROVIDER.clone())
        .with_protocol_versions(versions)
        .map_err(|error| Error::fatal(format!("cannot set up TLS: {error}")))?;
    Ok(builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier)))
}

/// An unreadable file of roots is left out, but a lack of file descriptors is an error.
pub fn system_roots() -> Result<Vec<CertificateDer<'static>>> {
    let found = rustls_native_certs::load_native_certs();
    let causes = found.errors.iter().filter_map(std::error::Error::source);
    let mut errors =
        causes.map(|cause| Error::fatal(format!("cannot read the system's roots: {cause}")));
    errors.find(Error::is_shortage).map_or(Ok(found.certs), Err)
}

pub fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let found =
        CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let cause = match found {
        Ok(certificates) if !certificates.is_empty() => return Ok(certificates),
        Ok(_) => "the file holds none".to_owned(),
        Err(error) => error.to_string(),
    };
    Err(Error::fatal(format!("cannot read certificates from {}: {cause}", path.display()))
        .fix("Name a readable PEM file"))
}
