//! Which other slots may be read with a publication.
//!
//! Postgres ties no slot to a publication: a consumer names the publication each time it connects.
//! So a slot counts as a reader unless something shows that it reads another publication.

use super::{Publication, comment};
use crate::error::Result;
use crate::pg::client::Client;

/// The slots of this database, other than `own_slot`, that may be read with the publication.
pub fn other_slots(
    sql: &mut Client,
    publication: &Publication,
    own_slot: &str,
) -> Result<Vec<String>> {
    let query = include_str!("../../../sql/source/publication_readers.sql");
    // With each slot: the `START_REPLICATION` options of its consumer, if one is connected and
    // visible to this role, and the comments of all other publications.
    let slots: Vec<(String, Option<String>, String)> =
        sql.json_rows(query, &[&own_slot, &publication.oid])?;
    let readers = slots.into_iter().filter(|(slot, options, other_comments)| {
        let may_read = match options {
            Some(options) => names_publication(options, &publication.name),
            None => !comment::names_slot(other_comments, slot),
        };
        may_read || comment::names_slot(&publication.comment, slot)
    });
    Ok(readers.map(|(slot, ..)| slot).collect())
}

/// Whether the name stands as a word in the options of `START_REPLICATION`, however it is quoted.
fn names_publication(options: &str, name: &str) -> bool {
    let [options, name] = [options, name].map(|text| text.replace(['"', '\''], "").to_lowercase());
    let is_in_word = |letter: char| letter.is_alphanumeric() || letter == '_';
    options.match_indices(&name).any(|(at, _)| {
        !options[..at].ends_with(is_in_word) && !options[at + name.len()..].starts_with(is_in_word)
    })
}
