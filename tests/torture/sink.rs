//! The far end of each sink: what walstep delivers to, and how we read back what arrived.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU16, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use serde_json::Value;

use crate::event::{self, Event, Row};
use crate::handler::Handler;
use crate::judge::{Arrival, Holdings, Tables};
use crate::link::Link;
use crate::pooler::Pooler;
use crate::support::{Db, Folder, Pg, Receiver, Redis, Reply, Request, Session, Topics};

const STREAM: &str = "torture";
/// The database of the one copy that is a mirror.
const MIRROR: &str = "mirror";
/// A mirror's tables exist before their rows, and one that is left behind is not at the others' moment.
const ARE_LEVEL: &str = "(SELECT count(*) = 2 FROM walstep.tables NATURAL LEFT JOIN walstep.positions \
    WHERE table_name IN ('stock', 'journal') AND state = 'loaded' AND lsn IS NULL)";

pub enum Sink {
    Stdout(Pipe),
    File(Files),
    Webhook(Endpoint),
    Ntfy(Endpoint, Arc<Topics>),
    Copy(Link, Box<Probe>, Option<Box<Pooler>>),
    Redis(Link, Box<Redis>),
    Handler(Handler),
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

    pub fn copy(target: &Pg, database: &str) -> Self {
        Self::Copy(
            Link::to(target.port()),
            Probe::new(&target.create_database(database)).into(),
            None,
        )
    }

    pub fn mirror(target: &Pg) -> Self {
        Self::copy(target, MIRROR)
    }

    fn is_mirror(&self) -> bool {
        self.target().is_some_and(|db| db.url().ends_with(MIRROR))
    }

    /// A copy behind a pooler. `None` if there is no PgBouncer.
    pub fn pooled(target: &Pg, database: &str) -> Option<Self> {
        let pooler = Pooler::in_front_of(target, database)?;
        let link = Link::to(pooler.bouncer.server.port());
        let probe = Probe::new(&target.create_database(database));
        Some(Self::Copy(link, probe.into(), Some(pooler.into())))
    }

    /// A server that loses nothing when it is killed. `None` if there is no Redis.
    pub fn redis() -> Option<Self> {
        let redis = Redis::with("appendonly yes\nappendfsync no\nauto-aof-rewrite-percentage 0")?;
        Some(Self::Redis(Link::to(redis.server.port()), redis.into()))
    }

    pub fn handler(kind: &'static str) -> Self {
        Self::Handler(Handler::new(kind))
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Stdout(_) => "stdout",
            Self::File(_) => "file",
            Self::Webhook(_) => "webhook",
            Self::Ntfy(..) => "ntfy",
            _ if self.is_mirror() => MIRROR,
            Self::Copy(.., None) => "copy",
            Self::Copy(.., Some(_)) => "pooled",
            Self::Redis(..) => "redis",
            Self::Handler(handler) => handler.kind,
        }
    }

    pub fn link(&self) -> Option<&Link> {
        match self {
            Self::Stdout(_) | Self::File(_) | Self::Handler(_) => None,
            Self::Webhook(endpoint) | Self::Ntfy(endpoint, _) => Some(&endpoint.link),
            Self::Copy(link, ..) | Self::Redis(link, _) => Some(link),
        }
    }

    /// What points walstep at this sink: the names of flags, which are also keys of a route.
    pub fn settings(&self) -> Vec<(&'static str, String)> {
        let address = self.link().map_or(String::new(), |it| format!("127.0.0.1:{}", it.port()));
        let (sink, other) = match self {
            Self::Stdout(_) => ("stdout".into(), None),
            Self::File(files) => (format!("file:{}", files.current().display()), None),
            Self::Webhook(_) => (format!("http://{address}/hook"), None),
            Self::Ntfy(..) => {
                (format!("ntfy+http://{address}/torture"), Some(("message", event::TEMPLATE)))
            }
            Self::Copy(_, target, _) => {
                let (_, database) = target.db.url().rsplit_once('/').unwrap();
                (
                    format!("postgres://postgres@{address}/{database}"),
                    self.is_mirror().then_some(("mirror", "true")),
                )
            }
            Self::Redis(..) => (format!("redis://{address}"), Some(("stream", STREAM))),
            Self::Handler(handler) => (handler.sink(), Some(("sink-timeout", "3s"))),
        };
        [("sink", sink)].into_iter().chain(other.map(|(key, it)| (key, it.into()))).collect()
    }

    /// See [`crate::judge::Look`]. `None` if the sink cannot be seen just now.
    pub fn mark(&mut self) -> Option<u64> {
        let is_seen = if self.is_mirror() { ARE_LEVEL } else { "true" };
        match self {
            Self::Stdout(pipe) => pipe.drain().then_some(pipe.arrivals.len() as u64),
            Self::File(files) => Some(files.all().iter().map(size).sum()),
            Self::Webhook(endpoint) | Self::Ntfy(endpoint, _) => {
                Some(endpoint.arrivals.lock().unwrap().len() as u64)
            }
            Self::Copy(_, target, pooler) => {
                pooler.iter_mut().for_each(|pooler| pooler.look());
                target.ask(&format!("{} WHERE {is_seen}", Tables::CHECKSUM))?.parse().ok()
            }
            Self::Redis(_, redis) => Some(redis.length(STREAM)),
            Self::Handler(handler) => Some(handler.log_size()),
        }
    }

    /// The database, if this is a copy.
    pub fn target(&self) -> Option<&Db> {
        if let Self::Copy(_, target, _) = self { Some(&target.db) } else { None }
    }

    pub fn pooler(&mut self) -> Option<&mut Pooler> {
        if let Self::Copy(.., pooler) = self { pooler.as_deref_mut() } else { None }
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
            Self::Redis(_, redis) => {
                (1..).zip(redis.events(STREAM)).map(|(mark, json)| arrival(mark, &json)).collect()
            }
            Self::Handler(handler) => {
                handler.events().iter().map(|(mark, json)| arrival(*mark, json)).collect()
            }
            Self::Copy(_, target, _) => return Holdings::Tables(tables(&target.db)),
        };
        Holdings::Log { arrivals, exactly_once: matches!(self, Self::File(_) | Self::Redis(..)) }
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
    pub fn renew(&mut self) -> OwnedFd {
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
        let status = Arc::new(AtomicU16::new(200));
        let arrivals = Arc::new(Mutex::new(Vec::new()));
        let shared = (status.clone(), arrivals.clone());
        let receiver = Receiver::start(move |request| {
            // A request that was cut within its head reads as one with no body.
            if request.body.is_empty() {
                return Reply::Drop;
            }
            let status = shared.0.load(SeqCst);
            let mut arrivals = shared.1.lock().unwrap();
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
    pub db: Db,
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
