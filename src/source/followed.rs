//! The names of the tables that a stream has followed.
//!
//! A publication holds tables by OID. One that is dropped and made again, or swapped in by two
//! renames, has the old name and is not published, and the server says nothing. So the names are
//! remembered, those of dropped tables too, until the user takes the table out on purpose.
//!
//! `init` and a running instance may both save the record. Each replaces it whole, so a crash or a
//! race leaves one of two records that were true a moment ago.

use std::collections::{HashMap, HashSet};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::publication::Member;
use super::table_checks::{flags, listed, name_in};
use crate::error::{Error, Result};
use crate::model::table::Name;
use crate::pg::client::{Client, field};
use crate::pg::quote;
use crate::protocol::pgoutput::Oid;
use crate::state;
use crate::state::record::{self, Record};
use crate::watchdog::watch_disk;

/// A schema whose tables come and go must not grow the record without end. The oldest names go.
const MOST_ABSENT: usize = 10_000;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Followed {
    /// What was noted of another publication says nothing of this one.
    publication: Oid,
    /// Each name, with the table that had it when it was last published.
    tables: Vec<Member>,
}

impl Record for Followed {
    const FILE: &'static str = "tables";
    const FORMAT: u32 = 1;
    const SIZE: usize = 512;
}

/// The table that has some name now.
pub struct Bearer {
    oid: Oid,
    /// As a partition of a published table.
    pub published: bool,
}

impl Followed {
    pub fn read(folder: &Path) -> Result<Self> {
        let path = quote::shell_word(&folder.join(Self::FILE).to_string_lossy());
        let found = record::read(folder).map_err(|error| {
            error
                .fix(format!("After `rm {path}`, the tables that are published now are noted anew"))
        });
        Ok(found?.unwrap_or_default())
    }

    pub fn save(&self, folder: &Path) -> Result<()> {
        if Self::read(folder).is_ok_and(|saved| saved == *self) {
            return Ok(());
        }
        refuse_other_owner(folder)?;
        state::create_folder(folder)?;
        let path = folder.join(Self::FILE);
        let _watch = watch_disk("writing to the state folder");
        let written = tempfile::NamedTempFile::new_in(folder).and_then(|mut draft| {
            draft.write_all(&record::encode(self))?;
            draft.as_file().sync_all()?;
            draft.persist(&path)?;
            state::sync_parent(&path)
        });
        written.map_err(|error| Error::disk(format!("write {}", path.display()), &error))
    }

    pub fn names(&self) -> impl Iterator<Item = &Name> {
        self.tables.iter().map(|table| &table.name)
    }

    /// Gives whether the name was known.
    pub fn forget(&mut self, name: &Name) -> bool {
        self.tables.extract_if(.., |table| table.name == *name).count() > 0
    }

    /// Takes note of what is published now. Gives the names that have passed to another table,
    /// which is not published.
    pub fn update(
        &mut self,
        sql: &mut Client,
        publication: Oid,
        members: &[Member],
    ) -> Result<Vec<Name>> {
        if self.publication != publication {
            *self = Followed { publication, tables: Vec::new() };
        }
        let published: HashSet<&Name> = members.iter().map(|member| &member.name).collect();
        let absent: Vec<&Name> = self.names().filter(|name| !published.contains(name)).collect();
        let bearers = bearers(sql, &absent, members)?;
        let mut replaced = Vec::new();
        self.tables.retain(|table| match bearers.get(&table.name) {
            // Dropped or renamed, so the name may come back.
            None => !published.contains(&table.name),
            // Taken out of the publication on purpose, or followed under its root's name.
            Some(bearer) if bearer.oid == table.oid || bearer.published => false,
            Some(_) => {
                replaced.push(table.name.clone());
                true
            }
        });
        let mut excess = self.tables.len().saturating_sub(MOST_ABSENT);
        self.tables.retain(|table| {
            let expired = excess > 0 && !replaced.contains(&table.name);
            excess -= usize::from(expired);
            !expired
        });
        self.tables.extend_from_slice(members);
        Ok(replaced)
    }
}

/// The finding for what [`Followed::update`] gave.
pub fn check_replaced(replaced: &[Name]) -> Result<()> {
    if replaced.is_empty() {
        return Ok(());
    }
    let tables = flags(replaced);
    let removal = |name: &Name| format!("--remove-table {}", quote::shell_word(&name.to_string()));
    Err(Error::fatal(format!(
        "{} was swapped or made anew, and the new table is not published, so its changes are not \
         delivered",
        listed(replaced)
    ))
    .fix(format!(
        "Follow it again with `walstep init {tables}`; a copy then loads it, and `walstep snapshot \
         {tables}` gives any other sink its rows. Or let it go with `walstep init {}`",
        replaced.iter().map(removal).collect::<Vec<_>>().join(" ")
    )))
}

/// Leaves out the names that no table has.
pub fn bearers(
    sql: &mut Client,
    names: &[&Name],
    members: &[Member],
) -> Result<HashMap<Name, Bearer>> {
    if names.is_empty() {
        return Ok(HashMap::new());
    }
    let schemas: Vec<&str> = names.iter().map(|name| name.schema.as_str()).collect();
    let tables: Vec<&str> = names.iter().map(|name| name.table.as_str()).collect();
    let members: HashSet<Oid> = members.iter().map(|member| member.oid).collect();
    let bearer = |row| {
        let ancestors: Vec<Oid> = field(row, "ancestors")?;
        let published = ancestors.iter().any(|oid| members.contains(oid));
        Ok((name_in(row)?, Bearer { oid: field(row, "oid")?, published }))
    };
    let rows = sql.query(include_str!("../../sql/tables_by_name.sql"), &[&schemas, &tables])?;
    rows.iter().map(bearer).collect()
}

/// After `sudo walstep init`, the user whom cron runs must still be able to use the folder.
fn refuse_other_owner(folder: &Path) -> Result<()> {
    let owner = folder.ancestors().find_map(|path| path.metadata().ok()).map(|found| found.uid());
    let root_runs_it = || folder.join("lock").metadata().is_ok_and(|lock| lock.uid() == 0);
    if nix::unistd::geteuid().is_root() && owner.is_some_and(|uid| uid != 0) && !root_runs_it() {
        return Err(Error::fatal(format!("{} belongs to another user", folder.display()))
            .fix("Run this as the user that runs the stream"));
    }
    Ok(())
}
