//! How a command asks the process that holds the stream for work, and hears back. No port is opened.
//!
//! A request is one file in `requests/`. Its asker writes it once, and keeps it locked. From then on
//! only the stream's process writes it, to say how the work goes. A request whose lock is free has lost
//! its asker, in whatever way, and is removed. So nothing here outlives a crash, and nothing is synced.
//!
//! The exception is a backfill. Its request is synced, and stays until the work is done or cancelled. It is
//! answered just before its removal, so whoever has the file open can tell the two ends apart.

use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::os::unix::fs::{MetadataExt, chown};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::files::if_present;
use super::note::ConfigFile;
use super::record::{self, Record};
use crate::error::{Error, Kind, Result};
use crate::model::comparison::{Comparison, Exception};
use crate::model::table::Name;
use crate::protocol::lsn::Lsn;
use crate::protocol::pgoutput::Oid;
use crate::runtime::clock;
use crate::runtime::watchdog::watch_disk;

const FOLDER: &str = "requests";
const EXTENSION: &str = "request";
/// In place of a route's name, for a request to the process itself.
pub const WHOLE_STREAM: &str = "";

#[derive(Clone, Serialize, Deserialize)]
pub enum Ask {
    Reload(ReloadOrder),
    /// Do the files still give the settings that are in force?
    CompareSettings,
    Verify(VerifyOrder),
    /// Answer once the copy has every transaction up to this position.
    CatchUp {
        through: Lsn,
        depth: Depth,
    },
    /// Keep the stream running, and answer other requests at once. This one is never answered.
    Stay,
    Backfill(BackfillOrder),
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct BackfillOrder {
    /// Each table may get a new name or a new OID.
    pub tables: Vec<(Oid, Name)>,
    /// The value of `--where`.
    pub condition: Option<String>,
}

/// What else is to be done before the answer to [`Ask::CatchUp`].
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Depth {
    Rows,
    /// Look at the source's catalog, for changes that send no event.
    Tables,
    /// Also wait for all loads, and until a mirror has followed the whole schema.
    Schema,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct CaughtUp {
    /// No published table has changed after this.
    pub last_change: Lsn,
    /// The tables that are not level with the stream.
    pub behind: Vec<Name>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ReloadOrder {
    /// The config file that the asker names.
    pub config: Option<ConfigFile>,
    /// A route that the new settings lack, and whose position is to be forgotten.
    pub dropped_route: Option<String>,
    /// What the asker's own flags and variables set.
    pub given: Vec<GivenSetting>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct GivenSetting {
    pub name: String,
    /// The flag or the variable.
    pub place: String,
    /// A digest of each value, since a value may be a secret.
    pub digests: Vec<u64>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct VerifyOrder {
    /// An empty list stands for every published table.
    pub tables: Vec<Name>,
    pub except: Vec<Exception>,
    pub repair: bool,
    /// The tables whose rows may be replaced, although walstep did not load them.
    pub takes_over: Vec<Name>,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Answer {
    Awaited {
        progress: Option<String>,
        /// Why the work is being tried again.
        trouble: Option<String>,
    },
    Verified(Verified),
    CaughtUp(CaughtUp),
    Backfilled,
    /// The settings that the files give are in force.
    InForce {
        warnings: Vec<String>,
    },
    Failed(Failure),
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Verified {
    /// How each table stands in the end.
    pub tables: Vec<Comparison>,
    /// How the tables differed that were written to.
    pub repaired: Vec<Comparison>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Failure {
    kind: Kind,
    cause: String,
    fix: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Stored {
    route: String,
    ask: Ask,
    answer: Answer,
}

impl Record for Stored {
    const FILE: &'static str = EXTENSION;
    const FORMAT: u32 = 1;
    const SIZE: usize = 4096;
}

impl VerifyOrder {
    /// A table that is named is compared, even if it is among the exceptions.
    pub fn covers(&self, table: &Name) -> bool {
        match self.tables.as_slice() {
            [] => !self.except.iter().any(|exception| exception.names(table, None)),
            named => named.contains(table),
        }
    }
}

impl Answer {
    pub fn failed(error: &Error) -> Self {
        let fix = error.advice().map(str::to_owned);
        Answer::Failed(Failure { kind: error.kind(), cause: error.cause().to_owned(), fix })
    }
}

impl From<Failure> for Error {
    fn from(Failure { kind, cause, fix }: Failure) -> Self {
        fix.into_iter().fold(Error::new(kind, cause), Error::fix)
    }
}

/// The asker's end. Dropping it withdraws the request.
pub struct Posted {
    path: PathBuf,
    locked: File,
    stays: bool,
}

impl Posted {
    pub fn new(stream: &Path, route: &str, ask: Ask) -> Result<Self> {
        let folder = stream.join(FOLDER);
        super::create_folder(&folder)?;
        let name = format!("{:020}-{}", clock::now(), std::process::id());
        let path = folder.join(name).with_extension(EXTENSION);
        let answer = Answer::Awaited { progress: None, trouble: None };
        let write = || -> io::Result<File> {
            let _watch = watch_disk("writing a request");
            let draft = tempfile::NamedTempFile::new_in(&folder)?;
            draft.as_file().lock()?;
            record::set_content(
                draft.as_file(),
                &record::encode(&Stored { route: route.into(), ask, answer }),
            )?;
            // Root may be asking a stream that runs as another user.
            let owner = Some(fs::metadata(stream)?.uid());
            let _only_root_may =
                chown(&folder, owner, None).and_then(|()| chown(&draft, owner, None));
            Ok(draft.persist(&path)?)
        };
        let locked =
            write().map_err(|error| Error::disk(format!("write {}", path.display()), &error))?;
        Ok(Posted { path, locked, stays: false })
    }

    /// Lets a backfill's request outlive this process, and a power cut.
    pub fn leave(mut self) -> Result<OpenBackfill> {
        let _watch = watch_disk("syncing a request");
        let folders = [self.path.as_path(), super::parent(&self.path)];
        self.locked
            .sync_all()
            .and_then(|()| folders.into_iter().try_for_each(super::sync_parent))
            .map_err(|error| Error::disk(format!("sync {}", self.path.display()), &error))?;
        let file = self.locked.try_clone().and_then(|file| file.unlock().map(|()| file));
        let file = file.map_err(|error| cannot_read(&self.path, &error))?;
        self.stays = true;
        Ok(OpenBackfill { path: self.path.clone(), file })
    }

    /// Gives `None` while the answer is being written.
    pub fn answer(&self) -> Result<Option<Answer>> {
        let _watch = watch_disk("reading a request");
        let bytes = fs::read(&self.path).map_err(|error| cannot_read(&self.path, &error))?;
        Ok(record::decode::<Stored>(&bytes).ok().map(|stored| stored.answer))
    }
}

impl Drop for Posted {
    fn drop(&mut self) {
        if !self.stays {
            let _removed_by_the_stream_otherwise = fs::remove_file(&self.path);
        }
    }
}

/// A backfill's request, held open so that its answer can be read after its removal.
pub struct OpenBackfill {
    path: PathBuf,
    file: File,
}

#[derive(PartialEq, Eq)]
pub enum BackfillState {
    Unfinished,
    Finished,
    Cancelled,
}

impl OpenBackfill {
    /// Gives `None` if the request has gone.
    pub fn of(request: Request) -> Result<Option<Self>> {
        let file = if_present(&request.path, File::open)?;
        Ok(file.map(|file| OpenBackfill { path: request.path, file }))
    }

    pub fn state(&mut self) -> Result<BackfillState> {
        let _watch = watch_disk("reading a request");
        // This comes first, since the answer is written before the removal.
        let has_gone = has_gone(&self.path);
        let mut bytes = Vec::new();
        let read = self.file.rewind().and_then(|()| self.file.read_to_end(&mut bytes));
        read.map_err(|error| cannot_read(&self.path, &error))?;
        Ok(match record::decode(&bytes) {
            Ok(Stored { answer: Answer::Backfilled, .. }) => BackfillState::Finished,
            _ if has_gone => BackfillState::Cancelled,
            _ => BackfillState::Unfinished,
        })
    }
}

fn has_gone(path: &Path) -> bool {
    matches!(path.try_exists(), Ok(false))
}

fn cannot_read(path: &Path, error: &io::Error) -> Error {
    Error::disk(format!("read {}", path.display()), error).fix("Run this again")
}

/// The stream's end.
#[derive(Clone)]
pub struct Request {
    pub path: PathBuf,
    route: String,
    pub ask: Ask,
    /// The progress and the trouble that the asker has been told.
    told: (Option<String>, Option<String>),
}

/// The requests that a route has in hand.
pub struct Inbox {
    stream: Arc<Path>,
    route: Arc<str>,
    requests: Vec<Request>,
    read_at: Option<Instant>,
}

impl Inbox {
    pub fn new(stream: Arc<Path>, route: Arc<str>) -> Self {
        Inbox { stream, route, requests: Vec::new(), read_at: None }
    }

    /// Reads the requests anew, if that is due or is wanted `at_once`. Gives whether it did.
    pub fn refresh(&mut self, at_once: bool) -> bool {
        let pause = Duration::from_millis(if self.requests.is_empty() { 100 } else { 15 });
        if !at_once && self.read_at.is_some_and(|at| at.elapsed() < pause) {
            return false;
        }
        self.requests = pending(&self.stream, &self.route);
        self.read_at = Some(Instant::now());
        true
    }

    /// Oldest first.
    pub fn requests(&self) -> &[Request] {
        &self.requests
    }

    pub fn orders(&self) -> impl Iterator<Item = (&Request, &VerifyOrder)> {
        self.requests.iter().filter_map(|request| match &request.ask {
            Ask::Verify(order) => Some((request, order)),
            _ => None,
        })
    }

    /// Tells the asker how the work goes, if that is news.
    pub fn report(&mut self, request: &Request, progress: Option<String>, trouble: Option<String>) {
        let Some(known) = self.requests.iter_mut().find(|it| it.path == request.path) else {
            return;
        };
        let news = (progress, trouble);
        if known.told != news {
            known.told = news.clone();
            known.answer(Answer::Awaited { progress: news.0, trouble: news.1 });
        }
    }

    pub fn answer(&mut self, request: &Request, answer: Answer) {
        request.answer(answer);
        self.requests.retain(|known| known.path != request.path);
    }
}

impl Request {
    pub fn id(&self) -> &str {
        self.path.file_stem().and_then(|stem| stem.to_str()).unwrap_or_default()
    }

    pub fn is_withdrawn(&self) -> bool {
        has_gone(&self.path)
    }

    pub fn remove(&self) -> Result<()> {
        record::remove_file(&self.path)
    }

    pub fn answer(&self, answer: Answer) {
        let _watch = watch_disk("answering a request");
        let stored = Stored { route: self.route.clone(), ask: self.ask.clone(), answer };
        let file = File::options().write(true).open(&self.path);
        if let Err(error) =
            file.and_then(|file| record::set_content(&file, &record::encode(&stored)))
        {
            log::debug!("cannot answer {}: {error}", self.path.display());
        }
    }
}

/// The requests for this route whose askers await an answer, oldest first.
pub fn pending(stream: &Path, route: &str) -> Vec<Request> {
    let is_awaited = |request: &Request| !matches!(request.ask, Ask::Backfill(_));
    unanswered(stream, route).into_iter().filter(is_awaited).collect()
}

/// The backfills that this route has yet to finish, oldest first.
pub fn backfills(stream: &Path, route: &str) -> Vec<(Request, BackfillOrder)> {
    let with_order = |request: Request| match request.ask.clone() {
        Ask::Backfill(order) => Some((request, order)),
        _ => None,
    };
    unanswered(stream, route).into_iter().filter_map(with_order).collect()
}

/// Delivery does not depend on requests, so an unreadable request is passed over for now.
fn unanswered(stream: &Path, route: &str) -> Vec<Request> {
    let _watch = watch_disk("reading the requests");
    let entries = fs::read_dir(stream.join(FOLDER)).into_iter().flatten().flatten();
    let paths = entries.map(|entry| entry.path());
    let mut paths =
        Vec::from_iter(paths.filter(|it| it.extension().is_some_and(|it| it == EXTENSION)));
    paths.sort();
    let read = |path: PathBuf| {
        let stored = record::decode::<Stored>(&fs::read(&path).ok()?).ok();
        let stays = matches!(
            stored,
            Some(Stored { ask: Ask::Backfill(_), answer: Answer::Awaited { .. }, .. })
        );
        if !stays && File::open(&path).ok()?.try_lock_shared().is_ok() {
            return fs::remove_file(path).ok().and(None);
        }
        let stored = stored?;
        let Answer::Awaited { progress, trouble } = stored.answer else { return None };
        let request =
            Request { path, route: stored.route, ask: stored.ask, told: (progress, trouble) };
        (request.route == route).then_some(request)
    };
    paths.into_iter().filter_map(read).collect()
}
