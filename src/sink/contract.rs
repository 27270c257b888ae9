//! The interface between a route and its sink. The route calls, and the sink answers.

use super::file_id::FileId;
use crate::error::{Error, Kind, Result};
use crate::model::Event;
use crate::model::id::{Id, Mark, Origin, Tag};
use crate::model::summary::Summary;
use crate::protocol::lsn::Lsn;
use crate::state::last_commit::LastCommit;
use crate::template::Context;

/// Takes events. A hand-over (one batch of transactions) is any number of `send`s and then a
/// `commit`, or after a failure an `abort`. Each call makes one attempt.
pub trait Sink: Inspect + Send {
    fn unit(&self) -> Unit;

    /// Whether a call can wait for ever, with no timeout to end it.
    fn may_stall(&self) -> bool {
        false
    }

    /// Called on every connect to the source, before anything is sent.
    fn open(&mut self, _stream: &Stream) -> Result<SinkPosition> {
        Ok(SinkPosition::Nothing)
    }

    fn send(&mut self, request: &Request) -> Result<()>;

    /// Ends a hand-over, which may be empty: every transaction up to `through` has been sent. Gives
    /// the delivered LSN, which is below `through` only while a pipe's reader lags behind.
    fn commit(&mut self, through: Lsn) -> Result<Lsn> {
        Ok(through)
    }

    /// Undoes what was sent since the last commit, as far as the sink can.
    fn abort(&mut self) {}

    /// The last call of a successful run. Once it returns, everything committed is delivered.
    fn close(&mut self) -> Result<()> {
        Ok(())
    }

    fn own_position(&mut self) -> Option<&mut dyn OwnPosition> {
        None
    }
}

/// A sink that stores its position together with its events.
pub trait OwnPosition {
    /// Called after `open`: the route resumes at `from`. `after_gap` says that the user has
    /// accepted lost changes, so the position that the sink had stored no longer counts.
    fn resume(&mut self, from: Lsn, after_gap: bool) -> Result<()>;

    /// The sink has every event up to this mark, though the route's position may not say so. The
    /// route neither sends nor counts those events.
    fn last_stored(&self) -> Option<Mark>;

    /// The source's last commit, by which a restored source is recognised, as `open` or `check`
    /// found it with the position. `None` if it was stored for another source or timeline.
    fn last_commit(&self) -> Option<LastCommit>;

    /// Called before each hand-over: sets the source's last commit, to store with the position.
    fn note_last_commit(&mut self, last_commit: Option<LastCommit>);

    /// Stores the entries that were sent so far. Only a sink that takes [`Unit::Entry`] is asked.
    fn flush(&mut self) -> Result<()> {
        Ok(())
    }
}

/// What `doctor`, `tail` and the log ask of a sink. No call here changes or delivers anything.
pub trait Inspect {
    /// Names the sink for logs, without any secret.
    fn describe(&self) -> String;

    /// The local file that the sink writes to.
    fn file(&self) -> Option<FileId> {
        None
    }

    /// The JSON that the sink's templates make of a request, without any secret. `None` if the
    /// request's lines go as they are.
    fn render(&self, _request: &Request) -> Result<Option<Vec<u8>>> {
        Ok(None)
    }

    /// Finds what would stop a run. `stream` is `None` if the source could not be reached.
    fn check(&mut self, _stream: Option<&Stream>) -> Result<SinkPosition> {
        Ok(SinkPosition::Nothing)
    }

    /// Called after a successful `check`. Gives warnings about settings that can lose events.
    fn warnings(&mut self) -> Vec<Error> {
        Vec::new()
    }
}

/// How many events a sink accepts or rejects at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    /// A request of one event, which comes with its [`Subject`].
    Event,
    /// A request that stands for one transaction. The request has a [`Subject`], and no lines.
    Transaction,
    /// A request of up to this many bytes of lines and their keys. Only whole transactions share a
    /// request.
    Body(usize),
    /// All requests up to the commit. After a failure, they are all sent again.
    HandOver,
    /// An entry of a Redis stream: one event with its [`Subject`] and its keys, which is taken or
    /// rejected at once but stored only by a flush or the commit.
    Entry,
}

impl Unit {
    /// Whether a request that the sink has taken is delivered, with no flush or commit.
    pub fn is_final_when_sent(self) -> bool {
        matches!(self, Unit::Event | Unit::Transaction | Unit::Body(_))
    }
}

/// Some events that go to a sink together.
pub struct Request<'a> {
    /// JSON, each line with its newline.
    pub lines: Vec<u8>,
    /// For [`Unit::Entry`] and [`Unit::Body`], in a format that has keys: a line of JSON for each of
    /// `lines`. The line is empty for a replayed record whose key is unknown.
    pub keys: Vec<u8>,
    pub count: u64,
    pub first: Id,
    pub last: Id,
    /// The request's last event is the last of a transaction.
    pub complete: bool,
    pub subject: Option<Subject<'a>>,
}

/// What one notification is about.
pub struct Subject<'a> {
    /// Names the notification in logs, with no value of a row.
    pub label: String,
    pub context: Context<'a>,
    /// The events that the notification stands for.
    pub summary: Summary,
    /// The notification sums up what `--limit` has held back.
    pub is_digest: bool,
}

impl<'a> From<Context<'a>> for Subject<'a> {
    fn from(context: Context<'a>) -> Self {
        Subject { label: String::new(), context, summary: Summary::default(), is_digest: false }
    }
}

impl<'a> Subject<'a> {
    pub fn of(event: &Event<'a>) -> Self {
        let mut summary = Summary::default();
        summary.add(event.change);
        Subject { label: event.to_string(), context: Context::of(event), summary, is_digest: false }
    }
}

impl Request<'_> {
    /// `{"events":[…]}` takes this many bytes more than the lines.
    pub const ENVELOPE: usize = br#"{"events":[]}"#.len() - 1;
    /// And `,"keys":[…]` takes this many more than the keys.
    pub const KEYS_ENVELOPE: usize = br#","keys":[]"#.len() - 1;

    /// A request of no events yet, whose first event will have this id.
    pub fn empty(first: Id) -> Self {
        Request {
            lines: Vec::new(),
            keys: Vec::new(),
            count: 0,
            first,
            last: first,
            complete: false,
            subject: None,
        }
    }

    /// The bytes of its lines and keys.
    pub fn size(&self) -> usize {
        self.lines.len() + self.keys.len()
    }

    pub fn each_key(&self) -> impl Iterator<Item = &[u8]> {
        self.keys.split_inclusive(|&byte| byte == b'\n').map(<[u8]>::trim_ascii_end)
    }

    pub fn has_unknown_key(&self) -> bool {
        self.each_key().any(<[u8]>::is_empty)
    }

    pub fn append(&mut self, later: &Request) {
        self.lines.extend_from_slice(&later.lines);
        self.keys.extend_from_slice(&later.keys);
        self.count += later.count;
        self.last = later.last;
        self.complete = later.complete;
    }

    /// `{"events":[…]}` on one line, or `{"events":[…],"keys":[…]}`. If a key is unknown, there are
    /// no `keys`: a null would say that the row has none.
    pub fn enveloped(&self) -> Vec<u8> {
        fn listed(lines: &[u8]) -> impl Iterator<Item = u8> {
            let items = lines.strip_suffix(b"\n").unwrap_or(lines);
            items.iter().map(|&byte| if byte == b'\n' { b',' } else { byte })
        }
        let envelope = Request::ENVELOPE + Request::KEYS_ENVELOPE;
        let mut body = Vec::with_capacity(self.size() + envelope + 1);
        body.extend_from_slice(br#"{"events":["#);
        body.extend(listed(&self.lines));
        if !self.keys.is_empty() && !self.has_unknown_key() {
            body.extend_from_slice(br#"],"keys":["#);
            body.extend(listed(&self.keys));
        }
        body.extend_from_slice(b"]}");
        body
    }
}

/// Identifies the change stream (source, slot and id prefix) whose events a sink is about to get.
#[derive(Clone, Debug)]
pub struct Stream {
    pub origin: Origin,
    pub slot: String,
    pub tag: Tag,
    /// The events come from a file, and have positions of their own, so the position that the sink
    /// keeps for the slot must not change. A transaction may have grown since an earlier replay, so
    /// only [`OwnPosition::last_stored`] can say where to go on.
    pub replay: bool,
    /// The state folder has no position for this route, which may be an old route under a new name.
    pub is_new_route: bool,
}

/// The position that a sink reports from its own storage when it is opened.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SinkPosition {
    Nothing,
    /// The sink has the transactions up to this LSN. The route's saved position may be later.
    AtLeast(Origin, Lsn),
    /// The sink has lost transactions that it had, and now ends at this LSN.
    Rewound(Lsn),
    /// The sink stores every acknowledged position, so the route resumes at exactly this LSN.
    Exactly(Origin, Lsn),
    /// Like `Exactly`, in a server that can lose the position. A missing position means lost
    /// changes if the route last delivered to this kind of `sink`.
    Volatile {
        sink: &'static str,
        position: Option<(Origin, Lsn)>,
    },
}

/// Gives the error of a sink that finds, in mid-stream, that it has lost events. Only opening the
/// route shows what the slot still has, so the first error is `Reopen`. If the sink meets the loss
/// again without having been reopened, the error is fatal.
pub fn lost(cause: String, was_told: &mut bool) -> Error {
    if !std::mem::replace(was_told, true) {
        return Error::new(Kind::Reopen, cause);
    }
    Error::fatal(cause).fix(
        "Start walstep again: it sends what the slot still has, or prints the --accept-gap that \
         goes on without it",
    )
}
