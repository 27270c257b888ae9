//! The publication's half of `init`: which tables, and whether they can be published safely.

use std::collections::HashSet;
use std::path::Path;
use std::slice;

use super::choice::{PublishRequest, TableChoice};
use super::restrict;
use crate::cli::report::say;
use crate::error::{Error, Kind, Result, SqlState};
use crate::model::table::Name;
use crate::pg::client::Client;
use crate::pg::quote;
use crate::runtime::shutdown;
use crate::source::followed::Followed;
use crate::source::publication::restriction::Listing;
use crate::source::published::Published;
use crate::source::{Source, publication, table_checks};

const NO_SUPERUSER: &str = "only a superuser may publish tables that do not exist yet";

pub fn create(
    source: &Source,
    sql: &mut Client,
    folder: &Path,
    request: &PublishRequest,
) -> Result<()> {
    let name = &source.publication;
    // Columns and rows that an earlier publication of this stream left out must stay out.
    let earlier = Followed::read(folder).unwrap_or_default().without_publication();
    let mut choice = TableChoice::read(sql, request)?;
    choice.keep_restrictions(&earlier);
    let listings = restrict::listings(sql, name, !request.insert_only, &earlier, &choice.today)
        .map_err(|error| {
            let fix = "Create the publication yourself, with the column lists and row filters \
                       that you want. Or forget the earlier ones, and the slot, with \
                       `walstep drop`";
            if error.kind() == Kind::Fatal { error.fix(fix) } else { error }
        })?;
    let TableChoice { named, schemas, today, .. } = &choice;
    let mut only_today = choice.only_today;
    if !request.insert_only {
        provide_identities(sql, name, today, request).map_err(|error| {
            let (Some(advice), Kind::Fatal) = (error.advice(), error.kind()) else { return error };
            let stop = if advice.ends_with([';', '.']) { "" } else { "." };
            let fix = format!("{advice}{stop} Or publish inserts alone, with --insert-only");
            error.fix(fix)
        })?;
    }
    let mut create = |content: &str, description: String| {
        publication::create(sql, name, &source.slot, content, request.insert_only)?;
        let inserts = if request.insert_only { "inserts into " } else { "" };
        say(format!("Created the publication {name} for {inserts}{description}."));
        Ok::<_, Error>(())
    };
    if (request.all_tables || !schemas.is_empty()) && only_today.is_none() {
        let created = if request.all_tables {
            create("ALL TABLES", "all tables, also those made later".to_owned())
        } else {
            let parts = named.iter().map(Name::to_string).chain([whole_schemas(schemas)]);
            let content = publication::content(&listings[..named.len()], schemas);
            create(&content, parts.collect::<Vec<_>>().join(", "))
        };
        match created {
            Err(error) if is_denied(&error) => only_today = Some(NO_SUPERUSER),
            Err(error) => return Err(advise(error, name)),
            Ok(()) => {
                if !request.insert_only {
                    warn_of_keyless_tables();
                }
                note_scope(source, sql, folder, &choice);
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
    let content = publication::content(&listings, &[]);
    let described: Vec<_> = listings.iter().map(describe).collect();
    create(&content, table_checks::listed(&described)).map_err(|error| advise(error, name))?;
    warn_of_later_tables(only_today);
    note_scope(source, sql, folder, &choice);
    Ok(())
}

/// Adds what the publication lacks.
pub fn extend(
    source: &Source,
    sql: &mut Client,
    folder: &Path,
    request: &PublishRequest,
) -> Result<()> {
    let published = Published::read(sql, &source.publication)?;
    let existing = &published.publication;
    let name = &existing.name;
    if request.insert_only && existing.needs_identity {
        return Err(Error::fatal(format!(
            "the publication {name:?} publishes updates or deletes, and init never changes that"
        ))
        .fix("Leave out --insert-only, or start a second stream with another --slot"));
    }
    let mut choice = TableChoice::read(sql, request)?;
    let additions = plan_additions(sql, &published, folder, &mut choice)?;
    if existing.needs_identity {
        let fixes_all = choice.today.is_empty() && request.identity_full;
        let tables = if fixes_all { &published.names } else { &choice.today };
        provide_identities(sql, name, tables, request)?;
    }
    note_scope(source, sql, folder, &choice);
    let TableChoice { mut schemas, mut only_today, .. } = choice;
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
    let present = published_names(sql, name)?;
    for listing in &additions {
        // An addition that is published already lacks its column list or row filter.
        let replaces = published.names.contains(&listing.name);
        if replaces || !present.contains(&listing.name) {
            changed |= add(source, sql, listing, replaces)?;
        }
    }
    if !changed && request.removed.is_empty() {
        say(format!("Kept the publication {name} as it is."));
    }
    warn_of_later_tables(only_today);
    if !existing.all_operations && !request.insert_only {
        log::warn!("the publication {name} leaves out some of insert, update, delete and truncate");
    }
    Ok(())
}

/// The chosen tables that the publication lacks, each as it is to be published.
fn plan_additions(
    sql: &mut Client,
    published: &Published,
    folder: &Path,
    choice: &mut TableChoice,
) -> Result<Vec<Listing>> {
    let existing = &published.publication;
    let asks_nothing = choice.today.is_empty() && choice.schemas.is_empty();
    if existing.all_tables || asks_nothing {
        return Ok(Vec::new());
    }
    let (followed, lapsed) = published.followed(sql, folder)?;
    choice.keep_restrictions(&followed);
    choice.leave_out_removed(sql, &followed)?;
    let mut present = published_names(sql, &existing.name)?;
    present.retain(|name| !lapsed.widened.contains(name));
    let lacking: Vec<_> =
        choice.today.iter().filter(|table| !present.contains(table)).cloned().collect();
    restrict::listings(sql, &existing.name, existing.needs_identity, &followed, &lacking)
}

/// The publication's members, and the partitions whose changes are sent under their own names.
fn published_names(sql: &mut Client, publication: &str) -> Result<HashSet<Name>> {
    let tables = publication::tables(sql, publication)?.into_iter().map(|table| table.name);
    Ok(tables.chain(Published::read(sql, publication)?.names).collect())
}

/// Records `--all-tables` or `--schema`, so that `status` can name a later, unpublished table.
fn note_scope(source: &Source, sql: &mut Client, folder: &Path, choice: &TableChoice) {
    if !choice.all_tables && choice.schemas.is_empty() {
        return;
    }
    let ask = |followed: &mut Followed| followed.ask_for(choice.all_tables, &choice.schemas);
    let noted = publication::require(sql, &source.publication)
        .and_then(|publication| Followed::edit(sql, &publication, folder, ask));
    if let Err(error) = noted {
        log::warn!("cannot note that later tables are asked for: {error}");
    }
}

/// Refuses tables whose updates would start to fail, unless `--identity-full` fixes them.
fn provide_identities(
    sql: &mut Client,
    publication: &str,
    tables: &[Name],
    request: &PublishRequest,
) -> Result<()> {
    if request.identity_full {
        // One at a time, since each takes an exclusive lock.
        for part in table_checks::needing_full(sql, publication, tables)? {
            shutdown::check()?;
            let (table, statement) = (&part.name, part.make_full());
            sql.execute(&statement).map_err(|error| {
                let error = error.context(format!("cannot alter {table}"));
                advise_owner(error, publication, format!("As its owner: {statement}"))
            })?;
            say(format!("Set REPLICA IDENTITY FULL on {table}, which has no key."));
        }
    }
    table_checks::check_identities(sql, publication, tables)
}

/// Publishes a table, first removing it if `replaces`. False if the publication had it already.
fn add(source: &Source, sql: &mut Client, listing: &Listing, replaces: bool) -> Result<bool> {
    shutdown::check()?;
    let name = &source.publication;
    let mut addition = publication::addition(name, slice::from_ref(listing), &[]);
    if replaces {
        addition = format!("{}; {addition}", publication::removal(name, &listing.name));
    }
    match sql.execute(&addition) {
        Err(error) if error.sqlstate() == Some(&SqlState::DUPLICATE_OBJECT) => Ok(false),
        Err(error) if is_denied(&error) => {
            let grant = listing.restriction.grant(&listing.name, &source.info.user);
            Err(error.fix(format!("As the owner of both: {addition}; {grant}")))
        }
        Err(error) if error.kind() == Kind::Fatal && !listing.restriction.is_whole() => {
            Err(restrict::refusal(name, listing, &format!("Postgres says: {}", error.cause())))
        }
        Err(error) => Err(advise(error, name)),
        Ok(()) => {
            say(format!("Added {} to the publication {name}.", describe(listing)));
            Ok(true)
        }
    }
}

fn describe(listing: &Listing) -> String {
    format!("{}{}", listing.name, listing.restriction.sql())
}

fn warn_of_keyless_tables() {
    log::warn!(
        "a table that is made later is published at once. If it has no primary key, Postgres \
         refuses UPDATE and DELETE on it until it has one, or REPLICA IDENTITY FULL. `walstep \
         status` names such a table, and `walstep init --identity-full` fixes it"
    );
}

fn warn_of_later_tables(only_today: Option<&str>) {
    let Some(why) = only_today else { return };
    log::warn!(
        "only today's tables are published, and not those made later, since {why}. Run this again \
         after a new table is made; until then, `walstep status` names it"
    );
}

pub fn whole_schemas(schemas: &[String]) -> String {
    format!("all tables of the schema {}", schemas.join(", "))
}

fn is_denied(error: &Error) -> bool {
    error.sqlstate() == Some(&SqlState::INSUFFICIENT_PRIVILEGE)
}

/// Adds a fix to the error. `as_owner` is the fix if the role may not run the statement.
pub fn advise_owner(error: Error, publication: &str, as_owner: String) -> Error {
    advise(error, publication).fix_if(SqlState::INSUFFICIENT_PRIVILEGE, as_owner)
}

fn advise(error: Error, publication: &str) -> Error {
    let as_owner = format!(
        "Publishing takes the tables' owner, with CREATE on the database. As that role: CREATE \
         PUBLICATION {} FOR TABLE … WITH (publish_via_partition_root); then run `walstep init` \
         with no --table",
        quote::identifier(publication)
    );
    error
        .fix_if(SqlState::INSUFFICIENT_PRIVILEGE, as_owner)
        .fix_if(SqlState::QUERY_CANCELED, "Another session may hold a lock on the table")
}
