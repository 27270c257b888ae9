//! A proxy between walstep and Postgres that notes what passes, and can meddle with it.
//!
//! It reads the protocol by the manual's offsets, with none of walstep's code.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;

use crate::support::{Pg, Rig};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Seen {
    Commit { commit_lsn: u64, end_lsn: u64 },
    Keepalive(u64),
    Status { flushed: u64, wants_reply: bool },
}

/// What the tap does on the way. By default, nothing.
pub trait Meddler: Send + Sync + 'static {
    /// Rewrites the parameters of a startup message.
    fn startup(&self, parameters: String) -> String {
        parameters
    }

    /// Passes one whole frame from the server on to walstep.
    fn forward(&self, frame: &[u8], client: &mut TcpStream) -> io::Result<()> {
        client.write_all(frame)
    }
}

impl Meddler for () {}

pub struct Tap {
    port: u16,
    seen: Arc<Mutex<Vec<Seen>>>,
    closed: Arc<AtomicBool>,
}

impl Tap {
    pub fn on(source: &Pg, meddler: impl Meddler) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let tap = Self { port, seen: Arc::default(), closed: Arc::default() };
        let (seen, closed) = (tap.seen.clone(), tap.closed.clone());
        let (meddler, upstream) = (Arc::new(meddler), source.port());
        thread::spawn(move || {
            for client in listener.incoming().flatten().take_while(|_| !closed.load(SeqCst)) {
                let (meddler, seen) = (meddler.clone(), seen.clone());
                thread::spawn(move || relay(&client, upstream, &*meddler, &seen));
            }
        });
        tap
    }

    /// Makes the rig reach its source through this tap.
    pub fn before(&self, rig: Rig) -> Rig {
        let url = format!("postgres://postgres@127.0.0.1:{}/postgres?sslmode=disable", self.port);
        rig.with_env("WALSTEP_SOURCE", url)
    }

    pub fn seen(&self) -> Vec<Seen> {
        self.seen.lock().unwrap().clone()
    }

    /// `commit_lsn` and `end_lsn` of each commit that the server has sent.
    pub fn commits(&self) -> Vec<(u64, u64)> {
        let commit = |seen| match seen {
            Seen::Commit { commit_lsn, end_lsn } => Some((commit_lsn, end_lsn)),
            _ => None,
        };
        self.seen().into_iter().filter_map(commit).collect()
    }

    /// The flush position of each status update that walstep has sent.
    pub fn acks(&self) -> Vec<u64> {
        let ack = |seen| if let Seen::Status { flushed, .. } = seen { Some(flushed) } else { None };
        self.seen().into_iter().filter_map(ack).collect()
    }
}

impl Drop for Tap {
    fn drop(&mut self) {
        self.closed.store(true, SeqCst);
        let _ = TcpStream::connect(("127.0.0.1", self.port)); // Wakes the listener.
    }
}

/// The pgoutput message in a frame from the server, if it has one.
pub fn pgoutput(frame: &[u8]) -> Option<&[u8]> {
    (frame[0] == b'd' && frame[5] == b'w').then(|| &frame[30..])
}

fn relay(
    client: &TcpStream,
    upstream: u16,
    meddler: &impl Meddler,
    seen: &Mutex<Vec<Seen>>,
) -> io::Result<()> {
    let server = &TcpStream::connect(("127.0.0.1", upstream))?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let startup = read_frame(client, 0)?;
    let parameters = meddler.startup(String::from_utf8_lossy(&startup[8..]).into_owned());
    let length = (8 + parameters.len() as u32).to_be_bytes();
    (&*server).write_all(&[&length, &startup[4..8], parameters.as_bytes()].concat())?;

    let pump = |from, to: &TcpStream, pass: &dyn Fn(&[u8], &mut TcpStream) -> io::Result<()>| {
        let mut out = to.try_clone().unwrap();
        while let Ok(frame) = read_frame(from, 1) {
            seen.lock().unwrap().extend(interpret(&frame));
            if pass(&frame, &mut out).is_err() {
                break;
            }
        }
        let _ = to.shutdown(Shutdown::Write);
    };
    thread::scope(|scope| {
        scope.spawn(|| pump(client, server, &|frame, server| server.write_all(frame)));
        pump(server, client, &|frame, client| meddler.forward(frame, client));
    });
    Ok(())
}

/// A whole message: `tag` bytes of tag, the length, and the body.
fn read_frame(mut socket: &TcpStream, tag: usize) -> io::Result<Vec<u8>> {
    let mut frame = vec![0; tag + 4];
    socket.read_exact(&mut frame)?;
    frame.resize(tag + u32::from_be_bytes(frame[tag..].try_into().unwrap()) as usize, 0);
    socket.read_exact(&mut frame[tag + 4..])?;
    Ok(frame)
}

fn interpret(frame: &[u8]) -> Option<Seen> {
    let at = |offset: usize| u64::from_be_bytes(frame[offset..offset + 8].try_into().unwrap());
    match (frame[0], *frame.get(5)?) {
        (b'd', b'w') if frame[30] == b'C' => {
            Some(Seen::Commit { commit_lsn: at(32), end_lsn: at(40) })
        }
        (b'd', b'k') => Some(Seen::Keepalive(at(6))),
        (b'd', b'r') => Some(Seen::Status { flushed: at(14), wants_reply: frame[38] == 1 }),
        _ => None,
    }
}
