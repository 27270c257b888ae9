//! Notes what can change on the source with no event, so that a later look can tell if it has.

use super::rows::Digest;
use super::sequences::{self, Sequence};
use crate::copy::mirror::Fingerprint;
use crate::error::Result;
use crate::pg::client::{Client, field};

const MARKS: &str = include_str!("../../../sql/copy/cutover/marks.sql");

#[derive(Clone, Default)]
pub struct Marks {
    schema: Fingerprint,
    views: String,
    role_settings: String,
    columns: String,
    pub(super) sequences: Vec<Sequence>,
}

/// How the source stood when the mirror took over.
pub struct SourceAtRecord {
    pub(super) marks: Marks,
    pub(super) other_data: Vec<Digest>,
}

impl Marks {
    pub(super) fn read(source: &mut Client) -> Result<Self> {
        let row = source.row(MARKS, &[])?;
        Ok(Marks {
            schema: Fingerprint::read(source)?,
            views: field(&row, "views")?,
            role_settings: field(&row, "role_settings")?,
            columns: field(&row, "columns")?,
            sequences: sequences::read(source)?,
        })
    }

    /// The changes that void what was done or proved under live writes. A `rehearsal` has refreshed no view.
    pub(super) fn changes_since(&self, before: &Marks, rehearsal: bool) -> Vec<&'static str> {
        let signs = [
            (self.schema != before.schema, "the source's schema has changed"),
            (self.role_settings != before.role_settings, "a role's settings have changed"),
            (
                self.views != before.views && !rehearsal,
                "a materialized view was refreshed; hold back the job that does that",
            ),
        ];
        signs.into_iter().filter_map(|(is_seen, sign)| is_seen.then_some(sign)).collect()
    }
}

impl SourceAtRecord {
    /// The writes since then that the slot does not show. Fencing the server is none of them.
    pub fn later_writes(&self, source: &mut Client) -> Result<Vec<String>> {
        let is_altered =
            field::<String>(&source.row(MARKS, &[])?, "columns")? != self.marks.columns;
        let mut writes = Vec::from_iter(is_altered.then(|| "a table was made or altered".into()));
        for digest in &self.other_data {
            writes.extend(digest.change(source)?);
        }
        Ok(writes)
    }
}
