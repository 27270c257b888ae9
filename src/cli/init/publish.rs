//! The publication's half of `init`: which tables, and whether they can be published safely.

use std::collections::HashSet;
use std::path::Path;
use std::slice;

use crate::cli::report::say;
use crate::error::{Error, Kind, Result, SqlState};
use crate::model::table::Name;
use crate::pg::client::Client;
use crate::pg::quote;
use crate::shutdown;
use crate::source::followed::{self, Followed};
use crate::source::publication::{self, Content, Publication};
use crate::source::published::Published;
use crate::source::{Source, table_checks};

/// What the flags ask for. Names are as the user typed them.
pub struct Request {
    pub tables: Vec<String>,
    pub schemas: Vec<String>,
    pub all_tables: bool,
    pub removed: Vec<String>,
    pub insert_only: bool,
    pub identity_full: bool,
}

/// The request, with its names looked up.
struct Choice {
    named: Vec<Name>,
    schemas: Vec<String>,
    /// Those named, and those that the schemas or `--all-tables` take in today.
    today: Vec<Name>,
    /// Why `--all-tables` or `--schema` cannot take in the tables that are made later.
    only_today: Option<&'static str>,
}

const NO_SUPERUSER: &str = "only a superuser may publish tables that do not exist yet";

pub fn create(source: &Source, sql: &mut Client, request: &Request) -> Result<()> {
    let name = &source.publication;
    let Choice { named, schemas, today, mut only_today } = choose(sql, request)?;
    if !request.insert_only {
        provide_identities(sql, name, &today, request).map_err(|error| {
            let (Some(advice), Kind::Fatal) = (error.advice(), error.kind()) else { return error };
            let stop = if advice.ends_with(';') { "" } else { "." };
            let fix = format!("{advice}{stop} Or publish inserts alone, with --insert-only");
            error.fix(fix)
        })?;
    }
    let mut create = |content, description: String| {
        publication::create(sql, name, &source.slot, content, request.insert_only)?;
        let inserts = if request.insert_only { "inserts into " } else { "" };
        say(format!("Created the publication {name} for {inserts}{description}."));
        Ok::<_, Error>(())
    };
    if (request.all_tables || !schemas.is_empty()) && only_today.is_none() {
        let created = if request.all_tables {
            create(Content::AllTables, "all tables, also those made later".to_owned())
        } else {
            let parts = named.iter().map(Name::to_string).chain([whole_schemas(&schemas)]);
            let content = Content::Listed { tables: &named, schemas: &schemas };
            create(content, parts.collect::<Vec<_>>().join(", "))
        };
        match created {
            Err(error) if is_denied(&error) => only_today = Some(NO_SUPERUSER),
            Err(error) => return Err(advise(error, name)),
            Ok(()) => {
                if !request.insert_only {
                    warn_of_keyless_tables();
                }
                return Ok(());
            }
        }
    }
    if today.is_empty() {
        return Err(match only_today {
            Some(why) => Error::fatal(format!("there is no table to publish yet, and {why}"))
                .fix("Create the tables first"),
            None => Error::usage(format!(
                "the publication {name:?} does not exist, and no table is named"
            ))
            .fix("Add --table NAME, --schema NAME or --all-tables"),
        });
    }
    let content = Content::Listed { tables: &today, schemas: &[] };
    create(content, table_checks::listed(&today)).map_err(|error| advise(error, name))?;
    only_today.into_iter().for_each(warn_of_later_tables);
    Ok(())
}

/// Adds what the publication lacks.
pub fn extend(
    source: &Source,
    sql: &mut Client,
    existing: &Publication,
    request: &Request,
) -> Result<()> {
    let name = &existing.name;
    if request.insert_only && existing.needs_identity {
        return Err(Error::fatal(format!(
            "the publication {name:?} publishes updates or deletes, and init never changes that"
        ))
        .fix("Leave out --insert-only, or start a second stream with another --slot"));
    }
    let Choice { mut schemas, today, mut only_today, .. } = choose(sql, request)?;
    let members = publication::names(&existing.members(sql)?);
    if existing.needs_identity {
        let tables = if today.is_empty() && request.identity_full { &members } else { &today };
        provide_identities(sql, name, tables, request)?;
    }
    schemas.retain(|schema| !existing.schemas.contains(schema));
    let mut changed = false;
    if existing.all_tables || (schemas.is_empty() && !request.all_tables) {
        only_today = None;
    } else if request.all_tables {
        only_today = Some("the publication exists already, as a list");
    } else if only_today.is_none() {
        match sql.execute(&publication::addition(name, &[], &schemas)) {
            Err(error) if is_denied(&error) => only_today = Some(NO_SUPERUSER),
            Err(error) => return Err(advise(error, name)),
            Ok(()) => {
                say(format!("Added {} to the publication {name}.", whole_schemas(&schemas)));
                if existing.needs_identity {
                    warn_of_keyless_tables();
                }
                changed = true;
            }
        }
    }
    let published = publication::tables(sql, name)?.into_iter().map(|table| table.name);
    let published: HashSet<Name> = published.chain(members).collect();
    for table in today.iter().filter(|table| !published.contains(table) && !existing.all_tables) {
        changed |= add(source, sql, table)?;
    }
    if !changed && request.removed.is_empty() {
        say(format!("Kept the publication {name} as it is."));
    }
    only_today.into_iter().for_each(warn_of_later_tables);
    if !existing.all_operations && !request.insert_only {
        log::warn!("the publication {name} leaves out some of insert, update, delete and truncate");
    }
    Ok(())
}

/// Takes a table out of the publication, and its name out of those that are followed.
pub fn remove(sql: &mut Client, published: &Published, folder: &Path, typed: &str) -> Result<()> {
    let Published { publication: existing, members, .. } = published;
    let mut followed = Followed::read(folder)?;
    let name = &existing.name;
    let table = match publication::look_up(sql, typed)? {
        Some((table, _)) => table,
        None => dropped_table(sql, &followed, typed)?,
    };
    let listed = members.iter().any(|member| member.name == table);
    let bearer = followed::bearers(sql, &[&table], members)?.remove(&table);
    let whole = if listed && existing.all_tables {
        Some("all tables".to_owned())
    } else if listed && existing.schemas.contains(&table.schema) {
        Some(whole_schemas(slice::from_ref(&table.schema)))
    } else if !listed && bearer.is_some_and(|bearer| bearer.published) {
        Some("the table that it is a partition of".to_owned())
    } else {
        None
    };
    if let Some(whole) = whole {
        return Err(Error::fatal(format!(
            "the publication {name} takes in {whole}, so {table} cannot be removed alone"
        ))
        .fix("Leave its events out with --when, or start a stream that lists its tables"));
    }
    if listed {
        let removal = publication::removal(name, &table);
        sql.execute(&removal).map_err(|error| match is_denied(&error) {
            true => error.fix(format!("As the publication's owner: {removal};")),
            false => advise(error, name),
        })?;
        say(format!("Removed {table} from the publication {name}."));
    } else {
        say(format!("{table} is not in the publication {name}, and is not expected there."));
    }
    if followed.forget(&table) { followed.save(folder) } else { Ok(()) }
}

/// The remembered name that the user means, although no table has it now.
fn dropped_table(sql: &mut Client, followed: &Followed, typed: &str) -> Result<Name> {
    let parts = publication::split_name(sql, typed)?;
    let mut meant = followed.names().filter(|name| match parts.as_slice() {
        [table] => name.table == *table,
        [schema, table] => name.schema == *schema && name.table == *table,
        _ => false,
    });
    match (meant.next(), meant.next()) {
        (Some(name), None) => Ok(name.clone()),
        _ => Err(publication::no_such_table(typed)),
    }
}

fn choose(sql: &mut Client, request: &Request) -> Result<Choice> {
    let named = request.tables.iter().map(|typed| publication::resolve(sql, typed));
    let named = distinct(named.collect::<Result<_>>()?);
    let schemas = request.schemas.iter().map(|typed| publication::resolve_schema(sql, typed));
    let schemas = distinct(schemas.collect::<Result<_>>()?);
    let mut today = named.clone();
    let mut only_today = None;
    if request.all_tables || !schemas.is_empty() {
        let mut found = publication::tables_in(sql, &schemas)?;
        let is_ours = |name: &Name| name.schema == "walstep";
        if request.all_tables && found.iter().any(|(it, _)| is_ours(it) && it.table == "streams") {
            found.retain(|(name, _)| !is_ours(name));
            only_today = Some("this database is a copy, whose schema walstep must stay out");
        } else if !request.all_tables && sql.version < 150_000 {
            only_today = Some("PostgreSQL 14 cannot publish a schema");
        }
        for (name, logged) in found {
            if logged {
                today.push(name);
            } else {
                log::warn!("{name} is UNLOGGED, so it cannot be published");
            }
        }
    }
    Ok(Choice { named, schemas, today: distinct(today), only_today })
}

/// Refuses tables whose updates would start to fail, unless `--identity-full` mends them.
fn provide_identities(
    sql: &mut Client,
    publication: &str,
    tables: &[Name],
    request: &Request,
) -> Result<()> {
    if request.identity_full {
        // One at a time, since each takes an exclusive lock.
        for table in table_checks::needing_full(sql, publication, tables)? {
            shutdown::check()?;
            let statement = table_checks::make_full(slice::from_ref(&table));
            sql.execute(&statement).map_err(|error| match is_denied(&error) {
                true => error.fix(format!("As its owner: {statement}")),
                false => advise(error.context(format!("cannot alter {table}")), publication),
            })?;
            say(format!("Set REPLICA IDENTITY FULL on {table}, which has no key."));
        }
    }
    table_checks::check_identities(sql, publication, tables)
}

/// Gives false if the table was there already.
fn add(source: &Source, sql: &mut Client, table: &Name) -> Result<bool> {
    shutdown::check()?;
    let name = &source.publication;
    let addition = publication::addition(name, slice::from_ref(table), &[]);
    match sql.execute(&addition) {
        Err(error) if error.sqlstate() == Some(&SqlState::DUPLICATE_OBJECT) => Ok(false),
        Err(error) if is_denied(&error) => Err(error.fix(format!(
            "As the owner of both: {addition}; GRANT SELECT ON {} TO {};",
            table.sql(),
            quote::identifier(&source.info.user)
        ))),
        Err(error) => Err(advise(error, name)),
        Ok(()) => {
            say(format!("Added {table} to the publication {name}."));
            Ok(true)
        }
    }
}

fn warn_of_keyless_tables() {
    log::warn!(
        "a table that is made later is published at once. If it has no primary key, Postgres \
         refuses UPDATE and DELETE on it until it has one, or REPLICA IDENTITY FULL. `walstep \
         status` names such a table, and `walstep init --identity-full` mends it"
    );
}

fn warn_of_later_tables(why: &str) {
    log::warn!(
        "only today's tables are published, and not those made later, since {why}. Run this again \
         after a new table is made"
    );
}

fn whole_schemas(schemas: &[String]) -> String {
    format!("all tables of the schema {}", schemas.join(", "))
}

fn distinct<T: Clone + Eq + std::hash::Hash>(mut items: Vec<T>) -> Vec<T> {
    let mut seen = HashSet::new();
    items.retain(|item| seen.insert(item.clone()));
    items
}

fn is_denied(error: &Error) -> bool {
    error.sqlstate() == Some(&SqlState::INSUFFICIENT_PRIVILEGE)
}

fn advise(error: Error, publication: &str) -> Error {
    match error.sqlstate() {
        Some(&SqlState::INSUFFICIENT_PRIVILEGE) => error.fix(format!(
            "Publishing takes the tables' owner, with CREATE on the database. As that role: \
             CREATE PUBLICATION {} FOR TABLE … WITH (publish_via_partition_root); then run \
             `walstep init` with no --table",
            quote::identifier(publication)
        )),
        Some(&SqlState::QUERY_CANCELED) => {
            error.fix("Another session may hold a lock on the table")
        }
        _ => error,
    }
}
