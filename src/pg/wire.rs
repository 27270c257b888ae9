//! A socket to Postgres, plain or encrypted, on which every call has a timeout.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::BytesMut;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::setsockopt;
use nix::sys::socket::sockopt::RcvBuf;
use postgres_protocol::message::frontend;
use rustls::pki_types::ServerName;
use rustls::{ClientConnection, StreamOwned};

use super::conninfo::{Requirement, Server};
use super::failure::{self, from_socket};
use super::tls::{self, Tls};
use crate::error::{Error, Result};
use crate::net::tcp;
use crate::protocol::frame::{Frame, Frames};
use crate::protocol::unexpected;
use crate::runtime::memory;
use crate::runtime::watchdog::{self, GRACE, timed_out};

/// The size of the receive buffer over loopback, where the TCP window need not grow. With a
/// growing window, each of a walsender's messages is acknowledged at once, and travels in a packet
/// of its own. That can halve the walsender's rate.
const LOOPBACK_BUFFER: usize = 200_000;

trait Transport: Read + Write + Send {
    fn socket(&self) -> BorrowedFd<'_>;
}

impl Transport for UnixStream {
    fn socket(&self) -> BorrowedFd<'_> {
        self.as_fd()
    }
}

impl Transport for TcpStream {
    fn socket(&self) -> BorrowedFd<'_> {
        self.as_fd()
    }
}

impl Transport for StreamOwned<ClientConnection, TcpStream> {
    fn socket(&self) -> BorrowedFd<'_> {
        self.sock.as_fd()
    }
}

pub struct Wire {
    /// Non-blocking. [`Self::wait`] does the blocking, under a deadline.
    stream: Box<dyn Transport>,
    /// How long one request and its answer may take.
    pub timeout: Duration,
    pub frames: Frames,
    /// The hash of the server's certificate, to which SCRAM can bind the login.
    pub channel_binding: Option<Vec<u8>>,
}

impl Wire {
    /// `demand` says whether this attempt must, may or must not use TLS.
    pub fn connect(
        server: &Server,
        demand: Requirement,
        tls: &Tls,
        timeout: Duration,
    ) -> Result<Self> {
        let wire = |stream, channel_binding| {
            Ok(Wire { stream, timeout, frames: Frames::new(memory::has_room), channel_binding })
        };
        if server.is_socket() {
            let path = format!("{}/.s.PGSQL.{}", server.host, server.port);
            let connect = move || UnixStream::connect(path).map_err(|error| from_socket(&error));
            let socket = watchdog::abandon_after(timeout, connect)?;
            socket.set_nonblocking(true).map_err(|error| from_socket(&error))?;
            return wire(Box::new(socket), None);
        }
        let mut socket = connect_tcp(server, timeout)?;
        // A peer that drips its handshake would outlast the socket's timeouts.
        let _watch = watchdog::watch("the TLS handshake with Postgres", timeout * 2 + GRACE);
        let session = handshake(&mut socket, server, demand, tls)?;
        socket.set_nonblocking(true).map_err(|error| from_socket(&error))?;
        let Some(session) = session else { return wire(Box::new(socket), None) };
        let certificate = session.peer_certificates().and_then(<[_]>::first);
        let binding = certificate.and_then(|certificate| tls::channel_binding(certificate));
        wire(Box::new(StreamOwned::new(session, socket)), binding)
    }

    /// Sends the message that `write` builds with one of the functions of [`frontend`].
    pub fn send_message(
        &mut self,
        write: impl FnOnce(&mut BytesMut) -> io::Result<()>,
    ) -> Result<()> {
        let mut message = BytesMut::new();
        write(&mut message)
            .map_err(|error| Error::usage(format!("cannot send a message to Postgres: {error}")))?;
        self.send(&message)
    }

    pub fn send(&mut self, mut bytes: &[u8]) -> Result<()> {
        let deadline = self.deadline();
        loop {
            let step = if bytes.is_empty() {
                self.stream.flush().map(|()| 0)
            } else {
                self.stream.write(bytes)
            };
            match step {
                Ok(_) if bytes.is_empty() => return Ok(()),
                Ok(count) => bytes = &bytes[count..],
                Err(error) if !would_block(&error) => return Err(from_socket(&error)),
                Err(_) => self
                    .wait(PollFlags::POLLOUT, deadline.saturating_duration_since(Instant::now())),
            }
            if Instant::now() > deadline {
                return Err(timed_out(self.timeout));
            }
        }
    }

    /// Reads the socket into `frames`, waiting up to `max_wait` for data. Gives the bytes read.
    pub fn fill(&mut self, max_wait: Duration) -> Result<usize> {
        let mut count = self.read()?;
        if count == 0 && !max_wait.is_zero() {
            self.wait(PollFlags::POLLIN, max_wait);
            count = self.read()?;
        }
        Ok(count)
    }

    /// Waits up to `max_wait` for a whole frame, and gives whether one came.
    pub fn await_frame(&mut self, max_wait: Duration) -> Result<bool> {
        let deadline = Instant::now() + max_wait;
        while self.frames.next_tag()?.is_none() {
            let Some(left) = deadline.checked_duration_since(Instant::now()) else {
                return Ok(false);
            };
            self.fill(left)?;
        }
        Ok(true)
    }

    /// The next frame of an exchange that must be over by `deadline`.
    pub fn receive(&mut self, deadline: Instant) -> Result<Frame<'_>> {
        let left = deadline.saturating_duration_since(Instant::now());
        let in_time = !left.is_zero() && self.await_frame(left)?;
        self.frames.pop()?.filter(|_| in_time).ok_or_else(|| timed_out(self.timeout))
    }

    pub fn deadline(&self) -> Instant {
        Instant::now() + self.timeout
    }

    /// TLS gives one record at a time, so this reads until the buffer is full or nothing is left.
    fn read(&mut self) -> Result<usize> {
        let room = self.frames.room();
        let mut count = 0;
        while count < room.len() {
            match self.stream.read(&mut room[count..]) {
                Ok(more @ 1..) => count += more,
                // Return these bytes first. The next read meets the same EOF or error again.
                _ if count > 0 => break,
                Ok(_) => return Err(failure::closed()),
                Err(error) if would_block(&error) => break,
                Err(error) => return Err(from_socket(&error)),
            }
        }
        self.frames.filled(count);
        Ok(count)
    }

    /// Waits until the socket is ready. A signal or an error ends the wait early, and the caller's
    /// next read or write tells them apart.
    fn wait(&self, events: PollFlags, max_wait: Duration) {
        let millis = u16::try_from(max_wait.as_micros().div_ceil(1000)).unwrap_or(u16::MAX);
        let _ = poll(&mut [PollFd::new(self.stream.socket(), events)], PollTimeout::from(millis));
    }
}

fn would_block(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted)
}

pub fn addresses(server: &Server, timeout: Duration) -> Result<Vec<SocketAddr>> {
    let Server { host, port, .. } = server.clone();
    match server.address.or(host.parse().ok()) {
        Some(address) => Ok(vec![SocketAddr::new(address, port)]),
        None => watchdog::abandon_after(timeout, move || {
            tcp::addresses(&host, port).map_err(|error| from_socket(&error))
        }),
    }
}

fn connect_tcp(server: &Server, timeout: Duration) -> Result<TcpStream> {
    let configure = |socket: TcpStream| {
        if socket.peer_addr()?.ip().is_loopback() {
            setsockopt(&socket, RcvBuf, &LOOPBACK_BUFFER)?;
        }
        Ok(socket)
    };
    let socket = tcp::connect(&addresses(server, timeout)?, timeout, timeout);
    socket.and_then(configure).map_err(|error| from_socket(&error))
}

fn handshake(
    socket: &mut TcpStream,
    server: &Server,
    demand: Requirement,
    tls: &Tls,
) -> Result<Option<ClientConnection>> {
    if demand == Requirement::Disable {
        return Ok(None);
    }
    let mut request = BytesMut::new();
    frontend::ssl_request(&mut request);
    // Read exactly one byte: further plain bytes must not pass for part of the encrypted stream.
    let mut answer = [0];
    let asked = socket.write_all(&request).and_then(|()| socket.read_exact(&mut answer));
    asked.map_err(|error| from_socket(&error))?;
    match answer[0] {
        b'S' => {}
        b'N' if demand == Requirement::Prefer => return Ok(None),
        b'N' => {
            return Err(Error::fatal("the server does not support TLS, which sslmode demands")
                .fix(
                    "Turn on ssl in the server, or use sslmode=prefer on a network that you trust",
                ));
        }
        b'E' => return Err(Error::temporary("the server could not start a session")),
        other => return Err(unexpected("answer to the request for TLS", other)),
    }
    let unusable = |cause: String| Error::fatal(format!("cannot use TLS with this host: {cause}"));
    let name =
        ServerName::try_from(server.host.clone()).map_err(|error| unusable(error.to_string()))?;
    let mut session = ClientConnection::new(Arc::new(tls.client_config()?), name)
        .map_err(|error| unusable(error.to_string()))?;
    while session.is_handshaking() {
        session.complete_io(socket).map_err(|error| from_socket(&error))?;
    }
    Ok(Some(session))
}
