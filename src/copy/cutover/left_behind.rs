//! Names what a cutover does not move, and what walstep has changed for the mirror's sake.

use super::item::{Item, Verdict};
use crate::error::Result;
use crate::pg::client::{Client, field};
use crate::source::Source;

const MOST_NAMED: usize = 10;

pub fn notes(sql: &mut Client, source: &Source) -> Result<Vec<Item>> {
    let query = include_str!("../../../sql/copy/cutover/left_behind.sql");
    let note = |row| {
        let (kind, mut names): (String, Vec<String>) =
            (field(&row, "kind")?, field(&row, "names")?);
        log::debug!("left behind, as {kind}: {}", names.join(", "));
        if names.len() > MOST_NAMED {
            let more = names.drain(MOST_NAMED..).count();
            names.push(format!("and {more} more"));
        }
        let names = names.join(", ");
        let summary = match kind.as_str() {
            "slot" => {
                format!("whatever reads these slots gets no changes from the new server: {names}")
            }
            "identity" => format!(
                "these have no key, and keep REPLICA IDENTITY FULL on both servers, as `init \
                 --identity-full` leaves them: {names}"
            ),
            kind => format!("these {kind}s are not moved: {names}"),
        };
        Ok(Item::new("left behind", Verdict::Note, summary))
    };
    sql.query(query, &[&source.slot, &source.publication])?.into_iter().map(note).collect()
}
