//! The journal of a cutover: how far it has got, so that after a crash any command can say where the
//! application stands. Each stage is synced before the step that it announces.
//!
//! Only the target's own record decides whether the mirror has taken over.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::record::{self, Record};
use super::{lock, routes};
use crate::error::{Error, Result};
use crate::protocol::lsn::Lsn;
use crate::runtime::wait::wait_until;

const LOCK: &str = "cutover-lock";

/// It is kept in the route's folder.
#[derive(Clone, Serialize, Deserialize)]
pub struct Journal {
    pub route: String,
    /// The mirror's address.
    pub target: String,
    pub stage: Stage,
    /// When the pause began, or from `Recording` on, when the record was written, in microseconds since 1970.
    pub since: i64,
    /// Once recorded: the mirror has every change up to here.
    pub position: Lsn,
    /// Once it is done, none is kept.
    pub commands: Commands,
    /// A `--switch` command has exited 0.
    pub is_switched: bool,
}

/// They may hold secrets, and are never printed.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Commands {
    pub pause: Option<String>,
    pub switch: Option<String>,
    pub resume: Option<String>,
}

impl Commands {
    pub fn check(&self) -> Result<()> {
        if self.resume.is_none() || self.switch.is_some() {
            return Ok(());
        }
        Err(Error::usage(
            "--resume would let the application go on at the old server after the cutover",
        )
        .fix("Add --switch, with the command that points the application at the target"))
    }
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
    /// Those of all routes of the stream that has this folder.
    pub fn all(folder: &Path) -> Result<Vec<Self>> {
        let names =
            BTreeSet::from_iter(routes::known(folder)?.into_iter().chain([routes::DEFAULT.into()]));
        let read = |route: &String| record::read(&routes::folder(folder, route)).transpose();
        names.iter().filter_map(read).collect()
    }

    /// Removes the journal of this route's cutover, if that is done.
    pub fn forget(folder: &Path, route: &str) -> Result<()> {
        let folder = routes::folder(folder, route);
        match record::read(&folder)? {
            Some(Journal { stage: Stage::Done, .. }) => record::remove::<Journal>(&folder),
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
        let route = routes::flag(&self.route);
        Some(
            Error::fatal(cause)
                .fix(format!("Run `walstep cutover --finish{route}`, which {finish}")),
        )
    }
}

pub fn is_at_work(folder: &Path) -> bool {
    File::open(folder.join(LOCK)).is_ok_and(|file| file.try_lock_shared().is_err())
}

/// The error for a cutover that has ended before it was done. `None` while one is at work.
pub fn abandoned(folder: &Path) -> Result<Option<Error>> {
    // In this order, a cutover that ends meanwhile has written its last stage.
    let is_at_work = is_at_work(folder);
    Ok(Journal::all(folder)?.iter().filter(|_| !is_at_work).find_map(Journal::unfinished))
}

/// The command that ends this route's stream, and no other route's.
pub fn drop_command(folder: &Path, route: &str) -> String {
    let has_others = routes::known(folder).is_ok_and(|known| known.iter().any(|it| it != route));
    format!(
        "walstep drop --yes{}",
        if has_others { format!(" --route {route}") } else { String::new() }
    )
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
