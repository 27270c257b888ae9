//! What `--exclude-column` remembers: the tables that each exclusion applies to, and the columns
//! that each route hides on suspicion.
//!
//! A write that changes a record's size replaces the file by a rename, so a crash leaves it whole.

mod history;
pub mod in_force;
pub mod suspects;

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::record::Record;
use crate::model::id::Origin;
use crate::protocol::pgoutput::Oid;
pub use history::ColumnHistory;

/// The `columns` file. Both maps are keyed by the value of `--exclude-column`.
#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Columns {
    /// The cluster's system id and the database's name. Elsewhere an oid means another table.
    database: Option<(u64, String)>,
    /// An exclusion's family is the tables that it applies to.
    families: BTreeMap<String, Vec<ColumnHistory>>,
    /// The tables that have similar columns and are older than the exclusion. Format 1 has none.
    #[serde(default)]
    older: BTreeMap<String, BTreeSet<Oid>>,
    #[serde(skip)]
    pub is_unsaved: bool,
}

impl Record for Columns {
    const FILE: &'static str = "columns";
    const FORMAT: u32 = 2;
    const SIZE: usize = 1;
}

impl Columns {
    pub fn forget_if_not_of(&mut self, origin: &Origin) {
        let database = Some((origin.system_id, origin.database.clone()));
        if self.database != database {
            *self = Columns { database, ..Columns::default() };
        }
    }

    /// Gives the tables that `exclusion` applies to, or none if it was never accepted.
    pub fn family(&self, exclusion: &str) -> &[ColumnHistory] {
        self.families.get(exclusion).map_or(&[], Vec::as_slice)
    }

    pub fn set_family(&mut self, exclusion: &str, family: Vec<ColumnHistory>) {
        self.is_unsaved |= self.family(exclusion) != family;
        self.families.insert(exclusion.to_owned(), family);
    }

    /// Gives `None` until the catalog has been asked for these tables.
    pub fn older_tables(&self, exclusion: &str) -> Option<&BTreeSet<Oid>> {
        self.older.get(exclusion)
    }

    pub fn set_older_tables(&mut self, exclusion: &str, tables: BTreeSet<Oid>) {
        self.is_unsaved = true;
        self.older.insert(exclusion.to_owned(), tables);
    }
}
