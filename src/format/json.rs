//! The event as JSON, written straight into a buffer: building a tree first costs three times
//! the CPU.
//!
//! Every event starts with [`START`] and its id, and ends with `last`. The file sink relies on
//! that to recognise its own lines without reading all of a large one.

use std::io::Write;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::value::{self, write_string};
use crate::clock;
use crate::lsn::Lsn;
use crate::model::table::{Column, Table};
use crate::model::{Cell, Change, Event, Tuple, filled};

/// Every field that an event can have.
pub const FIELDS: &str = "id op schema table key before after unchanged prefix content \
                          content_base64 lsn xid committed_at seq last";

pub const START: &[u8] = br#"{"id":""#;
pub const END_OF_LAST: &[u8] = br#","last":true}"#;
pub const END_OF_OTHER: &[u8] = br#","last":false}"#;

/// Remembers the fields that the events of one transaction share.
#[derive(Default)]
pub struct Encoder {
    lsn: Option<Lsn>,
    shared: Vec<u8>,
}

impl Encoder {
    pub fn write(&mut self, event: &Event<'_>, out: &mut Vec<u8>) {
        let id = event.id.text();
        out.extend_from_slice(START);
        out.extend_from_slice(&id);
        out.extend_from_slice(br#"","op":""#);
        out.extend_from_slice(event.change.op().as_bytes());
        match event.change.table() {
            Some(table) => write_rows(table, event.change, out),
            None => out.extend_from_slice(
                br#"","schema":null,"table":null,"key":null,"before":null,"after":null"#,
            ),
        }
        if let Change::Message { prefix, content } = event.change {
            write_message(prefix, content, out);
        }
        out.extend_from_slice(self.shared(event));
        let seq = &id[id.len() - 10..];
        out.extend(seq.iter().skip_while(|&&digit| digit == b'0'));
        out.extend_from_slice(if event.last { END_OF_LAST } else { END_OF_OTHER });
    }

    fn shared(&mut self, event: &Event<'_>) -> &[u8] {
        let lsn = event.id.mark.lsn;
        if self.lsn.replace(lsn) != Some(lsn) {
            self.shared.clear();
            let _cannot_fail = match event.commit {
                Some(commit) => write!(
                    self.shared,
                    r#","lsn":"{lsn}","xid":{},"committed_at":"{:.6}","seq":"#,
                    commit.xid,
                    clock::display(commit.time)
                ),
                None => {
                    write!(self.shared, r#","lsn":"{lsn}","xid":null,"committed_at":null,"seq":"#)
                }
            };
        }
        &self.shared
    }
}

fn write_rows(table: &Table, change: Change<'_>, out: &mut Vec<u8>) {
    let (old, new) = change.rows();
    let columns = table.columns.iter();
    let after = new.map(|new| columns.clone().zip(filled(new, old)));
    let before = old.map(|old| columns.clone().zip(old.tuple.cells()));
    let keyless = !columns.clone().any(|column| column.key);
    let is_key = |(column, _): &(&Column, Cell<'_>)| column.key;

    out.extend_from_slice(br#"","schema":"#);
    write_string(table.name.schema.as_bytes(), out);
    out.extend_from_slice(br#","table":"#);
    write_string(table.name.table.as_bytes(), out);
    out.extend_from_slice(br#","key":"#);
    match (after.clone(), before.clone()) {
        _ if keyless => out.extend_from_slice(b"null"),
        (Some(after), _) => write_row(Some(after.filter(is_key)), out),
        (None, before) => write_row(before.map(|before| before.filter(is_key)), out),
    }
    out.extend_from_slice(br#","before":"#);
    let whole = old.is_some_and(|old| old.whole);
    // A partition may have a key that its root lacks. What it sent is then all that we know.
    let sent =
        |pair: &(&Column, Cell<'_>)| whole || is_key(pair) || (keyless && pair.1 != Cell::Null);
    write_row(before.map(|before| before.filter(sent)), out);
    out.extend_from_slice(br#","after":"#);
    let unchanged = after.clone().filter(|_| new.is_some_and(Tuple::has_unchanged));
    write_row(after, out);

    let mut opening: &[u8] = br#","unchanged":["#;
    for (column, _) in unchanged.into_iter().flatten().filter(|(_, cell)| *cell == Cell::Unchanged)
    {
        out.extend_from_slice(std::mem::replace(&mut opening, b","));
        write_string(column.name.as_bytes(), out);
    }
    if opening == b"," {
        out.push(b']');
    }
}

fn write_row<'a>(row: Option<impl Iterator<Item = (&'a Column, Cell<'a>)>>, out: &mut Vec<u8>) {
    let Some(row) = row else { return out.extend_from_slice(b"null") };
    out.push(b'{');
    let start = out.len();
    for (column, cell) in row.filter(|(_, cell)| *cell != Cell::Unchanged) {
        if out.len() > start {
            out.push(b',');
        }
        out.extend_from_slice(&column.label);
        match cell {
            Cell::Text(text) => value::write(&column.format, text, out),
            Cell::Null | Cell::Unchanged => out.extend_from_slice(b"null"),
        }
    }
    out.push(b'}');
}

fn write_message(prefix: &[u8], content: &[u8], out: &mut Vec<u8>) {
    out.extend_from_slice(br#","prefix":"#);
    write_string(prefix, out);
    if str::from_utf8(content).is_ok() {
        out.extend_from_slice(br#","content":"#);
        write_string(content, out);
    } else {
        out.extend_from_slice(br#","content_base64":"#);
        write_string(STANDARD.encode(content).as_bytes(), out);
    }
}
