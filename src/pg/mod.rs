//! Reaching a Postgres server as psql would. Shared by the source and the copy.

pub mod client;
pub mod conninfo;
pub mod failure;
mod keywords;
mod passfile;
pub mod quote;
pub mod tls;
mod verifier;
