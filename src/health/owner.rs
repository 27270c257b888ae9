//! Finds out which database a state folder, and the process that holds it, belong to.
//!
//! A folder is named after its slot alone, so two databases may be given the same folder. Its
//! *owner* is the database whose state it holds, and any other is a *guest*. Addresses cannot tell
//! the two apart, as one database has many. The server's system identifier can.

use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::error::{Error, Result};
use crate::model::id::Origin;
use crate::pg::client::Client;
use crate::pg::quote;
use crate::route::continuity::{self, AcceptedGaps, History};
use crate::runtime::digest::digest;
use crate::runtime::shutdown;
use crate::runtime::wait::poll_until;
use crate::sink::SinkPosition;
use crate::source::followed::Followed;
use crate::source::{Source, server, slot};
use crate::state::health::{self, HealthRecord};
use crate::state::lock::Note;
use crate::state::position::Position;
use crate::state::record::{self, Record, Writer};
use crate::state::{create_folder, routes};

pub const SEPARATE_STREAMS: &str = "Give each stream its own --slot or --state-dir";

/// How long the lock's holder gets to take the slot, after it starts or begins to reread the WAL.
const WAIT_FOR_ACTIVE_SLOT: Duration = Duration::from_secs(2);

/// The saved position of each route. Unreadable positions are left out.
pub fn positions(folder: &Path) -> Vec<Position> {
    let read = |name: String| record::read(&routes::folder(folder, &name)).ok()?;
    routes::known(folder).into_iter().flatten().filter_map(read).collect()
}

/// Fails as `run` would on a gap: changes after a saved position that the slot no longer has.
pub fn refuse_gap(history: &History, positions: &[Position]) -> Result<()> {
    positions.iter().try_for_each(|saved| {
        let accepted = AcceptedGaps::default();
        continuity::resume(history, saved.tag, Some(saved), &SinkPosition::Nothing, &accepted)
            .map(drop)
    })
}

pub fn server_started_at(sql: &mut Client) -> Result<i64> {
    sql.value("SELECT (extract(epoch FROM pg_postmaster_start_time()) * 1000000)::int8", &[])
}

/// If `source` is a guest of `folder`, gives a subfolder for its records, so that its commands
/// change none of the owner's. A new database at the owner's address is no guest, but a fault of
/// the owner's stream.
pub fn guest_folder(source: &Source, folder: &Path) -> Option<PathBuf> {
    let record: HealthRecord = health::read(folder).ok()?;
    if record.source.as_ref() == Some(&source.info.to_string()) || positions(folder).is_empty() {
        return None;
    }
    let guest = guest_path(source, folder);
    let is_owner = source.sql().and_then(|mut sql| is_folder_of(&mut sql, folder));
    is_owner.map_or(guest.exists(), |is_owner| is_owner == Some(false)).then_some(guest)
}

fn guest_path(source: &Source, folder: &Path) -> PathBuf {
    folder.join(health::OTHER_SOURCES).join(format!("{:016x}", digest(source.info.to_string())))
}

/// The folder in which `init` records the followed tables. Before the first run, the owner is the
/// database named in that record. A guest starts with a copy of the record, because the guest may
/// be replacing the owner, and must then keep the owner's column lists.
pub fn folder_for_init(sql: &mut Client, source: &Source, folder: &Path) -> Result<PathBuf> {
    let is_guest = match Followed::read(folder).unwrap_or_default().database {
        Some(owner) if positions(folder).is_empty() => owner != server::database(sql)?,
        _ => guest_folder(source, folder).is_some(),
    };
    if !is_guest {
        return Ok(folder.to_owned());
    }
    let guest = guest_path(source, folder);
    if !guest.join(Followed::FILE).exists() {
        create_folder(&guest)?;
        Writer::new(&guest).write(&Followed::read(folder)?)?;
    }
    Ok(guest)
}

/// Whether the folder has a position of this database. `None` if it has no position at all.
pub fn is_folder_of(sql: &mut Client, folder: &Path) -> Result<Option<bool>> {
    let saved = positions(folder);
    if saved.is_empty() {
        return Ok(None);
    }
    let (system_id, database) = server::database(sql)?;
    let is_here = |origin: &Origin| origin.system_id == system_id && origin.database == database;
    Ok(Some(saved.iter().any(|position| is_here(&position.origin))))
}

/// Fails if the folder holds another database's positions. Call this before removing state: if
/// `source` is mistyped, the other database's slot still needs that state.
pub fn check_folder(sql: &mut Client, source: &Source, folder: &Path) -> Result<()> {
    if is_folder_of(sql, folder)? != Some(false) {
        return Ok(());
    }
    let cause = format!("the saved position is of another database than {}", source.info);
    Err(Error::fatal(cause).fix(format!(
        "Check --source and --state-dir. If the former database is gone, `rm -r {}` and run this \
         again",
        quote::shell_word(&folder.to_string_lossy())
    )))
}

/// [`check_folder`] for a command that changes only the folder, and works while the source is down.
pub fn check_folder_if_reachable(source: &Source, folder: &Path) -> Result<()> {
    source
        .sql()
        .map_or_else(|_| shutdown::check(), |mut sql| check_folder(&mut sql, source, folder))
}

pub fn has_same_address(note: &Note, source: &Source) -> bool {
    note.source == source.info.to_string()
}

/// Fails unless the lock's holder, which has another address for its source, reads this database.
pub fn check_holder(
    sql: Result<&mut Client>,
    source: &Source,
    folder: &Path,
    note: &Note,
) -> Result<()> {
    let in_use = format!("{} is in use by process {}, which reads", folder.display(), note.pid);
    let unproven =
        format!("{in_use} {}, and nothing shows that source to be {}", note.source, source.info);
    let cause = match sql.and_then(|sql| is_read_by_holder(sql, &source.slot, folder)) {
        Ok(Some(true)) => return Ok(()),
        Ok(Some(false)) => format!("{in_use} another source, {}", note.source),
        Ok(None) => unproven,
        Err(error) => format!("{unproven}: {}", error.cause()),
    };
    shutdown::check()?;
    let fix = format!(
        "{SEPARATE_STREAMS}. If both are one database, spell --source as that process does"
    );
    Err(Error::usage(cause).fix(fix))
}

/// Whether the lock's holder reads this database, or `None` if nothing shows that in time. A clone
/// has its original's system identifier, so the slot must also be active.
fn is_read_by_holder(sql: &mut Client, slot: &str, folder: &Path) -> Result<Option<bool>> {
    poll_until(WAIT_FOR_ACTIVE_SLOT, || {
        shutdown::check()?;
        Ok(match is_folder_of(sql, folder)? {
            Some(true) => slot::require(sql, slot)?.active_pid.map(|_| true),
            other => other,
        })
    })
}
