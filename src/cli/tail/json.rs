//! `tail` in a pipe: each event as it is, with what would become of it added at its end.

use super::{Events, Item, Outcome, each_line};
use crate::format::json::escape_controls;
use crate::format::value::{self, write_string};
use crate::model::table::ValueType;

pub(super) fn write(item: &Item<'_>, out: &mut Vec<u8>) {
    let ending = ending(item);
    match item.events {
        Events::Lines(lines) => {
            for line in each_line(lines) {
                match line.strip_suffix(b"}") {
                    Some(event) => out.extend([event, &ending].concat()),
                    // Debezium's tombstone.
                    None => out.extend([line, b"\n"].concat()),
                }
            }
        }
        Events::Counted { first, count, subject } => {
            let kind = if subject.is_digest {
                r#""op":"digest""#.to_owned()
            } else {
                format!(r#""op":"transaction","count":{count}"#)
            };
            out.extend(format!(r#"{{"id":"{first}",{kind},"summary":"#).bytes());
            let start = out.len();
            write_string(subject.summary.to_string().as_bytes(), out);
            out.extend(ending);
            escape_controls(out, start);
        }
    }
}

fn ending(item: &Item<'_>) -> Vec<u8> {
    let mut ending = Vec::new();
    if let Some(route) = item.route {
        ending.extend_from_slice(br#","route":"#);
        write_string(route.as_bytes(), &mut ending);
    }
    match item.outcome {
        Outcome::AsItIs => {}
        Outcome::Rendered(json) => {
            ending.extend_from_slice(br#","rendered":"#);
            value::write(&ValueType::Json, json, &mut ending);
        }
        Outcome::Rejected(error) => {
            ending.extend_from_slice(br#","error":"#);
            write_string(error.cause().as_bytes(), &mut ending);
        }
    }
    ending.extend_from_slice(b"}\n");
    escape_controls(&mut ending, 0);
    ending
}
