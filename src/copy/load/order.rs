//! What the stream's thread asks of a load, and what it hears back.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64};

use parking_lot::Mutex;

use crate::error::Result;
use crate::model::comparison::{Comparison, Exception};
use crate::model::definition::Definition;
use crate::model::table::Name;
use crate::protocol::lsn::Lsn;
use crate::source::rows::Rows;
use crate::state::status::Stage;

/// A table to load.
pub struct Order {
    /// As the latest look at the source showed it. The snapshot's may be newer.
    pub table: Arc<Definition>,
    /// Changes with all at the source that decides how the table is loaded.
    pub version: u64,
    /// It is to stay out of sight when it is finished.
    pub hidden: bool,
    /// Its round trips would take longer than its rows, so it shares them with others.
    pub is_tiny: bool,
    /// Scripts that build its keys, in a mirror. One that is refused is passed over.
    pub after_rows: Vec<String>,
    pub progress: Arc<Progress>,
}

/// What a load's thread tells the stream's.
#[derive(Default)]
pub struct Progress {
    pub rows: AtomicU64,
    pub stage: Mutex<Stage>,
    /// Why it is being tried again.
    pub error: Mutex<Option<String>>,
    /// How the table differed, if it held rows.
    pub mended: Mutex<Option<Comparison>>,
    /// The server has confirmed the commit.
    pub is_loaded: AtomicBool,
    /// The thread is done with it. Only the copy's record says for sure whether it was loaded.
    pub ended: AtomicBool,
}

/// The rows to load, and their point in the stream.
pub struct LoadSnapshot<'a> {
    pub tables: &'a [Definition],
    pub rows: Rows,
    pub point: Lsn,
    /// A column that the order does not have may be an excluded one under another name.
    pub has_exclusions: bool,
    /// See [`Background::kept`](crate::copy::background::Background::kept).
    pub kept: &'a [(Name, Vec<Exception>)],
    /// The stream no longer wants these rows.
    pub cancelled: &'a AtomicBool,
    /// Comes after each part of a table has been committed, and fails if the load is to end.
    pub on_part: &'a dyn Fn() -> Result<()>,
}
