//! Finds a free loopback port for a server.

use std::collections::BTreeSet;
use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::time::Duration;

use parking_lot::Mutex;

use super::random::random;

const MOST_LAUNCH_ATTEMPTS: u32 = 8;

/// A loopback port that is free just now. It lies below the kernel's ephemeral range, so that no
/// outgoing connection takes the port while its server restarts. No port is given twice, since
/// its first server may be down for a moment.
pub fn free_port() -> io::Result<u16> {
    static GIVEN: Mutex<BTreeSet<u16>> = Mutex::new(BTreeSet::new());
    for _ in 0..200 {
        let port = 10_000 + (random()? % 22_000) as u16;
        if TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok() && GIVEN.lock().insert(port) {
            return Ok(port);
        }
    }
    Err(io::Error::other("cannot listen on any port of 127.0.0.1"))
}

/// Retries `launch` while it fails because another process has taken its port.
pub fn until_port_is_ours(mut launch: impl FnMut() -> io::Result<()>) -> io::Result<()> {
    for _ in 1..MOST_LAUNCH_ATTEMPTS {
        match launch() {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
                std::thread::sleep(Duration::from_millis(250));
            }
            outcome => return outcome,
        }
    }
    launch()
}
