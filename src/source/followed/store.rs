//! Keeps [`Followed`] in two places: a record in the state folder, and a note in the publication's
//! comment, which every host sees and only the publication's owner can write.
//!
//! The record says which note it has merged. While the note is unchanged, the record is the later
//! of the two. Otherwise the note is later, and the record adds only what the note lacks. `init`
//! and a running instance both write, under one lock on the source. The note is written first, and
//! each is replaced whole, so a crash leaves what was true a moment ago.

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{Followed, FollowedTable, LapsedNames};
use crate::error::{Error, Result};
use crate::pg::client::Client;
use crate::pg::quote;
use crate::runtime::digest::digest;
use crate::source::publication::comment::{self, FOLLOWED};
use crate::source::publication::{self, Member, Publication};
use crate::source::server;
use crate::state;
use crate::state::record::{self, Record};

impl Record for Followed {
    const FILE: &'static str = "tables";
    const FORMAT: u32 = 2;
}

#[derive(Serialize, Deserialize)]
struct FollowedNote {
    format: u32,
    #[serde(flatten)]
    followed: Followed,
}

impl Followed {
    /// Reads the state folder's record, without the note in the publication's comment.
    pub fn read(folder: &Path) -> Result<Self> {
        if !folder.is_dir() {
            return Ok(Followed::default());
        }
        let path = quote::shell_word(&folder.join(Self::FILE).to_string_lossy());
        let found = record::read(folder).map_err(|error| {
            error
                .fix(format!("After `rm {path}`, the tables that are published now are noted anew"))
        });
        Ok(found?.unwrap_or_default())
    }

    /// The record and the note, merged.
    pub fn stored(publication: &Publication, folder: &Path) -> Result<Self> {
        let mut followed = Followed::read(folder)?;
        if followed.publication != publication.oid {
            followed = Followed { publication: publication.oid, ..followed.without_publication() };
        }
        let note = comment::note(publication, FOLLOWED);
        if let Some(note) = note.filter(|note| followed.note != Some(digest(note))) {
            followed = parse(note, publication)?.completed_by(followed);
        }
        followed.note = note.map(digest);
        Ok(followed)
    }

    /// A missing publication and an unreadable record are left to the health checks.
    pub fn stored_or_empty(sql: &mut Client, publication: &str, folder: &Path) -> Result<Self> {
        let publication = publication::find(sql, publication)?;
        Ok(publication.and_then(|it| Followed::stored(&it, folder).ok()).unwrap_or_default())
    }

    /// What is stored, brought up to date with the publication. Saves nothing.
    pub fn current(
        sql: &mut Client,
        publication: &Publication,
        members: &[Member],
        folder: &Path,
    ) -> Result<(Self, LapsedNames)> {
        let mut followed = Followed::stored(publication, folder)?;
        let lapsed = followed.update(sql, publication, members)?;
        Ok((followed, lapsed))
    }

    pub fn is_saved(&self, publication: &Publication, folder: &Path) -> bool {
        !comment::is_outdated(publication, FOLLOWED, self.to_note().as_deref())
            && self.is_in_folder(folder)
    }

    /// Applies `change`, and saves the result in both the note and the record.
    pub fn edit(
        sql: &mut Client,
        publication: &Publication,
        folder: &Path,
        change: impl FnOnce(&mut Followed),
    ) -> Result<()> {
        let database = server::database(sql).ok();
        comment::locked(sql, publication, |sql, publication| {
            let members = publication.members(sql)?;
            let (mut followed, _) = Followed::current(sql, &publication, &members, folder)?;
            change(&mut followed);
            followed.database = database;
            let note = followed.to_note();
            if comment::write(sql, &publication, FOLLOWED, note.as_deref())? {
                followed.note = note.map(digest);
            }
            followed.save(folder)
        })
    }

    fn completed_by(mut self, older: Followed) -> Self {
        self.all_tables |= older.all_tables;
        for (schema, oid) in older.schemas {
            self.schemas.entry(schema).or_insert(oid);
        }
        let known: HashSet<_> = self.names().cloned().collect();
        let lacking = older.tables.into_iter().filter(|entry| !known.contains(&entry.table.name));
        self.tables.extend(lacking);
        self.add_predecessors(older.predecessors);
        for table in older.withheld {
            if !self
                .withheld
                .iter()
                .any(|it| (it.oid, it.seemed_sound) == (table.oid, table.seemed_sound))
            {
                self.withheld.push(table);
            }
        }
        self
    }

    /// The note's JSON. It leaves out the tables that `--all-tables` or `--schema` implies, so that
    /// the comment stays short, and does not change as tables come and go.
    fn to_note(&self) -> Option<String> {
        let is_implied = |FollowedTable { table, removed }: &FollowedTable| {
            let in_scope = self.all_tables || self.schemas.contains_key(&table.name.schema);
            in_scope && !removed && table.restriction.is_whole()
        };
        let mut tables: Vec<_> =
            self.tables.iter().filter(|entry| !is_implied(entry)).cloned().collect();
        if tables.is_empty() && self.scope().is_none() {
            return None;
        }
        // Oldest first, and in the same order on every host.
        tables.sort_by_cached_key(|entry| (entry.table.oid, entry.table.name.sql()));
        let followed = Followed { note: None, database: None, tables, ..self.clone() };
        serde_json::to_string(&FollowedNote { format: Self::FORMAT, followed }).ok()
    }

    fn is_in_folder(&self, folder: &Path) -> bool {
        Self::read(folder).is_ok_and(|saved| saved == *self)
    }

    fn save(&self, folder: &Path) -> Result<()> {
        if self.is_in_folder(folder) {
            return Ok(());
        }
        refuse_other_owner(folder)?;
        state::create_folder(folder)?;
        record::replace(folder, self)
    }
}

fn parse(note: &str, publication: &Publication) -> Result<Followed> {
    let line = format!("the line \"{}…\" in the comment of {}", FOLLOWED, publication.name);
    let FollowedNote { format, mut followed } = serde_json::from_str(note).map_err(|_| {
        Error::fatal(format!("{line} cannot be read")).fix(
            "Set the comment without that line, with COMMENT ON PUBLICATION. walstep then \
             writes the line again from the state folder",
        )
    })?;
    if format > Followed::FORMAT {
        return Err(Error::fatal(format!("{line} has format {format}, from a later walstep"))
            .fix("Run that release, or a later one"));
    }
    // A restored dump keeps the comment, but its OIDs then belong to other objects.
    if followed.publication != publication.oid {
        followed.publication = publication.oid;
        followed.schemas.values_mut().for_each(|oid| *oid = None);
        followed.tables.iter_mut().for_each(|entry| entry.table.oid = 0);
        followed.withheld.clear();
        followed.predecessors.clear();
    }
    Ok(followed)
}

/// After `sudo walstep init`, the user whom cron runs must still be able to use the folder.
fn refuse_other_owner(folder: &Path) -> Result<()> {
    let owner = folder.ancestors().find_map(|path| path.metadata().ok()).map(|found| found.uid());
    let root_runs_it = || folder.join("lock").metadata().is_ok_and(|lock| lock.uid() == 0);
    if nix::unistd::geteuid().is_root() && owner.is_some_and(|uid| uid != 0) && !root_runs_it() {
        return Err(Error::fatal(format!("{} belongs to another user", folder.display()))
            .fix("Run this command as the user that runs the stream"));
    }
    Ok(())
}
