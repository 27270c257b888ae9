//! The journal of a cutover: how far it has got, so that after a crash any command can say where the
//! application stands. Each stage is synced before the step that it announces.
//!
//! Only the target's own record decides whether the mirror has taken over.

use std::fs::File;
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::lock;
use super::record::{self, Record};
use crate::error::{Error, Result};
use crate::protocol::lsn::Lsn;
use crate::runtime::wait::wait_until;

const LOCK: &str = "cutover-lock";

/// It is kept in the stream's folder.
#[derive(Clone, Serialize, Deserialize)]
pub struct Journal {
    pub route: String,
    /// The mirror's address.
    pub target: String,
    pub stage: Stage,
    /// When the stage began, in microseconds since 1970.
    pub since: i64,
    /// Once recorded: the mirror has every change up to here.
    pub position: Lsn,
    pub commands: Commands,
}

/// They may hold secrets, and are never printed.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Commands {
    pub pause: Option<String>,
    pub switch: Option<String>,
    pub resume: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// The application may be paused. The target is still a mirror.
    Paused,
    /// The commit of the record may have been sent.
    Recording,
    Recorded,
    Switched,
    Done,
}

impl Record for Journal {
    const FILE: &'static str = "cutover";
    const FORMAT: u32 = 1;
}

impl Journal {
    pub fn read(folder: &Path) -> Result<Option<Self>> {
        record::read(folder)
    }

    /// Removes the journal of this route's cutover, if that is done.
    pub fn forget(folder: &Path, route: &str) -> Result<()> {
        match Journal::read(folder)? {
            Some(journal) if journal.route == route && journal.stage == Stage::Done => {
                record::remove::<Journal>(folder)
            }
            _ => Ok(()),
        }
    }

    pub fn has_taken_over(&self) -> bool {
        self.stage >= Stage::Recorded
    }

    /// Where things stand and what to type, unless the cutover is done.
    pub fn unfinished(&self) -> Option<Error> {
        let target = &self.target;
        let (stands, finish) = match self.stage {
            Stage::Done => return None,
            Stage::Paused => (
                format!("the application may still be paused. {target} has not taken over"),
                "lets the application go on at the old server, by the --resume command",
            ),
            Stage::Recording => (
                format!(
                    "the application may still be paused. It is not known whether {target} has taken over"
                ),
                "asks the target, and then lets the application go on at the right server",
            ),
            Stage::Recorded => (
                format!(
                    "{target} has taken over, but the application may still be paused at the old server"
                ),
                "runs the --switch command, and then the --resume command",
            ),
            Stage::Switched => (
                format!(
                    "{target} has taken over, and the application points at it but may still be paused"
                ),
                "runs the --resume command",
            ),
        };
        let cause = format!("a cutover was not finished, and {stands}");
        Some(Error::fatal(cause).fix(format!("Run `walstep cutover --finish`, which {finish}")))
    }
}

/// The error for a cutover that has ended before it was done. `None` while one is at work.
pub fn abandoned(folder: &Path) -> Result<Option<Error>> {
    // In this order, a cutover that ends meanwhile has written its last stage.
    let is_at_work =
        File::open(folder.join(LOCK)).is_ok_and(|file| file.try_lock_shared().is_err());
    Ok(Journal::read(folder)?.filter(|_| !is_at_work).and_then(|journal| journal.unfinished()))
}

/// Lets one cutover run at a time, for as long as the file is open.
pub fn take_lock(folder: &Path) -> Result<File> {
    super::create_folder(folder)?;
    let path = folder.join(LOCK);
    let file = lock::open(&path)
        .map_err(|error| Error::disk(format!("lock {}", path.display()), &error))?;
    // Any command may be testing the lock just now.
    if wait_until::<Error>(Duration::from_secs(1), || Ok(file.try_lock().is_ok()))? {
        return Ok(file);
    }
    Err(Error::temporary("another `walstep cutover` is at work").fix("Wait for it to end"))
}
