//! The cryptography behind TLS.

use std::sync::{Arc, LazyLock};

use rustls::crypto::CryptoProvider;

#[allow(
    deprecated,
    reason = "ring lacks post-quantum key exchange, but builds with a C compiler alone"
)]
pub static PROVIDER: LazyLock<Arc<CryptoProvider>> =
    LazyLock::new(|| Arc::new(rustls::crypto::ring::default_provider()));
