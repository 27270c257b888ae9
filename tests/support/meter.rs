//! A TCP relay in front of a loopback port. It counts the bytes, and may limit their rate.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

pub struct Meter {
    port: u16,
    near_port: u16,
    directions: Arc<[Direction; 2]>,
}

/// All connections share it, as they would a real link.
struct Direction {
    bytes: AtomicU64,
    bits_per_second: Option<f64>,
    busy_until: Mutex<Instant>,
}

impl Meter {
    pub fn to(port: u16, bits_per_second: Option<f64>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let near_port = listener.local_addr().unwrap().port();
        let directions = Arc::new([(); 2].map(|()| Direction {
            bytes: AtomicU64::new(0),
            bits_per_second,
            busy_until: Mutex::new(Instant::now()),
        }));
        let shared = directions.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let directions = shared.clone();
                thread::spawn(move || serve(&client, port, &directions));
            }
        });
        Self { port, near_port, directions }
    }

    /// The same URL, by way of this relay.
    pub fn url(&self, direct: &str) -> String {
        let url = direct.replace(&format!(":{}/", self.port), &format!(":{}/", self.near_port));
        assert_ne!(url, direct);
        url
    }

    /// The bytes that have passed either way since the last call.
    pub fn take_bytes(&self) -> u64 {
        self.directions.iter().map(|direction| direction.bytes.swap(0, SeqCst)).sum()
    }
}

fn serve(client: &TcpStream, port: u16, [there, back]: &[Direction; 2]) -> io::Result<()> {
    let server = &TcpStream::connect(("127.0.0.1", port))?;
    thread::scope(|scope| {
        for (direction, from, to) in [(there, client, server), (back, server, client)] {
            scope.spawn(move || {
                let _ = direction.carry(from, to);
                let _ = (from.shutdown(Shutdown::Both), to.shutdown(Shutdown::Both));
            });
        }
    });
    Ok(())
}

impl Direction {
    fn carry(&self, mut from: &TcpStream, mut to: &TcpStream) -> io::Result<()> {
        to.set_nodelay(true)?;
        let mut buffer = vec![0; 1 << 16];
        while let length @ 1.. = from.read(&mut buffer)? {
            self.bytes.fetch_add(length as u64, SeqCst);
            if let Some(rate) = self.bits_per_second {
                let passed_at = self.occupy(Duration::from_secs_f64(length as f64 * 8.0 / rate));
                thread::sleep(passed_at.saturating_duration_since(Instant::now()));
            }
            to.write_all(&buffer[..length])?;
        }
        Ok(())
    }

    fn occupy(&self, time: Duration) -> Instant {
        let mut busy_until = self.busy_until.lock().unwrap();
        *busy_until = Instant::now().max(*busy_until) + time;
        *busy_until
    }
}
