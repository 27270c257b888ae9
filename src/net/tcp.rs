//! Finds a host's addresses, and connects to one of them.

use std::io;
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::time::Duration;

use nix::errno::Errno;

/// Asks the system's resolver, which has no timeout.
pub fn addresses(host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
    Errno::clear();
    match ((host, port).to_socket_addrs(), Errno::last()) {
        (Ok(addresses), _) => Ok(addresses.collect()),
        // glibc reports an unknown name if it has no file descriptor left for the lookup.
        (Err(_), errno @ (Errno::EMFILE | Errno::ENFILE)) => Err(errno.into()),
        (Err(error), _) => Err(error),
    }
}

/// Connects to the first address that answers within `per_address`. Each later read or write of the
/// socket is bounded by `io_timeout`.
pub fn connect(
    addresses: &[SocketAddr],
    per_address: Duration,
    io_timeout: Duration,
) -> io::Result<TcpStream> {
    let mut outcome = Err(io::ErrorKind::AddrNotAvailable.into());
    for address in addresses {
        outcome = outcome.or_else(|_| TcpStream::connect_timeout(address, per_address));
    }
    let socket = outcome?;
    socket.set_nodelay(true)?;
    socket.set_read_timeout(Some(io_timeout))?;
    socket.set_write_timeout(Some(io_timeout))?;
    Ok(socket)
}
