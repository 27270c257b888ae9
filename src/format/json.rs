//! The event as JSON, written straight into a buffer, at a third of the CPU of building a tree.
//!
//! Every event starts with [`START`] and its id, and ends with the field `last`. So the file sink
//! can recognise its own lines without reading the whole of a large line.

use std::io::Write;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::row::{self, Row};
use super::value::{self, write_string};
use crate::model::table::{Column, Table, ValueType};
use crate::model::{Change, Event};
use crate::protocol::lsn::Lsn;
use crate::runtime::clock;

/// Every field that an event can have.
pub const FIELDS: &str = "id op schema table key before after unchanged prefix content \
                          content_base64 replay_of lsn xid committed_at seq last";

pub const START: &[u8] = br#"{"id":""#;
/// How a transaction's last event ends, and how any other event does.
pub const END_OF_LAST: &[u8] = br#","last":true}"#;
pub const END_OF_OTHER: &[u8] = br#","last":false}"#;

/// Writes events. `shared` caches the fields common to all events of the transaction at `lsn`.
#[derive(Default)]
pub struct JsonEncoder {
    lsn: Option<Lsn>,
    shared: Vec<u8>,
}

impl JsonEncoder {
    pub fn write(&mut self, event: &Event<'_>, out: &mut Vec<u8>) {
        let start = out.len();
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
        if let Some(original) = event.replay_of {
            out.extend_from_slice(br#","replay_of":"#);
            write_string(&original.text(), out);
        }
        out.extend_from_slice(self.shared(event));
        escape_controls(out, start);
        let seq = &id[id.len() - 10..];
        out.extend(seq.iter().skip_while(|&&digit| digit == b'0'));
        out.extend_from_slice(if event.last { END_OF_LAST } else { END_OF_OTHER });
    }

    fn shared(&mut self, event: &Event<'_>) -> &[u8] {
        if self.lsn.replace(event.id.mark.lsn) != Some(event.id.mark.lsn) {
            let lsn = event.lsn();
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

/// The text that replaces an event's closing brace in a dead letter (a rejected event that is set
/// aside) and in `tail`'s output: the given fields, the brace and a newline. `rendered` is JSON.
pub fn ending(route: Option<&str>, rendered: Option<&[u8]>, error: Option<&str>) -> Vec<u8> {
    let mut ending = Vec::new();
    for (name, format, text) in [
        ("route", ValueType::Text, route.map(str::as_bytes)),
        ("rendered", ValueType::Json, rendered),
        ("error", ValueType::Text, error.map(str::as_bytes)),
    ] {
        let Some(text) = text else { continue };
        let _cannot_fail = write!(ending, r#","{name}":"#);
        value::write(&format, text, &mut ending);
    }
    ending.extend_from_slice(b"}\n");
    escape_controls(&mut ending, 0);
    ending
}

/// Escapes DEL and the C1 controls in the JSON from `start` on. JSON allows them in a string, but a
/// terminal that shows the string would obey them.
pub fn escape_controls(json: &mut Vec<u8>, start: usize) {
    // With no early exit, this check compiles to vector instructions.
    let may_start_control = |byte: u8| u8::from(byte == 0x7f) | u8::from(byte == 0xc2);
    if json[start..].iter().fold(0, |any, &byte| any | may_start_control(byte)) == 0 {
        return;
    }
    let is_control = |pair: &[u8]| matches!(pair, [_, 0x7f] | [0xc2, 0x80..0xa0]);
    let Some(first) = json[start..].windows(2).position(is_control) else { return };
    for byte in json.split_off(start + first + 1) {
        if is_control(&[json[json.len() - 1], byte]) {
            json.pop_if(|lead| *lead == 0xc2);
            let _cannot_fail = write!(json, "\\u{byte:04x}");
        } else {
            json.push(byte);
        }
    }
}

fn write_rows(table: &Table, change: Change<'_>, out: &mut Vec<u8>) {
    out.extend_from_slice(br#"","schema":"#);
    write_string(table.name.schema.as_bytes(), out);
    out.extend_from_slice(br#","table":"#);
    write_string(table.name.table.as_bytes(), out);
    out.extend_from_slice(br#","key":"#);
    write_row(row::key(change), out);
    out.extend_from_slice(br#","before":"#);
    write_row(row::before(change), out);
    out.extend_from_slice(br#","after":"#);
    write_row(row::after(change), out);
    if let Some(columns) = row::unchanged(change) {
        out.extend_from_slice(br#","unchanged":"#);
        for (place, column) in columns.iter().enumerate() {
            out.push(if place == 0 { b'[' } else { b',' });
            write_string(column.name.as_bytes(), out);
        }
        out.push(b']');
    }
}

fn write_row<'a>(row: Option<impl Row<'a>>, out: &mut Vec<u8>) {
    write_object(row, out, |column, text, out| match text {
        Some(text) => value::write(&column.format, text, out),
        None => out.extend_from_slice(b"null"),
    });
}

/// Writes a row as an object with a member for each column, or `null` for no row.
pub(super) fn write_object<'a, T>(
    row: Option<impl Iterator<Item = (&'a Column, T)>>,
    out: &mut Vec<u8>,
    write_value: impl Fn(&Column, T, &mut Vec<u8>),
) {
    let Some(row) = row else { return out.extend_from_slice(b"null") };
    out.push(b'{');
    for (index, (column, cell)) in row.enumerate() {
        if index > 0 {
            out.push(b',');
        }
        out.extend_from_slice(&column.label);
        write_value(column, cell, out);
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
