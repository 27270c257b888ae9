//! `tail` in a pipe: each event's JSON, plus its `route` and any `rendered` or `error` field.

use super::item::{Events, Item, Outcome, each_line};
use crate::format::json::{ending, escape_controls};
use crate::format::value::write_string;

/// `route` is `None` if the stream has only the default route.
pub(super) fn write(route: Option<&str>, item: &Item<'_>, out: &mut Vec<u8>) {
    let ending = match &item.outcome {
        Outcome::AsItIs => ending(route, None, None),
        Outcome::Rendered(json) => ending(route, Some(json), None),
        Outcome::Rejected(error) => ending(route, None, Some(error.cause())),
    };
    match item.events {
        Events::Lines(lines) => {
            for line in each_line(lines) {
                match line.strip_suffix(b"}") {
                    Some(event) => out.extend([event, &ending].concat()),
                    // The line is `null`, Debezium's tombstone, which can take no further fields.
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
