//! What the flags of `init` ask for, and the tables that this means today.

use std::collections::HashSet;

use crate::cli::report::say;
use crate::error::Result;
use crate::model::table::Name;
use crate::pg::client::Client;
use crate::source::followed::{self, Followed, Persistence};
use crate::source::publication;

/// What the flags ask for. Names are as the user typed them.
pub struct PublishRequest {
    pub tables: Vec<String>,
    pub schemas: Vec<String>,
    pub all_tables: bool,
    pub removed: Vec<String>,
    pub insert_only: bool,
    pub identity_full: bool,
}

pub struct TableChoice {
    pub named: Vec<Name>,
    pub schemas: Vec<String>,
    pub all_tables: bool,
    /// The named tables first, then those that `--schema` or `--all-tables` covers today.
    pub today: Vec<Name>,
    /// If set, only `today` is published and no later table, for this reason.
    pub only_today: Option<&'static str>,
}

impl TableChoice {
    pub fn read(sql: &mut Client, request: &PublishRequest) -> Result<Self> {
        let PublishRequest { ref tables, ref schemas, all_tables, .. } = *request;
        let named = tables.iter().map(|typed| publication::resolve(sql, typed));
        let named = distinct(named.collect::<Result<_>>()?);
        let schemas = schemas.iter().map(|typed| publication::resolve_schema(sql, typed));
        let schemas = distinct(schemas.collect::<Result<_>>()?);
        let mut today = named.clone();
        let mut only_today = None;
        if all_tables || !schemas.is_empty() {
            let (found, is_copy) = publication::choosable_tables(sql, &schemas)?;
            if is_copy {
                only_today = Some("this database is a copy, whose schema walstep must stay out");
            } else if !all_tables && sql.version < 150_000 {
                only_today = Some("PostgreSQL 14 cannot publish a schema");
            }
            let by_name = followed::tables_by_name(sql, &Vec::from_iter(&found), &[])?;
            let is_logged = |name: &Name| {
                by_name.get(name).is_some_and(|it| it.persistence == Persistence::Logged)
            };
            today.extend(found.into_iter().filter(is_logged));
        }
        Ok(TableChoice { named, schemas, all_tables, today: distinct(today), only_today })
    }

    /// Limits the choice to today's tables if any table has a column list or a row filter, since
    /// Postgres would publish each table of a schema whole.
    pub fn keep_restrictions(&mut self, followed: &Followed) {
        let takes_later_tables = self.all_tables || !self.schemas.is_empty();
        if takes_later_tables && !followed.restricted().is_empty() {
            self.only_today.get_or_insert("a table has a column list or a row filter");
        }
    }

    /// Leaves out the tables that `--remove-table` has removed, unless they are named.
    pub fn leave_out_removed(&mut self, sql: &mut Client, followed: &Followed) -> Result<()> {
        let unnamed = &self.today[self.named.len()..];
        let by_name = followed::tables_by_name(sql, &Vec::from_iter(unnamed), &[])?;
        self.today.retain(|name| {
            let removed = by_name.get(name).is_some_and(|it| followed.is_removed(name, it.oid));
            if removed {
                say(format!("Left out {name}, which was removed. {} adds it.", name.flag()));
                self.only_today.get_or_insert("a table that was removed must stay out");
            }
            !removed
        });
        Ok(())
    }
}

fn distinct<T: Clone + Eq + std::hash::Hash>(mut items: Vec<T>) -> Vec<T> {
    let mut seen = HashSet::new();
    items.retain(|item| seen.insert(item.clone()));
    items
}
