//! What must hold of each parser for any input at all. The property tests and the fuzzer both
//! feed these functions, which panic if it does not.

use walstep::config::{env_file, toml_file};
use walstep::format::debezium::{self, Decimals};
use walstep::format::decode::{Decoder, Line};
use walstep::format::{json, value};
use walstep::model::table::{BaseType, Column, ValueType};
use walstep::model::{Cell, Event};
use walstep::pg::conninfo::ConnInfo;
use walstep::protocol::frame::{self, Frames, Report};
use walstep::protocol::pgoutput::{Attribute, Message};
use walstep::protocol::replication::{self, Replication};
use walstep::protocol::tuple::Tuple;
use walstep::protocol::{Cursor, copy_text};
use walstep::runtime::digest::digest;
use walstep::runtime::env::Env;
use walstep::state::position::Position;
use walstep::state::record;

pub type Parser = fn(&[u8]);

pub const PARSERS: [(&str, Parser); 9] = [
    ("frames", frames),
    ("pgoutput", pgoutput),
    ("values", values),
    ("debezium", debezium_values),
    ("conninfo", conninfo),
    ("config", config),
    ("toml", toml),
    ("position", position),
    ("events", events),
];

/// The frames in a stream that arrives in pieces of this size, and whether it ended in an error.
pub fn read_frames(stream: &[u8], piece: usize) -> (Vec<(u8, Vec<u8>)>, bool) {
    let (mut frames, mut found) = (Frames::new(|_, _| true), Vec::new());
    for piece in stream.chunks(piece) {
        frames.room()[..piece.len()].copy_from_slice(piece);
        frames.filled(piece.len());
        loop {
            match frames.pop() {
                Ok(Some(frame)) => found.push((frame.tag, frame.body.to_vec())),
                Ok(None) => break,
                Err(_) => return (found, true),
            }
        }
        frames.release();
    }
    (found, false)
}

/// How the bytes are cut into reads changes nothing.
fn frames(input: &[u8]) {
    let whole = read_frames(input, 1 << 16);
    assert_eq!(read_frames(input, 1 + input.len() % 7), whole);
    for (_, body) in &whole.0 {
        let _ = (Report::parse(body), frame::data_row(body), Replication::parse(body));
        let _ = replication::ancestors(&String::from_utf8_lossy(body));
    }
}

/// A row that parses has all its cells, and survives the spill file and COPY's text.
fn pgoutput(input: &[u8]) {
    let Ok(Message::Insert { new: row, .. } | Message::Update { new: row, .. }) =
        Message::parse(input)
    else {
        return;
    };
    assert_eq!(row.cells().count(), row.width());
    let (width, cells) = row.encoded();
    assert_eq!(Tuple::parse(&mut Cursor(&[&width, cells].concat())).unwrap(), row);

    let (mut line, mut tuple, mut again) = (Vec::new(), Vec::new(), Vec::new());
    copy_text::write_line(row.cells(), &mut line);
    copy_text::to_tuple(&line, row.width() as u16, &mut tuple);
    copy_text::write_line(Tuple::parse(&mut Cursor(&tuple)).unwrap().cells(), &mut again);
    assert_eq!(again, line);
}

/// Any text, taken for any type or an array of it, gives one line of valid JSON.
fn values(input: &[u8]) {
    let array = |element, delimiter| ValueType::Array { element: Box::new(element), delimiter };
    for oid in [16, 22, 25, 114, 1184, 1700] {
        let format = ValueType::of_base_type(oid);
        let nested = array(array(format.clone(), b','), b';');
        for format in [array(format.clone(), b','), nested, format] {
            let mut json = Vec::new();
            value::write(&format, input, &mut json);
            let json = String::from_utf8(json).unwrap();
            assert!(!json.contains(['\n', '\r']), "{format:?}: {json}");
            let valid = serde_json::from_str::<serde::de::IgnoredAny>(&json);
            assert!(valid.is_ok(), "{format:?}: {json}");
        }
    }
}

/// The same in Debezium's format. The input names its type before a colon, as in `1700:19.90`.
fn debezium_values(input: &[u8]) {
    debezium::parse_head(input);
    let Some(colon) = input.iter().position(|&byte| byte == b':') else { return };
    let name = String::from_utf8_lossy(&input[..colon]).into_owned();
    let oid = name.parse().unwrap_or(0);
    let array = ValueType::Array { element: Box::new(ValueType::Text), delimiter: b',' };
    // The long modifiers are those of `numeric(10,2)` and `numeric(10,-2)`.
    let precise = [-1, 0x000a_0006, 0x000a_0802].map(|modifier| (modifier, Decimals::Precise));
    let settings = [&precise[..], &[(3, Decimals::String), (1, Decimals::Double)]].concat();
    for format in [ValueType::Text, array] {
        for &(type_modifier, decimals) in &settings {
            let attribute =
                Attribute { name: "a".into(), identity: false, type_oid: oid, type_modifier };
            let base = BaseType { oid, name: name.clone(), modifier: -1 };
            let column = Column::new(attribute, format.clone(), base);
            for cell in [Cell::Text(&input[colon + 1..]), Cell::Unchanged] {
                let mut json = Vec::new();
                debezium::value::write(&column, cell, decimals, &mut json);
                let json = String::from_utf8(json).unwrap();
                let valid = serde_json::from_str::<serde::de::IgnoredAny>(&json);
                assert!(valid.is_ok() && !json.contains(['\n', '\r']), "{column:?}: {json}");
            }
        }
    }
}

/// The URL that we print for a connection string leads to the same database.
fn conninfo(input: &[u8]) {
    let env: Env = [("USER", "me")].into_iter().collect();
    let Ok(info) = ConnInfo::parse(&String::from_utf8_lossy(input), &env) else { return };
    let again = ConnInfo::parse(&info.url(), &env).unwrap();
    assert_eq!((again.to_string(), again.user), (info.to_string(), info.user));
}

/// What was read, written back in quotes, reads the same. A problem names a line that exists.
fn config(input: &[u8]) {
    let pairs = |entries: Vec<env_file::Assignment>| -> Vec<_> {
        entries.into_iter().map(|entry| (entry.key, entry.value)).collect()
    };
    match env_file::parse(input).map(pairs) {
        Ok(read) => {
            let text: String = read.iter().map(|(key, text)| format!("{key}='{text}'\n")).collect();
            assert_eq!(env_file::parse(text.as_bytes()).map(pairs), Ok(read));
        }
        Err((line, _)) => assert!((1..=input.len()).contains(&line)),
    }
}

/// Each route's name is safe as a folder's. A problem names a line that exists.
fn toml(input: &[u8]) {
    match toml_file::parse(input, "") {
        Ok((_, routes)) => assert!(routes.iter().all(|(name, _)| !name.contains(['/', '.']))),
        Err((line, _)) => assert!((1..=input.len() + 1).contains(&line)),
    }
}

/// Also with the right checksum put in front, or nothing would ever get past it.
fn position(input: &[u8]) {
    let sealed = [format!("{:016x}", digest(input)).as_bytes(), input].concat();
    for bytes in [input, &sealed] {
        if let Ok(position) = record::decode::<Position>(bytes) {
            assert_eq!(record::decode(&record::encode(&position)), Ok(position));
        }
    }
}

/// A line that `replay` accepts is sent as one that it would send again unchanged.
fn events(input: &[u8]) {
    let rewrite = |text: &[u8]| {
        let line = Line::parse(text).ok()?;
        let mut decoder = Decoder::default();
        let change = decoder.change(&line).ok()?;
        let Line { id, replay_of, last, .. } = line;
        let commit = line.commit().ok()?;
        let event = Event { id, replay_of, last, commit, wal_record: line.wal_record(), change };
        let mut written = Vec::new();
        json::JsonEncoder::default().write(&event, &mut written);
        Some(written)
    };
    if let Some(written) = rewrite(input) {
        assert_eq!(rewrite(&written), Some(written));
    }
}
