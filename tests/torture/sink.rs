//! The far end of each sink: what walstep delivers to, and how we read back what arrived.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicU16, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use serde_json::Value;

use crate::event::{self, Event, Row};
use crate::judge::{Arrival, Holdings, Tables};
use crate::link::Link;
use crate::support::{Db, Folder, Pg, Receiver, Reply, Request, Session, Topics};

pub enum Sink {
    Stdout(Pipe),
    File(Files),
    Webhook(Endpoint),
    Ntfy(Endpoint, Arc<Topics>),
    Copy(Link, Box<Probe>),
}

impl Sink {
    pub fn stdout() -> Self {
        Self::Stdout(Pipe::default())
    }

    pub fn file() -> Self {
        Self::File(Files { folder: Folder::new().unwrap(), rotated: Vec::new() })
    }

    pub fn webhook() -> Self {
        Self::Webhook(Endpoint::start(Request::events))
    }

    /// Passes each request on to a real server, which is read back at the end.
    pub fn ntfy() -> Self {
        let topics = Arc::new(Topics::start());
        let publisher = topics.clone();
        let forward = move |request: &Request| {
            publisher.publish(request);
            vec![parse(request.message().as_bytes())]
        };
        Self::Ntfy(Endpoint::start(forward), topics)
    }

    pub fn copy(target: &Pg) -> Self {
        Self::Copy(Link::to(target.port()), Probe::new(target).into())
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Stdout(_) => "stdout",
            Self::File(_) => "file",
            Self::Webhook(_) => "webhook",
            Self::Ntfy(..) => "ntfy",
            Self::Copy(..) => "copy",
        }
    }

    pub fn link(&self) -> Option<&Link> {
        match self {
            Self::Stdout(_) | Self::File(_) => None,
            Self::Webhook(endpoint) | Self::Ntfy(endpoint, _) => Some(&endpoint.link),
            Self::Copy(link, _) => Some(link),
        }
    }

    /// Points a new `walstep run` at this sink.
    pub fn attach(&mut self, run: &mut Command) {
        let address = self.link().map_or(String::new(), |it| format!("127.0.0.1:{}", it.port()));
        match self {
            Self::Stdout(pipe) => run.arg("--sink=stdout").stdout(pipe.renew()),
            Self::File(files) => run.arg(format!("--sink=file:{}", files.current().display())),
            Self::Webhook(_) => run.arg(format!("--sink=http://{address}/hook")),
            Self::Ntfy(..) => run
                .arg(format!("--sink=ntfy+http://{address}/torture"))
                .args(["--message", event::TEMPLATE]),
            Self::Copy(..) => run.arg(format!("--sink=postgres://postgres@{address}/postgres")),
        };
    }

    /// See [`crate::judge::Look`]. `None` if the sink cannot be seen just now.
    pub fn mark(&mut self) -> Option<u64> {
        match self {
            Self::Stdout(pipe) => pipe.drain().then_some(pipe.arrivals.len() as u64),
            Self::File(files) => Some(files.all().iter().map(size).sum()),
            Self::Webhook(endpoint) | Self::Ntfy(endpoint, _) => {
                Some(endpoint.arrivals.lock().unwrap().len() as u64)
            }
            Self::Copy(_, target) => target.ask(Tables::CHECKSUM)?.parse().ok(),
        }
    }

    pub fn holdings(&mut self) -> Holdings {
        let arrivals = match self {
            Self::Stdout(pipe) => {
                pipe.drain();
                pipe.arrivals.clone()
            }
            Self::File(files) => files.arrivals(),
            Self::Webhook(endpoint) => endpoint.arrivals.lock().unwrap().clone(),
            Self::Ntfy(_, topics) => {
                let events = topics.messages().into_iter().map(|text| parse(text.as_bytes()));
                (1..).zip(events).map(|(mark, json)| arrival(mark, &json)).collect()
            }
            Self::Copy(_, target) => return Holdings::Tables(tables(&target.db)),
        };
        Holdings::Log { arrivals, exactly_once: matches!(self, Self::File(_)) }
    }
}

fn parse(line: &[u8]) -> Value {
    let json = serde_json::from_slice(line);
    json.unwrap_or_else(|error| panic!("{error}: {:.400}", String::from_utf8_lossy(line)))
}

fn arrival(mark: u64, json: &Value) -> Arrival {
    let event = Event::from_json(json).unwrap_or_else(|| panic!("not an event: {json}"));
    Arrival { mark, id: json["id"].as_str().unwrap().into(), event }
}

fn tables(db: &Db) -> Tables {
    let mut session = db.session();
    let mut rows = |table| {
        let rows = session.0.query(&format!("SELECT id, token, note FROM {table}"), &[]).unwrap();
        let note = |row: &postgres::Row| row.get::<_, Option<_>>(2).map(event::fold);
        rows.into_iter().map(move |row| Row { id: row.get(0), token: row.get(1), note: note(&row) })
    };
    let journal = rows("journal").collect();
    Tables { journal, stock: rows("stock").map(|row| (row.id, row)).collect() }
}

/// The reader of walstep's stdout. It is a socket, which unlike a pipe can be closed to the
/// writer without losing what was already written.
#[derive(Default)]
pub struct Pipe {
    pub stalled: bool,
    socket: Option<UnixStream>,
    unfinished_line: Vec<u8>,
    arrivals: Vec<Arrival>,
}

impl Pipe {
    pub fn close(&self) {
        self.socket.as_ref().unwrap().shutdown(Shutdown::Read).unwrap();
    }

    /// Takes in all that was written, unless stalled.
    pub fn drain(&mut self) -> bool {
        let Some(socket) = self.socket.as_mut().filter(|_| !self.stalled) else { return false };
        let _would_block = socket.read_to_end(&mut self.unfinished_line);
        let whole = self.unfinished_line.iter().rposition(|byte| *byte == b'\n');
        let lines: Vec<_> = self.unfinished_line.drain(..whole.map_or(0, |at| at + 1)).collect();
        for line in lines.split_inclusive(|byte| *byte == b'\n') {
            self.arrivals.push(arrival(self.arrivals.len() as u64 + 1, &parse(line)));
        }
        true
    }

    /// A stdout for the next process. The last one may have died in the middle of a line.
    fn renew(&mut self) -> OwnedFd {
        self.stalled = false;
        self.drain();
        self.unfinished_line.clear();
        let (ours, theirs) = UnixStream::pair().unwrap();
        ours.set_nonblocking(true).unwrap();
        self.socket = Some(ours);
        theirs.into()
    }
}

/// The file of the file sink, and those that it was rotated to.
pub struct Files {
    folder: Folder,
    rotated: Vec<PathBuf>,
}

impl Files {
    pub fn size(&self) -> u64 {
        size(&self.current())
    }

    /// Renames the file, if there is one.
    pub fn rotate(&mut self) -> bool {
        let path = self.folder.join(format!("events.{}", self.rotated.len()));
        fs::rename(self.current(), &path).map(|()| self.rotated.push(path)).is_ok()
    }

    fn current(&self) -> PathBuf {
        self.folder.join("events")
    }

    fn all(&self) -> Vec<PathBuf> {
        self.rotated.iter().cloned().chain([self.current()]).collect()
    }

    fn arrivals(&self) -> Vec<Arrival> {
        let files = self.all().into_iter().filter_map(|path| File::open(path).ok());
        let lines = files.flat_map(|file| BufReader::new(file).split(b'\n')).map(Result::unwrap);
        let mut end = 0;
        let read = |line: Vec<u8>| {
            end += line.len() as u64 + 1;
            arrival(end, &parse(&line))
        };
        lines.map(read).collect()
    }
}

fn size(path: &PathBuf) -> u64 {
    fs::metadata(path).map_or(0, |it| it.len())
}

/// An HTTP server behind a link.
pub struct Endpoint {
    link: Link,
    status: Arc<AtomicU16>,
    arrivals: Arc<Mutex<Vec<Arrival>>>,
    _receiver: Receiver,
}

impl Endpoint {
    /// `accept` acts on one request at a time, and gives its events.
    fn start(accept: impl Fn(&Request) -> Vec<Value> + Send + Sync + 'static) -> Self {
        let (status, arrivals) = (Arc::new(AtomicU16::new(200)), Arc::new(Mutex::new(Vec::new())));
        let shared = (status.clone(), arrivals.clone());
        let receiver = Receiver::start(move |request| {
            // A request that was cut within its head reads as one with no body.
            if request.body.is_empty() {
                return Reply::Drop;
            }
            let (status, mut arrivals) = (shared.0.load(SeqCst), shared.1.lock().unwrap());
            if status == 200 {
                for event in accept(request) {
                    let mark = arrivals.len() as u64 + 1;
                    arrivals.push(arrival(mark, &event));
                }
            }
            Reply::Status(status)
        });
        Self { link: Link::to(receiver.port()), status, arrivals, _receiver: receiver }
    }

    /// Any status but 200 refuses the events.
    pub fn answer_with(&self, status: u16) {
        self.status.store(status, SeqCst);
    }
}

/// A connection of our own to a server that comes and goes.
pub struct Probe {
    db: Db,
    session: Option<Session>,
}

impl Probe {
    pub fn new(db: &Db) -> Self {
        Self { db: db.clone(), session: None }
    }

    pub fn ask(&mut self, query: &str) -> Option<String> {
        let mut session = self.session.take().or_else(|| self.db.try_session().ok())?;
        let row = session.try_rows(query).ok()?.pop();
        self.session = Some(session);
        row
    }
}
