//! Finds the changes that the source took after a mirror had replaced it. They wait in the slot.

use super::{Source, slot};
use crate::error::{Error, Result, SqlState};
use crate::pg::client::{Client, field};
use crate::protocol::lsn::Lsn;

/// Fails if a published table was changed after `position`. A slot that is gone holds no changes.
/// `drop` is the command that ends the mirror's stream.
pub fn require_none(sql: &mut Client, source: &Source, position: Lsn, drop: &str) -> Result<()> {
    let unknown = |error: Error| {
        let fix = format!("To give up any such changes, run `{drop} --discard`");
        error
            .context("cannot tell whether the old server was written to since the cutover")
            .fix(fix)
    };
    if !exist(sql, source, position).map_err(unknown)? {
        return Ok(());
    }
    Err(Error::fatal("the old server has been written to since the cutover, and the new one lacks those changes")
        .fix(format!("Stop that writer. `walstep tail --once` shows the changes, and `{drop} --discard` gives them up")))
}

fn exist(sql: &mut Client, source: &Source, position: Lsn) -> Result<bool> {
    if slot::find(sql, &source.slot)?.is_none() {
        return Ok(false);
    }
    match peek(sql, source, &source.slot, position) {
        Err(error) if error.sqlstate() == Some(&SqlState::OBJECT_IN_USE) => {}
        outcome => return outcome,
    }
    let copy = "SELECT slot_name::text \
                FROM pg_copy_logical_replication_slot($1::name, ('walstep_peek_' || pg_backend_pid())::name, true)";
    let copy: String = sql.value(copy, &[&source.slot])?;
    let found = peek(sql, source, &copy, position)?;
    slot::remove(sql, &copy).map(|()| found)
}

/// The server decodes all that is asked for before it answers, so this asks for little at first.
fn peek(sql: &mut Client, source: &Source, slot: &str, position: Lsn) -> Result<bool> {
    let query = include_str!("../../sql/source/later_writes.sql");
    let mut messages: i32 = 1000;
    loop {
        let row =
            sql.row(query, &[&slot, &source.publication, &position.to_string(), &messages])?;
        if field(&row, "found")? || field(&row, "has_seen_all")? {
            return field(&row, "found");
        }
        messages = messages.saturating_mul(10);
    }
}
