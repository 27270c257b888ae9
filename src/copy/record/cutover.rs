//! The record of a cutover, which keeps every walstep from writing to the copy again
//! (`sql/copy/cutover/record.sql`). It is one transaction, so a crash leaves a mirror or the record.

use crate::error::{Error, Result};
use crate::pg::client::{Client, parsed};
use crate::protocol::lsn::Lsn;

/// The value of `walstep.streams.format` after a cutover.
pub const FORMAT: i32 = i32::MAX;

pub fn script() -> String {
    let record = format!(include_str!("../../../sql/copy/cutover/record.sql"), format = FORMAT);
    format!("{}{record}", include_str!("../../../sql/copy/settings.sql"))
}

/// The position of the stream that comes through this slot.
pub fn position(sql: &mut Client, slot: &str) -> Result<Lsn> {
    let query =
        "SELECT max(lsn)::text AS lsn FROM walstep.streams WHERE split_part(stream, '/', 2) = $1";
    Ok(parsed(&sql.row(query, &[&slot])?, "lsn")?.unwrap_or(Lsn(0)))
}

/// When the cutover was recorded, if it was.
pub fn read(sql: &mut Client) -> Result<Option<String>> {
    if sql.value("SELECT to_regclass('walstep.cutover') IS NULL", &[])? {
        return Ok(None);
    }
    sql.value("SELECT date_trunc('second', min(at))::text FROM walstep.cutover", &[])
}

/// The error for every command that would write to the copy.
pub fn refusal(sql: &mut Client) -> Result<Error> {
    Ok(taken_over(&read(sql)?.map_or(String::new(), |time| format!(" at {time}"))))
}

/// Words the error by which the record stops a connection that was open all along.
pub fn explain(error: Error) -> Error {
    if error.object().constraint.as_deref() == Some("cut_over") { taken_over("") } else { error }
}

fn taken_over(when: &str) -> Error {
    Error::fatal(format!(
        "it took over from its source by `walstep cutover`{when}, so walstep no longer writes to it"
    ))
    .fix(
        "Take walstep out of the crontab, and free the source's WAL with `walstep drop --yes`. \
         If other routes are to go on, add --route and this one's name. Only if the application has \
         left that database again, make it a mirror once more: after that drop, run DROP SCHEMA \
         walstep CASCADE there, `walstep init` as at first, and `walstep verify --repair --yes`",
    )
}

/// For a transaction that moves no position. It also makes a cutover wait for that transaction.
pub fn refuse_if_recorded(sql: &mut Client) -> Result<()> {
    if sql.value("SELECT EXISTS (SELECT FROM walstep.streams WHERE format = $1)", &[&FORMAT])? {
        return Err(refusal(sql)?);
    }
    Ok(())
}
