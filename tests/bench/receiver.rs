//! Counts the rows that arrive, in any format, and serves HTTP as cheaply as it can be served.
//!
//! A slow server would flatter walstep, whose rate is set against a bare client's.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::SystemTime;

use crate::stage::{outer_cores, pin_thread};

const OK: &[u8] = b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n";

/// The rows in a stream of bytes. JSON and pgoutput alike hold `buyer <id>` once for each.
#[derive(Default)]
pub struct Rows {
    ids: Vec<u32>,
    /// When each piece came, and how many rows there were after it.
    pieces: Vec<(SystemTime, usize)>,
    matched: usize,
    id: u32,
}

impl Rows {
    pub fn read(mut stream: impl Read) -> Self {
        let (mut rows, mut buffer) = (Self::default(), vec![0; 1 << 16]);
        while let length @ 1.. = stream.read(&mut buffer).unwrap() {
            rows.feed(&buffer[..length], SystemTime::now());
        }
        rows
    }

    fn feed(&mut self, bytes: &[u8], at: SystemTime) {
        const MARK: &[u8] = b"buyer ";
        for &byte in bytes {
            match MARK.get(self.matched) {
                Some(&next) if next == byte => self.matched += 1,
                Some(_) => self.matched = usize::from(byte == MARK[0]),
                None if byte.is_ascii_digit() => self.id = self.id * 10 + u32::from(byte - b'0'),
                None => {
                    self.ids.push(std::mem::take(&mut self.id));
                    self.matched = 0;
                }
            }
        }
        self.pieces.push((at, self.ids.len()));
    }

    /// Fails unless exactly these rows came, in this order.
    pub fn expect(&self, ids: impl IntoIterator<Item = i64>) {
        let arrived = self.ids.iter().map(|id| i64::from(*id));
        assert!(arrived.eq(ids), "the {} rows that came are not those written", self.ids.len());
    }

    /// When the row with this index came.
    pub fn time_of(&self, index: usize) -> SystemTime {
        self.pieces[self.pieces.partition_point(|(_, count)| *count <= index)].0
    }
}

#[derive(Default)]
pub struct Received {
    pub rows: Rows,
    /// Whole requests, if the server keeps them.
    pub requests: Vec<Vec<u8>>,
}

/// Answers 200 to everything.
pub struct Server {
    port: u16,
    received: Arc<Mutex<Received>>,
}

impl Server {
    pub fn start(keeps_requests: bool) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Self { port: listener.local_addr().unwrap().port(), received: Arc::default() };
        let received = server.received.clone();
        thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                let received = received.clone();
                thread::spawn(move || {
                    // A client that shared this core would be spared every wake-up of an idle one.
                    pin_thread(&outer_cores()[1]);
                    serve(socket, &received, keeps_requests)
                });
            }
        });
        server
    }

    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}/sales", self.port)
    }

    /// All that came since the last call.
    pub fn take(&self) -> Received {
        std::mem::take(&mut self.received.lock().unwrap())
    }

    /// The bare client: one connection, one write and one read for each request.
    pub fn replay(&self, requests: &[Vec<u8>]) {
        let mut socket = TcpStream::connect(("127.0.0.1", self.port)).unwrap();
        socket.set_nodelay(true).unwrap();
        for request in requests {
            socket.write_all(request).unwrap();
            socket.read_exact(&mut [0; OK.len()]).unwrap();
        }
    }
}

fn serve(mut socket: TcpStream, received: &Mutex<Received>, keeps: bool) -> io::Result<()> {
    socket.set_nodelay(true)?;
    let (mut request, mut buffer) = (Vec::new(), vec![0; 1 << 17]);
    while let length @ 1.. = socket.read(&mut buffer)? {
        request.extend_from_slice(&buffer[..length]);
        let Some(body) = whole_body(&request) else { continue };
        let mut received = received.lock().unwrap();
        let at = SystemTime::now();
        // The lock is held over the answer, so whoever sees the client exit finds its rows counted.
        socket.write_all(OK)?;
        received.rows.feed(body, at);
        received.requests.extend(keeps.then(|| request.clone()));
        request.clear();
    }
    Ok(())
}

fn whole_body(request: &[u8]) -> Option<&[u8]> {
    let (head, body) = request.split_at(request.windows(4).position(|it| it == b"\r\n\r\n")? + 4);
    let mut headers = str::from_utf8(head).unwrap().lines().filter_map(|it| it.split_once(':'));
    let length = headers.find(|(name, _)| name.eq_ignore_ascii_case("content-length"));
    (body.len() >= length.expect("a content-length").1.trim().parse().unwrap()).then_some(body)
}
