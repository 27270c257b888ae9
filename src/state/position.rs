//! How far we have delivered, and in which history.
//!
//! The record is overwritten after each delivery and synced before each ACK. So `kill -9` repeats
//! at most the hand-over in flight, a power cut at most what was not yet acknowledged, and the slot
//! is never ahead of the record unless someone else moved it.

use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use serde::{Deserialize, Serialize};

use super::record::{self, Record, Writer};
use crate::error::{Error, Kind, Result};
use crate::id::{Mark, Origin, Tag};
use crate::lsn::Lsn;
use crate::watchdog::watch_disk;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    pub origin: Origin,
    pub tag: Tag,
    /// The kind of sink that the stream last went to.
    pub sink: String,
    /// Every transaction that ends at or before this is done with.
    pub delivered: Lsn,
    /// The last event that ntfy or a webhook took of the transaction after that.
    pub partial: Option<Mark>,
    pub tally: Tally,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tally {
    pub last_delivery_at: Option<i64>,
    pub dead_lettered: u64,
    pub rejections_in_a_row: u32,
}

impl Record for Position {
    const FILE: &'static str = "position";
    const FORMAT: u32 = 1;
    const SIZE: usize = 512;
}

/// Shared by the worker, which moves the position, and the reader, which syncs it.
pub struct PositionFile {
    folder: PathBuf,
    inner: Mutex<(Option<Position>, Writer)>,
}

impl PositionFile {
    pub fn open(folder: &Path) -> Result<Self> {
        let inner = Mutex::new((record::read(folder)?, Writer::new(folder)));
        Ok(PositionFile { folder: folder.to_owned(), inner })
    }

    /// `None` until the first connect.
    pub fn get(&self) -> Option<Position> {
        self.lock().0.clone()
    }

    pub fn partial(&self) -> Option<Mark> {
        self.lock().0.as_ref()?.partial
    }

    pub fn set(&self, position: Position) -> Result<()> {
        let (current, writer) = &mut *self.lock();
        writer.write(&position)?;
        *current = Some(position);
        Ok(())
    }

    /// The change holds in memory even if the write fails: what was delivered stays delivered.
    pub fn update<T: Default>(&self, change: impl FnOnce(&mut Position) -> T) -> Result<T> {
        let (Some(position), writer) = &mut *self.lock() else { return Ok(T::default()) };
        let result = change(position);
        writer.write(position)?;
        Ok(result)
    }

    /// After a failed sync, the kernel may report success for data that it has dropped. So this is
    /// not retried: the next process writes the record anew.
    pub fn sync(&self) -> Result<()> {
        let (file, _watch) = (self.lock().1.file(), watch_disk("syncing the position"));
        file.map_or(Ok(()), |file| file.sync_data()).map_err(|error| {
            Error::disk(format!("sync the position in {}", self.folder.display()), &error)
                .with_kind(Kind::GaveUp)
        })
    }

    fn lock(&self) -> MutexGuard<'_, (Option<Position>, Writer)> {
        self.inner.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
