//! A TCP relay that makes a loopback port seem far away, and counts the round trips to it.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

/// So many pieces can be on their way: 4 MB, as under a usual TCP window.
const WINDOW: usize = 64;
const PIECE: usize = 64 << 10;
/// Bytes gather for this long, or a stream of small messages would keep a core busy here.
const GATHERING: Duration = Duration::from_micros(500);

pub struct Distance {
    port: u16,
    near_port: u16,
    round_trips: Arc<AtomicUsize>,
}

impl Distance {
    pub fn to(port: u16, round_trip: Duration) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let near_port = listener.local_addr().unwrap().port();
        let round_trips = Arc::<AtomicUsize>::default();
        let counter = round_trips.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let counter = counter.clone();
                thread::spawn(move || serve(&client, port, round_trip / 2, &counter));
            }
        });
        Self { port, near_port, round_trips }
    }

    /// The same URL, by way of this relay.
    pub fn url(&self, direct: &str) -> String {
        let url = direct.replace(&format!(":{}/", self.port), &format!(":{}/", self.near_port));
        assert_ne!(url, direct);
        url
    }

    /// How often a client has spoken after an answer, since the last call.
    pub fn take_round_trips(&self) -> usize {
        self.round_trips.swap(0, SeqCst)
    }
}

fn serve(client: &TcpStream, port: u16, delay: Duration, count: &AtomicUsize) -> io::Result<()> {
    let server = &TcpStream::connect(("127.0.0.1", port))?;
    let is_answered = AtomicBool::new(true);
    let asking = || _ = count.fetch_add(is_answered.swap(false, SeqCst).into(), SeqCst);
    thread::scope(|scope| {
        scope.spawn(|| carry(client, server, delay, asking));
        carry(server, client, delay, || is_answered.store(true, SeqCst))
    })
}

fn carry(
    mut from: &TcpStream,
    mut to: &TcpStream,
    delay: Duration,
    arriving: impl Fn() + Send,
) -> io::Result<()> {
    to.set_nodelay(true)?;
    let (send, on_the_way) = mpsc::sync_channel::<(Instant, Vec<u8>)>(WINDOW);
    thread::scope(|scope| {
        scope.spawn(move || {
            let _ = on_the_way.into_iter().try_for_each(|(due, bytes)| {
                sleep(due.saturating_duration_since(Instant::now()));
                arriving();
                to.write_all(&bytes)
            });
            let _ = to.shutdown(Shutdown::Both);
        });
        let (send, mut buffer) = (send, vec![0; PIECE]);
        while let length @ 1.. = from.read(&mut buffer)? {
            let piece = (Instant::now() + delay, buffer[..length].to_vec());
            send.send(piece).map_err(io::Error::other)?;
            if length < PIECE {
                sleep(GATHERING);
            }
        }
        Ok(())
    })
}
