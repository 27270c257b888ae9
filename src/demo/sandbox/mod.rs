//! Throwaway servers, for the demo, the tests and the benchmark.
//!
//! Each server has a folder and a loopback port of its own, and none reads the machine's
//! configuration, so a server that is already there is never touched. A server ends when its value
//! is dropped, or soon after this process dies. Every wait here is bounded.
//!
//! Nothing is installed here: a missing program is an error that says what to install.

mod folder;
mod ntfy;
mod port;
mod postgres;
mod process;
mod programs;
mod random;

pub use self::folder::Folder;
pub use self::ntfy::Ntfy;
pub use self::port::{free_port, until_port_is_ours};
pub use self::postgres::{Postgres, PostgresOptions, give_to_server};
pub use self::process::{Process, output, signal, unprivileged};
pub use self::programs::{candidates, find_ntfy, find_postgres};
