//! What the copy's record says of one table: a row of `walstep.tables`, and so a stored format.

use std::collections::HashSet;
use std::sync::Arc;

use postgres::Row;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::history::Earlier;
use crate::error::Result;
use crate::model::definition::Definition;
use crate::model::table::Name;
use crate::pg::client::field;
use crate::protocol::lsn::Lsn;
use crate::protocol::pgoutput::Oid;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TableState {
    /// To be loaded, provided that it is empty.
    New,
    /// To be loaded, whatever it holds. Its changes are being ignored. It is stored as `owed`.
    Stale,
    Loaded,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TableRecord {
    pub stream: String,
    pub state: TableState,
    /// walstep created the table, and so also looks after its keys.
    pub created: bool,
    /// The table's OID in the copy, which shows when someone has replaced the table.
    pub copy_oid: Option<u32>,
    /// The source's table, as the copy's was last made to match it.
    pub definition: Option<Arc<Definition>>,
    /// The earlier columns that rows in the backlog may still have, oldest first.
    pub history: Vec<Earlier>,
    /// Its name in the copy, until the other tables of its first load are finished.
    pub hidden_as: Option<String>,
    /// In a mirror, the [`Definition::prerequisites`] that are known to be in place.
    pub prepared_for: u64,
    /// In a mirror, the source's partitions that have come since those were in place, and so have
    /// taken no rows here.
    pub new_parts: Vec<Oid>,
    /// The table holds a part of its first load, and has no keys yet. This is that load's point.
    pub partial: Option<Lsn>,
    /// The hidden columns that could not be dropped, and were emptied. This is not stored: it only
    /// keeps a plan from emptying them again before the definition shows them as hidden.
    pub emptied: Vec<String>,
}

/// The JSON in `walstep.tables`.
#[derive(Serialize, Deserialize)]
struct StoredDefinition {
    #[serde(flatten)]
    definition: Definition,
    #[serde(default)]
    history: Vec<Earlier>,
    #[serde(default)]
    hidden_as: Option<String>,
    #[serde(default)]
    prepared_for: u64,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    new_parts: Vec<Oid>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    partial: Option<Lsn>,
}

impl TableRecord {
    pub fn new(stream: &str) -> Self {
        TableRecord {
            stream: stream.to_owned(),
            state: TableState::New,
            created: false,
            copy_oid: None,
            definition: None,
            history: Vec::new(),
            hidden_as: None,
            prepared_for: 0,
            new_parts: Vec::new(),
            partial: None,
            emptied: Vec::new(),
        }
    }

    pub fn read(row: &Row) -> Result<Self> {
        let json: Option<String> = field(row, "definition")?;
        let stored = json.and_then(|json| serde_json::from_str::<StoredDefinition>(&json).ok());
        let hidden_as = stored.as_ref().and_then(|it| it.hidden_as.clone());
        let prepared_for = stored.as_ref().map_or(0, |it| it.prepared_for);
        let new_parts = stored.as_ref().map(|it| it.new_parts.clone()).unwrap_or_default();
        let partial = stored.as_ref().and_then(|it| it.partial);
        let (definition, history) = stored.map(|it| (Arc::new(it.definition), it.history)).unzip();
        Ok(TableRecord {
            stream: field(row, "stream")?,
            state: match field::<String>(row, "state")?.as_str() {
                "new" => TableState::New,
                "loaded" if definition.is_some() => TableState::Loaded,
                _ => TableState::Stale,
            },
            created: field(row, "created")?,
            copy_oid: field(row, "copy_oid")?,
            definition,
            history: history.unwrap_or_default(),
            hidden_as,
            prepared_for,
            new_parts,
            partial,
            emptied: Vec::new(),
        })
    }

    /// As `sql/copy/record/record_tables.sql` takes it.
    pub fn to_row(&self, name: &Name) -> serde_json::Value {
        let stored = self.definition.as_deref().map(|definition| StoredDefinition {
            definition: definition.clone(),
            prepared_for: self.prepared_for,
            new_parts: self.new_parts.clone(),
            partial: self.partial,
            history: self.history.clone(),
            hidden_as: self.hidden_as.clone(),
        });
        json!({
            "schema_name": name.schema,
            "table_name": name.table,
            "stream": self.stream,
            "state": match self.state {
                TableState::New => "new",
                TableState::Stale => "owed",
                TableState::Loaded => "loaded",
            },
            "created": self.created,
            "copy_oid": self.copy_oid,
            "definition": stored,
        })
    }

    /// This record, for a table that needs a resync.
    pub fn stale(&self) -> Self {
        TableRecord { state: TableState::Stale, ..self.clone() }
    }

    /// This record, once a mirror has the prerequisites of `table`.
    pub fn prepared(&self, table: &Definition) -> Self {
        TableRecord { prepared_for: table.prerequisites(), new_parts: Vec::new(), ..self.clone() }
    }

    /// The partitions that may have taken rows in a mirror, by their OIDs at the source.
    pub fn filled_parts(&self) -> HashSet<Oid> {
        let parts = self.definition.iter().flat_map(|table| &table.parts);
        parts.map(|part| part.oid).filter(|oid| !self.new_parts.contains(oid)).collect()
    }

    pub fn stop_following(&mut self) {
        if self.state == TableState::Loaded {
            self.state = TableState::Stale;
        }
    }

    /// The latest columns that a transaction cannot be older than, unless those are the present ones.
    pub fn columns_before(&self, transaction: Lsn) -> Option<&Earlier> {
        self.history.iter().find(|earlier| transaction <= earlier.until)
    }
}
