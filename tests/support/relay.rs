//! A TCP relay in front of one loopback port. It spoils the link on demand, or acts as a proxy.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// A connection is closed as soon as the client speaks.
    Refuse,
    /// What the client sends is swallowed.
    Hang,
    /// As [`Self::Refuse`], once the client sends these bytes.
    RefuseAt(&'static [u8]),
    /// As [`Self::Hang`], once the client sends these bytes.
    HangAt(&'static [u8]),
    /// The server's answers pass a byte at a time, slowly.
    Drip,
    /// Each answer passes 25 ms late, as over a long distance.
    Lag,
    /// The server does the work, and the connection is closed in place of its word of success.
    AcceptThenDrop,
    /// Turns into [`Self::AcceptThenDrop`] once the client sends these bytes.
    AcceptThenDropAt(&'static [u8]),
}

#[derive(Default)]
struct Shared {
    fault: Mutex<Option<Fault>>,
    strikes: AtomicUsize,
    tunnels: Mutex<Vec<String>>,
    closed: AtomicBool,
}

pub struct Relay {
    port: u16,
    shared: Arc<Shared>,
}

impl Relay {
    pub fn to(port: u16) -> Self {
        Self::start(port, false)
    }

    /// An HTTP proxy whose every tunnel leads to `port`, whichever address was asked for.
    pub fn proxy_to(port: u16) -> Self {
        Self::start(port, true)
    }

    fn start(server: u16, is_proxy: bool) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let relay = Self { port: listener.local_addr().unwrap().port(), shared: Arc::default() };
        let shared = relay.shared.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten().take_while(|_| !shared.closed.load(SeqCst))
            {
                let shared = shared.clone();
                thread::spawn(move || shared.serve(&client, server, is_proxy));
            }
        });
        relay
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// Applies to connections that are open, too.
    pub fn inflict(&self, fault: Option<Fault>) {
        *self.shared.fault.lock().unwrap() = fault;
    }

    /// How often a fault has met traffic.
    pub fn strikes(&self) -> usize {
        self.shared.strikes.load(SeqCst)
    }

    /// The head of each `CONNECT` request so far.
    pub fn tunnels(&self) -> Vec<String> {
        self.shared.tunnels.lock().unwrap().clone()
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.shared.closed.store(true, SeqCst);
        let _ = TcpStream::connect(("127.0.0.1", self.port)); // Wakes the listener.
    }
}

impl Shared {
    fn serve(&self, mut client: &TcpStream, server: u16, is_proxy: bool) -> io::Result<()> {
        if is_proxy {
            let lines = BufReader::new(client).lines().map_while(Result::ok);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            self.tunnels.lock().unwrap().push(head.join("\n"));
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
        }
        let server = &TcpStream::connect(("127.0.0.1", server))?;
        thread::scope(|scope| {
            for (from, to, is_answer) in [(client, server, false), (server, client, true)] {
                scope.spawn(move || {
                    let _ = self.pump(from, to, is_answer);
                    let _ = (from.shutdown(Shutdown::Both), to.shutdown(Shutdown::Both));
                });
            }
        });
        Ok(())
    }

    fn pump(&self, mut from: &TcpStream, mut to: &TcpStream, is_answer: bool) -> io::Result<()> {
        to.set_nodelay(true)?;
        let mut buffer = vec![0; 1 << 16];
        while let length @ 1.. = from.read(&mut buffer)? {
            let bytes = &buffer[..length];
            let fault = self.fault.lock().unwrap().filter(|fault| match fault {
                Fault::Refuse | Fault::Hang => !is_answer,
                Fault::RefuseAt(part) | Fault::HangAt(part) | Fault::AcceptThenDropAt(part) => {
                    !is_answer && has(bytes, part)
                }
                Fault::Drip | Fault::Lag => is_answer,
                Fault::AcceptThenDrop => is_answer && tells_of_success(bytes),
            });
            let strikes = fault.is_some_and(|it| !matches!(it, Fault::AcceptThenDropAt(_)));
            self.strikes.fetch_add(usize::from(strikes), SeqCst);
            match fault {
                None => to.write_all(bytes)?,
                Some(Fault::AcceptThenDropAt(_)) => {
                    *self.fault.lock().unwrap() = Some(Fault::AcceptThenDrop);
                    to.write_all(bytes)?;
                }
                Some(Fault::Refuse | Fault::RefuseAt(_) | Fault::AcceptThenDrop) => break,
                Some(Fault::Hang | Fault::HangAt(_)) => {
                    return io::copy(&mut from, &mut io::sink()).map(drop);
                }
                Some(Fault::Lag) => {
                    thread::sleep(Duration::from_millis(25));
                    to.write_all(bytes)?;
                }
                Some(Fault::Drip) => bytes.iter().try_for_each(|byte| {
                    thread::sleep(Duration::from_millis(400));
                    to.write_all(&[*byte])
                })?,
            }
        }
        Ok(())
    }
}

/// In HTTP, in Postgres's protocol, or as Redis answers walstep's script.
fn tells_of_success(answer: &[u8]) -> bool {
    answer.starts_with(b"HTTP/1.1 200") || answer.starts_with(b"$") || has(answer, b"COMMIT\0")
}

fn has(bytes: &[u8], part: &[u8]) -> bool {
    bytes.windows(part.len()).any(|it| it == part)
}
