//! The choice between walstep's own format and Debezium's.

use std::str::FromStr;

use super::debezium::{self, DebeziumRecord, Decimals};
use super::json;
use crate::model::Event;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Format {
    #[default]
    Walstep,
    Debezium(Decimals),
}

impl FromStr for Format {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.to_lowercase().as_str() {
            "walstep" => Ok(Format::Walstep),
            "debezium" => Ok(Format::Debezium(Decimals::default())),
            _ => Err("expected walstep or debezium"),
        }
    }
}

/// A format, with the names and the clock that Debezium's records need.
#[derive(Clone)]
pub struct Encoding {
    pub format: Format,
    /// Whether [`Encoder::write`] gives each of Debezium's records its key.
    pub with_keys: bool,
    pub slot: String,
    pub database: String,
    /// Gives the current time, in microseconds since the Unix epoch.
    pub clock: fn() -> i64,
}

impl Encoding {
    pub fn new(format: Format, clock: fn() -> i64) -> Self {
        Encoding { format, with_keys: false, slot: String::new(), database: String::new(), clock }
    }

    /// Gives an encoder for one pass over some transactions.
    pub fn encoder(&self) -> Encoder {
        let Encoding { format, with_keys, slot, database, clock } = self;
        match *format {
            Format::Walstep => Encoder::Walstep(json::JsonEncoder::default()),
            Format::Debezium(decimals) => {
                let encoder = debezium::RecordEncoder::new(decimals, slot, database, *clock);
                Encoder::Debezium { encoder, with_keys: *with_keys }
            }
        }
    }
}

pub enum Encoder {
    Walstep(json::JsonEncoder),
    Debezium { encoder: debezium::RecordEncoder, with_keys: bool },
}

impl Encoder {
    /// Writes a line for each of the event's records: one, or two for Debezium's change of a key.
    /// With [`Encoding::with_keys`], Debezium's format also writes a line to `keys` for each.
    pub fn write(&mut self, event: &Event<'_>, lines: &mut Vec<u8>, keys: &mut Vec<u8>) {
        self.write_records(event, lines, keys, false);
    }

    /// As [`Self::write`], for a broker: Debezium's records always have their keys, and a delete is
    /// followed by its tombstone, which has nothing but its key.
    pub fn write_entries(&mut self, event: &Event<'_>, lines: &mut Vec<u8>, keys: &mut Vec<u8>) {
        self.write_records(event, lines, keys, true);
    }

    fn write_records(
        &mut self,
        event: &Event<'_>,
        lines: &mut Vec<u8>,
        keys: &mut Vec<u8>,
        with_tombstones: bool,
    ) {
        let (encoder, with_keys) = match self {
            Encoder::Walstep(encoder) => {
                encoder.write(event, lines);
                return lines.push(b'\n');
            }
            Encoder::Debezium { encoder, with_keys } => (encoder, *with_keys || with_tombstones),
        };
        for record in DebeziumRecord::all_of(event) {
            encoder.write_value(&record, lines);
            lines.push(b'\n');
            if !with_keys {
                continue;
            }
            let start = keys.len();
            encoder.write_key(&record, keys);
            json::escape_controls(keys, start);
            keys.push(b'\n');
            if with_tombstones && record.has_tombstone() {
                lines.extend_from_slice(b"null\n");
                keys.extend_from_within(start..);
            }
        }
    }
}
