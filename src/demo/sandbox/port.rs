//! Finds a server a loopback port of its own.

use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::time::Duration;

use super::random;

/// The most attempts to start a server whose port is taken.
const PORT_TRIES: u32 = 8;

/// A loopback port that is free just now.
///
/// The port lies below the range that kernels hand out by themselves, so that no outgoing
/// connection takes the port while its server restarts.
pub fn free_port() -> io::Result<u16> {
    for _ in 0..200 {
        let port = 10_000 + (random()? % 22_000) as u16;
        if TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok() {
            return Ok(port);
        }
    }
    Err(io::Error::other("cannot listen on any port of 127.0.0.1"))
}

/// Calls `launch` again while it fails for a port that someone else took first.
pub fn until_port_is_ours(mut launch: impl FnMut() -> io::Result<()>) -> io::Result<()> {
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
