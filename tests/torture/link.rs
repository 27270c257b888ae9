//! A TCP link between walstep and one server, which breaks on demand.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Toward {
    Server,
    Client,
}

/// What happens to a connection, in place of passing on a piece that was read from it.
#[derive(Clone, Copy, Debug)]
pub enum Harm {
    /// Only this many hundredths of the piece pass, and the connection is closed.
    Cut(usize),
    /// Nothing passes ever again, not even the server's hanging up.
    Silence,
    /// The connection is closed on the client, and the server gets the piece after this long.
    Delay(Duration),
}

/// Harms the first piece that goes this way, once `spare` others have.
#[derive(Clone, Copy, Debug)]
pub struct Trap {
    pub toward: Toward,
    pub spare: usize,
    pub harm: Harm,
}

#[derive(Default)]
struct State {
    trap: Mutex<Option<Trap>>,
    /// Set from a silence until the client gives that connection up: closes it, or opens another.
    left_waiting: AtomicBool,
    bytes_to_client: AtomicU64,
    down: AtomicBool,
    forges_acks: AtomicBool,
    closed: AtomicBool,
}

pub struct Link {
    port: u16,
    state: Arc<State>,
}

impl Link {
    pub fn to(server_port: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let link = Self { port: listener.local_addr().unwrap().port(), state: Arc::default() };
        let state = link.state.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                if state.closed.load(SeqCst) {
                    return;
                }
                state.left_waiting.store(false, SeqCst);
                let state = state.clone();
                thread::spawn(move || state.join(&client, server_port));
            }
        });
        link
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    pub fn lay(&self, trap: Trap) {
        *self.state.trap.lock().unwrap() = Some(trap);
    }

    pub fn has_sprung(&self) -> bool {
        self.state.trap.lock().unwrap().is_none()
    }

    pub fn client_is_left_waiting(&self) -> bool {
        self.state.left_waiting.load(SeqCst)
    }

    pub fn bytes_to_client(&self) -> u64 {
        self.state.bytes_to_client.load(SeqCst)
    }

    /// While the link is down, any connection is closed at its next piece.
    pub fn set_down(&self, down: bool) {
        self.state.down.store(down, SeqCst);
    }

    /// From now on, each standby status update claims more than walstep wrote in it.
    pub fn forge_acks(&self) {
        self.state.forges_acks.store(true, SeqCst);
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.state.closed.store(true, SeqCst);
        let _ = TcpStream::connect(("127.0.0.1", self.port)); // Wakes the listener.
    }
}

impl State {
    fn join(&self, client: &TcpStream, server_port: u16) -> io::Result<()> {
        let server = &TcpStream::connect(("127.0.0.1", server_port))?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let silent = &AtomicBool::new(false);
        thread::scope(|scope| {
            scope.spawn(|| {
                let _ = self.pump(server, client, Toward::Client, silent);
                if !silent.load(SeqCst) {
                    let _ = client.shutdown(Shutdown::Both);
                }
            });
            let _ = self.pump(client, server, Toward::Server, silent);
            let _ = server.shutdown(Shutdown::Both);
        });
        self.left_waiting.fetch_and(!silent.load(SeqCst), SeqCst);
        Ok(())
    }

    fn pump(
        &self,
        mut from: &TcpStream,
        mut to: &TcpStream,
        toward: Toward,
        silent: &AtomicBool,
    ) -> io::Result<()> {
        let mut buffer = vec![0; 1 << 16];
        loop {
            let length = from.read(&mut buffer)?;
            let piece = &mut buffer[..length];
            if length == 0 {
                return Ok(());
            } else if silent.load(SeqCst) {
                continue;
            } else if self.down.load(SeqCst) {
                return Ok(());
            }
            match toward {
                Toward::Client => drop(self.bytes_to_client.fetch_add(length as u64, SeqCst)),
                Toward::Server if self.forges_acks.load(SeqCst) => forge_ack(piece),
                Toward::Server => {}
            }
            match self.spring(toward, piece, silent) {
                None => to.write_all(piece)?,
                Some(Harm::Silence) => {}
                Some(Harm::Cut(share)) => return to.write_all(&piece[..length * share / 100]),
                Some(Harm::Delay(delay)) => {
                    from.shutdown(Shutdown::Both)?;
                    thread::sleep(delay);
                    return to.write_all(piece);
                }
            }
        }
    }

    fn spring(&self, toward: Toward, piece: &[u8], silent: &AtomicBool) -> Option<Harm> {
        let mut laid = self.trap.lock().unwrap();
        // A stopping Postgres sends an error even to an idle client, which waits for nothing.
        let trap = laid.as_mut().filter(|trap| trap.toward == toward && piece[0] != b'E')?;
        if trap.spare > 0 {
            trap.spare -= 1;
            return None;
        }
        if matches!(trap.harm, Harm::Silence) {
            silent.store(true, SeqCst);
            self.left_waiting.store(true, SeqCst);
        }
        laid.take().map(|trap| trap.harm)
    }
}

/// Adds 4 GiB to the flushed position, if the piece is a standby status update.
fn forge_ack(piece: &mut [u8]) {
    if piece.len() == 39 && piece.starts_with(b"d\0\0\0\x26r") {
        piece[17] += 1;
    }
}
