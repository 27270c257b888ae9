//! The record by which the running instance informs `walstep status`. Delivery does not depend on
//! the record, so it is never synced, and a failed write does not fail the run.
//!
//! A restart mends nothing by itself. So a process inherits the stored errors, and shows the run's
//! error until the stream has started, and a route's until the route has passed where it failed.

use std::collections::BTreeMap;
use std::fmt;
use std::mem::take;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::Storage;
use super::files;
use super::record::{self, Record, Writer};
use crate::error::{Error, Kind, Result};
use crate::protocol::lsn::Lsn;
use crate::runtime::units::count;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Status {
    /// What is wrong with each route that is failing.
    #[serde(default)]
    pub routes: BTreeMap<String, StoredError>,
    /// Where format 1 kept the error of its one route. Reading the record moves it to `run_error`.
    #[serde(default, skip_serializing)]
    sink_error: Option<String>,
    /// Why the stream is being started again, or why the run ended.
    pub run_error: Option<String>,
    /// `run_error` with its kind and its redacted text. It is not stored.
    #[serde(skip)]
    pub run_error_details: Option<StoredError>,
    /// The commit time of the oldest transaction that was received and is not yet delivered.
    pub waiting_since: Option<i64>,
    /// The last run was a `--once` that ended well.
    pub completed: bool,
    /// The tables that a copy is loading.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub loads: Vec<Load>,
    /// For each route that is falling behind: the cause, and what would help.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub slow: BTreeMap<String, String>,
    /// For each route whose target cannot mirror some object of the source: which object.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub unfollowed: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoredError {
    pub error: String,
    pub needs_person: bool,
    /// The end of the delivery that the route last attempted. A stored record may lack this field.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    failed_at: Option<Lsn>,
    /// The error with no value of a row. It is not stored.
    #[serde(skip)]
    redacted: Option<String>,
}

impl StoredError {
    pub fn of(error: &Error, failed_at: Option<Lsn>) -> Self {
        let needs_person = error.kind().exit_code() != Kind::Temporary.exit_code();
        let redacted = Some(summary(&error.redacted()));
        StoredError { error: summary(error), needs_person, failed_at, redacted }
    }

    fn to_error(&self) -> Error {
        let kind = if self.needs_person { Kind::Fatal } else { Kind::Temporary };
        Error::new(kind, &self.error)
            .with_redacted(self.redacted.as_deref().unwrap_or("the log says why"))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Load {
    pub route: String,
    pub table: String,
    pub stage: Stage,
    pub rows: u64,
    /// The table's row count, according to the source's statistics.
    pub estimated_rows: u64,
    /// Why the load is being tried again.
    pub error: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// The load waits for its turn, its table or its snapshot.
    #[default]
    Waiting,
    Reading,
    Indexing,
    /// The load is committed, and the table is not yet level with the stream.
    CatchingUp,
    /// The table is level, but the search of its rows for excluded values has failed.
    Searching,
}

impl fmt::Display for Load {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Load { table, rows, estimated_rows, .. } = self;
        match self.stage {
            Stage::Waiting => write!(f, "{table}: waiting for its load to start"),
            Stage::Reading if estimated_rows > rows => {
                write!(f, "{table}: {rows} of about {}", count(*estimated_rows, "row"))
            }
            Stage::Reading => write!(f, "{table}: {} so far", count(*rows, "row")),
            Stage::Indexing => write!(f, "{table}: indexing {}", count(*rows, "row")),
            Stage::CatchingUp => write!(f, "{table}: catching up with the stream"),
            Stage::Searching => write!(f, "{table}: searching for excluded values"),
        }
    }
}

impl Record for Status {
    const FILE: &'static str = "status";
    const FORMAT: u32 = 2;
    const SIZE: usize = 4096;
}

impl Status {
    pub fn set_run_error(&mut self, error: Option<&Error>) {
        self.run_error = error.map(summary);
        self.run_error_details = error.map(|error| StoredError::of(error, None));
    }

    pub fn last_error(&self) -> Option<&str> {
        let of_a_route = self.routes.values().next().map(|stored| stored.error.as_str());
        self.run_error.as_deref().or(of_a_route)
    }

    /// Gives the run's error, and then each route's. A route's error is left out if the run's error
    /// repeats it, perhaps with more advice.
    pub fn errors(&self) -> impl Iterator<Item = Error> {
        let of_the_run = self.run_error.as_ref().map(|text| {
            self.run_error_details
                .as_ref()
                .map_or_else(|| Error::fatal(text), StoredError::to_error)
        });
        let of_routes = self.routes.values().map(StoredError::to_error);
        let is_distinct = |error: &Error| {
            !self.run_error.as_ref().is_some_and(|text| text.starts_with(error.cause()))
        };
        of_the_run.into_iter().chain(of_routes.filter(is_distinct))
    }
}

/// An error's text, cut to keep the record small.
pub fn summary(error: &Error) -> String {
    let text = error.to_string();
    let fits = |(at, letter): &(usize, char)| at + letter.len_utf8() <= 1500;
    text.char_indices().take_while(fits).map(|(_, letter)| letter).collect()
}

pub struct StatusFile(Mutex<Inner>);

#[derive(Default)]
struct Inner {
    folder: PathBuf,
    /// The one route that this process works for, if it is not all of them.
    only: Option<String>,
    /// The errors of earlier processes, for the routes that have yet to pass where they failed.
    inherited: BTreeMap<String, StoredError>,
    current: Status,
    /// The status in the file, and the value of [`files::restorations`] at its write.
    written: Option<(Status, u32)>,
    /// `None` if the status is kept in memory only.
    writer: Option<Writer>,
}

impl StatusFile {
    pub fn new(folder: &Path, storage: Storage) -> Self {
        let writer = storage.writer(folder);
        StatusFile(Mutex::new(Inner { folder: folder.to_owned(), writer, ..Inner::default() }))
    }

    /// Records why a `run` that holds the lock cannot start. The routes' stored errors stay.
    pub fn record_refusal(folder: &Path, error: &Error) {
        let Ok(Status { routes, slow, unfollowed, .. }) = read(folder) else { return };
        let run_error = Some(summary(error));
        let refused = Status { routes, slow, unfollowed, run_error, ..Status::default() };
        StatusFile::new(folder, Storage::Disk).update(|status| *status = refused);
    }

    /// Starts from the stored errors of the run and of these routes. With `only`, this process
    /// works for that one route.
    pub fn inherit(&self, route_names: &[&str], only: Option<&str>) -> Result<()> {
        let inner = &mut *self.0.lock();
        let Status { mut routes, mut slow, mut unfollowed, run_error, .. } = read(&inner.folder)?;
        routes.retain(|route, _| route_names.contains(&route.as_str()));
        unfollowed.retain(|route, _| route_names.contains(&route.as_str()));
        slow.retain(|route, _| only.is_some_and(|only| only != route));
        // The error may have been mended since, so it is no reason yet to call a person.
        let run_error_details = run_error.clone().map(|error| StoredError {
            error,
            needs_person: false,
            ..Default::default()
        });
        inner.inherited = routes.clone();
        inner.current =
            Status { routes, slow, unfollowed, run_error, run_error_details, ..Status::default() };
        inner.only = only.map(str::to_owned);
        Ok(())
    }

    pub fn only_route(&self) -> Option<String> {
        self.0.lock().only.clone()
    }

    /// Sets what is wrong with a route. With `None`, only an inherited error is left.
    pub fn set_route_error(&self, route: &str, mut error: Option<StoredError>) {
        let inherited = self.0.lock().inherited.get(route).cloned();
        if let (Some(error), Some(inherited)) = (&mut error, &inherited) {
            error.failed_at = error.failed_at.max(inherited.failed_at);
        }
        self.update(|status| match error.or(inherited) {
            Some(error) => drop(status.routes.insert(route.to_owned(), error)),
            None => drop(status.routes.remove(route)),
        });
    }

    /// For a route that works: forgets its inherited error if it `has_passed` where it failed.
    pub fn note_progress(&self, route: &str, has_passed: impl FnOnce(Lsn) -> bool) {
        let mut inner = self.0.lock();
        if inner.inherited.get(route).is_some_and(|error| error.failed_at.is_none_or(has_passed)) {
            inner.inherited.remove(route);
            drop(inner);
            self.set_route_error(route, None);
        }
    }

    /// For a stop on request: keeps only the routes' errors that need a person.
    pub fn record_stop(&self) {
        let inherited = self.0.lock().inherited.clone();
        self.update(|status| {
            status.set_run_error(None);
            let errors = inherited.into_iter().chain(take(&mut status.routes));
            status.routes = errors.filter(|(_, error)| error.needs_person).collect();
        });
    }

    /// For a command that has finished: clears the errors of the run and of the routes it served.
    pub fn record_success(&self, completed: bool) {
        let only = self.only_route();
        self.update(|status| {
            let Status { mut routes, slow, unfollowed, .. } = take(status);
            routes.retain(|route, _| only.as_ref().is_some_and(|only| only != route));
            *status = Status { routes, slow, unfollowed, completed, ..Status::default() };
        });
    }

    /// Cheap enough for every transaction: the time reaches the file only with the next `update`.
    pub fn note_waiting(&self, since: Option<i64>) {
        self.0.lock().current.waiting_since = since;
    }

    pub fn failing_routes(&self) -> Vec<String> {
        self.0.lock().current.routes.keys().cloned().collect()
    }

    /// Applies `change`, writes the status if it differs from the file, and gives the status.
    pub fn update(&self, change: impl FnOnce(&mut Status)) -> Status {
        let Inner { folder, current, written, writer, .. } = &mut *self.0.lock();
        change(current);
        let restorations = files::restorations();
        if written.as_ref().is_some_and(|(status, at)| status == current && *at == restorations) {
            return current.clone();
        }
        match writer.as_mut().map_or(Ok(()), |writer| writer.write(current)) {
            Ok(()) => *written = Some((current.clone(), restorations)),
            Err(error) => {
                log::debug!("{error}");
                // The old record may say that all is well. Even a full disk allows its removal.
                let _ = record::remove::<Status>(folder);
                *written = None;
                *writer = Some(Writer::new(folder));
            }
        }
        current.clone()
    }
}

/// A record that is missing or damaged gives an empty status.
fn read(folder: &Path) -> Result<Status> {
    let mut status: Status = record::read_if_intact(folder)?.unwrap_or_default();
    status.run_error = status.run_error.or(status.sink_error.take());
    Ok(status)
}

/// For a command that only reports. A failed read becomes the run's error, and so is unhealthy.
pub fn stored(folder: &Path) -> Status {
    read(folder)
        .unwrap_or_else(|error| Status { run_error: Some(summary(&error)), ..Status::default() })
}
