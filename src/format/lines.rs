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
    pub slot: String,
    pub database: String,
    /// Gives the current time, in microseconds since the Unix epoch.
    pub clock: fn() -> i64,
}

impl Encoding {
    pub fn new(format: Format, clock: fn() -> i64) -> Self {
        Encoding { format, slot: String::new(), database: String::new(), clock }
    }

    /// Gives an encoder for one pass over some transactions.
    pub fn encoder(&self) -> Encoder {
        let Encoding { format, slot, database, clock } = self;
        match *format {
            Format::Walstep => Encoder::Walstep(json::JsonEncoder::default()),
            Format::Debezium(decimals) => {
                Encoder::Debezium(debezium::RecordEncoder::new(decimals, slot, database, *clock))
            }
        }
    }
}

pub enum Encoder {
    Walstep(json::JsonEncoder),
    Debezium(debezium::RecordEncoder),
}

impl Encoder {
    /// Writes a line for each of the event's records: one, or two for Debezium's change of a key.
    ///
    /// If `keys` is given, Debezium's format writes a line to it for each line in `lines`. Only
    /// then does it write tombstones, since a tombstone has nothing but its key.
    pub fn write(
        &mut self,
        event: &Event<'_>,
        lines: &mut Vec<u8>,
        mut keys: Option<&mut Vec<u8>>,
    ) {
        let encoder = match self {
            Encoder::Walstep(encoder) => {
                encoder.write(event, lines);
                return lines.push(b'\n');
            }
            Encoder::Debezium(encoder) => encoder,
        };
        for record in DebeziumRecord::all_of(event) {
            encoder.write_value(&record, lines);
            lines.push(b'\n');
            let Some(keys) = &mut keys else { continue };
            let start = keys.len();
            encoder.write_key(&record, keys);
            keys.push(b'\n');
            if record.has_tombstone() {
                lines.extend_from_slice(b"null\n");
                keys.extend_from_within(start..);
            }
        }
    }
}
