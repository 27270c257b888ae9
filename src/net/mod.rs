//! TCP, TLS, and an HTTP client with limits on time and on the size of a reply.

pub mod http;
pub mod provider;
pub mod tcp;
pub mod tls;
pub mod verifier;
