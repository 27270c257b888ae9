//! When each table of a copy was last compared with its source, and what was found.
//!
//! Without this record, a copy's tables are first due one period from now. So it may be lost, and a
//! damaged one counts as missing.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::record::{self, Record};
use crate::error::Result;
use crate::model::comparison::{Bookmark, Exception};
use crate::model::table::Name;
use crate::protocol::pgoutput::Oid;

/// It is kept in the route's folder. Times are in microseconds since 1970.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Comparisons {
    pub tables: Vec<Compared>,
    /// The background check has used its share of the time until then.
    pub rests_until: i64,
    pub put_off: Option<PutOff>,
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Compared {
    /// At the source.
    pub oid: Oid,
    pub name: Name,
    /// When it was last compared or loaded. If it never was, when it was first seen.
    pub at: i64,
    pub is_verified: bool,
    pub differing_rows: u64,
    /// The exceptions under which those rows differed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub except: Vec<Exception>,
    /// How far the next comparison has got.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bookmark: Option<Bookmark>,
}

/// The background check is due, and has not been able to go on.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PutOff {
    pub since: i64,
    /// From then on, that makes the stream unhealthy.
    pub overdue_at: i64,
    /// It holds no value of a row.
    pub cause: String,
}

impl Record for Comparisons {
    const FILE: &'static str = "comparisons";
    const FORMAT: u32 = 1;
}

impl Comparisons {
    pub fn read(folder: &Path) -> Result<Self> {
        Ok(record::read_if_intact(folder)?.unwrap_or_default())
    }

    /// Every table has been compared or loaded since then.
    pub fn verified_at(&self) -> Option<i64> {
        self.tables.iter().map(|table| table.is_verified.then_some(table.at)).min()?
    }
}
