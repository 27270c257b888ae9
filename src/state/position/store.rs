//! Keeps a route's position, in memory and in its record.
//!
//! The record is overwritten after each delivery and synced before each acknowledgement to
//! Postgres. So `kill -9` repeats at most the batch in flight, a power cut at most what was not
//! acknowledged, and the slot is never ahead of the record unless someone else moved the slot.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use super::lsns::RouteLsns;
use super::record::Position;
use crate::error::{Error, Kind, Result};
use crate::model::id::Mark;
use crate::protocol::lsn::Lsn;
use crate::runtime::watchdog::watch_disk;
use crate::state::Storage;
use crate::state::last_commit::LastCommit;
use crate::state::record::{self, Writer};

/// Shared by the worker, which moves the position, and the reader, which syncs the record.
pub struct PositionStore {
    folder: PathBuf,
    inner: Mutex<Inner>,
    /// The record was written since the last sync.
    unsynced: AtomicBool,
}

struct Inner {
    /// `None` until the route's first connect.
    current: Option<Position>,
    lsns: RouteLsns,
    /// `None` if the position is kept in memory only.
    writer: Option<Writer>,
}

impl PositionStore {
    /// Starts from the record in `folder`, whatever the `storage`.
    pub fn open(folder: &Path, storage: Storage) -> Result<Self> {
        let current: Option<Position> = record::read(folder)?;
        let lsns = RouteLsns::saved(current.as_ref().map(|position| position.delivered));
        let inner = Mutex::new(Inner { current, lsns, writer: storage.writer(folder) });
        Ok(PositionStore { folder: folder.to_owned(), inner, unsynced: AtomicBool::new(true) })
    }

    pub fn get(&self) -> Option<Position> {
        self.inner.lock().current.clone()
    }

    /// Cheaper than `get`, for reading one field.
    pub fn read<T>(&self, look: impl FnOnce(&Position) -> T) -> Option<T> {
        self.inner.lock().current.as_ref().map(look)
    }

    pub fn has_sent(&self, event: Mark) -> bool {
        self.read(|position| position.has_sent(event)) == Some(true)
    }

    pub fn last_commit(&self) -> Option<LastCommit> {
        self.read(|position| position.last_commit).flatten()
    }

    pub fn lsns(&self) -> RouteLsns {
        self.inner.lock().lsns
    }

    /// Replaces the position when the route is opened: see [`RouteLsns::opened`].
    pub fn start_at(&self, position: Position, keeps_offered: bool) -> Result<()> {
        let Inner { current, lsns, writer } = &mut *self.inner.lock();
        self.write(writer, &position)?;
        lsns.opened(position.delivered, keeps_offered);
        *current = Some(position);
        Ok(())
    }

    /// Notes a delivery up to `through`. `taken` is how far the sink has got, if it was called.
    pub fn offer(&self, through: Lsn, taken: Option<Lsn>) {
        self.inner.lock().lsns.offer(through, taken);
    }

    /// The change holds in memory even if the write fails: what was delivered stays delivered.
    pub fn update(&self, change: impl FnOnce(&mut Position)) -> Result<()> {
        let Inner { current: Some(position), lsns, writer } = &mut *self.inner.lock() else {
            return Ok(());
        };
        change(position);
        lsns.deliver(position.delivered);
        self.write(writer, position).map(|()| lsns.record())
    }

    /// Extends the last commit by what the present link has read. The next write stores the result.
    pub fn note_last_commit(&self, link: LastCommit) {
        if let Some(Position { last_commit, .. }) = &mut self.inner.lock().current {
            *last_commit = Some(last_commit.map_or(link, |saved| saved.extended_by(link)));
        }
    }

    /// A failed sync is not retried, since the kernel may then report success for data that it has
    /// dropped. The next process writes the record again.
    pub fn sync(&self) -> Result<()> {
        let file = {
            let inner = self.inner.lock();
            let file = inner.writer.as_ref().and_then(Writer::file);
            file.filter(|_| self.unsynced.swap(false, Ordering::SeqCst))
        };
        let _watch = watch_disk("syncing the position");
        file.map_or(Ok(()), |file| file.sync_data()).map_err(|error| {
            Error::disk(format!("sync the position in {}", self.folder.display()), &error)
                .with_kind(Kind::GaveUp)
        })
    }

    fn write(&self, writer: &mut Option<Writer>, position: &Position) -> Result<()> {
        self.unsynced.store(true, Ordering::SeqCst);
        writer.as_mut().map_or(Ok(()), |writer| writer.write(position))
    }
}
