//! One look at a publication and its tables, and whether all that the user means by them arrives.

use std::path::Path;

use super::followed::{self, Followed};
use super::publication::{self, Member, Publication};
use super::table_checks;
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
        Ok(Published { publication, names: publication::names(&members), members })
    }

    /// Fails if a name that was followed has passed to a table that is not published.
    pub fn check_followed(&self, sql: &mut Client, folder: &Path) -> Result<()> {
        let mut followed = Followed::read(folder)?;
        followed::check_replaced(&followed.update(sql, self.publication.oid, &self.members)?)
    }

    /// Takes note of the names that are published now.
    pub fn remember(&self, sql: &mut Client, folder: &Path) -> Result<()> {
        let mut followed = Followed::read(folder)?;
        followed.update(sql, self.publication.oid, &self.members)?;
        followed.save(folder).map_err(|error| error.context("cannot note the published tables"))
    }

    pub fn check_identities(&self, sql: &mut Client) -> Result<()> {
        match self.publication.needs_identity {
            true => table_checks::check_identities(sql, &self.publication.name, &self.names),
            false => Ok(()),
        }
    }

    /// All tables, or a schema's, are only those that are logged, and one can be made UNLOGGED.
    pub fn check_logged(&self, sql: &mut Client) -> Result<()> {
        let Publication { all_tables, schemas, .. } = &self.publication;
        if !all_tables && schemas.is_empty() {
            return Ok(());
        }
        let tables = publication::tables_in(sql, schemas)?.into_iter();
        let unlogged: Vec<Name> =
            tables.filter_map(|(name, logged)| (!logged).then_some(name)).collect();
        if unlogged.is_empty() {
            return Ok(());
        }
        let names = table_checks::listed(&unlogged);
        Err(Error::fatal(format!("{names} is UNLOGGED, so its changes are never delivered"))
            .fix("If they should be: ALTER TABLE … SET LOGGED"))
    }

    /// For `init`: remembers the names, and warns of each way in which changes would not arrive as expected.
    pub fn review(&self, sql: &mut Client, folder: &Path) {
        let findings = [
            self.remember(sql, folder),
            self.check_followed(sql, folder),
            self.check_identities(sql),
            table_checks::check_partitions(sql, &self.names),
            table_checks::check_old_rows(sql, &self.names),
            table_checks::check_children(sql, &self.names),
            table_checks::check_keys(sql, &self.publication.name, &self.names),
        ];
        findings.into_iter().filter_map(Result::err).for_each(|risk| log::warn!("{risk}"));
    }
}
