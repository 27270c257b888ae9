//! The connection under ureq: TCP that times out when it stalls, and TLS with walstep's verifier.
//!
//! Progress means that the peer takes our bytes, so a reply that trickles in times out like a reply
//! that never comes. ureq's own timeouts count from the start of a phase, and cannot see that the
//! kernel is still sending megabytes that it accepted long ago.

use std::fmt;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, recv};
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ClientConnection, StreamOwned};
use ureq::unversioned::transport::{
    Buffers, ConnectionDetails, Connector, LazyBuffers, NextTimeout, Transport, TransportAdapter,
};
use ureq::{Error, Timeout};

use crate::net::tcp;
use crate::runtime::watchdog::{self, GRACE};
use crate::runtime::{shutdown, unread};

/// How long one read or write blocks before we check whether the peer is making progress.
const SLICE: Duration = Duration::from_millis(100);

/// Opens the socket, unless a proxy's tunnel comes first, and adds TLS where the URL asks for it.
#[derive(Debug)]
pub struct Dialer {
    pub tls: Arc<ClientConfig>,
    pub timeout: Duration,
}

impl<Tunnel: Transport> Connector<Tunnel> for Dialer {
    type Out = Box<dyn Transport>;

    fn connect(
        &self,
        details: &ConnectionDetails<'_>,
        tunnel: Option<Tunnel>,
    ) -> Result<Option<Self::Out>, Error> {
        let config = details.config;
        let buffers = || LazyBuffers::new(config.input_buffer_size(), config.output_buffer_size());
        let plain = match tunnel {
            Some(tunnel) => tunnel.boxed(),
            None => Socket::open(&details.addrs, self.timeout, buffers())?.boxed(),
        };
        if !details.needs_tls() {
            return Ok(Some(plain));
        }
        let host = details.uri.host().unwrap_or_default().trim_matches(['[', ']']);
        let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        let mut stream = StreamOwned::new(
            ClientConnection::new(self.tls.clone(), name).map_err(io::Error::other)?,
            TransportAdapter::new(plain, details.current_time.clone()),
        );
        stream.conn.complete_io(&mut stream.sock)?;
        Ok(Some(Tls { stream, buffers: buffers() }.boxed()))
    }
}

#[derive(Debug)]
struct Socket {
    stream: TcpStream,
    buffers: LazyBuffers,
    timeout: Duration,
    /// When the request began, and when the peer last took any of it.
    began: Instant,
    progressed: Instant,
    /// The last request has been answered, so the next write begins a new request.
    is_answered: bool,
    /// A request's head waits here for its body, so that a small request is one packet.
    outgoing: Vec<u8>,
}

impl Socket {
    /// Each address gets a share of the time, so that a silent address leaves some for the next.
    fn open(
        addresses: &[SocketAddr],
        timeout: Duration,
        buffers: LazyBuffers,
    ) -> Result<Self, Error> {
        let share = (timeout / addresses.len().clamp(1, 4) as u32).max(SLICE);
        let _watch = watchdog::watch("an HTTP request", share * addresses.len() as u32 + GRACE);
        let stream = tcp::connect(addresses, share, SLICE).map_err(|error| match error.kind() {
            ErrorKind::TimedOut => Error::Timeout(Timeout::Connect),
            _ => error.into(),
        })?;
        let now = Instant::now();
        Ok(Socket {
            stream,
            buffers,
            timeout,
            began: now,
            progressed: now,
            is_answered: true,
            outgoing: Vec::new(),
        })
    }

    fn flush(&mut self, bound: NextTimeout) -> Result<(), Error> {
        while !self.outgoing.is_empty() {
            let sent = self.wait(bound, |it| it.timeout, |it| it.stream.write(&it.outgoing))?;
            self.outgoing.drain(..sent);
            self.progressed = Instant::now();
        }
        Ok(())
    }

    /// Repeats a read or a write until it is done, or the peer has taken nothing for `max_stall`.
    fn wait(
        &mut self,
        bound: NextTimeout,
        max_stall: impl Fn(&Self) -> Duration,
        mut attempt: impl FnMut(&mut Self) -> io::Result<usize>,
    ) -> Result<usize, Error> {
        let started = Instant::now();
        let mut unsent = 0;
        loop {
            if started.elapsed() >= *bound.after {
                return Err(Error::Timeout(bound.reason));
            }
            if self.progressed.elapsed() > max_stall(self) || shutdown::overdue(self.timeout) {
                return Err(Error::Timeout(Timeout::Global));
            }
            let _watch = watchdog::watch("an HTTP request", self.timeout + GRACE);
            match attempt(self) {
                Err(error)
                    if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
                done => return Ok(done?),
            }
            let earlier = std::mem::replace(&mut unsent, unread::in_socket(self.stream.as_fd()));
            if unsent < earlier {
                shutdown::note_progress();
                self.progressed = Instant::now();
            }
        }
    }
}

impl Transport for Socket {
    fn buffers(&mut self) -> &mut dyn Buffers {
        &mut self.buffers
    }

    fn transmit_output(&mut self, amount: usize, bound: NextTimeout) -> Result<(), Error> {
        self.outgoing.extend_from_slice(&self.buffers.output()[..amount]);
        if !std::mem::take(&mut self.is_answered) {
            return self.flush(bound);
        }
        self.began = Instant::now();
        self.progressed = self.began;
        Ok(())
    }

    fn await_input(&mut self, bound: NextTimeout) -> Result<bool, Error> {
        self.flush(bound)?;
        // A buffer on the way, such as a proxy's, may still hold the end of the request. So the
        // wait for the reply is extended by the time that the sending took.
        let max_stall = |it: &Self| it.timeout + (it.progressed - it.began);
        let count =
            self.wait(bound, max_stall, |it| it.stream.read(it.buffers.input_append_buf()))?;
        self.buffers.input_appended(count);
        self.is_answered = true;
        Ok(count > 0)
    }

    /// Between requests, anything to read means that the peer has hung up or is out of step.
    fn is_open(&mut self) -> bool {
        let flags = MsgFlags::MSG_PEEK | MsgFlags::MSG_DONTWAIT;
        recv(self.stream.as_raw_fd(), &mut [0], flags) == Err(Errno::EAGAIN)
    }
}

struct Tls {
    stream: StreamOwned<ClientConnection, TransportAdapter>,
    buffers: LazyBuffers,
}

impl fmt::Debug for Tls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Tls")
    }
}

impl Transport for Tls {
    fn buffers(&mut self) -> &mut dyn Buffers {
        &mut self.buffers
    }

    fn transmit_output(&mut self, amount: usize, bound: NextTimeout) -> Result<(), Error> {
        self.stream.sock.set_timeout(bound);
        self.stream.write_all(&self.buffers.output()[..amount])?;
        Ok(self.stream.flush()?)
    }

    fn await_input(&mut self, bound: NextTimeout) -> Result<bool, Error> {
        self.stream.sock.set_timeout(bound);
        let count = self.stream.read(self.buffers.input_append_buf())?;
        self.buffers.input_appended(count);
        Ok(count > 0)
    }

    fn is_open(&mut self) -> bool {
        self.stream.sock.get_mut().is_open()
    }

    fn is_tls(&self) -> bool {
        true
    }
}
