//! The record of a cutover, which keeps every walstep from writing to the copy again
//! (`sql/copy/cutover/record.sql`). It is one transaction, so a crash leaves a mirror or the record.

use crate::error::{Error, Result};
use crate::pg::client::Client;

/// The value of `walstep.streams.format` after a cutover.
pub const FORMAT: i32 = i32::MAX;

pub fn write(sql: &mut Client) -> Result<()> {
    let record = format!(include_str!("../../../sql/copy/cutover/record.sql"), format = FORMAT);
    sql.execute(&format!("{}{record}", include_str!("../../../sql/copy/settings.sql")))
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
    let when = read(sql)?.map_or(String::new(), |time| format!(" at {time}"));
    Ok(Error::fatal(format!(
        "it took over from its source by `walstep cutover`{when}, so walstep no longer writes to it"
    ))
    .fix(
        "Take walstep out of the crontab, and free the source's WAL with `walstep drop --yes`. \
         If other routes are to go on, add --route and this one's name",
    ))
}

/// For a transaction that moves no position. It also makes a cutover wait for that transaction.
pub fn refuse_if_recorded(sql: &mut Client) -> Result<()> {
    if sql.value("SELECT EXISTS (SELECT FROM walstep.streams WHERE format = $1)", &[&FORMAT])? {
        return Err(refusal(sql)?);
    }
    Ok(())
}
