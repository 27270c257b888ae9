//! The tables that the user asked for, and whose changes do not arrive. Each is reported until it
//! is published, or removed with `--remove-table`.

use std::collections::HashSet;
use std::path::Path;

use super::{Published, refuse_widened};
use crate::error::{Error, Result};
use crate::model::table::Name;
use crate::pg::client::Client;
use crate::source::followed::{self, LapsedNames, Persistence};
use crate::source::publication;
use crate::source::table_checks::{self, flags, identity, listed, removal_flags};

const LOST_A_COLUMN: &str = "lost a column of its column list or row filter";
const INHERITS: &str = "inherits from a published table";
const IN_SCOPE: &str = "was asked for by --all-tables or --schema";

struct Missing {
    name: Name,
    /// Why the table's changes are expected: one of the three constants above.
    reason: &'static str,
    persistence: Persistence,
}

impl Published {
    pub fn check_all_arrive(&self, sql: &mut Client, folder: &Path) -> [Result<()>; 3] {
        [Self::check_replaced, Self::check_unpublished, Self::check_logged]
            .map(|check| check(self, sql, folder))
    }

    /// Fails if a name that was followed has passed to a table that is not published, or is
    /// published without the name's column list or row filter.
    pub fn check_replaced(&self, sql: &mut Client, folder: &Path) -> Result<()> {
        let LapsedNames { replaced, widened, .. } = self.followed(sql, folder)?.1;
        refuse_widened(&widened)?;
        if replaced.is_empty() {
            return Ok(());
        }
        Err(Error::fatal(format!(
            "{} was swapped or made anew, and the new table is not published, so its changes are \
             not delivered",
            listed(&replaced)
        ))
        .fix(advise_add_or_remove(&replaced)))
    }

    /// Fails if a table that was asked for could be published, and is not.
    pub fn check_unpublished(&self, sql: &mut Client, folder: &Path) -> Result<()> {
        let mut missing = self.missing(sql, folder)?;
        missing.retain(|table| table.persistence == Persistence::Logged);
        if missing.is_empty() {
            return Ok(());
        }
        let clauses = missing.chunk_by(|one, next| one.reason == next.reason).map(|tables| {
            format!("{} {} and is not published", listed(&names(tables)), tables[0].reason)
        });
        let clauses = clauses.collect::<Vec<_>>().join(", and ");
        Err(Error::fatal(format!("{clauses}, so its changes are not delivered"))
            .fix(advise_add_or_remove(&names(&missing))))
    }

    /// Fails if the changes of a table or partition that was asked for do not reach the WAL.
    pub fn check_logged(&self, sql: &mut Client, folder: &Path) -> Result<()> {
        let missing = self.missing(sql, folder)?;
        let stored =
            |persistence| names(missing.iter().filter(|table| table.persistence == persistence));
        let unlogged = stored(Persistence::Unlogged);
        let foreign = stored(Persistence::Foreign);
        let clauses: Vec<_> = [(&unlogged, "UNLOGGED"), (&foreign, "a foreign table")]
            .iter()
            .filter(|(tables, _)| !tables.is_empty())
            .map(|(tables, kind)| format!("{} is {kind}", listed(tables)))
            .collect();
        if clauses.is_empty() {
            return Ok(());
        }
        let removal = removal_flags(&[&unlogged[..], &foreign].concat());
        let mut fix = format!("Stop following the table with `walstep init {removal}`");
        let demanding = self.publication.needs_identity.then_some(self.publication.name.as_str());
        if let Some(logging) = identity::advise_logged(sql, &unlogged, demanding)? {
            fix = format!("{fix}. {logging}");
        }
        let cause = format!("{}, so its changes are never delivered", clauses.join(", and "));
        Err(Error::fatal(cause).fix(fix))
    }

    /// The expected tables whose changes do not arrive, except the tables that were removed or that
    /// [`Self::check_replaced`] reports.
    fn missing(&self, sql: &mut Client, folder: &Path) -> Result<Vec<Missing>> {
        let (followed, lapsed) = self.followed(sql, folder)?;
        let in_scope = match followed.scope() {
            Some(schemas) => publication::choosable_tables(sql, &schemas)?.0,
            None => Vec::new(),
        };
        let by_reason = [
            (LOST_A_COLUMN, lapsed.cascaded),
            (INHERITS, table_checks::unpublished_children(sql, &self.names)?),
            (INHERITS, table_checks::unlogged_partitions(sql, &self.names)?),
            (IN_SCOPE, in_scope),
        ];
        let mut seen: HashSet<&Name> = self.names.iter().chain(&lapsed.replaced).collect();
        let expected: Vec<(&str, &Name)> = by_reason
            .iter()
            .flat_map(|(reason, names)| names.iter().map(|name| (*reason, name)))
            .filter(|(_, name)| seen.insert(name))
            .collect();
        let names: Vec<&Name> = expected.iter().map(|(_, name)| *name).collect();
        let by_name = followed::tables_by_name(sql, &names, &self.members)?;
        let missing = expected.into_iter().filter_map(|(reason, name)| {
            let current = by_name.get(name)?;
            // A table may have been made since the members were read.
            let is_published = current.published || self.publication.covers(name);
            let arrives = is_published && current.persistence == Persistence::Logged;
            let is_extensions_own = reason == IN_SCOPE && current.in_extension;
            let is_excused = is_extensions_own || followed.is_removed(name, current.oid);
            let table = Missing { name: name.clone(), reason, persistence: current.persistence };
            (!arrives && !is_excused).then_some(table)
        });
        Ok(missing.collect())
    }
}

fn names<'a>(tables: impl IntoIterator<Item = &'a Missing>) -> Vec<Name> {
    tables.into_iter().map(|table| table.name.clone()).collect()
}

fn advise_add_or_remove(tables: &[Name]) -> String {
    format!(
        "Follow the table with `walstep init {0}`; a copy then loads it, and `walstep snapshot \
         {0}` gives any other sink its rows. Or stop following it with `walstep init {1}`",
        flags(tables),
        removal_flags(tables)
    )
}
