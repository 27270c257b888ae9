//! What each step of following the schema works with.

use std::collections::HashMap;

use crate::copy::source_tables::is_own_table;
use crate::copy::target::Target;
use crate::error::Result;
use crate::model::definition::Definition;
use crate::model::table::Name;
use crate::pg::client::Client;
use crate::protocol::pgoutput::Oid;
use crate::source::publication;

/// Both connections, and the tables that loads have in hand.
pub struct Sides<'a> {
    pub source: &'a mut Client,
    pub target: &'a mut Target,
    pub loading: &'a HashMap<Name, Oid>,
}

impl Sides<'_> {
    pub(super) fn published(&mut self, publication: &str) -> Result<Vec<Definition>> {
        let mut tables = publication::tables(self.source, publication)?;
        tables.retain(|table| !is_own_table(&table.name));
        Ok(tables)
    }
}
