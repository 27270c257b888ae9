//! Which HTTPS servers we trust.
//!
//! The system's roots are checked by rustls's strict (Web PKI) rules. A certificate in `--ca-file`
//! is also accepted where curl or libpq would accept it: self-signed with `CA:TRUE`, as `openssl
//! req` makes it, or with the host in its common name alone.

use std::path::Path;

use rustls::{ClientConfig, RootCertStore};

use crate::error::Result;
use crate::net::tls;
use crate::net::verifier::Verifier;

/// Reading the system's roots takes a while, so a caller that will speak no TLS leaves them out.
pub fn client_config(ca_file: Option<&Path>, with_system_roots: bool) -> Result<ClientConfig> {
    let named = ca_file.map_or(Ok(Vec::new()), tls::read_certificates)?;
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(named.iter().cloned());
    if with_system_roots {
        roots.add_parsable_certificates(tls::system_roots()?);
    }
    let verifier = Verifier { roots: Some(named), check_name: true, web_roots: Some(roots) };
    Ok(tls::builder(verifier, rustls::DEFAULT_VERSIONS)?.with_no_client_auth())
}
