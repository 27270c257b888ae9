//! A publication and its tables as read once, and checks that the changes the user expects arrive.

mod missing;

use std::path::Path;

use super::followed::{Followed, LapsedNames};
use super::publication::{self, Member, Publication};
use super::table_checks::{self, flags, listed};
use crate::error::{Error, Result};
use crate::model::table::Name;
use crate::pg::client::Client;

pub struct Published {
    pub publication: Publication,
    pub members: Vec<Member>,
    pub names: Vec<Name>,
}

impl Published {
    pub fn read(sql: &mut Client, name: &str) -> Result<Self> {
        let publication = publication::require(sql, name)?;
        let members = publication.members(sql)?;
        let names = members.iter().map(|member| member.name.clone()).collect();
        Ok(Published { publication, members, names })
    }

    /// What the user has asked to be published, and the names that no longer are as was asked.
    pub fn followed(&self, sql: &mut Client, folder: &Path) -> Result<(Followed, LapsedNames)> {
        Followed::current(sql, &self.publication, &self.members, folder)
    }

    /// Saves what is published now, in the publication's comment and in the state folder.
    pub fn remember(&self, sql: &mut Client, folder: &Path) -> Result<()> {
        let (followed, _) = self.followed(sql, folder)?;
        if followed.is_saved(&self.publication, folder) {
            return Ok(());
        }
        Followed::edit(sql, &self.publication, folder, |_| {})
            .map_err(|error| error.context("cannot note the published tables"))
    }

    pub fn check_identities(&self, sql: &mut Client) -> Result<()> {
        if !self.publication.needs_identity {
            return Ok(());
        }
        table_checks::check_identities(sql, &self.publication.name, &self.names)
    }

    /// pg_repack replays concurrent updates on a table of its own, which has no replica identity.
    pub fn check_repack(&self, sql: &mut Client) -> Result<()> {
        let Publication { oid, all_tables, needs_identity, .. } = &self.publication;
        if !all_tables || !needs_identity {
            return Ok(());
        }
        let query = include_str!("../../sql/source/publication_without_repack.sql");
        let Some(statements) = sql.column::<String>(query, &[oid])?.pop() else { return Ok(()) };
        Err(Error::fatal(
            "pg_repack is installed, and under FOR ALL TABLES it fails on a table that is updated \
             meanwhile",
        )
        .fix(format!(
            "Make the publication anew without pg_repack's own tables. No change is lost, and a \
             copy resyncs. As a superuser: {statements}"
        )))
    }

    /// For `init`: saves the names, and warns wherever changes would not arrive as expected.
    pub fn review(&self, sql: &mut Client, folder: &Path) {
        let mut findings = vec![self.remember(sql, folder)];
        findings.extend(self.check_all_arrive(sql, folder));
        findings.extend([
            self.check_identities(sql),
            table_checks::check_old_rows(sql, &self.names),
            table_checks::check_keys(sql, &self.publication.name, &self.names),
            self.check_repack(sql),
        ]);
        let mut risks: Vec<_> =
            findings.into_iter().filter_map(Result::err).map(|risk| risk.to_string()).collect();
        risks.dedup();
        for risk in risks {
            log::warn!("{risk}");
        }
    }
}

pub fn refuse_widened(tables: &[Name]) -> Result<()> {
    if tables.is_empty() {
        return Ok(());
    }
    Err(Error::fatal(format!(
        "{} was swapped or made anew, and the new table is published without the column list or \
         row filter of the old table",
        listed(tables)
    ))
    .fix(format!(
        "Restore them with `walstep init {0}`. The table's changes until then are cut to the list, or \
         withheld if it has a filter: a copy loads it, and `walstep snapshot {0}` gives any other \
         sink its rows. Or, to send all of it, drop it from the publication and add it with \
         WHERE (true), in one transaction",
        flags(tables)
    )))
}
