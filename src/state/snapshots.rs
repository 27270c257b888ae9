//! The snapshots that a route has begun and not finished, or needs for changes that were withheld.
//!
//! A request is synced before its first row is sent, and removed after its last. So any crash
//! leaves the request behind, and `status` reports it until a later snapshot has delivered the same
//! rows or a person has given the snapshot up. Each `folder` here is a route's.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::record::{self, Record, Writer};
use crate::error::{Error, Result};
use crate::model::table::Name;
use crate::protocol::pgoutput::Oid;
use crate::runtime::watchdog::watch_disk;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SnapshotRequest {
    /// An empty list stands for every published table.
    pub tables: Vec<Name>,
    /// The value of `--where`.
    pub condition: Option<String>,
    /// The OIDs of `tables`, by which a renamed table is known. A stored request may lack them.
    #[serde(default)]
    oids: Vec<(Oid, Name)>,
}

/// Oldest first.
#[derive(Default, Serialize, Deserialize)]
struct Unfinished {
    requests: Vec<SnapshotRequest>,
}

impl Record for Unfinished {
    const FILE: &'static str = "snapshots";
    const FORMAT: u32 = 1;
}

pub fn unfinished(folder: &Path) -> Result<Vec<SnapshotRequest>> {
    Ok(record::read::<Unfinished>(folder)?.unwrap_or_default().requests)
}

/// Records a snapshot that is about to start. `published` are the tables that are published now.
pub fn begin(
    folder: &Path,
    tables: Vec<Name>,
    condition: Option<String>,
    published: &[(Oid, Name)],
) -> Result<()> {
    let mut request = SnapshotRequest { tables, condition, oids: Vec::new() };
    let mut requests = unfinished(folder)?;
    requests.iter_mut().chain([&mut request]).for_each(|it| it.follow_renames(published));
    requests.retain(|earlier| *earlier != request);
    requests.push(request);
    save(folder, requests)
}

/// Records that `table` needs a snapshot. The request goes first, as the last may be under way.
pub fn require(folder: &Path, table: &Name) -> Result<()> {
    let mut requests = unfinished(folder)?;
    if requests.iter().any(|it| it.condition.is_none() && it.tables.contains(table)) {
        return Ok(());
    }
    let tables = vec![table.clone()];
    requests.insert(0, SnapshotRequest { tables, condition: None, oids: Vec::new() });
    save(folder, requests)
}

/// Removes the latest request, which was delivered in full, and what it covers of earlier requests.
pub fn finish(folder: &Path) -> Result<()> {
    let mut requests = unfinished(folder)?;
    let Some(delivered) = requests.pop() else { return Ok(()) };
    save(folder, requests.into_iter().filter_map(|earlier| earlier.without(&delivered)).collect())
}

pub fn forget(folder: &Path) -> Result<()> {
    record::remove::<Unfinished>(folder)
}

fn save(folder: &Path, requests: Vec<SnapshotRequest>) -> Result<()> {
    if requests.is_empty() {
        return forget(folder);
    }
    let mut writer = Writer::new(folder);
    writer.write(&Unfinished { requests })?;
    let _watch = watch_disk("syncing the record of a snapshot");
    let synced = writer.file().map_or(Ok(()), |file| file.sync_data());
    synced.map_err(|error| Error::disk(format!("sync {}", folder.display()), &error))
}

impl SnapshotRequest {
    /// Gives each table the name under which it is published now.
    pub fn follow_renames(&mut self, published: &[(Oid, Name)]) {
        for table in &mut self.tables {
            let oid = self.oids.iter().find(|(_, name)| name == table).map(|(oid, _)| oid);
            if let Some((_, name)) = published.iter().find(|(present, _)| Some(present) == oid) {
                table.clone_from(name);
            }
        }
        let requested = published.iter().filter(|(_, name)| self.tables.contains(name));
        self.oids = requested.cloned().collect();
    }

    /// Gives what is still missing of this request, once the rows of `delivered` have arrived.
    fn without(mut self, delivered: &SnapshotRequest) -> Option<SnapshotRequest> {
        if delivered.condition.is_some() && delivered.condition != self.condition {
            return Some(self);
        }
        if delivered.tables.is_empty() {
            return None;
        }
        let is_of_every_table = self.tables.is_empty();
        self.tables.retain(|table| !delivered.tables.contains(table));
        (is_of_every_table || !self.tables.is_empty()).then_some(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn request(tables: &[&str], condition: Option<&str>) -> SnapshotRequest {
        let name = |table: &&str| Name { schema: "public".into(), table: table.to_string() };
        SnapshotRequest {
            tables: tables.iter().map(name).collect(),
            condition: condition.map(Into::into),
            oids: Vec::new(),
        }
    }

    #[test]
    fn a_snapshot_finishes_an_earlier_request_only_as_far_as_it_has_the_same_rows() {
        let all = request(&[], None);
        let both = request(&["a", "b"], None);
        let some_rows = request(&["a"], Some("id > 5"));
        assert_eq!(both.clone().without(&all), None);
        assert_eq!(all.clone().without(&both), Some(all));
        assert_eq!(both.clone().without(&request(&["a"], None)), Some(request(&["b"], None)));
        assert_eq!(both.clone().without(&some_rows), Some(both.clone()));
        assert_eq!(some_rows.clone().without(&both), None);
        assert_eq!(some_rows.clone().without(&some_rows), None);
    }
}
