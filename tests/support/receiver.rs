//! An HTTP server that records each request and answers as a script says, faults included.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::Value;

use super::{row_ids, wait_for};

#[derive(Clone, Debug)]
pub struct Request {
    /// Its place among all requests, from 0.
    pub number: usize,
    /// Its connection's place among all connections, from 0.
    pub connection: usize,
    pub method: String,
    pub path: String,
    /// By lower-case name. The values of a repeated header are joined by `, `.
    pub headers: BTreeMap<String, String>,
    pub body: Vec<u8>,
    pub at: Instant,
    /// The status that the script chose, if it has chosen one. Set before it is sent.
    pub status: Option<u16>,
}

impl Request {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(String::as_str)
    }

    pub fn text(&self) -> &str {
        std::str::from_utf8(&self.body).expect("the body is UTF-8")
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).expect("the body is JSON")
    }

    /// The events of a webhook's request.
    pub fn events(&self) -> Vec<Value> {
        serde_json::from_value(self.json()["events"].take()).expect("the body has events")
    }

    /// The text of a request to ntfy.
    pub fn message(&self) -> String {
        self.json()["message"].as_str().expect("the body has a message").into()
    }
}

#[derive(Clone, Debug)]
pub enum Reply {
    Status(u16),
    /// A status, header lines such as `Retry-After: 1`, and a body.
    Full(u16, Vec<String>, String),
    /// No answer, until the client hangs up.
    Hang,
    /// The head of an answer, a byte at a time, that never ends.
    Drip,
    /// This status, then a body, a byte at a time, that never ends.
    DripBody(u16),
    /// This status, then a body at full speed that never ends.
    Endless(u16),
    /// The connection is closed with no answer.
    Drop,
    /// These bytes, and then the connection is closed.
    Raw(Vec<u8>),
}

impl Reply {
    pub const OK: Self = Self::Status(200);

    pub fn with_header(status: u16, line: &str) -> Self {
        Self::Full(status, vec![line.into()], String::new())
    }

    pub fn with_body(status: u16, body: &str) -> Self {
        Self::Full(status, Vec::new(), body.into())
    }
}

type Script = Arc<dyn Fn(&Request) -> Reply + Send + Sync>;

struct Shared {
    script: Mutex<Script>,
    requests: Mutex<Vec<Request>>,
    sockets: Mutex<BTreeMap<usize, TcpStream>>,
    in_script: AtomicUsize,
    most_at_once: AtomicUsize,
    closed: AtomicBool,
}

pub struct Receiver {
    port: u16,
    shared: Arc<Shared>,
}

impl Receiver {
    /// Answers 200 to everything.
    pub fn ok() -> Self {
        Self::start(|_| Reply::OK)
    }

    /// Gives these replies in turn, and 200 after them.
    pub fn replies(replies: impl IntoIterator<Item = Reply>) -> Self {
        let replies: Vec<_> = replies.into_iter().collect();
        Self::start(move |request| replies.get(request.number).cloned().unwrap_or(Reply::OK))
    }

    /// The script runs on the connection's thread, and may sleep or block.
    pub fn start(script: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> Self {
        Self::start_on(0, |socket| socket, script)
    }

    /// Listens on `port` (any, if 0), and passes each socket through `wrap`, which may add TLS.
    pub fn start_on<S: Read + Write + Send + 'static>(
        port: u16,
        wrap: impl Fn(TcpStream) -> S + Send + 'static,
        script: impl Fn(&Request) -> Reply + Send + Sync + 'static,
    ) -> Self {
        let listener = TcpListener::bind(("127.0.0.1", port)).unwrap();
        let shared = Arc::new(Shared {
            script: Mutex::new(Arc::new(script)),
            requests: Mutex::default(),
            sockets: Mutex::default(),
            in_script: AtomicUsize::new(0),
            most_at_once: AtomicUsize::new(0),
            closed: AtomicBool::new(false),
        });
        let receiver = Self { port: listener.local_addr().unwrap().port(), shared: shared.clone() };
        thread::spawn(move || {
            for (number, socket) in listener.incoming().flatten().enumerate() {
                if shared.closed.load(SeqCst) {
                    return;
                }
                let _ = socket.set_nodelay(true);
                shared.sockets.lock().unwrap().insert(number, socket.try_clone().unwrap());
                let (shared, stream) = (shared.clone(), wrap(socket));
                thread::spawn(move || {
                    // An error is a client that has gone, which many tests bring about.
                    let _ = shared.serve(number, BufReader::new(stream));
                    shared.sockets.lock().unwrap().remove(&number);
                });
            }
        });
        receiver
    }

    /// Replaces the script for the requests to come.
    pub fn answer(&self, script: impl Fn(&Request) -> Reply + Send + Sync + 'static) {
        *self.shared.script.lock().unwrap() = Arc::new(script);
    }

    /// Closes the connections that are open now.
    pub fn hang_up(&self) {
        for socket in self.shared.sockets.lock().unwrap().values() {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// `http://127.0.0.1:PORT`, with no path.
    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    /// The value of `--sink` with which this stands in for a faulty ntfy.
    pub fn as_ntfy(&self) -> String {
        format!("ntfy+{}/sales", self.url())
    }

    pub fn count(&self) -> usize {
        self.shared.requests.lock().unwrap().len()
    }

    pub fn requests(&self) -> Vec<Request> {
        self.shared.requests.lock().unwrap().clone()
    }

    /// The requests that got a 2xx.
    pub fn accepted(&self) -> Vec<Request> {
        self.requests().into_iter().filter(|it| matches!(it.status, Some(200..300))).collect()
    }

    /// The events of the accepted requests.
    pub fn events(&self) -> Vec<Value> {
        self.accepted().iter().flat_map(Request::events).collect()
    }

    /// `after.id` of the accepted events.
    pub fn row_ids(&self) -> Vec<i64> {
        row_ids(&self.events())
    }

    /// The texts of the accepted requests to ntfy.
    pub fn messages(&self) -> Vec<String> {
        self.accepted().iter().map(Request::message).collect()
    }

    /// The most requests that were ever inside the script together.
    pub fn most_at_once(&self) -> usize {
        self.shared.most_at_once.load(SeqCst)
    }

    #[track_caller]
    pub fn wait_for_requests(&self, count: usize) {
        wait_for(&format!("{count} requests"), || self.count() >= count);
    }

    #[track_caller]
    pub fn wait_for_accepted(&self, count: usize) {
        wait_for(&format!("{count} accepted requests"), || self.accepted().len() >= count);
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        self.shared.closed.store(true, SeqCst);
        let _ = TcpStream::connect(("127.0.0.1", self.port)); // Wakes the listener.
        self.hang_up();
    }
}

impl Shared {
    fn serve(&self, connection: usize, mut stream: BufReader<impl Read + Write>) -> io::Result<()> {
        loop {
            let mut request = read_request(&mut stream, connection)?;
            {
                let mut requests = self.requests.lock().unwrap();
                request.number = requests.len();
                requests.push(request.clone());
            }
            let script = self.script.lock().unwrap().clone();
            self.most_at_once.fetch_max(self.in_script.fetch_add(1, SeqCst) + 1, SeqCst);
            let reply = script(&request);
            self.in_script.fetch_sub(1, SeqCst);

            use Reply::{DripBody, Endless, Full, Status};
            if let Status(status) | Full(status, ..) | DripBody(status) | Endless(status) = reply {
                self.requests.lock().unwrap()[request.number].status = Some(status);
            }
            send(stream.get_mut(), reply)?;
        }
    }
}

fn read_request(stream: &mut impl BufRead, connection: usize) -> io::Result<Request> {
    let mut lines = stream.lines();
    let mut line = || lines.next().unwrap_or(Err(io::ErrorKind::UnexpectedEof.into()));
    let first = line()?;
    let mut words = first.split(' ').map(String::from);
    let (method, path) = (words.next().unwrap_or_default(), words.next().unwrap_or_default());
    let mut headers = BTreeMap::<String, String>::new();
    while let Some((name, value)) = line()?.split_once(':') {
        let values = headers.entry(name.to_lowercase()).and_modify(|it| *it += ", ").or_default();
        *values += value.trim();
    }
    let length = headers.get("content-length").map_or(Ok(0), |length| length.parse());
    let mut body = vec![0; length.map_err(io::Error::other)?];
    stream.read_exact(&mut body)?;
    let at = Instant::now();
    Ok(Request { number: 0, connection, method, path, headers, body, at, status: None })
}

/// An error ends the connection.
fn send(stream: &mut (impl Read + Write), reply: Reply) -> io::Result<()> {
    let mut write = |bytes: &[u8]| stream.write_all(bytes).and_then(|()| stream.flush());
    let mut forever = |head: String, piece: &[u8], pause: u64| {
        write(head.as_bytes())?;
        loop {
            thread::sleep(Duration::from_millis(pause));
            write(piece)?;
        }
    };
    let unbounded = |status| format!("HTTP/1.1 {status} Scripted\r\nconnection: close\r\n\r\n");
    match reply {
        Reply::Status(status) => send(stream, Reply::with_body(status, "")),
        Reply::Full(status, headers, body) => {
            let headers: String = headers.iter().map(|line| format!("{line}\r\n")).collect();
            let head = format!("HTTP/1.1 {status} Scripted\r\ncontent-length: {}", body.len());
            write(format!("{head}\r\n{headers}\r\n{body}").as_bytes())
        }
        Reply::Hang => io::copy(stream, &mut io::sink()).and_then(|_| send(stream, Reply::Drop)),
        Reply::Drip => forever("HTTP/1.1 200 Scripted\r\nx-drip: ".into(), b"a", 50),
        Reply::DripBody(status) => forever(unbounded(status), b"a", 50),
        Reply::Endless(status) => forever(unbounded(status), &[b'a'; 1 << 16], 0),
        Reply::Drop => Err(io::ErrorKind::ConnectionAborted.into()),
        Reply::Raw(bytes) => write(&bytes).and_then(|()| send(stream, Reply::Drop)),
    }
}
