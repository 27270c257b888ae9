//! A stream's state folder: its lock, and the records of its position, status and health.

pub mod backfill;
pub mod columns;
pub mod comparisons;
pub mod cutover;
mod files;
pub mod health;
pub mod last_commit;
pub mod limit;
pub mod lock;
pub mod note;
pub mod paths;
pub mod position;
pub mod record;
pub mod requests;
pub mod routes;
pub mod selection;
pub mod snapshots;
pub mod status;

use std::path::Path;
use std::sync::Arc;

use crate::error::Result;
pub use files::{create_folder, if_accessible, parent, sync_parent};
use record::{Record, Writer};

/// Where a command writes its records. Either way, the command first reads the state folder's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Storage {
    /// In the state folder. The command must hold the stream's lock.
    Disk,
    /// In memory only. So `tail` and `replay` drive the real routes, and change no record.
    Memory,
}

impl Storage {
    pub fn writer(self, folder: &Path) -> Option<Writer> {
        (self == Storage::Disk).then(|| Writer::new(folder))
    }

    /// Opens the record's file for this one write, and so suits a record that seldom changes.
    pub fn write<T: Record>(self, folder: &Path, record: &T) -> Result<()> {
        self.writer(folder).map_or(Ok(()), |mut writer| writer.write(record))
    }

    /// Where large transactions spill. `tail` may run before any command has made the state folder.
    pub fn spill_folder(self, folder: &Path) -> Arc<Path> {
        let is_missing = self == Storage::Memory && !folder.is_dir();
        if is_missing { std::env::temp_dir().into() } else { folder.into() }
    }
}
