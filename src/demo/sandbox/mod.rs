//! Throwaway servers, for the demo, the tests and the benchmark.
//!
//! Each server has a folder and a loopback port of its own, and none reads the machine's
//! configuration, so a server that is already there is never touched. Each goes when the value is
//! dropped, or soon after this process dies without dropping it. Every wait here is bounded.
//!
//! Nothing is installed here: a missing program is an error that says what to install.

mod folder;
mod ntfy;
mod postgres;
mod process;
mod programs;
mod server;

use std::fs::File;
use std::io::{self, Read};
use std::net::{Ipv4Addr, TcpListener};
use std::time::{Duration, Instant};

pub use self::folder::Folder;
pub use self::ntfy::Ntfy;
pub use self::postgres::{Options, Postgres};
pub use self::process::{Process, output, signal};
pub use self::programs::{find_ntfy, find_postgres, find_server};
pub use self::server::{Program, Server};

/// The bound on starting or stopping a server. Generous, for a small and busy machine.
const PATIENCE: Duration = Duration::from_secs(90);

/// How often a server is started before a taken port is given up on.
const PORT_TRIES: u32 = 8;

/// A loopback port that is free just now.
///
/// It lies below the range that kernels hand out by themselves, so that no outgoing connection
/// takes it while its server restarts.
pub fn free_port() -> io::Result<u16> {
    for _ in 0..200 {
        let port = 10_000 + (random()? % 22_000) as u16;
        if TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok() {
            return Ok(port);
        }
    }
    Err(io::Error::other("cannot listen on any port of 127.0.0.1"))
}

/// Asks `look` until it has an answer; `None` if it has none within `limit`.
pub fn poll<T>(
    limit: Duration,
    mut look: impl FnMut() -> io::Result<Option<T>>,
) -> io::Result<Option<T>> {
    let start = Instant::now();
    loop {
        let answer = look()?;
        if answer.is_some() || start.elapsed() > limit {
            return Ok(answer);
        }
        let pause = start.elapsed() / 4;
        std::thread::sleep(pause.clamp(Duration::from_millis(2), Duration::from_millis(50)));
    }
}

/// Calls `launch` again while it fails for a port that someone else took first.
fn until_port_is_ours(mut launch: impl FnMut() -> io::Result<()>) -> io::Result<()> {
    for _ in 1..PORT_TRIES {
        match launch() {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
                std::thread::sleep(Duration::from_millis(250));
            }
            outcome => return outcome,
        }
    }
    launch()
}

fn random() -> io::Result<u128> {
    let mut bytes = [0; 16];
    File::open("/dev/urandom")?.read_exact(&mut bytes)?;
    Ok(u128::from_ne_bytes(bytes))
}
