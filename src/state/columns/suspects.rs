//! Suspects: the columns that a route hides because they may hold an excluded column's values.
//! `status` reads them, and needs no config.
//!
//! The record is in the route's folder, and is written before the row that raised the suspicion is
//! delivered. A suspect stays on record once the settings decide it, since settings may change
//! back.

use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::model::table::Name;
use crate::protocol::pgoutput::Oid;
use crate::state::record::{self, Record};

/// Each run of pg_repack adds a suspect, so the oldest are forgotten.
const MOST_SUSPECTS: usize = 10_000;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Suspects {
    /// The oldest comes first.
    pub all: Vec<Suspect>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Suspect {
    pub oid: Oid,
    pub table: Name,
    pub column: String,
    /// The text of the exclusion whose values the column may hold.
    pub exclusion: String,
    pub reason: Suspicion,
    /// The route's settings exclude or keep the column, or no longer have that exclusion.
    pub is_answered: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Suspicion {
    /// The column's name suggests the excluded column, or may briefly have been that column's name.
    Name,
    /// The column holds rows of the table, as its type or a value shows.
    RowType,
    /// The column has the excluded column's name in a table that may be a copy. Either that is in
    /// doubt, or the column is in that table's key.
    #[serde(alias = "lookalike_key")]
    Lookalike,
}

impl Record for Suspects {
    const FILE: &'static str = "suspects";
    const FORMAT: u32 = 1;
    const SIZE: usize = 1;
}

impl Suspects {
    pub fn read(route_folder: &Path) -> Result<Self> {
        Ok(record::read(route_folder)?.unwrap_or_default())
    }

    /// Gives whether the suspect is new.
    pub fn add(&mut self, suspect: &Suspect) -> bool {
        if self.all.contains(suspect) {
            return false;
        }
        self.all.push(suspect.clone());
        self.all.drain(..self.all.len().saturating_sub(MOST_SUSPECTS));
        true
    }
}
