//! What the checks look at. Each part is fetched when the first check asks for it, and only once.
//!
//! The one check that is about a part calls `try_…`, and gets any error. The checks that merely
//! need the part get `None` instead. So each fault is reported once.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use crate::content::references::References;
use crate::error::{Error, Result};
use crate::pg::client::Client;
use crate::route::config::{RouteConfig, Target, first_tag};
use crate::route::continuity::History;
use crate::runtime::clock;
use crate::sink::{SinkPosition, Stream};
use crate::source::Source;
use crate::source::link::Link;
use crate::source::published::Published;
use crate::source::server::Facts;
use crate::source::slot::{self, Slot};
use crate::state::cutover::Journal;
use crate::state::health::{self, HealthRecord};
use crate::state::lock::{self, Note};
use crate::state::position::Position;
use crate::state::status::{self, Status};
use crate::state::{record, routes};

/// How far behind a healthy stream may be.
#[derive(Clone, Copy)]
pub struct Limits {
    pub max_lag: u64,
    pub max_delay: Option<Duration>,
}

/// The command that runs the checks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Caller {
    Doctor,
    Status,
    /// The holder of the stream's lock.
    Run,
}

pub struct Evidence<'a> {
    pub caller: Caller,
    pub source: &'a Source,
    /// The stream's own state folder.
    pub folder: &'a Path,
    pub limits: Limits,
    /// The id of the process that holds the stream's lock.
    pub holder: Result<Option<i32>>,
    /// What the holder wrote in the lock file. `None` also if the holder is the caller.
    pub note: Option<Note>,
    /// The saved heartbeat and caught-up time. Empty if the caller holds the lock.
    pub record: HealthRecord,
    /// The route for which a `snapshot` is running.
    pub snapshot_route: Option<String>,
    pub status: Status,
    /// When the stream was last caught up, if it has run. In the future after a clock is set back.
    pub caught_up_at: Option<i64>,
    /// What `status` has found wrong in the settings.
    pub mistake: Option<Error>,
    /// How the files differ from the settings that the running process has in force.
    pub pending_changes: Option<Error>,
    /// Empty unless the caller is `doctor`, or the trial of a reload.
    pub routes: &'a mut [RouteConfig],
    pub selected: SelectedRoute,
    /// The SQL connection. The caller may supply one, or the error of an attempt not to repeat.
    pub sql: Option<Result<Client>>,
    facts: Option<Result<Arc<Facts>>>,
    slot: Option<Result<Arc<Slot>>>,
    published: Option<Result<Arc<Published>>>,
    tables_saved: Option<Result<()>>,
    link: Option<Result<Link>>,
    history: Option<Result<Arc<History>>>,
}

/// The route that is being checked, and what has been fetched for it.
#[derive(Default)]
pub struct SelectedRoute {
    pub index: usize,
    pub references: Option<Result<()>>,
    pub stored: Option<Result<SinkPosition>>,
}

impl<'a> Evidence<'a> {
    /// For a command that does not hold the lock, and so reads the state folder.
    pub fn read(
        caller: Caller,
        source: &'a Source,
        folder: &'a Path,
        limits: Limits,
    ) -> Result<Self> {
        let holder = lock::holder(folder);
        let note = holder.iter().flatten().find_map(|holder| holder.note(folder));
        let of_a_snapshot = note.as_ref().filter(|note| note.command == "snapshot");
        let record: HealthRecord = health::read(folder)?;
        let in_future = record.at.filter(|&time| clock::is_future(time));
        Ok(Evidence {
            caller,
            holder: holder.map(|holder| holder.map(|holder| holder.pid)),
            snapshot_route: of_a_snapshot.and_then(|note| note.route.clone()),
            note,
            caught_up_at: in_future.or_else(|| Some(record.moment()?.wall)),
            record,
            ..Evidence::own(source, folder, limits, status::stored(folder))
        })
    }

    /// For the lock's holder. Reads no lock file, since opening that again would release the lock.
    pub fn own(source: &'a Source, folder: &'a Path, limits: Limits, status: Status) -> Self {
        Evidence {
            caller: Caller::Run,
            source,
            folder,
            limits,
            holder: Ok(Some(std::process::id().cast_signed())),
            note: None,
            record: HealthRecord::default(),
            snapshot_route: None,
            status,
            caught_up_at: None,
            mistake: None,
            pending_changes: None,
            routes: &mut [],
            selected: SelectedRoute::default(),
            sql: None,
            facts: None,
            slot: None,
            published: None,
            tables_saved: None,
            link: None,
            history: None,
        }
    }

    pub fn is_running(&self) -> bool {
        matches!(self.holder, Ok(Some(_)))
    }

    /// The journals of the cutovers by which a mirror has replaced the source.
    pub fn taken_over(&self) -> Vec<Journal> {
        Journal::all(self.folder).into_iter().flatten().filter(Journal::has_taken_over).collect()
    }

    /// Whether a cutover has left no route to deliver to.
    pub fn has_ended(&self) -> bool {
        let ended = Vec::from_iter(self.taken_over().into_iter().map(|journal| journal.route));
        !ended.is_empty() && routes::known(self.folder).is_ok_and(|known| known == ended)
    }

    /// Whether `status` is asked between two runs of `--once`.
    pub fn is_between_runs(&self) -> bool {
        self.caller == Caller::Status
            && self.status.completed
            && !self.is_running()
            && !self.has_ended()
    }

    /// Whether nobody holds the lock now, which may have changed since `holder` was read.
    pub fn is_still_free(&self) -> bool {
        self.caller != Caller::Run && lock::holder(self.folder).is_ok_and(|holder| holder.is_none())
    }

    /// Whether connecting to the source, or reading the publication, has failed.
    pub fn has_source_failed(&self) -> bool {
        matches!(self.sql, Some(Err(_))) || matches!(self.published, Some(Err(_)))
    }

    pub fn connection(&mut self) -> Result<&mut Client> {
        self.sql.get_or_insert_with(|| self.source.sql()).as_mut().map_err(|error| error.clone())
    }

    pub fn sql(&mut self) -> Option<&mut Client> {
        self.connection().ok()
    }

    pub fn try_facts(&mut self) -> Option<Result<Arc<Facts>>> {
        if self.facts.is_none() {
            let name = &self.source.info.application_name;
            self.facts = Some(Facts::read(self.sql()?, name).map(Arc::new));
        }
        self.facts.clone()
    }

    pub fn facts(&mut self) -> Option<Arc<Facts>> {
        self.try_facts()?.ok()
    }

    pub fn try_slot(&mut self) -> Option<Result<Arc<Slot>>> {
        if self.slot.is_none() {
            let name = &self.source.slot;
            self.slot = Some(slot::require(self.sql()?, name).map(Arc::new));
        }
        self.slot.clone()
    }

    pub fn slot(&mut self) -> Option<Arc<Slot>> {
        self.try_slot()?.ok()
    }

    pub fn try_published(&mut self) -> Option<Result<Arc<Published>>> {
        if self.published.is_none() {
            let name = &self.source.publication;
            self.published = Some(Published::read(self.sql()?, name).map(Arc::new));
        }
        self.published.clone()
    }

    pub fn published(&mut self) -> Option<Arc<Published>> {
        self.try_published()?.ok()
    }

    /// Brings the record of the followed tables up to date, if the caller holds the lock.
    pub fn save_followed_tables(&mut self) -> Option<Result<()>> {
        if self.tables_saved.is_none() && self.caller == Caller::Run {
            let folder = self.folder;
            self.tables_saved = Some(self.published()?.remember(self.sql()?, folder));
        }
        self.tables_saved.clone()
    }

    /// How many tables are published, if that has been fetched.
    pub fn table_count(&self) -> usize {
        self.published.iter().flatten().map(|published| published.names.len()).sum()
    }

    pub fn try_link(&mut self) -> Option<Result<&mut Link>> {
        let facts = self.facts()?;
        let Source { info, timeout, .. } = self.source;
        let connect = || Link::connect(info, *timeout).map_err(|it| facts.advise_on_login(it));
        Some(self.link.get_or_insert_with(connect).as_mut().map_err(|error| error.clone()))
    }

    /// The source's timelines. `None` unless the publication, the slot and the link all work.
    pub fn try_history(&mut self) -> Option<Result<Arc<History>>> {
        if self.history.is_none() {
            self.published()?;
            let confirmed = self.slot()?.confirmed?;
            self.history = Some(History::read(self.try_link()?.ok()?, confirmed).map(Arc::new));
        }
        self.history.clone()
    }

    pub fn history(&mut self) -> Option<Arc<History>> {
        self.try_history()?.ok()
    }

    pub fn route(&self) -> Option<&RouteConfig> {
        self.routes.get(self.selected.index)
    }

    /// The route's saved position, read anew each time.
    pub fn position(&self) -> Option<Position> {
        record::read(&self.route()?.folder).ok()?
    }

    /// The stream as `run` would describe it to the route's destination.
    pub fn stream(&mut self) -> Option<Stream> {
        let origin = self.history()?.origin.clone();
        let slot = self.source.slot.clone();
        let saved_tag = self.position().map(|saved| saved.tag);
        let tag = saved_tag.unwrap_or(first_tag(origin.system_id, &slot, &self.route()?.name));
        Some(Stream { origin, slot, tag, replay: false, is_new_route: saved_tag.is_none() })
    }

    /// Checks the tables and columns that the route's settings name against the source.
    pub fn try_references(&mut self) -> Option<Result<&References>> {
        let history = self.history()?;
        let references = match &mut self.routes.get_mut(self.selected.index)?.target {
            Target::Events(events) if !events.references.is_empty() => &mut events.references,
            _ => return None,
        };
        let check = || references.check(self.source, &history.origin);
        Some(self.selected.references.get_or_insert_with(check).clone().map(|()| &*references))
    }

    /// Checks the route's destination, and gives the position that the destination stores.
    pub fn try_stored(&mut self) -> Option<Result<SinkPosition>> {
        if self.selected.stored.is_none() {
            let stream = self.stream();
            let stored = match &mut self.routes.get_mut(self.selected.index)?.target {
                Target::Events(events) => events.sink.check(stream.as_ref()),
                Target::Copy(copy) => {
                    let sql = self.sql.as_mut().and_then(|sql| sql.as_mut().ok());
                    let source = self.source;
                    copy.check(stream.as_ref().zip(sql).map(|(stream, sql)| (stream, source, sql)))
                }
            };
            self.selected.stored = Some(stored);
        }
        self.selected.stored.clone()
    }
}
