//! The hash of a row's text, which both servers must compute alike.

use std::hash::{BuildHasher, RandomState};
use std::str::FromStr;

use crate::error::{Error, Result};
use crate::model::range::Range;
use crate::pg::quote;
use crate::protocol::malformed;
use crate::source::chunks::{Query, Scan, Session};

#[derive(Clone, Copy)]
pub enum Hashing {
    /// Postgres's own hash, which costs next to nothing. It goes by the stored bytes and the machine's
    /// byte order. Each comparison has a new seed, so no two rows collide for long.
    Native { seed: u32 },
    /// SHA-256 of the text in UTF-8. Unlike md5, it is allowed under FIPS.
    Portable,
}

/// The count of some rows and the sum of their hashes, which their order does not change.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Sum {
    pub rows: u64,
    hashes: i128,
}

impl Hashing {
    pub fn agree(source: &mut dyn Session, copy: &mut dyn Session) -> Result<Self> {
        const SAMPLE: &str = "SELECT concat(getdatabaseencoding(), ' ', \
            hashtextextended('longer than one round of the hash' COLLATE \"C\", 7))";
        let sample = || Query::of_catalog(SAMPLE.to_owned());
        Ok(if source.value_of(sample())? == copy.value_of(sample())? {
            Hashing::Native { seed: RandomState::new().hash_one(()) as u32 }
        } else {
            Hashing::Portable
        })
    }

    /// An expression of type `int8`.
    pub fn of(self, columns: &[String]) -> String {
        let text = format!("ROW({})::pg_catalog.text", quote::identifiers(columns));
        match self {
            Hashing::Native { seed } => {
                format!("pg_catalog.hashtextextended({text} COLLATE pg_catalog.\"C\", {seed})")
            }
            Hashing::Portable => format!(
                "pg_catalog.concat('x', pg_catalog.encode(pg_catalog.sha256(\
                 pg_catalog.convert_to({text}, 'UTF8')), 'hex'))::bit(64)::bigint"
            ),
        }
    }

    /// The query for a [`Sum`].
    pub fn sum(self, scan: &Scan, columns: &[String], range: &Range) -> Query {
        scan.select(&self.of(columns), range).within(|rows| {
            format!(
                "SELECT pg_catalog.concat(pg_catalog.count(*), ' ', coalesce(pg_catalog.sum(hash), 0)) \
                 FROM ({rows}) each_row (hash)"
            )
        })
    }
}

impl Sum {
    pub fn add(&mut self, other: Sum) {
        self.rows += other.rows;
        self.hashes = self.hashes.wrapping_add(other.hashes);
    }
}

impl FromStr for Sum {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (rows, hashes) = text.split_once(' ').unwrap_or_default();
        Ok(Sum { rows: number(rows.as_bytes())?, hashes: number(hashes.as_bytes())? })
    }
}

pub fn number<T: FromStr>(text: &[u8]) -> Result<T> {
    let parsed = std::str::from_utf8(text).ok().and_then(|text| text.parse().ok());
    parsed.ok_or_else(|| malformed("something else in place of a number"))
}
