//! What the routes of a stream share for asking the source: connections, and what is remembered
//! of the tables that have excluded columns.
//!
//! A connection is made at the first use, and any failure ends it, so that the next attempt starts
//! afresh. One connection is kept. If a retrying route is using it, another route makes its own.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::error::Result;
use crate::pg::client::Client;
use crate::source::Source;
use crate::state::columns::Columns;
use crate::state::{Storage, record};

pub struct Queries {
    /// The stream's state folder.
    pub folder: PathBuf,
    pub storage: Storage,
    connection: Mutex<(Arc<Source>, Option<Client>)>,
    /// The record of excluded columns. `None` until it is first read from disk.
    columns: Mutex<Option<Columns>>,
}

impl Queries {
    pub fn new(source: Source, folder: &Path, storage: Storage) -> Self {
        let connection = Mutex::new((Arc::new(source), None));
        Queries { folder: folder.to_owned(), storage, connection, columns: Mutex::default() }
    }

    /// Closes the connection. The next connection goes to `source`.
    pub fn reconnect_to(&self, source: &Source) {
        *self.connection.lock() = (Arc::new(source.clone()), None);
    }

    /// Runs `work` on the kept connection, or on a new connection if that is absent or in use.
    pub fn ask<T>(&self, work: impl FnOnce(&mut Client, &Source) -> Result<T>) -> Result<T> {
        let (source, kept) = {
            let (source, kept) = &mut *self.connection.lock();
            (source.clone(), kept.take())
        };
        let mut sql = kept.map_or_else(|| source.sql(), Ok)?;
        let result = work(&mut sql, &source)?;
        let (present, kept) = &mut *self.connection.lock();
        if Arc::ptr_eq(present, &source) {
            *kept = Some(sql);
        }
        Ok(result)
    }

    pub fn with_columns<T>(&self, work: impl FnOnce(&mut Columns) -> Result<T>) -> Result<T> {
        match &mut *self.columns.lock() {
            Some(columns) => work(columns),
            unread => work(unread.insert(record::read(&self.folder)?.unwrap_or_default())),
        }
    }

    /// The caller must hold the stream's lock.
    pub fn save_columns(&self) -> Result<()> {
        self.with_columns(|columns| {
            if columns.is_unsaved {
                self.storage.write(&self.folder, columns)?;
                columns.is_unsaved = false;
            }
            Ok(())
        })
    }
}
