//! The lines that walstep keeps in a publication's comment, where every host sees them. Each is a
//! stored format. Lines that anybody else wrote stay as they are.

use super::Publication;
use crate::error::Result;
use crate::pg::client::Client;
use crate::pg::quote;

/// The prefix of the line that lists, in JSON, the tables and schemas that the user asked for.
pub const FOLLOWED: &str = "walstep follows: ";

/// The line by which `drop` knows a publication that `init` made.
pub fn signature(slot: &str) -> String {
    format!("Created by walstep init for slot {slot}")
}

/// The prefix of the line that names a slot's kinds of sink.
pub fn sink_prefix(slot: &str) -> String {
    format!("walstep delivers slot {slot} to: ")
}

pub fn names_slot(comment: &str, slot: &str) -> bool {
    comment.lines().any(|line| line == signature(slot) || line.starts_with(&sink_prefix(slot)))
}

/// The rest of the line that starts with `prefix`.
pub fn note<'a>(publication: &'a Publication, prefix: &str) -> Option<&'a str> {
    publication.comment.lines().find_map(|line| line.strip_prefix(prefix))
}

/// Whether the line with `prefix` differs from `text`, and this role could change the comment.
pub fn is_outdated(publication: &Publication, prefix: &str, text: Option<&str>) -> bool {
    publication.alterable && note(publication, prefix) != text
}

/// Gives `work` the publication as it is now, in a transaction during which no other walstep edits
/// the comment. The transaction does not wait for a synchronous standby.
pub fn locked<T>(
    sql: &mut Client,
    publication: &Publication,
    work: impl FnOnce(&mut Client, Publication) -> Result<T>,
) -> Result<T> {
    sql.transaction(|sql| {
        sql.execute(&format!(
            "SET LOCAL synchronous_commit = local;
             SELECT pg_advisory_xact_lock('pg_publication'::regclass::int4, {}::oid::int4)",
            publication.oid
        ))?;
        Ok(super::require(sql, &publication.name).and_then(|current| work(sql, current)))
    })?
}

/// Writes or removes a line, and gives whether it did. Call this inside [`locked`]. The stream
/// works without the line, so it is not an error if the role or a standby cannot write.
pub fn write(
    sql: &mut Client,
    publication: &Publication,
    prefix: &str,
    text: Option<&str>,
) -> Result<bool> {
    if !is_outdated(publication, prefix, text) {
        return Ok(false);
    }
    let line = text.map(|text| format!("{prefix}{text}"));
    let others = publication.comment.lines().filter(|line| !line.starts_with(prefix));
    let comment = others.chain(line.as_deref()).collect::<Vec<_>>().join("\n");
    let written = sql.attempt(&format!(
        "COMMENT ON PUBLICATION {} IS {}",
        quote::identifier(&publication.name),
        quote::literal(&comment)
    ))?;
    if let Err(error) = &written {
        log::debug!("cannot write the publication's comment: {}", error.cause());
    }
    Ok(written.is_ok())
}

/// As [`write()`], but takes the lock itself, and only logs a failure.
pub fn set(sql: &mut Client, publication: &Publication, prefix: &str, text: Option<&str>) {
    if is_outdated(publication, prefix, text)
        && let Err(error) =
            locked(sql, publication, |sql, current| write(sql, &current, prefix, text))
    {
        log::debug!("cannot write the publication's comment: {}", error.cause());
    }
}
