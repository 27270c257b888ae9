//! Which replica identity a table can be given.
//!
//! Postgres accepts any identity, and objects only at the application's next UPDATE or DELETE: if a
//! column list of any publication leaves out part of the identity, a row filter reads a column
//! outside the identity, or, from 18 on, the identity has a generated column that is not sent. So
//! all advice on identities is made here, from the rules that every publication sets.

use serde::Deserialize;

use super::names::{listed, quoted};
use crate::error::Result;
use crate::model::table::Name;
use crate::pg::client::Client;

/// A table or one of its partitions, with all that decides its replica identity.
#[derive(Deserialize)]
pub struct Part {
    /// The table's name, quoted for SQL.
    pub name: String,
    /// False for a partitioned table, whose rows are in its partitions.
    pub has_rows: bool,
    pub logged: bool,
    pub is_full: bool,
    /// The columns of the index that is its replica identity, if it has one.
    pub identity: Vec<String>,
    /// The indexes that could be the replica identity, the primary key first.
    keys: Vec<Key>,
    rules: Vec<IdentityRule>,
}

#[derive(Deserialize)]
struct Key {
    /// The words after `REPLICA IDENTITY` that choose this index.
    clause: String,
    columns: Vec<String>,
}

/// What a publication of updates or deletes demands of the identity.
#[derive(Deserialize)]
struct IdentityRule {
    publication: String,
    list: Option<Vec<String>>,
    filter_reads: Vec<String>,
    unsent_generated: Vec<String>,
}

/// Reads these tables, named as in SQL, and their partitions. They count as being in `publication`,
/// which need not exist yet.
pub fn parts(sql: &mut Client, tables: &[String], publication: Option<&str>) -> Result<Vec<Part>> {
    let query = with_partitions!("identity_rules.sql");
    sql.json_rows(query, &[&tables, &publication.unwrap_or_default()])
}

/// As [`parts`], but leaves out the partitions that `tables` does not name.
pub fn named(sql: &mut Client, tables: &[String], publication: Option<&str>) -> Result<Vec<Part>> {
    let mut parts = parts(sql, tables, publication)?;
    parts.retain(|part| tables.contains(&part.name));
    Ok(parts)
}

impl IdentityRule {
    fn allows(&self, identity: &[String]) -> bool {
        let is_sent = |column| {
            self.list.as_ref().is_none_or(|list| list.contains(column))
                && !self.unsent_generated.contains(column)
        };
        identity.iter().all(is_sent) && self.filter_reads.iter().all(|read| identity.contains(read))
    }

    fn allows_full(&self) -> bool {
        self.list.is_none() && self.unsent_generated.is_empty()
    }

    /// What this publication demands of the identity's index, as the end of a sentence.
    fn demands(&self) -> Option<String> {
        let some = |columns: &[String]| (!columns.is_empty()).then(|| columns.join(", "));
        let demands = [
            self.list.as_deref().and_then(some).map(|list| format!("lie within ({list})")),
            some(&self.filter_reads).map(|reads| format!("include ({reads})")),
            some(&self.unsent_generated)
                .map(|unsent| format!("leave out the generated ({unsent})")),
        ];
        let demands = demands.into_iter().flatten().collect::<Vec<_>>().join(" and ");
        let publication = &self.publication;
        (!demands.is_empty())
            .then(|| format!("for the publication {publication} the index must {demands}"))
    }
}

impl Part {
    pub fn allows_full(&self) -> bool {
        self.rules.iter().all(IdentityRule::allows_full)
    }

    pub fn make_full(&self) -> String {
        format!("ALTER TABLE {} REPLICA IDENTITY FULL;", self.name)
    }

    fn allows(&self, identity: &[String]) -> bool {
        !identity.is_empty() && self.rules.iter().all(|rule| rule.allows(identity))
    }

    fn is_sound(&self) -> bool {
        if self.is_full { self.allows_full() } else { self.allows(&self.identity) }
    }

    /// The statement after which UPDATE and DELETE work, if one is enough.
    fn repair(&self) -> Option<String> {
        match self.keys.iter().find(|key| self.allows(&key.columns)) {
            Some(key) => {
                Some(format!("ALTER TABLE {} REPLICA IDENTITY {};", self.name, key.clause))
            }
            None => self.allows_full().then(|| self.make_full()),
        }
    }

    fn needed_index(&self) -> String {
        let demands: Vec<_> = self.rules.iter().filter_map(IdentityRule::demands).collect();
        format!(
            "Give {} a unique index on NOT NULL columns, and choose it with REPLICA IDENTITY USING \
             INDEX: {}.",
            self.name,
            demands.join(", and ")
        )
    }

    fn obstacles_to_full(&self) -> impl Iterator<Item = String> {
        self.rules.iter().filter(|rule| !rule.allows_full()).map(|rule| {
            let obstacle = match &rule.list {
                Some(_) => "has a column list on".to_owned(),
                None => format!("lacks the generated ({}) of", rule.unsent_generated.join(", ")),
            };
            format!("the publication {} {obstacle} {}", rule.publication, self.name)
        })
    }
}

/// The fix for tables on which UPDATE and DELETE fail. It loosens no column list or row filter.
pub fn advise_repair(parts: &[Part]) -> String {
    let unrepaired = parts.iter().filter(|part| part.repair().is_none());
    let mut sentences: Vec<String> = unrepaired.map(Part::needed_index).collect();
    let statements: Vec<String> = parts.iter().filter_map(Part::repair).collect();
    if !statements.is_empty() {
        sentences.push(format!("As its owner: {}", statements.join(" ")));
    }
    sentences.join(" ")
}

/// The fix for someone who wants whole old rows of these tables, named as in SQL, and of their
/// partitions: the statements to run if they are safe, or else the publication that forbids them.
pub fn advise_full(sql: &mut Client, tables: &[String]) -> Result<String> {
    let parts = parts(sql, tables, None)?;
    let lacking = || parts.iter().filter(|part| !part.is_full);
    let with_rows = lacking().filter(|part| part.has_rows);
    let obstacles: Vec<String> = with_rows.flat_map(Part::obstacles_to_full).collect();
    let statements: Vec<String> = lacking().map(Part::make_full).collect();
    Ok(if !obstacles.is_empty() {
        format!(
            "Whole old rows cannot be had while {}: REPLICA IDENTITY FULL would make the \
             application's UPDATE and DELETE fail",
            listed(&obstacles)
        )
    } else if statements.is_empty() {
        "The table has REPLICA IDENTITY FULL by now, so later changes carry whole old rows"
            .to_owned()
    } else {
        format!("As its owner: {}", statements.join(" "))
    })
}

/// The fix that makes unlogged tables logged. A logged table may be published at once, so its
/// replica identity is repaired first.
pub fn advise_logged(
    sql: &mut Client,
    tables: &[Name],
    publication: Option<&str>,
) -> Result<Option<String>> {
    if tables.is_empty() {
        return Ok(None);
    }
    let mut sentences = Vec::new();
    let mut statements = Vec::new();
    let parts = parts(sql, &quoted(tables), publication)?;
    for part in parts.iter().filter(|part| part.has_rows && !part.logged) {
        if !part.rules.is_empty() && !part.is_sound() {
            let Some(repair) = part.repair() else {
                sentences.push(format!("Or, before any SET LOGGED: {}", part.needed_index()));
                continue;
            };
            statements.push(repair);
        }
        statements.push(format!("ALTER TABLE {} SET LOGGED;", part.name));
    }
    if !statements.is_empty() {
        sentences.push(format!(
            "Or make the table logged, which locks it while it is rewritten. As its owner: {}",
            statements.join(" ")
        ));
    }
    Ok((!sentences.is_empty()).then(|| sentences.join(" ")))
}
