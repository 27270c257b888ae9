//! Connects to Postgres as psql would: to the source database, and to any target database.

pub mod abort;
pub mod client;
pub mod connection;
pub mod conninfo;
pub mod failure;
mod keywords;
pub mod login;
mod passfile;
pub mod quote;
pub mod search_path;
pub mod session_attrs;
pub mod tls;
pub mod wire;
