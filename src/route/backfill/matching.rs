//! Applies `--where` to the rows that a table with no key has gained while it was read.

use crate::error::{Error, Kind, Result};
use crate::model::spill::Spill;
use crate::model::table::Name;
use crate::model::{Cell, Tuple};
use crate::pg::client::Client;
use crate::protocol::Cursor;
use crate::source::condition::RowCondition;

/// The source is asked about this many bytes of rows at a time.
const AT_ONCE: usize = 256 << 10;

/// Adds to `matching` those of the `rows` for which the condition holds.
pub fn keep_matching(
    sql: &mut Client,
    condition: &RowCondition,
    rows: &Spill,
    matching: &mut Spill,
) -> Result<()> {
    let mut ask = |batch: Vec<Vec<u8>>| {
        let texts = batch.iter().map(|row| texts(row)).collect::<Result<Vec<_>>>()?;
        let matches = condition.matches(sql, &texts)?;
        let mut kept = (0..).zip(&batch).filter(|(index, _)| matches.contains(index));
        kept.try_for_each(|(_, row)| matching.push(&[row]))
    };
    let (mut batch, mut bytes) = (Vec::new(), 0);
    rows.for_each(|row| {
        batch.push(row.to_vec());
        bytes += row.len();
        if bytes < AT_ONCE {
            return Ok(());
        }
        bytes = 0;
        ask(std::mem::take(&mut batch))
    })?;
    if batch.is_empty() { Ok(()) } else { ask(batch) }
}

/// Has the table read again if only the table can tell, as when the condition names a generated column.
pub fn ask_for_rereading(error: Error, table: &Name) -> Error {
    if error.kind() != Kind::Fatal {
        return error;
    }
    let context =
        format!("--where cannot be applied to the rows that {table} gained while it was read");
    error.context(context).with_kind(Kind::Busy)
}

fn texts(row: &[u8]) -> Result<Vec<Option<&str>>> {
    let text = |cell| match cell {
        Cell::Null => Some(None),
        Cell::Text(text) => str::from_utf8(text).ok().map(Some),
        _ => None,
    };
    let texts: Option<_> = Tuple::parse(&mut Cursor(row))?.cells().map(text).collect();
    texts.ok_or_else(|| Error::fatal("a value is not known as text"))
}
